"""Build the headings, legends and tables of a leaderboard as plain text, for any output format."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from uqbench.leaderboards.ranking import compute_mean_ranks
from uqbench.leaderboards.set_tables import SET_TABLE_TITLE, build_board_set_table
from uqbench.results import statements
from uqbench.results.board_types import Board, BoardRow
from uqbench.results.record import PROTOCOL
from uqbench.results.split_names import format_split_name
from uqbench.results.text import (
    METRIC_TITLES,
    METRIC_TITLES_BY_SET_KIND,
    SET_KIND_LABELS,
    format_entry_name,
    format_estimate,
    format_grouped_set_names,
    format_metric_title,
    format_row_modifiers,
    format_setting_value,
)
from uqbench.targets.factory import restore_target

TextTable = list[list[str]]
"""A header, followed by the table's lines."""
COST_TITLES = ("Parameters", "Time", "Per image")
_FINDING_METRICS = ("auroc", "ece", "uncertainty_auc")


def format_rank(row: BoardRow, metric: str) -> str:
    """Return the rank of `row` under `metric`, with any tie mark."""
    return f"{row['ranks'][metric]['rank']}{statements.format_tie_mark(row, metric)}" if metric in row["ranks"] else ""


def get_metric_columns(board: Board) -> dict[str, str]:
    """Return the title of each metric column of `board`, by metric name. The ranking metric is always among them."""
    metric = board["metric"]
    main_titles = {name: format_metric_title(name) for name in restore_target(board["data"]).main_metrics}
    titles = METRIC_TITLES_BY_SET_KIND.get(board["kind"], main_titles)
    return titles | {metric: (METRIC_TITLES | titles).get(metric, metric)}


def format_heading(board: Mapping[str, Any]) -> str:
    """Format the dataset, the split, any earlier protocol and the set of a `board`, or of a record as JSON values."""
    text = board["data"]["name"]
    if board["data"]["synthetic"]:
        text += " (synthetic)"
    text += f"{board.get('apart', '')}, {format_split_name(board['split']['name'])}"
    if board["protocol"] != PROTOCOL:
        text += f", protocol {board['protocol']}"
    if board.get("set", "test") != "test":
        text += f": {board['set']} ({SET_KIND_LABELS[board['kind']]})"
    return str(text)


def disambiguate_headings(boards: Sequence[Board]) -> None:
    """Set `apart` of boards that would share a heading: to their data settings, or else to their name's digest."""
    for format_suffix in (_format_data_settings, _get_name_digest):
        names_by_heading = collections.defaultdict(set)
        for board in boards:
            names_by_heading[format_heading({**board, "set": "test"})].add(board["name"])
        ambiguous_names = {name for names in names_by_heading.values() if len(names) > 1 for name in names}
        # The first board of each name, which is that of the internal test set, determines the suffix.
        suffixes = {
            board["name"]: format_suffix(board) for board in reversed(boards) if board["name"] in ambiguous_names
        }
        for board in boards:
            if suffix := suffixes.get(board["name"]):
                board["apart"] = f" ({suffix})"


def _format_data_settings(board: Board) -> str:
    """Format the non-default `data.` settings that all rows of `board` share."""
    settings_by_row = [
        {f"{name}={format_setting_value(value)}" for name, value in row["settings"].items()} for row in board["rows"]
    ]
    shared_settings = set.intersection(*settings_by_row)
    return " ".join(sorted(text.removeprefix("data.") for text in shared_settings if text.startswith("data.")))


def _get_name_digest(board: Board) -> str:
    return board["name"].rpartition("-")[2]


def build_detail_tables(board: Board) -> dict[str, TextTable]:
    """Build the non-empty tables that are shown below the main table of `board`, by title."""
    score_table = [["Entry", "Score", *METRIC_TITLES_BY_SET_KIND["ood"].values()]]
    gap_table = [["Entry", "Column", "Highest", "Lowest", "Gap"]]
    finding_table = [["Entry", "Finding", *(METRIC_TITLES[name] for name in _FINDING_METRICS)]]
    for row in board["rows"]:
        for score_name, metrics in row.get("by_score", {}).items():
            score_table.append([format_entry_name(row), score_name, *map(format_estimate, metrics.values())])
        for column, summary in row.get("subgroups", {}).items():
            if gap := summary["gaps"].get("accuracy"):
                gap_table.append(
                    [format_entry_name(row), column, gap["highest"], gap["lowest"], format_estimate(gap["gap"])]
                )
        for finding, metrics in row.get("by_finding", {}).items():
            finding_table.append(
                [format_entry_name(row), finding, *(format_estimate(metrics[name]) for name in _FINDING_METRICS)]
            )
    tables_by_title = {
        SET_TABLE_TITLE: build_board_set_table(board),
        "Guarantees": statements.build_guarantee_table(board),
        "Under each score": score_table,
        "Subgroups, highest minus lowest accuracy": gap_table,
        "By finding": finding_table,
    }
    return {title: table for title, table in tables_by_title.items() if len(table) > 1}


