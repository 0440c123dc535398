"""Building, checking and timing candidates.

A machine's speed drifts by more than good schedules differ. So candidates take turns with their
task's default, the anchor, and it is the ratio to the anchor that counts.
"""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent import futures
from dataclasses import dataclass

from strop.artifact.plan import Program
from strop.build.builder import Builder, build_workers
from strop.device.failures import ProgramFailure, ProgramHung
from strop.errors import StropError, ToolchainError
from strop.graph.task import Task
from strop.schedule.model import Schedule, ScheduleError
from strop.schedule.spaces import plain_schedule
from strop.tuning.connection import Connection
from strop.tuning.options import Sampling
from strop.tuning.records import Outcome, canonical, digest
from strop.tuning.standings import NOISE, undisturbed
from strop.waiting import worker_pool

KERNEL_TOLERANCE = 3e-5  # of the reference's largest magnitude

_TRIAL_SECONDS = 0.02  # of timing for each candidate, where its kernel is quick enough
_SAMPLE_MS = 0.3
_MOST_SAMPLES = 16
_HOPELESS = 2.0  # a first run this many times slower than the best is not worth timing
_KEPT_PROGRAMS = 16  # for each task, so that timing a leader again needs no build
_RESIDENT_BYTES = 512 << 20  # of tasks' operands left on the device between batches
_BUILD_PATIENCE = 30.0


@dataclass(frozen=True)
class Measurement:
    outcome: Outcome
    seconds: float | None = None
    ratio: float | None = None
    detail: str = ""


class OutOfTime(Exception):
    """The search's deadline cut a batch short. No candidate is to blame."""


class AnchorFailed(Exception):
    """The task's default or its reference does not work, so nothing can be compared with it."""

    def __init__(self, measurement: Measurement) -> None:
        self.measurement = measurement


@dataclass
class _Anchor:
    """A task whose operands, reference output and default are on the device."""

    first_run: float
    seconds: float
    fault: Measurement | None  # a default that is too inexact can still mark the time


