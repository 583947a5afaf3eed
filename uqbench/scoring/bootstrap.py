"""The cluster bootstrap (Efron 1979), as a matrix of group weights: a metric scores many resamples in one call."""

import functools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from uqbench.scoring import intervals
from uqbench.scoring.base_rows import BaseRows, ratio
from uqbench.scoring.json_types import TOO_FEW_GROUPS, MetricEstimate
from uqbench.scoring.pseudo_groups import append_pseudo_groups
from uqbench.scoring.rows import Rows

REPLICATE_COUNT = 2000
QUICK_REPLICATE_COUNT = 400
"""The number of resamples for shifted sets and subgroups, which are numerous."""
_QUICK_RESOLUTION = 32
"""The number of levels into which each fold's scores are quantised in those resamples."""
MAX_EXACT_ROW_COUNT = 20_000
"""With more rows than this, intervals are computed on the approximation of `_coarsen_rows`."""
_COARSE_BLOCK_COUNT = 5000
_COARSE_RESOLUTION = 1024
_COARSE_CHUNK_SIZE = 100
_MAX_CHUNK_ELEMENTS = 1 << 17
"""The maximum of rows times resamples in one call of a statistic."""
_NULL_DRAW_COUNT = 200
_MAX_NULL_ROWS = 40_000

Statistic = Callable[[Any, np.ndarray], np.ndarray | None]
"""A function of rows and weights `[groups, resamples]`. It returns `[resamples]`, or None if it does not apply.

A calibration error returns its signed gaps `[bins, resamples]` instead.
"""


@dataclass(frozen=True)
class Estimate:
    """A statistic's `value`, its value in each resample (`replicates`), and its 95% interval from `low` to `high`."""

    value: float
    replicates: np.ndarray
    low: float = math.nan
    high: float = math.nan
    simultaneous_low: float | None = None
    """For a calibration error, which noise inflates: a lower bound that holds for all findings at once (Bonferroni)."""
    failure: str | None = None
    """Why the metric could not be computed, if it raised."""

    def to_dict(
        self, undefined_reason: str = "its denominator is zero", limits: tuple[float, float] = (0, 1)
    ) -> MetricEstimate:
        """Return the value and its interval, clipped to `limits`, as JSON.

        undefined_reason: the `reason` if the value is not finite.
        """
        if not math.isfinite(self.value):
            return {"value": None, "low": None, "high": None, "reason": self.failure or undefined_reason}
        low = min(max(self.low, float(limits[0])), self.value)
        high = max(min(self.high, float(limits[1])), self.value)
        if not high - low > 1e-12:
            reason = TOO_FEW_GROUPS if math.isnan(self.low) else "it does not vary with the cases"
            return {"value": self.value, "low": None, "high": None, "reason": reason}
        fields: MetricEstimate = {"value": self.value, "low": low, "high": high}
        if undefined_count := int((~np.isfinite(self.replicates)).sum()):
            fields["dropped"] = undefined_count
        return fields


def iter_resample_weights(group_count: int, replicate_count: int, chunk_size: int) -> Iterator[np.ndarray]:
    """Yield each group's number of occurrences `[groups, resamples]`, for up to `chunk_size` resamples at a time.

    The seed is `group_count`, so results on the same groups share their resamples and can be paired.
    """
    rng = np.random.default_rng(group_count)
    for start in range(0, replicate_count, chunk_size):
        count = min(chunk_size, replicate_count - start)
        flat_indices = rng.integers(group_count, size=(count, group_count)) * count + np.arange(count)[:, None]
        yield np.bincount(flat_indices.ravel(), minlength=group_count * count).reshape(group_count, count).astype(float)


@functools.lru_cache(maxsize=8)
def _get_cached_weights(group_count: int, replicate_count: int, chunk_size: int) -> list[np.ndarray]:
    return list(iter_resample_weights(group_count, replicate_count, chunk_size))


