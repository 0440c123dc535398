"""Reads an ONNX file and its tensors, or says what the file is instead."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import external_data_helper, numpy_helper

from strop.errors import ModelError, UsageError
from strop.graph.passes.emitter import check_fits

_EXPORT = "export the model to ONNX, with torch.onnx.export for example"
_FETCH_AGAIN = "download or export the model again"
# How files that are often mistaken for a model begin, what they are, and the remedy.
_OTHER_FORMATS = (
    (b"version https://git-lfs", "a Git LFS pointer", "git lfs pull"),
    (b"<", "an HTML or XML page", "download the raw file, not the page that shows it"),
    (b"{", "JSON text", "name the model's .onnx file"),
    (b"PK\x03\x04", "a zip archive, perhaps a PyTorch checkpoint", f"unpack it, or {_EXPORT}"),
    (b"\x1f\x8b", "a gzip archive", "unpack it"),
    (b"\x89HDF", "an HDF5 file, perhaps a Keras model", "convert the model to ONNX"),
    (b"\x80\x02", "a pickle, perhaps a PyTorch checkpoint", _EXPORT),
    (b"\x80\x04", "a pickle, perhaps a PyTorch checkpoint", _EXPORT),
)
_PROTOBUF_LIMIT = 2**31


@dataclass(frozen=True)
class Source:
    proto: onnx.ModelProto
    label: str  # what messages call the model
    folder: Path | None = None  # where its external data lies

    def array(self, tensor: onnx.TensorProto) -> NDArray[Any]:
        """A tensor's data. Raises ValueError when it cannot be read."""
        if any(size < 0 for size in tensor.dims):
            raise ValueError(f"its shape is {list(tensor.dims)}")
        check_fits(tensor.dims, dtype_name(tensor.data_type))
        if not external_data_helper.uses_external_data(tensor):
            return numpy_helper.to_array(tensor)
        place = next((item.value for item in tensor.external_data if item.key == "location"), "")
        if self.folder is None:
            raise ValueError(f"it is stored in {place!r}, which is found only from a model's path")
        scratch = onnx.TensorProto()  # onnx loads into the message, which would keep a second copy
        scratch.CopyFrom(tensor)
        try:
            return numpy_helper.to_array(scratch, str(self.folder))
        except (OSError, RuntimeError, ValueError, onnx.checker.ValidationError) as error:
            raise ValueError(f"its external data file {place!r} is unusable: {error}") from error

    def sparse_array(self, tensor: onnx.SparseTensorProto) -> NDArray[Any]:
        values, indices = self.array(tensor.values), self.array(tensor.indices)
        check_fits(tensor.dims, values.dtype.name)
        dense = np.zeros(tensor.dims, values.dtype)
        if indices.ndim == 1:
            dense.reshape(-1)[indices] = values
        else:
            dense[tuple(indices.T)] = values
        return dense


def dtype_name(code: int) -> str:
    """NumPy's name for one of ONNX's element types."""
    try:
        return onnx.helper.tensor_dtype_to_np_dtype(code).name
    except KeyError:
        raise ValueError(f"{code} is not a known element type") from None


def read_model(model: str | os.PathLike[str] | onnx.ModelProto) -> Source:
    if isinstance(model, onnx.ModelProto):
        source = Source(model, "the model")
    elif isinstance(model, str | os.PathLike):
        path = Path(model)
        source = Source(_parse(path), str(path), path.absolute().parent)
    else:
        raise UsageError(f"a model is a path or an onnx.ModelProto, not {type(model).__name__}")
    if not source.proto.HasField("graph"):
        raise ModelError(
            f"{source.label} is truncated or not an ONNX model",
            "It holds no graph.",
            remedy=_FETCH_AGAIN,
        )
    if not source.proto.graph.output:
        raise ModelError(f"{source.label} has no outputs", remedy=_FETCH_AGAIN)
    return source


def _parse(path: Path) -> onnx.ModelProto:
    content = _read(path)
    if not content:
        raise ModelError(f"{path} is empty", remedy=_FETCH_AGAIN)
    start = content[:256].removeprefix(b"\xef\xbb\xbf").lstrip()
    for signature, kind, remedy in _OTHER_FORMATS:
        if start.startswith(signature):
            raise ModelError(f"{path} is not an ONNX model: it is {kind}", remedy=remedy)
    proto = onnx.ModelProto()
    try:
        proto.ParseFromString(content)
    except DecodeError as error:
        if content.startswith(b"\x08"):  # the IR version, with which every writer begins
            raise ModelError(
                f"{path} is truncated or damaged",
                f"It begins like an ONNX model, but its {len(content):,} bytes do not parse.",
                remedy=_FETCH_AGAIN,
            ) from error
        raise ModelError(f"{path} is not an ONNX model", remedy=_EXPORT) from error
    return proto


def _read(path: Path) -> bytes:
    try:
        if path.is_dir():
            raise ModelError(f"{path} is a directory", remedy="name the model's .onnx file")
        size = path.stat().st_size
        if not path.is_file():  # a pipe or a device may never end
            raise ModelError(f"{path} is not a regular file", remedy="save the model to a file")
        if size >= _PROTOBUF_LIMIT:
            raise ModelError(
                f"{path} is not an ONNX model: it is larger than the format's limit of 2 GiB",
                remedy="save the model with its weights as external data",
            )
        return path.read_bytes()
    except FileNotFoundError as error:
        raise ModelError(f"{path} does not exist", remedy="check the model's path") from error
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise ModelError(f"cannot read {path}: {reason}") from error
