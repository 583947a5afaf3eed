from pathlib import Path

import numpy as np
import pytest
from support import make_rows, read_csv

import uqbench
from uqbench.data import write_table
from uqbench.scoring import bootstrap
from uqbench.scoring.metrics import ranking

CLEAN_CSV = "label,p_no,p_yes\nno,0.7,0.3\nno,0.3,0.7\nyes,0.2,0.8\n"


def score_csv_text(text, **arguments):
    Path("p.csv").write_bytes(text.encode())
    return uqbench.score("p.csv", **arguments)


def test_rescoring_run_reproduces_its_metrics(toy, cli):
    result = toy("mc-dropout+conformal", folds=2, settings={"data.unlabelled": 20})
    rescored_record = cli.json("score", result.run_dir / "predictions.csv")
    for key in ("metrics", "referral", "by_class", "uncertainty_auc_by_score", "n_groups"):
        assert rescored_record[key] == result.record[key], key


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffResults;;\r\n\r\nLabel;P_no;P_yes\r\nNo;0,7;0,3\r\nno ;0,3;0,7\r\n;;\r\nYES;0,2;0,8\r\n",
        "p_yes\tp_no\tlabel\n30%\t70%\tno\n70%\t30%\tno\n80%\t20%\tyes",
    ],
)
def test_spreadsheet_csv_scores_like_clean_csv(text):
    assert score_csv_text(text).metrics == score_csv_text(CLEAN_CSV).metrics


def test_logits_must_be_declared():
    text = "label,p_a,p_b,p_c\na,0.2,0.3,0.5\nb,0.4,0.9,1.6\n"
    with pytest.raises(uqbench.UqbenchError, match=r"p\.csv, line 3: 0.4, 0.9, 1.6 are not probabilities.*--logits"):
        score_csv_text(text)
    expected = np.mean([np.log(np.exp([0.2, 0.3, 0.5]).sum()) - 0.2, np.log(np.exp([0.4, 0.9, 1.6]).sum()) - 0.9])
    assert score_csv_text(text, logits=True).metrics["nll"]["value"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN_CSV.replace("yes,0.2", "maybe,0.2"), "line 4: the label 'maybe' has no p_ column"),
        ("label,p_a\na,1\n", "a column p_CLASS for each class"),
        ("label,p_a,p_b\n", "no rows"),
        ("id,label,p_a,p_b\nx,a,1,0\nx,b,1,0\n", "lines 2 and 3 have the same id"),
        (CLEAN_CSV.replace("0.8", "inf"), "line 4: p_yes is 'inf'"),
    ],
)
def test_error_describes_invalid_table(text, message):
    with pytest.raises(uqbench.UqbenchError, match=message):
        score_csv_text(text)


def test_uses_positive_class_and_notes_missing_groups():
    result = score_csv_text(CLEAN_CSV, positive="no")
    assert result.metrics["sensitivity"]["value"] == 0.5
    assert "resample rows" in result.record["notes"][0]


def test_adds_matching_predictions_to_leaderboard(toy):
    run_result = toy(folds=2)
    rows = read_csv(run_result.run_dir / "predictions.csv")[::-1]
    header = ["id", "label", "p_c1", "p_c0"]
    write_table(Path("p.csv"), header, [[row[column] for column in header] for row in rows])
    external_result = uqbench.score("p.csv", name="other tool")
    assert external_result.leaderboard == run_result.leaderboard
    assert external_result.metrics["auroc"] == run_result.metrics["auroc"]
    (board,) = uqbench.leaderboard()
    assert {(row["model"], *row["flags"], row["tied"]) for row in board["rows"]} == {
        ("toy", True),
        ("other tool", "external", True),
    }
    (pair,) = uqbench.compare([run_result.run_dir, external_result.run_dir], metric="accuracy")["pairs"]
    assert (pair["difference"]["value"], pair["p"]) == (0, 1)
    Path("p.csv").write_text(Path("p.csv").read_text().replace(",c1,", ",c0,", 1))
    with pytest.raises(uqbench.UqbenchError, match="No leaderboard"):
        uqbench.score("p.csv", name="other tool")


def make_clustered_rows(rng, patient_count):
    """Return four rows for each patient. A random effect of the patient shifts both correctness and uncertainty."""
    patients = np.repeat(np.arange(patient_count), 4)
    patient_effects = rng.normal(size=patient_count)[patients]
    correct_mask = patient_effects + rng.normal(size=len(patients)) > 0
    uncertainty = rng.normal(size=len(patients)) - patient_effects
    return make_rows([[0.8, 0.2]] * len(patients), ~correct_mask, uncertainty, patients)


