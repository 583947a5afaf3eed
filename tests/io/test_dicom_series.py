"""DICOM series: the pixel pipeline, the sorting of volumes, redundant exports, SPECT, mosaics and PET units."""

import gzip
import io
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
from pydicom.uid import generate_uid
from support import convert_scan, make_dicom_bytes

from uqbench import UqbenchError
from uqbench.data import (
    Display,
    File,
    Scan,
    by_series,
    chosen_series,
    decode_scans,
    read_frames,
    read_picture,
    read_volumes,
)

AXIAL = [1, 0, 0, 0, 1, 0]
SAGITTAL = [0, 1, 0, 0, 0, -1]
CORONAL = [1, 0, 0, 0, 0, -1]
VALUES = np.random.default_rng(0).integers(1, 500, (8, 10, 12)).astype("u2")


def create_item(**elements):
    item = pydicom.Dataset()
    item.update(elements)
    return item


def write_slice(directory, pixels, z, colours="MONOCHROME2", private=(), **elements):
    defaults = {
        "Modality": "MR",
        "SeriesInstanceUID": "1.2",
        "ImagePositionPatient": [0, 0, z],
        "ImageOrientationPatient": AXIAL,
        "PixelSpacing": [1, 1],
    }
    dataset = pydicom.dcmread(io.BytesIO(make_dicom_bytes(pixels, colours, **defaults | elements)))
    for element in private:
        dataset.add_new(*element)
    directory.mkdir(exist_ok=True)
    path = directory / f"{generate_uid()}.dcm"
    dataset.save_as(path)
    return File(path.name, path)


def write_series(directory, values=VALUES, **elements):
    return [write_slice(directory, pixels, z, **elements) for z, pixels in enumerate(values)]


def read_values(files, **arguments):
    return np.array([volume.values for volume in read_volumes(files, "channels", **arguments)])


def test_ct_padding_becomes_air(tmp_path):
    stored = VALUES.astype("i2")
    stored[:, 0] = -2000
    files = write_series(tmp_path, stored, Modality="CT", RescaleIntercept=-1000, PixelPaddingValue=-2000)
    [volume] = read_volumes(files)
    np.testing.assert_array_equal(volume.values, np.where(stored < 0, -1024, stored - 1000))
    np.testing.assert_array_equal(read_values(files, reader_version=1)[0], stored - 1000)
    for meta in (volume.meta, read_picture(files[0].read(), "slice").meta):
        assert (meta["modality"], meta["units"]) == ("CT", "HU")


def test_series_applies_modality_lut(tmp_path):
    table = (np.arange(500) ** 1.5).astype("<u2")
    lookup = create_item(LUTDescriptor=[500, 0, 16])
    lookup.add_new("LUTData", "OW", table.tobytes())
    np.testing.assert_array_equal(read_values(write_series(tmp_path, ModalityLUTSequence=[lookup]))[0], table[VALUES])


def test_series_inverts_monochrome1(tmp_path):
    values = VALUES - VALUES.min()
    np.testing.assert_array_equal(read_values(write_series(tmp_path, 4095 - values, colours="MONOCHROME1"))[0], values)


VOLUME_TAGS = {
    "echo number": lambda index: {"EchoNumbers": index + 1},
    "echo time": lambda index: {"EchoTime": 5 * index + 5},
    "b-value": lambda index: {"DiffusionBValue": 500 * index},
    "Siemens b-value": lambda index: {
        "private": [(0x00190010, "LO", "SIEMENS MR HEADER"), (0x0019100C, "IS", 500 * index)]
    },
    "GE b-value": lambda index: {
        "private": [(0x00430010, "LO", "GEMS_PARM_01"), (0x00431039, "IS", [500 * index + 10**9 * (index == 1), 8])]
    },
    "Philips b-value": lambda index: {
        "private": [(0x20010010, "LO", "Philips Imaging DD 001"), (0x20011003, "FL", 500 * index)]
    },
    "time point": lambda index: {"TemporalPositionIdentifier": index + 1},
    "trigger time": lambda index: {"TriggerTime": 40 * index},
    "midnight": lambda index: {"AcquisitionDate": f"2020010{1 + index}", "AcquisitionTime": f"{23 - index}0000"},
    "PET frame": lambda index: {"FrameReferenceTime": 1000 * index},
    "component": lambda index: {"ImageType": ["ORIGINAL", "PRIMARY", "MIP"[index]]},
}


@pytest.mark.parametrize("variant", VOLUME_TAGS)
def test_separates_volumes_despite_instance_numbers(variant, tmp_path):
    rng = np.random.default_rng(0)
    expected = np.stack([VALUES[:4] + 1000 * index for index in range(3)])
    files = [
        write_slice(tmp_path, pixels, z, InstanceNumber=int(rng.integers(5)), **VOLUME_TAGS[variant](index))
        for index, values in enumerate(expected)
        for z, pixels in enumerate(values)
    ]
    np.testing.assert_array_equal(read_values([files[index] for index in rng.permutation(12)]), expected)


