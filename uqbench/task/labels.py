"""The encoding of missing labels, and the text form of a label that names several findings."""

from collections.abc import Mapping

import numpy as np

UNLABELLED = -1
NO_FINDING = "No Finding"
STATES = ("absent", "present")
"""The two classes of one finding."""


def findings_label(states: Mapping[str, bool | None]) -> str | None:
    """Return a case's label, such as "Mass|?Edema", or None if no finding is known.

    states: for each finding, whether the case has it; None means unknown.
    """
    if states and all(state is None for state in states.values()):
        return None
    names = [f"?{name}" if state is None else name for name, state in sorted(states.items()) if state != 0]
    return "|".join(names) or NO_FINDING


def findings_in(label: str) -> dict[str, bool | None]:
    """Return the findings that a label names, with True for present and None for unknown. The others are absent.

    label: a text from `findings_label`.
    """
    if label == NO_FINDING:
        return {}
    return {name.removeprefix("?"): None if name.startswith("?") else True for name in label.split("|")}


def is_labelled(class_indices: np.ndarray) -> np.ndarray:
    """Return a mask of the cases that have a known entry in `class_indices`, which is `[cases, ...]`."""
    return np.asarray((class_indices >= 0).any(tuple(range(1, class_indices.ndim))))
