"""Time the Bayesian heads: HMC against Pyro's NUTS, and last-layer Laplace against laplace-torch."""

import functools
import math

import numpy as np
import pyro
import torch
from common import PlainNetwork, format_mean_difference, make_unfitted_fold, print_comparison, time_call, train_fold
from laplace import Laplace
from pyro.infer import MCMC, NUTS
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from uqbench.nn import Labelled
from uqbench.scoring import bulk_ess
from uqbench_plugins.mcmc import ChainOptions, method
from uqbench_plugins.mcmc.posterior import Head, Posterior


def compare_mcmc(hidden_unit_count: int, peer_draw_count: int) -> None:
    """Compare the minimum ESS of the held-out predictions, per second of warm-up and sampling."""
    _, fold = train_fold("softmax")
    projection = method.fit_pca_projection(fold.features(fold.train.images), 32)
    train_features = method.apply_pca_projection(fold.features(fold.train.images), projection)
    held_out_features = method.apply_pca_projection(fold.features(fold.stop.images), projection)
    head = Head(33, hidden_unit_count, 2)
    labels = fold.train.labels
    options = ChainOptions(hidden_unit_count)
    posterior = Posterior(head, train_features, labels, train_features.new_ones(options.chains))
    prior_deviations = posterior.prior_precision[0].rsqrt()

    def sample_with_uqbench() -> Tensor:
        chains = method.Hmc(options).make_chains(posterior, np.random.default_rng(0))
        chains.warm_up(options.warmup)
        return chains.sample(500).cpu()

    def sample_pyro_model() -> None:
        weights = pyro.sample("w", pyro.distributions.Normal(0, prior_deviations).to_event(1))
        if hidden_unit_count:
            activations = torch.tanh(train_features @ weights[: head.hidden_weight_count].view(hidden_unit_count, 33).T)
        else:
            activations = train_features[:, :-1]
        log_odds = -math.sqrt(2) * (activations @ weights[head.hidden_weight_count : -1] + weights[-1])
        pyro.sample("y", pyro.distributions.Bernoulli(logits=log_odds).to_event(1), obs=labels.float())

    def sample_with_pyro(*, use_jit: bool) -> Tensor:
        pyro.set_rng_seed(0)
        kernel = NUTS(sample_pyro_model, jit_compile=use_jit, ignore_jit_warnings=True)
        sampler = MCMC(kernel, num_samples=peer_draw_count, warmup_steps=options.warmup, disable_progbar=True)
        sampler.run()
        return sampler.get_samples()["w"][None].cpu()

    def summarise_chains(seconds: float, chains: Tensor) -> tuple[float, Tensor]:
        """Return the minimum ESS per second, and each held-out case's mean probability."""
        draws = torch.stack(
            [head.compute_logits(chain, held_out_features.cpu()).softmax(2)[..., 1] for chain in chains]
        )
        return float(bulk_ess(draws.numpy()).min()) / seconds, draws.mean((0, 1))

    ess_rate, probabilities = summarise_chains(*time_call(sample_with_uqbench))
    workload = f"HMC, {'MLP' if hidden_unit_count else 'linear'} head"
    for use_jit in (False, True):
        peer_seconds, peer_chains = time_call(functools.partial(sample_with_pyro, use_jit=use_jit))
        peer_ess_rate, peer_probabilities = summarise_chains(peer_seconds, peer_chains)
        peer_name = f"Pyro NUTS, {'with its JIT' if use_jit else 'as documented'}"
        agreement = format_mean_difference(probabilities, peer_probabilities)
        print_comparison(workload, peer_name, ess_rate, peer_ess_rate, agreement, "ESS/s")


def make_loader(cases: Labelled) -> DataLoader:
    return DataLoader(TensorDataset(cases.images.batch(torch.arange(len(cases))), cases.labels), 64)


def compare_laplace() -> None:
    """Time the fit, the selection of the prior on held-out cases, and the prediction."""
    engine, fold = train_fold("laplace")
    test_rows = engine.split.folds[0].test
    unfitted_folds = [fold, make_unfitted_fold(engine), make_unfitted_fold(engine)]

    @torch.no_grad()
    def predict_with_uqbench() -> np.ndarray:
        return engine.composition.fit_sampler(unfitted_folds.pop())(engine.get_images(test_rows)).probabilities

    seconds, probabilities = time_call(predict_with_uqbench, 3)
    train_loader = make_loader(fold.train)
    tuning_loader = make_loader(fold.stop)
    prior_precision = fold.state.log.diagnostics[0]["precision"]
    test_images = engine.get_images(test_rows).batch(torch.arange(len(test_rows)))

    def predict_with_peer(model: PlainNetwork, *, tuned: bool) -> Tensor:
        posterior = Laplace(model, "classification")
        posterior.fit(train_loader)
        if tuned:
            posterior.optimize_prior_precision("glm", "marglik")
        else:
            posterior.optimize_prior_precision("glm", "gridsearch", val_loader=tuning_loader, grid_size=13)
        return posterior(test_images).detach().cpu()

    # The timed runs select their priors differently, so the probabilities are compared under uqbench's prior.
    reference_model = PlainNetwork(fold.network, tuned=False)
    reference = Laplace(reference_model, "classification", hessian_structure="full", prior_precision=prior_precision)
    reference.fit(train_loader)
    peer_probabilities = reference(test_images, link_approx="mc", n_samples=2000).detach().cpu()
    agreement = f"{format_mean_difference(probabilities, peer_probabilities)} under one prior"
    for tuned in (False, True):
        # laplace-torch cannot flatten channels-last weights, so only the images are in that layout.
        model = PlainNetwork(fold.network, tuned=tuned).to(memory_format=torch.contiguous_format)
        peer_seconds, _ = time_call(functools.partial(predict_with_peer, model, tuned=tuned))
        peer_name = f"laplace-torch, {'tuned' if tuned else 'as documented'}"
        print_comparison("Last-layer Laplace", peer_name, seconds, peer_seconds, agreement)


if __name__ == "__main__":
    compare_mcmc(0, 500)
    compare_mcmc(16, 200)
    compare_laplace()
