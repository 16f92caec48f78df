"""Train architectures that others wrote through TrainStep, and compare every step with eager.

Each float32 step starts from the same weights and random state. It must give eager's loss, buffers and random
state, and each gradient within 0.5% in norm; the self-check must reject nothing. Twelve steps cover every layout and
kernel, and plans side by side.
"""

import argparse
import copy
import sys
import traceback
import warnings

import numpy as np
import torch
import transformers

import opweave
from benchmarks.measuring.gradients import differing_gradients
from benchmarks.measuring.harness import empty_cache
from benchmarks.workloads.architectures import ARCHITECTURES


def compare(name: str, steps: int) -> tuple[str, str]:
    """The outcome and its reason. A wrong result raises AssertionError."""
    torch.manual_seed(0)
    workload = ARCHITECTURES[name]()
    model, reference = workload.model, copy.deepcopy(workload.model)
    step = opweave.TrainStep(model, torch.optim.AdamW(model.parameters(), 1e-4), workload.loss_fn)
    for number in range(steps):
        batch = workload.make_batch()
        reference.load_state_dict(model.state_dict())
        reference.zero_grad()
        torch.manual_seed(number), np.random.seed(number)
        (expected := workload.loss_fn(reference, *batch)).backward()
        random_state = torch.get_rng_state()
        torch.manual_seed(number), np.random.seed(number)
        torch.testing.assert_close(step(*batch), expected, rtol=1e-3, atol=1e-5)
        assert torch.equal(torch.get_rng_state(), random_state), "the random state differs"
        torch.testing.assert_close(dict(model.named_buffers()), dict(reference.named_buffers()), rtol=1e-3, atol=1e-4)
        assert not (differing := differing_gradients(model, reference)), f"the gradients of {differing} differ"
    facts = step.report().to_dict()
    assert not facts["self_check"]["mismatches"], f"the self-check rejected {facts['self_check']['mismatches']}"
    assert not facts["audit"]["mismatches"], f"the audit found that {facts['audit']['mismatches']}"
    if facts["scheduled_fraction"] == 1:
        return "scheduled", "audited" if facts["audit"]["passed"] else "not audited"
    return f"{facts['scheduled_fraction']:.0%} scheduled", next(iter(facts["ran_eagerly"]), "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="architecture", default=list(ARCHITECTURES))
    parser.add_argument("--steps", type=int, default=12)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    outcomes = []
    with empty_cache("OPWEAVE_CACHE"):
        for name in options.names:
            try:
                outcome, reason = compare(name, options.steps)
            except Exception as error:
                traceback.print_exc()
                outcome, reason = "WRONG" if isinstance(error, AssertionError) else "CRASHED", repr(error)[:200]
            outcomes.append(outcome)
            print(f"{name:32}{outcome:16}{reason}", flush=True)
            torch.compiler.reset()
    wrong, crashed, scheduled = map(outcomes.count, ("WRONG", "CRASHED", "scheduled"))
    print(f"{len(outcomes)} architectures: {scheduled} fully scheduled, {wrong} wrong, {crashed} crashed.")
    sys.exit(bool(wrong or crashed))


if __name__ == "__main__":
    main()
