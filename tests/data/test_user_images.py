import io
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pydicom.data import get_testdata_file
from support import compute_within_fold_auroc, load_prepared_dataset, make_dicom_bytes, read_csv, save_image

import uqbench
from uqbench.data import read_picture


def make_noise(seed, shape=(32, 32)):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def write_images(*names):
    for number, name in enumerate(names):
        save_image(Path("own", name), make_noise(number))
    return Path("own")


def round_trip_image(image, file_format="PNG", **save_options):
    content = io.BytesIO()
    image.save(content, file_format, **save_options)
    return read_picture(content.getvalue(), "test").pixels


def test_matches_class_names_and_ignores_hidden_files():
    root = write_images(
        "train/a/1.png", "train/b/1.png", "train/c/1.jpg", "Test/a/1.tif", "Test/C/1.png", "train/c/2.png"
    )
    (root / "Test/b").mkdir()
    save_image(root / "train/.ipynb_checkpoints/1.png", make_noise(9))
    (root / "train/.DS_Store").write_text("x")
    data = load_prepared_dataset("folder", root)
    assert data.traits.classes == ["a", "b", "c"]
    assert [(case.split, case.label) for case in data.cases][:2] == [("test", "c"), ("test", "a")]
    assert data.summarise()["notes"] == ["The cases have no patient ids, so they are grouped by image only."]
    assert not data.traits.augmentation.flip_horizontal


def test_zip_matches_directory(tmp_path):
    root = write_images("top/cancer/1.png", "top/normal/1.png")
    with zipfile.ZipFile("own.zip", "w") as archive:
        for path in root.rglob("*.png"):
            archive.write(path, path.relative_to(root))
        archive.writestr("__MACOSX/top/._1.png", "x")
    data = load_prepared_dataset("folder", "own.zip")
    assert (data.fingerprint, data.traits.positive) == (load_prepared_dataset("folder", root).fingerprint, "cancer")


def test_image_size_does_not_change_fingerprint():
    root = write_images("a/1.png", "b/1.png")
    resized = load_prepared_dataset("folder", root, {"train.size": 40})
    assert (resized.fingerprint, resized.images.shape) == (
        load_prepared_dataset("folder", root).fingerprint,
        (2, 1, 40, 40),
    )


def test_changed_image_changes_fingerprint():
    root = write_images("a/1.png", "b/1.png")
    original = load_prepared_dataset("folder", root)
    save_image(root / "a/1.png", make_noise(7, (32, 32, 3)))
    changed = load_prepared_dataset("folder", root)
    assert changed.fingerprint != original.fingerprint
    assert changed.images.shape[1] == 3


def test_patients_from_pattern_directory_or_header():
    root = write_images(*(f"{label}/p{index}/scan{index % 2}.png" for label in "ab" for index in range(10)))
    assert load_prepared_dataset("folder", root).summarise()["n_groups"] == 10
    assert set(load_prepared_dataset("folder", root, {"data.patient_pattern": r"scan(\d)"}).groups) == {"0", "1"}
    with pytest.raises(uqbench.UqbenchError, match=r"finds no patient in a/p0/scan0\.png"):
        load_prepared_dataset("folder", root, {"data.patient_pattern": "x"})
    (root / "a/IM_0001").write_bytes(make_dicom_bytes(make_noise(0).astype(np.uint16), PatientID="header"))
    (root / "a/notes.xml").write_text("<notes/>")
    data = load_prepared_dataset("folder", root)
    assert (data.groups[0], data.traits.notes[0]) == ("header", "Files skipped as not images: 1.")


@pytest.mark.parametrize("file_format", ["PNG", "TIFF"])
def test_16_bit_images_keep_contrast(file_format):
    assert round_trip_image(Image.fromarray(np.array([[20000, 30000, 60000]], np.uint16)), file_format).tolist() == [
        [0, 64, 255]
    ]


def test_applies_exif_orientation():
    exif = Image.Exif()
    exif[0x0112] = 6
    pixels = make_noise(0, (4, 6))
    assert (round_trip_image(Image.fromarray(pixels), exif=exif) == np.rot90(pixels, -1)).all()


def test_applies_palette():
    palette = Image.fromarray(make_noise(0, (4, 4, 3))).quantize()
    assert (round_trip_image(palette) == np.asarray(palette.convert("RGB"))).all()


def test_transparent_pixels_become_black():
    assert round_trip_image(Image.new("RGBA", (1, 1), (200, 200, 200, 0))).tolist() == [[0]]


def test_dicom_is_rescaled_then_windowed_then_inverted():
    values = np.array([[0, 900, 1000, 1100, 2000]], np.int16)
    expected = read_picture(make_dicom_bytes(values, WindowCenter=1000.5, WindowWidth=401), "a").pixels
    assert np.abs(expected.astype(int) - [0, 64, 128, 191, 255]).max() <= 1
    inverted = read_picture(
        make_dicom_bytes(2000 - values, "MONOCHROME1", WindowCenter=[1000.5, 5], WindowWidth=[401, 9]), "b"
    ).pixels
    assert np.abs(expected.astype(int) - inverted).max() <= 1
    shifted = make_dicom_bytes(
        values + 1024, RescaleIntercept=-1024, RescaleSlope=1, WindowCenter=1000.5, WindowWidth=401
    )
    assert (read_picture(shifted, "c").pixels == expected).all()


