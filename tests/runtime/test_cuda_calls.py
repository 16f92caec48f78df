"""The only code that calls CUDA, against a mock that has CUDA's rules."""

from types import SimpleNamespace

import pytest
import torch
from mock_cuda import MockCuda

from opweave.core.streams import MAIN, SIDE
from opweave.runtime.cuda.device import CaptureError, Gpu, seeded

DEVICE = torch.device("cuda", 0)


@pytest.fixture
def cuda(monkeypatch):
    return MockCuda(monkeypatch)


def on_both_streams(gpu, cuda, while_forked=lambda: None):
    def work():
        with gpu.working():
            gpu.wait(SIDE, gpu.record(MAIN))
            gpu.submit(SIDE, cuda.multiply)
            gpu.submit(MAIN, cuda.multiply)
            while_forked()
            gpu.wait(MAIN, gpu.record(SIDE))
        return cuda.capture

    return work


def test_a_graph_outlives_the_others_of_its_stream(cuda):
    gpu = Gpu(DEVICE)
    first, replay = gpu.capture(on_both_streams(gpu, cuda))
    second, _ = gpu.capture(on_both_streams(gpu, cuda))
    assert gpu.time_s(on_both_streams(gpu, cuda)) == 0.002
    second.reset()
    replay()
    assert [workspace.pool for workspace in first.used] == [first, first]
    assert all(workspace.pool is None for workspace in cuda.workspaces.values())  # Eager must not work in a pool.


def test_a_capture_that_fails_while_forked_ends_with_its_own_error(cuda):
    def run_out_of_memory():
        if cuda.capture:
            raise torch.OutOfMemoryError("CUDA out of memory")

    gpu = Gpu(DEVICE)
    with pytest.raises(CaptureError, match="out of memory"):
        gpu.capture(on_both_streams(gpu, cuda, run_out_of_memory))
    assert cuda.leaked_pools == 0 and cuda.capture is None


def test_a_plan_for_one_stream_can_be_captured(cuda):
    assert Gpu(DEVICE).time_s(cuda.multiply) == 0.002


def test_ranks_that_share_a_seed_draw_alike_on_their_gpus(cuda):
    weight, masks = SimpleNamespace(is_cuda=True, device=DEVICE), []
    for rank in range(2):
        before = cuda.generator.manual_seed(rank).get_state()
        with seeded(7, [weight]):
            masks.append(torch.rand(4, generator=cuda.generator))
        assert torch.equal(cuda.generator.get_state(), before)
    assert torch.equal(*masks)
