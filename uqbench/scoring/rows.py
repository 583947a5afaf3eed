"""The scored cases of a classification target."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from uqbench.config.specs import TARGETS
from uqbench.scoring.base_rows import BaseRows
from uqbench.task.prediction import predict_classes

MIN_CASE_COUNT = 10
MIN_GROUP_COUNT = 5
"""The minimum size of a scored subgroup, and of both the positive and the negative cases of a scored finding."""


@dataclass(frozen=True, eq=False)
class Rows(BaseRows):
    """The scored cases of a classification target, one in each row.

    probabilities: `[rows, classes]`.
    labels: each row's class index.
    uncertainty: each row's headline uncertainty score.
    groups: indices from 0, equal for rows that are resampled together.
    positive: with two classes, the index of the one to report.
    ordered: whether the classes are grades, in order.
    referred: whether each row's uncertainty exceeds a threshold that was fitted on validation cases.
    sets: a mask `[rows, classes]` of the prediction sets, if there are any.
    truth: the true probabilities `[rows, classes]`, if they are known.
    resolution: the maximum number of distinct values that `levels` distinguishes; None is exact.
    folds: indices from 0, equal for rows that one fold's networks predicted. Only their scores share a scale.
    symmetric: neither of two classes is known to be positive, so metrics are the mean over both.
    called: each row's predicted class, if that depends on a cutoff and so need not be the most probable.
    findings: the names of the findings, if the cases have several. Every array except `groups` and `folds` then has
        an axis of findings after that of rows. A metric never receives such rows, but each `finding` in turn.
    rare: the findings that are too rare to score.
    among: the numbers of rows and groups that these were taken from, if they are to share those resamples.
    probability_floor: the value that replaces a probability of 0 in a logarithm, if the probabilities were rounded.
    finding_count: for the rows of one finding, the number of findings that are scored.
    cutoffs: with one label and a cutoff, `[rows, classes]`: the cutoff in its class's column, and NaN in the others.
    """

    probabilities: np.ndarray
    labels: np.ndarray
    uncertainty: np.ndarray
    groups: np.ndarray
    positive: int = 1
    ordered: bool = False
    referred: np.ndarray | None = None
    sets: np.ndarray | None = None
    truth: np.ndarray | None = None
    resolution: int | None = None
    folds: np.ndarray | None = None
    symmetric: bool = False
    called: np.ndarray | None = None
    findings: tuple[str, ...] = ()
    rare: tuple[str, ...] = ()
    among: tuple[int, int] | None = None
    probability_floor: float = 0.0
    finding_count: int = 1
    cutoffs: np.ndarray | None = None

    target_names: ClassVar[Sequence[str]] = TARGETS
    row_fields: ClassVar[Sequence[str]] = (*BaseRows.row_fields, "probabilities", "sets", "truth", "called", "cutoffs")

    @property
    def classes(self) -> int:
        """The number of classes."""
        return int(self.probabilities.shape[-1])

    @property
    def reported(self) -> list[int]:
        """The indices of the classes that a metric averages over: the positive one of two, or else all."""
        return [self.positive] if self.classes == 2 and not self.symmetric else list(range(self.classes))

    @functools.cached_property
    def predicted(self) -> np.ndarray:
        """Each row's predicted class index."""
        return predict_classes(self.probabilities) if self.called is None else self.called

    @property
    def cutoff_class(self) -> int | None:
        """The index of the class that has `cutoffs`, or None."""
        return None if self.cutoffs is None else int(np.isnan(self.cutoffs).all(0).argmin())

    @functools.cached_property
    def confidence(self) -> np.ndarray:
        """Each row's highest probability."""
        return np.asarray(self.probabilities.max(-1))

    @functools.cached_property
    def forecast(self) -> tuple[np.ndarray, np.ndarray]:
        """The arrays that calibration compares, which no cutoff changes.

        They are `confidence` and whether the most probable class is the label, or a finding's probability and presence.
        """
        if self.called is None or self.cutoffs is not None:
            return self.confidence, predict_classes(self.probabilities) == self.labels
        return self.probabilities[..., 1], self.labels == 1

    @functools.cached_property
    def right(self) -> np.ndarray:
        """A mask of the correct predictions."""
        return np.asarray(self.predicted == self.labels)

    @functools.cached_property
    def risk(self) -> np.ndarray:
        """Each row's 0-1 loss."""
        return np.asarray(~self.right, float)

    def list_subproblems(self) -> dict[str, "Rows"]:
        """Return `scored_findings`."""
        return self.scored_findings()

    def select_fold(self, fold_mask: np.ndarray) -> "Rows":
        """Return the rows in `fold_mask`, as a set that is scored alone, with `rare` recomputed."""
        return super().select_fold(fold_mask).replace(rare=()).marking_rare()

    def finding(self, name: str) -> "Rows":
        """Return the rows for which the finding `name` is known. Groups keep their indices, and so their resamples."""
        finding_index = self.findings.index(name)
        known_mask = self.labels[:, finding_index] >= 0
        arrays = {}
        for field_name in self.row_fields:
            array = getattr(self, field_name)
            if array is not None:
                arrays[field_name] = array[known_mask] if field_name == "folds" else array[known_mask, finding_index]
        among = (len(self.labels), self.n_groups)
        return Rows(**arrays, groups=self.groups[known_mask], among=among, probability_floor=self.probability_floor)

    def scored_findings(self) -> dict[str, "Rows"]:
        """Return the rows of each finding that is not `rare`, by name; or `{"": self}` if cases have one label."""
        if not self.findings:
            return {"": self}
        common = {name: self.finding(name) for name in self.findings if name not in self.rare}
        scored = {name: rows for name, rows in common.items() if len(rows.labels)}
        return {name: rows.replace(finding_count=len(scored)) for name, rows in scored.items()}

    def pooled(self) -> "Rows":
        """Return one row for each scored finding of each case, for plots."""
        return functools.reduce(Rows.joined, self.scored_findings().values())

    def marking_rare(self) -> "Rows":
        """Return a copy with `rare` set from the labels.

        If all findings are rare, each that has a positive and a negative case is scored.
        """

        def is_common(index: int, min_case_count: int, min_group_count: int) -> bool:
            groups_by_state = [self.groups[self.labels[:, index] == state] for state in (0, 1)]
            return all(
                len(groups) >= min_case_count and len(np.unique(groups)) >= min_group_count
                for groups in groups_by_state
            )

        for minimums in ((MIN_CASE_COUNT, MIN_GROUP_COUNT), (1, 1)):
            common_mask = [is_common(index, *minimums) for index in range(len(self.findings))]
            if any(common_mask):
                return self.replace(rare=tuple(itertools.compress(self.findings, np.logical_not(common_mask))))
        return self

    def joined(self, other: "Rows") -> "Rows":
        """Return these rows followed by those of `other`, whose group indices are offset to follow these."""
        arrays: dict[str, np.ndarray | None] = {}
        for name in self.row_fields:
            first = getattr(self, name)
            second = getattr(other, name)
            arrays[name] = None if first is None or second is None else np.concatenate([first, second])
        groups = np.concatenate([self.groups, other.groups + self.n_groups])
        return self.replace(groups=groups, among=None, **arrays)
