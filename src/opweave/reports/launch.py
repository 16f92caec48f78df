"""How to start an option: its code, its command, and which device takes which rank."""

import math
from itertools import groupby
from typing import Any

from opweave.predict.options import MODEL_PARALLEL, SINGLE, Option

_WEIGHTS = "model.safetensors"
_ON_ACCELERATORS = {
    "all-reduce": "torch.nn.parallel.DistributedDataParallel (DDP)",
    "pipeline": "torch.distributed.pipelining, with the schedule from `opweave pipeline {flags} --export order.csv`",
    MODEL_PARALLEL: "the device map from `opweave place --device-map`",
    "sync-ps": "parameter servers on torch.distributed.rpc",
    "async-ps": "parameter servers on torch.distributed.rpc",
}
_IN_TENSORFLOW = {
    SINGLE: "the default strategy, tf.distribute.get_strategy()",
    "all-reduce": "tf.distribute.{mirrored}",
    MODEL_PARALLEL: "tf.device, with the placement from `opweave place`",
    "sync-ps": "tf.distribute.experimental.CentralStorageStrategy, or tf.compat.v1.train.SyncReplicasOptimizer",
    "async-ps": "tf.distribute.ParameterServerStrategy",
}


def code_of(option: Option) -> str:
    """A comment, where no line of ours would run."""
    if not option.is_opweaves:
        return f"# Use {matching_tool(option)}."
    job, keywords = option.job, []
    if job.accumulate > 1:
        keywords.append(f"accumulate={job.accumulate}")
    if job.strategy != SINGLE:
        keywords.append(f"parallel=opweave.{_strategy(option)}")
    limit_bytes = min(device.memory_bytes for device in option.devices[: option.point.workers])
    if (job.strategy in ("pipeline", MODEL_PARALLEL) or option.step.kept < 1) and limit_bytes < math.inf:
        keywords.append(f"memory_limit={int(limit_bytes)}")
    if option.starts_apart:
        keywords.append(f'weights="{_WEIGHTS}"')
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


def matching_tool(option: Option) -> str:
    job = option.job
    if option.step.is_tensorflow:
        hosts = {device.host for device in option.devices}
        mirrored = "MirroredStrategy" if len(hosts) == 1 else "MultiWorkerMirroredStrategy"
        tools = [_IN_TENSORFLOW[job.strategy].format(mirrored=mirrored)]
    else:
        stages = option.point.workers // job.replicas
        flags = f"FILE --devices {stages} --microbatches {job.microbatches} --schedule {job.schedule}"
        tools = [_ON_ACCELERATORS[job.strategy].format(flags=flags)]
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
    sizes = [len(list(ranks)) for _, ranks in groupby(ranks_of(option), lambda rank: rank["node"])]
    if len(sizes) == 1:
        return f"torchrun --standalone --nproc-per-node {sizes[0]} train.py"
    each = sizes[0] if len(set(sizes)) == 1 else "$DEVICES_USED_ON_THIS_HOST"
    place = "--node-rank $NODE_RANK --master-addr $FIRST_HOST"
    return f"torchrun --nnodes {len(sizes)} --nproc-per-node {each} {place} train.py"


def caveats_of(option: Option) -> list[str]:
    notes = []
    if option.starts_apart:
        notes.append(f"No device holds the whole model: build it on the meta device, with its weights in {_WEIGHTS}.")
    if option.step.kept < 1:
        notes.append(f"It fits only by recomputing {1 - option.step.kept:.0%} of the activations.")
    if not option.is_opweaves:
        return [*notes, "opweave does not run this option, so the figures assume a tool that overlaps as well."]
    if option.job.strategy.endswith("-ps"):
        notes.append(
            "With ParameterServer, the first ranks call step.serve() instead of training: `if step.is_server`."
        )
    if option.on_accelerators:
        notes.append("TrainStep's CUDA route has never been run on a GPU.")
    elif other := next((device.kind for device in option.devices if "cpu" not in device.kind), None):
        notes.append(f'The kind {other!r} is taken to be a CPU. If it is not, write kind = "gpu" in the cluster.')
    return notes
