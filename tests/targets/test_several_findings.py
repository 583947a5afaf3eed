"""The multilabel target: reading labels, training, scoring, guarantees and prediction."""

import numpy as np
import pandas as pd
import pytest
import torch
from netcal.metrics import ECE
from scipy.special import expit
from sklearn import metrics as sklearn_metrics
from support import (
    SHARED_DATA_DIRECTORY,
    compute_within_fold_auroc,
    load_prepared_dataset,
    make_texture,
    requires_real_data,
    save_image,
)
from torch import nn

import uqbench
import uqbench.nn
from uqbench.config.core_options import SplitOptions
from uqbench.data.split import make_split
from uqbench.nn import Network, Task
from uqbench.scoring import Rows, scorecard
from uqbench.targets.multilabel import MultilabelTarget
from uqbench.task.prediction import entropy
from uqbench.training.objective import MultilabelObjective

pytestmark = pytest.mark.slow

FINDINGS = ["Edema", "Mass", "Pleural Effusion", "Hernia"]
COMMON_FINDINGS = FINDINGS[:3]
CASE_COUNT = 360
BASE_SETTINGS = {"train.epochs": 6, "train.batch_size": 32, "data.size": 28}


def draw_labels(case_count):
    """Return labels `[cases, findings]`, in which only the first three cases have the last finding."""
    labels = (np.random.default_rng(0).random((case_count, 4)) < [0.4, 0.2, 0.3, 0]).astype(int)
    labels[:3, 3] = 1
    return labels


def draw_images(labels, seed=0):
    """Return noisy images in which each finding brightens one quadrant."""
    signal = np.kron((labels == 1).reshape(-1, 2, 2), np.ones((14, 14)))
    pixel_noise = np.random.default_rng(seed).normal(size=(len(labels), 28, 28))
    image_noise = np.random.default_rng(seed).normal(0, 0.4, (len(labels), 1, 1))
    return (100 + 25 * signal + 30 * (pixel_noise + image_noise)).clip(0, 255).astype(np.uint8)


@pytest.fixture
def table_path(tmp_path):
    """A table of two sites, in which the first and third findings are unknown for a ninth of the cases."""
    path = tmp_path / "dataset" / "labels.csv"
    labels = draw_labels(CASE_COUNT)
    for index, image in enumerate(draw_images(labels)):
        save_image(path.with_name(f"{index:03}.png"), image)
    indices = np.arange(CASE_COUNT)
    labels[indices % 9 == 4, 0] = -1
    labels[indices % 9 == 5, 2] = -1
    frame = pd.DataFrame(labels, columns=FINDINGS).assign(
        path=[f"{index:03}.png" for index in indices], patient=indices // 2, site=np.where(indices < 280, "a", "b")
    )
    frame.to_csv(path, index=False)
    return path


@pytest.fixture
def run_on_table(toy, table_path):
    def run(uq="softmax", settings=None, **arguments):
        return toy(uq, "ecg-cnn", "table", BASE_SETTINGS | (settings or {}), data_root=table_path, **arguments)

    return run


@pytest.fixture
def label_tables(tmp_path):
    """The same labels in two tables: as a list of findings, and as CheXpert's columns."""
    for index in range(4):
        save_image(tmp_path / f"{index}.png", make_texture(index))
    paths = {"list": tmp_path / "list.csv", "columns": tmp_path / "columns.csv"}
    paths["list"].write_text(
        "path,Finding Labels\n0.png,Mass|Edema\n1.png,No Finding\n2.png, mass | ?Edema\n3.png,Mass\n"
    )
    paths["columns"].write_text(
        "Path,Sex,No Finding,Edema,Mass\n0.png,1,,1.0,1.0\n1.png,0,1.0,,\n2.png,1,,-1.0,1\n3.png,0,,0.0,1.0\n"
    )
    return paths


@pytest.mark.parametrize("layout", ["list", "columns"])
def test_reads_findings_from_a_table(label_tables, layout):
    dataset = load_prepared_dataset("table", label_tables[layout])
    assert dataset.traits.classes == ["Edema", "Mass"]
    assert dataset.labels.tolist() == [[1, 1], [0, 0], [-1, 1], [0, 1]]


@pytest.mark.parametrize("layout", ["list", "columns"])
def test_selects_findings_by_setting(label_tables, layout):
    dataset = load_prepared_dataset("table", label_tables[layout], {"data.findings": "mass"})
    assert dataset.labels.tolist() == [[1], [0], [1], [1]]


def test_maps_blank_and_uncertain_labels_by_setting(label_tables):
    settings = {"data.blank": "unknown", "data.uncertain": "present"}
    dataset = load_prepared_dataset("table", label_tables["columns"], settings)
    assert dataset.labels.tolist() == [[1, 1], [-1, -1], [1, 1], [0, 1]]


