"""Widens a simulation's interval by what the simulation cannot see.

Three errors are taken as independent and log-normal: the spread of the simulated runs; that of the computing time;
and that of communication, in proportion to how busy the links are, since what should be hidden may not be.
"""

import math
from dataclasses import replace

import numpy as np

from opweave.predict.point import SERVER_LINK, WORKER_LINKS, Point
from opweave.predict.site import Site
from opweave.predict.step import WorkerStep

# Standard deviations, as shares.
COMPUTING_ERROR = 0.03
_ESTIMATED_TIMES_ERROR = 0.5
_NETWORK_MODEL_ERROR = 0.06
_UNCALIBRATED_ERROR = 0.2
_NINE_TENTHS = 1.645


def interval_around(rate: float, error: float) -> tuple[float, float]:
    return rate / math.exp(_NINE_TENTHS * error), rate * math.exp(_NINE_TENTHS * error)


def with_errors(point: Point, step: WorkerStep, site: Site) -> Point:
    computing_error = math.hypot(COMPUTING_ERROR, step.noise)
    if step.workload.file.source.times == "estimated":
        computing_error = _ESTIMATED_TIMES_ERROR
    measured = site.costs.error
    network_error = _UNCALIBRATED_ERROR if measured is None else math.hypot(_NETWORK_MODEL_ERROR, measured)
    share = point.share_beyond_computing
    busy = max(share, point.shares.get(WORKER_LINKS, 0.0), point.shares.get(SERVER_LINK, 0.0))
    unseen = _NINE_TENTHS * math.hypot((1 - share) * computing_error, busy * network_error)
    low, high = np.hypot(np.log(np.array(point.interval) / point.steps_per_s), unseen).tolist()
    return replace(point, interval=(point.steps_per_s / math.exp(low), point.steps_per_s * math.exp(high)))
