"""Parses `--hold-out`, which turns the cases with some values of a metadata column into external sets."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from uqbench.data.labels import is_missing, normalize_text, unify_spellings
from uqbench.data.store import PreparedDataset
from uqbench.io.table import column_name
from uqbench.util.errors import UqbenchError, unknown

MAX_LEAVE_ONE_OUT_VALUES = 20


@dataclass(frozen=True)
class HoldOut:
    """The external sets that `--hold-out` defines.

    rows: the row indices of each set, by its name.
    is_leave_one_out: each set is held out of one fold. Otherwise all sets are held out of every fold.
    values: a pair of the column's key and the cell's text, for each spelling of each held-out value.
    """

    rows: dict[str, np.ndarray]
    is_leave_one_out: bool
    values: list[tuple[str, str]]


def get_metadata_column(data: PreparedDataset, name: str) -> tuple[str, list[str]]:
    """Return the metadata key that matches the column `name`, and each case's value as text."""
    case_metadata = data.columns["meta"]
    keys = dict.fromkeys(key for metadata in case_metadata for key in metadata)
    key_by_name = {column_name(key): key for key in keys}
    key = key_by_name.get(column_name(name))
    if not key:
        raise unknown("column", name, key_by_name.values())
    return key, [str(metadata.get(key, "")) for metadata in case_metadata]


def parse_hold_out(data: PreparedDataset, arguments: Sequence[str]) -> HoldOut:
    """Return the sets that `arguments` define: any number such as "site=leeds", or a single one such as "site"."""
    is_leave_one_out = any("=" not in argument for argument in arguments)
    if is_leave_one_out and len(arguments) > 1:
        raise UqbenchError("--hold-out COLUMN holds out each value in turn, and takes no other --hold-out.")
    rows_by_value: dict[str, np.ndarray] = {}
    held_out_cells: list[tuple[str, str]] = []
    for argument in arguments:
        name, _, requested_value = argument.partition("=")
        key, cells = get_metadata_column(data, name)
        value_by_cell = unify_spellings(cell for cell in cells if not is_missing(cell))
        row_values = np.array([value_by_cell.get(cell, "") for cell in cells])
        distinct_values = sorted(set(value_by_cell.values()))
        for value in _select_values(key, distinct_values, None if is_leave_one_out else requested_value):
            if value in rows_by_value and (key, value) not in held_out_cells:
                raise UqbenchError(f"--hold-out defines two sets with the same name, {value}.")
            rows_by_value[value] = np.flatnonzero(row_values == value)
            held_out_cells += [(key, cell) for cell in value_by_cell if value_by_cell[cell] == value]
            if not data.labelled_mask[rows_by_value[value]].any():
                raise UqbenchError(f"No case with {key}={value} has a label, so that set would be empty.")
    return HoldOut(rows_by_value, is_leave_one_out, held_out_cells)


def _select_values(key: str, distinct_values: list[str], requested_value: str | None) -> list[str]:
    """Return the `distinct_values` of the column `key` that match `requested_value`, or all if it is None."""
    if requested_value is None:
        if not 2 <= len(distinct_values) <= MAX_LEAVE_ONE_OUT_VALUES:
            raise UqbenchError(
                f"To hold out each value in turn, the column {key} needs 2 to {MAX_LEAVE_ONE_OUT_VALUES} values, and "
                f"has {len(distinct_values)}."
            )
        return distinct_values
    matches = [value for value in distinct_values if value.casefold() == normalize_text(requested_value).casefold()]
    if not matches:
        raise unknown(f"value of {key}:", requested_value, distinct_values[:30])
    return matches
