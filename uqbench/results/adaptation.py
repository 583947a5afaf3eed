"""The part of a derived run's record that says how it was obtained from its parent, and what that changed."""

from typing import Literal

import msgspec

from uqbench.scoring.json_types import MetricEstimate

PARENT_RECORD_FILE = "parent.json"
"""A derived run's copy of the record of the run that trained its networks."""
LEARNING_CURVE_FILE = "learning-curve.png"
ScoringScheme = Literal["cross-validation", "hold-out", "none"]


class DrawSummary(msgspec.Struct):
    """The mean of a metric over random draws of patients, and its 10th and 90th percentiles."""

    mean: float
    low: float
    high: float


class CurvePoint(msgspec.Struct):
    """The metrics on the other patients, when the methods are fitted on a number of `patients`, over `draws` draws."""

    patients: int
    draws: int
    metrics: dict[str, DrawSummary]


class GuaranteeSize(msgspec.Struct):
    """The number of a site's labelled `patients` that a guarantee needs, or None if `limit` patients are too few.

    The other fields are those of `Promise`.
    """

    method: str
    kind: str
    level: float
    confidence: float | None
    patients: int | None
    limit: int


class Adaptation(msgspec.Struct):
    """How a derived run was obtained.

    source: the name of the parent's directory, or of its table of outputs.
    fold: the index of the parent's fold.
    site: the site's name.
    methods: those that were fitted, including the parent's rules. It is empty if nothing was changed.
    uses_labels: whether any label of the site was used.
    patients: the number of the site's groups that the methods were fitted on.
    scoring: how the record's metrics avoid those groups; "none" if the site has no labels.
    candidates: if a method was chosen, the cross-validated NLL of each candidate, by name.
    metrics_before: the parent's metrics on the scored cases.
    changes: for some metrics, the paired difference between the derived run and the parent.
    """

    source: str
    fold: int
    site: str
    methods: list[str]
    uses_labels: bool
    patients: int
    scoring: ScoringScheme
    candidates: dict[str, float]
    metrics_before: dict[str, MetricEstimate]
    changes: dict[str, MetricEstimate]
    learning_curve: list[CurvePoint]
    guarantee_sizes: list[GuaranteeSize]
