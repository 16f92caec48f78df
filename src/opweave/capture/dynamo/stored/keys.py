"""Names the stored frames that may fit a call, by the software, torch's settings and a first look at the arguments."""

from typing import Any

import torch
from torch.utils import _device

from opweave.capture.descriptions import Describer, UnstorableError
from opweave.capture.dynamo.thread_state import is_being_watched, kernel_settings
from opweave.capture.first_look import first_look, software_key
from opweave.machine.software import digest_of


def frame_key(frame: Any, front_end: str) -> str:
    """Raises `UnstorableError`."""
    is_transformed = torch._C._len_torch_function_stack() or torch._C._are_functorch_transforms_active()
    if is_transformed or _device.CURRENT_DEVICE is not None or is_being_watched():
        raise UnstorableError("a mode or a transform of torch's is active")
    arguments = [first_look(value) for value in frame.f_locals.values()]
    return digest_of(software_key(), front_end, Describer()(frame.f_code), _settings(), arguments)


def _settings() -> list[Any]:
    """Those that guards look at without a source, and those that Dynamo takes for constants."""
    distributed, config = torch.distributed, torch._dynamo.config.get_config_copy()
    config.pop("debug_dir_root", None)  # It is under the working folder.
    has_ranks = distributed.is_available() and distributed.is_initialized()
    return [
        torch._C._dynamo.guards.GlobalStateGuard().__getstate__(),
        torch._C._dispatch_tls_local_include_set(),
        torch._C._dispatch_tls_local_exclude_set(),
        kernel_settings()[1:],
        (distributed.get_rank(), distributed.get_world_size()) if has_ranks else None,
        [(name, value) for name, value in config.items() if type(value) in (bool, int, float, str)],
    ]
