"""The interface that the predictions of every target share."""

import abc
import dataclasses
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from uqbench.util.errors import UqbenchError, unknown


@dataclass(frozen=True)
class Promise:
    """A calibrator's guarantee for new patients from the same source, each of whom has the same weight.

    kind: "error" is at most `level` among the cases not referred. "sensitivity" is that at least `level` of the
        cases of the class `positive` are predicted as such, or referred. "coverage" is that at least `level` of the
        prediction sets contain the true class.
    level: the guaranteed rate, from 0 to 1.
    confidence: its probability over the draw of the validation patients; None if it holds on average over them.
    made: false if the validation cases cannot support the guarantee.
    patients: the number of validation patients.
    needed: the number of validation patients that the guarantee needs.
    positive: the index of the class whose sensitivity is guaranteed.
    class_patients: if coverage is guaranteed for each class, the number of calibration patients of each.
    simultaneous: `confidence` is that of all findings' guarantees holding at once.
    """

    kind: Literal["error", "sensitivity", "coverage"]
    level: float
    confidence: float | None
    made: bool
    patients: int
    needed: int | None = None
    positive: int | None = None
    class_patients: Sequence[int] = ()
    simultaneous: bool = False


@dataclass(frozen=True)
class OperatingPoint:
    """The class that a prediction's `cutoff` applies to, and what the cutoff was fitted for.

    positive: the index of the class that is predicted if its probability is at least the cutoff.
    criterion: "sensitivity" or "specificity" if that rate is to be `level`, "equal" if the two are to be equal, and
        None for any other criterion.
    level: the requested rate, from 0 to 1.
    """

    positive: int = 1
    criterion: Literal["sensitivity", "specificity", "equal"] | None = None
    level: float | None = None


class BasePrediction(abc.ABC):
    """A method's output for some cases. A subclass is a frozen dataclass.

    The default methods treat each array field as `[cases, ...]`. The attributes below are those of a prediction that
    no calibrator has changed; a subclass declares as fields those that its calibrators set.
    """

    figures: Mapping[str, float] = types.MappingProxyType({})
    notes: Sequence[str] = ()
    drawn: int = 1
    referred: np.ndarray | None = None
    promise: Promise | None = None
    promises: Sequence[Promise] = ()
    cutoff: np.ndarray | None = None
    operating_point: OperatingPoint | None = None

    @property
    def n_cases(self) -> int:
        return len(next(iter(self.to_arrays().values())))

    @property
    @abc.abstractmethod
    def uncertainties(self) -> dict[str, np.ndarray]:
        """Each uncertainty score by name, with the cases on the first axis. Higher means less certain."""

    def score(self, name: str) -> np.ndarray:
        """Return one of `uncertainties`.

        name: the name of the score.
        """
        if name not in self.uncertainties:
            raise unknown("uncertainty score", name, self.uncertainties)
        return self.uncertainties[name]

    def list_guarantees(self) -> list[Promise]:
        """Return the guarantee of each subproblem, or an empty list if there is none."""
        return [self.promise] if self.promise else list(self.promises)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with `changes` to its fields."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays that a run directory stores."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}  # type: ignore[arg-type]
        return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Return the prediction whose `to_arrays` returned `arrays`."""
        return cls(**arrays)

    def to_row_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays `[cases, ...]` that `Target.make_rows` takes as keyword arguments."""
        return {name: array for name, array in self.to_arrays().items() if name != "referred"}

    def to_probe_arrays(self) -> dict[str, np.ndarray | None]:
        """Return the arrays that are compared to detect an edit of a plugin, by their names in a message."""
        return dict(self.to_row_arrays())

    def to_comparable_arrays(self) -> dict[str, np.ndarray]:
        """Return the samples and scores that a plugin's conformance checks expect to repeat, up to rounding."""
        return self.to_arrays()

    def take(self, places: Any) -> Self:
        """Return the prediction of the cases at the indices `places`."""
        return self.replace(**{name: array[places] for name, array in self.to_arrays().items()})

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Return one prediction of the cases of all `parts`, in order."""
        arrays = [part.to_arrays() for part in parts]
        return parts[0].replace(**{name: np.concatenate([part[name] for part in arrays]) for name in arrays[0]})

    @classmethod
    def pooled(cls, parts: Sequence[Self]) -> Self:
        """Return the mean of several predictions of the same cases."""
        arrays = [part.to_arrays() for part in parts]
        return parts[0].replace(**{name: np.mean([part[name] for part in arrays], axis=0) for name in arrays[0]})

    def subsample_draws(self) -> Self:
        """Return a prediction with the same mean and scores, and no more samples than a run stores."""
        return self

    def drop_samples(self) -> Self:
        """Return a prediction with the same mean and scores, and no samples."""
        return self

    def validate_arrays(self, method_name: str, case_count: int) -> Self:
        """Raise unless each array has `case_count` finite rows, and otherwise return the prediction."""
        for name, array in (self.to_arrays() | self.uncertainties).items():
            if len(array) != case_count:
                raise UqbenchError(f"{method_name}: {name} has {len(array)} rows; expected {case_count}.")
            if not np.isfinite(array).all():
                raise UqbenchError(f"{method_name}: {name} is not finite, so the run is not scored.")
        return self
