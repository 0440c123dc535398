"""ONNX's operators in terms of the primitives, by family. Importing a module registers it."""

from strop.frontend.converters import (
    activations,
    arithmetic,
    attention,
    constants,
    indexing,
    linear,
    movement,
    norms,
    reductions,
    resize,
    windows,
)

__all__ = [
    "activations",
    "arithmetic",
    "attention",
    "constants",
    "indexing",
    "linear",
    "movement",
    "norms",
    "reductions",
    "resize",
    "windows",
]
