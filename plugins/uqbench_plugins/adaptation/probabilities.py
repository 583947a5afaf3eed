"""Conversions of probabilities that stay finite at 0 and 1."""

import numpy as np

from uqbench.nn import get_array_functions

MIN_PROBABILITY = 1e-30
"""Lower probabilities are raised to this before their logarithm is taken. It is within the range of float32."""


def compute_log_probabilities(probabilities: np.ndarray) -> np.ndarray:
    """Return the finite logarithms of `probabilities`."""
    xp = get_array_functions(probabilities)
    return xp.log(xp.maximum(probabilities, MIN_PROBABILITY))


def compute_log_odds(probabilities: np.ndarray, class_index: int) -> np.ndarray:
    """Return the log-odds `[cases]` of one class against the sum of the others, which is precise near 1."""
    other_indices = [index for index in range(probabilities.shape[1]) if index != class_index]
    others = probabilities[:, other_indices].sum(1)
    return compute_log_probabilities(probabilities[:, class_index]) - compute_log_probabilities(others)
