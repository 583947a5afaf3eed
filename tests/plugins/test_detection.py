"""The out-of-distribution detectors, compared with scikit-learn and closed forms."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import logsumexp
from sklearn.covariance import OAS, EmpiricalCovariance
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize
from support import ROOT, build_engine_and_fold, read_csv, read_probabilities, save_image

import uqbench
from uqbench.config import registry
from uqbench.nn import Method, Prediction
from uqbench.training import features

pytestmark = pytest.mark.slow


@torch.no_grad()
def score_test_images(uq, **method_options):
    """Fit `uq` to the toy data, and return its headline scores of the test images, the fold, and those images."""
    settings = {f"uq.{name}": value for name, value in method_options.items()}
    engine, fold = build_engine_and_fold(uq, settings | {"train.precision": "fp32"})
    images = engine.get_images(engine.split.folds[0].test)
    scores = engine.composition.fit_sampler(fold)(images).score(engine.composition.uncertainty)
    return scores, fold, images


@pytest.mark.parametrize(("uq", "reduce_logits"), [("energy", logsumexp), ("max-logit", np.max)])
def test_logit_score_matches_closed_form(uq, reduce_logits):
    actual, fold, images = score_test_images(uq)
    assert actual == pytest.approx(-reduce_logits(images.map(fold.network).numpy(), axis=1), abs=1e-5)


def test_knn_matches_scikit_learn():
    actual, fold, images = score_test_images("knn", k=3)
    train_features = normalize(fold.features(fold.train.images).double().numpy())
    test_features = normalize(fold.features(images).double().numpy())
    distances, _ = NearestNeighbors(n_neighbors=3).fit(train_features).kneighbors(test_features)
    assert actual == pytest.approx(distances[:, -1], abs=1e-3)


@pytest.mark.parametrize(("method_options", "estimator_class"), [({}, OAS), ({"shrinkage": 0}, EmpiricalCovariance)])
def test_mahalanobis_sums_over_the_stages(method_options, estimator_class):
    actual, fold, images = score_test_images("mahalanobis", **method_options)
    network = fold.network

    def compute_first_stage_features(batch):
        return network.body[0]((batch - network.mean) / network.deviation).mean((2, 3))

    labels = fold.train.labels.numpy()
    expected = 0
    for compute_features in (compute_first_stage_features, network.features):
        train_features = fold.train.images.map(compute_features).double().sqrt().numpy()
        test_features = images.map(compute_features).double().sqrt().numpy()
        class_means = np.array([train_features[labels == label].mean(0) for label in range(2)])
        estimator = estimator_class(assume_centered=True).fit(train_features - class_means[labels])
        squared_distances = [estimator.mahalanobis(test_features - mean) for mean in class_means]
        expected += np.min(squared_distances, axis=0) / train_features.shape[1]
    assert actual == pytest.approx(expected, rel=0.01)


def test_vim_matches_closed_form():
    actual, fold, images = score_test_images("vim", dimensions=3)
    weight, bias = (parameter.detach().double().numpy() for parameter in fold.network.head[-1].parameters())
    origin = -np.linalg.pinv(weight) @ bias
    train_features = fold.features(fold.train.images).double().numpy() - origin
    test_features = fold.features(images).double().numpy() - origin
    residual_basis = np.linalg.svd(train_features)[2][3:].T
    scale = (train_features @ weight.T).max(1).mean() / np.linalg.norm(train_features @ residual_basis, axis=1).mean()
    virtual_logits = scale * np.linalg.norm(test_features @ residual_basis, axis=1)
    assert actual == pytest.approx(virtual_logits - logsumexp(test_features @ weight.T, axis=1), abs=1e-3)


@pytest.mark.parametrize(("uq", "base_score"), [("guard+temperature", "entropy"), ("guard+energy", "energy")])
def test_guard_raises_uncertainty_only_for_outliers(toy, uq, base_score):
    for index in range(40):
        pixels = np.random.default_rng(index).integers(0, 2, (28, 28), np.uint8) * 255
        save_image(f"other/{'ab'[index % 2]}/{index}.png", pixels)
    result = toy(uq, folds=2, ood="folder", ood_root="other", settings={"data.patients": 300})
    rows = read_csv(result.run_dir / "predictions.csv")
    assert np.mean([row["uncertainty"] == row[f"u_{base_score}"] for row in rows]) > 0.85
    assert all(float(row["uncertainty"]) >= float(row[f"u_{base_score}"]) for row in rows)
    assert result.sets["folder"]["metrics"]["ood_auroc"]["value"] > 0.95


def test_methods_share_one_forward_pass_per_set(toy, monkeypatch):
    pass_count = 0
    original_function = features.compute_stage_features

    def count_pass(*arguments):
        nonlocal pass_count
        pass_count += 1
        return original_function(*arguments)

    monkeypatch.setattr(features, "compute_stage_features", count_pass)
    expected_count = 4 + 18  # The training, validation, test and probe images, and the shifted sets.
    toy("knn", shift=True)
    assert pass_count == expected_count
    toy("mahalanobis", shift=True)
    toy("temperature+guard", shift=True)
    cached_result = toy("softmax", shift=True)
    assert pass_count == expected_count
    uqbench.cache_clear("features", "predictions")
    uncached_result = toy(shift=True, out="other")
    assert (read_probabilities(uncached_result) == read_probabilities(cached_result)).all()
    assert uncached_result.sets == cached_result.sets


@pytest.mark.parametrize(
    "mutate_body",
    [
        lambda body: body[0][0].weight.data.neg_(),
        lambda body: body[0][0].weight.neg_(),
        lambda body: body.train(),
        lambda body: body.register_forward_hook(lambda layer, inputs, output: -output),
    ],
)
def test_mutated_network_does_not_affect_other_methods(toy, mutate_body):
    class MutatingMethod(Method):
        def sampler(self, fold):
            mutate_body(fold.network.body)
            return lambda images: Prediction.from_logits(fold.network.head(fold.features(images)))

    mutated_result = toy(MutatingMethod)
    softmax_result = toy()
    uqbench.cache_clear("features", "predictions")
    assert (read_probabilities(softmax_result) == read_probabilities(toy(out="again"))).all()
    assert (read_probabilities(softmax_result) != read_probabilities(mutated_result)).any()


def test_user_plugin_overrides_bundled_method(toy, cli, capsys):
    uqbench.add_plugin(ROOT / "examples" / "mahalanobis.py")
    assert "mahalanobis is taken from mahalanobis.py" in capsys.readouterr().err
    result = toy("mahalanobis")
    assert result.record["uncertainty"] == "distance"
    registry.get_registry().remove_plugin(registry.get_registry().get_entry("methods", "mahalanobis").plugin)
    assert toy("mahalanobis").record["uncertainty"] == "mahalanobis"
    np.save(Path("case.npy"), np.zeros((28, 28), np.uint8))
    assert "came from a plugin of your own" in cli.error("predict", result.run_dir, "case.npy")
