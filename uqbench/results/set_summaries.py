"""A record's main scores on the internal test set and on each other set, in one form for tables and verdicts."""

import statistics
from collections.abc import Mapping
from typing import Any

from uqbench.results import guarantees
from uqbench.results.board_types import SetSummary
from uqbench.results.record import Record, SetScores
from uqbench.results.split_names import list_held_out_names
from uqbench.scoring.guarantees import BROKEN

_VERDICT_METRICS = ("accuracy", "kappa", "auroc", "sensitivity", "specificity", "ece", "ood_auroc")
_FINDING_METRICS = ("auroc", "sensitivity")


def summarise_sets(record: Record) -> dict[str, SetSummary]:
    """Return the summary of "test", and then of each other set of `record` except single shifts, by name."""
    other_sets = {name: scores for name, scores in record.sets.items() if not scores.shift}
    all_sets: dict[str, Record | SetScores] = {"test": record, **other_sets}
    return {name: _summarise_set(record, name, scores) for name, scores in all_sets.items()}


def _summarise_set(record: Record, name: str, scores: Record | SetScores) -> SetSummary:
    kind = scores.kind if isinstance(scores, SetScores) else "test"
    by_class = scores.by_class or _infer_held_out_class_counts(record, name)
    if kind in ("test", "shift"):  # A shifted set has the labels of the test set.
        constant_accuracy = _compute_test_constant_accuracy(record)
    else:
        constant_accuracy = getattr(scores, "constant_accuracy", None) or _compute_majority_fraction(by_class)
    outcome = guarantees.get_outcome(record, name) if kind == "external" else None
    summary: SetSummary = {
        "kind": kind,
        "members": scores.members if isinstance(scores, SetScores) else [],
        "n_cases": scores.n_cases,
        "n_seeds": 1,
        "metrics": _select_keys(scores.metrics, (*_VERDICT_METRICS, *record.target.set_metrics)),
        "constant_accuracy": constant_accuracy,
        "by_class": {key: _select_keys(rates, ("n_cases", "sensitivity")) for key, rates in by_class.items()},
        "by_finding": {key: _select_keys(metrics, _FINDING_METRICS) for key, metrics in scores.by_finding.items()},
        "guarantee_broken": bool(outcome and outcome["verdict"] == BROKEN),
    }
    if record.operating_point:
        summary["has_operating_point"] = True
    return summary


def _select_keys(values: Mapping[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: values[key] for key in keys if key in values}


def _compute_test_constant_accuracy(record: Record) -> float | None:
    """Return the test accuracy of always predicting the most common class, or each scored finding's."""
    if prevalences := [item.n_positive / item.n_cases for item in record.findings.values() if not item.left_out]:
        return statistics.fmean(max(prevalence, 1 - prevalence) for prevalence in prevalences)
    return _compute_majority_fraction(record.by_class)


def _compute_majority_fraction(by_class: Mapping[str, Mapping[str, Any]]) -> float | None:
    counts = [rates["n_cases"] for rates in by_class.values()]
    return max(counts) / sum(counts) if counts else None


def _infer_held_out_class_counts(record: Record, set_name: str) -> dict[str, dict[str, Any]]:
    """Return the class counts of a set that was stored without them, or an empty dict if they are unknown.

    They are known if the dataset consists of exactly the test cases and that held-out set.
    """
    if record.findings or set_name not in record.sets or list_held_out_names(record.split.name) != [set_name]:
        return {}
    counts = {
        name: record.data.classes.get(name, 0) - (rates["n_cases"] or 0) for name, rates in record.by_class.items()
    }
    if sum(counts.values()) != record.sets[set_name].n_cases:
        return {}
    return {name: {"n_cases": count} for name, count in counts.items()}
