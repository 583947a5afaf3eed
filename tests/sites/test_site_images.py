"""SOURCE as a run with networks, and SITE as images or as one of its sets."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import make_dicom_bytes, make_texture, save_image

import uqbench
from uqbench import UqbenchError
from uqbench.pipeline.predictor import Predictor
from uqbench.pipeline.stored_folds import StoredFolds
from uqbench.results.output_values import ReadOptions
from uqbench.sites.loading import load_site, load_source

NO_OPTIONS = ReadOptions()
CLASSES = ["benign", "malignant"]


def write_images(directory, first_patient, patient_count, template="{label}/patient{patient}_{view}.png"):
    """Write two images for each patient, whose class is the parity of their number. Return a table of them."""
    rows = []
    for patient in range(first_patient, first_patient + patient_count):
        for view in range(2):
            label = CLASSES[patient % 2]
            name = template.format(label=label, patient=patient, view=view)
            save_image(Path(directory, name), make_texture(2 * patient + view, 32))
            rows.append({"path": name, "patient": f"patient{patient}", "label": label})
    return pd.DataFrame(rows)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A directory with `data`, an external set `leeds`, and a run on them."""
    directory = tmp_path_factory.mktemp("project")
    write_images(directory / "data", 100, 30)
    write_images(directory / "leeds", 200, 6)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("UQBENCH_CACHE", str(directory / "cache"))
        result = uqbench.run(
            "toy",
            "softmax",
            "folder",
            data_root=directory / "data",
            external={"leeds": directory / "leeds"},
            settings={"data.size": 32},
            epochs=1,
            folds=1,
            device="cpu",
            out=directory,
        )
    return directory, Path(result)


@pytest.fixture
def source(project):
    return load_source(project[1], NO_OPTIONS)


@pytest.fixture
def source_without_data(project):
    directory, run_directory = project
    (directory / "data").rename(directory / "moved")
    yield load_source(run_directory, NO_OPTIONS)
    (directory / "moved").rename(directory / "data")


def test_a_stored_set_equals_its_directory_and_needs_no_network(project, source, monkeypatch):
    site = load_site(source, project[0] / "leeds", NO_OPTIONS, device="cpu")
    images = site.load_images(StoredFolds(source.run, "cpu"))
    monkeypatch.setattr(Predictor, "predict", None)
    stored = load_site(source, "leeds", NO_OPTIONS)
    cached = load_site(source, project[0] / "leeds", NO_OPTIONS, device="cpu")

    assert (site.name, site.unit, len(images), site.notes) == ("leeds", "patient", 12, [])
    for other in (stored, cached):
        assert (other.ids.tolist(), other.groups.tolist()) == (site.ids.tolist(), site.groups.tolist())
        assert other.labels.tolist() == [0] * 6 + [1] * 6
        np.testing.assert_allclose(other.prediction.probabilities, site.prediction.probabilities, atol=1e-5)
        np.testing.assert_allclose(other.prediction.features, site.prediction.features, atol=1e-5)


def test_the_images_of_the_validation_cases_reproduce_their_prediction(source):
    stored_folds = StoredFolds(source.run, "cpu")
    prediction = stored_folds.load_predictor(0).predict(source.validation.load_images(stored_folds), with_features=True)
    np.testing.assert_allclose(prediction.features, source.validation.prediction.features, atol=1e-5)


def test_missing_features_are_computed_if_the_data_are_available(project, source, request):
    shutil.copytree(project[1], "old")
    Path("old/contents.json").unlink()
    arrays = dict(np.load("old/fold0/sets/validation.npz"))
    del arrays["features"]
    np.savez("old/fold0/sets/validation.npz", **arrays)
    features = load_source("old", NO_OPTIONS, device="cpu").validation.prediction.features
    np.testing.assert_allclose(features, source.validation.prediction.features, atol=1e-5)
    request.getfixturevalue("source_without_data")
    shutil.rmtree("cache")
    assert load_source("old", NO_OPTIONS).validation.prediction.features is None


@pytest.mark.parametrize(
    ("template", "is_labelled"),
    [
        ("patient{patient}_{view}.png", False),
        ("export/patient{patient}/{view}.png", False),
        ("patient{patient}/{label}/{view}.png", True),
        ("{label}/patient{patient}/{view}.png", True),
    ],
)
def test_a_directory_has_patients_with_or_without_labels(source_without_data, template, is_labelled):
    table = write_images("site", 300, 6, template).sort_values("path")
    site = load_site(source_without_data, "site", NO_OPTIONS)
    assert site.ids.tolist() == table["path"].tolist()
    assert site.group_names.tolist() == table["patient"].tolist()
    assert site.labels.tolist() == [CLASSES.index(label) if is_labelled else -1 for label in table["label"]]
    assert "only ids were compared" in site.notes[0]


