"""Ranking metrics: ROC, precision-recall and risk-coverage curves. Rows with tied scores are never separated.

Cases are ranked within their fold, since the scores of different folds' networks and calibrators differ in scale.
"""

from collections.abc import Callable

import numpy as np

from uqbench.scoring.base_rows import BaseRows, ratio
from uqbench.scoring.metrics.classification import average_over_classes
from uqbench.scoring.rows import Rows
from uqbench.task.prediction import compute_least_confidence

Tallies = tuple[np.ndarray, np.ndarray]
"""Two weighted sums, each `[distinct scores, folds, resamples]` in ascending order of score."""


def compute_fold_levels(rows: BaseRows, scores: np.ndarray) -> tuple[np.ndarray, int, int]:
    """Return each row's flat index in a table `[distinct scores, folds]`, and the two lengths of that table."""
    if rows.folds is None:
        return *rows.levels(scores), 1
    levels = np.empty(len(scores), int)
    fold_count = int(rows.folds.max()) + 1
    for fold in np.unique(rows.folds):
        fold_mask = rows.folds == fold
        levels[fold_mask] = rows.levels(scores[fold_mask])[0]
    return levels * fold_count + rows.folds, int(levels.max()) + 1, fold_count


def tally_by_score(
    rows: Rows, weights: np.ndarray, cache_key: object, compute_inputs: Callable[[], tuple[np.ndarray, np.ndarray]]
) -> Tallies:
    """Return the weighted counts of the positive rows and of the negative rows at each distinct score.

    compute_inputs: returns each row's score, and a mask of the positive rows. It is not called if they are cached.
    """

    def compute_bins() -> tuple[np.ndarray, int, int]:
        scores, positive_mask = compute_inputs()
        indices, level_count, fold_count = compute_fold_levels(rows, scores)
        table_size = level_count * fold_count
        return indices + table_size * ~positive_mask, 1, 2 * table_size

    fold_count = rows.once("folds", lambda: 1 if rows.folds is None else int(rows.folds.max()) + 1)
    positives, negatives = rows.tally(cache_key, weights, compute_bins).reshape(2, -1, fold_count, weights.shape[1])
    return positives, negatives


def _sum_products(first: np.ndarray, second: np.ndarray, *, fold_divisors: np.ndarray | int = 1) -> np.ndarray:
    """Return the sum of `first * second` over scores and folds, with each fold's term divided by `fold_divisors`."""
    return np.asarray((np.einsum("lfr,lfr->fr", first, second) / np.maximum(fold_divisors, 1)).sum(0))


def auc(positives: np.ndarray, negatives: np.ndarray) -> np.ndarray:
    """Return the fraction of within-fold (positive, negative) pairs in which the positive row scores higher.

    The arguments are from `tally_by_score`. A tie counts half.
    """
    cumulative_negatives = negatives.cumsum(0)
    concordant_pairs = _sum_products(positives, cumulative_negatives - negatives / 2)
    return ratio(concordant_pairs, (positives.sum(0) * cumulative_negatives[-1]).sum(0))


def _compute_average_precision(positives: np.ndarray, negatives: np.ndarray) -> np.ndarray:
    true_positives = positives[::-1].cumsum(0)
    false_positives = negatives[::-1].cumsum(0)
    precisions = true_positives / np.maximum(true_positives + false_positives, 1)
    return ratio(_sum_products(positives[::-1], precisions), true_positives[-1].sum(0))


def _compute_class_scores(probabilities: np.ndarray, class_index: int) -> np.ndarray:
    """Return scores in the order of the class's probability.

    Near 1, where floats lose precision, the sum of the other classes' probabilities determines the order.
    """
    scores = probabilities[:, class_index].copy()
    saturated_mask = scores > 1 - 1e-6
    complements = compute_least_confidence(probabilities[saturated_mask])
    scores[saturated_mask] = 1 - np.log(np.maximum(complements, np.finfo(float).smallest_subnormal))
    return scores


def tally_one_vs_rest(rows: Rows, weights: np.ndarray, class_index: int) -> Tallies:
    """Return `tally_by_score` of one class's probability, where the rows of that class are positive."""

    def compute_inputs() -> tuple[np.ndarray, np.ndarray]:
        return _compute_class_scores(rows.probabilities, class_index), rows.labels == class_index

    return tally_by_score(rows, weights, ("class", class_index), compute_inputs)


def _average_class_areas(
    compute_area: Callable[[np.ndarray, np.ndarray], np.ndarray], rows: Rows, weights: np.ndarray
) -> np.ndarray:
    areas = [compute_area(*tally_one_vs_rest(rows, weights, class_index)) for class_index in rows.reported]
    return average_over_classes(np.array(areas))


def auroc(rows: Rows, weights: np.ndarray) -> np.ndarray:
    """Return the one-vs-rest area under the ROC curve, averaged over `rows.reported`."""
    return _average_class_areas(auc, rows, weights)


def auprc(rows: Rows, weights: np.ndarray) -> np.ndarray:
    """Return the one-vs-rest average precision, averaged over `rows.reported`."""
    return _average_class_areas(_compute_average_precision, rows, weights)


def uncertainty_auc(rows: Rows, weights: np.ndarray) -> np.ndarray:
    """Return the AUROC of the uncertainty as a detector of incorrect predictions."""
    return auc(*tally_by_score(rows, weights, "errors", lambda: (rows.uncertainty, ~rows.right)))


def sum_risk_by_uncertainty(rows: BaseRows, weights: np.ndarray) -> Tallies:
    """Return the total risk and the number of rows at each distinct uncertainty."""
    indices, level_count, fold_count = rows.once(
        "uncertainty levels", lambda: compute_fold_levels(rows, rows.uncertainty)
    )
    shape = (level_count, fold_count, weights.shape[1])
    risks = rows.tally("risks", weights, lambda: (indices, rows.risk, level_count * fold_count))
    counts = rows.tally("counts", weights, lambda: (indices, 1, level_count * fold_count))
    return risks.reshape(shape), counts.reshape(shape)


def aurc(rows: BaseRows, weights: np.ndarray) -> np.ndarray:
    """Return the area under the risk-coverage curve (Geifman et al. 2019)."""
    risks, counts = sum_risk_by_uncertainty(rows, weights)
    accepted_counts = counts.cumsum(0)
    mean_risks = risks.cumsum(0) / np.maximum(accepted_counts, 1)
    # The curve is flat from coverage 0 to its first point.
    previous_risks = np.where(accepted_counts == counts, mean_risks, np.roll(mean_risks, 1, axis=0))
    return np.asarray(_sum_products(counts, mean_risks + previous_risks) / (2 * rows.count(weights)))


def augrc(rows: BaseRows, weights: np.ndarray) -> np.ndarray:
    """Return the area under the generalised risk-coverage curve (Traub et al. 2024, arXiv:2407.01032)."""
    risks, counts = sum_risk_by_uncertainty(rows, weights)
    return np.asarray(
        _sum_products(counts, risks.cumsum(0) - risks / 2, fold_divisors=counts.sum(0)) / rows.count(weights)
    )
