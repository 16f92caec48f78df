"""Where the loss is in what `loss_fn` returns. Dynamo traces this too."""

from collections.abc import Mapping
from typing import Any


def loss_of(result: Any) -> Any:
    if isinstance(result, Mapping):
        return result.get("loss")
    return result[0] if isinstance(result, (tuple, list)) and result else result
