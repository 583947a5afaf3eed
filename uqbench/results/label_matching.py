"""Match each label with an output: by name, or by a conventional order that the values do not contradict."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from uqbench.data.class_matching import match_class_names
from uqbench.data.labels import get_natural_sort_key, is_missing, named_positive, unify_spellings
from uqbench.io.column_table import ColumnTable
from uqbench.results.output_names import find_class, normalize_boolean
from uqbench.task.labels import UNLABELLED
from uqbench.util.errors import UqbenchError

SIGNIFICANT_Z = 3.0
"""The z-score above which the values override a name or a convention."""


@dataclass(frozen=True)
class Labels:
    """A column's distinct labels, and each row's index among those `names`, or `UNLABELLED`."""

    column: str
    names: list[str]
    codes: np.ndarray

    def encode(self, class_indices: Sequence[int]) -> np.ndarray:
        """Return each row's class, given the class index of each of `names`."""
        return np.array([*class_indices, UNLABELLED])[self.codes]

    def convert_to_classes(self, classes: Sequence[str]) -> "Labels | None":
        """Return the labels with a model's `classes` as their names, or None if any label is not one of them."""
        indices = match_class_names(self.names, classes, self.column)
        return None if indices is None else Labels(self.column, list(classes), self.encode(indices))

    def get_integers(self) -> list[int] | None:
        """Return `names` as integers, with 0 and 1 for false and true, or None if any is not an integer."""
        texts = list(map(normalize_boolean, self.names))
        return list(map(int, texts)) if all(re.fullmatch(r"-?\d{1,9}", text) for text in texts) else None


def read_labels(table: ColumnTable, column: str, classes: Sequence[str] = ()) -> Labels:
    """Read the labels in `column`. A cell such as NA is missing unless it names one of `classes`.

    A negative integer is missing too if there are two or more other integers, such as -1 in a column of 0 and 1.
    If `column` is "", no row has a label.
    """
    if not column:
        return Labels("", [], np.full(len(table.lines), UNLABELLED))
    texts, codes = table.factorize(column)
    spelling_by_text = unify_spellings(texts)
    names = [text if text in classes else _normalize_scientific_integer(spelling_by_text[text]) for text in texts]
    if not classes and any(name in ("0", "1") for name in names):
        names = [normalize_boolean(name) if name.lower() in ("false", "true") else name for name in names]
    valid_names = {name for name in names if not is_missing(name) or find_class(name, classes) is not None}
    negative_names = {name for name in valid_names if re.fullmatch(r"-\d+", name) and find_class(name, classes) is None}
    if len(valid_names - negative_names) > 1 and all(name.isdecimal() for name in valid_names - negative_names):
        valid_names -= negative_names
    index_by_name = {name: index for index, name in enumerate(sort_names(list(valid_names)))}
    indices = np.array([index_by_name.get(name, UNLABELLED) for name in names], int)
    return Labels(column, list(index_by_name), indices[codes])


def _normalize_scientific_integer(text: str) -> str:
    """Return "1" for "1.000e+00", as numpy.savetxt writes it, and any other `text` as it is."""
    if re.fullmatch(r"-?\d\.\d+e[+-]0\d", text, re.IGNORECASE) and float(text).is_integer():
        return str(int(float(text)))
    return text


def sort_names(names: Sequence[str]) -> list[str]:
    """Sort integers by value, and other names alphabetically."""
    if all(re.fullmatch(r"-?\d{1,9}", name) for name in names):
        return sorted(names, key=lambda name: (int(name), name))
    return sorted(names, key=lambda name: (name.casefold(), name))


def sort_classes(classes: Sequence[str]) -> list[str]:
    """Sort as `sort_names` does, but with the positive one of two classes last."""
    positive = named_positive(classes) if len(classes) == 2 else None
    return sorted(sort_names(classes), key=lambda name: name == positive)


def _list_usual_orders(names: Sequence[str]) -> list[Sequence[str]]:
    """Return the orders in which frameworks number classes. timm's is the natural one."""
    return [names, sort_names(names), sort_classes(names), sorted(names, key=get_natural_sort_key)]


def is_index_range(classes: Sequence[str]) -> bool:
    """Return whether `classes` are consecutive integers from 0 or 1, in any order."""
    return any(set(classes) == set(map(str, range(start, start + len(classes)))) for start in (0, 1))


def compute_z_score(
    probabilities: np.ndarray, labels: Labels, first_mapping: Sequence[int], second_mapping: Sequence[int]
) -> float:
    """Return how much better `probabilities` predict `labels` under `first_mapping` than under `second_mapping`.

    A mapping has the index of the output for each of `labels.names`.
    """
    indices = np.flatnonzero((labels.codes >= 0) & ~np.isnan(probabilities).any(1))
    if not len(indices):
        return 0.0
    centered = probabilities[indices] - probabilities[indices].mean(0)
    row_indices = np.arange(len(indices))
    first_values = centered[row_indices, labels.encode(first_mapping)[indices]]
    second_values = centered[row_indices, labels.encode(second_mapping)[indices]]
    differences = first_values - second_values
    norm = np.linalg.norm(differences)
    return float(differences.sum() / norm) if norm > 1e-9 else 0.0


