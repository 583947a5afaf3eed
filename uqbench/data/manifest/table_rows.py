"""Finds the user's table, and reads each row's label, patient, split and other cells."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass

from uqbench.config.input_options import ColumnOptions, format_setting
from uqbench.data.columns import (
    CellsByColumn,
    column_names,
    find_split_column,
    is_person_column,
    make_ambiguous_column_error,
    patient_column,
    resolve_requested_column,
    side_of,
)
from uqbench.data.contract import Side, Source, side_named
from uqbench.data.decoding import list_files
from uqbench.data.identifiers import has_lost_digits, normalize_ids
from uqbench.data.manifest import multilabel, site_labels
from uqbench.data.manifest.model import Manifest, ManifestCase, TableLabels
from uqbench.data.manifest.table_labels import read_labels
from uqbench.data.scans import Scan
from uqbench.io.archives import IMAGE_SUFFIXES, VOLUME_SUFFIXES, File
from uqbench.io.table import WORKBOOKS, NoHeaderError, Row, column_name, read_table
from uqbench.util.errors import UqbenchError, unknown

TABLE_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", *WORKBOOKS)


@dataclass(frozen=True)
class UserTable:
    """A table's `rows`, and the same cells by column as `values`. Files that it names are sought in `search_source`."""

    file: File
    search_source: Source
    rows: list[Row]
    values: CellsByColumn


def open_user_table(source: Source, options: ColumnOptions, path_column: str | None = None) -> UserTable:
    """Return the table that `source.root` is or holds.

    Its header is the first line that names the paths and the labels, or either, or else the first full one.
    """
    file, search_source = _find_table(source, options)
    path_names = [column_name(path_column)] if path_column else column_names("path")
    label_names = [column_name(options.label_column)] if options.label_column else column_names("label")
    for required_columns in ([path_names, label_names], [path_names + label_names]):
        with contextlib.suppress(NoHeaderError):
            rows = read_table(file, required_columns)
            break
    else:
        rows = read_table(file, [])
    if not rows:
        raise UqbenchError(f"{file} has no rows below its header.")
    rows = _restore_row_read_as_header(rows)
    columns = [name for name in dict.fromkeys(name for row in rows for name in row.cells) if name]
    return UserTable(file, search_source, rows, {name: [row.cells.get(name, "") for row in rows] for name in columns})


def _restore_row_read_as_header(rows: list[Row]) -> list[Row]:
    """Return `rows` under new column names if their header is a row too, as a path among its cells shows."""
    titles = rows[0].titles
    path_columns = [name for name, title in titles.items() if is_path(title)]
    if not path_columns:
        return rows
    new_names = {name: f"column_{number}" for number, name in enumerate(titles, 1)}
    if len(titles) == 2 and len(path_columns) == 1:
        new_names = {name: "path" if name in path_columns else "label" for name in titles}
    new_titles = {name: name for name in new_names.values()}
    first_row = Row(rows[0].path, rows[0].line - 1, titles)
    return [
        Row(row.path, row.line, {new_names[name]: row.cells.get(name, "") for name in titles}, new_titles)
        for row in (first_row, *rows)
    ]


def is_path(text: str) -> bool:
    """Return whether the cell `text` looks like the path of an image or a volume."""
    has_directories = len(re.findall(r"[/\\]", text)) > 1 and any(map(str.isdecimal, text))
    return has_directories or text.lower().endswith((*IMAGE_SUFFIXES, *VOLUME_SUFFIXES))


def scan_rows(source: Source, options: ColumnOptions) -> Manifest:
    """Return a manifest with a case for each row of a table, for data that are not image files.

    A case's id is its cell in a column of unique paths or ids, or else its row's index. Its `file` is the table.

    source: its `root` is the table, or a directory or zip that contains it.
    options: the dataset's `data.*` settings.
    """
    table = open_user_table(source, options)
    row_count = len(table.rows)
    id_columns = [
        name for name in (*column_names("path"), "id") if len(set(table.values.get(name, ())) - {""}) == row_count
    ]
    ids = table.values[id_columns[0]] if id_columns else [f"{index:08}" for index in range(row_count)]
    manifest = Manifest(str(table.file), from_table=True, column_roles=dict.fromkeys(id_columns[:1], "paths"))
    scans = [Scan(case_id, [[File(case_id, table.file.path)]]) for case_id in ids]
    manifest.cases = read_cases(manifest, table, scans, options, source)
    for case in manifest.cases:
        case.inner_directories = list_inner_directories(case)
    source.watched.append(table.file.path)
    return manifest


