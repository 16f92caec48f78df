"""`opweave advise`."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from opweave.cli.decoder import (
    ConfigFlags,
    PlainAttention,
    Precision,
    Recompute,
    SequenceLength,
    ShardGradients,
    ShardWeights,
    TensorParallel,
    read_gpu_site,
)
from opweave.cli.options import (
    BytesPerParameter,
    CostsPath,
    GraphPath,
    Html,
    Json,
    Output,
    Shapes,
    check_bytes_per_parameter,
    check_choice,
    check_count,
    parse_shapes,
    show,
)
from opweave.cli.scaling import BatchSize, CalibrationPath, Loading, checked_step, parse_workers, read_site
from opweave.core.decoder import Decoder, Training
from opweave.core.errors import OpweaveError
from opweave.core.files import check_outputs, write_atomically
from opweave.planners.names import ADVISED_STRATEGIES, SINGLE

if TYPE_CHECKING:
    from opweave.predict.step import WorkerStep
    from opweave.reports.advice import AdviceReport
    from opweave.reports.splits import SplitsReport

_SEQUENCES_FOR_A_GPU = 8
_NO_GRADIENT_SIZES = (
    "Nothing is ranked, since the trace has no gradient sizes: record a backward pass, with record_shapes=True."
)


def advise(
    file: GraphPath,
    cluster: Annotated[Path | None, typer.Option(help="A TOML file of devices, links and prices.")] = None,
    workers: Annotated[str | None, typer.Option(help="The counts to try, such as 1-16. Else up to all.")] = None,
    global_batch: Annotated[int | None, typer.Option(help="Keep this many samples in each update.")] = None,
    strategy: Annotated[str | None, typer.Option(help=f"Choose among: {','.join(ADVISED_STRATEGIES)}.")] = None,
    calibration: CalibrationPath = None,
    batch_size: BatchSize = None,
    loading: Loading = None,
    bytes_per_parameter: BytesPerParameter = None,
    sequence_length: SequenceLength = None,
    precision: Precision = None,
    tensor_parallel: TensorParallel = None,
    recompute: Recompute = False,
    plain_attention: PlainAttention = False,
    shard_optimizer: Annotated[bool, typer.Option("--shard-optimizer", help="For a config: ZeRO 1.")] = False,
    shard_gradients: ShardGradients = False,
    shard_weights: ShardWeights = False,
    costs: CostsPath = None,
    shape: Shapes = None,
    as_json: Json = False,
    html: Html = None,
    trace: Annotated[Path | None, typer.Option(help="Save the winner's synthetic trace, for Perfetto.")] = None,
    output: Output = None,
) -> None:
    """Rank data parallel, pipeline, model parallel and parameter servers, and print the code for the fastest.

    For a language model's config.json, rank its splits, and print the settings for Megatron-LM and torchtitan.
    From a GPU trace, also estimate what a CUDA graph and a second stream would gain; that needs no cluster.
    """
    check_count("--global-batch", global_batch, 2**40)
    counts = None if workers is None else parse_workers(workers)
    strategies = ADVISED_STRATEGIES if strategy is None else tuple(name.strip() for name in strategy.split(","))
    for name in strategies:
        check_choice("--strategy", name, ADVISED_STRATEGIES)
    check_bytes_per_parameter(bytes_per_parameter)
    check_outputs(html, trace, output, inputs=(file, costs, cluster, calibration))

    from rich.console import Group

    from opweave.formats.chrome_trace import encode_trace
    from opweave.formats.read import read_model
    from opweave.predict.one_gpu import estimate_one_gpu
    from opweave.reports.one_gpu import OneGpuReport

    request = _Request(file, cluster, calibration, counts, global_batch, strategies)
    model = read_model(file, costs, parse_shapes(shape))
    config_flags = ConfigFlags(
        sequence_length, precision, tensor_parallel, recompute, plain_attention, shard_gradients, shard_weights
    )
    ranking: AdviceReport | SplitsReport | None = None
    one_gpu, notes = None, []
    if isinstance(model, Decoder):
        if loading:
            raise OpweaveError(f"{file}: Loading data is not modelled for a config, so leave out --loading.")
        least = config_flags.training(file, batch_size, bytes_per_parameter, shard_optimizer)
        ranking = _ranked_splits(request, model, least, tensor_parallel, batch_size)
    else:
        config_flags.require_none(file, shard_optimizer=shard_optimizer)
        one_gpu = OneGpuReport(estimate) if (estimate := estimate_one_gpu(model)) else None
        if not one_gpu and not cluster:
            raise OpweaveError(f"{file}: It is not a trace with GPU kernels, so advice on it needs --cluster.")
        if cluster and one_gpu and not any(op.parameter_bytes for op in model.graph.ops):
            notes = [_NO_GRADIENT_SIZES]
        elif cluster:
            shared = {
                "cluster": cluster,
                "calibration": calibration,
                "costs": costs,
                "bytes-per-parameter": bytes_per_parameter,
            }
            words = [word for flag, value in shared.items() if value for word in (f"--{flag}", str(value))]
            ranking = _ranked(request, checked_step(file, model, batch_size, loading, bytes_per_parameter), words)
    if trace and not ranking:
        raise OpweaveError("--trace saves the winner of a ranking, and there is none.")
    if trace and ranking and (draw := ranking.winner.point.draw):
        write_atomically(trace, encode_trace([draw()], [ranking.finding, *ranking.facts["notes"]]))
    facts = ranking.facts if ranking else {"format": "opweave-advice", "version": 1, "options": [], "notes": notes}
    facts["one_gpu"] = one_gpu and one_gpu.facts
    show(Group(*([ranking] if ranking else notes), *([one_gpu] if one_gpu else [])), facts, as_json, html, output)


@dataclass(frozen=True)
class _Request:
    file: Path
    cluster: Path | None
    calibration: Path | None
    counts: list[int] | None
    global_batch: int | None
    strategies: Sequence[str]

    def counts_within(self, devices: int, notes: list[str]) -> list[int]:
        """Empty if none were asked for."""
        counts = self.counts or []
        if counts and counts[0] > devices:
            raise OpweaveError(
                f"{self.cluster}: It has {devices} devices, too few for --workers {counts[0]}. Raise a count in it."
            )
        if counts and counts[-1] > devices:
            notes.append(f"The cluster has {devices} devices, so more workers were not tried.")
        return [count for count in counts if count <= devices]

    @contextmanager
    def searching(self) -> Iterator[None]:
        from rich.console import Console

        from opweave.formats.opening import blamed_on

        with blamed_on(f"{self.file} on {self.cluster}"), Console(stderr=True).status("Simulating each option."):
            yield


def _none_can_run(dropped: Iterable[tuple[str, str]]) -> OpweaveError:
    reasons = {strategy: f"{strategy}: {reason}" for strategy, reason in dropped}
    why = " ".join(reasons.values()) or "The strategies that --strategy names do not suit these counts of workers."
    return OpweaveError(f"No option can run. {why}")


def _ranked(request: _Request, step: "WorkerStep", shared_flags: list[str]) -> "AdviceReport":
    from opweave.predict.advice import Adviser, default_counts
    from opweave.reports.advice import AdviceReport
    from opweave.reports.launch import Inputs

    site, notes = read_site(request.cluster, request.calibration)
    devices = site.cluster.devices
    notes += step.notes_on(devices)
    counts = request.counts_within(len(devices), notes) or default_counts(len(devices))
    with request.searching():
        adviser = Adviser(step, site, request.global_batch, request.strategies)
        if not (options := adviser.ranked(counts)):
            raise _none_can_run(adviser.dropped)
    inputs = Inputs([str(request.file), *shared_flags], [device.name for device in devices])
    return AdviceReport(step, options, adviser.dropped, notes, inputs)


def _ranked_splits(
    request: _Request, decoder: Decoder, least: Training, tensor_parallel: int | None, batch_size: int | None
) -> "SplitsReport":
    from opweave.predict.decoder.graph import source_of
    from opweave.predict.decoder.splits import Choices, SplitSearch
    from opweave.reports.splits import SplitsReport

    if request.cluster is None:
        raise OpweaveError(f"{request.file}: Advice on a config needs --cluster, with the GPUs to split it over.")
    strategies = [name for name in (SINGLE, "all-reduce", "pipeline") if name in request.strategies]
    if not strategies:
        raise OpweaveError(
            f"{request.file}: A config is split under all-reduce or pipeline, and --strategy has neither."
        )
    site, notes = read_gpu_site(least.precision, request.cluster, request.calibration)
    devices = len(site.cluster.devices)
    counts = request.counts_within(devices, notes)
    global_batch = request.global_batch or _SEQUENCES_FOR_A_GPU * max(counts, default=devices)
    if not request.global_batch:
        notes.append(f"Without --global-batch, a step has {_SEQUENCES_FOR_A_GPU} sequences for each GPU.")
    with request.searching():
        search = SplitSearch(decoder, least, site, global_batch, Choices(strategies, tensor_parallel, batch_size))
        if not (splits := search.ranked(counts)):
            raise _none_can_run(search.dropped)
    if not counts and splits[0].point.workers < devices:
        note = f"It leaves some of the {devices} GPUs idle, since the work divides better among fewer."
        if global_batch % devices:
            note += f" A global batch of {max(round(global_batch / devices), 1) * devices:,} would divide among all."
        notes.append(note)
    return SplitsReport(source_of(decoder), splits, search.dropped, notes)