def average_estimates(estimates: Sequence[Estimate]) -> Estimate:
    """Return the mean of the finite `estimates`, which share their resamples. Its bounds are the means of theirs."""
    finite = [term for term in estimates if math.isfinite(term.value)]
    if not finite:
        return estimates[0]
    if len(finite) == 1:
        return finite[0]
    value, low, high = np.mean([(term.value, term.low, term.high) for term in finite], axis=0).tolist()
    deviations = np.array([term.replicates - term.value for term in finite])
    replicates = value + ratio(np.nansum(deviations, axis=0), np.isfinite(deviations).sum(0))
    simultaneous_lows = _list_simultaneous_lows(finite)
    return Estimate(value, replicates, low, high, float(np.mean(simultaneous_lows)) if simultaneous_lows else None)


def compute_macro_estimates(subproblem_estimates: Sequence[Mapping[str, Estimate]]) -> dict[str, Estimate]:
    """Return each statistic's mean over the subproblems, such as findings, for which it is defined.

    subproblem_estimates: for each subproblem, the estimates by statistic name. All share their resamples.
    """
    names = dict.fromkeys(name for estimates in subproblem_estimates for name in estimates)
    return {
        name: _average_subproblems([estimates[name] for estimates in subproblem_estimates if name in estimates])
        for name in names
    }


def _average_subproblems(estimates: Sequence[Estimate]) -> Estimate:
    """Return the mean of one statistic's `estimates` for several subproblems.

    Their sampling errors partly cancel. So their mean interval, with its skew, shrinks by the ratio of the standard
    deviation of the mean's replicates to theirs. The bias that noise adds to a calibration error does not cancel, so
    its lower bound has a separate rule.
    """
    mean = average_estimates(estimates)
    finite = [term for term in estimates if math.isfinite(term.value)]
    if len(finite) < 2 or not math.isfinite(mean.low):
        return mean
    separate_deviation = np.mean([np.nanstd(term.replicates) for term in finite])
    if not separate_deviation:
        return mean
    width_factor = max(min(1.0, float(np.nanstd(mean.replicates) / separate_deviation)), len(finite) ** -0.5)
    bias = float(np.nanmean(mean.replicates)) - mean.value
    if simultaneous_lows := _list_simultaneous_lows(finite):
        low = intervals.compute_mean_error_lower_bound([term.low for term in finite], simultaneous_lows)
    else:
        low = mean.value - width_factor * (mean.value - mean.low) - (1 - width_factor) * max(bias, 0)
    high = mean.value + width_factor * (mean.high - mean.value) + (1 - width_factor) * max(-bias, 0)
    return Estimate(mean.value, mean.replicates, low, high)


def _list_simultaneous_lows(estimates: Sequence[Estimate]) -> list[float]:
    return [term.simultaneous_low for term in estimates if term.simultaneous_low is not None]


def estimate_statistics(
    rows: BaseRows,
    statistics: Mapping[str, Statistic],
    replicate_count: int = REPLICATE_COUNT,
    *,
    slope_names: Container[str] = (),
) -> dict[str, Estimate]:
    """Estimate each of `statistics` that applies to `rows`, from `replicate_count` resamples of their groups.

    slope_names: the statistics that are fitted slopes. With few groups these are biased away from 0, so their skew
        never shortens a margin of their interval.
    """
    return compute_macro_estimates(
        [
            _estimate_subproblem(subproblem_rows, statistics, replicate_count, slope_names)
            for subproblem_rows in rows.list_subproblems().values()
        ]
    )


