"""Transports. Each supplies a byte stream to an agent, and nothing more."""

import fcntl
import subprocess
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass

from strop.errors import DeviceError, UsageError
from strop.target.processes import child_process
from strop.target.runtime import agent_executable
from strop.waiting import Selectable

_PIPE_BYTES = 1 << 20


@dataclass(frozen=True)
class Stream:
    from_agent: Selectable
    to_agent: Selectable


def connect(url: str) -> AbstractContextManager[Stream]:
    """Reach the agent at `url`. Leaving the context ends whatever was started for it."""
    if url != "local":
        raise UsageError(
            f"cannot use the device {url!r}",
            "This version of Strop runs models only on the device 'local', this machine.",
            remedy="leave --device out",
        )
    return _local_agent()


@contextmanager
def _local_agent() -> Iterator[Stream]:
    agent = str(agent_executable())
    with ExitStack() as stack:
        try:
            process = stack.enter_context(
                child_process([agent], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
            )
        except OSError as error:
            raise DeviceError(
                f"cannot start the agent {agent}: {error.strerror}",
                remedy="set STROP_HOME to a folder from which programs may run",
            ) from error
        assert process.stdin is not None and process.stdout is not None
        for pipe in (process.stdin, process.stdout):
            with suppress(OSError):  # Fewer switches during an upload, where the system allows.
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        yield Stream(process.stdout, process.stdin)
