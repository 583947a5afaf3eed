"""Build the table of internal against external results as plain text, for a run or for a leaderboard's entries."""

from collections.abc import Mapping, Sequence

from uqbench.results import statements
from uqbench.results.board_types import Board, BoardRow, SetSummary
from uqbench.results.text import (
    SET_KIND_LABELS,
    format_decimal,
    format_entry_name,
    format_estimate,
    format_metric_title,
)
from uqbench.targets.base import Target
from uqbench.targets.classification import ClassificationTarget
from uqbench.targets.factory import restore_target

SET_TABLE_TITLE = "Internal against external results"
_SHORT_TITLES = {"Constant guess": "Const.", "Sensitivity": "Sens.", "Uncertainty-AUC": "U-AUC"}
_WIDE_ONLY_TITLES = ("Specificity", "OOD AUROC", "Usable")
"""The columns that a compact table omits."""


def build_set_table(by_set: Mapping[str, SetSummary], target: Target, *, compact: bool = False) -> list[list[str]]:
    """Return a header and a line for each set of `by_set`. There are no lines if it has only the test set.

    compact: whether to fit a terminal, with no OOD sets, fewer columns, and intervals for the first metric only.
    """
    if compact:
        by_set = {name: summary for name, summary in by_set.items() if summary["kind"] != "ood"}
    verdicts = statements.decide_site_verdicts(by_set, target)
    lines = [
        {"Set": name, "Type": SET_KIND_LABELS[summary["kind"]], "Usable": verdicts.get(name, "")}
        | _format_cells(summary, target, compact)
        for name, summary in by_set.items()
    ]
    header = [title for title in lines[0] if any(line[title] for line in lines)]
    if compact:
        header = [title for title in header if title not in _WIDE_ONLY_TITLES]
    titles = [_SHORT_TITLES.get(title, title) for title in header] if compact else header
    return [titles, *([line[title] for title in header] for line in lines)] if len(lines) > 1 else [titles]


def select_site_summaries(row: BoardRow) -> dict[str, SetSummary]:
    """Return the summaries of `row` on the internal test set and on the external sets."""
    return {name: summary for name, summary in row.get("by_set", {}).items() if summary["kind"] in ("test", "external")}


def list_rows_with_sites(board: Board) -> Sequence[BoardRow]:
    """Return the rows of `board` that have results on an external set."""
    return [row for row in board["rows"] if len(select_site_summaries(row)) > 1]


def build_board_set_table(board: Board) -> list[list[str]]:
    """Return a header, and lines for each entry of `board` on the internal test set and on each external set."""
    target = restore_target(board["data"])
    lines = []
    for row in list_rows_with_sites(board):
        header, *set_lines = build_set_table(select_site_summaries(row), target)
        lines += [{"Entry": format_entry_name(row), **dict(zip(header, line, strict=True))} for line in set_lines]
    titles = list(dict.fromkeys(title for line in lines for title in line))
    return [titles, *([line.get(title, "") for title in titles] for line in lines)]


def _format_cells(summary: SetSummary, target: Target, compact: bool) -> dict[str, str]:
    """Return the case count and metrics of one set, by column title. A missing metric has an empty cell."""

    def format_metric(metric: str, *, with_interval: bool = not compact) -> dict[str, str]:
        estimate = summary["metrics"].get(metric)
        text = format_estimate(estimate) if with_interval or not estimate else format_decimal(estimate["value"])
        return {format_metric_title(metric): text}

    first_metric, *other_metrics = target.set_metrics
    cells = {"Cases": f"{summary['n_cases']:,}"}
    cells |= format_metric(first_metric, with_interval=True)
    if isinstance(target, ClassificationTarget):
        constant_accuracy = summary["constant_accuracy"]
        cells["Constant guess"] = "" if constant_accuracy is None else format_decimal(constant_accuracy)
        other_metrics = ["sensitivity", "specificity", *other_metrics]
    for metric in (*other_metrics, "ood_auroc"):
        cells |= format_metric(metric)
    return cells
