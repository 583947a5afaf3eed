"""The plots that need only a run's table of predictions."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np

from uqbench.reporting.plotting import (
    BLUE,
    DEFAULT_FIGURE_SIZE,
    GREY,
    RED,
    RunSeries,
    define_plot,
    get_series_style,
    shorten_names,
)
from uqbench.results.stored_run import StoredRun
from uqbench.results.text import format_mean_count
from uqbench.scoring import referral
from uqbench.scoring.base_rows import BaseRows, ratio
from uqbench.scoring.metrics import calibration, clinical, ranking
from uqbench.scoring.rows import Rows

_MAX_POINTS = 1000
_MAX_DEFAULT_SIZE_CLASSES = 5
"""A confusion matrix with more classes has a larger figure, and longer class names."""
_MAX_SPACIOUS_CLASSES = 6
"""A confusion matrix with more classes has a smaller font, and leaves its zeros blank."""
_MAX_ANNOTATED_CLASSES = 40
"""A confusion matrix with more classes shows no counts."""

type ThresholdCounts = tuple[np.ndarray, np.ndarray]
"""The true and the false positive count at each threshold, from the highest."""


def subsample_indices(point_count: int) -> np.ndarray:
    """Return at most `_MAX_POINTS` evenly spaced indices below `point_count`."""
    return np.unique(np.linspace(0, point_count - 1, min(point_count, _MAX_POINTS)).round().astype(int))


def compute_risk_coverage(rows: BaseRows) -> tuple[np.ndarray, np.ndarray]:
    """Return each fraction of cases retained, and the mean risk of those cases.

    Cases are retained in the order of their uncertainty's quantile within their fold.
    """
    rows = rows.pooled()
    if rows.folds is not None:
        quantiles = np.empty(len(rows.labels))
        for fold_index in np.unique(rows.folds):
            fold_mask = rows.folds == fold_index
            uncertainty = rows.uncertainty[fold_mask]
            quantiles[fold_mask] = np.searchsorted(np.sort(uncertainty), uncertainty, "right") / len(uncertainty)
        rows = rows.replace(uncertainty=quantiles, folds=None)
    risks, counts = (sums.cumsum() for sums in ranking.sum_risk_by_uncertainty(rows, rows.unit_weights()))
    return counts / len(rows.labels), risks / counts


def _list_parts(run: StoredRun) -> Sequence[Rows]:
    """Return the rows of each complete prediction of the cases of a classification run."""
    return cast(Sequence[Rows], run.test_cases.list_parts())


def _compute_reliability_bins(rows: Rows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the mean forecast, the mean outcome and the row count of each non-empty confidence bin."""
    forecast = rows.pooled().forecast
    bin_indices = calibration.assign_confidence_bins(forecast[0])
    counts = np.bincount(bin_indices)
    nonempty_mask = counts > 0
    counts = counts[nonempty_mask]
    confidence, accuracy = (np.bincount(bin_indices, values)[nonempty_mask] / counts for values in forecast)
    return confidence, accuracy, counts


@define_plot(
    "reliability",
    "Confidence",
    "Accuracy",
    "Below the diagonal, the predicted probabilities are too high. Larger points represent more cases.",
)
def reliability(axes: Any, run: StoredRun, series: RunSeries) -> None:
    target = run.cases.target
    confidence, accuracy, counts = _compute_reliability_bins(run.cases.rows)
    if run.test_cases.part_count > 1 and not series.name:  # The ECE is the mean of these curves' errors.
        label = "Each shift" if run.record.sets[run.set_name].kind == "shift" else "Each fold"
        for part in _list_parts(run):
            axes.plot(*_compute_reliability_bins(part)[:2], color=series.colour, linewidth=0.7, alpha=0.4, label=label)
    axes.set(xlabel=target.reliability_titles[0], ylabel=target.reliability_titles[1])
    diagonal = [target.min_forecast, 1]
    axes.plot(diagonal, diagonal, color=GREY, linestyle="--")
    axes.plot(confidence, accuracy, color=series.colour, linewidth=1, label=series.format_label())
    axes.scatter(confidence, accuracy, 8 + 200 * counts / counts.max(), series.colour, alpha=0.7, linewidths=0)


