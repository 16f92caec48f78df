"""Max-min fair rates, by filling: the port with the least to offer each transfer fixes the rate of all that cross it.

Transfers on one route move alike, so the cost is O(R + P^2) for R routes and P ports in use.
"""

import math
from typing import NamedTuple

from opweave.simulator.tasks import NONE, Routes


class Traffic(NamedTuple):
    active: list[int]  # The routes in use.
    transfers: list[int]  # By route, as are the next two.
    bytes_per_s: list[float]  # Of each of its transfers.
    served_bytes: list[float]  # What a transfer would have sent had it always been on the route.
    left_per_s: list[float]  # The rest is scratch space: by port...
    unfixed: list[int]
    last_crossing: list[int]
    previous_crossing: list[int]  # ...and by position in `Routes.ports`.


def no_traffic(routes: Routes) -> Traffic:
    count, ports = len(routes.ports) // 2, len(routes.bytes_per_s)
    return Traffic(
        [0] * 0, [0] * count, [0.0] * count, [0.0] * count, [0.0] * ports, [0] * ports, [0] * ports, [0] * 2 * count
    )


def share(routes: Routes, traffic: Traffic) -> None:
    active, transfers, rate, _, left, unfixed, last, previous = traffic
    ports = routes.ports
    open_ports = [0] * 0
    for route in active:
        rate[route] = 0.0
        for crossing in range(2 * route, 2 * route + 2):
            port = ports[crossing]
            if unfixed[port] == 0:
                open_ports.append(port)
                left[port], last[port] = routes.bytes_per_s[port], NONE
            unfixed[port] += transfers[route]
            previous[crossing], last[port] = last[port], crossing
    count = len(open_ports)
    while True:
        tightest, fair, kept = NONE, math.inf, 0
        for position in range(count):
            port = open_ports[position]
            if unfixed[port]:
                open_ports[kept] = port
                kept += 1
                if left[port] < fair * unfixed[port] or tightest == NONE:
                    tightest, fair = port, left[port] / unfixed[port]
        if tightest == NONE:
            return
        count, crossing = kept, last[tightest]
        while crossing != NONE:
            route, other = crossing >> 1, ports[crossing ^ 1]
            if rate[route] == 0.0:
                rate[route] = fair
                left[other] -= fair * transfers[route]
                unfixed[other] -= transfers[route]
            crossing = previous[crossing]
        unfixed[tightest] = 0
