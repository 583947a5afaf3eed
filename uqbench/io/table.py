"""Reads CSV files and workbooks in their common dialects, and writes CSV with spreadsheet formulas escaped."""

import collections
import contextlib
import csv
import gzip
import io
import itertools
import math
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from uqbench.io.archives import File
from uqbench.io.pictures import MAX_FILE_BYTES
from uqbench.util import files
from uqbench.util.errors import UqbenchError

MAX_ROWS = 5_000_000
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_MAX_HEADER_LINES = 20
_BOOLEAN_VALUES = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_AMBIGUOUS_COMMA = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_DELIMITERS = ",;\t|"
_FORMULA_PREFIX = re.compile(r"'*[=+\-@\t\r]")


class NoHeaderError(UqbenchError):
    """No line of a table names the columns that are required."""


@dataclass(frozen=True, slots=True)
class Row:
    """One row of a table. Column names are in lower case, with `_` for spaces and hyphens.

    path: the table's file.
    line: the row's line number in that file.
    cells: the text of each cell, by column name.
    titles: each column's header as written, by column name.
    """

    path: str
    line: int
    cells: Mapping[str, str]
    titles: Mapping[str, str] = field(default_factory=dict)

    def error(self, cause: str) -> UqbenchError:
        """Return an error whose message is `cause`, prefixed with the file and line number."""
        return UqbenchError(f"{self.path}, line {self.line}: {cause}.")

    def text(self, column: str) -> str:
        """Return the cell in `column`. Raise UqbenchError if it is empty."""
        if not self.cells.get(column):
            raise self.error(f"{column} is empty")
        return self.cells[column]

    def number(self, column: str) -> float:
        """Parse the cell in `column` as a finite number. Decimal commas, percentages, true and false are accepted."""
        text = self.text(column)
        value = parse_number(text)
        if math.isfinite(value):
            return value
        if _AMBIGUOUS_COMMA.fullmatch(text):
            raise self.error(f"the comma in {column} {text!r} may mark decimals or thousands; use a point")
        raise self.error(f"{column} is {text!r}, which is not a number")


def parse_number(text: str) -> float:
    """Return the number in `text`, in any form that `Row.number` accepts, or NaN."""
    if "," in text and _AMBIGUOUS_COMMA.fullmatch(text):
        return math.nan
    try:
        value = float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-").removesuffix("%"))
    except ValueError:
        return _BOOLEAN_VALUES.get(text.lower(), math.nan)
    return value / 100 if text[-1] == "%" else value


Columns = Sequence[str | Sequence[str]]
"""Required columns. Each is a name, or a sequence of alternative names."""


def column_name(text: str) -> str:
    """Normalise the header `text` to a column name: lower case, with `_` for spaces and hyphens."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", text).strip().lower())


@dataclass(frozen=True)
class Table:
    """`titles` maps each column's name to its header as written. The rows can be read once."""

    titles: dict[str, str]
    rows: Iterator[Row]


def read_table(file: Path | File, required: Columns, content: bytes | None = None) -> list[Row]:
    """Return the rows below a table's header, which is the first line that names all `required` columns.

    file: a CSV file, with any common delimiter, or a workbook.
    required: for each required column, its name or a sequence of alternative names.
    content: bytes to parse instead of reading `file`, such as after decompression.
    """
    return list(open_table(file, required, content).rows)


def open_table(
    file: Path | File, required: Columns, content: bytes | None = None, *, exact: tuple[str, ...] = ()
) -> Table:
    """Open a table as `read_table` does, but parse its rows lazily.

    Names with a prefix in `exact` keep their spelling if normalisation would make them equal, as with p_1 and p_-1.
    """
    names, titles, records = open_records(file, required, content, exact=exact)
    title_by_name = {name: title for name, title in zip(names, titles, strict=True) if name}
    path = str(file)
    rows = (Row(path, line, dict(zip(names, cells, strict=False)), title_by_name) for line, cells in records)
    return Table(title_by_name, rows)


