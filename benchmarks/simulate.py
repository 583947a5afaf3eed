"""Check the statistics by simulation, and print the tables of docs/statistics.md.

    python benchmarks/simulate.py [TABLE ...] [--scale S] [--jobs N]

The tables are coverage, findings, best, pairs, ties, seeds, temperature, rounding, conformal, risk and guarantees.
Every simulation is seeded. `--scale` multiplies the number of trials. The tests run a small subset.
"""

import argparse
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import joblib
import numpy as np
from scipy.special import expit, ndtri, softmax

from uqbench.data import Traits
from uqbench.leaderboards import formats, ranking
from uqbench.pipeline import external_predictions
from uqbench.pipeline.composition import Composition
from uqbench.results import rounding, text
from uqbench.results.fold_artifacts import CalibrationData
from uqbench.scoring import Prediction, Rows, guarantees, scorecard
from uqbench.scoring.best import Standing, compare_with_best
from uqbench.scoring.differences import Scores, compare_pairs
from uqbench.targets.factory import make_classification_target
from uqbench.task.prediction import entropy
from uqbench.util import files
from uqbench_plugins.calibration import ConformalOptions, RiskOptions, conformal, risk, temperature

MAIN_METRICS = tuple(text.METRIC_TITLES)
OTHER_METRICS = (
    "auprc", "brier", "aurc", "adaptive_ece", "balanced_accuracy", "sensitivity", "specificity", "precision", "f1",
    "mad", "rmse", "npv", "calibration_slope", "calibration_intercept", "net_benefit",
)  # fmt: skip
REPLICATE_COUNT = 500
"""The bootstrap replicates of each trial. A run uses 2,000; fewer only add noise to an interval's bounds."""


