"""macOS and Windows, through stand-ins. Nothing here has run on the systems themselves."""

import json
import os
import subprocess
import sys
import textwrap

import onnx
import pytest
from manual import ROOT

SAMPLES = ROOT / "tests/samples"
on_both = pytest.mark.parametrize("system", ["darwin", "win32"])
training_on_both = pytest.mark.parametrize("system", ["darwin", "win32"])


def run_on(system, code, *arguments, status=0):
    program = f"import other_systems\nother_systems.pretend({system!r})\n{textwrap.dedent(code)}"
    paths = [str(ROOT / "tests/support"), *filter(None, [os.environ.get("PYTHONPATH")])]
    command = [sys.executable, "-c", program, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=150)
    assert result.returncode == status, result.stderr
    return result.stdout, result.stderr


def command_on(system, *arguments, status=0):
    return run_on(system, "from opweave.cli.main import main; main()", *arguments, status=status)


@training_on_both
def test_a_step_runs_eagerly_with_one_message_and_can_be_saved(system, tmp_path):
    program = """
        import sys
        from opweave import *
        from twins import *

        twins = Twins(small_network(), strict=False).train(4)
        twins.step.save_checkpoint(sys.argv[1])
        twins.step(*small_batch())
        twins.step.load_checkpoint(sys.argv[1])
        print(twins.train(2).scheduled_fraction)
        twins.step.close()
    """
    output, errors = run_on(system, program, tmp_path / "saved")
    assert output == "0.0\n"
    assert errors.count("Warning: ") == errors.count("eagerly: the native executor runs only on Linux.") == 1


@training_on_both
@pytest.mark.parametrize("compiler", ["opweave.compile", "partial(torch.compile, backend='opweave')"])
def test_a_compiled_function_runs_eagerly_with_one_message(system, compiler):
    program = f"""
        from functools import partial
        import opweave, torch

        compiled = {compiler}(lambda x: (x * x).sum())
        print([compiled(torch.full([2], float(value))).item() for value in range(4)])
    """
    output, errors = run_on(system, program)
    assert output == "[0.0, 2.0, 8.0, 18.0]\n"
    assert errors.count("Warning: ") == errors.count("the native executor runs only on Linux") == 1


@on_both
@pytest.mark.parametrize(
    "arguments",
    [
        ["inspect", "graph-v1.json"],
        ["place", "graph-v1.json", "--cluster", "cluster-v1.toml"],
        ["pipeline", "layers.csv", "--devices", "2", "--microbatches", "4", "--bandwidth", "25Gbit/s"],
        ["predict", "profile-with-steps-v1.json", "--strategy", "all-reduce", "--cluster", "cluster-v1.toml"],
        ["advise", "profile-with-steps-v1.json", "--cluster", "cluster-v1.toml"],
        ["calibrate", "--from", "runs.csv"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_planning_commands_answer_as_on_linux(system, arguments, opweave, monkeypatch):
    monkeypatch.chdir(SAMPLES)
    assert json.loads(command_on(system, *arguments, "--json")[0]) == json.loads(opweave(*arguments, "--json"))


def test_an_onnx_model_is_read_without_a_fork(opweave, tmp_path):
    text = '<ir_version: 8, opset_import: ["" : 17]> net (float[2, 3] x) => (float[2, 3] y) { y = Relu(x) }'
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "net.onnx")
    assert command_on("win32", "inspect", path, "--json")[0] == opweave("inspect", path, "--json")


def test_tune_runs_on_macos_and_refuses_on_windows():
    arguments = "tune", "--json", "--budget", "3s", "--whole-process", "--", sys.executable, "-c", "pass"
    assert json.loads(command_on("darwin", *arguments)[0])["trials"]
    assert "Run it under WSL" in command_on("win32", *arguments, status=2)[1]


def test_build_says_that_it_needs_linux():
    assert "only on Linux" in command_on("darwin", "build", status=2)[1]
