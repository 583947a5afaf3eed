"""The `lidc` dataset: crops from any source, labelled by the readers' ratings."""

import functools
import re
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from uqbench import UqbenchError
from uqbench.data import Augmentation, Case, Dataset, Row, Source
from uqbench_plugins.baresnet import LidcOptions
from uqbench_plugins.baresnet.lidc import crops

CREDIT = (
    "LIDC-IDRI (CC BY 3.0): Armato et al., The Cancer Imaging Archive, with credit to the National Cancer "
    "Institute and the Foundation for the National Institutes of Health."
)
_INDETERMINATE_RATING = 3
_RULE_DESCRIPTIONS = {
    "median": "median is below 3 (benign) or above 3 (malignant)",
    "mean": "mean is below 3 (benign) or above 3 (malignant)",
    "strict": "median is at most 2 (benign) or at least 4 (malignant)",
}


def assign_label(ratings: Sequence[int], rule: str) -> str | None:
    """Return the label that `rule`, a value of `data.rule`, assigns to `ratings`, or None if it is indeterminate."""
    consensus = statistics.mean(ratings) if rule == "mean" else statistics.median(ratings)
    margin = consensus - _INDETERMINATE_RATING
    if margin == 0 or (rule == "strict" and abs(margin) < 1):
        return None
    return "malignant" if margin > 0 else "benign"


def compute_vote_fractions(ratings: Sequence[int]) -> tuple[float, float]:
    """Return the fractions of `ratings` for benign and for malignant. A rating of 3 counts half for each."""
    malignant_fraction = statistics.fmean(
        (rating > _INDETERMINATE_RATING) + (rating == _INDETERMINATE_RATING) / 2 for rating in ratings
    )
    return 1 - malignant_fraction, malignant_fraction


def load_dataset(options: LidcOptions, source: Source) -> Dataset:
    """Load the nodules in `source` that have at least `options.min_readers` ratings."""
    nodule_crops = _load_crops(options, source)
    rows = nodule_crops.rows
    indices = [index for index, row in enumerate(rows) if len(crops.parse_ratings(row)) >= options.min_readers]
    label_note = (
        f"Labels are radiologists' opinions, not pathology: of {options.min_readers} or more ratings, the "
        f"{_RULE_DESCRIPTIONS[options.rule]}."
    )
    return Dataset(
        cases=[_make_case(rows[index], options, nodule_crops.images.shape[-1]) for index in indices],
        images=nodule_crops.images[indices],
        classes=("benign", "malignant"),
        positive="malignant",
        size=32 if options.cubes else 64,
        volume=options.cubes,
        window=(options.window_low, options.window_high),
        augmentation=Augmentation(
            degrees=180, scale=0.1, shift=0.04, flip_horizontal=True, flip_vertical=True, flip_depth=True, tilt=10
        ),
        ambiguous="indeterminate",
        notes=(label_note, CREDIT),
    )


def export_crops(options: LidcOptions, source: Source, output_directory: Path) -> None:
    """Write every nodule with its ratings, so that the label options still apply to the exported copy."""
    archive_path = output_directory / crops.ARCHIVE_NAME
    for path in (archive_path, archive_path.with_suffix(".csv")):
        if path.exists():
            raise UqbenchError(f"{path} exists already. Export to another directory, or remove it.")
    nodule_crops = _load_crops(options, source)
    crops.write_crops(output_directory, nodule_crops.images, [row.cells for row in nodule_crops.rows])


def read_inputs(options: LidcOptions, argument: str) -> Iterator[tuple[np.ndarray, float]]:
    """Yield the image and `Case.view` of each nodule that an `argument` of `uqbench predict` selects.

    `SLICE.dcm@ROW,COLUMN` selects a nodule on a CT slice, `CROPS.npz@NODULE_ID` one crop, and `CROPS.npz` all crops.
    """
    if match := re.fullmatch(r"(.+\.npz)(?:@(.+))?", argument):
        archive_name, nodule_id = match.groups()
        nodule_crops = crops.read_crops(Path(archive_name))
        for image, row in zip(nodule_crops.images, nodule_crops.rows, strict=True):
            if nodule_id in (None, row.text("nodule_id")):
                yield image, _make_case(row, options, len(image)).view
    elif match := re.fullmatch(r"(.+)@(\d+),(\d+)", argument):
        yield _read_nodule(options, Path(match[1]), int(match[2]), int(match[3]))
    else:
        raise UqbenchError(f"{argument} has no nodule position; expected SLICE.dcm@ROW,COLUMN or CROPS.npz@ID.")


