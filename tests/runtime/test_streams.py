"""TrainStep's GPU route on stand-in streams, against eager."""

import contextlib
import gc
import weakref

import pytest
import torch
from stand_in import StandIn
from three_ways import assert_same_run, stepper
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from twins import Lambda, Twins, classify, settle, small_batch, small_network

import opweave
from opweave.core.streams import Command
from opweave.ir.program import Instruction, Program, Ref
from opweave.jit.plain_calls import PlainCalls
from opweave.runtime.cuda import device, updates
from opweave.runtime.cuda.device import CaptureError
from opweave.runtime.cuda.first_run import FirstRun
from opweave.runtime.cuda.graph import CudaGraphProgram
from opweave.runtime.cuda.interpreter import Interpreter
from opweave.runtime.errors import InputsRefusedError
from opweave.search.race import Pace

OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.1, 0.9, 0.1, weight_decay=0.01),
    "nesterov": lambda parameters: torch.optim.SGD(parameters, 0.1, 0.9, nesterov=True, maximize=True),
    "adam": lambda parameters: torch.optim.Adam(parameters, weight_decay=0.1, amsgrad=True),
    "adamw": lambda parameters: torch.optim.AdamW(parameters),
    "rmsprop": lambda parameters: torch.optim.RMSprop(parameters),
}


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    stand_in = StandIn()
    monkeypatch.setattr(device, "gpu_of", lambda tensors: stand_in)
    for race in ("runtime.cuda.runner", "search.referee"):
        monkeypatch.setattr(f"opweave.{race}._PACE", Pace(warm_ups=0, timed=1, most_rounds=2))
    return stand_in


def facts_of(twins):
    return twins.report().to_dict()["gpu"]


@pytest.mark.parametrize("name", ["ncf", "lstm", "inception", "mobilenet", "densenet"])
def test_models_on_two_streams_give_eagers_results(name, small_workload):
    workload = small_workload(name)

    def make_batch():
        return [part.double() if part.is_floating_point() else part for part in workload.make_batch()]

    def adam(model):
        return torch.optim.Adam(model.parameters(), eps=1e-4)

    twins = Twins(workload.model.double(), workload.loss_fn, adam, schedule="multi-stream", memory_limit="1GiB")
    facts = facts_of(twins.train(7, make_batch))
    assert facts["cuda_graph"] and facts["ops_on_second_stream"] > 3 and twins.scheduled_fraction == 1


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_settings_change_on_every_step_without_a_new_capture(gpu, name):
    twins = Twins(small_network(), make_optimizer=lambda model: OPTIMIZERS[name](model.parameters()), schedule="serial")
    cycling = [torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, 20) for optimizer in twins.optimizers]
    for _ in range(9):
        twins.train(1)
        for scheduler in cycling:
            scheduler.step()
    assert gpu.captures == 1 and (twins.scheduled_fraction == 1) == (name != "rmsprop")


@pytest.mark.parametrize("options", [{"clip_grad_norm": 0.1}, {"accumulate": 3, "clip_grad_norm": 0.1}])
def test_auto_races_all_three_and_results_outlive_the_next_replay(options, tmp_path):
    twins = Twins(small_network(), memory_limit="1GiB", **options).train(12)
    assert twins.step.settled and facts_of(twins)["raced_s"].keys() == {"eager", "serial", "multi-stream"}
    torch.testing.assert_close(twins.step.grad_norm, twins.reference.grad_norm)
    twins.train(2)
    kept = [twins(*small_batch()), twins.models[1][0].weight.grad]
    copies = [tensor.clone() for tensor in kept]
    twins.train(3)
    torch.testing.assert_close(kept, copies)
    twins.step.save_profile(tmp_path / "profile.json")
    assert "CUDA graph" in repr(twins.report())
    twins.report().save(tmp_path / "report.html")
    assert '"name":"main stream"' in (tmp_path / "report.html").read_text()


def test_weights_and_state_that_move_are_captured_anew_until_graphs_are_given_up():
    twins = Twins(small_network(), schedule="multi-stream").train(7)
    old = []
    for _ in range(5):
        assert facts_of(twins)["cuda_graph"] == (len(old) < 4)
        old.append(twins.models[1][0].weight.data)
        twins.both(lambda model, _: setattr(model[0].weight, "data", model[0].weight.data * 0.9))
        twins.train(1)
    assert "keeps moving" in facts_of(twins)["no_graph_because"]


