"""Widens a simulation's interval by what the simulation cannot see.

Three errors are taken as independent and log-normal: the spread of the simulated runs; that of the computing time;
and that of communication, in proportion to its share of the step.
"""

import math
from dataclasses import replace

import numpy as np

from opweave.predict.point import Point
from opweave.predict.site import Site
from opweave.predict.step import WorkerStep

# Standard deviations, as shares.
COMPUTING_ERROR = 0.03
_ESTIMATED_TIMES_ERROR = 0.5
_NETWORK_MODEL_ERROR = 0.06
_UNCALIBRATED_ERROR = 0.2
_NINE_TENTHS = 1.645


def with_errors(point: Point, step: WorkerStep, site: Site) -> Point:
    computing_error = math.hypot(COMPUTING_ERROR, step.noise)
    if step.workload.file.source.times == "estimated":
        computing_error = _ESTIMATED_TIMES_ERROR
    measured = site.costs.error
    network_error = _UNCALIBRATED_ERROR if measured is None else math.hypot(_NETWORK_MODEL_ERROR, measured)
    share = point.share_beyond_computing
    unseen = _NINE_TENTHS * math.hypot((1 - share) * computing_error, share * network_error)
    low, high = np.hypot(np.log(np.array(point.interval) / point.steps_per_s), unseen).tolist()
    return replace(point, interval=(point.steps_per_s / math.exp(low), point.steps_per_s * math.exp(high)))
