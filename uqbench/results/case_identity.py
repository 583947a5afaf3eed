"""Find the columns that identify the case, patient, fold and split of each row in a table of predictions."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from uqbench.data.columns import (
    column_names,
    is_impersonal,
    is_person_column,
    make_ambiguous_column_error,
    resolve_requested_column,
    side_of,
)
from uqbench.data.columns import find_split_column as detect_split_column
from uqbench.data.columns import patient_column as find_patient_column
from uqbench.data.contract import side_named
from uqbench.data.identifiers import MIN_PATIENT_COUNT, normalize_ids
from uqbench.data.labels import is_missing, normalize_text
from uqbench.data.patients import find_patients_in_paths
from uqbench.io.column_table import INDEX_COLUMN, ColumnTable, factorize
from uqbench.io.table import column_name
from uqbench.results.label_matching import SIGNIFICANT_Z
from uqbench.results.output_names import format_flag, is_derived_name, list_label_names
from uqbench.results.output_values import ReadOptions
from uqbench.scoring.base_rows import factorize_groups
from uqbench.util.errors import UqbenchError

_FOLD_COLUMNS = ("fold", "kfold", "k_fold", "cv_fold", "fold_id", "fold_index", "resample")
_ROW_NUMBER_COLUMNS = (".row", "rowindex", "row_ids", "row_id")
_MODEL_COLUMNS = ("model", "model_name", "method", "member", "seed", "run", "epoch", "checkpoint", ".config")
_INDEX_COLUMN_PATTERN = re.compile(r"unnamed:_\d+(\.\d+)?|\.\.\.1|index|level_0")
_RESAMPLE_ID = re.compile(r"(fold|resample|bootstrap|repeat)\d+|train/test split", re.IGNORECASE)
_CALIBRATION_SPLIT = re.compile(r"cal|calib|calibration|conformalize", re.IGNORECASE)
_FILE_NAME = re.compile(r"\.[a-zA-Z]{3,5}$")
_MIN_UNIQUE_FRACTION = 0.9
_MAX_CHANCE_KAPPA = 0.1
_MAX_ROWS_PER_ID = 10
"""A few ids with more rows each are as likely to be sites or source files as patients."""


@dataclass(frozen=True)
class IdColumns:
    """The names of the columns that identify a row. Each is "" if the table has no such column.

    id: the column of case ids.
    name: the column of case ids, or else any other that names cases, such as one of paths.
    fold: the column of cross-validation folds.
    """

    id: str
    name: str
    fold: str


@dataclass(frozen=True)
class RowIdentity:
    """The identity of the rows at `indices`, sorted by id. The other fields are those of `Cases` and `Rows`."""

    indices: np.ndarray
    ids: list[str] | None
    patient_column: str
    patients: list[str]
    groups: np.ndarray
    fold_names: list[str]
    folds: np.ndarray | None


def find_split_column(table: ColumnTable, options: ReadOptions) -> str:
    """Return the column that assigns rows to the training, validation and test splits, or "" if there is none.

    It is found by its name or by its cells, as for the `table` dataset.
    """
    if options.split_column:
        return resolve_requested_column(options.split_column, list(table.titles), table.path)
    candidates = [name for name in column_names("split") if name in table.titles]
    if not options.is_stored:
        # A run's predictions.csv may have the split of its source data in a meta_ column, and all its rows are scored.
        label_columns = {*list_label_names(), column_name(options.label_column or "")}
        candidates += [
            name
            for name in table.titles
            if name not in label_columns and not name.startswith("meta_") and _has_split_name_in_first_row(table, name)
        ]
    return detect_split_column({name: table.get_texts(name) for name in candidates}, table.path, format_flag)


def _has_split_name_in_first_row(table: ColumnTable, column: str) -> bool:
    """Return whether the first cell of `column` is a spelling of train, val or test."""
    return side_named(table.cells[column][0]) is not None


def separate_training_rows(table: ColumnTable, split_column: str) -> tuple[ColumnTable, np.ndarray, ColumnTable | None]:
    """Return the test and validation rows of `table`, a mask of the validation rows among them, and any other rows."""
    if not split_column:
        return table, np.zeros(len(table.lines), bool), None
    texts, codes = table.factorize(split_column)
    first_indices = np.unique(codes, return_index=True)[1]
    split_names = [
        "val" if _CALIBRATION_SPLIT.fullmatch(text) else side_of(table.get_row(index), split_column)
        for text, index in zip(texts, first_indices.tolist(), strict=True)
    ]
    splits = np.array(split_names)[codes]
    held_out_mask = splits != "train"
    if not held_out_mask.any():
        raise UqbenchError(f"The column {split_column} of {table.path} has only training rows, and none to score.")
    if held_out_mask.all():
        return table, splits == "val", None
    return table.take(held_out_mask), splits[held_out_mask] == "val", table.take(~held_out_mask)


def find_id_columns(table: ColumnTable) -> IdColumns:
    """Return the columns of case ids, case names and folds."""
    # A column named fold may hold the split.
    fold_columns = [
        name for name in _FOLD_COLUMNS if name in table.titles and not _has_split_name_in_first_row(table, name)
    ]
    fold_column = next(iter(fold_columns), "")
    id_column = "id" if "id" in table.titles else ""
    if id_column and all(map(_RESAMPLE_ID.fullmatch, table.cells[id_column])):
        # In tidymodels, `id` is the resample.
        fold_column = fold_column or id_column
        id_column = ""
    elif not id_column and INDEX_COLUMN in table.titles and not table.is_numeric(INDEX_COLUMN):
        id_column = INDEX_COLUMN if all(table.cells[INDEX_COLUMN]) else ""
    name_columns = [id_column, *column_names("path"), *_ROW_NUMBER_COLUMNS]
    name_column = next((name for name in name_columns if name in table.titles), "")
    return IdColumns(id_column, name_column, fold_column)


class CaseIdentity:
    """Decides which rows of `table` share a patient. The `reserved` columns have other roles.

    An id that repeats within a split and fold names the patient. One that recurs only in other folds is one case,
    whose rows are resampled together. One that merely counts rows, and restarts, is neither.
    """

    def __init__(
        self,
        table: ColumnTable,
        columns: IdColumns,
        validation_mask: np.ndarray,
        labels: np.ndarray,
        options: ReadOptions,
        reserved: Collection[str],
    ) -> None:
        self.table = table
        self.columns = columns
        self.labels = labels
        self.is_stored = options.is_stored
        self.infers_from_paths = not options.needs_labels
        if options.patient_column:
            self.patient_column = resolve_requested_column(options.patient_column, list(table.titles), table.path)
        else:
            self.patient_column = self._find_patient_column(reserved)
        self.case_codes = None
        if columns.name and not self.is_stored:
            self.case_codes = self._encode_repeated_cases(validation_mask)
        is_declared = options.patient_column and self.patient_column in ("", columns.name)
        if self.case_codes is not None and not is_declared:
            self._set_patient_column_from_repeats(
                self.case_codes, validation_mask, may_replace=not options.patient_column
            )
        self.may_infer_patients = not self.patient_column and options.patient_column is None

    def read(self, indices: np.ndarray) -> RowIdentity:
        """Return the identity of the rows at `indices`."""
        ids = self._read_required_cells(self.columns.id, indices) if self.columns.id else None
        patient_column, patients = self._read_patients(indices, ids)
        order = np.arange(len(indices)) if ids is None else np.array(sorted(range(len(ids)), key=ids.__getitem__))
        fold_names: list[str] = []
        folds = None
        if self.columns.fold:
            fold_names, folds = _encode_folds(self._read_required_cells(self.columns.fold, indices[order]))
        sorted_indices = order.tolist()
        patients = [patients[index] for index in sorted_indices] if patients else []
        return RowIdentity(
            indices=indices[order],
            ids=None if ids is None else [ids[index] for index in sorted_indices],
            patient_column=patient_column,
            patients=patients,
            groups=factorize(patients)[1] if patients else np.arange(len(indices)),
            fold_names=fold_names,
            folds=folds,
        )

    def read_names(self, indices: np.ndarray) -> list[str]:
        """Return the name of each case at `indices`, if a column names cases."""
        if not self.columns.name:
            return []
        cells = zip(self.table.cells[self.columns.name][indices].tolist(), self.table.lines[indices], strict=True)
        return [name or f"no name, line {line}" for name, line in cells]

    def _read_required_cells(self, column: str, indices: np.ndarray) -> list[str]:
        cells = self.table.cells[column][indices]
        empty_indices = indices[cells == ""]
        if len(empty_indices):
            raise self.table.get_row(empty_indices.min()).error(f"{column} is empty")
        return cells.tolist()

    def _normalize_ids(self, cells: list[str], lines: np.ndarray) -> list[str]:
        """Return one spelling for each patient or case in `cells`, and a unique one for each missing cell."""
        texts = list(dict.fromkeys(cells))
        keys = [None if is_missing(text) else text for text in texts] if self.is_stored else normalize_ids(texts)
        key_by_text = {text: key.casefold() for text, key in zip(texts, keys, strict=True) if key}
        return [key_by_text.get(cell) or f"no patient, line {lines[index]}" for index, cell in enumerate(cells)]

    def _encode_ids(self, column: str) -> np.ndarray:
        return factorize(self._normalize_ids(self.table.get_texts(column), self.table.lines))[1]

    def _read_patients(self, indices: np.ndarray, ids: list[str] | None) -> tuple[str, list[str]]:
        """Return the column that identifies the patients, or "", and the patient of each row at `indices`."""
        lines = self.table.lines[indices]
        if column := self.patient_column:
            return column, self._normalize_ids(self.table.cells[column][indices].tolist(), lines)
        if not self.may_infer_patients:
            return "", []
        if not ids and self.columns.name and self.infers_from_paths:
            ids = self.read_names(indices)
        if ids:
            labels = list(map(tuple, self.labels[indices].reshape(len(indices), -1).tolist()))
            if patients := find_patients_in_ids(self.table.path, ids, labels):
                return self.columns.name, self._normalize_ids(patients, lines)
        if self.case_codes is not None and len(np.unique(self.case_codes[indices])) < len(indices):
            return self.columns.name, self._normalize_ids(self.table.cells[self.columns.name][indices].tolist(), lines)
        return "", []

    def _find_patient_column(self, reserved: Collection[str]) -> str:
        """Return the column of patients, or "", among those that hold no outputs or labels and are not `reserved`."""
        label_names = list_label_names()
        values = {
            name: self.table.get_texts(name)
            for name, title in self.table.titles.items()
            if name not in reserved
            and name not in label_names
            and not (is_derived_name(title) or is_impersonal(name) or _INDEX_COLUMN_PATTERN.fullmatch(name))
            and not name.startswith(("u_", "set_", "meta_", "call_", "refer_"))
        }
        labels = self.labels.tolist() if self.labels.ndim == 1 else list(map(bytes, self.labels))
        return find_patient_column(values, self.table.path, format_flag, labels)

    def _encode_repeated_cases(self, validation_mask: np.ndarray) -> np.ndarray | None:
        """Return an integer for each row's case name, or None if names are unique in each split or only count rows."""
        if not len(_find_repeats(self.table.factorize(self.columns.name)[1], validation_mask)):
            return None
        codes = self._encode_ids(self.columns.name)
        if not len(_find_repeats(codes, validation_mask)):  # Only missing names repeat.
            return None
        if not self.columns.id and _has_too_few_ids(codes):
            return None
        if self.table.is_numeric(self.columns.name):
            numbers = self.table.parse_numbers([self.columns.name])[:, 0]
            is_counter = ((np.diff(numbers) == 1) | (numbers[1:] == numbers.min())).all() and numbers[1] != numbers[0]
            if is_counter and not _has_consistent_labels(codes, self.labels):
                return None
        return codes

    def _set_patient_column_from_repeats(
        self, codes: np.ndarray, validation_mask: np.ndarray, *, may_replace: bool
    ) -> None:
        """Set `patient_column` to the name column if names repeat within a split and fold; raise for duplicate cases.

        `codes` has an integer for each row's name. If `may_replace`, they may replace a finer column of patients.
        """
        keys = [codes, validation_mask]
        if self.columns.fold:
            keys.append(_encode_folds(self.table.get_texts(self.columns.fold))[1])
        repeat_indices = _find_repeats(*keys)
        if not len(repeat_indices):
            return
        self._require_one_model(keys)
        if self.patient_column:
            patient_codes = self._encode_ids(self.patient_column)
            pair_count = len(np.unique(_combine_codes(codes, patient_codes)))
            if pair_count == patient_codes.max() + 1:
                # Each value of the other column, such as an exam, has one id.
                if may_replace and pair_count > codes.max() + 1 and not is_person_column(self.patient_column):
                    self.patient_column = self.columns.name
                return
            keys.append(patient_codes)
            repeat_indices = _find_repeats(*keys)
            ids_name_cases = 0 < len(repeat_indices) < (1 - _MIN_UNIQUE_FRACTION) * len(codes)
        elif _has_too_few_ids(codes):
            message_suffix = f"; or {format_flag('patient_column', 'none')} if no two rows share a patient"
            option = format_flag("patient_column", self.columns.name)
            raise make_ambiguous_column_error(
                self.table.path, "the patient", [self.columns.name], option, message_suffix
            )
        else:
            self.patient_column = self.columns.name
            ids_name_cases = codes.max() == 0
        if not (len(repeat_indices) and self.columns.id):
            return
        case_id = self.table.cells[self.columns.id][repeat_indices[0]]
        if ids_name_cases or _FILE_NAME.search(case_id):
            combined = _combine_codes(*keys)
            repeated_code = combined[repeat_indices[0]]
            repeated_lines = self.table.lines[combined == repeated_code]
            first_line, second_line = repeated_lines[:2]
            raise UqbenchError(
                f"{self.table.path}: lines {first_line} and {second_line} have the same id, {case_id!r}. Remove the "
                f"duplicate; or pass {format_flag('patient_column', self.columns.id)} if it names the patient."
            )

    def _require_one_model(self, keys: Sequence[np.ndarray]) -> None:
        """Raise an error if rows repeat in `keys` only because the table holds the outputs of several models."""
        for column in _MODEL_COLUMNS:
            if column in self.table.titles and not len(_find_repeats(*keys, self.table.factorize(column)[1])):
                raise UqbenchError(
                    f"{self.table.path} has a row for each {self.columns.name} and each {column}. Keep the rows of "
                    f"one {column}; or save them as an .npz with samples of the shape [{column}, case, class]."
                )


