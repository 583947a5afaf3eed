"""Builds the manifest of a table whose rows name image or volume files."""

import collections
import dataclasses
import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from uqbench.config.input_options import TableOptions, format_setting
from uqbench.data.columns import column_names, make_ambiguous_column_error, resolve_requested_column
from uqbench.data.contract import Source
from uqbench.data.manifest import channels, directory, masks, saved, table_rows
from uqbench.data.manifest.locator import FileLocator
from uqbench.data.manifest.model import Manifest, ManifestCase
from uqbench.data.manifest.table_rows import UserTable
from uqbench.data.scans import Scan
from uqbench.io.archives import IMAGE_SUFFIXES, VOLUME_SUFFIXES, File
from uqbench.io.table import Row, column_name
from uqbench.io.tiff_stacks import get_sidecar_name
from uqbench.util.errors import UqbenchError

NO_ROW = "named by no row"
_PROBED_ROW_COUNT = 12
_FIRST_AXIS = re.compile(r"((?:cent(?:re|er|roid)|coord|pos|position|world|voxel|index)?_?)([xi])(_?mm)?")


def scan_table(source: Source, options: TableOptions) -> Manifest:
    """Return the manifest of a table whose rows name image or volume files. The table may be a saved manifest.

    source: its `root` is the table, or a directory or zip that contains it.
    options: the dataset's `data.*` settings.
    """
    first_path_column = options.path_column.split(",")[0] if options.path_column else None
    table = table_rows.open_user_table(source, options, first_path_column)
    if saved.is_saved_manifest(table.rows):
        manifest = saved.read_saved_manifest(table.file, table.rows, options.kind)
    else:
        manifest = _TableScanner(table, options, source).scan()
    source.watched.extend(dict.fromkeys(path for case in manifest.cases for path in _list_watched_paths(case.scan)))
    return manifest


