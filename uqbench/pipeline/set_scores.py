"""Scores the external, shifted and out-of-distribution sets, and the summaries over them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from uqbench.data.sets import HELD_OUT_SUMMARY_NAME, MIXTURE_SUMMARY_NAME, SHIFT_SUMMARY_NAME, EvaluationSet
from uqbench.results import set_parts
from uqbench.results.pooling import FoldResults, PooledPredictions
from uqbench.results.record import SetScores
from uqbench.scoring import ambiguity, bootstrap, scorecard
from uqbench.scoring.base_rows import BaseRows, factorize_groups, get_ranking_folds
from uqbench.scoring.bootstrap import QUICK_REPLICATE_COUNT, Estimate
from uqbench.util import files

Estimates = Mapping[str, Estimate]
_MIXTURE_METRICS = ("augrc", "uncertainty_auc", "aurc", "accuracy")
_PREDICTION_SET_METRICS = ("coverage", "set_size")
_MIXTURE_REPLICATE_COUNT = 1000
_OOD_HEADLINE_REPLICATE_COUNT = 1000
_ECE_FLOOR_DRAW_COUNT = 200
_QUICK_ECE_FLOOR_DRAW_COUNT = 20
_STORED_SHIFT_REPLICATE_COUNT = 200
"""A record stores this many bootstrap replicates of a shifted set, and `QUICK_REPLICATE_COUNT` of any other set.

