"""Convert the contents of files in earlier formats to the current one. The files themselves are never modified."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from uqbench.config import options
from uqbench.data.audit.checks import redact_column_name
from uqbench.io.table import read_table
from uqbench.results import fold_artifacts
from uqbench.scoring.base_rows import factorize_groups
from uqbench.task.prediction import Prediction
from uqbench.util import files

Json = dict[str, Any]
_FORMAT_1_IMPLIED_SETTINGS = {"train.average": 0.0, "train.soft_labels": "none"}
_FORMAT_1_PRIVATE_KEYS = {
    "data.patient_pattern",
    *(f"data.{role}_column" for role in ("path", "label", "patient", "split")),
}


def migrate_record_from_1(record: Json) -> Json:
    """Return a format 1 record as format 2.

    Format 1 had protocol 1, no digest of an entry's code, and private text in its settings and notes.
    """
    provenance = record["provenance"]
    has_settings = bool(record["settings"])  # External predictions have none.
    plugin_digests = sorted({plugin["code"] for plugin in provenance["plugins"].values()})
    return record | {
        "format": 2,
        "protocol": 1,
        "code": files.digest(provenance["uqbench"]["code"], plugin_digests)[:8] if has_settings else "",
        "settings": _mask_private_settings(_FORMAT_1_IMPLIED_SETTINGS | record["settings"]) if has_settings else {},
        "changed": _mask_private_settings(record["changed"]),
        "notes": list(map(redact_column_name, record["notes"])),
    }


def increment_format(record: Json) -> Json:
    """Return a record of format 2 or 3 in the next format, which only adds optional fields."""
    return record | {"format": record["format"] + 1}


RECORD_MIGRATIONS: dict[int, Callable[[Json], Json]] = {
    1: migrate_record_from_1,
    2: increment_format,
    3: increment_format,
}
"""For each earlier format, the function that migrates a record to the next one."""


@dataclass(frozen=True)
class Format1FoldArtifacts(fold_artifacts.FoldArtifacts):
    """A fold in format 1, which has one prediction for all its stopping, calibration, test and ambiguous cases.

    The cases are in the order of split.csv. Sets that `evaluate` added later are in the current format.
    """

    def _read_splits(self, *split_names: str) -> tuple[Prediction, dict[str, list[str]]]:
        """Return the prediction of the cases in `split_names`, and their columns of split.csv."""
        rows = [
            row.cells
            for row in read_table(self.directory.with_name("split.csv"), ["id", "fold", "side"])
            if f"fold{row.text('fold')}" == self.directory.name and row.text("side") != "train"
        ]
        indices = np.flatnonzero([row["side"] in split_names for row in rows])
        prediction, _ = fold_artifacts.load_prediction(self.directory / "prediction.npz", self.target)
        columns = {name: [rows[index].get(name, "") for index in indices] for name in ("id", "group", "label", "side")}
        return prediction.take(indices), columns

    def has_set(self, set_name: str) -> bool:
        return set_name in ("validation", "test") or super().has_set(set_name)

    def read_prediction(self, set_name: str) -> fold_artifacts.LabelledPrediction:
        if super().has_set(set_name):
            return super().read_prediction(set_name)
        split_names = ("stop", "calibration") if set_name == "validation" else (set_name,)
        prediction, columns = self._read_splits(*split_names)
        labels = self.target.encode_labels(columns["label"])
        return fold_artifacts.LabelledPrediction(
            prediction, np.array(columns["id"]), np.array(columns["group"]), labels
        )

    def read_calibration_data(self) -> fold_artifacts.CalibrationData:
        """Rebuild the calibration data from the stored prediction.

        In format 1 a single calibrator never used the stopping cases, and all calibrators reported their values in one
        entry. The protocol is added to those values, for a calibrator whose rule has changed since.
        """
        prediction, columns = self._read_splits("stop", "calibration")
        fitted_values = [values | {"protocol": 1} for values in self.metadata["diagnostics"][-1:]]
        return fold_artifacts.CalibrationData(
            prediction=Prediction(prediction.log_probabilities, prediction.scores),
            labels=self.target.encode_labels(columns["label"]),
            groups=factorize_groups(columns["group"]),
            is_stop=np.array(columns["side"]) == "stop",
            used_stop=True,
            fitted=fitted_values * 2,
        )


def migrate_local_metadata_from_1(metadata: Json, unmigrated_record: Json) -> Json:
    """Return the `metadata` of a format 1 local.json with the keys of the current format.

    Format 1 trained on bilinear resampling, and stretched and windowed each of the user's files separately.
    """
    settings = unmigrated_record["settings"]
    implied_settings = {"data.fit": "stretch", "data.window": "file"} if "data.patient_pattern" in settings else {}
    for key in ("data.patient_column", "data.split_column"):
        if settings.get(key, "") is None:
            implied_settings[key] = "auto"
    private_settings = implied_settings | _select_private_settings(settings)
    return metadata | {"private": private_settings, "resampling": "bilinear", "format": 1}


def _select_private_settings(settings: Json) -> Json:
    return {key: value for key, value in settings.items() if key in _FORMAT_1_PRIVATE_KEYS and value}


def _mask_private_settings(settings: Json) -> Json:
    private_settings = _select_private_settings(settings)
    return settings | {key: options.mask_private_value(value) for key, value in private_settings.items()}
