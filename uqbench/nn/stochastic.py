"""Layers that compute many Monte Carlo passes in one call.

Each pass is one sampled network, the same for every image, so a prediction does not depend on its batch.
The first sampled layer turns `cases` rows into `passes * cases`, so all earlier layers run once.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

_WEIGHT_CHUNK_SIZE = 1 << 23


@dataclass
class SamplingState:
    """The state of a `Stochastic` layer during Monte Carlo sampling.

    pass_count: the number of passes.
    rng: the source of the noise.
    case_count: the number of cases in the current batch.
    noise: drawn at the first batch, and reused for all others.
    is_input_repeated: whether the network's input already has a copy of the cases for each pass.
    """

    pass_count: int
    rng: np.random.Generator
    case_count: int = 0
    noise: Tensor | None = None
    is_input_repeated: bool = False


def keep_masks(keep: Tensor, passes: int, rng: np.random.Generator) -> Tensor:
    """Draw boolean masks `[passes, *keep.shape]`, which are identical on every device.

    keep: the probability that each element is true.
    passes: the number of masks.
    rng: the source of the random bits.
    """
    element_count = passes * keep.numel()
    word_count = -(-element_count // 4)  # Each 64-bit word gives four 16-bit draws.
    draws = rng.bit_generator.random_raw(word_count).view(np.int16)[:element_count]
    # Of the 65,536 values of an int16, from -32,768, the fraction `keep` is at most the threshold.
    thresholds = (keep * 65536 - 32769).round().clamp(min=-32768).to(torch.int16)
    return torch.from_numpy(draws).to(keep.device).view(passes, *keep.shape) <= thresholds


class Stochastic(nn.Module):
    """The base class of layers whose randomness `sample_passes` can enable while batch norm stays frozen."""

    sampling: SamplingState | None = None

    def plain(self, x: Tensor) -> Tensor:
        """Run the ordinary forward pass on `x`: random in training mode, and deterministic otherwise."""
        raise NotImplementedError

    def draw(self, example: Tensor, passes: int, rng: np.random.Generator) -> Tensor:
        """Draw the noise of all `passes` from `rng`. `example` has the shape and device of one case's input."""
        raise NotImplementedError

    def sampled(self, x: Tensor, noise: Tensor) -> Tensor:
        """Apply the `noise` from `draw` to `x`, `[1 or passes, cases, ...]`, and return `[passes, cases, ...]`."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        """Apply `sampled` to `x` during Monte Carlo sampling, and `plain` otherwise."""
        state = self.sampling
        if state is None:
            return self.plain(x)
        if state.noise is None:
            state.noise = self.draw(x[0], state.pass_count, state.rng)
        leading_shape = (state.pass_count, -1) if state.is_input_repeated else (-1, state.case_count)
        return self.sampled(x.unflatten(0, leading_shape), state.noise).flatten(0, 1)


class Dropout(Stochastic):
    """Dropout of single units or of whole channels.

    rate: the probability of dropping each one.
    axis: the axis of the channels to drop. None drops single units.
    """

    def __init__(self, rate: float, axis: int | None = None) -> None:
        super().__init__()
        self.rate = rate
        self.axis = axis

    def _get_mask_shape(self, x: Tensor) -> list[int]:
        """Return the shape of the mask for one case of the batch `x`."""
        if self.axis is None:
            return list(x.shape[1:])
        return [size if axis == self.axis % x.ndim else 1 for axis, size in enumerate(x.shape)][1:]

    def plain(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        return x * F.dropout(x.new_ones(len(x), *self._get_mask_shape(x)), self.rate)

    def draw(self, example: Tensor, passes: int, rng: np.random.Generator) -> Tensor:
        keep_probabilities = torch.full(self._get_mask_shape(example[None]), 1 - self.rate, device=example.device)
        return (keep_masks(keep_probabilities, passes, rng) / keep_probabilities).to(example.dtype)

    def sampled(self, x: Tensor, noise: Tensor) -> Tensor:
        return x * noise[:, None]


def _drop_weights(weights: Tensor, keep_probabilities: Tensor) -> Tensor:
    """Zero random `weights`, and scale the others so that the expected value does not change."""
    return weights * ((torch.rand_like(keep_probabilities) < keep_probabilities) / keep_probabilities)


class MaskedWeights(Stochastic):
    """A parametrization, for `torch.nn.utils.parametrize`, that drops single weights of any layer.

    A layer has one set of weights at a time, so the whole network runs once for each pass.

    rate: the probability of dropping each weight.
    """

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def weights_and_keep(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the effective weights, given the layer's `weights`, and the probability of keeping each one."""
        return weights, torch.full_like(weights, 1 - self.rate)

    def forward(self, x: Tensor) -> Tensor:
        """Return the layer's weights `x`, masked during training and Monte Carlo sampling."""
        weights, keep_probabilities = self.weights_and_keep(x)
        state = self.sampling
        if state is None:
            return _drop_weights(weights, keep_probabilities) if self.training else weights
        if state.noise is None:
            state.noise = keep_masks(keep_probabilities, 1, state.rng)[0]
        return weights * (state.noise / keep_probabilities)


