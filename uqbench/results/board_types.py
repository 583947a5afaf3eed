"""The types of leaderboards, their rows and summaries of guarantees.

They are plain dicts at run time. Their keys are public: `uqbench.leaderboard`, `--json` and listeners expose them.
"""

from typing import Any, NotRequired, TypedDict

from uqbench.scoring.json_types import MetricEstimate


class GuaranteeTerms(TypedDict):
    """What a run guarantees, independent of any evaluation set.

    kind: "coverage", "error" or "sensitivity".
    level: the guaranteed value of that metric.
    confidence: the confidence level of a referral rule's guarantee; None for coverage.
    made: the number of folds that make the guarantee.
    patients: the number of validation groups in the fold that is furthest from making it; None if not recorded.
    needed: about how many validation groups that fold would need, if more would help.
    positive: the name of the positive class of a sensitivity guarantee.
    by_class: whether coverage is guaranteed for each class.
    simultaneous: whether `confidence` is that of all findings at once.
    folds: the number of folds of the run.
    findings: the number of findings of the run.
    leaks: whether the split leaks, which voids the guarantee.
    by_case_calibration: whether calibration treated each case as a patient, as in protocol 1.
    """

    kind: str
    level: float
    confidence: float | None
    made: int
    patients: int | None
    needed: int | None
    positive: str | None
    by_class: bool
    simultaneous: bool
    folds: int
    findings: int
    leaks: bool
    by_case_calibration: bool


class OutcomeSummary(TypedDict):
    """The outcome of a guarantee on one evaluation set, for one or several seeds.

    observed: the guaranteed metric, with each group weighted equally.
    by_case: the guaranteed metric, with each case weighted equally.
    kept: the fraction of cases that a referral rule does not refer.
    verdicts: the verdict of each seed.
    subjects: the classes, findings or shifts that the estimates are for.
    broken: the classes, findings or shifts for which the guarantee is broken.
    """

    observed: MetricEstimate | None
    by_case: MetricEstimate | None
    kept: MetricEstimate | None
    verdicts: list[str]
    subjects: list[str]
    broken: list[str]


class GuaranteeSummary(GuaranteeTerms, OutcomeSummary):
    """A guarantee's terms, and its outcome on one evaluation set.

    sets: if that set is the test set, the outcome on each external set and under the worst shift, by set name.
    """

    sets: dict[str, OutcomeSummary]


class EntryGuarantee(GuaranteeSummary):
    """A guarantee summary merged over the seeds of a leaderboard entry.

    unit: the noun for what the guarantee weights equally, such as "patient".
    """

    unit: str


class MetricRank(TypedDict):
    """A row's position under one metric.

    rank: 1 for the best. Rows with equal values have equal ranks.
    tied: whether the row is not significantly worse than the best; None if that was not tested.
    seeds_needed: about how many seeds would separate a tied row from the best; None if more seeds would not.
    """

    rank: int
    tied: bool | None
    seeds_needed: int | None


class SubgroupSummary(TypedDict):
    """A row's scores in the subgroups of one column.

    values: the sizes and `metrics` of each subgroup, by the column's value.
    gaps: for each metric, the `highest` and `lowest` subgroup and the `gap` between them.
    """

    values: dict[str, dict[str, Any]]
    gaps: dict[str, dict[str, Any]]


class SetSummary(TypedDict):
    """The main scores of a run, or the means over an entry's seeds, on one evaluation set.

    kind: "test", "external", "shift", "ood" or "mixture".
    members: the names of the sets that this set summarises.
    n_seeds: the number of seeds that were scored on the set.
    constant_accuracy: the accuracy of always predicting the most common class; None if it is unknown.
    by_class: each class's `n_cases` and `sensitivity`, as far as they were recorded.
    by_finding: each finding's AUROC and sensitivity.
    guarantee_broken: on an external set, whether the guarantee of any seed is broken.
    has_operating_point: present and true if a fitted cutoff decides the predicted classes.
    """

    kind: str
    members: list[str]
    n_cases: int
    n_seeds: int
    metrics: dict[str, MetricEstimate]
    constant_accuracy: float | None
    by_class: dict[str, dict[str, Any]]
    by_finding: dict[str, dict[str, MetricEstimate]]
    guarantee_broken: bool
    has_operating_point: NotRequired[bool]


