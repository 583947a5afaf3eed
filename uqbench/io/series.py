"""Groups DICOM frames into series, and selects the series of a study."""

import collections
import contextlib
import re
from collections.abc import Sequence

from uqbench.io.frames import Frame, read_frames
from uqbench.io.stacks import are_planes_crossing, build_stack, hash_pixels, remove_reference_images
from uqbench.util.errors import UqbenchError

__all__ = ["Frame", "by_series", "chosen_series", "read_frames"]

_MAX_SCOUT_SLICES = 3
_MIN_STACK_SLICES = 8
_ANNOTATION_MODALITIES = {"SEG", "RTDOSE", "RTIMAGE"}
_LOCALIZER_PATTERN = re.compile(r"locali[sz]er|scout|^survey|topogram|surview|scanogram", re.IGNORECASE)


def by_series(frames: Sequence[Frame], *, skip_auxiliary: bool = False) -> list[list[Frame]]:
    """Group DICOM frames by patient and series.

    frames: the frames, as from `read_frames`.
    skip_auxiliary: whether to drop each study's localizers, screenshots and repeated exports.
    """
    series = collections.defaultdict(list)
    for frame in frames:
        series[frame.patient, frame.series].append(frame)
    if not skip_auxiliary:
        return list(series.values())
    studies = collections.defaultdict(list)
    for series_frames in series.values():
        studies[series_frames[0].patient, series_frames[0].study].append(series_frames)
    return [series_frames for study in studies.values() for series_frames in _remove_auxiliary_series(study)]


def chosen_series(frames: Sequence[Frame], words: Sequence[str], where: object) -> list[list[Frame]]:
    """Return the only series of a study, or one series for each of `words`.

    frames: the study's frames.
    words: for each series to select, its number or a part of its description.
    where: the study's name in error messages.
    """
    all_series = by_series(frames)
    if not all_series:
        raise UqbenchError(f"{where} contains no grey DICOM slice.")
    series = _remove_auxiliary_series(all_series)
    titles = ", ".join(repr(series_frames[0].title) for series_frames in series[:8])
    if len(series) > 1 and not words:
        raise UqbenchError(
            f"{where} contains {len(series)} series: {titles}. Name one, or one for each channel, by its number or "
            "a part of its description, as with --set data.series=T1,T2."
        )
    selected = []
    for word in map(str.casefold, words):
        matches = _match_series(series, word) or _match_series(all_series, word)
        if len(matches) != 1:
            raise UqbenchError(f"In {where}, {len(matches)} of the series {titles} match {word!r}; expected exactly 1.")
        selected += matches
    return selected or series


def _match_series(series: Sequence[list[Frame]], word: str) -> list[list[Frame]]:
    exact_matches = [frames for frames in series if word in frames[0].title.casefold().split()]
    if exact_matches or word.isdecimal():
        return exact_matches
    return [frames for frames in series if word in frames[0].title.casefold()]


def _remove_auxiliary_series(series: list[list[Frame]]) -> list[list[Frame]]:
    """Return one study's `series` without localizers, annotations and duplicates. At least one series remains."""
    series = _join_single_slices(series)
    for is_auxiliary in (_is_non_volumetric, _is_named_localizer):
        series = [frames for frames in series if not is_auxiliary(frames)] or series
    if any(len(frames) >= _MIN_STACK_SLICES for frames in series):
        series = [frames for frames in series if len(frames) > _MAX_SCOUT_SLICES]
    unique_series: list[list[Frame]] = []
    for frames in series:
        if not any(_is_duplicate_series(frames, other) for other in unique_series):
            unique_series.append(frames)
    return unique_series


def _join_single_slices(series: list[list[Frame]]) -> list[list[Frame]]:
    """Join a stack in which an anonymiser gave each slice its own SeriesInstanceUID."""
    frames = [frame for series_frames in series for frame in series_frames]
    if len(frames) == len(series) > 2 and len({(frame.patient, frame.title) for frame in frames}) == 1:
        with contextlib.suppress(ValueError):
            build_stack(frames)
            return [frames]
    return series


def _is_non_volumetric(frames: Sequence[Frame]) -> bool:
    """Return whether a series is one image, an annotation, or images with no positions or in crossing planes."""
    if len(frames) == 1 or frames[0].modality in _ANNOTATION_MODALITIES:
        return True
    planes = list({frame.orientation: frame for frame in remove_reference_images(frames) if frame.orientation}.values())
    return not planes or any(are_planes_crossing(planes[0], frame) for frame in planes[1:])


def _is_named_localizer(frames: Sequence[Frame]) -> bool:
    return bool(_LOCALIZER_PATTERN.search(frames[0].description))


def _is_duplicate_series(first: Sequence[Frame], second: Sequence[Frame]) -> bool:
    """Return whether two series have the same description, positions and pixels."""
    if len(first) != len(second) or first[0].description != second[0].description:
        return False
    first, second = (sorted(frames, key=lambda frame: (frame.position, frame.contrast)) for frames in (first, second))
    if [frame.position for frame in first] != [frame.position for frame in second]:
        return False
    middle = len(first) // 2
    return len(set(hash_pixels([first[middle], second[middle]]))) == 1 and hash_pixels(first) == hash_pixels(second)
