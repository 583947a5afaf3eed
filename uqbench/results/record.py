"""The schema of a run's record: aggregates and provenance, with no case id and no path."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from uqbench.results import migrations
from uqbench.results.adaptation import Adaptation
from uqbench.scoring import bootstrap, scorecard
from uqbench.scoring.base_rows import BaseRows
from uqbench.scoring.json_types import MetricEstimate
from uqbench.targets.base import DecisionRules, Target
from uqbench.targets.factory import restore_target
from uqbench.util import files
from uqbench.util.errors import UqbenchError

FORMAT = 4
PROTOCOL = 3
"""The version of the definitions and the preprocessing. Results of two protocols are never ranked together."""
Number = int | float
_MAX_SCORED_FOLDS = 100
_EMPTY_CLASSIFICATION_FIELDS: dict[str, Any] = {
    "confusion": [],
    "by_class": {},
    "referral": {},
    "uncertainty_auc_by_score": {},
}


class RecordStruct(msgspec.Struct, omit_defaults=True):
    """The base class of the record's structs. Field names are stored keys; a field at its default is not written."""


class DatasetSummary(RecordStruct):
    """The dataset of a run. The record of external predictions has only the fields without a default.

    classes: the number of cases of each class.
    unit: what the scored cases are grouped by, such as "patient".
    n_ungrouped: the number of scored cases without a group id, if other cases have one.
    target: the name and fields of a target other than classification.
    """

    name: str
    classes: dict[str, int]
    positive: str | None
    ordered: bool
    unit: str
    synthetic: bool
    dataset: str | None = None
    n_cases: int | None = None
    n_groups: int | None = None
    n_ambiguous: int | None = None
    ambiguous: str | None = None
    shape: list[int] | None = None
    fingerprint: str | None = None
    findings: bool = False
    n_ungrouped: int = 0
    target: dict[str, Any] | None = None


class SplitSummary(RecordStruct):
    """The split of a run. `leaks` is true if a group can be in both the training set and the test set."""

    name: str
    leaks: bool
    folds: int | None = None
    fingerprint: str | None = None


class CaseDigests(RecordStruct):
    """Digests of the test cases, which match external predictions to a leaderboard without storing any id."""

    labels: str
    groups: str


class FoldScores(RecordStruct):
    """The metrics of one fold, and its referral `threshold` on uncertainty."""

    n_cases: int
    n_groups: int
    metrics: dict[str, Number | None]
    threshold: Number | None = None


class MetricSummary(RecordStruct):
    """The main metrics of a subgroup, or of cases that are merged by group.

    n_mixed: in `Record.by_group`, the number of groups with several labels. Such a group counts once for each label.
    """

    n_cases: int
    n_groups: int
    metrics: dict[str, MetricEstimate]
    ece_floor: Number | None = None
    n_mixed: int = 0


class AmbiguousCaseScores(RecordStruct):
    """The uncertainty of unlabelled cases, and the `auc` with which it separates them from labelled cases."""

    n_cases: int
    mean_uncertainty: Number
    mean_uncertainty_labelled: Number
    auc: MetricEstimate


class DisagreementScores(RecordStruct):
    """The rank correlation between uncertainty and the annotators' disagreement."""

    n_cases: int
    spearman: MetricEstimate


class ShiftScores(RecordStruct):
    """The metrics of the test set under one corruption, `kind`, at one `strength`."""

    kind: str
    strength: Number
    mean_uncertainty: Number
    metrics: dict[str, MetricEstimate]


class OodScores(RecordStruct):
    """How well uncertainty detects the cases of the out-of-distribution dataset `data`."""

    data: str
    fingerprint: str
    n_cases: int
    auroc: MetricEstimate
    fpr95: MetricEstimate


class GuaranteeOutcome(RecordStruct):
    """The outcome of a guarantee on one set. With several classes or findings, the estimates are those of the worst.

    observed: the guaranteed metric, with each group weighted equally.
    kept: for a referral rule, the fraction of cases that are not referred.
    by_case: the guaranteed metric, with each case weighted equally.
    subject: the worst class or finding.
    broken: all classes or findings whose verdict is "broken".
    """

    observed: MetricEstimate
    verdict: str
    kept: MetricEstimate | None = None
    by_case: MetricEstimate | None = None
    subject: str | None = None
    broken: list[str] = []


