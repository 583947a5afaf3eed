"""The shape of a network's input, and its geometric augmentation."""

import abc
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

RESAMPLING = "bicubic"
"""The interpolation mode that resamples stored images for a network."""


@dataclass(frozen=True)
class Augmentation:
    """The random geometric transforms that preserve an image's label. The defaults suit any medical image.

    degrees: the maximum rotation; for a volume, about its head-to-foot axis.
    scale: the maximum zoom, by a factor of `1 + scale` in or out.
    shift: the maximum translation, as a fraction of the edge length.
    flip_horizontal: whether left and right may be swapped.
    flip_vertical: whether top and bottom may be swapped; for a volume, front and back.
    tilt: for a volume, the maximum rotation in degrees about its other two axes.
    flip_depth: for a volume, whether head and foot may be swapped.
    swap_axes: for a volume, whether its three axes may be permuted.
    """

    degrees: float = 5.0
    scale: float = 0.05
    shift: float = 0.04
    flip_horizontal: bool = False
    flip_vertical: bool = False
    tilt: float = 0.0
    flip_depth: bool = False
    swap_axes: bool = False


@dataclass(frozen=True)
class Geometry(abc.ABC):
    """The shape of one case's input: `channels` of a square or a cube with the edge length `size`.

    All that depends on the number of axes belongs to a subclass, and is never inferred from an array's shape.
    """

    channels: int
    size: int

    name: ClassVar[str]
    """Its name in a declaration's `geometries`."""
    axis_count: ClassVar[int] = 2
    volume: ClassVar[bool] = False
    has_pixels: ClassVar[bool] = True
    """Whether the values are intensities, which can be windowed, shifted and shown."""
    interpolation: ClassVar[str] = "bilinear"
    """The linear `mode` of `torch.nn.functional.interpolate`."""
    preview_panel_count: ClassVar[int] = 1

    @property
    def shape(self) -> tuple[int, ...]:
        """The spatial axes of one case."""
        return (self.size,) * self.axis_count

    @property
    def pixels(self) -> int:
        """The number of pixels or voxels in one channel."""
        return math.prod(self.shape)

    def get_batch_shape(self, case_count: int) -> tuple[int, ...]:
        """Return the shape of a batch of `case_count` cases."""
        return case_count, self.channels, *self.shape

    def describe(self) -> str:
        """Return a noun phrase for this geometry in messages, such as "images" or "30 features"."""
        return f"{self.name}s"

    def draw_warps(self, augmentation: Augmentation, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return random affine maps `[count, axis_count + 1, axis_count + 1]` of coordinates from -1 to 1."""
        axis_count = self.axis_count
        rotations = _make_rotations(rng.uniform(-augmentation.degrees, augmentation.degrees, count), axis_count, 0, 1)
        scales = np.exp(rng.uniform(-1, 1, count) * math.log1p(augmentation.scale))
        may_flip = [augmentation.flip_horizontal, augmentation.flip_vertical, augmentation.flip_depth][:axis_count]
        flip_mask = (rng.random((count, axis_count)) < 0.5) & may_flip
        rotations = self._rotate_out_of_plane(rotations, augmentation, rng)
        matrices = np.tile(np.eye(axis_count + 1), (count, 1, 1))
        matrices[:, :-1, :-1] = rotations * scales[:, None, None] * np.where(flip_mask, -1, 1)[:, None, :]
        matrices[:, :-1, -1] = 2 * rng.uniform(-augmentation.shift, augmentation.shift, (count, axis_count))
        return matrices

    def flatten_to_planes(self, values: np.ndarray, center: Sequence[int] | None = None) -> np.ndarray:
        """Return `values`, whose last axes are `shape`, as 2D images through the index `center`."""
        return values

    def render_preview(self, batch: np.ndarray) -> np.ndarray:
        """Return RGB images `[cases, height, width, 3]` of `batch`. Two channels, such as CT and PET, are overlaid."""
        batch = self.flatten_to_planes(batch)
        if self.channels == 2:
            return np.stack([batch.max(1), batch[:, 0], batch[:, 0]], -1)
        return np.moveaxis(batch[:, [0, 1, 2] if self.channels > 2 else [0, 0, 0]], 1, -1)

    def _rotate_out_of_plane(
        self, rotations: np.ndarray, augmentation: Augmentation, rng: np.random.Generator
    ) -> np.ndarray:
        return rotations


@dataclass(frozen=True)
class ImageGeometry(Geometry):
    """A square image."""

    name = "image"


@dataclass(frozen=True)
class VectorGeometry(Geometry):
    """A vector of `channels` features, which is stored as an image of one pixel."""

    size: int = 1

    name = "vector"
    has_pixels = False

    def describe(self) -> str:
        return f"{self.channels} features"


@dataclass(frozen=True)
class VolumeGeometry(Geometry):
    """A cube whose axes run from foot to head, from front to back, and from the patient's right to left."""

    name = "volume"
    axis_count = 3
    volume = True
    interpolation = "trilinear"
    preview_panel_count = 3

    def flatten_to_planes(self, values: np.ndarray, center: Sequence[int] | None = None) -> np.ndarray:
        """Return the axial, coronal and sagittal planes through `center`, side by side."""
        return np.concatenate(extract_orthogonal_planes(values, center), -1)

    def _rotate_out_of_plane(
        self, rotations: np.ndarray, augmentation: Augmentation, rng: np.random.Generator
    ) -> np.ndarray:
        count = len(rotations)
        for axis in (0, 1):
            rotations = rotations @ _make_rotations(
                rng.uniform(-augmentation.tilt, augmentation.tilt, count), 3, axis, 2
            )
        if augmentation.swap_axes:
            rotations = rotations @ np.eye(3)[rng.random((count, 3)).argsort()]
        return rotations


def make_geometry(channels: int, size: int, volume: bool = False) -> Geometry:
    """Return the geometry that the public fields with these names declare. A `size` of 1 declares features."""
    if volume:
        return VolumeGeometry(channels, size)
    return VectorGeometry(channels) if size == 1 else ImageGeometry(channels, size)


def _make_rotations(degrees: np.ndarray, axis_count: int, first_axis: int, second_axis: int) -> np.ndarray:
    """Return a matrix for each of `degrees`, which rotates in the plane of two axes."""
    angles = np.radians(degrees)
    rotations = np.tile(np.eye(axis_count), (len(degrees), 1, 1))
    rotations[:, first_axis, first_axis] = np.cos(angles)
    rotations[:, second_axis, second_axis] = np.cos(angles)
    rotations[:, first_axis, second_axis] = -np.sin(angles)
    rotations[:, second_axis, first_axis] = np.sin(angles)
    return rotations


def extract_orthogonal_planes(volumes: np.ndarray, center: Sequence[int] | None = None) -> list[np.ndarray]:
    """Return the axial, coronal and sagittal planes of the last three axes of `volumes`, with the head up.

    center: the index of the voxel that they share; by default the middle one.
    """
    z, y, x = [length // 2 for length in volumes.shape[-3:]] if center is None else center
    return [volumes[..., z, :, :], volumes[..., ::-1, y, :], volumes[..., ::-1, :, x]]


@dataclass(frozen=True)
class Task:
    """The inputs and outputs that a model is built for.

    channels: the number of input channels.
    classes: the number of output logits. With several `findings` each has two, for absent and then for present.
    size: the edge length of the input.
    blank: trained weights are about to be loaded, so do not download pretrained ones.
    names: the names of the classes, or of the findings, in order.
    member: the network's index in its ensemble.
    format: the storage format of the run. In format 1 a backbone may ignore an image's border.
    volume: the inputs are cubes `[cases, channels, size, size, size]`.
    findings: each case may have several findings.
    """

    channels: int
    classes: int
    size: int
    blank: bool = False
    names: tuple[str, ...] = field(default=(), compare=False)
    member: int = field(default=0, compare=False)
    format: int | None = None
    volume: bool = False
    findings: bool = False

    @property
    def geometry(self) -> Geometry:
        """The shape of one case's input."""
        return make_geometry(self.channels, self.size, self.volume)

    @property
    def outcomes(self) -> tuple[int, ...]:
        """The shape of one case's probabilities: `[classes]`, or `[findings, 2]`."""
        return (self.classes // 2, 2) if self.findings else (self.classes,)