def _estimate_subproblem(
    rows: BaseRows, statistics: Mapping[str, Statistic], replicate_count: int, slope_names: Container[str]
) -> dict[str, Estimate]:
    observed = _evaluate_statistics(rows, statistics, [rows.unit_weights()])
    if rows.n_groups < 2 or not replicate_count:
        return {
            name: Estimate(float(_reduce_to_statistic_values(output)[0]), np.empty(0))
            for name, output in observed.items()
        }
    statistics = {name: statistics[name] for name in observed}

    bootstrap_rows, chunk_size = _plan_resampling(rows, replicate_count)
    centres = observed
    if bootstrap_rows is not rows:
        centres = _evaluate_statistics(bootstrap_rows, statistics, [bootstrap_rows.unit_weights()])
    # Freeing a large block raises glibc's mmap threshold, so that it reuses the pages of the smaller ones that follow.
    np.empty(30 << 20, np.uint8)
    get_weights = _get_cached_weights if replicate_count == QUICK_REPLICATE_COUNT else iter_resample_weights
    weight_chunks = get_weights(bootstrap_rows.n_groups, replicate_count, chunk_size)
    resampled = _evaluate_statistics(bootstrap_rows, statistics, weight_chunks, keep_caches=True)

    influences = _compute_pseudo_group_influences(bootstrap_rows, rows, statistics)
    calibration_errors = {name: statistics[name] for name, output in observed.items() if output.ndim == 2}
    null_gaps = _simulate_perfect_calibration(rows, calibration_errors)
    estimates = {}
    for name, output in observed.items():
        value = float(_reduce_to_statistic_values(output)[0])
        replicates = _reduce_to_statistic_values(resampled[name]) + (value - _reduce_to_statistic_values(centres[name]))
        bounds = _compute_bounds(
            output,
            noise=resampled[name] - centres[name],
            influences=influences[name],
            null_gaps=null_gaps.get(name),
            group_count=rows.n_groups,
            finding_count=rows.finding_count,
            shortening_factor=0 if name in slope_names else intervals.SKEW_SHORTENING_FACTOR,
        )
        estimates[name] = Estimate(value, replicates, *bounds)
    return estimates


