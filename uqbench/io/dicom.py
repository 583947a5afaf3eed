"""DICOM images, through pydicom's pixel pipeline."""

import io
import zlib
from typing import Any, BinaryIO

import numpy as np

from uqbench.io.imports import import_reader_library
from uqbench.io.intensity import Range, compute_robust_range, to_grey_levels, to_uint8
from uqbench.io.pet import get_pet_units
from uqbench.io.pictures import MAX_FILE_BYTES, Measured, Picture, check_pixel_and_frame_count

HOUNSFIELD_RANGE = (-1024.0, 3071.0)
_DEFLATED_SYNTAX_UID = b"1.2.840.10008.1.2.1.99"
_OPTIONAL_KEYWORDS = (
    "RescaleSlope",
    "RescaleIntercept",
    "WindowCenter",
    "WindowWidth",
    "VOILUTFunction",
    "NumberOfFrames",
)


def is_dicom(start: bytes) -> bool:
    """Return whether a file that begins with `start` is DICOM.

    It has the prefix "DICM", or, with no preamble, begins with a low-numbered element of group 2 or 8.
    """
    return start[128:132] == b"DICM" or (
        start[:2] in (b"\2\0", b"\x08\0", b"\0\x08") and 0 in start[2:4] and sum(start[2:4]) <= 0x20
    )


def check_deflated_size(file: BinaryIO) -> None:
    """Raise ValueError if `file` inflates to more than `MAX_FILE_BYTES`. Otherwise rewind it.

    pydicom inflates a deflated file completely before its header can be inspected.
    """
    start = file.read(1024)
    if _DEFLATED_SYNTAX_UID in start:
        meta_offset = 132 if start[128:132] == b"DICM" else 0
        # The first element has a tag, VR and length in 8 bytes, and then the length of the file meta group in 4.
        meta_length = int.from_bytes(start[meta_offset + 8 : meta_offset + 12], "little")
        file.seek(meta_offset + 12 + meta_length)
        decompressor = zlib.decompressobj(-zlib.MAX_WBITS)
        byte_count = 0
        while not decompressor.eof and (chunk := file.read(1 << 14)):
            byte_count += len(decompressor.decompress(chunk))
            if byte_count > MAX_FILE_BYTES:
                raise ValueError(f"it unpacks to more than the limit of {MAX_FILE_BYTES >> 30} GiB for a file")
    file.seek(0)


def open_dicom(content: bytes) -> Any:
    """Parse `content` as a pydicom dataset.

    An enhanced file's rescale and window are copied to the top level, and empty optional elements are removed.
    """
    pydicom = import_reader_library("pydicom")
    uid = pydicom.uid
    stream = io.BytesIO(content)
    check_deflated_size(stream)
    dataset = pydicom.dcmread(stream, force=True)
    if "TransferSyntaxUID" not in dataset.file_meta:
        is_implicit, is_little_endian = dataset.original_encoding
        explicit_syntax = uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else explicit_syntax
    for groups_keyword in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for group in (dataset.get(groups_keyword) or [])[:1]:
            for keyword in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
                dataset.update(next(iter(group.get(keyword) or []), {}))
    for keyword in _OPTIONAL_KEYWORDS:
        if keyword in dataset and dataset[keyword].is_empty:
            del dataset[keyword]
    dataset.RescaleSlope = dataset.get("RescaleSlope") or 1
    dataset.RescaleIntercept = dataset.get("RescaleIntercept", 0)
    return dataset


def is_image_class(dataset: Any) -> bool:
    """Return whether the SOP class of `dataset` is that of an image, or is unknown."""
    sop_class = dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID")
    return not sop_class or sop_class.name == sop_class or "Image Storage" in sop_class.name


def read_dicom(content: bytes) -> Picture | None:
    """Decode a single-frame file. Return None for an object that is not an image, such as a report."""
    pixels = import_reader_library("pydicom.pixels")
    dataset = open_dicom(content)
    if not is_image_class(dataset):
        return None
    if missing_keywords := [name for name in ("PixelData", "Rows", "Columns") if name not in dataset]:
        raise ValueError(f"it is DICOM with no {missing_keywords[0]}, so it contains no image or is truncated")
    check_pixel_and_frame_count(dataset.Columns, dataset.Rows, int(dataset.get("NumberOfFrames") or 1))
    stored = decode_pixels(dataset)
    if stored.shape[:2] != (dataset.Rows, dataset.Columns) or stored.ndim != 2 + (dataset.SamplesPerPixel == 3):
        raise ValueError(
            f"its pixel data have the shape {stored.shape}; expected {dataset.Rows} x {dataset.Columns} from its header"
        )
    meta = read_acquisition_metadata(dataset) | {
        "mode": dataset.PhotometricInterpretation,
        "bits": int(dataset.BitsStored),
    }
    patient = str(dataset.get("PatientID") or "").strip() or None
    stored_range = (0, 2**dataset.BitsStored - 1)
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        stored = pixels.apply_color_lut(stored, dataset)[..., :3]
        return Picture(to_uint8(to_grey_levels(stored, (0, np.iinfo(stored.dtype).max))), meta, patient)
    if stored.ndim == 3:
        return Picture(to_uint8(to_grey_levels(stored, stored_range)), meta, patient)
    return _make_greyscale_picture(stored, dataset, meta, patient)


