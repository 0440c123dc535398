"""Building the hand-written C for this machine: the runtime library and the agent.

Each is built once, for the baseline processor, and cached under the hash of its sources.
"""

import ctypes
import functools
import logging
import os
import platform
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import xxhash

from strop.errors import ToolchainError
from strop.paths import cache_dir, replacing

SOURCES = Path(__file__).parent.parent / "native"
RUNTIME_FILES = ("platform.c", "probe.c", "pool.c", "session.c")
AGENT_FILES = ("agent.c", "worker.c", "blocks.c", "tensors.c", "timing.c", *RUNTIME_FILES)

_FLAGS = ("-O2", "-g0", "-std=gnu11", "-mcpu=baseline", "-fvisibility=hidden", "-fPIC")
_BUILD_SECONDS = 600

_log = logging.getLogger("strop")
_building = threading.RLock()
_build_times: list[float] = []


def setup_seconds() -> float:
    """How long this process has spent on one-time builds, which a time budget leaves out."""
    return sum(_build_times)


def host_arch() -> str:
    machine = platform.machine()
    if sys.platform != "linux" or machine not in ("x86_64", "aarch64"):
        raise ToolchainError(
            f"Strop does not run on {sys.platform} on {machine}",
            "It supports Linux on x86-64 and aarch64.",
        )
    return machine


@functools.cache
def runtime_library() -> ctypes.PyDLL:
    """The runtime, loaded. Its functions keep the GIL unless they release it themselves."""
    path = _cached("runtime", (*RUNTIME_FILES, "python.c"), _link_library)
    try:
        return ctypes.PyDLL(str(path))
    except OSError as error:
        raise ToolchainError(
            f"cannot load Strop's runtime: {error}",
            remedy="set STROP_HOME to a folder from which programs may run",
        ) from error


def agent_executable() -> Path:
    return _cached("agent", AGENT_FILES, _link_agent)


def _cached(name: str, files: tuple[str, ...], link: Callable[[bytes], bytes]) -> Path:
    inputs = [*(SOURCES / file for file in files), *sorted(SOURCES.glob("*.h"))]
    recipe = repr((host_arch(), _FLAGS)).encode() + b"".join(path.read_bytes() for path in inputs)
    folder = cache_dir() / "native" / f"{name}-{xxhash.xxh3_64_hexdigest(recipe)}"
    with _building:
        try:
            return _intact_file(folder) or _build(name, files, link, folder)
        except OSError as error:
            raise ToolchainError(
                f"cannot keep Strop's {name} in {folder.parent}: {error.strerror}",
                remedy="set STROP_HOME to a writable folder with free space",
            ) from error


def _intact_file(folder: Path) -> Path | None:
    """Files are named by their checksum, because loading a damaged one would crash Python."""
    for path in folder.iterdir() if folder.is_dir() else ():
        if path.suffix == ".bin" and path.stem == xxhash.xxh3_64_hexdigest(path.read_bytes()):
            return path
    return None


def _build(name: str, files: tuple[str, ...], link: Callable[[bytes], bytes], folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    _log.warning("One-time set-up: building Strop's %s for this machine.", name)
    start = time.monotonic()
    binary = link(b"".join(b'#include "%s"\n' % file.encode() for file in files))
    path = folder / f"{xxhash.xxh3_64_hexdigest(binary)}.bin"
    with replacing(path, mode=0o755) as file:
        file.write(binary)
    _build_times.append(time.monotonic() - start)
    return path


def _link_library(unit: bytes) -> bytes:
    # Python's process supplies libc and Python's own symbols. Not linking against libc saves
    # the seconds that zig takes to make its stubs, so a first `load` stays quick.
    compiled = _zig("cc", *_cc_arguments(), "-c", "-x", "c", given=unit)
    return _zig("ld.lld", "-shared", "--strip-debug", "-z", "now", given=compiled)


def _link_agent(unit: bytes) -> bytes:
    # The agent needs no compiler support routines, and building them takes zig several seconds.
    return _zig("cc", *_cc_arguments(), "-s", "-pthread", "-rtlib=none", "-x", "c", given=unit)


def _cc_arguments() -> list[str]:
    return ["-target", f"{host_arch()}-linux-gnu.2.17", *_FLAGS, "-D_GNU_SOURCE", f"-I{SOURCES}"]


def _zig(*arguments: str, given: bytes) -> bytes:
    # Loading a model comes through this module, and seldom needs these.
    import tempfile

    from strop.target.processes import run_tool
    from strop.target.zig import zig
    from strop.waiting import Deadline

    with tempfile.TemporaryDirectory(dir=cache_dir() / "native") as folder:
        source, output = Path(folder, "input"), Path(folder, "output")
        source.write_bytes(given)
        caches = {"ZIG_GLOBAL_CACHE_DIR": folder, "ZIG_LOCAL_CACHE_DIR": folder}
        run_tool(
            [zig(), *arguments, str(source), "-o", str(output)],
            Deadline(_BUILD_SECONDS, "the build of Strop's native code"),
            environment={**os.environ, **caches},
        )
        return output.read_bytes()
