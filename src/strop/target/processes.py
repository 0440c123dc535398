"""Child processes that never outlive this one, even when it is killed outright."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any

from strop.errors import ToolchainError
from strop.waiting import Deadline, DeadlineExpired, wait

# The guardian leads the child's process group. Its input is a pipe from this process, which
# the system closes however this process dies. A parent-death signal would need a full fork of
# Python for each child, and would miss the children of a compiler driver.
_GUARDIAN = ("/bin/sh", "-c", "read _; kill -s KILL 0")

_MOST_MESSAGE_LINES = 12


@contextmanager
def child_process(command: Sequence[str], **options: Any) -> Iterator["subprocess.Popen[bytes]"]:
    """Start `command`, and kill it with all its descendants when the block ends.

    It has a process group of its own, so Ctrl-C reaches only Python, which decides what ends.
    """
    quiet = subprocess.DEVNULL
    with ExitStack() as stack:
        guardian = stack.enter_context(
            subprocess.Popen(
                _GUARDIAN, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, process_group=0
            )
        )
        try:
            yield stack.enter_context(
                subprocess.Popen(command, process_group=guardian.pid, **options)
            )
        finally:
            with suppress(ProcessLookupError):
                os.killpg(guardian.pid, signal.SIGKILL)


def run_tool(
    command: Sequence[str],
    deadline: Deadline,
    *,
    given: bytes = b"",
    environment: Mapping[str, str] | None = None,
) -> bytes:
    """Run a compiler or linker on `given` and return its output, or raise ToolchainError."""
    try:
        # Assemblers and linkers seek, so they get files. These have no name to leave behind.
        with tempfile.TemporaryFile() as source, tempfile.TemporaryFile() as output:
            source.write(given)
            source.seek(0)
            with child_process(
                command, stdin=source, stdout=output, stderr=subprocess.PIPE, env=environment
            ) as process:
                assert process.stderr is not None
                messages = _read_to_end(process.stderr, deadline)
                status = process.wait(max(deadline.remaining(), 1))
            if status != 0:
                raise _failure(deadline.awaited, status, messages)
            output.seek(0)
            return output.read()
    except (DeadlineExpired, subprocess.TimeoutExpired):
        raise ToolchainError(f"{DeadlineExpired(deadline)}, and stopped it") from None
    except OSError as error:
        raise ToolchainError(
            f"cannot run {command[0]}: {error.strerror}",
            remedy="check that the program works and that the temporary folder has free space",
        ) from error


def describe_exit(status: int) -> str:
    """Words for a `Popen.returncode`."""
    return f"exit status {status}" if status >= 0 else signal.strsignal(-status) or "a signal"


def _read_to_end(stream: IO[bytes], deadline: Deadline) -> str:
    chunks = []
    while True:
        wait(stream, deadline)
        chunks.append(os.read(stream.fileno(), 1 << 16))
        if not chunks[-1]:
            return b"".join(chunks).decode(errors="replace")
        if deadline.remaining() == 0:
            raise DeadlineExpired(deadline)


def _failure(tool: str, status: int, messages: str) -> ToolchainError:
    lines = [line[:300] for line in messages.splitlines()[:_MOST_MESSAGE_LINES]]
    return ToolchainError(f"{tool} failed ({describe_exit(status)})", *lines)
