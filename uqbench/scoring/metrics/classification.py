"""Metrics of the confusion matrix and of prediction sets."""

import numpy as np

from uqbench.scoring.base_rows import ratio
from uqbench.scoring.rows import Rows


def compute_confusion_matrix(rows: Rows, weights: np.ndarray) -> np.ndarray:
    """Return counts `[true class, predicted class, resamples]`."""
    class_count = rows.classes
    counts = rows.tally("confusion", weights, lambda: (rows.labels * class_count + rows.predicted, 1, class_count**2))
    return counts.reshape(class_count, class_count, -1)


def compute_class_rates(rows: Rows, weights: np.ndarray) -> dict[str, np.ndarray]:
    """Return the one-vs-rest sensitivity, specificity, precision and F1, each `[classes, resamples]`."""
    matrix = compute_confusion_matrix(rows, weights)
    true_positives = np.einsum("kkr->kr", matrix)
    positive_counts = matrix.sum(1)
    predicted_counts = matrix.sum(0)
    negative_counts = positive_counts.sum(0) - positive_counts
    false_positives = predicted_counts - true_positives
    return {
        "sensitivity": ratio(true_positives, positive_counts),
        "specificity": ratio(negative_counts - false_positives, negative_counts),
        "precision": ratio(true_positives, predicted_counts),
        "f1": ratio(2 * true_positives, positive_counts + predicted_counts),
    }


def average_over_classes(values: np.ndarray) -> np.ndarray:
    """Return the mean of `values` `[classes, resamples]` over the classes for which it is defined."""
    return ratio(np.nansum(values, axis=0), np.isfinite(values).sum(0))


def _compute_reported_rate(rate_name: str, rows: Rows, weights: np.ndarray) -> np.ndarray:
    return average_over_classes(compute_class_rates(rows, weights)[rate_name][rows.reported])


def accuracy(rows: Rows, weights: np.ndarray) -> np.ndarray:
    """Return the fraction of correct predictions."""
    return rows.mean("right", weights, lambda: rows.right)


def balanced_accuracy(rows: Rows, weights: np.ndarray) -> np.ndarray:
    """Return the mean sensitivity over the classes that occur."""
    return average_over_classes(compute_class_rates(rows, weights)["sensitivity"])


def sensitivity(rows: Rows, weights: np.ndarray) -> np.ndarray:
    """Return the true positive rate, averaged over `rows.reported`."""
    return _compute_reported_rate("sensitivity", rows, weights)


def specificity(rows: Rows, weights: np.ndarray) -> np.ndarray:
    """Return the true negative rate, averaged over `rows.reported`."""
    return _compute_reported_rate("specificity", rows, weights)


def precision(rows: Rows, weights: np.ndarray) -> np.ndarray:
    """Return the positive predictive value, averaged over `rows.reported`."""
    return _compute_reported_rate("precision", rows, weights)


def f1(rows: Rows, weights: np.ndarray) -> np.ndarray:
    """Return the F1 score, averaged over `rows.reported`."""
    return _compute_reported_rate("f1", rows, weights)


def _compute_weighted_kappa(matrix: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """Return Cohen's kappa of a confusion `matrix`, with the `costs` `[true class, predicted class]` of its errors."""
    expected_cost = np.einsum("ij,ir,jr->r", costs, matrix.sum(1), matrix.sum(0)) / matrix.sum((0, 1))
    return 1 - ratio(np.einsum("ij,ijr->r", costs, matrix), expected_cost)


def kappa(rows: Rows, weights: np.ndarray) -> np.ndarray:
    """Return Cohen's kappa."""
    return _compute_weighted_kappa(compute_confusion_matrix(rows, weights), 1 - np.eye(rows.classes))


def quadratic_kappa(rows: Rows, weights: np.ndarray) -> np.ndarray | None:
    """Return Cohen's kappa with quadratic weights, or None if the classes are not ordered."""
    if not rows.ordered:
        return None
    grades = np.arange(rows.classes)
    return _compute_weighted_kappa(compute_confusion_matrix(rows, weights), (grades[:, None] - grades) ** 2)


def coverage(rows: Rows, weights: np.ndarray) -> np.ndarray | None:
    """Return the fraction of prediction sets that contain the label, or None if there are no sets."""
    if (sets := rows.sets) is None:
        return None
    return rows.mean("covered", weights, lambda: sets[np.arange(len(sets)), rows.labels])


def set_size(rows: Rows, weights: np.ndarray) -> np.ndarray | None:
    """Return the mean number of classes in a prediction set, or None if there are no sets."""
    if (sets := rows.sets) is None:
        return None
    return rows.mean("set size", weights, lambda: sets.sum(1))
