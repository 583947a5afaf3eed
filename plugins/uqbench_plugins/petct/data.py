"""Lung-PET-CT-Dx. A case is an annotated CT slice, and the letter in the patient id is its class."""

import collections
import functools
import io
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from uqbench import UqbenchError
from uqbench.data import (
    Augmentation,
    Case,
    Dataset,
    File,
    Source,
    Study,
    list_files,
    parallel_map,
    pixel_digest,
    read_dicom_header,
    read_rescaled,
    zip_members,
)
from uqbench_plugins.petct import DataOptions, boxes

CLASSES = {"A": "adenocarcinoma", "B": "small cell", "E": "large cell", "G": "squamous"}
THUMBNAIL_SIZE = 64
MAX_SUV = 15.0
_AIR_HU = -1000
_MAX_HEADER_BYTES = 1 << 16
_MIN_CROP_TO_BOX_RATIO = 1.2
_CT_SOP_CLASS = "1.2.840.10008.5.1.4.1.1.2"
_PET_SOP_CLASS = "1.2.840.10008.5.1.4.1.1.128"
_HEADER_ELEMENTS = (
    "SOPClassUID",
    "SOPInstanceUID",
    "Manufacturer",
    "PatientID",
    "SeriesInstanceUID",
    "FrameOfReferenceUID",
)


@dataclass(frozen=True)
class SliceHeader:
    """A file and its `_HEADER_ELEMENTS`. Fused images also have the modality CT; only `sop_class` identifies them."""

    file: File
    sop_class: str
    sop_uid: str
    manufacturer: str
    patient_id: str
    series_uid: str
    frame_of_reference_uid: str


@dataclass(frozen=True)
class _AnnotatedSeries:
    """A CT series, its annotated slices with their XML files, and its PET series, which is empty without `data.pet`."""

    ct_slices: list[SliceHeader]
    annotated_slices: list[tuple[SliceHeader, File]]
    pet_slices: list[SliceHeader]


def load_dataset(options: DataOptions, source: Source) -> Dataset:
    """Load one case for each CT slice in `source` that has a bounding box."""
    zip_paths = [path for path in source.files if path.suffix == ".zip" and "annotation" in path.name.lower()]
    files = list_files(source, besides=zip_paths)
    zipped_files = [member for path in zip_paths for member in zip_members(path)]
    annotations = boxes.index_annotation_files([*zipped_files, *files])
    if not annotations:
        raise UqbenchError(
            f"{source.root} contains no bounding boxes. They are a separate download: put Annotation/ or its zip there."
        )
    headers = {header.sop_uid: header for header in parallel_map(read_header, files, "Reading DICOM headers") if header}
    annotated_series, skip_notes = _select_series(headers, annotations, options.pet)
    crop_series = functools.partial(_extract_series_cases, options, source.transforms)
    crops = [crop for series in parallel_map(crop_series, annotated_series, "Cropping tumours") for crop in series]
    if not crops:
        raise UqbenchError(f"{source.root} contains no usable annotated CT slice. {' '.join(skip_notes)}")
    cases = [case for case, _ in crops]
    classes = list(CLASSES.values())
    if options.pet and all(case.label != CLASSES["E"] for case in cases):
        classes.remove(CLASSES["E"])
    return Dataset(
        cases=cases,
        images=(image for _, image in crops),
        classes=classes,
        size=options.size,
        augmentation=Augmentation(degrees=15, scale=0.1, shift=0.05, flip_horizontal=True),
        notes=[*skip_notes, "Data: Li et al., doi:10.7937/TCIA.2020.NNC2-0461 (CC BY 4.0)."],
    )


def read_inputs(options: DataOptions, argument: str) -> Iterator[tuple[np.ndarray, float]]:
    """Yield the image and `Case.view` for an `argument` of `uqbench predict`.

    It has the form `SLICE.dcm@LEFT,TOP,RIGHT,BOTTOM`, or `SLICE.dcm` if `options.crop` is false.
    """
    match = re.fullmatch(r"(.+)@(\d+),(\d+),(\d+),(\d+)", argument)
    if options.pet or (options.crop and not match):
        raise UqbenchError(
            f"{argument}: expected a CT slice and its bounding box, as SLICE.dcm@LEFT,TOP,RIGHT,BOTTOM, "
            "and a run with data.pet=false."
        )
    file_name = match[1] if match else argument
    hounsfield, dicom = read_rescaled(File(file_name, Path(file_name)))
    box = (float(match[2]), float(match[3]), float(match[4]), float(match[5])) if match else None
    yield _crop_tumour(options, [hounsfield], box, float(dicom.PixelSpacing[0])), 1.0


def read_header(file: File) -> SliceHeader | None:
    """Read the header of `file`, or return None if it is not DICOM."""
    if not file.is_image() or file.suffix in (".png", ".jpg", ".jpeg"):
        return None
    try:
        dicom = read_dicom_header(io.BytesIO(file.read(_MAX_HEADER_BYTES)), _HEADER_ELEMENTS)
        if not dicom.get("SeriesInstanceUID") and file.suffix:
            raise ValueError("it has no SeriesInstanceUID")
    except Exception as error:  # pydicom raises many exception types on a damaged file.
        raise UqbenchError(f"{file} is not readable DICOM: {error}") from None
    return SliceHeader(file, *(str(dicom.get(name) or "") for name in _HEADER_ELEMENTS))


