"""DICOM slices with their physical values and geometry, for datasets that need no display window."""

import warnings
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np

from uqbench.io.archives import File
from uqbench.io.dicom import check_deflated_size, open_dicom
from uqbench.io.imports import import_reader_library
from uqbench.io.pictures import check_pixel_and_frame_count
from uqbench.util.errors import UqbenchError


def read_dicom_header(file: BinaryIO, names: Sequence[str]) -> Any:
    """Return a pydicom dataset of some header elements, reading no further than the last. Raise pydicom's errors.

    file: the DICOM file.
    names: the elements' keywords, such as "PatientID".
    """
    pydicom = import_reader_library("pydicom")
    check_deflated_size(file)
    tags = sorted(pydicom.tag.Tag(name) for name in names)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return pydicom.filereader.read_partial(
            file, stop_when=lambda tag, vr, length: tag > tags[-1], specific_tags=list(tags)
        )


def read_rescaled(file: File) -> tuple[np.ndarray, Any]:
    """Return the rescaled values of the DICOM slice `file`, which for CT are Hounsfield units, and its dataset."""
    content = file.read()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            dataset = open_dicom(content)
            check_pixel_and_frame_count(dataset.Columns, dataset.Rows, int(dataset.get("NumberOfFrames") or 1))
            values = dataset.pixel_array * float(dataset.RescaleSlope) + float(dataset.RescaleIntercept)
        if values.ndim != 2 or not float(dataset.PixelSpacing[0]) > 0:
            raise ValueError("it is not a grey image with a pixel spacing")
    except Exception as error:  # pydicom raises many types on a damaged file.
        raise UqbenchError(f"{file} is not a readable slice: {error}") from None
    return values, dataset
