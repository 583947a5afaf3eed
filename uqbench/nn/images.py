"""The images that a method receives, with or without labels."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from uqbench.task.geometry import RESAMPLING, Augmentation, make_geometry

type Indexer = Tensor | np.ndarray | Sequence[int] | slice

_ROW_MULTIPLIER = 1_327_217_885
"""Odd, and near 2**31 over the golden ratio, so that it maps consecutive rows to distinct and distant numbers."""


def _resolve_indices(indexer: Indexer, length: int) -> np.ndarray:
    """Return the integer indices that `indexer` selects from a sequence of `length` items."""
    return np.arange(length)[indexer.cpu().numpy() if isinstance(indexer, Tensor) else indexer].copy()


def draw_warps(allowed: Augmentation, count: int, rng: np.random.Generator, volume: bool = False) -> Tensor:
    """Draw random affine maps `[count, 3, 3]`, for `Images.batch` or `Images.warped`.

    allowed: the permitted flips, rotations, shifts and scalings, such as `fold.traits.augmentation`.
    count: the number of maps.
    rng: the generator to draw from, such as `fold.rng(...)`.
    volume: draw 3D maps `[count, 4, 4]` instead.
    """
    return torch.from_numpy(make_geometry(1, 2, volume).draw_warps(allowed, count, rng)).float()


def resample(images: Tensor, grid: Tensor, mode: str = RESAMPLING) -> Tensor:
    """Sample `images` at the points of `grid`, and reflect them at their edges.

    images: `[cases, channels, *spatial]`, with values from 0 to 1.
    grid: coordinates from -1 to 1, as `torch.nn.functional.grid_sample` takes them.
    mode: the interpolation. The default is bicubic, because bilinear sampling would blur the rotated views of training
        and leave unrotated views sharp.

    torch has no bicubic kernel for volumes. They are sampled trilinearly, and padded with their edge values.
    """
    if images.device.type == "mps":  # Some torch versions lack these kernels on MPS.
        return resample(images.cpu(), grid.cpu(), mode).to(images.device)
    if grid.shape[-1] == 3:
        return F.grid_sample(images, grid, "bilinear", padding_mode="border", align_corners=False)
    return F.grid_sample(images, grid, mode, padding_mode="reflection", align_corners=False).clamp(0, 1)


class Renderer(Protocol):
    """Converts stored images, selected by their rows, to a network's input."""

    key: str
    """Identifies the stored images and how they are rendered; or empty, if their features must not be cached."""
    dataset_row_count: int
    """The number of stored images if they are the run's own dataset, all of which it uses; otherwise 0."""

    def render(self, rows: Tensor, warps: Tensor | None) -> Tensor:
        """Return the images at `rows`, each through its affine map in `warps`, if given."""

    def to_network_input(self, images: Tensor) -> Tensor:
        """Convert rendered `images` to the form that the network takes. A volume may become slices."""

    def compute_batch_size(self, copy_count: int) -> int:
        """Return the number of images in a prediction batch, if the caller makes `copy_count` copies of each."""


