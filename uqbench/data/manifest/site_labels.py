"""Reads the labels of a site's cases, any or all of which may have none. The model's classes are known."""

import contextlib
import copy
import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

from uqbench.config.input_options import ColumnOptions, format_setting
from uqbench.data.class_matching import find_class_indices, get_truth_value, match_class_names
from uqbench.data.columns import (
    CellsByColumn,
    find_column_by_name,
    find_label_column,
    make_ambiguous_column_error,
    resolve_requested_column,
)
from uqbench.data.contract import Traits, side_named
from uqbench.data.labels import MOST_CLASSES, is_missing, is_typo, score_class_polarity
from uqbench.data.manifest import layout
from uqbench.data.manifest.model import Manifest, TableLabels
from uqbench.data.manifest.table_labels import read_labels
from uqbench.data.patients import is_like_an_id
from uqbench.io.archives import File
from uqbench.io.table import Row
from uqbench.util.errors import UqbenchError

_UNLABELLED_DIRECTORY = re.compile(r"(un|not?[ _-]?)(label|annotat|sort|read|classif|review).*|new", re.IGNORECASE)


def find_class_directories(files: Sequence[File], classes: Sequence[str]) -> list[tuple[int, str] | None]:
    """Return for each file the depth and the class of its first directory that names one of `classes`, or None.

    Patients and series are numbered too. So numbers are classes only if they are the first directories that differ
    between `files`, and no other number is among those.
    """
    names = sorted({name for file in files for name in file.folders})
    class_by_name = {}
    for name in names:
        if indices := match_class_names([name], classes):
            class_by_name[name] = classes[indices[0]]
    first_depth = layout.find_class_depth(files)
    first_names = {file.folders[first_depth] for file in files if 0 <= first_depth < len(file.folders)}
    is_only_series = len(first_names) == 1 and first_depth > 0
    numbers_are_classes = not is_only_series and all(name in class_by_name for name in first_names if name.isdecimal())

    def find_directory(file: File) -> tuple[int, str] | None:
        for depth, name in enumerate(file.folders):
            if name in class_by_name and (not name.isdecimal() or (numbers_are_classes and depth == first_depth)):
                return depth, class_by_name[name]
        return None

    return list(map(find_directory, files))


def apply_site_layout(manifest: Manifest, requested_layout: str, root: Path, classes: Sequence[str]) -> None:
    """Set the label and inner directories of each case of `manifest`. `requested_layout` is `data.layout`.

    A case is unlabelled unless one of its directories names one of `classes`.
    """
    files = [case.file for case in manifest.cases]
    matches = find_class_directories(files, classes)
    if all(matches) or requested_layout != "auto":
        # A run's reader also recognizes directories of patients and of sites around those of the classes.
        trial = dataclasses.replace(manifest, cases=list(map(copy.copy, manifest.cases)), decisions=[], notes=[])
        with contextlib.suppress(UqbenchError):
            layout.apply_layout(trial, requested_layout, root)
            if None not in find_class_indices(list({case.label or "" for case in trial.cases}), classes):
                manifest.cases = trial.cases
                manifest.has_patients = trial.has_patients
                manifest.decisions += trial.decisions
                return
    _reject_unknown_classes(files, matches, root, classes)
    for case, match in zip(manifest.cases, matches, strict=True):
        class_depth, case.label = match or (-1, None)
        case.inner_directories = [
            name
            for depth, name in enumerate(case.file.folders)
            if depth != class_depth and not (side_named(name) or _is_unlabelled_directory(name))
        ]
    if not any(matches):
        manifest.decisions.append(
            f"No directory is named for a class ({', '.join(classes)}), so there are no labels. If a table has them, "
            "pass that table."
        )


def _is_unlabelled_directory(name: str) -> bool:
    return is_missing(name) or bool(_UNLABELLED_DIRECTORY.fullmatch(name))