def test_loss_is_masked_binary_cross_entropy():
    network = Network(Task(1, 6, 1, findings=True), nn.Flatten(), nn.Sequential(nn.Linear(1, 6)))
    images = torch.randn(20, 1, 1, 1)
    labels = torch.randint(-1, 2, (20, 3))
    logits = network(images).view(20, 3, 2).diff()[..., 0]
    expected = nn.functional.binary_cross_entropy_with_logits(logits[labels >= 0], labels[labels >= 0].float())
    objective = MultilabelObjective(network, MultilabelTarget("abc"), None, labels, False)
    torch.testing.assert_close(objective.evaluate_batch(images, labels, 0)[0][0], expected)


def assert_finding_matches_scikit_learn(name, frame, record):
    """Assert that the `record`'s metrics and cutoffs of the finding `name` agree with the predictions in `frame`."""
    frame = frame[frame[f"label_{name}"].notna()]
    y_true = frame[f"label_{name}"].to_numpy()
    y_pred = frame[f"call_{name}"].to_numpy()
    probabilities = frame[f"p_{name}"].to_numpy()
    expected = {
        "auroc": compute_within_fold_auroc(y_true, probabilities, frame["fold"]),
        "uncertainty_auc": compute_within_fold_auroc(y_true != y_pred, frame[f"uncertainty_{name}"], frame["fold"]),
        "f1": sklearn_metrics.f1_score(y_true, y_pred),
        "kappa": sklearn_metrics.cohen_kappa_score(y_true, y_pred),
        "nll": sklearn_metrics.log_loss(y_true, probabilities),
        "ece": ECE(15).measure(probabilities, y_true.astype(int)),
    }
    assert {metric: record["by_finding"][name][metric]["value"] for metric in expected} == pytest.approx(expected)
    cutoffs = np.array(record["findings"][name]["cutoffs"])[frame["fold"]]
    np.testing.assert_array_equal(y_pred, probabilities >= cutoffs)


def test_run_scores_reports_and_predicts_each_finding(run_on_table, table_path, cli):
    result = run_on_table("mc-dropout+temperature", folds=3)
    frame = result.predictions()
    record = result.to_json()
    for name in COMMON_FINDINGS:
        assert_finding_matches_scikit_learn(name, frame, record)
    assert record["findings"]["Edema"]["n_cases"] == 320
    assert "present in 3 cases" in record["by_finding"]["Hernia"]["auroc"]["reason"]
    mean_auroc = np.mean([record["by_finding"][name]["auroc"]["value"] for name in COMMON_FINDINGS])
    assert result.metrics["auroc"]["value"] == pytest.approx(mean_auroc)
    assert mean_auroc > 0.8

    rescored = uqbench.score(result.run_dir / "predictions.csv", name="rescored")
    assert rescored.leaderboard == result.leaderboard
    for name, estimate in result.metrics.items():
        assert rescored.metrics[name] == pytest.approx(estimate)
    assert "Pleural Effusion" in cli("leaderboard").output
    assert "Hernia is left out" in uqbench.report(result).read_text()

    row = frame.iloc[0]
    image_path = table_path.with_name(row["id"])
    (prediction,) = uqbench.predict(result, image_path, fold=int(row["fold"]))["predictions"]
    assert prediction["probabilities"] == pytest.approx({name: row[f"p_{name}"] for name in FINDINGS}, abs=1e-3)
    assert prediction["refer"] == {name: bool(row[f"refer_{name}"]) for name in FINDINGS}
    assert "Decision threshold" in cli("predict", result.run_dir, image_path).output


def test_sets_guarantees_and_comparisons_are_by_finding(run_on_table, table_path):
    settings = {"risk-control.error": 0.3, "split.validation": 0.4, "sets.shifts": "noise"}
    risk_result = run_on_table("laplace+risk-control", settings, hold_out="site=b", ood="phantom")
    assert risk_result.sets["b"]["by_finding"]["Mass"]["auroc"]["value"] > 0.7
    assert risk_result.sets["b"]["by_finding"]["Hernia"]["auroc"]["value"] is None
    assert {"shift", "mixture", "phantom"} <= risk_result.sets.keys()
    assert any(finding.get("promise", {}).get("made") for finding in risk_result.record["findings"].values())
    assert "for all findings at once" in uqbench.report(risk_result, images=False).read_text()

    conformal_result = run_on_table("conformal", {"split.validation": 0.4}, hold_out="site=b")
    assert conformal_result.metrics["coverage"]["value"] > 0.8
    assert uqbench.compare([risk_result, conformal_result], metric="auroc")["pairs"][0]["p"] > 0

    external_frame = pd.read_csv(table_path).drop(columns="Mass")
    external_frame["patient"] += 1000
    external_frame.to_csv("external.csv", index=False)
    for index, image in enumerate(draw_images(draw_labels(CASE_COUNT), 1)):
        save_image(f"{index:03}.png", image)
    by_finding = uqbench.evaluate(conformal_result, external={"other": "external.csv"}).sets["other"]["by_finding"]
    assert by_finding["Mass"]["auroc"]["value"] is None
    assert by_finding["Edema"]["auroc"]["value"] > 0.7


