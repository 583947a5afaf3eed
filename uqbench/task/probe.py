"""Fixed synthetic inputs, whose outputs show whether some code still computes the same function."""

import math

import numpy as np

from uqbench.task.geometry import Geometry


def make_probe_images(geometry: Geometry, count: int) -> np.ndarray:
    """Return float32 `[count, channels, *shape]` from 0 to 1. Each image has its own brightness and frequencies."""
    return make_probe_batch(geometry.get_batch_shape(count))


def make_probe_batch(shape: tuple[int, ...]) -> np.ndarray:
    """Return the probe images of a batch of `shape`, which need not be square."""
    count = shape[0]
    position = np.arange(math.prod(shape[1:]), dtype=float).reshape(shape[1:]) + 1
    images = []
    for index in range(count):
        brightness = (index + 1) / (count + 1)
        pattern = np.sin(position * (index + 1) / 7) + np.sin(np.sqrt(position) * (index + 2))
        images.append((brightness + pattern / 5).clip(0, 1))
    return np.array(images, np.float32)