class GuaranteeSummary(RecordStruct):
    """The guarantee of a run, over all its folds.

    made: the number of folds that give the guarantee.
    patients, needed: the actual and the required number of calibration groups, in the fold with the largest deficit.
    test: the outcome on the test set.
    by_class: whether coverage is guaranteed for each class.
    simultaneous: whether `confidence` holds for all findings jointly.
    """

    kind: str
    level: Number
    confidence: Number | None
    made: int
    patients: int
    needed: int | None
    positive: str | None
    test: GuaranteeOutcome
    by_class: bool = False
    simultaneous: bool = False


class FindingSummary(RecordStruct):
    """The counts and decision rules of one of several findings. Its metrics are in `Record.by_finding`.

    n_cases: the number of cases in which it is labelled.
    left_out: the reason why the macro means exclude it.
    cutoffs: for each fold, the probability from which the decision is positive.
    thresholds: for each fold, the uncertainty above which a case is referred for this finding.
    """

    n_cases: int
    n_positive: int
    left_out: str | None = None
    ece_floor: Number | None = None
    cutoffs: list[Number] = []
    thresholds: list[Number] = []
    referral: dict[str, MetricEstimate] = {}
    promise: GuaranteeSummary | None = None


class OperatingPointSummary(RecordStruct):
    """The cutoff that decides a run's predicted classes. The rates that it achieved are the run's metrics.

    positive: with one label, the class that is predicted if its probability is at least the cutoff.
    criterion, level: as in `OperatingPoint`.
    cutoffs: with one label, the cutoff of each fold. Those of several findings are in `Record.findings`.
    """

    positive: str | None = None
    criterion: str | None = None
    level: Number | None = None
    cutoffs: list[Number] = []


class SetScores(RecordStruct):
    """The scores of an additional evaluation set, or of a summary of several sets.

    kind: "external", "shift", "ood" or "mixture".
    referred: the fraction of cases that the run's rule refers.
    members: the names of the sets that a summary combines.
    by_score: an out-of-distribution set's metrics for each uncertainty score.
    confusion, by_class: as in `Record`, for an external set. They are means over the folds that predict every case.
    constant_accuracy: an external set's accuracy of always predicting its most common class, or each finding's.
    """

    kind: str
    fingerprint: str
    n_cases: int
    n_groups: int
    metrics: dict[str, MetricEstimate]
    replicates: dict[str, str]
    mean_uncertainty: Number
    referred: Number
    ece_floor: Number | None = None
    shift: str | None = None
    strength: Number | None = None
    members: list[str] = []
    notes: list[str] = []
    by_score: dict[str, dict[str, MetricEstimate]] = {}
    promise: GuaranteeOutcome | None = None
    by_finding: dict[str, dict[str, MetricEstimate]] = {}
    confusion: list[list[Number]] = []
    by_class: dict[str, dict[str, Number | None]] = {}
    constant_accuracy: Number | None = None


class SubgroupGap(RecordStruct):
    """The difference in one metric between the subgroups `highest` and `lowest`."""

    highest: str
    lowest: str
    gap: MetricEstimate


class SubgroupScores(RecordStruct):
    """For one metadata column, the metrics of each of its `values`, and the gap in each metric."""

    values: dict[str, MetricSummary]
    gaps: dict[str, SubgroupGap]


class NetBenefit(RecordStruct):
    """One point of a decision curve: the net benefit of the `model`, and of treating `all` cases."""

    model: MetricEstimate
    all: Number


class Provenance(RecordStruct):
    """When a record was created, and with which software and hardware."""

    created: str
    uqbench: dict[str, str]
    plugins: dict[str, dict[str, str]]
    libraries: dict[str, str]
    python: str
    system: str
    device: str | None = None
    precision: str | None = None


