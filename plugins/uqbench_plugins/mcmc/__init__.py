"""A Bayesian head sampled by MCMC, for small datasets."""

from dataclasses import dataclass

from uqbench import GEOMETRIES, TARGETS, HeadOptions, MethodSpec, ModelSpec, hookimpl, option
from uqbench import DatasetSpec as DatasetSpec
from uqbench import Download as Download
from uqbench import ImageOptions as ImageOptions

RESULT_VERSION = 1
PAPER = (
    "Optimizing MCMC-Driven Bayesian Neural Networks for High-Precision Medical Image Classification "
    "in Small Sample Sizes"
)


@dataclass(frozen=True)
class ChainOptions:
    hidden: int = option(16, "Number of hidden units of the Bayesian head; 0 makes it linear.", least=0, most=256)
    components: int = option(32, "Number of principal components of the features to use.", least=1, most=2048)
    prior: float | None = option(None, "Scale of the prior; none selects it on the stopping cases.", above=0)
    chains: int = option(4, "Number of chains, which run as one batch.", least=2, most=64)
    warmup: int = option(150, "Number of discarded draws that adapt the step size and mass matrix.", least=20)
    draws: int = option(200, "Number of draws per chain, doubled until R-hat is at most 1.05.", least=8)
    max_draws: int = option(1600, "Maximum draws per chain; a result that needs more is flagged.", least=8)
    samples: int = option(200, "Number of evenly spaced draws that are used for prediction.", least=2, most=10_000)


@dataclass(frozen=True)
class MetropolisOptions(ChainOptions):
    hidden: int = option(8, "Number of hidden units of the Bayesian head; 0 makes it linear.", least=0, most=256)
    components: int = option(8, "Number of principal components of the features to use.", least=1, most=2048)
    thin: int = option(100, "Number of proposals per draw.", least=1)


@hookimpl
def uqbench_models() -> list[ModelSpec]:
    recipes: dict[str, dict[str, object]] = {
        "default": {"train.lr": 2e-3, "train.steps": 600},
        "paper": {
            "train.size": 224,
            "train.optimizer": "adam",
            "train.lr": 1e-3,
            "train.weight_decay": 1e-4,
            "train.randomise": "none",
        },
    }
    summary = "Convolution, ReLU and pooling down to 256 features, trained from scratch."
    factory = f"{__name__}.model:build_network"
    return [ModelSpec("bnn-cnn", summary, factory, HeadOptions, PAPER, recipes, targets=TARGETS)]


_METHODS: list[tuple[str, str, str, type]] = [
    ("hmc", "Hamiltonian Monte Carlo", "Hmc", ChainOptions),
    ("metropolis", "random-walk Metropolis", "Metropolis", MetropolisOptions),
]


@hookimpl
def uqbench_methods() -> list[MethodSpec]:
    recipes = {"check": {"uq.warmup": 20, "uq.draws": 10, "uq.max_draws": 10, "uq.prior": 1}}
    return [
        MethodSpec(
            name,
            f"A Bayesian MLP on the model's features, sampled by {algorithm}.",
            f"{__name__}.method:{class_name}",
            options_class,
            PAPER,
            recipes,
            geometries=GEOMETRIES,
            targets=TARGETS,
            needs=("train", "stop"),
        )
        for name, algorithm, class_name, options_class in _METHODS
    ]
