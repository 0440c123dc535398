"""Turning what a user passes to a model into the arrays that its plan takes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strop.artifact.plan import TensorInfo
from strop.errors import InputError


def conform_inputs(given: object, wanted: Sequence[TensorInfo]) -> list[NDArray[Any]]:
    """Contiguous, aligned arrays in the order of `wanted`, copied only where they must be."""
    takes = "The model takes " + (", ".join(map(_describe, wanted)) or "no inputs") + "."
    if not isinstance(given, Mapping):
        raise InputError(
            f"the inputs must be a dict of arrays by name, not {type(given).__name__}", takes
        )
    names = dict.fromkeys(tensor.name for tensor in wanted)
    faults = [f"unknown input {name!r}" for name in given if name not in names]
    faults += [f"missing input {name!r}" for name in names if name not in given]
    if faults:
        raise InputError("; ".join(faults), takes)
    return [_conform(given[tensor.name], tensor) for tensor in wanted]


def _conform(value: object, tensor: TensorInfo) -> NDArray[Any]:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"input {tensor.name!r} is not an array", str(error)) from error
    if not _converts_exactly(array, np.dtype(tensor.dtype)):
        raise InputError(
            f"input {tensor.name!r} has type {array.dtype.name}, "
            f"but the model takes {tensor.dtype}",
            remedy=f"convert it with .astype({tensor.dtype!r}), if that keeps what it means",
        )
    if array.shape != tensor.shape:
        raise InputError(
            f"input {tensor.name!r} has shape {list(array.shape)}, "
            f"but the model was built for {list(tensor.shape)}",
            remedy="reshape it, or build the model for this shape with --input-shapes",
        )
    return np.require(array, tensor.dtype, ["C_CONTIGUOUS", "ALIGNED"])


def _converts_exactly(array: NDArray[Any], wanted: np.dtype[Any]) -> bool:
    """Only the width may change. Integers given for floats are usually pixels left unscaled."""
    kinds = {array.dtype.kind, wanted.kind}
    if len(kinds) > 1 and kinds != {"i", "u"}:
        return False
    return bool(np.can_cast(array.dtype, wanted, "safe"))


def _describe(tensor: TensorInfo) -> str:
    return f"{tensor.name!r} ({tensor.dtype} {list(tensor.shape)})"
