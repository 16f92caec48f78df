"""`opweave place`."""

from pathlib import Path
from typing import Annotated

import typer

from opweave.cli.options import (
    BytesPerParameter,
    CostsPath,
    GraphPath,
    Html,
    Json,
    Shapes,
    Trace,
    check_bytes_per_parameter,
    check_choice,
    parse_shapes,
    show,
)
from opweave.core.files import check_outputs, write_atomically
from opweave.core.units import parse_seconds
from opweave.planners.names import AUTO, PARTITIONERS, SCHEDULERS


def place(
    file: GraphPath,
    cluster: Annotated[Path, typer.Option(help="A TOML file of devices and links.")],
    partitioner: Annotated[str, typer.Option(help=f"auto, {', '.join(PARTITIONERS)}.")] = AUTO,
    scheduler: Annotated[str, typer.Option(help=f"auto, {', '.join(SCHEDULERS)}.")] = AUTO,
    compare: Annotated[
        bool, typer.Option("--compare", help="Tabulate every partitioner with every scheduler.")
    ] = False,
    budget: Annotated[str, typer.Option(help="How long auto may search.")] = "15s",
    seed: Annotated[int, typer.Option(help="Seeds the search.")] = 0,
    iterations: Annotated[int | None, typer.Option(min=0, help="Search this much instead: repeatable.")] = None,
    bytes_per_parameter: BytesPerParameter = None,
    costs: CostsPath = None,
    shape: Shapes = None,
    as_json: Json = False,
    html: Html = None,
    trace: Trace = None,
    output: Annotated[Path | None, typer.Option(help="Save the placement: DOT for .dot or .gv, else JSON.")] = None,
    device_map: Annotated[Path | None, typer.Option(help="Place whole PyTorch modules, and save their map.")] = None,
) -> None:
    """Place a graph's operators on unequal devices, and say how far from optimal that can be."""
    check_choice("--partitioner", partitioner, (AUTO, *PARTITIONERS))
    check_choice("--scheduler", scheduler, (AUTO, *SCHEDULERS))
    budget_s = parse_seconds(budget, "--budget")
    check_bytes_per_parameter(bytes_per_parameter)
    check_outputs(html, trace, output, device_map, inputs=(file, cluster, costs))

    import msgspec
    from rich.console import Console

    from opweave.core.check import check_placement
    from opweave.core.compiled import compiling_aside
    from opweave.formats.chrome_trace import encode_trace
    from opweave.formats.cluster_file import read_cluster
    from opweave.formats.dot import encode_dot
    from opweave.formats.opening import blamed_on
    from opweave.formats.read import read_graph
    from opweave.planners.placement.device_map import caveats_of
    from opweave.planners.placement.instance import Instance
    from opweave.planners.placement.placer import Placer
    from opweave.planners.placement.search import Effort, search
    from opweave.predict.memory import with_training_memory
    from opweave.predict.model_parallel import blocks_of
    from opweave.reports.placement import PlacementReport

    machines, workload = read_cluster(cluster), read_graph(file, costs, parse_shapes(shape))
    graph, notes = with_training_memory(workload, bytes_per_parameter)
    is_timed = partitioner == AUTO and iterations is None
    with blamed_on(f"{file} on {cluster}"), Console(stderr=True).status("Placing."), compiling_aside(is_timed) as late:
        blocks = blocks_of(workload, graph) if device_map else None
        instance = Instance(blocks.colocated() if blocks else graph, workload.costs, machines)
        placer = Placer(instance)
        compared = placer.every_pair() if compare else []
        if partitioner == AUTO:
            placement, heft = search(placer, scheduler, Effort(budget_s, iterations, seed)), placer.place("heft")
            compared += [placement] * compare
        else:
            placement, heft = placer.place(partitioner, scheduler), None
        check_placement(instance.graph, instance.costs, placement.plan, machines)
        if late:
            notes.append("The search was still being compiled, as it is once after installing. Later ones get further.")
        is_gpu = [device.is_accelerator for device in machines.devices]
        module_devices = blocks.device_map(placement.plan, is_gpu) if blocks else {}
        notes += caveats_of(module_devices)
        report = PlacementReport(
            instance, workload.file.source, placement, placer.bound, heft, compared, workload.unphased, notes
        )

    facts, timeline = report.facts, placement.timeline
    caption = [report.finding, *facts["notes"]]
    if device_map:
        facts["device_map"] = module_devices
        saved = {key: facts[key] for key in ("version", "makespan_s", "estimated", "notes", "device_map")}
        write_atomically(device_map, msgspec.json.format(msgspec.json.encode({"format": "opweave-device-map"} | saved)))
    if trace:
        write_atomically(trace, encode_trace([report.picture], caption))
    if output and output.suffix.lower() in (".dot", ".gv"):
        write_atomically(output, encode_dot(instance.graph, timeline, report.device_names, caption))
    elif output:
        write_atomically(output, msgspec.json.encode(facts))
    show(report, facts, as_json, html)
