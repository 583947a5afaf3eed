"""The result of a test for drift, as JSON values. It holds aggregates only."""

from typing import Literal, TypedDict

type MeasureKind = Literal["probability", "predicted", "tails", "uncertainty", "features"]


class DriftMeasure(TypedDict):
    """The comparison of one quantity between the validation cases and the site.

    kind: a class's or finding's `probability`; the share of cases `predicted` to have it; the share whose probability
        is in the `tails`, outside the validation cases' central 80%; the `uncertainty`; or the `features`.
    subject: the class or finding, or None if the measure is of the whole case.
    reference, site: the mean over groups of each group's mean. None for features.
    shift: site minus reference, in standard deviations between groups, and by rank for a probability or an
        uncertainty. For features it is a distance, with no sign.
    p_value: adjusted for the other measures and for repeated calls.
    """

    kind: MeasureKind
    subject: str | None
    reference: float | None
    site: float | None
    shift: float
    p_value: float
    drift: bool


class SampleSummary(TypedDict):
    """The name and size of one side of the test. `unit` is what its groups are."""

    name: str
    n_cases: int
    n_groups: int
    unit: str


class DriftResult(TypedDict):
    """The test of all measures. `fold` is None for a table of outputs, and `uncertainty` names the tested score."""

    drift: bool
    p_value: float
    alpha: float
    fold: int | None
    uncertainty: str
    reference: SampleSummary
    site: SampleSummary
    measures: list[DriftMeasure]
    notes: list[str]
