"""Measure the false alarms and the power of `uqbench monitor`, and print the tables of docs/monitoring.md.

    python benchmarks/monitor.py simulated [--trials N]
    python benchmarks/monitor.py SOURCE [SITE ...] [--trials N]

SOURCE and SITE are as for `uqbench monitor`. False alarms are measured on random halves of the source's validation
patients. The comparison is a Kolmogorov-Smirnov test of each class's probability that takes rows as independent, with
Bonferroni's correction. Every trial is seeded. The tests run a small subset.
"""

import argparse
import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from scipy import special

from uqbench.data import Traits
from uqbench.results.output_values import ReadOptions
from uqbench.scoring import Prediction
from uqbench.sites.cases import PredictedCases, SourceModel
from uqbench.sites.drift import detect_drift
from uqbench.sites.loading import load_site, load_source

ALPHA = 0.05
LOOK_COUNT = 20
SITE_GROUP_COUNT = 30

type DrawTrial = Callable[[np.random.Generator], tuple[SourceModel, PredictedCases]]
"""Returns a source, and a site whose group indices are in order of arrival."""


@dataclasses.dataclass(frozen=True)
class Population:
    """Simulated patients. Each has a uniformly random number of images in `sizes`, with the latent `correlation`."""

    group_count: int
    sizes: tuple[int, int] = (1, 1)
    correlation: float = 0.7
    shift: float = 0.0
    scale: float = 1.0

    def draw(self, rng: np.random.Generator, class_count: int, feature_count: int = 0) -> PredictedCases:
        """Draw the cases. Class 0 is common and the others are rare, and features are skewed, as after a ReLU."""
        sizes = rng.integers(*self.sizes, self.group_count, endpoint=True)
        groups = np.repeat(np.arange(self.group_count), sizes)
        width = max(class_count, feature_count)
        latent = np.sqrt(self.correlation) * rng.standard_normal((self.group_count, width))[groups]
        latent += np.sqrt(1 - self.correlation) * rng.standard_normal(latent.shape)
        latent = self.scale * latent + self.shift * (np.arange(width) == 1)
        logits = 2 * latent[:, :class_count] - 4
        logits[:, 0] = 0
        features = np.maximum(latent, 0) / np.sqrt(np.arange(1, width + 1)) if feature_count else None
        return make_cases(Prediction.from_logits(logits).replace(features=features), groups)


def make_cases(prediction: Prediction, groups: np.ndarray) -> PredictedCases:
    """Return unlabelled cases with `prediction` and `groups`."""
    ids = np.arange(len(groups)).astype(str)
    return PredictedCases("site", ids, groups, groups.astype(str), np.full(len(ids), -1), prediction, "patient", "")


def make_source(validation: PredictedCases, classes: Sequence[str], *, findings: bool = False) -> SourceModel:
    """Return the source of a table whose rows are `validation`."""
    return SourceModel(Path("source.csv"), None, 0, Traits(classes=classes, findings=findings), "entropy", validation)


def select_groups(cases: PredictedCases, selected_groups: np.ndarray) -> PredictedCases:
    """Return the cases of `selected_groups`, which are renumbered in that order."""
    new_indices = np.full(cases.groups.max() + 1, -1)
    new_indices[selected_groups] = np.arange(len(selected_groups))
    groups = new_indices[cases.groups]
    mask = groups >= 0
    return dataclasses.replace(
        cases,
        ids=cases.ids[mask],
        groups=groups[mask],
        group_names=cases.group_names[mask],
        labels=cases.labels[mask],
        prediction=cases.prediction.take(mask),
    )


def draw_simulated(
    reference: Population, site: Population, rng: np.random.Generator, class_count: int = 2, feature_count: int = 0
) -> tuple[SourceModel, PredictedCases]:
    """Draw a new reference and a new site."""
    source = make_source(reference.draw(rng, class_count, feature_count), list(map(str, range(class_count))))
    return source, site.draw(rng, class_count, feature_count)


def draw_halves(source: SourceModel, rng: np.random.Generator) -> tuple[SourceModel, PredictedCases]:
    """Split the validation patients of `source` at random into a reference and a site."""
    halves = np.array_split(rng.permutation(np.unique(source.validation.groups)), 2)
    reference, site = (select_groups(source.validation, half) for half in halves)
    return dataclasses.replace(source, validation=reference), site


def draw_site(
    source: SourceModel, site: PredictedCases, rng: np.random.Generator
) -> tuple[SourceModel, PredictedCases]:
    """Put the patients of `site` in a random order."""
    return source, select_groups(site, rng.permutation(np.unique(site.groups)))


def run_monitor(source: SourceModel, site: PredictedCases) -> bool:
    """Return whether `uqbench monitor` raises an alarm."""
    return detect_drift(source, site, ALPHA)["drift"]


def run_row_level_ks(source: SourceModel, site: PredictedCases) -> bool:
    """Return whether the Kolmogorov-Smirnov test of rows raises an alarm."""
    sides = [cases.prediction.probabilities for cases in (source.validation, site)]
    if sides[0].shape[-1] == 2:
        sides = [probabilities[..., 1:] for probabilities in sides]
    reference, site = (np.sort(probabilities.reshape(len(probabilities), -1), axis=0).T for probabilities in sides)
    distance = max(map(compute_ks_distance, reference, site))
    information = 1 / (1 / reference.shape[1] + 1 / site.shape[1])
    return bool(special.kolmogorov(distance * np.sqrt(information)) * len(site) <= ALPHA)


