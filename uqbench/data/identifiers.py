"""Normalizes patient identifiers, and tests whether a column's values repeat as identifiers do."""

import collections
import decimal
import enum
import math
import re
import unicodedata
from collections.abc import Sequence

from uqbench.data.labels import is_missing, normalize_text

MIN_PATIENT_COUNT = 10
"""Fewer distinct values are as likely to be sites, batches or subtypes."""
_MAX_GROUP_FRACTION = 0.125
"""A value in a larger fraction of the rows is a category, such as a subtype."""
_MIN_PURITY = 0.9
_MAX_CHANCE_PROBABILITY = 1e-3
_SAMPLE_SIZE = 200
_MIN_NUMERIC_ID_LENGTH = 5
_SCIENTIFIC_NOTATION = re.compile(r"\d[.,](\d+)e\+(\d\d?)", re.IGNORECASE)
_ZERO_PADDED_NUMBER = re.compile(r"(\D*)0+(\d+\D*)")
_CODE = re.compile(r"(?=.*\d)(?=.*[a-z])[\w#./-]+|0\d{2,}|\d+(?:[_-]\d+)+|\d+(?:\.\d+){3,}", re.IGNORECASE)
_DATE_OR_TIME = re.compile(
    r"\d{1,4}[./-](?:\d{1,2}|[a-z]{3})[./-]\d{1,4}(?:[ T].*)?|\d{4}-\d\d|\d+:\d+.*", re.IGNORECASE
)
_QUANTITY = re.compile(r"[-+]?\d*[.,]\d+(?:e[-+]?\d+)?|[-+]?[\d.]+ ?(?:[cmu]?m|[ymwd]|kg|x|x\d+|%)", re.IGNORECASE)


class Repetition(enum.Enum):
    """How strongly a column's values suggest that it names patients."""

    NONE = enum.auto()
    POSSIBLE = enum.auto()
    CERTAIN = enum.auto()


def get_id_key(text: str) -> str:
    """Return a key that is equal for the ways in which spreadsheets write one id: 0055, 55 and 55.0, or P7 and p07."""
    key = normalize_text(unicodedata.normalize("NFKC", text)).casefold()
    if _SCIENTIFIC_NOTATION.fullmatch(key):
        key = str(int(decimal.Decimal(key.replace(",", "."))))
    match = _ZERO_PADDED_NUMBER.fullmatch(key)
    return match[1] + match[2] if match else key


def has_lost_digits(text: str) -> bool:
    """Return whether `text` is a number that a spreadsheet has rounded, such as 1.23E+11."""
    match = _SCIENTIFIC_NOTATION.fullmatch(text)
    return bool(match and len(match[1]) < int(match[2]))


def normalize_ids(cells: Sequence[str]) -> list[str | None]:
    """Return each of `cells` as the most frequent spelling of its id, or None if it is missing."""
    counts = collections.Counter(cells)
    id_by_key: dict[str, str] = {}
    id_by_cell = {
        cell: None if is_missing(cell) else id_by_key.setdefault(get_id_key(cell), normalize_text(cell))
        for cell in sorted(counts, key=lambda cell: (-counts[cell], cell))
    }
    return [id_by_cell[cell] for cell in cells]


def classify_repetition(cells: Sequence[str], labels: Sequence[object] | None) -> Repetition:
    """Return whether `cells` may be patient ids: many values, each on a few rows that mostly share a label."""
    counts = collections.Counter(cells)
    counts = collections.Counter({cell: count for cell, count in counts.items() if not is_missing(cell)})
    repeat_count = counts.total() - len(counts)
    if len(counts) < MIN_PATIENT_COUNT or repeat_count < 2 or max(counts.values()) > _MAX_GROUP_FRACTION * len(cells):
        return Repetition.NONE
    sample = [normalize_text(cell) for cell in list(counts)[:: max(1, len(counts) // _SAMPLE_SIZE)]]
    if any(_DATE_OR_TIME.fullmatch(cell) or _QUANTITY.fullmatch(cell) for cell in sample):
        return Repetition.NONE
    is_code = all(map(_CODE.fullmatch, sample))
    if labels is not None and _predicts_labels(cells, labels, counts):
        return Repetition.CERTAIN if is_code else Repetition.POSSIBLE
    is_long_number = all(cell.isdecimal() and len(cell) == len(sample[0]) >= _MIN_NUMERIC_ID_LENGTH for cell in sample)
    return Repetition.POSSIBLE if is_code or (is_long_number and repeat_count >= len(counts) / 2) else Repetition.NONE


def _predicts_labels(cells: Sequence[str], labels: Sequence[object], counts: collections.Counter[str]) -> bool:
    """Return whether a value's later rows have the label of its first, far more often than chance explains."""
    first_labels: dict[str, object] = {}
    match_count = sum(
        first_labels.setdefault(cell, label) == label
        for cell, label in zip(cells, labels, strict=True)
        if cell in counts
    )
    repeat_count = counts.total() - len(counts)
    purity = (match_count - len(counts)) / repeat_count
    chance_agreement = sum((count / len(labels)) ** 2 for count in collections.Counter(labels).values())
    if chance_agreement == 1 or purity - chance_agreement < _MIN_PURITY * (1 - chance_agreement):
        return False
    return purity * repeat_count * math.log(chance_agreement) < math.log(_MAX_CHANCE_PROBABILITY)
