"""Runs a function on several ranks over loopback, and collects how each ended."""

import multiprocessing
import os
import socket
import time
import traceback
import warnings
from dataclasses import dataclass

import torch
from torch._dynamo import output_graph

import opweave
from opweave.api import train_step
from opweave.distributed.data_parallel import replicas
from opweave.distributed.pipeline import split_model
from opweave.jit import ladder

_CONTEXT = multiprocessing.get_context("forkserver")
_SLOW_TO_IMPORT = train_step, ladder, split_model, replicas, output_graph
_CONTEXT.set_forkserver_preload([module.__name__ for module in _SLOW_TO_IMPORT])


@dataclass
class Ending:
    value: object = None
    error: str | None = "no answer"
    trace: str = ""


def run_ranks(size, function, *args, limit_s=170, skip=()):
    """Returns an Ending for each rank. Those in `skip` are not waited for. No process is left."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(size)}
    variables |= {"OPWEAVE_CACHE": os.environ["OPWEAVE_CACHE"], "GLOO_SOCKET_IFNAME": "lo"}
    pipes = [_CONTEXT.Pipe(duplex=False) for _ in range(size)]
    processes = [
        _CONTEXT.Process(target=_serve, args=(variables | {"RANK": str(rank)}, sending, function, args))
        for rank, (_, sending) in enumerate(pipes)
    ]
    endings, deadline = [Ending() for _ in processes], time.monotonic() + limit_s
    try:
        for process, (_, sending) in zip(processes, pipes, strict=True):
            process.start()
            sending.close()
        for rank, (receiving, _) in enumerate(pipes):
            if rank not in skip and receiving.poll(max(deadline - time.monotonic(), 0)):
                try:
                    endings[rank] = receiving.recv()
                except EOFError:
                    endings[rank] = Ending(error="died")
                processes[rank].join(20)
                assert not processes[rank].is_alive(), f"rank {rank} did not exit"
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()
                process.join()
    return endings


def succeed(size, function, *args, **options):
    endings = run_ranks(size, function, *args, **options)
    failures = [f"rank {rank}: {ending.trace or ending.error}" for rank, ending in enumerate(endings) if ending.error]
    assert not failures, "\n".join(sorted(failures, key=lambda text: "Training has stopped" in text))
    return [ending.value for ending in endings]


def _serve(variables, pipe, function, args):
    os.environ.update(variables)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.simplefilter("error", opweave.OpweaveWarning)
    try:
        pipe.send(Ending(function(int(variables["RANK"]), *args), None))
    except BaseException as error:
        pipe.send(Ending(None, f"{type(error).__name__}: {error}", traceback.format_exc()))
