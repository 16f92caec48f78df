"""CUDA's own operator sequences, on tensors without data: recorded, planned, lowered, checked and run for their shapes.

The meta device stands for the GPU, since autograd refuses even fake CUDA tensors on a machine without one.
"""

import contextlib
import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import BertConfig, BertForSequenceClassification
from twins import Lambda

from opweave.capture import operators
from opweave.capture.record.recorder import Recorder
from opweave.capture.record.recording import Recording
from opweave.capture.schemas import schema_of
from opweave.runtime.context import Settings, StepContext
from opweave.runtime.cuda.runner import CudaRunner
from opweave.runtime.cuda.updates import DeviceUpdates

aten = torch.ops.aten
DEVICE = torch.device("meta")
ATTENTIONS = {  # A CPU build cannot choose among them.
    "flash": lambda q, k, v, p: aten._scaled_dot_product_flash_attention(q, k, v, p)[0],
    "efficient": lambda q, k, v, p: aten._scaled_dot_product_efficient_attention(q, k, v, None, True, p)[0],
    "cudnn": lambda q, k, v, p: aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, p)[0],
}


class Seeds(TorchDispatchMode):
    """Efficient attention returns its seed on the CPU, unless it is being captured."""

    is_capturing = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is aten._scaled_dot_product_efficient_attention_backward.default and self.is_capturing:
            assert all(item.is_meta for item in tree_leaves(args) if torch.is_tensor(item)), "an illegal address"
        result = op(*args, **(kwargs or {}))
        if op is aten._scaled_dot_product_efficient_attention.default:
            device = DEVICE if self.is_capturing else "cpu"
            return *result[:2], *(torch.empty((), dtype=torch.int64, device=device) for _ in range(2))
        return result


class FakeGpu:
    """It does everything at once, and makes its times up."""

    device = DEVICE
    working = staticmethod(contextlib.nullcontext)

    def __init__(self, seeds):
        self._seeds, self._random, self._launches = seeds, random.Random(0), []

    def submit(self, stream, work):
        self._launches.append(stream)
        work()

    def free(self, stream, release):
        release()

    def _nothing(self, *_):
        pass

    record = wait = random_state = set_random_state = _nothing

    def captured(self, work):
        self._seeds.is_capturing = True
        result = work()
        self._seeds.is_capturing = False
        return result

    def time_s(self, work):
        self._launches.clear()
        self.captured(work)
        return 1e-5 * self._random.uniform(0.5, 1) * len(self._launches) * (0.6 if any(self._launches) else 1)


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())  # It knows no meta device.
    with Seeds() as seeds:
        yield FakeGpu(seeds)


def record(model, loss_fn, batch):
    """Returns the capture, and inputs for its program."""
    model.to(DEVICE)
    named = dict([*model.named_parameters(), *model.named_buffers()])
    inputs = [*named.values(), *batch]

    def run_recorded(recorder, leaves):
        recorder.move_to(recorder.place)
        given = dict(zip(named, leaves, strict=False))
        with recorder:
            return [loss_fn(lambda *args: torch.func.functional_call(model, given, args), *leaves[len(named) :])]

    names = [*named, *[""] * len(batch)]
    traced = SimpleNamespace(names=names, tensors=list, with_tensors=lambda _, own: own, run_recorded=run_recorded)
    recording = Recording(traced, inputs, Recorder(DEVICE))
    recording.backward({0: (seed := torch.ones_like(recording.outputs[0]))})
    assert recording.problem is None
    return recording.capture(), [*inputs, seed]


def check_on_two_streams(gpu, capture, inputs):
    """Making the runner checks its streams. Returns the program's types of operator."""
    program = capture.program
    context = StepContext(Settings("multi-stream", memory_limit_bytes=2**40))
    context.gpu = gpu
    operators.declare()
    runner = CudaRunner(DeviceUpdates(program), (), inputs, context)
    assert runner.facts(None)["ops_on_second_stream"] > 0
    loaded = runner._load(runner.trial)
    with torch.no_grad():
        results = gpu.captured(lambda: loaded._interpreter.run(gpu, loaded._commands, inputs))
    expected = [torch.Size(), *(tensor.shape for tensor in inputs if tensor.requires_grad)]
    assert [result.shape for result in results] == expected
    return {instruction.type for instruction in program.instructions}


def test_resnet50_with_cudnns_batch_norm(gpu, small_workload, monkeypatch):
    def batch_norm(x, mean, variance, weight, bias, training, momentum, eps):
        return torch.cudnn_batch_norm(x, weight, bias, mean, variance, training, momentum, eps)[0]

    monkeypatch.setattr(F, "batch_norm", batch_norm)
    model = small_workload("resnet50").model
    for size in (4, 3):
        batch = torch.empty(size, 3, 32, 32, device=DEVICE), torch.empty(size, dtype=torch.int64, device=DEVICE)
        capture, inputs = record(model, lambda call, x, y: F.cross_entropy(call(x), y), batch)
        assert "cudnn_batch_norm_backward" in check_on_two_streams(gpu, capture, inputs)
        assert len(capture.program.written_inputs()) == len(list(model.buffers()))


@pytest.mark.parametrize("kind", ATTENTIONS)
def test_bert_in_bfloat16(gpu, kind, monkeypatch):
    def attention(query, key, value, dropout_p=0.0, **_):
        return ATTENTIONS[kind](query, key, value, dropout_p)

    monkeypatch.setattr(F, "scaled_dot_product_attention", attention)
    config = BertConfig(hidden_size=64, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64)
    torch.set_default_dtype(torch.bfloat16)
    try:
        model = BertForSequenceClassification(config)
    finally:
        torch.set_default_dtype(torch.float32)
    for length in (16, 24):
        tokens = torch.empty(2, length, dtype=torch.int64, device=DEVICE)
        capture, inputs = record(model, lambda call, x: call(x).logits.float().square().mean(), [tokens])
        assert f"_scaled_dot_product_{kind}_attention_backward" in check_on_two_streams(gpu, capture, inputs)


def test_a_number_that_is_assigned_to_elements_stays_in_the_program(gpu):
    def forward(self, x):
        hidden = self.layer(x)
        hidden.select(1, 0).fill_(torch.tensor(0.0))  # As CUDA runs `hidden[:, 0] = 0`.
        return hidden

    batch = [torch.empty(5, 6, device=DEVICE)]
    capture, inputs = record(Lambda(forward, layer=nn.Linear(6, 3)), lambda call, x: call(x).sum(), batch)
    assert "fill_" in check_on_two_streams(gpu, capture, inputs)


def test_lengths_are_not_values():
    assert not schema_of(aten._scaled_dot_product_flash_attention.default).returns_values
    assert schema_of(aten._local_scalar_dense.default).returns_values
