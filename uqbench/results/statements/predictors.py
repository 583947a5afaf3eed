"""Statements about which of a run's predictors is applied or exported, and what was measured of it."""

from collections.abc import Sequence

from uqbench.results.record import FoldScores, Record
from uqbench.results.statements.adaptation import describe_fit_and_scoring
from uqbench.results.statements.cases import describe_case_counts, describe_run_case_counts, get_run_group_unit
from uqbench.results.text import format_decimal, format_metric_title


def describe_predictor(record: Record, fold_indices: Sequence[int]) -> str:
    """Return text that names the predictor that consists of `fold_indices`, with its metrics if it was scored."""
    if record.parent:
        return _describe_adapted_predictor(record)
    fold_count = len(record.folds)
    if len(fold_indices) > 1:
        return (
            f"The predictor is the mean of {len(fold_indices)} folds, with averaged thresholds. It was never scored: "
            "the run's metrics are those of single folds."
        )
    fold = record.folds[fold_indices[0]]
    name = f"fold {fold_indices[0]} of {fold_count}" if fold_count > 1 else "the run's only fold"
    cases = describe_case_counts(fold.n_cases, fold.n_groups, get_run_group_unit(record), f"{record.scored_on} case")
    return f"The predictor is {name}, with its own rules. It was scored on {cases} {_format_metrics(record, fold)}"


def _describe_adapted_predictor(record: Record) -> str:
    sentences = describe_fit_and_scoring(record)
    if record.n_cases:
        sentences += [describe_run_case_counts(record), _format_metrics(record, record.folds[0])]
    return " ".join(sentences)


def _format_metrics(record: Record, fold: FoldScores) -> str:
    metrics = ", ".join(
        f"{format_metric_title(metric)} {format_decimal(fold.metrics[metric])}"
        for metric in record.target.main_metrics
        if fold.metrics.get(metric) is not None
    )
    return f"{metrics or 'No metric is defined'}."
