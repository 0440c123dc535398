"""The search loop: propose a batch, measure it, store it, learn from it."""

import logging
import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence

from strop.build.builder import build_workers
from strop.errors import TuningError
from strop.graph.task import Task
from strop.tuning.job import Job
from strop.tuning.measurer import AnchorFailed, Measurement, Measurer, OutOfTime
from strop.tuning.options import Options
from strop.tuning.progress import Progress, TaskProgress
from strop.tuning.records import Outcome, Record, canonical
from strop.tuning.search import Search
from strop.tuning.space import Candidate

_RETIMED = 3  # apparent winners that join each batch
_FAILURES_IN_A_ROW = 8
_ANCHOR_FAILURES = 2  # after which a task is given up

_log = logging.getLogger("strop")


class TrialLoop:
    def __init__(self, job: Job, search: Search, options: Options, progress: Progress) -> None:
        self.measured = 0
        self._job, self._search, self._options, self._progress = job, search, options, progress
        footprint = min(job.partition.weight_bytes, 2 * job.connection.target.l3_bytes)
        self._measurer = Measurer(job.connection, job.builder, options.sampling, footprint)
        self._streak: list[Measurement] = []  # the failures since the last success
        self._anchor_failures: Counter[str] = Counter()
        self._shown = {}
        for task in search.tasks:
            seconds = search.seconds[task.key] / task.count
            self._shown[task.key] = TaskProgress(
                task.title, task.count, task.flops, seconds, seconds
            )
            self._show(task)
        progress.tasks = list(self._shown.values())

    def run(self, deadline: float) -> str:
        """Search until `deadline` on the monotonic clock, or sooner. Returns what ended it."""
        # A batch in flight gets a moment to finish, and its results are kept.
        self._measurer.deadline = deadline + 1
        try:
            reason = self._search_until(deadline)
        except OutOfTime:
            reason = "budget"
        self._progress.current = None
        self._job.connection.persistently(self._measurer.release)
        if self._streak and not self.measured:
            raise self._giving_up(f"none of the {len(self._streak)} candidates could be measured")
        return reason

    def record(self, task: Task, candidate: Candidate, result: Measurement) -> Record:
        setting = self._job.setting
        return Record(
            task=task.key,
            device=setting.device,
            threads=setting.threads,
            generator=setting.generator,
            schedule=canonical(candidate.schedule.to_json()),
            outcome=result.outcome,
            anchor=self._search.of[task.key].space.anchor,
            seconds=result.seconds,
            ratio=result.ratio,
            detail=result.detail,
            device_name=self._job.connection.target.name,
            title=task.title,
            family=task.family,
            flops=task.flops,
            sizes=list(task.size_vector),
            answers=dict(candidate.answers),
            changed=list(candidate.changes),
            features=list(candidate.features),
        )

    def _search_until(self, deadline: float) -> str:
        # Whole rounds of builds on the cores; larger batches share one timing of the anchor.
        workers = min(build_workers(), 8)
        size = workers * math.ceil(4 / workers)
        while time.monotonic() < deadline:
            left = (self._options.trials or math.inf) - self._progress.trials
            if left <= 0:
                return "trials"
            if not (batch := self._search.next_batch(int(min(size, left)))):
                return "converged"
            task, candidates = batch
            self._measure(task, candidates)
            # Timing again costs far less than building, and the next batch grows from the winner.
            if self._search.of[task.key].doubtful(_RETIMED):
                self._measure(task, [])
        return "budget"

    def _measure(self, task: Task, fresh: Sequence[Candidate]) -> None:
        self._progress.current = self._shown[task.key]
        search = self._search.of[task.key]
        default, best_ratio = search.space.default, math.exp(search.best.score)
        entrants = [*fresh, *search.doubtful(_RETIMED)]
        schedules = [candidate.schedule for candidate in entrants]
        try:
            found = self._job.connection.persistently(
                lambda: self._measurer.measure(task, default.schedule, schedules, best_ratio)
            )
            results = {candidate: found[candidate.schedule] for candidate in entrants}
        except AnchorFailed as failed:
            fresh, results = [default], {default: failed.measurement}
            self._anchor_failures[task.key] += 1
            if self._anchor_failures[task.key] == _ANCHOR_FAILURES:
                self._search.close(task)
                cause = failed.measurement.detail.splitlines()[0]
                _log.warning(
                    "%s is left untuned, because its default failed: %s", task.title, cause
                )
        self._job.records.add([self.record(task, *result) for result in results.items()])
        for candidate, result in results.items():
            self._search.observe(task, candidate, result.ratio)
        self._show(task)
        self._count({candidate: results[candidate] for candidate in fresh}, task)

    def _count(self, results: Mapping[Candidate, Measurement], task: Task) -> None:
        progress = self._progress
        for candidate, result in results.items():
            found = result.detail or f"{result.ratio:.3f} of the default's time"
            _log.info("%s %s: %s, %s", task.title, dict(candidate.changes), result.outcome, found)
            progress.trials += 1
            if result.outcome.failed:
                progress.failures = progress.failures + Counter([result.outcome.value])
                self._streak.append(result)
            else:
                self.measured += 1
                self._streak.clear()
        # Crashes and wrong answers are the candidates' own affair once anything has worked.
        last = {result.outcome for result in self._streak[-_FAILURES_IN_A_ROW:]}
        if len(self._streak) >= _FAILURES_IN_A_ROW and (
            last == {Outcome.BUILD} or not self.measured
        ):
            raise self._giving_up(f"{len(self._streak)} candidates in a row failed")

    def _giving_up(self, summary: str) -> TuningError:
        last = self._streak[-1]
        impatient = last.outcome == Outcome.TIMEOUT and self._options.sampling.timeout
        return TuningError(
            summary,
            *f"The last cause ({last.outcome}): {last.detail}".splitlines(),
            f"Every result so far is kept in {self._job.records.path}.",
            remedy="a longer --timeout" if impatient else "mend that, and run again to resume",
        )

    def _show(self, task: Task) -> None:
        shown, search = self._shown[task.key], self._search.of[task.key]
        shown.best_seconds = shown.untuned_seconds * math.exp(search.best.estimate)
        shown.trials = len(search.trials)
        shown.finished = self._search.is_finished(task)
