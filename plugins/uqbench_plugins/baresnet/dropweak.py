"""MC DropWeak (Cifci 2023): dropout of units, DropConnect graded by magnitude, and zeroing of weak weights."""

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from uqbench import UqbenchError
from uqbench.nn import Fold, MaskedLinear, MaskedWeights, Method, Network, Sampler, mask_dense_layers, sample_passes
from uqbench_plugins.baresnet import DropWeakOptions

_LEVEL_COUNT = 1 << 16


def compute_magnitude_ranks(weights: Tensor) -> Tensor:
    """Return, for each weight, the fraction of `weights` that is smaller in magnitude, in [0, 1).

    Magnitudes are quantised to 65,536 levels and counted, which is much faster than sorting at every step.
    """
    magnitudes = weights.detach().abs().flatten()
    levels = (magnitudes * ((_LEVEL_COUNT - 1) / magnitudes.max().clamp(min=1e-30))).nan_to_num_(0).long()
    counts = magnitudes.new_zeros(_LEVEL_COUNT).scatter_add_(0, levels, torch.ones_like(magnitudes))
    return ((counts.cumsum(0) - counts) / len(levels)).gather(0, levels).view_as(weights)


def apply_dropweak(weights: Tensor, rate: float, options: DropWeakOptions) -> tuple[Tensor, Tensor]:
    """Return `weights` with the smallest zeroed, and each weight's keep probability for a mean drop `rate`."""
    ranks = compute_magnitude_ranks(weights)
    keep_probabilities = 1 - 2 * rate * (1 - ranks) if options.graded else torch.full_like(ranks, 1 - rate)
    # A straight-through estimator: a zeroed weight still receives its gradient, so it can grow again.
    return weights - (weights * (ranks < options.weak)).detach(), keep_probabilities


class DropWeakLinear(MaskedLinear):
    """A dense layer of the head, with DropWeak on its weights and dropout on its inputs."""

    def __init__(self, linear: nn.Linear, options: DropWeakOptions) -> None:
        super().__init__(linear, options.rate, options.unit_rate)
        self.options = options

    def weights_and_keep(self) -> tuple[Tensor, Tensor]:
        return apply_dropweak(self.weight, self.rate, self.options)


class DropWeakWeights(MaskedWeights):
    """A parametrization that applies DropWeak to the weights of a layer in the body."""

    def __init__(self, options: DropWeakOptions) -> None:
        super().__init__(options.body_rate)
        self.options = options

    def weights_and_keep(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        return apply_dropweak(weights, self.rate, self.options)


class DropWeak(Method):
    options: DropWeakOptions

    @property
    def exportable(self) -> bool:  # type: ignore[override]
        """With dropweak.where=body, each pass would need its own copy of the body's weights."""
        return self.options.where != "body"

    def adapt(self, network: Network) -> None:
        if self.options.where != "model":
            network.dense = network.linear_places()
        mask_dense_layers(network, lambda linear: DropWeakLinear(linear, self.options))
        if self.options.where == "body":
            trainable_layers = [layer for layer in network.weighted_layers() if layer.weight.requires_grad]
            if not trainable_layers:
                raise UqbenchError(
                    "dropweak.where=body requires a trainable body, but this model's body is frozen. "
                    "Set dropweak.where=head."
                )
            for layer in trainable_layers:
                parametrize.register_parametrization(layer, "weight", DropWeakWeights(self.options), unsafe=True)

    def sampler(self, fold: Fold) -> Sampler:
        return sample_passes(fold, (DropWeakLinear, DropWeakWeights), self.options.passes)
