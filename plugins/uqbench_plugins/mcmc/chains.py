"""Hamiltonian Monte Carlo (Neal 2011) and a random walk (Metropolis et al. 1953), with all chains in a batch."""

import math
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

DIVERGENCE_THRESHOLD = 1000.0
"""A trajectory whose energy increases by more than this is counted as divergent."""
MAX_LEAPFROG_STEPS = 64
_WARMUP_WINDOW_FRACTIONS = (0.15, 0.2, 0.3, 0.35)


class TargetDensity(Protocol):
    """The distribution to sample. Each method takes the positions of all chains, `[chains, dimensions]`."""

    def compute_log_density(self, weights: Tensor) -> Tensor:
        """Return the unnormalised log density, `[chains]`."""

    def compute_gradient(self, weights: Tensor) -> Tensor:
        """Return the gradient of the log density, `[chains, dimensions]`."""

    def estimate_precision(self, weights: Tensor) -> Tensor:
        """Return an approximate curvature for the mass matrix: `[chains, dimensions, dimensions]`, or its diagonal."""


class MarkovChains:
    """Base class of the samplers: the Metropolis step, and warm-up of each chain's step size and mass matrix.

    `initial_position` has the shape `[chains, dimensions]`.
    """

    target_acceptance = 0.8
    """The acceptance rate to which warm-up adapts the step size."""

    def __init__(self, target: TargetDensity, initial_position: Tensor, rng: np.random.Generator) -> None:
        self.target = target
        self.position = initial_position
        self.rng = rng
        self.log_density = target.compute_log_density(initial_position)
        self.step_size = torch.full_like(self.log_density, 0.1)
        self.divergence_count = torch.zeros((), device=initial_position.device)
        self.acceptance_probabilities: list[Tensor] = []
        self._set_mass_matrix(target.estimate_precision(initial_position))

    def step(self) -> Tensor:
        """Move to the next draw, and return each chain's acceptance probability."""
        raise NotImplementedError

    def warm_up(self, draw_count: int) -> None:
        """Adapt the step size over about `draw_count` draws, in four windows.

        Each window but the last ends by updating the mass matrix.
        """
        for window_index, fraction in enumerate(_WARMUP_WINDOW_FRACTIONS):
            is_last_window = window_index == len(_WARMUP_WINDOW_FRACTIONS) - 1
            self._run_warmup_window(max(4, round(fraction * draw_count)), adapt_mass_matrix=not is_last_window)
        self.divergence_count.zero_()

    def sample(self, draw_count: int) -> Tensor:
        """Return the next `draw_count` positions of each chain, `[chains, draws, dimensions]`."""
        positions = []
        for _ in range(draw_count):
            self.acceptance_probabilities.append(self.step())
            positions.append(self.position)
        return torch.stack(positions, dim=1)

    def _run_warmup_window(self, draw_count: int, *, adapt_mass_matrix: bool) -> None:
        """Adapt for `draw_count` draws, then set the step size and mass matrix to averages over the second half."""
        log_step_sizes = []
        precisions = []
        precision_interval = max(1, draw_count // 6)
        for draw_index in range(draw_count):
            acceptance_error = self.step() - self.target_acceptance
            self.step_size = self.step_size * torch.exp(acceptance_error * 2 / math.sqrt(draw_index + 1))
            self.step_size.clamp_(max=2)
            if draw_index >= draw_count // 2:
                log_step_sizes.append(self.step_size.log())
                if adapt_mass_matrix and (draw_count - 1 - draw_index) % precision_interval == 0:
                    precisions.append(self.target.estimate_precision(self.position))
        self.step_size = torch.stack(log_step_sizes).mean(0).exp()
        if precisions:
            self._set_mass_matrix(torch.stack(precisions).mean(0))

    def _set_mass_matrix(self, precision: Tensor) -> None:
        """Store a square root of the inverse of `precision`, so that sampling runs in about isotropic coordinates."""
        if precision.ndim == 2:
            self.covariance_root = precision.rsqrt()
        else:
            eigenvalues, eigenvectors = torch.linalg.eigh(precision.cpu().double())
            self.covariance_root = (eigenvectors * eigenvalues.clamp(min=1e-8).rsqrt()[:, None]).to(precision)

    def _apply_covariance_root(self, vectors: Tensor, *, transpose: bool = False) -> Tensor:
        """Multiply each chain's row of `vectors` by the square root of its covariance, or by that root's transpose."""
        root = self.covariance_root
        if root.ndim == 2:
            return vectors * root
        return (vectors[:, None] @ (root if transpose else root.mT))[:, 0]

    def _to_tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.position)

    def _accept_or_reject(self, proposal: Tensor, log_correction: Tensor | float, log_uniform: Tensor) -> Tensor:
        """Accept each chain's `proposal` with the Metropolis probability, and return the log acceptance ratio.

        `log_correction` is added to the difference of the log densities. `log_uniform` is the log of a uniform draw.
        """
        proposal_log_density = self.target.compute_log_density(proposal)
        log_ratio = (proposal_log_density - self.log_density + log_correction).nan_to_num_(-math.inf)
        accepted_mask = log_uniform < log_ratio
        self.position = torch.where(accepted_mask[:, None], proposal, self.position)
        self.log_density = torch.where(accepted_mask, proposal_log_density, self.log_density)
        return log_ratio


