"""A parameter server's worker's actions in one step, as tasks that can be repeated for every worker and step.

    load -> turn -> pull -> receive -> forward ... backward -> push -> take -> update -> end

Tensors travel in bundles, which keep their count of messages. A worker, a server and each direction of each
connection serve one task at a time.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from opweave.core.rank_plan import Kind, RankAction
from opweave.planners.parameter_server import spread_weights
from opweave.planners.replica_plan import BACKWARD, FORWARD
from opweave.planners.worker_plan import plan_worker
from opweave.predict.point import Job
from opweave.predict.site import Site
from opweave.predict.step import WorkerStep

WAIT, WORKER, PULL, PUSH, SERVER, GATE = range(6)


class Visit:
    def __init__(self, step: WorkerStep, job: Job, site: Site, order: Sequence[int], pieces: int) -> None:
        self._step = step
        self._job = job
        self._receiving = site.receiving
        self._message_s = step.overheads.message_s
        self.names: list[str] = []
        self.resources: list[int] = []
        self.servers: list[int] = []
        self.amounts: list[float] = []  # Bytes of a transfer; else the seconds beyond its operators'.
        self.edges: list[tuple[int, int, int]] = []  # (earlier, later, the server whose latency is between or -1)
        self.updates: list[tuple[int, int]] = []  # (take, update)
        self._ops: list[Sequence[int]] = []
        sizes = [weight.size_bytes for weight in step.weights]
        self._parts = np.zeros((len(sizes), job.servers))
        for part in spread_weights(sizes, [1] * len(sizes), job.servers, [job.split_tensors] * len(sizes)):
            self._parts[part.weight, part.server] = part.stop - part.start
        self.bytes_by_server = self._parts.sum(axis=0)
        self.load = self._add("load", WAIT, step.loading_s, [])
        self._asked = [(self.load, server) for server in range(job.servers)]
        self.holds: list[int] = []  # By server: keeps the next pull back while this one should be leaving.
        for server in range(job.servers * (job.sharing == "turns")):
            self._asked[server] = self._add("turn", GATE, 0.0, [self._asked[server]], server), -1
            self.holds.append(self._add("turn", GATE, 0.0, [self._asked[server]], server))
        actions = plan_worker(step.graph, step.seconds, step.weights, order, pieces).actions[0]
        self.further_calls = self._add("further calls", WORKER, 0.0, self._forward(actions, pieces))
        self.end = self._add("end", WAIT, 0.0, self._backward(actions))
        self.op_seconds = np.array([step.samples_s[:, list(ops)].sum(axis=1) for ops in self._ops]).T  # By sample.
        if site.costs.lost_s_per_byte is not None:  # Traffic slows the passes. It does not delay what has arrived.
            sending_s = 2 * step.weight_bytes / site.cluster.network.bytes_per_s
            lost_s = step.weight_bytes / site.disturbance(step.compute_s, sending_s).bytes_per_s
            self.amounts = (self.amounts + lost_s * self.op_seconds.mean(axis=0) / step.compute_s).tolist()

    def seconds_on(self, resource: int, server: int = 0) -> float:
        return float(
            np.array(self.amounts)[(np.array(self.resources) == resource) & (np.array(self.servers) == server)].sum()
        )

    def _add(
        self,
        name: str,
        resource: int,
        amount: float,
        after: list[tuple[int, int]],
        server: int = 0,
        ops: Sequence[int] = (),
    ) -> int:
        self.edges += [(earlier, len(self.names), crossed) for earlier, crossed in after]
        self.names.append(name)
        self.resources.append(resource)
        self.servers.append(server)
        self.amounts.append(amount)
        self._ops.append(ops)
        return len(self.names) - 1

    def _send(self, name: str, weights: Sequence[int], server: int, after: tuple[int, int]) -> tuple[int, float] | None:
        """Returns its last task, and the receiver's time. Past its window, a tensor goes to the back of the queue."""
        sizes = self._parts[list(weights), server]
        if not (total := sizes.sum()):
            return None
        resource, first = PULL if name == "pull" else PUSH, np.minimum(sizes, self._job.window_bytes).sum()
        task = self._add(name, resource, first, [after], server)
        if first < total:
            task = self._add(name, resource, total - first, [(task, -1)], server)
        messages_s = np.count_nonzero(sizes) * (self._receiving.latency_s + self._message_s)
        return task, total / self._receiving.bytes_per_s + messages_s

    def _forward(self, actions: Sequence[RankAction], pieces: int) -> list[tuple[int, int]]:
        step = self._step
        order: list[int] = []
        groups = {}  # By how many weights have been waited for.
        for action in actions:
            if (action.kind, action.name) == (Kind.WAIT, "pull"):
                order.append(action.subject)
            elif action.name == FORWARD:
                groups[len(order)] = action.ops
        filled = np.cumsum([step.weights[number].size_bytes for number in order])
        even = np.searchsorted(filled, filled[-1] * np.arange(1, pieces) / pieces) + 1
        borders = sorted({0, len(order), *groups, *(even.tolist() if len(groups) < pieces / 2 else ())})
        awaited = [(self.load, -1)]
        for low, high in pairwise([0, *borders]):
            for server in range(self._job.servers):
                if sent := self._send("pull", order[low:high], server, self._asked[server]):
                    awaited.append((self._add("receive", WORKER, sent[1], [(sent[0], server)]), -1))
            if high in groups:
                awaited = [(self._add("forward", WORKER, step.overheads.piece_s, awaited, ops=groups[high]), -1)]
        return awaited

    def _backward(self, actions: Sequence[RankAction]) -> list[tuple[int, int]]:
        step = self._step
        latest = self.further_calls
        awaited = []
        for action in actions:
            if action.name == BACKWARD:
                latest = self._add("backward", WORKER, step.overheads.piece_s, [(latest, -1)], ops=action.ops)
            bucket = action.subject if action.kind is Kind.SEND else ()
            self.amounts[latest] += len(bucket) * (self._message_s + step.overheads.weight_s)
            for server in range(self._job.servers):
                if sent := self._send("push", bucket, server, (latest, -1)):
                    size_bytes = self._parts[list(bucket), server].sum()
                    take_s = sent[1] + step.overheads.pack_s_per_byte * size_bytes
                    take = self._add("receive", SERVER, take_s, [(sent[0], server)], server)
                    update_s = step.overheads.update_s_per_byte * size_bytes
                    self.updates.append((take, self._add("update", SERVER, update_s, [(take, -1)], server)))
                    awaited.append((self.updates[-1][1], server))
        return [*awaited, (latest, -1)]