def test_what_cannot_be_captured_runs_on_streams(monkeypatch):
    monkeypatch.setattr(device, "gpu_of", lambda model: StandIn(can_capture=False))
    twins = Twins(small_network(), schedule="multi-stream").train(7)
    assert not facts_of(twins)["cuda_graph"] and "no graphs" in repr(twins.report())


def test_autocast_and_a_scaler_that_skips_steps():
    torch.manual_seed(1)
    models = [nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3)) for _ in range(2)]
    models[1].load_state_dict(models[0].state_dict())
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in models]
    scalers = [torch.amp.GradScaler("cpu", 4.0, growth_interval=2) for _ in models]

    def loss_fn(model, x):
        return model(x).float().square().mean()

    step = opweave.TrainStep(models[1], optimizers[1], loss_fn, grad_scaler=scalers[1], schedule="serial", strict=True)
    for call in range(9):
        batch = torch.randn(5, 6) * (1e30 if call == 6 else 1)
        with torch.autocast("cpu", torch.bfloat16):
            step(batch)
            loss = loss_fn(models[0], batch)
        optimizers[0].zero_grad()
        scalers[0].scale(loss).backward()
        scalers[0].step(optimizers[0])
        scalers[0].update()
        assert step.updated == (call != 6) and scalers[0].get_scale() == scalers[1].get_scale()
    torch.testing.assert_close(models[1].state_dict(), models[0].state_dict())


@pytest.mark.parametrize(("fault", "words"), [("kernel", "the gradient of"), ("update", "the new value of")])
def test_a_first_run_that_differs_is_undone_and_training_stays_eager(monkeypatch, fault, words):
    execute, coefficients = Interpreter.execute, updates.coefficients

    def wrong_kernel(self, number, values):
        execute(self, number, values)
        if (item := self.program.instructions[number]).type == "tanh_backward":
            values[item.results[0].buffer].mul_(1.01)

    if fault == "kernel":
        monkeypatch.setattr(Interpreter, "execute", wrong_kernel)
    else:
        monkeypatch.setattr(updates, "coefficients", lambda rule, row, step: coefficients(rule, row, step + 1))
    twins = Twins(nn.Sequential(nn.BatchNorm1d(6), small_network()).double(), strict=False)
    with pytest.warns(opweave.OpweaveWarning, match=f"differed from eager in {words}"):
        twins.train(8)
    assert twins.step.settled and twins.scheduled_fraction == 0


