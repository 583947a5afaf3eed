"""Statements about a fitted cutoff: its value, what it was fitted for, and the rates that it achieved."""

import math
from collections.abc import Mapping, Sequence

from uqbench.results.record import OperatingPointSummary, Record, SetScores
from uqbench.results.text import format_decimal, format_estimate

_RATE_NAMES = ("sensitivity", "specificity")
_MAX_LISTED_CUTOFFS = 10


def format_cutoff(cutoff: float) -> str:
    """Format `cutoff` with three significant digits of its distance from the nearer of 0 and 1."""
    distance = min(cutoff, 1 - cutoff)
    decimal_count = min(12, 2 - math.floor(math.log10(distance))) if distance > 0 else 3
    return f"{cutoff:.{decimal_count}f}"


def describe_operating_point(record: Record) -> list[str]:
    """Return the run's cutoffs and their criterion, and the rates on the scored cases and on each external set."""
    if not (point := record.operating_point):
        return []
    sentences = [describe_decision_rule(record, point.cutoffs)]
    scores_by_subject: dict[str, Record | SetScores] = {f"the {record.scored_on} cases": record}
    for name, scores in record.sets.items():
        if scores.kind == "external" and name != record.scored_on:
            scores_by_subject[name] = scores
    for subject, set_scores in scores_by_subject.items():
        if rates := _format_rates(record, point, set_scores):
            sentences.append(f"On {subject} that gives {rates}.")
    return sentences


def describe_decision_rule(record: Record, cutoffs: Sequence[float]) -> str:
    """Return a sentence with the run's criterion, and with `cutoffs`, which are those of one label's folds."""
    point = record.operating_point
    assert point
    cases = "validation cases"
    if record.parent:
        cases = "the site's labelled cases" if record.parent.uses_labels else "the source's validation cases"
    criterion = "" if point.criterion is None else f" on {cases} for {_describe_criterion(point)}"
    if point.positive is None:
        return f"Each finding's cutoff was fitted{criterion}."
    if len(cutoffs) > _MAX_LISTED_CUTOFFS:
        values = f"{format_cutoff(min(cutoffs))} to {format_cutoff(max(cutoffs))}"
    else:
        values = ", ".join(map(format_cutoff, cutoffs))
    scope = " (by fold)" if len(cutoffs) > 1 else ""
    origin = f", as fitted{criterion}" if criterion else ""
    return f"The class {point.positive} is predicted from a probability of {values}{scope}{origin}."


def _describe_criterion(point: OperatingPointSummary) -> str:
    return "equal sensitivity and specificity" if point.level is None else f"a {point.criterion} of {point.level:g}"


def _format_rates(record: Record, point: OperatingPointSummary, scores: Record | SetScores) -> str:
    """Return the sensitivity and specificity of the cutoff's class in `scores`, or "" if they are not stored."""
    rates: Mapping[str, str] = {}
    # The metrics, which have intervals, refer to the dataset's positive one of two classes, or to all findings.
    if point.positive is None or (point.positive == record.data.positive and len(record.data.classes) == 2):
        rates = {name: format_estimate(scores.metrics[name]) for name in _RATE_NAMES if name in scores.metrics}
    elif class_scores := scores.by_class.get(point.positive):
        rates = {name: format_decimal(class_scores[name]) for name in _RATE_NAMES}
    mean = "mean " if point.positive is None else ""
    return " and ".join(f"{mean}{name} {text}" for name, text in rates.items())