def open_records(
    file: Path | File, required: Columns, content: bytes | None = None, *, exact: tuple[str, ...] = ()
) -> tuple[list[str], list[str], Iterator[tuple[int, list[str]]]]:
    """Return the column names, their titles as written, and an iterator of each row's line number and cells.

    The parameters are those of `open_table`. A column without a title, such as R's row names, has the name "".
    """
    path = str(file)
    file = File(file.name, file) if isinstance(file, Path) else file
    content = file.read() if content is None else content
    with _convert_csv_errors(path):
        if file.suffix.endswith(".gz") and content.startswith(b"\x1f\x8b"):
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_FILE_BYTES + 1)
            if len(content) > MAX_FILE_BYTES:
                raise UqbenchError(f"{path} unpacks to more than the limit of {MAX_FILE_BYTES >> 30} GiB for a file.")
        if file.suffix in WORKBOOKS:
            content = _convert_sheet_to_csv(path, content, required)
            encoding = "utf-8"
        else:
            encoding = _detect_encoding(path, content)
        stream = io.TextIOWrapper(io.BytesIO(content), encoding=encoding)
        first_lines = list(itertools.islice(stream, 2 * _MAX_HEADER_LINES))
        header_index, delimiter, titles = _find_header(path, first_lines[:_MAX_HEADER_LINES], required)
        if _has_row_names(first_lines[header_index + 1 :], delimiter, len(titles)):
            titles = ["", *titles]

        def open_reader() -> Any:
            stream.seek(0)
            lines = itertools.islice(stream, header_index + 1, None)
            return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)

        line_break_count = content.count(b"\n") + content.count(b"\r")
        if line_break_count > MAX_ROWS and next(itertools.islice(filter(any, open_reader()), MAX_ROWS, None), None):
            raise UqbenchError(f"{path} has more than the limit of {MAX_ROWS:,} rows.")

    def iterate_records() -> Iterator[tuple[int, list[str]]]:
        reader = open_reader()
        with _convert_csv_errors(path):
            for raw_cells in reader:
                cells = [_unescape_formula(cell.strip()) if "'" in cell else cell.strip() for cell in raw_cells]
                if not any(cells) or cells == titles:
                    continue
                line = header_index + 1 + reader.line_num
                if len(cells) > len(titles) and any(cells[len(titles) :]):
                    raise UqbenchError(
                        f"{path}, line {line}: it has {len(cells)} cells under {len(titles)} columns; "
                        f"quote any {delimiter!r}, and give row names a header cell."
                    )
                yield line, cells

    return _make_column_names(path, titles, exact), titles, iterate_records()


def _make_column_names(path: str, titles: Sequence[str], exact: tuple[str, ...]) -> list[str]:
    names = [column_name(title) for title in titles]
    counts = collections.Counter(names)
    for index, name in enumerate(names):
        if name.startswith(exact) and counts[name] > 1:
            prefix_length = name.index("_") + 1
            names[index] = name[:prefix_length] + titles[index][prefix_length:]
    if duplicates := [name for name, count in collections.Counter(names).items() if name and count > 1]:
        raise UqbenchError(f"{path} has two columns named {duplicates[0]!r}.")
    return names


def _has_row_names(lines: Sequence[str], delimiter: str, title_count: int) -> bool:
    """Return whether each of `lines` starts with a unique name that has no header cell, as R's write.table saves it."""
    lines = [line for line in lines if line.strip()]
    rows = [_split_line(line, delimiter) for line in lines]
    if {len(cells) for cells in rows} != {title_count + 1} or not any(cells[-1] for cells in rows):
        return False
    # An unquoted decimal comma adds a cell to every row too.
    if delimiter == "," and not all(line.startswith('"') for line in lines):
        return False
    return len({cells[0] for cells in rows}) == len(rows)


def _split_line(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [_unescape_formula(cell.strip()) for cell in cells]


def _is_space_delimited(lines: Sequence[str]) -> bool:
    """Return whether `lines` have no other delimiter, and equally many cells, apart from row names."""
    if any(delimiter in line for line in lines for delimiter in _DELIMITERS):
        return False
    counts = [len(_split_line(line.strip(), " ")) for line in lines if line.strip()]
    return len(set(counts[1:])) == 1 and counts[0] > 1 and counts[1] - counts[0] in (0, 1)


def _detect_encoding(path: str, content: bytes) -> str:
    """Return the encoding of `content`, among those that Excel writes."""
    import charset_normalizer

    match = charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS, threshold=1e9).best()
    if not match:
        raise UqbenchError(f"{path} is not text. Save it as CSV UTF-8.")
    return "utf-8-sig" if match.encoding == "utf_8" else match.encoding