class MaskedLinear(Stochastic):
    """A linear layer that drops single weights (DropConnect), and optionally input units.

    linear: the layer whose weight and bias it shares.
    rate: the probability of dropping each weight.
    unit_rate: the probability of dropping each input unit.
    """

    def __init__(self, linear: nn.Linear, rate: float, unit_rate: float = 0.0) -> None:
        super().__init__()
        self.weight = linear.weight
        self.bias = linear.bias
        self.rate = rate
        self.unit_rate = unit_rate

    def weights_and_keep(self) -> tuple[Tensor, Tensor]:
        """Return the effective weights, and the probability of keeping each one."""
        return self.weight, torch.full_like(self.weight, 1 - self.rate)

    def plain(self, x: Tensor) -> Tensor:
        weights, keep_probabilities = self.weights_and_keep()
        if self.training:
            weights = _drop_weights(weights, keep_probabilities)
        return F.linear(F.dropout(x, self.unit_rate, self.training), weights, self.bias)

    def draw(self, example: Tensor, passes: int, rng: np.random.Generator) -> Tensor:
        weights, keep_probabilities = self.weights_and_keep()
        unit_keep_probabilities = torch.full_like(keep_probabilities[:1], 1 - self.unit_rate)
        unit_masks = keep_masks(unit_keep_probabilities, passes, rng)
        # A dropped unit is a dropped column of weights, so the inputs need no copy for each pass.
        masks = keep_masks(keep_probabilities, passes, rng).logical_and_(unit_masks)
        return masks.view(torch.uint8).float().mul_(weights / (keep_probabilities * unit_keep_probabilities))

    def sampled(self, x: Tensor, noise: Tensor) -> Tensor:
        if x.ndim > 3:  # It has an axis of tokens, or the spatial axes of a feature map.
            return self.sampled(x.flatten(1, -2).float(), noise).unflatten(1, x.shape[1:-1])
        has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
        if len(x) == 1 and x.is_cpu and not torch.is_grad_enabled() and has_onednn:
            outputs = _multiply_with_onednn(x[0], noise)
        else:
            outputs = x.expand(len(noise), -1, -1).bmm(noise.mT)
        return outputs if self.bias is None else outputs.add_(self.bias)


def _multiply_with_onednn(inputs: Tensor, weights: Tensor) -> Tensor:
    """Return `[passes, cases, outputs]`, from `inputs` `[cases, features]` and `weights` `[passes, outputs, features]`.

    All passes form one wide layer, which oneDNN multiplies twice as fast as torch's BLAS on AMD's CPUs. It copies the
    weights, so they are passed in chunks.
    """
    onednn_inputs = inputs.to_mkldnn()
    weight_chunks = weights.flatten(0, 1).split(max(1, _WEIGHT_CHUNK_SIZE // weights.shape[2]))
    output_chunks = [F.linear(onednn_inputs, chunk).to_dense() for chunk in weight_chunks]
    outputs = torch.cat(output_chunks, 1) if len(output_chunks) > 1 else output_chunks[0]
    return outputs.unflatten(1, weights.shape[:2]).transpose(0, 1)
