"""The target with any number of findings for each case. Each finding is a binary subproblem on the same cases."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import numpy as np

from uqbench.scoring import bootstrap, scorecard
from uqbench.scoring.guarantees import Outcome, evaluate_subproblem_guarantee, select_worst
from uqbench.scoring.rows import MIN_CASE_COUNT, MIN_GROUP_COUNT, Rows
from uqbench.targets.base import Columns, DecisionRules, LabelledCase, RecordFields, Subproblem, SubproblemEstimates
from uqbench.targets.classification import (
    ClassificationTarget,
    average_by_index,
    make_label_error,
    merge_fold_guarantees,
    score_by_class,
    score_referral,
)
from uqbench.task.base_prediction import Promise
from uqbench.task.labels import NO_FINDING, STATES, UNLABELLED, findings_in, findings_label
from uqbench.task.prediction import Prediction, compute_log_softmax
from uqbench.util.errors import UqbenchError

COLUMN_PREFIXES = ("p", "call", "uncertainty", "refer", *(f"set_{state}" for state in STATES))
"""The prefixes of each finding's columns in predictions.csv, beside `label`."""
_PER_FINDING_FIELDS = ("probabilities", "labels", "uncertainty", "referred", "sets", "called")
_STATE_BY_CODE = {1: True, 0: False, UNLABELLED: None}
DEFAULT_CUTOFF = 0.5


def fit_cutoff(probabilities: np.ndarray, labels: np.ndarray, default: float = DEFAULT_CUTOFF) -> float:
    """Return the probability cutoff at which the predicted positive count equals the positive count in `labels`.

    A rare finding seldom reaches 0.5. Unlike the cutoff with the best F1, this one is stable with few positive cases.
    If no case is positive, or none negative, it is `default`.
    """
    known_probabilities = probabilities[labels >= 0]
    descending = np.sort(known_probabilities)[::-1]
    positive_count = int((labels == 1).sum())
    if not 0 < positive_count < len(descending):
        return default
    return float(descending[positive_count - 1 : positive_count + 1].mean())