@dataclass(frozen=True, eq=False)
class Images:
    """The images of some cases, without their labels or ids. Pixels are rendered on the device, a batch at a time."""

    _renderer: Renderer
    _rows: Tensor
    _warp: Tensor | None = None
    _change: Callable[[Tensor, Tensor], Tensor] | None = None
    _change_key: str | None = ""

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def cache_key(self) -> str | None:
        """A digest of the images' content; or None if they are warped, or changed without a `key`."""
        if not self._renderer.key or self._warp is not None or self._change_key is None:
            return None
        description = f"{self._renderer.key} {self._change_key}"
        return hashlib.sha256(description.encode() + self._rows.cpu().numpy().tobytes()).hexdigest()

    def take(self, places: Indexer) -> "Images":
        """Return the images that `places` selects: integer indices, a slice or a boolean mask."""
        return dataclasses.replace(self, _rows=self._rows[_resolve_indices(places, len(self))])

    def warped(self, warp: Tensor) -> "Images":
        """Return these images, all transformed by `warp`, which is one affine map such as `draw_warps` returns."""
        warp = warp.to(self._rows.device)
        return dataclasses.replace(self, _warp=warp if self._warp is None else self._warp @ warp)

    def changed(self, change: Callable[[Tensor, Tensor], Tensor], key: str | None = None) -> "Images":
        """Return these images, with `change(batch, rows)` applied to each batch.

        `rows` has a constant integer for each image, from which to derive any noise. If `key` is given, it must
        identify everything that determines the change, and the images' features are cached under it.
        """
        # The stored rows are sorted by id, which often correlates with the labels, so they are scrambled.
        return self.transform_with_stored_rows(
            lambda images, rows: change(images, rows * _ROW_MULTIPLIER % (1 << 31)), key
        )

    # As `changed`, but `change` gets the stored rows. It is for the core only, and so has no docstring to publish.
    def transform_with_stored_rows(self, change: Callable[[Tensor, Tensor], Tensor], key: str | None) -> "Images":
        previous_change = self._change or (lambda images, rows: images)
        combined_key = None if key is None or self._change_key is None else f"{self._change_key} {key}"
        return dataclasses.replace(
            self, _change=lambda images, rows: change(previous_change(images, rows), rows), _change_key=combined_key
        )

    def batch(self, places: Tensor, warps: Tensor | None = None) -> Tensor:
        """Return the images at the indices `places` as the network's input, with values from 0 to 1.

        `warps` has an affine map for each index, such as `draw_warps` returns.
        """
        rows = self._rows[places.to(self._rows.device)]
        if warps is not None:
            warps = warps.to(rows.device)
        if self._warp is not None:
            warps = self._warp[None] if warps is None else self._warp @ warps
        images = self._renderer.render(rows, warps)
        return self._renderer.to_network_input(self._change(images, rows) if self._change else images)

    def batches(self, *, copies: int = 1) -> Iterator[tuple[Tensor, int]]:
        """Yield each batch, and the number of its images that are not padding.

        `copies` is how many copies of each image the caller will make; a larger value gives smaller batches.
        The last batch is padded at its end. A kernel's rounding depends on its input's shape, so a constant shape keeps
        each image's result independent of the other images.
        """
        batch_size = self._renderer.compute_batch_size(copies)
        for start in range(0, len(self), batch_size):
            indices = torch.arange(start, start + batch_size, device=self._rows.device)
            yield self.batch(indices.clamp_(max=len(self) - 1)), min(batch_size, len(self) - start)

    @torch.no_grad()
    def map(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply `function` to each batch without gradients, and concatenate its outputs: one row for each image."""
        return torch.cat([function(batch)[:image_count] for batch, image_count in self.batches()])


def get_stored_rows(images: Images) -> Tensor:
    """Return the row of each image in its renderer. Rows often follow the labels, so methods must not get them."""
    return images._rows


def expand_to_dataset(images: Images) -> tuple[Images, Tensor | None]:
    """Return all of the run's dataset and the indices of `images` in it, if they are unmodified images of it.

    Otherwise return `images` and None.
    """
    row_count = images._renderer.dataset_row_count
    if not row_count or images._change is not None or images._warp is not None:
        return images, None
    return Images(images._renderer, torch.arange(row_count, device=images._rows.device)), images._rows


@dataclass(frozen=True)
class Labelled:
    """Images with their labels and groups.

    images: the cases' images.
    labels: class indices `[cases]`, on the device. With several findings it is `[cases, findings]`, with 1 for present,
        0 for absent and -1 for unknown.
    groups: integers `[cases]` that are equal for the cases of one group, such as a patient.
    """

    images: Images
    labels: Tensor
    groups: np.ndarray

    def __len__(self) -> int:
        return len(self.images)

    def take(self, places: Indexer) -> "Labelled":
        """Return the cases that `places` selects: integer indices, which may repeat, a slice or a boolean mask."""
        indices = _resolve_indices(places, len(self))
        return Labelled(self.images.take(indices), self.labels[indices], self.groups[indices])
