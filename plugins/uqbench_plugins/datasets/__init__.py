"""The user's images, the phantom, and the public datasets that need no paper-specific preprocessing."""

import functools
import pkgutil
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from uqbench import ColumnOptions, DatasetSpec, Download, FolderOptions, TableOptions, hookimpl, option
from uqbench_plugins.datasets import published
from uqbench_plugins.datasets.medmnist_sets import SETS


@dataclass(frozen=True)
class PhantomOptions:
    patients: int = option(300, "The number of patients, with one to five nodules each.", least=10, most=100_000)
    seed: int = option(0, "The seed of the random generator.", least=0)


@dataclass(frozen=True)
class MedmnistOptions:
    width: Literal[28, 64, 128, 224] = option(28, "The edition's image width in pixels.")
    url: str = option("https://zenodo.org/records/10519652/files", "The download URL.", affects="nothing")


@dataclass(frozen=True)
class Medmnist3dOptions:
    width: Literal[28, 64] | None = option(None, "The edition's width in voxels; none uses the smallest available.")
    url: str = option(MedmnistOptions.url, "The download URL.", affects="nothing")


@dataclass(frozen=True)
class EmbeddingOptions(ColumnOptions):
    features: str = option("auto", "The name of the .npy file, if the table's directory contains several.")


_MODALITIES: dict[str, Any] = {
    "pathmnist": "histology",
    "chestmnist": "xray",
    "pneumoniamnist": "xray",
    "breastmnist": "ultrasound",
    "organamnist": "ct",
    "organcmnist": "ct",
    "organsmnist": "ct",
    "organmnist3d": "ct",
    "nodulemnist3d": "ct",
    "fracturemnist3d": "ct",
}
_USER_DATA_RECIPE = {"train.randomise": "auto"}
_VOLUME_RECIPE = {"train.epochs": 20, "train.batch_size": 32, "train.lr": 1e-3}
_TUNED_RECIPES: dict[str, dict[str, object]] = {
    "retinamnist": {"train.steps": 136},
    "vesselmnist3d": {"train.epochs": 30, "train.lr": 2e-3, "train.average": 0.3},
}
"""Selected by validation loss."""


def _call_medmnist(function_name: str, dataset_name: str, *arguments: Any) -> Any:
    """Call a function of the `medmnist` module, which is imported only then so that listing plugins stays fast."""
    return pkgutil.resolve_name(f"{__name__}.medmnist:{function_name}")(dataset_name, *arguments)


def _make_medmnist_spec(name: str) -> DatasetSpec:
    metadata = SETS[name]
    is_volume = name.endswith("3d")
    label_noun = "findings" if metadata.has_findings else "classes"
    base_recipe = _VOLUME_RECIPE if is_volume else {}
    download_dataset = functools.partial(_call_medmnist, "download_dataset", name)
    return DatasetSpec(
        name,
        f"MedMNIST: {metadata.description}, {len(metadata.classes)} {label_noun}.",
        functools.partial(_call_medmnist, "load_dataset", name),
        Medmnist3dOptions if is_volume else MedmnistOptions,
        "Yang et al., MedMNIST v2, Scientific Data 10, 41 (2023)",
        recipes={"default": base_recipe | _TUNED_RECIPES.get(name, {})},
        replaceable=metadata.has_findings or is_volume,
        layout=f"{name}.npz",
        modality=_MODALITIES.get(name),
        download=Download(f"{metadata.image_count:,} images", metadata.licence, download_dataset),
    )


@hookimpl
def uqbench_datasets() -> Iterator[DatasetSpec]:
    yield DatasetSpec(
        "phantom",
        "Synthetic CT-like nodules with known true probabilities. It needs no files.",
        f"{__name__}.phantom:load_dataset",
        PhantomOptions,
        recipes={"default": {"train.steps": 100}},
        modality="ct",
    )
    yield DatasetSpec(
        "phantom3d",
        "The phantom's nodules as volumes.",
        f"{__name__}.phantom:load_volumes",
        PhantomOptions,
        recipes={"default": {"train.steps": 100, "train.batch_size": 32}},
        modality="ct",
        replaceable=True,
    )
    yield DatasetSpec(
        "folder",
        "Your own images or volumes, in one directory for each class, with or without train, val and test.",
        f"{__name__}.user_files:load_folder",
        FolderOptions,
        recipes={"default": _USER_DATA_RECIPE},
        layout="a directory of images for each class, or a zip of them",
    )
    yield DatasetSpec(
        "table",
        "Your own images or volumes, listed in a CSV or workbook with labels, and optionally patients and a split.",
        f"{__name__}.user_files:load_table",
        TableOptions,
        recipes={"default": _USER_DATA_RECIPE},
        layout="a table of paths and labels: the file itself, or its directory or zip",
    )
    yield DatasetSpec(
        "embeddings",
        "Precomputed features, in an .npy with one row for each row of a table. Use with --model linear.",
        f"{__name__}.embeddings:load_dataset",
        EmbeddingOptions,
        layout="a table of labels and an .npy of features in one directory: either file, or the directory",
        read=f"{__name__}.embeddings:read_inputs",
        geometries=("vector",),
        replaceable=True,
    )
    yield from published.list_dataset_specs()
    yield from map(_make_medmnist_spec, SETS)
