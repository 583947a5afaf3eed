"""Breast ultrasound from three sources: BUSI (Cairo), BrEaST (several centres in Poland) and BUS-UCLM (Spain)."""

import re

from uqbench import UqbenchError
from uqbench.data import WORKBOOKS, Augmentation, Dataset, Display, File, Source, decode, list_files, read_table
from uqbench_plugins.datasets.named_files import convert_to_grey
from uqbench_plugins.datasets.published import BreastOptions

CLASSES = ("benign", "malignant", "normal")
_BUSI_PATTERN = re.compile(r"(benign|malignant|normal) \(\d+\)\.png", re.IGNORECASE)
_BREAST_USG_PATTERN = re.compile(r"(case\d+)\.png", re.IGNORECASE)
_BUS_UCLM_PATTERN = re.compile(r"([a-z]{4})_\d{3}\.png", re.IGNORECASE)
_BUS_UCLM_PATIENT_ALIASES = {"CHVI": "CHCO"}
"""These two ids share four identical images, so they are treated as one patient."""


def load_dataset(options: BreastOptions, source: Source) -> Dataset:
    """Load the images of any of the sources, with each one's source in the column `site`."""
    # A mask in a directory of this name has the same file name as its image.
    all_files = [file for file in list_files(source) if "masks" not in file.folders]
    labels = {}
    for file in all_files:
        if match := _BUSI_PATTERN.fullmatch(file.base):
            labels[file] = match[1].lower()
    citations = "BUSI (Al-Dhabyani et al. 2020) and BrEaST (Pawlowska et al. 2024)"
    if breast_usg_files := [file for file in all_files if _BREAST_USG_PATTERN.fullmatch(file.base)]:
        tables = [file for file in all_files if "clinical" in file.base.lower() and file.suffix in (".csv", *WORKBOOKS)]
        if not tables:
            raise UqbenchError(f"{source.root} contains BrEaST's images, but not its clinical-data workbook.")
        labels |= _read_labels(breast_usg_files, tables[0], "image_filename", "classification")
    if bus_uclm_files := [file for file in all_files if _is_bus_uclm_image(file)]:
        tables = [file for file in all_files if file.base.lower() == "info.csv"]
        if not tables:
            raise UqbenchError(f"{source.root} contains BUS-UCLM's images, but not its INFO.csv.")
        labels |= _read_labels(bus_uclm_files, tables[0], "image", "label")
        citations = citations.replace(" and ", ", ") + " and BUS-UCLM (Vallez et al. 2025)"
    classes = CLASSES if options.normal else CLASSES[:2]
    files = [file for file, label in labels.items() if label in classes]
    if not files:
        raise UqbenchError(
            f"{source.root} contains no image named like 'benign (1).png', 'case001.png' or 'images/ALWI_000.png'."
        )
    decoded = decode(files, options.size, convert_to_grey, Display("pad"))
    cases = []
    for image in decoded.found:
        site, patient_id = _parse_site_and_patient(image.file.base)
        cases.append(image.case(labels[image.file], patient_id, id=f"{site}/{image.file.base}", meta={"site": site}))
    return Dataset(
        cases=cases,
        images=decoded.images(),
        classes=classes,
        size=options.size,
        augmentation=Augmentation(degrees=10, scale=0.1, shift=0.06, flip_horizontal=True),
        display=decoded.display,
        notes=[f"Data: {citations}, CC BY 4.0."],
    )


def _is_bus_uclm_image(file: File) -> bool:
    """Return whether `file` is an image of BUS-UCLM."""
    return file.folders[-1:] == ["images"] and _BUS_UCLM_PATTERN.fullmatch(file.base) is not None


def _parse_site_and_patient(file_name: str) -> tuple[str, str | None]:
    """Return the site and the patient id that an image's `file_name` indicates. BUSI publishes no patient ids."""
    if match := _BREAST_USG_PATTERN.fullmatch(file_name):
        return "breast-usg", match[1]
    if match := _BUS_UCLM_PATTERN.fullmatch(file_name):
        patient_id = match[1].upper()
        return "bus-uclm", _BUS_UCLM_PATIENT_ALIASES.get(patient_id, patient_id)
    return "busi", None


def _read_labels(image_files: list[File], table: File, name_column: str, label_column: str) -> dict[File, str]:
    """Return the `label_column` of `table` for each of `image_files`, whose file names are in `name_column`."""
    rows = {row.text(name_column).lower(): row for row in read_table(table, [name_column, label_column])}
    for file in image_files:
        if file.base.lower() not in rows:
            raise UqbenchError(f"{table} has no row for {file}.")
    for row in rows.values():
        if row.text(label_column).lower() not in CLASSES:
            raise row.error(f"{label_column} is {row.text(label_column)!r}; expected one of {', '.join(CLASSES)}")
    return {file: rows[file.base.lower()].text(label_column).lower() for file in image_files}
