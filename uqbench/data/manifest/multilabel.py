"""Reads the labels of a table whose cases may have several findings, and distinguishes them from one-hot classes.

A `read_*` function that returns None has not recognized its format, and the caller tries the single-label formats.
The syntax of one cell is parsed in `uqbench.data.findings`.
"""

import collections
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from uqbench.config.input_options import ClassOptions, ColumnOptions, format_setting
from uqbench.data.columns import CellsByColumn, is_impersonal
from uqbench.data.contract import Traits
from uqbench.data.findings import (
    DEFAULT_SEPARATOR,
    ListEvidence,
    is_indicator_cell,
    listed_findings,
    parse_indicator_cell,
    split_list,
)
from uqbench.data.labels import (
    MOST_CLASSES,
    get_label_key,
    is_missing,
    is_no_finding_label,
    is_typo,
    unify_labels,
)
from uqbench.data.manifest.label_checks import check_typos
from uqbench.data.manifest.model import FINDING_PREFIX, Manifest, TableLabels
from uqbench.io.archives import File
from uqbench.io.table import Row, column_name
from uqbench.task.labels import NO_FINDING, findings_in, findings_label
from uqbench.util.errors import UqbenchError, unknown

_NOT_A_FINDING = re.compile(r"(is_)?(fe)?male|(is_)?(train|test|val)\w*|\w*fold|\w*_id|\w*(frontal|lateral)\w*")
_VECTOR = re.compile(r"[\[(]\s*[01](?:\.0*)?(?:[,\s]+[01](?:\.0*)?)+\s*[\])]")
_STATE_BY_OPTION = {"present": True, "absent": False, "unknown": None}


def read_requested_columns(
    options: ColumnOptions, values: CellsByColumn, rows: Sequence[Row], like: Traits | None
) -> TableLabels | None:
    """Read the columns that `data.findings` names, if all exist. An external set, which has `like`, needs only one."""
    if not options.findings or options.label_column:
        return None
    column_by_key = {get_label_key(name): name for name in values}
    columns = [column_by_key.get(get_label_key(column_name(name)), "") for name in options.findings]
    if all(columns) or (like and any(columns)):
        return _read_finding_columns(options, list(filter(None, columns)), rows)
    return None


def read_indicator_columns(
    options: ColumnOptions,
    distinct_values: Mapping[str, set[str]],
    rows: Sequence[Row],
    table: File,
    like: Traits | None,
) -> TableLabels | None:
    """Read columns of 0 and 1, as one-hot classes if every row has exactly one 1, and otherwise as findings.

    `distinct_values` has each column's distinct cells, in lower case.
    """
    expects_findings = _expects_findings(options, like)
    mark_columns = [
        name
        for name, texts in distinct_values.items()
        if all(map(is_indicator_cell, texts)) and not all(map(is_missing, texts))
        if not (is_impersonal(name) or _NOT_A_FINDING.fullmatch(name))
    ]
    if not expects_findings:
        flag_columns = [
            name for name, texts in distinct_values.items() if texts <= {"0", "1"} or texts <= {"true", "false"}
        ]
        for columns in (flag_columns, [name for name in flag_columns if name in mark_columns]):
            if labels := _read_one_hot_columns(columns, rows):
                return labels
    if options.findings:
        missing_name = next(name for name in options.findings if column_name(name) not in distinct_values)
        raise unknown(f"column of {table}:", missing_name, mark_columns)
    min_finding_count = 1 if expects_findings else 2
    if sum(not is_no_finding_label(name) for name in mark_columns) >= min_finding_count:
        return _read_finding_columns(options, mark_columns, rows)
    return None


