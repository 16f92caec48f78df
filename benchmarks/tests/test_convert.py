import msgspec
import pytest

from benchmarks.placement.convert import convert
from opweave.formats.assemble import assemble
from opweave.formats.read import parse_graph


@pytest.mark.parametrize("folder", ["pipedream", "dnn-partitioning"])
def test_every_converted_graph_opens_and_survives_saving(data, folder):
    paths = [path for path in (data / folder).iterdir() if not path.name.startswith("LICENSE")]
    assert paths
    for path in paths:
        workload = assemble(convert(path))
        assert assemble(parse_graph(msgspec.json.encode(workload.file))).graph == workload.graph
