"""The interface of a target. The rest of the core handles labels, predictions and scores only through it."""

import abc
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np

from uqbench.scoring import scorecard
from uqbench.scoring.base_rows import BaseRows
from uqbench.scoring.bootstrap import Estimate
from uqbench.scoring.guarantees import Outcome
from uqbench.task.base_prediction import BasePrediction, OperatingPoint, Promise
from uqbench.util.errors import UqbenchError

Columns = dict[str, list[Any]]
"""A table, as the values of each column by its name."""
RecordFields = dict[str, Any]
"""Some fields of a record's struct, by name."""
SubproblemEstimates = Mapping[str, Mapping[str, Estimate]]
"""For each subproblem's name, the estimate of each metric."""

_TARGET_CLASSES: dict[str, type["Target"]] = {}


class LabelledCase(Protocol):
    """The fields of `uqbench.data.Case` that a target validates."""

    @property
    def id(self) -> str: ...

    @property
    def label(self) -> str | None: ...

    @property
    def split(self) -> str | None: ...

    @property
    def votes(self) -> Sequence[float] | None: ...


@dataclass(frozen=True)
class DecisionRules:
    """The thresholds, guarantees and cutoffs fitted on validation cases. Each has one item per fold, or is empty.

    thresholds: the uncertainty above which a case is referred.
    guarantees: the guarantee of each subproblem.
    cutoffs: `BasePrediction.cutoff`.
    operating_point: `BasePrediction.operating_point`, which all folds share.
    """

    thresholds: Sequence[Any] = ()
    guarantees: Sequence[Sequence[Promise]] = ()
    cutoffs: Sequence[Any] = ()
    operating_point: OperatingPoint | None = None


