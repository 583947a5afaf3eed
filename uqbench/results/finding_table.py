"""Read and write tables with a column of labels for each class: several findings, or one label in one-hot form.

A finding's columns are named PREFIX_FINDING, for each of `_FIELD_PREFIXES`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from uqbench.data.columns import resolve_requested_column
from uqbench.data.findings import is_indicator_cell, listed_findings, parse_indicator_cell
from uqbench.data.labels import is_missing, score_class_polarity
from uqbench.io.column_table import ColumnTable
from uqbench.io.table import column_name
from uqbench.results import output_names
from uqbench.results.class_columns import ClassOutputs, has_values
from uqbench.results.label_matching import is_index_range
from uqbench.results.output_scale import Scale, detect_scale, find_invalid_rows
from uqbench.results.output_values import OutputValues, ReadOptions, read_outputs
from uqbench.task.labels import STATES, UNLABELLED
from uqbench.task.prediction import entropy
from uqbench.util import progress

_SET_PREFIXES = tuple(f"set_{state}" for state in STATES)
_OPTIONAL_PREFIXES = ("call", "uncertainty", "refer", *_SET_PREFIXES)
_FIELD_PREFIXES = ("p", *_OPTIONAL_PREFIXES)
_LABEL_TEMPLATES = (
    *("label_{}", "y_{}", "true_{}", "{}", "labels_{}", "y_true_{}", "target_{}", "targets_{}", "gt_{}"),
    *("{}_label", "{}_true", "{}_target", "{}_gt"),
)


@dataclass(frozen=True)
class FindingOutputs:
    """The labels and outputs of a table with several findings.

    label_columns: the columns that the labels were read from; `[""]` if the table has no labels.
    classes: the names of the findings.
    labels: `[rows, findings]`, with 0, 1 or `UNLABELLED`.
    outputs: the parsed column of each finding's output.
    optional_columns: each finding's column, for each of `_OPTIONAL_PREFIXES` that the table has.
    """

    label_columns: list[str]
    classes: list[str]
    labels: np.ndarray
    outputs: OutputValues
    optional_columns: dict[str, list[str]]

    @property
    def class_by_column(self) -> dict[str, str]:
        """The finding of each column of `outputs`."""
        return dict(zip(self.outputs.columns, self.classes, strict=True))

    def read_fields(self, table: ColumnTable, indices: np.ndarray) -> dict[str, Any]:
        """Return the fields of `Rows` for the rows at `indices`. Without call_ columns, the threshold is 0.5."""
        arrays = {prefix: table.require_numbers(names, indices) for prefix, names in self.optional_columns.items()}
        probabilities = self.outputs.probabilities[indices]
        sets = [arrays[prefix] != 0 for prefix in _SET_PREFIXES if prefix in arrays]
        decisions = arrays["call"] != 0 if "call" in arrays else probabilities[..., 1] >= 0.5
        return {
            "probabilities": probabilities,
            "uncertainty": arrays["uncertainty"] if "uncertainty" in arrays else entropy(probabilities),
            "called": decisions.astype(int),
            "referred": arrays["refer"] != 0 if "refer" in arrays else None,
            "sets": np.stack(sets, axis=-1) if len(sets) == len(STATES) else None,
            "findings": tuple(self.classes),
        }


def find_finding_outputs(table: ColumnTable, options: ReadOptions) -> FindingOutputs | ClassOutputs | None:
    """Return the labels and outputs of several findings or of one-hot labels, or None if `table` has neither."""
    label_column = next((name for name in output_names.list_label_names() if name in table.titles), "")
    if options.label_column:
        label_column = resolve_requested_column(options.label_column, list(table.titles), table.path)
    if label_column and not (options.needs_labels or has_values(table, label_column)):
        label_column = ""
    expects_one_label = bool(options.classes) and not options.has_findings
    for group in _list_output_groups(table, options):
        names = _list_normalized_finding_names(group)
        label_columns = _find_label_columns(table, group, may_be_partial=options.has_findings)
        optional_columns = _find_optional_columns(table, names)
        has_calls = "call" in optional_columns
        if label_columns:
            labels = np.stack([_read_states(table, column) for column in label_columns], axis=1)
            titles = [table.titles[column] for column in group]
            may_be_one_hot = not (has_calls or options.has_findings)
            if may_be_one_hot and is_one_hot(labels, table.parse_numbers(list(group)), titles, logits=options.logits):
                return None if label_column else _read_one_hot(table, group, label_columns, labels, options)
            label_columns = list(filter(None, label_columns))
        elif label_column and (has_calls or options.has_findings or _has_finding_lists(table, label_column, group)):
            label_columns = [label_column]
            labels = _read_finding_lists(table, label_column, names)
        elif not label_column and _has_unlabelled_findings(table, group, options):
            label_columns = [""]
            labels = np.full((len(table.lines), len(group)), UNLABELLED)
        else:
            continue
        if expects_one_label and (labels < 0).all():
            return None
        outputs = read_outputs(table, list(group), options, exclusive=False)
        return FindingOutputs(label_columns, list(group.values()), labels, outputs, optional_columns)
    return None


def _has_unlabelled_findings(table: ColumnTable, group: Mapping[str, str], options: ReadOptions) -> bool:
    """Return whether `group` has the outputs of findings, in a table without columns of their labels.

    Unless the model is known, they must be probabilities that do not sum to 1, and no column may hold one label.
    """
    if options.needs_labels or options.classes:
        return options.has_findings
    if len(group) < 2 or is_index_range(list(group.values())) or options.probability_column:
        return False
    if any(score_class_polarity(title) > 0 and _has_binary_labels(table, name) for name, title in table.titles.items()):
        return False
    values = table.parse_numbers(list(group))
    return bool(find_invalid_rows(values, exclusive=True).mean() > 0.5) and not (
        find_invalid_rows(values, exclusive=False).any()
    )


def _find_optional_columns(table: ColumnTable, findings: Sequence[str]) -> dict[str, list[str]]:
    """Return the columns of `findings` for each optional prefix that `table` has for all of them."""
    candidates = {prefix: [f"{prefix}_{finding}" for finding in findings] for prefix in _OPTIONAL_PREFIXES}
    return {prefix: names for prefix, names in candidates.items() if set(names) <= table.titles.keys()}


def is_one_hot(labels: np.ndarray, values: np.ndarray, titles: Sequence[str], *, logits: bool) -> bool:
    """Return whether `labels`, `[rows, classes]`, give each row one class, and the outputs `values` fit that."""
    counts = (labels[(labels >= 0).any(1)] == 1).sum(1)
    if labels.shape[1] < 2 or not len(counts) or counts.max() != 1:
        return False
    scale = detect_scale(values, titles, logits=logits, exclusive=True)
    # A row of zeros is a missing label only if the outputs sum to 1, which logits cannot show.
    return bool(counts.all()) if scale is Scale.LOGITS else scale is not None


def _list_output_groups(table: ColumnTable, options: ReadOptions) -> list[dict[str, str]]:
    """Return the groups of columns that may hold the findings' outputs, each as the finding's name by column."""
    known_format = options.find_known_format(table.titles)
    if known_format and (options.has_findings or len(known_format.class_by_column) > 1):
        return [known_format.class_by_column]
    native_group = output_names.find_native_class_columns(table.titles)
    titles = {name: title for name, title in table.titles.items() if output_names.has_output_word(title)}
    groups = [
        {
            column: name
            for column, name in group.items()
            if options.is_stored or not output_names.is_non_class_name(name)
        }
        for group in (native_group, *output_names.list_column_groups(titles))
    ]
    if options.probability_column:
        column = column_name(options.probability_column)
        return [group for group in groups if column in group and len(group) > 1]
    if groups[0]:
        return groups[:1]
    # Exclude groups of binary decisions, such as pred_Edema beside prob_Edema: all their values are integers.
    groups = [group for group in groups if len(group) > 1 and all(map(table.is_numeric, group))]
    groups = [group for group in groups if (table.parse_numbers(list(group)) % 1 > 0).any()]
    return groups or _list_unprefixed_groups(table)


def _list_unprefixed_groups(table: ColumnTable) -> list[dict[str, str]]:
    """Return the group of all columns of probabilities, whose titles may be the findings' names alone."""
    group = {}
    for column, title in table.titles.items():
        if not output_names.is_derived_name(title) and table.is_numeric(column):
            values = table.parse_numbers([column])
            if (values % 1 > 0).any() and not ((values < 0) | (values > 1)).any():
                group[column] = title
    return [group] if len(group) > 1 else []


