"""A later run, or another instance of a model, takes its graph from the cache, and never a stale one."""

import collections
import gc
import json
import os
import subprocess
import sys

import pytest
import torch
from three_ways import all_routes, assert_same_run, stepper
from twins import classify, small_batch, small_network

import opweave
from opweave.capture.record.recorder import Recorder
from opweave.machine import cache as cache_module


def own_loss(model, x, y):
    """The backend reports on a function, so no other test may use it."""
    return classify(model, x, y)


def training(loss_fn=own_loss, rows=(5,) * 6, **options):
    def program(way):
        model = small_network()
        step = stepper(way, model, torch.optim.Adam(model.parameters(), 0.01), loss_fn, **options)
        for count in rows:
            yield step(*small_batch(count)), model
        return step

    return program


def run_afresh(program, route):
    torch.compiler.reset()
    gc.collect()
    return assert_same_run(program, route)


@all_routes
@pytest.mark.parametrize("rows", [(5,) * 6, range(3, 13)], ids=["one size", "many sizes"])
def test_a_second_run_neither_traces_nor_records(route, rows, monkeypatch):
    first = run_afresh(training(rows=rows), route)
    assert first["captures"]["traced"] and first["captures"]["not_stored"] == []
    monkeypatch.setattr(Recorder, "__init__", None)
    if len(set(rows)) == 1:
        monkeypatch.setattr("opweave.rewrites.selfcheck.checker.verdicts_on", None)
    second = run_afresh(training(rows=rows), route)
    assert second["captures"] == {"traced": 0, "loaded": 1, "not_stored": [], "copied_blocks": 0}
    assert second["audit"] == {"passed": 1, "mismatches": [], "skipped": []}
    assert second["scheduled_fraction"] == 1, second["ran_eagerly"]


def test_a_second_run_does_not_rewrite(monkeypatch):
    first = run_afresh(training(strict=True), "step")
    monkeypatch.setattr("opweave.rewrites.stored_variants.rewritten", None)
    second = run_afresh(training(strict=True), "step")
    assert second["scheduled_fraction"] == 1 and second["self_check"] == first["self_check"]


def test_looking_for_a_stored_graph_adds_no_key_to_a_defaultdict():
    table = collections.defaultdict(int, bonus=2)
    scaled = opweave.compile(lambda x: (x * (1 + table.get("bonus", 0))).sin(), strict=True)
    for _ in range(3):
        scaled(torch.ones(3))
    del table["bonus"]
    torch.testing.assert_close(scaled(torch.ones(3)), torch.ones(3).sin())
    assert not table


def test_each_fold_of_a_cross_validation_reuses_the_capture():
    @opweave.compile(strict=True)
    def step(model, optimizer, x, y):
        optimizer.zero_grad()
        classify(model, x, y).backward()
        optimizer.step()

    for _ in range(3):
        twins = [small_network().eval() for _ in range(2)]
        twins[1].load_state_dict(twins[0].state_dict())
        optimizers = [torch.optim.SGD(model.parameters(), 0.1, momentum=0.9) for model in twins]
        for _ in range(4):
            batch = small_batch()
            step(twins[0], optimizers[0], *batch)
            step.__wrapped__(twins[1], optimizers[1], *batch)
        torch.testing.assert_close(*(model.state_dict() for model in twins))
    assert step.report().to_dict()["captures"] == {"traced": 1, "loaded": 2, "not_stored": [], "copied_blocks": 0}


def test_a_loaded_graph_keeps_its_guards():
    settings = {"weight": 1.0}

    def program(way):
        settings["weight"], model = 1.0, small_network()
        step = stepper(way, model, torch.optim.SGD(model.parameters(), 0.1), loss_fn)
        for call in range(calls):
            settings["weight"] = 3.0 if call > 3 else 1.0
            model.train(call < 6)
            if call == 8:
                model[0].register_forward_hook(lambda _, __, output: output * 2)
            yield step(*small_batch()), model
        return step

    def loss_fn(model, x, y):
        return classify(model, x, y) * settings["weight"]

    calls = 3
    run_afresh(program, "step")
    calls = 11
    facts = run_afresh(program, "step")
    assert facts["captures"]["loaded"] == 1 and facts["captures"]["traced"] == 3 and not facts["audit"]["mismatches"]


