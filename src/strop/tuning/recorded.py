"""Building a model from its records, with no measuring."""

import dataclasses
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from strop.artifact.file import Artifact
from strop.errors import ToolchainError
from strop.schedule.model import ScheduleError
from strop.tuning.job import Job, Request, open_job
from strop.tuning.overview import trial_count
from strop.tuning.referee import Referee
from strop.tuning.selection import NO_RECORDS, Selection, reasons, select

_VERIFY_SECONDS = 300.0

_log = logging.getLogger("strop")


def compile_recorded(request: Request, *, verify: bool = False) -> Artifact:
    """The model, with a summary of which records it used in its `about`."""
    with ExitStack() as stack:
        job = stack.enter_context(open_job(request))
        selections = _selections(job)
        try:
            artifact = _build(job, selections)
        except (ScheduleError, ToolchainError):
            survivors = [_if_it_builds(job, selection) for selection in selections]
            if survivors == selections:
                raise
            selections = survivors
            artifact = _build(job, selections)
        summary: dict[str, Any] = {
            "device": job.setting.device,
            "threads": job.setting.threads,
            "tasks": len(selections),
            "tasks_from_records": sum(s.schedule is not None for s in selections),
            "defaults": reasons(selections),
            "records": str(job.records.path),
        }
        if verify:
            referee = Referee(job, artifact)
            referee.consult_onnxruntime(stack, _VERIFY_SECONDS)
            summary["largest_error"] = referee.baseline_errors().largest
    return dataclasses.replace(artifact, about={**artifact.about, "summary": summary})


def warn_of_unused_records(artifact: Artifact) -> None:
    summary = artifact.about["summary"]
    for reason, count in summary["defaults"].items():
        if reason != NO_RECORDS:
            _log.warning("%d of %d kernels are untuned: %s", count, summary["tasks"], reason)


def describe_tasks(request: Request) -> list[dict[str, Any]]:
    """The model's tasks, the largest first, as JSON."""
    with open_job(request) as job:
        layers: dict[str, list[str]] = {task.key: [] for task in job.partition.tasks}
        for step in job.partition.steps:
            layers[step.task.key] += step.layers
        work = sum(task.count * task.flops for task in job.partition.tasks) or 1
        tasks: list[dict[str, Any]] = [
            {
                "key": s.task.key,
                "title": s.task.title,
                "uses": s.task.count,
                "flops": s.task.flops,
                "bytes": s.task.bytes,
                "share": s.task.count * s.task.flops / work,
                "layers": layers[s.task.key],
                "trials": trial_count(job.records.of_task(s.task.key, job.setting)),
                "has_record": s.record is not None,
                "seconds": s.record and s.record.seconds,
                "schedule": s.schedule and s.schedule.describe(),
                "reason": s.reason or None,
            }
            for s in _selections(job)
        ]
    return sorted(tasks, key=lambda task: -task["share"])


def _selections(job: Job) -> list[Selection]:
    return [select(t, job.records, job.setting, job.builder.check) for t in job.partition.tasks]


def _build(job: Job, selections: Sequence[Selection]) -> Artifact:
    schedules = {s.task.key: s.schedule for s in selections if s.schedule}
    return job.builder.model(job.partition, schedules)


def _if_it_builds(job: Job, selection: Selection) -> Selection:
    try:
        if selection.schedule:
            job.builder.candidate(selection.task, selection.schedule)
    except (ScheduleError, ToolchainError) as error:
        reason = f"the recorded schedule does not build: {error.summary}"
        return Selection(selection.task, reason=reason)
    return selection
