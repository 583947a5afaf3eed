"""Finds exact and near duplicates, and the units that a split must keep together.

A unit is a connected component of the cases that share a group, an exact duplicate or a certain near duplicate.
"""

import collections
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from uqbench.config import keys
from uqbench.data.store import PreparedDataset
from uqbench.io.intensity import Range
from uqbench.util import cache, progress

LIKELY_CORRELATION = 0.8
"""The correlation of fine detail that suggests a duplicate. Chest X-rays of different children can reach it."""
CERTAIN_CORRELATION = 0.9
"""The correlation of fine detail that proves a duplicate. Chest X-rays of different children do not reach it."""
CERTAIN_CORRELATION_IF_AUGMENTED = 0.5
CERTAIN_CORRELATION_IF_SHARED_BACKGROUND = 0.997
"""For images with a common frame or graph paper. Different ECG sheets reach 0.994."""
MAX_DUPLICATE_COUNT = 60
"""A larger cluster of matching images is attributed to a shared background."""
MIN_IMAGE_WIDTH = 24
"""Smaller images have so little detail that they match by chance."""
_PLANE_COUNT = 3
_GAP_THRESHOLDS = np.arange(9, 17) / 20
"""The candidate thresholds, from 0.45 to 0.8."""
_GAP_WIDTH = 0.05
_MIN_COUNT_ABOVE_GAP = 50
_MAX_GAP_COUNT_RATIO = 0.04
"""The maximum number of correlations inside a gap, relative to the number above it."""
_MIN_FRACTION_BELOW_GAP = 0.25
_SHARED_BACKGROUND_CORRELATION = 0.6
"""A higher median correlation of the non-duplicate neighbours indicates a shared background."""
_MAX_CERTAIN_RELATIVE_DISTANCE = 0.2
_MAX_LIKELY_RELATIVE_DISTANCE = 0.33
_MIN_AUGMENTED_FRACTION = 0.25
"""Data are augmented if a larger fraction of the correlations above the gap is below `CERTAIN_CORRELATION`."""


@dataclass(frozen=True)
class DuplicatePairs:
    """The duplicates in a dataset, as pairs of row indices of shape `[pairs, 2]`.

    exact: each exact duplicate, paired with the first case that has its image.
    certain: near duplicates that a split keeps together.
    likely: near duplicates that are only reported.
    is_augmented: the dataset was enlarged with rotated or rescaled duplicates, of which any search misses some.
    """

    exact: np.ndarray
    certain: np.ndarray
    likely: np.ndarray
    is_augmented: bool = False


class _NearDuplicates(NamedTuple):
    """The fields of `DuplicatePairs` that the similarity search determines."""

    certain: np.ndarray
    likely: np.ndarray
    is_augmented: bool


def find_equal_key_pairs(row_keys: Sequence[Hashable]) -> np.ndarray:
    """Return pairs `[pairs, 2]` of the first row with each key and each later one. An empty key matches nothing."""
    first_row_by_key: dict[Hashable, int] = {}
    pairs = [(first_row_by_key.setdefault(key, row), row) for row, key in enumerate(row_keys) if key]
    return np.array([pair for pair in pairs if pair[0] != pair[1]], int).reshape(-1, 2)


def find_connected_components(row_count: int, *edge_arrays: np.ndarray) -> np.ndarray:
    """Return for each row the first row of its connected component. Each of `edge_arrays` is `[edges, 2]`."""
    from scipy import sparse

    edges = np.concatenate(edge_arrays)
    graph = sparse.coo_array((np.ones(len(edges)), edges.T), (row_count, row_count))
    _, component_indices = sparse.csgraph.connected_components(graph, directed=False)
    _, first_rows = np.unique(component_indices, return_index=True)
    return np.asarray(first_rows[component_indices])


def assign_unit_ids(data: PreparedDataset, pairs: DuplicatePairs) -> np.ndarray:
    """Return for each row of `data` the first row of its unit, given the duplicate `pairs`."""
    return find_connected_components(len(data.images), find_equal_key_pairs(data.groups), pairs.exact, pairs.certain)


def find_duplicates(data: PreparedDataset) -> DuplicatePairs:
    """Return the duplicates in `data`. The search is repeated with `thorough=True` if it detects augmentation."""
    pairs = run_duplicate_search(data, thorough=data.traits.augmented)
    return run_duplicate_search(data, thorough=True) if pairs.is_augmented else pairs


def run_duplicate_search(data: PreparedDataset, *, thorough: bool) -> DuplicatePairs:
    """Run one cached search for duplicates. A `thorough` one suits augmented data, and takes about 30 times as long."""
    exact_pairs = find_equal_key_pairs(data.columns["digest"])
    if min(data.originals.shape[2:]) < MIN_IMAGE_WIDTH:
        return DuplicatePairs(exact_pairs, exact_pairs[:0], exact_pairs[:0])
    is_augmented = thorough or data.traits.augmented

    def write_near_duplicates(directory: Path) -> None:
        if thorough:
            progress.say("Many images are rotated or rescaled duplicates; extending the search to those transforms.")
        distinct_rows = np.setdiff1d(np.arange(len(data.images)), exact_pairs[:, 1])
        find_near_duplicates = _find_near_duplicate_volumes if data.traits.volume else _find_near_duplicate_images
        matches = find_near_duplicates(data.originals, data.originals_window, distinct_rows, is_augmented, thorough)
        np.savez(directory / "near.npz", **matches._asdict())

    key = keys.make_stage_key(
        "copies", data.fingerprint, data.input_digest, data.originals.shape, is_augmented, thorough
    )
    with (
        cache.get_or_create_entry("data", key, write_near_duplicates) as directory,
        np.load(directory / "near.npz") as arrays,
    ):
        return DuplicatePairs(exact_pairs, arrays["certain"], arrays["likely"], bool(arrays["is_augmented"]))


