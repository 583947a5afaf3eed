"""Shifts for images of any modality. Lengths are fractions of the image width, so that all sizes are comparable.

Each `apply_*` function is the factory of a `ShiftSpec`. It takes a batch with values from 0 to 1, the shift's
strength, and `rows`, the index of each case in its dataset.
"""

import functools
import io

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

_MIN_NOISE_TABLE_ROWS = 7
_MAX_NOISE_TABLE_ROWS = 251
_MAX_NOISE_TABLE_ELEMENTS = 1 << 24


@functools.lru_cache(maxsize=2)
def _make_noise_table(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Return standard normal samples `[rows, *shape]` from a fixed seed."""
    row_count = _MAX_NOISE_TABLE_ELEMENTS // int(np.prod(shape))
    row_count = max(_MIN_NOISE_TABLE_ROWS, min(_MAX_NOISE_TABLE_ROWS, row_count))
    return torch.randn(row_count, *shape, generator=torch.Generator().manual_seed(0)).to(device)


def get_case_noise(rows: Tensor, *shape: int) -> Tensor:
    """Return standard normal noise `[cases, *shape]` that depends on each case's row, and not on its batch."""
    table = _make_noise_table(shape, rows.device)
    return table[rows % len(table)]


def blur_images(images: Tensor, sigma: float) -> Tensor:
    """Apply a Gaussian filter with a standard deviation of `sigma` pixels along each spatial axis."""
    positions = torch.arange(images.shape[-1], device=images.device)
    weights = (-0.5 * ((positions[:, None] - positions) / sigma) ** 2).softmax(1)
    weights = weights * (weights > 1e-12)  # Denormal numbers are many times slower on a CPU.
    return transform_spatial_axes(weights, images)


def transform_spatial_axes(matrix: Tensor, images: Tensor) -> Tensor:
    """Apply the linear map `matrix`, `[new size, size]`, along each spatial axis of a batch of images or volumes."""
    planes = matrix @ images @ matrix.T
    if images.ndim == 4:
        return planes
    return (matrix @ planes.flatten(3)).unflatten(3, planes.shape[3:])


def apply_noise(options: object, images: Tensor, std: float, rows: Tensor) -> Tensor:
    """Add Gaussian noise with standard deviation `std`."""
    return (images + std * get_case_noise(rows, *images.shape[1:])).clamp(0, 1)


def apply_blur(options: object, images: Tensor, relative_sigma: float, rows: Tensor) -> Tensor:
    """Apply a Gaussian filter whose standard deviation is `relative_sigma` times the image width."""
    return blur_images(images, relative_sigma * images.shape[-1])


def apply_contrast(options: object, images: Tensor, factor: float, rows: Tensor) -> Tensor:
    """Multiply each image's deviations from its mean by `factor`."""
    return images.mean(list(range(1, images.ndim)), keepdim=True).lerp(images, factor)


def apply_resolution(options: object, images: Tensor, factor: float, rows: Tensor) -> Tensor:
    """Downsample to `factor` times the width, and upsample to the original size."""
    width = max(1, round(factor * images.shape[-1]))
    if images.ndim == 5:
        return F.interpolate(F.adaptive_avg_pool3d(images, width), images.shape[2:], mode="trilinear")
    downsampled = F.interpolate(images, width, mode="bilinear", antialias=True)
    return F.interpolate(downsampled, images.shape[2:], mode="bilinear")


def apply_gamma(options: object, images: Tensor, exponent: float, rows: Tensor) -> Tensor:
    """Raise a random half of the images to `exponent`, and the others to its reciprocal."""
    noise = get_case_noise(rows, *[1] * (images.ndim - 1))
    return images ** torch.where(noise > 0, exponent, 1 / exponent)


def _encode_and_decode_jpeg(pixels: np.ndarray, quality: int) -> np.ndarray:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=quality)
    return np.asarray(Image.open(buffer))


def apply_compression(options: object, images: Tensor, quality: float, rows: Tensor) -> Tensor:
    """Compress with JPEG at `quality`: RGB images in colour, and any others one channel and slice at a time."""
    pixels = (255 * images).round().byte().cpu().numpy()
    is_rgb = images.shape[1:-2] == (3,)
    planes = pixels.transpose(0, 2, 3, 1) if is_rgb else pixels.reshape(-1, *images.shape[-2:])
    decoded_planes = np.stack([_encode_and_decode_jpeg(plane, int(quality)) for plane in planes])
    decoded = torch.from_numpy(decoded_planes).to(images.device)
    decoded = decoded.permute(0, 3, 1, 2) if is_rgb else decoded.view(images.shape)
    return decoded / 255