def compute_ks_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Return the largest difference between the distribution functions of two sorted samples."""
    values = np.concatenate([first, second])
    first_shares, second_shares = (sample.searchsorted(values, "right") / len(sample) for sample in (first, second))
    return float(np.abs(first_shares - second_shares).max())


def measure_alarm_rate(
    draw_trial: DrawTrial,
    looks: Sequence[int],
    trial_count: int,
    run_test: Callable[[SourceModel, PredictedCases], bool] = run_monitor,
) -> float:
    """Return the share of trials with an alarm at any of `looks`, which are numbers of the site's first patients."""
    alarm_count = 0
    for seed in range(trial_count):
        source, site = draw_trial(np.random.default_rng(seed))
        alarm_count += any(run_test(source, select_groups(site, np.arange(count))) for count in looks)
    return alarm_count / trial_count


def list_looks(last_count: int) -> list[int]:
    """Return up to `LOOK_COUNT` numbers of patients from 10 to `last_count`, with a constant ratio."""
    return sorted(set(np.geomspace(10, last_count, LOOK_COUNT).round().astype(int).tolist()))


def print_row(title: str, draw_trial: DrawTrial, columns: Sequence[Sequence[int]], trial_count: int) -> None:
    """Print a Markdown row with the alarm rates of `monitor`, and in brackets of the KS test, at each of `columns`."""
    cells = [
        f"{measure_alarm_rate(draw_trial, looks, trial_count):.1%} "
        f"({measure_alarm_rate(draw_trial, looks, trial_count, run_row_level_ks):.0%})"
        for looks in columns
    ]
    print(f"| {title} | {' | '.join(cells)} |", flush=True)


NULL_SCENARIOS = {
    "80 x 1; 400 x 1 to 39": (Population(80), Population(400, (1, 39)), {}),
    "80 x 1 to 39; 400 x 1": (Population(80, (1, 39), 0.3), Population(400, (1, 1), 0.3), {}),
    "1,000 x 4; 400 x 1": (Population(1000, (4, 4), 0.3), Population(400, (1, 1), 0.3), {}),
    "500 x 4; 400 x 4, more strongly correlated": (Population(500, (4, 4), 0.3), Population(400, (4, 4), 0.9), {}),
    "10 x 1 to 8; 400 x 1 to 8": (Population(10, (1, 8)), Population(400, (1, 8)), {}),
    "80 x 1; 200 x 1 to 39; 3 classes, features": (
        Population(80),
        Population(200, (1, 39)),
        {"class_count": 3, "feature_count": 64},
    ),
}
"""The reference, the site and the other arguments of `draw_simulated`, by title: patients x images of each."""


def print_simulations(trial_count: int) -> None:
    """Print the false alarms of `NULL_SCENARIOS`, and the power at shifts of the logit."""
    print("| Reference; site | 30 patients | 20 looks |")
    for title, (reference, site, options) in NULL_SCENARIOS.items():
        draw_trial = functools.partial(draw_simulated, reference, site, **options)
        print_row(title, draw_trial, [[SITE_GROUP_COUNT], list_looks(site.group_count)], trial_count)
    print("\n| Reference patients, shift in SD | 30 patients | 300 |")
    for reference_count in (80, 1000):
        for shift in (0.25, 0.5, 1.0):
            draw_trial = functools.partial(draw_simulated, Population(reference_count), Population(300, shift=shift))
            print_row(f"{reference_count}, {shift}", draw_trial, [[SITE_GROUP_COUNT], [300]], trial_count)


def print_measurements(source_path: str, site_paths: Sequence[str], trial_count: int) -> None:
    """Print the false alarms on halves of the source, the power at each site, and confidence against accuracy."""
    source = load_source(source_path, ReadOptions())
    half_count = len(np.unique(source.validation.groups)) // 2
    single_look = [min(SITE_GROUP_COUNT, half_count)]
    looks = list_looks(half_count)
    print(f"| False alarms | {single_look[0]} patients | {len(looks)} looks, up to {half_count} |")
    print_row("Halves of the source", functools.partial(draw_halves, source), [single_look, looks], trial_count)
    print("\n| Site | 10 patients | 30 |")
    sites = [load_site(source, site_path, ReadOptions()) for site_path in site_paths]
    for site in sites:
        columns = [[count] for count in (10, SITE_GROUP_COUNT) if count <= len(np.unique(site.groups))]
        print_row(site.name, functools.partial(draw_site, source, site), columns, trial_count)
    print("\n| Set | Mean confidence | Accuracy |")
    for cases in (source.validation, *sites):
        if (cases.labels >= 0).all():
            confidence = cases.prediction.probabilities.max(-1).mean()
            print(f"| {cases.name} | {confidence:.3f} | {(cases.prediction.predicted == cases.labels).mean():.3f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("sites", nargs="*")
    parser.add_argument("--trials", type=int, default=500)
    arguments = parser.parse_args()
    if arguments.source == "simulated":
        print_simulations(arguments.trials)
    else:
        print_measurements(arguments.source, arguments.sites, arguments.trials)
