"""The methods `hmc` and `metropolis`, which replace the model's head by a Bayesian one."""

import math

import numpy as np
import torch
from torch import Tensor

from uqbench import bar
from uqbench.nn import Fold, Images, Method, Prediction, Sampler, held_out_loss
from uqbench.scoring import bulk_ess, rhat
from uqbench_plugins.mcmc import ChainOptions, MetropolisOptions
from uqbench_plugins.mcmc.chains import HamiltonianChains, MarkovChains, RandomWalkChains
from uqbench_plugins.mcmc.posterior import Head, Posterior

CANDIDATE_PRIOR_SCALES = (0.03, 0.06, 0.12, 0.25, 0.5, 1.0, 2.0, 4.0)
MAX_RHAT = 1.05
"""The chains have converged if no monitored R-hat exceeds this."""
MAX_MONITORED_CASES = 128
_PRIOR_SELECTION_WARMUP_DRAWS = 50
_PRIOR_SELECTION_DRAWS = 40
_PREDICTION_CHUNK_SIZE = 1024


def fit_pca_projection(features: Tensor, component_count: int) -> dict[str, Tensor]:
    """Return the mean ("centre") and leading principal axes of `features`, scaled to a total variance of 1."""
    mean = features.mean(0)
    centred = (features - mean).cpu().double()
    variances, axes = torch.linalg.eigh(centred.T @ centred / len(centred))
    scale = variances[-component_count:].sum().clamp(min=1e-12).rsqrt()
    return {"centre": mean, "axes": (axes[:, -component_count:] * scale).to(features)}


def apply_pca_projection(features: Tensor, projection: dict[str, Tensor]) -> Tensor:
    """Apply a `projection` from `fit_pca_projection` to `features`, and append a column of ones."""
    components = (features - projection["centre"].to(features)) @ projection["axes"].to(features)
    return torch.cat([components, torch.ones_like(components[:, :1])], dim=1)


def draw_initial_positions(posterior: Posterior, rng: np.random.Generator) -> Tensor:
    """Draw a dispersed start for each chain from the prior, with standard deviations capped at 1."""
    precision = posterior.prior_precision
    return torch.from_numpy(rng.standard_normal(precision.shape)).to(precision) * precision.rsqrt().clamp(max=1)


