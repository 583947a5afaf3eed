"""A fold's directory: its metadata, a subdirectory for each trained network, and a file for each evaluation set."""

import contextlib
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

import numpy as np

from uqbench.io.archives import ZIP_ERRORS
from uqbench.targets.base import Subproblem, Target
from uqbench.task.base_prediction import BasePrediction
from uqbench.util import files
from uqbench.util.errors import UqbenchError

METADATA_FILE = "facts.json"
INT8_METADATA_FILE = "int8.json"
SITE_FLAG = "uses unlabelled site cases"
SPLIT_BATCHES_FLAG = "batches split for memory"
_CALIBRATION_DATA_FILE = "held-out.npz"
_TRUNCATED_STEM_LENGTH = 100
_MAX_STEM_LENGTH = 236
"""With its suffix and the affixes of a temporary path, such a file name has the 255 bytes that file systems allow."""


class CalibrationMetadata(TypedDict):
    """The fields of `CalibrationData` that are not arrays."""

    used_stop: bool
    fitted: Sequence[Mapping[str, Any]]


class FoldMetadata(TypedDict):
    """The content of a fold's facts.json.

    uncertainty: the name of the score that decides referral.
    diagnostics: the values that methods reported.
    traces: the Markov chains that methods recorded, by name.
    promise, promises: the fields of the fold's `Promise`, or of one for each finding.
    calibration: absent in format 1.
    """

    uncertainty: str
    device: str
    precision: str
    fit_seconds: float
    diagnostics: list[dict[str, Any]]
    notes: list[str]
    flags: list[str]
    traces: dict[str, list[list[float]]]
    promise: NotRequired[dict[str, Any] | None]
    promises: NotRequired[list[dict[str, Any]]]
    calibration: NotRequired[CalibrationMetadata]


class NetworkMetadata(TypedDict):
    """The content of a network's facts.json, with its `member` index and the content of its int8.json.

    history: the metrics of each epoch.
    pieces: the number of micro-batches in a batch, if batches were split to fit in memory.
    """

    member: int
    history: list[dict[str, Any]]
    parameters: int
    trainable_parameters: int
    flops: int
    pieces: NotRequired[int]
    int8: NotRequired[dict[str, float]]


@dataclass(frozen=True)
class LabelledPrediction:
    """One fold's prediction of one set, with its cases' ids, groups and labels. `seconds` is the sampling time."""

    prediction: BasePrediction
    ids: np.ndarray
    groups: np.ndarray
    labels: np.ndarray
    seconds: float = 0.0

    def write(self, path: Path) -> None:
        """Write all fields to the .npz file `path`."""
        save_prediction(
            path, self.prediction, ids=self.ids, groups=self.groups, labels=self.labels, seconds=self.seconds
        )


@dataclass(frozen=True)
class CalibrationData:
    """The uncalibrated prediction of the validation cases, to fit calibrators on. Field names are stored keys.

    is_stop: true for the stopping cases, and false for the calibration cases.
    used_stop: whether anything was tuned on the stopping cases.
    fitted: in a finished run, the values that each calibrator reported; with several findings, by finding.
    """

    prediction: BasePrediction
    labels: np.ndarray
    groups: np.ndarray
    is_stop: np.ndarray
    used_stop: bool
    fitted: Sequence[Mapping[str, Any]] = ()

    def write(self, path: Path) -> None:
        """Write the array fields to the .npz file `path`."""
        save_prediction(path, self.prediction, labels=self.labels, groups=self.groups, is_stop=self.is_stop)

    @classmethod
    def read(
        cls, path: Path, target: Target, used_stop: bool, fitted: Sequence[Mapping[str, Any]]
    ) -> "CalibrationData":
        """Return the data whose array fields `write` stored in `path`."""
        prediction, arrays = load_prediction(path, target, "labels", "groups", "is_stop")
        return cls(prediction, arrays["labels"], arrays["groups"], arrays["is_stop"], used_stop, fitted)

    def take(self, indices: np.ndarray, **changes: Any) -> "CalibrationData":
        """Return the cases at `indices`, with `changes` to the other fields."""
        arrays = {name: getattr(self, name)[indices] for name in ("labels", "groups", "is_stop")}
        return replace(self, prediction=self.prediction.take(indices), **arrays, **changes)

    def select(self, subproblem: Subproblem) -> "CalibrationData":
        """Return the prediction, labels and fitted values of `subproblem` alone."""
        return replace(
            self,
            prediction=subproblem.select_prediction(self.prediction),
            labels=subproblem.select_labels(self.labels),
            fitted=[subproblem.select_values(values) for values in self.fitted],
        )


