"""Select the validation rows of a table of predictions that may be used to fit a method for its test rows."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from uqbench.results.case_identity import find_patients_in_ids
from uqbench.results.case_table import TableCases
from uqbench.results.training_overlap import get_name_key
from uqbench.util.errors import UqbenchError

_MIN_DISTINCT_FRACTION = 0.9
_MIN_DUPLICATE_ROWS = 20
_MIN_MATCH_Z_SCORE = 4
_MIN_MATCH_RATIO = 3
"""Matching rows are duplicates only if their count exceeds this multiple of the count expected by chance."""


@dataclass(frozen=True)
class FoldRows:
    """The indices of one fold's test rows, and of the validation rows that share no case or patient with them."""

    test: np.ndarray
    validation: np.ndarray
    excluded_count: int


def match_folds(test: TableCases, validation: TableCases, path: Path) -> list[FoldRows]:
    """Return the rows of each test fold of the table at `path`. Its validation fold is the one of the same name."""
    if set(test.fold_names) != set(validation.fold_names):
        raise UqbenchError(
            f"{path} has test rows in the folds {', '.join(test.fold_names)} and validation rows in the folds "
            f"{', '.join(validation.fold_names)}. Each fold needs both, under the same name."
        )
    overlap_finder = _OverlapFinder(test, validation, path)
    test_folds = test.get_fold_indices()
    fold_rows = []
    for fold_index in range(test_folds.max() + 1):
        test_indices = np.flatnonzero(test_folds == fold_index)
        # Without a fold column, one model predicted all rows, even if a leaderboard supplies folds for ranking.
        scored_indices = np.arange(len(test_folds))
        candidate_indices = np.arange(len(validation.rows.labels))
        if test.fold_names:
            scored_indices = test_indices
            candidate_indices = candidate_indices[
                validation.folds == validation.fold_names.index(test.fold_names[fold_index])
            ]
        shared_mask = overlap_finder.find_shared(scored_indices, candidate_indices)
        fold_rows.append(FoldRows(test_indices, candidate_indices[~shared_mask], int(shared_mask.sum())))
    return fold_rows


def describe_exclusions(fold_rows: list[FoldRows], *, has_fold_column: bool) -> list[str]:
    """Return a note on the validation rows that were excluded, if there are any."""
    counts = [fold.excluded_count for fold in fold_rows]
    count = sum(counts) if has_fold_column else counts[0]
    if not count:
        return []
    return [f"{count} validation rows were left out: their cases or patients have test rows too."]


class _SplitArrays(NamedTuple):
    """One array for the test rows, and one for the validation rows."""

    test: np.ndarray
    validation: np.ndarray

    def take(self, test_indices: np.ndarray, validation_indices: np.ndarray) -> "_SplitArrays":
        return _SplitArrays(self.test[test_indices], self.validation[validation_indices])

    def find_shared(self) -> np.ndarray:
        """Return a mask of the validation values that are also test values."""
        return np.isin(self.validation, self.test)


class _OverlapFinder:
    """Finds the validation rows that share a case or patient with a test row. `path` names the table in errors."""

    def __init__(self, test: TableCases, validation: TableCases, path: Path) -> None:
        self.probabilities = _SplitArrays(
            *(cases.rows.probabilities.reshape(len(cases.rows.labels), -1) for cases in (test, validation))
        )
        self.names = _normalise_names(test.names, validation.names) if test.names else None
        self.has_patient_column = bool(test.patients) and not test.may_infer_patients
        self.patients = _normalise_names(test.patients, validation.patients) if self.has_patient_column else None
        if test.may_infer_patients and test.ids and validation.ids:
            # A patient with one row in each split repeats only in both splits together.
            labels = [tuple(np.ravel(label)) for cases in (test, validation) for label in cases.rows.labels]
            if patients := find_patients_in_ids(path, test.ids + validation.ids, labels):
                self.patients = _normalise_names(patients[: len(test.ids)], patients[len(test.ids) :])
            elif test.patients and validation.patients:
                self.patients = _normalise_names(test.patients, validation.patients)

    def find_shared(self, test_indices: np.ndarray, validation_indices: np.ndarray) -> np.ndarray:
        """Return a mask of the rows at `validation_indices` that share a case or patient with one at `test_indices`."""
        output_codes = _factorize_rows(*self.probabilities.take(test_indices, validation_indices))
        if not (self.patients or self.names):
            return _find_duplicates(*output_codes)
        shared_mask = np.zeros(len(validation_indices), bool)
        if self.patients:
            shared_mask |= self.patients.take(test_indices, validation_indices).find_shared()
        if self.names:
            names = self.names.take(test_indices, validation_indices)
            if self.has_patient_column:
                # Ids may restart in each split. With another patient and other outputs, it is another case.
                shared_mask |= _find_named_duplicates(*names, *output_codes)
            else:
                shared_mask |= names.find_shared()
        return shared_mask


