"""Evaluation sets: named cases, and which of them each fold predicts."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from uqbench.config import keys, user_code
from uqbench.config.run_config import ConfiguredComponent, RunConfig
from uqbench.data.audit.overlap import find_overlap
from uqbench.data.external_labels import encode_external_labels
from uqbench.data.split import Split
from uqbench.data.store import PreparedDataset
from uqbench.data.trained_split import check_shared_ids
from uqbench.scoring.base_rows import factorize_groups
from uqbench.util import files
from uqbench.util.errors import UqbenchError, unknown

InternalSetName = Literal["validation", "test", "ambiguous"]
INTERNAL_SET_NAMES: tuple[InternalSetName, ...] = ("validation", "test", "ambiguous")
# The names of the summaries: of all shifts, of all values that are held out in turn, and of every set.
SHIFT_SUMMARY_NAME = "shift"
HELD_OUT_SUMMARY_NAME = "held-out"
MIXTURE_SUMMARY_NAME = "mixture"
MAX_OOD_CASES = 2000
_MAX_OOD_DUPLICATE_FRACTION = 0.5
_MAX_NAME_LENGTH = 60
_MODALITY_BY_DICOM_CODE = {
    "CT": "ct",
    "MR": "mr",
    "CR": "xray",
    "DX": "xray",
    "MG": "xray",
    "US": "ultrasound",
    "SM": "histology",
}


@dataclass(frozen=True, eq=False)
class EvaluationSet:
    """Named cases that a run's folds predict.

    fold_rows: for each fold, the rows of `data` that it predicts.
    labels: the labels of all rows of `data`, encoded by the run's target.
    unit_ids: for each row of `data`, the first of the rows that the bootstrap resamples together with it.
    shift: a corruption of the images, and its strength.
    notes: sentences to publish with the set's scores.
    needs_filters: whether the run's image transforms have yet to be applied to `data`.
    """

    name: str
    kind: InternalSetName | Literal["shift", "external", "ood"]
    data: PreparedDataset
    fold_rows: Sequence[np.ndarray]
    labels: np.ndarray
    unit_ids: np.ndarray
    shift: tuple[ConfiguredComponent, float] | None = None
    notes: Sequence[str] = ()
    needs_filters: bool = False

    @functools.cached_property
    def shift_key(self) -> str | None:
        """The cache key of the shift, if there is one."""
        return keys.make_shift_key(*self.shift) if self.shift else None

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of the cases and the shift. Results on a set are ranked together only if it is equal."""
        all_rows = np.concatenate(list(self.fold_rows))
        case_identity = [
            list(map(len, self.fold_rows)),
            all_rows.tolist(),
            self.labels[all_rows].tolist(),
            factorize_groups(self.unit_ids[all_rows]).tolist(),
        ]
        shift_identity = None
        if self.shift:
            shift, strength = self.shift
            shift_identity = [shift.name, strength, repr(shift.options)]
            if not shift.plugin.is_bundled:
                shift_identity.append(user_code.digest_declaration(shift.plugin, shift.spec).identity)
        return files.digest(self.kind, self.data.fingerprint, case_identity, shift_identity)

    @property
    def cache_key_inputs(self) -> object:
        """JSON values that determine the inputs that the folds receive for this set, and the files that they store."""
        return [self.fingerprint, self.data.input_digest, self.shift_key]


def build_split_set(data: PreparedDataset, split: Split, split_name: InternalSetName) -> EvaluationSet:
    """Return each fold's validation, test or ambiguous cases as an evaluation set."""
    fold_rows = [getattr(fold, split_name) for fold in split.folds]
    return EvaluationSet(split_name, split_name, data, fold_rows, data.labels, split.unit_ids)


def build_held_out_sets(data: PreparedDataset, split: Split) -> list[EvaluationSet]:
    """Return an external set of the labelled cases of each value that `--hold-out` named."""
    held_out_sets = []
    for name, fold_rows in split.held_out_rows.items():
        labelled_rows = [rows[data.labelled_mask[rows]] for rows in fold_rows]
        held_out_sets.append(EvaluationSet(name, "external", data, labelled_rows, data.labels, split.unit_ids))
    return held_out_sets


def build_shifted_sets(test_set: EvaluationSet, plan: RunConfig) -> list[EvaluationSet]:
    """Return `test_set` under each strength of the requested shifts, or else of all shifts that suit its images."""
    shift_by_name = {shift.name: shift for shift in plan.shifts}
    requested_names = plan.sets.shifts
    if unknown_names := [name for name in requested_names if name not in shift_by_name]:
        raise unknown("shift", unknown_names[0], shift_by_name)
    geometry = test_set.data.geometry.name
    supported_shifts = {name: shift for name, shift in shift_by_name.items() if geometry in shift.spec.geometries}
    if unsupported_names := [name for name in requested_names if name not in supported_shifts]:
        raise UqbenchError(f"The shift {unsupported_names[0]} does not support {geometry}s.")
    modality = plan.sets.modality or infer_modality(plan, test_set.data)
    default_names = [
        name
        for name, shift in supported_shifts.items()
        if not shift.spec.modalities or modality in shift.spec.modalities
    ]
    return [
        dataclasses.replace(
            test_set, name=f"{name}-{strength:g}", kind="shift", shift=(supported_shifts[name], strength)
        )
        for name in dict.fromkeys(requested_names or default_names)
        for strength in supported_shifts[name].spec.strengths
    ]


