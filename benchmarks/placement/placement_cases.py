"""The graphs and clusters that placement is measured on."""

import itertools
import random
from collections.abc import Iterator
from pathlib import Path

from benchmarks.placement.convert import convert
from opweave.core.cluster import Cluster, Device, Link
from opweave.formats.assemble import assemble
from opweave.formats.read import read_graph
from opweave.formats.records import FileInput, FileOp, GraphFile
from opweave.planners.placement.instance import Instance

TENSORFLOW_GRAPHS = (
    "tensorflow-net/xor.meta",
    "tensorboard/mnist_graph.pbtxt",
    "tensorflow-net/word_cnn.meta",
    "tensorflow-net/att_rnn_untrained.meta.gz",
    "tensorflow-net/InceptionV3.meta.gz",
)


def instance_of(file: GraphFile, cluster: Cluster) -> Instance:
    workload = assemble(file)
    return Instance(workload.graph, workload.costs, cluster)


def four_devices(contention: bool = False) -> Cluster:
    devices = tuple(Device(f"gpu{host}", host, "gpu", speed) for host, speed in enumerate((1, 1, 0.5, 0.5)))
    return Cluster(devices, Link(10e9), contention)


def papers_cluster(seed: int, count: int = 50) -> Cluster:
    """Speeds from 10 to 100, a link of 10 to 60 for each pair, and 60% CPUs."""
    chance = random.Random(seed)
    kinds = ["cpu" if host < 0.6 * count else "gpu" for host in range(count)]
    devices = tuple(Device(f"{kind}{host}", host, kind, chance.uniform(10, 100)) for host, kind in enumerate(kinds))
    links = {pair: Link(chance.uniform(10, 60)) for pair in itertools.combinations(range(count), 2)}
    return Cluster(devices, Link(35), False, links)


def with_papers_costs(file: GraphFile, seed: int) -> GraphFile:
    """The real edges, groups and kinds, with work and output sizes from 1 to 100."""
    chance = random.Random(seed)
    for op in file.ops:
        work = chance.uniform(1, 100)
        op.seconds = dict.fromkeys(op.seconds, work) if isinstance(op.seconds, dict) else work
        op.output_bytes = chance.randint(1, 100)
        op.inputs = [item.op if isinstance(item, FileInput) else item for item in op.inputs]
    return file


def random_graph(count: int, seed: int, reach: int = 50, most_inputs: int = 3) -> GraphFile:
    """Each operator reads a few of the `reach` before it. Work and sizes are from 1 to 100."""
    chance = random.Random(seed)
    ops = []
    for number in range(count):
        earlier = range(max(number - reach, 0), number)
        inputs = chance.sample(earlier, min(chance.randint(1, most_inputs), len(earlier)))
        ops.append(
            FileOp(
                name=f"op{number}",
                seconds=chance.uniform(1, 100),
                output_bytes=chance.randint(1, 100),
                inputs=[f"op{source}" for source in inputs],
            )
        )
    return GraphFile(ops=ops)


def real_cases(data: Path, contention: bool = False, seed: int = 0) -> Iterator[tuple[str, Instance]]:
    for path in sorted(data.glob("pipedream/*.graph.txt")):
        yield path.name.partition(".")[0], instance_of(convert(path), four_devices(contention))
    for number, name in enumerate(TENSORFLOW_GRAPHS, 100 * seed):
        file = with_papers_costs(read_graph(data / name).file, number)
        yield Path(name).name.partition(".")[0], instance_of(file, papers_cluster(number))
