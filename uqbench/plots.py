"""The plots of a report, for one result or several.

Each function takes a result or run directory, a list of them, or a dict of them by label. It draws on `ax`, or on a new
pyplot figure, and returns the Axes. Where every fold predicts the set `on`, curves and counts are means over the folds.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from uqbench.reporting import plotting, prediction_plots, training_plots
from uqbench.results import record, set_run
from uqbench.results.result import Result
from uqbench.results.stored_run import RunLike, StoredRun
from uqbench.results.text import format_row_modifiers
from uqbench.util.errors import UqbenchError

__all__ = [
    "aleatoric_epistemic", "chains", "confusion", "decision_curve", "feature_space", "precision_recall", "reliability",
    "right_and_wrong", "risk_coverage", "roc", "shift", "single_passes", "thresholds", "training_curves",
]  # fmt: skip

Results = RunLike | Sequence[RunLike] | Mapping[str, RunLike]


def reliability(results: Results, ax: Any = None, *, on: str = "test") -> Any:
    """Plot a reliability diagram: the observed accuracy or frequency against the predicted probability.

    results: A result or run directory, a list of them, or a dict of them by label.
    ax: The Matplotlib Axes to draw on, which are returned. By default, those of a new figure.
    on: The evaluation set: "test", or the name of an external or shifted set.
    """
    return _draw_results(prediction_plots.reliability, results, ax, on)


def roc(results: Results, ax: Any = None, *, on: str = "test") -> Any:
    """Plot one-vs-rest ROC curves.

    results: A result or run directory, a list of them, or a dict of them by label.
    ax: The Matplotlib Axes to draw on, which are returned. By default, those of a new figure.
    on: The evaluation set: "test", or the name of an external or shifted set.
    """
    return _draw_results(prediction_plots.roc, results, ax, on)


def precision_recall(results: Results, ax: Any = None, *, on: str = "test") -> Any:
    """Plot precision against recall.

    results: A result or run directory, a list of them, or a dict of them by label.
    ax: The Matplotlib Axes to draw on, which are returned. By default, those of a new figure.
    on: The evaluation set: "test", or the name of an external or shifted set.
    """
    return _draw_results(prediction_plots.precision_recall, results, ax, on)


def confusion(results: Results, ax: Any = None, *, on: str = "test") -> Any:
    """Plot the confusion matrix of each result.

    results: A result or run directory, a list of them, or a dict of them by label.
    ax: The Matplotlib Axes to draw on, which are returned. By default, those of a new figure.
    on: The evaluation set: "test", or the name of an external or shifted set.
    """
    return _draw_results(prediction_plots.confusion, results, ax, on)


def decision_curve(results: Results, ax: Any = None, *, on: str = "test") -> Any:
    """Plot the net benefit at each threshold probability. The data must have a positive class.

    results: A result or run directory, a list of them, or a dict of them by label.
    ax: The Matplotlib Axes to draw on, which are returned. By default, those of a new figure.
    on: The evaluation set: "test", or the name of an external or shifted set.
    """
    return _draw_results(prediction_plots.decision_curve, results, ax, on)


def risk_coverage(results: Results, ax: Any = None, *, on: str = "test") -> Any:
    """Plot the error of the least uncertain cases against the fraction of cases retained.

    results: A result or run directory, a list of them, or a dict of them by label.
    ax: The Matplotlib Axes to draw on, which are returned. By default, those of a new figure.
    on: The evaluation set: "test", or the name of an external or shifted set.
    """
    return _draw_results(prediction_plots.risk_coverage, results, ax, on)


def right_and_wrong(results: Results, ax: Any = None, *, on: str = "test") -> Any:
    """Plot histograms of the uncertainty of correct and of incorrect predictions.

    results: A result or run directory, a list of them, or a dict of them by label.
    ax: The Matplotlib Axes to draw on, which are returned. By default, those of a new figure.
    on: The evaluation set: "test", or the name of an external or shifted set.
    """
    return _draw_results(prediction_plots.right_and_wrong, results, ax, on)


def thresholds(results: Results, ax: Any = None, *, on: str = "test") -> Any:
    """Plot the fraction of cases retained, and their accuracy, at each entropy threshold.

    results: A result or run directory, a list of them, or a dict of them by label.
    ax: The Matplotlib Axes to draw on, which are returned. By default, those of a new figure.
    on: The evaluation set: "test", or the name of an external or shifted set.
    """
    return _draw_results(prediction_plots.thresholds, results, ax, on)


def aleatoric_epistemic(results: Results, ax: Any = None, *, on: str = "test") -> Any:
    """Plot each case's epistemic uncertainty against its aleatoric uncertainty. The method must draw samples.

    results: A result or run directory, a list of them, or a dict of them by label.
    ax: The Matplotlib Axes to draw on, which are returned. By default, those of a new figure.
    on: The evaluation set: "test", or the name of an external or shifted set.
    """
    return _draw_results(prediction_plots.aleatoric_epistemic, results, ax, on)


def single_passes(results: Results, ax: Any = None, *, on: str = "test") -> Any:
    """Plot a histogram of the accuracy of single samples. The method must draw samples.

    results: A result or run directory, a list of them, or a dict of them by label.
    ax: The Matplotlib Axes to draw on, which are returned. By default, those of a new figure.
    on: The evaluation set: "test", or the name of an external or shifted set.
    """
    return _draw_results(training_plots.single_passes, results, ax, on)


def training_curves(results: Results, ax: Any = None, *, of: Literal["loss", "accuracy"] = "loss") -> Any:
    """Plot each network's loss or accuracy by epoch.

    results: A result or run directory, a list of them, or a dict of them by label.
    ax: The Matplotlib Axes to draw on, which are returned. By default, those of a new figure.
    of: The metric to plot.
    """
    return _draw_results(training_plots.TRAINING_CURVE_PLOTS[of], results, ax)


def chains(results: Results, ax: Any = None, *, number: int = 1) -> Any:
    """Plot one trace of the first fold's Markov chains.

    results: A result or run directory, a list of them, or a dict of them by label.
    ax: The Matplotlib Axes to draw on, which are returned. By default, those of a new figure.
    number: The trace to plot, counted from 1.
    """
    return _draw_results(training_plots.make_trace_plot(number), results, ax)


def shift(results: Results, ax: Any = None, *, of: Literal["accuracy", "ece", "uncertainty"] = "accuracy") -> Any:
    """Plot a metric against shift strength: by shift type for one result, and as the mean over types for several.

    results: A result or run directory, a list of them, or a dict of them by label.
    ax: The Matplotlib Axes to draw on, which are returned. By default, those of a new figure.
    of: The metric to plot. "uncertainty" is the mean headline uncertainty.
    """
    return _draw_results(training_plots.SHIFT_PLOTS[of], results, ax)


def feature_space(results: Results, ax: Any = None, *, device: str = "auto", on: str = "test") -> Any:
    """Plot the first two principal components of the first fold's features. The runs' data must be available.

    results: A result or run directory, a list of them, or a dict of them by label.
    ax: The Matplotlib Axes to draw on, which are returned. By default, those of a new figure.
    device: The device on which the features are computed.
    on: "test", or the name of a held-out set.
    """
    from uqbench.reporting import gallery

    plot = gallery.make_feature_space_plot(lambda run: gallery.CaseRenderer(run, run.load_dataset(None), device))
    return _draw_results(plot, results, ax, on)


def _open_run(run: RunLike) -> StoredRun:
    """Open the directory of `run`, or wrap the predictions of a result that exists only in memory."""
    if isinstance(run, Result) and not run.run_dir and "cases" in run.in_memory:
        stored_run = StoredRun(Path(), record.parse_record(run.record))
        vars(stored_run).update(run.in_memory, has_networks=False)
        return stored_run
    return StoredRun.open(run)


def _make_run_names(runs: Sequence[StoredRun]) -> list[str]:
    """Name each run by the properties in which `runs` differ, and number any that are still ambiguous."""
    if len(runs) == 1:
        return [""]
    properties_by_run = []
    for run in runs:
        fields = record.to_builtins(run.record)
        settings = format_row_modifiers(fields | {"settings": fields["changed"], "flags": []})
        seed = f"seed {fields['seed']}"
        properties_by_run.append([fields["data"]["name"], fields["model"], fields["uq"], settings, seed])
    differing_columns = [column for column in zip(*properties_by_run, strict=True) if len(set(column)) > 1]
    names = [" ".join(filter(None, values)) for values in zip(*differing_columns, strict=True)] or [""] * len(runs)
    return [
        name if name and names.count(name) == 1 else f"{name} ({number})".strip()
        for number, name in enumerate(names, 1)
    ]


def _list_runs(results: Any) -> list[RunLike]:
    if isinstance(results, Mapping):
        return list(results.values())
    return list(results) if isinstance(results, list | tuple) else [results]


def _draw_results(plot: plotting.Plot, results: Results, ax: Any, set_name: str = "test") -> Any:
    """Draw `plot` for the set `set_name` of `results` on `ax` or else a new figure, and return the Axes."""
    runs = [set_run.select_set(_open_run(run), set_name) for run in _list_runs(results)]
    if not runs:
        raise UqbenchError("results is empty; expected one or more results or run directories.")
    for run in runs:
        if not plot.applies_to(run):
            raise UqbenchError(f"{run.record.model} with {run.record.uq} has no data for the plot {plot.name!r}.")
    run_names = list(map(str, results)) if isinstance(results, Mapping) else _make_run_names(runs)
    with plotting.use_report_style():
        if ax is None:
            from matplotlib import pyplot

            panel_count = len(runs) if plot.separate_panels else 1
            _, ax = pyplot.subplots(figsize=(4.2 * panel_count, 3.4), layout="constrained")
        plot.draw_runs(ax, runs, run_names)
    return ax