@pytest.mark.all_resamples
def test_approximate_intervals_match_exact_bootstrap(monkeypatch):
    rows = make_clustered_rows(np.random.default_rng(0), 6000)
    statistics = {"auc": ranking.uncertainty_auc, "aurc": ranking.aurc}
    approximate_estimates = bootstrap.estimate_statistics(rows, statistics, 600)
    monkeypatch.setattr(bootstrap, "MAX_EXACT_ROW_COUNT", 10**6)
    for name, expected in bootstrap.estimate_statistics(rows, statistics, 600).items():
        actual = approximate_estimates[name]
        assert actual.value == expected.value
        assert actual.replicates.std() == pytest.approx(expected.replicates.std(), rel=0.12)
        tolerance = (expected.high - expected.low) / 5
        assert (actual.low, actual.high) == pytest.approx((expected.low, expected.high), abs=tolerance)


def write_columns(**columns):
    """Write `columns` to a CSV file, and return its path."""
    write_table(Path("p.csv"), list(columns), zip(*columns.values(), strict=True))
    return "p.csv"


@pytest.fixture
def columns():
    probabilities = np.random.default_rng(0).random(120).round(3).tolist()
    labels = ["ab"[(probability > 0.5) != (index // 4 % 5 == 0)] for index, probability in enumerate(probabilities)]
    return {"label": labels, "p_a": [1 - probability for probability in probabilities], "p_b": probabilities}


@pytest.mark.parametrize("name", ["patient_id", "PatientID", "Subject ID", "participant_id", "MRN"])
def test_prefers_patient_column_to_group_column(columns, name, capsys):
    patients = [f"p{index // 4}" for index in range(120)]
    expected = uqbench.score(write_columns(**columns, group=patients))
    actual = uqbench.score(write_columns(group=[index % 3 for index in range(120)], **columns, **{name: patients}))
    assert actual.record["n_groups"] == 30
    assert actual.metrics == expected.metrics
    assert f"patients from {name!r}" in capsys.readouterr().err


def test_flags_select_patient_and_split_columns(columns, cli):
    path = write_columns(**columns, person=[index // 4 for index in range(120)], part=["train"] * 40 + ["test"] * 80)
    result = cli.json("score", path, "--patient-column", "Person", "--split-column", "part")
    assert (result["n_cases"], result["n_groups"]) == (80, 20)


def test_split_column_none_scores_all_rows(columns):
    assert uqbench.score(write_columns(**columns, subset=range(120)), split_column="none").record["n_cases"] == 120


def test_suggests_column_for_misspelt_name(columns, cli):
    path = write_columns(**columns, person=range(120))
    assert "Did you mean 'person'" in cli.error("score", path, "--patient-column", "persn")


def test_scores_test_rows_or_else_validation_rows(columns):
    expected = uqbench.score(write_columns(**{name: values[70:] for name, values in columns.items()}))
    actual = uqbench.score(write_columns(**columns, Split=["train"] * 30 + ["Val"] * 40 + ["test"] * 50))
    assert (actual.record["scored_on"], actual.metrics) == ("test", expected.metrics)
    actual = uqbench.score(write_columns(**columns, split=["train"] * 70 + ["val"] * 50))
    assert (actual.record["scored_on"], actual.metrics) == ("validation", expected.metrics)


@pytest.mark.parametrize(("split_name", "message"), [("train", "only training rows"), ("x", "line 2: split is 'x'")])
def test_rejects_split_without_scorable_rows(columns, split_name, message):
    with pytest.raises(uqbench.UqbenchError, match=message):
        uqbench.score(write_columns(**columns, split=[split_name] * 120))


@pytest.mark.parametrize(("name", "value"), [("p_value", 0.001), ("p_value", "<0.05"), ("p_artefact", 0.3)])
def test_ignores_p_column_that_is_not_a_class(columns, name, value):
    expected = uqbench.score(write_columns(**columns))
    actual = uqbench.score(write_columns(**{name: [value] * 120}, **columns))
    assert list(actual.record["data"]["classes"]) == ["a", "b"]
    assert actual.metrics == expected.metrics


def test_keeps_class_without_cases():
    assert list(
        score_csv_text("label,p_a,p_b,p_c\na,0.7,0.299,0.001\nb,0.2,0.8,0\n").record["data"]["classes"]
    ) == list("abc")
    assert "value" in score_csv_text("label,p_a,p_value\na,0.7,0.3\nvalue,0.2,0.8\n").record["data"]["classes"]
