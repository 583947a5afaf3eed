"""Methods that are fitted on validation cases after sampling: calibrators, prediction sets and guarantees."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from uqbench import GEOMETRIES, TARGETS, MethodSpec, NoOptions, UqbenchError, hookimpl, option

RESULT_VERSION = 1


@dataclass(frozen=True)
class ConformalOptions:
    alpha: float = option(0.1, "Miscoverage rate: the fraction of sets that may omit the label.", above=0, below=1)
    score: Literal["lac", "aps"] = option("lac", "lac gives the smallest sets; aps adapts them more to each case.")
    by_class: bool = option(
        True,
        "Guarantee coverage for each class. If false, sets are smaller, and may never contain a rare class.",
        before=False,
    )


@dataclass(frozen=True)
class RiskOptions:
    error: float | None = option(0.05, "Maximum error rate among the cases that are not referred.", above=0, below=1)
    sensitivity: float | None = option(
        None,
        "Minimum fraction of positive cases that are predicted positive or referred. It replaces error.",
        above=0,
        below=1,
        overrides={"error": None},
    )
    confidence: float = option(0.9, "Confidence level of the guarantee.", least=0.5, below=1)
    positive: str | None = option(None, "The positive class for sensitivity; none uses the dataset's.")
    simultaneous: bool = option(
        True, "With several findings, the confidence level applies to all their guarantees at once.", before=False
    )

    def __post_init__(self) -> None:
        if (self.error is None) == (self.sensitivity is None):
            raise UqbenchError(
                "Set exactly one of risk-control.error and risk-control.sensitivity; "
                f"got error={self.error} and sensitivity={self.sensitivity}."
            )


@dataclass(frozen=True)
class OperatingPointOptions:
    sensitivity: float | None = option(
        None,
        "The sensitivity to fit the cutoff for. If neither rate is set, the two are made equal.",
        above=0,
        below=1,
    )
    specificity: float | None = option(None, "The specificity to fit the cutoff for.", above=0, below=1)
    positive: str | None = option(None, "With one label, the class of the cutoff; none uses the dataset's.")

    def __post_init__(self) -> None:
        if self.sensitivity is not None and self.specificity is not None:
            raise UqbenchError(
                "Set at most one of operating-point.sensitivity and operating-point.specificity; "
                f"got sensitivity={self.sensitivity} and specificity={self.specificity}."
            )


_METHODS: list[tuple[str, str, str, type]] = [
    ("temperature", "Temperature scaling on the calibration cases.", "temperature:Temperature", NoOptions),
    ("conformal", "Split conformal prediction sets.", "conformal:Conformal", ConformalOptions),
    ("isotonic", "Isotonic regression on the calibration cases.", "curves:Isotonic", NoOptions),
    ("beta", "Beta calibration on the calibration cases.", "curves:Beta", NoOptions),
    ("risk-control", "Refers cases to guarantee an error rate or a sensitivity.", "risk:RiskControl", RiskOptions),
    (
        "operating-point",
        "A probability cutoff for a stated sensitivity or specificity.",
        "operating_point:OperatingPointMethod",
        OperatingPointOptions,
    ),
]


@hookimpl
def uqbench_methods() -> Iterator[MethodSpec]:
    for name, summary, class_path, options_class in _METHODS:
        yield MethodSpec(
            name,
            summary,
            f"{__name__}.{class_path}",
            options_class,
            replaceable=name not in ("temperature", "conformal"),
            recipes={"check": {f"{name}.positive": "class 1"}} if name == "operating-point" else {},
            geometries=GEOMETRIES,
            targets=TARGETS,
        )
