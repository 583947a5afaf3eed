"""Finds the columns of a table that hold its labels, and reads a column of class names."""

from collections.abc import Sequence

from uqbench.config.input_options import ColumnOptions, format_setting
from uqbench.data.columns import (
    CellsByColumn,
    column_names,
    find_column_by_name,
    find_label_column,
    is_identifier_column,
    is_impersonal,
    make_ambiguous_column_error,
    resolve_requested_column,
)
from uqbench.data.contract import Traits
from uqbench.data.findings import find_list_separator, split_list
from uqbench.data.labels import MOST_CLASSES, get_label_key, is_missing, unify_labels, unify_spellings
from uqbench.data.manifest import multilabel
from uqbench.data.manifest.model import TableLabels
from uqbench.io.archives import File
from uqbench.io.table import Row


def read_labels(
    options: ColumnOptions,
    values: CellsByColumn,
    rows: Sequence[Row],
    table: File,
    like: Traits | None,
    path_columns: Sequence[str],
) -> TableLabels:
    """Return the labels of `rows`, whose cells by column are `values`. `like` is set for an external set."""
    if labels := multilabel.read_requested_columns(options, values, rows, like):
        return labels
    if options.label_column:
        column = resolve_requested_column(options.label_column, list(values), table)
    else:
        column = find_column_by_name("label", values, table, format_setting) or find_label_column(values)
    if column:
        return _read_label_column(options, column, values[column], table, like)

    distinct_values = {
        name: {text.casefold() for text in unify_spellings(set(cells)).values()} for name, cells in values.items()
    }
    if labels := multilabel.read_indicator_columns(options, distinct_values, rows, table, like):
        return labels
    other_columns = [name for name in values if name not in path_columns and name not in column_names("split")]
    if len(other_columns) == 1 and not (is_impersonal(other_columns[0]) or is_identifier_column(other_columns[0])):
        return _read_label_column(options, other_columns[0], values[other_columns[0]], table, like)
    max_class_count = min(MOST_CLASSES, max(2, len(rows) // 2))
    candidates = [name for name, texts in distinct_values.items() if 1 < len(texts) <= max_class_count] or list(values)
    example = min(reversed(candidates), key=lambda name: ("" in distinct_values[name], len(distinct_values[name]) > 10))
    raise make_ambiguous_column_error(table, "the label", candidates, format_setting("label_column", example))


def _read_label_column(
    options: ColumnOptions, column: str, cells: Sequence[str], table: File, like: Traits | None
) -> TableLabels:
    """Read the `cells` of one column. If they are classes, a cell that lists several has no label."""
    if labels := multilabel.read_indicator_vectors(options, column, cells, table):
        return labels
    distinct_cells = {cell for cell in set(cells) if not is_missing(cell)}
    known_names = [*options.findings, *options.classes, *(like.classes if like else ())]
    evidence = find_list_separator(distinct_cells, known_names)
    if labels := multilabel.read_list_column(options, column, cells, table, like, known_names, evidence):
        return labels
    known_keys = set(map(get_label_key, known_names))
    separator = evidence.separator if evidence else r"\|"
    names_by_cell = {cell: split_list(cell, separator, known_keys) for cell in distinct_cells}
    class_by_cell = {cell: names[0] for cell, names in names_by_cell.items() if len(names) == 1}
    unified = unify_labels((class_by_cell[cell] for cell in cells if cell in class_by_cell), options.classes)
    return TableLabels([column], [unified[class_by_cell[cell]] if cell in class_by_cell else None for cell in cells])
