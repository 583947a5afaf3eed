"""Base classes for the options that many plugins share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from uqbench.config.options import option
from uqbench.util.errors import UqbenchError


@dataclass(frozen=True)
class WeightOptions:
    """Options of a model with a pretrained body."""

    pretrained: bool = option(True, "Initialise with ImageNet weights; false trains from scratch.")
    weights: Path | None = option(None, "Local .safetensors or .pth file of the pretrained weights.")


@dataclass(frozen=True)
class StageOptions(WeightOptions):
    """Options to truncate or partly freeze a pretrained body. `uqbench.nn.timm_body` applies them."""

    dropped_stages: int = option(0, "Number of final stages to remove from the body.", least=0, before=0)
    fixed_stages: int = option(
        0, "Number of initial stages that, with the stem, keep their pretrained weights.", least=0, before=0
    )
    stem_pool: bool = option(True, "Keep the stem's max pooling; false doubles every feature map's width.", before=True)


@dataclass(frozen=True)
class ImageOptions:
    """Options of a dataset that resizes image files."""

    size: int = option(128, "Edge length, in pixels, of the square that images are resized to.", least=28, most=2048)


@dataclass(frozen=True)
class NamedOptions:
    """Options of a dataset plugin that reads the user's files, and so may serve several datasets."""

    name: str | None = option(
        None,
        "Name of the dataset in leaderboard titles; `data prepare` registers it under this name.",
        affects="nothing",
    )


@dataclass(frozen=True)
class HeadOptions:
    """Options of a model whose head is `uqbench.nn.default_head`."""

    dropout: float = option(0.2, "Dropout rate before the linear head.", least=0, below=1)


@dataclass(frozen=True)
class TrainedOptions(HeadOptions):
    """Options of a model that can be scored with externally trained weights, through `uqbench.nn.adopt`."""

    checkpoint: tuple[Path, ...] = option((), "Files of trained weights; several files form an ensemble.", before=())
    classes: tuple[str, ...] = option((), "Class names of a trained model, in the order of its outputs.", before=())
    mean: tuple[float, ...] = option(
        (), "Per-channel mean to subtract from a trained model's input, which ranges from 0 to 1.", before=()
    )
    std: tuple[float, ...] = option(
        (), "Per-channel standard deviation to divide by, after subtracting model.mean.", above=0, before=()
    )
    prefix: str = option("", "Key prefix of the network to load, if a checkpoint contains several.", before="")
    ignore: tuple[str, ...] = option((), "Checkpoint layers to ignore, because only training used them.", before=())
    axes: str = option(
        "", "Axis order of a trained model's input: a code such as RAS for volumes; yx or xy for images.", before=""
    )
    transform_input: bool = option(False, "Passed to the torchvision models that take this argument.", before=False)
    run_weights: Literal["none", "trained", "adopted"] = option(
        "none",
        "Set automatically for a checkpoint from a uqbench run: trained if that run trained it, adopted if it only "
        "scored it.",
        before="none",
    )

    def __post_init__(self) -> None:
        if (self.checkpoint or self.mean or self.std or self.axes) and not self.classes:
            raise UqbenchError(
                "model.classes is required for a trained model: the order of its outputs is never guessed. List the "
                "classes in output order, as in --classes normal,abnormal. A single logit is that of the second class."
            )
