"""Synthetic groups that represent the patients who are missing from a small sample.

Resampling only repeats observed cases, so a sensitivity of 3 in 3 would have an interval of zero width. The change in a
metric from one more group, correct or incorrect, widens its interval. Pseudo-groups never affect a metric's value.
"""

import functools
import math

import numpy as np

from uqbench.scoring.base_rows import BaseRows
from uqbench.scoring.rows import Rows
from uqbench.task.prediction import predict_classes

_MIN_PSEUDO_GROUPS = 8
_MAX_PSEUDO_GROUPS = 64
_MAX_PSEUDO_ROWS = 20_000
_COPIES_PER_TEMPLATE = 4


@functools.singledispatch
def append_pseudo_groups(rows: BaseRows, original_rows: BaseRows) -> BaseRows:
    """Return `rows`, followed by pseudo-groups that are modelled on `original_rows`. By default there are none."""
    return rows


@append_pseudo_groups.register
def _append_classification_groups(rows: Rows, original_rows: Rows) -> Rows:
    """Return `rows`, followed by copies of groups of `original_rows` that are alternately all correct and all wrong.

    The copies keep their confidences, and predict each class in turn, including any that the model never predicts.
    """
    if original_rows.among:  # Renumber the groups, so that none is empty.
        original_rows = original_rows.take(np.arange(len(original_rows.labels)))
    copies, pseudo_indices, pseudo_count = _copy_template_groups(original_rows)
    class_count = rows.classes

    predicted = pseudo_indices // 2 * math.ceil(2 * class_count / pseudo_count) % class_count
    incorrect_mask = pseudo_indices % 2 == 1
    label_offsets = np.random.default_rng(0).integers(1, class_count, pseudo_count)[pseudo_indices]
    # With one label, a cutoff must not change the intervals of the metrics that read only probabilities.
    source_classes = copies.predicted if copies.cutoffs is None else predict_classes(copies.probabilities)
    class_permutations = (np.arange(class_count) + (source_classes - predicted)[:, None]) % class_count
    full_set_mask = pseudo_indices % 3 == 0
    pseudo_rows = copies.replace(
        probabilities=np.take_along_axis(copies.probabilities, class_permutations, 1),
        labels=(predicted + incorrect_mask * label_offsets) % class_count,
        groups=pseudo_indices,
        called=predicted,
        referred=pseudo_indices // 2 % 4 % 3 == 0,
        sets=(np.arange(class_count) == predicted[:, None]) | full_set_mask[:, None],
    )
    return rows.joined(pseudo_rows)


def _copy_template_groups(rows: Rows) -> tuple[Rows, np.ndarray, int]:
    """Return copies of some groups of `rows`, the index of the copy that each row is in, and the number of copies.

    The groups are at evenly spaced quantiles of mean uncertainty, so that a few are a representative sample.
    """
    affordable_count = _MAX_PSEUDO_ROWS * rows.n_groups // len(rows.labels)
    copy_count = int(np.clip(affordable_count, _MIN_PSEUDO_GROUPS, _MAX_PSEUDO_GROUPS))
    group_sizes = np.bincount(rows.groups)
    order = np.argsort(np.bincount(rows.groups, rows.uncertainty) / group_sizes, kind="stable")
    template_count = math.ceil(copy_count / _COPIES_PER_TEMPLATE)
    quantiles = (np.arange(copy_count) // _COPIES_PER_TEMPLATE + 0.5) / template_count
    template_groups = order[(quantiles * len(order)).astype(int)]
    row_indices = np.concatenate([np.flatnonzero(rows.groups == group) for group in template_groups])
    return rows.take(row_indices), np.repeat(np.arange(copy_count), group_sizes[template_groups]), copy_count
