"""The libraries in a platform wheel: one for each instruction set, all for one build of torch.

A library's name holds the key of all that it was made from, so one for another torch or other sources is never found.
"""

import platform
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from opweave.core.errors import OpweaveError
from opweave.machine.cores import processor
from opweave.runtime.cpu.compiler import compile_libraries, find_compiler
from opweave.runtime.cpu.sources import source_key, torch_build

PREBUILT_FOLDER = Path(__file__).parent / "lib"
_TORCH_NOTE = "torch.txt"  # Only for the message that says why nothing fits.


@dataclass(frozen=True)
class InstructionSet:
    name: str  # As torch.backends.cpu.get_cpu_capability() gives it.
    flag: str
    features: frozenset[str]  # All that the flag lets the compiler use, as /proc/cpuinfo names them.

    def library_in(self, folder: Path) -> Path:
        return folder / f"{source_key(self.flag)}-{self.name.lower()}.so"


_V2 = frozenset({"cx16", "lahf_lm", "popcnt", "pni", "ssse3", "sse4_1", "sse4_2"})
_V3 = _V2 | {"avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "abm", "movbe", "xsave"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_AVX2 = InstructionSet("AVX2", "-march=x86-64-v3", _V3)
_AVX512 = InstructionSet("AVX512", "-march=x86-64-v4", _V4)


def prebuild(folder: Path) -> None:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise OpweaveError("A wheel with native code can be built only on Linux for x86-64.")
    compiler = find_compiler()
    if machine_flags := [word for word in compiler[1:] if word.startswith("-m")]:
        raise OpweaveError(f"A wheel must run on other processors than this one. Take {machine_flags[0]} out of CXX.")
    # A compiler's own default may be a newer processor.
    compile_libraries([*compiler, "-march=x86-64"], {item.library_in(folder): item.flag for item in (_AVX2, _AVX512)})
    (folder / _TORCH_NOTE).write_text(torch_build())


def find_prebuilt() -> tuple[Path, InstructionSet] | None:
    """None if opweave was installed from source. Raises if the wheel has no library that may be loaded here."""
    if not PREBUILT_FOLDER.is_dir():
        return None
    if (built_for := (PREBUILT_FOLDER / _TORCH_NOTE).read_text()) != torch_build():
        raise OpweaveError(f"it is for torch {built_for}, and this is {torch_build()}")
    chosen = _widest_usable()
    if not (library := chosen.library_in(PREBUILT_FOLDER)).exists():
        raise OpweaveError("it was built from other C++ sources than the installed ones")
    return library, chosen


def _widest_usable() -> InstructionSet:
    """No wider than torch's own kernels. ATEN_CPU_CAPABILITY sets those unchecked, so the processor is asked too."""
    features, capability = set(processor()[1].split()), torch.backends.cpu.get_cpu_capability()
    if missing := _AVX2.features - features:
        raise OpweaveError(f"this processor lacks {', '.join(sorted(missing))}")
    if capability not in (_AVX2.name, _AVX512.name):
        raise OpweaveError(f"it needs AVX2, and torch's CPU capability is {capability}")
    return _AVX512 if capability == _AVX512.name and _AVX512.features <= features else _AVX2
