"""Thumbnails of the original images, which make the duplicate search independent of a run's size and filters."""

import functools
import tempfile
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from uqbench.io.intensity import Range, resize, to_grey_levels, to_uint8
from uqbench.task.geometry import extract_orthogonal_planes
from uqbench.util import cache

THUMBNAIL_WIDTH = 64


def make_image_thumbnail(pixels: np.ndarray) -> np.ndarray:
    """Return 8-bit `pixels` resized to a square of `THUMBNAIL_WIDTH`, or the same array if it is no larger."""
    return pixels if max(pixels.shape[:2]) <= THUMBNAIL_WIDTH else resize(pixels, THUMBNAIL_WIDTH)


def make_volume_thumbnail(volume: np.ndarray, window: Range, thin_axis: int | None = None) -> np.ndarray:
    """Return the three central planes of `volume`, `[channels, depth, height, width]`, as an 8-bit square's channels.

    Each plane is the mean of the slices around the centre, so that it is invariant to a flip. With a `thin_axis`, the
    planes are three slices perpendicular to that axis.
    """
    grey = to_grey_levels(volume.mean(0, dtype=np.float32), window)
    width = min(THUMBNAIL_WIDTH, max(volume.shape[1:]))
    if thin_axis is None:
        upper_planes = extract_orthogonal_planes(grey, [length // 2 for length in grey.shape])
        lower_planes = extract_orthogonal_planes(grey, [(length - 1) // 2 for length in grey.shape])
    else:
        upper_planes = [grey.take(grey.shape[thin_axis] * quarter // 4, thin_axis) for quarter in (1, 2, 3)]
        lower_planes = upper_planes
    planes = [(upper + lower) / 2 for upper, lower in zip(upper_planes, lower_planes, strict=True)]
    return np.stack([resize(to_uint8(plane), width) for plane in planes], axis=2)


@functools.lru_cache(maxsize=256)
def _intern_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return one tuple object for all equal shapes, to save memory."""
    return shape


class Spool:
    """A temporary file of arrays, which is deleted when no `SpooledArray` refers to it."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile(dir=cache.get_cache_directory())  # noqa: SIM115 - It is closed with this object.
        self._byte_count = 0
        weakref.finalize(self, self.file.close)

    def add(self, pixels: np.ndarray) -> "SpooledArray":
        """Append `pixels` to the file, and return a callable that reads them back."""
        spooled_array = SpooledArray(self, self._byte_count, _intern_shape(pixels.shape), pixels.dtype)
        self.file.seek(self._byte_count)
        self._byte_count += self.file.write(pixels.tobytes())
        return spooled_array


@dataclass(frozen=True, slots=True)
class SpooledArray:
    """The array at `byte_offset` in `spool`. Calling it reads the array, and pickling it copies the values."""

    spool: Spool
    byte_offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def __call__(self) -> np.ndarray:
        pixels = np.empty(self.shape, self.dtype)
        self.spool.file.seek(self.byte_offset)
        self.spool.file.readinto(pixels.data)
        return pixels

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (np.asarray, self())
