"""Computes and caches a body's features, so that folds and methods that leave the body unchanged share one pass."""

import functools
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from uqbench.nn.images import Images, expand_to_dataset
from uqbench.nn.network import Network, Stage
from uqbench.training import tensors
from uqbench.util import cache, files

type FeatureExtractor = Callable[[Images], list[Tensor]]
"""Returns the features `[cases, channels]` of each stage. The last are the input of the head."""
type TimeRecorder = Callable[[float], None]
"""Receives the seconds that the cache saved, so that a method's cost still includes the pass."""

MAX_CACHED_CASES = 20_000
"""A trained body's features of a larger set are not cached, to save disk space."""
_FEATURES_FILE = "features.safetensors"


def get_or_compute_features(
    extract: FeatureExtractor,
    images: Images,
    body_key: str,
    device: torch.device,
    add_seconds: TimeRecorder,
    *,
    full_dataset: bool = False,
) -> list[Tensor]:
    """Return `extract(images)` on `device`, through the cache if the images have a `cache_key`.

    body_key: a digest of everything but the images that determines the result.
    full_dataset: cache the features of the run's entire dataset, so that every fold and split finds its rows there.
    """
    start_time = time.perf_counter()
    cached_images, rows = expand_to_dataset(images) if full_dataset else (images, None)
    images_key = cached_images.cache_key
    if images_key is None:
        return extract(images)

    def write_entry(directory: Path) -> None:
        extraction_start = time.perf_counter()
        content = {str(index): stage.cpu() for index, stage in enumerate(extract(cached_images))}
        content["seconds"] = torch.tensor(time.perf_counter() - extraction_start)
        tensors.save_tensors(content, directory / _FEATURES_FILE)

    with cache.get_or_create_entry("features", files.digest(body_key, images_key), write_entry) as directory:
        content = tensors.load_tensors(directory / _FEATURES_FILE)
    extraction_seconds = float(content.pop("seconds"))
    stages = [content[str(index)] for index in range(len(content))]
    if rows is not None:
        stages = [stage[rows.cpu()] for stage in stages]
        extraction_seconds *= len(images) / len(cached_images)
    # A copy is aligned in memory as computed features are, and so rounds identically in a matrix product.
    stages = [stage.to(device, copy=True) for stage in stages]
    add_seconds(extraction_seconds - (time.perf_counter() - start_time))
    return stages


def compute_stage_features(network: Network, images: Images) -> list[Tensor]:
    """Compute, in one pass, the channel means of the stem and of each stage, followed by the pooled features.

    The pooled features replace the last stage's means if both have the same shape.
    """
    channel_means: dict[str, Tensor] = {}
    widths: list[int] = []

    def record_means(name: str, channel_axis: int, maps: object) -> None:
        if isinstance(maps, Tensor) and maps.ndim > 2 and maps.shape[channel_axis] > network.task.channels:
            spatial_axes = [axis for axis in range(1, maps.ndim) if axis != channel_axis % maps.ndim]
            channel_means[name] = maps.mean(spatial_axes, dtype=torch.float32)

    def record_stage(stage: Stage, layer: object, inputs: tuple[object, ...], output: object) -> None:
        if stage is network.stages[0] and inputs:
            record_means("stem", stage.axis, inputs[0])
        record_means(stage.path, stage.axis, output)

    def compute_concatenated_features(batch: Tensor) -> Tensor:
        pooled_features = network.features(batch)
        stages = list(channel_means.values())
        if stages and stages[-1].shape == pooled_features.shape:
            stages.pop()
        stages.append(pooled_features)
        widths[:] = [stage.shape[1] for stage in stages]
        return torch.cat(stages, 1)

    hooks = [
        network.body.get_submodule(stage.path).register_forward_hook(functools.partial(record_stage, stage))
        for stage in network.stages
    ]
    try:
        with network.predicting():
            return [stage.contiguous() for stage in images.map(compute_concatenated_features).split(widths, 1)]
    finally:
        for hook in hooks:
            hook.remove()


class BodySnapshot:
    """Detects whether a method has modified the body of `network`, which makes its cached features stale.

    It compares the layers' attributes and hooks, and the weights' version counters. If `compute_probe_features` is
    given, it also compares the weights' values and that function's result, which reflects any other state.
    """

    def __init__(self, network: Network, compute_probe_features: Callable[[], Tensor] | None) -> None:
        self._network = network
        self._compute_probe_features = compute_probe_features
        self._initial_values = self._read_values()
        self._initial_structure = self._read_structure()

    def is_current(self) -> bool:
        """Return whether the body is as it was when the snapshot was taken."""
        return self._read_structure() == self._initial_structure and self._read_values().equal(self._initial_values)

    def _list_weights(self) -> list[Tensor]:
        return [*self._network.body.parameters(), *self._network.buffers()]

    def _read_structure(self) -> list[object]:
        layers = [_read_layer_state(layer) for layer in self._network.body.modules()]
        weight_versions = [(id(weight), weight._version) for weight in self._list_weights()]
        return [layers, weight_versions, self._network.half_type]

    @torch.no_grad()
    def _read_values(self) -> Tensor:
        if self._compute_probe_features is None:
            return torch.empty(0)
        values = [self._compute_probe_features(), *self._list_weights()]
        return torch.cat([tensor.flatten().float() for tensor in values])


def _read_layer_state(layer: torch.nn.Module) -> tuple[object, ...]:
    """Return the identity of `layer`, its hook counts, and the value or identity of each public attribute."""
    attributes = [
        value if isinstance(value, int | float | str) else id(value)
        for name, value in vars(layer).items()
        if value is not None and not name.startswith("_")
    ]
    return id(layer), len(layer._forward_hooks), len(layer._forward_pre_hooks), *attributes
