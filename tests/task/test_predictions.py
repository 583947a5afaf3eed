"""Pooling, subsampling and storing predictions."""

import copy
import tracemalloc

import numpy as np
import pytest
import torch
from support import build_engine_and_fold, load_prepared_dataset, read_csv
from torch import nn

import uqbench
from uqbench.config import registry
from uqbench.nn import Dropout, MaskedLinear, Method, Prediction, Stochastic, sample_passes
from uqbench.nn.stochastic import SamplingState
from uqbench.pipeline.composition import _sample_in_chunks
from uqbench.pipeline.predictor import Predictor


def test_pooling_keeps_calibrated_probabilities_and_sets():
    first = Prediction.from_logits([[0.0, 0.0]])
    first = first.revised(calibrated=torch.tensor([[0.9, 0.1]]), sets=torch.tensor([[1, 0]]))
    second = Prediction.from_logits(np.zeros((3, 1, 2))).revised(sets=np.array([[False, True]]), notes=["note"])
    pooled = Prediction.pooled([first, second])
    assert pooled.probabilities[0, 0] == pytest.approx(0.6)
    assert pooled.sets.tolist() == [[1, 1]]
    assert pooled.notes == ["note"]


def test_pooling_rejects_sets_in_only_some_parts():
    prediction = Prediction.from_logits([[0.0, 0.0]])
    with pytest.raises(uqbench.UqbenchError, match="all or none have sets"):
        Prediction.pooled([prediction.revised(sets=np.array([[True, False]])), prediction])


@pytest.mark.slow
def test_chunked_sampling_limits_memory_and_keeps_scores():
    engine, _ = build_engine_and_fold()
    images = engine.get_images(np.arange(240).repeat(2))
    draws = np.random.default_rng(0).normal(size=(1000, 1, 100))

    def predict_chunk(chunk):
        return Prediction.from_logits(draws * chunk.map(lambda batch: 5 * batch.mean((1, 2, 3))).numpy()[:, None])

    tracemalloc.start()
    actual = _sample_in_chunks(predict_chunk, 100, images)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 300 << 20
    assert actual.log_probabilities.shape == (40, 480, 100)
    assert actual.drawn == 1000
    expected = predict_chunk(images.take(slice(470, 480)))
    assert actual.probabilities[470:] == pytest.approx(expected.probabilities)
    for name, score in expected.uncertainties.items():
        assert actual.score(name)[470:] == pytest.approx(score), name


class Residual(nn.Module):
    def __init__(self, branch):
        super().__init__()
        self.branch = branch

    def forward(self, x):
        return x + self.branch(x.movedim(1, -1)).movedim(-1, 1)


@pytest.mark.parametrize("make_layer", [lambda: Dropout(0.5), lambda: MaskedLinear(nn.Linear(8, 8), 0.5)])
def test_passes_through_a_residual_branch_match_single_passes(make_layer):
    engine, fold = build_engine_and_fold(settings={"train.precision": "fp32"})
    network = fold.network
    images = engine.get_images(np.arange(7))
    layer = make_layer().eval()
    network.head[0] = nn.Identity()
    network.insert_after(network.stages[0], Residual(layer))
    samples = sample_passes(fold, Stochastic, 3)(images).samples
    noise = layer.draw(torch.zeros(9, 9, 8), 3, fold.rng("passes", "body.0.1.branch"))
    for index in range(3):
        layer.sampling = SamplingState(1, None, 7, noise[index : index + 1])
        with torch.no_grad():
            expected = network(images.batch(torch.arange(7))).softmax(1).numpy()
        assert samples[index] == pytest.approx(expected, abs=1e-5)


class StoredBias(Method):
    def sampler(self, fold):
        bias = fold.keep("weights", lambda: {"bias": torch.tensor([0.0, 1.0])})["bias"]
        base_sampler = super().sampler(fold)

        def predict_with_bias(images):
            prediction = base_sampler(images)
            return prediction.revised(calibrated=(torch.tensor(prediction.probabilities) + bias) / 2)

        return predict_with_bias


class Wrapper(Method):
    """Stores a value under the same key as `StoredBias`, which must not collide with it."""

    def wrap(self, fold, inner):
        assert list(fold.keep("weights", lambda: {"scale": torch.ones(1)})) == ["scale"]
        return inner(fold)


def test_stored_run_restores_each_methods_state(toy):
    plugin = registry.Plugin("stateful", "stateful", "0")
    registry.get_registry().plugins.append(plugin)
    for method in (StoredBias, Wrapper):
        registry.get_registry().register_spec("methods", uqbench.MethodSpec(method.__name__, "", method), plugin)
    result = toy("StoredBias+Wrapper+ensemble+conformal", settings={"uq.members": 2, "uq.alpha": 0.3})
    dataset = load_prepared_dataset("blobs")
    rows = read_csv(result.run_dir / "predictions.csv")
    paths = [f"{index}.npy" for index in range(len(rows))]
    for path, row in zip(paths, rows, strict=True):
        np.save(path, dataset.images[dataset.columns["id"].index(row["id"]), 0])
    predictions = uqbench.predict(result.run_dir, paths)["predictions"]
    for row, prediction in zip(rows, predictions, strict=True):
        assert 0.5 <= prediction["probabilities"]["c1"] == pytest.approx(float(row["p_c1"]), abs=1e-5)
        assert prediction["set"] == [name for name in ("c0", "c1") if row[f"set_{name}"] == "1"]


def test_case_is_referred_if_folds_disagree(toy, monkeypatch, cli):
    result = toy("conformal", folds=5)
    np.save("case.npy", load_prepared_dataset("blobs").images[0, 0])
    opposite_predictions = [
        Prediction(np.log([[[0.01, 0.99]]]), sets=[[False, True]]),
        Prediction(np.log([[[0.99, 0.01]]]), sets=[[True, False]]),
    ]
    monkeypatch.setattr("uqbench.pipeline.probe.check_probe", lambda *arguments: None)
    monkeypatch.setattr(Predictor, "predict", lambda self, images: copy.copy(opposite_predictions[self.fold.index % 2]))
    (prediction,) = uqbench.predict(result.run_dir, ["case.npy"], fold="all")["predictions"]
    assert (prediction["refer"], prediction["folds_agree"], prediction["set"]) == (True, False, ["c0", "c1"])
    assert prediction["uncertainty"] == pytest.approx(-0.598 * np.log(0.598) - 0.402 * np.log(0.402))
    assert "c0, c1" in cli("predict", result.run_dir, "case.npy", "--fold", "all").stdout