class Record(RecordStruct):
    """The configuration, scores and provenance of one run.

    code: a digest of what, beside their settings, the seeds of one leaderboard entry must have in common.
    changed: the settings that differ from their defaults.
    replicates: the packed bootstrap replicates of each paired metric.
    shift, ood: summaries of the shifted sets and of the first out-of-distribution set. Format 1 has only these.
    same_name_sets: for each name in `sets`, the scores of the different sets that earlier runs gave that name.
    cut: the number of stages that were dropped or fixed, including by a default recipe.
    by_finding: with several findings, the metrics of each. All other metrics are then macro means.
    predictions: the cache key of the predictions.
    filed: when the run was last requested, if other code has run since it was created.
    probability_floor: the value that replaces a probability of 0 in a table of rounded probabilities.
    summary: the fields of a target other than classification. The classification fields are then empty.
    parent: for a run that `adapt` derived, how it was obtained. Its data and metrics are then those of the site.
    """

    format: int
    protocol: int
    code: str
    model: str
    uq: str
    transforms: list[str]
    seed: int
    settings: dict[str, Any]
    changed: dict[str, Any]
    data: DatasetSummary
    split: SplitSummary
    scored_on: str
    uncertainty: str
    notes: list[str]
    flags: list[str]
    n_cases: int
    n_groups: int
    metrics: dict[str, MetricEstimate]
    ece_floor: Number | None
    confusion: list[list[int]]
    by_class: dict[str, dict[str, Number | None]]
    referral: dict[str, dict[str, MetricEstimate]]
    uncertainty_auc_by_score: dict[str, Number | None]
    replicates: dict[str, str]
    folds: list[FoldScores]
    cost: dict[str, Number]
    diagnostics: list[dict[str, Any]]
    provenance: Provenance
    cases: CaseDigests | None = None
    samples: int | None = None
    by_group: MetricSummary | None = None
    ambiguous: AmbiguousCaseScores | None = None
    disagreement: DisagreementScores | None = None
    int8: dict[str, Number] | None = None
    shift: list[ShiftScores] = []
    ood: OodScores | None = None
    sets: dict[str, SetScores] = {}
    same_name_sets: dict[str, list[SetScores]] = {}
    promise: GuaranteeSummary | None = None
    subgroups: dict[str, SubgroupScores] = {}
    decision_curve: dict[str, NetBenefit] = {}
    cut: dict[str, int] = {}
    by_finding: dict[str, dict[str, MetricEstimate]] = {}
    findings: dict[str, FindingSummary] = {}
    predictions: str | None = None
    filed: str | None = None
    probability_floor: Number = 0
    summary: dict[str, Any] = {}
    operating_point: OperatingPointSummary | None = None
    parent: Adaptation | None = None

    @property
    def target(self) -> Target:
        return restore_target(msgspec.structs.asdict(self.data))

    def get_referral_threshold(self, fold_index: int) -> np.ndarray:
        """Return a fold's threshold on uncertainty, or that of each finding. It is NaN without validation cases."""
        thresholds = [
            finding.thresholds[fold_index] if finding.thresholds else None for finding in self.findings.values()
        ]
        return np.array(thresholds or self.folds[fold_index].threshold, float)

    @property
    def has_referral_guarantee(self) -> bool:
        """Whether a guarantee, and not the usual threshold, decides which cases are referred."""
        return self.promise is not None and self.promise.kind != "coverage"


def to_builtins(struct: object) -> Any:
    """Convert a record, or any struct or container within one, to JSON values."""
    return msgspec.to_builtins(struct)


def parse_record(values: Mapping[str, Any]) -> Record:
    """Validate the JSON `values` of a record in the current format, and convert them to a `Record`."""
    return msgspec.convert(values, Record)


def build_record(
    target: Target,
    rows: BaseRows,
    scores: Mapping[str, np.ndarray],
    folds: np.ndarray | None,
    rules: DecisionRules,
    **fields: Any,
) -> Record:
    """Score `rows`, and return their record.

    scores: each uncertainty score of the rows, by name.
    folds: each row's fold index.
    fields: the record's other fields, which describe the run.
    """
    fold_count = 0
    if folds is not None:
        fold_count = len(rules.thresholds) or min(_MAX_SCORED_FOLDS, folds.max() + 1)
    fold_rows = [rows.take(np.asarray(folds == index)) for index in range(fold_count)]
    specs = scorecard.get_metric_specs()
    by_subproblem = {
        name: scorecard.estimate_metrics(subproblem_rows, specs)[0]
        for name, subproblem_rows in rows.list_subproblems().items()
    }
    estimates = bootstrap.compute_macro_estimates(list(by_subproblem.values()))
    values = {
        "format": FORMAT,
        "protocol": PROTOCOL,
        "n_cases": len(rows.labels),
        "n_groups": rows.n_groups,
        "metrics": scorecard.serialize_estimates(estimates),
        "replicates": {
            name: scorecard.encode_deviations(estimate) for name, estimate in estimates.items() if specs[name].paired
        },
        "folds": target.summarise_folds(fold_rows, rules),
        "ece_floor": scorecard.compute_ece_floor(rows),
        "probability_floor": rows.probability_floor or 0,
        **_EMPTY_CLASSIFICATION_FIELDS,
        **target.summarise_rows(rows, by_subproblem, scores, rules),
    }
    return msgspec.json.decode(json.dumps(values | fields, default=to_builtins), type=Record)