def _read_nodule(options: LidcOptions, slice_path: Path, row: int, column: int) -> tuple[np.ndarray, float]:
    """Return the crop or cube centred on a pixel of the slice at `slice_path`, and its `Case.view`."""
    from uqbench_plugins.baresnet.lidc import slices

    image, dicom = slices.crop_square(slice_path, row, column)
    if options.cubes:
        headers = {path: slices.read_header(path) for path in slice_path.parent.iterdir() if path.is_file()}
        centre_slice = headers[slice_path]
        if not isinstance(centre_slice, slices.Header):
            raise UqbenchError(f"{slice_path} is not a CT slice.")
        series = [
            header
            for header in headers.values()
            if isinstance(header, slices.Header) and header.series_uid == centre_slice.series_uid
        ]
        image = slices.crop_cube(centre_slice, series, row, column)
    return image, _compute_view_fraction(options, float(dicom.PixelSpacing[0]), len(image))


def _compute_view_fraction(options: LidcOptions, spacing_mm: float, crop_width: int) -> float:
    """Return the field of view as a fraction of `crop_width` pixels. Cubes have a spacing of 1 mm."""
    if not options.field_mm:
        return options.crop / crop_width
    if options.cubes:
        spacing_mm = 1.0
    return options.field_mm / spacing_mm / crop_width


def _load_crops(options: LidcOptions, source: Source) -> crops.Crops:
    """Return the crops of `source`, and raise unless they are slices or cubes as `options.cubes` requires."""
    nodule_crops = _read_or_extract_crops(source, options.cubes)
    if options.cubes and nodule_crops.images.ndim != 4:
        raise UqbenchError(f"The crops in {source.root} are slices, but data.cubes=true requires the DICOM files.")
    if not options.cubes and nodule_crops.images.ndim != 3:
        raise UqbenchError(f"The crops in {source.root} are cubes. Pass --set data.cubes=true.")
    return nodule_crops


def _read_or_extract_crops(source: Source, cubes: bool) -> crops.Crops:
    """Read the .npz in `source`. If there is none, extract the crops from its DICOM and XML files into the cache."""
    archives = [path for path in source.files if path.suffix.lower() == ".npz"]
    if len(archives) > 1:
        archives = [path for path in archives if crops.find_table(path)] or archives
    remedy = "Set --data-root to a directory that contains only one of them."
    if len(archives) > 1:
        raise UqbenchError(f"Both {archives[0]} and {archives[1]} may contain crops. {remedy}")
    if archives and any(path.suffix.lower() == ".dcm" for path in source.files):
        raise UqbenchError(f"{source.root} contains both DICOM files and {archives[0]}. {remedy}")
    if archives:
        return crops.read_crops(archives[0])
    from uqbench_plugins.baresnet.lidc.extract import extract_crops

    entry_name = "lidc cubes" if cubes else "lidc crops"
    cache_directory = source.cached(entry_name, functools.partial(extract_crops, source, cubes=cubes))
    return crops.read_crops(cache_directory / crops.ARCHIVE_NAME)


def _make_case(row: Row, options: LidcOptions, crop_width: int) -> Case:
    reader_ratings = crops.parse_ratings(row)
    spacing_mm = row.number("pixel_spacing_mm")
    if not 0.1 <= spacing_mm <= 5:
        raise row.error(f"pixel_spacing_mm is {spacing_mm:g}; expected a CT pixel size from 0.1 to 5 mm")
    return Case(
        id=row.text("nodule_id"),
        label=assign_label(reader_ratings, options.rule),
        group=row.text("patient_id").upper(),
        view=_compute_view_fraction(options, spacing_mm, crop_width),
        disagreement=statistics.stdev(reader_ratings) if len(reader_ratings) > 1 else None,
        votes=compute_vote_fractions(reader_ratings),
        meta={"readers": len(reader_ratings), "manufacturer": row.cells.get("manufacturer", "")},
    )
