"""The compact format: an .npz of crops in Hounsfield units, and a .csv with one row for each crop."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from uqbench import UqbenchError
from uqbench.data import Row, read_arrays, read_table, staged, write_table

ARCHIVE_NAME = "lidc_crops.npz"
REQUIRED_COLUMNS = ("patient_id", "nodule_id", "ratings", "pixel_spacing_mm")


@dataclass(frozen=True)
class Crops:
    """Square crops or cubes, and the table row of each."""

    images: np.ndarray
    rows: Sequence[Row]


def parse_ratings(row: Row) -> list[int]:
    """Parse the readers' malignancy ratings in `row`."""
    text = row.text("ratings")
    if not re.fullmatch(r"[1-5](\.0)?(\s*;\s*[1-5])*", text):
        raise row.error(f"ratings is {text!r}; expected numbers from 1 to 5, separated by ';'")
    return [int(float(rating)) for rating in text.split(";")]


def find_table(archive_path: Path) -> Path | None:
    """Return the .csv in the same directory and with the same stem as `archive_path`, in any letter case."""
    for path in archive_path.parent.iterdir():
        if path.stem.lower() == archive_path.stem.lower() and path.suffix.lower() == ".csv":
            return path
    return None


def read_crops(archive_path: Path) -> Crops:
    """Read and validate the .npz at `archive_path` and its table."""
    table_path = find_table(archive_path)
    if table_path is None:
        raise UqbenchError(f"{archive_path} requires its table, {archive_path.stem}.csv, in the same directory.")
    rows = read_table(table_path, REQUIRED_COLUMNS)
    (images,) = read_arrays(archive_path, ["images"])
    if images.ndim not in (3, 4) or len(set(images.shape[1:])) > 1:
        raise UqbenchError(
            f"{archive_path} has shape {images.shape}; expected square crops [nodules, size, size] or cubes."
        )
    if len(images) != len(rows):
        raise UqbenchError(f"{archive_path} has {len(images)} crops, but {table_path.name} has {len(rows)} rows.")
    if images.size and images.min() >= 0:
        raise UqbenchError(f"{archive_path} has no negative value; expected lung crops in Hounsfield units.")
    if all("crop" in row.cells for row in rows):  # The column restores the order of a table that was sorted.
        rows.sort(key=lambda row: row.number("crop"))
        for index, row in enumerate(rows):
            if row.number("crop") != index:
                raise row.error("the column crop must contain each array index once, starting at 0")
    return Crops(images, rows)


def write_crops(output_directory: Path, images: np.ndarray, rows: Sequence[Mapping[str, object]]) -> None:
    """Write `images` as `ARCHIVE_NAME`, and `rows` as its table, with each array index in the column `crop`."""
    archive_path = output_directory / ARCHIVE_NAME
    with staged(archive_path) as temporary_path, temporary_path.open("wb") as file:
        np.savez_compressed(file, images=images)
    rows = [{**row, "crop": index} for index, row in enumerate(rows)]
    header = list(rows[0])
    write_table(archive_path.with_suffix(".csv"), header, ([row.get(name) for name in header] for row in rows))