class Hmc(Method):
    """Sample a Bayesian head on the principal components of the features, by Hamiltonian Monte Carlo (Neal 2011)."""

    options: ChainOptions
    by_finding = True
    exportable = True

    def make_chains(self, posterior: Posterior, rng: np.random.Generator) -> MarkovChains:
        """Create the chains that sample `posterior`."""
        trajectory_length = math.pi if posterior.head.hidden_count else math.pi / 2
        return HamiltonianChains(posterior, draw_initial_positions(posterior, rng), rng, trajectory_length)

    def sampler(self, fold: Fold) -> Sampler:
        state = fold.keep("mcmc", lambda: self._fit_head(fold))
        head = Head(state["axes"].shape[1] + 1, self.options.hidden, fold.task.classes)

        def sample(images: Images) -> Prediction:
            chunks = apply_pca_projection(fold.features(images).cpu(), state).split(_PREDICTION_CHUNK_SIZE)
            return Prediction.from_logits(
                torch.cat([head.compute_logits(state["draws"], chunk) for chunk in chunks], dim=1)
            )

        return sample

    def _fit_head(self, fold: Fold) -> dict[str, Tensor]:
        """Run the chains and report their diagnostics. Return the projection, and the retained weights ("draws")."""
        options = self.options
        # A chain is a long sequence of small operations, which is faster on the CPU than on a GPU.
        train_features = fold.features(fold.train.images).cpu()
        stop_features = fold.features(fold.stop.images).cpu()
        projection = fit_pca_projection(train_features, options.components)
        train_inputs = apply_pca_projection(train_features, projection)
        stop_inputs = apply_pca_projection(stop_features, projection)
        head = Head(train_inputs.shape[1], options.hidden, fold.task.classes)
        prior_scale = options.prior or _select_prior_scale(fold, head, train_inputs, stop_inputs)
        prior_scales = train_inputs.new_full((options.chains,), prior_scale)
        posterior = Posterior(head, train_inputs, fold.train.labels.cpu(), prior_scales)
        chains = self.make_chains(posterior, fold.rng("chains"))
        monitored_inputs = stop_inputs[:: math.ceil(len(stop_inputs) / MAX_MONITORED_CASES)]
        draws, traces, max_rhat = self._sample_until_converged(chains, head, monitored_inputs)
        if not max_rhat <= MAX_RHAT:  # A NaN also counts as not converged.
            fold.flag("not converged")
        if chains.divergence_count:
            fold.note("Some trajectories diverged; the record's diagnostics count them.")
        retained_draws = _subsample_draws(draws, options.samples)
        fold.report(
            prior=prior_scale,
            draws=draws.shape[1],
            rhat=max_rhat,
            ess=float(bulk_ess(traces).min()),
            divergences=int(chains.divergence_count),
            acceptance=float(torch.stack(chains.acceptance_probabilities).mean()),
            stop_nll=held_out_loss(head.compute_logits(retained_draws, stop_inputs), fold.stop.labels.cpu()),
        )
        fold.trace("mean log-odds on the stopping cases", traces[..., 0].mean(2))
        return projection | {"draws": retained_draws}

    def _sample_until_converged(
        self, chains: MarkovChains, head: Head, monitored_inputs: Tensor
    ) -> tuple[Tensor, np.ndarray, float]:
        """Warm up, then double the draws until R-hat is at most `MAX_RHAT` or there are `options.max_draws`.

        Return the draws `[chains, draws, weights]`, their traces on `monitored_inputs`, and the largest R-hat.
        """
        options = self.options
        with bar("Sampling the head", None) as report_progress:
            chains.warm_up(options.warmup)
            draws = chains.sample(options.draws)
            while True:
                draw_count = draws.shape[1]
                traces = _compute_traces(head, draws, monitored_inputs)
                max_rhat = float(rhat(traces).max())
                report_progress(f"{draw_count} draws, R-hat {max_rhat:.3f}")
                if max_rhat <= MAX_RHAT or draw_count >= options.max_draws:
                    return draws, traces, max_rhat
                new_draws = chains.sample(min(draw_count, options.max_draws - draw_count))
                draws = torch.cat([draws, new_draws], 1)


class Metropolis(Hmc):
    """Sample the same Bayesian head by random-walk Metropolis (Metropolis et al. 1953)."""

    options: MetropolisOptions
    exportable = True

    def make_chains(self, posterior: Posterior, rng: np.random.Generator) -> MarkovChains:
        return RandomWalkChains(posterior, draw_initial_positions(posterior, rng), rng, self.options.thin)


def _subsample_draws(draws: Tensor, max_count: int) -> Tensor:
    """Pool `draws`, `[chains, draws, weights]`, and return at most `max_count` evenly spaced ones."""
    pooled_draws = draws.flatten(0, 1)
    indices = torch.linspace(0, len(pooled_draws) - 1, min(max_count, len(pooled_draws))).round().long()
    return pooled_draws[indices]


def _compute_traces(head: Head, draws: Tensor, inputs: Tensor) -> np.ndarray:
    """Return the logit contrasts `[chains, draws, cases, contrasts]`.

    Unlike the weights, they are comparable between chains.
    """
    traces = [head.compute_logits(chain_draws, inputs) @ head.contrasts.to(inputs) for chain_draws in draws]
    return torch.stack(traces).cpu().numpy()


def _select_prior_scale(fold: Fold, head: Head, train_inputs: Tensor, stop_inputs: Tensor) -> float:
    """Run one short chain for each candidate scale, and return the scale with the lowest loss on the stopping cases.

    The training cases cannot select it: the body was trained on them, so their features separate too well.
    """
    posterior = Posterior(head, train_inputs, fold.train.labels.cpu(), train_inputs.new_tensor(CANDIDATE_PRIOR_SCALES))
    rng = fold.rng("prior")
    chains = HamiltonianChains(posterior, draw_initial_positions(posterior, rng), rng)
    chains.warm_up(_PRIOR_SELECTION_WARMUP_DRAWS)
    stop_labels = fold.stop.labels.cpu()
    draws = chains.sample(_PRIOR_SELECTION_DRAWS)
    losses = [held_out_loss(head.compute_logits(chain_draws, stop_inputs), stop_labels) for chain_draws in draws]
    return CANDIDATE_PRIOR_SCALES[int(np.argmin(losses))]
