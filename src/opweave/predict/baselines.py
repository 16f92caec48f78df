"""The closed queueing network that predictions are compared with."""

from collections.abc import Sequence


def mean_value_analysis(workers: int, own_s: float, shared_s: Sequence[float]) -> float:
    """Steps per second, if each takes `own_s` of its worker and then each shared resource in turn, with no overlap."""
    queues, rate = [0.0] * len(shared_s), 0.0
    for count in range(1, workers + 1):
        waits_s = [seconds * (1 + queue) for seconds, queue in zip(shared_s, queues, strict=True)]
        rate = count / (own_s + sum(waits_s))
        queues = [rate * wait_s for wait_s in waits_s]
    return rate
