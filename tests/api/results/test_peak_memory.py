"""A job that fits in eager fits in ours. Each test reads the resident memory of a process of its own, in MiB."""

import textwrap

import pytest
from programs import run

TOOLS = """
import ctypes, gc, os, re, time, numpy, psutil
from pathlib import Path

def resident():
    return psutil.Process().memory_info().rss >> 20

def peak_of(work):
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    work()
    return int(re.search(r"VmHWM:\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) >> 10

def trainer(route, model, loss_fn):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    if route == "step":
        return opweave.TrainStep(model, optimizer, loss_fn, strict=True)
    if route != "function":
        called = torch.compile(model, backend="opweave") if route == "backend" else model
        return PlainLoop(called, optimizer, loss_fn)

    def train(*batch):
        optimizer.zero_grad()
        loss_fn(model, *batch).backward()
        optimizer.step()

    return opweave.compile(train, strict=True)

def peak_in_training(route, make_model, loss_fn, *batch, calls=3):
    def train():
        step = trainer(route, make_model(), loss_fn)
        for _ in range(calls):
            step(*batch)

    torch.compiler.reset()
    return peak_of(train)

def mean_square(model, x):
    return model(x).square().mean()

def tower(layers):
    return nn.Sequential(*(m for _ in range(layers) for m in (nn.Linear(8, 8), nn.Tanh())))

peak_in_training("step", lambda: tower(1), mean_square, torch.ones(2, 8), calls=2)  # Loads all that is loaded once.
base = resident()
"""


def figures(program, **environment):
    """Above what the process held before, so that a small job is judged as a large one would be."""
    output, _ = run(TOOLS + textwrap.dedent(program), **environment)
    return [int(word) for word in output.split()]


@pytest.mark.parametrize(
    "job",
    [
        "lambda: nn.Sequential(nn.Embedding(50_000, 4), nn.Linear(4, 50_000)), classify, *[torch.arange(320)] * 2",
        "lambda: nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(24))), mean_square, torch.ones(2, 1024)",
    ],
    ids=["logits", "weights"],
)
def test_the_first_calls_need_little_more_than_eager(job):
    eager, *ours = figures(f"""
        for route in ("eager", "step", "function", "backend"):
            print(peak_in_training(route, {job}) - base)
    """)
    assert max(ours) <= 1.25 * eager + 16


def test_idle_memory_gives_way_to_other_work_and_stays_out_of_workers():
    training, in_torch, in_numpy, in_worker = figures("""
        step, x = trainer("step", tower(12), mean_square), torch.ones(400_000, 8)
        print(peak_of(lambda: [step(x) for _ in range(3)]) - base)
        print(peak_of(lambda: torch.ones(40 << 20)) - base)
        step(x)
        print(peak_of(lambda: [(numpy.ones(1 << 20), time.sleep(0.01)) for _ in range(20)]) - base)
        step(x)
        for _ in torch.utils.data.DataLoader(range(1), num_workers=1):
            step(x)
            print(psutil.Process().children()[0].memory_full_info().uss >> 20)
    """)
    assert training > 150  # As much as the other work takes.
    assert max(in_torch, in_numpy) <= 1.25 * training
    assert in_worker < 60


def test_a_region_frees_its_activations_while_it_makes_its_gradients():
    program = """
        size = 1 << 20  # Each layer's weight is as large as its activation.
        layers = lambda: nn.Sequential(*(nn.PReLU(size, init=1.0) for _ in range(32)))
        for route in ("eager", "backend"):
            print(peak_in_training(route, layers, mean_square, torch.ones(1, size), calls=3) - base)
    """
    eager, ours = figures(program, MALLOC_MMAP_THRESHOLD_="1000000")  # Gaps in malloc's heap would raise eager's peak.
    assert ours <= 1.25 * eager


def test_a_sweep_over_widths_leaves_little_behind():
    first, last = figures("""
        for width in range(20, 56, 7):
            convolutions = lambda: nn.Sequential(*(nn.Conv2d(width + n, width + n + 1, 3) for n in range(3)))
            peak_in_training("step", convolutions, mean_square, torch.ones(2, width, 12, 12), calls=9)
            if width in (27, 55):
                print(peak_of(lambda: None))
    """)
    assert last - first <= 4 * 1.5