def test_rejects_mixed_volumes(tmp_path):
    files = [write_slice(tmp_path, pixels, z, EchoNumbers=1 + z % 2) for z, pixels in enumerate(VALUES)]
    with pytest.raises(UqbenchError, match=r"would mix .*echo_number=1.*echo_number=2"):
        read_volumes(files)
    with pytest.raises(UqbenchError, match="tells which volume"):
        read_values([*write_series(tmp_path), *write_series(tmp_path, VALUES + 1)])


def test_drops_duplicate_slices_and_reference_images(tmp_path):
    files = write_series(tmp_path)
    redundant = [
        files[:3],
        write_series(tmp_path, VALUES[:2], InstanceNumber=99),
        write_series(tmp_path),
        [write_slice(tmp_path, VALUES[0].T.copy(), 3, ImageOrientationPatient=SAGITTAL)],
        [write_slice(tmp_path, VALUES[0, :4], 0, ImagePositionPatient=None)],
    ]
    for extra_files in redundant:
        np.testing.assert_array_equal(read_values([*extra_files, *files]), [VALUES])
    with pytest.raises(UqbenchError, match="lie at one position and differ"):
        read_volumes([*files, write_slice(tmp_path, VALUES[0], 3)])
    with pytest.raises(UqbenchError, match="in size or orientation"):
        read_volumes([*files, write_slice(tmp_path, VALUES[0, :4], 8)])


def test_selects_scan_among_localizers_and_duplicates(tmp_path):
    files = write_series(tmp_path, SeriesNumber=1)
    auxiliary = [
        *write_series(tmp_path, SeriesInstanceUID="1.3", SeriesNumber=2),
        *write_series(tmp_path, VALUES[:3] + 1, SeriesInstanceUID="1.4", SeriesNumber=3),
        *write_series(tmp_path, VALUES + 2, SeriesInstanceUID="1.5", SeriesDescription="AAHead_Scout"),
        *write_series(tmp_path, VALUES + 3, SeriesInstanceUID="1.6", ImagePositionPatient=None),
    ]
    for orientation in (AXIAL, SAGITTAL, CORONAL):
        auxiliary += write_series(tmp_path, VALUES[:5], SeriesInstanceUID="1.7", ImageOrientationPatient=orientation)
    frames = [frame for file in [*files, *auxiliary] for frame in read_frames(file)]
    for [series] in (chosen_series(frames, (), "study"), by_series(frames, skip_auxiliary=True)):
        assert [frame.file for frame in series] == files
    assert chosen_series(frames, ["3"], "study")[0][0].series == "1.4"
    frames += [read_frames(file)[0] for file in write_series(tmp_path, VALUES + 4, SeriesInstanceUID="1.8")]
    with pytest.raises(UqbenchError, match="contains 2 series"):
        chosen_series(frames, (), "study")


def test_joins_slices_with_distinct_series_uids(tmp_path):
    files = [write_slice(tmp_path, pixels, z, SeriesInstanceUID=f"1.{z}") for z, pixels in enumerate(VALUES)]
    [series] = chosen_series([read_frames(file)[0] for file in files], (), "study")
    np.testing.assert_array_equal(read_values([frame.file for frame in series]), [VALUES])


@pytest.mark.parametrize("slice_spacing", [2, -2])
def test_spect_slices_follow_the_signed_spacing(slice_spacing, tmp_path):
    elements = {
        "Modality": "NM",
        "ImagePositionPatient": None,
        "ImageOrientationPatient": None,
        "DetectorInformationSequence": [create_item(ImagePositionPatient=[1, 2, 30], ImageOrientationPatient=AXIAL)],
        "SpacingBetweenSlices": slice_spacing,
    }
    image_type = ["ORIGINAL", "PRIMARY", "RECON TOMO"]
    [volume] = read_volumes([write_slice(tmp_path, VALUES, 0, ImageType=image_type, **elements)])
    for index, pixels in enumerate(VALUES):
        slice_index = round(volume.grid.point_to_index(np.array([1, 2, 30 + slice_spacing * index]))[0])
        np.testing.assert_array_equal(volume.values[slice_index], pixels)
    with pytest.raises(UqbenchError, match="projections"):
        read_volumes([write_slice(tmp_path, VALUES, 0, ImageType=["ORIGINAL", "PRIMARY", "TOMO"], **elements)])


