"""SOURCE and SITE as tables of outputs."""

import numpy as np
import pandas as pd
import pytest
import scipy
from support import SHARED_DATA_DIRECTORY, requires_real_data

import uqbench
from uqbench import UqbenchError
from uqbench.results.output_values import ReadOptions
from uqbench.sites.loading import load_site, load_source, read_outputs

NO_OPTIONS = ReadOptions()
NAMES = np.array(["benign", "malignant", "normal"])
DIFFERENT_IDS = {"sets.shared_ids": "different"}


def draw_outputs(seed, class_count=2, row_count=120):
    """Return patients with two rows each, labels, and logits that predict them."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(row_count) % class_count
    logits = rng.normal(size=(row_count, class_count)) + 2 * np.eye(class_count)[labels]
    return [f"h{seed}-{index // 2:03}" for index in range(row_count)], labels, logits


def write_table(name, columns):
    pd.DataFrame(columns).to_csv(name, index=False)
    return name


def write_source(class_count=2, **columns):
    patients, labels, logits = draw_outputs(0, class_count)
    outputs = {f"logit{index}": logits[:, index] for index in range(class_count)}
    return write_table("source.csv", {"patient": patients, "label": NAMES[labels], **outputs, **columns})


@pytest.mark.parametrize("label_form", ["names", "upper", "numbers", "truth", "absent", "blank", "some", "one class"])
@pytest.mark.parametrize("output_form", ["logits", "reversed", "named", "positive", "negative"])
def test_a_site_is_read_in_the_classes_of_the_source(label_form, output_form):
    source = load_source(write_source(), NO_OPTIONS)
    patients, labels, logits = draw_outputs(1)
    probabilities = scipy.special.softmax(logits, axis=1)
    known_mask = {
        "absent": labels < 0,
        "blank": labels < 0,
        "some": np.arange(120) < 3,
        "one class": labels == 0,
    }.get(label_form, labels >= 0)
    cells = {"upper": np.strings.upper(NAMES[labels]), "numbers": labels, "truth": labels == 1}.get(
        label_form, NAMES[labels]
    )
    columns = {
        "logits": {"logit0": logits[:, 0], "logit1": logits[:, 1]},
        "reversed": {"prob_1": probabilities[:, 1], "prob_0": probabilities[:, 0]},
        "named": {"p_Malignant": probabilities[:, 1], "p_Benign": probabilities[:, 0]},
        "positive": {"score": probabilities[:, 1]},
        "negative": {"p_benign": probabilities[:, 0]},
    }[output_form] | {"patient": patients}
    if label_form != "absent":
        columns["label"] = np.where(known_mask, cells.astype(str), "")

    site = load_site(source, write_table("site.csv", columns), NO_OPTIONS)

    assert list(source.traits.classes) == ["benign", "malignant"]
    np.testing.assert_allclose(site.prediction.probabilities, probabilities, atol=1e-9)
    assert site.labels.tolist() == np.where(known_mask, labels, -1).tolist()
    assert site.groups.tolist() == [index // 2 for index in range(120)]
    assert (site.name, site.unit) == ("site", "patient")


def test_numbered_outputs_keep_their_order_if_the_positive_class_is_first():
    def write_cancer_table(name, seed, **changes):
        patients, labels, logits = draw_outputs(seed)
        columns = {"patient": patients, "label": np.array(["abnormal", "normal"])[labels]}
        return write_table(name, columns | {"logit1": logits[:, 1], "logit0": logits[:, 0]} | changes)

    source = load_source(write_cancer_table("source.csv", 0), NO_OPTIONS)
    site = load_site(source, write_cancer_table("site.csv", 1, label=""), NO_OPTIONS)
    assert (list(source.traits.classes), source.traits.positive) == (["abnormal", "normal"], "abnormal")
    np.testing.assert_allclose(site.prediction.probabilities, scipy.special.softmax(draw_outputs(1)[2], axis=1))

    flipped_labels = np.array(["normal", "abnormal"])[draw_outputs(1)[1]]
    with pytest.raises(UqbenchError, match="do not fit the labels"):
        load_site(source, write_cancer_table("site.csv", 1, label=flipped_labels), NO_OPTIONS)


def test_a_column_with_a_few_class_names_holds_the_labels():
    source = load_source(write_source(), NO_OPTIONS)
    frame = pd.DataFrame(draw_outputs(1)[2]).add_prefix("logit")
    frame = frame.assign(pathology=["Malignant", "benign"] + [""] * 118, implant=np.arange(120) % 3 == 0)
    assert load_site(source, frame, NO_OPTIONS).labels.tolist() == [1, 0] + [-1] * 118


@pytest.mark.usefixtures("few_resamples")
def test_score_reads_normal_as_a_class_beside_numbered_logits():
    assert uqbench.score(write_source(3)).record["data"]["classes"] == dict.fromkeys(NAMES.tolist(), 40)


def test_a_site_may_lack_a_class_but_not_add_one():
    source = load_source(write_source(3), NO_OPTIONS)
    _, labels, logits = draw_outputs(1, 3)
    frame = pd.DataFrame(logits).add_prefix("logit").assign(label=NAMES[labels])
    assert load_site(source, frame[labels != 1], NO_OPTIONS).labels.tolist() == labels[labels != 1].tolist()
    with pytest.raises(UqbenchError, match="cyst"):
        load_site(source, frame.replace("normal", "cyst"), NO_OPTIONS)
    with pytest.raises(UqbenchError, match="the model"):
        load_site(source, frame[["logit0", "logit1"]], NO_OPTIONS)


@pytest.mark.parametrize(
    ("columns", "classes"),
    [
        (["score"], ["0", "1"]),
        (["prob_0", "prob_1"], ["0", "1"]),
        (["p_benign", "p_malignant"], ["benign", "malignant"]),
        (["benign", "malignant"], ["benign", "malignant"]),
    ],
)
def test_a_source_needs_no_labels(columns, classes):
    probabilities = scipy.special.softmax(draw_outputs(0)[2], axis=1)
    source = load_source(pd.DataFrame(probabilities[:, -len(columns) :], columns=columns), NO_OPTIONS)
    assert (list(source.traits.classes), source.validation.unit) == (classes, "row")
    assert (source.validation.labels == -1).all()
    np.testing.assert_allclose(source.validation.prediction.probabilities, probabilities)

    _, labels, logits = draw_outputs(1)
    frame = pd.DataFrame({"label": NAMES[labels], "score": scipy.special.softmax(logits, axis=1)[:, 1]})
    assert load_site(source, frame, NO_OPTIONS).labels.tolist() == labels.tolist()


def test_different_columns_of_outputs_are_ambiguous_without_labels():
    frame = pd.DataFrame(np.random.default_rng(0).random((50, 2)), columns=["score", "probability"])
    with pytest.raises(UqbenchError, match="--probability-column"):
        load_source(frame, NO_OPTIONS)


def test_an_option_may_name_a_column_of_only_one_table():
    patients, labels, logits = draw_outputs(1)
    site_columns = {"who": patients, "biopsy": NAMES[labels], "logit0": logits[:, 0], "logit1": logits[:, 1]}
    labelled = write_table("labelled.csv", site_columns)
    options = ReadOptions(label_column="biopsy", patient_column="who")
    site = load_site(load_source(write_source(), options), labelled, options)
    assert site.labels.tolist() == labels.tolist()
    assert site.groups.max() == 59

    unlabelled = pd.DataFrame(draw_outputs(2)[2]).add_prefix("logit")
    assert (load_site(load_source(labelled, options), unlabelled, options).labels == -1).all()
    misspelled = ReadOptions(label_column="biopsie")
    with pytest.raises(UqbenchError, match="biopsie"):
        load_site(load_source(write_source(), misspelled), labelled, misspelled)


@pytest.mark.parametrize(("splits", "expected"), [(["train", "val", "test"], 1), (["train", "train", "test"], 2)])
def test_the_source_is_its_validation_rows_or_else_its_test_rows(splits, expected):
    source = load_source(write_source(split=np.repeat(splits, 40)), NO_OPTIONS)
    patients, _, logits = draw_outputs(0)
    assert source.validation.group_names.tolist() == patients[40 * expected : 40 * expected + 40]

    site_patients, _, logits = draw_outputs(1)
    frame = pd.DataFrame(logits).add_prefix("logit").assign(patient=[patients[0].upper(), *site_patients[1:]])
    site = load_site(source, frame, NO_OPTIONS)
    assert site.group_names.tolist() == site_patients[1:]
    assert "1 of the site's 120 cases were left out" in site.notes[0]


def test_the_folds_of_a_table_are_pooled():
    path = write_source(fold=np.repeat([1, 2, 3], 40))
    assert load_source(path, NO_OPTIONS).validation.group_names.tolist() == draw_outputs(0)[0]
    with pytest.raises(UqbenchError, match="only a run with networks has folds"):
        load_source(path, NO_OPTIONS, fold=1)


@pytest.mark.parametrize("column", ["patient", "id"])
def test_two_hospitals_that_count_from_one_have_a_setting(column):
    frames = [pd.DataFrame(draw_outputs(seed)[2]).add_prefix("logit").assign(**{column: range(120)}) for seed in (0, 1)]
    source = load_source(frames[0], NO_OPTIONS)
    with pytest.raises(UqbenchError, match=r"--set sets\.shared_ids=different"):
        load_site(source, frames[1], NO_OPTIONS)
    assert len(load_site(source, frames[1], NO_OPTIONS, settings=DIFFERENT_IDS).ids) == 120


def test_the_rows_of_the_source_are_no_site():
    path = write_source()
    source = load_source(path, NO_OPTIONS)
    with pytest.raises(UqbenchError, match="the same table"):
        load_site(source, path, NO_OPTIONS, settings=DIFFERENT_IDS)
    copied_rows = pd.read_csv(path, dtype=str).drop(columns=["patient", "label"])
    with pytest.raises(UqbenchError, match="60 of its 60 cases have the outputs"):
        load_site(source, copied_rows[::-2], NO_OPTIONS, settings=DIFFERENT_IDS)
    new_rows = pd.DataFrame(draw_outputs(1)[2]).add_prefix("logit")
    site = load_site(source, pd.concat([copied_rows[:15], new_rows]), NO_OPTIONS)
    np.testing.assert_allclose(site.prediction.probabilities, scipy.special.softmax(new_rows.to_numpy(), axis=1))


@pytest.mark.parametrize("labelled_names", [[], ["Mass"], ["Edema", "Mass"]])
def test_findings_may_be_labelled_in_part(labelled_names):
    def make_frame(seed, names):
        rng = np.random.default_rng(seed)
        columns = {f"p_{name}": rng.random(60) for name in ["Mass", "Edema"][:: 1 - 2 * seed]}
        return pd.DataFrame(columns | {f"label_{name}": rng.integers(2, size=60) for name in names})

    source = load_source(make_frame(0, labelled_names and ["Mass", "Edema"]), NO_OPTIONS)
    frame = make_frame(1, labelled_names)
    site = load_site(source, frame, NO_OPTIONS)
    assert (source.traits.findings, list(source.traits.classes)) == (True, ["Mass", "Edema"])
    np.testing.assert_allclose(site.prediction.probabilities[..., 1], frame[["p_Mass", "p_Edema"]])
    assert site.labels.tolist() == frame.reindex(columns=["label_Mass", "label_Edema"]).fillna(-1).to_numpy().tolist()


@pytest.mark.parametrize("sample_shape", [(), (5,)])
def test_an_npz_needs_no_labels(sample_shape):
    source = load_source(write_source(3), NO_OPTIONS)
    logits = np.random.default_rng(0).normal(size=(*sample_shape, 40, 3))
    np.savez("site.npz", logits=logits, patients=np.arange(40) // 2)
    site = load_site(source, "site.npz", NO_OPTIONS)
    expected = scipy.special.softmax(logits, axis=-1).reshape(-1, 40, 3).mean(0)
    np.testing.assert_allclose(site.prediction.probabilities, expected, atol=1e-6)
    assert (site.groups.max(), site.labels.max()) == (19, -1)


def test_a_custom_uncertainty_is_needed_at_the_site():
    source = load_source(write_source(uncertainty=np.linspace(0, 1, 120)), NO_OPTIONS)
    frame = pd.DataFrame(draw_outputs(1)[2]).add_prefix("logit")
    with pytest.raises(UqbenchError, match="no column named uncertainty"):
        load_site(source, frame, NO_OPTIONS)
    site = load_site(source, frame.assign(uncertainty=np.arange(120) / 7), NO_OPTIONS)
    np.testing.assert_allclose(site.prediction.score(source.uncertainty), np.arange(120) / 7)


def test_read_outputs_keeps_every_row_in_file_order():
    source = load_source(write_source(), NO_OPTIONS)
    frame = pd.DataFrame({"id": ["c", "a", "b"], "score": [0.9, 0.0, 0.4], "split": ["train", "test", "val"]})
    cases = read_outputs(frame, source)
    assert cases.ids.tolist() == ["c", "a", "b"]
    np.testing.assert_allclose(cases.prediction.probabilities[:, 1], frame["score"], atol=1e-7)
    assert np.isfinite(cases.prediction.log_probabilities).all()


@pytest.mark.usefixtures("few_resamples")
def test_a_run_that_score_kept_is_a_source():
    path = write_source()
    source = load_source(uqbench.score(path, positive="benign", keep=True), NO_OPTIONS)
    assert (source.run, source.traits.positive, source.validation.groups.max()) == (None, "benign", 59)
    expected = load_source(path, NO_OPTIONS).validation.prediction.probabilities
    np.testing.assert_allclose(source.validation.prediction.probabilities, expected)


def test_images_need_a_network(tmp_path):
    with pytest.raises(UqbenchError, match="no network"):
        load_site(load_source(write_source(), NO_OPTIONS), tmp_path, NO_OPTIONS)


@requires_real_data
def test_the_mammography_outputs_load_without_options():
    directory = SHARED_DATA_DIRECTORY / "mammography-outputs"
    source = load_source(directory / "A.csv", NO_OPTIONS)
    for name, cases in [("A", source.validation), ("B", load_site(source, directory / "B.csv", NO_OPTIONS))]:
        frame = pd.read_csv(directory / f"{name}.csv").sort_values("id", kind="stable")
        assert cases.labels.tolist() == frame["malignant"].astype(int).tolist()
        assert cases.groups.tolist() == pd.factorize(frame["id"])[0].tolist()
        np.testing.assert_allclose(cases.prediction.probabilities[:, 1], frame["pred1"], atol=1e-6)