def _find_gap_threshold(correlations: np.ndarray) -> float | None:
    """Return the lowest threshold with many `correlations` above it and a gap below it, or None if there is none."""
    for threshold in _GAP_THRESHOLDS:
        gap_start = threshold - _GAP_WIDTH
        above_count = (correlations >= threshold).sum()
        gap_count = ((correlations >= gap_start) & (correlations < threshold)).sum()
        if (
            above_count >= _MIN_COUNT_ABOVE_GAP
            and gap_count <= _MAX_GAP_COUNT_RATIO * above_count
            and np.mean(correlations < gap_start) >= _MIN_FRACTION_BELOW_GAP
        ):
            return float(threshold)
    return None


def _classify_pairs(pairs: np.ndarray, correlations: np.ndarray, row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the masks of the `pairs` that are certain duplicates, and of those that are at least likely.

    A duplicate must correlate far better than the other neighbours of its two images. If most neighbours correlate
    well, or more than `MAX_DUPLICATE_COUNT` do, the images share a background such as graph paper or a frame.
    """
    high_mask = correlations >= CERTAIN_CORRELATION
    low_mask = correlations < CERTAIN_CORRELATION
    clusters = find_connected_components(row_count, pairs[high_mask])
    cluster_sizes = np.bincount(clusters)[clusters]
    shared_background_mask = (cluster_sizes > MAX_DUPLICATE_COUNT)[pairs].any(1)
    shared_background_mask |= bool(
        low_mask.any() and np.median(correlations[low_mask]) > _SHARED_BACKGROUND_CORRELATION
    )

    # A row's baseline is its mean correlation with the neighbours that are presumably not its duplicates.
    baseline_mask = low_mask | shared_background_mask
    baseline_rows = pairs[baseline_mask].ravel()
    correlation_sums = np.bincount(baseline_rows, correlations[baseline_mask].repeat(2), row_count)
    baselines = correlation_sums / np.bincount(baseline_rows, minlength=row_count).clip(min=1)
    relative_distances = (1 - correlations) / np.maximum(1 - baselines[pairs].max(1), 1e-6)

    certain_mask = np.where(
        shared_background_mask,
        correlations >= CERTAIN_CORRELATION_IF_SHARED_BACKGROUND,
        high_mask & (relative_distances < _MAX_CERTAIN_RELATIVE_DISTANCE),
    )
    likely_mask = (correlations >= LIKELY_CORRELATION) & (relative_distances < _MAX_LIKELY_RELATIVE_DISTANCE)
    return certain_mask, likely_mask


def _find_near_duplicate_images(
    images: np.ndarray, window: Range, rows: np.ndarray, is_augmented: bool, thorough: bool
) -> _NearDuplicates:
    """Return the near duplicates among `images[rows]`. `is_augmented` is also inferred from the correlations."""
    from uqbench.data.audit.similarity import find_similar_pairs

    pairs, correlations = find_similar_pairs(images, window, rows, thorough=thorough)
    threshold = _find_gap_threshold(correlations)
    if threshold and not is_augmented:
        inexact_fraction = np.mean(correlations[correlations >= threshold] < CERTAIN_CORRELATION)
        is_augmented = bool(inexact_fraction > _MIN_AUGMENTED_FRACTION)
    if is_augmented:
        certain_mask = correlations >= (threshold or CERTAIN_CORRELATION_IF_AUGMENTED)
        likely_mask = certain_mask
    else:
        certain_mask, likely_mask = _classify_pairs(pairs, correlations, len(images))
        certain_mask |= correlations >= (threshold or np.inf)
    return _NearDuplicates(pairs[certain_mask], pairs[likely_mask & ~certain_mask], is_augmented)


def _find_near_duplicate_volumes(
    thumbnails: np.ndarray, window: Range, rows: np.ndarray, is_augmented: bool, thorough: bool
) -> _NearDuplicates:
    """Return the near duplicates among `thumbnails[rows]`, which have three planes each.

    Any plane may match any other, so that axes may be swapped. Two planes must match, since one can match by chance.
    """
    planes = thumbnails.reshape(-1, 1, *thumbnails.shape[2:])
    plane_rows = (_PLANE_COUNT * rows[:, None] + np.arange(_PLANE_COUNT)).ravel()
    matches = _find_near_duplicate_images(planes, window, plane_rows, is_augmented, thorough)
    plane_pairs_by_volumes: dict[tuple[int, int], list[tuple[int, int]]] = collections.defaultdict(list)
    for first, second in np.concatenate([matches.certain, matches.likely]).tolist():
        if first // _PLANE_COUNT != second // _PLANE_COUNT:
            plane_pairs_by_volumes[first // _PLANE_COUNT, second // _PLANE_COUNT].append((first, second))
    volume_pairs = {
        volume_pair
        for volume_pair, plane_pairs in plane_pairs_by_volumes.items()
        if all(len(set(matched_planes)) > 1 for matched_planes in zip(*plane_pairs, strict=True))
    }
    certain_pairs = {(first, second) for first, second in (matches.certain // _PLANE_COUNT).tolist()}
    return _NearDuplicates(
        certain=np.array(sorted(volume_pairs & certain_pairs), int).reshape(-1, 2),
        likely=np.array(sorted(volume_pairs - certain_pairs), int).reshape(-1, 2),
        is_augmented=matches.is_augmented,
    )
