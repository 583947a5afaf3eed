"""The page that compares several entries of a leaderboard, with figures and a LaTeX table for a paper."""

import collections
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from uqbench import templates
from uqbench.config.defaults import BASELINE_METHOD
from uqbench.leaderboards import boards, formats, page_data, ranking, set_tables, tables
from uqbench.leaderboards.tables import Board
from uqbench.reporting import comparison_plots, plotting
from uqbench.results import set_run, statements
from uqbench.results.record import Record
from uqbench.results.stored_run import StoredRun
from uqbench.results.text import SET_KIND_LABELS, format_entry_name, format_estimate, format_metric_title
from uqbench.util import files
from uqbench.util.errors import UqbenchError, unknown

_MAX_LEGEND_NAME_LENGTH = 48
_MAX_PLOTTED_ENTRIES = 8


def write_comparison(
    page_path: Path,
    asset_directory: Path,
    records: Sequence[Record],
    runs: Sequence[StoredRun],
    columns: Sequence[str] = (),
    set_name: str = "test",
    **template_overrides: Any,
) -> Path:
    """Write the comparison of `records` to `page_path`, and return that path.

    asset_directory: Receives the figures and table.tex. It is the page's directory, or a direct subdirectory of it.
    runs: Only the records of these runs get reliability and risk-coverage curves.
    columns: The metrics of the table. By default, those that the leaderboard shows.
    set_name: The evaluation set on which the entries are compared. Records without it are omitted.
    template_overrides: Values that replace or add variables of comparison.html.
    """
    board, *other_boards = _build_boards(records, set_name)
    rows = board["rows"]
    metrics = _select_metrics(board, columns)
    asset_directory.mkdir(parents=True, exist_ok=True)
    figures, figure_notes = _write_figures(asset_directory, board, records, runs)
    latex = formats.format_latex([board], columns)
    files.write_text(asset_directory / "table.tex", latex)
    leaders = [statements.describe_best_entry(rows, metric) for metric in metrics]
    seed_scope = statements.describe_single_seed_caveat([len(row["seeds"]) for row in rows])
    verdict = {
        "Broken guarantees": statements.describe_board_violations(board),
        "At each site": statements.describe_board_sites(board),
        "Best entries": leaders + seed_scope,
    }
    context = {
        "mark": formats.GENERATED_PAGE_MARKER,
        "title": f"{len(rows)} entries compared on {tables.format_heading(board)}",
        "verdict": {heading: sentences for heading, sentences in verdict.items() if sentences},
        "site_table": set_tables.build_board_set_table(board),
        "site_table_title": set_tables.SET_TABLE_TITLE,
        "site_table_caption": statements.describe_set_table(rows[0].get("by_set", {}), records[0].target),
        "set_table": [],
        "scores_heading": "On the internal test set" if set_name == "test" else f"On {_format_set_label(board)}",
        "guarantee_table": statements.build_guarantee_table(board),
        "header": ["Entry", "Seeds", *map(format_metric_title, metrics)],
        "rows": [
            (format_entry_name(row), len(row["seeds"]), [_format_cell(row, metric) for metric in metrics])
            for row in rows
        ],
        "legend": [
            *statements.describe_tie_marks("Bold", [(rows, metric) for metric in metrics]),
            *statements.describe_board(board, ranked=False, metrics=metrics),
        ],
        "glossary": list(map(page_data.build_metric_data, metrics)),
        "figures": figures,
        "figure_notes": figure_notes,
        "asset_prefix": "" if asset_directory == page_path.parent else f"{asset_directory.name}/",
        "latex": latex,
        "other_boards": [
            (_format_set_label(other), tables.build_main_table(other), tables.build_legend(other, include_notes=False))
            for other in other_boards
        ],
        "notes": board["notes"],
    }
    files.write_text(page_path, templates.render_template("comparison.html", **context | template_overrides))
    return page_path


def _build_boards(records: Sequence[Record], set_name: str) -> list[Board]:
    """Return the leaderboard of `records` on the set `set_name`. That of the test set is followed by the others."""
    board_name = boards.make_board_name(records[0])
    if set_name == "test":
        return boards.build_all_leaderboards(board_name, records)
    set_boards = boards.build_set_leaderboards(board_name, records, None, set_name)
    if not set_boards:
        names = ", ".join(dict.fromkeys(["test", *(name for record in records for name in record.sets)]))
        raise UqbenchError(f"Unknown evaluation set {set_name!r} of these results. Choose from: {names}.")
    if len(set_boards) > 1:
        raise UqbenchError(
            f"These results have {len(set_boards)} different sets named {set_name}. Pass the directories of runs that "
            "were scored on the same one."
        )
    return set_boards


