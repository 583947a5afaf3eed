"""Holm's correction, and a permutation test for user-defined statistics."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

_MAX_CHUNK_ELEMENTS = 1 << 18


def holm(p_values: Sequence[float]) -> np.ndarray:
    """Return the p-values adjusted by Holm's (1979) method, in the same order.

    p_values: the unadjusted p-values of a family of tests.
    """
    order = np.argsort(p_values)
    scaled = np.asarray(p_values)[order] * np.arange(len(order), 0, -1)
    return np.asarray(np.minimum(np.maximum.accumulate(scaled), 1)[np.argsort(order)])


def permutation_test(difference: Callable[[np.ndarray], np.ndarray], groups: int, swaps: int = 2000) -> float:
    """Return the two-sided p-value from swapping two methods' outputs group by group.

    difference: maps a mask `[groups, trials]`, true where the outputs are swapped, to each trial's difference.
    groups: the number of groups.
    swaps: the number of random trials. If it is at least `2**groups`, all are enumerated and the test is exact.
    """
    observed = abs(float(difference(np.zeros((groups, 1), bool))[0]))
    if np.isnan(observed):
        return observed

    def compute_extreme_mask(swap_mask: np.ndarray) -> np.ndarray:
        """Return, for each trial with a finite difference, whether it is at least as large as the observed one."""
        magnitudes = np.abs(difference(swap_mask))
        return np.asarray(magnitudes[np.isfinite(magnitudes)] >= observed - 1e-12)

    if groups < 32 and 2**groups <= swaps:
        all_swaps = np.array(list(itertools.product([False, True], repeat=groups))).T
        return float(compute_extreme_mask(all_swaps).mean())
    rng = np.random.default_rng(0)
    chunks = np.array_split(np.arange(swaps), min(swaps, math.ceil(swaps * groups / _MAX_CHUNK_ELEMENTS)))
    extreme_mask = np.concatenate([compute_extreme_mask(rng.random((groups, len(chunk))) < 0.5) for chunk in chunks])
    return float((1 + extreme_mask.sum()) / (1 + len(extreme_mask)))
