"""Detects the layout of an ECG sheet, and crops its twelve leads.

Every crop is 2.5 seconds of one lead. Positions are fractions of the sheet, or of a scan's pink paper.
"""

from collections.abc import Sequence

import numpy as np

from uqbench import UqbenchError
from uqbench.data import Picture

LEADS = ("I", "II", "III", "aVR", "aVL", "aVF", "V1", "V2", "V3", "V4", "V5", "V6")
_REPORT_ASPECT_RATIO = 2213 / 1572
_LEFT_MARGIN = 0.070
_LEAD_WIDTH = 0.222
_PULSE_HEIGHT = 0.05
_RHYTHM_LAYOUT = "rhythm strips"
Box = tuple[float, float, float, float]
"""Top, bottom, left and right."""


def crop_leads(picture: Picture) -> dict[str, Picture]:
    """Return the red channel of each lead on the sheet `picture`, by lead name."""
    # The red or pink grid correlates with the class, and is almost invisible in the red channel.
    red = picture.pixels if picture.pixels.ndim == 2 else picture.pixels[..., 0]
    layout, boxes = find_leads(picture.pixels, red)
    names = [f"strip {index + 1}" for index in range(len(boxes))] if layout == _RHYTHM_LAYOUT else LEADS
    height, width = red.shape
    return {
        lead: Picture(
            red[max(0, round(top * height)) : round(bottom * height), round(left * width) : round(right * width)],
            picture.meta | {"layout": layout, "lead": lead},
        )
        for lead, (top, bottom, left, right) in zip(names, boxes, strict=True)
    }


def find_leads(pixels: np.ndarray, red: np.ndarray) -> tuple[str, list[Box]]:
    """Return the name of a sheet's layout and its leads' boxes. `red` is the red channel of `pixels`."""
    darkness = 255 - red.astype(np.float32)
    aspect_ratio = red.shape[1] / red.shape[0]
    has_other_aspect_ratio = abs(aspect_ratio / _REPORT_ASPECT_RATIO - 1) > 0.02
    # A scan has another aspect ratio than a digital report, or a blank centre in its top margin.
    if has_other_aspect_ratio or _crop_region(darkness, 0, 0.04, 0.4, 0.6).mean() < 5:
        return "scan", _find_scanned_leads(pixels)
    has_no_header_line = _crop_region(darkness, 0.07, 0.1, 0.1, 0.9).mean(1).max() < 60
    if has_no_header_line:
        return _RHYTHM_LAYOUT, _find_unevenly_spaced_leads(darkness, 0.105)
    left_line, middle_line, right_line = (_measure_vertical_line_darkness(darkness, x) for x in (0.292, 0.514, 0.736))
    if min(left_line, right_line) > 0.5 * middle_line:
        return "4x3", _make_box_grid([0.293, 0.487, 0.681], 0.19, _LEFT_MARGIN, _LEAD_WIDTH, _LEAD_WIDTH, 4)
    has_no_findings_text = _crop_region(darkness, 0.11, 0.15, 0.04, 0.2).mean() < 3
    if has_no_findings_text:
        baselines = list(0.253 + 0.1095 * np.arange(6))
        return "6x2", _make_box_grid(baselines, 0.11, _LEFT_MARGIN, _LEAD_WIDTH, 2 * _LEAD_WIDTH, 2)
    return "6x2 with findings", _find_unevenly_spaced_leads(darkness, 0.245)


def _find_unevenly_spaced_leads(darkness: np.ndarray, header_bottom: float) -> list[Box]:
    """Return the boxes of a 6x2 sheet whose rows are spaced by amplitude, clipped to below `header_bottom`."""
    baselines = _find_baselines(darkness, header_bottom - 0.02)
    boxes = _make_box_grid(baselines, 0.12, _LEFT_MARGIN, _LEAD_WIDTH, 2 * _LEAD_WIDTH, 2)
    return [(max(top, header_bottom), min(bottom, 0.955), left, right) for top, bottom, left, right in boxes]


def _crop_region(image: np.ndarray, top: float, bottom: float, left: float, right: float) -> np.ndarray:
    height, width = image.shape
    return image[round(top * height) : round(bottom * height), round(left * width) : round(right * width) + 1]


def _measure_vertical_line_darkness(darkness: np.ndarray, x: float) -> float:
    """Return the darkness of a continuous vertical line at `x`."""
    return float(np.percentile(_crop_region(darkness, 0.3, 0.68, x - 0.003, x + 0.003).max(1), 10))


def _make_box_grid(
    baselines: Sequence[float], height: float, left: float, width: float, pitch: float, column_count: int
) -> list[Box]:
    """Return boxes centred on `baselines`, column by column, inset to exclude the separator lines.

    The first column starts at `left`, and `pitch` is the distance between the starts of two columns.
    """
    return [
        (y - height / 2, y + height / 2, left + column * pitch + 0.03 * width, left + column * pitch + 0.97 * width)
        for column in range(column_count)
        for y in baselines
    ]


def _find_baselines(darkness: np.ndarray, top: float) -> list[float]:
    """Return the baselines of the six rows below `top`, from the calibration pulse at the start of each row."""
    height = len(darkness)
    profile = _crop_region(darkness, 0, 1, 0.05, 0.061).mean(1)
    profile[: round(top * height)] = 0
    profile[round(0.96 * height) :] = 0
    pulse_pixels = round(_PULSE_HEIGHT * height)
    baselines = []
    for _ in range(6):
        start = int(np.convolve(profile, np.ones(pulse_pixels), "valid").argmax())
        profile[start : start + pulse_pixels] = 0
        baselines.append((start + pulse_pixels) / height)
    return sorted(baselines)


def _find_scanned_leads(pixels: np.ndarray) -> list[Box]:
    """Return the boxes of a scanned 4x3 printout, from the extent of its pink paper."""
    pink_mask = np.zeros(pixels.shape[:2], bool)
    if pixels.ndim != 2:
        pink_mask = pixels[..., 0].astype(int) - pixels[..., 1] > 4
    if pink_mask.mean() < 0.05:
        raise UqbenchError("the ECG sheet's layout is not recognised. For single leads, set data.cropped=true.")
    top, height = _find_paper_extent(pink_mask.mean(1))
    left, width = _find_paper_extent(pink_mask.mean(0))
    baselines = [top + height * y for y in (0.13, 0.39, 0.65)]
    lead_width = 0.24 * width
    return _make_box_grid(baselines, 0.26 * height, left + 0.032 * width, lead_width, lead_width, 4)


def _find_paper_extent(pink_fractions: np.ndarray) -> tuple[float, float]:
    """Return the start and length of the paper along an axis, from the fraction of pink in each row or column."""
    positions = np.flatnonzero(pink_fractions > pink_fractions.max() / 2) / len(pink_fractions)
    return positions[0], positions[-1] - positions[0]
