"""What a processor can do. It is probed, never typed."""

import ctypes
import dataclasses
import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from strop.errors import UsageError
from strop.target.runtime import runtime_library

MOST_THREADS = 1024  # STROP_MOST_THREADS in runtime.h


class _Isa(NamedTuple):
    arch: str
    lanes: int
    registers: int
    fma: bool
    typical_caches: tuple[int, int, int]


# Within an architecture, each instruction set includes those before it.
_ISAS = {
    "sse4.2": _Isa("x86_64", 4, 16, False, (32 << 10, 256 << 10, 8 << 20)),
    "avx2": _Isa("x86_64", 8, 16, True, (32 << 10, 512 << 10, 16 << 20)),
    "avx512": _Isa("x86_64", 16, 32, True, (32 << 10, 1 << 20, 32 << 20)),
    "neon": _Isa("aarch64", 4, 32, True, (64 << 10, 512 << 10, 4 << 20)),
}


@dataclass(frozen=True)
class Target:
    """A processor: `lanes` counts float32 values in a vector, `registers` vector registers."""

    arch: str
    isa: str
    lanes: int
    registers: int
    fma: bool
    l1_bytes: int
    l2_bytes: int
    l3_bytes: int
    name: str

    @property
    def fingerprint(self) -> str:
        """The same for processors on which the same schedules should win."""
        sizes = (self.l1_bytes, self.l2_bytes, self.l3_bytes)
        return f"{self.name}/{self.arch}/{self.isa}/" + "-".join(f"{n >> 10}k" for n in sizes)

    def can_run(self, built_for: "Target") -> bool:
        """Whether this processor has every instruction that code for `built_for` may use."""
        order = list(_ISAS)
        return (
            built_for.arch == self.arch
            and built_for.isa in order
            and order.index(built_for.isa) <= order.index(self.isa)
        )

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Target":
        return cls(**fields)


def generic_target(isa: str) -> Target:
    """A processor with this instruction set and typical caches."""
    if isa not in _ISAS:
        raise UsageError(f"unknown instruction set {isa!r}", f"Strop knows {', '.join(_ISAS)}.")
    arch, lanes, registers, fma, caches = _ISAS[isa]
    return Target(arch, isa, lanes, registers, fma, *caches, name="generic")


def probed_target(report: bytes) -> Target:
    """The processor in a report from `strop_probe`. Caches that it hides count as typical."""
    isa, sizes, name = report.decode(errors="replace").split("\n", 2)
    if isa not in _ISAS:
        raise UsageError(f"the processor {name!r} is too old", "Strop needs SSE4.2 or NEON.")
    typical = generic_target(isa)
    l1, l2, l3 = map(int, sizes.split())
    return dataclasses.replace(
        typical,
        l1_bytes=l1 or typical.l1_bytes,
        l2_bytes=l2 or typical.l2_bytes,
        l3_bytes=l3 or l2 or typical.l3_bytes,  # With two levels, the second is the last.
        name=" ".join(name.split()),
    )


@functools.cache
def host_target() -> Target:
    report = ctypes.create_string_buffer(256)
    runtime_library().strop_probe(report, len(report))
    return probed_target(report.value)


def default_threads(built_for: int = MOST_THREADS) -> int:
    """The count that the environment names, or else the usable cores, up to `built_for`."""
    own = os.environ.get("STROP_NUM_THREADS", "").strip()
    if own:  # The runtime passes over a bad value, which is right only for others' variables.
        check_threads(int(own) if own.isdecimal() else own, "STROP_NUM_THREADS")
    return int(runtime_library().strop_default_threads(built_for))


def check_threads(threads: Any, source: str = "the thread count") -> int:
    """`threads` as a plain int, or a UsageError."""
    whole = hasattr(threads, "__index__") and not isinstance(threads, bool)
    if not whole or not 1 <= threads <= MOST_THREADS:
        raise UsageError(
            f"{source} must be a whole number from 1 to {MOST_THREADS}, not {threads!r}"
        )
    return int(threads)
