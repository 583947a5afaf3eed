"""ATT-DenseNet, and its squeeze-and-excitation attention for any backbone."""

from dataclasses import dataclass

from uqbench import TARGETS, HeadOptions, MethodSpec, ModelSpec, WeightOptions, hookimpl, option
from uqbench import DatasetSpec as DatasetSpec
from uqbench import Download as Download
from uqbench import ImageOptions as ImageOptions

RESULT_VERSION = 1
PAPER = "Attention-Based DenseNet for Lung Cancer Classification Using CT Scan and Histopathological Images"


@dataclass(frozen=True)
class AttentionOptions:
    reduction: int = option(16, "Ratio of an attention block's input width to its hidden width.", least=1)


@dataclass(frozen=True)
class DenseNetOptions(HeadOptions, WeightOptions, AttentionOptions):
    filters: int = option(
        64, "Number of initial filters. Pretrained weights need 64; the paper uses 32.", least=8, most=256
    )


@hookimpl
def uqbench_models() -> list[ModelSpec]:
    paper_recipe = {
        "model.filters": 32,
        "model.pretrained": False,
        "train.optimizer": "adam",
        "train.lr": 1e-3,
        "train.batch_size": 64,
        "train.weight_decay": 5e-4,
        "train.schedule": "constant",
        "train.epochs": 1000,
        "train.randomise": "none",
        "split.folds": 1,
    }
    summary = "DenseNet-121 with squeeze-and-excitation blocks, PReLU, and one max-pooling transition."
    return [
        ModelSpec(
            "att-densenet",
            summary,
            f"{__name__}.model:build_network",
            DenseNetOptions,
            PAPER,
            {"paper": paper_recipe},
            targets=TARGETS,
            inflates=True,
        )
    ]


@hookimpl
def uqbench_methods() -> list[MethodSpec]:
    summary = "Squeeze-and-excitation blocks after each stage of any backbone."
    return [
        MethodSpec(
            "se-attention",
            summary,
            f"{__name__}.attention:Attention",
            AttentionOptions,
            PAPER,
            geometries=("image", "volume"),
            targets=TARGETS,
        )
    ]
