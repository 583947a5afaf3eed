"""Parses the cells of a table that encode several findings: lists of names, and one finding's 0/1 indicators."""

import re
from collections.abc import Collection, Container, Sequence
from typing import NamedTuple

from uqbench.data.labels import get_label_key, is_missing, is_no_finding_label, normalize_text
from uqbench.io.table import Row
from uqbench.task.labels import findings_in

_STATE_BY_INDICATOR = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False, "-1": None}
_STATE_BY_INDICATOR |= {"y": True, "n": False, "present": True, "absent": False, "positive": True, "negative": False}
DEFAULT_SEPARATOR = r"[,;\n](?![^()]*\))"
"""A comma, a semicolon or a line break, outside parentheses."""
_AMBIGUOUS_SEPARATORS = (r"(?<=\w)\s*[+/&]\s*(?=\w)|\s+and\s+|[,;]", r"\s+")
_BRACKETED = re.compile(r"\[.*\]|\{.*\}|c?\([^()]*\)", re.DOTALL)
_OPENING_BRACKETS = str.maketrans("]})", "[{(")
_QUOTED = re.compile(r"'([^']*)'|\"([^\"]*)\"")


class ListEvidence(NamedTuple):
    """Evidence that a column's cells are lists.

    separator: a regular expression.
    example: a cell that it splits.
    is_certain: false if `example` may also be the name of one class.
    """

    separator: str
    example: str
    is_certain: bool


def split_list(text: str, separator: str = DEFAULT_SEPARATOR, known_keys: Container[str] = ()) -> list[str]:
    """Return the items of the cell `text`, without brackets and quotes. A name in `known_keys` is never split."""
    text = text.strip()
    if _BRACKETED.fullmatch(text):
        text = text[text.index(text[-1].translate(_OPENING_BRACKETS)) + 1 : -1]
        if quoted_items := _QUOTED.findall(text):
            return [normalize_text(single or double) for single, double in quoted_items]
    if get_label_key(text) in known_keys or is_missing(text):
        return [normalize_text(text)] if text else []
    parts = text.split("|") if "|" in text else re.split(separator, text)
    return [item for part in parts if (item := normalize_text(part))]


def listed_findings(text: str, separator: str | None = None, known_keys: Container[str] = ()) -> dict[str, bool | None]:
    """Return the state of each finding in a cell: True, or None for an uncertain one such as "?Mass".

    text: the cell, such as "Mass|Edema" or "['Mass']".
    separator: a regular expression; by default a comma, semicolon or line break. "|" always separates.
    known_keys: the normalized names that are never split.
    """
    return {
        name.removeprefix("?").strip(): None if name.startswith("?") else True
        for name in split_list(text, separator or DEFAULT_SEPARATOR, known_keys)
        if not (is_missing(name) or is_no_finding_label(name))
    }


def find_list_separator(cells: Collection[str], known_names: Collection[str] = ()) -> ListEvidence | None:
    """Return the evidence that the distinct `cells` of a column are lists of names, or None.

    A character is a separator if it splits a cell into names that are in `known_names` or occur alone in other cells.
    So "Edema, Mass" is a list beside "Edema" and "Mass", and "Carcinoma, ductal" is one name.
    """
    known_keys = set(map(get_label_key, known_names))
    cells = sorted(cell for cell in cells if not is_missing(cell) and get_label_key(cell) not in known_keys)
    for cell in cells:
        if "|" in cell or (_BRACKETED.fullmatch(cell) and len(split_list(cell)) != 1):
            return ListEvidence(r"\|" if "|" in cell else DEFAULT_SEPARATOR, cell, is_certain=True)
    name_keys = known_keys | {get_label_key(cell.strip("[]")) for cell in cells}
    for separator in (DEFAULT_SEPARATOR, *_AMBIGUOUS_SEPARATORS):
        parts_by_cell = {cell: parts for cell in cells if len(parts := split_list(cell, separator)) > 1}
        known_counts = {
            cell: sum(get_label_key(part) in name_keys for part in parts) for cell, parts in parts_by_cell.items()
        }
        examples = [cell for cell, count in known_counts.items() if count > 1]
        if separator != DEFAULT_SEPARATOR:
            examples = [cell for cell in examples if known_counts[cell] == len(parts_by_cell[cell])]
        if examples:
            is_conventional = separator == DEFAULT_SEPARATOR and not all(
                re.fullmatch(r"\d+,\d+", cell) for cell in examples
            )
            return ListEvidence(separator, examples[0], is_certain=is_conventional or len(examples) > 2)
    return None


def is_indicator_cell(text: str) -> bool:
    """Return whether the cell `text` is valid in one finding's column, as 1, 0, -1, "yes" and missing values are."""
    return is_missing(text) or normalize_text(text).casefold() in _STATE_BY_INDICATOR


def parse_indicator_cell(row: Row, column: str, blank: bool | None, uncertain: bool | None = None) -> bool | None:
    """Return whether the finding of `column` is present in `row`, or None if that is unknown.

    `blank` is the state of an empty cell, and `uncertain` is the state of -1.
    """
    text = row.cells.get(column, "")
    if not is_indicator_cell(text):
        raise row.error(f"{column} is {text!r}; expected 1, 0, -1 or an empty cell")
    if is_missing(text):
        return None if text else blank
    state = _STATE_BY_INDICATOR[normalize_text(text).casefold()]
    return uncertain if state is None else state


def format_indicator_cells(label: str | None, findings: Sequence[str]) -> list[int]:
    """Return the indicator of each of `findings` in `label`: 1 if present, 0 if absent and -1 if unknown."""
    states = dict.fromkeys(findings) if label is None else findings_in(label)
    return [{True: 1, False: 0, None: -1}[states.get(name, False)] for name in findings]
