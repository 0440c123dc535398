"""The standard that a finished model must meet: the untuned build's answers, and ONNX Runtime's."""

from contextlib import ExitStack
from dataclasses import dataclass

from strop.artifact.file import Artifact
from strop.device.failures import ProgramFailure
from strop.errors import TuningError
from strop.tuning.accuracy import MODEL_TOLERANCE, Arrays, largest_error, run_on_samples
from strop.tuning.job import Job
from strop.tuning.rival import Rival, start_rival
from strop.tuning.stand import Stand

BASELINE = "baseline"


@dataclass(frozen=True)
class Errors:
    """As fractions of the largest output."""

    against_baseline: float
    against_onnxruntime: float | None

    @property
    def largest(self) -> float:
        return max(self.against_baseline, self.against_onnxruntime or 0)

    @property
    def acceptable(self) -> bool:
        return self.largest <= MODEL_TOLERANCE


class Referee:
    """Runs one build, the baseline, on sample inputs, and judges other builds by it."""

    def __init__(self, job: Job, baseline: Artifact) -> None:
        self.baseline = baseline
        self.stand = Stand(job.connection)
        self._job = job
        self.rival: Rival | None = None
        self._rival_outputs: Arrays | None = None
        self.stand.load(BASELINE, baseline)
        try:
            self._inputs, self._outputs = run_on_samples(
                baseline.program.plan.inputs, job.inputs, lambda x: self.stand.run(BASELINE, x)
            )
        except ProgramFailure as failure:
            raise TuningError(
                f"the model does not run: {failure.summary}",
                "This is a fault in Strop or in the C compiler, not in the model.",
            ) from failure

    def consult_onnxruntime(self, stack: ExitStack, patience: float) -> None:
        """Raises RivalError if it cannot run the model, and TuningError if it disagrees."""
        job = self._job
        with ExitStack() as starting:
            rival = starting.enter_context(
                start_rival(job.model, self._inputs, job.connection.threads, patience)
            )
            self.rival, self._rival_outputs = rival, rival.outputs
            stack.push(starting.pop_all())
        if not (errors := self.baseline_errors()).acceptable:
            made_up = "" if job.inputs else " on random inputs"
            raise TuningError(
                f"the compiled model disagrees with ONNX Runtime{made_up}",
                f"The error is {errors.largest:.2g} of the largest output,"
                f" and the limit is {MODEL_TOLERANCE:g}.",
                "Either one of the two has a fault, or the model magnifies rounding errors.",
                remedy="give real data with --inputs; `strop compile` builds without this check",
            )

    def adopt(self, baseline: Artifact) -> None:
        """Replace the baseline with a build that has been admitted."""
        self.baseline = baseline
        self.stand.load(BASELINE, baseline)
        self._outputs = self.stand.run(BASELINE, self._inputs)

    def restore(self) -> None:
        """Put the baseline back on the stand, if it was freed or a crash has emptied the device."""
        if not self._job.connection.device.holds(BASELINE):
            self.admit(BASELINE, self.baseline)

    def baseline_errors(self) -> Errors:
        return self._errors(self._outputs)

    def admit(self, name: str, artifact: Artifact) -> Errors:
        """Load a build on the stand, run it and compare its answers."""
        self.stand.load(name, artifact)
        return self._errors(self.stand.run(name, self._inputs))

    def _errors(self, outputs: Arrays) -> Errors:
        theirs = self._rival_outputs
        return Errors(
            largest_error(outputs, self._outputs),
            None if theirs is None else largest_error(outputs, theirs),
        )