def _select_mapping(probabilities: np.ndarray, labels: Labels, mappings: Sequence[list[int]]) -> list[int] | None:
    """Return the only one of `mappings` that is not significantly worse than the best possible assignment."""
    centered = np.nan_to_num(probabilities - np.nanmean(probabilities, axis=0))
    totals = np.stack([centered[labels.codes == code].sum(0) for code in range(len(labels.names))])
    best_mapping = scipy.optimize.linear_sum_assignment(totals, maximize=True)[1].tolist()
    plausible_mappings = {
        tuple(mapping)
        for mapping in mappings
        if compute_z_score(probabilities, labels, best_mapping, mapping) < SIGNIFICANT_Z
    }
    return list(plausible_mappings.pop()) if len(plausible_mappings) == 1 else None


def can_match(labels: Labels, classes: Sequence[str]) -> bool:
    """Return whether outputs for `classes` can belong to `labels`, by a name or by their count."""
    if any(find_class(name, classes) is not None for name in labels.names):
        return True
    return len(labels.names) == len(classes) and (is_index_range(classes) or labels.get_integers() is not None)


def match_model_classes(
    table: ColumnTable, labels: Labels, classes: list[str], probabilities: np.ndarray
) -> list[int] | None:
    """Return the index of the output for each of `labels.names`, which are a model's classes in its order.

    Return None if the names of the outputs, `classes`, do not match them.
    """
    if len(classes) != len(labels.names):
        return None
    if not is_index_range(classes) or set(labels.names) == set(classes):
        mapping = match_class_names(labels.names, classes)
        return mapping if mapping and len(set(mapping)) == len(classes) else None
    mapping = [classes.index(name) for name in sort_names(classes)]
    if _select_mapping(probabilities, labels, [mapping]) is None:
        raise UqbenchError(
            f"In {table.path}, the outputs {', '.join(sort_names(classes))} do not fit the labels if they are the "
            f"model's classes {', '.join(labels.names)} in that order. Name each column p_CLASS."
        )
    return mapping


def match_labels(
    table: ColumnTable, labels: Labels, classes: list[str], probabilities: np.ndarray, *, is_stored: bool
) -> tuple[list[str], list[int]]:
    """Return the names of the outputs' classes, and the index of the output for each of `labels.names`."""
    matches = [find_class(name, classes) for name in labels.names]
    matched_indices = [index for index in matches if index is not None]
    integers = labels.get_integers()
    may_shift = is_index_range(classes) and not is_stored
    if may_shift and integers:
        shifted_match = _match_shifted_indices(table, labels, integers, classes, probabilities)
        if shifted_match:
            return shifted_match
    if len(matched_indices) == len(matches):
        return classes, matched_indices
    if len(labels.names) == len(classes) and (is_index_range(classes) or (integers and not matched_indices)):
        return _match_by_order(table, labels, classes, probabilities)
    code = matches.index(None)
    row = table.get_row(int((labels.codes == code).argmax()))
    raise row.error(
        f"the label {row.cells[labels.column]!r} has no p_ column or other output; the classes are {', '.join(classes)}"
    )


def _match_shifted_indices(
    table: ColumnTable, labels: Labels, label_numbers: list[int], classes: list[str], probabilities: np.ndarray
) -> tuple[list[str], list[int]] | None:
    """Match labels that count from 1 to outputs that count from 0, or the reverse. Return None if they do not."""
    class_numbers = list(map(int, classes))
    shift = -1 if min(class_numbers) == 0 else 1
    if not all(label_number + shift in class_numbers for label_number in label_numbers):
        return None
    shifted_mapping = [class_numbers.index(label_number + shift) for label_number in label_numbers]
    if not set(label_numbers) <= set(class_numbers):
        return [str(number - shift) for number in class_numbers], shifted_mapping
    unshifted_mapping = [class_numbers.index(label_number) for label_number in label_numbers]
    # A class has no case, so the range of the labels does not show where they start.
    if compute_z_score(probabilities, labels, shifted_mapping, unshifted_mapping) < SIGNIFICANT_Z:
        return None
    first_number = min(class_numbers)
    raise UqbenchError(
        f"In {table.path}, the outputs count from {first_number}, and fit the labels {', '.join(labels.names)} better "
        f"if those count from {first_number - shift}. Name the classes as the labels do."
    )


def _match_by_order(
    table: ColumnTable, labels: Labels, classes: list[str], probabilities: np.ndarray
) -> tuple[list[str], list[int]]:
    """Match equally many labels and outputs by their order, when either the labels or the outputs are numbers."""
    has_indices = is_index_range(classes)
    if has_indices:
        output_order = [classes.index(name) for name in sort_names(classes)]
        label_orders = _list_usual_orders(labels.names)
        mappings = [[output_order[order.index(name)] for name in labels.names] for order in label_orders]
    else:
        class_orders = _list_usual_orders(classes)
        mappings = [[classes.index(name) for name in order] for order in class_orders]
    if (mapping := _select_mapping(probabilities, labels, mappings)) is None:
        raise UqbenchError(
            f"In {table.path}, the values do not show which of the labels {', '.join(labels.names)} belongs to which "
            f"of the outputs {', '.join(classes)}. Name each column p_LABEL; in an .npz, add an array named classes."
        )
    if has_indices:
        return [labels.names[mapping.index(index)] for index in range(len(classes))], mapping
    return classes, mapping
