"""The frames of a DICOM file: classic, enhanced, nuclear medicine or Siemens mosaic."""

import collections
import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from uqbench.io.archives import File
from uqbench.io.dicom import decode_pixels, is_image_class, open_dicom
from uqbench.io.imports import import_reader_library
from uqbench.util.errors import UqbenchError

_NON_MAGNITUDE_TYPES = {"P", "R", "I", "PHASE", "REAL", "IMAGINARY"}
_PRIVATE_B_VALUE_TAGS = {"SIEMENS": 0x0019100C, "GE": 0x00431039, "PHILIPS": 0x20011003}
_GE_COMPONENT_TAG = 0x0043102F
_GE_B_VALUE_OFFSET = 10**9


class Contrast(NamedTuple):
    """What all slices of one volume share. Volumes at the same positions are sorted by these fields."""

    is_derived: bool = False
    is_non_magnitude: bool = False
    image_type: str = ""
    echo_number: float = 0
    echo_time: float = 0
    b_value: float = 0
    time_point: float = 0
    energy_window: float = 0


@dataclass(frozen=True, slots=True)
class Frame:
    """The header of one slice.

    file: the file that contains it.
    number: its index in that file.
    patient: the PatientID.
    study: the StudyInstanceUID.
    series: the SeriesInstanceUID, or else a path that identifies the series.
    title: the series' number, modality and description.
    instance: the InstanceNumber and the SOPInstanceUID.
    shape: the numbers of rows and columns.
    position: x, y and z of the first pixel, in LPS and millimetres.
    orientation: DICOM's six direction cosines, or empty if the slice has no geometry.
    spacing: the distances between rows and between columns, in millimetres.
    thickness: the SliceThickness in millimetres, or 0.
    rescale: the slope and the intercept.
    modality: DICOM's code, such as "CT".
    description: the SeriesDescription.
    contrast: the image type, echo, b-value and time point, which all slices of one volume share.
    acquisition_order: the sort key of the slices with the same position and contrast.
    acquisition_time: the AcquisitionTime, as HHMMSS.
    acquisition_number: the AcquisitionNumber, or 0.
    mosaic_width: the number of tiles in a row, if the file is a mosaic.
    geometry_error: the reason why `orientation` is empty.
    """

    file: File
    number: int
    patient: str
    study: str
    series: str
    title: str
    instance: tuple[int, str]
    shape: tuple[int, int]
    position: tuple[float, ...]
    orientation: tuple[float, ...]
    spacing: tuple[float, ...]
    thickness: float
    rescale: tuple[float, float]
    modality: str = ""
    description: str = ""
    contrast: Contrast = dataclasses.field(default_factory=Contrast)
    acquisition_order: tuple[Any, ...] = ()
    acquisition_time: str = ""
    acquisition_number: float = 0
    mosaic_width: int = 0
    geometry_error: str = ""

    @property
    def normal(self) -> np.ndarray:
        """The unit vector perpendicular to the slice."""
        return np.cross(self.orientation[:3], self.orientation[3:])


@contextlib.contextmanager
def _open_dataset(file: File) -> Iterator[Any]:
    content = file.read()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield open_dicom(content)
    except Exception as error:  # pydicom raises many types on a damaged file.
        raise UqbenchError(f"{file} cannot be read: {' '.join(str(error).split())[:300]}") from None


def read_frames(file: File) -> list[Frame]:
    """Return the frames of the DICOM `file`. A report, a colour image and an image marked LOCALIZER have none."""
    with _open_dataset(file) as dataset:
        image_type = [str(word).upper() for word in _list_values(dataset.get("ImageType"))]
        is_colour = dataset.get("SamplesPerPixel", 1) > 1 or dataset.get("PhotometricInterpretation") == "PALETTE COLOR"
        if "Rows" not in dataset or "LOCALIZER" in image_type or is_colour:
            return []
        if "PixelData" not in dataset and not is_image_class(dataset):  # Such as raw data or spectroscopy.
            return []
        frame_count = int(dataset.get("NumberOfFrames") or 1)
        shared_groups = list(dataset.get("SharedFunctionalGroupsSequence") or [])
        frame_groups = list(dataset.get("PerFrameFunctionalGroupsSequence") or [])
        first_frame = _parse_frame(file, 0, dataset, [*frame_groups[:1], *shared_groups])
        if "MOSAIC" in image_type:
            return _split_mosaic(first_frame, dataset)
        if first_frame.modality == "NM" and frame_count > 1 and not frame_groups:
            return _split_tomogram(first_frame, dataset, frame_count, image_type)
        if frame_count > 1 and len(frame_groups) != frame_count:
            return [_mark_geometry_invalid(first_frame, f"has {frame_count} frames and no position for each")]
        return [
            first_frame,
            *(
                _parse_frame(file, index, dataset, [frame_groups[index], *shared_groups])
                for index in range(1, frame_count)
            ),
        ]


