"""Whole models on the device: their answers, their latency and the time that each task takes."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from strop.artifact.arrays import conform_inputs
from strop.artifact.file import Artifact
from strop.artifact.plan import Plan
from strop.device.client import Timing
from strop.device.failures import ProgramStatus
from strop.errors import InputError
from strop.tuning.accuracy import Arrays
from strop.tuning.connection import Connection

TURN_SECONDS = 0.01  # short turns, so that drift falls on every model alike
MOST_ROUNDS = 60


@dataclass(frozen=True)
class _Entry:
    plan: Plan
    steps: Sequence[Mapping[str, Any]]
    patience: float


def by_step(steps: Sequence[Mapping[str, Any]], calls: Sequence[float]) -> list[float]:
    """The seconds of each of an artifact's steps, from those of its plan's calls."""
    remaining = iter(calls)
    return [sum(next(remaining) for _ in range(step["calls"])) for step in steps]


def rounds(seconds: float, least: int = 1, most: int = MOST_ROUNDS) -> Iterator[int]:
    """Count for as long as another round is likely to end within `seconds`."""
    start = time.monotonic()
    for done in range(most):
        if done >= least and (time.monotonic() - start) * (done + 1) / done > seconds:
            return
        yield done


class Stand:
    """Holds no weights itself, so a caller may drop an artifact once it is loaded."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._entries: dict[str, _Entry] = {}
        self.run_seconds: dict[str, float] = {}  # of each model's latest `run`, with no warm-up

    def load(self, name: str, artifact: Artifact) -> None:
        plan, steps = artifact.program.plan, artifact.about["steps"]
        patience = 10 + 2e-9 * sum(step["flops"] + step["bytes"] for step in steps)
        self._entries[name] = _Entry(plan, steps, patience)
        self._connection.device.load(name, artifact.program, _input_names(plan))

    def free(self, *names: str) -> None:
        self._connection.device.free(*names)

    def run(self, name: str, inputs: Arrays) -> Arrays:
        """The model's outputs. The inputs stay on the device, for the timings that follow."""
        device, entry = self._connection.device, self._entries[name]
        arrays = conform_inputs(inputs, entry.plan.inputs)
        for buffer, array in zip(_input_names(entry.plan), arrays, strict=True):
            device.write(buffer, array)
        buffers = {info.name: f"output {index}" for index, info in enumerate(entry.plan.outputs)}
        start = time.monotonic()
        try:
            device.run(name, list(buffers.values()), timeout=entry.patience)
        except ProgramStatus as error:
            raise InputError(
                "an index in the sample inputs is out of range for the model",
                remedy="give valid data with --inputs",
            ) from error
        self.run_seconds[name] = time.monotonic() - start
        return {output: device.read(buffer) for output, buffer in buffers.items()}

    def profile(self, names: Sequence[str], seconds: float) -> dict[str, dict[str, list[float]]]:
        """For each model and task key, the task's seconds over all its uses, in every round."""
        found: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in names}
        for done in rounds(seconds):
            for name in rotated(names, done):
                steps = self._entries[name].steps
                totals: defaultdict[str, float] = defaultdict(float)
                times = by_step(steps, self._time(name, profile=True).profile)
                for step, step_seconds in zip(steps, times, strict=True):
                    totals[step["task"]] += step_seconds
                for key, total in totals.items():
                    found[name][key].append(max(total, 1e-9))
        return found

    def turn(self, name: str) -> float:
        """Time the model briefly, and return the seconds of one run."""
        return self._time(name, profile=False).median

    def _time(self, name: str, profile: bool) -> Timing:
        # A request for each model, whose warm-up refills the caches that the others have used.
        (timing,) = self._connection.device.time(
            [name],
            repeat=1,
            min_repeat_ms=1000 * TURN_SECONDS,
            profile=profile,
            timeout=2 * self._entries[name].patience,
        )
        return timing


def _input_names(plan: Plan) -> list[str]:
    return [f"input {index}" for index in range(len(plan.inputs))]


def rotated(names: Sequence[str], by: int) -> list[str]:
    return [*names[by % len(names) :], *names[: by % len(names)]]
