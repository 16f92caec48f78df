"""Python imports this at its start, because a trial puts this folder on PYTHONPATH.

The probe uses the standard library alone, since the script may run in an environment without opweave.
"""

import importlib.machinery
import importlib.util
import os
import sys

import opweave_probe


def _run_the_users_own() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    spec = importlib.machinery.PathFinder.find_spec(
        __name__, [path for path in sys.path if os.path.abspath(path) != here]
    )
    if spec and spec.loader:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if opweave_probe.FOLDER:
    import opweave_probe_tensorflow
    import opweave_probe_torch

    opweave_probe.after_import({**opweave_probe_torch.WATCHERS, **opweave_probe_tensorflow.WATCHERS})
_run_the_users_own()
