"""Builds candidates for the tuner, and whole models."""

import os
import threading
from collections.abc import Mapping

from strop.artifact.file import Artifact
from strop.artifact.plan import Plan, Program, Ref, TensorInfo
from strop.build.arena import Arena
from strop.build.link import link
from strop.build.unit import Unit, write_source
from strop.graph.partition import Partition
from strop.graph.task import Task
from strop.schedule.model import Schedule
from strop.schedule.spaces import default_schedule
from strop.target.cpu import Target
from strop.target.toolchain import Toolchain
from strop.waiting import worker_pool

RECENT_UNITS = 1024
MOST_COMPILERS = 8  # lowering holds the interpreter lock, and cannot feed more


def build_workers() -> int:
    return len(os.sched_getaffinity(0))


class Builder:
    def __init__(self, target: Target, threads: int, cc: str | None = None) -> None:
        self.target, self.threads = target, threads
        self._toolchain = Toolchain(target, cc)
        # A finalist is built into a model soon after it was a candidate.
        self._recent: dict[tuple[Task, Schedule], Unit] = {}
        self._lock = threading.Lock()

    def check(self, task: Task, schedule: Schedule) -> None:
        """Raises ScheduleError if the schedule does not fit the task."""
        write_source(task, schedule, self.target.lanes)

    def _unit(self, task: Task, schedule: Schedule) -> Unit:
        unit = self._recent.get((task, schedule))
        if unit is None:
            source = write_source(task, schedule, self.target.lanes)
            unit = Unit.compile(source, self._toolchain)
            with self._lock:
                self._recent[task, schedule] = unit
                if len(self._recent) > RECENT_UNITS:
                    del self._recent[next(iter(self._recent))]
        return unit

    def candidate(self, task: Task, schedule: Schedule) -> Program:
        """A program of this one kernel, which takes the task's operands as they lie in memory."""
        unit = self._unit(task, schedule)
        source, kernel = unit.source, unit.source.kernel
        weights, arena = Arena(), Arena()
        refs = {tensor: Ref("input", number) for number, tensor in enumerate(kernel.operands)}
        refs[kernel.output] = Ref("output")
        refs |= {t: Ref("weights", 0, weights.take(size)) for t, size in source.packed.items()}
        refs |= {t: Ref("arena", 0, arena.take(size)) for t, size in source.temporary.items()}
        *inputs, output = (
            TensorInfo(tensor.name, (kernel.layouts[tensor].size,), tensor.dtype)
            for tensor in (*kernel.operands, kernel.output)
        )
        calls, prepare = (tuple(unit.calls(refs, prepare)) for prepare in (False, True))
        sizes = arena.size, weights.size, source.scratch_bytes
        return Program(Plan(tuple(inputs), (output,), calls, *sizes, prepare), unit.code.blob)

    def model(self, partition: Partition, schedules: Mapping[str, Schedule]) -> Artifact:
        """The whole model. Tasks that have no entry in `schedules` get their default."""
        chosen = {
            task: schedules.get(task.key) or default_schedule(task, self.target, self.threads)
            for task in partition.tasks
        }
        with worker_pool(min(build_workers(), MOST_COMPILERS)) as pool:
            built = pool.map(lambda task: self._unit(task, chosen[task]), chosen)
            units = dict(zip(chosen, built, strict=True))
        about = {
            "sources": {task.key: unit.source.text for task, unit in units.items()},
            "schedules": {task.key: schedule.to_json() for task, schedule in chosen.items()},
            "steps": [
                {
                    "layers": list(step.layers),
                    "title": step.task.title,
                    "task": step.task.key,
                    "calls": sum(not e.is_prepare for e in units[step.task].source.entries),
                    "flops": step.task.flops,
                    "bytes": step.task.bytes,
                }
                for step in partition.steps
            ],
        }
        return Artifact(link(partition, units, self.threads), self.target, self.threads, about)