def _select_series(
    headers: dict[str, SliceHeader], annotations: dict[str, File], requires_pet: bool
) -> tuple[list[_AnnotatedSeries], list[str]]:
    """Return the annotated CT series, and a note for each reason to skip annotations. Both keys are SOP UIDs.

    If `requires_pet`, each gets the longest PET series with the same patient and frame of reference, or is skipped.
    """
    series_by_uid = collections.defaultdict(list)
    for header in headers.values():
        series_by_uid[header.series_uid].append(header)
    pet_series_by_frame = collections.defaultdict(list)
    for series in series_by_uid.values():
        if series[0].sop_class == _PET_SOP_CLASS:
            pet_series_by_frame[series[0].patient_id, series[0].frame_of_reference_uid].append(series)

    selected_series = []
    skip_counts = collections.Counter({"match no image": len(annotations.keys() - headers.keys())})
    for series in series_by_uid.values():
        annotated_slices = [(header, annotations[header.sop_uid]) for header in series if header.sop_uid in annotations]
        pet_candidates = pet_series_by_frame[series[0].patient_id, series[0].frame_of_reference_uid]
        pet_slices = max(pet_candidates, key=len, default=[]) if requires_pet else []
        if series[0].sop_class != _CT_SOP_CLASS:
            skip_counts["are on fused images or PET"] += len(annotated_slices)
        elif requires_pet and not pet_slices:
            skip_counts["have no PET"] += len(annotated_slices)
        elif annotated_slices:
            selected_series.append(_AnnotatedSeries(series, annotated_slices, pet_slices))
    notes = [f"Annotations skipped since they {reason}: {count}." for reason, count in skip_counts.items() if count]
    return selected_series, notes


def _parse_label(header: SliceHeader) -> str:
    match = re.search(r"([ABEG])\d{4}$", header.patient_id)
    if not match:
        raise UqbenchError(
            f"{header.file} has the patient id {header.patient_id!r}; "
            "expected one that ends in a class letter (A, B, E or G) and four digits."
        )
    return CLASSES[match[1]]


def _extract_series_cases(
    options: DataOptions, transforms: Sequence[Callable[[Study], Study]], series: _AnnotatedSeries
) -> list[tuple[Case, np.ndarray]]:
    """Return the case and image of each annotated slice of `series`, after the volume `transforms`."""
    pet_study = _load_study(series.ct_slices, series.pet_slices, transforms) if series.pet_slices else None
    crops = []
    for header, annotation_file in series.annotated_slices:
        box = boxes.read_largest_box(annotation_file)
        if box is None:
            continue
        hounsfield, dicom = read_rescaled(header.file)
        planes = [hounsfield]
        if pet_study or transforms:
            study = pet_study or _load_study([header], [], transforms)
            planes = _resample_to_slice(study, header.file, include_pet=pet_study is not None)
        spacing_mm = float(dicom.PixelSpacing[0])
        thumbnail = _crop_tumour(DataOptions(size=THUMBNAIL_SIZE), [hounsfield], box, spacing_mm)[..., 0]
        case = Case(
            f"{header.patient_id}/{header.sop_uid}",
            _parse_label(header),
            header.patient_id,
            meta={"scanner": header.manufacturer, "kernel": str(dicom.get("ConvolutionKernel") or "")},
            digest=pixel_digest(hounsfield),
            thumbnail=thumbnail.copy,
        )
        crops.append((case, _crop_tumour(options, planes, box, spacing_mm)))
    return crops


def _load_study(
    ct_slices: list[SliceHeader], pet_slices: list[SliceHeader], transforms: Sequence[Callable[[Study], Study]]
) -> Study:
    """Read the slices as volumes, apply `transforms`, and convert any PET to standardised uptake values."""
    from uqbench_plugins.petct.preprocess import convert_to_suv
    from uqbench_plugins.petct.volumes import read_volume

    ct, _ = read_volume([header.file for header in ct_slices])
    study = Study(ct, *read_volume([header.file for header in pet_slices])) if pet_slices else Study(ct)
    for transform in transforms:
        study = transform(study)
    return convert_to_suv(None, study) if pet_slices else study


def _resample_to_slice(study: Study, slice_file: File, *, include_pet: bool) -> list[np.ndarray]:
    """Return the CT, and optionally the PET, of `study` on the pixels of `slice_file`, to which its box refers."""
    import SimpleITK as sitk

    from uqbench_plugins.petct.volumes import read_volume, resample_volume

    reference, _ = read_volume([slice_file])
    volumes = [resample_volume(study.ct, reference, _AIR_HU)]
    if include_pet:
        volumes.append(resample_volume(study.pet, reference))
    return [np.asarray(sitk.GetArrayFromImage(volume)[0]) for volume in volumes]


def _crop_tumour(
    options: DataOptions, planes: Sequence[np.ndarray], box: boxes.Box | None, spacing_mm: float
) -> np.ndarray:
    """Return a square centred on `box`, as uint8 `[size, size, channels]`. `planes` is a CT slice, and any PET slice.

    The square is `options.field_mm` wide, or wider for a large tumour.
    """
    windows = ((options.window_low, options.window_high), (0, MAX_SUV))
    channels = []
    for plane, (low, high) in zip(planes, windows, strict=False):
        image = Image.fromarray((255 * (plane - low) / (high - low)).clip(0, 255).round().astype(np.uint8))
        if options.crop and box:
            left, top, right, bottom = box
            width = max(options.field_mm / spacing_mm, _MIN_CROP_TO_BOX_RATIO * max(right - left, bottom - top))
            half_width = min(width, image.width) / 2
            x = (left + right) / 2
            y = (top + bottom) / 2
            image = image.crop((x - half_width, y - half_width, x + half_width, y + half_width))
        channels.append(np.asarray(image.resize((options.size, options.size), Image.Resampling.BICUBIC)))
    return np.stack(channels, axis=2)
