from pathlib import Path

import pytest
from support import read_csv

import uqbench
from uqbench.data import write_table
from uqbench.results import text

pytestmark = pytest.mark.slow


def test_pools_seeds_and_agrees_with_leaderboard(toy, cli):
    entries = [("softmax", {}), ("mc-dropout", {}), ("softmax", {"train.lr": 1e-9})]
    runs = [toy(uq, folds=2, settings=settings, seed=seed).run_dir for seed in range(3) for uq, settings in entries]
    comparison = cli.json("compare", *runs, runs[0], "--metric", "nll")
    pairs = comparison["pairs"]
    assert [(len(pair["first_runs"]), len(pair["second_runs"])) for pair in pairs] == [(3, 3)] * 3
    rows = uqbench.leaderboard(metric="nll")[0]["rows"]
    for row in rows[1:]:
        difference = row["metrics"]["nll"]["value"] - rows[0]["metrics"]["nll"]["value"]
        (pair,) = [pair for pair in pairs if abs(pair["difference"]["value"]) == pytest.approx(difference)]
        assert not (row["tied"] and pair["p_holm"] < 0.05)
    tied_by_entry = {entry["name"].partition(" (")[0]: entry["tied"] for entry in comparison["entries"]}
    assert tied_by_entry == {text.format_entry_name(row): row["tied"] for row in rows}
    assert set(tied_by_entry.values()) == {True, False}
    assert "toy softmax (3 seeds" in cli("compare", *runs).stdout
    runs_of_one_entry = [runs[0], runs[3]]
    assert uqbench.compare(runs_of_one_entry)["pairs"][0]["first"] == runs[0].name


@pytest.mark.parametrize("metric", ["augrc", "uncertainty_auc", "ece"])
def test_is_invariant_to_uncertainty_scale(toy, metric):
    first_run = toy(folds=2, seed=0).run_dir
    second_run = toy(folds=2, seed=1).run_dir
    rows = [row | {"uncertainty": 100 * float(row["uncertainty"])} for row in read_csv(second_run / "predictions.csv")]
    write_table(Path("p.csv"), list(rows[0]), [row.values() for row in rows])
    scaled_run = uqbench.score("p.csv", keep=True, positive="c1").run_dir
    expected = uqbench.compare([first_run, second_run], metric=metric)["pairs"][0]
    actual = uqbench.compare([first_run, scaled_run], metric=metric)["pairs"][0]
    assert (actual["p"], actual["difference"]) == (expected["p"], expected["difference"])
    assert (expected["p"] < 0.05) == (expected["difference"]["low"] * expected["difference"]["high"] > 0)