The test for ties needs only their variance.
"""


def score_sets(
    fold_results: FoldResults, evaluation_sets: Sequence[EvaluationSet], previous_scores: Mapping[str, SetScores]
) -> dict[str, SetScores]:
    """Return the scores of `evaluation_sets` and of the summaries, by name.

    The summaries also cover the sets of `previous_scores` whose predictions are still in `fold_results`.
    """
    new_scores = {evaluation_set.name: _score_set(fold_results, evaluation_set) for evaluation_set in evaluation_sets}
    retained_scores = {
        name: scores for name, scores in previous_scores.items() if not scores.members and fold_results.has_set(name)
    }
    return new_scores | _score_summaries(fold_results, retained_scores | new_scores)


def _score_set(fold_results: FoldResults, evaluation_set: EvaluationSet) -> SetScores:
    pooled = fold_results.pool_predictions(evaluation_set.name)
    if evaluation_set.kind == "ood":
        fields = _score_ood_detection(fold_results, pooled)
    else:
        fields = _score_labelled_set(fold_results, pooled, quick=bool(evaluation_set.shift))
    fields["notes"] = list(evaluation_set.notes)
    if evaluation_set.shift:
        shift, strength = evaluation_set.shift
        fields |= {"shift": shift.name, "strength": strength}
    return _make_set_scores(evaluation_set.kind, evaluation_set.fingerprint, pooled.rows, fields)


def score_external_set(fold_results: FoldResults, name: str, fingerprint: str, notes: Sequence[str]) -> SetScores:
    """Return the scores of the external set `name` alone, without the summaries."""
    pooled = fold_results.pool_predictions(name)
    fields = _score_labelled_set(fold_results, pooled, quick=False) | {"notes": list(notes)}
    return _make_set_scores("external", fingerprint, pooled.rows, fields)


def _score_summaries(fold_results: FoldResults, scores_by_set: Mapping[str, SetScores]) -> dict[str, SetScores]:
    """Return the summaries that apply: the pooled leave-one-out sets, the mean over shifts, and the mixture."""

    def list_sets(kind: str) -> list[str]:
        return sorted(name for name, scores in scores_by_set.items() if scores.kind == kind)

    def make_summary(kind: str, member_names: list[str], rows: BaseRows, fields: dict[str, Any]) -> SetScores:
        fingerprint = files.digest([scores_by_set[name].fingerprint for name in member_names])
        return _make_set_scores(kind, fingerprint, rows, fields | {"members": member_names})

    external_names = list_sets("external")
    shift_names = list_sets("shift")
    summaries = {}
    has_several_folds = len(fold_results.artifacts) > 1
    leave_one_out_names = [
        name
        for name in external_names
        if has_several_folds and not fold_results.pool_predictions(name).has_repeated_cases
    ]
    if leave_one_out_names:
        pooled = fold_results.pool_predictions(*leave_one_out_names)
        fields = _score_labelled_set(fold_results, pooled, quick=False)
        summaries[HELD_OUT_SUMMARY_NAME] = make_summary("external", leave_one_out_names, pooled.rows, fields)
    if shift_names:
        fields = _average_sets([scores_by_set[name] for name in shift_names])
        summaries[SHIFT_SUMMARY_NAME] = make_summary(
            "shift", shift_names, fold_results.pool_predictions("test").rows, fields
        )
    if scores_by_set:
        mixture_rows = _build_mixture_rows(fold_results, external_names, shift_names, list_sets("ood"))
        if mixture_rows:
            estimates, _ = scorecard.estimate_metrics(mixture_rows, _MIXTURE_METRICS, _MIXTURE_REPLICATE_COUNT)
            fields = _serialize_estimates(estimates, QUICK_REPLICATE_COUNT)
            summaries[MIXTURE_SUMMARY_NAME] = make_summary("mixture", sorted(scores_by_set), mixture_rows, fields)
    return summaries


def _make_set_scores(kind: str, fingerprint: str, rows: BaseRows, fields: dict[str, Any]) -> SetScores:
    """Return a `SetScores` with the counts and means of `rows`, which `fields` extends or overrides."""
    common_fields = {
        "kind": kind,
        "fingerprint": fingerprint,
        "n_cases": len(rows.labels),
        "n_groups": rows.n_groups,
        "mean_uncertainty": float(rows.uncertainty.mean()),
        "referred": 0.0 if rows.referred is None else float(rows.referred.mean()),
    }
    return msgspec.convert(common_fields | fields, SetScores)


def _serialize_estimates(estimates: Estimates, replicate_count: int) -> dict[str, Any]:
    """Return the fields `metrics` and `replicates`, the latter with `replicate_count` of each main metric."""
    replicates = {
        name: scorecard.encode_deviations(estimates[name], replicate_count)
        for name in scorecard.list_paired_metrics()
        if name in estimates
    }
    return {"metrics": scorecard.serialize_estimates(estimates), "replicates": replicates}


def _score_labelled_set(fold_results: FoldResults, pooled: PooledPredictions, *, quick: bool) -> dict[str, Any]:
    """Return the `SetScores` fields of a labelled set. `quick` computes fewer metrics and bootstrap replicates."""
    fold_rows = set_parts.split_into_parts(pooled)
    metric_names = (
        [*scorecard.list_paired_metrics(), *_PREDICTION_SET_METRICS] if quick else list(scorecard.get_metric_specs())
    )
    replicate_count = QUICK_REPLICATE_COUNT if quick else set_parts.choose_replicate_count(fold_rows)
    estimates_by_subproblem = set_parts.estimate_part_means(fold_rows, metric_names, replicate_count)
    macro_estimates = bootstrap.compute_macro_estimates(list(estimates_by_subproblem.values()))
    fields = _serialize_estimates(macro_estimates, _STORED_SHIFT_REPLICATE_COUNT if quick else QUICK_REPLICATE_COUNT)
    fields["n_cases"] = len(fold_rows[0].labels)
    draw_count = _QUICK_ECE_FLOOR_DRAW_COUNT if quick else _ECE_FLOOR_DRAW_COUNT
    fields["ece_floor"] = _average([scorecard.compute_ece_floor(rows, draw_count) for rows in fold_rows])
    if not quick:
        fields |= fold_results.target.summarise_set(fold_rows[0], estimates_by_subproblem)
        fields |= set_parts.summarise_classes(fold_results.target, fold_rows)
    if fold_results.rules.guarantees:
        guarantees = [fold_results.rules.guarantees[fold_index] for fold_index in np.unique(pooled.folds)]
        fields["promise"] = fold_results.target.evaluate_guarantee(guarantees, fold_rows, replicate_count)
    return fields


def _average(values: Sequence[Any]) -> float | None:
    """Return the mean of `values`, or None if any is None."""
    return None if None in values else float(np.mean(values))


def _deserialize_estimate(scores: SetScores, metric_name: str) -> Estimate:
    value, low, high = np.array([scores.metrics[metric_name][key] for key in ("value", "low", "high")], float)
    return Estimate(value, value + scorecard.decode_deviations(scores.replicates.get(metric_name, "")), low, high)


def _average_sets(set_scores: Sequence[SetScores]) -> dict[str, Any]:
    """Return the `SetScores` fields of the mean over sets that have the same cases."""
    common_metric_names = [
        name
        for name in set_scores[0].metrics
        if name in scorecard.get_metric_specs() and all(name in scores.metrics for scores in set_scores)
    ]
    estimates = {
        name: bootstrap.average_estimates([_deserialize_estimate(scores, name) for scores in set_scores])
        for name in common_metric_names
    }
    means = {
        name: _average([getattr(scores, name) for scores in set_scores])
        for name in ("ece_floor", "mean_uncertainty", "referred")
    }
    return _serialize_estimates(estimates, _STORED_SHIFT_REPLICATE_COUNT) | means


def _score_ood_detection(fold_results: FoldResults, ood: PooledPredictions) -> dict[str, Any]:
    """Return the `SetScores` fields on how well each uncertainty score separates `ood` from the test cases.

    The bootstrap resamples both sets, and cases are ranked within their fold.
    """
    test = fold_results.pool_predictions("test")
    groups = np.concatenate([test.rows.groups, test.rows.n_groups + ood.rows.groups])
    fold_indices = np.concatenate([test.folds, ood.folds])
    ood_mask = np.arange(len(groups)) >= len(test.folds)

    def estimate_metrics(score_name: str, replicate_count: int) -> Estimates:
        uncertainty = np.concatenate([test.compute_case_scores(score_name), ood.compute_case_scores(score_name)])
        return ambiguity.estimate_ood_metrics(uncertainty, ood_mask, groups, fold_indices, replicate_count)

    headline_name = fold_results.uncertainty_name
    headline_estimates = estimate_metrics(headline_name, _OOD_HEADLINE_REPLICATE_COUNT)
    metrics_by_score = {}
    for score_name in ood.scores:
        if score_name in test.scores:
            estimates = (
                headline_estimates
                if score_name == headline_name
                else estimate_metrics(score_name, QUICK_REPLICATE_COUNT)
            )
            metrics_by_score[score_name] = {name: estimate.to_dict() for name, estimate in estimates.items()}
    replicates = {
        name: scorecard.encode_deviations(estimate, QUICK_REPLICATE_COUNT)
        for name, estimate in headline_estimates.items()
    }
    return {"metrics": metrics_by_score[headline_name], "replicates": replicates, "by_score": metrics_by_score}


@dataclass(frozen=True)
class _MixtureComponent:
    """The rows at `indices` of a set's predictions, and their bootstrap groups in the mixture."""

    pooled: PooledPredictions
    indices: np.ndarray
    groups: np.ndarray