def _plan_resampling(rows: BaseRows, replicate_count: int) -> tuple[BaseRows, int]:
    """Return the rows to resample, which are `rows` or a cheaper approximation, and the resamples in each chunk."""
    row_count = rows.among[0] if rows.among else len(rows.labels)
    if row_count > MAX_EXACT_ROW_COUNT:
        return _coarsen_rows(rows), _COARSE_CHUNK_SIZE
    if replicate_count == QUICK_REPLICATE_COUNT:
        return rows.replace(resolution=_QUICK_RESOLUTION), replicate_count
    return rows, max(1, _MAX_CHUNK_ELEMENTS // len(rows.labels))


def _coarsen_rows(rows: BaseRows) -> BaseRows:
    """Return `rows` with groups merged at random into blocks, and scores quantised into levels of equal count.

    Blocks are independent as groups are, so the variance is the same. Only intervals use this; the value is exact.
    """
    block_by_group = np.random.default_rng(0).permutation(rows.n_groups) % _COARSE_BLOCK_COUNT
    among = None
    if rows.among is not None:
        source_row_count, _ = rows.among
        among = (source_row_count, min(rows.n_groups, _COARSE_BLOCK_COUNT))
    return rows.replace(groups=block_by_group[rows.groups], resolution=_COARSE_RESOLUTION, among=among)


def _reduce_to_statistic_values(output: np.ndarray) -> np.ndarray:
    """Return `[resamples]` from a statistic's `output`: the sum of its absolute gaps if it has bins, or else itself."""
    return np.abs(output).sum(0) if output.ndim == 2 else output


def _evaluate_statistics(
    rows: BaseRows,
    statistics: Mapping[str, Statistic],
    weight_chunks: Iterable[np.ndarray],
    *,
    keep_caches: bool = False,
) -> dict[str, np.ndarray]:
    """Return the output of each applicable statistic, concatenated over `weight_chunks`.

    Each statistic gets a separate copy of `rows`, and so a separate cache. The caches are freed after each call,
    unless `keep_caches`.
    """
    cached_rows = {name: rows.replace() for name in statistics} if keep_caches else {}
    outputs: dict[str, list[Any]] = {name: [] for name in statistics}
    for weights in weight_chunks:
        for name, statistic in statistics.items():
            outputs[name].append(statistic(cached_rows.get(name) or rows.replace(), weights))
    return {name: np.concatenate(chunks, axis=-1) for name, chunks in outputs.items() if chunks[0] is not None}


def _compute_pseudo_group_influences(
    rows: BaseRows, original_rows: BaseRows, statistics: Mapping[str, Statistic]
) -> dict[str, np.ndarray]:
    """Return the change in each statistic when each pseudo-group alone is added to `rows`, or one 0 if none is."""
    extended_rows = append_pseudo_groups(rows, original_rows)
    pseudo_count = extended_rows.n_groups - rows.n_groups
    if not pseudo_count:
        return {name: np.zeros(1) for name in statistics}
    # Each column of weights adds one pseudo-group, except the last, which adds none.
    weights = np.vstack([np.ones((rows.n_groups, pseudo_count + 1)), np.eye(pseudo_count, pseudo_count + 1)])
    outputs = _evaluate_statistics(extended_rows, statistics, [weights])
    influences = {}
    for name in statistics:
        values = _reduce_to_statistic_values(outputs.get(name, np.zeros(2)))
        influences[name] = np.nan_to_num(values[:-1] - values[-1], posinf=0, neginf=0)
    return influences


def _compute_bounds(
    observed: np.ndarray,
    *,
    noise: np.ndarray,
    influences: np.ndarray,
    null_gaps: np.ndarray | None,
    group_count: int,
    finding_count: int,
    shortening_factor: float,
) -> tuple[float, float, float | None]:
    """Return an `Estimate`'s `low`, `high` and `simultaneous_low`.

    observed: the statistic's output on the original sample, `[1]` or `[bins, 1]`.
    noise: its output on the resamples minus that on the original sample.
    influences, shortening_factor: see `intervals.compute_upper_margin`.
    null_gaps: a calibration error's gaps `[bins, draws]` under perfect calibration, if they were simulated.
    """
    value = float(_reduce_to_statistic_values(observed)[0])
    deviations = (np.sign(observed) * noise).sum(0) if observed.ndim == 2 else noise
    finite_mask = np.isfinite(deviations)
    if not math.isfinite(value) or finite_mask.sum() < 2:
        return math.nan, math.nan, None
    deviations = deviations[finite_mask]
    low = value - intervals.compute_upper_margin(-deviations, -influences, group_count, shortening_factor)
    high = value + intervals.compute_upper_margin(deviations, influences, group_count, shortening_factor)
    if observed.ndim == 1:
        return low, high, None

    @functools.cache
    def compute_low(comparison_count: int) -> float:
        quantile = 1 - (1 - intervals.LOWER_BOUND_QUANTILE) / comparison_count
        # A bin with no misclassified case hardly varies in resamples, so they understate the error due to chance.
        if null_gaps is not None and value <= np.quantile(_reduce_to_statistic_values(null_gaps), quantile):
            return 0.0
        return min(low, intervals.compute_error_lower_bound(observed, noise[:, finite_mask], group_count, quantile))

    # `compute_mean_error_lower_bound` takes the greater of two bounds, so this one gets half of the error rate.
    return compute_low(1), high, compute_low(2 * finding_count if finding_count > 1 else 1)


def _simulate_perfect_calibration(rows: BaseRows, statistics: Mapping[str, Statistic]) -> dict[str, np.ndarray]:
    """Return the outputs of `statistics` under labels drawn from `rows.probabilities`; none if there are too many rows.

    Each row is repeated once for each possible label, as a separate group, so that a draw is a column of weights.
    """
    if not (statistics and isinstance(rows, Rows)):
        return {}
    row_count, class_count = rows.probabilities.shape
    expanded_count = row_count * class_count
    if expanded_count > _MAX_NULL_ROWS:
        return {}
    expanded_rows = rows.take(np.arange(row_count).repeat(class_count)).replace(
        labels=np.tile(np.arange(class_count), row_count), groups=np.arange(expanded_count)
    )
    uniforms = np.random.default_rng(0).random((row_count, 1, _NULL_DRAW_COUNT))
    labels = (uniforms > rows.probabilities.cumsum(1)[:, :-1, None]).sum(1, keepdims=True)
    weights = (labels == np.arange(class_count)[:, None]).reshape(expanded_count, -1).astype(float)
    return _evaluate_statistics(expanded_rows, statistics, [weights])
