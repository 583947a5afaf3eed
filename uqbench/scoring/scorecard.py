"""Estimate the registered metrics on scored rows of any target."""

import base64
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from uqbench.config import registry, specs
from uqbench.scoring import bootstrap
from uqbench.scoring.base_rows import BaseRows
from uqbench.scoring.json_types import MetricEstimate
from uqbench.scoring.metrics import calibration
from uqbench.scoring.rows import Rows
from uqbench.util import progress


class _MetricError(Exception):
    """A metric's function raised the exception that is this one's cause. The message is the metric's name."""


def get_metric_specs() -> dict[str, specs.MetricSpec]:
    """Return the declaration of every installed metric, by name."""
    return {name: entry.spec for name, entry in registry.get_registry().entries["metrics"].items()}


def list_paired_metrics() -> list[str]:
    """Return the names of the metrics whose replicates a record keeps, for paired comparisons."""
    return [name for name, spec in get_metric_specs().items() if spec.paired]


def estimate_metrics(
    rows: BaseRows, names: Iterable[str], replicate_count: int = bootstrap.REPLICATE_COUNT, *, warn: bool = True
) -> tuple[dict[str, bootstrap.Estimate], dict[str, MetricEstimate]]:
    """Return the estimates of those named metrics that apply to `rows`, and the same as JSON.

    A metric that raises is left undefined, with a warning if `warn`, and the others are still estimated.
    """
    all_specs = get_metric_specs()
    applicable = {name: all_specs[name] for name in names if set(rows.target_names) & set(all_specs[name].targets)}
    slope_names = [name for name, spec in applicable.items() if spec.ideal == 1]
    failures: dict[str, bootstrap.Estimate] = {}
    while True:
        statistics = {
            name: functools.partial(_compute_metric, spec) for name, spec in applicable.items() if name not in failures
        }
        try:
            estimates = (
                bootstrap.estimate_statistics(rows, statistics, replicate_count, slope_names=slope_names) | failures
            )
            return estimates, serialize_estimates(estimates)
        except _MetricError as error:
            # The exception's message may hold a path, which a record must not.
            reason = f"its plugin raised {type(error.__cause__).__name__}"
            failures[str(error)] = bootstrap.Estimate(np.nan, np.empty(0), failure=reason)
            if replicate_count and warn:
                progress.warn(f"The metric {error} failed, and is left undefined: {error.__cause__!r}")


def serialize_estimates(estimates: Mapping[str, bootstrap.Estimate]) -> dict[str, MetricEstimate]:
    """Return each metric's estimate as JSON, within the limits that the metric declares."""
    all_specs = get_metric_specs()
    return {
        name: estimate.to_dict(all_specs[name].undefined, all_specs[name].limits)
        for name, estimate in estimates.items()
    }


def summarise_main_metrics(rows: BaseRows, replicate_count: int = 0) -> dict[str, Any]:
    """Return the counts and main metrics of a fold or a subgroup. They are plain values if `replicate_count` is 0."""
    estimates = estimate_metrics(rows, list_paired_metrics(), replicate_count, warn=False)[1]
    metrics = estimates if replicate_count else {name: estimate["value"] for name, estimate in estimates.items()}
    return {"n_cases": len(rows.labels), "n_groups": rows.n_groups, "metrics": metrics}


def compute_ece_floor(rows: BaseRows, draw_count: int = 200) -> float | None:
    """Return the ECE that perfect calibration would show on `rows`, or None if they have no class probabilities."""
    return calibration.simulate_ece_floor(rows, draw_count) if isinstance(rows, Rows) else None


def to_json_number(values: Any) -> float | None:
    """Return the one value in an array as JSON, where a value that is not finite is None."""
    value = float(np.ravel(values)[0])
    return value if np.isfinite(value) else None


def encode_deviations(estimate: bootstrap.Estimate, max_count: int | None = None) -> str:
    """Return the first `max_count` replicates minus the value, as base64 of little-endian half floats."""
    return base64.b64encode((estimate.replicates[:max_count] - estimate.value).astype("<f2").tobytes()).decode()


def decode_deviations(text: str) -> np.ndarray:
    """Return the deviations that `encode_deviations` encoded as `text`."""
    return np.frombuffer(base64.b64decode(text), "<f2").astype(float)


def _compute_metric(spec: specs.MetricSpec, rows: BaseRows, weights: np.ndarray) -> np.ndarray | None:
    """Return the metric, or its signed gaps, for each column of `weights`; or None if it does not apply."""
    column_count = weights.shape[1]
    try:
        values = specs.resolve_factory(spec.gaps or spec.factory)(rows, weights)
        if values is None:
            return None
        shape = np.shape(values)
        resample_shape = shape[1:] if spec.gaps else shape
        if resample_shape != (column_count,):
            expected = f"(bins, {column_count})" if spec.gaps else f"({column_count},)"
            raise ValueError(f"it returned shape {shape}; expected {expected}, one value for each column of weights")
        return np.asarray(values, float)
    except Exception as error:
        raise _MetricError(spec.name) from error
