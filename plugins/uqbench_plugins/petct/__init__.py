"""DenseNet-121, an autoencoder and MobileNetV3-Small, for Lung-PET-CT-Dx."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from uqbench import (
    TARGETS,
    DatasetSpec,
    Download,
    HeadOptions,
    ModelSpec,
    NoOptions,
    TransformSpec,
    WeightOptions,
    hookimpl,
    option,
)

RESULT_VERSION = 1
PAPER = "Lung Cancer Detection Model Using Deep Learning Technique"


@dataclass(frozen=True)
class NetOptions(HeadOptions, WeightOptions):
    mobilenet_weights: Path | None = option(None, "A local weights file for MobileNetV3; model.weights is DenseNet's.")
    dropped_stages: int = option(0, "How many of DenseNet's four blocks to omit.", least=0, most=3, before=0)
    reconstruction: float = option(0.1, "The weight of the autoencoder's loss.", least=0)


@dataclass(frozen=True)
class GanOptions:
    share: float = option(0.15, "Generated cases added to a batch, as a fraction of its size.", above=0, most=1)
    steps: int = option(1000, "The GAN's training steps in each fold.", least=1)


@dataclass(frozen=True)
class ResampleOptions:
    mm: float = option(1.0, "The pixel spacing in millimetres.", least=0.2, most=10)


@dataclass(frozen=True)
class RegisterOptions:
    kind: Literal["rigid", "bspline", "syn"] = option("rigid", "bspline and syn are deformable; syn requires itk-ants.")


@dataclass(frozen=True)
class MetalOptions:
    threshold: int = option(2500, "The minimum Hounsfield value of metal.", least=500)
    margin_mm: float = option(2.0, "The margin around metal that is also replaced.", least=0, most=20)


@dataclass(frozen=True)
class RetinexOptions:
    scale: float = option(0.08, "The middle of three Gaussian sigmas, as a fraction of the width.", above=0, most=1)


@dataclass(frozen=True)
class DataOptions:
    size: int = option(96, "Cases are resized to squares of this width.", least=28, most=2048)
    crop: bool = option(True, "Crop around the tumour's bounding box; false uses the entire slice.")
    field_mm: float = option(100.0, "The crop's minimum width.", least=10)
    pet: bool = option(False, "Add PET as a second channel. Excludes patients without PET, and so all of class E.")
    window_low: int = option(-1000, "The Hounsfield value shown as black.", most=-1)
    window_high: int = option(400, "The Hounsfield value shown as white.", least=0)
    xml_url: str = option(
        "https://www.cancerimagingarchive.net/wp-content/uploads/Lung-PET-CT-Dx-Annotations-XML-Files-rev12222020.zip",
        "The download URL of the bounding boxes.",
        affects="nothing",
    )
    slices_url: str | None = option(None, "An alternative URL for TCIA's API or IDC's bucket.", affects="nothing")
    mirror: Literal["tcia", "idc"] = option("tcia", "The mirror to download slices from.", affects="nothing")


@hookimpl
def uqbench_models() -> list[ModelSpec]:
    recipes: dict[str, dict[str, object]] = {
        "default": {"train.quantise": True, "train.lr": 2e-3},
        "on lidc": {"model.dropped_stages": 2},
        "paper": {
            "train.size": 512,
            "train.batch_size": 256,
            "train.optimizer": "adam",
            "train.lr": 1e-3,
            "train.weight_decay": 0,
            "train.schedule": "plateau",
            "train.epochs": 100,
            "train.patience": 12,
            "train.randomise": "none",
        },
    }
    summary = "Frozen DenseNet-121, an autoencoder, and MobileNetV3-Small's last stages, scored in int8."
    return [ModelSpec("petct-net", summary, f"{__name__}.model:PetCtNet", NetOptions, PAPER, recipes, targets=TARGETS)]


@hookimpl
def uqbench_datasets() -> list[DatasetSpec]:
    return [
        DatasetSpec(
            "lung-pet-ct-dx",
            "CT slices of four types of lung cancer, cropped around the tumour, optionally with PET.",
            f"{__name__}.data:load_dataset",
            DataOptions,
            "Li et al. 2020, doi:10.7937/TCIA.2020.NNC2-0461",
            modality="ct",
            layout="Lung-PET-CT-Dx's DICOM files, and its Annotation directory or zip",
            download=Download("about 31,000 slices, 16 GB", "CC BY 4.0", f"{__name__}.download:download_dataset"),
            read=f"{__name__}.data:read_inputs",
            volumes=True,
        )
    ]


_VOLUME_TRANSFORMS: list[tuple[str, str, str, type]] = [
    ("resample", "PET and CT on one grid, in patient coordinates.", "preprocess:resample_study", ResampleOptions),
    ("suv", "PET as standardised uptake values.", "preprocess:convert_to_suv", NoOptions),
    ("register", "PET aligned to CT.", "register:register_pet", RegisterOptions),
    ("attenuation", "Attenuation correction of uncorrected PET.", "preprocess:correct_attenuation", NoOptions),
    ("metal", "Metal in CT replaced by interpolation.", "preprocess:inpaint_metal", MetalOptions),
]


@hookimpl
def uqbench_transforms() -> Iterator[TransformSpec]:
    for name, summary, factory, options_class in _VOLUME_TRANSFORMS:
        yield TransformSpec(
            name, summary, f"{__name__}.{factory}", options_class, PAPER, acts_on="volumes", targets=TARGETS
        )
    yield TransformSpec(
        "retinex",
        "Multi-scale Retinex, which removes smooth shading.",
        f"{__name__}.preprocess:apply_retinex",
        RetinexOptions,
        PAPER,
        acts_on="images",
        targets=TARGETS,
    )
    yield TransformSpec(
        "gan",
        "Cases of the rare classes from a conditional GAN.",
        f"{__name__}.gan:Gan",
        GanOptions,
        PAPER,
        recipes={"check": {"gan.steps": 3}},
        acts_on="batches",
        targets=TARGETS[:1],
    )