def read_cases(
    manifest: Manifest, table: UserTable, scans: Sequence[Scan], options: ColumnOptions, source: Source
) -> list[ManifestCase]:
    """Return a case for each row and its scan. The columns with no role in `manifest` yet get theirs."""
    roles = manifest.column_roles
    rows = table.rows
    first_column = next(iter(roles), None)  # An id that leads to the files may name the patient too.
    values = {name: cells for name, cells in table.values.items() if name not in roles or name == first_column}
    labels = TableLabels([], [None] * len(rows))
    splits: Sequence[Side | None] = [None] * len(rows)
    if source.needs_labels:
        if source.like and source.allows_unlabelled:
            labels = site_labels.read_site_labels(options, values, rows, table.file, source.like, list(roles))
        else:
            labels = read_labels(options, values, rows, table.file, source.like, list(roles))
        labels = multilabel.merge_repeated_rows(labels, rows, [scan.name for scan in scans])
        roles |= dict.fromkeys(labels.columns, "labels")
        if labels.columns:
            manifest.origin = f"{table.file} (labels in {', '.join(labels.columns)})"
        manifest.findings = labels.findings
        if options.split_column == "auto":
            unused_values = {name: cells for name, cells in values.items() if name not in labels.columns}
            split_column = find_split_column(unused_values, table.file, format_setting)
        else:
            split_column = resolve_requested_column(options.split_column, list(table.values), table.file)
        if split_column:
            roles[split_column] = "the split"
            splits = [side_of(row, split_column) for row in rows]

    candidates = {name: cells for name, cells in values.items() if roles.get(name) in (None, "paths")}
    patient_name = _choose_patient_column(table, candidates, labels.texts, scans, options, source)
    patients = _read_patients(table, patient_name) if patient_name else [None] * len(rows)
    manifest.has_patients = bool(patient_name)
    columns_by_role = {role: [name for name in roles if roles[name] == role] for role in roles.values()}
    if patient_name:
        roles.setdefault(patient_name, "patients")
        columns_by_role["patients"] = [patient_name]
    assignments = "; ".join(f"{', '.join(names)} for {role}" for role, names in columns_by_role.items())
    manifest.decisions.append(f"Columns taken: {assignments}.")

    meta_values = {name: cells for name, cells in table.values.items() if name not in roles}
    roles |= dict.fromkeys(meta_values, "metadata")
    manifest.column_titles = rows[0].titles
    return [
        ManifestCase(scan, label, patient, split, meta={name: cells[index] for name, cells in meta_values.items()})
        for index, (scan, label, patient, split) in enumerate(zip(scans, labels.texts, patients, splits, strict=True))
    ]


def list_inner_directories(case: ManifestCase) -> list[str]:
    """Return the directories of a table's `case` that name neither a split nor its class."""
    return [name for name in case.file.folders if name != case.label and not side_named(name)]


def _choose_patient_column(
    table: UserTable,
    candidates: CellsByColumn,
    labels: Sequence[str | None],
    scans: Sequence[Scan],
    options: ColumnOptions,
    source: Source,
) -> str:
    """Return the patient column that `options` name or that is inferred among `candidates`, or "" for none."""
    if options.patient_pattern:
        return ""
    # Each scan counts once. A column that varies between its rows, such as a reader's id, names no patient.
    index_by_scan = {scan.name: index for index, scan in enumerate(scans)}
    if len(index_by_scan) < len(scans):
        labels = [labels[index] for index in index_by_scan.values()]
        candidates = {
            name: [cells[index] for index in index_by_scan.values()]
            for name, cells in candidates.items()
            if is_person_column(name)
            or all(cell == cells[index_by_scan[scan.name]] for cell, scan in zip(cells, scans, strict=True))
        }
    try:
        if options.patient_column == "auto":
            return patient_column(candidates, table.file, format_setting, labels if any(labels) else None)
        return resolve_requested_column(options.patient_column, list(table.values), table.file)
    except UqbenchError:
        if source.needs_labels:
            raise
        return ""  # Nothing is fitted on such a set, so no patient can leak.


def _read_patients(table: UserTable, column: str) -> list[str | None]:
    for row, cell in zip(table.rows, table.values[column], strict=True):
        if has_lost_digits(cell):
            raise row.error(f"the patient {cell!r} has lost digits, as in a spreadsheet. Save {column} as text")
    return normalize_ids(table.values[column])


def _find_table(source: Source, options: ColumnOptions) -> tuple[File, Source]:
    """Return the table, and where to look for its images."""
    if source.root.is_file() and source.root.suffix.lower() != ".zip":
        return File(source.root.name, source.root), Source(source.root.parent)
    tables = [file for file in list_files(source) if file.suffix in TABLE_SUFFIXES and not file.base.startswith("~$")]
    if options.table != "auto":
        named_tables = [file for file in tables if options.table in (file.name, file.base)]
        if not named_tables:
            raise unknown(f"table in {source.root}:", options.table, [file.name for file in tables])
        tables = named_tables
    tables = [file for file in tables if file.suffix not in WORKBOOKS] or tables
    if not tables:
        raise UqbenchError(f"{source.root} holds no .csv or .xlsx file. Give the table itself as --data-root.")
    if len(tables) > 1:
        names = [file.name for file in tables]
        raise make_ambiguous_column_error(source.root, "the cases", names, format_setting("table", names[0]))
    return tables[0], source
