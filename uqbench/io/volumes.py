"""Reads a volume in any format: NIfTI, NRRD, MetaImage or a DICOM series."""

import contextlib
import dataclasses
import re
import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from uqbench.io.analyze import read_analyze_header
from uqbench.io.archives import File
from uqbench.io.frames import read_frames
from uqbench.io.grid import Grid, Volume, VolumeHeader
from uqbench.io.intensity import LEGACY_READER_VERSION, READER_VERSION
from uqbench.io.itk import read_itk_header
from uqbench.io.nifti import read_nifti_header
from uqbench.io.nrrd import read_nrrd_header
from uqbench.io.stacks import Stack, build_stack
from uqbench.io.tiff_stacks import read_tiff_header
from uqbench.util.errors import UqbenchError

MAX_CHANNELS = 16
_FORMATS = {
    ".nii": ("NIfTI", read_nifti_header),
    ".nii.gz": ("NIfTI", read_nifti_header),
    ".nrrd": ("NRRD", read_nrrd_header),
    ".nhdr": ("NRRD", read_nrrd_header),
    ".mha": ("MetaImage", read_itk_header),
    ".mhd": ("MetaImage", read_itk_header),
    ".hdr": ("Analyze", read_analyze_header),
    ".tif": ("TIFF", read_tiff_header),
    ".tiff": ("TIFF", read_tiff_header),
}


def read_grid(files: Sequence[File], *, reader_version: int = READER_VERSION) -> Grid:
    """Return the grid of a volume file, or of a DICOM series, from its headers."""
    with _convert_reader_errors(files):
        if files[0].is_volume():
            return _read_header(files[0], reader_version).grid
        return _read_stack(files, reader_version).grid


def read_volumes(
    files: Sequence[File], frames: str = "refuse", *, reader_version: int = READER_VERSION
) -> list[Volume]:
    """Read a volume file or a DICOM series, and return one `Volume` for each channel.

    files: one NIfTI, Analyze, NRRD, MetaImage or TIFF file, or the files of one DICOM series.
    frames: how a fourth axis is handled: "refuse" raises an error, "first" takes one volume, and "channels" takes all.
    reader_version: the `Display.reader_version` of the run that the volume is for.
    """
    with _convert_reader_errors(files):
        if not files[0].is_volume():
            stack = _read_stack(files, reader_version)
            return stack.read_volumes(_count_channels(len(stack.frames), frames))
        header = _read_header(files[0], reader_version)
        channel_count = _count_channels(header.volume_count, frames)
        values = header.read_values()[:channel_count]
        if values.dtype.kind == "c":
            raise ValueError("its voxels are complex numbers")
        values = values.astype(values.dtype.newbyteorder("="), copy=False)
        return [Volume(channel, header.grid, {"format": _FORMATS[files[0].suffix][0]}) for channel in values]


def _read_stack(files: Sequence[File], reader_version: int) -> Stack:
    frames = [frame for file in files for frame in read_frames(file)]
    return build_stack(frames, legacy=reader_version == LEGACY_READER_VERSION)


def _read_header(file: File, reader_version: int) -> VolumeHeader:
    format_name, read_header = _FORMATS[file.suffix]
    is_legacy = reader_version == LEGACY_READER_VERSION
    header = _read_legacy_header(file, format_name) if is_legacy else read_header(file)
    header.grid.validate(header.volume_count)
    return header


def _read_legacy_header(file: File, format_name: str) -> VolumeHeader:
    try:
        header = read_itk_header(file)
    except RuntimeError:  # No run was trained on a file that ITK refuses, such as NIfTI-2.
        return _FORMATS[file.suffix][1](file)

    def read_complete_nifti() -> np.ndarray:
        read_nifti_header(file).read_values()  # Raises on a truncated file, which ITK fills with zeros.
        return header.read_values()

    return dataclasses.replace(header, read_values=read_complete_nifti) if format_name == "NIfTI" else header


def _count_channels(volume_count: int, fourth_axis: str) -> int:
    if volume_count > 1 and fourth_axis == "refuse":
        raise ValueError(
            f"it is 4D, with {volume_count} volumes; give --set data.fourth_axis=first, or channels to take them all"
        )
    if volume_count > MAX_CHANNELS and fourth_axis == "channels":
        raise ValueError(f"its {volume_count} volumes are more than the limit of {MAX_CHANNELS} channels")
    return volume_count if fourth_axis == "channels" else 1


@contextlib.contextmanager
def _convert_reader_errors(files: Sequence[File]) -> Iterator[None]:
    """Turn a reader's exception into a UqbenchError that names the file."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (UqbenchError, MemoryError):
        raise
    except Exception as error:  # The libraries raise many types on a damaged file.
        cause = re.sub(r"(?s).*ERROR: (\w+\(0x\w+\): )?", "", str(error)) or "it is empty or damaged"
        source = f"The series of {files[0]}" if len(files) > 1 else str(files[0])
        raise UqbenchError(
            f"{source} cannot be read as a volume: {' '.join(cause.split())[:300].rstrip('.')}."
        ) from None