@functools.lru_cache(maxsize=1 << 16)
def _normalise_name(name: str) -> str:
    return re.sub(r"(?<!\d)0+(?=\d)", "", get_name_key(name))


def _normalise_names(test_names: list[str], validation_names: list[str]) -> _SplitArrays:
    """Return the names without differences of letter case, spacing or leading zeros."""
    return _SplitArrays(*(np.array(list(map(_normalise_name, names))) for names in (test_names, validation_names)))


def _factorize_rows(test_values: np.ndarray, validation_values: np.ndarray) -> _SplitArrays:
    """Return an integer for each row of both arrays, which is equal for equal rows."""
    rows = np.ascontiguousarray(np.concatenate([test_values, validation_values]))
    codes = np.unique(rows.view(f"V{rows.strides[0]}").ravel(), return_inverse=True)[1]
    return _SplitArrays(*np.split(codes, [len(test_values)]))


def _find_named_duplicates(
    test_names: np.ndarray, validation_names: np.ndarray, test_codes: np.ndarray, validation_codes: np.ndarray
) -> np.ndarray:
    """Return a mask of the validation rows with a test row's name and outputs, unless rounding explains their count."""
    tested_cases = set(zip(test_names.tolist(), test_codes.tolist(), strict=True))
    cases = zip(validation_names.tolist(), validation_codes.tolist(), strict=True)
    match_mask = np.array([case in tested_cases for case in cases], bool)
    counts = np.bincount(test_codes)
    collision_probability = (counts * (counts - 1)).sum() / max(1, len(test_codes) * (len(test_codes) - 1))
    expected_count = collision_probability * np.isin(validation_names, test_names).sum()
    return match_mask & (match_mask.sum() > expected_count + _MIN_MATCH_Z_SCORE * np.sqrt(expected_count))


def find_duplicate_outputs(reference: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return a mask of the rows of `probabilities` that repeat a row of `reference`, unless chance explains them."""
    return _find_duplicates(*_factorize_rows(*(rows.reshape(len(rows), -1) for rows in (reference, probabilities))))


def _find_duplicates(test_codes: np.ndarray, validation_codes: np.ndarray) -> np.ndarray:
    """Return a mask of the validation rows that duplicate test rows, given the `_factorize_rows` of their outputs.

    Rounded outputs can be equal by chance. So a row is a duplicate only if nearly all test rows have distinct outputs
    and many more recur than chance explains, or if both splits hold exactly the same outputs.
    """
    has_same_size = len(test_codes) == len(validation_codes) >= _MIN_DUPLICATE_ROWS
    if has_same_size and np.array_equal(np.sort(test_codes), np.sort(validation_codes)):
        return np.full(len(validation_codes), len(np.unique(test_codes)) >= _MIN_DUPLICATE_ROWS)
    unique_codes, counts = np.unique(test_codes, return_counts=True)
    match_mask = np.isin(validation_codes, unique_codes[counts == 1])
    # By Good and Turing's estimate, a new row matches a unique test row with the probability 2 * doubletons / rows.
    expected_count = 2 * ((counts == 2).sum() + 1) / len(test_codes) * len(validation_codes)
    is_precise = len(unique_codes) >= _MIN_DISTINCT_FRACTION * len(test_codes)
    return np.asarray(match_mask & (is_precise and match_mask.sum() > _MIN_MATCH_RATIO * expected_count))
