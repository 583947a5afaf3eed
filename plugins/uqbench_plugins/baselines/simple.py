"""The softmax baseline, DropConnect, deep ensembles and test-time augmentation."""

import dataclasses
from collections.abc import Callable

from uqbench.nn import (
    Fold,
    MaskedLinear,
    Method,
    Network,
    Prediction,
    Sampler,
    draw_warps,
    mask_dense_layers,
    sample_passes,
)
from uqbench_plugins.baselines import DropConnectOptions, EnsembleOptions, ViewOptions


class Softmax(Method):
    """The baseline of Hendrycks and Gimpel 2017, scored by entropy."""

    exportable = True

    def sampler(self, fold: Fold) -> Sampler:
        return super().sampler(fold)


class DropConnect(Method):
    """DropConnect (Wan et al. 2013) as Monte Carlo passes (Mobiny et al. 2021), in the head."""

    options: DropConnectOptions
    exportable = True

    def adapt(self, network: Network) -> None:
        mask_dense_layers(network, lambda linear: MaskedLinear(linear, self.options.rate))

    def sampler(self, fold: Fold) -> Sampler:
        return sample_passes(fold, MaskedLinear, self.options.passes)


class Ensemble(Method):
    """Deep ensembles (Lakshminarayanan et al. 2017), without adversarial training."""

    options: EnsembleOptions
    exportable = True

    def wrap(self, fold: Fold, inner: Callable[[Fold], Sampler]) -> Sampler:
        samplers = [inner(fold.member(member_index)) for member_index in range(self.options.members)]
        return lambda images: Prediction.pooled([sample(images) for sample in samplers])


def _scale_rotation_range(degrees: float, factor: float) -> float:
    """Scale a limited rotation range. An unlimited one is kept, since such images have no canonical orientation."""
    return degrees if degrees >= 180 else factor * degrees


class TestTimeAugmentation(Method):
    """Test-time augmentation (Ayhan and Berens 2018).

    The views are milder than the training augmentation, which can crop anatomy.
    """

    options: ViewOptions
    exportable = True

    def wrap(self, fold: Fold, inner: Callable[[Fold], Sampler]) -> Sampler:
        sample = inner(fold)
        training_augmentation = fold.traits.augmentation
        strength = self.options.strength
        view_augmentation = dataclasses.replace(
            training_augmentation,
            degrees=_scale_rotation_range(training_augmentation.degrees, strength),
            tilt=_scale_rotation_range(training_augmentation.tilt, strength),
            scale=strength * training_augmentation.scale,
            shift=strength * training_augmentation.shift,
        )
        warps = draw_warps(view_augmentation, self.options.views - 1, fold.rng("views"), fold.traits.volume)
        return lambda images: Prediction.pooled([sample(images), *(sample(images.warped(warp)) for warp in warps)])
