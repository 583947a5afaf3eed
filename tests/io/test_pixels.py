"""Decoding of 2D images: bit depths, orientation, windows and resizing."""

import io
import re
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import tifffile
from PIL import Image
from support import load_prepared_dataset, make_dicom_bytes, make_texture, read_csv, save_image

import uqbench
from uqbench.data import read_picture

RAMP = np.tile(np.linspace(0, 1, 32), (32, 1))
COLOUR = np.stack([RAMP, RAMP.T, 1 - RAMP], -1)


def encode_tiff(values, **options):
    stream = io.BytesIO()
    tifffile.imwrite(stream, values, **options)
    return stream.getvalue()


def serialize_dicom(dataset, **options):
    stream = io.BytesIO()
    dataset.save_as(stream, **options)
    return stream.getvalue()


def encode_dicom_without_preamble():
    dataset = pydicom.dcmread(io.BytesIO(make_dicom_bytes((RAMP * 1000).astype("u2"))))
    del dataset.file_meta
    dataset.preamble = None
    return serialize_dicom(dataset, implicit_vr=True, little_endian=True)


def encode_htj2k_dicom():
    values = (RAMP * 1000).astype("u2")
    dataset = pydicom.dcmread(io.BytesIO(make_dicom_bytes(values)))
    dataset.PixelData = pydicom.encaps.encapsulate([imagecodecs.htj2k_encode(values, reversible=True)])
    dataset["PixelData"].VR = "OB"
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.HTJ2KLossless
    return serialize_dicom(dataset)


def encode_enhanced_dicom():
    rescale = pydicom.Dataset()
    rescale.update({"RescaleSlope": -1, "RescaleIntercept": 0})
    window = pydicom.Dataset()
    window.update({"WindowCenter": -500, "WindowWidth": 1001})
    group = pydicom.Dataset()
    group.update({"PixelValueTransformationSequence": [rescale], "FrameVOILUTSequence": [window]})
    return make_dicom_bytes(((1 - RAMP) * 1000).astype("u2"), SharedFunctionalGroupsSequence=[group])


ROTATION_TAGS = [(274, "H", 1, 6, False)]
ENCODINGS = {
    "float64": (lambda: encode_tiff(RAMP), RAMP),
    "float RGB": (lambda: encode_tiff(COLOUR.astype("f4"), photometric="rgb"), COLOUR),
    "12 bits in RGB": (lambda: encode_tiff((COLOUR * 4095).astype("u2"), photometric="rgb", compression="lzw"), COLOUR),
    "planes": (
        lambda: encode_tiff(
            (COLOUR * 4095).astype("u2").transpose(2, 0, 1), photometric="rgb", planarconfig="separate"
        ),
        COLOUR,
    ),
    "signed": (lambda: encode_tiff((RAMP * 200 - 100).round().astype("i1")), RAMP),
    "white is zero": (lambda: encode_tiff(((1 - RAMP) * 60000).astype(">u2"), photometric="miniswhite"), RAMP),
    "rotated": (lambda: encode_tiff((np.rot90(RAMP) * 999).astype("u2"), extratags=ROTATION_TAGS), RAMP),
    "16-bit colour PNG": (lambda: imagecodecs.png_encode((COLOUR * 4095).astype("u2")), COLOUR),
    "no preamble": (encode_dicom_without_preamble, RAMP),
    "high-throughput JPEG 2000": (encode_htj2k_dicom, RAMP),
    "enhanced": (encode_enhanced_dicom, RAMP),
    "empty slope": (
        lambda: make_dicom_bytes((RAMP * 999).astype("u2"), RescaleSlope=None, RescaleIntercept=None),
        RAMP,
    ),
    "inverse": (lambda: make_dicom_bytes(((1 - RAMP) * 999).astype("u2"), PresentationLUTShape="INVERSE"), RAMP),
    "exact window": (
        lambda: make_dicom_bytes(
            (RAMP * 1000).astype("u2"),
            RescaleSlope=0.001,
            RescaleIntercept=0,
            WindowCenter=0.5,
            WindowWidth=1,
            VOILUTFunction="LINEAR_EXACT",
        ),
        RAMP,
    ),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_decodes_standard_encodings(encoding):
    encode, expected = ENCODINGS[encoding]
    assert read_picture(encode(), encoding).pixels == pytest.approx(255 * expected, abs=1.5)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_tiff_orientation_matches_pillow(orientation):
    content = encode_tiff(make_texture(0, 20)[:12], extratags=[(274, "H", 1, orientation, False)])
    assert (read_picture(content, "x").pixels == np.asarray(Image.open(io.BytesIO(content)).convert("L"))).all()


def test_rejects_tiff_stack_as_image():
    with pytest.raises(uqbench.UqbenchError, match="contains 5 frames"):
        read_picture(encode_tiff(np.zeros((5, 32, 32), "u2")), "x")


def test_tiff_thumbnail_is_not_a_frame():
    stream = io.BytesIO()
    with tifffile.TiffWriter(stream) as writer:
        writer.write(RAMP)
        writer.write(RAMP[::4, ::4], subfiletype=1)
    assert read_picture(stream.getvalue(), "x").pixels.shape == (32, 32)


def test_dark_drawing_is_composited_over_white():
    pixels = np.zeros((20, 20, 4), np.uint8)
    pixels[10, :, 3] = 255
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "PNG")
    assert (read_picture(stream.getvalue(), "x").pixels == 255 - pixels[..., 3]).all()