@pytest.mark.filterwarnings("ignore:The DICOM readers")
def test_siemens_mosaics_agree_with_nibabel(tmp_path):
    from nibabel.nicom import dicomwrappers

    files = []
    for b_value in (1000, 0):
        source = Path(nibabel.__file__).parent / f"nicom/tests/data/siemens_dwi_{b_value}.dcm.gz"
        dataset = pydicom.dcmread(io.BytesIO(gzip.decompress(source.read_bytes())))
        dataset.PixelData = np.random.default_rng(b_value).integers(0, 4096, dataset.pixel_array.shape, "u2").tobytes()
        dataset.save_as(tmp_path / source.stem)
        files.append(File(source.stem, tmp_path / source.stem))
    for volume, file in zip(read_volumes(files, "channels"), files[::-1], strict=True):
        wrapper = dicomwrappers.wrapper_from_file(file.path)
        expected = wrapper.get_data()
        assert volume.values.size == expected.size
        for index in np.random.default_rng(0).integers(0, expected.shape, (20, 3)):
            actual_index = volume.grid.point_to_index(nibabel.affines.apply_affine(wrapper.affine, index))
            np.testing.assert_allclose(actual_index, actual_index.round(), atol=0.01)
            assert volume.values[tuple(actual_index.round().astype(int))] == expected[tuple(index)]
    with pytest.raises(UqbenchError, match=r"Siemens mosaic.*CSA header"):
        read_volumes([write_slice(tmp_path, VALUES[0], 0, ImageType=["ORIGINAL", "PRIMARY", "M", "MOSAIC"])])


def write_pet(directory, name, units, slope, dose=4e8, **elements):
    """Write `VALUES` / 100 in SUV: 400 MBq in 80 kg, one half-life before the scan, makes SUV 1 2500 Bq/ml."""
    injection = create_item(
        RadionuclideTotalDose=dose, RadionuclideHalfLife=3600, RadiopharmaceuticalStartTime="233000"
    )
    defaults = {"PatientWeight": 80, "DecayCorrection": "START", "SeriesTime": "003000", "Modality": "PT"}
    defaults |= {"Units": units, "RescaleSlope": slope, "RadiopharmaceuticalInformationSequence": [injection]}
    return Scan(name, [write_series(directory, **defaults | elements)])


def test_converts_pet_units_or_raises(tmp_path):
    zirconium = create_item(
        RadionuclideTotalDose=4e8, RadionuclideHalfLife=3 * 86_400, RadiopharmaceuticalStartDateTime="20200101003000"
    )
    scans = [
        write_pet(tmp_path, "activity", "BQML", 25),
        write_pet(tmp_path, "suv", "GML", 0.01),
        write_pet(tmp_path, "at injection", "BQML", 50, DecayCorrection="ADMIN"),
        write_pet(tmp_path, "megabecquerels", "BQML", 25, dose=400),
        write_pet(tmp_path, "processed later", "BQML", 25, SeriesTime="090000", AcquisitionTime="003000"),
        write_pet(tmp_path, "dynamic", "BQML", 70.7107, SeriesTime="230000"),
        write_pet(
            tmp_path,
            "days later",
            "BQML",
            25,
            SeriesDate="20200104",
            RadiopharmaceuticalInformationSequence=[zirconium],
        ),
        write_pet(tmp_path, "Philips", "CNTS", 1, private=[(0x70531000, "DS", 0.01)]),
    ]
    cubes = decode_scans(scans, 8, Display("pad", {}), [True] * len(scans))
    cubes.share_windows((0, 5))
    images = list(cubes.images())
    assert {decoded.meta["units"] for decoded in cubes.found} == {"SUVbw"}
    assert 100 < images[0][4].max() < 255
    for source, actual in zip(scans, images, strict=True):
        np.testing.assert_allclose(actual, images[1], atol=0.2)
        np.testing.assert_array_equal(convert_scan(source, 8, cubes.display), actual)

    no_weight = write_pet(tmp_path, "no weight", "BQML", 25, PatientWeight=None)
    with pytest.raises(UqbenchError, match=r"no weight has the units BQML; expected SUVbw.*PatientWeight"):
        convert_scan(no_weight, 8, cubes.display)
    assert decode_scans([no_weight, scans[1]], 8, Display("pad"), [True] * 2).display.units == ("BQML",)
    with pytest.raises(UqbenchError, match="counts has the units CNTS"):
        decode_scans([*scans, write_pet(tmp_path, "counts", "CNTS", 1)], 8, Display("pad"), [True] * 9)


def test_reads_first_of_two_unequal_phases(tmp_path):
    files = write_series(tmp_path / "series", AcquisitionNumber=1)
    files += write_series(tmp_path / "series", VALUES[:6] + 40, AcquisitionNumber=2)
    with pytest.raises(UqbenchError, match="fourth_axis=first"):
        read_volumes(files)
    np.testing.assert_array_equal(read_volumes(files, "first")[0].values, VALUES)
    with pytest.raises(UqbenchError, match="cover different positions"):
        read_volumes(files, "channels")