def _iter_one_vs_rest_counts(
    run: StoredRun, series: RunSeries
) -> Iterator[tuple[list[ThresholdCounts], dict[str, Any]]]:
    """Yield each reported class's counts in each part of the cases, and its line properties.

    A class with no positive or no negative case is skipped.
    """
    findings_by_part = [rows.replace(folds=None).scored_findings() for rows in _list_parts(run)]
    curves = [
        (finding_name, class_index)
        for finding_name, finding_rows in findings_by_part[0].items()
        for class_index in range(finding_rows.classes)
        if class_index in (*finding_rows.reported, finding_rows.cutoff_class)
    ]
    names = shorten_names([name or run.cases.classes[class_index] for name, class_index in curves] or [""], 30)
    for curve_index, (finding_name, class_index) in enumerate(curves):
        part_counts = [_count_by_threshold(findings[finding_name], class_index) for findings in findings_by_part]
        if not all(counts[-1] for counts in part_counts[0]):
            continue
        label = series.format_label(names[curve_index]).lstrip("_")  # Matplotlib hides labels that start with "_".
        line_properties = {"label": label, "color": series.colour, "linestyle": "-"}
        if len(curves) > 1:
            style = get_series_style(curve_index, len(curves))
            line_properties |= {"color": style.colour, "linestyle": style.line_style}
        yield part_counts, line_properties


def _count_by_threshold(rows: Rows, class_index: int) -> ThresholdCounts:
    positives, negatives = ranking.tally_one_vs_rest(rows, rows.unit_weights(), class_index)
    return positives[::-1].cumsum(), negatives[::-1].cumsum()


def _average_roc_curves(part_counts: Sequence[ThresholdCounts]) -> tuple[np.ndarray, np.ndarray]:
    """Return the false and true positive rates of the vertical mean of the parts' curves. Its area is their mean."""
    curves = [(np.r_[0, false] / false[-1], np.r_[0, true] / true[-1]) for true, false in part_counts]
    if len(curves) == 1:
        return curves[0]
    vertices = np.unique(np.concatenate([rates for rates, _ in curves]))
    # A curve is vertical at a vertex, so it is evaluated just before and just after each.
    grid = np.ravel(vertices[:, None] + [-1e-12, 1e-12])
    return vertices.repeat(2), np.mean([np.interp(grid, *curve) for curve in curves], 0)


def _average_precision_curves(part_counts: Sequence[ThresholdCounts]) -> tuple[np.ndarray, np.ndarray]:
    """Return each recall, and the parts' mean precision at the highest threshold that reaches it."""
    true_positives, false_positives = part_counts[0]
    if len(part_counts) == 1:
        return true_positives / true_positives[-1], true_positives / (true_positives + false_positives)
    counts = np.arange(1, true_positives[-1] + 1)
    precisions = [np.take(true / (true + false), np.searchsorted(true, counts)) for true, false in part_counts]
    return counts / counts[-1], np.mean(precisions, 0)


