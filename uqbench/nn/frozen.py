"""A body that is never trained, and so is shared by every fold, seed and method."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from uqbench.nn.convolution import optimise_convolutions_and_layout
from uqbench.nn.network import Network, default_head
from uqbench.task.geometry import Task
from uqbench.util import files
from uqbench.util.errors import UqbenchError

NetworkBuilder = Callable[[Any, Task], Network]
"""A model's factory, which takes its options and a task."""
type _Normalisation = tuple[Sequence[float], ...]
"""The mean and the standard deviation of each input channel."""


class FrozenBackbone(nn.Module):
    """A fixed encoder, followed by the standardisation of its features.

    The state dict has the features' `mean` and `deviation`, and a `digest` in place of the encoder's weights. The
    weights are loaded only when an image has to be encoded.
    """

    digest: Tensor
    mean: Tensor
    deviation: Tensor

    def __init__(self, build: NetworkBuilder, options: Any, task: Task, normalisation: _Normalisation) -> None:
        super().__init__()
        channel_count = len(normalisation[0]) if task.channels == 1 else task.channels
        normalisation = tuple(_match_channel_count(values, channel_count) for values in normalisation)
        self._encoder_arguments = (build, options, Task(channel_count, 2, task.size), normalisation)
        encoder = self.architecture_only_encoder if task.blank else _get_encoder(*self._encoder_arguments)
        self.register_buffer("digest", torch.zeros(32, dtype=torch.uint8) if task.blank else encoder.digest.clone())
        self.register_buffer("mean", torch.zeros(encoder.feature_count))
        self.register_buffer("deviation", torch.ones(encoder.feature_count))

    @property
    def architecture_only_encoder(self) -> "_Encoder":
        """The encoder without its pretrained weights."""
        build, options, task, normalisation = self._encoder_arguments
        return _get_encoder(build, options, dataclasses.replace(task, blank=True), normalisation)

    def encode(self, images: Tensor, half_type: torch.dtype | None = None) -> Tensor:
        """Return the unstandardised features of `images`, whose values are from 0 to 1.

        half_type: the dtype to compute in, or None for fp32.
        """
        network = self.load_encoder_network().to(images.device)
        network.half_type = half_type
        return network.features(images.expand(-1, network.task.channels, -1, -1))

    def load_encoder_network(self) -> Network:
        """Return the encoder's network, which other runs share. It has its weights unless the task is blank."""
        return (self._load_verified_encoder() if self.digest.any() else self.architecture_only_encoder).network

    def _load_verified_encoder(self) -> "_Encoder":
        encoder = _get_encoder(*self._encoder_arguments)
        if not torch.equal(encoder.digest, self.digest.cpu()):
            raise UqbenchError(
                f"The frozen backbone's digest is {_format_digest(encoder.digest)}; the run expects "
                f"{_format_digest(self.digest)}. Restore the weights file that the run used."
            )
        return encoder

    def standardise(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.deviation

    def forward(self, images: Tensor) -> Tensor:
        return self.standardise(self.encode(images))


@dataclasses.dataclass(frozen=True)
class _Encoder:
    network: Network

    @property
    def feature_count(self) -> int:
        return int(self.network.head[-1].get_parameter("weight").shape[1])

    @functools.cached_property
    def digest(self) -> Tensor:
        """The 32 bytes of a SHA-256 of the input's shape and normalisation, and the body's weights."""
        task = self.network.task
        # Stored runs hold this digest, so the text is a part of their format.
        shape_text = f"Geometry(channels={task.channels!r}, size={task.size!r}, volume={task.volume!r})"
        hasher = hashlib.sha256(shape_text.encode())
        for tensor in (self.network.mean, self.network.deviation, *self.network.body.state_dict().values()):
            hasher.update(tensor.cpu().numpy().tobytes())
        return torch.tensor(list(hasher.digest()), dtype=torch.uint8)


def _format_digest(digest: Tensor) -> str:
    return bytes(digest[:6].tolist()).hex()


def _match_channel_count(values: Sequence[float], channel_count: int) -> tuple[float, ...]:
    """Return `values` if there is one for each channel, or else their mean for each channel."""
    if len(values) == channel_count:
        return tuple(values)
    return (sum(values) / len(values),) * channel_count


def _get_encoder(build: NetworkBuilder, options: Any, task: Task, normalisation: _Normalisation) -> _Encoder:
    """Return the encoder, which is cached in memory until a file that `options` name changes."""
    file_digests = [files.hash_file(value) for value in vars(options).values() if isinstance(value, Path)]
    return _build_encoder(build, options, task, normalisation, tuple(file_digests))


def clear_encoder_cache() -> None:
    """Discard the cached encoders, so that the next use rebuilds each from its current inputs."""
    _build_encoder.cache_clear()


@functools.lru_cache(maxsize=2)
def _build_encoder(
    build: NetworkBuilder, options: Any, task: Task, normalisation: _Normalisation, file_digests: object
) -> _Encoder:
    """Build the encoder. `file_digests` is only a part of the cache key."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)  # All runs share one encoder, even if it has no pretrained weights.
        network = build(options, task).eval().requires_grad_(False)
    for buffer, values in zip((network.mean, network.deviation), normalisation, strict=True):
        buffer.copy_(torch.tensor(values)[:, None, None])
    if not task.blank:
        optimise_convolutions_and_layout(network)
    return _Encoder(network)


def freeze(build: NetworkBuilder, options: Any, task: Task, mean: Sequence[float], std: Sequence[float]) -> Network:
    """Return a network with the frozen body of `build(options, task)` and a new default head.

    build: a model's factory. The last layer of its network's head must be linear.
    options: the model's options, a frozen dataclass. Its `dropout` is the head's dropout rate.
    task: what the network is built for.
    mean, std: for each channel, the normalisation that the body expects of images from 0 to 1.
    """
    body = FrozenBackbone(build, options, task, (mean, std))
    return Network(task, body, default_head(len(body.mean), task.classes, options.dropout))
