"""Reads a model file into a simplified graph of primitives."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from numpy.typing import NDArray

from strop.frontend.importer import check_sizes, import_model
from strop.frontend.reader import read_model
from strop.graph.model import Graph
from strop.graph.passes import simplify

__all__ = ["load_graph"]


def load_graph(
    model: str | os.PathLike[str] | onnx.ModelProto,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    inputs: Mapping[str, NDArray[Any]] | None = None,
) -> Graph:
    """The model's graph, for the shapes that `input_shapes` or the sample `inputs` give."""
    # Nothing here holds the parsed file, so its copy of the weights is freed before the passes run.
    graph = import_model(read_model(model), input_shapes or {}, inputs or {})
    simplify(graph)
    check_sizes(graph)
    return graph
