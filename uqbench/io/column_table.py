"""A table held as one array of strings for each column, so that whole columns can be checked and parsed."""

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from uqbench.io.table import Columns, Row, column_name, open_records, parse_number

INDEX_COLUMN = "unnamed:_0"
"""The name of a first column without a title. It is the one that pandas gives it."""
_STRING = np.dtypes.StringDType()
_CHUNK_CELL_COUNT = 1 << 14
_SAMPLE_SIZE = 100
_NUMBER = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
_ARRAY_CELL = re.compile(rf"(?:[\w.]*\(|\[)[\s\[]*({_NUMBER}(?:[\s,]+{_NUMBER})*)[\s\]]*(?:,\s*\w+=.*)?[)\]]")


@dataclass(frozen=True)
class ColumnTable:
    """A table by column. `titles` and `cells` are by column name, as in `Row`; `lines` has each row's line number."""

    path: str
    titles: dict[str, str]
    cells: dict[str, np.ndarray]
    lines: np.ndarray
    _numbers: dict[str, np.ndarray] = field(default_factory=dict, repr=False)

    def take(self, mask: np.ndarray) -> "ColumnTable":
        """Return the rows where `mask` is true."""
        cells = {name: values[mask] for name, values in self.cells.items()}
        return ColumnTable(self.path, self.titles, cells, self.lines[mask])

    def get_row(self, index: int) -> Row:
        cells = {name: values[index] for name, values in self.cells.items()}
        return Row(self.path, int(self.lines[index]), cells, self.titles)

    def get_texts(self, column: str) -> list[str]:
        return self.cells[column].tolist()

    def factorize(self, column: str) -> tuple[list[str], np.ndarray]:
        """Return the distinct cells of `column`, in order of appearance, and each row's index among them."""
        return factorize(self.get_texts(column))

    def is_numeric(self, column: str) -> bool:
        """Return whether most of the first non-empty cells of `column` are numbers."""
        sample = self._get_sample(column)
        return bool(2 * np.isfinite(list(map(parse_number, sample))).sum() > len(sample))

    def parse_numbers(self, columns: Sequence[str]) -> np.ndarray:
        """Return `[rows, columns]`, with NaN for each cell that is not a finite number."""
        for column in columns:
            if column not in self._numbers:
                try:
                    values = self.cells[column].astype(float)
                except ValueError:
                    values = np.fromiter(map(parse_number, self.get_texts(column)), float)
                self._numbers[column] = np.where(np.isfinite(values), values, np.nan)
        return np.stack([self._numbers[column] for column in columns], axis=1)

    def require_numbers(self, columns: Sequence[str], indices: np.ndarray) -> np.ndarray:
        """Return `[indices, columns]`, or raise an error that quotes the first cell that is not a number."""
        values = self.parse_numbers(columns)[indices]
        if len(invalid_indices := indices[np.isnan(values).any(1)]):
            row = self.get_row(invalid_indices.min())
            for column in columns:
                row.number(column)
        return values

    def expand_arrays(self, columns: Iterable[str]) -> "ColumnTable":
        """Return the table with cells such as `[0.1, 0.9]` or `tensor(0.9)` in `columns` as plain numbers.

        A column NAME with several numbers in each cell becomes NAME_0, NAME_1 and so on.
        """
        titles = dict(self.titles)
        cells = dict(self.cells)
        for column in columns:
            if not any(map(_ARRAY_CELL.fullmatch, self._get_sample(column))):
                continue
            texts = self.get_texts(column)
            arrays = [_split_array(text) for text in texts]
            width = max(map(len, arrays))
            if width == 1:
                cells[column] = np.array(
                    [array[0] if array else text for array, text in zip(arrays, texts, strict=True)], _STRING
                )
            elif all(len(array) in (0, width) for array in arrays):
                matrix = np.array([array or [""] * width for array in arrays], _STRING)
                title = titles.pop(column)
                del cells[column]
                for index in range(width):
                    titles[f"{column}_{index}"] = f"{title}_{index}"
                    cells[f"{column}_{index}"] = matrix[:, index]
        return ColumnTable(self.path, titles, cells, self.lines)

    def _get_sample(self, column: str) -> list[str]:
        return list(itertools.islice(filter(None, self.cells[column]), _SAMPLE_SIZE))


def _split_array(text: str) -> list[str]:
    match = _ARRAY_CELL.fullmatch(text)
    return [number.removesuffix(".") for number in match[1].replace(",", " ").split()] if match else []


def factorize[T](values: Sequence[T]) -> tuple[list[T], np.ndarray]:
    """Return the distinct `values`, in order of appearance, and the index of each value among them."""
    index_by_value = dict(zip(dict.fromkeys(values), itertools.count()))
    return list(index_by_value), np.fromiter(map(index_by_value.__getitem__, values), int, len(values))


def read_columns(path: Path, required: Columns, content: bytes, *, exact: tuple[str, ...] = ()) -> ColumnTable:
    """Read a table as `open_table` does. Of the columns without a title, only a first one is kept."""
    # numpy.savetxt writes the header as a comment.
    names, titles, records = open_records(path, required, content.removeprefix(b"# "), exact=exact)
    width = len(names)
    if not names[0] and INDEX_COLUMN not in names:
        titles = ["Unnamed: 0", *titles[1:]]
        names = [column_name(titles[0]), *names[1:]]
    chunks: list[np.ndarray] = [np.empty((0, width), _STRING)]
    line_chunks = [np.empty(0, int)]
    for batch in itertools.batched(records, _CHUNK_CELL_COUNT // width + 1):
        rows = [cells if len(cells) == width else (cells + [""] * width)[:width] for _, cells in batch]
        chunks.append(np.array(rows, _STRING))
        line_chunks.append(np.array([line for line, _ in batch]))
    return ColumnTable(
        str(path),
        {name: title for name, title in zip(names, titles, strict=True) if name},
        {name: np.concatenate([chunk[:, index] for chunk in chunks]) for index, name in enumerate(names) if name},
        np.concatenate(line_chunks),
    )
