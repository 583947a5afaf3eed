"""Random rotations, flips, zooms, elastic deformations and pasted lesions."""

import functools

import torch
from torch import Tensor
from torch.nn import functional as F

from uqbench.nn import Labelled, Task, Transform, resample
from uqbench_plugins.augment import ElasticOptions, FlipOptions, LesionOptions, ScaleOptions

ROTATION_DEGREES = (0, 30, 60, 90, 120)
_BLEND_WIDTH = 0.15
"""The width over which a pasted lesion fades out, as a fraction of half the image width."""
MAX_DONOR_COUNT = 256


def _warp_images(images: Tensor, matrices: Tensor, displacements: Tensor | float = 0.0) -> Tensor:
    """Resample `images` on a grid transformed by `matrices`, `[cases, axes, axes]`, and moved by `displacements`.

    Grid coordinates run from -1 to 1.
    """
    grid = F.affine_grid(F.pad(matrices, (0, 1)), list(images.shape), align_corners=False)
    return resample(images, grid + displacements)


def _make_identity_matrices(images: Tensor) -> Tensor:
    """Return one identity matrix over the spatial axes for each image."""
    return torch.eye(images.ndim - 2, device=images.device).repeat(len(images), 1, 1)


def _draw_case_mask(images: Tensor, probability: float) -> Tensor:
    """Select each image with `probability`, and return a boolean mask that broadcasts against `images`."""
    return torch.rand(len(images), *[1] * (images.ndim - 1), device=images.device) < probability


class Rotate(Transform):
    """Rotate each image in its plane by a random one of `ROTATION_DEGREES`."""

    def __call__(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        angle_indices = torch.randint(len(ROTATION_DEGREES), (len(images),), device=images.device)
        angles = images.new_tensor(ROTATION_DEGREES).deg2rad()[angle_indices]
        matrices = _make_identity_matrices(images)
        matrices[:, :2, :2] = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], 1).view(-1, 2, 2)
        return _warp_images(images, matrices), labels


class Flip(Transform):
    """Flip each image with probability 0.5 along each enabled axis."""

    options: FlipOptions

    def __call__(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        axes = (-1, -2) if self.options.vertical else (-1,)
        for axis in axes:
            images = torch.where(_draw_case_mask(images, 0.5), images.flip(axis), images)
        return images, labels


class Scale(Transform):
    """Zoom each image by a log-uniform factor between `1 / (1 + options.most)` and `1 + options.most`."""

    options: ScaleOptions

    def __call__(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        factors = (1 + self.options.most) ** (2 * torch.rand(len(images), 1, 1, device=images.device) - 1)
        return _warp_images(images, factors * _make_identity_matrices(images)), labels


class Elastic(Transform):
    """Deform each image by Gaussian displacements, interpolated from a coarse grid of control points."""

    options: ElasticOptions

    def __call__(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        axis_count = images.ndim - 2
        mode = "bicubic" if axis_count == 2 else "trilinear"
        noise = torch.randn(len(images), axis_count, *[self.options.knots] * axis_count, device=images.device)
        knot_displacements = 2 * self.options.strength * noise
        displacements = F.interpolate(knot_displacements, images.shape[2:], mode=mode, align_corners=True)
        return _warp_images(images, _make_identity_matrices(images), displacements.movedim(1, -1)), labels


class Lesion(Transform):
    """Replace an image's lesion and label by those of a random training case. Lesions must be centred."""

    options: LesionOptions

    def fit(self, train: Labelled, task: Task) -> None:
        indices = torch.randperm(len(train), device=train.labels.device)[:MAX_DONOR_COUNT]
        self.donor_images = train.images.batch(indices)
        self.donor_labels = train.labels[indices]
        coordinates = torch.linspace(-1, 1, task.size, device=self.donor_images.device)
        grid = torch.meshgrid([coordinates] * len(task.geometry.shape), indexing="ij")
        centre_distances = functools.reduce(torch.hypot, grid)
        self.blend_weights = ((self.options.radius - centre_distances) / _BLEND_WIDTH + 1).clamp(0, 1)

    def __call__(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        donor_indices = torch.randint(len(self.donor_images), (len(images),), device=images.device)
        recipient_mask = _draw_case_mask(images, self.options.share)
        new_images = images.lerp(self.donor_images[donor_indices], self.blend_weights * recipient_mask)
        new_labels = torch.where(recipient_mask.flatten(), self.donor_labels[donor_indices], labels)
        return new_images, new_labels
