"""LC25000 histology tiles, and Hany's chest CT images."""

import gzip
import re
import zlib
from pathlib import Path

from uqbench import ImageOptions, UqbenchError
from uqbench.data import (
    Augmentation,
    Dataset,
    Fetcher,
    File,
    Source,
    decode,
    drop_nested_copies,
    list_images,
    read_table,
    side_named,
)
from uqbench_plugins.datasets.published import Lc25000Options

_TILE_PATTERN = re.compile(r"(lung|colon)(aca|scc|ca|n)\d+\.\w+")
_MAX_TABLE_BYTES = 64 << 20
_CT_CLASSES = ("adenocarcinoma", "large.cell.carcinoma", "normal", "squamous.cell.carcinoma")


def load_lc25000(options: Lc25000Options, source: Source) -> Dataset:
    """Load the tiles of `options.organ`, grouped by source image if LC25000-clean's table is available."""
    image_files, notes = list_images(source)
    labels = _parse_tile_labels(image_files, options.organ)
    if not labels:
        raise UqbenchError(f"{source.root} contains no tile named like lungaca1.jpeg for data.organ={options.organ}.")
    if misnamed_count := len(image_files) - len(_parse_tile_labels(image_files, "both")):
        notes.append(f"Images skipped because they are not named like lungaca1.jpeg: {misnamed_count:,}.")
    files, nested_copy_count = drop_nested_copies(list(labels), lambda file: file.base.lower())
    table_path = options.groups or next((path for path in source.files if path.name.startswith("groups.csv")), None)
    if table_path:
        groups = _read_groups(table_path)
        for file in files:
            if file.base.lower() not in groups:
                raise UqbenchError(f"{table_path} has no group for {file.base}.")
        grouping = "the published table"
    else:
        groups = {}
        grouping = "image similarity, since the published table (data.groups) is missing"
    decoded = decode(files, options.size)
    classes = sorted(set(labels.values()))
    return Dataset(
        cases=[
            tile.case(labels[tile.file], groups.get(tile.file.base.lower()), id=tile.file.base)
            for tile in decoded.found
        ],
        images=decoded.images(),
        classes=classes,
        positive=classes[0],
        size=options.size,
        augmentation=Augmentation(degrees=180, scale=0.1, flip_horizontal=True, flip_vertical=True),
        unit="source image",
        augmented=not table_path,
        nested_copies=nested_copy_count,
        notes=[f"Rotated duplicates of one source image are grouped by {grouping}. Patients are unknown.", *notes],
    )


def _parse_tile_labels(files: list[File], selected_organ: str) -> dict[File, str]:
    """Return the class of each of `files` that is named like a tile of `selected_organ`, which may be "both"."""
    labels = {}
    for file in files:
        match = _TILE_PATTERN.fullmatch(file.base.lower())
        if not match:
            continue
        organ, tissue_code = match.groups()
        if selected_organ in (organ, "both"):
            tissue = "aca" if tissue_code == "ca" else tissue_code
            labels[file] = f"{organ}_{tissue}"
    return labels


def _read_groups(path: Path) -> dict[str, str]:
    """Return the group of each lower-case file name, from the CSV at `path`, which may be gzipped."""
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            content = file.read(_MAX_TABLE_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UqbenchError(f"{path} cannot be unpacked: {error}") from None
    if len(content) > _MAX_TABLE_BYTES:
        raise UqbenchError(f"{path} is larger than the limit of {_MAX_TABLE_BYTES >> 20} MiB for a table of groups.")
    return {row.text("file").lower(): row.text("group") for row in read_table(path, ["file", "group"], content)}


def download_lc25000(options: Lc25000Options, root: Path) -> None:
    """Download the zip of the tiles into `root`."""
    Fetcher().save_zip(options.url, root / "lc25000.zip")


def load_chest_ct(options: ImageOptions, source: Source) -> Dataset:
    """Load the chest CT images from `SPLIT/CLASS` directories, with that split."""
    files, notes = list_images(source)
    for file in files:
        if len(file.folders) < 2 or not side_named(file.folders[-2]) or _parse_ct_class(file) not in _CT_CLASSES:
            raise UqbenchError(f"{file} is not in a SPLIT/CLASS directory, such as train/normal.")
    files, nested_copy_count = drop_nested_copies(files, _make_ct_case_id)
    decoded = decode(files, options.size)
    return Dataset(
        cases=[
            image.case(
                _parse_ct_class(image.file), id=_make_ct_case_id(image.file), split=side_named(image.file.folders[-2])
            )
            for image in decoded.found
        ],
        images=decoded.images(),
        classes=_CT_CLASSES,
        size=options.size,
        augmentation=Augmentation(degrees=10, scale=0.1),
        nested_copies=nested_copy_count,
        notes=[*notes, "Many images look like neighbouring slices of one scan, so patients may still leak."],
    )


def _make_ct_case_id(file: File) -> str:
    """Return the `SPLIT/CLASS/NAME` at the end of the path of `file`."""
    return "/".join(file.name.split("/")[-3:])


def _parse_ct_class(file: File) -> str:
    """Return the class in the directory name of `file`. Training directories append `_LOCATION_STAGE` to it."""
    return file.folders[-1].lower().partition("_")[0]
