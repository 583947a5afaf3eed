"""Find the rows of a table of predictions whose patient or case the model was trained on."""

import posixpath

import numpy as np

from uqbench.data.identifiers import get_id_key
from uqbench.data.labels import is_missing, normalize_text
from uqbench.data.trained_split import MAX_SHARED_FRACTION
from uqbench.io.column_table import ColumnTable
from uqbench.results.case_identity import CaseIdentity
from uqbench.util.errors import UqbenchError


def get_name_key(name: str) -> str:
    """Return a key that is equal for the spellings of one id or path, such as `./a/1.png` and `a/1.png`."""
    return get_id_key(posixpath.normpath(name.replace("\\", "/")))


def find_training_overlap(
    training: ColumnTable, identity: CaseIdentity, label_column: str, test_mask: np.ndarray
) -> np.ndarray:
    """Return a mask of the rows of `identity.table` that share a patient or a case with `training`, in the same fold.

    Ids may restart in each split. So names of cases count only if their labels always agree, and many shared patients
    are an error.
    """
    table = identity.table
    column = identity.patient_column or identity.columns.name
    if not column or not len(training.lines):
        return np.zeros(len(table.lines), bool)

    def list_keys(rows: ColumnTable) -> list[tuple[str, str] | None]:
        """Return each row's patient or case with its fold, or None if the cell is missing."""
        texts, codes = rows.factorize(column)
        name_keys = [None if is_missing(text) else get_name_key(text) for text in texts]
        folds = rows.get_texts(identity.columns.fold) if identity.columns.fold else [""] * len(codes)
        fold_keys = {fold: normalize_text(fold) for fold in set(folds)}
        row_keys = (name_keys[code] for code in codes)
        return [(key, fold_keys[fold]) if key else None for key, fold in zip(row_keys, folds, strict=True)]

    def list_labels(rows: ColumnTable) -> list[str]:
        return rows.get_texts(label_column) if label_column else [""] * len(rows.lines)

    training_labels = dict(zip(list_keys(training), list_labels(training), strict=True))
    training_labels.pop(None, None)
    keys = list_keys(table)
    shared_mask = np.array([key in training_labels for key in keys])
    if not identity.patient_column:
        labels = list_labels(table)
        labels_agree = all(training_labels[keys[index]] == labels[index] for index in np.flatnonzero(shared_mask))
        shared_mask &= labels_agree and not table.is_numeric(column)
    shared_count = (shared_mask & test_mask).sum()
    test_count = test_mask.sum()
    if shared_count > MAX_SHARED_FRACTION * test_count:
        raise UqbenchError(
            f"{shared_count} of the {test_count} test rows of {table.path} have a {table.titles[column]} that a "
            "training row has too. If the model was trained on them, remove those test rows. If the ids only restart "
            "in each split, remove the training rows."
        )
    return shared_mask
