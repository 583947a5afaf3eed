"""Which rows `score` fits on, and how it reads rounded probabilities."""

import numpy as np
import pandas as pd
import pytest
from prediction_tables import add_split, make_calibrated_table, make_findings_table
from sklearn.metrics import log_loss

import uqbench


def fit_temperature(table, **arguments):
    """Return each fold's fitted temperature, and the result's notes as one string."""
    result = uqbench.score(table, uq="temperature", **arguments)
    return [fold["temperature"] for fold in result.record["diagnostics"]], " ".join(result.record["notes"])


@pytest.mark.parametrize(
    ("column", "test_format", "validation_format", "noise"),
    [
        ("id", "img{:04}.png", "IMG{:04}.png", 0.01),
        ("path", "scans/{}.png", "scans/{}.png", 0.01),
        ("patient", "{:03}", "{}", 0.01),
        ("id", "patient{}_left.png", "patient{}_right.png", 0.01),
        ("comment", "seen", "seen", 0),
    ],
)
def test_excludes_validation_rows_that_leak_test_cases(column, test_format, validation_format, noise):
    table = add_split(make_calibrated_table(300), 100).drop(columns="patient")
    table[column] = list(map(test_format.format, range(300)))
    leaked_rows = table[100:150].assign(split="val", **{column: list(map(validation_format.format, range(100, 150)))})
    leaked_rows[["p_benign", "p_malignant"]] = leaked_rows[["p_benign", "p_malignant"]] * (1 - 2 * noise) + noise
    temperatures, notes = fit_temperature(pd.concat([table, leaked_rows]))
    assert temperatures == pytest.approx(fit_temperature(table)[0])
    assert "50 validation rows were left out" in notes


@pytest.mark.parametrize("decimals", [2, 15])
def test_rejects_test_rows_repeated_as_validation_rows(decimals):
    table = make_calibrated_table(200).drop(columns="patient").round(decimals)
    with pytest.raises(uqbench.UqbenchError, match=r"has 0 such rows, and 200 that share a case"):
        fit_temperature(pd.concat([table.assign(split="val"), table.assign(split="test")]))


@pytest.mark.parametrize("decimals", [2, 4])
def test_keeps_rows_that_match_by_chance_or_row_number(decimals):
    table = add_split(make_calibrated_table(600), 300).round(decimals)
    assert "left out" not in fit_temperature(table.drop(columns="patient"))[1]
    assert "left out" not in fit_temperature(table.assign(id=(np.arange(600) + 1) % 300))[1]


def test_matches_folds_by_name():
    table = add_split(make_calibrated_table(400), 200).assign(fold=np.arange(400) % 2)
    expected = [fit_temperature(table[table["fold"] == fold])[0][0] for fold in (0, 1)]
    fold_names = np.where(table["split"] == "val", table["fold"].map("{}.0".format), table["fold"].astype(str))
    assert fit_temperature(table.assign(fold=fold_names))[0] == pytest.approx(expected)
    mismatched_table = table.assign(fold=table["fold"] + (table["split"] == "val"))
    with pytest.raises(uqbench.UqbenchError, match="test rows in the folds 0, 1 and validation rows in the folds 1, 2"):
        fit_temperature(mismatched_table)


def test_test_case_may_validate_other_folds():
    table = make_calibrated_table(150).assign(id=[f"case{index}" for index in range(150)], fold=np.arange(150) % 3)
    validation = [table.assign(split="val", fold=(table["fold"] + offset) % 3) for offset in (1, 2)]
    temperatures, notes = fit_temperature(pd.concat([table.assign(split="test"), *validation]))
    assert (len(set(temperatures)), notes) == (3, "temperature was fitted on 300 validation rows.")


def test_finding_cutoffs_use_same_validation_rows():
    table = add_split(make_findings_table(300, 2), 100).rename(columns={"patient": "id"})
    table["id"] = [f"image{index}" for index in range(300)]

    def get_cutoffs(frame):
        return [finding["cutoffs"] for finding in uqbench.score(frame).record["findings"].values()]

    assert get_cutoffs(pd.concat([table, table[100:].assign(split="val")])) == get_cutoffs(table)
    with pytest.raises(uqbench.UqbenchError, match="under the same name"):
        get_cutoffs(table.assign(fold=np.arange(300) % 2 + (table["split"] == "val")))