def infer_modality(plan: RunConfig, data: PreparedDataset) -> str | None:
    """Return the modality that the dataset of `plan` declares, or that all DICOM headers of `data` state, or None."""
    if plan.data.spec.modality:
        return str(plan.data.spec.modality)
    modalities = {_MODALITY_BY_DICOM_CODE.get(str(meta.get("modality", "")).upper()) for meta in data.columns["meta"]}
    return modalities.pop() if len(modalities) == 1 else None


def build_external_set(
    name: str,
    other_data: PreparedDataset,
    run_data: PreparedDataset,
    used_rows: np.ndarray,
    fold_count: int,
    *,
    shared_ids: str,
) -> EvaluationSet:
    """Return a set in which every fold predicts all labelled cases of `other_data`.

    Patients who share an id or an image with the `used_rows` of `run_data` are excluded. `shared_ids` is the setting
    that says whether equal patient ids in the two datasets are the same patient.
    """
    labels, label_notes = encode_external_labels(run_data.traits.target, other_data, name)
    labelled_mask = run_data.traits.target.compute_labelled_mask(labels)
    overlap = find_overlap(run_data, used_rows, other_data, np.arange(len(labels)))
    unit_ids = overlap.unit_ids
    shared_id_mask = np.isin(unit_ids, unit_ids[overlap.patient_mask & (shared_ids != "different")])
    shared_image_mask = np.isin(unit_ids, unit_ids[overlap.image_mask])
    rows = np.flatnonzero(labelled_mask & ~shared_id_mask & ~shared_image_mask)
    labelled_count = labelled_mask.sum()
    check_shared_ids(int((shared_id_mask & ~shared_image_mask & labelled_mask).sum()), labelled_count, name, shared_ids)
    if not len(rows):
        raise UqbenchError(f"{name} would be empty: all its cases share a patient or an image with the run's own data.")
    notes = []
    if excluded_count := labelled_count - len(rows):
        notes.append(
            f"{excluded_count} cases of {name} were left out: they share a patient or an image with the run's data."
        )
    notes += label_notes
    notes += [f"{name}: {note}" for note in other_data.summarise()["notes"]]
    return EvaluationSet(
        name, "external", other_data, [rows] * fold_count, labels, unit_ids, notes=notes, needs_filters=True
    )


def build_ood_set(
    name: str, other_data: PreparedDataset, run_data: PreparedDataset, used_rows: np.ndarray, fold_count: int
) -> EvaluationSet:
    """Return a set of up to `MAX_OOD_CASES` cases of `other_data`, partitioned among the folds.

    Duplicates of the images in the `used_rows` of `run_data` are excluded.
    """
    case_count = len(other_data.images)
    sampled_rows = np.sort(np.random.default_rng(0).permutation(case_count)[:MAX_OOD_CASES])
    overlap = find_overlap(run_data, used_rows, other_data, sampled_rows)
    if overlap.image_mask.mean() > _MAX_OOD_DUPLICATE_FRACTION:
        raise UqbenchError(f"Most images of {name} are in the run's own dataset, so it is not out of distribution.")
    rows = sampled_rows[~overlap.image_mask]
    unit_ids = np.arange(case_count)
    unit_ids[sampled_rows] = sampled_rows[overlap.unit_ids]
    notes = []
    if duplicate_count := len(sampled_rows) - len(rows):
        notes.append(f"{duplicate_count} images of {name} were left out as duplicates of the run's images.")
    fold_rows = [rows[fold_index::fold_count] for fold_index in range(fold_count)]
    labels = run_data.traits.target.encode_labels([None] * case_count)
    return EvaluationSet(name, "ood", other_data, fold_rows, labels, unit_ids, notes=notes, needs_filters=True)


def validate_set_names(names: Iterable[str]) -> None:
    """Raise `UqbenchError` if one of the `names` of sets is reserved, repeated (ignoring case), empty or too long."""
    used_names = {*INTERNAL_SET_NAMES, SHIFT_SUMMARY_NAME, HELD_OUT_SUMMARY_NAME, MIXTURE_SUMMARY_NAME}
    for name in names:
        if name.casefold() in used_names:
            raise UqbenchError(f"The name {name!r} of an evaluation set is taken.")
        if not 0 < len(name) <= _MAX_NAME_LENGTH:
            raise UqbenchError(f"The name {name!r} of an evaluation set must have 1 to {_MAX_NAME_LENGTH} characters.")
        used_names.add(name.casefold())
