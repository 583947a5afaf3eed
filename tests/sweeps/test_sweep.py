import os
import subprocess
import sys
from pathlib import Path

import pytest

import uqbench
from uqbench.pipeline.job import Job

pytestmark = pytest.mark.slow

GRID = {"model": "toy", "uq": "softmax,mc-dropout,dropweak", "data": "blobs", "seeds": 2, "folds": 1}
WORKER_GRID = {"model": "bnn-cnn", "data": "phantom", "folds": 1, "device": "cpu", "settings": {"data.patients": 40}}


def count_cached_networks():
    return uqbench.cache_info()["kinds"]["networks"]["entries"]


def list_rankings(sweep):
    return [(row["uq"], row["rank"], row["tied"], row["metrics"]) for row in sweep["leaderboards"][0]["rows"]]


def test_trains_each_distinct_network_once():
    # uq.passes applies to two of the three methods, so there are five entries.
    plan = uqbench.sweep(**GRID, settings={"uq.passes": "5,10"}, dry_run=True)
    assert (len(plan["cells"]), plan["networks"]) == (10, 4)
    assert count_cached_networks() == 0
    sweep = uqbench.sweep(**GRID, settings={"uq.passes": [5, 10]})
    assert count_cached_networks() == 4
    assert [len(row["seeds"]) for row in sweep["leaderboards"][0]["rows"]] == [2] * 5


def test_flags_override_sweep_file(cli):
    Path("s.toml").write_text(
        'model = "toy"\ndata = "blobs"\nseeds = 3\n[set]\ntrain.lr = [0.01, 0.02]\n'
        '[[grid]]\nuq = ["softmax"]\n[[grid]]\nuq = "tta"\nset = {"tta.views" = [2, 3]}\n'
    )
    assert len(cli.json("sweep", "s.toml", "--dry-run")["cells"]) == 18
    assert "6 of 6 runs are pending, with 2 distinct" in cli("sweep", "s.toml", "--dry-run", "--seeds", 1).stdout


def test_suggests_key_for_misspelt_name(cli):
    Path("s.toml").write_text('modle = "toy"')
    assert "Did you mean 'model'" in cli.error("sweep", "s.toml")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"uq": "softmax,dropweak+hmc"}, "toy dropweak\\+hmc on blobs, seed 0: .*same head"),
        ({"uq": "softmax,hcm"}, "Unknown method"),
        ({"settings": {"uq.pases": 3}}, "Did you mean 'uq.passes'"),
        ({"settings": {"model.dropout": "0.2,0"}}, "needs a model with dropout"),
    ],
)
def test_validates_grid_before_training(overrides, message):
    with pytest.raises(uqbench.UqbenchError, match=message):
        uqbench.sweep(**GRID | overrides)
    assert count_cached_networks() == 0


def test_failed_run_does_not_stop_sweep(cli):
    arguments = ["--model", "toy", "--uq", "softmax", "--data", "blobs", "--folds", 1, "--set", "train.lr=1e30,0.02"]
    result = cli("sweep", *arguments, "--set", "train.optimizer=sgd")
    assert result.exit_code == 1
    assert "diverged" in result.stderr
    assert "1 of 2 runs failed" in result.stderr
    assert len(uqbench.leaderboard()[0]["rows"]) == 1


def test_interrupted_sweep_resumes_to_equal_leaderboard(monkeypatch, tmp_path):
    expected = list_rankings(uqbench.sweep(**GRID, out="uninterrupted"))
    monkeypatch.setenv("UQBENCH_CACHE", str(tmp_path / "other"))
    original_finish = Job.finish
    calls = []

    def interrupt_fourth_call(self, **arguments):
        calls.append(self)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return original_finish(self, **arguments)

    monkeypatch.setattr(Job, "finish", interrupt_fourth_call)
    with pytest.raises(KeyboardInterrupt):
        uqbench.sweep(**GRID)
    for _ in range(2):
        assert list_rankings(uqbench.sweep(**GRID)) == expected
    assert len(calls) == 7


def test_sweep_runs_with_workers():
    sweep = uqbench.sweep(**WORKER_GRID, uq="softmax,mc-dropout", seeds=2, epochs=1, workers=2)
    assert sweep["failed"] == 0
    assert count_cached_networks() == 2
    assert all(run["run_dir"] for run in sweep["cells"])


def test_training_fractions_share_leaderboard():
    sweep = uqbench.sweep(**GRID | {"uq": "softmax", "seeds": 1}, settings={"train.fraction": [0.25, 1]})
    assert len({row["metrics"]["nll"]["value"] for row in sweep["leaderboards"][0]["rows"]}) == 2


def test_publishing_twice_makes_no_duplicates(toy):
    toy()
    toy("mc-dropout")
    for _ in range(2):
        subprocess.run([sys.executable, "-m", "uqbench", "leaderboard", "--wandb"], check=True)
    wandb_logs = [path.read_bytes() for path in Path("wandb").glob("offline-run-*/run-*.wandb")]
    assert len(wandb_logs) == 3
    assert sum(b"accuracy_chart" in log for log in wandb_logs) == 1
    for private_text in ("secret-", str(Path.home()), os.getcwd()):
        assert not any(private_text.encode() in log for log in wandb_logs)
