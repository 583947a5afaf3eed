"""TIFF files whose pages are the slices of a volume."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from uqbench.io.archives import File
from uqbench.io.grid import VolumeHeader, create_grid


def read_tiff_header(file: File) -> VolumeHeader:
    """Read the geometry of a stack. Its spacing is that of nnU-Net's JSON file, or else ImageJ's, or else 1."""
    with _open_tiff(file) as tiff:
        shape = tiff.series[0].shape
        if len(shape) != 3 or tiff.series[0].axes[1:] != "YX":
            raise ValueError(f"it has the shape {shape}; expected (slices, rows, columns)")
        spacing = _read_sidecar_spacing(file) or _read_imagej_spacing(tiff)
    grid = create_grid(shape[::-1], np.zeros(3), np.diag(spacing[::-1]))

    def read_values() -> np.ndarray:
        with _open_tiff(file) as tiff:
            return np.asarray(tiff.series[0].asarray()[None])

    return VolumeHeader(grid, 1, read_values)


def get_sidecar_name(file: File) -> str:
    """Return the name of the JSON file in which nnU-Net keeps the spacing of `file`."""
    return re.sub(r"(_\d{4})?\.\w+$", ".json", file.base)


@contextlib.contextmanager
def _open_tiff(file: File) -> Iterator[Any]:
    import tifffile

    with file.open() as stream, tifffile.TiffFile(stream) as tiff:
        yield tiff


def _read_sidecar_spacing(file: File) -> list[float] | None:
    path = file.path.with_name(get_sidecar_name(file))
    if file.member or not path.is_file():
        return None
    spacing = json.loads(path.read_bytes()).get("spacing")
    return list(map(float, spacing)) if spacing else None


def _read_imagej_spacing(tiff: Any) -> list[float]:
    if "spacing" not in (tiff.imagej_metadata or {}):
        return [1.0, 1.0, 1.0]
    column_resolution, row_resolution = tiff.pages.first.resolution
    return [float(tiff.imagej_metadata["spacing"]), 1 / row_resolution, 1 / column_resolution]
