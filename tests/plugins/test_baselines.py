"""The baseline methods, and their composition."""

import numpy as np
import pytest
import torch
from support import read_probabilities
from torch.distributions import Dirichlet, kl_divergence

import uqbench
from uqbench_plugins.baselines import EvidentialOptions, swag
from uqbench_plugins.baselines.evidential import Evidential, compute_kl_to_uniform
from uqbench_plugins.baselines.laplace import Curvature

pytestmark = pytest.mark.slow


def count_cached_networks():
    return uqbench.cache_info()["kinds"]["networks"]["entries"]


def test_methods_share_one_network_without_modifying_it(toy):
    expected = read_probabilities(toy())
    for uq in ("temperature", "mc-dropout", "laplace", "hmc", "tta", "conformal", "svm", "random-forest", "swag"):
        result = toy(uq, settings={"uq.hidden": 0} if uq == "hmc" else {})
        assert count_cached_networks() == 1, uq
        assert result.metrics["auroc"]["value"] > 0.8, uq
    single_member_result = toy("ensemble", settings={"uq.members": 1})
    assert count_cached_networks() == 1
    assert (read_probabilities(single_member_result) == expected).all()
    toy("ensemble", settings={"uq.members": 3})
    assert count_cached_networks() == 3


@pytest.mark.parametrize("uq", ["svm", "random-forest", "laplace", "evidential"])
def test_classifies_three_classes(toy, uq):
    result = toy(uq, settings={"data.classes": 3, "data.noise": 0.1}, epochs=15)
    assert result.metrics["accuracy"]["value"] > 0.85


def test_wrappers_multiply_the_sample_count(toy):
    record = toy("mc-dropout+ensemble+tta", settings={"uq.passes": 3, "uq.members": 2, "uq.views": 4}).record
    assert record["samples"] == 24
    assert record["uncertainty"] == "entropy"


def test_last_declared_score_is_the_headline_uncertainty(toy):
    record = toy("evidential+temperature").record
    assert record["metrics"]["uncertainty_auc"]["value"] == record["uncertainty_auc_by_score"]["vacuity"]


@pytest.mark.parametrize(
    ("uq", "model", "message"),
    [
        ("dropweak+hmc", "toy", "both sample the same head"),
        ("softmax+svm", "toy", "both sample the same head"),
        ("conformal+temperature", "toy", r"Write temperature\+conformal"),
        ("se-attention", "att-densenet", "already has squeeze-and-excitation"),
    ],
)
def test_rejects_invalid_composition_before_training(toy, uq, model, message):
    with pytest.raises(uqbench.UqbenchError, match=message):
        toy(uq, model, settings={} if model == "toy" else {"model.pretrained": False})
    assert count_cached_networks() == 0


@pytest.mark.parametrize(("class_count", "full", "case_count"), [(3, True, 40), (2, False, 40), (2, False, 3)])
def test_laplace_covariance_matches_exact_hessian(class_count, full, case_count):
    torch.manual_seed(0)
    inputs = torch.randn(case_count, 4).double()
    weights = torch.randn(class_count, 4).double()
    labels = torch.randint(class_count, (case_count,))

    def compute_loss(flat_weights):
        return torch.nn.functional.cross_entropy(inputs @ flat_weights.view(class_count, 4).T, labels, reduction="sum")

    hessian = torch.autograd.functional.hessian(compute_loss, weights.flatten())
    centring = torch.kron(torch.eye(class_count) - 1 / class_count, torch.eye(4)).double()
    expected = centring @ torch.linalg.inv(hessian + 0.7 * torch.eye(4 * class_count)) @ centring
    basis = torch.eye(4 * (class_count - 1)).double().view(-1, class_count - 1, 4)
    covariance_root = Curvature(inputs, weights, full=full).compute_weight_offsets(basis, 0.7).flatten(1)
    torch.testing.assert_close(covariance_root.T @ covariance_root, expected, atol=1e-6, rtol=0)


def test_swag_samples_have_expected_mean_and_covariance():
    torch.manual_seed(0)
    snapshots = torch.randn(5, 3)
    samples = torch.stack(list(swag.sample_swag_posterior(snapshots, 10_000, np.random.default_rng(0))))
    covariance = snapshots.T.cov()
    torch.testing.assert_close(samples.T.cov(), (covariance + covariance.diag().diag()) / 2, atol=0.08, rtol=0)
    torch.testing.assert_close(samples.mean(0), snapshots.mean(0), atol=0.05, rtol=0)


def test_evidential_loss_matches_torch_dirichlet():
    torch.manual_seed(0)
    alpha = 1 + 5 * torch.rand(4, 3)
    torch.testing.assert_close(compute_kl_to_uniform(alpha), kl_divergence(Dirichlet(alpha), Dirichlet(torch.ones(3))))
    actual = Evidential(EvidentialOptions()).loss(alpha.log(), torch.zeros(4, dtype=torch.long), 0.0)
    expected = -Dirichlet(alpha).sample((50_000,))[..., 0].log().mean(0)
    torch.testing.assert_close(actual, expected, atol=0.02, rtol=0)
