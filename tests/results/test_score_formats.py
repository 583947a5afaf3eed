"""`score` on tables and arrays as other tools save them. The expected metrics come from scikit-learn."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit, softmax
from sklearn.metrics import accuracy_score, log_loss, recall_score, roc_auc_score
from support import SHARED_DATA_DIRECTORY, requires_real_data

import uqbench
from uqbench.results import case_table
from uqbench.results.output_values import ReadOptions
from uqbench.results.prediction_files import open_predictions

pytestmark = pytest.mark.slow

ROW_COUNT = 120
RNG = np.random.default_rng(0)
# A suffix of 2 or 3 is the number of classes.
LOGITS = 3 * RNG.normal(size=(ROW_COUNT, 3))
PROBS_3 = softmax(LOGITS, axis=1)
LABELS_3 = (LOGITS + RNG.gumbel(size=LOGITS.shape)).argmax(1)
CLASSES_3 = np.array(["basal cell", "melanoma", "nevus"])
PROBS_2 = softmax(LOGITS[:, :2], axis=1)
RISK = PROBS_2[:, 1]
LABELS_2 = (RNG.random(ROW_COUNT) < RISK).astype(int)
CLASSES_2 = np.array(["benign", "malignant"])
LABEL_NAMES = CLASSES_2[LABELS_2]
DECISIONS = PROBS_2.argmax(1)
INDEX = np.arange(ROW_COUNT)
SPLITS = np.repeat(["train", "val", "test"], ROW_COUNT // 3)
IMAGE_IDS = [f"ISIC_{index:07}" for index in INDEX]


def make_columns(template, values, names=None):
    """Return each column of `values` under `template`, formatted with one of `names` or with its index."""
    return {template.format(name): column for name, column in zip(names or range(99), values.T, strict=False)}


def read_cases(path, **options):
    """Read as `score` does, without its bootstrap."""
    return open_predictions(Path(path), ReadOptions(**options))[0].read_cases()


def write_csv(columns, **arguments):
    pd.DataFrame(columns).to_csv("p.csv", **{"index": False} | arguments)
    return "p.csv"


def write_npz(*positional, **arrays):
    np.savez("p.npz", *positional, **arrays)
    return "p.npz"


def assert_same_predictions(cases, labels, probabilities):
    rows = cases.rows
    assert log_loss(rows.labels, rows.probabilities, labels=range(rows.classes)) == pytest.approx(
        log_loss(labels, probabilities, labels=range(probabilities.shape[1])), abs=1e-5
    )
    assert accuracy_score(rows.labels, rows.predicted) == accuracy_score(labels, probabilities.argmax(1))


BINARY_TABLES = {
    "sklearn": {"y_true": LABELS_2, "y_pred": DECISIONS, "y_score": RISK},
    "sklearn y_test": {"y_test": LABELS_2, "y_pred_proba": RISK},
    "y_pred": {"label": LABEL_NAMES, "y_pred": RISK},
    "yhat": {"y": LABELS_2.astype(float), "yhat": RISK},
    "booleans": {"target": LABELS_2 == 1, "Probability": RISK},
    "1 and 2": {"label": LABELS_2 + 1, "score": RISK},
    "1 and 2 with prob_2": {"label": LABELS_2 + 1, "prob_2": RISK},
    "1 and 2 with prob_1": {"label": LABELS_2 + 1, "prob_1": RISK},
    "-1 and 1": {"label": 2 * LABELS_2 - 1, "prob": RISK},
    "-1 and 1 with indices": {"label": 2 * LABELS_2 - 1} | make_columns("p_{}", PROBS_2),
    "2 and 4": {"class": 2 * LABELS_2 + 2} | make_columns("proba_{}", PROBS_2),
    "cat and dog": {"label": np.array(["cat", "dog"])[LABELS_2], "prob": RISK},
    "prefix": {"label": LABEL_NAMES} | make_columns("prob_{}", PROBS_2, list(CLASSES_2)),
    "suffix": {"label": LABEL_NAMES, "malignant_prob": RISK, "benign_prob": 1 - RISK},
    "parentheses": {"Ground truth": LABEL_NAMES} | make_columns("P({})", PROBS_2, list(CLASSES_2)),
    "camel case": {"trueLabel": LABEL_NAMES, "probBenign": 1 - RISK, "probMalignant": RISK},
    "negative class alone": {"label": LABEL_NAMES, "prob_benign": 1 - RISK},
    "negative class with indices": {"label": LABELS_2, "prob_benign": 1 - RISK},
    "named column with indices": {"label": LABELS_2, "p_cancer": RISK},
    "names with indices": {"label": LABELS_2, "p_malignant": RISK, "p_benign": 1 - RISK},
    "names with a marker word": {"label": np.array(["low risk", "high risk"])[LABELS_2]}
    | make_columns("prob_{}_risk", PROBS_2, ["low", "high"]),
    "indices with names": {"label": LABEL_NAMES} | make_columns("logit_{}", LOGITS[:, :2]),
    "one logit": {"label": LABELS_2, "logit": logit(RISK)},
    "logit that is a probability": {"label": LABELS_2, "logit": RISK},
    "log-probability": {"label": LABELS_2, "log_prob": np.log(RISK)},
    "percentage": {"label": LABELS_2, "Probability (%)": 100 * RISK},
    "logits and probability": {"label": LABELS_2, "prob": RISK} | make_columns("logit{}", LOGITS[:, :2]),
    "statistics": {
        "label": LABELS_2,
        "prob_mean": RISK,
        "prob_std": RISK * (1 - RISK),
        "loss": RISK / 2,
        "pred": DECISIONS,
    },
    "kaggle oof": {"image_name": IMAGE_IDS, "target": LABELS_2, "pred": RISK, "kfold": INDEX % 5},
    "kaggle merged": {
        "id": IMAGE_IDS,
        "cancer": LABELS_2,
        "prediction": RISK,
        "laterality": np.resize(["L", "R"], ROW_COUNT),
    },
    "subtypes": {"diagnosis": np.resize(list("abcde"), ROW_COUNT), "target": LABELS_2, "oof": RISK},
    "confidence": {"label": LABEL_NAMES, "prediction": CLASSES_2[DECISIONS], "confidence": PROBS_2.max(1)},
    "pycaret 3": {"target": LABELS_2, "prediction_label": DECISIONS, "prediction_score": PROBS_2.max(1)},
    "decisions named label": {"label": DECISIONS, "true_label": LABELS_2, "prob": RISK},
    "decisions show the class": {"label": LABEL_NAMES, "pred": CLASSES_2[DECISIONS], "prob": 1 - RISK},
    "h2o": {"predict": CLASSES_2[DECISIONS], "p0": 1 - RISK, "p1": RISK, "outcome": LABEL_NAMES},
    "caret": {
        "pred": CLASSES_2[DECISIONS],
        "obs": LABEL_NAMES,
        "benign": 1 - RISK,
        "malignant": RISK,
        "rowIndex": INDEX + 1,
    }
    | {"Resample": [f"Fold{index % 3 + 1}" for index in INDEX]},
    "tidymodels": {
        ".pred_class": CLASSES_2[DECISIONS],
        "id": [f"Fold{index % 3 + 1}" for index in INDEX],
        ".row": INDEX,
    }
    | make_columns(".pred_{}", PROBS_2, list(CLASSES_2))
    | {"status": LABEL_NAMES, ".config": "Preprocessor1_Model1"},
    "mlr3": {"row_ids": INDEX, "truth": LABEL_NAMES, "response": CLASSES_2[DECISIONS]}
    | make_columns("prob.{}", PROBS_2, list(CLASSES_2)),
    "tensors": {"label": [f"tensor({y})" for y in LABELS_2], "prob": [f"tensor({p}, device='cuda:0')" for p in RISK]},
    "numpy scalars": {"label": LABELS_2, "prob": list(map(repr, RISK))},
}
MULTICLASS_TABLES = {
    "predict_proba": make_columns("{}", PROBS_3) | {"y_true": LABELS_3},
    "classes_": make_columns("{}", PROBS_3, list(CLASSES_3)) | {"label": CLASSES_3[LABELS_3], "age": INDEX / 1000},
    "R names": make_columns("{}", PROBS_3, ["basal.cell", "melanoma", "nevus"]) | {"obs": CLASSES_3[LABELS_3]},
    "R matrix": make_columns("V{}", PROBS_3, [1, 2, 3]) | {"label": LABELS_3},
    "from 1": make_columns("prob_class_{}", PROBS_3) | {"label": LABELS_3 + 1, "pred_class": PROBS_3.argmax(1)},
    "percentages": make_columns("p_{}", 100 * PROBS_3) | {"label": LABELS_3},
    "log-probabilities": make_columns("p_{}", np.log(PROBS_3)) | {"label": LABELS_3},
    "probabilities named logits": make_columns("logits_{}", PROBS_3) | {"label": LABELS_3},
    "indices with names": make_columns("score_{}", PROBS_3)
    | {"label": CLASSES_3[LABELS_3], "confidence": PROBS_3.max(1)},
    "one-hot": make_columns("label_{}", np.eye(3, dtype=int)[LABELS_3]) | make_columns("p_{}", PROBS_3),
    "kaggle one-hot": make_columns("{}", np.eye(3)[LABELS_3], list(CLASSES_3))
    | make_columns("pred_{}", PROBS_3, list(CLASSES_3)),
    "lists": {"label": LABELS_3, "probs": list(map(str, PROBS_3.tolist()))},
    "arrays": {"label": list(map(str, np.eye(3)[LABELS_3])), "logits": list(map(str, LOGITS))},
}
SAMPLES = np.stack([PROBS_3 + 0.01 * sign * PROBS_3.min(1, keepdims=True) * [1, -1, 0] for sign in (-1, 1, 0, 0)])
MULTICLASS_ARRAYS = {
    "conformal tutorial": {"smx": PROBS_3, "labels": LABELS_3},
    "netcal": {"predictions": PROBS_3, "ground_truth": LABELS_3},
    "mapie": {
        "y_pred": PROBS_3.argmax(1),
        "y_pred_proba": PROBS_3,
        "y_test": LABELS_3,
        "y_ps": (PROBS_3 > 0.1)[..., None],
    },
    "logits and probabilities": {"logits": LOGITS, "probs": PROBS_3.astype(np.float32), "targets": LABELS_3[:, None]},
    "one-hot logits": {"logits": LOGITS, "labels": np.eye(3, dtype=bool)[LABELS_3], "class_names": CLASSES_3},
    "from 1": {"probs": PROBS_3, "labels": LABELS_3 + 1.0},
    "from 1 with names": {"probs": PROBS_3, "labels": LABELS_3 + 1, "classes": CLASSES_3},
    "names": {"probs": PROBS_3, "labels": CLASSES_3[LABELS_3]},
    "log-probabilities": {"outputs": np.log(PROBS_3), "labels": LABELS_3},
    "percentages": {"scores": 100 * PROBS_3, "labels": LABELS_3},
    "transposed": {"probs": PROBS_3.T, "labels": LABELS_3},
    "transposed logits": {"logits": LOGITS.T, "labels": LABELS_3},
    "samples last": {"samples": SAMPLES.transpose(1, 2, 0), "labels": LABELS_3},
    "samples of logits last": {"logits": np.stack([LOGITS] * 5, axis=-1), "labels": LABELS_3},
    "positional": {"arr_0": LABELS_3, "arr_1": PROBS_3},
    "splits": {"val_logits": -LOGITS[:50], "val_labels": LABELS_3[:50], "test_logits": LOGITS, "test_labels": LABELS_3},
}
BINARY_ARRAYS = {
    "vector": {"y_true": LABELS_2, "y_prob": RISK, "y_pred": DECISIONS},
    "column": {"labels": LABELS_2[:, None], "logits": logit(RISK)[:, None]},
    "samples of one probability": {"labels": LABELS_2, "samples": np.stack([RISK] * 5)},
    "samples of one logit": {"labels": LABELS_2, "logits": np.stack([logit(RISK)] * 5)},
    "confidences": {"labels": LABELS_2, "predictions": DECISIONS, "confidences": PROBS_2.max(1)},
    "vector with names": {"labels": LABELS_2, "probs": RISK, "classes": ["zebra", "ant"]},
}


@pytest.mark.parametrize("name", BINARY_TABLES)
def test_binary_tables(name):
    cases = read_cases(write_csv(BINARY_TABLES[name]))
    assert_same_predictions(cases, LABELS_2, PROBS_2)
    assert not cases.has_patient_column


@pytest.mark.parametrize("name", MULTICLASS_TABLES)
def test_multiclass_tables(name):
    assert_same_predictions(read_cases(write_csv(MULTICLASS_TABLES[name])), LABELS_3, PROBS_3)


@pytest.mark.parametrize("name", MULTICLASS_ARRAYS)
def test_multiclass_arrays(name):
    assert_same_predictions(read_cases(write_npz(**MULTICLASS_ARRAYS[name])), LABELS_3, PROBS_3)


@pytest.mark.parametrize("name", BINARY_ARRAYS)
def test_binary_arrays(name):
    assert_same_predictions(read_cases(write_npz(**BINARY_ARRAYS[name])), LABELS_2, PROBS_2)


@pytest.mark.parametrize("seed", range(40))
def test_random_format_combinations(seed):
    rng = np.random.default_rng(seed)
    scales = {
        "prob": PROBS_3,
        "score": 100 * PROBS_3,
        "logit": LOGITS,
        "logits": PROBS_3,
        "pred": np.log(PROBS_3),
        "p": PROBS_3,
    }
    word = rng.choice(list(scales))
    template = rng.choice(["{word}_{{}}", "{{}}_{word}", "{word}.{{}}", "{word} ({{}})"]).format(word=word)
    names = [list(CLASSES_3), [0, 1, 2], [1, 2, 3]][rng.integers(3)]
    labels = [CLASSES_3[LABELS_3], LABELS_3, LABELS_3 + 1, LABELS_3.astype(float)][rng.integers(4)]
    frame = pd.DataFrame(make_columns(template, scales[word], names))
    frame[rng.choice(["label", "y_true", "Target", "truth"])] = pd.Series(labels, dtype=object).mask(INDEX < 3)
    frame = frame.sample(frac=1, axis=1, random_state=rng).sample(frac=1, random_state=rng)
    arguments = [
        {"index": True},
        {"index": True, "index_label": False, "sep": " ", "quoting": csv.QUOTE_NONNUMERIC, "na_rep": "NA"},
        {"index": True, "index_label": False, "sep": "\t", "na_rep": "NA"},
        {"sep": ";", "decimal": ","},
    ][rng.integers(4)]
    cases = read_cases(write_csv(frame, **arguments))
    assert_same_predictions(cases, LABELS_3[3:], PROBS_3[3:])
    assert cases.notes[0] == "3 rows were left out for a missing label."


@pytest.mark.parametrize("delimiter", [" ", ","])
def test_savetxt(delimiter):
    np.savetxt(
        "p.txt", np.c_[LABELS_3, PROBS_3], delimiter=delimiter, header=delimiter.join(["label", "p0", "p1", "p2"])
    )
    assert_same_predictions(read_cases("p.txt"), LABELS_3, PROBS_3)


@pytest.mark.parametrize("names", [["1", "2"], ["01", "1"], ["NA", "none"], ["a", "A"], ["value", "id"]])
def test_stored_table_keeps_class_names(names):
    columns = {"id": IMAGE_IDS, "group": INDEX, "label": np.array(names)[LABELS_2]} | make_columns(
        "p_{}", PROBS_2, names
    )
    cases = case_table.read_case_table(Path(write_csv(columns)), **case_table.RUN_TABLE_OPTIONS)
    assert (cases.classes, cases.rows.labels.tolist()) == (names, LABELS_2.tolist())


def test_findings_with_non_native_names():
    labels = np.c_[LABELS_2, LABELS_3 > 0].astype(int)
    risks = np.c_[RISK, 1 - PROBS_3[:, 0]]
    names = ["Edema", "Pleural Effusion"]
    for template, values in (("{}_pred", risks), ("logit_{}", logit(risks))):
        rows = read_cases(write_csv(make_columns("{}", labels, names) | make_columns(template, values, names))).rows
        assert (rows.findings, rows.labels.tolist()) == (tuple(names), labels.tolist())
        assert rows.probabilities[..., 1] == pytest.approx(risks)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"label": LABELS_2, "prob": RISK, "score": RISK**2}, "may be in: prob, score.*--probability-column prob"),
        ({"label": LABELS_2, "resnet": RISK, "vit": RISK**2}, "may be in: resnet, vit.*--probability-column resnet"),
        ({"label": LABELS_2, "prob": RISK} | make_columns("logit_{}", 2 * LOGITS[:, :2]), "prob, logit_0 and logit_1"),
        ({"label": LABELS_2, "prob": RISK, "id": INDEX // 2, "model": INDEX % 2}, "Keep the rows of one model"),
        ({"label": LABELS_2, "prob": RISK, "id": INDEX // 40}, "patient may be in: id.*--patient-column none"),
        ({"label": LABELS_2, "logit_0": LOGITS[:, 0], "logit_1": "n/a"}, "line 2: logit_1 is 'n/a'"),
        ({"label": LABELS_2, "p_true": PROBS_2[INDEX, LABELS_2]}, "probability of the true label"),
        ({"label": LABELS_2, "prob_0": RISK}, "higher for '1'.*--positive 1"),
        (
            {"label": LABELS_2} | make_columns("logit_{}", logit(RISK)[:, None] + LOGITS / 10),
            "no label belongs to logit_2",
        ),
        ({"label": LABELS_2, "y_pred": DECISIONS}, "predicted classes are not enough"),
        ({"id": IMAGE_IDS, "target": RISK}, "no column of labels"),
        ({"smoker": INDEX % 2, "prob": RISK}, "label may be in: smoker.*--label-column"),
        ({"flag": DECISIONS, "prob": RISK}, "label may be in: flag"),
        ({"label": LABEL_NAMES, "prob": 1 - RISK}, "higher for 'benign'.*--positive benign"),
        ({"label": LABEL_NAMES, "confidence": PROBS_2.max(1)}, "confidence in the predicted class"),
        ({"label": LABELS_3, "confidence": PROBS_3.max(1)}, "one of two classes, and label has 3"),
        ({"label": LABELS_2, "score": logit(RISK)}, "not probabilities.*--logits"),
        (
            {"label": CLASSES_3[LABELS_3]} | make_columns("prob_{}", PROBS_3[:, [2, 0, 1]]),
            "do not show which of the labels",
        ),
        (
            {"label": LABELS_3 % 2 + 1}
            | make_columns("p_{}", np.c_[PROBS_3[:, 0] + PROBS_3[:, 2], PROBS_3[:, 1], 0 * LABELS_2]),
            "count from 1",
        ),
        ({"label": LABELS_2, "prob": np.where(INDEX == 4, np.nan, RISK)}, "line 6: prob is empty"),
        ({"label": LABELS_2, "prob": np.where(INDEX == 4, 55, RISK)}, "line 6: 55 are not probabilities"),
        (
            {"label": LABELS_2, "prob": RISK, "id": [f"{index % 119}.png" for index in INDEX]},
            "lines 2 and 121 have the same",
        ),
    ],
)
def test_rejects_ambiguous_or_invalid_tables(columns, message):
    with pytest.raises(uqbench.UqbenchError, match=rf"p\.csv.*{message}"):
        read_cases(write_csv(columns))


def test_probability_column_refers_to_positive_class(cli):
    path = write_csv({"label": LABEL_NAMES, "resnet": RISK, "vit": 1 - RISK**2})
    for flags, risks in ((["resnet"], RISK), (["vit", "--positive", "benign"], RISK**2)):
        metrics = cli.json("score", path, "--probability-column", *flags)["metrics"]
        assert metrics["nll"]["value"] == pytest.approx(log_loss(LABELS_2, risks))
    assert metrics["sensitivity"]["value"] == pytest.approx(recall_score(LABELS_2, RISK**2 > 0.5, pos_label=0))


def test_probability_column_selects_column_group():
    path = write_csv(
        {"label": LABELS_3} | make_columns("a_prob_{}", PROBS_3[::-1]) | make_columns("b_prob_{}", PROBS_3)
    )
    assert_same_predictions(read_cases(path, probability_column="b_prob_2"), LABELS_3, PROBS_3)


@pytest.mark.parametrize("names", [["benign", "malignant"], ["glioma", "meningioma"], ["normal", "cancer"]])
def test_ties_do_not_depend_on_column_order(names):
    risks = np.where((INDEX < 30) & (LABELS_2 == 0), 0.5, RISK)
    frame = pd.DataFrame({"label": np.array(names)[LABELS_2]} | make_columns("p_{}", np.c_[1 - risks, risks], names))
    for indices in ([0, 1], [0, 2], [0, 2, 1]):
        accuracy = uqbench.score(frame.iloc[:, indices]).metrics["accuracy"]["value"]
        assert accuracy == pytest.approx(accuracy_score(LABELS_2, risks > 0.5))


@pytest.mark.parametrize("missing", ["", "NA", "?", "-1", "-100"])
def test_excludes_and_counts_missing_labels(missing):
    cases = read_cases(
        write_csv({"label": np.where(INDEX < 7, missing, LABELS_2.astype(str))} | make_columns("p_{}", PROBS_2))
    )
    assert_same_predictions(cases, LABELS_2[7:], PROBS_2[7:])
    assert cases.notes == ["7 rows were left out for a missing label."]


def test_all_zero_one_hot_row_is_missing():
    labels = np.eye(3)[LABELS_3] * (INDEX >= 2)[:, None]
    table = write_csv(make_columns("label_{}", labels) | make_columns("p_{}", PROBS_3))
    for path in (table, write_npz(probs=PROBS_3, labels=labels)):
        assert_same_predictions(read_cases(path), LABELS_3[2:], PROBS_3[2:])


def test_class_named_like_missing_value():
    names = ["known", "unknown"]
    cases = read_cases(write_csv({"label": np.array(names)[LABELS_2]} | make_columns("prob_{}", PROBS_2, names)))
    assert_same_predictions(cases, LABELS_2, PROBS_2)


def test_repeated_id_acts_as_patient_column():
    frame = pd.DataFrame({"label": LABELS_2, "prob": RISK, "patient": [f"{index // 4:03}" for index in INDEX]})
    result = uqbench.score(frame.rename(columns={"patient": "id"}), keep=True)
    assert (result.record["n_groups"], result.metrics) == (30, uqbench.score(frame).metrics)
    assert uqbench.score(result.run_dir / "predictions.csv").metrics == result.metrics


@pytest.mark.parametrize(
    ("columns", "group_count"),
    [
        ({"id": INDEX % 40, "fold": INDEX // 40, "label": LABELS_2[INDEX % 40]}, 40),
        ({"image": [f"{index % 40}.png" for index in INDEX], "fold": INDEX // 40, "label": LABELS_2[INDEX % 40]}, 40),
        ({"id": INDEX % 40, "fold": INDEX // 40}, ROW_COUNT),
        ({"id": INDEX % 32}, ROW_COUNT),
        ({"file": "scans.h5"}, ROW_COUNT),
        ({"id": INDEX % 4, "patient": INDEX // 4}, 30),
        ({"id": INDEX // 4, "study_id": INDEX // 2}, 30),
        ({"id": INDEX // 2, "patient_id": INDEX // 4}, 30),
    ],
)
def test_repeated_ids(columns, group_count):
    labels = columns.get("label", LABELS_2)
    rows = read_cases(write_csv({"label": LABELS_2, "p_1": RISK} | columns)).rows
    assert (len(rows.labels), rows.n_groups) == (ROW_COUNT, group_count)
    assert log_loss(rows.labels, rows.probabilities) == pytest.approx(log_loss(labels, RISK))


def test_calibration_excludes_test_patients_by_id():
    columns = {"id": INDEX // 4, "label": LABELS_2, "prob": RISK, "split": np.where(INDEX < 62, "calibration", "test")}
    notes = uqbench.score(pd.DataFrame(columns), uq="temperature").record["notes"]
    assert "temperature was fitted on 60 validation rows." in notes


@pytest.mark.parametrize("column", ["partition", "fold"])
def test_finds_split_column_by_its_cells(column):
    cases = read_cases(write_csv({"label": LABELS_2, "prob": RISK, column: SPLITS}))
    assert (cases.column_by_role["split"], cases.folds) == (column, None)
    assert_same_predictions(cases, LABELS_2[SPLITS == "test"], PROBS_2[SPLITS == "test"])


@pytest.mark.parametrize(("column", "options"), [("meta_partition", {}), ("partition", {"split_column": "none"})])
def test_ignores_metadata_or_disabled_split_column(column, options):
    cases = read_cases(write_csv({"label": LABELS_2, "prob": RISK, column: SPLITS}), **options)
    assert_same_predictions(cases, LABELS_2, PROBS_2)


def test_rejects_conflicting_split_columns():
    path = write_csv({"label": LABELS_2, "prob": RISK, "partition": SPLITS, "phase": SPLITS[::-1]})
    with pytest.raises(uqbench.UqbenchError, match=r"partition, phase.*--split-column"):
        read_cases(path)


def test_patient_ids_ignore_leading_zeros():
    patients = [f"{index // 2:0{4 if index % 2 else 1}}" for index in INDEX]
    assert read_cases(write_csv({"label": LABELS_2, "prob": RISK, "patient": patients})).rows.n_groups == ROW_COUNT // 2


@requires_real_data
@pytest.mark.parametrize(("vendor", "options"), [("A", {"probability_column": "pred1"}), ("B", {})])
def test_mammography_outputs(vendor, options):
    path = SHARED_DATA_DIRECTORY / "mammography-outputs" / f"{vendor}.csv"
    frame = pd.read_csv(path)
    result = uqbench.score(path, **options)
    expected = {
        "auroc": roc_auc_score(frame["malignant"], frame["pred1"]),
        "nll": log_loss(frame["malignant"], frame["pred1"]),
        "sensitivity": recall_score(frame["malignant"], frame["pred1"] > 0.5),
    }
    assert {name: result.metrics[name]["value"] for name in expected} == pytest.approx(expected, abs=1e-6)
    assert result.record["n_groups"] == frame["id"].nunique()


def test_restores_class_order_of_top_k_outputs():
    order = np.argsort(-PROBS_3, axis=1)
    ranked = np.take_along_axis(PROBS_3, order, axis=1)
    separate_columns = make_columns("index_{}", order) | make_columns("prob_{}", ranked)
    for columns in (separate_columns, {"index": list(order), "prob": list(ranked)}):
        rows = read_cases(write_csv({"target": LABELS_3} | columns)).rows
        np.testing.assert_allclose(rows.probabilities, PROBS_3, atol=1e-6)


def test_findings_with_unprefixed_names():
    risks = RNG.random((ROW_COUNT, 2))
    cells = np.array(["No Finding", "Edema", "Mass", "Edema|Mass"])[INDEX % 4]
    rows = read_cases(write_csv({"Finding Labels": cells, "Edema": risks[:, 0], "Mass": risks[:, 1]})).rows
    np.testing.assert_allclose(rows.probabilities[..., 1], risks)
    assert rows.labels.tolist() == [[index % 2, index // 2 % 2] for index in INDEX]


def test_numbered_outputs_in_natural_label_order():
    indices = np.arange(240) % 12
    probabilities = softmax(np.random.default_rng(0).normal(size=(240, 12)) + 3 * np.eye(12)[indices], axis=1)
    path = write_csv({"label": [f"T{index + 1}" for index in indices]} | make_columns("{}", probabilities))
    expected = accuracy_score(indices, probabilities.argmax(1))
    assert uqbench.score(path).metrics["accuracy"]["value"] == pytest.approx(expected)


def test_finds_split_column_without_training_rows():
    pd.DataFrame({"label": LABELS_2, "prob": RISK, "cohort": np.where(INDEX < 62, "val", "test")}).to_csv("p.csv")
    assert uqbench.score("p.csv").record["n_cases"] == len(INDEX) - 62
