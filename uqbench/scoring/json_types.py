"""The JSON forms of scoring results."""

from typing import NotRequired, TypedDict

TOO_FEW_GROUPS = "too few groups for an interval"


class MetricEstimate(TypedDict):
    """A value and its 95% interval. An undefined number is None.

    reason: why the value or its interval is undefined.
    dropped: the number of resamples in which the value is undefined, if there are any.
    seeds: in a mean over seeds, the number of seeds for which the value is defined, if not all.
    """

    value: int | float | None
    low: int | float | None
    high: int | float | None
    reason: NotRequired[str]
    dropped: NotRequired[int]
    seeds: NotRequired[int]
