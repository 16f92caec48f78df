"""How to start an option: its code, its command, and which device takes which rank."""

import math
import shlex
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

from opweave.core.text import printable
from opweave.core.units import format_bytes
from opweave.planners.names import MODEL_PARALLEL, SINGLE
from opweave.predict.options import Option

_WEIGHTS = "model.safetensors"
_ON_ACCELERATORS = {
    "all-reduce": "torch.nn.parallel.DistributedDataParallel (DDP)",
    "pipeline": "torch.distributed.pipelining, with the schedule from `{export}`",
    MODEL_PARALLEL: "accelerate.dispatch_model(model, device_map={device_map!r})",
    "sync-ps": "parameter servers on torch.distributed.rpc",
    "async-ps": "parameter servers on torch.distributed.rpc",
}
_IN_TENSORFLOW = {
    SINGLE: "the default strategy, tf.distribute.get_strategy()",
    "all-reduce": "tf.distribute.{mirrored}",
    MODEL_PARALLEL: "tf.device, with the device_map that this option has under --json",
    "sync-ps": "tf.distribute.experimental.CentralStorageStrategy, or tf.compat.v1.train.SyncReplicasOptimizer",
    "async-ps": "tf.distribute.ParameterServerStrategy",
}


class Inputs(NamedTuple):
    """What `advise` was given, for a command that has to plan the same."""

    words: Sequence[str] = ("FILE",)  # The file, and the flags that `opweave pipeline` shares.
    device_names: Sequence[str] = ()


def code_of(option: Option, inputs: Inputs) -> str:
    """A comment, where no line of ours would run."""
    if not option.is_opweaves:
        return f"# Use {printable(matching_tool(option, inputs))}."
    job, profiled, keywords = option.job, option.step.options, []
    if option.step.clips:
        keywords.append(f"clip_grad_norm={profiled.clip_grad_norm or 'max_norm'}")
    if profiled.grad_scaler:
        keywords.append("grad_scaler=scaler")
    if profiled.schedule != "auto":
        keywords.append(f'schedule="{profiled.schedule}"')
    if profiled.threads:
        keywords.append(f"threads={profiled.threads}")
    if job.accumulate > 1:
        keywords.append(f"accumulate={job.accumulate}")
    if job.strategy != SINGLE:
        keywords.append(f"parallel=opweave.{_strategy(option)}")
    limit_bytes = profiled.memory_limit or math.inf
    if job.strategy in ("pipeline", MODEL_PARALLEL) or option.step.kept < 1:
        limit_bytes = min(limit_bytes, *(device.memory_bytes for device in option.devices[: option.point.workers]))
    if limit_bytes < math.inf:
        keywords.append(f"memory_limit={int(limit_bytes)}")
    if option.starts_apart:
        keywords.append(f'weights="{_WEIGHTS}"')
    if profiled.strict:
        keywords.append("strict=True")
    return f"step = opweave.TrainStep({', '.join(['model', 'optimizer', 'loss_fn', *keywords])})"


def _strategy(option: Option) -> str:
    job = option.job
    if job.strategy == MODEL_PARALLEL:
        return f'ModelParallel(partitioner="{job.schedule}")'
    if job.strategy == "all-reduce":
        switches = {"defer_updates": job.defer_updates, "shard_optimizer": job.shard_optimizer}
        return f"DataParallel({', '.join(f'{name}=True' for name, is_on in switches.items() if is_on)})"
    if job.strategy == "pipeline":
        keywords = [f"microbatches={job.microbatches}"]
        if job.schedule != "auto":
            keywords.append(f'schedule="{job.schedule}"')
        if job.replicas > 1:
            keywords.append(f"replicas={job.replicas}")
        return f"Pipeline({', '.join(keywords)})"
    return f"ParameterServer(servers={job.servers}, asynchronous={job.strategy == 'async-ps'})"