def _make_greyscale_picture(
    stored: np.ndarray, dataset: Any, meta: dict[str, str | float], patient: str | None
) -> Picture:
    """Apply the modality and VOI transforms of `dataset` to the `stored` values of one frame."""
    values = compute_modality_values(stored, dataset)
    inverted = is_inverted(dataset)
    is_ct = meta.get("units") == "HU" and dataset.get("RescaleType") in (None, "", "HU")
    if is_ct:
        values = values.clip(*HOUNSFIELD_RANGE)
    value_range = compute_robust_range(values)
    window = _get_window(dataset)
    levels = _apply_voi(values, dataset, window)
    # MR, X-ray and similar modalities have no scale that files share. A file of unknown modality may have one.
    has_integer_scale = _has_high_bit_depth(dataset) and levels is None and meta["modality"] in ("", "OT")
    if levels is None:
        is_autoscaled = _has_high_bit_depth(dataset) or dataset.PixelRepresentation
        levels = to_grey_levels(values, value_range if is_autoscaled else (0, 2**dataset.BitsStored - 1))
    displayed = to_uint8(np.where(np.isnan(values), 0, 255 - levels if inverted else levels))
    if window:
        meta["window"] = f"{window[0]:g} to {window[1]:g}"
    if not (is_ct or has_integer_scale):
        return Picture(displayed, meta, patient)
    return Picture(
        displayed, meta, patient, Measured(values, "CT" if is_ct else "integer", value_range, window, inverted)
    )


def decode_pixels(dataset: Any) -> np.ndarray:
    """Return the stored values of all frames."""
    try:
        return np.asarray(dataset.pixel_array)
    except RuntimeError:
        encoding = f"{dataset.BitsStored}-bit {dataset.file_meta.TransferSyntaxUID.name}"
        raise ValueError(
            f"its pixel data, in {encoding}, are damaged or unsupported by the installed decoders"
        ) from None


def compute_modality_values(stored: np.ndarray, dataset: Any, rescale: Range | None = None) -> np.ndarray:
    """Return one frame's float32 values in the modality's units, with NaN for padding.

    `rescale` is the frame's slope and intercept, where they may differ from those of `dataset`.
    """
    if dataset.get("ModalityLUTSequence"):
        values = import_reader_library("pydicom.pixels").apply_modality_lut(stored, dataset).astype(np.float32)
    else:
        slope, intercept = rescale or (float(dataset.RescaleSlope), float(dataset.RescaleIntercept))
        if slope == 1 and intercept.is_integer() and stored.itemsize <= 2:  # Exact in float32, and quicker.
            values = stored + np.float32(intercept)
        else:
            values = (stored * np.float64(slope) + intercept).astype(np.float32)
    limits = [dataset.get(name) for name in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    limits = [int.from_bytes(end, "little") if isinstance(end, bytes) else end for end in limits if end is not None]
    if limits:
        padding = np.array(limits).astype(stored.dtype)  # Writers confuse signed and unsigned here.
        values[(stored >= padding.min()) & (stored <= padding.max())] = np.nan
    return np.asarray(values)


def is_inverted(dataset: Any) -> bool:
    """Return whether high values are displayed dark."""
    return bool(dataset.PhotometricInterpretation == "MONOCHROME1" or dataset.get("PresentationLUTShape") == "INVERSE")


def read_acquisition_metadata(dataset: Any) -> dict[str, str | float]:
    """Return the format, modality and scanner, and the units of the modality values if the header states them."""
    modality = str(dataset.get("Modality") or "")
    scanner = f"{dataset.get('Manufacturer') or ''} {dataset.get('ManufacturerModelName') or ''}".strip()
    meta: dict[str, str | float] = {"format": "DICOM", "modality": modality, "scanner": scanner}
    rescale_type = str(dataset.get("RescaleType") or "").strip().upper()
    units = ""
    if modality == "PT":
        units = get_pet_units(dataset)
    elif modality == "CT" and dataset.get("SamplesPerPixel", 1) == 1 and _has_high_bit_depth(dataset):
        units = "HU" if not rescale_type or rescale_type.startswith(("HU", "HOUNSFIELD")) else rescale_type
    if units and units != "US":  # US is DICOM's code for unspecified.
        meta["units"] = units
    return meta


def _has_high_bit_depth(dataset: Any) -> bool:
    """Return whether the values are more than 8-bit grey levels."""
    return bool(dataset.BitsStored > 8 or (dataset.RescaleSlope, dataset.RescaleIntercept) != (1, 0))


def _get_window(dataset: Any) -> Range | None:
    """Return the lowest and highest value of the first window of `dataset`, or None if it has none."""
    if "WindowCenter" not in dataset or "WindowWidth" not in dataset:
        return None
    centre, width = (float(np.ravel(dataset[name].value)[0]) for name in ("WindowCenter", "WindowWidth"))
    low = centre - width / 2
    high = centre + width / 2
    if dataset.get("VOILUTFunction", "LINEAR") == "LINEAR":
        high -= 1
    return (low, high) if high > low else None


def _apply_voi(values: np.ndarray, dataset: Any, window: Range | None) -> np.ndarray | None:
    """Map `values` to grey levels with the file's first window or VOI lookup table. Return None if it has neither."""
    pixels = import_reader_library("pydicom.pixels")
    if window and dataset.get("VOILUTFunction") == "SIGMOID":
        return to_grey_levels(np.tanh((2 * values - sum(window)) / (window[1] - window[0])), (-1, 1))
    if window:
        return to_grey_levels(values, window)
    if dataset.get("VOILUTSequence"):
        lut_values = pixels.apply_voi(np.nan_to_num(values).round().astype(np.int32), dataset)
        bits_per_entry = dataset.VOILUTSequence[0].LUTDescriptor[2]
        return to_grey_levels(lut_values, (0, 2**bits_per_entry - 1))
    return None
