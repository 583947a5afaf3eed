"""A method in one file: uncertainty as the Mahalanobis distance from the nearest class, in the model's features.

uqbench run --plugin examples/mahalanobis.py --model resnet18 --uq mahalanobis
"""

from dataclasses import dataclass

import torch
from torch import Tensor

import uqbench
from uqbench.nn import Fold, Images, Method, Prediction, Sampler


@dataclass(frozen=True)
class Options:
    shrinkage: float = uqbench.option(
        0.1, "Shrinkage of the covariance towards a multiple of the identity.", above=0, most=1
    )


class Mahalanobis(Method):
    """Predict with the network's head, and add the distance as a score."""

    options: Options
    uncertainty = "distance"

    def sampler(self, fold: Fold) -> Sampler:
        # `keep` stores the result with the run, so that it can predict later without the training data.
        state = fold.keep("mahalanobis", lambda: self.fit_gaussians(fold))

        def sample(images: Images) -> Prediction:
            features = fold.features(images)
            distances = torch.cdist(features.cpu().double() @ state["whitening"], state["centres"])
            return Prediction.from_logits(fold.network.head(features), distance=distances.min(1).values)

        return sample

    def fit_gaussians(self, fold: Fold) -> dict[str, Tensor]:
        """Return the whitening matrix of the classes' shared covariance, and the whitened class means."""
        features = fold.features(fold.train.images).cpu().double()
        classes, class_indices = fold.train.labels.cpu().unique(return_inverse=True)
        class_means = torch.stack([features[class_indices == index].mean(0) for index in range(len(classes))])
        variances, axes = torch.linalg.eigh((features - class_means[class_indices]).T.cov())
        whitening = axes * variances.lerp(variances.mean(), self.options.shrinkage).rsqrt()
        return {"whitening": whitening, "centres": class_means @ whitening}


@uqbench.hookimpl
def uqbench_methods() -> list[uqbench.MethodSpec]:
    return [uqbench.MethodSpec("mahalanobis", "Distance from the nearest class's features.", Mahalanobis, Options)]
