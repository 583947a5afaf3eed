"""Chooses a calibrator for a site, or none, by cross-validation over its labelled patients."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from uqbench.config.run_config import ConfiguredComponent
from uqbench.data.contract import Traits
from uqbench.data.group_folds import assign_group_folds, list_fold_indices
from uqbench.pipeline.composition import Composition
from uqbench.results.fold_artifacts import CalibrationData
from uqbench.sites.methods import NO_CHANGE
from uqbench.task.prediction import Prediction

FOLD_COUNT = 5
MAX_CASE_COUNT = 4000
"""The choice is made on random patients with about this many cases, if the site has more."""
MARGIN = 2.0
"""The most flexible candidate is chosen, unless another's NLL is lower by this many standard errors.

The candidates' priors already favour no change, and with few patients cross-validation is too noisy to improve on
them. benchmarks/adaptation_priors.py compares this rule with others.
"""
_MIN_PROBABILITY = 1e-12


@dataclass(frozen=True)
class Selection:
    """The chosen calibrator, if any, and the cross-validated NLL of each candidate by name."""

    choices: Sequence[ConfiguredComponent[Any]]
    losses: dict[str, float]


def select_calibrator(
    candidates: Sequence[ConfiguredComponent[Any]], data: CalibrationData, traits: Traits, rng: np.random.Generator
) -> Selection:
    """Choose among no change and `candidates`, which are in order of flexibility, on the labelled cases in `data`."""
    subsample_count = -(-len(data.labels) // MAX_CASE_COUNT)
    data = data.take(np.flatnonzero(assign_group_folds(data.groups, subsample_count, rng) == 0))
    _, group_indices = np.unique(data.groups, return_inverse=True)
    if group_indices.max() < 1:
        return Selection([], {})
    class_mask = traits.target.compute_class_mask(data.labels)
    folds = list_fold_indices(assign_group_folds(data.groups, FOLD_COUNT, rng, class_mask))

    def cross_validate(fit: Callable[[CalibrationData], Callable[[Prediction], Prediction]]) -> np.ndarray:
        losses = np.empty(len(data.labels))
        for fit_indices, test_indices in folds:
            test = data.take(test_indices)
            assert isinstance(test.prediction, Prediction)
            losses[test_indices] = _compute_case_losses(fit(data.take(fit_indices))(test.prediction), test.labels)
        return losses

    losses = {NO_CHANGE: cross_validate(lambda _: lambda prediction: prediction)}
    for candidate in candidates:
        fit = functools.partial(Composition([candidate]).fit_calibrators, traits=traits)
        losses[candidate.name] = cross_validate(fit)
    mean_losses = {name: float(case_losses.mean()) for name, case_losses in losses.items()}
    default_name = candidates[-1].name
    better_names = [name for name in losses if _is_improvement(losses[default_name] - losses[name], group_indices)]
    selected_name = min(better_names, key=mean_losses.__getitem__, default=default_name)
    return Selection([candidate for candidate in candidates if candidate.name == selected_name], mean_losses)


def _compute_case_losses(prediction: Prediction, labels: np.ndarray) -> np.ndarray:
    """Return each case's NLL, as a mean over the findings whose label is known."""
    label_indices = np.maximum(labels, 0)[..., None]
    probabilities = np.take_along_axis(prediction.probabilities, label_indices, -1).reshape(len(labels), -1)
    known_mask = labels.reshape(len(labels), -1) >= 0
    losses = -np.log(np.maximum(probabilities, _MIN_PROBABILITY)) * known_mask
    return np.asarray(losses.sum(1) / known_mask.sum(1))


def _is_improvement(gains: np.ndarray, group_indices: np.ndarray) -> bool:
    """Return whether the mean of the cases' `gains` exceeds `MARGIN` cluster-robust standard errors."""
    residual_sums = np.bincount(group_indices, gains - gains.mean())
    standard_error = np.sqrt(len(residual_sums) * residual_sums.var(ddof=1)) / len(gains)
    return bool(gains.mean() > MARGIN * standard_error)