def build_legend(board: Board, *, include_notes: bool = True, ranked: bool = True) -> list[str]:
    """Return the sentences below a table with a time column.

    include_notes: whether to append the notes of the board's records.
    ranked: whether to include the sentences that depend on the ranking metric, and the list of other sets.
    """
    sentences = statements.describe_board(board, ranked=ranked) + statements.describe_time_column(board)
    if board["sets"] and ranked:
        sentences.append(f"Other evaluation sets, for --on: {format_grouped_set_names(board['sets'])}.")
    if include_notes:
        sentences += board["notes"]
    return sentences


def build_main_table(board: Board) -> TextTable:
    """Build the main table of `board`: a header, and a line for each row."""
    titles = get_metric_columns(board)
    table = [["Rank", "Model", "Method", "Settings", "Seeds", *titles.values(), *COST_TITLES]]
    for row in board["rows"]:
        labels = [
            format_rank(row, board["metric"]),
            row["model"],
            row["uq"],
            format_row_modifiers(row),
            str(len(row["seeds"])),
        ]
        estimates = [format_estimate(row["metrics"].get(name)) for name in titles]
        table.append([*labels, *estimates, *format_cost_cells(row["cost"])])
    return table


def get_cost_values(cost: Mapping[str, float]) -> tuple[float, float, float]:
    """Return the values of the `COST_TITLES` columns: parameter count, total seconds and milliseconds per image."""
    return cost["parameters"], statements.compute_total_seconds(cost), cost["ms_per_image"]


def format_cost_cells(cost: Mapping[str, float]) -> list[str]:
    """Format the `COST_TITLES` columns. They are empty if `cost` is."""
    if not cost:
        return ["", "", ""]
    return [f"{cost['parameters'] / 1e6:.2f} M", statements.format_total_time(cost), f"{cost['ms_per_image']:.1f} ms"]


def flat_table(rows: Sequence[Mapping[str, Any]]) -> tuple[list[str], list[list[Any]]]:
    """Convert leaderboard rows to a header and lines of plain values, with every metric at full precision.

    rows: the `rows` of a leaderboard. A `board` or `set` key that was added to a row becomes a column too.
    """
    flat_rows = [_flatten_row(row) for row in rows]
    header = list(dict.fromkeys(name for flat_row in flat_rows for name in flat_row))
    return header, [[flat_row.get(name) for name in header] for flat_row in flat_rows]


def _flatten_row(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return the scalar values of `row`, by column name."""
    columns = {name: row[name] for name in ("board", "set", "rank", "tied", "model", "uq") if name in row}
    columns |= {"settings": format_row_modifiers(row), "seeds": len(row["seeds"]), "uncertainty": row["uncertainty"]}
    for name, estimate in row["metrics"].items():
        columns |= {name: estimate["value"], f"{name}_low": estimate["low"], f"{name}_high": estimate["high"]}
    for score_name, metrics in row.get("by_score", {}).items():
        columns |= {f"{name} by {score_name}": estimate["value"] for name, estimate in metrics.items()}
    columns["ece_floor"] = row["ece_floor"]
    columns |= row["cost"]
    if row["cost"]:
        columns["total_seconds"] = statements.compute_total_seconds(row["cost"])
    if "seeds_needed" in row:
        columns["seeds_needed"] = row["seeds_needed"]
    if summary := row.get("promise"):
        columns["guarantee"] = statements.describe_guarantee_terms(summary, summary["unit"])
        columns["verdict"] = statements.describe_verdicts(summary["verdicts"])
    return columns


def build_mean_rank_table(boards: Sequence[Board]) -> TextTable:
    """Build the table of the methods' mean ranks over `boards`."""
    lines = [
        [row["uq"], f"{row['mean_rank']:.2f}", f"{row['beaten_by']:.0%}", str(row["datasets"])]
        for row in compute_mean_ranks(boards)
    ]
    return [["Method", "Mean rank", "Beaten by", "Datasets"], *lines]
