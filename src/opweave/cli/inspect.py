"""`opweave inspect`."""

from pathlib import Path
from typing import Annotated

import typer

from opweave.cli.options import CostsPath, GraphPath, Html, Json, check_count, show
from opweave.core.errors import OpweaveError
from opweave.core.files import check_outputs, write_atomically


def inspect(
    file: GraphPath,
    cores: Annotated[int | None, typer.Option(help="Physical cores of all sockets. Else this machine's.")] = None,
    sockets: Annotated[int | None, typer.Option(help="Else this machine's, or 1 with --cores.")] = None,
    costs: CostsPath = None,
    as_json: Json = False,
    html: Html = None,
    trace: Annotated[Path | None, typer.Option(help="Save a trace's simulated replay, for Perfetto.")] = None,
    output: Annotated[Path | None, typer.Option(help="Save what was read as a graph file.")] = None,
) -> None:
    """Show a graph's size, work, critical path, width and costliest operators, and the threads to run it with."""
    check_count("--cores", cores)
    check_count("--sockets", sockets)
    check_outputs(html, trace, output, inputs=(file, costs))

    import msgspec

    from opweave.formats.chrome_trace import encode_trace
    from opweave.formats.read import read_graph
    from opweave.machine.cores import allowance
    from opweave.reports.inspection import Inspection

    cores, sockets = cores or allowance().cores, sockets or (1 if cores else allowance().sockets)
    if sockets > cores:
        raise OpweaveError(f"--sockets is {sockets}, but there are only {cores} cores in all. Give --cores too.")
    workload = read_graph(file, costs)
    report = Inspection(workload, cores, sockets)
    if trace:
        if not report.replay:
            raise OpweaveError(f"{file}: Only a PyTorch trace has a replay. For a graph, use opweave place --trace.")
        write_atomically(trace, encode_trace([report.replay], report.facts["notes"]))
    if output:
        write_atomically(output, msgspec.json.encode(workload.file))
    show(report, report.facts, as_json, html)