class HamiltonianChains(MarkovChains):
    """Hamiltonian Monte Carlo with a leapfrog integrator, and a jittered step size and trajectory length.

    `trajectory_length` is the mean length. For an isotropic Gaussian target, pi / 2 gives independent draws.
    """

    def __init__(
        self,
        target: TargetDensity,
        initial_position: Tensor,
        rng: np.random.Generator,
        trajectory_length: float = math.pi / 2,
    ) -> None:
        super().__init__(target, initial_position, rng)
        self.trajectory_length = trajectory_length

    def step(self) -> Tensor:
        length = self.trajectory_length * self.rng.uniform(0.6, 1.4)
        step_count = min(MAX_LEAPFROG_STEPS, math.ceil(length / float(self.step_size.median())))
        step_size = (self.step_size * self.rng.uniform(0.7, 1)).clamp_(max=length / step_count)[:, None]
        initial_momentum = self._to_tensor(self.rng.standard_normal(self.position.shape))
        position = self.position
        momentum = initial_momentum
        for step_index in range(step_count + 1):
            force = self._apply_covariance_root(self.target.compute_gradient(position), transpose=True)
            is_half_step = step_index in (0, step_count)
            momentum = momentum.addcmul(force, step_size, value=0.5 if is_half_step else 1.0)
            if step_index < step_count:
                position = position.addcmul(self._apply_covariance_root(momentum), step_size)
        kinetic_energy_decrease = 0.5 * (initial_momentum.square() - momentum.square()).sum(1)
        log_uniform = self._to_tensor(-self.rng.exponential(size=len(position)))
        log_ratio = self._accept_or_reject(position, kinetic_energy_decrease, log_uniform)
        self.divergence_count += (log_ratio < -DIVERGENCE_THRESHOLD).sum()
        return log_ratio.clamp(max=0).exp()


class RandomWalkChains(MarkovChains):
    """Random-walk Metropolis with Gaussian proposals. Each draw follows `thin` proposals."""

    target_acceptance = 0.234

    def __init__(
        self, target: TargetDensity, initial_position: Tensor, rng: np.random.Generator, thin: int = 1
    ) -> None:
        super().__init__(target, initial_position, rng)
        self.thin = thin

    def step(self) -> Tensor:
        noises = self._to_tensor(self.rng.standard_normal((self.thin, *self.position.shape))) * self.step_size[:, None]
        log_uniforms = self._to_tensor(-self.rng.exponential(size=(self.thin, len(self.position))))
        log_ratios = []
        for noise, log_uniform in zip(noises, log_uniforms, strict=True):
            proposal = self.position + self._apply_covariance_root(noise)
            log_ratios.append(self._accept_or_reject(proposal, 0.0, log_uniform))
        return torch.stack(log_ratios).clamp(max=0).exp().mean(0)
