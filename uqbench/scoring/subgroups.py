"""Scores by subgroup, and the gaps between them. No subgroup is small enough to identify someone."""

import itertools
import math
import re
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from uqbench.scoring import bootstrap, scorecard
from uqbench.scoring.base_rows import BaseRows
from uqbench.scoring.differences import compute_bonferroni_widening
from uqbench.scoring.rows import MIN_CASE_COUNT, MIN_GROUP_COUNT

MAX_SUBGROUP_COUNT = 60
GAP_METRICS = ("accuracy", "auroc", "ece", "uncertainty_auc")
_CATEGORICAL_COLUMN = re.compile(
    r"site|hospital|cent(re|er)|scanner|manufacturer|kernel|device|batch|ward|code|(^|[\W_])id$", re.I
)
"""Matches the names of columns whose numbers are identifiers, and so are never binned."""
_MAX_UNBINNED_VALUES = 4


def score_by_value(
    rows: BaseRows, values: Sequence[str], column: str = "", *, is_requested: bool = False
) -> dict[str, dict[str, Any]]:
    """Return the counts and main metrics of each sufficiently large subgroup, by its name.

    values: each row's value in the metadata column named `column`.

    Unless `is_requested` is true, the result is empty for a column with one subgroup or more than `MAX_SUBGROUP_COUNT`.
    """
    subgroup_indices, names = _assign_subgroups(values, may_bin=not _CATEGORICAL_COLUMN.search(column))
    if not (is_requested or 1 < len(names) <= MAX_SUBGROUP_COUNT):
        return {}
    large_indices = np.flatnonzero(np.bincount(subgroup_indices) >= MIN_CASE_COUNT)
    rows_by_name = {names[index] or "unknown": rows.take(subgroup_indices == index) for index in large_indices}
    summaries = {}
    for name, subgroup_rows in rows_by_name.items():
        if subgroup_rows.n_groups >= MIN_GROUP_COUNT and subgroup_rows.list_subproblems():
            summaries[name] = scorecard.summarise_main_metrics(subgroup_rows, bootstrap.QUICK_REPLICATE_COUNT)
            summaries[name]["ece_floor"] = scorecard.compute_ece_floor(subgroup_rows)
    return summaries


def score_columns(
    rows: BaseRows, columns: Mapping[str, Sequence[str]], requested: Container[str] = ()
) -> dict[str, Any]:
    """Return a record's `subgroups`, from each row's value in each of `columns`.

    requested: the columns that are scored whatever their number of subgroups.
    """
    scores = {}
    for column, values in columns.items():
        if summaries := score_by_value(rows, values, column, is_requested=column in requested):
            metrics_by_subgroup = {name: summary["metrics"] for name, summary in summaries.items()}
            scores[column] = {"values": summaries, "gaps": compute_gaps(metrics_by_subgroup)}
    return scores


def compute_gaps(subgroups: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """Return each metric's highest subgroup minus its lowest. `subgroups` has each one's estimates, by metric."""
    gaps_by_metric = {}
    for metric in GAP_METRICS:
        estimates = _sort_estimates(subgroups, metric)
        if len(estimates) > 1:
            gaps_by_metric[metric] = _compute_gap(estimates[0], estimates[-1], len(estimates))
    return gaps_by_metric


def find_significant_gap(subgroups: Mapping[str, Mapping[str, Any]], metric: str) -> dict[str, Any] | None:
    """Return the widest gap in `metric` whose interval excludes 0, which need not be the widest of all."""
    estimates = _sort_estimates(subgroups, metric)
    pairs = (_compute_gap(lower, higher, len(estimates)) for lower, higher in itertools.combinations(estimates, 2))
    return max((pair for pair in pairs if pair["gap"]["low"] > 0), key=lambda pair: pair["gap"]["value"], default=None)


def _sort_estimates(subgroups: Mapping[str, Mapping[str, Any]], metric: str) -> list[dict[str, Any]]:
    """Return the estimates of `metric` that have an interval, with their subgroup's `name`, by ascending value."""
    estimates = [{**metrics[metric], "name": name} for name, metrics in subgroups.items() if metric in metrics]
    return sorted((estimate for estimate in estimates if estimate["low"] is not None), key=lambda e: e["value"])


def _compute_gap(lower: Mapping[str, Any], higher: Mapping[str, Any], subgroup_count: int) -> dict[str, Any]:
    """Return the gap between two of `subgroup_count` subgroups.

    Its interval holds for all pairs at once (Bonferroni), and combines the subgroups' intervals (Zou and Donner 2008).
    """
    widening = compute_bonferroni_widening(math.comb(subgroup_count, 2))
    gap = higher["value"] - lower["value"]
    low = gap - widening * math.hypot(higher["value"] - higher["low"], lower["high"] - lower["value"])
    high = gap + widening * math.hypot(higher["high"] - higher["value"], lower["value"] - lower["low"])
    interval = {"value": gap, "low": max(low, -1.0), "high": min(high, 1.0)}
    return {"highest": higher["name"], "lowest": lower["name"], "gap": interval}


def _assign_subgroups(values: Sequence[str], *, may_bin: bool) -> tuple[np.ndarray, list[str]]:
    """Return each value's subgroup index, and the subgroups' names. Numbers are sorted, or binned if `may_bin`."""
    texts, first_indices, text_indices = np.unique(values, return_index=True, return_inverse=True)
    try:
        numbers = np.array([float(text.replace(",", ".") or "nan") for text in texts])[text_indices]
    except ValueError:
        return text_indices, texts.tolist()
    finite_numbers = numbers[np.isfinite(numbers)]
    if may_bin and len(texts) > _MAX_UNBINNED_VALUES and len(finite_numbers) and np.ptp(finite_numbers):
        return _bin_by_quartiles(numbers)
    order = np.lexsort((np.arange(len(texts)), numbers[first_indices]))
    return np.argsort(order)[text_indices], texts[order].tolist()


def _bin_by_quartiles(numbers: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Return each number's bin index, and the bins' names. The edges are the quartiles, rounded.

    The last bin has the missing numbers, and an empty name.
    """
    finite_mask = np.isfinite(numbers)
    step = 10.0 ** math.floor(math.log10(np.ptp(numbers[finite_mask]) / 10))
    edges = np.unique((np.quantile(numbers[finite_mask], [0.25, 0.5, 0.75]) / step).round()) * step
    edge_texts = [f"{edge:.10g}" for edge in edges]
    inner_names = [f"over {lower}, up to {upper}" for lower, upper in itertools.pairwise(edge_texts)]
    names = [f"up to {edge_texts[0]}", *inner_names, f"over {edge_texts[-1]}", ""]
    return np.where(finite_mask, np.searchsorted(edges + step / 1e6, numbers), len(edges) + 1), names
