"""Compiles loops for this processor, keeps their object code in the cache, and loads it. Loaded code stays."""

from functools import cache
from typing import Any

import llvmlite.binding as llvm

from opweave.ir.loops import TOTALS, Step, needs_whole_rows, steps_of
from opweave.kernels.loops.functions import sleef_addresses
from opweave.kernels.loops.passes import schedule_of, weight_of
from opweave.kernels.loops.source import source_of
from opweave.machine.cache import cache_folder
from opweave.machine.forks import forks_wait
from opweave.machine.heap import release_library_pages
from opweave.machine.software import digest_of, own_key
from opweave.machine.trusted_files import read_trusted, write_trusted

_FOLDER = "loops"
_TOTAL_TYPES = {"f32": 1, "f64": 2, "bf16": 3}  # As `TotalType` in math/kernels.h has them.


class Processor:
    """As LLVM names it."""

    def __init__(self, triple: str, name: str, features: str) -> None:
        self.description = triple, name, features
        present = features.split(",")
        self.vector_bytes = 64 if "+avx512bw" in present else 32 if "+avx2" in present else 16
        self._machine = llvm.Target.from_triple(triple).create_target_machine(
            name, features, opt=1, reloc="pic", codemodel="small"
        )

    def object_code(self, name: str, code: str) -> bytes:
        module = llvm.parse_assembly(source_of(name, steps_of(code), self.vector_bytes))
        module.triple, module.data_layout = self._machine.triple, str(self._machine.target_data)
        module.verify()  # LLVM would end the process on a malformed function.
        return bytes(self._machine.emit_object(module))


class Loader:
    def __init__(self, processor: Processor) -> None:
        self.processor = processor
        self._key = digest_of(own_key(), llvm.llvm_version_info, processor.description, sorted(sleef_addresses()))
        self._linker = llvm.create_lljit_compiler(use_jit_link=True)
        self._libraries: list[Any] = []  # Dropping one would unload its code.
        self._headers: dict[str, list[int]] = {}  # Guarded by `forks_wait`, as is the linker.

    def header_of(self, code: str) -> list[int]:
        """What `operators/loops.h` needs to know of it, with its address first."""
        if code not in self._headers:
            with forks_wait:
                if code not in self._headers:
                    self._headers[code] = [self._address_of(code), *_facts_of(steps_of(code))]
                    release_library_pages("libllvmlite.so")  # They would add 60 MiB to the job's peak.
        return self._headers[code]

    def _address_of(self, code: str) -> int:
        name = f"loop_{digest_of(self._key, code)}"
        if (compiled := read_trusted(cache_folder(_FOLDER) / name)) is None:
            compiled = self.processor.object_code(name, code)
            write_trusted(_FOLDER, name, compiled)
        builder = llvm.JITLibraryBuilder().add_object_img(compiled).add_current_process().export_symbol(name)
        for symbol, address in sleef_addresses().items():
            builder.import_symbol(symbol, address)
        self._libraries.append(builder.link(self._linker, name))
        return int(self._libraries[-1][name])


@cache
def loader() -> Loader:
    """For this processor."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features().flatten()
    return Loader(Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features))


def _facts_of(steps: tuple[Step, ...]) -> list[int]:
    """Whether threads must take whole rows; the scratch rows; the weight; and by slot, the type of a total or 0."""
    slots = {step.slot: step for step in steps if step.operation == "load" or step.writes}
    totals = [_TOTAL_TYPES[step.type] if step.operation in TOTALS else 0 for _, step in sorted(slots.items())]
    return [needs_whole_rows(steps), len(schedule_of(steps).kept), weight_of(steps), *totals]
