"""Multiple comparisons with the best (Hsu 1984): which entries are significantly worse than the best one.

An entry is marked worse if the best entry exceeds it by more than the maximum of the others would by chance, which is
Dunnett's one-sided test with that entry as the control. A truly best entry is thus marked worse at the rate `LEVEL`.
The test steps down: entries that are marked worse are removed from those others.

Pairing by seed costs degrees of freedom, so this test pairs only entries whose seeds are correlated. An entry is also
marked worse if the paired test, which `uqbench compare` reports, rejects at about Holm's level.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy

from uqbench.scoring.differences import LEVEL, NORMAL_NODES, NORMAL_WEIGHTS, Comparison, Differences, Scores
from uqbench.scoring.seed_variance import Variances

SEED_COUNTS = (2, 3, 4, 5, 6, 8, 10, 12, 15, 20, 25, 30, 40, 50, 75, 100)
"""The values that `Standing.seeds_needed` can take."""
SEED_POWER = 0.8
"""The probability with which that many seeds separate an entry, if the estimates are the true values."""
_STATISTICS = np.linspace(-1, 8, 181)


@dataclass(frozen=True)
class Standing:
    """An entry's result in the comparison with the best.

    tied: whether it is not significantly worse than the best; None if that cannot be tested.
    seeds_needed: for a tied entry, about how many seeds would separate it; None if more seeds would not.
    """

    tied: bool | None = None
    seeds_needed: int | None = None


def compare_with_best(entries: Sequence[Scores], group_count: int) -> list[Standing]:
    """Return the standing of each of `entries`, whose higher values are better."""
    comparison = Comparison(entries, group_count)
    entry_count = len(comparison.means)
    order = np.argsort(-comparison.means, kind="stable")
    # A best entry with an outlying seed variance separates few entries, so the best without one is tried too.
    references = np.unique([order[0], order[comparison.seeds.outlier_mask[order].argmin()]])
    candidates = np.tile(np.arange(entry_count), len(references))
    differences = comparison.subtract(references.repeat(entry_count), candidates, always_paired=False)
    paired_differences = comparison.subtract(references.repeat(entry_count), candidates, always_paired=True)
    correlations = _estimate_correlations(comparison)[candidates]
    statistics = differences.values[:, None] / differences.compute_standard_errors(satterthwaite=True)
    paired_statistics = differences.values[:, None] / paired_differences.compute_standard_errors()

    worse_mask = np.zeros(entry_count, bool)
    while (competitor_count := entry_count - int(worse_mask.sum()) - 1) > 0:
        p = _compute_dunnett_p_values(statistics, correlations, competitor_count)
        paired_p = _compute_dunnett_p_values(paired_statistics, correlations, competitor_count) * (competitor_count + 1)
        rejected = candidates[np.minimum(p, paired_p) < LEVEL]
        if worse_mask[rejected].all():
            break
        worse_mask[rejected] = True

    seeds_needed = np.full(entry_count, math.inf)
    undecided_mask = ~worse_mask[candidates] & (differences.values > 0)
    counts = _count_seeds_needed(differences.take(undecided_mask), correlations[undecided_mask], competitor_count)
    np.minimum.at(seeds_needed, candidates[undecided_mask], counts)
    testable_mask = np.isfinite(differences.case_variances.values).reshape(len(references), entry_count).any(0)
    standings = [
        Standing(not is_worse, int(count) if math.isfinite(count) else None) if is_testable else Standing()
        for is_worse, count, is_testable in zip(worse_mask, seeds_needed, testable_mask, strict=True)
    ]
    return [standings[index] for index in comparison.distinct_indices]


def _estimate_correlations(comparison: Comparison) -> np.ndarray:
    """Return, for each entry, the correlation between its differences from two typical others, rounded to 0.1.

    It is 0.5 under equal noise, and lower for an entry with less noise than the others. Higher values are not used.
    """
    noise = comparison.specific_case_variances + comparison.seeds.by_entry.values / comparison.seeds.seed_counts
    totals = noise + np.median(noise)
    return np.asarray(np.divide(noise, totals, out=np.ones(len(noise)), where=totals > 0).clip(max=0.5).round(1))


def _compute_dunnett_p_values(statistics: np.ndarray, correlations: np.ndarray, competitor_count: int) -> np.ndarray:
    """Return Dunnett's one-sided p-value for each row of `statistics`, which is `[pairs, nodes]`."""
    p = np.empty(len(statistics))
    for correlation in np.unique(correlations).tolist():
        mask = correlations == correlation
        log_tails = np.interp(statistics[mask], _STATISTICS, _compute_log_tails(competitor_count, correlation))
        p[mask] = np.exp(log_tails) @ NORMAL_WEIGHTS
    return p


@functools.lru_cache(maxsize=1024)
def _compute_log_tails(count: int, correlation: float) -> np.ndarray:
    """Return log P(the maximum of `count` equicorrelated standard normals exceeds each of `_STATISTICS`)."""
    conditional = (_STATISTICS[:, None] + math.sqrt(correlation) * NORMAL_NODES) / math.sqrt(1 - correlation)
    return np.asarray(np.log(-np.expm1(count * scipy.special.log_ndtr(conditional)) @ NORMAL_WEIGHTS))


def _count_seeds_needed(differences: Differences, correlations: np.ndarray, competitor_count: int) -> np.ndarray:
    """Return the least of `SEED_COUNTS` at which each difference would be significant, or infinity if there is none."""
    counts = np.full(len(differences.values), math.inf)
    current_counts = np.minimum(*(seed_counts for _, seed_counts in differences.seed_terms))
    has_seed_variance = sum(variances.values for variances, _ in differences.seed_terms) > 0
    indices = np.flatnonzero(has_seed_variance)
    for seed_count in reversed(SEED_COUNTS):
        indices = indices[current_counts[indices] < seed_count]
        if not len(indices):
            break
        projected = _project_differences(differences.take(indices), seed_count)
        statistics = projected.values[:, None] / projected.compute_standard_errors(satterthwaite=True)
        indices = indices[_compute_dunnett_p_values(statistics, correlations[indices], competitor_count) < LEVEL]
        counts[indices] = seed_count
    return counts


def _project_differences(differences: Differences, seed_count: int) -> Differences:
    """Return the differences that `seed_count` seeds of each entry would exceed with the probability `SEED_POWER`."""
    seed_terms = []
    for variances, current_counts in differences.seed_terms:
        counts = np.maximum(current_counts, seed_count)
        degrees = variances.degrees * (counts - 1) / np.maximum(current_counts - 1, 1)
        seed_terms.append((Variances(variances.values, degrees), counts))
    seed_errors = np.sqrt(sum(variances.values / counts for variances, counts in seed_terms))
    return replace(
        differences, values=differences.values - scipy.special.ndtri(SEED_POWER) * seed_errors, seed_terms=seed_terms
    )
