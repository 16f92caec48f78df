"""The guard on whether an object has an attribute. Torch 2.11 puts it on the attribute, later ones on the object."""

from functools import partial
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._guards import Source

_IS_ON_THE_ATTRIBUTE = torch.__version__ < "2.12"


def guard_presence(owner: Source, name: str) -> None:
    if _IS_ON_THE_ATTRIBUTE:
        install_guard(AttrSource(owner, name).make_guard(GuardBuilder.HASATTR))
    else:
        install_guard(owner.make_guard(partial(GuardBuilder.HASATTR, attr=name)))


def subject_of(kind: str, source: Any, create: Any) -> tuple[Source, dict[str, Any]]:
    """What a guard of any kind looks at, which is sure to exist, and the guard's keywords."""
    if kind == "HASATTR" and _IS_ON_THE_ATTRIBUTE:
        return source.base, {"attr": getattr(source, "member", "__code__")}  # A `CodeSource` has no member.
    return source, getattr(create, "keywords", {})
