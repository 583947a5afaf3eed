"""Statements about the scored cases, the confidence intervals and the protocol."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from uqbench.results.board_types import Board
from uqbench.results.record import PROTOCOL, Record, to_builtins
from uqbench.results.text import (
    format_count,
    format_estimate,
)


def get_group_unit(data: Mapping[str, Any], notes: Sequence[str]) -> str | None:
    """Return the unit that groups all the scored cases, or None if only some of them have a group id.

    `data` and `notes` are those fields of a record, as JSON values.
    """
    # Before protocol 3, missing ids were recorded only in a note.
    has_note = any(re.match(r"\d+ cases have no patient ids", note) for note in notes)
    if data.get("n_ungrouped") or (has_note and data["unit"] != "image"):
        return None
    return str(data["unit"])


def describe_case_counts(case_count: int, group_count: int, unit: str | None, noun: str = "case") -> str:
    """Return a sentence with `case_count` and `group_count`. `unit` is from `get_group_unit`."""
    cases = format_count(case_count, noun)
    if unit == "row":
        return f"{cases}, each taken as independent."
    grouping = f", by {unit}" if unit else "; a case with no group id is grouped by image"
    return f"{cases} in {format_count(group_count, 'group')}{'' if unit == 'group' else grouping}."


def describe_run_case_counts(record: Record) -> str:
    """Return a sentence with the number of cases and groups on which a run was scored."""
    return describe_case_counts(record.n_cases, record.n_groups, get_run_group_unit(record), f"{record.scored_on} case")


def describe_threshold_cases(record: Record) -> str:
    """Return a noun phrase for the cases on which a run's referral threshold was set."""
    return "the site's cases" if record.parent else "validation cases"


def describe_run_intervals(record: Record) -> str:
    """Return a sentence that states the level and the resampling unit of a run's confidence intervals."""
    variance = ", and leave out the variance between seeds" if record.cost else ""
    return f"Intervals are 95%, from resampling {_get_resampled_noun(record.n_cases, record.n_groups)}{variance}."


def describe_board_intervals(board: Board) -> str:
    """Return text that states the seed counts and the resampling unit of the estimates and intervals of `board`."""
    source = f"95% intervals from resampling {_get_resampled_noun(board['n_cases'], board['n_groups'])}"
    seed_counts = sorted({len(row["seeds"]) for row in board["rows"]})
    if seed_counts == [1]:
        return f"Estimates are from one seed each, with {source}, which leave out the variance between seeds."
    if seed_counts[0] == 1:
        return (
            f"Estimates have {source}. For an entry with several seeds they are means, and the intervals include the "
            "seeds' variance."
        )
    count_text = " or ".join(map(str, seed_counts))
    return f"Estimates are means over {count_text} seeds, with {source} and from the seeds' variance."


def describe_outdated_protocol(protocol: int) -> list[str]:
    """Return a warning if `protocol` is older than `PROTOCOL`, and otherwise `[]`."""
    if protocol >= PROTOCOL:
        return []
    defect = ", whose intervals are too narrow for ECE and for few groups" if protocol == 1 else ""
    return [f"These results follow an earlier protocol{defect}. Run them again to rank them with new ones."]


def describe_group_scores(record: Record) -> list[str]:
    """Return the accuracy and AUROC of each group's mean prediction, and the rule for groups with several labels."""
    if not (scores := record.by_group):
        return []
    unit = get_run_group_unit(record) or "group"
    accuracy, auroc = (format_estimate(scores.metrics[name]) for name in ("accuracy", "auroc"))
    sentence = f"Accuracy by {unit}, from each one's mean prediction: {accuracy}; AUROC {auroc}."
    if scores.n_mixed:
        sentence += (
            f" Mixed labels occur in {format_count(scores.n_mixed, unit)}; such a {unit} counts once for each label, "
            "with the cases of that label."
        )
    return [sentence]


def describe_probability_floor(probability_floor: float) -> list[str]:
    """Return a note that NLL and the calibration slope replace 0 with `probability_floor`, or `[]` if that is 0."""
    if not probability_floor:
        return []
    return [f"The probabilities are rounded, so NLL and the calibration slope read 0 as {probability_floor:g}."]


def describe_curve_bands(seed_counts: Sequence[int]) -> str:
    """Return the caption of curves that have `seed_counts` seeds each."""
    if max(seed_counts) == 1:
        return "Each line is from one seed."
    subject = "A line is" if min(seed_counts) > 1 else "A line with several seeds is"
    return f"{subject} the mean over seeds, and its band runs from the lowest seed to the highest."


def get_run_group_unit(record: Record) -> str | None:
    """Return the unit that groups all of a run's scored cases, or None if only some of them have a group id."""
    return get_group_unit(to_builtins(record.data), record.notes)


def _get_resampled_noun(case_count: int, group_count: int) -> str:
    return "cases" if case_count == group_count else "groups"
