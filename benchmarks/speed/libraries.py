"""Times the recipes end to end, with and without opweave, and checks `saved_s`. Run nothing else meanwhile.

Each run is a process of its own, with no stored plans. The clock covers all of its script but the imports.
"""

import argparse
import ast
import contextlib
import os
import runpy
import shutil
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.measuring.harness import empty_cache, in_child, print_table, serve_if_child
from opweave.machine.cores import processor
from opweave.runtime.cpu.build import executor_problem

BENCHMARKS = Path(__file__).parents[1]
# The script, its arguments, and the path from its globals to the compiled function.
RUNS = {
    "sac": ("../examples/sb3_sac.py", "5000", "model.update"),
    "ppo": ("../examples/sb3_ppo.py", "40000", "model.update"),
    "burgers": ("../examples/deepxde_burgers.py", "3000 --only-adam", "model.train_step"),
    "gin": ("../examples/pyg_gin.py", "2000", "step"),
    "gp": ("workloads/scripts/exact_gp.py", "1500", "step"),
    "ode": ("workloads/scripts/adaptive_ode.py", "1500", "step"),
}


def measure(name: str, is_eager: bool) -> dict[str, Any]:
    script, arguments, path = RUNS[name]
    shutil.rmtree(Path(os.environ["OPWEAVE_CACHE"]) / "plans", ignore_errors=True)
    os.environ["DDE_BACKEND"] = "pytorch"
    sys.argv = [script, *arguments.split(), *["--eager"] * is_eager]
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere), contextlib.redirect_stderr(nowhere):
        imports = [
            line
            for line in ast.parse((BENCHMARKS / script).read_text()).body
            if isinstance(line, ast.Import | ast.ImportFrom)
        ]
        exec(ast.unparse(ast.Module(imports, [])), {})
        began = time.perf_counter()
        names = runpy.run_path(str(BENCHMARKS / script), run_name="recipe")
        seconds = time.perf_counter() - began
    return {"seconds": seconds, "saved_s": None if is_eager else eval(path, names).report().to_dict()["saved_s"]}


def compare(name: str, rounds: int) -> dict[str, float]:
    pairs = [(in_child("measure", name, True), in_child("measure", name, False)) for _ in range(rounds)]
    eager_s, own_s = (median(run["seconds"] for run in runs) for runs in zip(*pairs, strict=True))
    return {
        "eager s": eager_s,
        "opweave s": own_s,
        "speed-up": eager_s / own_s,
        "difference s": eager_s - own_s,
        "saved_s": median(own["saved_s"] for _, own in pairs),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(processor()[0])
    with empty_cache("OPWEAVE_CACHE"):
        assert executor_problem() is None  # It is built once for a machine.
        print_table({name: compare(name, options.rounds) for name in options.runs}, means=[])


if __name__ == "__main__":
    serve_if_child({"measure": measure})
    main()