class BoardRow(TypedDict):
    """One entry of a leaderboard: the runs that differ only in their seed. Estimates are means over the seeds.

    key: the entry's identifier, which is the same on every evaluation set.
    rank, tied, seeds_needed: `ranks` of the board's metric, or None if the row has no rank under it.
    ranks: the row's position under each metric that can rank it.
    model, uq, transforms: the names of the plugins.
    uncertainty: the name of the headline uncertainty score.
    code: the digest of the code that produced the runs.
    cut: the backbone stages that were dropped or frozen.
    settings: the settings that differ from the defaults, or from those of an otherwise identical row.
    seeds: the runs' seeds, in ascending order.
    flags: warnings about the runs, which are shown beside the entry's name.
    metrics: the estimate of each metric.
    ece_floor: the ECE that perfect calibration would show.
    cost: parameter counts and times; empty for external predictions.
    current: False if an otherwise identical entry ran later with different code.
    subgroups: the scores in subgroups, by column.
    promise: the entry's guarantee and its outcomes.
    by_finding: the metrics of each finding.
    by_score: on an out-of-distribution set, the metrics under each uncertainty score.
    by_set: on the internal test set and on external sets, the entry's main scores on each set, by name.
    """

    key: str
    rank: int | None
    tied: bool | None
    seeds_needed: int | None
    ranks: dict[str, MetricRank]
    model: str
    uq: str
    transforms: list[str]
    uncertainty: str
    code: str
    cut: dict[str, int]
    settings: dict[str, Any]
    seeds: list[int]
    flags: list[str]
    metrics: dict[str, MetricEstimate]
    ece_floor: float | None
    cost: dict[str, float]
    current: bool
    subgroups: NotRequired[dict[str, SubgroupSummary]]
    promise: NotRequired[EntryGuarantee]
    by_finding: NotRequired[dict[str, dict[str, MetricEstimate]]]
    by_score: NotRequired[dict[str, dict[str, MetricEstimate]]]
    by_set: NotRequired[dict[str, SetSummary]]


class Board(TypedDict):
    """The entries that share data, split and protocol, ranked on one evaluation set.

    name: the board's identifier, which is the same on every evaluation set.
    protocol, data, split: those fields of the records, as JSON values.
    n_cases, n_groups: the size of the evaluation set.
    set: the name of the evaluation set; "test" for the internal test set.
    kind: "test", "external", "shift", "ood" or "mixture".
    set_fingerprint: the digest that distinguishes sets of the same name; empty for the internal test set.
    members: the names of the sets that this set summarises.
    sets: on the internal test set, the names of the other evaluation sets.
    metric: the metric that ranks the rows.
    better: the words that complete "... is better" for `metric`.
    notes: the notes that all the records have.
    rows: the entries, best first.
    apart: a suffix of the heading, if another board would have the same heading.
    folder: the directory of the board's pages, relative to `leaderboards/`, if they were written.
    """

    name: str
    protocol: int
    data: dict[str, Any]
    split: dict[str, Any]
    n_cases: int
    n_groups: int
    set: str
    kind: str
    set_fingerprint: str
    members: list[str]
    sets: list[str]
    metric: str
    better: str
    notes: list[str]
    rows: list[BoardRow]
    apart: NotRequired[str]
    folder: NotRequired[str]


class MeanRank(TypedDict):
    """A method's rank among the methods that ran on the same model, averaged over datasets.

    uq: the method's name.
    mean_rank: its mean rank.
    beaten_by: the mean fraction of the other methods that ranked higher. An equal rank counts as a half.
    datasets: the number of datasets.
    """

    uq: str
    mean_rank: float
    beaten_by: float
    datasets: int
