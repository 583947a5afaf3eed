"""Methods that change how a network is trained, to improve its uncertainty estimates."""

from collections.abc import Iterator
from dataclasses import dataclass

from uqbench import GEOMETRIES, TARGETS, MethodSpec, hookimpl, option

RESULT_VERSION = 1


@dataclass(frozen=True)
class FocalOptions:
    gamma: float = option(2.0, "Exponent that down-weights well-classified cases; 0 is the cross-entropy.", least=0)


@dataclass(frozen=True)
class SmoothingOptions:
    epsilon: float = option(0.1, "Fraction of each label that is spread over all classes.", least=0, below=1)


@dataclass(frozen=True)
class MixupOptions:
    alpha: float = option(0.2, "Parameter of the Beta distribution of the mixing weight; larger mixes more.", above=0)


@dataclass(frozen=True)
class SngpOptions:
    bound: float = option(6.0, "Maximum spectral norm of a layer of the body.", above=0)
    features: int = option(1024, "Number of random Fourier features of the Gaussian process.", least=16, most=8192)
    ridge: float = option(1.0, "Precision of the prior on the random features' weights.", above=0, affects="prediction")


@dataclass(frozen=True)
class SghmcOptions:
    samples: int = option(6, "Number of networks, one from the end of each cycle.", least=2, most=50)
    cycle: int = option(1, "Number of epochs in each cycle of the step size.", least=1, most=50)
    lr: float = option(0.003, "Step size at the start of a cycle, for the mean loss.", above=0)
    friction: float = option(0.1, "Fraction of the momentum that is lost at each step.", above=0, most=1)
    temperature: float = option(
        0.01, "Temperature of the posterior; 1 is the Bayesian one, which is too diffuse for a deep network.", least=0
    )
    precision: float = option(1.0, "Precision of the Gaussian prior on the weights.", least=0)


_METHODS: list[tuple[str, str, str, type]] = [
    ("focal", "Trains on the focal loss.", "losses:Focal", FocalOptions),
    ("label-smoothing", "Trains on smoothed labels.", "losses:LabelSmoothing", SmoothingOptions),
    ("mixup", "Trains on blends of two cases and of their labels.", "losses:Mixup", MixupOptions),
    ("sngp", "A body with bounded spectral norms, and a Gaussian process head.", "sngp:Sngp", SngpOptions),
    ("sghmc", "Stochastic-gradient HMC over all weights.", "sghmc:Sghmc", SghmcOptions),
]
_CHECK_RECIPES: dict[str, dict[str, object]] = {
    "sghmc": {"sghmc.samples": 2, "sghmc.lr": 1e-3},
    "sngp": {"sngp.features": 128},
}


@hookimpl
def uqbench_methods() -> Iterator[MethodSpec]:
    for name, summary, class_path, options_class in _METHODS:
        yield MethodSpec(
            name,
            summary,
            f"{__name__}.{class_path}",
            options_class,
            recipes={"check": _CHECK_RECIPES[name]} if name in _CHECK_RECIPES else {},
            replaceable=True,
            geometries=GEOMETRIES,
            targets=TARGETS,
            needs=("train", "stop") if name == "sghmc" else (),
        )
