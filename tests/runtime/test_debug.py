"""`OPWEAVE_DEBUG` and the printer."""

import pytest
import torch
from expecttest import assert_expected_inline
from twins import Twins, small_network

import opweave
from opweave.ir.printer import text_of
from opweave.ir.program import Instruction, Place, Program


def test_a_program_prints_as_one_line_for_each_operator():
    program, aten = Program([], [], [], 0), torch.ops.aten
    x, weight = program.new_input(torch.float32, (5, 6)), program.new_input(torch.float32, (8, 6))
    program.parameter_names[weight.buffer] = "head.weight"
    program.outputs.append(product := program.new_buffer(torch.float32, (5, 8)))
    transposed = weight._replace(sizes=(6, 8), strides=(1, 6))
    program.instructions += [
        Instruction(aten.mm.default, (x, transposed), (product,), place=Place("head", "train.py:12")),
        Instruction(aten.mul_.Scalar, (weight, 0.5), (None,), (weight.buffer,), "update"),
    ]
    assert_expected_inline(
        text_of(program),
        """\
inputs
  %0: f32[5, 6]
  %1: f32[8, 6]  # head.weight
forward
  %2: f32[5, 8] = mm(%0, %1[6, 8 by 1, 6])  # head (train.py:12)
update
  mul_(%1, 0.5) writes %1
outputs
  %2
""",
    )


def test_each_stage_and_the_plan_are_written(tmp_path, monkeypatch):
    monkeypatch.setenv("OPWEAVE_DEBUG", str(tmp_path / "not there yet"))
    model = torch.nn.Sequential(small_network().float(), torch.nn.SiLU(), torch.nn.Tanh())
    step = opweave.TrainStep(
        model, torch.optim.Adam(model.parameters()), lambda m, x: m(x).square().mean(), strict=True
    )
    for _ in range(40):
        step(torch.randn(5, 6))
    (folder,) = (tmp_path / "not there yet").iterdir()
    assert sorted(path.name for path in folder.iterdir()) == [
        "0-captured.txt",
        "1-generated-loops.txt",
        "loops.ll",
        "plan.txt",
    ]
    captured = (folder / "0-captured.txt").read_text()
    assert "# 0.0.weight" in captured and captured.count(" update(") == 4
    assert (folder / "plan.txt").read_text().count("\n  on ") == step.report().to_dict()["ops"]


def test_a_folder_that_cannot_be_written_costs_one_warning(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("OPWEAVE_DEBUG", str(tmp_path / "file"))
    with pytest.warns(opweave.OpweaveWarning, match="OPWEAVE_DEBUG") as warned:
        assert Twins(small_network()).train(4).scheduled_fraction == 1
    assert len(warned) == 1