class LiveBytes(TorchDispatchMode):
    """The most memory that this thread's operators have made and that was alive at one time."""

    def __init__(self):
        super().__init__()
        self.peak_bytes, self._made = 0, {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        given = {tensor.untyped_storage()._cdata for tensor in tree_leaves(args) if torch.is_tensor(tensor)}
        for storage in (tensor.untyped_storage() for tensor in tree_leaves(result) if torch.is_tensor(tensor)):
            if storage._cdata not in given:
                self._made[StorageWeakRef(storage)] = storage.nbytes()
        self._made = {storage: size for storage, size in self._made.items() if not storage.expired()}
        self.peak_bytes = max(self.peak_bytes, sum(self._made.values()))
        return result


def test_the_first_run_is_checked_with_one_copy_of_the_weights_and_state(monkeypatch):
    difference, live = FirstRun.difference, LiveBytes()

    def measured(*args):
        with live:
            return difference(*args)

    monkeypatch.setattr(FirstRun, "difference", measured)
    model = nn.Sequential(nn.Linear(6, 64), *(nn.Linear(64, 64, bias=False) for _ in range(16))).double()
    assert Twins(model, schedule="serial").train(3).scheduled_fraction == 1
    weight_bytes = sum(weight.nbytes for weight in model.parameters())
    copy_bytes, gradient_bytes = 3 * weight_bytes, 2 * weight_bytes  # With Adam's averages; the plan's and eager's.
    assert copy_bytes < live.peak_bytes < copy_bytes + gradient_bytes + weight_bytes


@pytest.mark.parametrize(
    ("moment", "words"),
    [("checking", "not enough GPU memory"), ("capturing anew", "not enough GPU memory"), ("differing", "differed")],
)
def test_the_graph_is_freed_before_the_step_falls_back(gpu, monkeypatch, moment, words):
    capture, run = gpu.capture, PlainCalls.run
    replays, alive_in_fallback = [], []

    def out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    def noted_capture(work):
        results, replay = capture(work)
        replays.append(weakref.ref(replay))
        if moment == "capturing anew" and len(replays) == 2:
            out_of_memory()
        return results, replay

    def noted_run(*args):
        if len(warned):
            alive_in_fallback.extend(replay() for replay in replays)
        return run(*args)

    monkeypatch.setattr(gpu, "capture", noted_capture)
    monkeypatch.setattr(PlainCalls, "run", noted_run)
    if moment != "capturing anew":
        monkeypatch.setattr(FirstRun, "_differing_update", out_of_memory if moment == "checking" else lambda *_: "this")
    twins = Twins(small_network(), schedule="serial", strict=False)
    gc.disable()
    try:
        with pytest.warns(opweave.OpweaveWarning, match=words) as warned:
            for _ in range(8):
                twins.both(lambda model, _: setattr(model[0].weight, "data", model[0].weight.data * 0.9))
                twins.train(1)
    finally:
        gc.enable()
    assert set(alive_in_fallback) == {None} and twins.scheduled_fraction == 0


def test_an_operator_that_waits_is_named_and_the_step_is_not_captured(gpu, monkeypatch):
    execute, time_s, types = Interpreter.execute, gpu.time_s, []

    def noted(self, number, values):
        types.append(self.program.instructions[number].type)
        execute(self, number, values)

    def refusing_tanh(work):
        seconds = time_s(work)
        if types[-1] == "tanh":
            raise CaptureError("it waits for the GPU")
        return seconds

    monkeypatch.setattr(Interpreter, "execute", noted)
    monkeypatch.setattr(gpu, "time_s", refusing_tanh)
    reason = facts_of(Twins(small_network(), schedule="serial").train(4))["no_graph_because"]
    assert reason.startswith("tanh at ") and reason.endswith("it waits for the GPU") and gpu.captures == 0


_noise_scales = []


@torch.library.custom_op("stream_tests::scaled", mutates_args=())
def scaled(x: torch.Tensor) -> torch.Tensor:
    return x * _noise_scales.pop()


scaled.register_fake(torch.empty_like)


class ScaledGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: scaled(gradient))


@pytest.mark.parametrize("apply", [lambda model, x: model(scaled(x)), lambda model, x: ScaledGradient.apply(model(x))])
def test_a_custom_operators_python_runs_once_on_every_call(apply):
    twins = Twins(small_network(), lambda model, x, y: apply(model, x).square().mean(), strict=False)
    with pytest.warns(opweave.OpweaveWarning, match="custom operator scaled"):
        for call in range(5):
            _noise_scales[:] = [1.0 + call] * 2
            twins.train(1)
            assert not _noise_scales


@pytest.mark.parametrize("accumulate", [1, 3])
def test_the_update_runs_outside_cudas_autocast(accumulate):
    """Adafactor's outer product would be rounded to float16, and underflow."""
    inside = []

    class Noting(torch.optim.Adafactor):
        def step(self):
            inside.append(torch.is_autocast_enabled("cuda"))
            return super().step()

    model = small_network()
    step = opweave.TrainStep(model, Noting(model.parameters()), classify, accumulate=accumulate)
    torch.set_autocast_enabled("cuda", True)  # Without a GPU, `torch.autocast` would turn itself off.
    try:
        for _ in range(4):
            step(*small_batch())
        step.flush()
        assert torch.is_autocast_enabled("cuda")
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert inside == [False] * (4 if accumulate == 1 else 2)


def test_a_write_through_data_leaves_the_version_alone():
    def forward(self, x):
        self.quiet.data.add_(1)
        self.loud.add_(1)
        return self.layer(x)

    model = Lambda(forward, layer=nn.Linear(6, 3), quiet=nn.Buffer(torch.zeros(1)), loud=nn.Buffer(torch.zeros(1)))
    twins = Twins(model, schedule="serial")
    for _ in range(5):
        quiet, loud = model.quiet._version, model.loud._version
        twins.train(1)
        assert model.quiet._version == quiet and model.loud._version > loud
    assert facts_of(twins)["cuda_graph"]


