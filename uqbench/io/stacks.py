"""Sorts the frames of a DICOM series into volumes, by position and contrast, and reads them."""

import collections
import hashlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from uqbench.io.dicom import HOUNSFIELD_RANGE, compute_modality_values, is_inverted, read_acquisition_metadata
from uqbench.io.frames import Frame, read_stored_pixels
from uqbench.io.grid import Grid, Volume
from uqbench.io.pet import compute_unit_factors

_POSITION_TOLERANCE_MM = 0.02
_GEOMETRY_TOLERANCE = 2e-3
_MAX_REFERENCE_IMAGES = 3
_MAX_CROSSING_COSINE = 0.5
_CONTRAST_TOLERANCE = 0.1
"""Relative. Echo times and b-values can differ slightly between the slices of one volume."""
_MAX_GAP_TO_MEDIAN_RATIO = 2.5
_MAX_GAP_TO_THICKNESS_RATIO = 1.5
"""A gap between slices that exceeds both ratios means that slices are missing."""
_UNEVEN_SLICE_TOLERANCE = 0.1
"""The maximum distance of a slice from an evenly spaced position, as a fraction of the median gap."""
_MIN_UNTILTED_COSINE = 0.9999


@dataclass(frozen=True)
class Stack:
    """A sorted series.

    frames: the slices of each volume. slice_indices: their fractional indices on the evenly spaced `grid`.
    is_rectangular: whether every volume has a slice at every position. If not, only the first can be read.
    legacy: whether values are only rescaled, as they were for `Display.reader_version` 1.
    """

    frames: list[list[Frame]]
    grid: Grid
    slice_indices: np.ndarray
    remarks: tuple[str, ...]
    legacy: bool = False
    is_rectangular: bool = True

    def read_volumes(self, volume_count: int) -> list[Volume]:
        """Read the first `volume_count` volumes."""
        slice_count = len(self.frames[0])
        if volume_count > 1 and not self.is_rectangular:
            raise ValueError("its acquisitions cover different positions; give --set data.fourth_axis=first")
        frames = [frame for volume_frames in self.frames[:volume_count] for frame in volume_frames]
        values = np.empty((len(frames), *frames[0].shape), np.float32)
        datasets = {}
        for index, stored, dataset in read_stored_pixels(frames):
            rescale = frames[index].rescale
            slope, intercept = rescale
            if self.legacy:
                values[index] = stored * slope + intercept
            else:
                values[index] = compute_modality_values(stored, dataset, rescale)
            datasets[index // slice_count] = dataset
        return [
            self._create_volume(volume_values, self.frames[index], datasets[index])
            for index, volume_values in enumerate(np.split(values, volume_count))
        ]

    def _create_volume(self, values: np.ndarray, frames: Sequence[Frame], dataset: Any) -> Volume:
        meta = read_acquisition_metadata(dataset)
        if not self.legacy:
            # Activity is a quantity that MONOCHROME1 only asks a viewer to show dark.
            inverted = is_inverted(dataset) and meta["modality"] not in ("PT", "NM")
            _invert_and_fill_padding(values, inverted=inverted, is_hounsfield=meta.get("units") == "HU")
        if "uneven slices" in self.remarks:
            values = self._interpolate_slices(values)
        unit_factors = {}
        if meta["modality"] == "PT":
            unit_factors = compute_unit_factors(dataset, {frame.acquisition_time for frame in frames})
        return Volume(values, self.grid, meta, frames[0].patient or None, self.remarks, unit_factors)

    def _interpolate_slices(self, slices: np.ndarray) -> np.ndarray:
        indices = np.interp(np.arange(self.grid.shape[0]), self.slice_indices, range(len(slices)))
        lower_indices, weights = np.divmod(indices, 1)
        values = np.empty(self.grid.shape, np.float32)
        for plane, index, weight in zip(values, lower_indices.astype(int), weights, strict=True):
            plane[:] = (1 - weight) * slices[index] + weight * slices[min(index + 1, len(slices) - 1)]
        return values


def _invert_and_fill_padding(values: np.ndarray, *, inverted: bool, is_hounsfield: bool) -> None:
    """Make high values bright, and replace padding (NaN) with the background: air in CT, and otherwise 0. In place."""
    if inverted:
        offset = np.fmin.reduce(values, axis=None) if is_hounsfield else 0
        np.subtract(np.fmax.reduce(values, axis=None) + offset, values, out=values)
    if np.isnan(values.min()):
        background = HOUNSFIELD_RANGE[0] if is_hounsfield else np.fmin.reduce(values, axis=None, initial=0)
        np.copyto(values, background, where=np.isnan(values))


def build_stack(frames: Sequence[Frame], *, legacy: bool = False) -> Stack:
    """Sort `frames` into volumes. Raise ValueError with the cause if they form none.

    With `legacy`, the volumes at the same positions are in the order of their instance numbers.
    """
    unique_frames = {}
    for frame in frames:
        _, instance_uid = frame.instance
        unique_frames[instance_uid, frame.position, _get_sort_key(frame)] = frame
    frames = sorted(unique_frames.values(), key=lambda frame: frame.instance)
    slices = remove_reference_images(frames)
    _check_geometry(slices)
    groups = _group_by_position(slices)
    if not legacy:
        groups = _remove_duplicate_slices([sorted(group, key=_get_sort_key) for group in groups])
    is_rectangular = len(set(map(len, groups))) == 1
    if is_rectangular:
        volumes = [list(volume_frames) for volume_frames in zip(*groups, strict=True)]
    else:
        volumes = _separate_acquisitions(groups)
    if not legacy:
        _check_contrasts(volumes if is_rectangular else volumes[:1])
    grid, slice_indices, remarks = _fit_grid(volumes[0])
    if len(slices) < len(frames):
        remarks.append("reference images")
    return Stack(volumes, grid.validate(len(volumes)), slice_indices, tuple(remarks), legacy, is_rectangular)


def _separate_acquisitions(groups: Sequence[Sequence[Frame]]) -> list[list[Frame]]:
    """Return the slices of each acquisition, such as contrast phases of unequal length. `groups` are by position."""
    volumes = collections.defaultdict(list)
    for group in groups:
        for frame in group:
            volumes[frame.acquisition_number].append(frame)
    repeats_position = any(len({frame.acquisition_number for frame in group}) < len(group) for group in groups)
    if repeats_position or min(map(len, volumes.values())) < len(groups) / 4:
        largest = max(groups, key=len)
        raise ValueError(
            f"{largest[0].file.base} and {largest[1].file.base} lie at one position and differ; that position has "
            f"{len(largest)} slices, and another has {min(map(len, groups))}"
        )
    return [volumes[number] for number in sorted(volumes)]


def are_planes_crossing(first: Frame, second: Frame) -> bool:
    """Return whether the planes of two frames are over 60 degrees apart."""
    return bool(abs(first.normal @ second.normal) < _MAX_CROSSING_COSINE)


def _has_same_geometry(first: Frame, second: Frame) -> bool:
    if not (first.orientation and second.orientation) or first.shape != second.shape:
        return False
    pairs = zip(first.orientation + first.spacing, second.orientation + second.spacing, strict=True)
    return all(abs(left - right) <= _GEOMETRY_TOLERANCE for left, right in pairs)


def remove_reference_images(frames: Sequence[Frame]) -> Sequence[Frame]:
    """Drop the few images that scanners add to a stack: a plan of its slices, a screenshot or a dose report."""
    candidates = [frame for frame in frames if frame.orientation]
    if not candidates:
        return frames
    keys = [(frame.shape, *(round(cosine, 1) for cosine in frame.orientation)) for frame in candidates]
    typical_frame = candidates[keys.index(collections.Counter(keys).most_common(1)[0][0])]

    def is_reference_image(frame: Frame) -> bool:
        if _has_same_geometry(frame, typical_frame):
            return False
        if frame.contrast.is_derived and not typical_frame.contrast.is_derived:
            return True
        return (
            are_planes_crossing(frame, typical_frame)
            if frame.orientation
            else frame.shape != typical_frame.shape or not frame.spacing
        )

    slices = [frame for frame in frames if not is_reference_image(frame)]
    removed_count = len(frames) - len(slices)
    return slices if removed_count <= min(_MAX_REFERENCE_IMAGES, len(slices) / 3) else frames


def _check_geometry(frames: Sequence[Frame]) -> None:
    if not frames:
        raise ValueError("it has no grey slices with a position: its files are localizers, colour images or reports")
    for frame in frames:
        if not frame.orientation:
            prefix = "" if any(other.orientation for other in frames) else "it has no grey slices with a position: "
            raise ValueError(f"{prefix}{frame.file.base} {frame.geometry_error}")
        if not _has_same_geometry(frame, frames[0]):
            raise ValueError(f"{frame.file.base} differs from {frames[0].file.base} in size or orientation")


def _group_by_position(frames: Sequence[Frame]) -> list[list[Frame]]:
    """Return the frames at each position along the normal, each group in the order of `frames`."""
    depths = np.array([frame.position for frame in frames]) @ frames[0].normal
    order = np.argsort(depths, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(depths[order]) > _POSITION_TOLERANCE_MM) + 1)
    return [[frames[index] for index in sorted(group)] for group in groups]