def test_guarantees_the_sensitivity_of_each_finding(run_on_table, table_path):
    result = run_on_table("risk-control", {"risk-control.sensitivity": 0.7, "split.validation": 0.4})
    assert set(result.record["findings"]) == set(FINDINGS)
    assert [result.record["findings"][name]["promise"]["made"] for name in COMMON_FINDINGS] == [1, 1, 1]
    output = uqbench.predict(result, table_path.with_name("000.png"))
    assert "That leaves out Hernia, for which every case is referred." in output["promise"]
    assert output["predictions"][0]["refer"]["Hernia"]


def test_score_fits_external_findings_on_validation_rows():
    rng = np.random.default_rng(0)
    true_logits = rng.normal(-2, 1.5, (3000, 2))
    labels = (rng.random(true_logits.shape) < expit(true_logits)).astype(int)
    probabilities = expit(2 * true_logits)
    splits = np.where(np.arange(3000) < 1500, "val", "test")
    frame = pd.DataFrame({"p_A": probabilities[:, 0], "p_B": probabilities[:, 1], "split": splits})
    list_frame = frame.assign(label=["|".join(np.array(["A", "B"])[row == 1]) or "No Finding" for row in labels])
    np.savez("samples.npz", samples=probabilities[None], labels=labels, classes=["A", "B"], split=splits)
    expected_auroc = sklearn_metrics.roc_auc_score(labels[1500:], probabilities[1500:])
    for source in (list_frame, frame.assign(A=labels[:, 0], B=labels[:, 1]), "samples.npz"):
        result = uqbench.score(source)
        assert result.metrics["auroc"]["value"] == pytest.approx(expected_auroc)
        assert (probabilities[:1500, 0] >= result.record["findings"]["A"]["cutoffs"][0]).sum() == labels[:1500, 0].sum()
    assert uqbench.score(list_frame, uq="temperature").metrics["ece"]["value"] < result.metrics["ece"]["value"] / 2


def test_trained_module_keeps_its_sigmoid_outputs(toy):
    module = nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 4))
    images = torch.rand(60, 1, 28, 28)
    arrays = {"images": images, "labels": draw_labels(60), "split": ["test"] * 60, "classes": FINDINGS}
    frame = toy(model=module, data=arrays, classes=FINDINGS[::-1], folds=None).predictions()
    actual = frame[[f"p_{name}" for name in FINDINGS[::-1]]]
    np.testing.assert_allclose(actual, module(images).sigmoid().detach(), atol=1e-6)


def test_rejects_single_label_plugins_before_training(run_on_table):
    for arguments in ({"uq": uqbench.MethodSpec("single", "", uqbench.nn.Method)}, {"transforms": ["lesion"]}):
        with pytest.raises(uqbench.UqbenchError, match="supports one label, and table has several labels"):
            run_on_table(**arguments)
    assert uqbench.cache_info()["kinds"]["networks"]["entries"] == 0


def test_findings_with_unknown_labels_share_resamples():
    rng = np.random.default_rng(0)
    risks = rng.random(200)
    probabilities = np.stack([1 - risks, risks], -1)[:, None].repeat(2, 1)
    labels = (rng.random(200) < risks).astype(int)[:, None].repeat(2, 1)
    labels[:2, 1] = -1
    labels[-4:, 1] = -1
    decisions = (probabilities[..., 1] > 0.5).astype(int)
    rows = Rows(
        probabilities, labels, entropy(probabilities), np.arange(200) // 2, called=decisions, findings=("a", "b")
    )
    first, second = (scorecard.estimate_metrics(rows.finding(name), ["auroc"])[0]["auroc"] for name in "ab")
    assert np.corrcoef(first.replicates, second.replicates)[0, 1] > 0.9


@requires_real_data
def test_nih_counts_and_stratified_folds():
    path = SHARED_DATA_DIRECTORY / "nih-cxr14" / "nih-cxr14-64px.zip"
    dataset = load_prepared_dataset("nih-cxr14", path, {"data.size": 32})
    class_counts = dataset.summarise()["classes"]
    assert len(dataset.labels) == 2352
    assert len(set(dataset.groups)) == 1162
    assert (class_counts["Effusion"], class_counts["Hernia"]) == (470, 11)

    folds = make_split(dataset, SplitOptions()).folds
    positive_counts = dataset.class_mask.sum(0)
    test_fractions = np.array([dataset.class_mask[fold.test].sum(0) for fold in folds]) / positive_counts
    assert np.abs(test_fractions - 0.2)[:, positive_counts >= 100].max() < 0.02
    assert test_fractions[:, positive_counts >= 50].min() > 0.15
    groups = np.array(dataset.groups)
    assert all(set(groups[fold.train]).isdisjoint(groups[fold.test]) for fold in folds)


def test_warns_of_a_finding_without_a_column(capsys, tmp_path):
    labels = ("Mass|Edema", "No Finding", "Mas")
    lines = [f"{labels[index % 3]},{index / 60},{1 - index / 60}" for index in range(60)]
    (tmp_path / "predictions.csv").write_text("\n".join(["label,p_Mass,p_Edema", *lines]))
    uqbench.score("predictions.csv")
    assert "which are not scored: mas." in " ".join(capsys.readouterr().err.split())
