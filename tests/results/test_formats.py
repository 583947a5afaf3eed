"""Files in every released format still open. Never regenerate a fixture: add new ones for a new format."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, read_csv

import uqbench
from uqbench.data import store
from uqbench.results import migrations, record

pytestmark = pytest.mark.slow


def copy_fixture(name):
    """Copy the fixture `name` to ./old, load its plugin, and return its run directory."""
    shutil.copytree(ROOT / "tests" / "fixtures" / name, "old")
    uqbench.add_plugin("old/small.py")
    return next(Path("old/runs").iterdir())


def assert_scores_match_leaderboard(run_directory, data):
    (board,) = uqbench.leaderboard(out="old")
    metrics = uqbench.score(run_directory / "predictions.csv").metrics
    stored_values = {name: metric["value"] for name, metric in board["rows"][0]["metrics"].items() if name in metrics}
    assert len(stored_values) >= 18
    assert stored_values == pytest.approx({name: metrics[name]["value"] for name in stored_values})
    assert board["data"]["fingerprint"] == data.fingerprint
    assert [board["name"]] == [path.name for path in Path("old/leaderboards").iterdir() if path.is_dir()]


def assert_predictions_are_reproduced(run_directory, data):
    for row in read_csv(run_directory / "predictions.csv")[:3]:
        np.save("case.npy", data.images[data.columns["id"].index(row["id"]), 0])
        (prediction,) = uqbench.predict(run_directory, ["case.npy"])["predictions"]
        assert prediction["probabilities"]["malignant"] == pytest.approx(float(row["p_malignant"]), abs=1e-5)


@pytest.mark.parametrize("name", ["format1", "format1-calibrated", "format1-int8", "format2", "format3", "format4"])
def test_stored_run_is_usable_and_stays_unmodified(name):
    run_directory = copy_fixture(name)
    original_contents = {path: path.read_bytes() for path in Path("old").rglob("*.json")}
    data = store.read_dataset(Path("old/prepared"))
    assert_scores_match_leaderboard(run_directory, data)
    assert_predictions_are_reproduced(run_directory, data)
    assert "most-uncertain" in uqbench.report(run_directory).read_text()
    assert all(path.read_bytes() == content for path, content in original_contents.items())


@pytest.mark.parametrize(("name", "input_name"), [("images", "case.npy"), ("tables", "outputs.csv")])
def test_stored_derived_run_predicts_and_reports(name, input_name):
    copy_fixture("format4-derived")
    expected = json.loads(Path("old/expected.json").read_text())[name]
    (actual,) = uqbench.predict(f"old/runs/{name}", f"old/{input_name}")["predictions"]
    assert actual["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-5)
    assert [actual.get(key) for key in ("class", "refer", "set")] == [
        expected.get(key) for key in ("class", "refer", "set")
    ]
    assert "was adapted to" in uqbench.report(f"old/runs/{name}").read_text()


def test_protocols_are_never_ranked_together(cli):
    old_record = record.to_builtins(record.read_record(copy_fixture("format1") / "record.json"))
    settings = {"data.patients": 20, "train.precision": "fp32", "train.lr": 0.03}
    new_record = uqbench.run("small", old_record["uq"], "phantom", settings=settings, folds=1, out="old").record
    assert new_record["cases"] == old_record["cases"]
    assert new_record["split"] == old_record["split"]
    boards = uqbench.leaderboard(out="old")
    assert sorted((board["protocol"], len(board["rows"])) for board in boards) == [(1, 1), (record.PROTOCOL, 1)]
    assert cli("leaderboard", "--out", "old").stdout.count("protocol 1") == 1


def test_format_1_migration_masks_private_text(cli):
    copy_fixture("format1")
    (path,) = Path("old").glob("leaderboards/*/records/*.json")
    values = json.loads(path.read_text())
    for key in ("settings", "changed"):
        values[key]["data.patient_pattern"] = "(SECRET-1)"
    values["notes"].append("Shortcut: secret_column alone tells benign from the rest, with AUC 0.90.")
    path.write_text(json.dumps(values))
    # The second seed states the settings that the first one implies, so both belong to one row.
    values["settings"] |= {"train.average": 0.0, "train.soft_labels": "none"}
    path.with_name("other.json").write_text(json.dumps(values | {"seed": 1}))
    output = cli.json("leaderboard", "--out", "old")
    assert [row["seeds"] for row in output["leaderboards"][0]["rows"]] == [[0, 1]]
    assert "secret" not in json.dumps(output).lower()


@pytest.mark.parametrize("pattern", ["leaderboards/*/records/*.json", "tests/fixtures/format*/runs/*/record.json"])
def test_schema_round_trips_stored_records(pattern):
    paths = list(ROOT.glob(pattern))
    assert paths
    for path in paths:
        expected = json.loads(path.read_text())
        while expected["format"] in migrations.RECORD_MIGRATIONS:
            expected = migrations.RECORD_MIGRATIONS[expected["format"]](expected)
        assert record.to_builtins(record.read_record(path)) == expected, path


def test_error_names_record_field_of_wrong_type():
    path = copy_fixture("format2") / "record.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"seed": "first"}))
    with pytest.raises(uqbench.UqbenchError, match=r"record\.json is not a readable .* at `\$\.seed`"):
        record.read_record(path)
