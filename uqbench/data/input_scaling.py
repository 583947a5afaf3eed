"""Fits intensity windows and the voxel spacing to a subset of cases, from a few summary statistics of each case.

A fitted window is rounded outward, so that the folds of a cross-validation usually share one prepared dataset.
"""

import math
from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from uqbench.io.dicom import HOUNSFIELD_RANGE
from uqbench.io.intensity import Range

_MIN_HOUNSFIELD = -1100
"""Air with noise. A CT has only padding below it."""
_MAX_FAT_HOUNSFIELD = -30
_MAX_TISSUE_TO_FAT_RATIO = 3
"""In CT, the 95th percentile is at most this many times as far above 0 as the 5th percentile is below it."""
_QUARTILE_SAMPLE_SIZE = 20_000
_MAX_TYPICAL_WIDTH_RATIO = 3
_MAX_OUTLIER_WIDTH_RATIO = 20
_MIN_8_BIT_MAXIMUM = 32
"""Arrays whose maximum is lower are not treated as 8-bit grey levels."""


class Measurements(TypedDict, total=False):
    """What an image contributes to the scaling of its dataset. A key is absent if nothing is fitted from it.

    scale: the intensity scale of an image of over 8 bits: "CT", "integer" or "float".
    span: the range of that image's values.
    requested_window: the window in that image's header.
    channel_spans: the range of each channel of a volume.
    channel_levels: `compute_upper_quartile_offset` of each channel.
    channel_is_hounsfield: `detect_hounsfield` of each channel.
    array_span: the range of an array that is stored unchanged.
    spacing: the voxel spacing, in millimetres, that would suit a volume.
    spacing_quantile: which quantile of the volumes' `spacing` the dataset uses.
    """

    scale: str
    span: Range
    requested_window: Range | None
    channel_spans: list[Range]
    channel_levels: list[float]
    channel_is_hounsfield: list[bool | None]
    array_span: Range
    spacing: float
    spacing_quantile: float


def round_outward(low: float, high: float) -> Range:
    """Widen a range to multiples of a power of two, which is between an eighth and a quarter of its width."""
    if not high > low:
        return low, high
    step = 2.0 ** math.floor(math.log2(high - low)) / 4
    return math.floor(low / step) * step, math.ceil(high / step) * step


def _pool_spans(spans: Sequence[Range] | np.ndarray) -> Range:
    """Return the range that covers all `spans`, except for the most extreme 1% at each end."""
    lows, highs = np.transpose(spans)
    return float(np.quantile(lows, 0.01, method="lower")), float(np.quantile(highs, 0.99, method="higher"))


def fit_image_windows(cases: Sequence[Measurements]) -> dict[str, Range]:
    """Return a window for each scale: the one that all its files request, or else the range of their values."""
    windows = {}
    for scale in sorted({case["scale"] for case in cases if "scale" in case}):
        scale_cases = [case for case in cases if case.get("scale") == scale]
        requested_window = scale_cases[0]["requested_window"]
        if requested_window and all(case["requested_window"] == requested_window for case in scale_cases):
            windows[scale] = (requested_window[0], requested_window[1])
        else:
            windows[scale] = round_outward(*_pool_spans([case["span"] for case in scale_cases]))
    return windows


def detect_hounsfield(sample: np.ndarray) -> bool | None:
    """Return whether a volume's `sample` of values is in Hounsfield units, or None if it is inconclusive.

    In CT, at least a twentieth of the voxels are fat or air, and those are about as far below 0 as tissue is above it.
    The undershoot of resampled MR is rarer, or small beside its tissue.
    """
    if sample.min() < _MIN_HOUNSFIELD:
        sample = sample[sample > sample.min()]
    if not sample.size:
        return None
    low, high = np.quantile(sample, [0.05, 0.95])
    if low < _MIN_HOUNSFIELD or high > HOUNSFIELD_RANGE[1]:
        return False
    return True if low <= _MAX_FAT_HOUNSFIELD and high <= -_MAX_TISSUE_TO_FAT_RATIO * low else None


def fit_volume_windows(cases: Sequence[Measurements]) -> dict[str, Range]:
    """Return a window for each channel, except one whose scale differs between the volumes, as that of MR does."""
    windows = {}
    for index, spans in enumerate(np.array([case["channel_spans"] for case in cases]).swapaxes(0, 1)):
        votes = [case["channel_is_hounsfield"][index] for case in cases if "channel_is_hounsfield" in case]
        # A channel is CT if at least a quarter of the volumes indicate that, and at most a tenth contradict it.
        is_hounsfield = votes.count(True) >= len(cases) / 4 and votes.count(False) <= len(cases) / 10
        if is_hounsfield:
            low, high = np.clip(round_outward(*_pool_spans(spans.clip(*HOUNSFIELD_RANGE))), *HOUNSFIELD_RANGE).tolist()
            windows[f"channel {index + 1}"] = low, high
        elif _has_common_scale(spans[:, 1] - spans[:, 0]) or _has_common_upper_quartile(cases, index):
            windows[f"channel {index + 1}"] = round_outward(*_pool_spans(spans))
    return windows


def compute_upper_quartile_offset(values: np.ndarray) -> float:
    """Return the upper quartile of `values` relative to their minimum, which is robust to a bright lesion."""
    minimum = np.nanmin(values)
    sample = values.ravel()[:: values.size // _QUARTILE_SAMPLE_SIZE | 1]  # An odd stride, to vary the sampled columns.
    sample = sample[sample > minimum]
    return float(np.quantile(sample, 0.75) - minimum) if len(sample) else 0.0


def _has_common_upper_quartile(cases: Sequence[Measurements], channel_index: int) -> bool:
    """Return whether the upper quartile of channel `channel_index` is similar in all `cases`, as in PET in SUV."""
    levels = np.array([case["channel_levels"][channel_index] for case in cases if "channel_levels" in case])
    return bool(len(levels) and levels.all() and _has_common_scale(levels))


def _has_common_scale(widths: np.ndarray) -> bool:
    """Return whether most `widths` are within a factor of 3, and none is so extreme that it must be in other units."""
    narrow_width, wide_width = np.quantile(widths, [0.1, 0.9])
    if wide_width > _MAX_TYPICAL_WIDTH_RATIO * narrow_width:
        return False
    min_width = narrow_width / _MAX_OUTLIER_WIDTH_RATIO
    max_width = wide_width * _MAX_OUTLIER_WIDTH_RATIO
    return bool(((widths == 0) | ((widths >= min_width) & (widths <= max_width))).all())


def fit_array_window(cases: Sequence[Measurements]) -> Range:
    """Return the intensity window for arrays, from the `array_span` of each of `cases`.

    It is (0, 1) or (0, 255) if the values are on that scale, and otherwise their range, rounded outward.
    """
    spans = np.array([case["array_span"] for case in cases])
    low = float(spans.min())
    high = float(spans.max())
    if low >= 0 and (high <= 1 or _MIN_8_BIT_MAXIMUM <= high <= 255):
        return 0.0, 1.0 if high <= 1 else 255.0
    return round_outward(low, high) if high > low else (low, low + 1)


def fit_voxel_spacing(cases: Sequence[Measurements]) -> float:
    """Return the voxel spacing in millimetres, rounded up to three significant digits."""
    spacing = np.quantile([case["spacing"] for case in cases], cases[0]["spacing_quantile"], method="higher")
    # The factor 1.001 and the offset 0.01 absorb floating-point error in a spacing that is already round.
    unit = 10.0 ** (math.floor(math.log10(spacing * 1.001)) - 2)
    return float(f"{math.ceil(spacing / unit - 0.01) * unit:.3g}")
