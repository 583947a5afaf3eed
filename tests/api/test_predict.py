from pathlib import Path

import numpy as np
import pytest
from lidc_files import write_lidc_tree
from sklearn.metrics import roc_auc_score
from support import load_prepared_dataset, make_texture, read_csv, save_image

import uqbench
from uqbench.scoring.ambiguity import estimate_ood_metrics

pytestmark = pytest.mark.slow


def read_recorded_rows(result, fold):
    """Return the first five rows of `fold` in the run's predictions.csv."""
    return [row for row in read_csv(result.run_dir / "predictions.csv") if row["fold"] == str(fold)][:5]


def assert_matches_rows(output, rows):
    """Assert that the `output` of `predict` matches `rows` of predictions.csv."""
    for case, row in zip(output["predictions"], rows, strict=True):
        expected = {column.removeprefix("p_"): float(cell) for column, cell in row.items() if column.startswith("p_")}
        assert case["probabilities"] == pytest.approx(expected, abs=1e-5)
        assert case["uncertainty"] == pytest.approx(float(row["uncertainty"]), abs=1e-5)
        assert case["refer"] == (row["refer"] == "1")


@pytest.mark.parametrize("uq", ["dropweak+temperature", "laplace+ensemble+tta", "svm"])
def test_reproduces_predictions_without_data_or_cache(toy, uq, cli):
    for index in range(60):
        save_image(f"images/{'ab'[index % 2]}/{index}.png", make_texture(index, 50) // (1 + index % 2))
    settings = {"data.size": 32}
    if "ensemble" in uq:
        settings["uq.members"] = 2
    result = toy(uq, data="folder", data_root="images", folds=2, settings=settings, transforms=["retinex"])
    uqbench.cache_clear()
    Path("images").rename("moved")
    rows = read_recorded_rows(result, 1)
    images = [f"moved/{row['id']}" for row in rows]
    second_fold_output = cli.json("predict", result.run_dir, *images, "--fold", 1)
    assert_matches_rows(second_fold_output, rows)
    first_fold_output = uqbench.predict(result.run_dir, images)
    mean_output = uqbench.predict(result.run_dir, images, fold="all")
    assert (first_fold_output["folds"], mean_output["folds"]) == ([0], [0, 1])
    accuracy = np.mean(
        [
            (float(row["p_b"]) > 0.5) == (row["label"] == "b")
            for row in read_csv(result.run_dir / "predictions.csv")
            if row["fold"] == "0"
        ]
    )
    assert "fold 0 of 2" in first_fold_output["predictor"]
    assert f"Accuracy {accuracy:.3f}" in first_fold_output["predictor"]
    assert "never scored" in mean_output["predictor"]
    *fold_probabilities, mean_probabilities = (
        [case["probabilities"]["a"] for case in output["predictions"]]
        for output in (first_fold_output, second_fold_output, mean_output)
    )
    assert mean_probabilities == pytest.approx(np.mean(fold_probabilities, axis=0))
    assert "For research only" in cli("predict", result.run_dir, images[0]).stdout


def test_locates_nodule_by_slice_and_coordinates(toy, tmp_path, cli):
    data_root = write_lidc_tree(tmp_path / "scans", range(1, 13))
    result = toy(data="lidc", data_root=data_root, folds=2)
    row = next(row for row in read_recorded_rows(result, 0) if row["id"].endswith("n02"))
    slice_path = data_root / row["group"] / "a study" / "series" / "1-2.dcm"
    assert_matches_rows(uqbench.predict(result.run_dir, [f"{slice_path}@61,70"], fold=0), [row])
    assert "SLICE.dcm@ROW,COLUMN" in cli.error("predict", result.run_dir, slice_path)
    assert "no fold 2" in cli.error("predict", result.run_dir, slice_path, "--fold", 2)
    assert "nor 'all'" in cli.error("predict", result.run_dir, slice_path, "--fold", "mean")
    assert "not a run directory" in cli.error("predict", data_root, slice_path)


def test_reads_array_in_dataset_units(toy):
    result = toy(data="phantom")
    dataset = load_prepared_dataset("phantom")
    row = read_recorded_rows(result, 0)[0]
    np.save("case.npy", dataset.images[dataset.columns["id"].index(row["id"]), 0])
    assert_matches_rows(uqbench.predict(result.run_dir, ["case.npy"]), [row])


def test_extra_sets_do_not_change_test_metrics(toy):
    baseline = toy(folds=2)
    result = toy(folds=2, shift=True, ood="phantom")
    assert result.metrics == baseline.metrics
    assert len(result.record["shift"]) == 18
    assert result.record["ood"]["n_cases"] == 935
    assert len(uqbench.leaderboard()[0]["rows"]) == 1


def test_rejects_training_dataset_as_ood_set(toy):
    with pytest.raises(uqbench.UqbenchError, match="not out of distribution"):
        toy(ood="blobs")


def test_ood_metrics_match_scikit_learn():
    ood_scores = np.arange(80.5, 120)
    scores = np.r_[np.arange(100.0), ood_scores]
    ood_mask = np.arange(140) >= 100
    estimates = estimate_ood_metrics(scores, ood_mask, np.arange(140))
    assert estimates["ood_auroc"].value == pytest.approx(roc_auc_score(ood_mask, scores))
    assert estimates["fpr95"].value == (ood_scores <= 94).mean()