def _get_sort_key(frame: Frame) -> tuple[Any, ...]:
    return frame.contrast, frame.acquisition_order


def hash_pixels(frames: Sequence[Frame]) -> list[bytes]:
    """Return a digest of each frame's decoded values, which does not depend on the transfer syntax."""
    digests = [b""] * len(frames)
    for index, stored, dataset in read_stored_pixels(frames):
        digests[index] = hashlib.sha256(
            compute_modality_values(stored, dataset, frames[index].rescale).tobytes()
        ).digest()
    return digests


def _remove_duplicate_slices(groups: list[list[Frame]]) -> list[list[Frame]]:
    """Drop the slices that were exported twice: the same position, acquisition and pixels, in another file."""

    def get_acquisition(frame: Frame) -> tuple[Any, ...]:
        return frame.position, frame.contrast, frame.acquisition_time, frame.number

    counts = collections.Counter(get_acquisition(frame) for group in groups for frame in group)
    candidates = [frame for group in groups for frame in group if counts[get_acquisition(frame)] > 1]
    digests = dict(zip(map(id, candidates), hash_pixels(candidates), strict=True))
    unique_groups = []
    for group in groups:
        unique_frames: dict[Any, Frame] = {}
        for frame in group:
            unique_frames.setdefault((get_acquisition(frame), digests.get(id(frame))), frame)
        unique_groups.append(list(unique_frames.values()))
    # Blank slices of different time points are equal too, and dropping them would leave the volumes incomplete.
    return unique_groups if len(set(map(len, unique_groups))) == 1 else groups


