"""Locates CT slices by their headers, and decodes only those that contain a nodule."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from uqbench import UqbenchError
from uqbench.data import File, read_dicom_header, read_rescaled, read_volumes
from uqbench_plugins.baresnet.lidc.nodules import Nodule

CROP_SIZE = 71
CUBE_MM = 56
_CUBE_MARGIN_MM = 10
"""Slices up to this distance beyond a cube are also read."""
AIR_HU = -1024
MAX_Z_DISTANCE_MM = 0.25
"""Less than half the thinnest slice, so a missing slice is never replaced by its neighbour."""
_HEADER_ELEMENTS = ("SOPInstanceUID", "Modality", "PatientID", "SeriesInstanceUID", "ImagePositionPatient")


@dataclass(frozen=True)
class Header:
    """The identifiers and position of a CT slice. `location` is its path, URL or zip member name."""

    location: str
    patient_id: str
    series_uid: str
    sop_uid: str
    z: float

    def is_at(self, nodule: Nodule) -> bool:
        """Return whether this slice is at the z of `nodule`."""
        return abs(self.z - nodule.z) <= MAX_Z_DISTANCE_MM


def parse_header(file: BinaryIO, location: str) -> Header | None:
    """Parse a CT slice's header, up to its position. Return None for other DICOM, and raise if `file` is truncated."""
    dicom = read_dicom_header(file, _HEADER_ELEMENTS)
    if dicom.Modality != "CT":
        return None
    return Header(
        location,
        patient_id=str(dicom.PatientID),
        series_uid=str(dicom.SeriesInstanceUID),
        sop_uid=str(dicom.SOPInstanceUID),
        z=float(dicom.ImagePositionPatient[2]),
    )


def read_header(path: Path) -> Header | Path | None:
    """Return the header of a CT slice, `path` itself if it is damaged DICOM, or None for any other file."""
    with path.open("rb") as file:
        try:
            return parse_header(file, str(path))
        except Exception as error:  # pydicom raises many exception types on a damaged file.
            from pydicom.errors import InvalidDicomError  # Only after uqbench has imported pydicom safely.

            is_other_format = isinstance(error, InvalidDicomError) and path.suffix.lower() != ".dcm"
            return None if is_other_format else path


def find_slice(nodule: Nodule, series: Sequence[Header]) -> Header | None:
    """Return the slice of `series` at the z of `nodule`. Some UIDs in the XML are wrong, so they only break ties."""
    candidates = [header for header in series if header.is_at(nodule)]
    return min(
        candidates,
        key=lambda header: (header.sop_uid != nodule.sop_uid, abs(header.z - nodule.z), header.sop_uid),
        default=None,
    )


def read_slice(path: Path) -> tuple[np.ndarray, Any]:
    """Return a slice's Hounsfield units as int16, and its pydicom dataset."""
    hounsfield, dicom = read_rescaled(File(path.name, path))
    return hounsfield.round().clip(-32768, 32767).astype(np.int16), dicom


def crop_square(path: Path, row: int, column: int) -> tuple[np.ndarray, Any]:
    """Return the `CROP_SIZE` square centred on a pixel, padded with air, and the slice's pydicom dataset."""
    hounsfield, dicom = read_slice(path)
    if not (0 <= row < hounsfield.shape[0] and 0 <= column < hounsfield.shape[1]):
        raise UqbenchError(f"{path} has no pixel at row {row}, column {column}, the position of a nodule.")
    padded = np.pad(hounsfield, CROP_SIZE // 2, constant_values=AIR_HU)
    return padded[row : row + CROP_SIZE, column : column + CROP_SIZE].copy(), dicom


def crop_cube(centre_slice: Header, series: Sequence[Header], row: int, column: int) -> np.ndarray:
    """Return the `CUBE_MM` cube centred on a pixel of `centre_slice`, in 1 mm voxels, padded with air."""
    max_distance_mm = CUBE_MM / 2 + _CUBE_MARGIN_MM
    paths = [Path(header.location) for header in series if abs(header.z - centre_slice.z) <= max_distance_mm]
    # With only the annotated slices, the padding would reveal the extent of the outlines to a model.
    if np.ptp([header.z for header in series]) < 2 * CUBE_MM:
        raise UqbenchError(
            f"data.cubes=true requires complete scans, but {paths[0].parent} contains only {len(series)} slices."
        )
    slice_grid = read_volumes([File(centre_slice.location, Path(centre_slice.location))])[0].grid
    volume = read_volumes([File(path.name, path) for path in paths], "first")[0]
    voxels = volume.cube(CUBE_MM, CUBE_MM, slice_grid.index_to_point(np.array([0, row, column])))
    return np.nan_to_num(voxels, nan=AIR_HU).round().astype(np.int16)
