"""Synthetic nodules. Size, spiculation and calcification determine a probability, from which the label is drawn."""

import math
from dataclasses import dataclass

import numpy as np

from uqbench.data import Augmentation, Case, Dataset
from uqbench_plugins.datasets import PhantomOptions

WIDTH = 40
LUNG_HU = -850.0
TISSUE_HU = 30.0
CALCIUM_HU = 700.0
_Y, _X = np.mgrid[:WIDTH, :WIDTH] - (WIDTH - 1) / 2


@dataclass(frozen=True)
class Nodule:
    """The parameters of a nodule: `radius` in pixels, `spiculation` from 0 to 1, `noise_std` in Hounsfield units."""

    radius: float
    spiculation: float
    is_calcified: bool
    noise_std: float

    @property
    def malignancy_probability(self) -> float:
        """The true probability of malignancy. It depends only on what is visible in the image."""
        logit = 4.5 * math.log(self.radius / 6) + 3 * (self.spiculation - 0.4) - 3 * self.is_calcified
        return round(1 / (1 + math.exp(-logit)), 9)


def load_volumes(options: PhantomOptions, source: None) -> Dataset:
    """Generate the phantom as volumes."""
    return load_dataset(options, source, volume=True)


def load_dataset(options: PhantomOptions, source: None, *, volume: bool = False) -> Dataset:
    """Generate one to five nodules for each patient: as volumes if `volume`, otherwise as images."""
    rng = np.random.default_rng(options.seed)
    cases = []
    nodules = []
    for patient_index in range(options.patients):
        patient_id = f"phantom-{patient_index:05}"
        log_radius_offset = rng.normal(0, 0.2)
        scanner = "smooth" if rng.random() < 0.6 else "sharp"
        noise_std = 20.0 if scanner == "smooth" else 55.0
        for nodule_index in range(rng.integers(1, 6)):
            radius = float(np.clip(5.5 * math.exp(log_radius_offset + rng.normal(0, 0.35)), 2, 12))
            nodule = Nodule(radius, rng.beta(1, 1.5), bool(rng.random() < 0.12), noise_std)
            probability = nodule.malignancy_probability
            label = "malignant" if rng.random() < probability else "benign"
            case_id = f"{patient_id}-n{nodule_index}"
            truth = (1 - probability, probability)
            cases.append(Case(case_id, label, patient_id, view=0.9, truth=truth, meta={"scanner": scanner}))
            nodules.append(nodule)
    render = _render_volume if volume else _render_image
    return Dataset(
        cases=cases,
        images=(render(nodule, rng) for nodule in nodules),
        classes=("benign", "malignant"),
        size=32,
        window=(-1000, 400),
        augmentation=Augmentation(
            degrees=180, scale=0, flip_horizontal=True, flip_vertical=True, flip_depth=True, swap_axes=True
        ),
        volume=volume,
        synthetic=True,
        notes=("These images are synthetic. The scores test the tools, and say nothing about real patients.",),
    )


def _compute_coverage(depth: np.ndarray) -> np.ndarray:
    """Return the fraction of each pixel that a shape covers, from its signed `depth` inside the edge, in pixels."""
    return np.asarray((1 + np.tanh(depth / 0.8)) / 2)


def _render_image(nodule: Nodule, rng: np.random.Generator) -> np.ndarray:
    """Render one crop in Hounsfield units: lung, vessels, the nodule, and scanner noise."""
    image = np.full(_X.shape, LUNG_HU)
    for _ in range(rng.integers(1, 4)):
        angle = rng.uniform(0, np.pi)
        offset = rng.uniform(-18, 18)
        vessel_distance = np.abs(_X * np.cos(angle) + _Y * np.sin(angle) - offset)
        image = np.maximum(image, LUNG_HU + 600 * _compute_coverage(rng.uniform(0.2, 0.9) - vessel_distance))
    y = _Y - rng.uniform(-1, 1)
    x = _X - rng.uniform(-1, 1)
    distance = np.hypot(y, x)
    direction = np.arctan2(y, x) + rng.uniform(0, 2 * np.pi)
    spikes = np.maximum(np.cos(rng.integers(5, 9) * direction), 0) ** 3
    radius_scale = 1 + 0.08 * np.cos(2 * direction)
    return _add_nodule_and_noise(image, nodule, distance, radius_scale, spikes, rng)


def _render_volume(nodule: Nodule, rng: np.random.Generator) -> np.ndarray:
    """Render one cube like `_render_image`, with vessels and spikes in random 3D directions."""
    points = np.stack(np.broadcast_arrays(_X[0][:, None, None], _Y, _X), -1).astype(np.float32)
    image = np.full(points.shape[:3], LUNG_HU, np.float32)
    squared_norms = np.square(points).sum(-1)
    for axis in _sample_unit_vectors(int(rng.integers(2, 6)), rng):
        offset = np.cross(axis, rng.uniform(-14, 14, 3)).astype(np.float32)
        squared_distance = squared_norms - 2 * points @ offset + offset @ offset - np.square(points @ axis)
        vessel_distance = np.sqrt(np.abs(squared_distance))
        image = np.maximum(image, LUNG_HU + 600 * _compute_coverage(rng.uniform(0.5, 1.3) - vessel_distance))
    points -= rng.uniform(-1, 1, 3).astype(np.float32)
    distance = np.sqrt(np.einsum("...k,...k->...", points, points))
    spike_directions = _sample_unit_vectors(int(rng.integers(14, 24)), rng)
    cosines = spike_directions @ (points / distance[..., None]).reshape(-1, 3).T
    spikes = np.exp(40 * (cosines.max(0).clip(0) - 1)).reshape(distance.shape)
    radius_scale = 0.95 + 0.16 * np.square(cosines[0]).reshape(distance.shape)
    return _add_nodule_and_noise(image, nodule, distance, radius_scale, spikes, rng)


def _sample_unit_vectors(count: int, rng: np.random.Generator) -> np.ndarray:
    vectors = rng.normal(size=(count, 3))
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True), np.float32)


def _add_nodule_and_noise(
    image: np.ndarray,
    nodule: Nodule,
    distance: np.ndarray,
    radius_scale: np.ndarray,
    spikes: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Draw `nodule` into `image` in place, and return it with noise, as int16.

    The other arrays have the shape of `image`. `distance` is from the nodule's centre, in pixels. `radius_scale`
    makes the nodule oval, and `spikes`, from 0 to 1, is the relative length of the spike in each pixel's direction.
    """
    edge_distance = nodule.radius * radius_scale + 5 * nodule.spiculation * spikes
    image += (TISSUE_HU - image) * _compute_coverage(edge_distance - distance)
    if nodule.is_calcified:
        image += (CALCIUM_HU - image) * _compute_coverage(0.5 * nodule.radius - distance)
    return np.asarray(np.round(image + rng.normal(0, nodule.noise_std, image.shape)), np.int16)
