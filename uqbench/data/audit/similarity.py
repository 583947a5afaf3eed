"""Finds near duplicates: one image compressed, resized, flipped, rotated or zoomed about its centre.

Each image's fine detail is sampled on rings whose radii grow geometrically (a log-polar grid). A rotation then shifts
the samples along the rings, a flip reverses them, and a zoom shifts them from ring to ring, so one Fourier transform
scores every alignment at once. Only nearest neighbours by global descriptors are scored, so the cost is nearly linear.
"""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np
from scipy import fft, ndimage, sparse

from uqbench.data.contract import apply_window
from uqbench.io.intensity import Range
from uqbench.util import progress

RESIZED_WIDTH = 64
RING_COUNT = 24
ANGLE_COUNT = 96
RADIUS_RANGE = (0.25, 0.95)
"""The radii of the innermost and outermost rings, as fractions of half the width."""
MAX_RING_SHIFT = 8
"""The largest zoom, in rings. It is a factor of about 1.6."""
ASPECT_RATIOS = (1.0, 1.08, 1.18, 1.3, 1.45, 1.62)
"""Augmentation tools that rotate and crop often make a duplicate taller than its source."""
HARMONICS = slice(3, 35)
"""The lowest are dropped: they encode a round or oval outline, which unrelated images have in common."""
NEIGHBOUR_COUNT = 8
_ROW_CHUNK_SIZE = 512
_PAIR_CHUNK_SIZE = 64
_MAX_CHUNK_PIXELS = 1 << 23
_INT8_SCALE = 127
_THOROUGH_NEIGHBOUR_FACTOR = 6
_CONTRAST_EPSILON = 0.002
_DISC_RADIUS = 0.85
"""The radius of the central disc, as a fraction of half the width."""
_MAX_DISC_SAMPLE_SIZE = 2048
_COLOUR_WEIGHT = 4
_QUANTILE_BIN_COUNT = 12
_POINTS_PER_CELL = 1000
_MAX_EXHAUSTIVE_CELL_COUNT = 6
"""With this many Voronoi cells or fewer, all points are compared with each other."""
_POINT_CHUNK_SIZE = 4096


class _SamplingMatrices(NamedTuple):
    """Linear operators that resize an image's two axes, blur one axis, and interpolate it on the rings."""

    resize_rows: np.ndarray
    resize_columns: np.ndarray
    blur: np.ndarray
    sample_rings: sparse.csr_array