def test_range_ignores_padding_and_hot_pixels():
    values = (RAMP * 2000).astype("i2")
    values[:4] = -32768
    values[20, 20] = 30000
    dataset = pydicom.dcmread(io.BytesIO(make_dicom_bytes(values, Modality="MR")))
    dataset.add_new("PixelPaddingValue", "SS", -32768)
    assert read_picture(serialize_dicom(dataset), "x").pixels[5] == pytest.approx(255 * RAMP[5], abs=1)


def test_small_lesion_stays_brightest():
    large = make_texture(0, 256).astype("u2")
    large[100:103, 100:103] = large.max() + 40
    assert (read_picture(make_dicom_bytes(large, Modality="MR"), "x").pixels == 255).sum() == 9


def write_crops(variant):
    rng = np.random.default_rng(0)
    for index in range(60):
        directory = Path("data", "ab"[index % 2])
        directory.mkdir(parents=True, exist_ok=True)
        hounsfield_values = rng.normal(20 + 50 * (index % 2), 30, (28, 28)).round()
        if variant == "CT":
            options = {
                "RescaleIntercept": -1000 - index,
                "RescaleSlope": 1,
                "WindowCenter": 20 + 50 * (index % 2),
                "WindowWidth": 400,
            }
            (directory / f"{index}.dcm").write_bytes(
                make_dicom_bytes((hounsfield_values + 1000 + index).astype("u2"), Modality="CT", **options)
            )
        elif variant == "16 bits":
            hounsfield_values[5, 5] = 60_000 if index == 7 else 0
            save_image(directory / f"{index}.png", (hounsfield_values + 1000).astype("u2"))
        else:
            y, x = np.ogrid[-1:1:40j, -1 : 1 : (40 + 24 * (index % 2)) * 1j]
            save_image(
                directory / f"{index}.png",
                (150 * (np.hypot(y, x) < 0.8) + rng.integers(60, size=(y + x).shape)).astype("u1"),
            )


@pytest.mark.parametrize("variant", ["CT", "16 bits", "round or oval"])
def test_run_and_predict_preserve_intensity_and_shape(toy, variant):
    write_crops(variant)
    result = toy(data="folder", data_root="data", folds=2, epochs=8, settings={"data.size": 28})
    assert result.metrics["auroc"]["value"] >= 0.95
    rows = [row for row in read_csv(result.run_dir / "predictions.csv") if row["fold"] == "0"][:4]
    predictions = uqbench.predict(result.run_dir, [f"data/{row['id']}" for row in rows], fold=0)["predictions"]
    assert [prediction["probabilities"]["a"] for prediction in predictions] == pytest.approx(
        [float(row["p_a"]) for row in rows], abs=1e-4
    )


def test_shared_window_maps_hounsfield_units_equally():
    write_crops("CT")
    data = load_prepared_dataset("folder", "data", {"data.size": 28, "data.window": "-100,155"})
    assert [data.images[data.labels == label].astype(float).mean() for label in (0, 1)] == pytest.approx(
        [120, 170], abs=1
    )


def test_audit_reports_mixed_image_formats():
    write_crops("CT")
    Path("data/a/mr.dcm").write_bytes(make_dicom_bytes(make_texture(0).astype("u2"), Modality="MR"))
    save_image("data/a/plain.png", make_texture(1))
    issue_kinds = {issue["kind"] for issue in uqbench.audit("folder", data_root="data")["findings"]}
    assert {"mixed modalities", "mixed bit depths", "mixed windows"} <= issue_kinds


def test_rejects_invalid_window():
    write_crops("CT")
    with pytest.raises(uqbench.UqbenchError, match="must be LOW,HIGH"):
        load_prepared_dataset("folder", "data", {"data.window": "lung"})


@pytest.mark.parametrize(
    ("fit", "black_fraction", "white_fraction"), [("pad", 0.5, 0.25), ("stretch", 0, 0.5), ("crop", 0, 1)]
)
def test_fit_pads_stretches_or_crops(fit, black_fraction, white_fraction):
    pixels = np.full((64, 128), 100, np.uint8)
    pixels[:, 32:96] = 255
    for name in "ab":
        save_image(f"data/{name}/1.png", pixels)
    image = load_prepared_dataset("folder", "data", {"data.fit": fit, "data.size": 64}).images[0]
    assert ((image == 0).mean(), (image > 200).mean()) == pytest.approx((black_fraction, white_fraction), abs=0.01)


PYDICOM_TEST_FILES = sorted(Path(pydicom.__file__).parent.glob("data/test_files/*.dcm"))


@pytest.mark.slow
def test_pydicom_samples_match_simpleitk_or_raise():
    match_count = 0
    errors = {}
    for path in PYDICOM_TEST_FILES:
        try:
            picture = read_picture(path.read_bytes(), path.name)
        except uqbench.UqbenchError as error:
            errors[path.name] = str(error)
            continue
        try:
            # SimpleITK scrambles deep colour under RLE, so it reads those files' 8-bit equivalent.
            reference_path = re.sub(r"rle_(16|32)bit", "rle", str(path))
            expected = sitk.GetArrayFromImage(sitk.ReadImage(reference_path))[0].astype(float) if picture else None
        except RuntimeError:
            continue
        if picture and expected.shape == picture.pixels.shape:
            actual = picture.pixels.astype(float)
            unclipped_mask = (
                (actual > 0) & (actual < 255) if actual.ndim == 2 and len(np.unique(actual)) > 2 else actual >= 0
            )
            assert np.corrcoef(actual[unclipped_mask], expected[unclipped_mask])[0, 1] > 0.99, path.name
            match_count += 1
    assert match_count > 40
    assert "12-bit JPEG Extended" in errors["JPGExtended.dcm"]
    expected_pattern = "frames|no PixelData|no Rows|are damaged|less than expected|^no_meta.dcm"
    assert [message for message in errors.values() if not re.search(expected_pattern, message)] == []
