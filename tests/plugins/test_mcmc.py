"""The MCMC samplers, and the posterior of the Bayesian head."""

import numpy as np
import pytest
import torch

from uqbench.scoring import rhat
from uqbench_plugins.mcmc.chains import HamiltonianChains, RandomWalkChains
from uqbench_plugins.mcmc.posterior import Head, Posterior

pytestmark = pytest.mark.slow


class GaussianTarget:
    """A correlated, badly scaled Gaussian that gives the sampler only the diagonal of its precision."""

    mean = torch.tensor([1.0, -2.0, 30.0])
    stds = torch.tensor([0.1, 1.0, 10.0])
    correlation = torch.tensor([[1, 0.7, 0], [0.7, 1, -0.3], [0, -0.3, 1]])
    precision = torch.linalg.inv(correlation * stds * stds[:, None])

    def compute_log_density(self, positions):
        return 0.5 * ((positions - self.mean) * self.compute_gradient(positions)).sum(1)

    def compute_gradient(self, positions):
        return (self.mean - positions) @ self.precision

    def estimate_precision(self, positions):
        return self.precision.diag().expand(len(positions), -1)


@pytest.mark.parametrize(("chains_class", "arguments"), [(HamiltonianChains, {}), (RandomWalkChains, {"thin": 10})])
def test_chains_recover_gaussian_moments(chains_class, arguments):
    chains = chains_class(GaussianTarget(), torch.zeros(16, 3), np.random.default_rng(0), **arguments)
    chains.warm_up(150)
    draws = (chains.sample(1000) - GaussianTarget.mean) / GaussianTarget.stds
    torch.testing.assert_close(draws.flatten(0, 1).mean(0), torch.zeros(3), atol=0.05, rtol=0)
    torch.testing.assert_close(draws.flatten(0, 1).T.cov(), GaussianTarget.correlation, atol=0.06, rtol=0)
    assert rhat(draws.numpy()).max() < 1.02
    assert chains.divergence_count == 0


def simulate_classification_data(class_count):
    """Return inputs `[80, 5]` that end in a column of ones, and labels from a random softmax regression."""
    torch.manual_seed(0)
    inputs = torch.cat([torch.randn(80, 4), torch.ones(80, 1)], dim=1)
    labels = torch.distributions.Categorical(logits=inputs @ torch.randn(5, class_count)).sample()
    return inputs, labels


@pytest.mark.parametrize(("hidden_count", "class_count"), [(0, 2), (0, 4), (3, 2), (3, 4)])
def test_posterior_derivatives_match_autograd(hidden_count, class_count):
    inputs, labels = simulate_classification_data(class_count)
    head = Head(5, hidden_count, class_count)
    posterior = Posterior(head, inputs, labels, torch.ones(4))

    def compute_log_density(weights):
        activations = inputs
        if hidden_count:
            hidden_weights = weights[: head.hidden_weight_count].view(-1, 5)
            activations = torch.cat([torch.tanh(inputs @ hidden_weights.T), inputs[:, -1:]], 1)
        logits = activations @ weights[head.hidden_weight_count :].view(class_count - 1, -1).T @ head.contrasts.T
        log_prior = -(weights**2 * posterior.prior_precision[0]).sum() / 2
        return log_prior - torch.nn.functional.cross_entropy(logits, labels, reduction="sum")

    weights = torch.randn(4, head.weight_count)
    tolerances = {"atol": 2e-3, "rtol": 1e-4}
    expected_log_densities = torch.vmap(compute_log_density)(weights)
    torch.testing.assert_close(posterior.compute_log_density(weights), expected_log_densities, **tolerances)
    expected_gradients = torch.vmap(torch.func.grad(compute_log_density))(weights)
    torch.testing.assert_close(posterior.compute_gradient(weights), expected_gradients, **tolerances)
    if not hidden_count:
        hessian = torch.autograd.functional.hessian(compute_log_density, weights[0])
        torch.testing.assert_close(posterior.estimate_precision(weights)[0], -hessian, **tolerances)


def test_linear_head_matches_pyro_nuts():
    from pyro.infer import MCMC, NUTS

    inputs, labels = simulate_classification_data(3)
    prior_stds = torch.tensor([1.0, 1, 1, 1, 2])

    def compute_potential(parameters):
        """Return the negative log posterior, up to a constant. Tracing a Pyro model costs several times as much."""
        weights = parameters["w"]
        negative_log_likelihood = torch.nn.functional.cross_entropy(inputs @ weights.T, labels, reduction="sum")
        return negative_log_likelihood + (weights / prior_stds).square().sum() / 2

    reference = MCMC(
        NUTS(potential_fn=compute_potential),
        num_samples=400,
        warmup_steps=150,
        initial_params={"w": torch.zeros(3, 5)},
        disable_progbar=True,
    )
    reference.run()
    reference_probabilities = (inputs @ reference.get_samples()["w"].mT).softmax(2)
    standard_error = reference_probabilities.std(0).mean() / len(reference_probabilities) ** 0.5

    head = Head(5, 0, 3)
    posterior = Posterior(head, inputs, labels, torch.ones(4))
    chains = HamiltonianChains(posterior, torch.zeros(4, 10), np.random.default_rng(0))
    chains.warm_up(100)
    actual = head.compute_logits(chains.sample(500).flatten(0, 1), inputs).softmax(2).mean(0)
    assert (actual - reference_probabilities.mean(0)).abs().mean() < 2 * standard_error < 0.01


def test_unconverged_chains_stop_at_max_draws_and_flag(toy):
    result = toy("metropolis", settings={"uq.thin": 1, "uq.draws": 8, "uq.max_draws": 40, "uq.prior": 1})
    (diagnostics,) = result.record["diagnostics"]
    assert diagnostics["draws"] == 40
    assert diagnostics["rhat"] > 1.05
    assert result.record["flags"] == ["not converged"]
    assert "not converged" in (result.leaderboard / "README.md").read_text()


def test_default_head_converges(toy):
    record = toy("hmc").record
    (diagnostics,) = record["diagnostics"]
    assert diagnostics["rhat"] <= 1.05
    assert diagnostics["ess"] > 100
    assert diagnostics["divergences"] == 0
    assert record["flags"] == []