class Measurer:
    def __init__(
        self, connection: Connection, builder: Builder, sampling: Sampling, cold_bytes: int
    ) -> None:
        self.deadline = math.inf  # on the monotonic clock
        self._connection = connection
        self._builder = builder
        self._sampling = sampling
        self._cold_bytes = cold_bytes
        self._programs: defaultdict[str, dict[Schedule, Program]] = defaultdict(dict)
        self._anchors: dict[str, _Anchor] = {}
        self._resident: dict[str, Task] = {}  # the least recently used first

    def measure(
        self, task: Task, default: Schedule, schedules: Sequence[Schedule], best_ratio: float = 1.0
    ) -> dict[Schedule, Measurement]:
        """Build everything first and time it afterwards, so that no compiler disturbs a timing."""
        results = self._build(task, [plain_schedule(task), default, *schedules])
        for needed in (default, plain_schedule(task)):
            if needed in results:
                raise AnchorFailed(results[needed])
        runners = []
        for schedule in schedules:
            if schedule != default and schedule not in results:
                if verdict := self._screen(task, default, schedule, best_ratio):
                    results[schedule] = verdict
                else:
                    runners.append(schedule)
        results = self._race(task, default, runners, default in schedules) | results
        return {schedule: results[schedule] for schedule in schedules}

    def release(self) -> None:
        """Free what was kept on the device."""
        while self._resident:
            self._evict()

    def _build(self, task: Task, schedules: Sequence[Schedule]) -> dict[Schedule, Measurement]:
        """Keeps the programs, and returns the failures."""
        kept = self._programs[task.key]
        wanted = list(dict.fromkeys(schedules))
        failures = {}
        with worker_pool(build_workers()) as pool:
            jobs = {
                s: pool.submit(self._builder.candidate, task, s) for s in wanted if s not in kept
            }
            give_up = time.monotonic() + _BUILD_PATIENCE
            for schedule, job in jobs.items():
                try:
                    kept[schedule] = job.result(
                        max(0, min(give_up, self.deadline) - time.monotonic())
                    )
                except futures.TimeoutError:
                    self._time_left()
                    detail = f"the compiler did not finish within {_BUILD_PATIENCE:.0f} s"
                    failures[schedule] = Measurement(Outcome.BUILD, detail=detail)
                except (ScheduleError, ToolchainError) as error:
                    failures[schedule] = _failure(error)
        for schedule in wanted:
            if schedule in kept:
                kept[schedule] = kept.pop(schedule)
        for schedule in list(kept)[: -max(_KEPT_PROGRAMS, len(wanted))]:
            del kept[schedule]
        return failures

    def _screen(
        self, task: Task, default: Schedule, schedule: Schedule, best_ratio: float
    ) -> Measurement | None:
        """Run a candidate once. None if it is right and may be fast: it is then left loaded."""
        anchor = self._anchor(task, default)
        name = _name(task, schedule)
        too_slow = max(_HOPELESS * best_ratio * max(anchor.first_run, anchor.seconds), 0.002)
        try:
            self._load(task, schedule)
            seconds = self._run(name, "actual", self._patience(anchor))
            verdict = self._compare(task)
            if not verdict and too_slow < seconds < _TRIAL_SECONDS:
                # One interruption can make a short kernel look hopeless.
                seconds = min(seconds, self._run(name, "actual", self._patience(anchor)))
        except ProgramFailure as failure:
            verdict = _failure(failure)
        if not verdict and seconds > too_slow:
            ratio = seconds / max(anchor.first_run, anchor.seconds)
            verdict = Measurement(Outcome.OK, seconds, ratio, "dropped after its first run")
        if verdict:
            self._connection.device.free(name)
        return verdict

    def _race(
        self, task: Task, default: Schedule, runners: Sequence[Schedule], time_anchor: bool
    ) -> dict[Schedule, Measurement]:
        if not runners and not time_anchor:
            return {}
        anchor = self._anchor(task, default)
        try:
            anchor.seconds, *times = self._time(task, [default, *runners], anchor)
        except ProgramFailure as failure:
            if not runners:
                raise AnchorFailed(_failure(failure)) from failure
            results = self._race(task, default, [], time_anchor)
            if len(runners) == 1:
                return results | {runners[0]: _failure(failure)}
            # Any of them may be at fault, so each is given a race of its own.
            for runner in runners:
                results |= self._race(task, default, [runner], False)
            return results
        self._connection.device.free(*(_name(task, runner) for runner in runners))
        results = {default: anchor.fault or Measurement(Outcome.OK, anchor.seconds, 1.0)}
        for runner, seconds in zip(runners, times, strict=True):
            results[runner] = Measurement(Outcome.OK, seconds, seconds / anchor.seconds)
        return results

    def _time(self, task: Task, schedules: Sequence[Schedule], anchor: _Anchor) -> list[float]:
        """The seconds of the anchor, which comes first, and of the other schedules."""
        for schedule in schedules:
            if not self._connection.device.holds(_name(task, schedule)):  # lost to a crash
                self._load(task, schedule)
        # An error in the anchor's time would skew every ratio, so it takes two turns in each
        # round. If the two disagree the machine is being disturbed, and the race is run again.
        names = [_name(task, schedule) for schedule in schedules]
        middle = (len(names) + 1) // 2
        names.insert(middle, names[0])
        samples = self._sample(names, anchor)
        if abs(math.log(undisturbed(samples[0]) / undisturbed(samples[middle]))) > NOISE:
            samples = [a + b for a, b in zip(samples, self._sample(names, anchor), strict=True)]
        second_turns = samples.pop(middle)
        return [undisturbed(samples[0] + second_turns), *map(undisturbed, samples[1:])]

    def _sample(self, names: Sequence[str], anchor: _Anchor) -> list[list[float]]:
        device, sampling = self._connection.device, self._sampling
        number = sampling.number or 1
        least_ms = sampling.min_repeat_ms
        if least_ms is None:
            least_ms = 0.0 if sampling.number else _SAMPLE_MS
        sample_seconds = max(number * anchor.seconds, least_ms / 1000)
        repeat = sampling.repeat or min(
            max(round(_TRIAL_SECONDS / sample_seconds), 3), _MOST_SAMPLES
        )
        flush_seconds = 0.05 * number * sampling.flush_cache
        expected = len(names) * (repeat + 1) * (sample_seconds + flush_seconds)
        limit = len(names) * self._patience(anchor) + 10 * expected
        try:
            timings = device.time(
                names,
                number=number,
                repeat=repeat,
                min_repeat_ms=least_ms,
                cold_bytes=self._cold_bytes,
                flush_cache=sampling.flush_cache,
                timeout=min(limit, self._time_left()),
            )
        except ProgramHung:
            self._time_left()
            raise
        return [[max(sample, 1e-9) for sample in timing.samples] for timing in timings]

    def _anchor(self, task: Task, default: Schedule) -> _Anchor:
        """Put the task's operands, reference output and default on the device, unless they are."""
        device, name = self._connection.device, _name(task, default)
        self._resident[task.key] = self._resident.pop(task.key, task)
        if device.holds(name) and task.key in self._anchors:
            return self._anchors[task.key]
        self._anchors.pop(task.key, None)
        while len(self._resident) > 1 and _footprint(self._resident) > _RESIDENT_BYTES:
            self._evict()
        for index, operand in enumerate(task.operands):
            device.fill(
                f"{task.key}/{index}",
                operand.shape,
                operand.dtype,
                seed=index + 1,
                low=operand.scale / 2 if operand.positive else -operand.scale,
                high=operand.scale,
                limit=operand.index_limit or 2,
            )
        plain, patience = plain_schedule(task), 10 + (task.flops + task.bytes) * 5e-8
        try:
            self._load(task, plain)
            self._run(_name(task, plain), f"{task.key}/expected", patience)
            device.free(_name(task, plain))
            self._load(task, default)
            seconds = self._run(name, "actual", self._sampling.timeout or patience)
        except ProgramFailure as failure:
            raise AnchorFailed(_failure(failure)) from failure
        self._anchors[task.key] = _Anchor(seconds, seconds, self._compare(task))
        return self._anchors[task.key]

    def _evict(self) -> None:
        task = self._resident.pop(next(iter(self._resident)))
        self._anchors.pop(task.key, None)
        programs = (_name(task, schedule) for schedule in self._programs[task.key])
        self._connection.device.free(*programs, *_operands(task), f"{task.key}/expected")

    def _load(self, task: Task, schedule: Schedule) -> None:
        program = self._programs[task.key][schedule]
        self._connection.device.load(_name(task, schedule), program, _operands(task))

    def _run(self, name: str, output: str, patience: float) -> float:
        device = self._connection.device
        try:
            seconds = device.run(name, [output], timeout=min(patience, self._time_left()))
        except ProgramHung:
            self._time_left()
            raise
        return max(seconds, 1e-9)

    def _compare(self, task: Task) -> Measurement | None:
        difference = self._connection.device.compare("actual", f"{task.key}/expected")
        if difference.within(KERNEL_TOLERANCE):
            return None
        return Measurement(
            Outcome.WRONG,
            detail=f"the output is off by {difference.largest_error:.2g},"
            f" where the largest value is {difference.largest_reference:.2g}",
        )

    def _patience(self, anchor: _Anchor) -> float:
        return self._sampling.timeout or 2 + 20 * anchor.first_run

    def _time_left(self) -> float:
        """Raises OutOfTime when there is none."""
        if (left := self.deadline - time.monotonic()) <= 0:
            raise OutOfTime
        return left


def _name(task: Task, schedule: Schedule) -> str:
    return f"{task.key}/{digest(canonical(schedule.to_json()))}"


def _operands(task: Task) -> list[str]:
    return [f"{task.key}/{index}" for index in range(len(task.operands))]


def _footprint(tasks: dict[str, Task]) -> int:
    """Roughly: the operands, and as much again for packed weights and the reference output."""
    return sum(2 * 4 * math.prod(o.shape) for task in tasks.values() for o in task.operands)


def _failure(error: StropError) -> Measurement:
    outcomes = (
        (ScheduleError, Outcome.INVALID),
        (ToolchainError, Outcome.BUILD),
        (ProgramHung, Outcome.TIMEOUT),
    )
    outcome = next((name for kind, name in outcomes if isinstance(error, kind)), Outcome.CRASH)
    return Measurement(outcome, detail="\n".join([error.summary, *error.details[:3]]))