def build_unscored_record(target: Target, rules: DecisionRules, **fields: Any) -> Record:
    """Return the record of one fold that has `rules`, and no labelled case to score. `fields` describe the run."""
    (threshold,) = rules.thresholds
    findings = {}
    if names := [subproblem.name for subproblem in target.list_subproblems() if subproblem.name]:
        for name, cutoff, finding_threshold in zip(names, rules.cutoffs[0].tolist(), threshold, strict=True):
            findings[name] = FindingSummary(0, 0, "it has no labels", None, [cutoff], [finding_threshold])
    operating_point = None
    if point := rules.operating_point:
        operating_point = OperatingPointSummary(None, point.criterion, point.level)
        if not findings:
            operating_point.positive = target.classes[point.positive]
            operating_point.cutoffs = [float(rules.cutoffs[0])]
    values = {
        "format": FORMAT,
        "protocol": PROTOCOL,
        "n_cases": 0,
        "n_groups": 0,
        "metrics": {},
        "replicates": {},
        "folds": [FoldScores(0, 0, {}, None if findings else threshold)],
        "ece_floor": None,
        "findings": findings,
        "operating_point": operating_point,
        **_EMPTY_CLASSIFICATION_FIELDS,
    }
    return msgspec.json.decode(json.dumps(values | fields, default=to_builtins), type=Record)


def add_set_scores(record: Record, sets: dict[str, SetScores]) -> Record:
    """Return a copy of `record` with `sets` added. A set replaces an existing one of the same name."""
    all_sets = record.sets | sets
    shift_scores = [
        ShiftScores(scores.shift, scores.strength or 0, scores.mean_uncertainty, scores.metrics)
        for scores in all_sets.values()
        if scores.shift
    ]
    ood_scores = (
        OodScores(name, scores.fingerprint, scores.n_cases, scores.metrics["ood_auroc"], scores.metrics["fpr95"])
        for name, scores in all_sets.items()
        if scores.kind == "ood"
    )
    return msgspec.structs.replace(
        record, sets=all_sets, shift=shift_scores or record.shift, ood=next(ood_scores, record.ood)
    )


def compute_case_digests(ids: Sequence[str], rows: BaseRows, target: Target) -> CaseDigests:
    """Return the digests of the labels and groups of `rows`, which must be sorted by their `ids`."""
    labels = target.decode_labels(rows.labels)
    return CaseDigests(files.digest(list(ids), labels), files.digest(rows.groups.tolist()))


def make_slug(*components: object) -> str:
    """Join `components` with hyphens into a portable file name of at most 120 characters."""
    return re.sub(r"[^A-Za-z0-9+_.-]+", "_", "-".join(map(str, components))).lstrip(".")[:120]


def write_record(path: Path, record: Record) -> None:
    """Write `record` to `path` as JSON."""
    files.write_json(path, to_builtins(record))


def read_record(path: Path) -> Record:
    """Read the record at `path`, migrating it from any earlier format."""
    try:
        values = files.read_json(path)
        if values["format"] > FORMAT:
            raise UqbenchError(f"{path} has format {values['format']}, from a newer uqbench. Upgrade to read it.")
        while values["format"] < FORMAT:
            values = migrations.RECORD_MIGRATIONS[values["format"]](values)
        return parse_record(values)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError, msgspec.ValidationError) as error:
        raise UqbenchError(f"{path} is not a readable uqbench record: {error}") from None
