"""NIfTI-1 and NIfTI-2 files, through nibabel."""

import contextlib
import logging
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib import recfunctions

from uqbench.io.archives import File, read_exactly
from uqbench.io.grid import Grid, VolumeHeader, create_grid
from uqbench.io.imports import import_reader_library

RAS_TO_LPS = np.array([-1.0, -1.0, 1.0])
_MILLIMETRES_BY_UNIT_CODE = {1: 1000.0, 3: 0.001}
_SPATIAL_UNIT_BITS = 0b111
_MAX_HEADER_BYTES = 540
_SILENT_LOGGER = logging.Logger(__name__, logging.CRITICAL + 1)


def read_nifti_header(file: File) -> VolumeHeader:
    """Read the geometry of `file`: its sform, else its qform, else nibabel's default, in millimetres."""
    header = _parse_header(file)
    shape = header.get_data_shape()
    affine = header.get_best_affine()
    if not (np.isfinite(affine).all() and affine[:3, :3].any()):
        header["sform_code"] = 0  # Some writers set the code and leave the sform empty.
        affine = header.get_best_affine()
    scale = _MILLIMETRES_BY_UNIT_CODE.get(int(header["xyzt_units"]) & _SPATIAL_UNIT_BITS, 1.0) * RAS_TO_LPS
    has_geometry = bool(header["sform_code"] or header["qform_code"])
    grid = create_grid(shape[:3], affine[:3, 3] * scale, affine[:3, :3].T * scale, has_geometry=has_geometry)
    volume_count = math.prod(shape[3:]) * len(header.get_data_dtype().names or [""])
    return VolumeHeader(grid, volume_count, lambda: _read_values(file, header, grid))


@contextlib.contextmanager
def _open_decompressed(file: File) -> Iterator[Any]:
    """Open `file`, detecting gzip by its content, since the suffix is often wrong."""
    from isal import igzip  # It inflates twice as fast as zlib.

    is_gzip = file.read(2) == b"\x1f\x8b"
    with file.open() as stream:
        yield igzip.GzipFile(fileobj=stream) if is_gzip else stream


def _parse_header(file: File) -> Any:
    nibabel = import_reader_library("nibabel")
    with _open_decompressed(file) as stream:
        content = stream.read(_MAX_HEADER_BYTES)
    for header_class in (nibabel.Nifti1Header, nibabel.Nifti2Header):
        if header_class.may_contain_header(content):
            header = header_class(content[: header_class.sizeof_hdr], check=False)
            header.check_fix(logger=_SILENT_LOGGER)  # The repairs of nibabel.load, such as of qfac=0.
            return header
    raise ValueError("it has no NIfTI-1 or NIfTI-2 header")


def _read_values(file: File, header: Any, grid: Grid) -> np.ndarray:
    """Return the scaled voxels as `[volume, k, j, i]`."""
    dtype = header.get_data_dtype()
    with _open_decompressed(file) as stream:
        stream.read(max(header.get_data_offset(), header.single_vox_offset))
        values = read_exactly(stream, math.prod(header.get_data_shape()) * dtype.itemsize).view(dtype)
    if values.dtype.names:
        return np.moveaxis(recfunctions.structured_to_unstructured(values), -1, 0).reshape(-1, *grid.shape)
    slope, intercept = header.get_slope_inter()
    if slope is not None and (slope, intercept) != (1, 0):
        values = values.astype(np.result_type(values.dtype, np.float32))
        values *= slope
        values += intercept
    return np.asarray(values.reshape(-1, *grid.shape))