def _has_too_few_ids(codes: np.ndarray) -> bool:
    """Return whether `codes` has so few distinct values, each on so many rows, that they may not be patients."""
    id_count = int(codes.max()) + 1
    return id_count < MIN_PATIENT_COUNT and len(codes) > _MAX_ROWS_PER_ID * id_count


def _combine_codes(*keys: np.ndarray) -> np.ndarray:
    """Return one integer for each row, which is equal where all `keys` are."""
    combined = keys[0]
    for key in keys[1:]:
        combined = factorize_groups(combined * (int(key.max()) + 1) + key)
    return combined


def _find_repeats(*keys: np.ndarray) -> np.ndarray:
    """Return the indices of the rows that equal an earlier row in all `keys`."""
    if keys[0].max() + 1 == len(keys[0]):
        return np.empty(0, int)
    repeat_mask = np.ones(len(keys[0]), bool)
    repeat_mask[np.unique(_combine_codes(*keys), return_index=True)[1]] = False
    return np.flatnonzero(repeat_mask)


def _has_consistent_labels(codes: np.ndarray, labels: np.ndarray) -> bool:
    """Return whether rows with equal `codes` have equal `labels` always, or clearly more often than by chance."""
    label_codes = np.unique(labels.reshape(len(labels), -1), axis=0, return_inverse=True)[1].ravel()

    def count_pairs(values: np.ndarray) -> float:
        counts = np.bincount(values).astype(float)
        return float((counts * (counts - 1)).sum() / 2)

    chance_agreement = count_pairs(label_codes) / count_pairs(np.zeros_like(codes))
    agreement = count_pairs(_combine_codes(codes, label_codes)) / count_pairs(codes)
    min_kappa = max(_MAX_CHANCE_KAPPA, SIGNIFICANT_Z / np.sqrt(count_pairs(codes)))
    return agreement == 1 or agreement - chance_agreement > min_kappa * (1 - chance_agreement)


