"""How a program can fail on a device. These blame the program; DeviceError blames the device."""

from strop.errors import StropError


class ProgramFailure(StropError):
    """The program is at fault, and the device remains usable. `cause` is a word for records."""

    cause: str


class ProgramCrashed(ProgramFailure):
    """A signal, such as "SIGSEGV", ended the program. The device restarts empty."""

    cause = "crash"

    def __init__(self, signal_name: str) -> None:
        self.signal_name = signal_name
        super().__init__(f"the program crashed with {signal_name}")


class ProgramHung(ProgramFailure):
    """The program was stopped at its deadline. The device restarts empty."""

    cause = "timeout"

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        super().__init__(f"the program did not finish within {seconds:.3g} s")


class ProgramOverran(ProgramFailure):
    """The program wrote outside its memory, so nothing there is trusted. It restarts empty."""

    cause = "overrun"

    def __init__(self, place: str) -> None:
        super().__init__(f"the program wrote outside {place}")


class ProgramStatus(ProgramFailure):
    """The kernel of plan call number `call` returned `status`: 1 is an index out of range."""

    cause = "status"

    def __init__(self, status: int, call: int) -> None:
        self.status = status
        self.call = call
        super().__init__(f"call {call} of the program returned status {status}")


class NotOnDevice(LookupError):
    """No buffer or program has this name: it was never made, was freed, or a restart lost it."""
