"""The base class of the multiclass and multilabel targets, and their common scoring functions."""

import abc
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import numpy as np

from uqbench.scoring import bootstrap, referral, scorecard
from uqbench.scoring.base_rows import factorize_groups
from uqbench.scoring.guarantees import Outcome
from uqbench.scoring.json_types import MetricEstimate
from uqbench.scoring.metrics import classification, clinical, ranking
from uqbench.scoring.rows import Rows
from uqbench.targets.base import DecisionRules, RecordFields, SubproblemEstimates, Target
from uqbench.task.base_prediction import Promise
from uqbench.task.labels import is_labelled
from uqbench.task.prediction import Prediction
from uqbench.util.errors import UqbenchError

CLASS_RATE_METRICS = ("auprc", "sensitivity", "specificity", "precision", "npv", "f1")
"""The metrics that refer to a positive class, or else are means over the classes."""


def compute_cross_entropy(logits: Any, labels: Any) -> Any:
    """Return each case's cross-entropy, from tensors of logits `[cases, classes]` and of class indices."""
    return -logits.log_softmax(1).gather(1, labels[:, None])[:, 0]


@dataclass(frozen=True)
class ClassificationTarget(Target[Prediction, Rows]):
    """A target whose predictions are probabilities of classes."""

    classes: Sequence[str]

    prediction_class: ClassVar[type[Prediction]] = Prediction
    default_metric: ClassVar[str] = "augrc"
    main_metrics: ClassVar[Sequence[str]] = ("accuracy", "kappa", "ece", "uncertainty_auc", "augrc", "auroc", "nll")
    secondary_metrics: ClassVar[Sequence[str]] = (
        "auroc", "auprc", "augrc", "nll", "brier", "sensitivity", "specificity", "npv", "f1", "calibration_slope",
        "calibration_intercept", "quadratic_kappa", "coverage", "set_size", "best_accuracy", "truth_distance",
    )  # fmt: skip
    risk_title: ClassVar[str] = "Error rate"
    has_decisions: ClassVar[bool] = True
    replicate_count: ClassVar[int]
    """The number of resamples for referral rules and for scores by group."""
    reliability_titles: ClassVar[tuple[str, str]]
    """The titles of the x and y axes of a reliability diagram."""

    @property
    def summary_metrics(self) -> Sequence[str]:
        return ("accuracy", "auroc", "ece", "uncertainty_auc")

    @property
    def set_metrics(self) -> Sequence[str]:
        return ("accuracy", "ece", "uncertainty_auc", "augrc")

    @property
    @abc.abstractmethod
    def outcome_names(self) -> Sequence[str]:
        """The names along the last axis of the probabilities."""

    @property
    @abc.abstractmethod
    def min_forecast(self) -> float:
        """The lowest possible value of `Rows.forecast`."""

    @abc.abstractmethod
    def reorder_rows(self, rows: Rows, class_order: np.ndarray) -> Rows:
        """Return `rows` as this target's, where `class_order` has the index in `rows` of each of `classes`."""

    @abc.abstractmethod
    def merge_groups(self, rows: Rows, group_indices: np.ndarray) -> tuple[Rows, int]:
        """Return a row of mean predictions for each group and label, and the number of groups with several labels."""

    def compute_labelled_mask(self, encoded: np.ndarray) -> np.ndarray:
        return is_labelled(encoded)

    def compute_loss(self, outputs: Any, labels: Any) -> Any:
        return compute_cross_entropy(outputs, labels)

    def make_prediction(self, outputs: np.ndarray) -> Prediction:
        return Prediction.from_logits(outputs)

    def make_empty_prediction(self) -> Prediction:
        return Prediction(np.empty((1, 0, *self.output_shape)))

    def validate_prediction(self, prediction: Prediction, method_name: str, case_count: int) -> Prediction:
        return prediction.checked(method_name, case_count, *self.output_shape)

    def compute_agreement_mask(self, predictions: Sequence[Prediction]) -> np.ndarray:
        return np.asarray(np.ptp([prediction.predicted for prediction in predictions], axis=0) == 0)

    def summarise_rows(
        self, rows: Rows, estimates: SubproblemEstimates, scores: Mapping[str, np.ndarray], rules: DecisionRules
    ) -> RecordFields:
        weights = rows.unit_weights()
        subproblems = rows.list_subproblems().values()
        confusions = [classification.compute_confusion_matrix(part, weights)[..., 0] for part in subproblems]
        return {
            "confusion": np.sum(confusions, 0).astype(int).tolist(),
            "referral": self._score_referral_rules(rows),
            "decision_curve": _compute_decision_curve(rows),
            "uncertainty_auc_by_score": {
                name: _compute_point_estimate(ranking.uncertainty_auc, rows.replace(uncertainty=score))
                for name, score in scores.items()
            },
        }

    def score_by_group(self, rows: Rows, groups: np.ndarray) -> RecordFields | None:
        """Return the main metrics of each group's mean prediction, or None if each group has one row.

        A group whose cases have several labels counts once for each label, with the mean of that label's cases.
        `n_mixed` counts such groups.
        """
        group_indices = factorize_groups(groups)
        if group_indices.max() + 1 == len(group_indices):
            return None
        merged_rows, mixed_count = self.merge_groups(rows, group_indices)
        return scorecard.summarise_main_metrics(merged_rows, self.replicate_count) | {"n_mixed": mixed_count}

    def make_mixture_rows(
        self, parts: Sequence[tuple[Rows, np.ndarray]], groups: np.ndarray, folds: np.ndarray | None
    ) -> Rows:
        def concatenate(field_name: str) -> np.ndarray:
            return np.concatenate([getattr(rows, field_name)[indices] for rows, indices in parts])

        test_rows, _ = parts[0]
        predicted = concatenate("predicted")
        labels = concatenate("labels")
        unlabelled_mask = ~is_labelled(labels)
        labels[unlabelled_mask] = (predicted[unlabelled_mask] + 1) % test_rows.classes
        return Rows(
            concatenate("probabilities"),
            labels,
            concatenate("uncertainty"),
            groups,
            referred=None if test_rows.referred is None else concatenate("referred"),
            folds=folds,
            called=None if test_rows.called is None else predicted,
            cutoffs=None if test_rows.cutoffs is None else concatenate("cutoffs"),
            findings=test_rows.findings,
            rare=test_rows.rare,
        )

    def get_metric_remarks(self) -> dict[str, str]:
        return {
            "net_benefit": "at a risk threshold of 20%",
            "calibration_slope": "1 is ideal",
            "calibration_intercept": "0 is ideal",
            "coverage": "by case, all classes together",
        }

    def _validate_classes(self, dataset_name: str, min_class_count: int) -> None:
        if len(self.classes) < min_class_count or len(set(self.classes)) != len(self.classes):
            raise UqbenchError(f"{dataset_name} needs two or more distinct classes, and has {list(self.classes)}.")

    def _score_referral_rules(self, rows: Rows) -> dict[str, Any]:
        """Return the metrics of each fixed entropy threshold, and of the fitted one, by the name of the rule."""
        entropy = referral.compute_scaled_entropy(rows)
        masks = {f"entropy above {threshold}": entropy > threshold for threshold in referral.FIXED_THRESHOLDS}
        if rows.referred is not None:
            masks["validation threshold"] = rows.referred
        return {rule: score_referral(rows.replace(referred=mask), self.replicate_count) for rule, mask in masks.items()}