@dataclass(frozen=True)
class FoldArtifacts:
    """The directory of one fitted fold. Its metadata are loaded, and its predictions are read on demand."""

    directory: Path
    metadata: FoldMetadata
    network_metadata: list[NetworkMetadata]
    target: Target

    def has_set(self, set_name: str) -> bool:
        """Return whether the fold has predicted the evaluation set `set_name`."""
        return get_set_path(self.directory, set_name).exists()

    def read_prediction(self, set_name: str) -> LabelledPrediction:
        """Read the fold's prediction of the evaluation set `set_name`."""
        with _convert_read_errors(self.directory):
            path = get_set_path(self.directory, set_name)
            prediction, arrays = load_prediction(path, self.target, "ids", "groups", "labels", "seconds")
            return LabelledPrediction(
                prediction, arrays["ids"], arrays["groups"], arrays["labels"], float(arrays["seconds"])
            )

    def read_calibration_data(self) -> CalibrationData:
        """Read the data on which the fold's calibrators were fitted."""
        with _convert_read_errors(self.directory):
            path = self.directory / _CALIBRATION_DATA_FILE
            return CalibrationData.read(path, self.target, **self.metadata["calibration"])


@dataclass(frozen=True)
class InMemoryFold(FoldArtifacts):
    """A fold that has no files and no networks, but only its `predictions` by set name."""

    predictions: Mapping[str, LabelledPrediction]

    @classmethod
    def create(
        cls, target: Target, uncertainty_name: str, predictions: Mapping[str, LabelledPrediction]
    ) -> "InMemoryFold":
        """Return a fold whose guarantees are those of its prediction of the set "validation"."""
        metadata = {"uncertainty": uncertainty_name, **serialize_guarantees(predictions["validation"].prediction)}
        return cls(Path(), cast(FoldMetadata, metadata), [], target, predictions)

    def has_set(self, set_name: str) -> bool:
        return set_name in self.predictions

    def read_prediction(self, set_name: str) -> LabelledPrediction:
        return self.predictions[set_name]


def serialize_guarantees(prediction: BasePrediction) -> dict[str, Any]:
    """Return the keys `promise` and `promises` of `FoldMetadata`."""
    return {
        "promise": None if prediction.promise is None else asdict(prediction.promise),
        "promises": list(map(asdict, prediction.promises)),
    }


def format_network_name(fold_index: int, member_index: int) -> str:
    """Return the name of a network in progress messages, counting from 1, such as "fold 1, member 2"."""
    member_suffix = f", member {member_index + 1}" if member_index else ""
    return f"fold {fold_index + 1}{member_suffix}"


def get_set_path(directory: Path, set_name: str) -> Path:
    """Return the path of the .npz file of the evaluation set `set_name` under `directory`."""
    stem = urllib.parse.quote(set_name, safe="")
    if len(stem) > _MAX_STEM_LENGTH:
        stem = f"{stem[:_TRUNCATED_STEM_LENGTH]}-{files.digest(set_name)}"
    return directory / "sets" / f"{stem}.npz"


def write_fit_artifacts(directory: Path, calibration_data: CalibrationData, metadata: Mapping[str, Any]) -> None:
    """Write the result of fitting a fold into `directory`. `metadata` is `FoldMetadata` without `calibration`."""
    calibration_data.write(directory / _CALIBRATION_DATA_FILE)
    calibration = CalibrationMetadata(used_stop=calibration_data.used_stop, fitted=calibration_data.fitted)
    files.write_json(directory / METADATA_FILE, {**metadata, "calibration": calibration})


def save_prediction(path: Path, prediction: BasePrediction, **extra_arrays: Any) -> None:
    """Write `prediction` and `extra_arrays` to the .npz file `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    arrays: dict[str, Any] = extra_arrays | prediction.to_arrays()
    np.savez(path, **arrays)


def load_prediction(path: Path, target: Target, *extra_names: str) -> tuple[Any, dict[str, np.ndarray]]:
    """Return the prediction in the .npz file `path`, and the arrays `extra_names` that are stored beside it."""
    with _convert_read_errors(path.parent), np.load(path, allow_pickle=False) as archive:
        arrays = dict(archive)
        extra_arrays = {name: arrays.pop(name) for name in extra_names}
        return target.prediction_class.from_arrays(arrays), extra_arrays


@contextlib.contextmanager
def _convert_read_errors(directory: Path) -> Iterator[None]:
    """Convert the errors that a corrupt file causes to a `UqbenchError` that names `directory`."""
    try:
        yield
    except (*ZIP_ERRORS, TypeError, KeyError) as error:
        raise UqbenchError(f"{directory} is damaged: {error}. Repeat the run's command to repair it.") from None


def _read_network_metadata(path: Path, member_index: int) -> NetworkMetadata:
    metadata = {"member": member_index, **files.read_json(path)}
    int8_path = path.with_name(INT8_METADATA_FILE)
    if int8_path.exists():
        metadata["int8"] = files.read_json(int8_path)
    return cast(NetworkMetadata, metadata)


def read_fold_artifacts(directory: Path, target: Target) -> FoldArtifacts:
    """Read the metadata of the fold in `directory`, and of its networks in order of member."""
    with _convert_read_errors(directory):
        path_by_member = {
            int(path.parent.name.removeprefix("member")): path for path in directory.glob(f"member*/{METADATA_FILE}")
        }
        network_metadata = [_read_network_metadata(path, index) for index, path in sorted(path_by_member.items())]
        return FoldArtifacts(directory, files.read_json(directory / METADATA_FILE), network_metadata, target)