def export_command_of(option: Option, inputs: Inputs) -> str | None:
    """It plans a pipeline's schedule again, and saves it."""
    job, step, names = option.job, option.step, [device.name for device in option.devices]
    if job.strategy != "pipeline":
        return None
    flags: dict[str, object] = {"devices": option.point.workers // job.replicas, "microbatches": job.microbatches}
    flags |= {"schedule": job.schedule}
    if job.replicas > 1:
        flags["replicas"] = job.replicas
    if names != list(inputs.device_names[: len(names)]):
        flags["on"] = ",".join(names)
    if step.scale != 1:
        flags["batch-share"] = step.scale
    if step.kept < 1:
        flags["recomputed"] = round(1 - step.kept, 9)
    words = [word for flag, value in flags.items() for word in (f"--{flag}", str(value))]
    return shlex.join(["opweave", "pipeline", *inputs.words, *words, "--export", "order.csv"])


def matching_tool(option: Option, inputs: Inputs) -> str:
    job = option.job
    if option.step.is_tensorflow:
        hosts = {device.host for device in option.devices}
        mirrored = "MirroredStrategy" if len(hosts) == 1 else "MultiWorkerMirroredStrategy"
        tools = [_IN_TENSORFLOW[job.strategy].format(mirrored=mirrored)]
    else:
        details = {"export": export_command_of(option, inputs), "device_map": dict(option.device_map)}
        tools = [_ON_ACCELERATORS[job.strategy].format(**details)]
    if option.step.clips:
        tools.append("gradients clipped as in the profiled step")
    if job.shard_optimizer:
        tools.append("torch.distributed.optim.ZeroRedundancyOptimizer")
    if job.replicas > 1:
        tools.append(f"DDP over {job.replicas} such pipelines")
    if option.step.kept < 1:
        checkpoint = "tf.recompute_grad" if option.step.is_tensorflow else "torch.utils.checkpoint"
        tools.append(f"{checkpoint} for {1 - option.step.kept:.0%} of the activations")
    if job.accumulate > 1:
        tools.append(f"gradients accumulated over {job.accumulate} batches")
    return ", and ".join(tools)


def ranks_of(option: Option) -> list[dict[str, Any]]:
    """Servers are the first ranks. A node is one torchrun, which starts consecutive ranks on one host."""
    point, count = option.point, len(option.devices)
    order = [*range(point.workers, count), *range(point.workers)]
    nodes = (members for _, members in groupby(order, lambda number: option.devices[number].host))
    placed = [(node, number) for node, members in enumerate(nodes) for number in members]
    return [
        {
            "rank": rank,
            "node": node,
            "device": option.devices[number].name,
            "role": "worker" if number < point.workers else "server",
            "layers": list(point.layers[number]) if point.layers else None,
            "peak_bytes": round(point.memory_bytes[number]),
        }
        for rank, (node, number) in enumerate(placed)
    ]


def command_of(option: Option) -> str:
    if option.job.strategy == SINGLE or option.step.is_tensorflow:
        return "python train.py"
    if option.job.strategy == MODEL_PARALLEL and option.on_accelerators:
        return "python train.py"
    return torchrun_for([len(list(ranks)) for _, ranks in groupby(ranks_of(option), lambda rank: rank["node"])])


def torchrun_for(sizes: list[int]) -> str:
    """`sizes` has each host's count of ranks."""
    if len(sizes) == 1:
        return f"torchrun --standalone --nproc-per-node {sizes[0]} train.py"
    each = sizes[0] if len(set(sizes)) == 1 else "$DEVICES_USED_ON_THIS_HOST"
    place = "--node-rank $NODE_RANK --master-addr $FIRST_HOST"
    return f"torchrun --nnodes {len(sizes)} --nproc-per-node {each} {place} train.py"


def caveats_of(option: Option) -> list[str]:
    notes = []
    if option.starts_apart:
        need = format_bytes(option.step.footprint.start_bytes)
        notes.append(
            f"A rank that starts with the whole model needs {need} until it is cut, and not every device has that. "
            f"So build it on the meta device, with its weights in {_WEIGHTS}."
        )
    if option.step.kept < 1:
        notes.append(f"It fits only by recomputing {1 - option.step.kept:.0%} of the activations.")
    if option.device_map and not option.step.is_tensorflow and len({device.host for device in option.devices}) > 1:
        notes.append("dispatch_model needs its GPUs in one host. If they are, say so with per_host in the cluster.")
    if not option.is_opweaves:
        return [*notes, "opweave does not run this option, so the figures assume a tool that overlaps as well."]
    if option.job.strategy.endswith("-ps"):
        notes.append(
            "With ParameterServer, the first ranks call step.serve() instead of training: `if step.is_server`. It "
            "cannot save or load a checkpoint, or evaluate; --strategy chooses among the others."
        )
    if option.on_accelerators:
        notes.append("TrainStep has run on one kind of GPU only, and torch.compile was faster there.")
    elif other := next((device.kind for device in option.devices if "cpu" not in device.kind), None):
        notes.append(f'The kind {other!r} is taken to be a CPU. If it is not, write kind = "gpu" in the cluster.')
    return notes
