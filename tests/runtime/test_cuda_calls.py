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


def test_a_graph_outlives_other_graphs_and_the_clearing_of_workspaces(cuda):
    gpu = Gpu(DEVICE)
    _, replay = gpu.capture(on_both_streams(gpu, cuda))
    second, _ = gpu.capture(on_both_streams(gpu, cuda))
    assert gpu.time_s(on_both_streams(gpu, cuda)) == 0.002
    second.reset()
    replay()
    torch._C._cuda_clearCublasWorkspaces()
    replay()


def test_the_users_earlier_graph_keeps_its_workspace(cuda):
    users = torch.cuda.CUDAGraph()
    with cuda.using(torch.cuda.Stream(DEVICE, 0)):
        cuda.multiply()
        users.capture_begin()
        cuda.multiply()
        users.capture_end()
    gpu = Gpu(DEVICE)
    gpu.time_s(on_both_streams(gpu, cuda))
    gpu.capture(on_both_streams(gpu, cuda))
    assert users.used[0] in cuda.workspaces.values()
    users.replay()


def test_steps_in_turn_share_workspaces_and_steps_at_once_do_not(cuda):
    def used_gpu():
        gpu = Gpu(DEVICE)
        gpu.time_s(on_both_streams(gpu, cuda))
        return gpu

    for _ in range(3):
        used_gpu()
    assert len(cuda.workspaces) == 2
    together = [used_gpu(), used_gpu()]
    assert len(cuda.workspaces) == 2 * len(together)


def test_work_that_waits_is_found_without_a_capture_or_a_mode_that_other_threads_would_feel(cuda):
    modes = set()

    def wait():
        modes.add(cuda.sync_debug_mode)
        cuda.wait_for_gpu()

    gpu = Gpu(DEVICE)
    with pytest.raises(CaptureError, match="waits for the GPU"):
        gpu.time_s(on_both_streams(gpu, cuda, wait))
    gpu.capture(on_both_streams(gpu, cuda, lambda: modes.add(cuda.sync_debug_mode)))
    assert modes == {"default"} and cuda.failed_captures == 0


def test_a_capture_that_cuda_gives_up_leaves_the_allocator_and_the_generator_working(cuda):
    gpu = Gpu(DEVICE)
    _, replay = gpu.capture(on_both_streams(gpu, cuda))
    pools = set(cuda.held_pools)
    with pytest.raises(CaptureError):
        gpu.capture(on_both_streams(gpu, cuda, cuda.wait_for_gpu))
    assert cuda.failed_captures == 1 and cuda.can_draw and not cuda.open_pools and cuda.held_pools == pools
    replay()


def test_a_graph_is_kept_only_if_an_eager_step_of_any_shape_fits_beside_it(cuda):
    def capture(mebibytes):
        def allocate():
            if cuda.capture:
                cuda.reserved_bytes += mebibytes << 20

        return gpu.capture(on_both_streams(gpu, cuda, allocate))

    gpu, cuda.total_bytes = Gpu(DEVICE), 100 << 20
    capture(40)
    capture(5)
    with pytest.raises(CaptureError, match="would hold 10 MiB"):
        capture(10)


def test_a_capture_that_fails_while_forked_ends_with_its_own_error(cuda):
    def run_out_of_memory():
        if cuda.capture:
            raise torch.OutOfMemoryError("CUDA out of memory")

    gpu = Gpu(DEVICE)
    with pytest.raises(CaptureError, match="out of memory"):
        gpu.capture(on_both_streams(gpu, cuda, run_out_of_memory))
    assert cuda.failed_captures == 0 and cuda.capture is None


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
