"""A decoded image: its display pixels, and its values in physical units where files share a scale."""

import hashlib
from dataclasses import dataclass, field

import numpy as np

from uqbench.io.intensity import Range

MAX_PIXELS = 100_000_000
TOO_MANY_PIXELS = f"more than the limit of {MAX_PIXELS // 10**6} million pixels"
MAX_FILE_BYTES = 1 << 30


@dataclass(frozen=True)
class Measured:
    """Values whose scale other files share, with NaN for padding.

    values: float32, with the shape of the picture's pixels.
    scale: "CT" for Hounsfield units, or else "integer" or "float".
    span: the range of `values` without outliers.
    window: the display window that the file specifies, if any.
    inverted: whether high values are displayed dark.
    """

    values: np.ndarray
    scale: str
    span: Range
    window: Range | None = None
    inverted: bool = False


@dataclass(frozen=True)
class Picture:
    """A decoded image.

    pixels: uint8, `[height, width]` if greyscale and `[height, width, 3]` otherwise.
    meta: properties of the file, such as "format", "bits", "width" and "height".
    patient: the PatientID of a DICOM file.
    measured: the values before windowing, if they are on a scale that files share.
    """

    pixels: np.ndarray
    meta: dict[str, str | float] = field(default_factory=dict)
    patient: str | None = None
    measured: Measured | None = None


def pixel_digest(pixels: np.ndarray) -> str:
    """Return a digest of `pixels` for finding exact duplicates, or "" for a constant image, which matches none."""
    if pixels.min() == pixels.max():
        return ""
    hasher = hashlib.sha256(str(pixels.shape).encode())
    hasher.update(np.ascontiguousarray(pixels).data)
    return hasher.hexdigest()[:24]


def check_pixel_and_frame_count(width: int, height: int, frame_count: int) -> None:
    """Raise ValueError if an image has more than `MAX_PIXELS` pixels, or more than one frame."""
    if width * height > MAX_PIXELS:
        raise ValueError(f"{width} x {height} is {TOO_MANY_PIXELS}")
    if frame_count > 1:
        raise ValueError(f"it contains {frame_count} frames without slice positions; save them separately")
