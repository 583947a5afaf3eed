"""The network that a model plugin builds: a body, a head, and the points at which methods may modify them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from uqbench.nn.convolution import SmallMapConv2d
from uqbench.nn.stochastic import Dropout, MaskedLinear
from uqbench.task.geometry import Task
from uqbench.util.errors import UqbenchError


@dataclass(frozen=True)
class Stage:
    """A submodule of the body that all data pass through.

    path: its dotted path in the body, as `get_submodule` takes it.
    channels: the number of channels of its output.
    axis: the axis of its output that holds the channels.
    """

    path: str
    channels: int
    axis: int = 1


def default_head(features: int, classes: int, dropout: float = 0.2) -> nn.Sequential:
    """Return a head that consists of dropout and a linear layer.

    features: the number of features that the body returns.
    classes: the number of logits.
    dropout: the probability of dropping each feature.
    """
    return nn.Sequential(Dropout(dropout), nn.Linear(features, classes))


class _ExtendedStage(nn.Sequential):
    """A stage, which may take several arguments, and the layer that was inserted after it."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        stage, inserted_layer = self
        return inserted_layer(stage(*args, **kwargs))


class Network(nn.Module):
    """A classifier that consists of a body and a head. Batch norm with frozen parameters keeps its statistics.

    task: the task that it is built for.
    body: maps standardised images to `[cases, features]`.
    head: maps those features to logits.
    stages: the submodules of the body after which methods may insert layers.
    dense: the indices in `head` of the linear layers whose weights methods may sample. The default is all of them.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(
        self,
        task: Task,
        body: nn.Module,
        head: nn.Sequential,
        stages: Sequence[Stage] = (),
        dense: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self.task = task
        self.body = body
        self.stages = list(stages)
        self.head = nn.Sequential(*(Dropout(layer.p) if isinstance(layer, nn.Dropout) else layer for layer in head))
        self.dense = self.linear_places() if dense is None else list(dense)
        self.half_type: torch.dtype | None = None
        self.register_buffer("mean", torch.zeros(task.channels, *[1] * len(task.geometry.shape)))
        self.register_buffer("deviation", torch.ones_like(self.mean))

    def linear_places(self) -> list[int]:
        """Return the indices of the head's linear layers."""
        return [index for index, layer in enumerate(self.head) if isinstance(layer, nn.Linear)]

    def weighted_layers(self) -> list[nn.Conv2d | nn.Conv3d | nn.Linear]:
        """Return the body's convolutions and linear layers, including frozen ones."""
        return [layer for layer in self.body.modules() if isinstance(layer, nn.Conv2d | nn.Conv3d | nn.Linear)]

    def insert_after(self, stage: Stage, layer: nn.Module) -> None:
        """Insert `layer` in the body, so that it receives the output of `stage`."""
        self.body.set_submodule(stage.path, _ExtendedStage(self.body.get_submodule(stage.path), layer))

    @contextlib.contextmanager
    def entering(self, images: Tensor) -> Iterator[Tensor]:
        """Enter the body's autocast context, and yield `images`, which run from 0 to 1, standardised as its input."""
        memory_format = torch.channels_last_3d if self.task.volume else torch.channels_last
        inputs = ((images - self.mean) / self.deviation).contiguous(memory_format=memory_format)
        with torch.autocast(images.device.type, self.half_type) if self.half_type else contextlib.nullcontext():
            yield inputs

    @contextlib.contextmanager
    def predicting(self) -> Iterator[None]:
        """Cast and rearrange the weights once for all passes in this context, which must not need gradients."""
        original_weights = {}
        if self.half_type:
            original_weights = {layer.weight: layer.weight.data for layer in self.weighted_layers()}
        small_map_layers = [layer for layer in self.body.modules() if isinstance(layer, SmallMapConv2d)]
        try:
            for layer in small_map_layers:
                layer.weight_cache = {}
            for weight, original_data in original_weights.items():
                weight.data = original_data.to(self.half_type)
            yield
        finally:
            for layer in small_map_layers:
                layer.weight_cache = None
            for weight, original_data in original_weights.items():
                weight.data = original_data

    def features(self, images: Tensor) -> Tensor:
        """Return the body's output in fp32, for `images` from 0 to 1."""
        with self.entering(images) as inputs:
            features: Tensor = self.body(inputs)
        return features.float()

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits, for `images` from 0 to 1."""
        logits: Tensor = self.head(self.features(images))
        return logits

    def logits_and_penalty(self, images: Tensor) -> tuple[Tensor, Tensor | float]:
        """Return the logits and the auxiliary loss of a training pass on `images`. Override it to add such a loss."""
        return self(images), 0.0

    def train(self, mode: bool = True) -> Self:
        """Set the training `mode` as torch does, but leave frozen batch norm in evaluation mode."""
        super().train(mode)
        for layer in self.modules():
            if isinstance(layer, nn.BatchNorm2d | nn.BatchNorm3d) and layer.affine and not layer.weight.requires_grad:
                layer.eval()
        return self


def mask_dense_layers(network: Network, mask: Callable[[nn.Linear], MaskedLinear]) -> None:
    """Replace each of the head's dense layers with a masked one, and remove any dropout directly before it.

    network: the network to modify in place. `network.dense` selects the layers.
    mask: builds the replacement of a linear layer.
    """
    head = network.head
    if not network.dense:
        raise UqbenchError("The model's head has no linear layer whose weights could be dropped.")
    for index in network.dense:
        layer = head[index]
        assert isinstance(layer, nn.Linear)
        head[index] = mask(layer)
        if index and isinstance(head[index - 1], Dropout):
            head[index - 1] = nn.Identity()
