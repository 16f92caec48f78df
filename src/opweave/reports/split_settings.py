"""The flags that give a split in Megatron-LM and in torchtitan."""

from opweave.core.decoder import Sharding
from opweave.predict.decoder.splits import Split

_MEGATRON_FSDP = "--use-megatron-fsdp --ckpt-format fsdp_dtensor --data-parallel-sharding-strategy"
_MEGATRON_SHARDING = {Sharding.GRADIENTS: "optim_grads", Sharding.WEIGHTS: "optim_grads_params"}
_TORCHTITAN_TYPES = {"bf16": "bfloat16", "fp32": "float32"}


def _precision_of(split: Split) -> str:
    lacks_bf16 = any(device.kind == "v100" for device in split.devices)
    return "fp16" if lacks_bf16 and split.training.precision == "bf16" else split.training.precision


def megatron_flags(split: Split) -> str:
    training, precision = split.training, _precision_of(split)
    flags = [
        f"--tensor-model-parallel-size {training.tensor_parallel}",
        f"--pipeline-model-parallel-size {split.stages}",
        f"--micro-batch-size {training.batch_size}",
        f"--global-batch-size {split.point.batches_per_update * training.batch_size}",
        f"--seq-length {training.sequence_length}",
        f"--attention-backend {'unfused' if training.plain_attention else 'auto'}",
    ]
    if precision != "fp32":
        flags.append(f"--{precision}")
    if precision == "bf16":  # Its gradients would otherwise be float32, and need more memory.
        flags.append("--grad-reduce-in-bf16")
    if split.replicas > 1:
        flags.append("--overlap-grad-reduce")
    if training.sharding:
        flags.append("--use-distributed-optimizer --overlap-param-gather")
    if training.sharding in _MEGATRON_SHARDING:
        flags.append(f"{_MEGATRON_FSDP} {_MEGATRON_SHARDING[training.sharding]} --no-gradient-accumulation-fusion")
    if training.recompute:
        flags.append("--recompute-granularity full --recompute-method uniform --recompute-num-layers 1")
    return " ".join(flags)


def torchtitan_flags(split: Split) -> str | None:
    """None unless it has the split: replicas that shard under FSDP, or replicate with nothing else.

    Without FSDP, it turns mixed precision off for tensor parallelism and pipelines.
    """
    training, precision = split.training, _precision_of(split)
    is_sharded = training.sharding >= Sharding.GRADIENTS
    is_plain = not training.sharding and split.replicas == split.point.workers
    if not (is_sharded or is_plain) or training.plain_attention or precision not in _TORCHTITAN_TYPES:
        return None
    settings: dict[str, object] = {
        "parallelism.data_parallel_shard_degree": split.replicas if is_sharded else 1,
        "parallelism.data_parallel_replicate_degree": 1 if is_sharded else split.replicas,
        "parallelism.tensor_parallel_degree": training.tensor_parallel,
        "parallelism.pipeline_parallel_degree": split.stages,
        "training.local_batch_size": training.batch_size * split.job.microbatches,
        "training.global_batch_size": split.point.batches_per_update * training.batch_size,
        "training.seq_len": training.sequence_length,
        "training.mixed_precision_param": _TORCHTITAN_TYPES[precision],
        "activation_checkpoint.mode": "full" if training.recompute else "none",
    }
    if is_sharded:
        reshards = "always" if training.sharding is Sharding.WEIGHTS else "never"
        settings["parallelism.fsdp_reshard_after_forward"] = reshards
    if split.stages > 1:
        settings["parallelism.pipeline_parallel_schedule"] = "1F1B"
        settings["parallelism.pipeline_parallel_microbatch_size"] = training.batch_size
    return " ".join(f"--{name} {value}" for name, value in settings.items())