def read_stored_pixels(frames: Sequence[Frame]) -> Iterator[tuple[int, np.ndarray, Any]]:
    """Yield each frame's index in `frames`, its stored values and its dataset. Each file is decoded once."""
    indices_by_file = collections.defaultdict(list)
    for index, frame in enumerate(frames):
        indices_by_file[frame.file].append(index)
    for file, indices in indices_by_file.items():
        height, width = frames[indices[0]].shape
        with _open_dataset(file) as dataset:
            stored = decode_pixels(dataset)
            if mosaic_width := frames[indices[0]].mosaic_width:
                stored = (
                    stored[: mosaic_width * height, : mosaic_width * width]
                    .reshape(mosaic_width, height, mosaic_width, width)
                    .swapaxes(1, 2)
                )
            stored = stored.reshape(-1, height, width)
            planes = [stored[frames[index].number] for index in indices]
        for index, plane in zip(indices, planes, strict=True):
            yield index, plane, dataset


@functools.cache
def _get_tag(keyword: str) -> Any:
    """Return the tag of `keyword`. pydicom's own lookup takes longer than reading the element."""
    return import_reader_library("pydicom").tag.Tag(keyword)


def _list_values(value: Any) -> list[Any]:
    """Return the values of an element of any multiplicity."""
    if value is None or value == "":
        return []
    return [value] if isinstance(value, str | bytes | int | float) else list(value)


def _parse_frame(file: File, number: int, dataset: Any, groups: Sequence[Any]) -> Frame:
    """Read frame `number`, whose functional `groups` take precedence over the elements of `dataset`."""

    def get_values(keyword: str, sequence: str = "") -> list[Any]:
        items = [item for group in groups for item in group.get(f"{sequence}Sequence") or []] if sequence else []
        tag = _get_tag(keyword)
        for item in (*items, dataset):
            if tag in item and (values := _list_values(item[tag].value)):
                return values
        return []

    def get_numbers(keyword: str, sequence: str = "") -> tuple[float, ...]:
        try:
            return tuple(map(float, get_values(keyword, sequence)))
        except (TypeError, ValueError):  # Anonymisers leave text in numeric elements.
            return ()

    def get_number(keyword: str, sequence: str = "") -> float:
        return (*get_numbers(keyword, sequence), 0.0)[0]

    def get_text(keyword: str, sequence: str = "") -> str:
        return "\\".join(map(str, get_values(keyword, sequence))).strip()

    modality = get_text("Modality")
    description = get_text("SeriesDescription")
    instance_number = int(get_number("InstanceNumber"))
    acquisition_time = get_text("AcquisitionTime")
    image_type = (get_text("FrameType", f"{modality}ImageFrameType") or get_text("ImageType")).upper().split("\\")
    contrast = Contrast(
        is_derived=image_type[0] == "DERIVED",
        image_type="\\".join(image_type),
        time_point=get_number("TemporalPositionIdentifier"),
    )
    mr_order: tuple[Any, ...] = ()
    if modality != "CT":
        vendor = get_text("Manufacturer").upper()
        component = get_text("ComplexImageComponent", "MRImageFrameType")
        ge_component = _get_private_number(dataset, _GE_COMPONENT_TAG) if vendor.startswith("GE") else 0
        contrast = contrast._replace(
            is_non_magnitude=bool(ge_component or _NON_MAGNITUDE_TYPES & {*image_type[2:], component}),
            image_type=f"{contrast.image_type} {component} {ge_component:g}",
            echo_number=get_number("EchoNumbers"),
            echo_time=get_number("EffectiveEchoTime", "MREcho") or get_number("EchoTime"),
            b_value=get_number("DiffusionBValue", "MRDiffusion") or _get_private_b_value(dataset),
        )
        mr_order = (get_number("InversionTime"), get_number("FlipAngle"), get_numbers("DiffusionGradientOrientation"))
    geometry = {
        "ImagePositionPatient": get_numbers("ImagePositionPatient", "PlanePosition"),
        "ImageOrientationPatient": get_numbers("ImageOrientationPatient", "PlaneOrientation"),
        "PixelSpacing": get_numbers("PixelSpacing", "PixelMeasures"),
    }
    frame = Frame(
        file=file,
        number=number,
        patient=get_text("PatientID"),
        study=get_text("StudyInstanceUID"),
        series=get_text("SeriesInstanceUID") or (file.name if groups else "/".join(file.folders)),
        title=" ".join(filter(None, [get_text("SeriesNumber"), modality, description])),
        instance=(instance_number, get_text("SOPInstanceUID") or str(file)),
        shape=(int(dataset.Rows), int(dataset.Columns)),
        position=geometry["ImagePositionPatient"],
        orientation=geometry["ImageOrientationPatient"],
        spacing=geometry["PixelSpacing"],
        thickness=get_number("SliceThickness", "PixelMeasures"),
        rescale=(
            get_number("RescaleSlope", "PixelValueTransformation") or 1.0,
            get_number("RescaleIntercept", "PixelValueTransformation"),
        ),
        modality=modality,
        description=description,
        contrast=contrast,
        acquisition_number=get_number("AcquisitionNumber"),
        acquisition_order=(
            get_number("TemporalPositionIndex", "FrameContent"),
            get_number("NominalCardiacTriggerDelayTime", "CardiacSynchronization") or get_number("TriggerTime"),
            get_number("FrameReferenceTime"),
            get_number("AcquisitionNumber"),
            get_text("FrameAcquisitionDateTime", "FrameContent") or get_text("AcquisitionDate") + acquisition_time,
            mr_order,
            get_numbers("DimensionIndexValues", "FrameContent"),
            instance_number,
            number,
        ),
        acquisition_time=acquisition_time,
    )
    for (keyword, values), length in zip(geometry.items(), (3, 6, 2), strict=True):
        if len(values) != length:
            return _mark_geometry_invalid(frame, f"has no valid {keyword}")
    return frame