def test_a_directory_may_be_labelled_in_part(source_without_data):
    write_images("site", 301, 1)
    write_images("site", 310, 3, "unlabelled/patient{patient}_{view}.png")
    shutil.copy("site/unlabelled/patient310_0.png", "site/unlabelled/patient399_0.png")
    site = load_site(source_without_data, "site", NO_OPTIONS)
    assert site.labels.tolist() == [1] * 2 + [-1] * 7
    assert site.groups.tolist() == [0, 0, 1, 1, 2, 2, 3, 3, 1]
    Path("site/unlabelled").rename("site/cyst")
    with pytest.raises(UqbenchError, match="has the directory 'cyst'"):
        load_site(source_without_data, "site", NO_OPTIONS)


def test_dicom_headers_give_the_patients(source_without_data):
    Path("site").mkdir()
    for index in range(6):
        Path(f"site/{index}.dcm").write_bytes(
            make_dicom_bytes(make_texture(900 + index, 32).astype(np.uint16), PatientID=f"x{index // 3}")
        )
    assert load_site(source_without_data, "site", NO_OPTIONS).group_names.tolist() == ["x0"] * 3 + ["x1"] * 3


def test_a_table_of_paths_may_be_labelled_in_part(source_without_data):
    table = write_images("site", 300, 4, "{patient}{view}.png").rename(columns={"patient": "who"})
    labels = table.pop("label")
    expected_labels = [0, 0, 1, 1, 0, 0, 1, 1]
    for columns, label_column, expected in [
        ({"score": np.linspace(0.1, 0.9, 8)}, None, [-1] * 8),
        ({"label": ""}, None, [-1] * 8),
        ({"pathology": labels.str.upper().where(labels.index < 3)}, None, [0, 0, 1] + [-1] * 5),
        ({"malignant": labels == "malignant"}, None, expected_labels),
        ({"biopsy": expected_labels}, "biopsy", expected_labels),
    ]:
        table.assign(**columns).to_csv("site/cases.csv", index=False)
        options = ReadOptions(label_column=label_column, patient_column="who")
        site = load_site(source_without_data, "site/cases.csv", options)
        assert (site.labels.tolist(), site.groups.tolist()) == (expected, [0, 0, 1, 1, 2, 2, 3, 3])


def test_a_column_of_paths_is_a_site(source_without_data):
    paths = write_images("site", 300, 3)[["path"]]
    site = load_site(source_without_data, "site/" + paths, NO_OPTIONS)
    assert (site.labels.max(), site.groups.max()) == (-1, 2)


def test_the_table_that_predict_writes_is_a_site(project, source):
    uqbench.predict(project[1], project[0] / "leeds", csv="leeds.csv", device="cpu")
    site = load_site(source, "leeds.csv", NO_OPTIONS)
    assert (site.load_images, site.labels.max(), site.groups.max()) == (None, -1, 5)
    expected = load_site(source, "leeds", NO_OPTIONS).prediction.probabilities
    np.testing.assert_allclose(site.prediction.probabilities, expected, atol=1e-5)


def test_training_images_are_excluded_or_refused(project, source):
    with pytest.raises(UqbenchError, match="overlaps the source"):
        load_site(source, project[0] / "data", NO_OPTIONS, settings={"sets.shared_ids": "different"})
    write_images("site", 300, 8)
    shutil.copy(project[0] / "data" / source.validation.ids[0], "site/benign/patient300_2.png")
    site = load_site(source, "site", NO_OPTIONS)
    assert sorted(set(site.group_names)) == [f"patient{number}" for number in range(301, 308)]
    assert "3 of the site's 17 cases were left out" in site.notes[0]


def test_without_the_data_ids_show_the_overlap(project, source_without_data):
    with pytest.raises(UqbenchError, match=r"overlaps the source.*sets\.shared_ids=different"):
        load_site(source_without_data, project[0] / "moved", NO_OPTIONS)
    site = load_site(source_without_data, project[0] / "moved", NO_OPTIONS, settings={"sets.shared_ids": "same"})
    assert site.ids.tolist() == source_without_data.run.cases.ids
    with pytest.raises(UqbenchError, match="--data-root"):
        source_without_data.validation.load_images(None)


def test_a_stored_external_set_reads_its_images_again_unless_they_changed(project, source):
    stored = load_site(source, "leeds", NO_OPTIONS)
    stored_folds = StoredFolds(source.run, "cpu")
    prediction = stored_folds.load_predictor(0).predict(stored.load_images(stored_folds), with_features=True)
    np.testing.assert_allclose(prediction.features, stored.prediction.features, atol=1e-5)
    added_path = project[0] / "leeds" / "benign" / "patient200_2.png"
    save_image(added_path, make_texture(0, 32))
    try:
        with pytest.raises(UqbenchError, match="moved or changed"):
            stored.load_images(stored_folds)
    finally:
        added_path.unlink()


def test_an_unknown_site_lists_the_sets(source):
    with pytest.raises(UqbenchError, match="whose sets are leeds, test"):
        load_site(source, "york", NO_OPTIONS)
