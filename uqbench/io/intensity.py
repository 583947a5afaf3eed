"""Converts a file's values to grey levels, and resizes images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from PIL import Image

Range = tuple[float, float]
Fit = Literal["pad", "stretch", "crop"]
Filter = Literal["auto", "bilinear", "bicubic", "nearest", "box", "lanczos"]
LEGACY_READER_VERSION = 1
READER_VERSION = 2
_RANGE_SAMPLE_SIZE = 100_000
_MIN_OUTLIER_IMAGE_WIDTH = 8
"""In a narrower image, no pixel is treated as an outlier."""


@dataclass(frozen=True)
class Display:
    """How a dataset's files are converted to a network's input. By default each is displayed as a viewer would.

    fit: how an image is made square: pad with black, stretch, or crop about the centre.
    windows: the values that map to black and white, for each scale that files share ("CT", "integer" and "float").
        For volumes the keys are channels, such as "channel 1".
    filter: one of Pillow's resampling filters; "auto" is a faster bicubic.
    shorter: with `fit="crop"`, the length in pixels to which the shorter edge is first resized.
    spacing: for volumes, the cube's voxel size in millimetres.
    centred: whether each volume is cropped around a point or a mask.
    series: for each channel, the text that selects its series from a study.
    frames: how a fourth axis is handled: raise an error, take the first volume, or take all as channels.
    units: for each channel, the units that PET is converted to, such as "SUVbw"; "" leaves a channel as it is.
    reader_version: 1 for a run that was stored when ITK read NIfTI and NRRD, and series were only rescaled.
    """

    fit: Fit = "stretch"
    windows: dict[str, Range] | None = None
    filter: Filter = "auto"
    shorter: int = 0
    spacing: float = 0.0
    centred: bool = False
    series: Sequence[str] = ()
    frames: Literal["refuse", "first", "channels"] = "refuse"
    units: Sequence[str] = ()
    reader_version: int = READER_VERSION

    @classmethod
    def from_stored(cls, fields: Mapping[str, Any]) -> "Display":
        """Rebuild a display from the `fields` that a run stored. Those with no `reader_version` predate it."""
        return cls(**{"reader_version": LEGACY_READER_VERSION, **fields})


def compute_robust_range(values: np.ndarray) -> Range:
    """Return the range of `values` without padding (NaN) and hot or dead pixels.

    An extreme counts only if an adjacent pixel reaches it too, so a small bright lesion is kept. The range extends
    beyond the central 99% of the values by at most the width of that interval.
    """
    sample = values.ravel()[:: values.size // _RANGE_SAMPLE_SIZE | 1]
    sample = sample[~np.isnan(sample)]
    if not len(sample):
        return 0.0, 1.0
    if min(values.shape[:2]) < _MIN_OUTLIER_IMAGE_WIDTH:
        return float(sample.min()), float(sample.max())
    low, high = find_adjacent_pair_extremes(values)
    lower_quantile, upper_quantile = np.quantile(sample, [0.005, 0.995])
    if upper_quantile > lower_quantile:
        low = np.fmax(low, 2 * lower_quantile - upper_quantile)
        high = np.fmin(high, 2 * upper_quantile - lower_quantile)
    return (float(low), float(high)) if high > low else (float(sample.min()), float(sample.max()))


def find_adjacent_pair_extremes(values: np.ndarray) -> Range:
    """Return the lowest and the highest value that two adjacent pixels both reach."""
    pairs = ((values[1:], values[:-1]), (values[:, 1:], values[:, :-1]))
    low = np.fmin.reduce([np.fmin.reduce(np.maximum(first, second), axis=None) for first, second in pairs])
    high = np.fmax.reduce([np.fmax.reduce(np.minimum(first, second), axis=None) for first, second in pairs])
    return float(low), float(high)


def to_grey_levels(values: np.ndarray, window: Range) -> np.ndarray:
    """Map `window` linearly to floats from 0 to 255. Padding (NaN) becomes 0, and a descending `window` inverts."""
    low, high = window
    return np.asarray(np.nan_to_num((values - np.float32(low)) * np.float32(255 / ((high - low) or 1))).clip(0, 255))


def to_uint8(levels: np.ndarray) -> np.ndarray:
    """Round and clip `levels`, from 0 to 255, to uint8."""
    return levels if levels.dtype == np.uint8 else levels.round().clip(0, 255).astype(np.uint8)


def resize(pixels: np.ndarray, size: int, height: int | None = None, filter: Filter = "auto") -> np.ndarray:
    """Resize an image with antialiasing.

    pixels: `[height, width]` or `[height, width, channels]`.
    size: the output's width.
    height: the output's height. The default is `size`.
    filter: one of Pillow's resampling filters; "auto" is a faster bicubic.
    """
    if pixels.dtype != np.uint8 and pixels.ndim == 3:
        return np.stack([resize(plane, size, height, filter) for plane in np.moveaxis(pixels, 2, 0)], axis=2)
    resampling = Image.Resampling.BICUBIC if filter == "auto" else Image.Resampling[filter.upper()]
    reducing_gap = 3 if filter == "auto" else None
    image = Image.fromarray(np.ascontiguousarray(pixels))
    return np.asarray(image.resize((size, height or size), resampling, reducing_gap=reducing_gap))


def resize_to_fit(pixels: np.ndarray, width: int, height: int, display: Display) -> np.ndarray:
    """Resize `pixels` to `width` x `height` by `display.fit`. For "pad" it fits within that size, without padding."""
    row_count, column_count = pixels.shape[:2]
    if display.fit == "pad":
        scale = min(width / column_count, height / row_count)
        width = max(1, round(scale * column_count))
        height = max(1, round(scale * row_count))
    elif display.fit == "crop" and display.shorter:
        shorter_length = min(row_count, column_count)
        resized_height = display.shorter * row_count // shorter_length
        resized_width = display.shorter * column_count // shorter_length
        top = round((resized_height - height) / 2)
        left = round((resized_width - width) / 2)
        return resize(pixels, resized_width, resized_height, display.filter)[top : top + height, left : left + width]
    elif display.fit == "crop":
        scale = min(column_count / width, row_count / height)
        top = (row_count - round(scale * height)) // 2
        left = (column_count - round(scale * width)) // 2
        pixels = pixels[top : row_count - top, left : column_count - left]
    return pixels if pixels.shape[:2] == (height, width) else resize(pixels, width, height, display.filter)


def pad_to_size(pixels: np.ndarray, width: int, height: int) -> np.ndarray:
    """Pad `pixels` with zeros, equally at opposite edges, to `width` x `height`."""
    pad_lengths = (height - pixels.shape[0], width - pixels.shape[1], *[0] * (pixels.ndim - 2))
    if not any(pad_lengths):
        return pixels
    return np.pad(pixels, [(length // 2, length - length // 2) for length in pad_lengths])
