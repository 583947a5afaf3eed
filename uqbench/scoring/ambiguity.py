"""Measure whether uncertainty is higher on ambiguous and out-of-distribution (OOD) cases.

Cases are ranked within their fold. All array arguments have one element for each case.
"""

from typing import Any

import numpy as np

from uqbench.scoring import bootstrap
from uqbench.scoring.base_rows import get_ranking_folds, ratio
from uqbench.scoring.metrics import ranking
from uqbench.scoring.rows import Rows


def _make_detection_rows(
    uncertainty: np.ndarray, positive_mask: np.ndarray, groups: np.ndarray, folds: np.ndarray | None
) -> Rows:
    """Return rows whose labels are `positive_mask`. Their probabilities are uniform placeholders."""
    group_indices = np.unique(groups, return_inverse=True)[1]
    probabilities = np.full((len(group_indices), 2), 0.5)
    ranking_folds = get_ranking_folds(folds, group_indices)
    return Rows(probabilities, positive_mask.astype(int), uncertainty, group_indices, folds=ranking_folds)


def _tally_by_uncertainty(rows: Rows, weights: np.ndarray) -> ranking.Tallies:
    return ranking.tally_by_score(rows, weights, "detection", lambda: (rows.uncertainty, rows.labels == 1))


def _compute_detection_auc(rows: Rows, weights: np.ndarray) -> np.ndarray:
    return ranking.auc(*_tally_by_uncertainty(rows, weights))


def _compute_fpr95(rows: Rows, weights: np.ndarray) -> np.ndarray:
    ood_counts, in_distribution_counts = _tally_by_uncertainty(rows, weights)
    accepted_mask = in_distribution_counts.cumsum(0) - in_distribution_counts < 0.95 * in_distribution_counts.sum(0)
    return ratio((ood_counts * accepted_mask).sum((0, 1)), ood_counts.sum((0, 1)))


def _compute_centred_ranks(rows: Rows, weights: np.ndarray, cache_key: str, values: np.ndarray) -> np.ndarray:
    """Return the mid-ranks `[rows, resamples]` of `values` within each fold, scaled to the range -0.5 to 0.5."""
    indices, level_count, fold_count = rows.once(cache_key, lambda: ranking.compute_fold_levels(rows, values))
    counts = rows.tally(cache_key, weights, lambda: (indices, 1, level_count * fold_count))
    counts = counts.reshape(level_count, fold_count, -1)
    ranks = (counts.cumsum(0) - counts / 2) / np.maximum(counts.sum(0), 1) - 0.5
    return np.asarray(ranks.reshape(level_count * fold_count, -1)[indices])


def _compute_spearman(rows: Rows, weights: np.ndarray) -> np.ndarray:
    """Return Spearman's correlation of `rows.uncertainty` with the one column of `rows.truth`."""
    x = _compute_centred_ranks(rows, weights, "x", rows.uncertainty)
    y = _compute_centred_ranks(rows, weights, "y", np.ravel(np.asarray(rows.truth)))
    row_weights = weights[rows.groups]
    covariance = (row_weights * x * y).sum(0)
    return ratio(covariance, np.sqrt((row_weights * x * x).sum(0) * (row_weights * y * y).sum(0)))


def score_ambiguous_cases(
    uncertainty: np.ndarray, ambiguous_mask: np.ndarray, groups: np.ndarray, folds: np.ndarray | None = None
) -> dict[str, Any]:
    """Return the fields of `Record.ambiguous`.

    `auc` is the probability that an ambiguous case is more uncertain than a labelled one.
    """
    rows = _make_detection_rows(uncertainty, ambiguous_mask, groups, folds)
    return {
        "n_cases": int(ambiguous_mask.sum()),
        "mean_uncertainty": float(uncertainty[ambiguous_mask].mean()),
        "mean_uncertainty_labelled": float(uncertainty[~ambiguous_mask].mean()),
        "auc": bootstrap.estimate_statistics(rows, {"auc": _compute_detection_auc})["auc"].to_dict(),
    }


def correlate_with_disagreement(
    uncertainty: np.ndarray, disagreement: np.ndarray, groups: np.ndarray, folds: np.ndarray | None = None
) -> dict[str, Any]:
    """Return the fields of `Record.disagreement`: Spearman's correlation, with ranks recomputed in each resample."""
    rows = _make_detection_rows(uncertainty, np.zeros(len(groups)), groups, folds).replace(truth=disagreement[:, None])
    correlation = bootstrap.estimate_statistics(rows, {"spearman": _compute_spearman})["spearman"]
    return {
        "n_cases": len(uncertainty),
        "spearman": correlation.to_dict("the uncertainty or the disagreement is constant", (-1, 1)),
    }


def estimate_ood_metrics(
    scores: np.ndarray,
    ood_mask: np.ndarray,
    groups: np.ndarray,
    folds: np.ndarray | None = None,
    replicate_count: int = bootstrap.REPLICATE_COUNT,
) -> dict[str, bootstrap.Estimate]:
    """Estimate how well the uncertainty `scores` detect the cases in `ood_mask`, as `ood_auroc` and `fpr95`.

    `fpr95` is the fraction of OOD cases accepted by the threshold that accepts 95% of the in-distribution cases.
    """
    rows = _make_detection_rows(scores, ood_mask, groups, folds)
    return bootstrap.estimate_statistics(
        rows, {"ood_auroc": _compute_detection_auc, "fpr95": _compute_fpr95}, replicate_count
    )