@dataclass(frozen=True)
class Subproblem:
    """A part of a target that is calibrated and scored on its own. This class is the whole target."""

    name: str = ""
    has_decision_rule: ClassVar[bool] = False
    """Whether `fit_decision_rule` uses validation cases."""

    def get_trait_overrides(self) -> dict[str, Any]:
        """Return the fields of `Traits` that differ for a dataset that is labelled for this subproblem alone."""
        return {}

    def select_labels(self, labels: np.ndarray) -> np.ndarray:
        return labels

    def select_prediction(self, prediction: Any) -> Any:
        return prediction

    def select_values(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return this subproblem's part of a mapping from `Target.merge_values`."""
        return values

    def fit_decision_rule(self, prediction: Any, labels: np.ndarray) -> Callable[[Any], Any]:
        """Return a function that adds a rule, fitted to these validation cases, to a prediction."""
        return lambda prediction: prediction


class Target[PredictionT: BasePrediction, RowsT: BaseRows](abc.ABC):
    """How one kind of label is encoded, learnt, predicted, scored and tabulated. It never imports torch.

    A subclass is a frozen dataclass whose fields are JSON values: runs store it by `name` and fields.
    """

    name: ClassVar[str]
    """Its name in a declaration's `targets`, and in stored files."""
    prediction_class: ClassVar[type[Any]]
    default_metric: ClassVar[str]
    """The metric that ranks a leaderboard."""
    main_metrics: ClassVar[Sequence[str]]
    """The columns of a leaderboard. The first four lead a run's summary."""
    secondary_metrics: ClassVar[Sequence[str]] = ()
    """The other metrics of a run's summary in the terminal."""
    averaging_scope: ClassVar[str] = ""
    """The plural noun for what the metrics are averaged over, if there are several subproblems."""
    risk_title: ClassVar[str] = "Mean error"
    """The display name of the mean of `BaseRows.risk`."""
    has_decisions: ClassVar[bool] = False
    """Whether the folds can disagree on a case. `compute_agreement_mask` then says where they do."""
    class_noun: ClassVar[str] = "class"
    classes: Sequence[str] = ()
    """The names that a dataset's summary counts cases by."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" in vars(cls):
            _TARGET_CLASSES[cls.name] = cls

    @property
    def summary_metrics(self) -> Sequence[str]:
        """The metrics of a table with few columns: for a paper, a notebook or subgroups."""
        return self.main_metrics

    @property
    def set_metrics(self) -> Sequence[str]:
        """The metrics of a table of evaluation sets."""
        return self.main_metrics

    # Storage

    def serialize(self) -> dict[str, Any]:
        """Return the JSON value that `deserialize_target` reads."""
        return {"name": self.name, "fields": dataclasses.asdict(self)}  # type: ignore[call-overload]

    def to_record_fields(self) -> RecordFields:
        """Return the fields of `record.DatasetSummary` from which `restore_target` rebuilds this target."""
        return {"target": self.serialize()}

    # Labels

    @abc.abstractmethod
    def encode_labels(self, labels: Iterable[str | None]) -> np.ndarray:
        """Return an array `[cases, ...]` of the `Case.label` texts. None is a missing label."""

    @abc.abstractmethod
    def decode_labels(self, encoded: np.ndarray) -> list[str | None]:
        """Return the texts that `encode_labels` maps to `encoded`."""

    @abc.abstractmethod
    def compute_labelled_mask(self, encoded: np.ndarray) -> np.ndarray:
        """Return a mask of the cases whose label is known, at least in part."""

    def compute_class_mask(self, encoded: np.ndarray) -> np.ndarray:
        """Return a mask `[cases, classes]` of the classes that each case has."""
        return np.zeros((len(encoded), len(self.classes)), bool)

    def compute_known_mask(self, encoded: np.ndarray) -> np.ndarray:
        """Return a mask `[cases, classes]` that is true where the case is labelled for that class."""
        return self.compute_labelled_mask(encoded)[:, None].repeat(len(self.classes), 1)

    def compute_strata(self, encoded: np.ndarray) -> list[list[int]]:
        """Return each case's stratum indices, from 0. A split distributes each stratum evenly."""
        return [[0] for _ in encoded]

    def get_default_positive(self) -> str | None:
        """Return the class that sensitivity refers to, unless the dataset is symmetric."""
        return None

    def validate_cases(self, dataset_name: str, cases: Sequence[LabelledCase]) -> None:
        """Raise `UqbenchError` if the label or the votes of a case are invalid."""
        for case in cases:
            if case.votes is not None:
                raise UqbenchError(f"{dataset_name}: {case.id} has votes, which are for cases with one label.")

    # Training and prediction

    @property
    @abc.abstractmethod
    def output_shape(self) -> tuple[int, ...]:
        """The shape of a network's outputs for one case. The head returns them flattened."""

    @abc.abstractmethod
    def compute_loss(self, outputs: Any, labels: Any) -> Any:
        """Return a tensor of each case's loss, for methods that define none."""

    @abc.abstractmethod
    def make_prediction(self, outputs: np.ndarray) -> PredictionT:
        """Return the prediction for a head's `outputs`, which are `[cases, outputs]`."""

    def make_empty_prediction(self) -> PredictionT:
        return self.make_prediction(np.empty((0, *self.output_shape)))

    def validate_prediction(self, prediction: PredictionT, method_name: str, case_count: int) -> PredictionT:
        """Raise `UqbenchError` if a method's `prediction` is invalid, and otherwise return it in its standard form."""
        return prediction.validate_arrays(method_name, case_count)

    def list_subproblems(self) -> list[Subproblem]:
        return [Subproblem()]

    def merge_predictions(self, predictions: Mapping[str, PredictionT]) -> PredictionT:
        """Return one prediction from that of each subproblem, by name."""
        return predictions[""]

    def merge_values(self, values: Mapping[str, Any]) -> Any:
        """Return one JSON value from that of each subproblem, by name."""
        return values[""]

    # Scoring

    @abc.abstractmethod
    def make_rows(self, **arrays: Any) -> RowsT:
        """Return the scored cases.

        `arrays` are `labels`, `uncertainty`, `groups`, `referred`, `folds`, and those of the predictions'
        `to_row_arrays`.
        """

    def summarise_rows(
        self, rows: RowsT, estimates: SubproblemEstimates, scores: Mapping[str, np.ndarray], rules: DecisionRules
    ) -> RecordFields:
        """Return the target's own fields of `Record`. A target other than classification has only `summary`.

        scores: each uncertainty score of the rows, by name.
        """
        return {}

    def summarise_folds(self, fold_rows: Sequence[RowsT], rules: DecisionRules) -> list[RecordFields]:
        """Return the fields of each fold's `record.FoldScores`."""
        folds = [scorecard.summarise_main_metrics(rows) for rows in fold_rows]
        for fold, threshold in zip(folds, rules.thresholds, strict=False):
            fold["threshold"] = threshold
        return folds

    def summarise_set(self, rows: RowsT, estimates: SubproblemEstimates) -> RecordFields:
        """Return the target's own fields of the `record.SetScores` of an external set."""
        return {}

    def score_by_group(self, rows: RowsT, groups: np.ndarray) -> RecordFields | None:
        """Return the fields of `Record.by_group`, or None if no two rows of a group can be merged."""
        return None

    def evaluate_guarantee(
        self, guarantees: Sequence[Sequence[Promise]], parts: Sequence[RowsT], replicate_count: int
    ) -> Outcome | None:
        """Return the outcome of each fold's `guarantees` on a labelled set, as the mean over its `parts`."""
        return None

    def make_mixture_rows(
        self, parts: Sequence[tuple[RowsT, np.ndarray]], groups: np.ndarray, folds: np.ndarray | None
    ) -> RowsT | None:
        """Return one set of rows in which unlabelled cases count as errors, or None if that is undefined.

        parts: the rows of the test set and of the other sets, each with the indices to take.
        """
        return None

    # Tables and text

    @abc.abstractmethod
    def make_columns(self, rows: RowsT, folds: np.ndarray | None, scores: Mapping[str, np.ndarray]) -> Columns:
        """Return the columns of predictions.csv, less the ids, groups and metadata."""

    def make_predict_output_columns(self, prediction: PredictionT, shared_columns: Columns) -> Columns:
        """Return the values that `predict` returns for each case, including `shared_columns`."""
        return {name: array.tolist() for name, array in prediction.to_row_arrays().items()} | shared_columns

    def get_cutoff_fields(self, prediction: PredictionT) -> dict[str, Any]:
        """Return the keys of the result of `predict` that give the cutoff of `prediction`, if it has one."""
        return {}

    def compute_agreement_mask(self, predictions: Sequence[PredictionT]) -> np.ndarray:
        """Return a mask of where the folds' `predictions` lead to the same decision."""
        return np.ones(predictions[0].n_cases, bool)

    def to_json_value(self, values: np.ndarray) -> Any:
        """Return one case's value, or its value for each subproblem, as JSON."""
        return values.tolist()

    def get_metric_remarks(self) -> dict[str, str]:
        """Return the remark that a run's summary prints beside each metric that needs one."""
        return {}

    def describe_referral_rule(self, score_name: str, threshold: Any, *, has_several_folds: bool) -> str:
        """Return a sentence with the referral rule of `predict`. `threshold` is None without validation cases."""
        if threshold is None:
            return "The run had no validation cases, so it has no rule for referral."
        disagreement = ", or if the folds disagree" if has_several_folds and self.has_decisions else ""
        return f"A case is referred if its {score_name} is above {threshold:.3f}{disagreement}."


def deserialize_target(stored: Mapping[str, Any]) -> Target:
    """Return the target whose `serialize` returned `stored`. The module that defines its class must be imported."""
    if stored["name"] not in _TARGET_CLASSES:
        raise UqbenchError(
            f"The target {stored['name']!r} is unknown. Install the plugin that defines it, or pass it with --plugin."
        )
    return _TARGET_CLASSES[stored["name"]](**stored["fields"])


def make_uncertainty_columns(rows: BaseRows, folds: np.ndarray | None, scores: Mapping[str, np.ndarray]) -> Columns:
    """Return the columns of predictions.csv that any target with one uncertainty for each case has."""
    columns = {"uncertainty": rows.uncertainty.tolist()}
    if folds is not None:
        columns["fold"] = folds.tolist()
    if rows.referred is not None:
        columns["refer"] = rows.referred.astype(int).tolist()
    return columns | {f"u_{name}": score.tolist() for name, score in scores.items()}