def truncate(path):
    path.write_bytes(path.read_bytes()[:-40])


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def replace_by_a_link(path):
    path.symlink_to(path.rename(path.with_suffix(".elsewhere")))


def give_away(path):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    os.chown(path, 12345, -1)


@pytest.mark.parametrize(
    "spoil",
    [
        truncate,
        flip_a_bit,
        replace_by_a_link,
        give_away,
        lambda path: path.chmod(0o664),
        lambda path: path.parent.chmod(0o777),
    ],
)
def test_an_entry_that_is_damaged_or_that_others_could_write_is_not_read(spoil, cache):
    run_afresh(training(), "step")
    for path in list((cache / "captures").iterdir()):
        spoil(path)
    assert run_afresh(training(), "step")["captures"] == {
        "traced": 1,
        "loaded": 0,
        "not_stored": [],
        "copied_blocks": 0,
    }


def test_a_full_disk_costs_only_time(monkeypatch, cache):
    def no_space(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("pathlib.Path.replace", no_space)
    assert run_afresh(training(), "step")["scheduled_fraction"] == 1
    assert list((cache / "captures").iterdir()) == []


def test_a_read_only_cache_is_still_read(monkeypatch):
    run_afresh(training(), "step")
    monkeypatch.setattr(cache_module.os, "access", lambda *_, **__: False)
    assert run_afresh(training(), "step")["captures"]["loaded"] == 1


def test_the_oldest_entries_go_when_the_cache_is_full(monkeypatch, cache):
    run_afresh(training(), "step")
    older = set((cache / "captures").iterdir())
    bound = int(1.2 * sum(path.stat().st_size for path in older))
    monkeypatch.setattr(cache_module, "MOST_BYTES", bound)
    run_afresh(training(rows=(7,) * 6), "step")
    left = set((cache / "captures").iterdir())
    assert left - older and not older <= left and sum(path.stat().st_size for path in left) <= bound


WEIGHTS = {}


@torch.compiler.assume_constant_result
def constant_weight():
    return WEIGHTS["weight"]


def test_a_result_that_is_taken_for_a_constant_is_asked_for_again():
    loaded = []
    for WEIGHTS["weight"] in (1.0, 2.0, 2.0):
        facts = run_afresh(training(lambda model, x, y: classify(model, x, y) * constant_weight()), "step")
        loaded.append(facts["captures"]["loaded"])
    assert loaded == [0, 0, 1]


def test_the_report_says_why_a_graph_is_traced_in_every_run():
    WEIGHTS["weight"] = torch.ones(())
    facts = run_afresh(training(lambda model, x, y: classify(model, x, y) * constant_weight()), "step")
    assert facts["captures"]["not_stored"] == ["the result of constant_weight() is taken for a constant"]


SCRIPT = """
import json, sys, torch, opweave
from helper import loss_fn
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
step = opweave.TrainStep(model, torch.optim.SGD(model.parameters(), 0.1), loss_fn, strict="strict" in sys.argv)
losses = [step(torch.ones(2, 4)).item() for _ in range(4)]
print(json.dumps(step.report().to_dict() | {"first": losses[0], "has_traced": "opweave.jit.ladder" in sys.modules}))
"""


def run_script(folder, loss, *arguments, together=1):
    helper = f"import torch\nkept = []\ndef loss_fn(model, x):\n    {loss}\n"
    for name, text in (("train.py", SCRIPT), ("helper.py", helper)):
        if not (folder / name).exists() or (folder / name).read_text() != text:
            (folder / name).write_text(text)
    command = [sys.executable, "-B", folder / "train.py", *arguments]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(together)]
    return [json.loads(process.communicate(timeout=200)[0]) for process in processes][-1]


