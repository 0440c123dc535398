"""The Python interface. The compiler is imported on first use: loading a model needs none of it."""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from strop.artifact.file import read_artifact
from strop.artifact.model import Model
from strop.errors import UsageError
from strop.paths import check_path

if TYPE_CHECKING:
    from strop.tuning.job import Shapes
    from strop.tuning.rival import ModelSource

__all__ = ["Model", "compile", "load", "tune"]

_Path = str | os.PathLike[str]


def tune(
    model: "ModelSource",
    *,
    input_shapes: "Shapes | Sequence[Shapes] | None" = None,
    inputs: Mapping[str, Any] | _Path | None = None,
    records: _Path | None = None,
    cc: str | None = None,
    device: str = "local",
    threads: int | None = None,
    budget: float | str | None = None,
    trials: int | None = None,
    seed: int = 0,
    early_stopping: int | None = None,
    number: int | None = None,
    repeat: int | None = None,
    min_repeat_ms: float | None = None,
    timeout: float | str | None = None,
    flush_cache: bool = False,
    quiet: bool = False,
) -> Model:
    """Search for fast schedules by measuring, then compile with the best and check the result.

    `model` is an ONNX file or an `onnx.ModelProto`. `budget` is in seconds, or text such as "2m",
    which is the default unless `trials` is given. The other arguments mirror the flags of
    `strop tune`. Progress goes to stderr unless `quiet`.
    """
    from strop.terminal import notice
    from strop.tuning.display import showing, summary_lines
    from strop.tuning.options import make_options
    from strop.tuning.progress import Progress

    _check_paths(records, cc)
    options = make_options(
        budget=budget,
        trials=trials,
        seed=seed,
        early_stopping=early_stopping,
        number=number,
        repeat=repeat,
        min_repeat_ms=min_repeat_ms,
        timeout=timeout,
        flush_cache=flush_cache,
    )
    progress = Progress(budget=options.budget, trial_limit=options.trials)
    with nullcontext() if quiet else showing(progress):
        from strop.tuning import tuner
        from strop.tuning.job import Request

        request = Request(model, input_shapes, inputs, records, cc, device, threads)
        artifact = tuner.tune(request, options, progress)
    if not quiet:
        notice("\n".join(summary_lines(artifact.about["summary"])))
    return Model(artifact, threads)


def compile(
    model: "ModelSource",
    *,
    input_shapes: "Shapes | Sequence[Shapes] | None" = None,
    inputs: Mapping[str, Any] | _Path | None = None,
    records: _Path | None = None,
    cc: str | None = None,
    device: str = "local",
    threads: int | None = None,
    verify: bool = False,
) -> Model:
    """Compile without measuring: with the records that apply, and defaults for the rest.

    `verify` checks the result against ONNX Runtime.
    """
    from strop.tuning.job import Request
    from strop.tuning.recorded import compile_recorded, warn_of_unused_records

    _check_paths(records, cc)
    request = Request(model, input_shapes, inputs, records, cc, device, threads)
    artifact = compile_recorded(request, verify=verify)
    warn_of_unused_records(artifact)
    return Model(artifact, threads)


def load(path: _Path, *, threads: int | None = None, device: str = "local") -> Model:
    """Load a `.strop` file. It holds machine code, so load only files that you trust."""
    check_path(path, "a .strop file")
    if device != "local":
        raise UsageError(
            f"cannot use the device {device!r}",
            "This version of Strop runs models only on the device 'local', this machine.",
        )
    return Model(read_artifact(path), threads)


def _check_paths(records: object, cc: object) -> None:
    for path, what in ((records, "a records file"), (cc, "a C compiler")):
        if path is not None:
            check_path(path, what)
