"""Random folds of whole groups, for cross-validation on a site's cases."""

import numpy as np


def assign_group_folds(
    groups: np.ndarray, fold_count: int, rng: np.random.Generator, class_mask: np.ndarray | None = None
) -> np.ndarray:
    """Return each case's fold index. The folds' group counts differ by at most one, so a fold may be empty.

    groups: integers that are equal for the cases of one group.
    class_mask: `[cases, classes]`. If it is given, the groups that have each rare class are distributed evenly.
    """
    distinct_groups, group_indices = np.unique(groups, return_inverse=True)
    strata = np.zeros(len(distinct_groups), int)
    if class_mask is not None:
        for class_index in np.argsort(-class_mask.sum(0), kind="stable"):
            class_groups = group_indices[class_mask[:, class_index]]
            strata[class_groups] = class_index + 1
    shuffled_groups = rng.permutation(len(distinct_groups))
    order = np.argsort(strata[shuffled_groups], kind="stable")
    fold_by_group = np.empty(len(distinct_groups), int)
    fold_by_group[shuffled_groups[order]] = np.arange(len(distinct_groups)) % fold_count
    return np.asarray(fold_by_group[group_indices])


def list_fold_indices(fold_indices: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return, for each value in `fold_indices`, the indices of the other cases and those of its own cases."""
    masks = [fold_indices == fold_index for fold_index in np.unique(fold_indices)]
    return [(np.flatnonzero(~mask), np.flatnonzero(mask)) for mask in masks]
