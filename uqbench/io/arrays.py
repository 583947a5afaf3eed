"""Reads .npz files without unpickling, and with a limit on their uncompressed size."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from uqbench.io.archives import ZIP_ERRORS
from uqbench.io.unzip import open_member
from uqbench.util.errors import UqbenchError

MAX_BYTES = 16 << 30


def list_array_names(path: Path) -> list[str]:
    """Return the names of the arrays in the .npz file at `path`."""
    try:
        with zipfile.ZipFile(path) as archive:
            return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    except ZIP_ERRORS as error:
        raise UqbenchError(f"{path} is not a readable .npz file: {error}") from None


def read_arrays(path: Path, names: Sequence[str], *, texts: bool = False) -> list[np.ndarray]:
    """Read numeric arrays from an .npz file.

    path: the file.
    names: the arrays to return, in this order.
    texts: whether arrays of strings and booleans are accepted too.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            sizes = {member.filename: member.file_size for member in archive.infolist()}
            if missing_names := [name for name in names if f"{name}.npy" not in sizes]:
                raise UqbenchError(f"{path} has no array named {missing_names[0]!r}.")
            if sum(sizes[f"{name}.npy"] for name in names) > MAX_BYTES:
                raise UqbenchError(f"{path} unpacks to more than the limit of {MAX_BYTES >> 30} GiB.")
            arrays = []
            for name in names:
                with open_member(archive, f"{name}.npy") as file:
                    arrays.append(np.lib.format.read_array(file, allow_pickle=False))
    except (*ZIP_ERRORS, MemoryError) as error:
        advice = ". Save text with .astype(str)." if "allow_pickle" in str(error) else ""
        raise UqbenchError(f"{path} is not a readable .npz file: {error}{advice}") from None
    for name, array in zip(names, arrays, strict=True):
        if array.dtype.kind not in ("iufbUS" if texts else "iuf"):
            raise UqbenchError(f"{path}: the array {name!r} has the dtype {array.dtype}; expected numbers.")
    return arrays
