"""Small generated files in LIDC-IDRI's layouts."""

import io

import numpy as np
import pydicom
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, ImplicitVRLittleEndian

WIDTH = 128


def make_series_uid(patient):
    return f"1.2.3.{patient}"


def make_sop_uid(patient, z):
    return f"1.2.3.{patient}.{int(z * 10) + 5000}"


def generate_hounsfield_slice(patient, z):
    """Return reproducible random Hounsfield units for the slice at `z` mm of the patient number `patient`."""
    return np.random.default_rng([patient, int(abs(z) * 10)]).integers(-1000, 400, (WIDTH, WIDTH))


def create_ct_dicom(patient, z, intercept=-1024, modality="CT", padding=0):
    """Return the bytes of a DICOM slice. `padding` is the number of filler bytes in its header."""
    dataset = pydicom.Dataset()
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian if patient % 2 else ExplicitVRLittleEndian
    dataset.SOPClassUID = CTImageStorage
    dataset.Modality = modality
    dataset.PatientID = f"LIDC-IDRI-{patient:04}"
    dataset.SeriesInstanceUID = make_series_uid(patient)
    dataset.ImagePositionPatient = [0, 0, z]
    dataset.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
    dataset.PixelSpacing = [0.7, 0.7]
    dataset.RescaleSlope = 1
    dataset.RescaleIntercept = intercept
    dataset.AdditionalPatientHistory = "x" * padding
    dataset.set_pixel_data((generate_hounsfield_slice(patient, z) - intercept).astype(np.int16), "MONOCHROME2", 16)
    dataset.SOPInstanceUID = make_sop_uid(patient, z)
    dataset.file_meta.MediaStorageSOPInstanceUID = dataset.SOPInstanceUID
    buffer = io.BytesIO()
    dataset.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()


def create_annotation_xml(patient, readings, make_uid=make_sop_uid):
    """Return the bytes of an annotation file.

    `readings` holds each reader's marks as (rating, z, row, column). Each outline is a square 5 pixels wide.
    """

    def format_mark(rating, z, row, column):
        corners = [(row - 2, column - 2), (row - 2, column + 2), (row + 2, column + 2), (row + 2, column - 2)]
        edge = "".join(f"<edgeMap><xCoord>{x}</xCoord><yCoord>{y}</yCoord></edgeMap>" for y, x in corners)
        return (
            f"<unblindedReadNodule><noduleID>n</noduleID><characteristics><malignancy>{rating}</malignancy>"
            f"</characteristics><roi><imageZposition>{z}</imageZposition><imageSOP_UID>{make_uid(patient, z)}"
            f"</imageSOP_UID><inclusion>TRUE</inclusion>{edge}</roi></unblindedReadNodule>"
        )

    sessions = "".join(
        f"<readingSession>{''.join(format_mark(*mark) for mark in marks)}</readingSession>" for marks in readings
    )
    header = f"<ResponseHeader><SeriesInstanceUid>{make_series_uid(patient)}</SeriesInstanceUid></ResponseHeader>"
    return f'<LidcReadMessage xmlns="http://www.nih.gov">{header}{sessions}</LidcReadMessage>'.encode()


READINGS = [[(5, -10.0, 60, 70), (2, -5.0, 3, 100)], [(4, -10.0, 62, 70), (3, -12.5, 90, 20)]]
SLICE_Z_POSITIONS = (-15.0, -12.5, -10.0, -7.5, -5.0)


def write_lidc_tree(root, patients=(1, 2)):
    """Write one annotated series for each patient number in `patients` under `root`, and return `root`."""
    for patient in patients:
        directory = root / f"LIDC-IDRI-{patient:04}" / "a study" / "series"
        directory.mkdir(parents=True)
        (directory / "069.xml").write_bytes(create_annotation_xml(patient, READINGS))
        for index, z in enumerate(SLICE_Z_POSITIONS):
            (directory / f"1-{index}.dcm").write_bytes(create_ct_dicom(patient, z, intercept=-1024 * (patient % 2)))
    return root
