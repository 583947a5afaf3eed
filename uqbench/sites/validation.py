"""Scores an adaptation on the site's patients that it was not fitted on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from uqbench.data.group_folds import assign_group_folds, list_fold_indices
from uqbench.pipeline.site_sets import NETWORK_FOLD_COUNT, OUTPUT_FOLD_COUNT
from uqbench.results.adaptation import CurvePoint, DrawSummary, ScoringScheme
from uqbench.results.fold_artifacts import InMemoryFold, LabelledPrediction
from uqbench.results.pooling import FoldResults, PooledPredictions
from uqbench.scoring import scorecard
from uqbench.sites.fitting import FittedSite, SiteFitter
from uqbench.targets.base import DecisionRules
from uqbench.task.prediction import Prediction
from uqbench.util import progress
from uqbench.util.errors import UqbenchError

DRAW_COUNT = 20
NETWORK_DRAW_COUNT = 3
CURVE_METRICS = ("accuracy", "ece", "nll", "auroc", "sensitivity", "specificity", "coverage", "set_size")
MAX_CURVE_CASE_COUNT = 5000
"""Each draw of a learning curve is scored on a random sample of at most this many cases."""


@dataclass(frozen=True)
class SiteScores:
    """The final fit, and the predictions that score it. Their `ids` are indices into the site's cases.

    after, before: the adapted and the unadapted predictions of the same cases; None if the site has no labels.
    """

    final: FittedSite
    scheme: ScoringScheme
    after: PooledPredictions | None = None
    before: PooledPredictions | None = None


def cross_validate(fitter: SiteFitter) -> SiteScores:
    """Fit on all cases, and score the whole procedure, with any choice of a method, by cross-validation."""
    site = fitter.site
    all_indices = np.arange(len(site.labels))
    final = fitter.fit(all_indices)
    if not fitter.labelled_mask.any():
        return SiteScores(final, "none")
    fold_count = NETWORK_FOLD_COUNT if fitter.network_methods else OUTPUT_FOLD_COUNT
    class_mask = fitter.target.compute_class_mask(site.labels)
    fold_indices = assign_group_folds(site.groups, fold_count, np.random.default_rng(fitter.seed), class_mask)
    fits = []
    test_partitions = []
    with progress.bar("Cross-validation", fold_count) as advance:
        for fit_indices, other_indices in list_fold_indices(fold_indices):
            test_indices = other_indices[fitter.labelled_mask[other_indices]]
            if len(test_indices):
                fits.append(fitter.fit(fit_indices))
                test_partitions.append(test_indices)
            advance()
    return _score_fits(fitter, final, "cross-validation", fits, test_partitions)


def score_hold_out(fitter: SiteFitter, patient_count: int) -> SiteScores:
    """Fit on `patient_count` random labelled patients, and score that fit on the others."""
    fit_indices, test_indices = draw_patients(fitter, patient_count, 0)
    final = fitter.fit(fit_indices)
    return _score_fits(fitter, final, "hold-out", [final], [test_indices])


def draw_patients(fitter: SiteFitter, patient_count: int, draw_index: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the cases of `patient_count` random labelled patients, and the labelled cases of the other patients."""
    groups = fitter.site.groups
    labelled_groups = np.unique(groups[fitter.labelled_mask])
    drawn_groups = np.random.default_rng([fitter.seed, draw_index]).permutation(labelled_groups)[:patient_count]
    drawn_mask = np.isin(groups, drawn_groups)
    return np.flatnonzero(drawn_mask), np.flatnonzero(~drawn_mask & fitter.labelled_mask)


def _score_fits(
    fitter: SiteFitter,
    final: FittedSite,
    scheme: ScoringScheme,
    fits: Sequence[FittedSite],
    test_partitions: Sequence[np.ndarray],
) -> SiteScores:
    after = [make_fold(fitter, fit, indices) for fit, indices in zip(fits, test_partitions, strict=True)]
    reference, prediction, uncertainty_name = fitter.predict_before()
    before = [
        _make_fold(fitter, uncertainty_name, reference, prediction.take(indices), indices)
        for indices in test_partitions
    ]
    return SiteScores(
        final, scheme, FoldResults(after).pool_predictions("test"), FoldResults(before).pool_predictions("test")
    )


def make_fold(fitter: SiteFitter, fitted: FittedSite, test_indices: np.ndarray) -> InMemoryFold:
    """Return a fold whose validation cases are those that `fitted` was fitted on."""
    validation_prediction = fitted.predict(fitted.fit_indices)
    uncertainty_name = fitted.fit.composition.uncertainty
    return _make_fold(fitter, uncertainty_name, validation_prediction, fitted.predict(test_indices), test_indices)


def fit_rules(fitter: SiteFitter, fitted: FittedSite, fitted_prediction: Prediction) -> DecisionRules:
    """Return the thresholds and guarantees of `fitted`, given its prediction of the cases that it was fitted on."""
    uncertainty_name = fitted.fit.composition.uncertainty
    fold = _make_fold(fitter, uncertainty_name, fitted_prediction, fitted_prediction, fitted.fit_indices)
    return FoldResults([fold]).rules


def _make_fold(
    fitter: SiteFitter, uncertainty_name: str, validation: Prediction, test: Prediction, test_indices: np.ndarray
) -> InMemoryFold:
    site = fitter.site
    no_values = np.empty(0)  # Only the prediction of the validation cases is read, to fit the referral threshold.
    predictions = {
        "validation": LabelledPrediction(validation, no_values, no_values, no_values),
        "test": LabelledPrediction(test, test_indices, site.groups[test_indices], site.labels[test_indices]),
    }
    return InMemoryFold.create(fitter.target, uncertainty_name, predictions)


def compute_learning_curve(fitter: SiteFitter, patient_counts: Sequence[int]) -> list[CurvePoint]:
    """Return the metrics on the other patients after fitting on each of `patient_counts`, over random draws."""
    draw_count = NETWORK_DRAW_COUNT if fitter.network_methods else DRAW_COUNT
    points = []
    with progress.bar("Learning curve", draw_count * len(patient_counts)) as advance:
        for patient_count in patient_counts:
            draws = []
            for draw_index in range(draw_count):
                if values := _score_draw(fitter, patient_count, draw_index):
                    draws.append(values)
                advance()
            points.append(CurvePoint(patient_count, len(draws), _summarise_draws(draws)))
    return points


def _score_draw(fitter: SiteFitter, patient_count: int, draw_index: int) -> dict[str, float] | None:
    """Return the metrics of one draw, or None if its patients lack a class that a method needs."""
    fit_indices, test_indices = draw_patients(fitter, patient_count, draw_index)
    test_indices = np.sort(np.random.default_rng(draw_index).permutation(test_indices)[:MAX_CURVE_CASE_COUNT])
    try:
        fold = make_fold(fitter, fitter.fit(fit_indices), test_indices)
    except UqbenchError:
        return None
    estimates, _ = scorecard.estimate_metrics(FoldResults([fold]).pool_predictions("test").rows, CURVE_METRICS, 0)
    return {name: estimate.value for name, estimate in estimates.items() if math.isfinite(estimate.value)}


def _summarise_draws(draws: Sequence[dict[str, float]]) -> dict[str, DrawSummary]:
    summaries = {}
    for name in CURVE_METRICS:
        if values := [draw[name] for draw in draws if name in draw]:
            low, high = np.quantile(values, [0.1, 0.9]).tolist()
            summaries[name] = DrawSummary(float(np.mean(values)), low, high)
    return summaries
