"""Checks opweave on a GPU, or on many cores, in at most 8 minutes for each. Run nothing else meanwhile.

It needs no installation and no network: only opweave's dependencies, transformers, and pytest with its plug-ins.
Each case has a process and a time limit of its own. checkup.json and checkup.md are rewritten as each case ends.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[1:1] = [str(ROOT / "src"), str(ROOT)]

from benchmarks.checkup_cases.cases import Case, Results, run_part  # noqa: E402
from opweave.machine.cores import allowance  # noqa: E402

_PART_S = 8 * 60
_GPU_MODELS = ("densenet121", "mobilenet", "resnet50", "bert")
_GPU_TESTS = ("models", "transformers", "settings", "captures", "room")
_CORE_MODELS = ("inception", "bert", "resnet50")


def measuring(name: str, limit_s: float, function: str, *arguments: object) -> Case:
    return Case.calling(name, limit_s, f"benchmarks.checkup_cases.checkup_{function}", *arguments)


def gpu_stages(is_rehearsal: bool) -> list[list[Case]]:
    """Nothing in the first stage is timed, so its cases run side by side while Inductor fills its cache."""
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", "--show-capture=no"]
    untimed = [Case(f"tests: {name}", 170, [*pytest, str(ROOT / f"tests/gpu/test_{name}.py")]) for name in _GPU_TESTS]
    untimed += [measuring(f"torch.compile: {name}", 170, "gpu.compiled", name, is_rehearsal) for name in _GPU_MODELS]
    untimed.append(measuring("one NCCL rank", 170, "gpu.one_rank", is_rehearsal))
    races = [measuring(f"race: {name}", 75, "gpu.raced", name, is_rehearsal) for name in _GPU_MODELS]
    return [untimed, *([race] for race in races)]


def core_stages(cores: int) -> list[list[Case]]:
    def race(model: str, count: int) -> Case:
        return measuring(f"{model} on {count} cores", 150, "cores.raced", model, count)

    first, second, third = _CORE_MODELS
    fewer = [count for count in (8, 4, 2) if count < cores]
    cases = [
        measuring("building the executor", 150, "cores.built"),
        race(first, cores),
        measuring("64 waiting lanes", 60, "cores.waiting"),
        race(second, cores),
        measuring(f"{first} on ranks", 150, "cores.on_ranks", first, cores),
        *(race(first, count) for count in fewer),
        race(third, cores),
        *(race(model, count) for count in fewer for model in (second, third)),
    ]
    return [[case] for case in cases]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--cores", action="store_true")
    parser.add_argument("--rehearse", action="store_true", help="run the GPU's cases on the CPU, with small models")
    parser.add_argument("--only", default="", metavar="TEXT", help="the cases whose name contains this")
    parser.add_argument("--out", type=Path, default=Path("checkup"), metavar="FOLDER")
    options = parser.parse_args()
    if not (options.gpu or options.cores):
        parser.error("give --gpu, --cores or both")
    paths = [ROOT / "src", ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    results, parts = Results(options.out), {}
    if options.gpu:
        parts[measuring("GPU", 60, "gpu.machine", options.rehearse)] = gpu_stages(options.rehearse)
    if options.cores:
        parts[measuring("cores", 60, "cores.machine")] = core_stages(allowance().cores)
    with tempfile.TemporaryDirectory() as folder:
        for variable in ("OPWEAVE_CACHE", "TORCHINDUCTOR_CACHE_DIR"):
            os.environ.setdefault(variable, str(Path(folder, variable)))
        for probe, stages in parts.items():
            chosen = [[case for case in stage if options.only in case.name] for stage in stages]
            run_part(probe, chosen, _PART_S, results)
    print(f"Wrote checkup.json and checkup.md in {options.out}.")
    sys.exit(int(results.has_failures))


if __name__ == "__main__":
    main()
