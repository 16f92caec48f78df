"""Checks that the private parts of torch which capture relies on are still where they were."""

import pkgutil
from functools import cache

import torch

_NEEDED = (
    "torch:_C._autograd._get_current_graph_task_keep_graph",
    "torch:_C._autograd._top_saved_tensors_default_hooks",
    "torch:_C._current_autograd_node",
    "torch:_C._len_torch_dispatch_stack",
    "torch:Tensor._backward_hooks",
    "torch:Tensor._is_zerotensor",
    "torch:Tensor._post_accumulate_grad_hooks",
    "torch:UntypedStorage._cdata",
    "torch._dynamo:config._make_closure_patcher",
    "torch._dynamo:config.allow_rnn",
    "torch._dynamo:config.ignore_logging_functions",
    "torch._dynamo:config.recompile_limit",
    "torch._dynamo:config.trace_numpy",
    "torch._dynamo:config.use_numpy_random_stream",
    "torch._dynamo.eval_frame:remove_from_cache",
    "torch._dynamo.exc:BackendCompilerFailed",
    "torch._dynamo.exc:FailOnRecompileLimitHit",
    "torch._dynamo.exc:SkipFrame",
    "torch._dynamo.exc:TorchDynamoException",
    "torch._dynamo.exc:TorchRuntimeError",
    "torch._dynamo.guards:GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT",
    "torch._dynamo.guards:GuardBuilder.SEQUENCE_LENGTH",
    "torch._dynamo.source:AttrSource",
    "torch._dynamo.symbolic_convert:InstructionTranslator.current_tx",
    "torch._dynamo.symbolic_convert:InstructionTranslator.import_source",
    "torch._dynamo.variables.misc:RandomVariable",
    "torch._guards:Guard.inner_create_fn",
    "torch._guards:TracingContext.get",
    "torch._guards:TracingContext.try_get",
    "torch._ops:HigherOrderOperator",
    "torch.autograd:_get_sequence_nr",
    "torch.fx.experimental.symbolic_shapes:free_unbacked_symbols",
    "torch.multiprocessing.reductions:StorageWeakRef",
    "torch.optim.optimizer:_global_optimizer_post_hooks",
    "torch.optim.optimizer:_global_optimizer_pre_hooks",
    "torch.utils._python_dispatch:TorchDispatchMode",
    "torch.utils._python_dispatch:_get_current_dispatch_mode_stack",
)


@cache
def moved_api() -> str | None:
    """Why this torch cannot be captured from, or None. The rest of this package may not even import then."""
    for name in _NEEDED:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            return (
                f"torch {torch.__version__} no longer has {name.replace(':', '.')}, which opweave needs. "
                "Upgrade opweave, or install a torch release that its README lists"
            )
    return None
