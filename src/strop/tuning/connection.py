"""The device of a run, reached again when its agent is lost."""

import logging
from collections.abc import Callable
from typing import Self, TypeVar

from strop.device.client import Device, open_device
from strop.errors import DeviceError

_ATTEMPTS = 3

_log = logging.getLogger("strop")
T = TypeVar("T")


class Connection:
    def __init__(self, url: str, threads: int | None) -> None:
        self._device = open_device(url, threads)
        self.target = self._device.target
        self.threads = self._device.threads

    @property
    def device(self) -> Device:
        """After a loss this is a new, empty device: ask what it `holds`."""
        if self._device.closed:
            self._device = open_device(self._device.url, self.threads)
        return self._device

    def persistently(self, work: Callable[[], T]) -> T:
        """Do the work, starting it again if the device fails, but only a few times in a row."""
        for _ in range(_ATTEMPTS - 1):
            try:
                return work()
            except DeviceError as error:
                _log.warning("%s; starting the agent again", error.summary)
                self._device.close()
        return work()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._device.close()
