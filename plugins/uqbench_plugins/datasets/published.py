"""The declarations of public collections of image files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from uqbench import DatasetSpec, Download, ImageOptions, option


@dataclass(frozen=True)
class XrayOptions(ImageOptions):
    classes: Literal[2, 3] = option(2, "The number of classes; 3 splits pneumonia into bacterial and viral.")
    url: str = option(
        "https://data.mendeley.com/public-files/datasets/rscbjbr9sj/files/"
        "f12eaf6d-6023-432f-acc9-80c9d7393433/file_downloaded",
        "The download URL.",
        affects="nothing",
    )


@dataclass(frozen=True)
class BreakhisOptions(ImageOptions):
    subtypes: bool = option(False, "Use the eight subtypes as classes, instead of benign and malignant.")
    magnification: Literal["all", "40", "100", "200", "400"] = option("all", "The magnification to load.")


@dataclass(frozen=True)
class IdcOptions:
    size: int = option(50, "Patches are resized to squares of this width.", least=28, most=2048)
    url: str = option(
        "https://andrewjanowczyk.com/wp-static/IDC_regular_ps50_idx5.zip", "The download URL.", affects="nothing"
    )


@dataclass(frozen=True)
class Lc25000Options(ImageOptions):
    organ: Literal["lung", "colon", "both"] = option("lung", "lung has three classes, colon two, and both five.")
    groups: Path | None = option(None, "LC25000-clean's table of file and group; none searches for groups.csv.")
    url: str = option(
        "https://www.kaggle.com/api/v1/datasets/download/andrewmvd/lung-and-colon-cancer-histopathological-images",
        "The download URL.",
        affects="nothing",
    )


@dataclass(frozen=True)
class BreastOptions(ImageOptions):
    normal: bool = option(True, "Keep the images with no lesion, as a third class.")


@dataclass(frozen=True)
class NihOptions(ImageOptions):
    size: int = option(64, "Images are resized to squares of this width; raise it on a GPU.", least=28, most=2048)


_BREAST_RECIPE = {
    "split.copies": "search",  # BUSI has many near-duplicate frames, and no patient ids to group them by.
    "train.randomise": "auto",
    "train.steps": 900,
    "train.batch_size": 16,
}
"""Selected on BUSI's validation cases and simulated shifts of them, with benchmarks/recipe.py."""


def list_dataset_specs() -> list[DatasetSpec]:
    """Return the declaration of each public image collection."""
    return [
        DatasetSpec(
            "breast-us",
            "Breast ultrasound from three sources, with the column site: busi, breast-usg or bus-uclm.",
            f"{__package__}.breast_us:load_dataset",
            BreastOptions,
            "Al-Dhabyani et al., Data in Brief 28, 104863 (2020); Pawlowska et al., doi:10.1038/s41597-024-02984-z; "
            "Vallez et al., Scientific Data 12, 242 (2025)",
            recipes={"default": _BREAST_RECIPE},
            layout="any of BUSI's directories, BrEaST's images and workbook, and BUS-UCLM's directory, zipped or not",
            modality="ultrasound",
            replaceable=True,
        ),
        DatasetSpec(
            "chest-xray",
            "Kermany's paediatric chest X-rays: normal or pneumonia.",
            f"{__package__}.named_files:load_chest_xray",
            XrayOptions,
            "Kermany et al., Cell 172(5), 1122-1131 (2018)",
            recipes={"default": {"split.validation": 0.12}},  # Its 16 validation images are too few to calibrate.
            modality="xray",
            layout="the chest_xray directory from Mendeley Data or Kaggle, zipped or not",
            download=Download("about 1.2 GB", "CC BY 4.0", f"{__package__}.named_files:download_images"),
        ),
        DatasetSpec(
            "nih-cxr14",
            "NIH chest X-rays, each with any of fourteen findings.",
            f"{__package__}.nih:load_dataset",
            NihOptions,
            "Wang et al., ChestX-ray8, IEEE CVPR, 3462-3471 (2017)",
            recipes={"default": {"train.steps": 400, "train.lr": 1e-3, "train.average": 0.3}},
            modality="xray",
            layout="Data_Entry_2017.csv and any of its images, zipped or not, from nihcc.app.box.com/v/ChestXray-NIHCC",
            replaceable=True,
        ),
        DatasetSpec(
            "breakhis",
            "BreakHis breast histology: benign or malignant, or eight subtypes.",
            f"{__package__}.named_files:load_breakhis",
            BreakhisOptions,
            "Spanhol et al., IEEE Trans Biomed Eng 63(7), 1455-1462 (2016)",
            modality="histology",
            layout="the BreaKHis_v1 directory or a zip of it, available on request from web.inf.ufpr.br/vri/databases",
        ),
        DatasetSpec(
            "idc",
            "Breast histology patches, with or without invasive ductal carcinoma.",
            f"{__package__}.named_files:load_idc",
            IdcOptions,
            "Janowczyk and Madabhushi, J Pathol Inform 7, 29 (2016)",
            modality="histology",
            layout="IDC_regular_ps50_idx5, zipped or not",
            download=Download("277,524 patches", "CC0", f"{__package__}.named_files:download_images"),
        ),
        DatasetSpec(
            "lc25000",
            "Lung and colon histology tiles, with rotated duplicates grouped by source image.",
            f"{__package__}.lung:load_lc25000",
            Lc25000Options,
            "Borkowski et al. 2019, arXiv:1912.12142",
            modality="histology",
            layout="the tiles that github.com/tampapath/lung_colon_image_set links to, zipped or not",
            download=Download(
                "25,000 tiles", "free for research, by its authors", f"{__package__}.lung:download_lc25000"
            ),
        ),
        DatasetSpec(
            "chest-ct",
            "Chest CT images of three cancers and normal lungs.",
            f"{__package__}.lung:load_chest_ct",
            ImageOptions,
            "Mohamed Hany, Chest CT-Scan images Dataset, Kaggle",
            modality="ct",
            layout="the zip from kaggle.com/datasets/mohamedhanyyy/chest-ctscan-images (requires a login)",
        ),
    ]
