"""The scored cases of any target, and weighted sums over them for many resamples at once."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

_MAX_DENSE_BINS = 32
_MAX_DENSE_ELEMENTS = 1 << 22


def ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """Return `top / bottom`, and NaN where `bottom` is 0.

    top: the numerators.
    bottom: the denominators.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(bottom != 0, top / bottom, np.nan)


def factorize_groups(groups: Any) -> np.ndarray:
    """Return an index from 0 for each of `groups`, in order of first occurrence."""
    _, first_indices, inverse = np.unique(groups, return_index=True, return_inverse=True)
    return np.asarray(np.argsort(np.argsort(first_indices))[inverse])


def get_ranking_folds(folds: np.ndarray | None, groups: np.ndarray) -> np.ndarray | None:
    """Return the value for `BaseRows.folds`. It is None if most folds have one group, and so nothing to rank."""
    if folds is None or not folds.any():
        return None
    group_count = groups.max() + 1
    fold_group_pairs = np.unique(folds * group_count + groups)
    groups_per_fold = np.unique(fold_group_pairs // group_count, return_counts=True)[1]
    return folds if np.median(groups_per_fold) > 1 else None


class BaseRows(abc.ABC):
    """Scored cases. A subclass is a frozen dataclass that has these fields, and those that its metrics read.

    labels: each row's encoded label.
    uncertainty: each row's headline uncertainty score.
    groups: indices from 0, equal for rows that are resampled together.
    referred: whether the uncertainty exceeds a threshold that was chosen on validation cases.
    folds: indices from 0, equal for rows that one fold's networks predicted. Only their scores share a scale.
    resolution: the maximum number of distinct values that `levels` distinguishes; None is exact.
    among: the numbers of rows and groups that these were taken from, if they are to share those resamples.
    """

    labels: np.ndarray
    uncertainty: np.ndarray
    groups: np.ndarray
    referred: np.ndarray | None
    folds: np.ndarray | None
    resolution: int | None
    among: tuple[int, int] | None
    finding_count: int = 1
    """The number of subproblems that are scored together with these rows."""
    probability_floor: float = 0.0

    target_names: ClassVar[Sequence[str]]
    """A metric applies if its `targets` include one of these."""
    row_fields: ClassVar[Sequence[str]] = ("labels", "uncertainty", "referred", "folds")
    """The fields, beside `groups`, that are arrays `[rows, ...]` or None."""

    @property
    @abc.abstractmethod
    def risk(self) -> np.ndarray:
        """Each row's error, such as 0 or 1, an absolute error or 1 - Dice. AURC and AUGRC accumulate it."""

    @functools.cached_property
    def n_groups(self) -> int:
        return self.among[1] if self.among else int(self.groups.max()) + 1

    @functools.cached_property
    def _group_sizes(self) -> np.ndarray:
        return np.bincount(self.groups, minlength=self.n_groups).astype(float)

    @functools.cached_property
    def _cache(self) -> dict[object, Any]:
        return {}

    def replace(self, **changes: Any) -> Self:
        """Return a copy with `changes` to its fields, and an empty cache."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    def list_subproblems(self) -> Mapping[str, Self]:
        """Return the rows of each subproblem that is scored. A metric gets each in turn, and is averaged over them."""
        return {"": self}

    def pooled(self) -> Self:
        """Return one row for each scored subproblem of each case, for plots."""
        return self

    def take(self, chosen: np.ndarray) -> Self:
        """Return a subset of the rows, with its groups renumbered.

        chosen: indices or a mask.
        """
        arrays = {name: getattr(self, name) for name in self.row_fields}
        selected = {name: array[chosen] for name, array in arrays.items() if array is not None}
        return self.replace(groups=factorize_groups(self.groups[chosen]), among=None, **selected)

    def select_fold(self, fold_mask: np.ndarray) -> Self:
        """Return the rows of one fold, as a set that is scored alone."""
        return self.take(fold_mask).replace(folds=None)

    def once[T](self, name: object, make: Callable[[], T]) -> T:
        """Return a value that is computed once for all the resamples.

        name: the cache key. Each metric has its own cache.
        make: computes the value.
        """
        if name not in self._cache:
            self._cache[name] = make()
        return self._cache[name]

    def levels(self, values: np.ndarray) -> tuple[np.ndarray, int]:
        """Return each value's rank among the distinct values, and their number, which is at most `resolution`.

        values: one number for each row.
        """
        _, ranks, counts = np.unique(values, return_inverse=True, return_counts=True)
        if self.resolution and len(counts) > self.resolution:
            return ((counts.cumsum() - counts) * self.resolution // len(values))[ranks], self.resolution
        return ranks, len(counts)

    def tally(self, name: object, weights: np.ndarray, make: Callable[[], tuple[np.ndarray, Any, int]]) -> np.ndarray:
        """Return weighted sums `[bins, resamples]`.

        name: the cache key.
        weights: `[groups, resamples]`.
        make: returns each row's bin, each row's value, and the number of bins.
        """

        def build_matrix() -> Any:
            bins, values, bin_count = make()
            values = np.broadcast_to(values, bins.shape).astype(weights.dtype)
            element_count = bin_count * self.n_groups
            if bin_count <= _MAX_DENSE_BINS and element_count <= _MAX_DENSE_ELEMENTS:
                return np.bincount(bins * self.n_groups + self.groups, values, element_count).reshape(bin_count, -1)
            from scipy import sparse

            matrix = sparse.coo_array((values, (bins, self.groups)), shape=(bin_count, self.n_groups)).tocsr()
            matrix.eliminate_zeros()
            return matrix

        if weights.shape[1] == 1 and ("tally", name) not in self._cache:  # One column is not worth a matrix.
            bins, values, bin_count = make()
            return np.bincount(bins, values * weights[self.groups, 0], bin_count)[:, None]
        return np.asarray(self.once(("tally", name), build_matrix) @ weights)

    def mean(self, name: object, weights: np.ndarray, make: Callable[[], np.ndarray]) -> np.ndarray:
        """Return the mean of a per-row value in each resample.

        name: the cache key.
        weights: `[groups, resamples]`.
        make: returns each row's value.
        """
        group_sums = self.once(("mean", name), lambda: np.bincount(self.groups, make(), self.n_groups))
        return np.asarray(group_sums @ weights / self.count(weights))

    def count(self, weights: np.ndarray) -> np.ndarray:
        """Return the number of rows in each resample.

        weights: `[groups, resamples]`.
        """
        return np.asarray(self._group_sizes @ weights)

    def unit_weights(self) -> np.ndarray:
        """Return the weights `[groups, 1]` of the original sample."""
        return np.ones((self.n_groups, 1))
