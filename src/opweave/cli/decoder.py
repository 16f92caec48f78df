"""The flags that describe how a language model's config is trained, and on what."""

import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from opweave.cli.options import check_count
from opweave.cli.scaling import read_site
from opweave.core.decoder import Sharding, Training, parse_precision
from opweave.core.errors import OpweaveError
from opweave.formats.limits import MAX_DEVICES, MAX_SEQUENCE_LENGTH

if TYPE_CHECKING:
    from opweave.predict.site import Site

SequenceLength = Annotated[int | None, typer.Option(help="For a config: the tokens in a sequence.")]
Precision = Annotated[str | None, typer.Option(help="For a config: bf16, fp16 or fp32.  [default: bf16]")]
TensorParallel = Annotated[int | None, typer.Option(help="For a config: the ranks that split each layer.")]
ShardGradients = Annotated[bool, typer.Option("--shard-gradients", help="For a config: ZeRO 2.")]
ShardWeights = Annotated[bool, typer.Option("--shard-weights", help="For a config: ZeRO 3, or FSDP.")]
Recompute = Annotated[bool, typer.Option("--recompute", help="For a config: compute every block again in backward.")]
PlainAttention = Annotated[bool, typer.Option("--plain-attention", help="For a config: keep the score matrices.")]


@dataclass(frozen=True)
class ConfigFlags:
    sequence_length: int | None
    precision: str | None
    tensor_parallel: int | None
    recompute: bool
    plain_attention: bool
    shard_gradients: bool = False
    shard_weights: bool = False

    def require_none(self, file: Path, **others: object) -> None:
        """`others` are further flags that only a config takes."""
        for name, value in (asdict(self) | others).items():
            if value is not None and value is not False:
                raise OpweaveError(
                    f"{file}: --{name.replace('_', '-')} needs a model's config.json, and this is not one."
                )

    def training(
        self,
        file: Path,
        batch_size: int | None,
        bytes_per_parameter: float | None = None,
        shard_optimizer: bool = False,
    ) -> Training:
        if self.sequence_length is None:
            raise OpweaveError(f"{file}: A config needs --sequence-length, the tokens in each sequence.")
        check_count("--sequence-length", self.sequence_length, MAX_SEQUENCE_LENGTH)
        check_count("--tensor-parallel", self.tensor_parallel, MAX_DEVICES)
        check_count("--batch-size", batch_size, 2**40)
        training = Training(
            sequence_length=self.sequence_length,
            batch_size=batch_size or 1,
            precision=parse_precision(self.precision or "bf16", "--precision"),
            tensor_parallel=self.tensor_parallel or 1,
            sharding=Sharding.of(shard_optimizer, self.shard_gradients, self.shard_weights),
            recompute=self.recompute,
            plain_attention=self.plain_attention,
        )
        return replace(training, bytes_per_parameter=bytes_per_parameter or training.bytes_per_parameter)


def read_gpu_site(
    precision: str,
    cluster: Path | None = None,
    calibration: Path | None = None,
    bandwidth: str | None = None,
    latency: str | None = None,
) -> tuple["Site", list[str]]:
    """With the GPUs' data sheets. Also returns notes."""
    from opweave.formats.cluster_file import read_cluster
    from opweave.formats.opening import blamed_on
    from opweave.predict.decoder.gpus import USUAL_KIND, notes_on_gpus, usual_host, with_data_sheets
    from opweave.predict.decoder.trust import with_gpu_costs

    site, _ = read_site(cluster, calibration, bandwidth, latency)
    kind = site.costs.gpu.kind if site.costs.gpu else USUAL_KIND
    gpus = read_cluster(cluster) if cluster else usual_host(kind)
    notes = notes_on_gpus(gpus, precision) if cluster else [f"Without --cluster, hosts have eight {kind} GPUs each."]
    with blamed_on(cluster or "without --cluster"):
        gpus = with_data_sheets(replace(gpus, network=site.cluster.network), precision)
    if site.is_one_host:
        gpus = replace(gpus, network=replace(gpus.network, bytes_per_s=math.inf))
    site = with_gpu_costs(replace(site, cluster=gpus, is_one_host=False), notes)
    return site, notes
