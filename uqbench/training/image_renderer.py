"""Renders stored images on the device. One resampling crops, resizes and augments a batch."""

import functools
import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from uqbench.nn.images import Images, resample
from uqbench.task.geometry import RESAMPLING, Geometry, make_geometry
from uqbench.training.device import DeviceConfig

_UNSUPPORTED_DTYPES = (np.uint16, np.uint32, np.float64)
"""Not every device can index these types, so they are uploaded as float32."""
_PIXEL_CHUNK_SIZE = 1 << 23


class ImageRenderer:
    """The `Renderer` of a dataset's images. They are on the device if they fit, and otherwise in their memory map.

    stored_images: `[cases, channels, *spatial]`.
    view_fractions: the `Case.view` of each image: the central fraction of its width that the network gets.
    window: the stored values that map to 0 and 1.
    size: the output's edge length in pixels.
    resampling: the interpolation mode. A stored run passes the one that its networks were trained with.
    key: a digest of `stored_images`; or empty, if their features must not be cached.
    """

    dataset_row_count = 0
    """The number of stored images if they are the run's own dataset, all of which it uses; otherwise 0."""

    def __init__(
        self,
        stored_images: np.ndarray,
        view_fractions: list[float],
        window: tuple[float, float],
        size: int,
        hardware: DeviceConfig,
        resampling: str = RESAMPLING,
        key: str = "",
    ) -> None:
        self.stored_images = stored_images
        self.window = window
        self.size = size
        self.hardware = hardware
        self.view_fractions = torch.tensor(view_fractions, dtype=torch.float32, device=hardware.device)
        self.resampling = resampling
        self.key = f"{key} {size} {resampling}" if key else ""
        self._is_stored_as_rendered = stored_images.shape[2:] == self.geometry.shape and set(view_fractions) == {1}
        downscale_widths = [self._compute_downscale_width(fraction) for fraction in view_fractions]
        self._distinct_downscale_widths = sorted(set(downscale_widths))
        self._downscale_width_by_row = torch.tensor(downscale_widths, device=hardware.device)
        self._pixel_centres = _compute_pixel_centres(self.geometry.shape, hardware.device)

    @property
    def geometry(self) -> Geometry:
        """The geometry of the output of `render`."""
        return make_geometry(self.stored_images.shape[1], self.size)

    def _compute_downscale_width(self, view_fraction: float) -> int:
        """Return the width to downscale to, against aliasing, before the view is resampled; or 0 for no downscale."""
        stored_shape = self.stored_images.shape[2:]
        if self.resampling == "bilinear":
            return 2 * self.size if min(stored_shape) >= 3 * self.size else 0
        # 1 / view_fraction is rounded to a power of sqrt(2), so that a batch has few distinct widths.
        half_octave_count = round(-2 * math.log2(view_fraction))
        width = round(self.geometry.size * 2 ** (half_octave_count / 2))
        return width if max(stored_shape) >= 1.5 * width else 0

    @functools.cached_property
    def device_images(self) -> Tensor | None:
        """All stored images on the device, or None if they exceed its `image_memory_budget`."""
        if not self.hardware.image_memory_budget:
            return None
        first_image = self._upload(np.array(self.stored_images[:1]))
        if first_image.nbytes * len(self.stored_images) > self.hardware.image_memory_budget:
            return None
        device_images = first_image.new_empty(self.stored_images.shape)
        chunk_size = max(1, _PIXEL_CHUNK_SIZE // first_image.numel())
        for start in range(0, len(device_images), chunk_size):  # The host never holds a copy of all images.
            chunk = slice(start, start + chunk_size)
            device_images[chunk] = self._upload(np.array(self.stored_images[chunk]))
        return device_images

    def _upload(self, images: np.ndarray) -> Tensor:
        if images.dtype in _UNSUPPORTED_DTYPES:
            images = images.astype(np.float32)
        return torch.from_numpy(images).to(self.hardware.device)

    def get_images(self, rows: np.ndarray | None = None) -> Images:
        """Return the images at `rows`, by default all."""
        if rows is None:
            rows = np.arange(len(self.stored_images))
        return Images(self, torch.from_numpy(rows).to(self.hardware.device))

    def compute_batch_size(self, copy_count: int) -> int:
        """Return the number of images in a prediction batch, if the caller makes `copy_count` copies of each."""
        pixels_per_image = max(64**2, self.geometry.pixels * math.ceil(copy_count / 4))
        return max(1, self.hardware.prediction_batch_pixels // pixels_per_image)

    def render(self, rows: Tensor, warps: Tensor | None) -> Tensor:
        """Return the images at `rows` in `geometry`, with values from 0 to 1.

        rows: indices into the stored images, on the device.
        warps: an affine map for each image, or one for all.
        """
        pixels_per_image = max(math.prod(self.stored_images.shape[1:]), 4 * self.geometry.pixels)
        chunk_size = max(1, _PIXEL_CHUNK_SIZE // pixels_per_image)
        if len(rows) > chunk_size:
            warp_chunks = [None] * len(rows) if warps is None else warps.expand(len(rows), -1, -1).split(chunk_size)
            return torch.cat(list(map(self.render, rows.split(chunk_size), warp_chunks)))
        if self.device_images is None:
            stored_values = self._upload(self.stored_images[rows.cpu().numpy()])
        else:
            stored_values = self.device_images[rows]
        if not self.geometry.has_pixels:  # Features have no window.
            return stored_values.float()
        low, high = self.window
        images = ((stored_values.float() - low) / (high - low)).clamp_(0, 1)
        if warps is None and self._is_stored_as_rendered:
            return images
        return self._resample_views(images, rows, warps)

    def _resample_views(self, images: Tensor, rows: Tensor, warps: Tensor | None) -> Tensor:
        """Crop, warp and resize `images`, which are those at `rows`, each after its anti-aliasing downscale."""
        points = self._pixel_centres[:, :-1] if warps is None else self._pixel_centres @ warps[:, :-1].mT
        grid = (points * self.view_fractions[rows, None, None]).unflatten(1, self.geometry.shape)

        def resample_from_width(width: int) -> Tensor:
            shape = [min(width, edge_length) for edge_length in images.shape[2:]]
            return resample(self._downscale(images, shape) if width else images, grid, self.resampling)

        views = resample_from_width(self._distinct_downscale_widths[0])
        for width in self._distinct_downscale_widths[1:]:
            width_mask = self._downscale_width_by_row[rows].view(-1, *[1] * (images.ndim - 1)) == width
            views = torch.where(width_mask, resample_from_width(width), views)
        return views

    def _downscale(self, images: Tensor, shape: list[int]) -> Tensor:
        return F.interpolate(images, shape, mode=self.resampling, antialias=True)

    def to_network_input(self, images: Tensor) -> Tensor:
        """Return the rendered `images` unchanged, since a network takes them as they are."""
        return images


def _compute_pixel_centres(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Return the homogeneous `grid_sample` coordinates `[pixels, axes + 1]` of the pixels of an image of `shape`."""
    centres = [(2 * torch.arange(edge_length, device=device) + 1) / edge_length - 1 for edge_length in shape]
    coordinates = torch.meshgrid(centres, indexing="ij")[::-1]
    return torch.stack([*coordinates, torch.ones_like(coordinates[0])], dim=-1).flatten(0, -2)
