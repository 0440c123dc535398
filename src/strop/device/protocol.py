"""Frames on a byte stream. `native/protocol.h` is the other side; docs/formats.md describes it."""

import enum
import os
import signal
import struct
from collections.abc import Sequence

from strop.device.failures import ProgramCrashed, ProgramHung, ProgramOverran, ProgramStatus
from strop.device.transport import Stream
from strop.errors import DeviceError
from strop.waiting import Deadline, DeadlineExpired, wait

MAGIC = b"STRP"
VERSION = 1
MOST_PAYLOAD_BYTES = 4 << 20
HEADER = struct.Struct("<4sHHII")  # magic, version, kind, sequence number, payload bytes

_ABORT_SECONDS = 5.0


class Request(enum.IntEnum):
    HELLO = 1
    ABORT = 2
    ALLOCATE = 3
    FILL = 4
    WRITE = 5
    READ = 6
    FREE = 7
    LOAD = 8
    RUN = 9
    COMPARE = 10
    TIME = 11


class Reply(enum.IntEnum):
    DONE = 128
    REFUSED = 129
    STATUS = 130
    CRASHED = 131
    OVERRAN = 132


class LinkBroken(DeviceError):
    """The stream can carry no more requests."""


def pack_words(*words: int | float) -> bytes:
    """Payloads are made of 64-bit words: unsigned integers and doubles."""
    return struct.pack("<" + "".join("d" if isinstance(w, float) else "Q" for w in words), *words)


class Link:
    """Requests and their replies, one at a time."""

    def __init__(self, stream: Stream, url: str) -> None:
        self._stream = stream
        self._url = url
        self._sequence = 0
        self._received = bytearray()
        for end in (stream.from_agent, stream.to_agent):
            os.set_blocking(end.fileno(), False)

    def ask(self, request: Request, *payload: bytes | memoryview, seconds: float) -> bytes:
        """The reply to a request that runs no program, so that silence is the device's fault."""
        deadline = self._send(request, payload, seconds)
        try:
            return self._outcome(*self._reply(deadline))
        except DeadlineExpired as error:
            raise self._broken(f"no answer within {seconds:.3g} s") from error

    def execute(self, request: Request, payload: bytes, seconds: float) -> bytes:
        """The reply to a request that runs a program, which is stopped after `seconds`."""
        self._send(request, [payload], _ABORT_SECONDS)
        try:
            return self._outcome(*self._reply(Deadline(seconds, "the program")))
        except DeadlineExpired:
            self.ask(Request.ABORT, seconds=_ABORT_SECONDS)
            raise ProgramHung(seconds) from None

    def _send(
        self, request: Request, payload: Sequence[bytes | memoryview], seconds: float
    ) -> Deadline:
        deadline = Deadline(seconds, f"the agent of {self._url}")
        self._sequence = (self._sequence + 1) % 2**32
        header = HEADER.pack(MAGIC, VERSION, request, self._sequence, sum(map(len, payload)))
        parts = [memoryview(part) for part in (header, *payload) if len(part)]
        try:
            while parts:
                wait(self._stream.to_agent, deadline, writing=True)
                sent = os.writev(self._stream.to_agent.fileno(), parts)
                while parts and sent >= len(parts[0]):
                    sent -= len(parts.pop(0))
                if sent:
                    parts[0] = parts[0][sent:]
        except DeadlineExpired as error:
            raise self._broken(f"it took no request within {seconds:.3g} s") from error
        except OSError as error:
            raise self._broken("the agent has ended") from error
        return deadline

    def _reply(self, deadline: Deadline) -> tuple[int, bytes]:
        while True:
            self._receive(HEADER.size, deadline)
            magic, version, kind, sequence, size = HEADER.unpack_from(self._received)
            if magic != MAGIC or size > MOST_PAYLOAD_BYTES:
                raise self._broken("what answered is not a Strop agent")
            if version != VERSION:
                raise self._broken(f"the agent speaks protocol {version}, and Strop {VERSION}")
            end = HEADER.size + size
            self._receive(end, deadline)
            payload = bytes(self._received[HEADER.size : end])
            del self._received[:end]
            # An earlier number belongs to a program that finished just as it was being stopped.
            if sequence == self._sequence:
                return kind, payload

    def _receive(self, size: int, deadline: Deadline) -> None:
        while len(self._received) < size:
            wait(self._stream.from_agent, deadline)
            chunk = os.read(self._stream.from_agent.fileno(), size - len(self._received))
            if not chunk:
                raise self._broken("the agent has ended")
            self._received += chunk

    def _outcome(self, kind: int, payload: bytes) -> bytes:
        match kind:
            case Reply.DONE:
                return payload
            case Reply.STATUS:
                raise ProgramStatus(*struct.unpack("<2q", payload))
            case Reply.CRASHED:
                raise ProgramCrashed(_signal_name(*struct.unpack("<q", payload)))
            case Reply.OVERRAN:
                raise ProgramOverran(payload.decode(errors="replace"))
            case Reply.REFUSED:
                reason = payload.decode(errors="replace")
                raise DeviceError(f"the device {self._url} refused a request: {reason}")
        raise self._broken(f"the agent sent a frame of unknown kind {kind}")

    def _broken(self, cause: str) -> LinkBroken:
        return LinkBroken(
            f"lost the device {self._url}: {cause}",
            remedy="check that the device has free memory and that nothing stops its agent",
        )


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}" if number else "an exit"
