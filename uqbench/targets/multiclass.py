"""The target with one of several classes for each case."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import numpy as np

from uqbench.scoring import bootstrap
from uqbench.scoring.guarantees import Outcome, evaluate_subproblem_guarantee
from uqbench.scoring.rows import Rows
from uqbench.targets.base import (
    Columns,
    DecisionRules,
    LabelledCase,
    RecordFields,
    SubproblemEstimates,
    make_uncertainty_columns,
)
from uqbench.targets.classification import (
    CLASS_RATE_METRICS,
    ClassificationTarget,
    average_by_index,
    make_label_error,
    merge_fold_guarantees,
    score_by_class,
)
from uqbench.task.base_prediction import OperatingPoint, Promise
from uqbench.task.labels import UNLABELLED
from uqbench.task.prediction import Prediction, predict_classes
from uqbench.util.errors import UqbenchError

DECISION_COLUMN = "call"
CUTOFF_PREFIX = "cutoff_"
"""With a cutoff, predictions.csv has the predicted class, and the cutoff in a column that names its class."""


@dataclass(frozen=True)
class MulticlassTarget(ClassificationTarget):
    """Labels are class indices, with `UNLABELLED` for a missing one.

    positive: of two classes, the one that sensitivity and AUROC refer to; None if neither is known to be positive.
    ordered: whether `classes` are grades, in order.
    """

    positive: str | None = None
    ordered: bool = False

    name: ClassVar[str] = "one label"
    replicate_count: ClassVar[int] = bootstrap.REPLICATE_COUNT
    reliability_titles: ClassVar[tuple[str, str]] = ("Confidence", "Accuracy")

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (len(self.classes),)

    @property
    def outcome_names(self) -> Sequence[str]:
        return self.classes

    @property
    def min_forecast(self) -> float:
        return 1 / len(self.classes)

    def to_record_fields(self) -> RecordFields:
        return {}

    def encode_labels(self, labels: Iterable[str | None]) -> np.ndarray:
        index_by_class: dict[str | None, int] = {name: index for index, name in enumerate(self.classes)}
        return np.array([index_by_class.get(label, UNLABELLED) for label in labels], int)

    def decode_labels(self, encoded: np.ndarray) -> list[str | None]:
        return [None if index == UNLABELLED else self.classes[index] for index in encoded.tolist()]

    def compute_class_mask(self, encoded: np.ndarray) -> np.ndarray:
        class_mask: np.ndarray = encoded[:, None] == np.arange(len(self.classes))
        return class_mask

    def compute_strata(self, encoded: np.ndarray) -> list[list[int]]:
        return [[index] for index in encoded.tolist()]

    def get_default_positive(self) -> str | None:
        return (self.positive or self.classes[1]) if len(self.classes) == 2 else None

    def validate_cases(self, dataset_name: str, cases: Sequence[LabelledCase]) -> None:
        # A trained model supplies the classes that a test set lacks.
        self._validate_classes(dataset_name, 1 if all(case.split == "test" for case in cases) else 2)
        valid_labels = {None, *self.classes}
        for case in cases:
            if case.label not in valid_labels:
                raise make_label_error(dataset_name, case.id, str(case.label))
            votes = case.votes
            if votes is None:
                continue
            if not (len(votes) == len(self.classes) and min(votes) >= 0 and abs(sum(votes) - 1) < 1e-6):
                raise UqbenchError(
                    f"{dataset_name}: the votes of {case.id} must be one fraction for each class, summing to 1."
                )

    def make_rows(self, **arrays: Any) -> Rows:
        return Rows(**arrays, **self._get_scoring_fields())

    def reorder_rows(self, rows: Rows, class_order: np.ndarray) -> Rows:
        return rows.replace(
            probabilities=rows.probabilities[:, class_order],
            labels=np.argsort(class_order)[rows.labels],
            sets=None if rows.sets is None else rows.sets[:, class_order],
            called=None if rows.called is None else np.argsort(class_order)[rows.called],
            cutoffs=None if rows.cutoffs is None else rows.cutoffs[:, class_order],
            **self._get_scoring_fields(),
        )

    def summarise_rows(
        self, rows: Rows, estimates: SubproblemEstimates, scores: Mapping[str, np.ndarray], rules: DecisionRules
    ) -> RecordFields:
        fields = super().summarise_rows(rows, estimates, scores, rules)
        fields["by_class"] = score_by_class(rows, self.classes)
        if rows.cutoff_class is not None and rules.cutoffs:
            point = rules.operating_point or OperatingPoint()
            fields["operating_point"] = asdict(point) | {
                "positive": self.classes[rows.cutoff_class],
                "cutoffs": list(map(float, rules.cutoffs)),
            }
        if rules.guarantees:
            outcome = self.evaluate_guarantee(rules.guarantees, [rows], bootstrap.REPLICATE_COUNT)
            fields["promise"] = merge_fold_guarantees([fold[0] for fold in rules.guarantees], outcome, self.classes)
        return fields

    def evaluate_guarantee(
        self, guarantees: Sequence[Sequence[Promise]], parts: Sequence[Rows], replicate_count: int
    ) -> Outcome:
        return evaluate_subproblem_guarantee([fold[0] for fold in guarantees], parts, self.classes, replicate_count)[0]

    def merge_groups(self, rows: Rows, group_indices: np.ndarray) -> tuple[Rows, int]:
        group_label_pairs = group_indices * rows.classes + rows.labels
        _, first_indices, pair_indices = np.unique(group_label_pairs, return_index=True, return_inverse=True)
        merged_rows = rows.take(first_indices).replace(
            probabilities=average_by_index(rows.probabilities, pair_indices, len(first_indices)),
            uncertainty=average_by_index(rows.uncertainty, pair_indices, len(first_indices)),
            referred=None,
            sets=None,
            truth=None,
        )
        if rows.cutoffs is not None and rows.cutoff_class is not None:
            cutoffs = average_by_index(rows.cutoffs, pair_indices, len(first_indices))
            decisions = predict_classes(merged_rows.probabilities, cutoffs[:, rows.cutoff_class], rows.cutoff_class)
            merged_rows = merged_rows.replace(called=decisions, cutoffs=cutoffs)
        return merged_rows, int((np.bincount(group_indices[first_indices]) > 1).sum())

    def make_columns(self, rows: Rows, folds: np.ndarray | None, scores: Mapping[str, np.ndarray]) -> Columns:
        columns: Columns = {"label": self.decode_labels(rows.labels)}
        columns |= {f"p_{name}": rows.probabilities[:, index].tolist() for index, name in enumerate(self.classes)}
        if rows.cutoffs is not None and rows.cutoff_class is not None:
            columns[DECISION_COLUMN] = self.decode_labels(rows.predicted)
            columns[CUTOFF_PREFIX + self.classes[rows.cutoff_class]] = rows.cutoffs[:, rows.cutoff_class].tolist()
        columns |= make_uncertainty_columns(rows, folds, scores)
        if rows.sets is not None:
            set_flags = rows.sets.astype(int)
            columns |= {f"set_{name}": set_flags[:, index].tolist() for index, name in enumerate(self.classes)}
        return columns

    def make_predict_output_columns(self, prediction: Prediction, shared_columns: Columns) -> Columns:
        columns: Columns = {
            "class": self.decode_labels(prediction.predicted),
            "probabilities": [dict(zip(self.classes, row, strict=True)) for row in prediction.probabilities.tolist()],
            **shared_columns,
        }
        if prediction.sets is not None:
            columns["set"] = [list(itertools.compress(self.classes, set_mask)) for set_mask in prediction.sets]
        return columns

    def get_cutoff_fields(self, prediction: Prediction) -> dict[str, Any]:
        if prediction.cutoff is None:
            return {}
        return {"cutoff": float(prediction.cutoff), "positive": self.classes[prediction.cutoff_class]}

    def get_metric_remarks(self) -> dict[str, str]:
        if self.positive:
            return super().get_metric_remarks() | {"sensitivity": f"for {self.positive}"}
        return super().get_metric_remarks() | dict.fromkeys(CLASS_RATE_METRICS, "mean over the classes")

    def _get_scoring_fields(self) -> dict[str, Any]:
        """Return the fields of `Rows` that decide which metrics apply, and to which class."""
        positive_index = list(self.classes).index(self.positive) if self.positive else 1
        return {"positive": positive_index, "symmetric": not self.positive, "ordered": self.ordered}
