"""Distinguishes a segmentation mask from an image by its values."""

import numpy as np

MAX_IMAGE_LABELS = 16
MAX_VOLUME_LABELS = 200
_SAMPLE_SIZE = 512
_MIN_BACKGROUND_FRACTION = 0.1
_MIN_FLAT_FRACTION = 0.7
_LOSSY_TOLERANCE = 24
_MIN_LOSSY_FRACTION = 0.95


def is_label_map(values: np.ndarray, *, is_volume: bool = False) -> bool:
    """Return whether `values` are solid regions of a few labels on a background of 0.

    That makes a file a mask whatever its name. A small sample rules out nearly every image.
    """
    max_label_count = MAX_VOLUME_LABELS if is_volume else MAX_IMAGE_LABELS
    sample = _take_sample(values)
    if sample.min() < 0 or len(set(sample.tolist())) > max_label_count:
        return False
    if np.count_nonzero(sample) > (1 - _MIN_BACKGROUND_FRACTION) * len(sample):
        return False
    labels = values if is_volume else _pack_colors(values)
    foreground = labels != 0
    foreground_count = np.count_nonzero(foreground)
    if not foreground_count:
        return False
    for axis in np.argsort(labels.shape, kind="stable")[-2:]:
        rows = np.moveaxis(labels, axis, 0)
        row_foreground = np.moveaxis(foreground, axis, 0)
        if np.count_nonzero((rows[1:] == rows[:-1]) & row_foreground[1:]) < _MIN_FLAT_FRACTION * foreground_count:
            return False
    return len(np.unique(labels[foreground])) < max_label_count


def has_few_values(values: np.ndarray, *, is_volume: bool = False) -> bool:
    """Return whether `values` could be a mask: a label map, blank, speckled, or black and white with JPEG's noise.

    That confirms what a file's name suggests.
    """
    if is_label_map(values, is_volume=is_volume):
        return True
    labels = values if is_volume else _pack_colors(values)
    if len(set(_take_sample(labels).tolist())) <= MAX_IMAGE_LABELS and len(np.unique(labels)) <= MAX_IMAGE_LABELS:
        return True
    if is_volume or values.dtype != np.uint8:
        return False
    black_fraction = np.mean(values <= _LOSSY_TOLERANCE)
    white_fraction = np.mean(values >= 255 - _LOSSY_TOLERANCE)
    has_black_and_white = black_fraction >= _MIN_BACKGROUND_FRACTION and white_fraction > 0
    # A dark image with a few bright spots has more gray than white.
    gray_fraction = 1 - black_fraction - white_fraction
    return bool(has_black_and_white and gray_fraction <= min(white_fraction, 1 - _MIN_LOSSY_FRACTION))


def _take_sample(values: np.ndarray) -> np.ndarray:
    return np.asarray(values.flat[:: values.size // _SAMPLE_SIZE | 1])


def _pack_colors(pixels: np.ndarray) -> np.ndarray:
    """Return one number for each pixel's color."""
    return pixels if pixels.ndim == 2 else np.asarray(pixels @ np.array([1, 1 << 8, 1 << 16]))