def read_indicator_vectors(
    options: ColumnOptions, column: str, cells: Sequence[str], table: File
) -> TableLabels | None:
    """Read `cells` such as "[0, 1, 0]", which are one-hot classes or several findings."""
    distinct_cells = [cell for cell in set(cells) if not is_missing(cell)]
    if not (distinct_cells and all(map(_VECTOR.fullmatch, distinct_cells))):
        return None
    vectors = {cell: [mark[0] == "1" for mark in re.findall(r"[\d.]+", cell)] for cell in distinct_cells}
    lengths = set(map(len, vectors.values()))
    names = options.findings or options.classes or list(map(str, range(max(lengths))))
    if lengths != {len(names)}:
        cell = next(cell for cell, vector in vectors.items() if len(vector) != len(names))
        raise UqbenchError(f"In {table}, the {column} {cell!r} does not have {len(names)} values, as others do.")
    if not options.findings and all(sum(vector) == 1 for vector in vectors.values()):
        return TableLabels([column], [names[vectors[cell].index(True)] if cell in vectors else None for cell in cells])
    labels = {cell: findings_label(dict(zip(names, vector, strict=True))) for cell, vector in vectors.items()}
    return TableLabels([column], list(map(labels.get, cells)), names)


def read_list_column(
    options: ColumnOptions,
    column: str,
    cells: Sequence[str],
    table: File,
    like: Traits | None,
    known_names: Sequence[str],
    evidence: ListEvidence | None,
) -> TableLabels | None:
    """Read `cells` such as "Mass|Edema", if findings are expected or the `evidence` of a separator is certain.

    A name in `known_names` is never split. Uncertain `evidence` is an error.
    """
    if options.several_labels != "findings":
        return None
    if _expects_findings(options, like) or (evidence and evidence.is_certain):
        separator = evidence.separator if evidence else DEFAULT_SEPARATOR
        return _parse_lists(options, column, cells, separator, known_names, is_external=like is not None)
    if not evidence:
        return None
    names = {name for cell in set(cells) if not is_missing(cell) for name in split_list(cell, evidence.separator)}
    raise UqbenchError(
        f"In {table}, the {column} {evidence.example!r} may be one class or a list of findings. Give "
        f"{format_setting('findings', ','.join(sorted(names)))}, or {format_setting('classes', evidence.example)} if "
        "it is a class."
    )


def merge_repeated_rows(labels: TableLabels, rows: Sequence[Row], case_ids: Sequence[str]) -> TableLabels:
    """Return `labels` with the union of a case's findings in all its rows, as in a table with a row for each box.

    `case_ids` has the case of each of `rows`.
    """
    indices_by_case = collections.defaultdict(list)
    for index, case_id in enumerate(case_ids):
        indices_by_case[case_id].append(index)
    conflicts = [
        indices
        for indices in indices_by_case.values()
        if len(indices) > 1 and len({labels.texts[index] for index in indices}) > 1
    ]
    if not conflicts or len(labels.columns) > 1:
        return labels
    texts = list(labels.texts)
    findings = labels.findings
    if not findings:
        classes = sorted(set(filter(None, texts)), key=str.casefold)
        findings = [name for name in classes if not is_no_finding_label(name)]
        if get_label_key(NO_FINDING) not in map(get_label_key, classes):
            first_index, *other_indices = conflicts[0]
            index = next(index for index in other_indices if texts[index] != texts[first_index])
            raise rows[index].error(
                f"{case_ids[index]} is listed on line {rows[first_index].line} too, with another label. If "
                f"each row adds a finding, give {format_setting('findings', ','.join(findings))}"
            )
        texts = [NO_FINDING if text and text not in findings else text for text in texts]
    for indices in conflicts:
        states: dict[str, bool | None] = dict.fromkeys(findings, False)
        for text in filter(None, (texts[index] for index in indices)):
            states |= {name: states[name] or state for name, state in findings_in(text).items()}
        for index in indices:
            texts[index] = findings_label(states)
    return TableLabels(labels.columns, texts, findings)


def find_saved_finding_columns(titles: Mapping[str, str]) -> dict[str, str]:
    """Return the finding of each column of a saved manifest that holds one. `titles` has each column's header."""
    return {name: title[len(FINDING_PREFIX) :] for name, title in titles.items() if name.startswith(FINDING_PREFIX)}


