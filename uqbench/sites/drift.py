"""Test a site's predictions for drift from the source's validation cases. Labels are never read."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from uqbench.data.contract import Traits
from uqbench.results import rounding
from uqbench.results.drift_types import DriftMeasure, DriftResult, MeasureKind
from uqbench.scoring import drift
from uqbench.sites.cases import PredictedCases, SourceModel
from uqbench.task.prediction import MEAN_PROBABILITY_SCORES, Prediction
from uqbench.util.errors import UqbenchError

_WEIGHT_BY_KIND: dict[MeasureKind, float] = {
    "probability": 0.6,
    "predicted": 0.05,
    "tails": 0.05,
    "uncertainty": 0.3,
    "features": 1.0,
}
"""The relative weights of the e-values. The measures of one kind share its weight equally."""
_TAIL_QUANTILES = (0.1, 0.9)
_TIE_DECIMALS = 12
"""Rounded values that agree to this many decimals are tied: they differ only by floating-point error."""


@dataclass(frozen=True)
class _TestedMeasure:
    """A measure's test, and its mean on each side. `subject` is a class, a finding or None."""

    kind: MeasureKind
    subject: str | None
    test: drift.ShiftTest
    reference_mean: float | None = None
    site_mean: float | None = None


def detect_drift(source: SourceModel, site: PredictedCases, alpha: float) -> DriftResult:
    """Test `site` against the validation cases of `source`, at the level `alpha` over all measures and all calls."""
    reference = source.validation
    samples = drift.GroupedSamples.from_groups(reference.groups, site.groups)
    _require_groups(samples.reference_count, reference.unit, f"The validation set of {source.path}")
    _require_groups(samples.site_count, site.unit, f"The site {site.name}")

    tested = list(_test_outputs(samples, source, site))
    if reference.prediction.features is not None and site.prediction.features is not None:
        test = drift.compare_features(_sample_group_features(reference), _sample_group_features(site))
        tested.append(_TestedMeasure("features", None, test))

    kinds = [measure.kind for measure in tested]
    weights = np.array([_WEIGHT_BY_KIND[kind] / kinds.count(kind) for kind in kinds])
    log_e_values = np.array([measure.test.log_e_value for measure in tested])
    p_value, adjusted_p_values = drift.combine_e_values(log_e_values, weights)
    measures = [
        DriftMeasure(
            kind=measure.kind,
            subject=measure.subject,
            reference=measure.reference_mean,
            site=measure.site_mean,
            shift=measure.test.shift,
            p_value=adjusted_p_value,
            drift=adjusted_p_value <= alpha,
        )
        for measure, adjusted_p_value in zip(tested, adjusted_p_values.tolist(), strict=True)
    ]
    return DriftResult(
        drift=p_value <= alpha,
        p_value=p_value,
        alpha=alpha,
        fold=source.fold_index if source.run else None,
        uncertainty=source.uncertainty,
        reference={
            "name": reference.name,
            "n_cases": len(reference.groups),
            "n_groups": samples.reference_count,
            "unit": reference.unit,
        },
        site={"name": site.name, "n_cases": len(site.groups), "n_groups": samples.site_count, "unit": site.unit},
        measures=measures,
        notes=list(dict.fromkeys([*reference.notes, *site.notes])),
    )


def _require_groups(group_count: int, unit: str, description: str) -> None:
    if group_count < drift.MIN_GROUP_COUNT:
        raise UqbenchError(
            f"{description} has too few {unit}s to test for drift: {group_count}; expected at least "
            f"{drift.MIN_GROUP_COUNT}."
        )


