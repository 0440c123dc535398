"""What every building command starts from: a model, split into tasks for one device."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from strop.build.builder import Builder
from strop.errors import UsageError
from strop.frontend import load_graph
from strop.frontend.shapes import parse_input_shapes
from strop.graph.partition import Partition, partition
from strop.tuning.accuracy import Arrays
from strop.tuning.arrays import read_arrays
from strop.tuning.connection import Connection
from strop.tuning.layouts import with_recorded_layouts
from strop.tuning.records import Records, Setting
from strop.tuning.rival import ModelSource

Shapes: TypeAlias = Mapping[str, Sequence[int]] | str


@dataclass(frozen=True)
class Request:
    """What the user asked for, as it was given."""

    model: ModelSource
    input_shapes: Shapes | Sequence[Shapes] | None = None
    inputs: Mapping[str, Any] | str | os.PathLike[str] | None = None
    records: str | os.PathLike[str] | None = None
    cc: str | None = None
    device: str = "local"
    threads: int | None = None


@dataclass(frozen=True)
class Job:
    model: ModelSource
    inputs: Arrays  # the samples that were given, perhaps none
    partition: Partition
    builder: Builder
    records: Records
    connection: Connection

    @property
    def setting(self) -> Setting:
        return Setting(self.connection.target.fingerprint, self.connection.threads)


@contextmanager
def open_job(request: Request, *, recording: bool = False) -> Iterator[Job]:
    shapes = _one_shape_set(request.input_shapes)
    inputs = _samples(request.inputs)
    graph = load_graph(request.model, shapes, inputs)
    with (
        Records(request.records, create=recording) as records,
        Connection(request.device, request.threads) as connection,
    ):
        builder = Builder(connection.target, connection.threads, request.cc)
        job = Job(request.model, inputs, partition(graph), builder, records, connection)
        yield replace(job, partition=with_recorded_layouts(job.partition, records, job.setting))


def _one_shape_set(given: Shapes | Sequence[Shapes] | None) -> Mapping[str, Sequence[int]] | None:
    if isinstance(given, str):
        return parse_input_shapes(given)
    if not isinstance(given, Sequence):
        return given
    if len(given) > 1:
        raise UsageError(
            f"{len(given)} sets of input shapes were given, but an artifact holds only one",
            remedy='put all the inputs in one set, as "a:[1,3] b:[1]", and build once for each set',
        )
    return _one_shape_set(given[0]) if given else None


def _samples(given: Mapping[str, Any] | str | os.PathLike[str] | None) -> Arrays:
    if given is None:
        return {}
    if isinstance(given, str | os.PathLike):
        return read_arrays(given)
    if not isinstance(given, Mapping):
        raise UsageError("inputs must be a dict of arrays by name, or the path of an .npz file")
    try:
        return {name: np.asarray(value) for name, value in given.items()}
    except (TypeError, ValueError) as error:
        raise UsageError(f"inputs must hold arrays: {error}") from error
