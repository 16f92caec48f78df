"""`save_pretrained` of transformers 5 stores many models under older names, with some weights joined or split.

This undoes that by the library's own rules, as `from_pretrained` does. It imports transformers only for its models.
"""

import copy
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

from opweave.core.errors import OpweaveError
from opweave.distributed.checkpoint.weight_files import StoredTensor


class _Part(NamedTuple):
    pattern: str  # The one of its converter that it matches.
    stored: StoredTensor


def has_conversions(model: torch.nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    is_of_transformers = modeling is not None and isinstance(model, modeling.PreTrainedModel)
    return is_of_transformers and find_spec("transformers.conversion_mapping") is not None


def converted(model: Any, stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """By the model's names. What it has no place for keeps its name."""
    try:
        return _converted(model, stored)
    except Exception as error:
        raise OpweaveError(f"transformers cannot convert the weights for a {type(model).__name__}: {error}") from error


def _converted(model: Any, stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules, own = get_model_conversion_mapping(model), model.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    result: dict[str, StoredTensor] = {}
    parts_of: dict[str, list[_Part]] = defaultdict(list)
    for name in sorted(stored, key=loading.dot_natural_key):  # Expert 2 comes before expert 10.
        new_name, pattern = loading.rename_source_key(name, renamings, converters, model.base_model_prefix, own)
        if new_name not in own:
            result[name] = stored[name]
        elif pattern is None:
            result[new_name] = stored[name]
        else:
            parts_of[new_name].append(_Part(pattern, stored[name]))
    for first_name, parts in parts_of.items():
        convert = partial(_convert, model, by_pattern[parts[0].pattern], first_name, parts)
        names = tuple(part.stored.names[0] for part in parts)
        for name, outline in convert(lambda part: torch.empty(part.shape, device="meta")).items():
            read = partial(_read, convert, name)
            result[name] = replace(parts[0].stored, names=names, shape=tuple(outline.shape), read=read)
    return result


def _convert(
    model: Any, rule: Any, first_name: str, parts: Sequence[_Part], get: Callable[[StoredTensor], torch.Tensor]
) -> dict[str, torch.Tensor]:
    converter = copy.deepcopy(rule)  # It collects the tensors in itself.
    for pattern, stored in parts:
        converter.add_tensor(first_name, stored.names[0], pattern, partial(get, stored))
    results = converter.convert(first_name, model=model, config=model.config)
    return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}


def _read(convert: Callable[..., dict[str, torch.Tensor]], name: str) -> torch.Tensor:
    return convert(lambda part: part.read())[name]
