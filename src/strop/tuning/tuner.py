"""A tuning run from start to end."""

import dataclasses
import logging
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from strop.artifact.file import Artifact
from strop.device.failures import ProgramFailure
from strop.errors import TuningError
from strop.tuning.finish import Finish, Verdict, allowance
from strop.tuning.job import Job, Request, open_job
from strop.tuning.measurer import Measurement
from strop.tuning.options import Options
from strop.tuning.probes import check_chain
from strop.tuning.progress import Progress
from strop.tuning.records import Outcome, Record
from strop.tuning.referee import BASELINE, Referee
from strop.tuning.rival import RivalError, is_installed
from strop.tuning.search import Search
from strop.tuning.space import task_space
from strop.tuning.standings import undisturbed
from strop.tuning.trials import TrialLoop

_LESSONS = 3000  # records of other models that the cost model starts from
_KERNEL_BUILD_SECONDS = 0.06  # the least that each changed kernel adds to a model's build
_TRIAL_SECONDS = 0.2  # for sizing the finish when there is no budget
_GLANCE_SECONDS = 0.2

_log = logging.getLogger("strop")


def tune(request: Request, options: Options, progress: Progress) -> Artifact:
    """The tuned model, with a summary of the run in its `about`."""
    progress.phase = "reading the model"
    with ExitStack() as stack:
        job = stack.enter_context(open_job(request, recording=True))
        progress.phase = "testing the compiler and the device"
        job.connection.persistently(lambda: check_chain(job.connection.device, request.cc))

        progress.phase = "building the untuned model"
        start = time.monotonic()
        untuned = job.builder.model(job.partition, {})
        referee = job.connection.persistently(lambda: Referee(job, untuned))
        # The first build may have come from the cache, and the finalists' will not.
        least = _KERNEL_BUILD_SECONDS * (len(job.partition.tasks) + 1)
        build_seconds = max(time.monotonic() - start, least)

        progress.phase = "checking the untuned model"
        _consult_onnxruntime(referee, stack, options, progress)
        search = _start_search(job, options)
        try:
            search.seconds |= job.connection.persistently(lambda: _task_seconds(referee))
            budget = options.budget or _TRIAL_SECONDS * (options.trials or 0) + 10
            latency = sum(search.seconds.values())
            allowed = allowance(budget, build_seconds, latency, job.partition.weight_bytes)
            _log.info("for the finish: %s", allowed)

            progress.phase = "searching"
            loop = TrialLoop(job, search, options, progress)
            ended_by = loop.run(progress.started + (options.budget or math.inf) - allowed.seconds)
            verdict = job.connection.persistently(
                Finish(job, search, referee, allowed, progress).run
            )
        except ProgramFailure as failure:
            raise TuningError(
                f"the whole model failed while it was being timed: {failure.summary}",
                f"Every result so far is kept in {job.records.path}.",
            ) from failure
        job.records.add(list(_verdict_records(loop, search, verdict)))
        summary = _summary(job, search, verdict, progress, ended_by)
    about = {**verdict.artifact.about, "summary": summary}
    return dataclasses.replace(verdict.artifact, about=about)


def _consult_onnxruntime(
    referee: Referee, stack: ExitStack, options: Options, progress: Progress
) -> None:
    if not is_installed():
        return
    budget = options.budget or 240
    try:
        referee.consult_onnxruntime(
            stack, patience=4 + min(budget / 4, max(budget - progress.elapsed, 0))
        )
    except RivalError as error:
        cause = ": ".join([error.summary, *error.details[:1]])
        _log.warning("%s; checking against the untuned build only", cause)


def _start_search(job: Job, options: Options) -> Search:
    target, setting = job.connection.target, job.setting
    search = Search(
        job.partition.tasks,
        lambda task: task_space(task, target, setting.threads),
        seed=options.seed,
        early_stopping=options.early_stopping,
    )
    search.learn_from(job.records.recent(setting, _LESSONS))
    for task in search.tasks:
        search.resume(task, job.records.of_task(task.key, setting))
    return search


def _task_seconds(referee: Referee) -> dict[str, float]:
    referee.restore()
    times = referee.stand.profile([BASELINE], _GLANCE_SECONDS)[BASELINE]
    return {key: undisturbed(samples) for key, samples in times.items()}


def _verdict_records(loop: TrialLoop, search: Search, verdict: Verdict) -> Iterator[Record]:
    """What was shipped for each task that has been tried, so that `compile` builds the same."""
    for task in search.tasks:
        if search.of[task.key].trials:
            trial = verdict.lineup.get(task.key)
            candidate = trial.candidate if trial else search.of[task.key].space.default
            ratio = math.exp(trial.estimate) if trial else 1.0
            seconds = search.seconds[task.key] / task.count * ratio
            yield loop.record(task, candidate, Measurement(Outcome.CHOSEN, seconds, ratio))


def _summary(
    job: Job, search: Search, verdict: Verdict, progress: Progress, ended_by: str
) -> dict[str, Any]:
    rival = verdict.onnxruntime_seconds
    tried = [len(task.trials) for task in search.of.values()]
    return {
        "device": job.setting.device,
        "threads": job.setting.threads,
        "untuned_ms": 1000 * verdict.untuned_seconds,
        "tuned_ms": 1000 * verdict.seconds,
        "onnxruntime_ms": rival and 1000 * rival,
        "largest_error": verdict.errors.largest,
        "error_against_untuned": verdict.errors.against_baseline,
        "error_against_onnxruntime": verdict.errors.against_onnxruntime,
        "trials": progress.trials,
        "trials_recorded": sum(tried),
        "failures": dict(progress.failures),
        "tasks": len(tried),
        "tasks_searched": sum(count > 1 for count in tried),
        "tasks_improved": len(verdict.lineup),
        "ended_by": ended_by,
        "elapsed_seconds": progress.elapsed,
        "records": str(job.records.path),
    }
