"""The statistics of `monitor`, against closed forms, SciPy and brute force."""

import itertools
import math

import numpy as np
import pytest
from scipy import integrate, optimize, stats

from uqbench.scoring import drift


def make_samples(reference_count, site_count, size=1):
    return drift.GroupedSamples.from_groups(*(np.arange(count).repeat(size) for count in (reference_count, site_count)))


def test_normal_scores_match_scipy_and_weights_act_as_repeats():
    rng = np.random.default_rng(0)
    values = rng.integers(0, 20, 50)
    weights = rng.integers(1, 4, 50)
    expected = stats.norm.ppf((stats.rankdata(values.repeat(weights)) - 0.5) / weights.sum())
    assert drift.compute_normal_scores(values, weights).repeat(weights) == pytest.approx(expected)


@pytest.mark.parametrize("information", [5, 30, 200])
def test_e_value_has_mean_1_without_the_continuity_correction(information):
    def integrand(z_score):
        return math.exp(drift.compute_log_e_value(z_score, information, math.inf) - z_score**2 / 2)

    assert integrate.quad(integrand, -25, 25, limit=200)[0] / math.sqrt(2 * math.pi) == pytest.approx(1)


@pytest.mark.parametrize(("reference_count", "min_rate"), [(30, 0.005), (3000, 0.03)])
def test_a_look_after_every_group_keeps_the_level_against_a_fixed_reference(reference_count, min_rate):
    rng = np.random.default_rng(0)
    site_counts = np.arange(1, 501)
    information = 1 / (1 / site_counts + 1 / reference_count)

    def compute_excess(z_score, index):
        return drift.compute_log_e_value(z_score, information[index], site_counts[index]) - math.log(20)

    critical_values = [optimize.brentq(compute_excess, 0, 50, (index,), 1e-3) for index in range(len(site_counts))]
    site_means = rng.standard_normal((4000, len(site_counts))).cumsum(1) / site_counts
    reference_means = rng.standard_normal((4000, 1)) / math.sqrt(reference_count)
    z_scores = np.abs(site_means - reference_means) * np.sqrt(information)
    assert min_rate < (z_scores >= critical_values).any(1).mean() < 0.055
    assert (z_scores >= 1.96).any(1).mean() > 0.25


@pytest.mark.parametrize("size", [1, 7])
def test_ranks_give_the_van_der_waerden_statistic_however_often_a_case_is_repeated(size):
    values = np.random.default_rng(0).lognormal(np.arange(90) >= 60)
    scores = stats.norm.ppf((stats.rankdata(values) - 0.5) / 90)
    z_score = stats.pearsonr(scores, np.arange(90.0) >= 60).statistic * math.sqrt(89)
    result = drift.compare_ranks(make_samples(60, 30, size), values.repeat(size))
    assert result.shift == pytest.approx(z_score / math.sqrt(20))
    assert result.log_e_value == pytest.approx(drift.compute_log_e_value(z_score, 20, 30))


@pytest.mark.parametrize("site_event_count", [0, 1, 2])
def test_few_rare_events_at_a_small_site_are_no_evidence(site_event_count):
    values = np.concatenate([np.arange(3000) < 30, np.arange(20) < site_event_count]).astype(float)
    assert drift.compare_means(make_samples(3000, 20), values).log_e_value < 0.5


def test_constant_values_and_constant_group_means_are_no_evidence():
    assert drift.compare_ranks(make_samples(20, 20), np.full(40, 0.3)) == drift.ShiftTest(0, 0)
    assert drift.compare_means(make_samples(20, 20, 2), np.tile([0.1, 0.7], 40)).log_e_value < 0
    assert drift.compare_features(np.ones((20, 4)), np.ones((20, 4))) == drift.ShiftTest(0, 0)


def test_adjusted_p_values_equal_closed_testing_over_all_subsets():
    rng = np.random.default_rng(0)
    for _ in range(20):
        log_e_values = rng.normal(2, 3, 5).round()
        weights = rng.uniform(0.05, 1, 5)
        subsets = [list(subset) for size in range(1, 6) for subset in itertools.combinations(range(5), size)]
        p_values = [min(1, 1 / np.average(np.exp(log_e_values[subset]), weights=weights[subset])) for subset in subsets]
        expected = [
            max(p for p, subset in zip(p_values, subsets, strict=True) if index in subset) for index in range(5)
        ]
        overall, adjusted = drift.combine_e_values(log_e_values, weights)
        assert overall == pytest.approx(p_values[-1])
        assert adjusted == pytest.approx(expected)
    assert 0 < drift.combine_e_values(np.array([1e5, 0]), np.ones(2))[0] < 1e-100


def test_feature_test_keeps_its_level_with_heavy_tails_and_detects_a_shift():
    rng = np.random.default_rng(0)
    rates = []
    for shift, trial_count in ((0, 100), (1, 20)):
        samples = rng.standard_t(2, (trial_count, 110, 24))
        tests = [drift.compare_features(sample[:80], sample[80:] + shift) for sample in samples]
        rates.append(np.mean([test.log_e_value >= math.log(20) for test in tests]))
    assert rates[0] <= 0.05
    assert rates[1] >= 0.95


def test_feature_shift_is_the_mahalanobis_distance():
    features = np.random.default_rng(0).standard_normal((4000, 5))
    features[2000:, 3] += 0.8
    features *= [9, 5, 3, 1, 0.2]
    assert drift.compare_features(features[:2000], features[2000:]).shift == pytest.approx(0.8, abs=0.08)


def test_features_of_low_rank_with_equal_rows_are_no_evidence():
    rows = np.random.default_rng(0).random((3, 200))
    result = drift.compare_features(np.tile(rows, (20, 1)), np.tile(rows, (10, 1)))
    assert result.shift == 0
    assert result.log_e_value < 0
