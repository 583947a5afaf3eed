"""A small CNN, and the ECG images on which its paper samples it with `mc-dropout`."""

from dataclasses import dataclass

from uqbench import TARGETS, DatasetSpec, Download, HeadOptions, ModelSpec, hookimpl, option
from uqbench import MethodSpec as MethodSpec

RESULT_VERSION = 1
PAPER = "Monte Carlo Dropout for Uncertainty Analysis and ECG Trace Image Classification"


@dataclass(frozen=True)
class EcgOptions:
    size: int = option(70, "Leads are resized to squares of this width.", least=28, most=2048)
    cropped: bool = option(False, "The files are single leads, not complete sheets.")
    lead_suffix: str = option(
        r"(?i)[ _-]+(lead)?[ _-]*(\d+|i{1,3}|av[rlf]|v[1-6])$",
        "With data.cropped, a regular expression to remove from a lead's file name to get its sheet's name.",
    )
    url: str = option(
        "https://data.mendeley.com/public-api/zip/gwbz3fsgp8/download/1", "The download URL.", affects="nothing"
    )


@hookimpl
def uqbench_datasets() -> list[DatasetSpec]:
    return [
        DatasetSpec(
            "ecg",
            "Twelve-lead ECG sheets in five classes, cropped to single leads.",
            f"{__name__}.data:load_dataset",
            EcgOptions,
            "Khan, Hussain and Malik, Data in Brief 34, 106762 (2021)",
            layout="the class directories of doi:10.17632/gwbz3fsgp8, zipped or not",
            download=Download("about 1,900 sheets", "CC BY 4.0", f"{__name__}.data:download_dataset"),
            read=f"{__name__}.data:read_inputs",
        )
    ]


@hookimpl
def uqbench_models() -> list[ModelSpec]:
    recipes: dict[str, dict[str, object]] = {
        "default": {"train.lr": 2e-3, "train.steps": 600},
        "paper": {
            "train.size": 70,
            "train.batch_size": 32,
            "train.epochs": 70,
            "train.lr": 1e-4,
            "split.folds": 1,
            "train.optimizer": "adam",
            "train.weight_decay": 0,
            "train.schedule": "constant",
            "train.randomise": "none",
        },
    }
    summary = "Six small convolutional blocks, trained from scratch."
    factory = f"{__name__}.model:build_network"
    return [ModelSpec("ecg-cnn", summary, factory, HeadOptions, PAPER, recipes, targets=TARGETS)]
