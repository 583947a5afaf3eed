"""NIH ChestX-ray14: any of fourteen findings on each X-ray."""

from uqbench import ImageOptions, UqbenchError
from uqbench.data import (
    Augmentation,
    Dataset,
    Row,
    Source,
    decode,
    findings_label,
    list_files,
    listed_findings,
    read_table,
)
from uqbench_plugins.datasets.named_files import convert_to_grey

FINDINGS = (
    "Atelectasis", "Cardiomegaly", "Consolidation", "Edema", "Effusion", "Emphysema", "Fibrosis", "Hernia",
    "Infiltration", "Mass", "Nodule", "Pleural_Thickening", "Pneumonia", "Pneumothorax",
)  # fmt: skip
CREDIT = (
    "Labels were mined from reports, and are noisy. Data: the NIH Clinical Center, "
    "nihcc.app.box.com/v/ChestXray-NIHCC; Wang et al., CVPR 2017."
)
_AGE_UNITS_PER_YEAR = {"M": 12, "D": 365}
_MAX_AGE_YEARS = 120


def load_dataset(options: ImageOptions, source: Source) -> Dataset:
    """Load the listed images that `source` contains, with the official split if it also contains test_list.txt."""
    files_by_name = {file.base.lower(): file for file in list_files(source)}
    tables = [
        file
        for name, file in files_by_name.items()
        if name.startswith(("data_entry", "sample_labels")) and file.suffix == ".csv"
    ]
    if not tables:
        raise UqbenchError(f"{source.root} contains no Data_Entry_2017.csv. Check --data-root.")
    rows = read_table(tables[-1], ["image_index", "finding_labels", "patient_id"])
    rows = [row for row in rows if row.text("image_index").lower() in files_by_name]
    if not rows:
        raise UqbenchError(f"{source.root} contains none of the images that {tables[-1].base} lists.")
    test_list = files_by_name.get("test_list.txt")
    test_names = set(test_list.read().decode().split()) if test_list else set()
    decoded = decode([files_by_name[row.text("image_index").lower()] for row in rows], options.size, convert_to_grey)
    cases = []
    for image, row in zip(decoded.found, rows, strict=True):
        name = image.file.base
        split_name = None
        if test_names:
            split_name = "test" if name in test_names else "train"
        label = _parse_label(row)
        patient_id = row.text("patient_id").lstrip("0")
        cases.append(image.case(label, patient_id, id=name, split=split_name, meta=_parse_metadata(row)))
    return Dataset(
        cases=cases,
        images=decoded.images(),
        classes=FINDINGS,
        findings=True,
        size=options.size,
        augmentation=Augmentation(degrees=10, scale=0.1, shift=0.06),
        notes=[CREDIT],
    )


def _parse_label(row: Row) -> str | None:
    row_findings = listed_findings(row.text("finding_labels"))
    if unknown_names := row_findings.keys() - FINDINGS:
        raise row.error(f"{min(unknown_names)!r} is not one of the fourteen findings")
    return findings_label(dict.fromkeys(FINDINGS, False) | row_findings)


def _parse_metadata(row: Row) -> dict[str, str | float]:
    """Return the age, sex and view in `row`. Ages have a form like 058Y, 010M or 003D; implausible ones are omitted."""
    metadata: dict[str, str | float] = {}
    age_text = row.cells.get("patient_age", "")
    digits = age_text.rstrip("YMD")
    if digits.isdecimal():
        age_years = int(digits) // _AGE_UNITS_PER_YEAR.get(age_text[-1], 1)
        if age_years <= _MAX_AGE_YEARS:
            metadata["age"] = age_years
    metadata["sex"] = row.cells.get("patient_gender") or row.cells.get("patient_sex", "")
    metadata["view"] = row.cells.get("view_position", "")
    return metadata
