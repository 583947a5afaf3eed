"""The plot of a derived run's metrics against the number of patients that it is fitted on."""

from pathlib import Path

from matplotlib.figure import Figure

from uqbench.reporting import plotting
from uqbench.reporting.adaptation import list_curve_metrics
from uqbench.results.record import Record
from uqbench.results.statements.adaptation import describe_learning_curve, get_patient_noun
from uqbench.results.text import format_metric_title

_PANEL_SIZE = (2.8, 2.6)


def render_learning_curve(record: Record) -> plotting.CaptionedFigure:
    """Return a figure with a panel for each metric, in which a dashed line is the value without adaptation."""
    assert record.parent
    names = list_curve_metrics(record)
    width, height = _PANEL_SIZE
    figure = Figure((width * len(names), height), layout="constrained")
    noun = f"{get_patient_noun(record)}s"
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        points = [point for point in record.parent.learning_curve if name in point.metrics]
        counts = [point.patients for point in points]
        summaries = [point.metrics[name] for point in points]
        axes.plot(counts, [summary.mean for summary in summaries], "o-", label="Adapted")
        axes.vlines(counts, [summary.low for summary in summaries], [summary.high for summary in summaries], alpha=0.5)
        before = record.parent.metrics_before.get(name)
        if before and before["value"] is not None:
            axes.axhline(before["value"], color=plotting.GREY, linestyle="--", label="Before")
        x_label = f"Labelled {noun}" if record.parent.uses_labels else f"Unlabelled {noun}"
        axes.set(xlabel=x_label, ylabel=format_metric_title(name), xticks=counts)
        axes.set_xlim(left=0)
    figure.axes[0].legend()
    return plotting.CaptionedFigure("learning-curve", figure, describe_learning_curve(record))


def save_learning_curve(record: Record, path: Path) -> None:
    """Write the learning curve of `record` to the image file `path`."""
    with plotting.use_report_style():
        render_learning_curve(record).figure.savefig(path, dpi=150)
