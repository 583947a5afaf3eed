"""Score a labelled set as the mean over its parts.

A part is one complete prediction of the set's cases. If every fold predicts every case, each fold gives one part, and
their metrics are averaged: averaging the predictions would score an ensemble. All parts have the same cases in the same
order, and so the same bootstrap resamples.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from uqbench.results.pooling import PooledPredictions
from uqbench.scoring import bootstrap, scorecard
from uqbench.scoring.base_rows import BaseRows
from uqbench.scoring.bootstrap import Estimate
from uqbench.scoring.metrics.classification import compute_confusion_matrix
from uqbench.scoring.rows import Rows
from uqbench.targets.base import RecordFields, SubproblemEstimates, Target
from uqbench.targets.classification import score_by_class
from uqbench.task.labels import STATES

ClassScores = Mapping[str, Mapping[str, Any]]
"""The case count `n_cases` and the rates of each class or finding, by name."""


def list_part_masks(pooled: PooledPredictions) -> list[np.ndarray]:
    """Return a mask of the rows of each part of `pooled`."""
    if not pooled.has_repeated_cases:
        return [np.ones(len(pooled.ids), bool)]
    return [pooled.folds == fold_index for fold_index in np.unique(pooled.folds)]


def split_into_parts(pooled: PooledPredictions) -> list[BaseRows]:
    """Return the rows of each part of `pooled`."""
    return list(map(pooled.rows.select_fold, list_part_masks(pooled))) if pooled.has_repeated_cases else [pooled.rows]


def choose_replicate_count(parts: Sequence[BaseRows]) -> int:
    """Return the number of bootstrap resamples of each of an external set's `parts`."""
    return bootstrap.REPLICATE_COUNT // min(len(parts), 2)


def estimate_part_means(
    parts: Sequence[BaseRows], metric_names: Sequence[str], replicate_count: int
) -> SubproblemEstimates:
    """Estimate each metric of each subproblem on each of `parts`, and return its mean over the parts that have it."""
    subproblems_by_part = [rows.list_subproblems() for rows in parts]
    means: dict[str, dict[str, Estimate]] = {}
    for subproblem_name in subproblems_by_part[0]:
        part_estimates = [
            scorecard.estimate_metrics(subproblems[subproblem_name], metric_names, replicate_count)[0]
            for subproblems in subproblems_by_part
        ]
        means[subproblem_name] = {
            name: bootstrap.average_estimates([estimates[name] for estimates in part_estimates if name in estimates])
            for name in part_estimates[0]
        }
    return means


def summarise_classes(target: Target, parts: Sequence[BaseRows]) -> RecordFields:
    """Return the fields `confusion`, `by_class` and `constant_accuracy` of a `record.SetScores`.

    Counts and rates are means over `parts`. The result is empty for a target other than classification.
    """
    class_parts = [rows for rows in parts if isinstance(rows, Rows)]
    if not class_parts:
        return {}
    confusions = [
        compute_confusion_matrix(subproblem_rows, rows.unit_weights())[..., 0]
        for rows in class_parts
        for subproblem_rows in rows.list_subproblems().values()
    ]
    majority_fractions = [
        np.bincount(rows.labels).max() / len(rows.labels) for rows in class_parts[0].list_subproblems().values()
    ]
    if not majority_fractions:
        return {}
    return {
        "confusion": (np.sum(confusions, 0) / len(class_parts)).tolist(),
        "by_class": average_class_scores([_score_classes(rows, target.classes) for rows in class_parts]),
        "constant_accuracy": float(np.mean(majority_fractions)),
    }


def average_class_scores(all_scores: Sequence[ClassScores]) -> dict[str, dict[str, Any]]:
    """Return each class's mean rates over `all_scores`, which are for the same cases. Undefined rates are skipped."""

    def average_rate(class_name: str, rate_name: str) -> float | None:
        values = [value for scores in all_scores if (value := scores[class_name].get(rate_name)) is not None]
        return float(np.mean(values)) if values else None

    return {
        name: {rate_name: average_rate(name, rate_name) for rate_name in scores} | {"n_cases": scores["n_cases"]}
        for name, scores in all_scores[0].items()
    }


def _score_classes(rows: Rows, class_names: Sequence[str]) -> ClassScores:
    """Return the scores of each class, or of the presence of each scored finding."""
    if not rows.findings:
        return score_by_class(rows, class_names)
    return {name: score_by_class(part, STATES)[STATES[1]] for name, part in rows.scored_findings().items()}