def test_a_step_that_is_not_one_graph_runs_eagerly_with_the_reason():
    model = Lambda(lambda self, x: self.layer(x) * (2 if x.sum() > 0 else 1), layer=nn.Linear(6, 3))
    twins = Twins(model, strict=False)
    with pytest.warns(opweave.OpweaveWarning, match="branching"):
        twins.train(3)
    assert settle(twins.step) == 1


def test_a_schedule_for_the_other_kind_of_device_is_refused(monkeypatch):
    with pytest.raises(opweave.OpweaveError, match="On a GPU"):
        Twins(small_network(), schedule="width")
    monkeypatch.setattr(device, "gpu_of", lambda model: None)
    with pytest.raises(opweave.OpweaveError, match="On a CPU"):
        Twins(small_network(), schedule="multi-stream")


def test_a_replay_runs_no_python(monkeypatch):
    twins = Twins(small_network(), schedule="serial").train(8)
    monkeypatch.setattr(Interpreter, "execute", None)
    assert twins.train(2).scheduled_fraction == 1


def test_a_scale_beyond_float16_skips_the_step_as_in_a_plain_loop(monkeypatch):
    def strict(fill):
        def checked(shape, value, **options):
            result = fill(shape, value, **options)
            assert result.dtype is not torch.float16 or abs(value) <= 65504, "CUDA's fill raises on overflow"
            return result

        return checked

    for name in ("full", "full_like"):
        monkeypatch.setattr(torch, name, strict(getattr(torch, name)))
    model, scaler = nn.Linear(6, 1), torch.amp.GradScaler("cpu", growth_interval=1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    step = opweave.TrainStep(model, optimizer, lambda m, x: m(x).mean().half(), grad_scaler=scaler, strict=True)
    for call in range(10):
        step(torch.randn(5, 6))
        assert step.updated == (call % 2 == 1)  # The scale is 65536, and then half of that.


def test_autocast_inside_the_loss_is_held_to_its_own_precision(monkeypatch):
    execute = Interpreter.execute

    def rounding_the_other_way(self, number, values):
        execute(self, number, values)
        if (item := self.program.instructions[number]).type == "mm":
            values[item.results[0].buffer].mul_(1 + 2**-7)

    def loss_fn(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            return model(x).float().square().mean()

    monkeypatch.setattr(Interpreter, "execute", rounding_the_other_way)
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))
    step = opweave.TrainStep(model, torch.optim.SGD(model.parameters(), 0.1), loss_fn, schedule="serial", strict=True)
    for _ in range(4):
        step(torch.randn(5, 6))
    assert step.report().to_dict()["gpu"]["cuda_graph"]


@pytest.mark.parametrize(
    ("stretches", "is_refused"),
    [
        ([(0, 9), (1, 2), (5, 6)], True),  # The written one is inside the first, and not next to it.
        ([(0, 4), (1, 2), (5, 6)], False),
        ([(6, 7), (7, 8), (0, 9)], True),
    ],
)
def test_a_written_input_must_overlap_no_other(gpu, stretches, is_refused):
    inputs = [Ref(number, torch.float32, 0, (stop - start,), (1,)) for number, (start, stop) in enumerate(stretches)]
    program = Program([Instruction(torch.ops.aten.zero_.default, (inputs[2],), (None,), (2,))], inputs, inputs[:1], 3)
    loaded = CudaGraphProgram(gpu, Interpreter(program), [Command("launch", 0, 0)])
    memory = torch.ones(9)
    views = [memory[start:stop] for start, stop in stretches]
    loaded.run([views[0].clone(), views[1].clone(), views[2]])
    with pytest.raises(InputsRefusedError) if is_refused else contextlib.nullcontext():
        assert loaded.run(views)[0].tolist() == [1.0] * 4


def test_a_compiled_function_gets_a_cuda_graph_with_its_update(gpu):
    def program(route):
        model = small_network()
        step = stepper(route, model, torch.optim.AdamW(model.parameters()), classify)
        for _ in range(12):
            yield step(*small_batch()), model
        return step

    facts = assert_same_run(program, "compile")
    assert gpu.captures and facts["gpu"]["raced_s"].keys() >= {"eager", "serial"}