def read_saved_label(row: Row, finding_by_column: Mapping[str, str]) -> str | None:
    """Return the label in a `row` of a saved manifest, from the indicator columns in `finding_by_column`."""
    return findings_label(
        {name: parse_indicator_cell(row, column, blank=None) for column, name in finding_by_column.items()}
    )


def resolve_findings(manifest: Manifest, label_counts: Mapping[str, int], options: ClassOptions) -> dict[str, Any]:
    """Check the findings of `manifest`, and return the fields of `Traits` that describe them."""
    findings = manifest.findings
    if len(findings) > MOST_CLASSES:
        raise UqbenchError(f"{manifest.origin} has {len(findings)} findings, and {MOST_CLASSES} are the limit.")
    if list(manifest.column_roles.values()).count("labels") == 1:
        finding_counts: collections.Counter[str] = collections.Counter()
        for label, count in label_counts.items():
            finding_counts.update(dict.fromkeys(findings_in(label), count))
        check_typos(manifest.origin, finding_counts, options.classes)
    manifest.decisions.append(f"A case may have any of the findings {', '.join(findings)}.")
    return {"classes": findings, "findings": True}


def _expects_findings(options: ColumnOptions, like: Traits | None) -> bool:
    return bool(options.findings or (like and like.findings))


def _read_one_hot_columns(columns: list[str], rows: Iterable[Row]) -> TableLabels | None:
    if len(columns) < 2:
        return None
    marked_columns = [[name for name in columns if row.number(name)] for row in rows]
    if any(len(names) != 1 for names in marked_columns):
        return None
    return TableLabels(columns, [names[0] for names in marked_columns])


def _read_finding_columns(options: ColumnOptions, columns: list[str], rows: Sequence[Row]) -> TableLabels:
    """Read a column for each finding. One such as `No Finding` is skipped, unless `data.findings` is set."""
    blank_state = _STATE_BY_OPTION[options.blank]
    uncertain_state = _STATE_BY_OPTION[options.uncertain]
    column_by_finding = {
        rows[0].titles[column]: column for column in columns if options.findings or not is_no_finding_label(column)
    }
    row_states = (
        {
            name: parse_indicator_cell(row, column, blank_state, uncertain_state)
            for name, column in column_by_finding.items()
        }
        for row in rows
    )
    return TableLabels(columns, list(map(findings_label, row_states)), list(column_by_finding))


def _parse_lists(
    options: ColumnOptions,
    column: str,
    cells: Sequence[str],
    separator: str,
    known_names: Sequence[str],
    *,
    is_external: bool,
) -> TableLabels:
    """Read a list of findings in each cell. An empty cell has none, unless other cells say that in words."""
    known_keys = set(map(get_label_key, known_names))
    states_by_cell = {cell: listed_findings(cell, separator, known_keys) for cell in set(cells)}
    unified = unify_labels(name for cell in cells for name in states_by_cell[cell])
    name_by_key = {get_label_key(name): name for name in sorted(set(unified.values()), key=str.casefold)}
    requested_keys = list(map(get_label_key, options.findings))
    for name, key in zip(options.findings, requested_keys, strict=True):
        if key not in name_by_key and not is_external:
            raise unknown("finding", name, name_by_key.values())
        # A misspelled finding would otherwise count as absent.
        if typos := [other for other in unified if get_label_key(other) not in requested_keys and is_typo(other, name)]:
            raise UqbenchError(f"The finding {typos[0]!r} in the column {column} nearly equals {name!r}. Correct it.")
    findings = [name_by_key[key] for key in requested_keys if key in name_by_key] or list(name_by_key.values())
    blank_is_unknown = any(map(is_no_finding_label, states_by_cell))
    labels: dict[str, str | None] = {}
    for cell, states in states_by_cell.items():
        is_unknown = is_missing(cell) and (cell or blank_is_unknown)
        listed_states = {unified[name]: state for name, state in states.items() if unified[name] in findings}
        labels[cell] = None if is_unknown else findings_label(dict.fromkeys(findings, False) | listed_states)
    return TableLabels([column], [labels[cell] for cell in cells], findings)