def _format_set_label(board: Board) -> str:
    return f"{board['set']} ({SET_KIND_LABELS[board['kind']]})"


def make_result_key(record: Record) -> tuple[str, int, str]:
    """Return the entry key, the seed and a digest of the scores, which a run shares with its leaderboard record."""
    score_digest = files.digest(record.metrics.get("nll") or record.metrics, record.confusion)
    return ranking.make_entry_key(record), record.seed, score_digest


def _select_metrics(board: Board, columns: Sequence[str]) -> list[str]:
    """Validate and return `columns`, or return the default metrics of `board` if `columns` is empty."""
    valid_names = list(dict.fromkeys(name for row in board["rows"] for name in row["ranks"]))
    for name in columns:
        if name not in valid_names:
            raise unknown("metric of these results", name, valid_names)
    return [name for name in columns or tables.get_metric_columns(board) if name in valid_names]


def _write_figures(
    directory: Path, board: Board, records: Sequence[Record], runs: Sequence[StoredRun]
) -> tuple[list[plotting.EmbeddedFigure], list[str]]:
    """Write the figures to `directory`. Return them, and sentences that state which entries they omit."""
    set_name = board["set"]
    records = [record for record in records if _has_set(record, board)]
    if not (records and set_run.has_labelled_cases(records[0], set_name)):
        return [], [f"There are no curves for {_format_set_label(board)}, which has no labelled cases of its own."]
    records_by_key = collections.defaultdict(list)
    for record in records:
        records_by_key[ranking.make_entry_key(record)].append(record)
    records_by_entry = {name: records_by_key[key] for key, name in _name_plotted_entries(board["rows"]).items()}
    run_by_key = {make_result_key(run.record): run for run in runs if _has_set(run.record, board)}
    rows_by_entry = {}
    for name, seed_records in records_by_entry.items():
        result_keys = map(make_result_key, seed_records)
        rows_by_entry[name] = [
            set_run.select_set(run_by_key[key], set_name).test_cases.rows for key in result_keys if key in run_by_key
        ]
    with plotting.use_report_style():
        figures = comparison_plots.render_figures(
            records[0].target, rows_by_entry, records_by_entry, with_shifts=board["kind"] != "external"
        )
        embedded_figures = [figure.save(directory, "pdf") for figure in figures]
    notes = []
    if len(records_by_entry) < len(board["rows"]):
        selection = (
            f"the best by {format_metric_title(board['metric'])}, and {BASELINE_METHOD} as a baseline if it was run"
        )
        notes.append(f"The figures show {len(records_by_entry)} of {len(board['rows'])} entries: {selection}.")
    if incomplete_names := [name for name, seeds in records_by_entry.items() if len(rows_by_entry[name]) < len(seeds)]:
        notes.append(
            "The reliability and risk-coverage curves need run directories, and some were not found: "
            f"{', '.join(incomplete_names)}."
        )
    return embedded_figures, notes


def _has_set(record: Record, board: Board) -> bool:
    """Return whether `record` has scores on the evaluation set of `board`."""
    scores = record.sets.get(board["set"])
    return scores.fingerprint == board["set_fingerprint"] if scores else board["set"] == "test"


def _name_plotted_entries(rows: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """Return the legend names of the best entries and of a baseline, by entry key.

    A name omits the words that all plotted entries have in common, except for the method.
    """
    baseline_rows = [row for row in rows if row["uq"] == BASELINE_METHOD][:1]
    prioritised_rows = [*baseline_rows, *(row for row in rows if row not in baseline_rows)]
    plotted_keys = {row["key"] for row in prioritised_rows[:_MAX_PLOTTED_ENTRIES]}
    words_by_key = {row["key"]: format_entry_name(row).split() for row in rows if row["key"] in plotted_keys}
    common_words = set.intersection(*map(set, words_by_key.values())) - {row["uq"] for row in rows}
    names = [" ".join(word for word in words if word not in common_words) for words in words_by_key.values()]
    return dict(zip(words_by_key, plotting.shorten_names(names, _MAX_LEGEND_NAME_LENGTH), strict=True))


def _format_cell(row: Mapping[str, Any], metric: str) -> tuple[str, str, bool]:
    """Return the value and interval of `metric` as text, and whether `row` is tied with the best entry."""
    value, _, interval = format_estimate(row["metrics"].get(metric)).partition(" (")
    return value, interval.removesuffix(")"), statements.is_tied(row, metric)
