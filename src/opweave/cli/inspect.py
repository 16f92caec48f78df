"""`opweave inspect`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from opweave.cli.decoder import (
    ConfigFlags,
    PlainAttention,
    Precision,
    Recompute,
    SequenceLength,
    TensorParallel,
    read_gpu_site,
)
from opweave.cli.options import CostsPath, GraphPath, Html, Json, Shapes, check_count, parse_shapes, show
from opweave.core.decoder import Decoder
from opweave.core.errors import OpweaveError
from opweave.core.files import check_outputs, write_atomically

if TYPE_CHECKING:
    from opweave.formats.assemble import Workload


def inspect(
    file: GraphPath,
    cores: Annotated[int | None, typer.Option(help="Physical cores of all sockets. Else this machine's.")] = None,
    sockets: Annotated[int | None, typer.Option(help="Else this machine's, or 1 with --cores.")] = None,
    cluster: Annotated[Path | None, typer.Option(help="For a config: its GPUs. Else H100s.")] = None,
    batch_size: Annotated[int | None, typer.Option(help="For a config: the micro-batch.  [default: 1]")] = None,
    sequence_length: SequenceLength = None,
    precision: Precision = None,
    tensor_parallel: TensorParallel = None,
    recompute: Recompute = False,
    plain_attention: PlainAttention = False,
    costs: CostsPath = None,
    shape: Shapes = None,
    as_json: Json = False,
    html: Html = None,
    trace: Annotated[Path | None, typer.Option(help="Save a trace's simulated replay, for Perfetto.")] = None,
    output: Annotated[Path | None, typer.Option(help="Save what was read as a graph file.")] = None,
) -> None:
    """Show a graph's size, work, critical path, width and costliest operators, and the threads to run it with."""
    check_count("--cores", cores)
    check_count("--sockets", sockets)
    check_outputs(html, trace, output, inputs=(file, costs, cluster))

    import msgspec

    from opweave.formats.chrome_trace import encode_trace
    from opweave.formats.read import read_model
    from opweave.machine.cores import allowance
    from opweave.reports.inspection import Inspection

    cores, sockets = cores or allowance().cores, sockets or (1 if cores else allowance().sockets)
    if sockets > cores:
        raise OpweaveError(f"--sockets is {sockets}, but there are only {cores} cores in all. Give --cores too.")
    config_flags = ConfigFlags(sequence_length, precision, tensor_parallel, recompute, plain_attention)
    if isinstance(model := read_model(file, costs, parse_shapes(shape)), Decoder):
        workload = _graph_of_config(file, model, config_flags, batch_size, cluster)
    else:
        config_flags.require_none(file, batch_size=batch_size, cluster=cluster)
        workload = model
    report = Inspection(workload, cores, sockets)
    if trace:
        if not report.replay:
            raise OpweaveError(f"{file}: Only a PyTorch trace has a replay. For a graph, use opweave place --trace.")
        write_atomically(trace, encode_trace([report.replay], report.facts["notes"]))
    if output:
        write_atomically(output, msgspec.json.encode(workload.file))
    show(report, report.facts, as_json, html)


def _graph_of_config(
    file: Path, decoder: Decoder, flags: ConfigFlags, batch_size: int | None, cluster: Path | None
) -> "Workload":
    from opweave.formats.assemble import assemble
    from opweave.formats.gpu_costs import GpuCosts
    from opweave.formats.opening import blamed_on
    from opweave.predict.decoder.gpus import RankGrid
    from opweave.predict.decoder.graph import graph_of
    from opweave.predict.decoder.layers import DecoderLayers

    length = decoder.positions if flags.sequence_length is None else flags.sequence_length
    training = replace(flags, sequence_length=length).training(file, batch_size)
    site, notes = read_gpu_site(training.precision, cluster)
    with blamed_on(file):
        grid = RankGrid(site.for_job(training.tensor_parallel), stages=1, replicas=1)
        graph = graph_of(DecoderLayers(decoder, training, grid), GpuCosts())
        sizes = f"{training.batch_size:,} x {length:,} tokens in {training.precision}"
        graph.source.notes += [f"This is one rank's micro-batch of {sizes}.", *([] if cluster else notes[:1])]
        return assemble(graph)
