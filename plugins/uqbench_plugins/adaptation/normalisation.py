"""Adapts a network's normalisation layers to unlabelled images: AdaBN (Li et al. 2016) and Tent (Wang et al. 2021)."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uqbench import UqbenchError
from uqbench.nn import Images, Method, Network
from uqbench_plugins.adaptation import TentOptions

MAX_SINGLE_PASS_PIXELS = 1 << 22
"""Images with at most this many pixels in total pass through the network as one batch."""
_MAX_TRAINING_PIXELS = 1 << 20
_MIN_BATCH_SIZE = 4
_BATCH_NORM_TYPES = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_INSTANCE_NORM_TYPES = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
_NORM_TYPES = (*_BATCH_NORM_TYPES, *_INSTANCE_NORM_TYPES, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


def _list_batch_norm_layers(network: Network) -> list[nn.Module]:
    """Return the layers with running statistics, which include the frozen batch norm classes of other libraries."""
    return [
        layer
        for layer in network.modules()
        if isinstance(getattr(layer, "running_var", None), Tensor) and not isinstance(layer, _INSTANCE_NORM_TYPES)
    ]


def _list_affine_parameters(network: Network) -> list[nn.Parameter]:
    layers = [layer for layer in network.modules() if isinstance(layer, _NORM_TYPES)]
    return [parameter for layer in layers for parameter in layer.parameters(recurse=False)]


def _check_body(method_name: str, network: Network, train: Any) -> None:
    """Raise `UqbenchError` if the body of `network` is, or under the options `train` will be, fixed."""
    if train is not None and train.quantise:
        raise UqbenchError(
            f"{method_name} cannot adapt an int8 body, whose normalisation is folded into its weights. "
            "Set train.quantise=false."
        )
    if not list(network.body.parameters()):
        raise UqbenchError(
            f"{method_name} cannot adapt a frozen backbone, or a body without weights. Use a model that is trained end "
            "to end, or a method that corrects the outputs, such as align."
        )


def _check_image_count(method_name: str, images: Images) -> None:
    if len(images) < 2:
        raise UqbenchError(f"{method_name} needs at least 2 images of the site; got {len(images)}.")


@dataclass
class _ChannelMoments:
    """The count of each channel's values, and their sums and sums of squares in float64."""

    count: int = 0
    sums: Any = 0.0
    squares: Any = 0.0

    def add(self, activations: Tensor) -> None:
        variance, mean = torch.var_mean(activations.float(), [0, *range(2, activations.ndim)], correction=0)
        mean = mean.cpu().double()
        count = activations.numel() // len(mean)
        self.count += count
        self.sums += count * mean
        self.squares += count * (variance.cpu().double() + mean**2)

    def write_to(self, layer: nn.Module) -> None:
        mean = self.sums / self.count
        layer.get_buffer("running_mean").copy_(mean)
        layer.get_buffer("running_var").copy_((self.squares / self.count - mean**2).clamp(min=0))


class _StopForward(Exception):
    """Ends a forward pass whose remaining layers are not needed."""


@torch.no_grad()
def estimate_batch_norm(network: Network, images: Images) -> None:
    """Set the statistics of each batch norm layer to the mean and variance of its inputs over all `images`.

    The result is that of one training batch of all the images. A layer's inputs depend on the statistics of the earlier
    layers, so images that exceed `MAX_SINGLE_PASS_PIXELS` take one partial pass for each layer.
    """
    is_single_pass = len(images) * network.task.geometry.pixels <= MAX_SINGLE_PASS_PIXELS
    moments: dict[nn.Module, _ChannelMoments] = {}

    def finish_layers() -> None:
        for layer, layer_moments in moments.items():
            layer_moments.write_to(layer)
            hooks.pop(layer).remove()
        moments.clear()

    def record_inputs(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        moments.setdefault(layer, _ChannelMoments()).add(inputs[0])
        if not is_single_pass:
            raise _StopForward
        finish_layers()

    hooks = {layer: layer.register_forward_pre_hook(record_inputs) for layer in _list_batch_norm_layers(network)}
    network.eval()
    try:
        if is_single_pass and hooks:
            network(images.batch(torch.arange(len(images))))
        while hooks and not is_single_pass:
            for batch, image_count in images.batches():
                with contextlib.suppress(_StopForward):
                    network(batch[:image_count])
            if not moments:  # The remaining layers are never called.
                break
            finish_layers()
    finally:
        for hook in hooks.values():
            hook.remove()


class AdaBN(Method):
    """Replace the statistics of every batch norm layer, frozen or not, with those of the site's images."""

    def check(self, network: Network, train: Any = None) -> None:
        _check_body("adabn", network, train)
        if not _list_batch_norm_layers(network):
            raise UqbenchError(
                "adabn needs a model with batch norm layers, and this one has none. tent also adapts layer norm and "
                "group norm."
            )

    def fit_site_network(self, network: Network, images: Images) -> None:
        self.check(network)
        _check_image_count("adabn", images)
        estimate_batch_norm(network, images)


def compute_mean_entropy(logits: Tensor, outcome_shape: Sequence[int]) -> Tensor:
    """Return the entropy of a network's `logits`, averaged over the cases and any findings."""
    log_probabilities = F.log_softmax(logits.reshape(-1, *outcome_shape), -1)
    return -(log_probabilities.exp() * log_probabilities).sum(-1).mean()


@contextlib.contextmanager
def _train_normalisation(network: Network, parameters: list[nn.Parameter]) -> Iterator[None]:
    """Enable gradients for only `parameters`, in fp32, and let batch norm use each batch's statistics."""
    original_flags = {parameter: parameter.requires_grad for parameter in network.parameters()}
    half_type = network.half_type
    network.eval().requires_grad_(False)
    network.half_type = None
    for parameter in parameters:
        parameter.requires_grad_(True)
    for layer in network.modules():
        layer.training = isinstance(layer, _BATCH_NORM_TYPES)
    try:
        with torch.enable_grad():
            yield
    finally:
        network.eval().zero_grad()
        network.half_type = half_type
        for parameter, requires_grad in original_flags.items():
            parameter.requires_grad_(requires_grad)


class Tent(Method):
    """Minimise the entropy of the site's predictions over the scales and offsets of the normalisation layers.

    Batch norm uses each batch's statistics during the steps, and afterwards those of all the images.
    """

    options: TentOptions

    def check(self, network: Network, train: Any = None) -> None:
        _check_body("tent", network, train)
        if not _list_affine_parameters(network):
            raise UqbenchError(
                "tent needs a model with batch, layer, group or instance norm layers that have affine parameters, and "
                "this one has none. Use a method that corrects the outputs, such as align."
            )

    def fit_site_network(self, network: Network, images: Images) -> None:
        self.check(network)
        _check_image_count("tent", images)
        parameters = _list_affine_parameters(network)
        optimizer = torch.optim.Adam(parameters, self.options.lr)
        max_batch_size = max(_MIN_BATCH_SIZE, _MAX_TRAINING_PIXELS // network.task.geometry.pixels)
        batch_count = math.ceil(len(images) / min(self.options.batch_size, max_batch_size))
        rng = np.random.default_rng(0)
        with _train_normalisation(network, parameters):
            for _ in range(self.options.epochs):
                for indices in torch.from_numpy(rng.permutation(len(images))).tensor_split(batch_count):
                    optimizer.zero_grad()
                    compute_mean_entropy(network(images.batch(indices)), network.task.outcomes).backward()
                    optimizer.step()
        estimate_batch_norm(network, images)