def find_similar_pairs(
    images: np.ndarray, window: Range, rows: np.ndarray, *, thorough: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs `[pairs, 2]` of `rows` whose images are nearest neighbours, and each pair's correlation.

    `images` is `[cases, channels, height, width]`, with intensities in `window`. Memory is linear in `len(rows)`.
    `thorough` compares more neighbours, and at all `ASPECT_RATIOS`, which costs about 30 times as much.
    """
    aspect_ratios = ASPECT_RATIOS if thorough else ASPECT_RATIOS[:1]
    harmonic_count = HARMONICS.stop - HARMONICS.start
    quantized_spectra = np.empty((len(aspect_ratios), len(rows), RING_COUNT, 2 * harmonic_count), np.int8)
    intensity_descriptors = []
    spectral_descriptors = []
    chunk_size = max(1, min(_ROW_CHUNK_SIZE, _MAX_CHUNK_PIXELS // images[0].size))
    with progress.bar("Computing image descriptors", math.ceil(len(rows) / chunk_size)) as advance:
        for start in range(0, len(rows), chunk_size):
            chunk_rows = rows[start : start + chunk_size]
            chunk = apply_window(images[chunk_rows], window)
            spectra = np.ascontiguousarray([_compute_ring_spectra(chunk, ratio) for ratio in aspect_ratios])
            quantized_spectra[:, start : start + chunk_size] = (spectra.view(np.float32) * _INT8_SCALE).round()
            intensity_descriptors.append(_compute_intensity_descriptors(chunk))
            spectral_descriptors.append(_compute_spectral_descriptors(spectra[0]))
            advance()

    intensity_neighbour_count = NEIGHBOUR_COUNT * (_THOROUGH_NEIGHBOUR_FACTOR if thorough else 1)
    intensity_pairs = _find_neighbours(np.concatenate(intensity_descriptors), intensity_neighbour_count)
    spectral_pairs = _find_neighbours(np.concatenate(spectral_descriptors), NEIGHBOUR_COUNT)
    pairs = np.concatenate([intensity_pairs, spectral_pairs])
    # Encoding each unordered pair as one integer removes repeats.
    pair_codes = np.unique(pairs.min(1) * len(rows) + pairs.max(1))
    pairs = np.stack(np.divmod(pair_codes, len(rows)), axis=1)
    return rows[pairs], _correlate_pairs(quantized_spectra, pairs)


def _build_resize_matrix(input_length: int) -> np.ndarray:
    """Return the Gaussian weights `[RESIZED_WIDTH, input_length]` that resize one axis."""
    centres = (np.arange(RESIZED_WIDTH) + 0.5) * input_length / RESIZED_WIDTH - 0.5
    sigma = max(0.55, 0.7 * input_length / RESIZED_WIDTH)
    weights = np.exp(-0.5 * ((np.arange(input_length) - centres[:, None]) / sigma) ** 2)
    return np.asarray(weights / weights.sum(1, keepdims=True), np.float32)


def _build_ring_matrix(aspect_ratio: float) -> sparse.csr_array:
    """Return the bilinear weights that sample a flattened image on rings `aspect_ratio` times as tall as wide."""
    radii = np.geomspace(*RADIUS_RANGE, RING_COUNT)[:, None] * RESIZED_WIDTH / 2
    angles = np.arange(ANGLE_COUNT) * 2 * np.pi / ANGLE_COUNT
    centre = (RESIZED_WIDTH - 1) / 2
    y = (centre + radii * np.sin(angles)).ravel()
    x = (centre + radii * (np.cos(angles) / aspect_ratio)).ravel()
    matrix = sparse.csr_array((RING_COUNT * ANGLE_COUNT, RESIZED_WIDTH**2), dtype=np.float32)
    for row_offset, column_offset in itertools.product((0, 1), repeat=2):
        rows = np.floor(y) + row_offset
        columns = np.floor(x) + column_offset
        weights = ((1 - abs(y - rows)) * (1 - abs(x - columns))).astype(np.float32)
        pixel_indices = (rows * RESIZED_WIDTH + columns).astype(int)
        matrix += sparse.csr_array((weights, (np.arange(len(y)), pixel_indices)), matrix.shape)
    return matrix


@functools.cache
def _build_sampling_matrices(height: int, width: int, aspect_ratio: float) -> _SamplingMatrices:
    return _SamplingMatrices(
        resize_rows=_build_resize_matrix(height),
        resize_columns=_build_resize_matrix(width),
        blur=ndimage.gaussian_filter1d(np.eye(RESIZED_WIDTH, dtype=np.float32), sigma=2, axis=0),
        sample_rings=_build_ring_matrix(aspect_ratio),
    )


def _compute_ring_spectra(images: np.ndarray, aspect_ratio: float) -> np.ndarray:
    """Return the spectra `[cases, rings, harmonics]` of the fine detail of `images`, with each ring's norm at most 1.

    `images` is `[cases, channels, height, width]`, from 0 to 1.
    """
    resize_rows, resize_columns, blur, sample_rings = _build_sampling_matrices(*images.shape[2:], aspect_ratio)
    grey = resize_rows @ images.mean(1) @ resize_columns.T
    detail = grey - blur @ grey @ blur.T
    # Without local contrast normalization, a few strong edges would dominate the correlation.
    detail /= np.sqrt(blur @ np.square(detail) @ blur.T) + _CONTRAST_EPSILON
    polar = (sample_rings @ detail.reshape(len(images), -1).T).T.reshape(-1, RING_COUNT, ANGLE_COUNT)
    spectra = fft.rfft(polar)[..., HARMONICS]
    return np.asarray(spectra / np.maximum(np.linalg.norm(spectra, axis=2, keepdims=True), 1.0))


def _compute_intensity_descriptors(images: np.ndarray) -> np.ndarray:
    """Return rotation-invariant features `[cases, features]`: quantiles of grey level and colour in a central disc."""
    height, width = images.shape[2:]
    y, x = np.ogrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j]
    disc_indices = np.flatnonzero(np.hypot(y, x) < _DISC_RADIUS)
    sample_indices = disc_indices[:: math.ceil(len(disc_indices) / _MAX_DISC_SAMPLE_SIZE)]
    pixels = images.reshape(*images.shape[:2], -1)[:, :, sample_indices]
    grey = pixels.mean(1, keepdims=True)
    channels = np.concatenate([grey, _COLOUR_WEIGHT * (pixels - grey)[:, :2]], axis=1) if pixels.shape[1] > 1 else grey
    quantile_bins = np.array_split(np.sort(channels), min(_QUANTILE_BIN_COUNT, channels.shape[2]), axis=2)
    return np.stack([values.mean(2) for values in quantile_bins], axis=2).reshape(len(images), -1)


def _compute_spectral_descriptors(spectra: np.ndarray) -> np.ndarray:
    """Return rotation-invariant features `[cases, features]`: each harmonic's amplitude in four bands of rings."""
    power = np.square(np.abs(spectra)).reshape(len(spectra), 4, RING_COUNT // 4, -1)
    return np.asarray(np.sqrt(power.mean(2))).reshape(len(spectra), -1)


def _find_nearest_voronoi_cells(points: np.ndarray, half_squared_norms: np.ndarray) -> np.ndarray:
    """Return the three nearest Voronoi cells `[points, 3]` of each point, or a single cell if there are few points."""
    centre_indices = np.random.default_rng(0).permutation(len(points))[: max(1, len(points) // _POINTS_PER_CELL)]
    if len(centre_indices) <= _MAX_EXHAUSTIVE_CELL_COUNT:
        return np.zeros((len(points), 1), int)
    nearest_cells = []
    for start in range(0, len(points), _POINT_CHUNK_SIZE):
        chunk = points[start : start + _POINT_CHUNK_SIZE]
        distances = half_squared_norms[centre_indices] - chunk @ points[centre_indices].T
        nearest_cells.append(np.argsort(distances, axis=1)[:, :3])
    return np.concatenate(nearest_cells)


def _find_neighbours(points: np.ndarray, neighbour_count: int) -> np.ndarray:
    """Return index pairs `[pairs, 2]` of each of `points` and its `neighbour_count` approximate nearest neighbours.

    A point is compared only with the members of its three nearest cells.
    """
    points = points - points.mean(0)
    # For one query q, |p|^2 / 2 - q.p ranks the points p as their Euclidean distance does.
    half_squared_norms = np.square(points).sum(1) / 2
    cells = _find_nearest_voronoi_cells(points, half_squared_norms)
    best_indices = np.full((len(points), neighbour_count), -1)
    best_distances = np.full(best_indices.shape, np.inf, np.float32)

    def update_neighbours(queries: np.ndarray, candidates: np.ndarray) -> None:
        candidate_distances = half_squared_norms[candidates] - points[queries] @ points[candidates].T
        distances = np.hstack([best_distances[queries], candidate_distances])
        distances[:, neighbour_count:][queries[:, None] == candidates] = np.inf
        nearest = np.argpartition(distances, neighbour_count - 1, axis=1)[:, :neighbour_count]
        previous_indices = np.take_along_axis(best_indices[queries], np.minimum(nearest, neighbour_count - 1), 1)
        candidate_offsets = np.maximum(nearest - neighbour_count, 0)
        new_indices = candidates[candidate_offsets]
        best_indices[queries] = np.where(nearest < neighbour_count, previous_indices, new_indices)
        best_distances[queries] = np.take_along_axis(distances, nearest, 1)

    for probed_cells in cells.T:
        for cell in np.unique(probed_cells):
            member_indices = np.flatnonzero(cells[:, 0] == cell)
            if not len(member_indices):
                continue
            query_indices = np.flatnonzero(probed_cells == cell)
            for chunk in np.array_split(query_indices, math.ceil(len(query_indices) / _ROW_CHUNK_SIZE)):
                update_neighbours(chunk, member_indices)
    finite_mask = np.isfinite(best_distances)
    return np.stack([np.nonzero(finite_mask)[0], best_indices[finite_mask]], axis=1)


@functools.cache
def _build_inverse_transforms(padded_ring_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the inverse Fourier matrices across the rings, for each zoom, and along the rings, for each rotation."""
    ring_shifts = np.arange(-MAX_RING_SHIFT, MAX_RING_SHIFT + 1)
    radial_phases = 2j * np.pi * np.outer(ring_shifts, np.arange(padded_ring_count)) / padded_ring_count
    radial_matrix = np.exp(radial_phases) / padded_ring_count
    radial_matrix = (radial_matrix / (RING_COUNT - abs(ring_shifts))[:, None]).astype(np.complex64)
    angular_phases = np.outer(np.arange(ANGLE_COUNT)[HARMONICS], np.arange(2 * ANGLE_COUNT)) * np.pi / ANGLE_COUNT
    angular_matrix = np.stack([np.cos(angular_phases), -np.sin(angular_phases)], axis=1)
    return radial_matrix, angular_matrix.reshape(-1, 2 * ANGLE_COUNT).astype(np.float32)


def _compute_max_correlations(first_spectra: np.ndarray, second_spectra: np.ndarray) -> np.ndarray:
    """Return each pair's highest correlation over rotations, flips and zooms.

    Both arrays are `[pairs, padded rings, harmonics]`, and are Fourier-transformed across the rings too.
    """
    radial_matrix, angular_matrix = _build_inverse_transforms(first_spectra.shape[1])
    flipped_spectra = np.roll(second_spectra[:, ::-1], 1, axis=1)
    max_correlations = np.zeros(len(first_spectra), np.float32)
    for other_spectra in (second_spectra.conj(), flipped_spectra):
        spectra_by_zoom = (radial_matrix @ (first_spectra * other_spectra)).view(np.float32)
        correlations = spectra_by_zoom.reshape(-1, len(angular_matrix)) @ angular_matrix
        max_correlations = np.maximum(max_correlations, correlations.reshape(len(first_spectra), -1).max(1))
    return max_correlations


def _correlate_pairs(quantized_spectra: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return the highest correlation of each of `pairs`, with either image at any aspect ratio.

    `quantized_spectra` is int8 `[aspect ratios, cases, rings, 2 * harmonics]`, with real and imaginary parts in turn.
    """

    def transform_across_rings(indices: np.ndarray) -> np.ndarray:
        spectra = (quantized_spectra[:, indices] / np.float32(_INT8_SCALE)).view(np.complex64)
        return np.asarray(fft.fft(spectra, RING_COUNT + MAX_RING_SHIFT, axis=2))

    correlations = np.empty(len(pairs), np.float32)
    with progress.bar("Comparing similar images", math.ceil(len(pairs) / _PAIR_CHUNK_SIZE)) as advance:
        for start in range(0, len(pairs), _PAIR_CHUNK_SIZE):
            chunk = slice(start, start + _PAIR_CHUNK_SIZE)
            first, second = map(transform_across_rings, pairs[chunk].T)
            candidates = [_compute_max_correlations(stretched, second[0]) for stretched in first]
            candidates += [_compute_max_correlations(first[0], stretched) for stretched in second[1:]]
            correlations[chunk] = np.max(candidates, axis=0)
            advance()
    return correlations
