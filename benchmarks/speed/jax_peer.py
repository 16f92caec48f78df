"""Race `jax.jit` with optax's Adam, on networks written in both. Run nothing else meanwhile.

It needs the `bench` extra. Before any timing, both must give the same loss and gradients.
"""

import copy
import sys
import time
from typing import Any

import jax
import numpy as np
import optax
import torch

from benchmarks.measuring.arms import (
    LEARNING_RATE,
    Tuning,
    finish_close_races,
    interleave,
    plain_loop,
    scheduled,
    settle,
)
from benchmarks.measuring.harness import empty_cache, in_child, parse_arguments, print_table, serve_if_child
from benchmarks.workloads.jax_networks import TWINS, Twins, Weights, as_jax_batch, as_jax_weight
from opweave.machine.cores import processor
from opweave.runtime.cpu.build import load_executor


def _weights_of(model: torch.nn.Module) -> Weights:
    return {name: as_jax_weight(name, weight) for name, weight in model.named_parameters()}


class JaxArm:
    """One compiled call for the whole step, which reuses the memory of the weights and the optimizer's state."""

    def __init__(self, twins: Twins) -> None:
        optimizer, weights = optax.adam(LEARNING_RATE), _weights_of(twins.workload.model)

        def step(weights: Weights, state: Any, *batch: jax.Array) -> tuple[Any, ...]:
            loss, gradients = jax.value_and_grad(twins.jax_loss)(weights, *batch)
            changes, state = optimizer.update(gradients, state)
            return loss, optax.apply_updates(weights, changes), state

        self._step, self._make_batch = jax.jit(step, donate_argnums=(0, 1)), twins.workload.make_batch
        self._state = [weights, optimizer.init(weights)]

    def timed_step_s(self) -> float:
        batch = as_jax_batch(self._make_batch())
        began = time.perf_counter()
        loss, *self._state = self._step(*self._state, *batch)
        loss.block_until_ready()
        return time.perf_counter() - began


def check_alike(twins: Twins) -> None:
    model, batch = copy.deepcopy(twins.workload.model), twins.workload.make_batch()
    loss, gradients = jax.jit(jax.value_and_grad(twins.jax_loss))(_weights_of(model), *as_jax_batch(batch))
    expected = twins.workload.loss_fn(model, *batch)
    expected.backward()
    np.testing.assert_allclose(loss, expected.item(), rtol=1e-4)
    for name, weight in model.named_parameters():
        largest = weight.grad.abs().max().item()
        np.testing.assert_allclose(gradients[name], as_jax_weight(name, weight.grad), atol=1e-3 * largest)


def race(name: str, rounds: int) -> dict[str, float]:
    torch.manual_seed(0)
    twins = TWINS[name]()
    check_alike(twins)
    ours = scheduled(twins.workload, "auto")
    settle(ours)
    finish_close_races(ours)
    # Long visits, since each library's threads spin for a while after its last step.
    arms = {"eager": plain_loop(twins.workload, Tuning()), "jax": JaxArm(twins), "opweave": ours}
    seconds = interleave(arms, rounds, visit_s=0.4)
    return {f"{arm} ms": seconds[arm] * 1e3 for arm in arms} | {"opweave / jax": seconds["jax"] / seconds["opweave"]}


def main() -> None:
    options = parse_arguments(__doc__, list(TWINS), rounds=12)
    rows = {}
    with empty_cache("OPWEAVE_CACHE"):
        load_executor()
        for name in options.models:
            rows[name] = in_child("race", name, options.rounds)
            print(name, rows[name], file=sys.stderr, flush=True)
    print(f"{processor()[0]}; jax {jax.__version__}")
    print_table(rows, means=["opweave / jax"])


if __name__ == "__main__":
    serve_if_child({"race": race})
    main()