def test_another_process_starts_warm_until_a_helper_is_edited(tmp_path):
    first = run_script(tmp_path, "return model(x).square().mean() * 2", together=2)
    second = run_script(tmp_path, "return model(x).square().mean() * 2")
    assert (
        second["captures"] == {"traced": 0, "loaded": 1, "not_stored": [], "copied_blocks": 0}
        and second["first"] == first["first"]
    )
    edited = run_script(tmp_path, "return model(x).square().mean() * 4")
    assert edited["captures"]["loaded"] == 0 and edited["first"] == pytest.approx(2 * first["first"])


def test_a_job_that_gained_nothing_is_left_alone_until_it_is_edited(tmp_path):
    hopeless = "kept[:] = [model(x + 1)]; return model(x).mean()"
    assert run_script(tmp_path, hopeless)["has_traced"]
    second = run_script(tmp_path, hopeless)
    assert (
        not second["has_traced"] and "an earlier run gained nothing, since loss_fn stores" in second["ran_eagerly"][0]
    )
    assert run_script(tmp_path, "return model(x).mean()")["scheduled_fraction"] == 1


def test_strict_ignores_what_did_not_pay(monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "__file__", __file__, raising=False)
    monkeypatch.setattr("opweave.jit.track_record.TrackRecord.reason", lambda _: "it was slow")
    assert run_afresh(training(strict=True), "step")["scheduled_fraction"] == 1
    with pytest.warns(opweave.OpweaveWarning, match="since it was slow"):
        assert run_afresh(training(), "step")["scheduled_fraction"] == 0


def test_a_setting_that_differs_only_while_dynamo_traces_is_no_obstacle():
    def loss_fn(model, x, y):
        return classify(model, x, y) * (1 + torch.compiler.is_compiling() * 0 + torch.compiler.is_exporting())

    assert [run_afresh(training(loss_fn), "step")["captures"]["loaded"] for _ in range(2)] == [0, 1]


UNDER_THE_BACKEND = """
import json, torch, opweave
from opweave.jit import track_record
track_record._LEAST_SPEEDUP = {least_speedup}
model = torch.compile(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()), backend="opweave")
for _ in range(80):
    model(torch.ones(2, 4)).sum().backward()
print(json.dumps(opweave.report(model).to_dict()))
"""


@pytest.mark.parametrize(("least_speedup", "graphs"), [(1e6, 0), (0.0, 1)])
def test_the_backend_remembers_whether_a_job_gained(least_speedup, graphs, tmp_path):
    (script := tmp_path / "train.py").write_text(UNDER_THE_BACKEND.format(least_speedup=least_speedup))
    first, second = (json.loads(subprocess.check_output([sys.executable, script], timeout=200)) for _ in range(2))
    assert first["captures"]["traced"] == 1
    assert second["captures"]["traced"] + second["captures"]["loaded"] == graphs
    assert any("gained nothing" in reason for reason in second["ran_eagerly"]) == (not graphs)


@pytest.mark.skipif(torch.__version__ < "2.12", reason="there Dynamo always imports the exporter")
def test_a_trace_imports_neither_aotautograd_nor_the_exporter(tmp_path):
    """They would add a quarter of a second, and 20 MiB."""
    (tmp_path / "train.py").write_text(SCRIPT)
    code = f"import runpy, sys; runpy.run_path({str(tmp_path / 'train.py')!r}); print(*sys.modules)"
    (tmp_path / "helper.py").write_text("def loss_fn(model, x):\n    return model(x).mean()\n")
    report, modules = subprocess.check_output([sys.executable, "-Bc", code], cwd=tmp_path, text=True).splitlines()
    assert json.loads(report)["captures"]["traced"] == 1
    assert {"torch._functorch.aot_autograd", "torch.export._trace"}.isdisjoint(modules.split())
