"""The base class of the detectors, and the detectors that read only the network's logits."""

from collections.abc import Callable

import torch
from torch import Tensor

from uqbench.nn import Fold, Images, Method, Sampler

Scorer = Callable[[Images], Tensor]
"""A function from images to one score for each case. A higher score means further out of distribution."""


class Detector(Method):
    """Add one score, named `score_name`, to the prediction of the wrapped sampler.

    With several findings, a detector that is `by_finding` scores each finding, and any other scores the case.
    """

    score_name: str

    def fit_scorer(self, fold: Fold) -> Scorer:
        """Fit the detector to `fold`, and return the function that computes its score."""
        raise NotImplementedError

    def wrap(self, fold: Fold, inner: Callable[[Fold], Sampler]) -> Sampler:
        sample = inner(fold)
        if self.by_finding and fold.task.findings:
            scorer = _stack_scorers([self.fit_scorer(finding_fold) for finding_fold in fold.by_finding().values()])
        else:
            scorer = self.fit_scorer(fold)
        return lambda images: sample(images).with_scores(**{self.score_name: scorer(images)})


def _stack_scorers(scorers: list[Scorer]) -> Scorer:
    """Combine one scorer for each finding into one whose scores have the shape `[cases, findings]`."""
    return lambda images: torch.stack([scorer(images) for scorer in scorers], 1)


def compute_logits(fold: Fold, images: Images) -> Tensor:
    """Return the deterministic logits `[cases, classes]` of the fold's network."""
    logits: Tensor = fold.network.head(fold.features(images))
    return logits


class Energy(Detector):
    """The energy score (Liu et al. 2020), at temperature 1."""

    uncertainty = "energy"
    score_name = "energy"
    by_finding = True
    exportable = True

    def fit_scorer(self, fold: Fold) -> Scorer:
        return lambda images: -compute_logits(fold, images).logsumexp(1)


class MaxLogit(Detector):
    """The negative of the maximum logit (Hendrycks et al. 2022)."""

    uncertainty = "max_logit"
    score_name = "max_logit"
    by_finding = True
    exportable = True

    def fit_scorer(self, fold: Fold) -> Scorer:
        return lambda images: -compute_logits(fold, images).amax(1)
