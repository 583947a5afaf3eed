"""Renders stored volumes on the device, in 3D or in a form that a 2D network takes."""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from uqbench.task.geometry import Geometry, Task, VolumeGeometry
from uqbench.training.image_renderer import ImageRenderer

SLAB_COUNT = 12
"""The number of axial slabs that represent a volume in the form "slices"."""


def adapt_task_to_volume_form(task: Task, form: str) -> Task:
    """Return the task of a network that takes the volumes of `task` in `form`: "3d", "slices" or "planes"."""
    if not task.volume or form == "3d":
        return task
    images_per_volume = SLAB_COUNT if form == "slices" else 3
    return dataclasses.replace(task, channels=task.channels * images_per_volume, volume=False)


class VolumeRenderer(ImageRenderer):
    """The `Renderer` of a dataset's volumes, for a network that takes them in `form`: "3d", "slices" or "planes".

    In every form, a volume is warped and corrupted in 3D, so that all models are evaluated on the same cases.
    """

    def __init__(self, *args: Any, form: str = "3d", **kwargs: Any) -> None:
        self.form = form
        super().__init__(*args, **kwargs)
        if self.key:
            self.key = f"{self.key} {form}"

    @property
    def geometry(self) -> Geometry:
        size = self.size if self.form == "3d" else min(self.size, max(self.stored_images.shape[2:]))
        return VolumeGeometry(self.stored_images.shape[1], size)

    def _downscale(self, images: Tensor, shape: list[int]) -> Tensor:
        return F.adaptive_avg_pool3d(images, (shape[0], shape[1], shape[2]))

    def to_network_input(self, images: Tensor) -> Tensor:
        """Convert the rendered volumes `images` to `form`.

        A 2D network gets, as channels, the means of axial slabs, which include every voxel, or three central planes.
        """
        if self.form == "3d":
            return images
        edge_length = images.shape[-1]
        if self.form == "slices":
            planes = F.adaptive_avg_pool3d(images, (SLAB_COUNT, edge_length, edge_length))
        else:
            start = (edge_length - 1) // 2
            thickness = 2 - edge_length % 2  # An even edge length has two central planes.
            planes = torch.stack([images.narrow(axis, start, thickness).mean(axis) for axis in (2, 3, 4)], 2)
        images_2d = planes.flatten(1, 2)
        return images_2d if edge_length == self.size else F.interpolate(images_2d, self.size, mode="bilinear")
