"""Runs generated programs on two ranks, under DistributedDataParallel and under `DataParallel`, and compares them.

`python -m generator.on_ranks --help`, with `tests` and `tests/distributed` on the path, explains a long run.
"""