class _TableScanner:
    """Infers which columns of `table` refer to files, and resolves each row to its scans."""

    def __init__(self, table: UserTable, options: TableOptions, source: Source) -> None:
        self.table = table
        self.options = options
        self.source = source
        self.manifest = Manifest(str(table.file), from_table=True)
        self._is_directory_column: dict[str, bool] = {}
        if options.paths_from:
            root = Path(options.paths_from).expanduser().resolve()
            self.locator = FileLocator(File(table.file.name, root / table.file.base), Source(root))
        else:
            self.locator = FileLocator(table.file, table.search_source)

    def scan(self) -> Manifest:
        """Return the table's manifest, and add the searched directories to `source.watched`."""
        manifest = self.manifest
        rows = self.table.rows
        path_columns, mask_columns = self._find_file_columns()
        manifest.is_volume = self._refers_to_volumes(path_columns[0])
        if len(path_columns) > 1 and not manifest.is_volume:
            raise UqbenchError("Several columns of paths are the channels of a volume, and these lead to images.")
        manifest.column_roles = dict.fromkeys(path_columns, "paths")
        files_by_column = [self._find_image_files(column) for column in path_columns]
        if manifest.is_volume:
            scans_by_row = self._read_volume_scans(path_columns, files_by_column, mask_columns)
        else:
            scans_by_row = [
                self._read_image_scans(row, path_columns[0], files)
                for row, files in zip(rows, files_by_column[0], strict=True)
            ]
            for column in mask_columns:
                mask_files = (file for cell in self.table.values[column] for file in self._find_files(column, cell))
                manifest.exclude(dict.fromkeys(mask_files), "mask", directory.MASK)
            manifest.column_roles |= dict.fromkeys(mask_columns, "masks")
        first_scans = [scans[0] for scans in scans_by_row]
        row_cases = table_rows.read_cases(manifest, self.table, first_scans, self.options, self.source)
        self._add_cases(row_cases, scans_by_row, path_columns[0])
        used_files = {file for case in manifest.cases for files in case.scan.channels for file in files}
        matched_files = (file for column_files in files_by_column for files in column_files for file in files)
        unused_files = dict.fromkeys(file for file in matched_files if file not in used_files)
        manifest.exclude(unused_files, "ignored", directory.NO_CHANNEL)
        self._exclude_unlisted_files()
        self.source.watched.extend(self.locator.list_searched_directories())
        return manifest

    def _probe_column(self, column: str) -> list[list[File]]:
        """Return the files that a sample of the cells of `column` name."""
        return [self._find_files(column, cell) for cell in self._sample_cells(column)]

    def _sample_cells(self, column: str) -> Sequence[str]:
        cells = self.table.values[column]
        return cells[:: math.ceil(len(cells) / _PROBED_ROW_COUNT)]

    def _find_files(self, column: str, cell: str) -> list[File]:
        if column not in self._is_directory_column:
            self._is_directory_column[column] = self.locator.refers_to_directories(self._sample_cells(column))
        return self.locator.find_files(cell, prefers_directory=self._is_directory_column[column])

    def _refers_to_volumes(self, column: str) -> bool:
        if self.options.kind != "auto":
            return self.options.kind == "volumes"
        files = next(filter(None, self._probe_column(column)), [])
        if len(files) > 1 and all(map(channels.is_dicom_file, files)):
            return channels.is_series(files)
        return any(map(channels.is_volume_file, [*filter(File.is_volume, files), *files][:1]))

    def _find_file_columns(self) -> tuple[list[str], list[str]]:
        """Return the columns that refer to images, which for volumes are channels, and those that refer to masks."""
        options = self.options
        values = self.table.values
        table = self.table.file
        named_columns = [name for name in column_names("path") if name in values]
        if options.path_column:
            is_one_name = column_name(options.path_column) in values
            requested_names = [options.path_column] if is_one_name else options.path_column.split(",")
            path_columns = [resolve_requested_column(name, list(values), table) for name in requested_names]
        else:
            path_columns = ["path"] if named_columns == ["path"] else []

        # Whole numbers, such as labels or ages, would match 1.png and 2.png by chance. Paths mostly differ.
        def is_file_column_candidate(name: str) -> bool:
            cells = values[name]
            if name in named_columns or masks.is_mask_name(name) or name == column_name(options.mask_column):
                return any(re.search(r"[./]\D", cell) for cell in cells) or name in named_columns
            if path_columns or named_columns:  # Then only a column of whole file names can be another channel or mask.
                return max(cells, key=len).lower().endswith((*IMAGE_SUFFIXES, *VOLUME_SUFFIXES))
            return len(set(cells)) > len(cells) / 4

        def probe_file_columns(names: Sequence[str]) -> dict[str, list[list[File]]]:
            """Return the sampled files of each of the columns `names` in which most cells match a file."""
            probes = {name: self._probe_column(name) for name in names}
            return {name: probe for name, probe in probes.items() if sum(map(bool, probe)) > len(probe) / 2}

        probes = probe_file_columns(
            [name for name in values if name not in path_columns and is_file_column_candidate(name)]
        )
        mask_columns = [name for name, probe in probes.items() if self._refers_to_masks(name, probe)]
        if not path_columns:
            image_probes = {name: probe for name, probe in probes.items() if name not in mask_columns}
            if not image_probes and named_columns:
                varied_columns = [name for name, cells in values.items() if len(set(cells)) > len(cells) / 4]
                image_probes = probe_file_columns([name for name in varied_columns if name not in probes])
            if not image_probes and mask_columns:  # The masks are the images, as in a dataset of shapes.
                image_probes = {name: probes[name] for name in mask_columns if not masks.is_mask_name(name)}
            path_columns = self._choose_path_columns(image_probes, named_columns)
        if options.mask_column != "auto":
            mask_columns = list(filter(None, [resolve_requested_column(options.mask_column, list(values), table)]))
        return path_columns, [name for name in mask_columns if name not in path_columns]

    def _refers_to_masks(self, column: str, probe: Sequence[Sequence[File]]) -> bool:
        if masks.is_mask_name(column):
            return True
        files = [file for files in probe for file in files]
        return self.options.masks == "auto" and masks.are_masks(files) and masks.are_masks(max(probe, key=len))

    def _choose_path_columns(self, probes: dict[str, list[list[File]]], named_columns: list[str]) -> list[str]:
        """Return the one column of `probes` that refers to images, or all if they refer to different volumes."""
        if not probes:
            if named_columns:
                return named_columns[:1]
            raise UqbenchError(
                f"No column of {self.table.file} names images in or below its directory. If they are elsewhere, "
                f"give {format_setting('paths_from', 'DIRECTORY')}."
            )
        # A column of whole file names is preferred to one of ids, such as the patient's, that only match those files.
        exact_probes = {
            name: probe
            for name, probe in probes.items()
            if any(self.locator.is_exact_match(cell, file) for cell in self.table.values[name][:1] for file in probe[0])
        }
        probes = exact_probes or probes
        first_files = [set(probe[0]) for probe in probes.values()]
        are_disjoint = len(set().union(*first_files)) == sum(map(len, first_files))
        if are_disjoint and all(map(self._refers_to_volumes, probes)):
            return list(probes)
        # Of a patient's id and a study's, the finer one gives each row its own files.
        distinct_counts = {name: len(set(self.table.values[name])) for name in probes}
        finest_columns = [name for name in probes if distinct_counts[name] == max(distinct_counts.values())]
        probes = {name: probes[name] for name in [name for name in named_columns if name in probes] or finest_columns}
        first_name, first_probe = next(iter(probes.items()))
        if any(probe != first_probe for probe in probes.values()):
            raise make_ambiguous_column_error(
                self.table.file, "the paths", list(probes), format_setting("path_column", first_name)
            )
        return [first_name]

    def _find_image_files(self, column: str) -> list[list[File]]:
        """Return for each row the files that its cell in `column` names, without the masks among several."""
        files_by_row = []
        for row in self.table.rows:
            files = self._find_files(column, row.text(column))
            if not files:
                raise row.error(f"there is no image {row.text(column)}")
            files_by_row.append(list(map(File.as_volume, files)) if self.options.kind == "volumes" else files)
        candidates = list(dict.fromkeys(file for files in files_by_row if len(files) > 1 for file in files))
        images = set(directory.exclude_masks(self.manifest, candidates, self.options))
        for index, (row, files) in enumerate(zip(self.table.rows, files_by_row, strict=True)):
            if len(files) > 1:
                files = [file for file in files if file in images] or files
                directories = self.locator.list_matched_directories(row.text(column), files)
                if len(directories) > 1 and not any(map(File.is_volume, files)):
                    raise row.error(
                        f"{row.text(column)} may be the directory {directories[0]} or {directories[1]}. To search only "
                        f"one of them, give {format_setting('paths_from', 'DIRECTORY')}"
                    )
                exact_files = [file for file in files if self.locator.is_exact_match(row.text(column), file)]
                files_by_row[index] = _collapse_identical_files(exact_files) if exact_files else files
        return files_by_row

    def _read_image_scans(self, row: Row, column: str, files: Sequence[File]) -> list[Scan]:
        """Return a scan for each image of a directory or an id. A file's name must fit only one."""
        if len(files) > 1 and self.locator.is_exact_match(row.text(column), files[0]):
            raise row.error(f"{row.text(column)} may be {files[0]} or {files[1]}")
        if [masks.get_stem(file) for file in files[:2]] == [f"{row.text(column)}_000{n}".casefold() for n in (0, 1)]:
            if len(files) != 3:
                raise row.error(f"{row.text(column)} has {len(files)} channels, and an image has 1 or 3")
            return [Scan(row.text(column), [[file] for file in files])]
        return [Scan(file.name, [[file]]) for file in files]

    def _read_volume_scans(
        self, columns: Sequence[str], files_by_column: Sequence[Sequence[list[File]]], mask_columns: Sequence[str]
    ) -> list[list[Scan]]:
        """Return the scans of each row."""
        if len(mask_columns) > 1:
            raise make_ambiguous_column_error(
                self.table.file, "the mask", mask_columns, format_setting("mask_column", mask_columns[0])
            )
        centre_columns = [] if mask_columns else self._find_centre_columns()
        self.manifest.column_roles |= dict.fromkeys(mask_columns, "masks") | dict.fromkeys(centre_columns, "centres")
        scans: list[list[Scan]] = []
        for row, *row_files in zip(self.table.rows, *files_by_column, strict=True):
            if len(columns) == 1 and (multiple_scans := self._find_multiple_scans(row_files[0])):
                row_scans, names = multiple_scans
            else:
                named_channels = [
                    channel
                    for column, files in zip(columns, row_files, strict=True)
                    for channel in self._read_channels(row, column, files, is_only_column=len(columns) == 1)
                ]
                names = [name for name, _ in named_channels]
                _, first_channel_files = named_channels[0]
                first_file = first_channel_files[0]
                cell = row.text(columns[0])
                scan_name = first_file.name if self.locator.is_exact_match(cell, first_file) else cell
                row_scans = [Scan(scan_name, [files for _, files in named_channels])]
            if not scans:
                self.manifest.channel_names = names if all(names) else ()
            elif self.manifest.channel_names and names != self.manifest.channel_names:
                expected_names = ", ".join(self.manifest.channel_names)
                raise row.error(f"it has the channels {', '.join(names)}, and earlier rows have {expected_names}")
            scans.append([self._add_location(scan, row, mask_columns, centre_columns) for scan in row_scans])
        return scans

    def _find_multiple_scans(self, files: Sequence[File]) -> tuple[list[Scan], list[str]] | None:
        """Return the scans among one cell's `files` and their channels' names, if there are several, as of sessions."""
        if len(files) > 1 and self.options.series == ("each",):
            return channels.list_ungrouped_scans(files, self.options), []
        volume_files = list(filter(File.is_volume, files))
        if len(volume_files) < 2:
            return None
        options = directory.apply_run_channel_names(self.options, self.source, volume_files)
        scans, names = channels.group_volume_files(volume_files, options, is_one_case=True)
        return (scans, names) if names and len(scans) > 1 else None

    def _read_channels(
        self, row: Row, column: str, files: list[File], *, is_only_column: bool
    ) -> list[tuple[str, list[File]]]:
        """Return the name and the files of each channel that one cell gives."""
        cell = row.text(column)
        default_name = "" if is_only_column else column
        volume_files = [file for file in files if file.is_volume()]
        if not volume_files:
            words = channels.get_series_words(self.options) if len(files) > 1 else ()
            dicom_files = list(filter(channels.is_dicom_file, files))
            series = channels.select_series(dicom_files, words, f"{cell} ({row.path}, line {row.line})")
            return list(zip(words or [default_name], series, strict=True))
        has_words = bool(channels.get_series_words(self.options))
        if len(volume_files) == 1 and (not has_words or self.locator.is_exact_match(cell, volume_files[0])):
            return [(default_name, volume_files)]
        options = directory.apply_run_channel_names(self.options, self.source, volume_files)
        scans, names = channels.group_volume_files(volume_files, options, is_one_case=True)
        if len(scans) > 1:
            advice = (
                ""
                if self.locator.is_exact_match(cell, volume_files[0])
                else ". data.series names the channels, or is each"
            )
            raise row.error(f"{cell} may be {scans[0].channels[0][0]} or {scans[1].channels[0][0]}{advice}")
        return list(zip(names, map(list, scans[0].channels), strict=True))

    def _find_centre_columns(self) -> list[str]:
        """Return the three columns of a centre's coordinates, such as x, y and z, or an empty list."""
        for match in filter(None, map(_FIRST_AXIS.fullmatch, self.table.values)):
            columns = [f"{match[1]}{axis}{match[3] or ''}" for axis in ("xyz" if match[2] == "x" else "ijk")]
            if self.options.centre != "none" and set(columns) <= self.table.values.keys():
                return columns
        return []

    def _add_location(self, scan: Scan, row: Row, mask_columns: Sequence[str], centre_columns: Sequence[str]) -> Scan:
        """Return `scan` with the mask or centre of `row`, if the table has one."""
        if mask_columns:
            cell = row.text(mask_columns[0])
            files = self._find_files(mask_columns[0], cell)
            if len(files) > 1 and all(map(channels.is_dicom_file, files)):
                return dataclasses.replace(scan, name=f"{scan.name}@{cell}", mask=files)
            files = _collapse_identical_files(
                [file for file in files if self.locator.is_exact_match(cell, file)] or files
            )
            if len(files) != 1:
                raise row.error(f"{cell} may be {files[0]} or {files[1]}" if files else f"there is no mask {cell}")
            return dataclasses.replace(scan, name=f"{scan.name}@{files[0].name}", mask=files)
        if not centre_columns:
            return scan
        centre = list(map(row.number, centre_columns))
        coordinates: Any = self.options.centre
        if coordinates == "auto" and re.search("mm$|world", centre_columns[0]):
            coordinates = "lps"
        elif coordinates == "auto" and re.search("voxel|index|i$", centre_columns[0]):
            coordinates = "voxel"
        name = f"{scan.name}@{','.join(f'{value:g}' for value in centre)}"
        return dataclasses.replace(scan, name=name, centre=centre, coordinates=coordinates)

    def _add_cases(
        self, row_cases: Sequence[ManifestCase], scans_by_row: Sequence[Sequence[Scan]], path_column: str
    ) -> None:
        """Add each scan once. The images that one cell names stay together, as a patient's."""
        manifest = self.manifest
        groups_by_cell = not manifest.has_patients and any(len(scans) > 1 for scans in scans_by_row)
        first_rows: dict[str, tuple[Row, ManifestCase]] = {}
        repeat_count = 0
        for row, row_case, scans in zip(self.table.rows, row_cases, scans_by_row, strict=True):
            if groups_by_cell:
                row_case.patient = row.text(path_column)
            for scan in scans:
                case = row_case if scan is row_case.scan else dataclasses.replace(row_case, scan=scan)
                first_row, first_case = first_rows.setdefault(scan.name, (row, case))
                if first_case is case:
                    case.inner_directories = table_rows.list_inner_directories(case)
                    manifest.cases.append(case)
                elif (case.label, case.patient, case.split) == (first_case.label, first_case.patient, first_case.split):
                    repeat_count += 1
                else:
                    raise row.error(
                        f"{scan.name} is listed on line {first_row.line} too, with another label, patient or split"
                    )
        if groups_by_cell:
            manifest.decisions.append(f"Each image that a cell of {path_column} leads to is a case, of one patient.")
        if repeat_count:
            manifest.notes.append(f"Rows that repeat an earlier one's image and label: {repeat_count}.")

    def _exclude_unlisted_files(self) -> None:
        """Record the image files that no row names, in the directories of the cases."""
        listed_names = collections.defaultdict(set)
        files = [exclusion.file for exclusion in self.manifest.exclusions]
        for case in self.manifest.cases:
            files += [file for channel in (*case.scan.channels, case.scan.mask) for file in channel]
        for file in files:
            if not file.member:
                parent, name = os.path.split(file.path)
                listed_names[parent].add(name)
        for parent, names in listed_names.items():
            others = [File(name, Path(parent, name)) for name in sorted(set(os.listdir(parent)) - names)]
            images = [file for file in others if file.suffix in IMAGE_SUFFIXES | VOLUME_SUFFIXES]
            self.manifest.exclude((file for file in images if not file.name.startswith(".")), "ignored", NO_ROW)


def _collapse_identical_files(files: list[File]) -> list[File]:
    """Return the first of `files` alone, if the others have the same bytes."""
    return files[:1] if all(file.read() == files[0].read() for file in files[1:]) else files


def _list_watched_paths(scan: Scan) -> Iterator[Path]:
    """Return all paths whose change changes `scan`, with a series' directory and the voxels of a detached header."""
    for files in filter(None, (*scan.channels, scan.mask)):
        yield from (file.path for file in files)
        if len(files) > 1 and not files[0].member:
            yield files[0].path.parent
        if files[0].name.lower().endswith((".mhd", ".nhdr", ".hdr")):
            yield from (files[0].path.with_suffix(suffix) for suffix in (".raw", ".zraw", ".raw.gz", ".img"))
        elif files[0].is_stack:
            yield files[0].path.with_name(get_sidecar_name(files[0]))