def find_patients_in_ids(path: object, ids: list[str], labels: Sequence[object]) -> list[str]:
    """Return each row's patient if `ids`, read as file paths, contain patient ids, and otherwise `[]`.

    `path` names the table in errors, and `labels` has each row's label.
    """
    paths = [name if _FILE_NAME.search(name) else f"{name}.png" for name in ids]
    directories = [name.split("/")[:-1] for name in paths]
    evidence = find_patients_in_paths(paths, labels, directories, strict=False)
    if not evidence:
        return []
    if not evidence.is_conclusive:
        raise UqbenchError(
            f"The ids of {path} may show their patients: {evidence.examples}. Add a column of patients; or pass "
            f"{format_flag('patient_column', 'none')} if no two rows share one."
        )
    return [patient or name for patient, name in zip(evidence.patients, ids, strict=True)]


def _encode_folds(cells: list[str]) -> tuple[list[str], np.ndarray]:
    """Return the folds' names, with "10" after "9" and "1.0" as "1", and the index of each cell's fold among them."""
    name_by_cell = {cell: normalize_text(cell) for cell in set(cells)}
    names = sorted(set(name_by_cell.values()), key=lambda name: (len(name), name))
    index_by_name = {name: index for index, name in enumerate(names)}
    return names, np.array([index_by_name[name_by_cell[cell]] for cell in cells])