def _read_workbook(path: str, content: bytes) -> dict[str, list[list[Any]]]:
    """Return the rows of each sheet, by the sheet's name."""
    from python_calamine import CalamineError, CalamineWorkbook

    stream = io.BytesIO(content)
    try:
        if zipfile.is_zipfile(stream):
            unpacked_bytes = sum(member.file_size for member in zipfile.ZipFile(stream).infolist())
            if unpacked_bytes > MAX_FILE_BYTES:
                raise UqbenchError(f"{path} unpacks to more than the limit of {MAX_FILE_BYTES >> 30} GiB for a file.")
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        return {
            name: workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
            for name in workbook.sheet_names
        }
    except (CalamineError, zipfile.BadZipFile) as error:
        raise UqbenchError(f"{path} is not a readable workbook: {error}") from None


def _convert_sheet_to_csv(path: str, content: bytes, required: Columns) -> bytes:
    """Return the only sheet of a workbook that has the `required` columns, as UTF-8 CSV."""
    rows_by_sheet = _read_workbook(path, content)
    matching_sheets = {}
    for name, rows in rows_by_sheet.items():
        text = format_csv([], (map(_convert_integral_float, row) for row in rows)).removeprefix("\n")
        try:
            _find_header(path, text.split("\n", _MAX_HEADER_LINES)[:_MAX_HEADER_LINES], required)
        except NoHeaderError:
            if len(rows_by_sheet) == 1:
                raise
        else:
            matching_sheets[name] = text
    remedy = "Save the right one as a file of its own."
    if not matching_sheets:
        raise NoHeaderError(f"In {path}, no sheet has the columns of the table. {remedy}")
    if len(matching_sheets) > 1:
        sheet_names = " and ".join(map(repr, matching_sheets))
        raise UqbenchError(f"In {path}, the sheets {sheet_names} could each be the table. {remedy}")
    return next(iter(matching_sheets.values())).encode()


def _convert_integral_float(cell: object) -> object:
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell


@contextlib.contextmanager
def _convert_csv_errors(path: str) -> Iterator[None]:
    try:
        yield
    except (csv.Error, UnicodeError, gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UqbenchError(f"{path} is not a CSV table: {error}.") from None


def _find_header(path: str, lines: Sequence[str], required: Columns) -> tuple[int, str, list[str]]:
    """Return the header's index in `lines`, its delimiter and its titles.

    If `required` is empty, the header is the first line with at least two cells, and over half as many as any line.
    """
    candidates = [
        (line_index, delimiter, _split_line(line, delimiter))
        for line_index, line in enumerate(lines)
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True)
    ]
    if _is_space_delimited(lines):
        candidates += [(line_index, " ", _split_line(line, " ")) for line_index, line in enumerate(lines)]
    max_title_count = max((sum(map(bool, titles)) for *_, titles in candidates), default=0)
    min_title_count = 1 if required else max(2, max_title_count // 2 + 1)
    required_columns = [[names] if isinstance(names, str) else list(names) for names in required]
    fewest_missing = required_columns
    for line_index, delimiter, titles in candidates:
        header = set(map(column_name, titles))
        missing_columns = [names for names in required_columns if header.isdisjoint(map(column_name, names))]
        fewest_missing = min(fewest_missing, missing_columns, key=len)
        if not fewest_missing and sum(map(bool, titles)) >= min_title_count:
            return line_index, delimiter, titles
    if fewest_missing:
        raise NoHeaderError(f"{path} has no column named {' or '.join(map(repr, fewest_missing[0][:4]))}.")
    raise NoHeaderError(f"{path} has no header of two or more columns.")


def _unescape_formula(cell: str) -> str:
    """Remove the apostrophe that `write_table` puts before text that looks like a formula."""
    return cell[1:] if cell.startswith("'") and _FORMULA_PREFIX.match(cell) else cell


def format_csv(header: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    """Return `header` and `rows` as CSV, with an apostrophe before any text that a spreadsheet would evaluate."""
    stream = io.StringIO()
    csv.writer(stream, lineterminator="\n").writerows(
        [f"'{cell}" if isinstance(cell, str) and _FORMULA_PREFIX.match(cell) else cell for cell in row]
        for row in itertools.chain([header], rows)
    )
    return stream.getvalue()


def write_table(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Write a CSV file atomically. Text that a spreadsheet would evaluate as a formula is escaped.

    path: the file to write.
    header: the column titles.
    rows: the cells of each row.
    """
    files.write_text(path, format_csv(header, rows))
