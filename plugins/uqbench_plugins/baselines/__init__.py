"""Standard models and methods, the baselines against which the papers' contributions are compared."""

import functools
import pkgutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from uqbench import (
    GEOMETRIES,
    TARGETS,
    HeadOptions,
    MethodSpec,
    ModelSpec,
    NoOptions,
    StageOptions,
    TrainedOptions,
    UqbenchError,
    hookimpl,
    option,
)

RESULT_VERSION = 1


@dataclass(frozen=True)
class BackboneOptions(TrainedOptions, StageOptions):
    name: str = option("", "Architecture name, optionally followed by a dot and the tag of its pretrained weights.")
    frozen: bool = option(False, "Train only a head, on features that are computed once.", before=False)
    pooling: str = option(
        "", "The global_pool of a timm checkpoint. By default, that in its file or of its architecture.", before=""
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.classes or self.run_weights != "none":
            return
        if self.dropped_stages or self.fixed_stages or not self.stem_pool:
            raise UqbenchError(
                "A trained model is scored unchanged, so its stages cannot be dropped or fixed. "
                "Remove model.dropped_stages, model.fixed_stages and model.stem_pool."
            )
        if self.frozen:
            raise UqbenchError(
                "model.frozen trains a new head, but a checkpoint already has one. "
                "To use the file as a backbone, pass it as model.weights."
            )


@dataclass(frozen=True)
class DropoutOptions:
    passes: int = option(25, "Number of Monte Carlo passes.", least=2, most=1000, affects="prediction")
    where: Literal["head", "body"] = option(
        "head", "head samples the model's existing dropout; body also drops channels after every stage."
    )
    body_rate: float = option(0.1, "Probability of dropping a channel in the body.", above=0, below=1)


@dataclass(frozen=True)
class DropConnectOptions:
    passes: int = option(25, "Number of Monte Carlo passes.", least=2, most=1000, affects="prediction")
    rate: float = option(0.3, "Probability of dropping a weight.", above=0, below=1)


@dataclass(frozen=True)
class EnsembleOptions:
    members: int = option(5, "Number of networks, each trained from a different seed.", least=1, most=100)


@dataclass(frozen=True)
class ViewOptions:
    views: int = option(8, "Number of views of each image, including the original.", least=2, most=256)
    strength: float = option(
        0.25,
        "Range of the views' shifts, zooms and limited rotations, as a fraction of the range in training.",
        above=0,
        most=1,
        before=1.0,
    )


@dataclass(frozen=True)
class LaplaceOptions:
    samples: int = option(100, "Number of posterior samples of the last layer.", least=2, most=10_000)
    hessian: Literal["auto", "full", "kron"] = option(
        "auto", "Structure of the Hessian. auto is full up to 1,100 weights, and Kronecker-factored above."
    )
    precision: float | None = option(None, "Precision of the prior; none selects it on the stopping cases.", above=0)


@dataclass(frozen=True)
class SwagOptions:
    epochs: int = option(5, "Number of additional SGD epochs, with a snapshot after each.", least=2, most=50)
    lr: float = option(0.01, "Constant learning rate of the additional epochs.", above=0)
    samples: int = option(10, "Number of networks sampled from the fitted Gaussian.", least=2, most=200)


@dataclass(frozen=True)
class EvidentialOptions:
    penalty: float = option(0.2, "Final weight of the penalty on evidence for incorrect classes.", least=0)


@dataclass(frozen=True)
class ForestOptions:
    trees: int = option(200, "Number of trees in the forest.", least=1, most=10_000)


_TIMM_MODELS = {
    "resnet18": ("ResNet-18.", "resnet18.tv_in1k"),
    "resnet50": ("ResNet-50.", "resnet50.a1_in1k"),
    "densenet121": ("DenseNet-121.", "densenet121.tv_in1k"),
    "mobilenetv3": ("MobileNetV3-Small.", "mobilenetv3_small_100.lamb_in1k"),
    "efficientnet": ("EfficientNet-B0.", "efficientnet_b0.ra_in1k"),
}
_TORCHVISION_MODELS = {
    "alexnet": ("AlexNet.", "alexnet"),
    "squeezenet": ("SqueezeNet 1.1.", "squeezenet1_1"),
    "shufflenet": ("ShuffleNet V2, at width 1.0.", "shufflenet_v2_x1_0"),
}

_VOLUME_DATASETS = (
    "phantom3d",
    *(f"{name}mnist3d" for name in ("organ", "nodule", "adrenal", "fracture", "vessel", "synapse")),
)
_SMALL_IMAGE_DATASETS = ("nih-cxr14", "breastmnist", "pneumoniamnist", "retinamnist")
_DATASET_RECIPES: dict[str, dict[str, dict[str, object]]] = {
    "resnet18": {f"on {name}": {"model.dropped_stages": 1} for name in (*_VOLUME_DATASETS, *_SMALL_IMAGE_DATASETS)},
}
_DATASET_RECIPES["resnet18"]["on breast-us"] = {"model.dropped_stages": 1, "model.fixed_stages": 1}
_FROZEN_BACKBONE_SETTINGS = {"train.size": 224, "train.augment": False, "train.steps": 300, "train.lr": 3e-3}


def _derive_settings(library: str, options: BackboneOptions) -> dict[str, object]:
    """Return the settings that follow from `options`, for a model of `library` ("timm" or "torchvision")."""
    if not options.classes:
        return dict(_FROZEN_BACKBONE_SETTINGS) if options.frozen else {}
    get_input_settings = pkgutil.resolve_name(f"{__name__}.models:get_{library}_input_settings")
    settings = dict(get_input_settings(options.name))
    if library == "timm" and options.checkpoint and options.run_weights == "none":
        read_settings = pkgutil.resolve_name(f"{__name__}.models:read_timm_training_settings")
        settings |= read_settings(options.checkpoint[0], options.name)
    return settings


def _make_backbone_spec(name: str, summary: str, library: str, recipe_name: str, architecture: str) -> ModelSpec:
    """Declare a model whose recipe `recipe_name` selects `architecture` from `library`."""
    return ModelSpec(
        name,
        summary,
        f"{__name__}.models:build_{library}_network",
        BackboneOptions,
        recipes={recipe_name: {"model.name": architecture}} | _DATASET_RECIPES.get(name, {}),
        configure=functools.partial(_derive_settings, library),
        targets=TARGETS,
        inflates=name.startswith(("resnet", "densenet")),
    )


@hookimpl
def uqbench_models() -> Iterator[ModelSpec]:
    for library, models in (("timm", _TIMM_MODELS), ("torchvision", _TORCHVISION_MODELS)):
        for name, (summary, architecture) in models.items():
            yield _make_backbone_spec(name, summary, library, "default", architecture)
    summary = "Any timm model, such as timm:convnext_atto or timm:hf-hub:OWNER/NAME."
    yield _make_backbone_spec("timm:NAME", summary, "timm", "check", "convnext_atto")
    summary = "Any torchvision classifier, such as torchvision:resnet18."
    torchvision_spec = _make_backbone_spec("torchvision:NAME", summary, "torchvision", "check", "resnet18")
    yield replace(torchvision_spec, replaceable=True)
    yield ModelSpec(
        "linear",
        "A linear head on precomputed features.",
        f"{__name__}.models:build_linear_network",
        HeadOptions,
        recipes={"default": {key: value for key, value in _FROZEN_BACKBONE_SETTINGS.items() if key != "train.size"}},
        geometries=("vector",),
        targets=TARGETS,
        replaceable=True,
    )


_METHODS: list[tuple[str, str, str, type]] = [
    ("softmax", "One deterministic forward pass, scored by its entropy.", "simple:Softmax", NoOptions),
    ("mc-dropout", "Monte Carlo passes with dropout enabled.", "dropout:MonteCarloDropout", DropoutOptions),
    ("dropconnect", "Monte Carlo passes that drop individual weights.", "simple:DropConnect", DropConnectOptions),
    ("ensemble", "Independently trained networks, with any sampler.", "simple:Ensemble", EnsembleOptions),
    ("tta", "Test-time augmentation, with any sampler.", "simple:TestTimeAugmentation", ViewOptions),
    ("laplace", "A Gaussian posterior on the last layer.", "laplace:Laplace", LaplaceOptions),
    ("swag", "A Gaussian over all weights, fitted to the SGD trajectory.", "swag:Swag", SwagOptions),
    ("evidential", "A Dirichlet output, scored by its lack of evidence.", "evidential:Evidential", EvidentialOptions),
    ("svm", "A support vector machine on the model's features.", "classical:Svm", NoOptions),
    ("random-forest", "A random forest on the model's features.", "classical:RandomForest", ForestOptions),
]
_CHECK_RECIPES: dict[str, dict[str, object]] = {
    "ensemble": {"ensemble.members": 2},
    "tta": {"tta.views": 2},
    "swag": {"swag.epochs": 2, "swag.samples": 2, "swag.lr": 1e-3},
    "random-forest": {"random-forest.trees": 20},
}


@hookimpl
def uqbench_methods() -> Iterator[MethodSpec]:
    for name, summary, class_path, options_class in _METHODS:
        needs_training_data = name in ("laplace", "swag", "svm", "random-forest")
        yield MethodSpec(
            name,
            summary,
            f"{__name__}.{class_path}",
            options_class,
            recipes={"check": _CHECK_RECIPES[name]} if name in _CHECK_RECIPES else {},
            geometries=("image", "volume") if name == "tta" else GEOMETRIES,
            targets=TARGETS,
            needs=("train", "stop") if needs_training_data else (),
        )
