"""Small volumes in every format, written by SimpleITK and pydicom alone."""

import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom.uid import generate_uid
from scipy import ndimage
from support import make_dicom_bytes

SPACING, ORIGIN = (1.5, 1.25, 2.5), (-20.0, 31.0, 105.0)


def make_ct_values(seed, lesion=False, shape=(14, 28, 24)):
    """Return a random, asymmetric volume `[z, y, x]` in Hounsfield units."""
    rng = np.random.default_rng(seed)
    values = -600 + 1500 * ndimage.gaussian_filter(rng.normal(size=shape), 1)
    if lesion:
        values[4:10, 9:19, 6:16] = 200
    return values.clip(-1000, 1000).round().astype(np.int16)


def make_itk_image(values, spacing=SPACING, origin=ORIGIN):
    itk_image = sitk.GetImageFromArray(values)
    itk_image.SetSpacing(spacing)
    itk_image.SetOrigin(origin)
    return itk_image


def save_itk_volume(path, values, axes="LPS", **geometry):
    """Write `values` in the orientation `axes`, in the format of the suffix of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(sitk.DICOMOrient(make_itk_image(values, **geometry), axes), path)
    return path


def save_series(directory, values, axes="LPS", positions=None, prefix="", **elements):
    """Write a DICOM series whose file names are not in slice order, with a different intercept for each slice."""
    directory.mkdir(parents=True, exist_ok=True)
    oriented_image = sitk.DICOMOrient(make_itk_image(values), axes)
    row_direction, column_direction, _ = np.reshape(oriented_image.GetDirection(), (3, 3)).T.tolist()
    elements = {"SeriesInstanceUID": generate_uid(), "Modality": "CT", "PatientID": directory.name} | elements
    for slice_index, plane in enumerate(sitk.GetArrayFromImage(oriented_image)):
        position = list(
            oriented_image.TransformIndexToPhysicalPoint((0, 0, slice_index))
            if positions is None
            else positions[slice_index]
        )
        content = make_dicom_bytes(
            (plane + 1024 + slice_index).astype(np.uint16),
            ImagePositionPatient=[round(float(coordinate), 4) for coordinate in position],
            ImageOrientationPatient=row_direction + column_direction,
            PixelSpacing=list(oriented_image.GetSpacing()[1::-1]),
            RescaleSlope=1,
            RescaleIntercept=-1024 - slice_index,
            **elements,
        )
        (directory / f"{prefix}{slice_index * 37 % 101}.dcm").write_bytes(content)
    return directory


def save_enhanced_dicom(path, values):
    """Write one enhanced multi-frame DICOM file, with its frames shuffled."""

    def create_sequence(**elements):
        dataset = pydicom.Dataset()
        dataset.update(elements)
        return [dataset]

    shared_groups = create_sequence(
        PlaneOrientationSequence=create_sequence(ImageOrientationPatient=[1, 0, 0, 0, 1, 0]),
        PixelMeasuresSequence=create_sequence(PixelSpacing=list(SPACING[1::-1])),
    )
    order = np.random.default_rng(0).permutation(len(values)).tolist()
    frame_groups = [
        create_sequence(
            PlanePositionSequence=create_sequence(
                ImagePositionPatient=[*ORIGIN[:2], ORIGIN[2] + slice_index * SPACING[2]]
            ),
            PixelValueTransformationSequence=create_sequence(RescaleSlope=1, RescaleIntercept=-1024 - slice_index),
        )[0]
        for slice_index in order
    ]
    stored = np.stack([values[slice_index] + 1024 + slice_index for slice_index in order]).astype(np.uint16)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(
        make_dicom_bytes(
            stored, SharedFunctionalGroupsSequence=shared_groups, PerFrameFunctionalGroupsSequence=frame_groups
        )
    )
    return path
