"""The cutoff of operating-point, and its use by metrics, tables, reports and `predict`."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from prediction_tables import add_split, make_calibrated_table, make_findings_table
from scipy.special import expit, logit, ndtr
from sklearn.metrics import cohen_kappa_score, confusion_matrix, recall_score, roc_auc_score, roc_curve
from support import SHARED_DATA_DIRECTORY, load_prepared_dataset, requires_real_data

import uqbench
from uqbench import plots
from uqbench.nn import OperatingPoint, Prediction
from uqbench_plugins.calibration.operating_point import FittedCutoff, fit_cutoff

pytestmark = pytest.mark.usefixtures("few_resamples")

PROBABILITY_METRICS = ("ece", "adaptive_ece", "nll", "brier", "auroc", "auprc", "calibration_slope")


def get_values(record, names):
    return [record["metrics"][name]["value"] for name in names]


def make_three_class_table(row_count):
    """Return calibrated predictions with a split, and with four rows for each patient."""
    rng = np.random.default_rng(0)
    classes = np.array(["benign", "malignant", "normal"])
    probabilities = rng.dirichlet([1.2, 0.4, 0.8], row_count)
    labels = (rng.random(row_count)[:, None] > probabilities.cumsum(1)).sum(1)
    table = pd.DataFrame(probabilities, columns=[f"p_{name}" for name in classes])
    return add_split(table.assign(label=classes[labels], patient=np.arange(row_count) // 4), row_count // 2)


@pytest.mark.parametrize("decimals", [1, 12])
@pytest.mark.parametrize("seed", range(5))
def test_cutoff_is_the_expected_point_of_the_roc_curve(seed, decimals):
    rng = np.random.default_rng(seed)
    positive_mask = np.arange(200) < 59
    probabilities = expit(rng.normal(size=200) + 1.5 * positive_mask).round(decimals)
    false_positive_rates, sensitivities, _ = roc_curve(positive_mask, probabilities, drop_intermediate=False)
    specificities = 1 - false_positive_rates

    def compute_rates(criterion, level=None):
        cutoff = fit_cutoff(probabilities, positive_mask, np.arange(200), OperatingPoint(1, criterion, level))
        assert cutoff not in probabilities
        return (probabilities[positive_mask] >= cutoff).mean(), (probabilities[~positive_mask] < cutoff).mean()

    index = np.argmax(sensitivities >= 54 / 59)  # 54 is 0.9 * (59 + 1).
    assert compute_rates("sensitivity", 0.9) == pytest.approx((sensitivities[index], specificities[index]))
    index = np.flatnonzero(specificities >= 0.8 * 142 / 141)[-1]
    assert compute_rates("specificity", 0.8) == pytest.approx((sensitivities[index], specificities[index]))
    assert np.ptp(compute_rates("equal")) == pytest.approx(np.abs(sensitivities - specificities).min())


@pytest.mark.parametrize(("criterion", "max_size"), [("sensitivity", 1), ("sensitivity", 8), ("specificity", 8)])
def test_stated_rate_is_met_on_average_on_new_patients(criterion, max_size):
    rng = np.random.default_rng(0)
    cutoffs = []
    for _ in range(500):
        groups = np.arange(60).repeat(rng.integers(1, max_size + 1, 60))
        probabilities = expit(rng.normal(size=60)[groups] + (groups < 30))
        cutoffs.append(fit_cutoff(probabilities, groups < 30, groups, OperatingPoint(1, criterion, 0.8)))
    rates = ndtr(1 - logit(cutoffs)) if criterion == "sensitivity" else ndtr(logit(cutoffs))
    assert 0.795 < rates.mean() < 0.84


@pytest.mark.parametrize(("criterion", "expected"), [("sensitivity", [1, 1]), ("specificity", [0, 0])])
def test_saturated_probabilities_keep_the_stated_rate(criterion, expected):
    probabilities = np.tile([0.0, 1.0], 20)
    point = OperatingPoint(1, criterion, 0.9)
    fitted = FittedCutoff(fit_cutoff(probabilities, np.arange(40) < 20, np.arange(40), point), point)
    prediction = fitted(Prediction(np.zeros((1, 2, 2)), calibrated=np.eye(2)))
    assert prediction.predicted.tolist() == expected
    assert np.isfinite(prediction.score("cutoff_entropy")).all()


@pytest.mark.parametrize("positive", ["benign", "malignant"])
def test_two_classes_use_the_cutoff_only_for_decisions(positive):
    table = add_split(make_calibrated_table(1200, mean=-2), 600)
    result = uqbench.score(table, uq="operating-point", settings={"uq.sensitivity": 0.95}, positive=positive, keep=True)
    (cutoff,) = result.record["operating_point"]["cutoffs"]
    probabilities = table[f"p_{positive}"][600:]
    labels = table["label"][600:] == positive
    decisions = probabilities >= cutoff
    expected = [
        recall_score(labels, decisions),
        recall_score(~labels, ~decisions),
        cohen_kappa_score(labels, decisions),
        roc_auc_score(labels != decisions, -np.abs(logit(probabilities) - logit(cutoff))),
    ]
    names = ("sensitivity", "specificity", "kappa", "uncertainty_auc")
    assert get_values(result.record, names) == pytest.approx(expected)
    assert expected[0] == pytest.approx(0.95, abs=0.03)
    baseline = uqbench.score(table, positive=positive).record
    assert "operating_point" not in baseline
    assert get_values(result.record, PROBABILITY_METRICS) == pytest.approx(get_values(baseline, PROBABILITY_METRICS))
    rescored = uqbench.score(result).record
    assert get_values(rescored, names) == pytest.approx(expected)
    assert rescored["operating_point"] == {"positive": positive, "cutoffs": [cutoff]}


def test_three_classes_predict_the_most_probable_other_class_below_the_cutoff():
    table = make_three_class_table(1200)
    settings = {"uq.specificity": 0.7, "uq.positive": "malignant"}
    record = uqbench.score(table, uq="operating-point", settings=settings).record
    (cutoff,) = record["operating_point"]["cutoffs"]

    def decide(rows):
        other_classes = np.where(rows["p_benign"] >= rows["p_normal"], "benign", "normal")
        return np.where(rows["p_malignant"] >= cutoff, "malignant", other_classes)

    test_rows = table[600:].drop(columns="split")
    assert record["confusion"] == confusion_matrix(test_rows["label"], decide(test_rows)).tolist()
    specificity = record["by_class"]["malignant"]["specificity"]
    assert specificity == pytest.approx(0.7, abs=0.05)
    group_means = test_rows.groupby(["patient", "label"], as_index=False).mean()
    expected_accuracy = (decide(group_means) == group_means["label"]).mean()
    assert record["by_group"]["metrics"]["accuracy"]["value"] == pytest.approx(expected_accuracy)
    baseline = uqbench.score(table).record
    assert get_values(record, PROBABILITY_METRICS) == pytest.approx(get_values(baseline, PROBABILITY_METRICS))
    text = " ".join(uqbench.list_statements(record))
    assert f"malignant is predicted from a probability of {cutoff:.3f}" in text
    assert "for a specificity of 0.7." in text
    assert f"and specificity {specificity:.3f}." in text


def test_each_finding_has_a_cutoff_and_one_without_positive_cases_has_a_note():
    table = add_split(make_findings_table(1200, 3, mean=-1), 600)
    table.loc[:599, "label_F2"] = 0
    record = uqbench.score(table, uq="operating-point", settings={"uq.sensitivity": 0.9}).record
    for name in ("F0", "F1"):
        (cutoff,) = record["findings"][name]["cutoffs"]
        expected = recall_score(table[f"label_{name}"][600:], table[f"p_{name}"][600:] >= cutoff)
        assert record["by_finding"][name]["sensitivity"]["value"] == pytest.approx(expected)
        assert expected == pytest.approx(0.9, abs=0.06)
    assert record["findings"]["F2"]["cutoffs"] == [0.5]
    assert any(note.startswith("F2: Where the validation cases") for note in record["notes"])
    assert "Each finding's cutoff was fitted on validation cases for a sensitivity of 0.9." in uqbench.list_statements(
        record
    )


def test_too_few_patients_get_a_note_and_a_missing_class_an_error():
    table = add_split(make_calibrated_table(100), 20)
    record = uqbench.score(table, uq="operating-point", settings={"uq.sensitivity": 0.95}).record
    assert any("for a sensitivity of 0.95, which needs 19" in note for note in record["notes"])
    table.loc[:19, "label"] = "benign"
    with pytest.raises(uqbench.UqbenchError, match="0 of the 20 that it is fitted on are 'malignant'"):
        uqbench.score(table, uq="operating-point")


def test_table_needs_both_calls_and_cutoffs_to_override_the_most_probable_class():
    table = make_calibrated_table(100).assign(call="malignant")
    assert uqbench.score(table).record["metrics"]["specificity"]["value"] > 0.5
    assert uqbench.score(table.assign(cutoff_malignant=0)).record["metrics"]["specificity"]["value"] == 0
    with pytest.raises(uqbench.UqbenchError, match="has 'maybe' in the column call"):
        uqbench.score(table.assign(cutoff_malignant=0, call="maybe"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data.classes": 3}, "Set operating-point.positive to one of: c0, c1, c2"),
        ({"uq.positive": "tumour"}, "tumour"),
        ({"uq.sensitivity": 0.9, "uq.specificity": 0.9}, "Set at most one of"),
    ],
)
def test_invalid_settings_are_rejected_before_training(toy, settings, message, monkeypatch):
    monkeypatch.delattr("uqbench.training.trainer.Trainer.step")
    with pytest.raises(uqbench.UqbenchError, match=message):
        toy("operating-point", settings=settings)


def test_run_applies_each_folds_cutoff_in_tables_sets_report_and_predict(toy, cli):
    data_settings = {"data.classes": 3, "data.patients": 150}
    settings = {"uq.positive": "c0", "uq.sensitivity": 0.9, "split.validation": 0.3, "sets.shifts": "contrast"}
    result = toy("temperature+operating-point", settings=data_settings | settings, folds=2)
    cutoffs = result.record["operating_point"]["cutoffs"]
    table = pd.read_csv(result.run_dir / "predictions.csv")
    assert table["cutoff_c0"].to_numpy() == pytest.approx(np.array(cutoffs)[table["fold"]])
    assert ((table["call"] == "c0") == (table["p_c0"] >= table["cutoff_c0"])).all()
    assert result.record["confusion"] == confusion_matrix(table["label"], table["call"]).tolist()
    assert uqbench.score(result).record["confusion"] == result.record["confusion"]
    assert "fitted on validation cases for a sensitivity of 0.9" in uqbench.report(result).read_text()

    rows = table[table["fold"] == 1]
    dataset = load_prepared_dataset("blobs", settings=data_settings)
    images = np.stack([dataset.images[dataset.row_by_id[case_id], 0] for case_id in rows["id"]])
    output = uqbench.predict(result, images, fold=1)
    assert (output["positive"], output["cutoff"]) == ("c0", pytest.approx(cutoffs[1]))
    assert [case["class"] for case in output["predictions"]] == rows["call"].tolist()
    assert [case["refer"] for case in output["predictions"]] == (rows["refer"] == 1).tolist()
    np.save("image.npy", images[0])
    assert "The class c0 is predicted from a probability of" in cli("predict", result.run_dir, "image.npy").stdout


@requires_real_data
def test_reproduces_the_published_mammography_rates():
    source, site = (
        pd.read_csv(SHARED_DATA_DIRECTORY / "mammography-outputs" / name, usecols=["id", "malignant", "pred1"])
        for name in ("A.csv", "B.csv")
    )
    table = pd.concat([source.assign(split="val"), site.assign(split="test")]).astype({"malignant": int})
    record = uqbench.score(table, uq="operating-point").record
    assert record["operating_point"]["cutoffs"] == pytest.approx([0.193], abs=5e-4)
    assert get_values(record, ("sensitivity", "specificity")) == pytest.approx([0.970, 0.324], abs=5e-4)


def test_selected_uncertainty_score_is_kept():
    table = add_split(make_calibrated_table(200), 100)
    assert uqbench.score(table, uq="operating-point").record["uncertainty"] == "cutoff_entropy"
    record = uqbench.score(table.assign(uncertainty=np.arange(200)), uq="operating-point").record
    assert record["uncertainty"] == "the uncertainty column"


def test_roc_plot_marks_the_operating_point():
    result = uqbench.score(add_split(make_calibrated_table(200), 100), uq="operating-point")
    axes = Figure().subplots()
    plots.roc(result, axes)
    sensitivity, specificity = get_values(result.record, ("sensitivity", "specificity"))
    assert axes.collections[0].get_offsets().tolist() == [pytest.approx([1 - specificity, sensitivity])]
