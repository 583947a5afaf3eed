"""Build the data of the interactive leaderboard page. Its script only displays these ranks, marks and sentences."""

from collections.abc import Sequence
from typing import Any

from uqbench.leaderboards import ranking, tables
from uqbench.results import statements
from uqbench.results.board_types import Board, BoardRow
from uqbench.results.text import SET_KIND_LABELS, format_entry_name, format_metric_title, format_row_modifiers

_METRIC_DESCRIPTIONS = {
    "accuracy": "The fraction of cases that are classified correctly. Compare it with the majority class's fraction.",
    "kappa": "Cohen's kappa: agreement with the labels beyond chance. 0 is chance, and 1 is perfect.",
    "ece": "Expected calibration error: the mean gap between confidence and accuracy. A model with 90% confidence and "
    "80% accuracy has 0.10.",
    "uncertainty_auc": "The probability that an incorrect prediction is more uncertain than a correct one. At 0.5, "
    "uncertainty carries no information about errors.",
    "augrc": "The fraction of cases that are misclassified and not referred, averaged over all referral rates. It "
    "rewards both few errors and detecting them. With 10% errors and an uninformative uncertainty it is 0.05.",
    "auroc": "The probability that a case of a class scores higher for it than a case of another. 0.5 is chance.",
    "nll": "Negative log-likelihood, which penalises confident errors most. A uniform prediction over two classes "
    "gives 0.69.",
    "ood_auroc": "The probability that an out-of-distribution image is more uncertain than a test case. Below 0.5, the "
    "model is more confident on out-of-distribution images.",
    "fpr95": "The fraction of out-of-distribution images accepted at the threshold that accepts 95% of the test cases.",
}


def build_metric_data(metric: str) -> dict[str, str]:
    """Return the `title` of `metric`, its description as `about`, and which direction is `better`."""
    description = _METRIC_DESCRIPTIONS.get(metric) or ranking.get_metric_spec(metric).summary
    return {
        "title": format_metric_title(metric),
        "about": description,
        "better": ranking.get_better_direction(metric),
    }


def build_page_data(boards: Sequence[Board]) -> dict[str, Any]:
    """Build the `DATA` of leaderboard.js. Boards with the most rows come first, and those whose split leaks last."""
    row_counts = {board["name"]: len(board["rows"]) for board in reversed(boards)}
    sorted_boards = sorted(boards, key=lambda board: (board["split"]["leaks"], -row_counts[board["name"]]))
    page_boards = [_build_board_data(board) for board in sorted_boards]
    metrics = {name: build_metric_data(name) for board in page_boards for name in board["metrics"]}
    return {"boards": page_boards, "metrics": metrics, "costTitles": tables.COST_TITLES}


def _build_board_data(board: Board) -> dict[str, Any]:
    ranked_metrics = [name for row in board["rows"] for name in row["ranks"]]
    columns = [name for name in tables.get_metric_columns(board) if name in ranked_metrics]
    metrics = list(dict.fromkeys([*columns, board["metric"], *ranked_metrics]))
    return {
        "name": board["name"],
        "heading": tables.format_heading({**board, "set": "test"}),
        "set": board.get("folder", "").partition("/sets/")[2] or board["set"],
        "kind": board["kind"],
        "kindLabel": SET_KIND_LABELS[board["kind"]],
        "metric": board["metric"],
        "columns": columns,
        "metrics": metrics,
        "brokenGuarantees": statements.describe_board_violations(board),
        "siteAnswers": statements.describe_board_sites(board),
        "captions": {name: _build_captions(board, name, columns) for name in metrics},
        "rows": [_build_row_data(row) for row in board["rows"]],
        "legend": tables.build_legend(board, ranked=False),
        "detailTables": list(tables.build_detail_tables(board).items()),
    }


def _build_captions(board: Board, metric: str, columns: Sequence[str]) -> dict[str, str]:
    """Return the page's sentences about `board` when it is ranked by `metric` and also shows `columns`."""
    rows = board["rows"]
    leader_text = statements.describe_best_entry(rows, metric)
    tie_sentences = [sentence for sentence in statements.describe_ties(rows, metric) if sentence not in leader_text]
    return {
        "summary": " ".join([leader_text, *tie_sentences]),
        "bold": " ".join(statements.describe_tie_marks("Bold", [(rows, name) for name in (metric, *columns)])),
        "points": statements.describe_chart_points(rows, metric),
    }


def _build_row_data(row: BoardRow) -> dict[str, Any]:
    # Rows that differ only in their training fraction form one series in the chart of that fraction.
    series_settings = {name: value for name, value in row["settings"].items() if name != "train.fraction"}
    return {
        "key": row["key"],
        "model": row["model"],
        "uq": row["uq"],
        "variant": format_row_modifiers(row),
        "seedCount": len(row["seeds"]),
        "estimates": {metric: _build_estimate_data(row, metric) for metric in row["ranks"]},
        "costs": tables.get_cost_values(row["cost"]) if row["cost"] else None,
        "costTexts": tables.format_cost_cells(row["cost"]),
        "trainingFraction": row["settings"].get("train.fraction", 1.0),
        "series": format_entry_name({**row, "settings": series_settings, "flags": []}),
    }


def _build_estimate_data(row: BoardRow, metric: str) -> dict[str, Any]:
    estimate = row["metrics"][metric]
    numbers = {"value": estimate["value"], "low": estimate["low"], "high": estimate["high"]}
    return {
        "rank": row["ranks"][metric]["rank"],
        "tied": statements.is_tied(row, metric),
        "label": tables.format_rank(row, metric),
        **{name: None if number is None else round(number, 6) for name, number in numbers.items()},
    }