def _list_normalized_finding_names(group: Mapping[str, str]) -> list[str]:
    """Return the findings' names as they occur in column names."""
    prefix = output_names.NATIVE_PREFIX
    return [
        column.removeprefix(prefix) if column.startswith(prefix) else column_name(name)
        for column, name in group.items()
    ]


def _find_label_columns(table: ColumnTable, group: Mapping[str, str], *, may_be_partial: bool) -> list[str]:
    """Return the column of labels for each finding in `group`, or `[]` if no template names them all.

    If `may_be_partial`, one column is enough, and the other findings have "".
    """
    for template in _LABEL_TEMPLATES:
        names = [template.format(finding) for finding in _list_normalized_finding_names(group)]
        if set(names) <= table.titles.keys() - group.keys() and (
            template != "{}" or _has_binary_labels(table, names[0])
        ):
            return names
    if not may_be_partial:
        return []
    for template in _LABEL_TEMPLATES:
        names = [template.format(finding) for finding in _list_normalized_finding_names(group)]
        columns = [name if name in table.titles and name not in group else "" for name in names]
        if any(columns):
            return columns
    return []


def _has_binary_labels(table: ColumnTable, column: str) -> bool:
    return any(is_indicator_cell(text) and not is_missing(text) for text in table.factorize(column)[0])


