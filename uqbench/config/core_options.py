"""The options of the core: the `train`, `split` and `sets` sections of `--set`."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from uqbench.config.options import option
from uqbench.config.specs import Modality
from uqbench.util.errors import UqbenchError


@dataclass(frozen=True)
class TrainOptions:
    """The `train` section: how a network is trained."""

    epochs: int | None = option(None, "Number of training epochs; none derives it from train.steps.", least=1)
    steps: int = option(
        300,
        "Approximate number of optimiser steps; setting it unsets train.epochs.",
        least=1,
        overrides={"epochs": None},
    )
    bounded: bool = option(
        True,
        "Limit the epochs derived from train.steps to between 4 and 60; false if you set train.steps.",
        before=True,
    )
    batch_size: int = option(64, "Number of cases per optimiser step.", least=2)
    lr: float = option(5e-4, "Learning rate; with the one-cycle schedule, its maximum.", above=0)
    optimizer: Literal["adamw", "adam", "sgd", "adagrad", "rmsprop"] = option("adamw", "Optimisation algorithm.")
    weight_decay: float = option(0.01, "Weight decay: decoupled with adamw, otherwise an L2 penalty.", least=0)
    schedule: Literal["one-cycle", "cosine", "plateau", "constant"] = option("one-cycle", "Learning rate schedule.")
    plateau_factor: float = option(
        0.2,
        "With the plateau schedule, the factor applied to the learning rate after five epochs with no lower loss on "
        "the stopping set.",
        above=0,
        below=1,
    )
    patience: int = option(
        0,
        "Stop after this many epochs with no lower loss on the stopping set, and restore the best weights; "
        "0 disables early stopping.",
        least=0,
        overrides={"average": 0.0},
    )
    average: float = option(
        0.0,
        "Fraction of the final epochs whose weights are averaged; 0 disables averaging.",
        least=0,
        most=1,
        overrides={"patience": 0},
    )
    soft_labels: Literal["none", "ambiguous", "all"] = option(
        "none", "Cases that use the annotators' votes as soft labels; ambiguous means the unlabelled cases."
    )
    fraction: float = option(1.0, "Fraction of the training split's groups to train on.", above=0, most=1)
    class_weights: bool = option(False, "Weight classes by inverse frequency. This distorts calibration.")
    augment: bool = option(True, "Apply the augmentation that the dataset declares label-preserving.")
    randomise: Literal["none", "auto", Modality] = option(
        "none",
        "With train.augment, also randomise the scanner properties of this modality, such as contrast and noise; auto "
        "uses the dataset's declaration or the DICOM header, and otherwise other.",
        before="none",
    )
    size: int | None = option(None, "Input width in pixels; none uses the dataset's size.", least=16, most=2048)
    volumes: Literal["auto", "3d", "slices", "planes"] = option(
        "auto",
        "How a 2D model processes volumes; auto is 3d for ResNets and DenseNets, otherwise slices.",
        before="auto",
    )
    quantise: bool = option(
        False, "Quantise the body to int8 for prediction, after quantisation-aware training.", affects="prediction"
    )
    quantise_epochs: int = option(
        1, "Number of epochs of quantisation-aware training, at train.lr / 30.", least=1, affects="prediction"
    )
    precision: Literal["auto", "fp32", "fp16"] = option(
        "auto", "Floating-point precision; auto uses mixed precision if the hardware supports it."
    )

    def __post_init__(self) -> None:
        if self.average and self.patience:
            raise UqbenchError(
                f"train.average={self.average} and train.patience={self.patience} both choose the final weights. "
                "Set one of them to 0."
            )

    def derive_for_fine_tuning(self, **settings: Any) -> "TrainOptions":
        """Return a copy for fine-tuning a trained network: weight averaging is disabled, then `settings` apply."""
        return replace(self, **{"average": 0.0, **settings})

    @property
    def uses_stopping_set(self) -> bool:
        """Whether the stopping set affects the weights."""
        return bool(self.patience) or self.schedule == "plateau"


@dataclass(frozen=True)
class SplitOptions:
    """The `split` section: how cases are assigned to folds."""

    folds: int | None = option(
        None,
        "Number of grouped folds; 1 is a single 80/10/10 split; none uses the official split if any, otherwise 5.",
        least=1,
    )
    by: Literal["group", "image"] = option(
        "group", "Unit of the split; image ignores patients and duplicates, to measure the resulting leakage."
    )
    seed: int = option(0, "Random seed of the split. Each seed has a separate leaderboard.", least=0)
    validation: float = option(
        0.125,
        "Fraction of the training split that is held out for early stopping and calibration.",
        least=0.02,
        most=0.8,
        before=0.125,
    )
    copies: Literal["ask", "search"] = option(
        "ask",
        "For rotated duplicates without group ids: ask stops the run; search groups the duplicates that it detects.",
        before="ask",
    )


@dataclass(frozen=True)
class SetOptions:
    """The `sets` section: which evaluation sets and subgroups are scored. These options never affect a network."""

    shifts: tuple[str, ...] = option((), "Shifts that --shift applies; by default all that support the modality.")
    modality: Modality | None = option(
        None, "Imaging modality; none uses the dataset's declaration or the DICOM header."
    )
    shared_ids: Literal["auto", "same", "different"] = option(
        "auto",
        "Whether a patient id of the training data denotes the same patient in an --external set, or in a trained "
        "model's test split; auto assumes so, and stops the run if that excludes over 20% of the cases.",
    )
    window: tuple[float, ...] = option(
        (), "Intensity window LOW,HIGH for external sets whose value range differs from the run's.", before=()
    )
    by: tuple[str, ...] = option((), "Additional columns to score subgroups of. Their names and values are published.")
