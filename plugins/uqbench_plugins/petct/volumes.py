"""DICOM series as SimpleITK volumes in patient coordinates."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import SimpleITK as sitk

from uqbench.data import File, read_rescaled, read_volumes


def read_volume(files: Sequence[File]) -> tuple[sitk.Image, Any]:
    """Read `files` as a volume, in order of position and each with its rescale. Also return the first one's dataset."""
    (series,) = read_volumes(files)
    grid = series.grid
    volume = sitk.GetImageFromArray(series.values)
    volume.SetOrigin(grid.origin.tolist())
    volume.SetSpacing(grid.spacing[::-1].tolist())
    volume.SetDirection((grid.steps / grid.spacing[:, None])[::-1].T.ravel().tolist())
    return volume, read_rescaled(files[0])[1]


def make_volume_like(voxels: np.ndarray, reference: sitk.Image) -> sitk.Image:
    """Return `voxels`, indexed `[z, y, x]`, as a float32 volume on the grid of `reference`."""
    volume = sitk.GetImageFromArray(voxels.astype(np.float32))
    volume.CopyInformation(reference)
    return volume


def resample_volume(
    volume: sitk.Image, reference: sitk.Image, fill_value: float = 0.0, transform: Any = None
) -> sitk.Image:
    """Interpolate `volume` at the patient coordinates of the grid of `reference`, mapped by any `transform`.

    Points outside `volume` get `fill_value`. Pairing slices by index instead would ignore their positions.
    """
    return sitk.Resample(volume, reference, transform or sitk.Transform(), sitk.sitkLinear, fill_value)