def _subsample_curve(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    indices = subsample_indices(len(x))
    return x[indices], y[indices]


def _list_operating_points(run: StoredRun) -> list[tuple[float, float]]:
    """Return 1 - specificity and the sensitivity of the class, or of each finding, that has an operating point."""
    if not (point := run.record.operating_point):
        return []
    rates = [
        (scores["specificity"], scores["sensitivity"])
        for name, scores in run.record.by_class.items()
        if point.positive in (None, name)
    ]
    return [
        (1 - specificity, sensitivity)
        for specificity, sensitivity in rates
        if specificity is not None and sensitivity is not None
    ]


def _has_one_vs_rest_curves(run: StoredRun) -> bool:
    return any(_iter_one_vs_rest_counts(run, RunSeries()))


@define_plot(
    "roc",
    "1 - specificity",
    "Sensitivity",
    "One-vs-rest ROC curve of each class shown. Folds that predict different cases are pooled, whereas AUROC ranks "
    "cases within each fold.",
    applies_to=_has_one_vs_rest_curves,
)
def roc(axes: Any, run: StoredRun, series: RunSeries) -> None:
    axes.plot([0, 1], [0, 1], color=GREY, linestyle="--")
    for part_counts, line_properties in _iter_one_vs_rest_counts(run, series):
        axes.plot(*_subsample_curve(*_average_roc_curves(part_counts)), **line_properties)
    if points := _list_operating_points(run):
        label = series.format_label("Operating point")
        axes.scatter(*np.transpose(points), 36, series.colour, edgecolors="k", zorder=3, label=label)


@define_plot(
    "precision-recall",
    "Sensitivity (recall)",
    "Precision",
    "Precision and recall of each class shown.",
    applies_to=_has_one_vs_rest_curves,
)
def precision_recall(axes: Any, run: StoredRun, series: RunSeries) -> None:
    for part_counts, line_properties in _iter_one_vs_rest_counts(run, series):
        axes.plot(*_subsample_curve(*_average_precision_curves(part_counts)), **line_properties)


def _get_confusion_figure_size(run: StoredRun) -> tuple[float, float]:
    class_count = len(run.record.confusion)
    if class_count <= _MAX_DEFAULT_SIZE_CLASSES:
        return DEFAULT_FIGURE_SIZE
    edge_length = 2.6 + 0.32 * min(class_count, _MAX_ANNOTATED_CLASSES)
    return max(edge_length, 6.1), edge_length - 0.5


@define_plot(
    "confusion",
    "Predicted",
    "Label",
    "Case counts, shaded by their fraction of each row.",
    separate_panels=True,
    get_figure_size=_get_confusion_figure_size,
)
def confusion(axes: Any, run: StoredRun, series: RunSeries) -> None:
    matrix = np.array(run.record.confusion)
    row_fractions = matrix / matrix.sum(1, keepdims=True).clip(min=1)
    font_size = 9 if len(matrix) <= _MAX_SPACIOUS_CLASSES else 7
    axes.imshow(row_fractions, cmap="Blues", vmin=0, vmax=1)
    names = shorten_names(run.cases.target.outcome_names, 18 if len(matrix) <= _MAX_DEFAULT_SIZE_CLASSES else 28)
    axes.set_xticks(range(len(names)), names, rotation=35, ha="right", rotation_mode="anchor", fontsize=font_size)
    axes.set_yticks(range(len(names)), names, fontsize=font_size)
    if len(names) > _MAX_ANNOTATED_CLASSES:
        return
    for (label, predicted), count in np.ndenumerate(matrix):
        if count or len(names) <= _MAX_SPACIOUS_CLASSES:
            colour = "w" if row_fractions[label, predicted] > 0.5 else "k"
            axes.text(
                predicted,
                label,
                format_mean_count(float(count)).replace(",", ""),
                ha="center",
                va="center",
                color=colour,
                fontsize=font_size,
            )


@define_plot(
    "decision-curve",
    "Threshold probability",
    "Net benefit",
    "A case is treated if its predicted probability reaches the threshold. "
    "The model is useful at the thresholds where its curve is the highest.",
    applies_to=lambda run: run.cases.positive,
)
def decision_curve(axes: Any, run: StoredRun, series: RunSeries) -> None:
    rows = run.cases.rows
    probabilities = np.linspace(0.01, 0.8, 80)
    for label, colour, treat_all in ((series.name or "Model", series.colour, False), ("Treat all", GREY, True)):
        net_benefits = [
            clinical.net_benefit(rows, rows.unit_weights(), probability, treat_all=treat_all)
            for probability in probabilities
        ]
        axes.plot(probabilities, np.ravel(np.array(net_benefits)), color=colour, label=label)
    axes.axhline(0, color="k", linewidth=0.8, label="Treat none")
    prevalence = max(float(np.mean(rows.labels == rows.positive)), 0.01)
    positive_name = shorten_names(run.cases.classes, 18)[rows.positive]
    axes.set(ylim=(-0.1 * prevalence, 1.1 * prevalence), xlabel=f"Threshold probability of {positive_name}")


@define_plot(
    "risk-coverage",
    "Fraction of cases retained, least uncertain first",
    "",
    "The lower the curve, the more errors are avoided by referring cases.",
)
def risk_coverage(axes: Any, run: StoredRun, series: RunSeries) -> None:
    coverages, risks = compute_risk_coverage(run.test_cases.rows)
    indices = subsample_indices(len(risks))
    axes.set_ylabel(f"{run.record.target.risk_title} of retained cases")
    axes.plot(coverages[indices], risks[indices], color=series.colour, label=series.name or "Referral by uncertainty")
    axes.axhline(risks[-1], color=GREY, linestyle="--", label="Random referral")


@define_plot(
    "right-and-wrong",
    "",
    "Fraction of correct or incorrect cases",
    "Incorrect predictions should have higher uncertainty than correct ones.",
    separate_panels=True,
)
def right_and_wrong(axes: Any, run: StoredRun, series: RunSeries) -> None:
    rows = run.cases.rows.pooled()
    low = rows.uncertainty.min()
    high = rows.uncertainty.max()
    margin = 0.5 if np.isclose(low, high, atol=0) else 0  # Scores that differ only by rounding cannot be binned.
    bin_edges = np.linspace(low - margin, high + margin, 21)
    for name, mask, colour in (("Correct", rows.right, BLUE), ("Incorrect", ~rows.right, RED)):
        fractions = np.histogram(rows.uncertainty[mask], bin_edges)[0] / max(1, mask.sum())
        label = f"{name} ({format_mean_count(mask.sum() / run.test_cases.part_count)})"
        axes.stairs(fractions, bin_edges, fill=True, alpha=0.55, color=colour, label=label)
    axes.set_xlabel(run.record.uncertainty.replace("_", " ").capitalize())


@define_plot(
    "thresholds",
    "Entropy threshold (fraction of maximum)",
    "Fraction",
    "The fraction of cases retained, and their accuracy, at each threshold. The dotted lines mark 0.3 and 0.5.",
)
def thresholds(axes: Any, run: StoredRun, series: RunSeries) -> None:
    rows = run.cases.rows.pooled()
    entropy = referral.compute_scaled_entropy(rows)
    grid = np.linspace(0, 1, 101)
    retained_counts = np.searchsorted(np.sort(entropy), grid, "right")
    correct_counts = np.searchsorted(np.sort(entropy[rows.right]), grid, "right")
    accuracies = ratio(correct_counts, retained_counts)
    coverages = retained_counts / len(entropy)
    axes.plot(grid, accuracies, color=series.colour, label=series.format_label("Accuracy of retained cases"))
    axes.plot(grid, coverages, color=series.colour, linestyle="--", label=series.format_label("Cases retained"))
    for threshold in referral.FIXED_THRESHOLDS:
        axes.axvline(threshold, color=GREY, linestyle=":")


@define_plot(
    "aleatoric-epistemic",
    "Aleatoric: expected entropy",
    "Epistemic: mutual information",
    "Uncertainty within each sampled prediction (aleatoric), against disagreement between samples (epistemic).",
    applies_to=lambda run: {"expected_entropy", "mutual_information"} <= run.cases.scores.keys(),
    separate_panels=True,
)
def aleatoric_epistemic(axes: Any, run: StoredRun, series: RunSeries) -> None:
    correct_mask = run.cases.rows.right
    indices = run.test_cases.select_one_row_per_case()
    indices = indices[subsample_indices(len(indices))]
    for name, mask, colour in (("Correct", correct_mask, BLUE), ("Incorrect", ~correct_mask, RED)):
        selected_indices = indices[mask[indices]]
        aleatoric = run.cases.scores["expected_entropy"][selected_indices]
        epistemic = run.cases.scores["mutual_information"][selected_indices]
        axes.scatter(aleatoric, epistemic, 7, colour, alpha=0.6, linewidths=0, label=name, rasterized=True)


PROBABILITY_PLOTS = (reliability, roc, precision_recall, confusion, decision_curve)
UNCERTAINTY_PLOTS = (risk_coverage, right_and_wrong, thresholds, aleatoric_epistemic)
