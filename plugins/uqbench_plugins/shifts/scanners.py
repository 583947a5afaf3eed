"""Shifts that are specific to a modality. They act on the image, and do not simulate the acquisition physics.

The `apply_*` functions take the same arguments as those of `general`.
"""

import torch
from torch import Tensor

from uqbench_plugins.shifts.general import blur_images, get_case_noise, transform_spatial_axes

_STAIN_DENSITIES = ((0.65, 0.70, 0.29), (0.07, 0.99, 0.11), (0.27, 0.57, 0.78))
"""The optical densities of haematoxylin, eosin and DAB in red, green and blue (Ruifrok and Johnston 2001)."""


def _standardise_field(field: Tensor) -> Tensor:
    """Scale each channel of each case to mean 0 and standard deviation 1."""
    axes = list(range(2, field.ndim))
    return (field - field.mean(axes, keepdim=True)) / field.std(axes, keepdim=True)


def apply_bias_field(options: object, images: Tensor, log_std: float, rows: Tensor) -> Tensor:
    """Multiply by the exponential of a random polynomial (Van Leemput et al. 1999), quadratic in each axis."""
    coordinates = torch.linspace(-1, 1, images.shape[-1], device=images.device)
    basis = coordinates[:, None] ** torch.arange(3, device=images.device)
    coefficients = get_case_noise(rows, 1, *[3] * (images.ndim - 2))
    field = transform_spatial_axes(basis, coefficients)
    return (images * (log_std * _standardise_field(field)).exp()).clamp(0, 1)


def apply_speckle(options: object, images: Tensor, log_std: float, rows: Tensor) -> Tensor:
    """Multiply by spatially correlated log-normal noise with mean 1."""
    sigma = max(0.5, images.shape[-1] / 128)
    noise = _standardise_field(blur_images(get_case_noise(rows, 1, *images.shape[2:]), sigma))
    return (images * (log_std * noise - log_std**2 / 2).exp()).clamp(0, 1)


def apply_stain(options: object, images: Tensor, log_std: float, rows: Tensor) -> Tensor:
    """Scale each stain's concentration by a log-normal factor (Tellez et al. 2018).

    If the images do not have three channels, each channel is treated as a stain.
    """
    channel_count = images.shape[1]
    densities = torch.tensor(_STAIN_DENSITIES) if channel_count == 3 else torch.eye(channel_count)
    gains = (log_std * get_case_noise(rows, channel_count)).exp()
    mixing_matrices = densities.inverse().to(images) @ (gains[:, :, None] * densities.to(images))
    log_images = images.clamp(min=1 / 255).log()
    return torch.einsum("nc...,ncd->nd...", log_images, mixing_matrices).exp().clamp(0, 1)


def apply_ct_kernel(options: object, images: Tensor, gain: float, rows: Tensor) -> Tensor:
    """Sharpen by unsharp masking, which adds `gain` times the high-frequency detail."""
    sigma = max(0.7, images.shape[-1] / 64)
    return (images + gain * (images - blur_images(images, sigma))).clamp(0, 1)


def apply_ct_dose(options: object, images: Tensor, std: float, rows: Tensor) -> Tensor:
    """Add band-pass noise with standard deviation `std`.

    The power of the noise of filtered back-projection increases with frequency, until the kernel attenuates it.
    """
    white_noise = get_case_noise(rows, *images.shape[1:])
    sigma = max(0.5, images.shape[-1] / 96)
    band_pass_noise = blur_images(white_noise, sigma) - blur_images(white_noise, 3 * sigma)
    return (images + std * _standardise_field(band_pass_noise)).clamp(0, 1)
