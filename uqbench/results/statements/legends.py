"""Statements that explain a leaderboard: its legend, its metrics' directions and the mean ranks."""

import collections
from collections.abc import Sequence
from typing import cast

from uqbench.config.specs import MetricSpec
from uqbench.results.board_types import Board
from uqbench.results.statements.cases import (
    describe_board_intervals,
    describe_case_counts,
    describe_outdated_protocol,
    get_group_unit,
)
from uqbench.results.statements.comparisons import (
    describe_ties,
)
from uqbench.results.text import (
    METRIC_TITLES_BY_SET_KIND,
    format_decimal,
    format_grouped_set_names,
    format_metric_title,
    join_names,
)
from uqbench.targets.factory import restore_target

_SET_DESCRIPTIONS = {
    "external": "uqbench trained and fitted nothing on these cases. Where several folds predict them, metrics are "
    "means over those folds.",
    "shift": "The test cases, corrupted.",
    "ood": "How well each method's headline uncertainty separates these images from the test cases.",
    "mixture": "Failure detection on the test cases and a sample of the other sets. Any OOD image counts as an error.",
}


def describe_board(board: Board, *, ranked: bool = True, metrics: Sequence[str] = ("ece",)) -> list[str]:
    """Return a leaderboard's legend, for a table that shows `metrics`.

    If `ranked` is false, the sentences about the ranking metric and its ties are omitted.
    """
    rows = board["rows"]
    is_test = board["set"] == "test"
    unit = get_group_unit(board["data"], board["notes"]) if is_test else "group"
    sentences = [describe_case_counts(board["n_cases"], board["n_groups"], unit, "test case" if is_test else "case")]
    if ranked:
        sentences.append(f"Ranked by {board['metric']}; {board['better']} is better.")
    target = restore_target(board["data"])
    if target.averaging_scope and board["kind"] != "ood":
        sentences.append(f"Estimates are means over the {target.averaging_scope} that are not too rare to score.")
    if board["kind"] not in METRIC_TITLES_BY_SET_KIND and "ece" in metrics and "ece" in target.main_metrics:
        floors = cast(list[float], [row["ece_floor"] for row in rows])
        floor_range = " to ".join(dict.fromkeys([format_decimal(min(floors)), format_decimal(max(floors))]))
        sentences.append(f"With perfect calibration, these entries would show an ECE of {floor_range}.")
    if not is_test:
        sentences.append(_SET_DESCRIPTIONS[board["kind"]])
    if board["members"]:
        relation = "Its metrics are means over" if board["kind"] == "shift" else "It draws on"
        sentences.append(f"{relation} {format_grouped_set_names(board['members'])}.")
    if ranked:
        sentences += describe_ties(rows, board["metric"])
    if not all(row["current"] for row in rows):
        sentences.append("Seeds of different code are kept apart. The current code is the one that ran last.")
    return [*sentences, describe_board_intervals(board), *describe_outdated_protocol(board["protocol"])]


def format_better_direction(spec: MetricSpec) -> str:
    """Return the direction in which the metric `spec` improves, such as "higher", "lower" or "nearer 1"."""
    if spec.better == "guaranteed":
        return "nearer the guaranteed level"
    return spec.better if spec.ideal is None else f"nearer {spec.ideal:g}"


def describe_metric_directions(specs: Sequence[MetricSpec]) -> str:
    """Return a sentence such as "Lower is better for ECE and NLL." for each direction among `specs`."""
    titles_by_direction = collections.defaultdict(list)
    for spec in specs:
        titles_by_direction[format_better_direction(spec)].append(format_metric_title(spec.name))
    return " ".join(
        f"{direction.capitalize()} is better for {join_names(titles)}."
        for direction, titles in titles_by_direction.items()
    )


def describe_mean_ranks(boards: Sequence[Board]) -> str:
    """Return the caption of the table of the methods' mean ranks over `boards`."""
    titles = [format_metric_title(board["metric"]) for board in boards if board["set"] == boards[0]["set"]]
    return (
        f"Methods are ranked by {join_names(list(dict.fromkeys(titles)))} against each other on the same model and "
        "training settings, with no test of significance. Each dataset counts once, and a method needs two. Where "
        "methods were compared with different competitors, the fraction of competitors that beat them is more "
        "comparable than the rank."
    )