def _test_outputs(samples: drift.GroupedSamples, source: SourceModel, site: PredictedCases) -> Iterator[_TestedMeasure]:
    """Yield the tests of each class's or finding's probabilities and decisions, and then of the uncertainty."""
    sides = (source.validation, site)
    decimals = [cases.table_format.decimals if cases.table_format else None for cases in sides]
    common_decimals = min(filter(None, decimals), default=None)
    predictions = [cases.prediction for cases in sides]
    if common_decimals:
        predictions = [
            _round_prediction(prediction, common_decimals, is_rounded=side_decimals == common_decimals)
            for prediction, side_decimals in zip(predictions, decimals, strict=True)
        ]
    probabilities = np.concatenate([prediction.probabilities for prediction in predictions])
    predicted = np.concatenate([prediction.predicted for prediction in predictions])
    scores = [prediction.uncertainties[source.uncertainty] for prediction in predictions]
    score_decimals = _TIE_DECIMALS if common_decimals else None
    if site.table_format and source.uncertainty not in MEAN_PROBABILITY_SCORES:
        score_decimals = min(filter(None, map(rounding.detect_decimals, scores)), default=None)
    uncertainty = np.concatenate(scores).round(score_decimals) if score_decimals else np.concatenate(scores)

    def test_measure(kind: MeasureKind, subject: str | None, values: np.ndarray) -> _TestedMeasure:
        compare = drift.compare_means if values.dtype == bool else drift.compare_ranks
        values = values.astype(float)
        reference_means, site_means = samples.split_sides(samples.compute_group_means(values))
        test = compare(samples, values)
        return _TestedMeasure(kind, subject, test, float(reference_means.mean()), float(site_means.mean()))

    for subject, subject_probabilities, predicted_mask in _iter_subjects(source.traits, probabilities, predicted):
        yield test_measure("probability", subject, subject_probabilities)
        yield test_measure("predicted", subject, predicted_mask)
        yield test_measure("tails", subject, _mark_tails(samples, subject_probabilities))
    if source.traits.findings:
        for finding, finding_uncertainty in zip(source.traits.classes, uncertainty.T, strict=True):
            yield test_measure("uncertainty", finding, finding_uncertainty)
    else:
        yield test_measure("uncertainty", None, uncertainty)


def _round_prediction(prediction: Prediction, decimals: int, *, is_rounded: bool) -> Prediction:
    """Return `prediction` as a table with `decimals` holds it, so that a difference in rounding is not drift.

    If it `is_rounded` to `decimals` already, its rows have been normalised since, and only its zeros are restored.
    """
    probabilities = prediction.probabilities
    rounded = probabilities.round(decimals)
    if is_rounded:
        rounded = np.where(rounded > 0, probabilities, 0)
    rounded = np.where(rounded.any(-1, keepdims=True), rounded, probabilities)
    return prediction.replace(calibrated=(rounded / rounded.sum(-1, keepdims=True)).round(_TIE_DECIMALS))


def _iter_subjects(
    traits: Traits, probabilities: np.ndarray, predicted: np.ndarray
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield each finding's or class's name, probabilities and mask of predicted cases. Of two classes, yield one."""
    for index, name in enumerate(traits.classes):
        if traits.findings:
            yield name, probabilities[:, index, 1], predicted[:, index] == 1
        elif len(traits.classes) > 2 or name == (traits.positive or traits.classes[1]):
            yield name, probabilities[:, index], predicted == index


def _mark_tails(samples: drift.GroupedSamples, values: np.ndarray) -> np.ndarray:
    """Return a mask of the `values` outside the reference's central 80%. It detects a change of spread."""
    reference_mask = samples.groups < samples.reference_count
    reference_values = values[reference_mask]
    weights = samples.case_weights[reference_mask]
    low, high = np.quantile(reference_values, _TAIL_QUANTILES, weights=weights, method="inverted_cdf")
    return np.asarray((values < low) | (values > high))


def _sample_group_features(cases: PredictedCases) -> np.ndarray:
    """Return the features of one case of each group. It is chosen by a hash of its id, so later calls repeat it."""
    order = np.argsort([zlib.crc32(case_id.encode(errors="replace")) for case_id in cases.ids.tolist()], kind="stable")
    _, first_indices = np.unique(cases.groups[order], return_index=True)
    return np.asarray(cases.prediction.features)[order[first_indices]]
