"""Options that resolve ambiguities in the user's files."""

import shlex
from dataclasses import dataclass
from typing import Literal

from uqbench.config.options import option
from uqbench.config.plugin_options import ImageOptions, NamedOptions


@dataclass(frozen=True)
class ClassOptions(NamedOptions):
    """Options for the classes and patients of a manifest."""

    patient_pattern: str | None = option(
        None, "Regular expression whose first group extracts the patient id from a path."
    )
    positive: str | None = option(None, "With two classes, the positive one, which sensitivity refers to.", public=True)
    order: str | None = option(
        None, "For ordinal labels: the classes from lowest to highest, comma-separated.", public=True
    )
    classes: tuple[str, ...] = option(
        (), "Labels to accept as classes even if they resemble typos, lists or measurements.", public=True, before=()
    )


@dataclass(frozen=True)
class VolumeOptions:
    """Options for assembling files into volumes."""

    kind: Literal["auto", "images", "volumes"] = option(
        "auto", "Whether each case is an image or a volume; auto infers it from the files.", before="images"
    )
    spacing: float = option(
        0.0, "Voxel spacing in millimetres; 0 derives it from the extent of the scans.", least=0, before=0.0
    )
    series: tuple[str, ...] = option(
        (),
        "Keywords that select a study's series or file for each channel; the value each makes every series a case.",
        before=(),
    )
    fourth_axis: Literal["refuse", "first", "channels"] = option(
        "refuse", "For 4D files: stop the run, use the first volume, or use the volumes as channels.", before="refuse"
    )


@dataclass(frozen=True)
class FileOptions(VolumeOptions, ClassOptions, ImageOptions):
    """Options for decoding the files of a manifest."""

    size: int | None = option(
        None,
        "Edge length in pixels or voxels; none is the images' own size within data.size_range, and 64 for volumes.",
        least=16,
        most=2048,
    )  # type: ignore[assignment]
    size_range: tuple[int, int] = option(
        (64, 224),
        "Limits LOW,HIGH of the edge length that is derived from the images if data.size is none.",
        least=16,
        most=2048,
        before=(128, 128),
    )
    window: str = option(
        "auto",
        "Intensity window LOW,HIGH for CT and images of over 8 bits; the value file scales each file separately.",
        public=True,
        before="auto",
    )
    fit: Literal["auto", "pad", "stretch", "crop"] = option(
        "auto", "How a non-square image is made square; auto pads.", before="auto"
    )
    filter: Literal["auto", "bilinear", "bicubic", "nearest", "box", "lanczos"] = option(
        "auto", "Pillow's resampling filter, to match a trained model's input; auto is a faster bicubic.", before="auto"
    )
    shorter: int = option(
        0,
        "Resize the shorter edge to this many pixels, then crop the centre; 0 disables it.",
        least=0,
        most=4096,
        overrides={"fit": "crop"},
        before=0,
    )
    degrees: float = option(5.0, "Maximum label-preserving rotation, in degrees, for augmentation.", least=0, most=180)
    flips: Literal["none", "horizontal", "both", "all"] = option(
        "none", "Label-preserving flips for augmentation; all also flips a volume's depth axis and permutes its axes."
    )
    masks: Literal["auto", "none"] = option(
        "auto", "Detection of segmentation masks; none declares that no file is a mask.", before="auto"
    )


@dataclass(frozen=True)
class FolderOptions(FileOptions):
    """The options of `uqbench.data.scan_directory` and `load_manifest`."""

    patient_column: Literal["auto", "none"] = option(
        "auto", "Detection of patient ids; none declares that each image is of a different patient.", before="auto"
    )
    layout: Literal["auto", "class", "patient/class", "site/class"] = option(
        "auto", "Meaning of the top-level directories; auto infers it from their names.", before="auto"
    )


@dataclass(frozen=True)
class ColumnOptions(ClassOptions):
    """The options of `uqbench.data.scan_rows`."""

    table: str = option("auto", "File name of the table, if the directory or zip file contains several.", before="auto")
    label_column: str | None = option(None, "Column of labels; none detects a name like label, class or diagnosis.")
    patient_column: str = option(
        "auto", "Column of patient ids; none declares that each row is of a different patient.", before="auto"
    )
    split_column: str = option("auto", "Column with the values train, val and test; none ignores it.", before="auto")
    several_labels: Literal["findings", "skip"] = option(
        "findings", "For labels such as A|B: read them as several findings, or skip those cases.", before="findings"
    )
    findings: tuple[str, ...] = option(
        (), "Names of the findings, or of their columns, to use; by default all.", public=True, before=()
    )
    blank: Literal["absent", "unknown"] = option(
        "absent", "Meaning of an empty cell in a finding's column.", before="absent"
    )
    uncertain: Literal["unknown", "present", "absent"] = option(
        "unknown", "Meaning of -1 in a finding's column.", before="unknown"
    )


@dataclass(frozen=True)
class TableOptions(ColumnOptions, FileOptions):
    """The options of `uqbench.data.scan_table` and `load_manifest`."""

    path_column: str | None = option(
        None, "Column of file paths; for volumes, one column per channel, comma-separated."
    )
    mask_column: str = option(
        "auto", "Column of masks that volumes are cropped around; none ignores it.", before="auto"
    )
    centre: Literal["auto", "lps", "ras", "voxel", "none"] = option(
        "auto", "Coordinate system of the columns x, y and z of a volume's centre; none ignores them.", before="auto"
    )
    paths_from: str = option("", "Base directory of relative paths; by default the table's directory.", before="")


def format_setting(name: str, value: str) -> str:
    """Return the command-line arguments that set the dataset option `name` to `value`."""
    return f"--set {shlex.quote(f'data.{name}={value}')}"