def require_classification(target: Target, subject: str, command: str) -> None:
    """Raise `UqbenchError` unless `target`, which is that of `subject`, is one that `command` supports."""
    if not isinstance(target, ClassificationTarget):
        raise UqbenchError(f"{command} supports only classification, and {subject} has the target {target.name!r}.")


def make_label_error(dataset_name: str, case_id: str, label: str) -> UqbenchError:
    return UqbenchError(f"{dataset_name}: the label {label!r} of {case_id} is not one of its classes.")


def score_referral(rows: Rows, replicate_count: int) -> dict[str, MetricEstimate]:
    """Return the metrics of referring the rows in `rows.referred`."""

    def compute_metric(name: str, rows: Rows, weights: np.ndarray) -> np.ndarray:
        return referral.compute_metrics(rows, weights, "", np.asarray(rows.referred))[name]

    statistics = {name: functools.partial(compute_metric, name) for name in referral.METRIC_NAMES}
    estimates = bootstrap.estimate_statistics(rows, statistics, replicate_count)
    return {name: estimate.to_dict() for name, estimate in estimates.items()}


def score_by_class(rows: Rows, class_names: Sequence[str]) -> dict[str, Any]:
    """Return each class's case count and rates, and with prediction sets its coverage and mean set size."""
    rates = classification.compute_class_rates(rows, rows.unit_weights())
    table = {}
    for index, name in enumerate(class_names):
        class_mask = rows.labels == index
        scores: dict[str, Any] = {"n_cases": int(class_mask.sum())}
        scores |= {rate: scorecard.to_json_number(values[index]) for rate, values in rates.items()}
        if rows.sets is not None and class_mask.any():
            scores["coverage"] = rows.sets[class_mask, index].mean()
            scores["set_size"] = rows.sets[class_mask].sum(1).mean()
        table[name] = scores
    return table


def merge_fold_guarantees(guarantees: Sequence[Promise], outcome: Outcome, class_names: Sequence[str]) -> RecordFields:
    """Return the fields of `record.GuaranteeSummary`, from each fold's guarantee and their joint `outcome`."""
    weakest = max(guarantees, key=lambda promise: (not promise.made, (promise.needed or math.inf) - promise.patients))
    return asdict(weakest) | {
        "made": sum(guarantee.made for guarantee in guarantees),
        "positive": None if weakest.positive is None else class_names[weakest.positive],
        "by_class": bool(weakest.class_patients),
        "test": outcome,
    }


def average_by_index(values: np.ndarray, indices: np.ndarray, index_count: int) -> np.ndarray:
    """Return the mean of the rows of `values` for each index below `index_count`, and 0 where it does not occur."""
    columns = values.reshape(len(values), -1).T
    sums = np.stack([np.bincount(indices, column, index_count) for column in columns], 1)
    means = sums / np.maximum(np.bincount(indices, minlength=index_count), 1)[:, None]
    return np.asarray(means.reshape(index_count, *values.shape[1:]))


def _compute_point_estimate(statistic: bootstrap.Statistic, rows: Rows) -> float | None:
    """Return the value of `statistic` on `rows`, without an interval; None if it is undefined."""
    return scorecard.to_json_number(bootstrap.estimate_statistics(rows, {"": statistic}, 0)[""].value)


def _compute_decision_curve(rows: Rows) -> dict[str, Any]:
    """Return the net benefit of the model, and that of treating every case, at each threshold."""
    curve = {}
    estimates = bootstrap.estimate_statistics(
        rows, clinical.make_decision_curve_statistics(), bootstrap.QUICK_REPLICATE_COUNT
    )
    for threshold, estimate in estimates.items():
        treat_all = functools.partial(clinical.net_benefit, threshold=float(threshold), treat_all=True)
        curve[threshold] = {"model": estimate.to_dict(limits=(-1, 1)), "all": _compute_point_estimate(treat_all, rows)}
    return curve
