"""Refuses weights that are stored as codes. Each scheme scales them in its own way, so a cast gives wrong values."""

import re
from collections.abc import Collection, Mapping

import torch

from opweave.core.errors import OpweaveError
from opweave.distributed.checkpoint.weight_files import StoredTensor, config_beside, header_notes

_WHOLE_NUMBERS, _SMALL_FLOATS = ("I", "U", "BOOL"), ("F4", "F6_", "F8_")  # How safetensors' names of types begin.
_OF_A_SCHEME = re.compile(r"scale|absmax|zero_point|qweight|qzeros|_packed|_blocks|SCB")
_REMEDY = "Dequantise the model and save it again, or use its unquantised weights."


def require_true_values(sources: Mapping[torch.Tensor, StoredTensor], unused: Collection[str]) -> None:
    """`unused` names the stored tensors that the model has no place for."""
    may_have_scales: dict[object, bool] = {}  # By file.
    for tensor, source in sources.items():
        if source.dtype.startswith(_SMALL_FLOATS):
            if source.file not in may_have_scales:
                may_have_scales[source.file] = bool(unused) or _is_described(source)
            is_cast = tensor.itemsize > 1
            is_coded = may_have_scales[source.file] if is_cast else bool(_scale_beside(source.names[0], unused))
        elif source.dtype.startswith(_WHOLE_NUMBERS):
            is_trained = isinstance(tensor, torch.nn.Parameter) and (tensor.is_floating_point() or tensor.is_complex())
            is_coded = is_trained or bool(_scale_beside(source.names[0], unused))
        else:
            _require_room(tensor, source)
            continue
        if is_coded:
            raise OpweaveError(
                f"{source.names[0]} is {source.dtype} in {source.file}: quantised codes, which are not weights "
                f"without their scales. {_REMEDY}"
            )


def hint_at_packed_codes(name: str, stored: Collection[str]) -> str:
    """For a weight that is missing."""
    found = _scale_beside(name, stored)
    return f" It has {found}, so it is quantised. {_REMEDY}" if found else ""


def _scale_beside(name: str, others: Collection[str]) -> str | None:
    """A tensor of the same module that is named like a part of a quantisation scheme."""
    module = name[: name.rfind(".") + 1]
    for other in others:
        rest = other.removeprefix(module).removeprefix(f"{name.removeprefix(module)}.")
        if other.startswith(module) and "." not in rest and _OF_A_SCHEME.search(rest):
            return other
    return None


def _is_described(source: StoredTensor) -> bool:
    """Small floats may be a plain cast, but only if there is no place where scales could be."""
    config = config_beside(source.file)
    has_notes = bool(header_notes(source.file).keys() - {"format"})
    return has_notes or (config is not None and b"quantization_config" in config.read_bytes())


def _require_room(tensor: torch.Tensor, source: StoredTensor) -> None:
    is_cut = isinstance(tensor, torch.nn.Parameter) and not (tensor.is_floating_point() or tensor.is_complex())
    if is_cut or (source.dtype.startswith("C") and not tensor.is_complex()):
        raise OpweaveError(
            f"{source.names[0]} is {source.dtype} in {source.file}, and the model's {tensor.dtype} cannot hold it."
        )