def make_table_with_confident_error(validation_count=500):
    table = add_split(make_calibrated_table(2000), validation_count)
    table.loc[0, ["label", "p_benign", "p_malignant"]] = "malignant", 0.996, 0.004
    return table


@pytest.mark.parametrize("uq", ["temperature", "beta", "isotonic"])
def test_calibrator_is_robust_to_rounding(uq):
    table = make_table_with_confident_error()
    exact_metrics = uqbench.score(table, uq=uq).metrics
    rounded_metrics = uqbench.score(table.round(2), uq=uq).metrics
    for metric in ("nll", "ece"):
        assert rounded_metrics[metric]["value"] == pytest.approx(exact_metrics[metric]["value"], abs=0.01)


def test_temperature_is_robust_to_saturated_probabilities():
    table = make_table_with_confident_error()
    probabilities = table[["p_benign", "p_malignant"]].to_numpy().round(2).astype(np.float32)
    arrays = {"labels": (table["label"] == "malignant").to_numpy(int), "split": table["split"].to_numpy(str)}
    np.savez("rounded.npz", samples=probabilities, **arrays)
    table.loc[0, ["label", "p_malignant"]] = "benign", 1.0
    for source in ("rounded.npz", table.drop(columns="p_benign")):
        assert fit_temperature(source)[0] == pytest.approx([1], abs=0.15)


def test_nll_distinguishes_rounded_from_exact_zero():
    table = make_table_with_confident_error(0)
    rounded = uqbench.score(table.round(2), keep=True)
    label_probabilities = np.where(table["label"] == "benign", table["p_benign"], table["p_malignant"]).round(2)
    assert rounded.metrics["nll"]["value"] == pytest.approx(-np.log(label_probabilities.clip(0.0025)).mean())
    exact = uqbench.score(table, keep=True)
    assert exact.metrics["nll"]["value"] == pytest.approx(log_loss(table["label"], table["p_malignant"]))
    slopes = [result.metrics["calibration_slope"]["value"] for result in (rounded, exact)]
    assert slopes[0] == pytest.approx(slopes[1], abs=0.02)
    (pair,) = uqbench.compare([rounded, exact], metric="nll")["pairs"]
    assert pair["difference"]["value"] == pytest.approx(rounded.metrics["nll"]["value"] - exact.metrics["nll"]["value"])
    table.loc[0, ["p_benign", "p_malignant"]] = 1.0, 0.0
    increase = uqbench.score(table).metrics["nll"]["value"] - exact.metrics["nll"]["value"]
    assert increase == pytest.approx(np.log(0.004 / 1e-12) / 2000)


def make_split_table(**columns):
    rng = np.random.default_rng(0)
    risks = rng.random(200)
    labels = np.where(rng.random(200) < risks, "malignant", "benign")
    return pd.DataFrame({"label": labels, "p_malignant": risks, "split": ["val", "test"] * 100, **columns})


@pytest.mark.usefixtures("few_resamples")
@pytest.mark.parametrize("column", ["patient", "path"])
def test_excludes_test_rows_that_were_trained_on(column):
    table = make_split_table(**{column: [f"x{index}" for index in range(200)]})
    result = uqbench.score(pd.concat([table, table.head(20).assign(split="train")]))
    assert result.record["n_cases"] == 90
    assert "10 test rows were left out: a training row has their patient or case." in result.record["notes"]
    with pytest.raises(uqbench.UqbenchError, match="50 of the 100 test rows"):
        uqbench.score(pd.concat([table, table.head(100).assign(split="train")]))


@pytest.mark.usefixtures("few_resamples")
def test_detects_leak_under_equivalent_path():
    table = make_split_table(path=[f"images/c{index}.png" for index in range(200)])
    duplicate_rows = table[table.split == "test"].head(30)
    result = uqbench.score(
        pd.concat([table, duplicate_rows.assign(split="val", path="./" + duplicate_rows.path)]), uq="temperature"
    )
    assert any(note.startswith("30 validation rows were left out") for note in result.record["notes"])
