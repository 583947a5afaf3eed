"""The plots of a run's samples, training histories, Markov chains and shifts."""

import functools
from typing import Any

import numpy as np

from uqbench.reporting.plotting import BLUE, GREY, RED, Plot, RunSeries, define_plot, get_series_style
from uqbench.results.fold_artifacts import FoldArtifacts
from uqbench.results.record import Record, ShiftScores
from uqbench.results.stored_run import StoredRun
from uqbench.targets.multiclass import MulticlassTarget
from uqbench.task.prediction import predict_classes


def _load_fold_artifacts(run: StoredRun) -> list[FoldArtifacts]:
    return [run.read_fold_artifacts(index) for index in range(len(run.record.folds))] if run.has_dataset else []


def _has_multiclass_samples(run: StoredRun) -> bool:
    return run.has_dataset and (run.record.samples or 0) > 1 and isinstance(run.record.target, MulticlassTarget)


@define_plot(
    "single-passes",
    "Accuracy",
    "Number of samples",
    "The accuracy of each sampled prediction, and of their mean.",
    applies_to=_has_multiclass_samples,
    separate_panels=True,
)
def single_passes(axes: Any, run: StoredRun, series: RunSeries) -> None:
    member_names = run.record.sets[run.set_name].members if run.set_name in run.record.sets else []
    test_sets = [
        artifacts.read_prediction(name)
        for artifacts in _load_fold_artifacts(run)
        for name in member_names or [run.set_name]
        if artifacts.has_set(name)
    ]
    samples_by_fold = [test_set.prediction.to_arrays()["log_probabilities"] for test_set in test_sets]
    sample_count = min(map(len, samples_by_fold))
    correct_masks = [
        predict_classes(log_probabilities[:sample_count]) == test_set.labels
        for log_probabilities, test_set in zip(samples_by_fold, test_sets, strict=True)
    ]
    accuracies = np.hstack(correct_masks).mean(1)
    accuracy_range = (max(accuracies.min() - 0.005, 0), min(accuracies.max() + 0.005, 1))
    axes.hist(accuracies, 12, range=accuracy_range, color=GREY, label="Single samples")
    axes.axvline(run.record.metrics["accuracy"]["value"], color=RED, label="All samples combined")
    axes.locator_params("x", nbins=5)


def _load_histories(run: StoredRun) -> list[list[dict[str, float]]]:
    """Return the per-epoch metrics of each network that was trained."""
    networks = [network for artifacts in _load_fold_artifacts(run) for network in artifacts.network_metadata]
    return [network["history"] for network in networks if network["history"]]


def _draw_training_curves(metric: str, axes: Any, run: StoredRun, series: RunSeries) -> None:
    for history in _load_histories(run):
        epochs = [entry["epoch"] for entry in history]
        for split_name, colour, label in (("train", BLUE, "Training cases"), ("stop", RED, "Stopping cases")):
            values = [entry[f"{split_name}_{metric}"] for entry in history]
            axes.plot(epochs, values, color=colour, linewidth=1, alpha=0.7, marker=".", markersize=3, label=label)


def _has_training_curve(metric: str, run: StoredRun) -> bool:
    return any(f"train_{metric}" in history[0] for history in _load_histories(run))


TRAINING_CURVE_PLOTS = {
    metric: Plot(
        f"training-{metric}",
        "Epoch",
        metric.capitalize(),
        f"The {metric} during training, with one line for each network.",
        functools.partial(_draw_training_curves, metric),
        functools.partial(_has_training_curve, metric),
        separate_panels=True,
    )
    for metric in ("loss", "accuracy")
}


def load_traces(run: StoredRun) -> list[tuple[str, list[list[float]]]]:
    """Return the title and the values `[chains, draws]` of each Markov chain trace of the first fold."""
    return list(run.read_fold_artifacts(0).metadata["traces"].items()) if run.has_dataset else []


def make_trace_plot(trace_number: int) -> Plot:
    """Return the plot of one trace of `load_traces`. `trace_number` starts at 1."""

    def draw_trace(axes: Any, run: StoredRun, series: RunSeries) -> None:
        title, values = load_traces(run)[trace_number - 1]
        axes.plot(np.transpose(values), linewidth=0.5, alpha=0.8)
        axes.set_ylabel(title[:60])

    return Plot(
        f"chains-{trace_number}",
        "Draw",
        "",
        "Traces of the first fold's Markov chains, which should overlap.",
        draw_trace,
        lambda run: 0 < trace_number <= len(load_traces(run)),
        separate_panels=True,
    )


def _collect_shift_curves(record: Record, metric: str, clean_uncertainty: float) -> dict[str, list[Any]]:
    """Return, by shift type, the value of `metric` on the clean images and then at each strength."""
    clean = ShiftScores("", 0, clean_uncertainty, record.metrics)
    curves: dict[str, list[Any]] = {}
    for shift_type in dict.fromkeys(shift.kind for shift in record.shift):
        shifts = [clean, *(shift for shift in record.shift if shift.kind == shift_type)]
        if metric == "uncertainty":
            curves[shift_type] = [shift.mean_uncertainty for shift in shifts]
        else:
            curves[shift_type] = [shift.metrics[metric]["value"] for shift in shifts]
    return curves


def average_shift_curves(record: Record, metric: str, clean_uncertainty: float = 0) -> np.ndarray:
    """Return the mean of `metric` over the shift types, on the clean images and then at each strength.

    If `metric` is "uncertainty", the values are mean uncertainties, and `clean_uncertainty` is the first.
    """
    curves = _collect_shift_curves(record, metric, clean_uncertainty).values()
    means = [
        np.array([curve[level] for curve in curves if level < len(curve)], float).mean()
        for level in range(max(map(len, curves)))
    ]
    return np.array(means)


def _draw_shift_curves(metric: str, axes: Any, run: StoredRun, series: RunSeries) -> None:
    """Draw one line for each shift type, or their mean if `series` has a name."""
    clean_uncertainty = float(run.test_cases.rows.uncertainty.mean())
    if series.name:
        curves = {series.name: average_shift_curves(run.record, metric, clean_uncertainty).tolist()}
    else:
        curves = _collect_shift_curves(run.record, metric, clean_uncertainty)
    for index, (label, values) in enumerate(curves.items()):
        colour = series.colour if series.name else get_series_style(index, len(curves)).colour
        axes.plot(values, marker="o", markersize=3, label=label, color=colour)
    axes.locator_params("x", integer=True)


def _has_shift_curve(metric: str, run: StoredRun) -> bool:
    return bool(run.record.shift) and (metric == "uncertainty" or metric in run.record.metrics)


SHIFT_PLOTS = {
    metric: Plot(
        f"shift-{metric}",
        "Shift strength",
        title,
        f"{title} on corrupted test images. Strength 0 is the uncorrupted test set.",
        functools.partial(_draw_shift_curves, metric),
        functools.partial(_has_shift_curve, metric),
    )
    for metric, title in {"accuracy": "Accuracy", "ece": "ECE", "uncertainty": "Mean uncertainty"}.items()
}