def _encode_state(state: bool | None) -> int:
    return UNLABELLED if state is None else int(state)


def _read_states(table: ColumnTable, column: str) -> np.ndarray:
    """Return 1, 0 or `UNLABELLED` for each cell of one finding's `column` of labels, which may be ""."""
    if not column:
        return np.full(len(table.lines), UNLABELLED)
    codes = table.factorize(column)[1]
    first_indices = np.unique(codes, return_index=True)[1]
    states = [parse_indicator_cell(table.get_row(index), column, blank=None) for index in first_indices.tolist()]
    return np.array(list(map(_encode_state, states)))[codes]


def _has_finding_lists(table: ColumnTable, column: str, group: Mapping[str, str]) -> bool:
    """Return whether `column` holds lists of findings, rather than one class for each row.

    It does if one cell lists several findings and another lists none. If only one of these occurs, the outputs in
    `group` must also not sum to 1.
    """
    classes = list(group.values())
    names = set(_list_normalized_finding_names(group))
    finding_sets = [
        set(map(column_name, listed_findings(text)))
        for text in table.factorize(column)[0]
        if not is_missing(text) and output_names.find_class(text, classes) is None
    ]
    lists_several = any(len(findings) > 1 and findings & names for findings in finding_sets)
    # Beside numbered outputs, a label such as normal is one of the classes.
    names_an_output = any(findings & names for findings in finding_sets) or any(
        output_names.find_class(text, classes) is not None for text in table.factorize(column)[0]
    )
    lists_none = len(names) > 1 and not all(finding_sets) and (names_an_output or not is_index_range(classes))
    if lists_several == lists_none:
        return lists_several
    return detect_scale(table.parse_numbers(list(group)), [""], logits=False, exclusive=True) is None


def _read_finding_lists(table: ColumnTable, column: str, names: Sequence[str]) -> np.ndarray:
    """Return the state of each of `names` in each row. An empty cell lists no finding."""
    texts, codes = table.factorize(column)
    states = np.full((len(texts), len(names)), UNLABELLED)
    unscored_findings: set[str] = set()
    for index, text in enumerate(texts):
        if not (text and is_missing(text)):
            state_by_finding = {column_name(name): state for name, state in listed_findings(text).items()}
            states[index] = [_encode_state(state_by_finding.get(name, False)) for name in names]
            unscored_findings |= state_by_finding.keys() - set(names)
    if unscored_findings:
        unscored_text = ", ".join(sorted(unscored_findings)[:20])
        progress.warn(f"{table.path} lists findings with no p_ column, which are not scored: {unscored_text}.")
    return states[codes]


def _read_one_hot(
    table: ColumnTable, group: Mapping[str, str], label_columns: list[str], states: np.ndarray, options: ReadOptions
) -> ClassOutputs:
    outputs = read_outputs(table, list(group), options, exclusive=True)
    labels = np.where(states.max(1) == 1, states.argmax(1), UNLABELLED)
    return ClassOutputs(label_columns, list(group.values()), labels, outputs.probabilities, outputs, dict(group))
