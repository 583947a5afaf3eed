"""MedMNIST's .npz files, with their official splits."""

import hashlib
import itertools
import math
from pathlib import Path

import numpy as np

from uqbench import UqbenchError
from uqbench.data import Augmentation, Case, Dataset, Fetcher, Side, Source, findings_label, read_arrays
from uqbench_plugins.datasets import Medmnist3dOptions, MedmnistOptions
from uqbench_plugins.datasets.medmnist_sets import SETS, MedmnistSet

_WIDTHS = (28, 64, 128, 224)
_SPLIT_NAMES: tuple[Side, ...] = ("train", "val", "test")
_IMAGE_AUGMENTATIONS = {
    "none": Augmentation(degrees=10, scale=0.1, shift=0.06),
    "mirror": Augmentation(degrees=10, scale=0.1, shift=0.06, flip_horizontal=True),
    "rotation": Augmentation(degrees=180, scale=0.1, flip_horizontal=True, flip_vertical=True),
}
"""By `MedmnistSet.symmetry`."""
_VOLUME_AUGMENTATIONS = {
    "none": Augmentation(degrees=10, tilt=10, scale=0.1, shift=0.06),
    "rotation": Augmentation(
        degrees=10, tilt=10, scale=0.1, flip_horizontal=True, flip_vertical=True, flip_depth=True, swap_axes=True
    ),
}
Options = MedmnistOptions | Medmnist3dOptions


def load_dataset(name: str, options: Options, source: Source) -> Dataset:
    """Load the set `name`, a key of `SETS`."""
    metadata = SETS[name]
    is_volume = name.endswith("3d")
    path = _find_archive(name, options, source)
    image_arrays = read_arrays(path, [f"{split_name}_images" for split_name in _SPLIT_NAMES])
    label_arrays = read_arrays(path, [f"{split_name}_labels" for split_name in _SPLIT_NAMES])
    cases = []
    for split_name, images, codes in zip(_SPLIT_NAMES, image_arrays, label_arrays, strict=True):
        labels = _decode_labels(metadata, codes, len(images))
        if labels is None:
            raise UqbenchError(
                f"{path}: {split_name}_labels must label each image with {name}'s {len(metadata.classes)} classes."
            )
        cases += [Case(f"{split_name}-{index:06}", label, split=split_name) for index, label in enumerate(labels)]
    augmentations = _VOLUME_AUGMENTATIONS if is_volume else _IMAGE_AUGMENTATIONS
    return Dataset(
        cases=cases,
        images=itertools.chain(*image_arrays),
        classes=metadata.classes,
        positive=metadata.positive,
        ordered=metadata.is_ordered,
        size=32 if is_volume else max(metadata.min_size, options.width or 0),
        augmentation=augmentations[metadata.symmetry],
        volume=is_volume,
        findings=metadata.has_findings,
        notes=(f"MedMNIST v2 ({metadata.licence}): Yang et al., Scientific Data 10, 41 (2023).",),
    )


def download_dataset(name: str, options: Options, root: Path) -> None:
    """Download the .npz of the set `name` into `root`, and verify its checksum."""
    width = options.width or 28
    expected_md5 = SETS[name].md5[_WIDTHS.index(width)]

    def verify_checksum(path: Path) -> None:
        with path.open("rb") as file:
            actual_md5 = hashlib.file_digest(file, "md5").hexdigest()
        if actual_md5 != expected_md5:
            raise ValueError(f"its MD5 is {actual_md5}; expected {expected_md5}")

    file_name = _make_file_name(name, width)
    Fetcher().save(f"{options.url.rstrip('/')}/{file_name}", root / file_name, verify_checksum, {"download": "1"})


def _make_file_name(name: str, width: int) -> str:
    return f"{name}.npz" if width == 28 else f"{name}_{width}.npz"


def _find_archive(name: str, options: Options, source: Source) -> Path:
    """Return the .npz of `options.width`. If that is None, return the smallest edition of volumes in `source`."""
    widths = (options.width,) if options.width else _WIDTHS[:2]
    file_names = [_make_file_name(name, width) for width in widths]
    for file_name in file_names:
        for path in source.files:
            if path.name.lower() == file_name:
                return path
    raise UqbenchError(
        f"{source.root} contains no {file_names[0]}. Check --data-root, or use --download with an empty directory."
    )


def _decode_labels(metadata: MedmnistSet, codes: np.ndarray, image_count: int) -> list[str | None] | None:
    """Return each image's `Case.label`, or None if `codes` has the wrong size or values.

    `codes` holds a class index for each image, or a 0 or 1 for each image and finding.
    """
    class_count = len(metadata.classes)
    shape = (image_count, class_count) if metadata.has_findings else (image_count,)
    valid_codes = {0, 1} if metadata.has_findings else set(range(class_count))
    if codes.size != math.prod(shape) or not set(codes.ravel().tolist()) <= valid_codes:
        return None
    image_codes = codes.reshape(shape).astype(int).tolist()
    if metadata.has_findings:
        return [findings_label(dict(zip(metadata.classes, flags, strict=True))) for flags in image_codes]
    return [metadata.classes[class_index] for class_index in image_codes]
