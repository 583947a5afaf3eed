"""Compares the real collection with reference tables that were computed independently of this code."""

import tarfile

import numpy as np
import pytest
from support import SHARED_DATA_DIRECTORY, read_csv, requires_real_data

import uqbench
from uqbench_plugins.baresnet.lidc.annotations import read_annotation, read_annotations
from uqbench_plugins.baresnet.lidc.dataset import assign_label
from uqbench_plugins.baresnet.lidc.nodules import cluster_marks_into_nodules

pytestmark = [pytest.mark.slow, requires_real_data]
LIDC = SHARED_DATA_DIRECTORY / "lidc"


def test_dicom_sample_matches_the_reference():
    summary = uqbench.prepare("lidc", data_root=LIDC / "dicom", export="small")
    assert (summary["classes"], summary["n_ambiguous"]) == ({"benign": 6, "malignant": 4}, 6)
    crops = zip(read_csv("small/lidc_crops.csv"), np.load("small/lidc_crops.npz")["images"], strict=True)
    for (row, image), expected in zip(crops, read_csv(LIDC / "reference/dicom_expected_nodules.csv"), strict=True):
        assert all(row[name] == expected[name] for name in ("nodule_id", "ratings", "centre_row", "centre_col"))
        assert (image[35, 35], image[3:67, 3:67].sum()) == (int(expected["hu"]), int(expected["hu_sum_64x64"]))
        ratings = [int(rating) for rating in row["ratings"].split(";")]
        for rule in ("median", "mean"):
            assert (assign_label(ratings, rule) or "indeterminate") == expected[f"label_{rule}"]


def test_nodules_of_all_annotations_match_the_reference(tmp_path):
    with tarfile.open(LIDC / "xml/lidc-xml-all.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    annotations = read_annotations(tmp_path.rglob("*.xml"))
    assert len(annotations) == 1018
    assert sum(len(annotation.marks) for annotation in annotations.values()) == 6859
    nodules = [nodule for annotation in annotations.values() for nodule in cluster_marks_into_nodules(annotation)]
    actual = {
        (
            nodule.series_uid,
            tuple(sorted(f"{mark.reading_number}:{mark.name}" for mark in nodule.marks)),
            nodule.z,
            nodule.row,
            nodule.column,
        )
        for nodule in nodules
    }
    series_uids = {row["scan"]: row["series_uid"] for row in read_csv(LIDC / "reference/series.csv")}
    expected = {
        (
            series_uids[row["scan"]],
            tuple(sorted(row["marks"].split(";"))),
            round(float(row["centre_z_mm"]), 2),
            int(row["centre_row"]),
            int(row["centre_col"]),
        )
        for row in read_csv(LIDC / "reference/nodules.csv")
    }
    assert len(nodules) == 2650
    assert len(actual & expected) >= 2637


def test_parses_irregular_annotation_files():
    for row in read_csv(LIDC / "reference/xml_awkward.csv"):
        annotation = read_annotation(LIDC / "xml/awkward" / row["file"])
        if row["kind"] == "CXR":
            assert annotation is None
            continue
        assert annotation.reading_count == int(row["n_readings"]), row["file"]
        assert len(annotation.marks) == int(row["n_rated_marks"]), row["file"]
        if "superseded" not in row["quirk"]:
            assert len(cluster_marks_into_nodules(annotation)) == int(row["n_nodules_of_series"]), row["file"]


@pytest.mark.parametrize("root", ["crops", "crops/lidc_crops.npz"])
def test_loads_crops_from_a_directory_or_file(root):
    summary = uqbench.prepare("lidc", data_root=LIDC / root)
    assert summary["classes"] == {"benign": 1124, "malignant": 527}
    assert summary["n_groups"] == 730
    assert summary["n_ambiguous"] == 928
