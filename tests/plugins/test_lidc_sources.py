import shutil

import numpy as np
import pytest
from lidc_files import READINGS, create_annotation_xml, create_ct_dicom, generate_hounsfield_slice, write_lidc_tree
from support import read_csv

import uqbench
from uqbench_plugins.baresnet.lidc import slices
from uqbench_plugins.baresnet.lidc.dataset import assign_label


@pytest.fixture
def data_root(tmp_path):
    return write_lidc_tree(tmp_path / "scans")


def get_series_directory(data_root, patient=1):
    return data_root / f"LIDC-IDRI-{patient:04}" / "a study" / "series"


def test_extracts_nodule_crops_in_hounsfield_units(data_root, monkeypatch):
    (get_series_directory(data_root) / "notes.xml").write_text("<notes/>")
    (get_series_directory(data_root) / "LICENSE").write_text("text")
    (get_series_directory(data_root) / "xray.dcm").write_bytes(create_ct_dicom(9, 0, modality="DX"))
    (get_series_directory(data_root) / "1-2.dcm").rename(get_series_directory(data_root) / "IM_0001")
    decoded_paths = []
    read_slice = slices.read_slice
    monkeypatch.setattr(slices, "read_slice", lambda path: decoded_paths.append(path) or read_slice(path))
    summary = uqbench.prepare("lidc", data_root=data_root, export="small")
    assert summary["classes"] == {"benign": 2, "malignant": 2}
    assert summary["n_ambiguous"] == 2
    assert len(decoded_paths) == 6
    rows = read_csv("small/lidc_crops.csv")
    images = np.load("small/lidc_crops.npz")["images"]
    assert [(row["nodule_id"][-6:], row["ratings"]) for row in rows[:3]] == [
        ("01-n01", "3"),
        ("01-n02", "5;4"),
        ("01-n03", "2"),
    ]
    for patient, index in ((1, 1), (2, 4)):
        assert (images[index] == generate_hounsfield_slice(patient, -10)[26:97, 35:106]).all()
    assert (images[2][35, 35], images[2][0, 0]) == (generate_hounsfield_slice(1, -5)[3, 100], -1024)
    assert uqbench.prepare("lidc", data_root="small")["fingerprint"] == summary["fingerprint"]
    assert uqbench.prepare("lidc", data_root=data_root, settings={"data.min_readers": 2})["n_cases"] == 2
    assert len(decoded_paths) == 6
    with pytest.raises(uqbench.UqbenchError, match="exists already"):
        uqbench.prepare("lidc", export="small")


@pytest.mark.parametrize(
    ("ratings", "expected_labels"),
    [
        ([2, 3], ("benign", "benign", None)),
        ([3, 3, 5], (None, "malignant", None)),
        ([1, 4, 4], ("malignant", None, "malignant")),
    ],
)
def test_label_rules(ratings, expected_labels):
    assert tuple(assign_label(ratings, rule) for rule in ("median", "mean", "strict")) == expected_labels


def test_locates_slices_by_z_despite_wrong_uids(data_root):
    expected = uqbench.prepare("lidc", data_root=data_root)
    wrong_uid_xml = create_annotation_xml(1, READINGS, lambda patient, z: f"1.2.3.{patient}.4850")
    (get_series_directory(data_root) / "069.xml").write_bytes(wrong_uid_xml)
    assert uqbench.prepare("lidc")["fingerprint"] == expected["fingerprint"]


def test_corrected_annotation_replaces_the_original(data_root):
    (data_root / "z-resubmitted-correction.xml").write_bytes(create_annotation_xml(1, READINGS[:1]))
    assert uqbench.prepare("lidc", data_root=data_root)["n_ambiguous"] == 1


def test_prepared_data_survive_deletion_of_the_root(cli, tmp_path):
    data_root = write_lidc_tree(tmp_path / "scans", range(1, 13))
    cli.json("data", "prepare", "lidc", "--data-root", data_root)
    run = cli.json("run", "--model", "toy", "--data", "lidc", "--folds", 2)
    assert (run["n_cases"], run["data_root"], run["ambiguous"]["n_cases"]) == (24, str(data_root), 12)
    shutil.rmtree(data_root)
    assert cli.json("run", "--model", "toy", "--data", "lidc", "--folds", 2)["run_dir"] == run["run_dir"]


@pytest.mark.parametrize(
    ("file_name", "truncated_size", "message"),
    [
        ("1-2.dcm", None, "series lacks the slice at z = -10 mm"),
        ("1-2.dcm", 300, "It may be 1-2.dcm, which is damaged"),
        ("1-2.dcm", 5000, "1-2.dcm is not a readable slice"),
        ("069.xml", 300, "069.xml is not a valid annotation XML"),
        ("069.xml", None, "1 of 2 CT series have no annotation XML"),
    ],
)
def test_reports_missing_and_truncated_files(cli, data_root, file_name, truncated_size, message):
    path = get_series_directory(data_root) / file_name
    if truncated_size is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:truncated_size])
    assert message in cli.error("data", "prepare", "lidc", "--data-root", data_root)


def test_reports_an_invalid_data_root(cli, tmp_path):
    (tmp_path / "photos").mkdir()
    assert "photos contains neither" in cli.error("data", "prepare", "lidc", "--data-root", "photos")
    assert "absent does not exist" in cli.error("data", "prepare", "lidc", "--data-root", "absent")


def test_missing_data_root_error_offers_the_download(cli):
    message = cli.error("run", "--data", "lidc")
    assert all(fragment in message for fragment in ("--download", "1.4 GB", "CC BY 3.0", "phantom"))


def test_validates_the_crop_table(cli, data_root, tmp_path):
    uqbench.prepare("lidc", data_root=data_root, export="small")
    table_path = tmp_path / "small" / "lidc_crops.csv"
    text = table_path.read_text()
    header, *lines = text.splitlines(True)
    table_path.write_text("".join([header, *lines[::-1]]))
    assert uqbench.prepare("lidc")["fingerprint"] == uqbench.prepare("lidc", data_root="small")["fingerprint"]
    table_path.write_text(text.replace("5;4", "5;9"))
    assert "line 3: ratings is '5;9'" in cli.error("data", "prepare", "lidc", "--data-root", "small")
    table_path.write_text("".join([header, *lines[:-1]]))
    assert "6 crops, but lidc_crops.csv has 5 rows" in cli.error("data", "prepare", "lidc", "--data-root", "small")
