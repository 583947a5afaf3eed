"""The methods that change training: focal, label-smoothing, mixup, sngp and sghmc."""

import numpy as np
import pytest
import torch
from support import build_engine_and_fold, read_probabilities
from torch import nn

from uqbench.nn import Step
from uqbench_plugins import training
from uqbench_plugins.training import losses, sghmc, sngp


def test_focal_loss_matches_closed_form():
    logits = torch.tensor([[0.2, 0.8], [0.9, 0.1]]).log()
    actual = losses.Focal(training.FocalOptions(2)).loss(logits, torch.tensor([1, 1]), 0)
    assert actual.tolist() == pytest.approx([-0.04 * np.log(0.8), -0.81 * np.log(0.1)], rel=1e-5)


def test_label_smoothing_matches_closed_form():
    logits = torch.tensor([[0.2, 0.8]]).log()
    actual = losses.LabelSmoothing(training.SmoothingOptions(0.2)).loss(logits, torch.tensor([1]), 0)
    assert actual.item() == pytest.approx(-0.9 * np.log(0.8) - 0.1 * np.log(0.2))


def test_mixup_uses_one_weight_for_images_and_labels():
    _, fold = build_engine_and_fold()
    labels = torch.tensor([0, 1, 1, 0])
    images = labels.float().view(4, 1, 1, 1)
    batches = []
    step = Step(fold.network, images, labels, 0, backward=lambda *batch: batches.append(batch), update=lambda: None)
    losses.Mixup(training.MixupOptions(5)).training_step(step)
    mixed_images, mixed_labels = batches[0]
    assert mixed_images.flatten().tolist() == pytest.approx(mixed_labels[:, 1].tolist())
    assert 0 < mixed_labels[1, 1] < 1


@pytest.mark.parametrize("uq", ["focal", "label-smoothing"])
def test_loss_lowers_confidence_and_still_learns(toy, uq):
    baseline = toy("softmax", epochs=12)
    result = toy(uq, epochs=12)
    assert result.metrics["auroc"]["value"] > 0.85
    assert read_probabilities(result).max(1).mean() < read_probabilities(baseline).max(1).mean()


def test_spectral_norm_is_clipped_by_rescaling():
    layer = nn.Conv2d(4, 6, 3)
    layer.weight.data *= 50
    layer.register_buffer("singular_vector", torch.ones(6))
    initial_weight = layer.weight.detach().clone()
    for _ in range(200):
        sngp.clip_spectral_norm(2.0, layer, None)
    assert torch.linalg.matrix_norm(layer.weight.flatten(1), 2).item() == pytest.approx(2, rel=0.01)
    assert (layer.weight / initial_weight).std() < 1e-4


def test_random_features_approximate_rbf_kernel():
    inputs = nn.functional.layer_norm(torch.randn(1, 64) + 0.7 * torch.randn(5, 64), [64])
    features = sngp.RandomFeatures(64, 50_000)(inputs)
    expected = (-torch.cdist(inputs, inputs).square() / 128).exp()
    torch.testing.assert_close(features @ features.T, expected, atol=0.02, rtol=0)


@torch.no_grad()
def test_sngp_variance_is_higher_out_of_distribution():
    engine, fold = build_engine_and_fold("sngp", {"train.epochs": 8})
    sample = engine.composition.fit_sampler(fold)
    test_rows = engine.split.folds[0].test
    images = engine.get_images(test_rows)
    test_prediction = sample(images)
    noise_prediction = sample(images.changed(lambda batch, rows: (torch.rand_like(batch) > 0.5).float()))
    assert (test_prediction.probabilities.argmax(1) == engine.data.labels[test_rows]).mean() > 0.75
    assert np.median(noise_prediction.scores["gp_variance"]) > 1.5 * np.median(test_prediction.scores["gp_variance"])


def test_sghmc_samples_gaussian_posterior():
    """With 50 cases of mean 1 and unit noise, and a prior precision of 10, the posterior is N(5/6, 1/60)."""
    weights = nn.Parameter(torch.zeros(20_000))
    optimizer = sghmc.SghmcOptimizer([weights], training.SghmcOptions(lr=0.003, temperature=1, precision=10), 50)
    for _ in range(400):
        weights.grad = weights.detach() - 1
        optimizer.step()
    assert weights.mean().item() == pytest.approx(5 / 6, rel=0.03)
    assert weights.var().item() == pytest.approx(1 / 60, rel=0.03)
