"""Compare priors for vector-scaling and refit-head, and rules that select between them, on simulated sites.

    python benchmarks/adaptation_priors.py DATA_DIRECTORY CACHE_DIRECTORY [priors] [selection] [--draws N]

`DATA_DIRECTORY` holds the archives that `adaptation_sites.py` names. Each cell is the change in NLL on a site's other
cases, as a mean over sites and draws of the labelled patients, so lower is better. The selected priors gain the most on
shifted sites among those that cost under 0.01 on unshifted ones.
"""

import argparse
import collections
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from adaptation_sites import Site, extract_features, iter_real_sites, iter_synthetic_sites

from uqbench.nn import Prediction
from uqbench_plugins.adaptation.regression import PriorComponent
from uqbench_plugins.adaptation.scaling import HEAD_PRIOR, SCALING_PRIOR, fit_correction

PATIENT_COUNTS = (10, 20, 50)
CATEGORIES = ("unshifted", "synthetic", "real")
FOLD_COUNT = 5
MAX_TEST_CASES = 1000


@dataclasses.dataclass(frozen=True)
class Trial:
    """One draw of labelled patients from a site."""

    site: Site
    indices: np.ndarray
    groups: np.ndarray
    test_weights: np.ndarray

    def compute_losses(
        self, prior: Sequence[PriorComponent], train_mask: np.ndarray, indices: np.ndarray
    ) -> np.ndarray:
        """Fit to the labelled cases in `train_mask`, and return the change in the loss of each case at `indices`."""
        site = self.site
        train = self.indices[train_mask]
        reads_features = any(component.weight > 0.01 for component in prior)
        features = site.features[train] if reads_features else None
        correct = fit_correction(
            site.probabilities[train], site.labels[train], self.groups[train_mask], prior, features
        )
        log_probabilities = np.log(site.probabilities[indices])
        revised = correct(Prediction(log_probabilities[None], features=site.features[indices]))
        return log_probabilities - np.log(revised.probabilities)

    def score(self, prior: Sequence[PriorComponent]) -> float:
        """Return the change in test NLL. On an unshifted site it is the exact expectation over the labels."""
        site = self.site
        indices = np.flatnonzero(self.test_weights)[:MAX_TEST_CASES]
        losses = self.compute_losses(prior, np.ones(len(self.indices), bool), indices)
        targets = np.eye(losses.shape[1])[site.labels] if site.category != "unshifted" else site.probabilities
        return float(np.average((losses * targets[indices]).sum(1), weights=self.test_weights[indices]))

    def cross_validate(self, prior: Sequence[PriorComponent]) -> np.ndarray:
        """Return each labelled patient's contribution to the cross-validated change in NLL."""
        losses = np.empty(len(self.indices))
        for fold_index in range(FOLD_COUNT):
            test_mask = self.groups % FOLD_COUNT == fold_index
            indices = self.indices[test_mask]
            class_losses = self.compute_losses(prior, ~test_mask, indices)
            losses[test_mask] = class_losses[np.arange(len(indices)), self.site.labels[indices]]
        return np.bincount(self.groups, losses) / len(losses)


def compare_priors(trial: Trial) -> Iterator[tuple[str, float]]:
    yield "vector-scaling", trial.score(SCALING_PRIOR)
    yield "  without the narrowest component", trial.score(SCALING_PRIOR[:-1])
    yield "  one Gaussian", trial.score([PriorComponent(1, 0.4, 0.05, 0.25)])
    yield "  nearly flat", trial.score([PriorComponent(1, 3, 1, 5)])
    independent_trial = dataclasses.replace(trial, groups=np.arange(len(trial.groups)))
    yield "  counting images as patients", independent_trial.score(SCALING_PRIOR)
    yield "refit-head", trial.score(HEAD_PRIOR)


def compare_selection_rules(trial: Trial) -> Iterator[tuple[str, float]]:
    scores = np.array([0, trial.score(SCALING_PRIOR), trial.score(HEAD_PRIOR)])
    contributions = np.array([trial.cross_validate(SCALING_PRIOR), trial.cross_validate(HEAD_PRIOR)])
    contributions = np.vstack([np.zeros(contributions.shape[1]), contributions])
    losses = contributions.sum(1)

    def compute_errors(baseline_index: int) -> np.ndarray:
        return (contributions - contributions[baseline_index]).std(1, ddof=1) * np.sqrt(contributions.shape[1])

    yield "always vector-scaling", scores[1]
    yield "always refit-head", scores[2]
    yield "lowest cross-validated NLL", scores[losses.argmin()]
    for margin in (0.01, 0.03):
        yield f"no change, unless worse by {margin}", scores[(losses + margin * np.array([0, 1, 1])).argmin()]
    yield "no change, unless worse by 1 SE", scores[(losses + compute_errors(0)).argmin()]
    for error_count in (1, 2):
        best_index = (losses + error_count * compute_errors(2)).argmin()
        yield f"refit-head, unless worse by {error_count} SE", scores[best_index]
    yield "1 SE, without features", scores[(losses + compute_errors(1))[:2].argmin()]
    yield "lowest, without features", scores[losses[:2].argmin()]


def print_table(
    sites: Sequence[Site], compare: Callable[[Trial], Iterator[tuple[str, float]]], draw_count: int
) -> None:
    rng = np.random.default_rng(0)
    scores = collections.defaultdict(lambda: collections.defaultdict(list))
    for site in sites:
        for patient_count in PATIENT_COUNTS:
            # The cost on unshifted sites is small, and comes from rare draws.
            for _ in range(draw_count * (5 if site.category == "unshifted" else 1)):
                for name, score in compare(Trial(site, *site.draw(patient_count, rng))):
                    scores[name][site.category, patient_count].append(score)
    columns = [(category, patient_count) for category in CATEGORIES for patient_count in PATIENT_COUNTS]
    print(f"{'':36}", *(f"{category} {patient_count}".rjust(12) for category, patient_count in columns))
    for name, row in scores.items():
        print(f"{name:36}", *(f"{np.mean(row[column]):12.4f}" for column in columns), flush=True)


def main() -> None:
    tables = {"priors": compare_priors, "selection": compare_selection_rules}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("cache_directory", type=Path)
    parser.add_argument("tables", nargs="*", choices=tables)
    parser.add_argument("--draws", type=int, default=10)
    arguments = parser.parse_args()
    extract_features(arguments.data_directory, arguments.cache_directory)
    sites = [*iter_synthetic_sites(), *iter_real_sites(arguments.cache_directory)]
    for name in arguments.tables or tables:
        print_table(sites, tables[name], arguments.draws)


if __name__ == "__main__":
    main()
