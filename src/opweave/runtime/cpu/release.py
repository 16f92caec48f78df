"""Gives back what a step that is closed or dropped has left in the process."""

import ctypes
from functools import cache

from opweave.machine.heap import release_malloc_memory
from opweave.machine.symbols import addresses_in
from opweave.runtime.cpu.build import is_executor_loaded
from opweave.runtime.cpu.executor import release_recycled_memory


def release_leftovers() -> None:
    if is_executor_loaded():
        _empty_onednns_cache()
        release_recycled_memory()
        release_malloc_memory()


def _empty_onednns_cache() -> None:
    """It keeps the code for each shape, layout and thread count that profiling has tried: several MiB for a model."""
    if addresses := _capacity_functions():
        get_capacity = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_int))(addresses[0])
        set_capacity = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(addresses[1])
        capacity = ctypes.c_int()
        if get_capacity(ctypes.byref(capacity)) == 0 and capacity.value:
            set_capacity(0)
            set_capacity(capacity)


@cache
def _capacity_functions() -> list[int] | None:
    """They are oneDNN's public interface, which PyTorch links in but does not export."""
    return addresses_in("libtorch_cpu.so", ["dnnl_get_primitive_cache_capacity", "dnnl_set_primitive_cache_capacity"])
