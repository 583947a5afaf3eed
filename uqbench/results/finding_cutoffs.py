"""Fit each finding's cutoff for a table of predictions that has none."""

import dataclasses
from pathlib import Path

import numpy as np

from uqbench.results.case_table import NoValidationRowsError, PredictionTable, TableCases
from uqbench.results.validation_rows import describe_exclusions, match_folds
from uqbench.targets.base import DecisionRules
from uqbench.targets.multilabel import fit_cutoff
from uqbench.task.prediction import predict_classes

_UNFITTED_NOTE = (
    "With no validation rows and no call_ columns, a finding is predicted present from a probability of 0.5."
)


def _list_fold_cutoffs(cases: TableCases) -> list[float]:
    """Return each fold's cutoff in a table with one label, or `[]` if it has none or they vary within a fold."""
    rows = cases.rows
    if rows.cutoffs is None:
        return []
    fold_indices = cases.get_fold_indices()
    pairs = np.unique(np.column_stack([fold_indices, rows.cutoffs[:, rows.cutoff_class]]), axis=0)
    return pairs[:, 1].tolist() if len(pairs) == len(np.unique(fold_indices)) else []


def fit_and_apply_cutoffs(
    cases: TableCases, table: PredictionTable, path: Path
) -> tuple[TableCases, DecisionRules, list[str]]:
    """Return `cases` with decisions from cutoffs that are fitted on the validation rows of other cases and patients.

    Also return those cutoffs, and notes. Cases with one label, or with decisions already, are returned unchanged.
    """
    if cases.has_decisions or not cases.rows.findings:
        return cases, DecisionRules(cutoffs=_list_fold_cutoffs(cases)), []
    if "split" not in cases.column_by_role or cases.scored_on != "test":
        return cases, DecisionRules(), [_UNFITTED_NOTE]
    try:
        validation = table.read_cases(validation=True).reorder_classes(cases.classes, None, False)
    except NoValidationRowsError:
        return cases, DecisionRules(), [_UNFITTED_NOTE]
    folds = match_folds(cases, validation, path)
    notes = describe_exclusions(folds, has_fold_column=bool(cases.fold_names))
    if not all(len(fold.validation) for fold in folds):
        notes.append("Where that leaves no validation row, a finding is predicted present from a probability of 0.5.")
    probabilities = validation.rows.probabilities[..., 1]
    labels = validation.rows.labels
    cutoffs = [list(map(fit_cutoff, probabilities[fold.validation].T, labels[fold.validation].T)) for fold in folds]
    decisions = predict_classes(cases.rows.probabilities, np.array(cutoffs)[cases.get_fold_indices()])
    return dataclasses.replace(cases, rows=cases.rows.replace(called=decisions)), DecisionRules(cutoffs=cutoffs), notes