@dataclass(frozen=True)
class FindingSubproblem(Subproblem):
    """The finding at `index`, as a problem with the two classes `STATES`."""

    index: int = 0
    has_decision_rule: ClassVar[bool] = True

    def get_trait_overrides(self) -> dict[str, Any]:
        return {"classes": STATES, "positive": STATES[1], "symmetric": False, "findings": False}

    def select_labels(self, labels: np.ndarray) -> np.ndarray:
        return labels[:, self.index]

    def select_prediction(self, prediction: Prediction) -> Prediction:
        return prediction.finding(self.index)

    def select_values(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        return values.get(self.name, {})

    def fit_decision_rule(self, prediction: Prediction, labels: np.ndarray) -> Callable[[Prediction], Prediction]:
        default = DEFAULT_CUTOFF if prediction.cutoff is None else float(prediction.cutoff)
        cutoff = fit_cutoff(prediction.probabilities[:, 1], labels, default)
        return lambda prediction: prediction.revised(cutoff=cutoff)


@dataclass(frozen=True)
class MultilabelTarget(ClassificationTarget):
    """`classes` are the findings. Labels are `[cases, findings]` of 1, 0 or `UNLABELLED`."""

    name: ClassVar[str] = "several labels"
    averaging_scope: ClassVar[str] = "findings"
    class_noun: ClassVar[str] = "finding"
    replicate_count: ClassVar[int] = bootstrap.QUICK_REPLICATE_COUNT
    reliability_titles: ClassVar[tuple[str, str]] = ("Probability of a finding", "Observed frequency")

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (len(self.classes), len(STATES))

    @property
    def outcome_names(self) -> Sequence[str]:
        return STATES

    @property
    def min_forecast(self) -> float:
        return 0

    def to_record_fields(self) -> RecordFields:
        return {"findings": True}

    def encode_labels(self, labels: Iterable[str | None]) -> np.ndarray:
        index_by_label: dict[str | None, int] = {}
        label_indices = [index_by_label.setdefault(label, len(index_by_label)) for label in labels]
        codes = np.zeros((len(index_by_label), len(self.classes)), int)
        for label, index in index_by_label.items():
            state_by_finding = dict.fromkeys(self.classes) if label is None else findings_in(label)
            states = [state_by_finding.get(name, False) for name in self.classes]
            codes[index] = [UNLABELLED if state is None else state for state in states]
        return codes[label_indices]

    def decode_labels(self, encoded: np.ndarray) -> list[str | None]:
        return [
            findings_label(dict(zip(self.classes, map(_STATE_BY_CODE.get, codes), strict=True)))
            for codes in encoded.tolist()
        ]

    def compute_class_mask(self, encoded: np.ndarray) -> np.ndarray:
        return np.asarray(encoded == 1)

    def compute_known_mask(self, encoded: np.ndarray) -> np.ndarray:
        return np.asarray(encoded >= 0)

    def compute_strata(self, encoded: np.ndarray) -> list[list[int]]:
        """Return the indices of each case's positive findings, or `[finding_count]` if it has none."""
        return [[index for index, code in enumerate(codes) if code == 1] or [len(codes)] for codes in encoded.tolist()]

    def validate_cases(self, dataset_name: str, cases: Sequence[LabelledCase]) -> None:
        self._validate_classes(dataset_name, 1)
        for name in self.classes:
            if "|" in name or name.startswith("?") or name == NO_FINDING:
                raise UqbenchError(
                    f"{dataset_name}: a finding cannot be named {name!r}. "
                    f"A name must not contain '|', start with '?' or be {NO_FINDING!r}."
                )
        valid_names = set(self.classes)
        for case in cases:
            if case.label is not None and not valid_names.issuperset(findings_in(case.label)):
                raise make_label_error(dataset_name, case.id, case.label)
        super().validate_cases(dataset_name, cases)

    def validate_prediction(self, prediction: Prediction, method_name: str, case_count: int) -> Prediction:
        """Also accept a softmax over all the head's logits, since the softmax of each finding's pair is the same."""
        if not prediction.findings:
            prediction.checked(method_name, case_count, len(STATES) * len(self.classes))
            flat = prediction.log_probabilities.astype(float)
            pairs = flat.reshape(*flat.shape[:2], -1, len(STATES))
            prediction = prediction.replace(log_probabilities=compute_log_softmax(pairs))
        return super().validate_prediction(prediction, method_name, case_count)

    def list_subproblems(self) -> list[Subproblem]:
        return [FindingSubproblem(name, index) for index, name in enumerate(self.classes)]

    def merge_predictions(self, predictions: Mapping[str, Prediction]) -> Prediction:
        return Prediction.of_findings(predictions)

    def merge_values(self, values: Mapping[str, Any]) -> Any:
        return dict(values)

    def make_rows(self, **arrays: Any) -> Rows:
        return Rows(**arrays, findings=tuple(self.classes)).marking_rare()

    def reorder_rows(self, rows: Rows, class_order: np.ndarray) -> Rows:
        arrays = {name: getattr(rows, name) for name in _PER_FINDING_FIELDS}
        reordered = {name: array[:, class_order] for name, array in arrays.items() if array is not None}
        return rows.replace(**reordered, findings=tuple(self.classes)).marking_rare()

    def summarise_rows(
        self, rows: Rows, estimates: SubproblemEstimates, scores: Mapping[str, np.ndarray], rules: DecisionRules
    ) -> RecordFields:
        findings = {name: _summarise_finding(rows, index, rules) for index, name in enumerate(self.classes)}
        fields = super().summarise_rows(rows, estimates, scores, rules) | self.summarise_set(rows, estimates)
        fields["findings"] = findings
        if rules.operating_point:
            fields["operating_point"] = asdict(rules.operating_point) | {"positive": None}
        fields["by_class"] = {
            name: score_by_class(finding_rows, STATES)[STATES[1]]
            for name, finding_rows in rows.scored_findings().items()
        }
        if rules.guarantees:
            outcome, outcomes_by_finding = self._evaluate_finding_guarantees(
                rules.guarantees, [rows], bootstrap.REPLICATE_COUNT
            )
            for name, finding_outcome in outcomes_by_finding.items():
                guarantees = [fold[list(self.classes).index(name)] for fold in rules.guarantees]
                findings[name]["promise"] = merge_fold_guarantees(guarantees, finding_outcome, ("", name))
            weakest = min(
                (findings[name]["promise"] for name in outcomes_by_finding), key=lambda fields: fields["made"]
            )
            fields["promise"] = weakest | {"positive": None, "test": outcome}
        return fields

    def summarise_folds(self, fold_rows: Sequence[Rows], rules: DecisionRules) -> list[RecordFields]:
        """Return each fold's scores without `threshold`; `Record.findings` stores the thresholds of each finding."""
        return super().summarise_folds(fold_rows, DecisionRules())

    def summarise_set(self, rows: Rows, estimates: SubproblemEstimates) -> RecordFields:
        """Return each finding's metrics. Those of a finding that is too rare to score are undefined."""
        metric_names = next(iter(estimates.values()))
        by_finding = {}
        for name in self.classes:
            if name in estimates:
                by_finding[name] = scorecard.serialize_estimates(estimates[name])
            else:
                undefined = bootstrap.Estimate(np.nan, np.empty(0)).to_dict(_describe_rarity(rows.finding(name)))
                by_finding[name] = dict.fromkeys(metric_names, undefined)
        return {"by_finding": by_finding}

    def evaluate_guarantee(
        self, guarantees: Sequence[Sequence[Promise]], parts: Sequence[Rows], replicate_count: int
    ) -> Outcome:
        return self._evaluate_finding_guarantees(guarantees, parts, replicate_count)[0]

    def merge_groups(self, rows: Rows, group_indices: np.ndarray) -> tuple[Rows, int]:
        """Merge each group's cases without a finding, and those with it. A merged row predicts the majority's class."""
        first_indices = np.unique(group_indices, return_index=True)[1].repeat(len(STATES))
        shape = (len(first_indices), len(self.classes))
        known_mask = rows.labels >= 0
        merged_indices = group_indices[:, None] * len(STATES) + rows.labels
        flat_indices = (merged_indices * shape[1] + np.arange(shape[1]))[known_mask]

        def average(values: np.ndarray) -> np.ndarray:
            means = average_by_index(values[known_mask], flat_indices, shape[0] * shape[1])
            return means.reshape(*shape, *values.shape[2:])

        occupied_mask = average(np.ones(rows.labels.shape)) > 0
        states = np.arange(len(first_indices))[:, None] % len(STATES)
        merged_rows = rows.take(first_indices).replace(
            probabilities=average(rows.probabilities),
            labels=np.where(occupied_mask, states, UNLABELLED),
            uncertainty=average(rows.uncertainty),
            called=(average(rows.predicted) >= 0.5).astype(int),
            referred=None,
            sets=None,
        )
        mixed_count = int(occupied_mask.reshape(-1, len(STATES), shape[1]).all(1).any(1).sum())
        return merged_rows.take(occupied_mask.any(1)), mixed_count

    def make_columns(self, rows: Rows, folds: np.ndarray | None, scores: Mapping[str, np.ndarray]) -> Columns:
        set_masks = [None] * len(STATES) if rows.sets is None else list(np.moveaxis(rows.sets, -1, 0))
        arrays = [rows.probabilities[..., 1], rows.called, rows.uncertainty, rows.referred, *set_masks]
        columns: Columns = {"label": self.decode_labels(rows.labels)}
        for name, codes in zip(self.classes, rows.labels.T.tolist(), strict=True):
            columns[f"label_{name}"] = [None if code < 0 else code for code in codes]
        for prefix, array in zip(COLUMN_PREFIXES, arrays, strict=True):
            if array is not None:
                values = (array.astype(int) if array.dtype == bool else array).T.tolist()
                columns |= {f"{prefix}_{name}": column for name, column in zip(self.classes, values, strict=True)}
        if folds is not None:
            columns["fold"] = folds.tolist()
        return columns

    def make_predict_output_columns(self, prediction: Prediction, shared_columns: Columns) -> Columns:
        columns: Columns = {
            "class": self.decode_labels(prediction.predicted),
            "probabilities": [self.to_json_value(row) for row in prediction.probabilities[..., 1]],
            **shared_columns,
        }
        if prediction.sets is not None:
            columns["set"] = [
                {name: list(itertools.compress(STATES, mask)) for name, mask in zip(self.classes, masks, strict=True)}
                for masks in prediction.sets
            ]
        return columns

    def get_cutoff_fields(self, prediction: Prediction) -> dict[str, Any]:
        return {} if prediction.cutoff is None else {"cutoffs": self.to_json_value(prediction.cutoff)}

    def to_json_value(self, values: np.ndarray) -> Any:
        return dict(zip(self.classes, values.tolist(), strict=True))

    def get_metric_remarks(self) -> dict[str, str]:
        return super().get_metric_remarks() | {"accuracy": "all are means over the findings"}

    def describe_referral_rule(self, score_name: str, threshold: Any, *, has_several_folds: bool) -> str:
        if threshold is None:
            no_rule = super().describe_referral_rule(score_name, None, has_several_folds=has_several_folds)
            return f"{no_rule} A finding is predicted present from a probability of 0.5."
        disagreement = ", or if the folds disagree" if has_several_folds else ""
        return (
            "Each finding's cutoff and referral threshold were fitted on validation cases. "
            f"A finding is referred if its {score_name} is above that threshold{disagreement}."
        )

    def _evaluate_finding_guarantees(
        self, guarantees: Sequence[Sequence[Promise]], parts: Sequence[Rows], replicate_count: int
    ) -> tuple[Outcome, dict[str, Outcome]]:
        """Return the worst outcome, with the mean fraction of cases kept; and the outcome of each labelled finding."""
        outcomes = {}
        kept_estimates = []
        for index, name in enumerate(self.classes):
            finding_parts = [rows.finding(name) for rows in parts]
            if len(finding_parts[0].labels):
                finding_guarantees = [fold[index] for fold in guarantees]
                outcomes[name], kept_fraction = evaluate_subproblem_guarantee(
                    finding_guarantees, finding_parts, STATES, replicate_count, len(self.classes)
                )
                if kept_fraction is not None:
                    kept_estimates.append({"kept": kept_fraction})
        guarantee_kind = guarantees[0][0].kind  # All folds and findings have the same kind.
        worst_outcome = select_worst(guarantee_kind, outcomes)
        if kept_estimates:
            worst_outcome["kept"] = bootstrap.compute_macro_estimates(kept_estimates)["kept"].to_dict()
        return worst_outcome, outcomes


def _summarise_finding(rows: Rows, index: int, rules: DecisionRules) -> RecordFields:
    """Return the fields of the `record.FindingSummary` at `index`, less its guarantee."""
    name = rows.findings[index]
    finding_rows = rows.finding(name)
    fields: RecordFields = {
        "n_cases": len(finding_rows.labels),
        "n_positive": int(finding_rows.labels.sum()),
        "cutoffs": [float(cutoffs[index]) for cutoffs in rules.cutoffs],
        "thresholds": [thresholds[index] for thresholds in rules.thresholds],
    }
    if name in rows.rare or not len(finding_rows.labels):
        return fields | {"left_out": _describe_rarity(finding_rows)}
    fields["ece_floor"] = scorecard.compute_ece_floor(finding_rows)
    if finding_rows.referred is not None:
        fields["referral"] = score_referral(finding_rows, bootstrap.QUICK_REPLICATE_COUNT)
    return fields


def _describe_rarity(finding_rows: Rows) -> str:
    """Return why a finding with these rows is not scored."""
    labels = finding_rows.labels
    rarer_state = int((labels == 1).sum() <= (labels == 0).sum())
    groups = finding_rows.groups[labels == rarer_state]
    return (
        f"too rare to score: {STATES[rarer_state]} in {len(groups)} cases of {len(np.unique(groups))} groups; the "
        f"minimum is {MIN_CASE_COUNT} cases of {MIN_GROUP_COUNT} groups"
    )
