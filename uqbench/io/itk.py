"""MetaImage files, through SimpleITK. It also reads NIfTI and NRRD for stored runs of `reader_version` 1."""

import contextlib
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from uqbench.io.archives import File
from uqbench.io.grid import Grid, VolumeHeader, create_grid


def read_itk_header(file: File) -> VolumeHeader:
    """Read the geometry of `file` with ITK."""
    with _open_reader(file) as reader:
        axis_count = reader.GetDimension()
        sizes = reader.GetSize()
        directions = np.reshape(reader.GetDirection(), (axis_count, axis_count)).T
        spatial_count = min(axis_count, 3)
        steps = np.eye(3)
        steps[:spatial_count, :spatial_count] = (directions * np.array(reader.GetSpacing())[:, None])[:3, :3]
        grid = create_grid(sizes[:3], np.array([*reader.GetOrigin(), 0, 0][:3]), steps)
        volume_count = math.prod(sizes[3:]) * reader.GetNumberOfComponents()
    return VolumeHeader(grid, volume_count, lambda: _read_values(file, grid))


def _read_values(file: File, grid: Grid) -> np.ndarray:
    import SimpleITK as sitk

    with _open_reader(file) as reader:
        values = sitk.GetArrayFromImage(reader.Execute())
        if reader.GetNumberOfComponents() > 1:
            values = np.moveaxis(values, -1, 0)
    return np.asarray(values.reshape(-1, *grid.shape))


@contextlib.contextmanager
def _open_reader(file: File) -> Iterator[Any]:
    """Yield a reader of `file`, or of a temporary copy: ITK reads only from disk, and only a lower-case suffix."""
    import SimpleITK as sitk

    sitk.ProcessObject.SetGlobalWarningDisplay(False)
    with tempfile.TemporaryDirectory() as directory:
        path = file.path
        if file.member or not path.name.endswith(file.suffix):
            path = Path(directory, f"volume{file.suffix}")
            path.write_bytes(file.read())
        reader = sitk.ImageFileReader()
        reader.SetFileName(str(path))
        reader.ReadImageInformation()
        yield reader
