"""Kermany's chest X-rays, BreakHis and the IDC patches. In all three, the file name identifies the patient."""

import re
from pathlib import Path

from uqbench import UqbenchError
from uqbench.data import (
    Augmentation,
    Dataset,
    Fetcher,
    File,
    Picture,
    Side,
    Source,
    decode,
    drop_nested_copies,
    list_images,
    side_named,
)
from uqbench_plugins.datasets.published import BreakhisOptions, IdcOptions, XrayOptions

_HISTOLOGY_AUGMENTATION = Augmentation(degrees=180, scale=0.1, flip_horizontal=True, flip_vertical=True)
# Person numbers restart for each pathogen, so the pathogen is part of the id.
_XRAY_PATTERN = re.compile(
    r"person\d+_(?:bacteria|virus)|(?:normal2-)?im-\d+|(?:bacteria|virus|normal)-\d+", re.IGNORECASE
)
_BREAKHIS_PATTERN = re.compile(r"SOB_([BM])_([A-Z]+)[-_](\d+-\d+)[A-Z]*-(\d+)-\d+\.", re.IGNORECASE)
_IDC_PATTERN = re.compile(r"(\d+)_idx5_x\d+_y\d+_class([01])\.", re.IGNORECASE)
SUBTYPES = {
    "A": "adenosis",
    "F": "fibroadenoma",
    "PT": "phyllodes tumor",
    "TA": "tubular adenoma",
    "DC": "ductal carcinoma",
    "LC": "lobular carcinoma",
    "MC": "mucinous carcinoma",
    "PC": "papillary carcinoma",
}


def load_chest_xray(options: XrayOptions, source: Source) -> Dataset:
    """Load Kermany's chest X-rays, with their published split."""
    matches, notes, nested_copy_count = _match_file_names(source, _XRAY_PATTERN, "person1_bacteria_2.jpeg")
    classes = ("normal", "pneumonia") if options.classes == 2 else ("normal", "bacterial", "viral")
    decoded = decode(list(matches), options.size, convert_to_grey)
    cases = []
    for image in decoded.found:
        patient_id = matches[image.file][0].lower()
        label = _parse_xray_label(patient_id, options.classes)
        cases.append(image.case(label, patient_id, id=_make_case_id(image.file), split=_parse_split_name(image.file)))
    return Dataset(
        cases=cases,
        images=decoded.images(),
        classes=classes,
        size=options.size,
        augmentation=Augmentation(degrees=10, scale=0.1, shift=0.06),
        nested_copies=nested_copy_count,
        notes=[*notes, "Patients are inferred from file names. Data: Kermany et al., Cell 172(5), 2018 (CC BY 4.0)."],
    )


def load_breakhis(options: BreakhisOptions, source: Source) -> Dataset:
    """Load the BreakHis images of `options.magnification`."""
    matches, notes, nested_copy_count = _match_file_names(source, _BREAKHIS_PATTERN, "SOB_B_A-14-22549AB-40-001.png")
    matches = {file: match for file, match in matches.items() if options.magnification in ("all", match[4])}
    for file, match in matches.items():
        if match[2].upper() not in SUBTYPES:
            raise UqbenchError(f"{file} has the subtype {match[2]!r}; expected one of {', '.join(SUBTYPES)}.")
    decoded = decode(list(matches), options.size)
    cases = []
    for image in decoded.found:
        # The letters after a case number distinguish one patient's slides, so the pattern leaves them out of the id.
        class_code, subtype_code, patient_id, magnification = (field.upper() for field in matches[image.file].groups())
        tumour_class = "benign" if class_code == "B" else "malignant"
        label = SUBTYPES[subtype_code] if options.subtypes else tumour_class
        meta = image.meta | {"magnification": f"{magnification}x"}
        cases.append(image.case(label, patient_id, id=image.file.base, meta=meta))
    return Dataset(
        cases=cases,
        images=decoded.images(),
        classes=list(SUBTYPES.values()) if options.subtypes else ("benign", "malignant"),
        size=options.size,
        augmentation=_HISTOLOGY_AUGMENTATION,
        nested_copies=nested_copy_count,
        notes=[*notes, "Data: Spanhol et al., IEEE TBME 63(7), 2016, for non-commercial research."],
    )


def load_idc(options: IdcOptions, source: Source) -> Dataset:
    """Load the invasive ductal carcinoma patches."""
    matches, notes, nested_copy_count = _match_file_names(source, _IDC_PATTERN, "10253_idx5_x1001_y751_class0.png")
    classes = ("other tissue", "invasive carcinoma")
    decoded = decode(list(matches), options.size)
    cases = []
    for patch in decoded.found:
        patient_id, class_index = matches[patch.file].groups()
        cases.append(patch.case(classes[int(class_index)], patient_id, id=patch.file.base))
    return Dataset(
        cases=cases,
        images=decoded.images(),
        classes=classes,
        size=options.size,
        augmentation=_HISTOLOGY_AUGMENTATION,
        nested_copies=nested_copy_count,
        notes=[*notes, "Data: Janowczyk and Madabhushi, J Pathol Inform 7, 29 (2016)."],
    )


def download_images(options: XrayOptions | IdcOptions, root: Path) -> None:
    """Download the zip at `options.url` into `root`."""
    Fetcher().save_zip(options.url, root / "images.zip")


def convert_to_grey(picture: Picture) -> dict[str, Picture]:
    """Average the colour channels of `picture`. The result has the form that `decode` expects of its `cut`."""
    pixels = picture.pixels
    if pixels.ndim == 3:
        picture = Picture(pixels.mean(2).round().astype(pixels.dtype), picture.meta)
    return {"": picture}


def _match_file_names(
    source: Source, pattern: re.Pattern[str], example_name: str
) -> tuple[dict[File, re.Match[str]], list[str], int]:
    """Return the match of each image whose name fits `pattern`, notes on skipped files, and the nested copy count.

    Some archives contain their content twice. Those nested copies are dropped.
    """
    files, notes = list_images(source)
    matches = {}
    for file in files:
        if match := pattern.match(file.base):
            matches[file] = match
    if not matches:
        raise UqbenchError(f"{source.root} contains no image named like {example_name}. Check --data-root.")
    if len(matches) < len(files):
        notes.append(f"Images skipped because they are not named like {example_name}: {len(files) - len(matches)}.")
    unique_files, nested_copy_count = drop_nested_copies(list(matches), _make_case_id)
    return {file: matches[file] for file in unique_files}, notes, nested_copy_count


def _parse_split_name(file: File) -> Side | None:
    """Return the split that one of the two innermost directories of `file` names, if any."""
    return next(filter(None, map(side_named, file.folders[-2:])), None)


def _make_case_id(file: File) -> str:
    split_name = _parse_split_name(file)
    return f"{split_name}/{file.base}" if split_name else file.base


def _parse_xray_label(patient_id: str, class_count: int) -> str:
    if "bacteria" in patient_id:
        return "pneumonia" if class_count == 2 else "bacterial"
    if "virus" in patient_id:
        return "pneumonia" if class_count == 2 else "viral"
    return "normal"