def _mark_geometry_invalid(frame: Frame, cause: str) -> Frame:
    return dataclasses.replace(frame, orientation=(), geometry_error=cause)


def _get_private_number(dataset: Any, tag: int) -> float:
    """Return the first value of a private element, or 0 if it is absent or no number."""
    try:
        value = _list_values(dataset[tag].value)[0]
        return float(value.split(b"\\")[0] if isinstance(value, bytes) else value)
    except (KeyError, IndexError, TypeError, ValueError):
        return 0.0


def _get_private_b_value(dataset: Any) -> float:
    for vendor, tag in _PRIVATE_B_VALUE_TAGS.items():
        if tag in dataset:
            creator_tag = tag & 0xFFFF0000 | 0x10  # Element 0x0010 of the same group names the private creator.
            creator = dataset.get(creator_tag)
            if str(creator.value if creator else dataset.get("Manufacturer")).upper().startswith(vendor):
                return _get_private_number(dataset, tag) % _GE_B_VALUE_OFFSET
    return 0.0


def _split_mosaic(frame: Frame, dataset: Any) -> list[Frame]:
    """Return a frame for each tile. Only the CSA header has their count and the direction in which they run."""
    wrapper = import_reader_library("nibabel.nicom.dicomwrappers").wrapper_from_data(dataset)
    if not (wrapper.is_mosaic and frame.orientation):
        cause = "is a Siemens mosaic whose geometry or CSA header, which lists its tiles, is missing"
        return [_mark_geometry_invalid(frame, cause)]
    step = wrapper.slice_normal * wrapper.voxel_sizes[2]
    return [
        dataclasses.replace(
            frame,
            number=index,
            shape=wrapper.image_shape[:2],
            position=tuple((wrapper.image_position + index * step).tolist()),
            mosaic_width=wrapper.mosaic_size,
        )
        for index in range(wrapper.n_mosaic)
    ]


def _split_tomogram(frame: Frame, dataset: Any, frame_count: int, image_type: Sequence[str]) -> list[Frame]:
    """Return the frames of a reconstructed SPECT file, which has one position and a signed slice spacing."""
    if not {"RECON TOMO", "RECON GATED TOMO"} & set(image_type):
        cause = f"has nuclear medicine projections or planar frames (ImageType {'/'.join(image_type)}), not RECON TOMO"
        return [_mark_geometry_invalid(frame, cause)]
    detector = (dataset.get("DetectorInformationSequence") or [{}])[0]
    position, orientation = (
        tuple(map(float, _list_values(detector.get(keyword)) or _list_values(dataset.get(keyword))))
        for keyword in ("ImagePositionPatient", "ImageOrientationPatient")
    )
    slice_spacing = float(dataset.get("SpacingBetweenSlices") or frame.thickness)
    if (len(position), len(orientation), len(frame.spacing)) != (3, 6, 2) or not slice_spacing:
        cause = "is SPECT with no position or orientation in DetectorInformationSequence, or no spacing"
        return [_mark_geometry_invalid(frame, cause)]
    frame = dataclasses.replace(frame, orientation=orientation, geometry_error="")
    step = frame.normal * slice_spacing
    vectors = zip(
        _list_values(dataset.get("SliceVector")) or range(1, frame_count + 1),
        _list_values(dataset.get("TimeSlotVector")) or [0] * frame_count,
        _list_values(dataset.get("EnergyWindowVector")) or [0] * frame_count,
        strict=True,
    )
    return [
        dataclasses.replace(
            frame,
            number=index,
            position=tuple((position + (slice_number - 1) * step).tolist()),
            contrast=frame.contrast._replace(time_point=time_slot, energy_window=energy_window),
            acquisition_order=(*frame.acquisition_order, index),
        )
        for index, (slice_number, time_slot, energy_window) in enumerate(vectors)
    ]
