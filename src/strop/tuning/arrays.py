"""Named arrays in `.npz` files."""

import os
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strop.errors import InputError, StropError
from strop.paths import replacing
from strop.tuning.accuracy import Arrays


def read_arrays(path: str | os.PathLike[str]) -> dict[str, NDArray[Any]]:
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return {name: np.asarray(archive[name]) for name in archive}
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path} is not an .npz file of numbers: {error}",
            remedy='numpy.savez("inputs.npz", NAME=array), with the model\'s input names',
        ) from error


def write_arrays(path: Path, arrays: Arrays) -> None:
    # np.savez takes the names as keywords, so it cannot write an output that is named "file".
    try:
        with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    except OSError as error:
        raise StropError(f"cannot write {path}: {error.strerror}") from error
