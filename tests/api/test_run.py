import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import compute_within_fold_auroc, read_csv, read_probabilities

import uqbench
from uqbench.training import trainer


def count_cached_networks():
    return uqbench.cache_info()["kinds"]["networks"]["entries"]


def test_run_scores_predictions_and_updates_leaderboard(cli, tmp_path):
    run = cli.json("run", "--model", "toy", "--uq", "dropweak", "--data", "blobs", "--set", "data.unlabelled=20")
    rows = read_csv(f"{run['run_dir']}/predictions.csv")
    assert run["n_cases"] == len(rows) == 220
    assert len(run["folds"]) == 5
    assert run["ambiguous"]["n_cases"] == 20
    assert list(rows[0])[:7] == ["id", "group", "label", "p_c0", "p_c1", "uncertainty", "fold"]
    expected_auroc = compute_within_fold_auroc(
        [row["label"] == "c1" for row in rows], [float(row["p_c1"]) for row in rows], [row["fold"] for row in rows]
    )
    assert run["metrics"]["auroc"]["value"] == pytest.approx(expected_auroc)
    assert expected_auroc > 0.85
    for name in ("accuracy", "kappa", "uncertainty_auc"):
        assert run["metrics"][name]["low"] < run["metrics"][name]["value"] < run["metrics"][name]["high"]
    assert run["cost"]["parameters"] == 80 + 16 + 1168 + 32 + 34
    assert run["cost"]["flops"] == 2 * (81 * 8 * 9 + 16 * 16 * 72 + 32)
    leaderboard_text = "".join(path.read_text() for path in (tmp_path / "leaderboards").rglob("*.*"))
    assert f"{run['metrics']['accuracy']['value']:.3f}" in leaderboard_text
    assert "secret" not in leaderboard_text
    assert str(tmp_path) not in leaderboard_text


def test_prints_leading_metrics_in_order(cli):
    stdout = cli("run", "--model", "toy", "--uq", "softmax", "--data", "blobs", "--folds", 1).stdout
    assert stdout.index("Accuracy") < stdout.index("Kappa") < stdout.index("ECE") < stdout.index("Uncertainty-AUC")


def test_seed_determines_run_and_global_rng_is_unchanged(toy, monkeypatch, tmp_path):
    rng_state = torch.random.get_rng_state()
    result = toy("dropweak")
    assert torch.equal(rng_state, torch.random.get_rng_state())
    monkeypatch.setenv("UQBENCH_CACHE", str(tmp_path / "other"))
    assert (read_probabilities(result) == read_probabilities(toy("dropweak", out="again"))).all()
    other_seed_result = toy("dropweak", seed=1)
    assert (read_probabilities(result) != read_probabilities(other_seed_result)).any()
    assert result.leaderboard == other_seed_result.leaderboard


def test_cached_network_reproduces_predictions(toy):
    result = toy("dropweak")
    uqbench.cache_clear("predictions")
    assert (read_probabilities(result) == read_probabilities(toy("dropweak", out="again"))).all()


def test_each_changed_argument_gives_new_run(toy):
    changes = [{}, {"seed": 1}, {"uq": "mc-dropout"}, {"epochs": 2}, {"transforms": ["elastic"]}]
    changes += [{"settings": {key: 0.3}} for key in ("model.dropout", "data.noise", "train.lr")]
    results = [toy(**change) for change in changes]
    assert len({result.run_dir for result in results}) == len(changes)
    assert len({result.metrics["nll"]["value"] for result in results}) == len(changes)
    assert len({result.leaderboard for result in results}) == 2


def test_prediction_options_share_network(toy):
    for pass_count in (5, 50):
        assert toy("dropweak", settings={"uq.passes": pass_count}).record["samples"] == pass_count
    assert count_cached_networks() == 1


@pytest.mark.slow
def test_repeating_finished_run_avoids_slow_imports():
    arguments = "model='bnn-cnn', uq='softmax', epochs=1, folds=1, settings={'data.patients': 30}"
    has_slow_import = "bool({'torch', 'scipy.special'} & set(sys.modules))"
    script = f"import sys, uqbench; print(uqbench.run({arguments}).run_dir, {has_slow_import})"
    command = [sys.executable, "-c", script]
    run_path, has_slow_import_text = subprocess.check_output(command, text=True).split()
    assert has_slow_import_text == "True"
    assert subprocess.check_output(command, text=True).split() == [run_path, "False"]


def test_finished_run_restores_leaderboard_without_cache(toy):
    result = toy()
    uqbench.cache_clear()
    shutil.rmtree("leaderboards")
    assert toy().record == json.loads(json.dumps(result.record))
    assert count_cached_networks() == 0
    assert (result.leaderboard / "README.md").exists()


def test_validate_records_nothing_and_shares_network(toy, tmp_path):
    result = toy(validate=True)
    assert (result.record["scored_on"], result.run_dir) == ("validation", None)
    assert not (tmp_path / "leaderboards").exists()
    toy()
    assert count_cached_networks() == 1


def test_interrupted_run_resumes_to_equal_predictions(toy, monkeypatch, tmp_path):
    uninterrupted_result = toy("dropweak", settings={"train.patience": 3})
    monkeypatch.setenv("UQBENCH_CACHE", str(tmp_path / "other"))
    monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", 0)
    original_run_epoch = trainer.Trainer.run_epoch
    started_epochs = []

    def interrupt_third_epoch_once(self, epoch_index):
        started_epochs.append(epoch_index)
        if started_epochs == [0, 1, 2]:
            raise KeyboardInterrupt
        return original_run_epoch(self, epoch_index)

    monkeypatch.setattr(trainer.Trainer, "run_epoch", interrupt_third_epoch_once)
    with pytest.raises(KeyboardInterrupt):
        toy("dropweak", settings={"train.patience": 3}, out="again")
    resumed_result = toy("dropweak", settings={"train.patience": 3}, out="again")
    assert started_epochs == [0, 1, 2, 2, 3]
    assert (read_probabilities(uninterrupted_result) == read_probabilities(resumed_result)).all()


def test_divergence_fails_run(toy, tmp_path):
    with pytest.raises(uqbench.UqbenchError, match="diverged"):
        toy(settings={"train.lr": 1e30, "train.optimizer": "sgd"})
    assert not list(tmp_path.glob("runs/[!.]*"))


def test_phantom_labels_match_true_probabilities():
    from uqbench_plugins.datasets import PhantomOptions, phantom

    dataset = phantom.load_dataset(PhantomOptions(patients=3000), None)
    risks = np.array([case.truth[1] for case in dataset.cases])
    malignant_mask = np.array([case.label == "malignant" for case in dataset.cases])
    for quintile_indices in np.array_split(np.argsort(risks), 5):
        assert malignant_mask[quintile_indices].mean() == pytest.approx(risks[quintile_indices].mean(), abs=0.035)


def test_phantom_run_is_synthetic_and_has_truth_metrics(toy):
    result = toy(data="phantom")
    assert "(synthetic)" in (result.leaderboard / "README.md").read_text().replace("\\", "")
    assert 0 < result.metrics["truth_distance"]["value"] < 0.5
    assert result.metrics["best_accuracy"]["value"] > 0.7
