"""The model that users hold: an artifact, ready to run in this process."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from strop.artifact.arrays import conform_inputs
from strop.artifact.file import Artifact, write_artifact
from strop.artifact.plan import TensorInfo
from strop.artifact.runner import KernelStatusError, Runner
from strop.errors import ArtifactError, InputError, UsageError
from strop.paths import check_path
from strop.target.cpu import Target, default_threads, host_target


class Model:
    """A compiled model. `inputs` and `outputs` give each tensor's name, shape and dtype.

    Calls from several threads are safe, and take turns. Without `threads`, it uses the count that
    the environment names, or else the count that it was built for, within the usable cores.
    """

    def __init__(self, artifact: Artifact, threads: int | None = None) -> None:
        check_processor(artifact.target, host_target())
        self.inputs: tuple[TensorInfo, ...] = artifact.program.plan.inputs
        self.outputs: tuple[TensorInfo, ...] = artifact.program.plan.outputs
        self._inputs = [(t.name, t.shape, np.dtype(t.dtype)) for t in self.inputs]
        self._outputs = [(t.name, t.shape, np.dtype(t.dtype)) for t in self.outputs]
        self._steps = artifact.about.get("steps", [])
        threads = default_threads(artifact.threads) if threads is None else threads
        runner = Runner(artifact.program, threads)
        self.threads = runner.threads
        self._open: tuple[Runner, Artifact] | None = (
            runner,
            dataclasses.replace(artifact, program=runner.program),
        )

    @property
    def artifact(self) -> Artifact:
        return (self._open or _closed())[1]

    def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, NDArray[Any]]:
        """Compute the outputs. They are new arrays, which later calls never overwrite."""
        arrays = self._ready_arrays(inputs)
        if arrays is None:
            arrays = conform_inputs(inputs, self.inputs)
        results = {}
        for name, shape, dtype in self._outputs:
            results[name] = output = np.empty(shape, dtype)
            arrays.append(output)
        try:
            (self._open or _closed())[0].run_arrays(arrays)
        except KernelStatusError as error:
            raise self._blame_layer(error) from None
        return results

    def profile(self, inputs: Mapping[str, ArrayLike]) -> list[float]:
        """Run once, and return the seconds that each call in the artifact's plan took."""
        arrays = conform_inputs(inputs, self.inputs)
        outputs = [np.empty(shape, dtype) for _, shape, dtype in self._outputs]
        try:
            return (self._open or _closed())[0].profile(arrays, outputs)
        except KernelStatusError as error:
            raise self._blame_layer(error) from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.strop` file. An existing file is replaced whole or not at all."""
        check_path(path, "a .strop file")
        write_artifact(self.artifact, path)

    def close(self) -> None:
        """Wait for a run in progress, then free the model's threads and memory."""
        opened, self._open = self._open, None
        if opened:
            opened[0].close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        inputs, outputs = ([t.name for t in side] for side in (self.inputs, self.outputs))
        return f"<strop.Model {inputs} -> {outputs}, threads={self.threads}>"

    def _ready_arrays(self, inputs: object) -> list[NDArray[Any]] | None:
        """The inputs if they need no conversion. For a small model, each microsecond here shows."""
        if type(inputs) is not dict or len(inputs) != len(self._inputs):
            return None
        arrays = []
        for name, shape, dtype in self._inputs:
            x = inputs.get(name)
            if not (
                type(x) is np.ndarray and x.dtype is dtype and x.shape == shape and x.flags.carray
            ):
                return None
            arrays.append(x)
        return arrays

    def _blame_layer(self, error: KernelStatusError) -> InputError:
        calls = 0
        for step in self._steps:
            calls += step["calls"]
            if error.call < calls:
                return InputError(
                    f"{error.cause} in layer {', '.join(map(repr, step['layers']))}",
                    remedy="check that the indices in the inputs, such as token ids, fit the model",
                )
        return error


def check_processor(built_for: Target, processor: Target) -> None:
    """Refuse code that would stop on an illegal instruction."""
    if not processor.can_run(built_for):
        raise ArtifactError(
            "the model was built for another processor",
            f"It needs {built_for.isa} on {built_for.arch} ({built_for.name}).",
            f"This one has {processor.isa} on {processor.arch} ({processor.name}).",
            remedy="tune or compile the model again on this machine",
        )


def _closed() -> tuple[Runner, Artifact]:
    raise UsageError("the model is closed", remedy="load it again")
