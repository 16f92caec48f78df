"""A hollow recording is the real one, and takes no memory."""

import psutil
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from opweave.capture.draws import private_draws
from opweave.capture.dynamo.entrance import CompiledLoss, loss_position
from opweave.capture.dynamo.guards import guarded_graph
from opweave.capture.record.hollow import HollowMemory, HollowRecorder
from opweave.capture.record.recording import Recording, dry_passes


def captures_of(loss_fn, model, *batch):
    found = []

    def backend(module, _):
        traced, position = guarded_graph(module), loss_position(module)

        def run(*args):
            state = [tensor.clone() for tensor in (torch.get_rng_state(), *model.buffers())]
            with private_draws():
                found.append(dry_passes(traced, args, position, HollowRecorder()))
            assert all(map(torch.equal, state, (torch.get_rng_state(), *model.buffers())))
            recording = Recording(traced, args)
            recording.backward({position: torch.ones(())})
            found.append(recording.capture())
            return recording.outputs

        return run

    CompiledLoss(backend)(loss_fn, model, batch, {})
    return [[(item.op, list(item.operands()), item.results) for item in one.program.instructions] for one in found]


@pytest.mark.parametrize("name", ["bert", "resnet50", "lstm", "ncf"])
def test_it_is_the_real_recording(name, small_workload, monkeypatch):
    monkeypatch.setattr("opweave.capture.record.hollow._LEAST_HOLLOW_BYTES", 1)
    workload = small_workload(name)
    hollow, real = captures_of(workload.loss_fn, workload.model, *workload.make_batch())
    assert hollow == real


def test_an_operator_that_refuses_zeros_is_still_recorded():
    def loss_fn(model, x):
        chances = model(x).exp()
        return F.binary_cross_entropy(chances / chances.sum(), torch.zeros_like(chances))

    hollow, real = captures_of(loss_fn, nn.Linear(128, 128), torch.randn(128, 128))
    assert hollow == real


def test_hollow_tensors_read_as_zeros_and_take_no_memory():
    memory, before = HollowMemory(), psutil.Process().memory_info().rss
    tensors = [memory.tensor(torch.float32, (2**24,), (1,)) for _ in range(8)]
    assert not any(tensor.sum() for tensor in tensors)
    assert psutil.Process().memory_info().rss - before < 2**25
    with memory.with_drawn_values():
        assert tensors[3].std() > 0.01
    assert not tensors[3].any()