def _reject_unknown_classes(
    files: Sequence[File], matches: Sequence[tuple[int, str] | None], root: Path, classes: Sequence[str]
) -> None:
    """Raise if a directory of unlabelled files is beside a class directory, or has the name of a diagnosis."""
    parents = {tuple(file.folders[: match[0]]) for file, match in zip(files, matches, strict=True) if match}
    unlabelled_paths = {tuple(file.folders) for file, match in zip(files, matches, strict=True) if not match}
    first_depth = layout.find_class_depth(files)
    for path in sorted(unlabelled_paths):
        for depth, name in enumerate(path):
            if is_like_an_id(name) or name.isdecimal() or side_named(name) or _is_unlabelled_directory(name):
                break
            is_diagnosis = score_class_polarity(name) or any(is_typo(name, class_name) for class_name in classes)
            if path[:depth] in parents or (is_diagnosis and depth == first_depth):
                raise UqbenchError(
                    f"{root} has the directory {name!r}, and the run's classes are {', '.join(classes)}. Give it the "
                    "name of its class, or the name unlabelled."
                )


def read_site_labels(
    options: ColumnOptions,
    values: CellsByColumn,
    rows: Sequence[Row],
    table: File,
    like: Traits,
    path_columns: Sequence[str],
) -> TableLabels:
    """Return the labels of `rows`, as `read_labels` does, or no labels if no column holds the classes of `like`."""
    no_labels = TableLabels([], [None] * len(rows))
    values = {
        name: cells
        for name, cells in values.items()
        if name in path_columns or options.label_column or not all(map(is_missing, set(cells)))
    }
    if options.label_column:
        column = resolve_requested_column(options.label_column, list(values), table)
        if not column or all(map(is_missing, set(values[column]))):
            return no_labels
    else:
        column = find_column_by_name("label", values, table, format_setting) or find_label_column(values)
    if not column:
        named_columns = _list_class_columns(values, like.classes)
        if named_columns and (like.findings or len(named_columns) == len(like.classes)):
            labels = read_labels(options, values, rows, table, like, path_columns)
            return _remove_blank_rows(labels, values)
        if not (column := _find_column_by_values(values, table, like, named_columns)):
            return no_labels
    labels = read_labels(dataclasses.replace(options, label_column=column), values, rows, table, like, path_columns)
    names = sorted(set(filter(None, labels.texts)))
    if not labels.findings and (indices := match_class_names(names, like.classes, column)):
        class_by_name = {name: like.classes[index] for name, index in zip(names, indices, strict=True)}
        return TableLabels(labels.columns, [class_by_name.get(text or "") for text in labels.texts])
    return labels


def _list_class_columns(values: CellsByColumn, classes: Sequence[str]) -> list[str]:
    """Return the columns whose names are among `classes`."""
    indices = find_class_indices(list(values), classes)
    return [name for name, index in zip(values, indices, strict=True) if index is not None]


def _find_column_by_values(values: CellsByColumn, table: File, like: Traits, named_columns: Sequence[str]) -> str:
    """Return the column whose cells are classes, or "". A column of numbers or truth values also needs a fit name."""
    candidates = []
    for name, cells in values.items():
        texts = [cell for cell in set(cells) if not is_missing(cell)]
        if like.findings:
            texts = sorted({part.strip() for text in texts for part in re.split(r"[|;,]", text)})
            if any(index is not None for index in find_class_indices(texts[:MOST_CLASSES], like.classes)):
                candidates.append(name)
        elif 0 < len(texts) <= MOST_CLASSES and match_class_names(texts, like.classes, name):
            has_class_names = not any(text.isdecimal() or get_truth_value(text) is not None for text in texts)
            if has_class_names or name in named_columns or score_class_polarity(name) > 0:
                candidates.append(name)
    if len(candidates) > 1:
        raise make_ambiguous_column_error(table, "the label", candidates, format_setting("label_column", candidates[0]))
    return next(iter(candidates), "")


def _remove_blank_rows(labels: TableLabels, values: CellsByColumn) -> TableLabels:
    """Return `labels` without those of the rows whose cells are all blank, if other rows state an absence."""
    if not any(get_truth_value(cell) is False for column in labels.columns for cell in set(values[column])):
        return labels
    row_cells = zip(*(values[column] for column in labels.columns), strict=True)
    texts = [text if any(cells) else None for text, cells in zip(labels.texts, row_cells, strict=True)]
    return dataclasses.replace(labels, texts=texts)
