import json
import os
import time
from pathlib import Path

import numpy as np

from opweave.core import compiled
from opweave.core.compiled import HotLoop, compiling_aside

SAMPLES = Path(__file__).parent.parent / "samples"


def test_a_search_does_not_wait_for_the_compiler(opweave, monkeypatch):
    monkeypatch.setattr(HotLoop, "is_ready", lambda *_: False)
    monkeypatch.setattr(HotLoop, "compiled", property(lambda _: None))
    flags = "--cluster", SAMPLES / "cluster-v1.toml", "--budget", "0.3s", "--json"
    facts = json.loads(opweave("place", SAMPLES / "graph-v1.json", *flags))
    assert facts["lower_bound_s"] <= facts["makespan_s"] <= facts["heft_s"]


def test_another_process_compiles_a_loop_meanwhile(tmp_path, monkeypatch):
    (tmp_path / "summing.py").write_text("def total(values):\n    return sum(values)\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    loop, values = HotLoop(__import__("summing").total), np.arange(5)
    with compiling_aside(has_deadline=True) as late:
        assert loop.for_size(compiled._STEPS_WORTH_COMPILING + 1)(values) == 10
        assert late == {loop} and not loop.compiled.signatures
        while not loop.is_ready(values):
            time.sleep(0.1)
        assert loop.for_size(1)(values) == 10
    assert loop.compiled.stats.cache_hits and not loop.compiled.stats.cache_misses
