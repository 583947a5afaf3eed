"""Statements about the failures that were found, and about what was and was not checked."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from uqbench.results.record import Record
from uqbench.results.text import (
    format_count,
    format_decimal,
    format_estimate,
    format_grouped_set_names,
    format_metric_title,
    join_names,
)
from uqbench.scoring import subgroups
from uqbench.scoring.rows import MIN_CASE_COUNT

NO_FAILURE_MESSAGE = "No failure was found in what was checked."
SUBGROUP_METRICS = ("accuracy", "auroc")
"""The metrics in which a significant gap between subgroups counts as a failure."""
_SUBGROUP_METRIC_NAMES = {"accuracy": "accuracy", "auroc": "AUROC"}
_SET_KIND_NAMES = {"external": "an external set", "shift": "shifted images", "ood": "out-of-distribution images"}


def describe_subgroup_gaps(columns: Mapping[str, Mapping[str, Mapping[str, Any]]]) -> Iterator[str]:
    """Yield a sentence for each column with a significant gap between subgroups, in the first such metric.

    columns: the scores of each subgroup, by column and value.
    """
    for column, values in columns.items():
        metrics = {name: scores["metrics"] for name, scores in values.items()}
        for metric in SUBGROUP_METRICS:
            if gap := subgroups.find_significant_gap(metrics, metric):
                low, high = (format_decimal(metrics[gap[end]][metric]["value"]) for end in ("lowest", "highest"))
                yield (
                    f"{format_metric_title(metric)} differs by {column}: {low} for {gap['lowest']}, against {high} for "
                    f"{gap['highest']}, a gap of {format_estimate(gap['gap'])}."
                )
                break


def list_class_checks(record: Record) -> tuple[list[str], list[str]]:
    """Return the descriptions of a report's per-class checks, and the names of the classes too rare to check."""
    rare_names = [name for name, row in record.by_class.items() if (row["n_cases"] or 0) < MIN_CASE_COUNT]
    return [f"whether a class with {MIN_CASE_COUNT} cases or more is mostly missed"], rare_names


def list_finding_checks(record: Record) -> tuple[list[str], list[str]]:
    """Return the descriptions of a report's per-finding checks, and the names of the findings too rare to check."""
    rare_names = [name for name, summary in record.findings.items() if summary.left_out]
    scored_count = len(record.findings) - len(rare_names)
    return [f"whether each of {format_count(scored_count, 'finding')} is detected better than chance"], rare_names


def describe_failure_checks(
    record: Record,
    columns: Mapping[str, Mapping[str, Mapping[str, Any]]],
    class_checks: Sequence[str],
    rare_names: Sequence[str],
) -> list[str]:
    """Return a "Checked: ..." sentence that lists a report's failure checks, and "Not checked: ..." for any others.

    columns: the scores of each subgroup, by column and value.
    class_checks, rare_names: the result of `list_class_checks` or `list_finding_checks`.
    """
    checked = list(class_checks)
    unchecked = [f"{name} (too rare)" for name in rare_names]
    if record.scored_on in record.sets:
        unchecked.append(f"subgroups of {record.scored_on}")
        return _format_checks(checked, unchecked)
    columns_by_metrics = collections.defaultdict(list)
    for column, values in columns.items():
        compared_metrics = [
            metric
            for metric in SUBGROUP_METRICS
            if sum(scores["metrics"][metric]["low"] is not None for scores in values.values()) > 1
        ]
        if compared_metrics:
            titles = " and ".join(_SUBGROUP_METRIC_NAMES[metric] for metric in compared_metrics)
            columns_by_metrics[titles].append(column)
            for metric in SUBGROUP_METRICS:
                if metric not in compared_metrics:
                    unchecked.append(f"{_SUBGROUP_METRIC_NAMES[metric]} by {column} (undefined in its subgroups)")
    checked += [f"gaps in {metrics} by {join_names(names)}" for metrics, names in columns_by_metrics.items()]
    if not columns_by_metrics:
        unchecked.append("subgroups, as no column gives two that are large enough")
    if names := [name for name, scores in record.sets.items() if not scores.members]:
        checked.append(f"the sets {format_grouped_set_names(names)}")
    kinds = {scores.kind for scores in record.sets.values()}
    unchecked += [title for kind, title in _SET_KIND_NAMES.items() if kind not in kinds]
    return _format_checks(checked, unchecked)


def _format_checks(checked: Sequence[str], unchecked: Sequence[str]) -> list[str]:
    sentences = [f"Checked: {'; '.join(checked)}."]
    return [*sentences, f"Not checked: {'; '.join(unchecked)}."] if unchecked else sentences


def describe_benchmark_checks(record: Record) -> str:
    """Return text that lists the metrics and sets checked in a benchmark with no failure common to all methods.

    record: the record of any of the benchmark's runs.
    """
    names = {
        kind: [name for name, scores in record.sets.items() if scores.kind == kind and not scores.members]
        for kind in ("external", "shift", "ood")
    }
    checked = [f"accuracy, ECE and uncertainty-AUC on {join_names(['the test cases', *names['external']])}"]
    if names["shift"]:
        checked.append(f"accuracy under {format_grouped_set_names(names['shift'])}")
    if names["ood"]:
        checked.append(f"OOD AUROC on {join_names(names['ood'])}")
    return f"No failure that all methods share was found in {'; '.join(checked)}. Subgroups were not checked."


def describe_ood_confidence(name: str, auroc: Mapping[str, Any], fpr95: Mapping[str, Any]) -> str:
    """Return a sentence that compares the confidence on the OOD set `name` with that on the test set, by `auroc`."""
    estimates = f"AUROC {format_estimate(auroc)}, FPR95 {format_estimate(fpr95)}"
    if auroc["low"] is None:
        return f"On the images of {name}: {estimates}."
    if auroc["low"] <= 0.5 <= auroc["high"]:
        comparison = "not significantly more or less confident"
    else:
        comparison = "less confident" if auroc["value"] > 0.5 else "more confident"
    return f"It is {comparison} on the images of {name} than on the test cases: {estimates}."
