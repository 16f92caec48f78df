"""Checks that the private parts of torch which capture relies on are still where they were."""

import pkgutil
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import torch

# A name that is still there may mean something else: without changes here, 2.16 would have given other results.
_NEWEST_TESTED = (2, 16)
READ_ATTRIBUTE = "var_getattr" if torch.__version__ < "2.14" else "tp_getattro_impl"  # Of Dynamo's variables.
_NEEDED = (
    "torch:_C._DisableTorchDispatch",
    "torch:_C._SetExcludeDispatchKeyGuard",
    "torch:_C._are_functorch_transforms_active",
    "torch:_C._autograd._get_current_graph_task_keep_graph",
    "torch:_C._autograd._top_saved_tensors_default_hooks",
    "torch:_C._current_autograd_node",
    "torch:_C._current_graph_task_id",
    "torch:_C._dynamo.eval_frame._debug_get_cache_entry_list",
    "torch:_C._dynamo.eval_frame.get_eval_frame_callback",
    "torch:_C._dynamo.guards.RootGuardManager.check",
    "torch:_C._dynamo.guards.dict_version",
    "torch:_C._get_cudnn_enabled",
    "torch:_C._get_cudnn_sdp_enabled",
    "torch:_C._get_flash_sdp_enabled",
    "torch:_C._get_math_sdp_allow_fp16_bf16_reduction",
    "torch:_C._get_math_sdp_enabled",
    "torch:_C._get_mem_efficient_sdp_enabled",
    "torch:_C._get_mkldnn_enabled",
    "torch:_C._get_sdp_priority_order",
    "torch:_C._len_torch_dispatch_stack",
    "torch:_C._len_torch_function_stack",
    "torch:Tensor._backward_hooks",
    "torch:Tensor._is_all_true",
    "torch:Tensor._is_zerotensor",
    "torch:Tensor._post_accumulate_grad_hooks",
    "torch:Tensor._use_count",
    "torch:UntypedStorage._cdata",
    "torch._dispatch.python:enable_python_dispatcher",
    "torch._dynamo:config.allow_rnn",
    "torch._dynamo:config.ignore_logging_functions",
    "torch._dynamo:config.recompile_limit",
    "torch._dynamo:config.record_runtime_overhead",
    "torch._dynamo:config.trace_numpy",
    "torch._dynamo:config.use_numpy_random_stream",
    "torch._dynamo.bytecode_transformation:add_push_null",
    "torch._dynamo.bytecode_transformation:create_call_function",
    "torch._dynamo.bytecode_transformation:create_load_const",
    "torch._dynamo.bytecode_transformation:overwrite_instruction",
    "torch._dynamo.bytecode_transformation:transform_code_object",
    "torch._dynamo.codegen:PyCodegen.create_load_closure",
    "torch._dynamo.output_graph:OutputGraph.compile_subgraph",
    "torch._dynamo.codegen:PyCodegen.__call__",
    "torch._dynamo.convert_frame:CatchErrorsWrapper",
    "torch._dynamo.convert_frame:ConvertFrameAssert",
    "torch._dynamo.convert_frame:compile_lock",
    "torch._dynamo.convert_frame:get_compile_id",
    "torch._dynamo.convert_frame:input_codes",
    "torch._dynamo.guards:CheckFunctionManager.compile_check_fn",
    "torch._dynamo.output_graph:OutputGraphCommon",
    "torch._dynamo.output_graph:OutputGraphGuardsState",
    "torch._dynamo.source:get_global_source_name",
    "torch._dynamo.types:wrap_guarded_code",
    "torch._dynamo.variables.functions:invoke_and_store_as_constant",
    "torch._dynamo.convert_frame:FRAME_COMPILE_COUNTER",
    "torch._dynamo.graph_break_hints:USER_ERROR",
    "torch._dynamo.output_graph:OutputGraph.call_user_compiler",
    "torch._dynamo.output_graph:SubgraphTracer.create_proxy",
    "torch._dynamo.side_effects:SideEffects.mutation",
    "torch._dynamo.side_effects:SideEffects.store_attr",
    "torch._dynamo.types:FrameExecStrategy",
    "torch._dynamo.utils:orig_code_map",
    "torch._dynamo.utils:run_node",
    "torch._dynamo.variables.higher_order_ops:AutogradFunctionApplyVariable.call_function",
    "torch.fx._lazy_graph_module:_LazyGraphModule.force_recompile",
    "torch.fx._symbolic_trace:is_fx_symbolic_tracing",
    "torch.nn.attention:_cur_sdpa_kernel_backends",
    "torch.nn.attention:_sdpa_kernel",
    "torch._dynamo.decorators:mark_static_address",
    "torch._dynamo.eval_frame:OptimizeContext",
    "torch._dynamo.eval_frame:TorchPatcher.patch.cache_info",
    "torch._dynamo.eval_frame:_stance.backend",
    "torch._dynamo.eval_frame:_TorchDynamoContext",
    "torch._dynamo.eval_frame:get_compiler_fn",
    "torch._dynamo.eval_frame:remove_from_cache",
    "torch._dynamo.eval_frame:skip_code",
    "torch._dynamo.exc:BackendCompilerFailed",
    "torch._dynamo.exc:FailOnRecompileLimitHit",
    "torch._dynamo.exc:SkipFrame",
    "torch._dynamo.exc:TensorifyScalarRestartAnalysis",
    "torch._dynamo.exc:TorchDynamoException",
    "torch._dynamo.exc:TorchRuntimeError",
    "torch._dynamo.exc:raise_observed_exception",
    "torch._dynamo.exc:unimplemented",
    "torch._dynamo.guards:GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT",
    "torch._dynamo.guards:GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT",
    "torch._dynamo.guards:GuardBuilder.SEQUENCE_LENGTH",
    "torch._dynamo.guards:GuardBuilder.add_python_lambda_leaf_guard_to_root",
    "torch._dynamo.guards:_get_closure_vars",
    "torch._dynamo.guards:is_from_optimizer_source",
    "torch._dynamo.output_graph:OutputGraph.install_global_by_id",
    "torch._dynamo.pgo:FrameStateSizeEntry.make_scalar",
    "torch._dynamo.side_effects:SideEffects.check_allowed_side_effect",
    "torch._dynamo.side_effects:SideEffects.codegen_update_mutated",
    "torch._dynamo.source:AttrSource",
    "torch._dynamo.source:ConstantSource",
    "torch._dynamo.source:DictGetItemSource",
    "torch._dynamo.source:DictSubclassGetItemSource",
    "torch._dynamo.source:GetItemSource",
    "torch._dynamo.source:GlobalSource",
    "torch._dynamo.source:GradSource",
    "torch._dynamo.source:NumpyTensorSource",
    "torch._dynamo.source:TensorPropertySource",
    "torch._dynamo.source:WeakRefCallSource",
    "torch._dynamo.source:is_from_defaults",
    "torch._dynamo.symbolic_convert:InstructionTranslator.current_tx",
    "torch._dynamo.symbolic_convert:InstructionTranslator.import_source",
    "torch._dynamo.symbolic_convert:InstructionTranslatorBase._convert_value",
    "torch._dynamo.symbolic_convert:InstructionTranslatorBase._format_value",
    "torch._dynamo.symbolic_convert:InstructionTranslatorBase.call_function",
    "torch._dynamo.symbolic_convert:InliningInstructionTranslator.get_globals_source_and_value",
    "torch._dynamo.symbolic_convert:_import_module",
    "torch._dynamo.symbolic_convert:compare_op_handlers",
    "torch._dynamo.symbolic_convert:is_stdlib",
    "torch._dynamo.types:ConvertFrameReturn",
    "torch._dynamo.utils:proxy_args_kwargs",
    "torch._dynamo.utils:warn_once",
    "torch._dynamo.variables:VariableTracker.is_constant_none",
    "torch._dynamo.variables:VariableTracker.is_tensor",
    "torch._dynamo.variables:ConstDictVariable.getitem_const_raise_exception_if_absent",
    "torch._dynamo.variables:ConstDictVariable.install_dict_keys_match_guard",
    "torch._dynamo.variables:SetVariable.unpack_var_sequence",
    "torch._dynamo.variables:TensorVariable.call_method",
    "torch._dynamo.variables:UserFunctionVariable.get_source",
    f"torch._dynamo.variables:UserDefinedClassVariable.{READ_ATTRIBUTE}",
    "torch._dynamo.variables.builder:VariableBuilder._wrap",
    "torch._dynamo.variables.builder:VariableBuilder.wrap_symfloat",
    "torch._dynamo.variables.builder:VariableBuilder.wrap_symint",
    "torch._dynamo.variables.builder:VariableBuilder.wrap_unspecialized_primitive",
    "torch._dynamo.variables.builder:GraphArg",
    "torch._dynamo.variables.builder:TrackedFake",
    "torch._dynamo.variables.builder:make_dupe_guard",
    "torch._dynamo.variables.builder:process_automatic_dynamic",
    "torch._dynamo.variables.builder:is_int_specialization_case",
    "torch._dynamo.variables.builder:wrap_fx_proxy",
    "torch._dynamo.variables.functions:PolyfilledFunctionVariable",
    "torch._dynamo.variables.functions:SkipFunctionVariable.call_function",
    "torch._dynamo.variables.functions:WrapperUserFunctionVariable.self_args",
    "torch._dynamo.variables.higher_order_ops:CheckpointHigherOrderVariable._call_function",
    "torch._dynamo.variables.lists:DequeVariable",
    "torch._dynamo.variables.misc:GetAttrVariable",
    "torch._dynamo.variables.misc:NumpyVariable.call_function",
    "torch._dynamo.variables.misc:RandomVariable",
    "torch._dynamo.variables.misc:StringFormatVariable.create",
    "torch._dynamo.variables.optimizer:OptimizerVariable._set_capturable",
    "torch._dynamo.variables.tensor:supported_comparison_ops",
    f"torch._dynamo.variables.optimizer:OptimizerVariable.{READ_ATTRIBUTE}",
    "torch._dynamo.variables.torch:TorchInGraphFunctionVariable.call_function",
    "torch._dynamo.variables.user_defined:call_random_fn",
    "torch._dynamo.convert_frame:_compile",
    "torch._dynamo.guards:get_verbose_code_part",
    "torch._dynamo.guards:uninteresting_files",
    "torch._dynamo.utils:get_fake_value",
    "torch._dynamo.variables.base:MutationType",
    "torch._subclasses.fake_tensor:in_kernel_invocation_manager",
    "torch._guards:ChainedSource",
    "torch._guards:Guard.inner_create_fn",
    "torch._guards:TracingContext.get",
    "torch._guards:TracingContext.try_get",
    "torch._ops:HigherOrderOperator",
    "torch._subclasses.fake_tensor:FakeTensorMode",
    "torch.autograd:Variable._execution_engine",
    "torch.autograd:_get_sequence_nr",
    "torch.autograd:_is_checkpoint_valid",
    "torch.autograd.forward_ad:_current_level",
    "torch.distributions.kl:_KL_MEMOIZE",
    "torch.distributions.kl:_dispatch_kl",
    "torch.fx.experimental.symbolic_shapes:free_unbacked_symbols",
    "torch.multiprocessing.reductions:StorageWeakRef",
    "torch.optim.optimizer:_global_optimizer_post_hooks",
    "torch.optim.optimizer:_global_optimizer_pre_hooks",
    "torch.overrides:_get_current_function_mode_stack",
    "torch.utils._device:DeviceContext",
    "torch.utils._python_dispatch:TorchDispatchMode",
    "torch.utils._python_dispatch:_disable_current_modes",
    "torch.utils._python_dispatch:_get_current_dispatch_mode_stack",
    "torch.utils._sympy.printers:PythonPrinter",
)


@cache
def moved_api() -> str | None:
    """Why this torch cannot be captured from, or None. The rest of this package may not even import then."""
    if tuple(map(int, torch.__version__.split(".")[:2])) > _NEWEST_TESTED:
        return (
            f"torch {torch.__version__} is newer than any release on which opweave's results have been checked. "
            "Upgrade opweave, or install a torch release that its README lists"
        )
    for name in _NEEDED:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            return (
                f"torch {torch.__version__} no longer has {name.replace(':', '.')}, which opweave needs. "
                "Upgrade opweave, or install a torch release that its README lists"
            )
    return None


def is_compiled_in_place(model: object) -> bool:
    """By `model.compile()`."""
    return getattr(model, "__dict__", {}).get("_compiled_call_impl") is not None


def unseen_by_modes() -> Any:
    """A context in which no recorder, nor any other dispatch mode, sees an operator."""
    return torch._C._DisableTorchDispatch()


def dict_versions(dictionaries: Iterable[Any]) -> Iterator[int]:
    """Numbers that change with each change to a dictionary, and that no other dictionary has had."""
    return map(torch._C._dynamo.guards.dict_version, dictionaries)
