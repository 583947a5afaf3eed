"""NRRD files, through pynrrd."""

import bz2
import gzip
import io
import math
from typing import Any

import numpy as np

from uqbench.io.archives import File, read_exactly
from uqbench.io.grid import Grid, VolumeHeader, create_grid
from uqbench.io.imports import import_reader_library

_SIGNS_TO_LPS = {
    "right-anterior-superior": (-1, -1, 1),
    "ras": (-1, -1, 1),
    "rast": (-1, -1, 1),
    "left-anterior-superior": (1, -1, 1),
    "las": (1, -1, 1),
    "last": (1, -1, 1),
}
_MILLIMETRES_BY_UNIT = {
    **dict.fromkeys(("", "???", "mm", "millimeter", "millimetre", "pixel", "px", "voxel"), 1.0),
    **dict.fromkeys(("m", "meter", "metre"), 1e3),
    **dict.fromkeys(("cm", "centimeter", "centimetre"), 10.0),
    **dict.fromkeys(("um", "µm", "μm", "micron", "micrometer", "micrometre"), 1e-3),
    **dict.fromkeys(("nm", "nanometer", "nanometre"), 1e-6),
}
_SPATIAL_KINDS = {"domain", "space", "???", "none"}
_DECOMPRESSORS: dict[str, Any] = {"gzip": gzip.open, "gz": gzip.open, "bzip2": bz2.open, "bz2": bz2.open}
_LAYOUT_FIELDS = ("data file", "datafile", "line skip", "lineskip", "byte skip", "byteskip")
_MAX_VOXEL_BYTES = 8


def read_nrrd_header(file: File) -> VolumeHeader:
    """Read the geometry of `file`, in LPS and millimetres. Axes that are not spatial become the fourth axis."""
    with file.open() as stream:
        header = _parse_header(stream)
    if "sizes" not in header:
        raise ValueError("its header has no field 'sizes'")
    sizes = header["sizes"].tolist()
    axes = _find_spatial_axes(header)
    if "space directions" in header:
        steps = np.array([_pad_vector(header["space directions"][axis]) for axis in axes])
        origin = _pad_vector(header.get("space origin", []))
        units = header.get("space units", [])[:3]
    else:
        spacings = np.nan_to_num(header.get("spacings", np.ones(len(sizes))), nan=1.0)
        steps = np.eye(len(axes), 3) * spacings[axes, None]
        origin = _pad_vector(np.nan_to_num(header.get("axis mins", np.zeros(len(sizes))))[axes])
        units = [header["units"][axis] for axis in axes] if "units" in header else []
    scale = np.array(_SIGNS_TO_LPS.get(header.get("space", "").lower().removesuffix("-time"), (1, 1, 1)), float)
    scale[: len(units)] *= [_get_millimetres_per_unit(unit) for unit in units]
    has_geometry = "space directions" in header
    grid = create_grid([sizes[axis] for axis in axes], origin * scale, steps * scale, has_geometry=has_geometry)
    volume_count = math.prod(size for axis, size in enumerate(sizes) if axis not in axes)
    return VolumeHeader(grid, volume_count, lambda: _read_values(file, axes, grid))


def _parse_header(stream: Any) -> Any:
    """Parse the header and leave `stream` at the first byte after it."""
    nrrd = import_reader_library("nrrd")
    # pynrrd drops the bytes that are not ASCII, which would turn micrometres into metres.
    lines = (line.decode("utf-8", "replace").replace("\ufffdm", "um") for line in stream)
    return nrrd.read_header(lines)


def _find_spatial_axes(header: Any) -> list[int]:
    axes = list(range(len(header["sizes"])))
    if "space directions" in header:
        directions = header["space directions"]
        axes = [axis for axis in axes if directions[axis] is not None and not np.isnan(directions[axis]).any()]
    elif "kinds" in header:
        axes = [axis for axis in axes if header["kinds"][axis].lower() in _SPATIAL_KINDS]
    elif "spacings" in header:
        axes = [axis for axis in axes if not np.isnan(header["spacings"][axis])] or axes
    if len(axes) < 2:
        raise ValueError(f"it has {len(axes)} spatial axes; expected 2 or 3")
    return axes[:3]


def _pad_vector(vector: Any) -> np.ndarray:
    """Return x, y and z of a vector in a space of any dimension."""
    return np.array([*vector, 0, 0, 0][:3], float)


def _get_millimetres_per_unit(unit: str) -> float:
    name = unit.strip().lower().removesuffix("s")
    if name not in _MILLIMETRES_BY_UNIT or unit == "s" or unit == "ms":
        raise ValueError(f"its space units are {unit!r}; expected m, cm, mm, um or nm")
    return _MILLIMETRES_BY_UNIT[name]


def _read_values(file: File, axes: list[int], grid: Grid) -> np.ndarray:
    """Return the voxels as `[volume, k, j, i]`. `axes` are the spatial ones."""
    nrrd = import_reader_library("nrrd")
    with file.open() as stream:
        header = _parse_header(stream)
        if file.member and ("data file" in header or "datafile" in header):
            raise ValueError("its voxels are in a separate data file; unpack the zip")
        decompress = _DECOMPRESSORS.get(header.get("encoding"))
        if decompress and not any(header.get(field) for field in _LAYOUT_FIELDS):
            # pynrrd decompresses with no size limit and copies the result twice, so it only decodes one voxel here.
            voxel_header = header | {"dimension": 1, "sizes": np.array([1]), "encoding": "raw"}
            dtype = nrrd.read_data(voxel_header, io.BytesIO(bytes(_MAX_VOXEL_BYTES))).dtype
            sizes = header["sizes"].tolist()
            values = read_exactly(decompress(stream), math.prod(sizes) * dtype.itemsize).view(dtype)
            values = values.reshape(sizes, order="F")
        else:
            values = nrrd.read_data(header, io.BytesIO(stream.read()), str(file.path), index_order="F")
    return np.asarray(np.moveaxis(values, axes, range(len(axes))).T.reshape(-1, *grid.shape))
