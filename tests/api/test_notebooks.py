"""In-memory data, results as DataFrames and plots, and calibrators fitted on a table of outputs."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from scipy.special import softmax
from scipy.stats import entropy
from sklearn.metrics import log_loss
from support import load_prepared_dataset, make_texture, save_image
from torch import nn

import uqbench
from uqbench import plots

pytestmark = pytest.mark.slow


def test_results_convert_to_frames_and_replace_paths(toy):
    settings = {"data.names": "<b>/007"}
    first = toy(settings=settings)
    second = toy("mc-dropout", settings=settings)
    assert len(repr(first)) < 150
    assert "<table" in first._repr_html_()
    assert uqbench.load(first.run_dir).metrics == pickle.loads(pickle.dumps(first)).metrics
    cases = first.predictions()
    assert set(cases["label"]) == {"<b>", "007"}
    assert ((cases["p_007"] > 0.5) == (cases["label"] == "007")).mean() == first.to_frame().loc["accuracy", "value"]
    run_frame = uqbench.to_frame([first, second.run_dir])
    board_frame = uqbench.to_frame(uqbench.leaderboard())
    assert run_frame.set_index("uq")["ece"].to_dict() == board_frame.set_index("uq")["ece"].to_dict()
    assert uqbench.compare([first, second])["pairs"]
    assert uqbench.score(first).metrics["ece"] == uqbench.score(cases).metrics["ece"] == first.metrics["ece"]


def test_every_plot_accepts_several_results_and_axes(toy):
    results = [toy("mc-dropout", settings={"sets.shifts": "blur"}, seed=seed) for seed in (0, 1)]
    for name in set(plots.__all__) - {"chains"}:
        ax = Figure().add_subplot()
        assert getattr(plots, name)(results, ax) is ax
        assert len(ax.child_axes) == 2 or any("seed 1" in text.get_text() for text in ax.get_legend().get_texts()), name
    ax = plots.risk_coverage({"mine": uqbench.score(results[0].predictions())}, Figure().add_subplot())
    assert ax.lines[0].get_ydata()[-1] == pytest.approx(1 - results[0].metrics["accuracy"]["value"])
    with pytest.raises(uqbench.UqbenchError, match="has no data for the plot"):
        plots.chains(results)


def test_arrays_and_torch_dataset_give_equal_results(toy):
    blobs = load_prepared_dataset("blobs")
    images = torch.tensor(np.array(blobs.images))
    labels = torch.tensor(blobs.labels)
    patients = np.arange(240) // 3
    representations = [
        (np.array(blobs.images[:, 0]), blobs.labels, patients),
        {"X": images, "y": labels.float(), "Patient ID": pd.Series(patients)},
        torch.utils.data.TensorDataset(images, labels, torch.tensor(patients)),
    ]
    results = [toy(data=data) for data in representations]
    assert results[0].metrics == results[1].metrics == results[2].metrics
    assert results[0].record["n_groups"] == results[0].record["n_cases"] / 3
    assert uqbench.report(results[2]).with_name("most-uncertain.png").exists()
    assert not uqbench.sweep(model="toy", uq="softmax,energy", data=representations[0], folds=1)["failed"]
    with pytest.raises(uqbench.UqbenchError, match="one value of labels"):
        toy(data=(images, labels[1:]))


def test_trained_module_gets_normalised_arrays_unchanged():
    module = nn.Sequential(nn.Flatten(), nn.Linear(784, 3))
    images = 2 * torch.randn(30, 1, 28, 28)
    data = {"images": images, "labels": np.arange(30) % 3, "split": ["test"] * 30}
    probabilities = uqbench.run(module, "softmax", data, trained=True).predictions()[["p_0", "p_1", "p_2"]]
    assert probabilities.to_numpy() == pytest.approx(module(images).softmax(1).detach(), abs=1e-5)
    with pytest.raises(uqbench.UqbenchError, match="order of its outputs"):
        uqbench.run(module, "softmax", data | {"labels": list("cab" * 10)}, trained=True)


def test_data_frame_and_its_csv_give_equal_results(toy):
    file_names = [f"{index}.png" for index in range(60)]
    frame = pd.DataFrame({"File": file_names, "label": [0, 1, None] * 20, "patient": np.arange(60) // 2})
    for index, file_name in enumerate(file_names):
        save_image(f"scans/{file_name}", make_texture(index))
    frame.to_csv("scans/t.csv", index=False)
    frame_result = toy(data=frame, data_root="scans", settings={"data.size": 28})
    csv_result = toy(data="table", data_root="scans/t.csv", settings={"data.size": 28})
    assert (frame_result.metrics, frame_result.leaderboard) == (csv_result.metrics, csv_result.leaderboard)
    assert uqbench.report(frame_result.run_dir).with_name("most-uncertain.png").exists()


def make_overconfident_table(row_count=4000, seed=0):
    """Return a table of logits whose optimal temperature is 3, with alternating validation and test rows."""
    rng = np.random.default_rng(seed)
    logits = 2 * rng.normal(size=(row_count, 3))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    frame = pd.DataFrame(3 * logits, columns=["p_a", "p_b", "p_c"])
    return frame.assign(
        label=np.array(list("abc"))[labels], patient=np.arange(row_count), split=["val", "test"] * (row_count // 2)
    )


def test_score_fits_only_on_validation_rows(cli):
    frame = make_overconfident_table()
    frame.to_csv("o.csv", index=False)
    result = cli.json(
        "score", "o.csv", "--logits", "--uq", "temperature+conformal", "--set", "conformal.alpha=0.2", "--report"
    )
    temperature = result["diagnostics"][0]["temperature"]
    assert temperature == pytest.approx(3, rel=0.1)
    test_rows = frame[frame["split"] == "test"]
    expected_nll = log_loss(test_rows["label"], softmax(test_rows.iloc[:, :3] / temperature, 1))
    assert result["metrics"]["nll"]["value"] == pytest.approx(expected_nll)
    assert result["metrics"]["coverage"]["value"] == pytest.approx(0.8, abs=0.04)
    frame.loc[test_rows.index, "label"] = "a"
    relabelled_result = uqbench.score(frame, logits=True, uq="temperature+conformal", settings={"conformal.alpha": 0.2})
    assert relabelled_result.record["diagnostics"] == result["diagnostics"]


def test_score_controls_error_of_retained_cases(cli):
    make_overconfident_table().to_csv("o.csv", index=False)
    result = uqbench.score("o.csv", logits=True, uq="risk-control", settings={"risk-control.error": 0.15})
    retained_cases = result.predictions().query("refer == 0")
    assert len(retained_cases) > 200
    assert (retained_cases[["p_a", "p_b", "p_c"]].idxmax(axis=1) != "p_" + retained_cases["label"]).mean() < 0.17
    assert "at most 5% error" in cli("score", "o.csv", "--logits", "--uq", "risk-control").stdout


@pytest.mark.parametrize(
    ("columns", "uq", "message"),
    [
        ({}, "mc-dropout", "needs the network"),
        ({"split": "test"}, "temperature", "no rows with the split val"),
        ({"split": "val"}, "temperature", "with val and test"),
        ({"patient": np.arange(100) // 2}, "temperature", "no test row has"),
    ],
)
def test_score_rejects_method_that_cannot_be_fitted(columns, uq, message):
    with pytest.raises(uqbench.UqbenchError, match=message):
        uqbench.score(make_overconfident_table(100).assign(**columns), logits=True, uq=uq)


def test_score_decomposes_entropy_of_samples(cli):
    frame = make_overconfident_table(300)
    logits = frame.iloc[:, :3].to_numpy() + np.random.default_rng(0).normal(size=(20, 300, 3))
    probabilities = softmax(logits, 2)
    shared_arrays = {"classes": list("abc"), "split": frame["split"].to_numpy(str)}
    np.savez("p.npz", samples=probabilities.swapaxes(0, 1), labels=frame["label"].to_numpy(str), **shared_arrays)
    np.savez("z.npz", logits=logits, labels=frame["label"].map("abc".index), patients=np.arange(300), **shared_arrays)
    test_probabilities = probabilities[:, 1::2]
    aleatoric = entropy(test_probabilities, axis=2).mean()
    total_entropy = entropy(test_probabilities.mean(0), axis=1).mean()
    expected = {"aleatoric": aleatoric, "epistemic": total_entropy - aleatoric}
    for arguments in (["p.npz"], ["z.npz", "--uq", "temperature", "--report"]):
        result = cli.json("score", *arguments)
        assert result["diagnostics"][-1] == pytest.approx(expected, abs=1e-6)
        assert result["samples"] == 20
        assert "mutual_information" in result["uncertainty_auc_by_score"]
    assert Path(result["report"]).with_name("aleatoric-epistemic.png").exists()
