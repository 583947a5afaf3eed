"""Figures that overlay several entries' curves, with bands over their seeds, at the width of a journal column."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from uqbench.reporting import prediction_plots, training_plots
from uqbench.reporting.plotting import GREY, CaptionedFigure, get_series_style
from uqbench.results import statements
from uqbench.results.record import Record
from uqbench.results.text import format_metric_title
from uqbench.scoring.base_rows import BaseRows
from uqbench.scoring.rows import Rows
from uqbench.targets.base import Target
from uqbench.targets.classification import ClassificationTarget

_COLUMN_WIDTH_INCHES = 3.4
_MAX_TWO_COLUMN_NAME_LENGTH = 22
"""A legend with a longer entry name has one column."""
_BIN_COUNT = 10
_COVERAGES = np.linspace(0.1, 1, 91)
Curve = tuple[np.ndarray, np.ndarray]
"""The x and y coordinates of a line."""


def compute_reliability_curve(rows: Rows) -> Curve:
    """Return the mean confidence and mean outcome in bins of equal count, so that no seed has an empty bin.

    Cases with equal confidence take their mean outcome, so that their order does not affect the curve.
    """
    confidence, outcomes = rows.pooled().forecast
    _, ranks, tie_counts = np.unique(confidence, return_inverse=True, return_counts=True)
    averaged_outcomes = (np.bincount(ranks, outcomes) / tie_counts)[ranks]
    bins = np.array_split(np.argsort(ranks), min(_BIN_COUNT, len(ranks)))
    mean_confidences = np.array([confidence[indices].mean() for indices in bins])
    mean_outcomes = np.array([averaged_outcomes[indices].mean() for indices in bins])
    return mean_confidences, mean_outcomes


def _interpolate_risk_coverage(rows: BaseRows) -> Curve:
    return _COVERAGES, np.interp(_COVERAGES, *prediction_plots.compute_risk_coverage(rows))


def _compute_shift_curve(metric: str, record: Record) -> Curve:
    values = training_plots.average_shift_curves(record, metric)
    return np.arange(len(values)), values


def render_figures(
    target: Target,
    rows_by_entry: Mapping[str, Sequence[BaseRows]],
    records_by_entry: Mapping[str, Sequence[Record]],
    *,
    with_shifts: bool,
) -> Iterator[CaptionedFigure]:
    """Yield the figures of a comparison. An entry has the same colour in all of them.

    Both mappings have entry names as keys, and one element for each seed. `rows_by_entry` may lack seeds.
    `with_shifts` adds the curves against shift strength, if the records have shifts.
    """
    entry_count = len(records_by_entry)
    colours = {name: get_series_style(index, entry_count).colour for index, name in enumerate(records_by_entry)}

    def render_figure(
        name: str,
        axis_labels: tuple[str, str],
        caption: str,
        compute_curve: Callable[[Any], Curve],
        seeds_by_entry: Mapping[str, Sequence[Any]],
    ) -> CaptionedFigure:
        curves = {entry: list(map(compute_curve, seeds)) for entry, seeds in seeds_by_entry.items() if seeds}
        band_caption = statements.describe_curve_bands([len(seed_curves) for seed_curves in curves.values()])
        figure = _overlay_curves(curves, colours, *axis_labels, show_diagonal=name == "reliability")
        return CaptionedFigure(name, figure, f"{caption} {band_caption}")

    if any(rows_by_entry.values()):
        if isinstance(target, ClassificationTarget):
            caption = "Reliability, in ten bins of equal count. Below the dashed line, probabilities are too high."
            labels = target.reliability_titles
            yield render_figure("reliability", labels, caption, compute_reliability_curve, rows_by_entry)
        caption = "Risk against coverage. The lower a curve, the more errors are avoided by referring cases."
        labels = ("Fraction of cases retained", f"{target.risk_title} of retained cases")
        yield render_figure("risk-coverage", labels, caption, _interpolate_risk_coverage, rows_by_entry)
    if with_shifts and (shift_records := _select_records_with_common_shifts(records_by_entry)):
        for metric in target.set_metrics[:2]:
            title = format_metric_title(metric)
            caption = (
                f"{title} on corrupted test images, averaged over the shift types. "
                "Strength 0 is the uncorrupted test set."
            )
            compute_curve = functools.partial(_compute_shift_curve, metric)
            yield render_figure(f"shift-{metric}", ("Shift strength", title), caption, compute_curve, shift_records)


def _select_records_with_common_shifts(records_by_entry: Mapping[str, Sequence[Record]]) -> dict[str, list[Record]]:
    """Return, by entry, the records that have the most common list of shifts; or {} if no record has shifts."""

    def list_shifts(record: Record) -> list[tuple[str, float]]:
        return [(shift.kind, shift.strength) for shift in record.shift]

    shift_lists = [list_shifts(record) for records in records_by_entry.values() for record in records if record.shift]
    if not shift_lists:
        return {}
    most_common = max(shift_lists, key=shift_lists.count)
    return {
        name: [record for record in records if list_shifts(record) == most_common]
        for name, records in records_by_entry.items()
    }


def _overlay_curves(
    curves_by_entry: Mapping[str, list[Curve]],
    colours: Mapping[str, Any],
    x_label: str,
    y_label: str,
    *,
    show_diagonal: bool,
) -> Figure:
    """Return a figure with each entry's mean curve, and a band from its lowest to its highest seed."""
    legend_column_count = 2 if max(map(len, curves_by_entry)) <= _MAX_TWO_COLUMN_NAME_LENGTH else 1
    legend_row_count = math.ceil(len(curves_by_entry) / legend_column_count)
    with matplotlib.rc_context({"font.size": 8}):
        figure = Figure((_COLUMN_WIDTH_INCHES, 2.5 + 0.15 * legend_row_count), layout="constrained")
        axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
        lines = []
        for name, seed_curves in curves_by_entry.items():
            x, y = np.array(seed_curves, float).swapaxes(0, 1)  # Each is [seeds, points].
            marker = "o" if x.shape[1] <= _BIN_COUNT else ""
            lines += axes.plot(x.mean(0), y.mean(0), color=colours[name], lw=1, marker=marker, markersize=2)
            axes.fill_between(x.mean(0), y.min(0), y.max(0), color=colours[name], alpha=0.15, linewidth=0)
        if show_diagonal:
            diagonal = np.clip(axes.get_xlim(), 0, 1)
            axes.plot(diagonal, diagonal, color=GREY, linestyle="--", linewidth=0.8)
        axes.locator_params("x", integer=not show_diagonal and x.max() > 1)
        axes.tick_params(labelsize=8)
        labels = [name.lstrip("_") for name in curves_by_entry]
        figure.legend(lines, labels, loc="outside lower center", ncols=legend_column_count, fontsize=7)
    return figure
