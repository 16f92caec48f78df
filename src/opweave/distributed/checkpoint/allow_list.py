"""Unpickles only what is on a list of plain data types, so that a file cannot run code.

`torch.load(weights_only=True)` cannot read a checkpoint's metadata, a deque, or a learning rate that NumPy computed.
"""

import io
import pickle
import pkgutil
import types
import zipfile
from pathlib import PurePosixPath
from typing import Any, ClassVar

import numpy as np
import torch

from opweave.core.errors import OpweaveError

_NAMES_BY_MODULE = {
    "builtins": "bool bytearray bytes complex dict float frozenset int list range set slice str tuple",
    "_codecs": "encode",  # How the protocol of torch.save spells bytes.
    "argparse": "Namespace",
    "collections": "Counter OrderedDict defaultdict deque",
    "datetime": "date datetime time timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "pathlib": "PosixPath PurePosixPath PureWindowsPath",
    "types": "SimpleNamespace",
    "torch": "Size device",
    "torch._utils": "_rebuild_parameter _rebuild_qtensor _rebuild_sparse_tensor _rebuild_tensor_v2 _rebuild_tensor_v3",
    "torch.serialization": "_get_layout",
    "torch.torch_version": "TorchVersion",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.distributed.checkpoint.metadata": (
        "BytesStorageMetadata ChunkStorageMetadata Metadata MetadataIndex StorageMeta TensorProperties "
        "TensorStorageMetadata _MEM_FORMAT_ENCODING"
    ),
}
_OTHER_SPELLINGS = {  # By the protocol of torch.save, Python 3.13 and NumPy 1.
    "__builtin__": "builtins",
    "pathlib._local": "pathlib",
    "numpy.core.multiarray": "numpy._core.multiarray",
}
_PYTHON_2_NAMES = {"long": "int", "unicode": "str", "xrange": "range"}


_STAND_INS = {
    "numpy.ndarray": None,  # It is only passed to the next.
    "numpy._core.multiarray._reconstruct": lambda *_: np.empty(0),
    "numpy._core.multiarray.scalar": lambda dtype, data: np.frombuffer(data, dtype)[0],
    "pathlib.WindowsPath": PurePosixPath,
}


class NotAllowedError(OpweaveError):
    """The data may be sound, but names a class or function that is not on the list."""


class _Unpickler(pickle._Unpickler):
    """Python's own implementation, since that in C does not let `load_build` be replaced."""

    stack: list[Any]

    def __init__(self, data: bytes, what: str, archive: zipfile.ZipFile | None) -> None:
        super().__init__(io.BytesIO(data))
        self._what, self._archive = what, archive
        self._storages: dict[str, torch.TypedStorage] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module == "__builtin__":
            name = _PYTHON_2_NAMES.get(name, name)
        module = _OTHER_SPELLINGS.get(module, module)
        full_name = f"{module}.{name}"
        if full_name == "numpy.dtype":
            return self._numpy_type
        if full_name in _STAND_INS:
            return _STAND_INS[full_name]
        if name in _NAMES_BY_MODULE.get(module, "").split():
            return pkgutil.resolve_name(f"{module}:{name}")
        if module == "torch" and isinstance(constant := vars(torch).get(name), torch.dtype | torch.qscheme):
            return constant
        if full_name == "torch.storage.UntypedStorage":
            return torch.uint8
        if module == "torch" and name.endswith("Storage"):
            return torch.serialization.StorageType(name).dtype
        if trusted := _trusted_by_the_user().get(full_name):
            return trusted
        raise self._refusal(full_name, name)

    def _numpy_type(self, *arguments: Any) -> Any:
        """An array of objects holds pointers, so only numbers and text are allowed."""
        dtype = np.dtype(*arguments)
        if dtype.kind not in "biufcSU" and "numpy.dtype" not in _trusted_by_the_user():
            raise self._refusal(f"NumPy's type {dtype}", "numpy.dtype")
        return dtype

    def _refusal(self, needed: str, name: str) -> NotAllowedError:
        return NotAllowedError(
            f"{self._what} needs {needed}, which could run code as it is read. If you trust it, "
            f"call torch.serialization.add_safe_globals([{name}]) before loading"
        )

    def persistent_load(self, identity: Any) -> torch.TypedStorage:
        """`torch.save` keeps the memory of a tensor in a file of its archive."""
        _, dtype, key, _, _ = identity
        if self._archive is None:
            raise pickle.UnpicklingError("it refers to a tensor")
        if key not in self._storages:
            data = np.frombuffer(_member(self._archive, f"data/{key}"), np.uint8)
            memory = torch.tensor(data, device="cpu").untyped_storage()
            self._storages[key] = torch.TypedStorage(wrap_storage=memory, dtype=dtype, _internal=True)
        return self._storages[key]

    def load_build(self) -> None:
        """It sets the state of the object below it on the stack, which must be one that the file made."""
        target, state = self.stack[-2:]
        if isinstance(target, type | types.FunctionType | types.MethodType | torch.Tensor | torch.TypedStorage):
            raise pickle.UnpicklingError(f"it would change {target!r:.80}")
        if isinstance(target, np.dtype) and state[2:] != target.__reduce__()[2][2:]:  # More than the byte order.
            self._numpy_type(object)  # It could become any type.
        super().load_build()  # type: ignore[misc]

    dispatch: ClassVar[dict[int, Any]] = pickle._Unpickler.dispatch | {pickle.BUILD[0]: load_build}


def _trusted_by_the_user() -> dict[str, Any]:
    trusted = {}
    for item in torch.serialization.get_safe_globals():
        value, name = item if isinstance(item, tuple) else (item, f"{item.__module__}.{item.__qualname__}")
        trusted[name] = value
    return trusted


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    folder = archive.namelist()[0].partition("/")[0]
    return archive.read(f"{folder}/{name}")


def unpickled(data: bytes, what: str) -> Any:
    return _Unpickler(data, what, None).load()


def saved_object(archive: zipfile.ZipFile, what: str) -> Any:
    """What `torch.save` wrote. Its tensors come to the CPU."""
    return _Unpickler(_member(archive, "data.pkl"), what, archive).load()
