"""Compiling freestanding C to a flat blob that runs at any page-aligned address."""

import os
import shutil
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import xxhash

from strop.errors import ToolchainError
from strop.paths import cache_dir
from strop.target.cache import ObjectCache
from strop.target.cpu import Target
from strop.target.processes import run_tool
from strop.target.runtime import SOURCES
from strop.target.zig import zig
from strop.waiting import Deadline

_COMMON_FLAGS = (
    *("-O2", "-std=gnu11", "-w", "-ffreestanding", "-nostdinc", "-fPIE", "-fvisibility=hidden"),
    *("-ffp-contract=fast", "-fno-math-errno", "-fno-strict-aliasing"),
    # The schedule has decided what is vectorised and unrolled.
    *("-fno-tree-vectorize", "-fno-tree-slp-vectorize", "-fno-unroll-loops"),
    *("-fno-stack-protector", "-fno-unwind-tables", "-fno-asynchronous-unwind-tables"),
    *("-fomit-frame-pointer", "-falign-functions=64", "-falign-loops=32", "-ffunction-sections"),
)
_GCC_FLAGS = (
    *("-pipe", "-fno-tree-loop-distribute-patterns", "-flax-vector-conversions"),
    # GNU as does not take "-". It deletes its output on failure, so that is not /dev/stdout.
    *("-o", "/dev/fd/1"),
)
_X86_FLAGS = ("-mtune=generic", "-fcf-protection=none")
_ISA_FLAGS = {
    "sse4.2": ("-march=x86-64-v2", *_X86_FLAGS),
    "avx2": ("-march=x86-64-v3", *_X86_FLAGS),
    "avx512": ("-march=x86-64-v4", "-mprefer-vector-width=512", *_X86_FLAGS),
    "neon": ("-march=armv8-a", "-ffixed-x18"),
}
_LINKER_SCRIPT = SOURCES / "blob.ld"
_LINKER_FLAGS = ("-pie", "--oformat=binary", "--gc-sections", "--threads=1", "--entry=0")


@dataclass(frozen=True)
class Code:
    """Machine code, and the offset of each entry function in it."""

    blob: bytes
    entries: dict[str, int]


class Toolchain:
    """Compiles kernels for one target, from any thread. `cc` names a system clang or GCC."""

    def __init__(self, target: Target, cc: str | None = None) -> None:
        self.target = target
        compiler = _system_compiler(cc, target) if cc else [zig(), "clang", *_clang_flags(target)]
        self._compiler = [*compiler, *_COMMON_FLAGS, *_ISA_FLAGS[target.isa]]
        self._linker = [zig(), "ld.lld", *_LINKER_FLAGS, "--script", str(_LINKER_SCRIPT)]
        self._support = (SOURCES / "blob_support.c").read_text()
        self._cache = ObjectCache(cache_dir() / "kernels-1")
        self._identity = repr(
            (self._compiler, _LINKER_FLAGS, _LINKER_SCRIPT.read_text(), _stamp(compiler[0]))
        )

    def compile(
        self, source: str, entries: Sequence[str], *, cache: bool = True, timeout: float = 300.0
    ) -> Code:
        """Build one C file. Without `cache`, nothing is read from the disk or left on it."""
        unit = f"{source}\n{self._support}\n{_entry_table(entries)}"
        key = xxhash.xxh3_128_hexdigest((self._identity + unit).encode())
        image = self._cache.get(key) if cache else None
        if image is None:
            image = self._build(unit, timeout)
            if cache:
                self._cache.put(key, image)
        return _split_entry_table(image, entries)

    def _build(self, unit: str, timeout: float) -> bytes:
        compiling = Deadline(timeout, "the C compiler")
        compiled = run_tool([*self._compiler, "-c", "-x", "c", "-"], compiling, given=unit.encode())
        linking = Deadline(timeout, "the linker")
        return run_tool([*self._linker, "/dev/stdin", "-o", "-"], linking, given=compiled)


def _clang_flags(target: Target) -> list[str]:
    return [f"--target={target.arch}-linux-gnu", "-o", "-"]


def _system_compiler(cc: str, target: Target) -> list[str]:
    path = shutil.which(cc)
    if path is None:
        raise ToolchainError(
            f"the C compiler {cc!r} was not found",
            remedy="name an installed clang or GCC, or leave --cc out to use the bundled one",
        )
    asking = Deadline(30, f"the C compiler {cc!r}")
    macros = run_tool([path, "-dM", "-E", "-x", "c", "-"], asking).decode(errors="replace").split()
    if "__clang__" in macros:
        return [path, *_clang_flags(target)]
    if "__GNUC__" not in macros or f"__{target.arch}__" not in macros:
        raise ToolchainError(
            f"{cc!r} is not a clang, or a GCC that builds for {target.arch}",
            remedy="leave --cc out to use the bundled compiler",
        )
    return [path, *_GCC_FLAGS]


def _stamp(program: str) -> tuple[int, int]:
    """Changes when the program is upgraded, and is far cheaper than asking for its version."""
    status = os.stat(program)
    return status.st_size, status.st_mtime_ns


def _entry_table(entries: Sequence[str]) -> str:
    """A flat binary has no symbols, so the linker is made to write the offsets at its end."""
    rows = "".join(rf".long {name} - .\n" for name in entries)
    return rf'__asm__(".pushsection .entries, \"a\"\n{rows}.popsection");' + "\n"


def _split_entry_table(image: bytes, entries: Sequence[str]) -> Code:
    table = len(image) - 4 * len(entries)
    distances = struct.unpack_from(f"<{len(entries)}i", image, table)
    offsets = {name: table + 4 * row + distances[row] for row, name in enumerate(entries)}
    return Code(image[:table], offsets)
