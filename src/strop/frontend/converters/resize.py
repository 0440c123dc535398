"""Resizing, one axis at a time. Where each output reads its input is worked out at import."""

import functools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from strop.frontend.converters.movement import repeated
from strop.frontend.layer import Layer, UnsupportedError, normal_axes
from strop.frontend.registry import converts
from strop.graph.model import Value, constant
from strop.graph.passes.emitter import check_fits, with_item

Floats = NDArray[np.float64]

_MAPPINGS = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
_LONGEST_AXIS = 2**22  # beyond it, float32 coordinates cannot tell neighbours apart


@dataclass(frozen=True)
class _Stretch:
    axis: int
    before: int
    after: int
    scale: float  # as the model gives it: with a fractional result, this is not after / before


@converts("Resize", "Upsample")
def resize(layer: Layer) -> Value:
    x, stretches = layer.input(), _stretches(layer)
    mode = layer.choice("mode", "nearest", "linear", *["cubic"] * (layer.version >= 11))
    bend = layer.attribute("cubic_coeff_a", -0.75)
    if layer.version < 11:
        mapping, rounding = "asymmetric", "floor"
        if mode == "nearest" and any(stretch.scale < 1 for stretch in stretches):
            raise UnsupportedError("before version 11, shrinking has no defined rounding")
    else:
        mapping = layer.choice("coordinate_transformation_mode", *_MAPPINGS)
        rounding = layer.choice("nearest_mode", *_ROUNDINGS)
        layer.choice("antialias", 0)
        layer.choice("exclude_outside", 0)
        # This attribute and the region of interest concern only cropping, which is refused.
        layer.ignore("extrapolation_value")
        layer.optional(1)
    for stretch in (stretch for stretch in stretches if stretch.scale != 1):
        if stretch.after == stretch.before:
            raise UnsupportedError(f"a scale of {stretch.scale:g} that keeps the size is ambiguous")
        if stretch.after < 1:
            raise UnsupportedError("an empty result is not supported")
        check_fits(with_item(x.shape, stretch.axis, stretch.after), x.dtype)
        if max(stretch.before, stretch.after) > _LONGEST_AXIS:
            raise UnsupportedError(f"an axis longer than {_LONGEST_AXIS} is not supported")
        sources = _sources(stretch, mapping)
        if mode == "nearest":
            x = _nearest(layer, x, stretch.axis, _rounded(sources, rounding))
        else:
            x = _interpolated(layer, x, stretch.axis, _taps(sources, mode, bend))
    return x


def _stretches(layer: Layer) -> list[_Stretch]:
    shape = layer.input().shape
    axes = normal_axes(layer.attribute("axes", tuple(range(len(shape)))), len(shape))
    layer.choice("keep_aspect_ratio_policy", "stretch")
    if layer.version < 9:
        scales = np.array(layer.required("scales"))
    else:
        position = 1 if layer.version < 11 else 2
        scales = layer.array(position).ravel() if layer.optional(position) else np.array([])
    sizes = layer.integers(3) if layer.optional(3) else ()
    if sorted([len(scales), len(sizes)]) != [0, len(axes)] or not (scales > 0).all():
        raise ValueError(f"it needs either {len(axes)} positive scales or {len(axes)} sizes")
    if sizes:
        return [_Stretch(a, shape[a], n, n / shape[a]) for a, n in zip(axes, sizes, strict=True)]
    # The product is rounded to float32, as in shape inference: 10 * 0.7 must come to 7.
    return [
        _Stretch(axis, shape[axis], math.floor(np.float32(shape[axis] * scale)), scale)
        for axis, scale in zip(axes, scales.tolist(), strict=True)
    ]


def _sources(stretch: _Stretch, mapping: str) -> Floats:
    """The input coordinate of each output."""
    at = np.arange(stretch.after, dtype=np.float64)
    if mapping == "align_corners":
        if not math.isclose(stretch.before * stretch.scale, stretch.after, rel_tol=1e-6):
            raise UnsupportedError("align_corners with a fractional output size is ambiguous")
        return at * (stretch.before - 1) / max(stretch.after - 1, 1)
    if mapping == "pytorch_half_pixel" and stretch.after == 1:
        return at
    shift = 0 if mapping == "asymmetric" else 0.5
    # Rounding to float32 puts what should be a tie, or a whole number, back on it.
    return ((at + shift) / stretch.scale).astype(np.float32).astype(np.float64) - shift


def _rounded(sources: Floats, rounding: str) -> Floats:
    if rounding.startswith("round"):
        return np.ceil(sources - 0.5) if rounding.endswith("floor") else np.floor(sources + 0.5)
    return np.floor(sources) if rounding == "floor" else np.ceil(sources)


def _nearest(layer: Layer, x: Value, axis: int, at: Floats) -> Value:
    """The elements at whole coordinates. Those outside the input take its edge."""
    indices = np.clip(at, 0, x.shape[axis] - 1).astype(np.int64)
    factor = len(indices) // x.shape[axis]
    if np.array_equal(indices, np.arange(x.shape[axis]).repeat(factor)):
        return repeated(layer, x, axis, factor, each_element=True)
    return layer.emit("gather", x, constant(indices), axis=axis)


def _taps(sources: Floats, mode: str, bend: float) -> list[tuple[Floats, Floats]]:
    """The neighbours that each output mixes: their coordinates and their weights."""
    taps = []
    for offset in range(2) if mode == "linear" else range(-1, 3):
        at = np.floor(sources) + offset
        gap = np.abs(at - sources)
        # The two pieces of Keys' cubic kernel.
        near = ((bend + 2) * gap - bend - 3) * gap**2 + 1
        far = bend * (gap - 1) * (gap - 2) ** 2
        taps.append((at, 1 - gap if mode == "linear" else np.where(gap <= 1, near, far)))
    return taps


def _interpolated(layer: Layer, x: Value, axis: int, taps: list[tuple[Floats, Floats]]) -> Value:
    if x.dtype != "float32":
        raise UnsupportedError(f"{x.dtype} cannot be interpolated")
    along = (-1, *[1] * (len(x.shape) - axis - 1))
    terms = [
        layer.emit("mul", _nearest(layer, x, axis, at), constant(share.astype("f4").reshape(along)))
        for at, share in taps
    ]
    return functools.reduce(functools.partial(layer.emit, "add"), terms)
