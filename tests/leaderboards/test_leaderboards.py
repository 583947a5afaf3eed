"""Storing records, merging seeds, ranking, and the output formats of leaderboards."""

import copy
import csv
import io
import shutil

import numpy as np
import pytest

import uqbench
from uqbench.leaderboards import boards
from uqbench.results.record import parse_record
from uqbench.results.text import METRIC_TITLES


@pytest.fixture
def record(toy, tmp_path):
    return toy(out="source").record


def add_record(record, output_directory, uq, seed=0, data=None, **metric_values):
    """Store a copy of `record` with that method, seed, dataset name and `metric_values`."""
    record = copy.deepcopy(record) | {"uq": uq, "seed": seed}
    if data:
        record["data"]["name"] = data
    for name, value in metric_values.items():
        record["metrics"][name] = {"value": value, "low": value and value - 0.01, "high": value and value + 0.01}
    return boards.add_record(parse_record(record), output_directory)


def test_merges_seeds_and_skips_undefined_values(record, tmp_path):
    for seed, (accuracy, auc) in enumerate([(0.7, 0.8), (0.8, 0.9), (0.9, None)]):
        add_record(record, tmp_path, "a", seed, accuracy=accuracy, uncertainty_auc=auc)
    add_record(record, tmp_path, "b", uncertainty_auc=None)
    first, last = uqbench.leaderboard(metric="uncertainty_auc")[0]["rows"]
    assert first["metrics"]["accuracy"]["low"] == pytest.approx(0.8 - np.hypot(0.01, 4.302653 * 0.1 / 3**0.5))
    assert first["metrics"]["uncertainty_auc"]["value"] == pytest.approx(0.85)
    assert first["metrics"]["uncertainty_auc"]["seeds"] == 2
    assert (last["uq"], last["rank"]) == ("b", None)


def test_merged_intervals_stay_within_metric_limits(record, tmp_path):
    for seed, error in enumerate((0.01, 0.01, 0.3)):
        add_record(record, tmp_path, "a", seed, accuracy=1 - error, ece=error, nll=1 - error)
    metrics = uqbench.leaderboard()[0]["rows"][0]["metrics"]
    assert metrics["accuracy"]["high"] == 1
    assert metrics["ece"]["low"] == 0
    assert metrics["nll"]["high"] > 1


def test_clearly_worse_entry_is_not_tied(toy):
    for uq, settings in (("softmax", {}), ("mc-dropout", {}), ("softmax", {"train.lr": 1e-9})):
        toy(uq, folds=2, settings=settings)
    rows = uqbench.leaderboard(metric="nll")[0]["rows"]
    assert (rows[0]["tied"], rows[-1]["tied"], rows[-1]["settings"]) == (True, False, {"train.lr": 1e-9})


@pytest.mark.parametrize("output_format", ["markdown", "latex", "csv"])
def test_values_are_in_their_metric_columns(record, tmp_path, cli, output_format):
    values = {name: round(0.111 * (index + 1), 3) for index, name in enumerate(METRIC_TITLES)}
    add_record(record, tmp_path, "a", **values)
    text = cli("leaderboard", "--format", output_format).stdout
    if output_format == "csv":
        (row,) = csv.DictReader(io.StringIO(text))
        assert {name: float(row[name]) for name in values} == values
    else:
        text = text[text.index("Rank" if output_format != "latex" else "Model &") :]
        names = values if output_format != "latex" else ["accuracy", "auroc", "ece", "uncertainty_auc", "augrc"]
        for texts in ([METRIC_TITLES[name] for name in names], [f"{values[name]:.3f}" for name in names]):
            positions = [text.index(word) for word in texts]
            assert positions == sorted(positions)


def test_escapes_user_text_in_every_format(record, tmp_path, cli):
    record["model"] = "=1+1"
    add_record(record, tmp_path, "<script>[red]|a_{\\x}\x1b")
    outputs = {
        output_format: cli("leaderboard", "--format", output_format).stdout
        for output_format in ("markdown", "csv", "latex", "html")
    }
    assert r"&lt;script&gt;\[red\]\|a\_{\\x}" in outputs["markdown"]
    assert ",'=1+1," in outputs["csv"]
    assert r"\textless{}script\textgreater{}{[}red{]}\textbar{}a\_\{\textbackslash{}x\}" in outputs["latex"]
    assert outputs["html"].count("<script>") == 1
    assert "<script>[red]|a_{\\x} " in cli("leaderboard").stdout


def test_mean_ranks_across_datasets(record, tmp_path, cli):
    for data, order in (("x", "abc"), ("y", "bac"), ("z", "ab")):
        for index, uq in enumerate(order):
            add_record(record, tmp_path, uq, data=data, augrc=0.1 * (index + 1))
    ranks = cli.json("leaderboard")["mean_ranks"]
    assert [(row["uq"], round(row["mean_rank"], 2), row["datasets"]) for row in ranks] == [
        ("a", 1.33, 3),
        ("b", 1.67, 3),
        ("c", 3, 2),
    ]


def test_mean_ranks_allow_method_settings_and_need_two_datasets(record, tmp_path, cli):
    ensemble_record = record | {"changed": record["changed"] | {"ensemble.members": 3}}
    for data in "xy":
        add_record(record, tmp_path, "plain", data=data, augrc=0.2)
        add_record(ensemble_record, tmp_path, "ensemble", data=data, augrc=0.1)
    add_record(record, tmp_path, "once", data="x", augrc=0.01)
    assert [row["uq"] for row in cli.json("leaderboard")["mean_ranks"]] == ["ensemble", "plain"]


def test_loads_copied_records_and_warns_of_corrupt_ones(toy, tmp_path, capsys):
    board_directory = toy().leaderboard
    toy("mc-dropout", out="other")
    shutil.copytree("other/leaderboards", "leaderboards", dirs_exist_ok=True)
    for name, text in {"cut": '{"format": 1, "mo', "empty": '{"format": 1}', "newer": '{"format": 99}'}.items():
        (board_directory / "records" / f"{name}.json").write_text(text)
    (tmp_path / "leaderboards" / "README.md").write_text("User text")
    assert len(uqbench.leaderboard()[0]["rows"]) == 2
    stderr = capsys.readouterr().err
    assert all(f"{name}.json" in stderr for name in ("cut", "empty", "newer"))
    assert (tmp_path / "leaderboards" / "README.md").read_text() == "User text"
