"""Rank-normalised split R-hat and bulk effective sample size (Vehtari et al. 2021, arXiv:1903.08008)."""

import numpy as np

from uqbench.scoring.base_rows import ratio


def _split_chains(draws: np.ndarray) -> np.ndarray:
    """Return `[quantities, half chains, draws]` from `draws`, which is `[chains, draws, ...]`."""
    half_length = draws.shape[1] // 2
    halves = np.concatenate([draws[:, :half_length], draws[:, -half_length:]]).reshape(2 * len(draws), half_length, -1)
    return np.ascontiguousarray(np.moveaxis(halves, -1, 0), dtype=float)


def _rank_normalise(chains: np.ndarray) -> np.ndarray:
    """Return the normal scores of each quantity's ranks among all its `chains`."""
    from scipy import special, stats

    flat = chains.reshape(len(chains), -1)
    ranks = stats.rankdata(flat, axis=1)
    return np.asarray(special.ndtri((ranks - 3 / 8) / (flat.shape[1] + 1 / 4))).reshape(chains.shape)


def _compute_variances(chains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each quantity's within-chain and pooled variance. Both are 0 if each of its chains is constant."""
    draw_count = chains.shape[2]
    varying_mask = np.ptp(chains, axis=2).max(1) > 0
    within_variance = chains.var(2, ddof=1).mean(1)
    pooled_variance = within_variance * (draw_count - 1) / draw_count + chains.mean(2).var(1, ddof=1)
    return within_variance * varying_mask, pooled_variance * varying_mask


def _compute_rank_rhat(chains: np.ndarray) -> np.ndarray:
    within_variance, pooled_variance = _compute_variances(_rank_normalise(chains))
    return np.asarray(np.sqrt(ratio(pooled_variance, within_variance)))


def rhat(draws: np.ndarray) -> np.ndarray:
    """Return each quantity's rank-normalised split R-hat, or NaN with fewer than 2 chains or 4 draws.

    It is the larger of R-hat on the draws and on their distances from the median.

    draws: `[chains, draws, ...]`, where the trailing axes index the quantities.
    """
    if draws.shape[0] < 2 or draws.shape[1] < 4:
        return np.full(draws.shape[2:], np.nan)
    chains = _split_chains(draws)
    folded_chains = np.abs(chains - np.median(chains, axis=(1, 2), keepdims=True))
    return np.asarray(np.fmax(_compute_rank_rhat(chains), _compute_rank_rhat(folded_chains))).reshape(draws.shape[2:])


def bulk_ess(draws: np.ndarray) -> np.ndarray:
    """Return each quantity's bulk effective sample size, or NaN with fewer than 4 draws or only constant chains.

    draws: `[chains, draws, ...]`, where the trailing axes index the quantities.
    """
    if draws.shape[1] < 4:
        return np.full(draws.shape[2:], np.nan)
    chains = _rank_normalise(_split_chains(draws))
    _, chain_count, draw_count = chains.shape
    total_count = chain_count * draw_count
    within_variance, pooled_variance = _compute_variances(chains)
    spectrum = np.fft.rfft(chains - chains.mean(2, keepdims=True), 2 * draw_count)
    autocovariances = np.fft.irfft((np.abs(spectrum) ** 2).mean(1))[:, :draw_count] / draw_count
    autocorrelations = 1 - ratio(within_variance[:, None] - autocovariances, pooled_variance[:, None])
    autocorrelations[:, 0] = 1

    # Geyer's initial monotone sequence estimator.
    pair_count = max(0, (draw_count - 3) // 2)
    pair_sums = autocorrelations[:, 0 : 2 * pair_count : 2] + autocorrelations[:, 1 : 2 * pair_count : 2]
    initial_mask = np.logical_and.accumulate(pair_sums > 0, axis=1)
    initial_sum = np.where(initial_mask, np.minimum.accumulate(pair_sums, axis=1), 0).sum(1)
    next_term = autocorrelations[np.arange(len(autocorrelations)), 2 * initial_mask.sum(1)]
    autocorrelation_time = np.maximum(2 * initial_sum - 1 + np.maximum(next_term, 0), 1 / np.log10(total_count))
    return np.where(within_variance > 0, total_count / autocorrelation_time, np.nan).reshape(draws.shape[2:])
