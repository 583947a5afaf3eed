"""Domain randomisation: random changes of the scanner's properties, so that a network does not depend on them."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

_BIAS_FIELD_KNOT_COUNT = 3
_MIN_TRANSMITTANCE = 1 / 255


@dataclass(frozen=True)
class Randomisation:
    """The ranges of the random changes to a training image. Each default disables its change.

    zoom_in, zoom_out: the largest factors by which the content is enlarged and reduced.
    aspect: the largest factor by which the ratio of width to height changes, in either direction.
    stain: the standard deviation of the entries of a matrix that mixes the channels' optical densities.
    gamma: the largest exponent, and the reciprocal of the smallest.
    contrast: the largest factor on the deviations from the image's mean, and the reciprocal of the smallest.
    bias_field: the standard deviation of the logarithm of a smooth gain field, at its knots.
    sharpness: the largest fraction of the fine detail that is added or removed.
    speckle, noise: the largest standard deviations of multiplicative and of additive noise.
    """

    zoom_in: float = 1.0
    zoom_out: float = 1.0
    aspect: float = 1.0
    stain: float = 0.0
    gamma: float = 1.0
    contrast: float = 1.0
    bias_field: float = 0.0
    sharpness: float = 0.0
    speckle: float = 0.0
    noise: float = 0.0

    def draw_zooms(self, count: int, axis_count: int, rng: np.random.Generator) -> Tensor:
        """Return `count` affine maps `[count, axis_count + 1, axis_count + 1]` that change the zoom and the aspect.

        Volumes get the identity, because they are resampled to a spacing in millimetres that all scanners share.
        """
        diagonals = np.ones((count, axis_count + 1))
        if axis_count == 2:
            # A map gives the coordinates that are sampled, so a factor below 1 enlarges the content.
            log_zooms = rng.uniform(-math.log(self.zoom_in), math.log(self.zoom_out), (count, 1))
            log_aspects = rng.uniform(-1, 1, (count, 1)) * math.log(self.aspect)
            diagonals[:, :2] = np.exp(log_zooms + log_aspects * [0.5, -0.5])
        return torch.from_numpy(diagonals).float().diag_embed()

    def change_intensities(self, images: Tensor) -> Tensor:
        """Return `images`, `[cases, channels, *spatial]` from 0 to 1, each with its own random changes.

        It draws from torch's generator on the device of `images`, and never waits for that device.
        """
        if self.stain:
            images = _mix_optical_densities(images, self.stain)
        if self.gamma != 1:
            images = images ** (self.gamma ** _draw_uniform(images))
        if self.contrast != 1:
            means = images.mean(list(range(2, images.ndim)), keepdim=True)
            images = means + (images - means) * self.contrast ** _draw_uniform(images)
        if self.bias_field:
            images = images * (self.bias_field * _draw_smooth_field(images, _BIAS_FIELD_KNOT_COUNT)).exp()
        if self.sharpness:
            images = images + self.sharpness * _draw_uniform(images) * (images - _blur_images(images))
        # Half of the images get no noise of each type, so that clean images remain in the training distribution.
        if self.speckle:
            field = _draw_smooth_field(images, images.shape[-1] // 2)
            images = images * (1 + self.speckle * _draw_uniform(images).relu() * field)
        if self.noise:
            images = images + self.noise * _draw_uniform(images).relu() * torch.randn_like(images[:, :1])
        return images.clamp(0, 1)


RANDOMISATION_BY_MODALITY = {
    # The operator sets the depth, the gain at each depth and the dynamic range, so neither size nor level is fixed.
    "ultrasound": Randomisation(
        zoom_in=1.6,
        zoom_out=1.3,
        aspect=1.35,
        gamma=1.6,
        contrast=1.4,
        bias_field=0.2,
        sharpness=1.0,
        speckle=0.25,
        noise=0.05,
    ),
    # A stronger zoom would crop findings at the edge of the field.
    "xray": Randomisation(
        zoom_in=1.1, zoom_out=1.15, aspect=1.1, gamma=1.5, contrast=1.3, bias_field=0.1, sharpness=0.8, noise=0.03
    ),
    # Values and sizes are calibrated. Only the reconstruction kernel and the dose vary, and they keep local means.
    "ct": Randomisation(sharpness=0.8, noise=0.03),
    "mr": Randomisation(
        zoom_in=1.1, zoom_out=1.1, aspect=1.05, gamma=1.4, contrast=1.3, bias_field=0.2, sharpness=0.8, noise=0.04
    ),
    # The magnification is fixed, and the size of nuclei is diagnostic.
    "histology": Randomisation(stain=0.1, gamma=1.25, contrast=1.2, sharpness=0.8, noise=0.02),
    # Size, colour or level may be the label.
    "other": Randomisation(gamma=1.2, contrast=1.15, bias_field=0.05, sharpness=0.6, noise=0.02),
}


def _draw_uniform(images: Tensor) -> Tensor:
    """Return a uniform value from -1 to 1 for each of `images`, in a shape that broadcasts against them."""
    return images.new_empty(len(images), *[1] * (images.ndim - 1)).uniform_(-1, 1)


def _draw_smooth_field(images: Tensor, knot_count: int) -> Tensor:
    """Return a one-channel field for each of `images`, interpolated from `knot_count` normal values on each axis."""
    knots = images.new_empty(len(images), 1, *[knot_count] * (images.ndim - 2)).normal_()
    mode = "bilinear" if images.ndim == 4 else "trilinear"
    return F.interpolate(knots, images.shape[2:], mode=mode, align_corners=True)


def _blur_images(images: Tensor) -> Tensor:
    """Filter each spatial axis of `images` with the kernel [1, 2, 1] / 4, and repeat the values at the edges."""
    images = F.pad(images, [1, 1] * (images.ndim - 2), mode="replicate")
    for axis in range(2, images.ndim):
        left, centre, right = (images.narrow(axis, start, images.shape[axis] - 2) for start in range(3))
        images = (left + right) / 4 + centre / 2
    return images


def _mix_optical_densities(images: Tensor, deviation: float) -> Tensor:
    """Multiply each pixel's optical densities by its image's random matrix near the identity. White stays white.

    By the Beer-Lambert law, any change of the stains' colours or concentrations is such a linear map.
    """
    channel_count = images.shape[1]
    matrices = deviation * images.new_empty(len(images), channel_count, channel_count).normal_()
    log_images = images.clamp(min=_MIN_TRANSMITTANCE).log()
    return (log_images + (matrices @ log_images.flatten(2)).view_as(images)).exp().clamp(max=1)