def _check_contrasts(volumes: Sequence[Sequence[Frame]]) -> None:
    """Raise ValueError if a volume would mix echoes, b-values, time points or image types."""
    for frames in volumes:
        first = frames[0]
        fields = ["is_non_magnitude", "echo_number", "echo_time", "b_value", "energy_window"]
        if len(volumes) > 1:
            fields.append("image_type")
        if len({frame.contrast.time_point for frame in frames}) < len(frames):  # Some writers number each slice.
            fields.append("time_point")
        for field in fields:
            expected = getattr(first.contrast, field)
            for frame in frames:
                actual = getattr(frame.contrast, field)
                is_measured = field in ("echo_time", "b_value")
                if actual != expected and not (
                    is_measured and math.isclose(actual, expected, rel_tol=_CONTRAST_TOLERANCE)
                ):
                    raise ValueError(
                        f"a volume would mix {first.file.base} ({field}={expected!r}) with {frame.file.base} "
                        f"({field}={actual!r}); each needs a slice at every position"
                    )
    for frames, next_frames in itertools.pairwise(volumes):
        for frame, next_frame in zip(frames, next_frames, strict=True):
            if _get_sort_key(frame) == _get_sort_key(next_frame):
                raise ValueError(
                    f"{frame.file.base} and {next_frame.file.base} lie at one position, and no echo, b-value, time or "
                    "InstanceNumber tells which volume each belongs to"
                )


def _fit_grid(frames: Sequence[Frame]) -> tuple[Grid, np.ndarray, list[str]]:
    """Return an evenly spaced grid for sorted `frames`, their indices on it, and what that corrects."""
    first = frames[0]
    normal = first.normal
    positions = np.array([frame.position for frame in frames])
    depths = (positions - positions[0]) @ normal
    gaps = np.diff(depths)
    remarks = []
    slice_count = len(frames)
    step = normal * (first.thickness or 1.0)
    if len(gaps):
        median_gap = float(np.median(gaps))
        max_thickness = max(frame.thickness for frame in frames)
        if gaps.max() > max(_MAX_GAP_TO_MEDIAN_RATIO * median_gap, _MAX_GAP_TO_THICKNESS_RATIO * max_thickness):
            raise ValueError(
                f"slices are missing: there is a gap of {gaps.max():.3g} mm after {frames[gaps.argmax()].file.base}"
            )
        if np.abs(depths - np.linspace(0, depths[-1], slice_count)).max() > _UNEVEN_SLICE_TOLERANCE * median_gap:
            slice_count = round(depths[-1] / median_gap) + 1
            remarks.append("uneven slices")
        step = (positions[-1] - positions[0]) / (slice_count - 1)
    slice_indices = depths / (step @ normal)
    if np.abs(positions[0] + slice_indices[:, None] * step - positions).max() > min(first.spacing):
        raise ValueError("its slices do not lie along one line")
    if step @ normal < _MIN_UNTILTED_COSINE * np.linalg.norm(step) * np.linalg.norm(normal):
        remarks.append("gantry tilt")
    column_step, row_step = np.reshape(first.orientation, (2, 3)) * np.array(first.spacing[::-1])[:, None]
    grid = Grid((slice_count, *first.shape), positions[0], np.array([step, row_step, column_step]))
    return grid, slice_indices, remarks
