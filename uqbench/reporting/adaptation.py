"""The tables and the learning curve of a derived run."""

from uqbench.results.record import Record
from uqbench.results.statements.adaptation import get_patient_noun
from uqbench.results.text import format_estimate, format_metric_title

_COMPARED_METRICS = ("accuracy", "sensitivity", "specificity", "auroc", "ece", "nll", "augrc", "coverage", "set_size")
_CURVE_METRICS = ("accuracy", "ece", "nll", "coverage")


def tabulate_changes(record: Record) -> list[list[str]]:
    """Return a table of the main metrics before and after adaptation. It has no rows for any other run."""
    before = record.parent.metrics_before if record.parent else {}
    rows = [
        [format_metric_title(name), format_estimate(before.get(name)), format_estimate(record.metrics[name])]
        for name in _COMPARED_METRICS
        if before and name in record.metrics
    ]
    return [["Metric (95% interval)", "Before", "After"], *rows]


def list_curve_metrics(record: Record) -> list[str]:
    """Return the metrics that the learning curve of `record` shows."""
    points = record.parent.learning_curve if record.parent else []
    return [name for name in _CURVE_METRICS if any(name in point.metrics for point in points)]


def tabulate_learning_curve(record: Record) -> list[list[str]]:
    """Return a table of the learning curve. It has no rows if the run has none."""
    names = list_curve_metrics(record)
    table = [[f"{get_patient_noun(record).capitalize()}s", *map(format_metric_title, names)]]
    for point in record.parent.learning_curve if record.parent else []:
        summaries = [point.metrics.get(name) for name in names]
        cells = [f"{entry.mean:.3f} ({entry.low:.2f} to {entry.high:.2f})" if entry else "" for entry in summaries]
        table.append([f"{point.patients:,}", *cells])
    return table
