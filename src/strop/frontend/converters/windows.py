"""Convolutions and pooling."""

from dataclasses import dataclass
from typing import Any

from strop.frontend.layer import Layer, UnsupportedError
from strop.frontend.registry import converts
from strop.graph.model import Value

Ints = tuple[int, ...]
Pads = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class _Geometry:
    sizes: Ints  # of the input's spatial axes
    reaches: Ints  # of the dilated window
    strides: Ints
    dilations: Ints
    pads: Pads  # as given, before `auto_pad`
    auto_pad: str

    def attrs(self, pads: Pads) -> dict[str, Any]:
        return {"strides": self.strides, "dilations": self.dilations, "pads": pads}

    def shared(self, total: int) -> tuple[int, int]:
        """Padding before and after. `auto_pad` says which side takes the odd one."""
        less, more = total // 2, total - total // 2
        return (less, more) if self.auto_pad == "SAME_UPPER" else (more, less)

    def sliding_pads(self) -> Pads:
        if not self.auto_pad.startswith("SAME"):
            return self.pads
        return tuple(
            self.shared(max((size - 1) // stride * stride + reach - size, 0))
            for size, reach, stride in zip(self.sizes, self.reaches, self.strides, strict=True)
        )


def _numbers(layer: Layer, name: str, count: int, least: int) -> Ints:
    """A list attribute, whose default is also its least value."""
    values = layer.attribute(name, (least,) * count)
    if len(values) != count or min(values) < least:
        raise ValueError(f"{name} must be {count} numbers of at least {least}, not {list(values)}")
    return values


def _geometry(layer: Layer, window: Ints) -> _Geometry:
    shape = layer.input().shape
    rank = len(window)
    if rank < 1 or len(shape) != rank + 2 or min(window) < 1:
        raise ValueError(f"the window {list(window)} does not fit the input {list(shape)}")
    if rank > 3:
        raise UnsupportedError("more than 3 spatial dimensions are not supported")
    dilations, amounts = _numbers(layer, "dilations", rank, 1), _numbers(layer, "pads", 2 * rank, 0)
    # Some exporters write the default as an empty string.
    auto_pad = (
        layer.choice("auto_pad", "", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER") or "NOTSET"
    )
    if auto_pad != "NOTSET" and any(amounts):
        raise ValueError("it has both pads and auto_pad")
    return _Geometry(
        sizes=shape[2:],
        reaches=tuple((size - 1) * step + 1 for size, step in zip(window, dilations, strict=True)),
        strides=_numbers(layer, "strides", rank, 1),
        dilations=dilations,
        pads=tuple(zip(amounts[:rank], amounts[rank:], strict=True)),
        auto_pad=auto_pad,
    )


def _convolution(layer: Layer) -> tuple[list[Value], _Geometry]:
    operands = [layer.input(0), layer.input(1), *filter(None, [layer.optional(2)])]
    window = operands[1].shape[2:]
    if layer.attribute("kernel_shape", window) != window:
        raise ValueError(f"its kernel_shape differs from the weights' {list(window)}")
    return operands, _geometry(layer, window)


@converts("Conv")
def conv(layer: Layer) -> Value:
    operands, geometry = _convolution(layer)
    attrs = geometry.attrs(geometry.sliding_pads())
    return layer.emit("conv", *operands, **attrs, groups=layer.attribute("group", 1))


@converts("ConvTranspose")
def conv_transpose(layer: Layer) -> Value:
    operands, geometry = _convolution(layer)
    pads, extra = geometry.pads, _numbers(layer, "output_padding", len(geometry.sizes), 0)
    if layer.has("output_shape") or geometry.auto_pad.startswith("SAME"):
        pads, extra = _pads_for_output(layer, geometry, extra)
    attrs = geometry.attrs(pads) | {"output_padding": extra, "groups": layer.attribute("group", 1)}
    return layer.emit("conv_transpose", *operands, **attrs)


def _pads_for_output(layer: Layer, geometry: _Geometry, extra: Ints) -> tuple[Pads, Ints]:
    """The pads and output padding that give a transposed convolution its stated output size."""
    stated = layer.has("output_shape")
    wanted = _numbers(layer, "output_shape", len(extra), 1)
    pads, grown = [], []
    for axis, (size, stride) in enumerate(zip(geometry.sizes, geometry.strides, strict=True)):
        full = (size - 1) * stride + geometry.reaches[axis] + extra[axis]
        total = full - (wanted[axis] if stated else size * stride)
        # One element more than the full result goes at the end. Runtimes disagree beyond that,
        # and version 1 contradicts itself on which side takes the odd pad.
        grows = total == -1 and geometry.auto_pad == "NOTSET"
        if not grows and (total < 0 or (total % 2 and layer.version < 11)):
            raise UnsupportedError("the padding for this output size is ambiguous: state the pads")
        pads.append(geometry.shared(total + grows))
        grown.append(extra[axis] + grows)
    return tuple(pads), tuple(grown)


@converts("MaxPool", "AveragePool")
def pool(layer: Layer) -> Value:
    window = layer.required("kernel_shape")
    geometry = _geometry(layer, window)
    ceil_mode = layer.flag("ceil_mode")
    if ceil_mode and geometry.auto_pad == "VALID":
        raise UnsupportedError("ceil_mode with auto_pad='VALID' is ambiguous")
    attrs = geometry.attrs(geometry.sliding_pads())
    attrs |= {"window": window, "ceil_mode": ceil_mode and geometry.auto_pad == "NOTSET"}
    if any(max(pair) >= reach for pair, reach in zip(attrs["pads"], geometry.reaches, strict=True)):
        raise UnsupportedError("padding as wide as the window is not supported")
    if layer.op_type == "MaxPool":
        layer.ignore("storage_order")  # concerns only the output of indices, which is refused
        return layer.emit("max_pool", layer.input(), **attrs)
    count_pads = layer.flag("count_include_pad")
    return layer.emit("average_pool", layer.input(), **attrs, count_pads=count_pads)
