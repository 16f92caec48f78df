"""The names under which tensors are stored."""

import re
from collections.abc import Sequence

_WEIGHT_NORM_SPELLINGS = (  # By weight_norm of torch.nn.utils.parametrizations, and by the older one.
    (r"parametrizations\.(\w+)\.original0$", r"\1_g"),
    (r"parametrizations\.(\w+)\.original1$", r"\1_v"),
    (r"(\w+)_g$", r"parametrizations.\1.original0"),
    (r"(\w+)_v$", r"parametrizations.\1.original1"),
)


def plain_name(name: str) -> str:
    """Without what wrappers add."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


def spellings_of(names: Sequence[str], prefix: str) -> list[str]:
    """What a file may call a tensor that has these names in a model with this `base_model_prefix`; the best first."""
    own = list(names)
    for pattern, replacement in _WEIGHT_NORM_SPELLINGS:
        own += [re.sub(pattern, replacement, name) for name in names if re.search(pattern, name)]
    return [*own, *(name.removeprefix(prefix) for name in own), *(prefix + name for name in own)]
