"""Captures that fail, and captures beside other threads and other people's graphs."""

import gc
import threading

import pytest
import torch
from gpu_twins import train_both
from torch import nn
from twins import Lambda, classify, small_batch, small_network

from opweave.core.streams import MAIN, SIDE
from opweave.runtime.cuda.device import CaptureError, Gpu


def planned_error(_):
    raise RuntimeError("planned")


@pytest.mark.parametrize("fail", [planned_error, lambda tensor: tensor.sum().item()])
def test_a_failed_capture_gives_its_memory_back_and_leaves_earlier_graphs_drawing(fail):
    gpu = Gpu(torch.device("cuda", 0))

    def draw():
        with gpu.working():
            return torch.rand(4, device="cuda")

    def work():
        with gpu.working():
            gpu.wait(SIDE, gpu.record(MAIN))
            gpu.submit(SIDE, lambda: torch.rand(2**26, device="cuda"))
            if torch.cuda.is_current_stream_capturing():
                fail(drawn)

    drawn, replay = gpu.capture(draw)
    before_bytes = torch.cuda.memory_reserved()
    with pytest.raises(CaptureError):
        gpu.capture(work)
    gc.collect()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < before_bytes + 2**27
    torch.cuda.manual_seed(5)
    expected = torch.rand(4, device="cuda")
    torch.cuda.manual_seed(5)
    replay()
    assert torch.equal(drawn, expected) and torch.equal(expected.cpu().pin_memory().cuda(), expected)


def test_an_operator_that_waits_runs_on_streams():
    def forward(self, x):
        hidden = self.layer(x)
        return hidden @ torch.linalg.inv(hidden.T @ hidden + torch.eye(3, device=x.device))

    facts = train_both(Lambda(forward, layer=nn.Linear(6, 3)), classify, small_batch, "multi-stream")
    assert not facts["cuda_graph"] and "waits for the GPU" in facts["no_graph_because"]


def test_another_thread_reads_values_while_the_step_settles():
    is_done, value, seen = threading.Event(), torch.ones(1, device="cuda"), []

    def read():
        while not is_done.wait(0.001):
            try:
                seen.append((value + 1).item())
            except RuntimeError as error:
                seen.append(str(error))

    (reader := threading.Thread(target=read)).start()
    try:
        facts = train_both(small_network(), classify, small_batch, "multi-stream")
    finally:
        is_done.set()
        reader.join()
    assert facts["cuda_graph"] and set(seen) == {2.0}


def test_the_users_earlier_graph_keeps_its_workspace():
    """A long, thin product uses cuBLAS's workspace."""
    tall, stream, graph = torch.randn(2**18, 16, device="cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        expected = tall.T @ tall
    with torch.cuda.graph(graph, stream=stream):
        product = tall.T @ tall

    def held_bytes():
        segments = torch.cuda.memory_snapshot()
        return sum(segment["allocated_size"] for segment in segments if segment["stream"] == stream.cuda_stream)

    before_bytes = held_bytes()
    assert train_both(small_network(), classify, small_batch, "multi-stream")["cuda_graph"]
    assert held_bytes() == before_bytes > 2**20
    graph.replay()
    torch.testing.assert_close(product, expected)


def test_our_graph_outlives_the_clearing_of_every_workspace():
    def make_batch():
        torch._C._cuda_clearCublasWorkspaces()  # As Inductor does when it captures.
        torch.cuda.empty_cache()
        return small_batch(32768)

    assert train_both(small_network(), classify, make_batch, "multi-stream")["cuda_graph"]