def _build_mixture_rows(
    fold_results: FoldResults, external_names: Sequence[str], shift_names: Sequence[str], ood_names: Sequence[str]
) -> BaseRows | None:
    """Return the test cases, and at most as many cases of each other kind of set. An OOD case counts as an error.

    Each test case is also included under one shift, in its patient's group. An external case is included with one
    fold's prediction. The selection depends only on the cases, so all methods are scored on the same mixture (after
    Jaeger et al. 2023).
    """
    test = fold_results.pool_predictions("test")
    test_count = len(test.ids)
    components = [_MixtureComponent(test, np.arange(test_count), test.rows.groups)]
    shift_assignments = np.random.default_rng(0).permutation(test_count) % max(1, len(shift_names))
    for shift_index, name in enumerate(shift_names):
        indices = np.flatnonzero(shift_assignments == shift_index)
        components.append(_MixtureComponent(fold_results.pool_predictions(name), indices, test.rows.groups[indices]))
    for set_names in (external_names, ood_names):
        for name in set_names:
            pooled = fold_results.pool_predictions(name)
            if pooled.has_repeated_cases:
                candidate_indices = np.flatnonzero(pooled.rows.groups % len(fold_results.artifacts) == pooled.folds)
            else:
                candidate_indices = np.arange(len(pooled.ids))
            max_count = math.ceil(test_count / len(set_names))
            indices = np.sort(np.random.default_rng(0).permutation(candidate_indices)[:max_count])
            group_offset = max(component.groups.max(initial=0) for component in components) + 1
            components.append(_MixtureComponent(pooled, indices, group_offset + pooled.rows.groups[indices]))

    groups = factorize_groups(np.concatenate([component.groups for component in components]))
    fold_indices = np.concatenate([component.pooled.folds[component.indices] for component in components])
    selections = [(component.pooled.rows, component.indices) for component in components]
    return fold_results.target.make_mixture_rows(selections, groups, get_ranking_folds(fold_indices, groups))
