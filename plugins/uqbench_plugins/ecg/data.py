"""Khan and Hussain's ECG sheets, as single leads."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from uqbench import UqbenchError
from uqbench.data import (
    Augmentation,
    Dataset,
    Fetcher,
    File,
    Picture,
    Source,
    decode,
    list_images,
    read_picture,
    resize,
)
from uqbench_plugins.ecg import EcgOptions, sheets

_CLASS_PATTERNS = {
    "covid-19": r"covid",
    "abnormal heartbeat": r"abnormal|\ba?hb\b",
    "history of infarction": r"history|\b[pr]mi\b",
    "infarction": r"infarction|\bmi\b",
    "normal": r"normal",
}


def _infer_label(file: File) -> str:
    """Return the class of the innermost directory of `file` whose name matches one."""
    for directory_name in reversed(file.folders):
        for class_name, pattern in _CLASS_PATTERNS.items():
            if re.search(pattern, directory_name.lower().replace("_", " ")):
                return class_name
    raise UqbenchError(f"{file} is not in a directory named after one of the classes: {', '.join(_CLASS_PATTERNS)}.")


def _take_red_channel(picture: Picture) -> dict[str, Picture]:
    return {"": Picture(np.atleast_3d(picture.pixels)[..., 0], picture.meta)}


def load_dataset(options: EcgOptions, source: Source) -> Dataset:
    """Load one case for each lead, grouped by sheet."""
    files, notes = list_images(source)
    labels = [_infer_label(file) for file in files]
    sheet_names = [file.base.rpartition(".")[0] for file in files]
    if options.cropped:
        try:
            sheet_names = [re.sub(options.lead_suffix, "", name) for name in sheet_names]
        except re.error as error:
            raise UqbenchError(f"data.lead_suffix is not a regular expression: {error}.") from None
        if len(set(zip(labels, sheet_names, strict=True))) == len(files):
            raise UqbenchError(
                f"No two leads have the same sheet name. Set data.lead_suffix to match file names such as {files[0]}."
            )
    groups = [f"{label}/{sheet_name}" for label, sheet_name in zip(labels, sheet_names, strict=True)]
    decoded = decode(files, options.size, _take_red_channel if options.cropped else sheets.crop_leads)
    return Dataset(
        cases=[lead.case(labels[lead.index], groups[lead.index]) for lead in decoded.found],
        images=decoded.images(),
        classes=[name for name in _CLASS_PATTERNS if name in labels],
        size=options.size,
        augmentation=Augmentation(degrees=0, scale=0.05, shift=0.05),
        unit="sheet",
        notes=[*notes, "One person may have several sheets. Data: Khan et al., Data in Brief 34, 2021 (CC BY 4.0)."],
    )


def read_inputs(options: EcgOptions, argument: str) -> Iterator[tuple[np.ndarray, float]]:
    """Yield the image and `Case.view` of each lead in the file that an `argument` of `uqbench predict` names."""
    if picture := read_picture(File(argument, Path(argument)).read(), argument):
        leads = _take_red_channel(picture) if options.cropped else sheets.crop_leads(picture)
        for lead in leads.values():
            yield resize(lead.pixels, options.size), 1.0


def download_dataset(options: EcgOptions, root: Path) -> None:
    """Download the zip of the sheets into `root`."""
    Fetcher().save_zip(options.url, root / "sheets.zip")