@dataclass(frozen=True)
class Scenario:
    """Patients with one to five images, and a model that is calibrated at temperature 1.

    A patient's images share half of their noise variance.

    prior: the class probabilities.
    temperature: the divisor of the calibrated logits. Below 1 the model is overconfident.
    signal: the separation of the classes.
    mixed_label_fraction: the fraction of images whose label is drawn independently of their patient's.
    fold_count: the number of folds to which the patients are assigned.
    """

    prior: tuple[float, ...] = (0.5, 0.5)
    temperature: float = 1.0
    signal: float = 1.4
    mixed_label_fraction: float = 0.0
    fold_count: int = 1

    def draw_cases(self, rng: np.random.Generator, patient_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each image's calibrated logits, label and patient index."""
        groups = np.repeat(np.arange(patient_count), rng.integers(1, 6, patient_count))
        class_count = len(self.prior)
        case_count = len(groups)
        patient_labels = rng.choice(class_count, patient_count, p=self.prior)[groups]
        independent_labels = rng.choice(class_count, case_count, p=self.prior)
        labels = np.where(rng.random(case_count) < self.mixed_label_fraction, independent_labels, patient_labels)
        patient_noise = rng.normal(size=(patient_count, class_count))[groups]
        noise = (patient_noise + rng.normal(size=(case_count, class_count))) / np.sqrt(2)
        logits = self.signal * (self.signal * np.eye(class_count)[labels] + noise) + np.log(self.prior)
        return logits, labels, groups

    def make_rows(self, logits: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> Rows:
        """Return the model's predictions from the calibrated `logits`."""
        probabilities = softmax(logits / self.temperature, axis=1)
        folds = groups % self.fold_count if self.fold_count > 1 else None
        return Rows(probabilities, labels, entropy(probabilities), groups, folds=folds)

    def draw_rows(self, rng: np.random.Generator, patient_count: int) -> Rows:
        return self.make_rows(*self.draw_cases(rng, patient_count))


RARE_CLASS_PRIOR = (0.9, 0.1)
SCENARIOS = {
    "balanced, calibrated": Scenario(),
    "balanced, overconfident": Scenario(temperature=0.7, mixed_label_fraction=0.5, fold_count=5),
    "balanced, badly overconfident": Scenario(temperature=0.25),
    "balanced, underconfident": Scenario(temperature=2.0, signal=1.8, mixed_label_fraction=0.5),
    "rare, calibrated": Scenario(RARE_CLASS_PRIOR, mixed_label_fraction=0.5),
    "rare, overconfident": Scenario(RARE_CLASS_PRIOR, 0.7),
    "rare, badly overconfident": Scenario(RARE_CLASS_PRIOR, 0.25, fold_count=5),
    "three classes, overconfident": Scenario((0.6, 0.3, 0.1), 0.5, mixed_label_fraction=0.5),
}


@functools.cache
def compute_true_metrics(scenario: Scenario, metric_names: tuple[str, ...]) -> dict[str, float]:
    """Return the metrics on 400,000 patients. The calibration errors of a calibrated model are set to exactly 0."""
    estimates = scorecard.estimate_metrics(scenario.draw_rows(np.random.default_rng(0), 400_000), metric_names, 0)[1]
    is_calibrated = scenario.temperature == 1
    return {
        name: 0.0 if is_calibrated and name.endswith("ece") else estimate["value"]
        for name, estimate in estimates.items()
    }


def measure_interval_coverage(
    scenario: Scenario, patient_count: int, trial_count: int, metric_names: tuple[str, ...] = MAIN_METRICS
) -> dict[str, float]:
    """Return the fraction of each metric's intervals that contain its true value, in the trials where it is defined."""
    rng = np.random.default_rng(files.derive_seed(dataclasses.astuple(scenario), patient_count))
    true_values = compute_true_metrics(scenario, metric_names)
    is_covered: dict[str, list[bool]] = {name: [] for name in metric_names}
    for _ in range(trial_count):
        estimates = scorecard.estimate_metrics(scenario.draw_rows(rng, patient_count), metric_names, REPLICATE_COUNT)[1]
        for name, estimate in estimates.items():
            if estimate["value"] is not None:
                assert estimate["low"] <= estimate["value"] <= estimate["high"], (name, estimate)
                assert estimate["low"] < estimate["high"], (name, estimate)
                is_covered[name].append(estimate["low"] <= true_values[name] <= estimate["high"])
    return {name: float(np.mean(outcomes)) for name, outcomes in is_covered.items() if outcomes}


FINDING_PREVALENCES = (0.3, 0.2, 0.12, 0.08, 0.08)


def draw_multilabel_rows(
    rng: np.random.Generator, patient_count: int, model_temperature: float, shared_noise_fraction: float
) -> Rows:
    """Return predictions of five findings, for patients with one to three images. A tenth of the labels are missing.

    `shared_noise_fraction` is the fraction of the noise variance that a patient's images and findings have in common.
    """
    groups = np.repeat(np.arange(patient_count), rng.integers(1, 4, patient_count))
    prior = np.array(FINDING_PREVALENCES)
    shape = (len(groups), len(prior))
    labels = (rng.random((patient_count, len(prior))) < prior)[groups].astype(int)
    patient_noise = np.sqrt(shared_noise_fraction) * rng.normal(size=(patient_count, 1))[groups]
    noise = patient_noise + np.sqrt(1 - shared_noise_fraction) * rng.normal(size=shape)
    logits = 1.5 * (1.5 * labels + noise) - 1.5**2 / 2 + np.log(prior / (1 - prior))
    probabilities = softmax(np.stack([0 * logits, logits], -1) / model_temperature, axis=-1)
    labels[rng.random(shape) < 0.1] = -1
    decisions = (logits > -0.8).astype(int)
    finding_names = tuple(map(str, range(len(prior))))
    return Rows(probabilities, labels, entropy(probabilities), groups, called=decisions, findings=finding_names)


def measure_macro_coverage(
    model_temperature: float, shared_noise_fraction: float, patient_count: int, trial_count: int
) -> dict[str, float]:
    """Return the fraction of each metric's intervals that contain its true macro mean over the findings."""
    rng = np.random.default_rng(patient_count)
    metric_names = (*MAIN_METRICS, "auprc", "f1")
    population = draw_multilabel_rows(rng, 200_000, model_temperature, shared_noise_fraction)
    true_estimates = scorecard.estimate_metrics(population, metric_names, 0)[1]
    true_values = {name: estimate["value"] for name, estimate in true_estimates.items()}
    if model_temperature == 1:
        true_values["ece"] = 0.0
    is_covered: dict[str, list[bool]] = {name: [] for name in metric_names}
    for _ in range(trial_count):
        rows = draw_multilabel_rows(rng, patient_count, model_temperature, shared_noise_fraction)
        estimates = scorecard.estimate_metrics(rows, metric_names, REPLICATE_COUNT)[1]
        for name in metric_names:
            is_covered[name].append(estimates[name]["low"] <= true_values[name] <= estimates[name]["high"])
    return {name: float(np.mean(outcomes)) for name, outcomes in is_covered.items()}


@dataclass(frozen=True)
class Noise:
    """The standard deviations of an entry's score, in units of the usual one between seeds.

    first_entry: between the first entry's seeds.
    cases: from the test cases, the same for all of an entry's seeds.
    network: from a network that all entries of one seed share.
    """

    first_entry: float = 1.0
    cases: float = 0.0
    network: float = 0.0

    def draw_scores(self, rng: np.random.Generator, trial_count: int, entry_count: int, seed_count: int) -> np.ndarray:
        """Return `[trials, entries, seeds]` for entries with equal true scores."""
        scores = rng.normal(size=(trial_count, entry_count, seed_count))
        scores[:, 0] *= self.first_entry
        scores += self.cases * rng.normal(size=(trial_count, entry_count, 1))
        return scores + self.network * rng.normal(size=(trial_count, 1, seed_count))


def make_entries(scores: np.ndarray, noise: Noise, rng: np.random.Generator) -> list[Scores]:
    """Return entries with `scores`, which is `[entries, seeds]`, and with bootstrap replicates for the case noise."""
    deviations = noise.cases * rng.normal(size=(len(scores), 200 if noise.cases else 2))
    return [
        Scores(dict(enumerate(seed_scores)), entry_deviations)
        for seed_scores, entry_deviations in zip(scores.tolist(), deviations, strict=True)
    ]


def rank_scores(scores: np.ndarray, noise: Noise, rng: np.random.Generator) -> list[Standing]:
    """Return the standings that a leaderboard of 1,000 patients gives to `scores`."""
    return compare_with_best(make_entries(scores, noise, rng), 1000)


def measure_pair_level(seed_count: int, noise: Noise, trial_count: int) -> float:
    """Return how often `uqbench compare` gives two equal entries a p-value under 0.05."""
    rng = np.random.default_rng(files.derive_seed(seed_count, dataclasses.astuple(noise)))
    trial_scores = noise.draw_scores(rng, trial_count, 2, seed_count)
    return float(
        np.mean([compare_pairs(make_entries(scores, noise, rng), 1000).p[0] < 0.05 for scores in trial_scores])
    )


def compute_hsu_statistic(scores: np.ndarray, noise: Noise) -> np.ndarray:
    """Return Hsu's statistic for the first entry of each trial, with pooled variance and independently of uqbench."""
    means = scores.mean(2)
    pooled_variance = scores.var(2, ddof=1).mean(1)
    return (means[:, 1:].max(1) - means[:, 0]) / np.sqrt(2 * pooled_variance / scores.shape[2] + 2 * noise.cases**2)


@functools.cache
def find_hsu_critical_value(entry_count: int, seed_count: int, noise: Noise) -> float:
    """Return the value that the statistic exceeds in 5% of trials with equal entries."""
    scores = noise.draw_scores(np.random.default_rng(0), 50_000, entry_count, seed_count)
    return float(np.quantile(compute_hsu_statistic(scores, noise), 0.95))


def measure_type_one_error_rate(entry_count: int, seed_count: int, noise: Noise, trial_count: int) -> float:
    """Return how often the first of equal entries is marked worse: the type I error rate for a truly best entry."""
    rng = np.random.default_rng(files.derive_seed(entry_count, seed_count, dataclasses.astuple(noise)))
    trial_scores = noise.draw_scores(rng, trial_count, entry_count, seed_count)
    return float(np.mean([not rank_scores(scores, noise, rng)[0].tied for scores in trial_scores]))


def measure_power(
    entry_count: int, seed_count: int, noise: Noise, trial_count: int, hsu_power: float = 0.8
) -> tuple[float, float]:
    """Return how often uqbench and Hsu's test mark one entry as worse, at the gap that gives the latter `hsu_power`."""
    rng = np.random.default_rng(files.derive_seed(entry_count, seed_count, dataclasses.astuple(noise), hsu_power))
    trial_scores = noise.draw_scores(rng, trial_count, entry_count, seed_count)
    critical_value = find_hsu_critical_value(entry_count, seed_count, noise)
    while (power := np.mean(compute_hsu_statistic(trial_scores, noise) > critical_value)) < hsu_power:
        trial_scores[:, 0] -= 0.01
    return float(np.mean([not rank_scores(scores, noise, rng)[0].tied for scores in trial_scores])), float(power)


def measure_seed_advice(entry_count: int, gap: float, trial_count: int) -> tuple[float, float]:
    """Return the median number of seeds advised after three, and how often a new run with that many then separates.

    The first entry is truly worse than the others by `gap`. Only the trials that advise a number for it count.
    """
    rng = np.random.default_rng(files.derive_seed(entry_count, gap))
    noise = Noise()
    offsets = -gap * (np.arange(entry_count) == 0)[:, None]
    trial_scores = noise.draw_scores(rng, trial_count, entry_count, 3)
    advice = [rank_scores(scores + offsets, noise, rng)[0].seeds_needed for scores in trial_scores]
    advised_counts = list(filter(None, advice))
    reruns = [
        rank_scores(noise.draw_scores(rng, 1, entry_count, seed_count)[0] + offsets, noise, rng)[0]
        for seed_count in advised_counts
    ]
    return float(np.median(advised_counts)), float(np.mean([not standing.tied for standing in reruns]))


NETWORK_NOISE_LEVELS = {"none": 0.0, "moderate": 0.1, "dominant": 0.5}
NETWORK_ASSIGNMENTS = {"shared": [0] * 8, "separate": list(range(8)), "mixed": [0, 0, 0, 0, 1, 1, 2, 3]}
"""The index of the network that each of eight methods uses."""


def simulate_leaderboard(
    rng: np.random.Generator, network_indices: Sequence[int], seed_count: int, noise: float, signal_deficit: float
) -> dict[str, np.ndarray]:
    """Return masks of the methods that a leaderboard of 200 patients marks as worse than the best, by metric.

    Each method, and each seed's network, has independent errors on the cases. `noise` is the standard deviation of a
    network's signal, and five times that of a method's. The last method's signal is lower by `signal_deficit`.
    """
    scenario = Scenario()
    metric_names = ("accuracy", "augrc")
    method_count = len(network_indices)
    logits, labels, groups = scenario.draw_cases(rng, 200)
    one_hot_labels = np.eye(2)[labels]
    method_errors = 0.3 * rng.normal(size=(method_count, *logits.shape))
    records = []
    for seed in range(seed_count):
        network_errors = [
            noise * rng.normal() * one_hot_labels + min(3 * noise, 0.4) * rng.normal(size=logits.shape)
            for _ in network_indices
        ]
        for method_index, network_index in enumerate(network_indices):
            signal_change = noise / 5 * rng.normal()
            if method_index == method_count - 1:
                signal_change -= signal_deficit
            method_logits = logits + method_errors[method_index] + network_errors[network_index]
            rows = scenario.make_rows(method_logits + signal_change * one_hot_labels, labels, groups)
            estimates, metrics = scorecard.estimate_metrics(rows, metric_names, 200)
            replicates = {name: scorecard.encode_deviations(estimates[name]) for name in metric_names}
            records.append(SimpleNamespace(seed=seed, metrics=metrics, replicates=replicates))
    worse_masks = {}
    for name in metric_names:
        scores = [
            ranking.collect_paired_scores(records[method_index::method_count], name)
            for method_index in range(method_count)
        ]
        orientation = ranking.Orientation(1 if name == "accuracy" else -1)
        standings = compare_with_best(list(map(orientation.orient, scores)), 200)
        worse_masks[name] = np.array([not standing.tied for standing in standings])
    return worse_masks


def measure_marked_worse_rate(
    method_count: int, seed_count: int, assignment: str, noise_level: str, trial_count: int, gap: float = 0.0
) -> float:
    """Return how often the last method is marked worse, if its signal is lower by `gap`.

    `assignment` is a key of `NETWORK_ASSIGNMENTS`, and `noise_level` one of `NETWORK_NOISE_LEVELS`.
    """
    rng = np.random.default_rng(files.derive_seed(method_count, seed_count, assignment, noise_level, gap))
    network_indices = NETWORK_ASSIGNMENTS[assignment][:method_count]
    is_marked = []
    for _ in range(trial_count):
        worse_masks = simulate_leaderboard(rng, network_indices, seed_count, NETWORK_NOISE_LEVELS[noise_level], gap)
        is_marked += [worse_mask[-1] for worse_mask in worse_masks.values()]
    return float(np.mean(is_marked))


def measure_temperature_nll_change(scenario: Scenario, case_count: int, trial_count: int) -> float:
    """Return the mean change in test NLL from a temperature fitted on `case_count` independent cases."""
    rng = np.random.default_rng(case_count)
    population = scenario.draw_rows(rng, 30_000)
    log_probabilities = np.log(scenario.draw_rows(rng, 5000).probabilities)
    # The NLL is an expectation under the true probabilities, so that the test cases add little noise.
    true_probabilities = softmax(log_probabilities * scenario.temperature, axis=1)
    nll_changes = []
    for _ in range(trial_count):
        indices = rng.choice(len(population.labels), case_count)
        fitted_temperature = temperature.fit_temperature(population.probabilities[indices], population.labels[indices])
        scaled_probabilities = softmax(log_probabilities / fitted_temperature, axis=1)
        nll_changes.append((true_probabilities * (log_probabilities - np.log(scaled_probabilities))).sum(1).mean())
    return float(np.mean(nll_changes))


def measure_rounding_cost(uq: str, decimals: int, trial_count: int) -> tuple[float, float]:
    """Return the change in NLL from rounding a calibrated model's probabilities, with and without a floor for zeros.

    `uq` is fitted on 1,000 cases, among which is one probability of the true class that rounds to 0.
    """
    rng = np.random.default_rng(decimals)
    composition = Composition(external_predictions.make_calibration_plan(uq, None).methods)
    nll_changes = []
    for _ in range(trial_count):
        risks = expit(rng.normal(0, 3, 6000))
        labels = (rng.random(len(risks)) < risks).astype(int)
        risks[0] = 0.4 * 10.0**-decimals
        labels[0] = 1
        exact = np.stack([1 - risks, risks], 1)
        rounded = exact.round(decimals)
        losses = []
        for probabilities in (exact, rounding.replace_zeros(rounded, rounding.detect_floor(rounded)), rounded):
            raw = Prediction(np.log(probabilities.clip(1e-300))[None], calibrated=probabilities)
            held_out = CalibrationData(
                raw.take(slice(1000)), labels[:1000], np.arange(1000), np.zeros(1000, bool), False
            )
            calibrated_probabilities = composition.fit_calibrators(held_out, Traits(classes="ab"))(raw).probabilities
            losses.append(-(exact * np.log(calibrated_probabilities.clip(1e-12)))[1000:].sum(1).mean())
        nll_changes.append(np.subtract(losses[1:], losses[0]))
    return tuple(np.mean(nll_changes, axis=0))


def measure_conformal_sets(patient_count: int, score: str, trial_count: int) -> tuple[float, float]:
    """Return the coverage and set size at alpha 0.1, for a weak model and patients with ten near-duplicate images."""
    rng = np.random.default_rng(patient_count)
    scenario = Scenario(signal=0.8)
    outcomes = []
    for _ in range(trial_count):
        logits, labels, groups = scenario.draw_cases(rng, patient_count + 200)
        indices = np.unique(groups, return_index=True)[1].repeat(10)
        labels = labels[indices]
        groups = groups[indices]
        prediction = Prediction.from_logits(logits[indices] + 0.05 * rng.normal(size=(len(indices), 2)))
        fit_rows, test_rows = np.split(np.arange(len(indices)), [10 * patient_count])
        method = conformal.Conformal(ConformalOptions(0.1, score))
        sets = method.calibrator(prediction.take(fit_rows), labels[fit_rows], groups[fit_rows])(prediction).sets
        outcomes.append([sets[test_rows, labels[test_rows]].mean(), sets[test_rows].sum(1).mean()])
    return tuple(np.mean(outcomes, axis=0))


RISK_SCENARIOS = {
    "error, a good model": ("error", 1.7, 1),
    "error, a weak model": ("error", 1.1, 1),
    "error, patients of ten equal images": ("error", 1.7, 10),
    "error, 5.5% whatever the uncertainty": ("error", 0, 1),
    "sensitivity": ("sensitivity", 1.7, 1),
    "sensitivity, patients of ten equal images": ("sensitivity", 1.7, 10),
}
"""The risk type, the signal, and the duplicates of each validation image."""


def measure_guarantee_violations(
    risk_type: str, signal: float, duplicate_count: int, patient_count: int, trial_count: int
) -> tuple[float, float]:
    """Return how often a rule for a 5% risk at 90% confidence fails on new patients, and the retained fraction.

    `risk_type` is "error" or "sensitivity". If `signal` is 0, the error rate is 5.5% at every uncertainty.
    """
    rng = np.random.default_rng(patient_count)
    scenario = Scenario(signal=signal or 1.7)
    method = risk.RiskControl(RiskOptions(**{"error": None, risk_type: 0.05 if risk_type == "error" else 0.95}))
    traits = Traits(classes="ab", positive="b")

    def draw_cases(count: int, *, duplicate: bool) -> tuple[Prediction, np.ndarray, np.ndarray]:
        logits, labels, groups = scenario.draw_cases(rng, count)
        if not signal:
            labels = logits.argmax(1) ^ (rng.random(count) < 0.055)[groups]
        indices = np.unique(groups, return_index=True)[1].repeat(duplicate_count) if duplicate else slice(None)
        return Prediction.from_logits(logits[indices]), labels[indices], groups[indices]

    test_prediction, test_labels, _ = draw_cases(30_000, duplicate=False)
    error_mask = test_prediction.probabilities.argmax(1) != test_labels
    test_prediction = test_prediction.drop_samples()
    outcomes = []
    for _ in range(trial_count):
        calibrate = method.calibrator(*draw_cases(patient_count, duplicate=duplicate_count > 1), "entropy", traits)
        retained_mask = ~calibrate(test_prediction).referred
        losses = error_mask[retained_mask] if risk_type == "error" else (error_mask & retained_mask)[test_labels == 1]
        is_violated = retained_mask.any() and (not signal or losses.mean() > 0.05)
        outcomes.append([is_violated, retained_mask.mean()])
    return tuple(np.mean(outcomes, axis=0))


@dataclass(frozen=True)
class UnequalCohort:
    """Patients of whom one in ten has 20 images, which the model separates less well than the others' one image.

    A patient's images share their label and half of their noise. `prevalences` has one value for one label, or one for
    each of several findings.
    """

    prevalences: tuple[float, ...]
    signal: float = 3.5

    def draw_cases(self, rng: np.random.Generator, patient_count: int) -> tuple[Prediction, np.ndarray, np.ndarray]:
        """Return a prediction, and each image's labels and patient index."""
        prior = np.array(self.prevalences)
        image_counts = np.where(rng.random(patient_count) < 0.1, 20, 1)
        groups = np.repeat(np.arange(patient_count), image_counts)
        labels = (rng.random((patient_count, len(prior))) < prior)[groups].astype(int)
        noise = (rng.normal(size=(patient_count, len(prior)))[groups] + rng.normal(size=labels.shape)) / np.sqrt(2)
        prediction = self._predict(labels, image_counts[groups] > 1, noise)
        return prediction, labels if len(prior) > 1 else labels[:, 0], groups

    def enumerate_population(self, quantile_count: int = 4000) -> tuple[Prediction, np.ndarray, np.ndarray]:
        """Return the distribution of a new patient's case: a prediction, and labels and weights `[cases, findings]`.

        It has a case for each noise quantile, label and patient size. A sample would estimate a small rate poorly.
        """
        quantiles = ndtri((np.arange(quantile_count) + 0.5) / quantile_count)
        label_values, many_images_mask, noise = (grid.ravel() for grid in np.meshgrid([0, 1], [False, True], quantiles))
        prior = np.array(self.prevalences)
        labels = label_values[:, None].repeat(len(prior), 1)
        weights = np.where(labels, prior, 1 - prior) * np.where(many_images_mask, 0.1, 0.9)[:, None]
        return self._predict(labels, many_images_mask, noise[:, None]), labels, weights

    def _predict(self, labels: np.ndarray, many_images_mask: np.ndarray, noise: np.ndarray) -> Prediction:
        prior = np.array(self.prevalences)
        separation = np.where(many_images_mask, 0.3, 1)[:, None] * self.signal
        logits = self.signal * (separation * (labels - 0.5) + noise) + np.log(prior / (1 - prior))
        logit_pairs = np.stack([0 * logits, logits], -1)
        return Prediction.from_logits(logit_pairs[None] if len(prior) > 1 else logit_pairs[:, 0])

    def fit_method(
        self, rng: np.random.Generator, uq: str, settings: dict[str, Any], patient_count: int
    ) -> Callable[[Prediction], Prediction]:
        """Return the calibrator of `uq`, fitted as in a run on `patient_count` validation patients."""
        prediction, labels, groups = self.draw_cases(rng, patient_count)
        traits = Traits(classes=self.get_findings() or "ab", positive="b", findings=bool(self.get_findings()))
        held_out = CalibrationData(prediction, labels, groups, groups % 2 == 0, False)
        return Composition(external_predictions.make_calibration_plan(uq, settings).methods).fit_calibrators(
            held_out, traits
        )

    def get_findings(self) -> tuple[str, ...]:
        return tuple(map(str, range(len(self.prevalences)))) if len(self.prevalences) > 1 else ()


SINGLE_LABEL_COHORT = UnequalCohort((0.3,))
RARE_LABEL_COHORT = UnequalCohort((0.05,))
MULTILABEL_COHORT = UnequalCohort(tuple(np.geomspace(0.4, 0.05, 14).tolist()))


def _compute_weighted_means(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return each column's weighted mean, or 0 if it has no weight."""
    return (weights * values).sum(0) / np.maximum(weights.sum(0), 1e-12)


def measure_risk_control(
    cohort: UnequalCohort, risk_type: str, patient_count: int, trial_count: int, simultaneous: bool = True
) -> tuple[float, float, float]:
    """Return how often any rule for a 5% risk at 90% confidence fails on new patients.

    Also return the fraction of guarantees that are issued, and the fraction of cases that are retained.
    """
    rng = np.random.default_rng(patient_count)
    settings = {f"uq.{risk_type}": 0.05 if risk_type == "error" else 0.95, "uq.simultaneous": simultaneous}
    population, labels, weights = cohort.enumerate_population()
    outcomes = []
    for _ in range(trial_count):
        calibrated = cohort.fit_method(rng, "risk-control", settings, patient_count)(population)
        retained_mask = ~calibrated.referred.reshape(labels.shape)
        error_mask = calibrated.predicted.reshape(labels.shape) != labels
        rates = _compute_weighted_means(
            error_mask & retained_mask, weights * (retained_mask if risk_type == "error" else labels)
        )
        issued_fraction = np.mean([guarantee.made for guarantee in calibrated.promises or [calibrated.promise]])
        outcomes.append([(rates > 0.05).any(), issued_fraction, _compute_weighted_means(retained_mask, weights).mean()])
    return tuple(np.mean(outcomes, axis=0))


def measure_class_coverage(
    cohort: UnequalCohort, patient_count: int, trial_count: int, by_class: bool = True
) -> tuple[float, float]:
    """Return the lowest mean coverage by patient of any class of any finding at alpha 0.1, and the mean set size."""
    rng = np.random.default_rng(patient_count)
    population, labels, weights = cohort.enumerate_population(1000)
    calibrators = (
        cohort.fit_method(rng, "conformal", {"uq.by_class": by_class}, patient_count) for _ in range(trial_count)
    )
    inclusion = (
        sum(calibrate(population).sets.astype(float) for calibrate in calibrators).reshape(*labels.shape, 2)
        / trial_count
    )
    coverages = [_compute_weighted_means(inclusion[..., label], weights * (labels == label)) for label in (0, 1)]
    return float(np.min(coverages)), float(_compute_weighted_means(inclusion.sum(-1), weights).mean())


def measure_broken_verdicts(cohort: UnequalCohort, patient_count: int, test_signal: float, trial_count: int) -> float:
    """Return how often conformal coverage is reported as broken on 1,000 patients with signal `test_signal`."""
    rng = np.random.default_rng(patient_count)
    verdicts = []
    for _ in range(trial_count):
        prediction, labels, groups = dataclasses.replace(cohort, signal=test_signal).draw_cases(rng, 1000)
        calibrated = cohort.fit_method(rng, "conformal", {}, patient_count)(prediction)
        probabilities = calibrated.probabilities
        rows = Rows(
            probabilities, labels, entropy(probabilities), groups, sets=calibrated.sets, findings=cohort.get_findings()
        )
        target = make_classification_target(rows.findings or "ab", findings=bool(rows.findings))
        outcome = target.evaluate_guarantee([calibrated.list_guarantees()], [rows], 200)
        verdicts.append(outcome["verdict"] == guarantees.BROKEN)
    return float(np.mean(verdicts))


def _map_parallel(
    function: Callable[..., Any], argument_tuples: Sequence[tuple[Any, ...]], job_count: int
) -> dict[tuple[Any, ...], Any]:
    """Return `function(*arguments)` by `arguments`, computed in `job_count` processes."""
    results = joblib.Parallel(job_count)(joblib.delayed(function)(*arguments) for arguments in argument_tuples)
    return dict(zip(argument_tuples, results, strict=True))


def _format_percent_range(fractions: Sequence[float]) -> str:
    return f"{100 * min(fractions):.1f} to {100 * max(fractions):.1f}"


def tabulate_coverage(scale: float, job_count: int) -> Iterator[list[str]]:
    sizes = (12, 30, 60, 200, 1000)
    metric_names = MAIN_METRICS + OTHER_METRICS
    trial_count = round(1000 * scale)
    grid = [(scenario, size, trial_count, metric_names) for scenario in SCENARIOS.values() for size in sizes]
    results = _map_parallel(measure_interval_coverage, grid, job_count)
    yield ["Coverage, %", *(f"{size:,} patients" for size in sizes)]
    for name in metric_names:
        row = [f"`{name}`"]
        for size in sizes:
            coverages = [results[scenario, size, trial_count, metric_names] for scenario in SCENARIOS.values()]
            row.append(_format_percent_range([by_metric[name] for by_metric in coverages if name in by_metric]))
        yield row


def tabulate_macro_coverage(scale: float, job_count: int) -> Iterator[list[str]]:
    sizes = (100, 500)
    scenarios = ((1.0, 0.0), (0.6, 0.0), (0.6, 0.8))  # The temperature and the shared fraction of the noise.
    trial_count = round(1000 * scale)
    grid = [(*scenario, size, trial_count) for scenario in scenarios for size in sizes]
    results = _map_parallel(measure_macro_coverage, grid, job_count)
    yield ["Coverage of macro means, %", *(f"{size:,} patients" for size in sizes)]
    for name in results[grid[0]]:
        row = [f"`{name}`"]
        for size in sizes:
            row.append(_format_percent_range([results[*scenario, size, trial_count][name] for scenario in scenarios]))
        yield row


def tabulate_best(scale: float, job_count: int) -> Iterator[list[str]]:
    board_shapes = list(itertools.product((2, 4, 8, 18), (2, 3, 5)))  # The numbers of entries and of seeds.
    trial_count = round(4000 * scale)
    level_noises = {
        "Equal noise": Noise(),
        "Case noise too": Noise(cases=0.6),
        "Shared networks": Noise(network=5),
        "Five times noisier": Noise(first_entry=5),
    }
    power_noises = (Noise(), Noise(cases=0.6))
    level_grid = [(*shape, noise, trial_count) for shape in board_shapes for noise in level_noises.values()]
    power_grid = [(*shape, noise, trial_count) for shape in board_shapes for noise in power_noises]
    levels = _map_parallel(measure_type_one_error_rate, level_grid, job_count)
    powers = _map_parallel(measure_power, power_grid, job_count)
    yield ["Entries", "Seeds", *level_noises, "Power (Hsu)", "With case noise"]
    for shape in board_shapes:
        row = list(map(str, shape))
        row += [f"{100 * levels[*shape, noise, trial_count]:.1f}" for noise in level_noises.values()]
        for noise in power_noises:
            power, hsu_power = powers[*shape, noise, trial_count]
            row.append(f"{100 * power:.0f} ({100 * hsu_power:.0f})")
        yield row


def tabulate_pairs(scale: float, job_count: int) -> Iterator[list[str]]:
    noises = {
        "Equal noise": Noise(),
        "A little case noise": Noise(cases=0.2),
        "Shared networks": Noise(network=5),
        "Both": Noise(cases=0.2, network=5),
        "Five times noisier": Noise(first_entry=5),
    }
    yield ["Seeds", *noises]
    for seed_count in (2, 3, 5):
        grid = [(seed_count, noise, round(4000 * scale)) for noise in noises.values()]
        levels = _map_parallel(measure_pair_level, grid, job_count)
        yield [str(seed_count), *(f"{100 * level:.1f}" for level in levels.values())]


def tabulate_seed_advice(scale: float, job_count: int) -> Iterator[list[str]]:
    gaps = (1.0, 1.5, 2.0)
    yield ["Median seeds advised (then separated, %)", *(f"Gap {gap:g}" for gap in gaps)]
    for entry_count in (2, 8):
        grid = [(entry_count, gap, round(1000 * scale)) for gap in gaps]
        results = _map_parallel(measure_seed_advice, grid, job_count).values()
        yield [f"{entry_count} entries", *(f"{seed_count:.0f} ({100 * rate:.0f})" for seed_count, rate in results)]


def tabulate_ties(scale: float, job_count: int) -> Iterator[list[str]]:
    row_keys = [
        (method_count, assignment, seed_count)
        for method_count, assignment, seed_count in itertools.product((2, 8), NETWORK_ASSIGNMENTS, (2, 3, 5))
        if (method_count, assignment) != (2, "mixed")
    ]
    column_keys = list(itertools.product((0.0, 1.0), NETWORK_NOISE_LEVELS))
    grid = [
        (method_count, seed_count, assignment, noise_level, round((100 if gap else 500) * scale), gap)
        for method_count, assignment, seed_count in row_keys
        for gap, noise_level in column_keys
    ]
    rates = iter(_map_parallel(measure_marked_worse_rate, grid, job_count).values())
    titles = [f"{'Power' if gap else 'False'}, {noise_level}" for gap, noise_level in column_keys]
    yield ["Methods", "Networks", "Seeds", *titles]
    for row_key in row_keys:
        yield [*map(str, row_key), *(f"{100 * next(rates):.{0 if gap else 1}f}" for gap, _ in column_keys)]


def tabulate_temperature(scale: float, job_count: int) -> Iterator[list[str]]:
    sizes = (10, 20, 40, 100, 1000)
    scenarios = dict(list(SCENARIOS.items())[:5]) | {
        "balanced, overfitted": Scenario(temperature=0.03),
        "ten classes, calibrated": Scenario((0.1,) * 10, signal=2.5),
    }
    trial_count = round(1000 * scale)
    grid = [(scenario, size, trial_count) for scenario in scenarios.values() for size in sizes]
    nll_changes = _map_parallel(measure_temperature_nll_change, grid, job_count)
    yield ["Change in NLL", *(f"{size:,} cases" for size in sizes)]
    for name, scenario in scenarios.items():
        yield [name.capitalize(), *(f"{nll_changes[scenario, size, trial_count]:+.4f}" for size in sizes)]


def tabulate_rounding(scale: float, job_count: int) -> Iterator[list[str]]:
    yield ["Change in NLL (with no floor)", "1 decimal", "2 decimals", "3 decimals"]
    for uq in ("temperature", "beta", "isotonic"):
        grid = [(uq, decimals, round(50 * scale)) for decimals in (1, 2, 3)]
        results = _map_parallel(measure_rounding_cost, grid, job_count).values()
        yield [f"`{uq}`", *(f"{with_floor:+.4f} ({without_floor:+.4f})" for with_floor, without_floor in results)]


def tabulate_conformal(scale: float, job_count: int) -> Iterator[list[str]]:
    sizes = (2, 4, 9, 15, 30, 100)
    yield ["Coverage (set size)", *(f"{size} patients" for size in sizes)]
    for score in ("lac", "aps"):
        results = _map_parallel(
            measure_conformal_sets, [(size, score, round(2000 * scale)) for size in sizes], job_count
        )
        yield [f"`{score}`", *(f"{set_coverage:.3f} ({set_size:.2f})" for set_coverage, set_size in results.values())]


def tabulate_risk(scale: float, job_count: int) -> Iterator[list[str]]:
    sizes = (30, 100, 300, 1000)
    yield ["Broken, % (kept, %)", *(f"{size:,} patients" for size in sizes)]
    for name, scenario in RISK_SCENARIOS.items():
        grid = [(*scenario, size, round(1000 * scale)) for size in sizes]
        results = _map_parallel(measure_guarantee_violations, grid, job_count).values()
        yield [name.capitalize(), *(f"{100 * violated:.1f} ({100 * retained:.0f})" for violated, retained in results)]


def tabulate_guarantees(scale: float, job_count: int) -> Iterator[list[str]]:
    sizes = (100, 300, 1000, 3000)
    trial_count = round(500 * scale)
    yield ["Unequal patients", *(f"{size:,} patients" for size in sizes)]
    for name, cohort in {"one label": SINGLE_LABEL_COHORT, "14 findings": MULTILABEL_COHORT}.items():
        for risk_type in ("error", "sensitivity"):
            grid = [(cohort, risk_type, size, trial_count) for size in sizes]
            cells = [
                f"{100 * violated:.1f} ({100 * issued:.0f}, {100 * retained:.0f})"
                for violated, issued, retained in _map_parallel(measure_risk_control, grid, job_count).values()
            ]
            yield [f"{risk_type.capitalize()}, {name}: any broken (made, kept), %", *cells]
    for name, cohort in {"a class of 5%": RARE_LABEL_COHORT, "14 findings": MULTILABEL_COHORT}.items():
        for by_class in (True, False):
            grid = [(cohort, size, trial_count, by_class) for size in sizes]
            results = _map_parallel(measure_class_coverage, grid, job_count).values()
            title = f"Lowest coverage (set size), {name}{'' if by_class else ', `by_class=false`'}"
            yield [title, *(f"{min_coverage:.3f} ({set_size:.2f})" for min_coverage, set_size in results)]
    for name, cohort in {"one label": SINGLE_LABEL_COHORT, "14 findings": MULTILABEL_COHORT}.items():
        for source, signal in {"the same source": cohort.signal, "a harder source": 1.5}.items():
            grid = [(cohort, size, signal, trial_count) for size in sizes]
            rates = _map_parallel(measure_broken_verdicts, grid, job_count).values()
            yield [f"Coverage called broken on {source}, {name}, %", *(f"{100 * rate:.1f}" for rate in rates)]


TABLES = {
    "coverage": tabulate_coverage,
    "findings": tabulate_macro_coverage,
    "best": tabulate_best,
    "pairs": tabulate_pairs,
    "ties": tabulate_ties,
    "seeds": tabulate_seed_advice,
    "temperature": tabulate_temperature,
    "rounding": tabulate_rounding,
    "conformal": tabulate_conformal,
    "risk": tabulate_risk,
    "guarantees": tabulate_guarantees,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(TABLES))
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--jobs", type=int, default=-1)
    arguments = parser.parse_args()
    for table_name in arguments.parts:
        rows = list(TABLES[table_name](arguments.scale, arguments.jobs))
        print(formats.format_markdown_table(rows, str), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
