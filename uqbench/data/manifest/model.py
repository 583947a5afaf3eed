"""The manifest: the cases in the user's data, and the role of every other file, row and column."""

import collections
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from uqbench.data.contract import Side
from uqbench.data.findings import format_indicator_cells
from uqbench.data.scans import Scan
from uqbench.io.archives import File
from uqbench.io.table import write_table

CASE_COLUMNS = ("path", "role", "case", "channel", "patient", "split")
CENTRE_COLUMNS = ("centre_1", "centre_2", "centre_3", "coordinates")
FINDING_PREFIX = "finding_"
META_PREFIX = "meta_"


@dataclass(slots=True)
class ManifestCase:
    """One case of a manifest.

    scan: its id, as `name`, and its files. An image is a scan of one channel and one file.
    label: its class; with several findings, the result of `findings_label`; or None if it is unlabelled.
    patient: its patient's id, if it is known.
    split: "train", "val" or "test", if the data declare a split.
    inner_directories: the directories of its path that name neither a class nor a split, and may name its patient.
    meta: its cells in the table's other columns.
    """

    scan: Scan
    label: str | None = None
    patient: str | None = None
    split: Side | None = None
    inner_directories: Sequence[str] = ()
    meta: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def from_image(cls, file: File) -> "ManifestCase":
        """Return an unlabelled case whose only file is the image `file`."""
        return cls(Scan(file.name, [[file]]))

    @property
    def file(self) -> File:
        """The first file of its first channel."""
        return self.scan.channels[0][0]


@dataclass(frozen=True)
class TableLabels:
    """The `columns` that hold the labels, each row's label, and the names of the `findings` if there are several."""

    columns: list[str]
    texts: list[str | None]
    findings: Sequence[str] = ()


@dataclass(frozen=True, slots=True)
class Exclusion:
    """A file that belongs to no case.

    file: the file.
    role: whether it is a mask, or is ignored for another reason.
    reason: a short phrase, such as "not an image".
    """

    file: File
    role: Literal["mask", "ignored"]
    reason: str


@dataclass
class Manifest:
    """The cases in a directory or a table, and the role of every other file and column.

    origin: names the directory or table in messages.
    cases: the cases, in order.
    exclusions: the files that are part of no case.
    from_table: the cases are the rows of a table.
    is_volume: the cases are volumes.
    channel_names: the names of a volume's channels, if they have any.
    findings: the names of the findings, if a case may have several.
    column_roles: each column's role, by its normalized name.
    column_titles: each column's header as written, by its normalized name.
    has_patients: a column or the layout gives the patients. Otherwise DICOM headers and paths are searched for them.
    is_declared: it was read from a saved manifest, so nothing is inferred.
    notes: sentences that are published with results.
    decisions: sentences about what was inferred, which are only printed.
    """

    origin: str
    cases: list[ManifestCase] = field(default_factory=list)
    exclusions: list[Exclusion] = field(default_factory=list)
    from_table: bool = False
    is_volume: bool = False
    channel_names: Sequence[str] = ()
    findings: Sequence[str] = ()
    column_roles: dict[str, str] = field(default_factory=dict)
    column_titles: Mapping[str, str] = field(default_factory=dict)
    has_patients: bool = False
    is_declared: bool = False
    notes: list[str] = field(default_factory=list)
    decisions: list[str] = field(default_factory=list)

    def exclude(self, files: Iterable[File], role: Literal["mask", "ignored"], reason: str) -> None:
        """Record that `files` are part of no case, with the `role` and `reason` that the saved manifest shows."""
        self.exclusions.extend(Exclusion(file, role, reason) for file in files)

    def summarize(self) -> dict[str, Any]:
        """Return the number of `files` in each role, of `excluded` files for each reason, and the `columns`' roles."""
        role_counts = collections.Counter[str](exclusion.role for exclusion in self.exclusions)
        for case in self.cases:
            role_counts["channel" if case.scan.channels[1:] else "image"] += sum(map(len, case.scan.channels))
            role_counts["mask"] += len(case.scan.mask)
        return {
            "files": dict(sorted((+role_counts).items())),
            "excluded": dict(collections.Counter(exclusion.reason for exclusion in self.exclusions)),
            "channels": list(self.channel_names),
            "columns": {self.column_titles.get(name, name): role for name, role in self.column_roles.items()},
        }

    def write_csv(self, path: Path) -> None:
        """Write one row for each file to `path`. `scan_table` reads the result without inferring anything."""
        has_centres = any(case.scan.centre is not None for case in self.cases)
        meta_keys = list(dict.fromkeys(key for case in self.cases for key in case.meta))
        header = [
            *CASE_COLUMNS,
            *([FINDING_PREFIX + name for name in self.findings] or ["label"]),
            *(CENTRE_COLUMNS if has_centres else ()),
            *(META_PREFIX + self.column_titles.get(key, key) for key in meta_keys),
            "reason",
        ]

        def generate_rows() -> Iterator[Sequence[object]]:
            for case in self.cases:
                scan = case.scan
                cells: list[object] = [case.patient or "", case.split or "", *self._format_label(case.label)]
                if has_centres:
                    cells += [*(scan.centre or ("", "", "")), scan.coordinates]
                cells += [case.meta.get(key, "") for key in meta_keys]
                role = "channel" if scan.channels[1:] else "image"
                for index, files in enumerate(scan.channels):
                    channel = self._get_channel_name(index, len(scan.channels))
                    yield from ([_format_path(file), role, scan.name, channel, *cells, ""] for file in files)
                yield from ([_format_path(file), "mask", scan.name, "", *cells, ""] for file in scan.mask)
            empty_cells = [""] * (len(header) - 3)
            for exclusion in self.exclusions:
                yield [_format_path(exclusion.file), exclusion.role, *empty_cells, exclusion.reason]

        write_table(path, header, generate_rows())

    def _get_channel_name(self, index: int, channel_count: int) -> str:
        if len(self.channel_names) == channel_count:
            return self.channel_names[index]
        return str(index + 1) if channel_count > 1 else ""

    def _format_label(self, label: str | None) -> Sequence[object]:
        return format_indicator_cells(label, self.findings) if self.findings else [label or ""]


def _format_path(file: File) -> str:
    """Return the path of `file`, with escapes for bytes that are not valid UTF-8, so that it can be saved."""
    return os.fsencode(str(file)).decode(errors="backslashreplace")
