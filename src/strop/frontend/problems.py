"""Gathers every node that cannot be imported into one error."""

from dataclasses import dataclass, field

import onnx

from strop.errors import ModelError
from strop.frontend.layer import UnsupportedError, layer_name

_NAMES_SHOWN = 3


@dataclass
class Problems:
    _layers: dict[tuple[str, str], list[str]] = field(
        default_factory=dict
    )  # by operator and reason
    _remedies: dict[str, None] = field(default_factory=dict)

    def add(self, node: onnx.NodeProto, error: Exception) -> None:
        if isinstance(error, UnsupportedError):
            reason, remedy = str(error), "export the model without what is not supported"
        elif isinstance(error, MemoryError):
            reason, remedy = f"too large: {error}", "use smaller shapes"
        else:
            reason, remedy = f"invalid: {error}", "check --input-shapes, and the model's export"
        self._layers.setdefault((node.op_type, reason), []).append(layer_name(node))
        self._remedies[remedy] = None

    def raise_if_any(self, label: str) -> None:
        if count := sum(map(len, self._layers.values())):
            raise ModelError(
                f"cannot import {count} node{'s' * (count > 1)} of {label}",
                *(f"{op} {_names(names)}: {why}" for (op, why), names in self._layers.items()),
                remedy="; ".join(self._remedies),
            )


def _names(names: list[str]) -> str:
    shown = ", ".join(map(repr, names[:_NAMES_SHOWN]))
    return f"{shown} and {len(names) - _NAMES_SHOWN} more" if names[_NAMES_SHOWN:] else shown
