"""Runs a script under torch's profiler, and prints the seconds that its thread spent inside PyTorch's operators."""

import os
import runpy
import sys

import torch


def main() -> None:
    del sys.argv[0]
    sys.path[0] = os.path.dirname(sys.argv[0])
    with torch.autograd.profiler.profile() as profile:
        runpy.run_path(sys.argv[0], run_name="__main__")
    events = [event for event in profile.kineto_results.events() if event.name().startswith("aten::")]
    busy_ns = counted_until = 0
    for start, end in sorted((event.start_ns(), event.end_ns()) for event in events):  # Operators call others.
        busy_ns += max(end - max(start, counted_until), 0)
        counted_until = max(counted_until, end)
    print(busy_ns / 1e9)


if __name__ == "__main__":
    main()
