"""Replace probabilities of 0 in a table of rounded probabilities with a small positive floor.

Under a logarithm, one wrong 0.00 would outweigh hundreds of other cases, although it only means "below 0.005".
"""

from collections.abc import Sequence

import numpy as np

from uqbench.scoring.rows import Rows

_MIN_INTERIOR_VALUES = 20
"""With fewer values strictly between 0 and 1, the precision of a table cannot be detected."""
_MIN_FRACTION_COUNT = 5
_MAX_DECIMALS = 8
_FLOAT32_TOLERANCE = 2e-7
_MAX_UNKNOWN_FLOOR = 1e-3


def detect_decimals(values: np.ndarray) -> int | None:
    """Return the number of decimals to which `values` are rounded, or None if they are unrounded or too few."""
    fractions = values[values % 1 > 0]
    if fractions.size >= _MIN_FRACTION_COUNT:
        for decimals in range(1, _MAX_DECIMALS + 1):
            if np.allclose(fractions, fractions.round(decimals), rtol=_FLOAT32_TOLERANCE, atol=0):
                return decimals
    return None


def compute_floor(decimals: int | None) -> float:
    """Return the middle of the range that rounds to 0 at `decimals`, or 0 if `decimals` is None."""
    return 10.0**-decimals / 4 if decimals else 0.0


def detect_floor(values: np.ndarray) -> float:
    """Return the middle of the range that rounds to 0 at the precision of `values`, as a table gives them.

    It is 0 if they are not rounded to a fixed number of decimals, or if none is 0 or 1.
    """
    interior = values[(values > 0) & (values < 1)]
    if not _MIN_INTERIOR_VALUES <= interior.size < values.size:
        return 0.0
    return compute_floor(detect_decimals(interior))


def choose_calibration_floor(splits: Sequence[Rows]) -> np.ndarray | float:
    """Return the value that replaces a probability of 0 for a calibrator, given the `splits` of one table.

    If the table has no fixed decimals, as when single precision rounds a probability to 1, each class gets a quarter
    of its smallest positive probability.
    """
    if floor := max(rows.probability_floor for rows in splits):
        return floor
    minima = [rows.probabilities.min(0, where=rows.probabilities > 0, initial=1) for rows in splits]
    return np.asarray(np.minimum(np.min(minima, axis=0) / 4, _MAX_UNKNOWN_FLOOR))


def replace_zeros(probabilities: np.ndarray, floor: np.ndarray | float) -> np.ndarray:
    """Return `probabilities` with `floor` in place of each 0, and those rows scaled to sum to 1 again."""
    zero_mask = probabilities == 0
    floored = np.where(zero_mask, floor, probabilities)
    return np.asarray(
        np.where(zero_mask.any(-1, keepdims=True), floored / floored.sum(-1, keepdims=True), probabilities)
    )
