"""The referral rules of risk-control, and their guarantees."""

import numpy as np
import pytest
from scipy import stats
from support import load_prepared_dataset, read_csv

import uqbench
from uqbench_plugins.calibration import risk

pytestmark = pytest.mark.slow

LARGE_DATA_SETTINGS = {"data.patients": 1500, "data.each": 1}


def test_allowed_failures_match_exact_binomial_test():
    counts = np.arange(1, 400)
    expected = [np.sum(stats.binom.cdf(np.arange(count + 1), count, 0.05) <= 0.1) - 1 for count in counts]
    assert risk.count_allowed_failures(counts, 0.05, 0.1).tolist() == expected
    assert risk.count_min_required_patients(0.05, 0.1) == counts[np.array(expected) == 0][0] == 45


@pytest.mark.parametrize(("patient_count", "expected"), [(44, None), (45, np.inf)])
def test_error_threshold_needs_45_patients(patient_count, expected):
    assert risk.find_error_threshold(np.arange(patient_count), np.zeros(patient_count, bool), 0.05, 0.1) == expected


@pytest.mark.parametrize(("patient_count", "expected"), [(44, None), (45, 0), (77, 1)])
def test_sensitivity_threshold_rises_with_patient_count(patient_count, expected):
    assert risk.find_sensitivity_threshold(np.arange(patient_count), 0.95, 0.1) == expected


def test_too_few_patients_give_no_guarantee(toy, cli):
    result = toy("risk-control", settings={"data.each": 10})
    guarantee = result.record["promise"]
    assert guarantee["made"] == 0
    assert guarantee["patients"] < 12
    assert guarantee["needed"] == 45
    assert {row["refer"] for row in read_csv(result.run_dir / "predictions.csv")} == {"1"}
    output = cli("run", "--model", "toy", "--uq", "risk-control", "--data", "blobs").stdout
    assert "No guarantee of at most 5% error" in output
    assert "needs about 45" in output


@pytest.mark.parametrize(
    ("uq", "metric", "level"),
    [("risk-control", "error", 0.05), ("guard+risk-control", "error", 0.05), ("risk-control", "sensitivity", 0.95)],
)
def test_guarantee_is_checked_and_applied_by_predict(toy, uq, metric, level):
    settings = {"split.validation": 0.4, "train.epochs": 2, "sets.shifts": "contrast", f"risk-control.{metric}": level}
    result = toy(uq, settings=LARGE_DATA_SETTINGS | settings)
    rows = read_csv(result.run_dir / "predictions.csv")
    positive_mask = np.array([row["label"] == "c1" for row in rows])
    error_mask = np.array([float(row["p_c1"]) > 0.5 for row in rows]) != positive_mask
    retained_mask = np.array([row["refer"] == "0" for row in rows])
    if metric == "error":
        expected = error_mask[retained_mask].mean()
    else:
        expected = 1 - (error_mask & retained_mask)[positive_mask].mean()
    guarantee = result.record["promise"]
    assert guarantee["made"] == 1
    assert guarantee["test"]["observed"]["value"] == pytest.approx(expected)
    assert guarantee["test"]["kept"]["value"] == pytest.approx(retained_mask.mean())
    assert 0.3 < guarantee["test"]["kept"]["value"] < 1
    assert result.sets["contrast-0.7"]["promise"]["verdict"]

    dataset = load_prepared_dataset("blobs", settings=LARGE_DATA_SETTINGS)
    paths = [f"{index}.npy" for index in range(40)]
    for path, row in zip(paths, rows[:40], strict=True):
        np.save(path, dataset.images[dataset.row_by_id[row["id"]], 0])
    output = uqbench.predict(result.run_dir, paths)
    assert [prediction["refer"] for prediction in output["predictions"]] == (~retained_mask[:40]).tolist()
    assert "Guaranteed for new patients" in output["promise"]


@pytest.mark.parametrize(
    ("uq", "settings", "message"),
    [
        ("risk-control", {"data.classes": 3, "uq.sensitivity": 0.9}, "needs a positive class"),
        ("risk-control", {"uq.error": 0.1, "uq.sensitivity": 0.9}, "Set exactly one of"),
        ("risk-control+temperature", {}, "would invalidate the guarantee"),
        ("conformal+risk-control", {}, "Run them separately"),
    ],
)
def test_rejects_invalid_guarantee_before_training(toy, uq, settings, message):
    with pytest.raises(uqbench.UqbenchError, match=message):
        toy(uq, settings=settings)
    assert uqbench.cache_info()["kinds"]["networks"]["entries"] == 0