def read_pydicom_sample(name):
    return Path(get_testdata_file(name, download=False)).read_bytes()


@pytest.mark.parametrize("name", ["MR_small_RLE.dcm", "MR_small_jp2klossless.dcm", "MR_small_jpeg_ls_lossless.dcm"])
def test_reads_compressed_dicom(name):
    assert (
        read_picture(read_pydicom_sample(name), name).pixels
        == read_picture(read_pydicom_sample("MR_small.dcm"), "plain").pixels
    ).all()


@pytest.mark.parametrize("name", ["examples_palette.dcm", "SC_rgb_jpeg_gdcm.dcm"])
def test_reads_colour_dicom(name):
    assert read_picture(read_pydicom_sample(name), name).pixels.shape[2] == 3


def test_dicom_without_image_gives_none():
    assert read_picture(read_pydicom_sample("rtplan.dcm"), "plan") is None


@pytest.mark.parametrize("name", ["MR_truncated.dcm", "no_meta.dcm", "JPGExtended.dcm"])
def test_reports_unreadable_image_before_training(cli, name):
    root = write_images("a/1.png", "b/1.png")
    (root / "b" / name).write_bytes(read_pydicom_sample(name))
    assert name in cli.error("run", "--data", "folder", "--data-root", root)
    assert uqbench.cache_info()["kinds"]["networks"]["entries"] == 0


CLEAN_TABLE = (
    "path,label,patient,split,site\nimg/1.png,sick,p1,train,x\nimg/2.png,sick,p2,test,y\nimg/3.png,well,p1,val,x\n"
)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffMy study;;;;\r\nFile Name;Diagnosis;Patient ID;Set;Site\r\nimg\\1.png;sick;p1;Train;x\r\n;;;;\r\n"
        "IMG\\2.PNG;sick ;p2;TEST;y\r\n./img/3.png;well;p1;validation;x\r\n",
        CLEAN_TABLE.replace("img/", "").replace(".png", ""),
    ],
)
def test_spreadsheet_table_matches_clean_table(text):
    root = write_images("img/1.png", "img/2.png", "img/3.png")
    (root / "t.csv").write_text(CLEAN_TABLE)
    clean = load_prepared_dataset("table", root)
    assert [(case.group, case.split, case.meta["site"]) for case in clean.cases][1] == ("p2", "test", "y")
    (root / "t.csv").write_bytes(text.encode())
    assert load_prepared_dataset("table", root / "t.csv").cases == clean.cases
    assert load_prepared_dataset("table", shutil.make_archive("own", "zip", root)).cases == clean.cases


def test_table_file_detects_changed_image():
    root = write_images("img/1.png", "img/2.png", "img/3.png")
    (root / "t.csv").write_text(CLEAN_TABLE.replace("label", "grade"))
    before = load_prepared_dataset("table", root / "t.csv", {"data.label_column": "Grade"}).fingerprint
    save_image(root / "img/1.png", make_noise(8))
    assert load_prepared_dataset("table", root / "t.csv", {"data.label_column": "Grade"}).fingerprint != before


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (("2.png", "9.png"), {}, "line 3: there is no image img/9.png"),
        (("2.png", "1.png"), {}, "line 3: img/1.png is listed on line 2 too"),
        (("p2", ""), {}, "the patient may be in: patient"),
        (("test", "holdout"), {}, "line 3: split is 'holdout'"),
        (("well", "Sick"), {}, "gives 1 classes"),
        (("", ""), {"data.patient_column": "patent"}, "Did you mean 'patient'"),
        (("", ""), {"data.order": "well"}, "must name each class once"),
    ],
)
def test_reports_table_errors(change, settings, message):
    root = write_images("img/1.png", "img/2.png", "img/3.png")
    (root / "t.csv").write_text(CLEAN_TABLE.replace(*change))
    with pytest.raises(uqbench.UqbenchError, match=message):
        load_prepared_dataset("table", root, settings)


def test_ignores_results_inside_data_root(toy):
    root = write_images(*(f"{label}/{index}.png" for label in "ab" for index in range(20)))
    first = toy(data="folder", data_root=root, out=root, settings={"data.size": 28})
    uqbench.audit("folder", data_root=root, out=root)
    assert toy(data="folder", data_root=root, out=root, settings={"data.size": 28}).run_dir == first.run_dir


def test_scores_patient_level_labels_by_patient(toy):
    root = write_images(*(f"{'ab'[patient % 2]}/p{patient}/{index}.png" for patient in range(30) for index in range(3)))
    result = toy(data="folder", data_root=root, folds=2, settings={"data.size": 28})
    rows = read_csv(result.run_dir / "predictions.csv")
    means = [np.mean([float(row["p_b"]) for row in rows if row["group"] == f"p{patient}"]) for patient in range(30)]
    actual = result.record["by_group"]["metrics"]["auroc"]["value"]
    folds = {row["group"]: row["fold"] for row in rows}
    assert actual == pytest.approx(
        compute_within_fold_auroc(np.arange(30) % 2, means, [folds[f"p{patient}"] for patient in range(30)])
    )
