"""Reads a manifest that was saved, and perhaps edited. Nothing is inferred from its rows."""

import collections
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from uqbench.data.columns import side_of
from uqbench.data.identifiers import normalize_ids
from uqbench.data.labels import is_missing, unify_labels
from uqbench.data.manifest import multilabel
from uqbench.data.manifest.channels import is_volume_file
from uqbench.data.manifest.model import CASE_COLUMNS, CENTRE_COLUMNS, META_PREFIX, Manifest, ManifestCase
from uqbench.data.scans import Scan
from uqbench.io.archives import File
from uqbench.io.table import Row
from uqbench.util.errors import UqbenchError

_ROLES = ("image", "channel", "mask", "ignored")
_COORDINATES = ("auto", "lps", "ras", "voxel")


def is_saved_manifest(rows: Sequence[Row]) -> bool:
    """Return whether `rows` have the columns that `Manifest.write_csv` writes."""
    return {"path", "role", "case"} <= rows[0].titles.keys()


def read_saved_manifest(table: File, rows: Sequence[Row], data_kind: str) -> Manifest:
    """Return the manifest whose files are the `rows` of `table`. `data_kind` is `data.kind`."""
    titles = rows[0].titles
    finding_by_column = multilabel.find_saved_finding_columns(titles)
    known_columns = {*CASE_COLUMNS, *CENTRE_COLUMNS, *finding_by_column, "label", "reason"}
    meta_columns = {name.removeprefix(META_PREFIX): name for name in titles if name not in known_columns}
    manifest = Manifest(
        str(table),
        from_table=True,
        findings=list(finding_by_column.values()),
        column_roles=dict.fromkeys(meta_columns, "metadata"),
        column_titles={key: titles[name][len(name) - len(key) :] for key, name in meta_columns.items()},
        has_patients=True,
        is_declared=True,
        decisions=["The table is a manifest, so its roles, labels, patients and splits are used unchanged."],
    )
    rows_by_case = collections.defaultdict(list)
    for row in rows:
        role = row.text("role").lower()
        if role not in _ROLES:
            raise row.error(f"role is {row.text('role')!r}; expected one of {', '.join(_ROLES)}")
        if role == "ignored" or (role == "mask" and not row.cells.get("case")):
            file = File(row.text("path"), Path(row.text("path")))
            manifest.exclude([file], "mask" if role == "mask" else "ignored", row.cells.get("reason") or role)
        else:
            rows_by_case[row.cells.get("case") or row.text("path")].append(row)

    class_labels = []
    for case_id, case_rows in rows_by_case.items():
        first_row = case_rows[0]
        _check_agreement(case_id, case_rows, ["label", "patient", "split", *finding_by_column])
        scan = _read_scan(manifest, case_id, case_rows, table.path.parent)
        if scan is None:
            continue
        if finding_by_column:
            label = multilabel.read_saved_label(first_row, finding_by_column)
        else:
            label = None if is_missing(first_row.cells.get("label", "")) else first_row.cells["label"]
            class_labels.append(label)
        split = side_of(first_row, "split") if first_row.cells.get("split") else None
        meta = {key: first_row.cells.get(name, "") for key, name in meta_columns.items()}
        manifest.cases.append(ManifestCase(scan, label, first_row.cells.get("patient", ""), split, meta=meta))
    if not manifest.cases:
        raise UqbenchError(f"{table} has no row whose role is image or channel.")

    patients = normalize_ids([case.patient or "" for case in manifest.cases])
    labels = unify_labels(filter(None, class_labels))
    for case, patient in zip(manifest.cases, patients, strict=True):
        case.patient = patient
        case.label = labels.get(case.label, case.label) if case.label else case.label
    first_case = manifest.cases[0]
    is_series = len(first_case.scan.channels[0]) > 1
    manifest.is_volume = data_kind == "volumes" or (
        data_kind == "auto" and (is_series or is_volume_file(first_case.file))
    )
    if manifest.is_volume:
        for case in manifest.cases:
            volume_channels = [list(map(File.as_volume, files)) for files in case.scan.channels]
            case.scan = dataclasses.replace(case.scan, channels=volume_channels)
    return manifest


def _check_agreement(case_id: str, rows: Sequence[Row], columns: Sequence[str]) -> None:
    """Raise an error if the `rows` of one case differ in any of `columns`."""
    for row in rows[1:]:
        for column in columns:
            if row.cells.get(column, "") != rows[0].cells.get(column, ""):
                raise row.error(f"the case {case_id} has another {column} on line {rows[0].line}")


def _read_scan(manifest: Manifest, case_id: str, rows: Sequence[Row], directory: Path) -> Scan | None:
    """Return the files of one case, or None if only its mask is left. The first case names `manifest`'s channels."""
    channels: dict[str, list[File]] = collections.defaultdict(list)
    mask_files: list[File] = []
    for row in rows:
        files = mask_files if row.text("role").lower() == "mask" else channels[row.cells.get("channel", "")]
        files.append(_locate_file(row, directory))
    if not channels:
        manifest.exclude(mask_files, "mask", "a mask")
        return None
    if not manifest.cases and "" not in channels:
        manifest.channel_names = list(channels)
    channel_names = list(manifest.channel_names) or [""]
    if sorted(channels) != sorted(channel_names):
        raise rows[0].error(f"the case {case_id} has the channels {list(channels)}, and others have {channel_names}")
    scan = Scan(case_id, [channels[name] for name in channel_names], mask=mask_files)
    if not rows[0].cells.get(CENTRE_COLUMNS[0]):
        return scan
    coordinates: Any = rows[0].text("coordinates").lower()
    if coordinates not in _COORDINATES:
        raise rows[0].error(f"coordinates is {coordinates!r}; expected one of {', '.join(_COORDINATES)}")
    return dataclasses.replace(scan, centre=list(map(rows[0].number, CENTRE_COLUMNS[:3])), coordinates=coordinates)


def _locate_file(row: Row, directory: Path) -> File:
    """Return the file of `row`, which may be a member of a zip."""
    path = directory / row.text("path")
    if path.is_file():
        return File(path.name, path)
    for parent in path.parents:
        if parent.suffix.lower() == ".zip" and parent.is_file():
            return File(path.name, parent, path.relative_to(parent).as_posix())
    raise row.error(f"there is no file {path}")
