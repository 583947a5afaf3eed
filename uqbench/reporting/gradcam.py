"""Grad-CAM and Guided Grad-CAM (Selvaraju et al. 2017), averaged over sampled networks."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uqbench.nn.images import Images
from uqbench.nn.network import Network, Stage
from uqbench.nn.stochastic import SamplingState, Stochastic

_SAMPLE_COUNT = 10
_MIN_FEATURE_MAP_SIZE = 4
_ACTIVATIONS = (nn.ReLU, nn.ReLU6, nn.PReLU, nn.SiLU, nn.GELU, nn.Hardswish)


def _to_feature_maps(activations: Tensor, stage: Stage) -> Tensor:
    """Reshape the output of `stage` to `[cases, channels, *spatial]`, dropping a transformer's class tokens."""
    if activations.ndim == 3:
        edge_length = math.isqrt(activations.shape[1])
        activations = activations[:, -edge_length * edge_length :].unflatten(1, (edge_length, edge_length))
    return activations.movedim(stage.axis, 1).float()


def _block_negative_gradients(layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
    """Clamp the gradient of `output` at 0. This is the forward hook of guided backpropagation."""
    output = output.clone()
    output.register_hook(lambda gradient: gradient.clamp(min=0))
    return output


def _compute_class_score(
    network: Network, images: Tensor, logit_indices: Tensor, *, guided: bool
) -> tuple[Tensor, dict[Stage, Tensor]]:
    """Return the sum over `images` of the centred logits at `logit_indices`, and the output of each stage.

    If `guided`, backpropagation through the body's activation functions passes only positive gradients.
    """
    stage_outputs: dict[Stage, Tensor] = {}

    def register_capture_hook(stage: Stage) -> torch.utils.hooks.RemovableHandle:
        def capture_output(layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
            stage_outputs[stage] = output
            return output.clone()

        return network.body.get_submodule(stage.path).register_forward_hook(capture_output)

    hooks = [register_capture_hook(stage) for stage in network.stages]
    if guided:
        activations = [layer for layer in network.body.modules() if isinstance(layer, _ACTIVATIONS)]
        hooks += [layer.register_forward_hook(_block_negative_gradients) for layer in activations]
    logits = network(images)
    for hook in hooks:
        hook.remove()
    # Centre the logits of each softmax, since it is invariant to a common offset.
    logits = logits.unflatten(1, network.task.outcomes)
    centred_logits = (logits - logits.mean(-1, keepdim=True)).flatten(1)
    return centred_logits.gather(1, logit_indices[:, None]).sum(), stage_outputs


def _compute_guided_gradient(network: Network, images: Tensor, logit_indices: Tensor) -> Tensor:
    """Return the magnitude of each pixel's guided gradient, as the maximum over channels."""
    images = images.clone().requires_grad_()
    class_score, _ = _compute_class_score(network, images, logit_indices, guided=True)
    return torch.autograd.grad(class_score, images)[0].abs().amax(1)


def _select_stage(stages: Sequence[Stage], stage_outputs: dict[Stage, Tensor]) -> Stage:
    """Return the deepest stage whose feature map is large enough to localise, or else the first stage."""
    if stage_outputs[stages[-1]].ndim == 3 and len(stages) > 1:
        stages = stages[:-1]  # The patch tokens of a transformer's last stage do not affect the logits.
    for stage in reversed(stages):
        if _to_feature_maps(stage_outputs[stage], stage).shape[-1] >= _MIN_FEATURE_MAP_SIZE:
            return stage
    return stages[0]


def _compute_activation_map(network: Network, images: Tensor, logit_indices: Tensor) -> Tensor:
    """Return the class activation map of one forward pass, resized to the spatial shape of `images`."""
    images = images.clone().requires_grad_()
    class_score, stage_outputs = _compute_class_score(network, images, logit_indices, guided=False)
    stage = _select_stage(network.stages, stage_outputs)
    gradient = _to_feature_maps(torch.autograd.grad(class_score, stage_outputs[stage])[0], stage)
    channel_weights = gradient.mean(list(range(2, gradient.ndim)), keepdim=True)
    feature_maps = _to_feature_maps(stage_outputs[stage].detach(), stage)
    activation_map = (channel_weights * feature_maps).sum(1, keepdim=True).relu()
    return F.interpolate(activation_map, images.shape[2:], mode=network.task.geometry.interpolation)[:, 0]


def _compute_case_maxima(heatmaps: Tensor) -> Tensor:
    return heatmaps.amax(list(range(1, heatmaps.ndim)), keepdim=True).clamp(min=1e-20)


@torch.enable_grad()
def compute_gradcam(networks: Sequence[Network], cases: Images, logit_indices: np.ndarray) -> list[np.ndarray]:
    """Return the images of `cases`, the mean and standard deviation of Grad-CAM, and Guided Grad-CAM.

    If the body declares no stages, return only the images. Heatmaps have the images' spatial shape. Each case's mean
    and standard deviation are divided by the maximum of its mean, and its guided heatmap by its own maximum.

    networks: Sampled through their stochastic layers. They are modified: mixed precision and the sampling state are
        not restored.
    logit_indices: For each case, the index of the logit to explain.
    """
    if len(cases) > 1 and networks[0].task.volume:  # One volume at a time, to limit memory.
        per_case = [
            compute_gradcam(networks, cases.take([index]), logit_indices[index : index + 1])
            for index in range(len(cases))
        ]
        return [np.concatenate(arrays) for arrays in zip(*per_case, strict=True)]
    images = cases.batch(torch.arange(len(cases)))
    index_tensor = torch.from_numpy(logit_indices).to(images.device)
    if not networks[0].stages:
        return [images.cpu().numpy()]
    rng = np.random.default_rng(0)
    activation_maps = []
    guided_gradients = []
    for network in networks:
        network.half_type = None
        stochastic_layers = [layer for layer in network.modules() if isinstance(layer, Stochastic)]
        for layer in stochastic_layers:
            layer.sampling = None
        guided_gradients.append(_compute_guided_gradient(network, images, index_tensor))
        for _ in range(math.ceil(_SAMPLE_COUNT / len(networks))):
            for layer in stochastic_layers:
                layer.sampling = SamplingState(1, rng, len(images))
            activation_maps.append(_compute_activation_map(network, images, index_tensor))
    samples = torch.stack(activation_maps)
    mean = samples.mean(0)
    guided = torch.stack(guided_gradients).mean(0) * mean
    mean_maxima = _compute_case_maxima(mean)
    outputs = (images, mean / mean_maxima, samples.std(0) / mean_maxima, guided / _compute_case_maxima(guided))
    return [tensor.cpu().numpy() for tensor in outputs]
