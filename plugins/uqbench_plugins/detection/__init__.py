"""Out-of-distribution scores that wrap any sampler. They share the default network and its cached forward pass."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from uqbench import GEOMETRIES, TARGETS, MethodSpec, NoOptions, UqbenchError, hookimpl, option

RESULT_VERSION = 1


@dataclass(frozen=True)
class MahalanobisOptions:
    stages: Literal["all", "last"] = option("all", "The stages of the body over which the distance is summed.")
    power: float = option(
        0.5, "Exponent applied to the features, to make them more Gaussian. The paper uses 1.", above=0
    )
    shrinkage: float | None = option(
        None, "Shrinkage of the covariance towards a multiple of the identity; none estimates it.", least=0, most=1
    )


@dataclass(frozen=True)
class GuardOptions(MahalanobisOptions):
    start: float = option(2.0, "The z-score of the log distance up to which the uncertainty is unchanged.", least=0)
    full: float = option(3.5, "The z-score from which a case is more uncertain than any in-distribution one.", above=0)

    def __post_init__(self) -> None:
        if self.full <= self.start:
            raise UqbenchError(f"guard.full must be above guard.start; got full={self.full} and start={self.start}.")


@dataclass(frozen=True)
class KnnOptions:
    k: int = option(10, "The score is the distance to the k-th nearest training case.", least=1)


@dataclass(frozen=True)
class VimOptions:
    dimensions: int | None = option(
        None, "Dimension of the principal subspace; none uses half the number of features or cases.", least=1
    )


_METHODS: list[tuple[str, str, str, type]] = [
    ("energy", "Scored by the negative log-sum-exp of the logits.", "logits:Energy", NoOptions),
    ("max-logit", "Scored by the negative of the largest logit.", "logits:MaxLogit", NoOptions),
    ("knn", "Scored by the distance to the nearest training cases' features.", "distances:Knn", KnnOptions),
    ("vim", "Scored by the features' residual, as a virtual logit.", "distances:Vim", VimOptions),
    (
        "mahalanobis",
        "Scored by the distance from the nearest class, in all stages.",
        "distances:Mahalanobis",
        MahalanobisOptions,
    ),
    (
        "guard",
        "Keeps another method's uncertainty in distribution, and raises it out of distribution.",
        "guard:Guard",
        GuardOptions,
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
            replaceable=True,
            geometries=GEOMETRIES,
            targets=TARGETS,
            needs=() if class_path.startswith("logits") else ("train",),
        )
