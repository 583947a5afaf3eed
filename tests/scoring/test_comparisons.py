"""The paired comparison, and multiple comparisons with the best."""

import numpy as np
import pytest
from scipy import stats

from uqbench.scoring.best import compare_with_best
from uqbench.scoring.differences import Scores, compare_pairs


def make_entries(*values, case_deviation=0.0):
    rng = np.random.default_rng(0)
    return [Scores(dict(enumerate(seeds)), case_deviation * rng.normal(size=2000)) for seeds in values]


def list_ties(*values, **arguments):
    return [standing.tied for standing in compare_with_best(make_entries(*values, **arguments), 1000)]


@pytest.mark.parametrize("second", [[0.70, 0.80, 0.62, 0.895], [0.66, 0.5, 0.72, 0.58]])
def test_seed_noise_alone_gives_the_paired_t_test(second):
    first = [0.71, 0.83, 0.64, 0.9]
    actual = compare_pairs(make_entries(first, second), 100)
    expected = stats.ttest_rel(first, second)
    assert actual.p[0] == pytest.approx(expected.pvalue, rel=1e-3)
    estimate = actual.get_estimate(0)
    assert (estimate["low"], estimate["high"]) == pytest.approx(tuple(expected.confidence_interval()), rel=1e-3)


def test_single_seed_entry_gets_the_pooled_variance():
    actual = compare_pairs(make_entries([0.7, 0.8, 0.9], [0.5]), 100)
    assert actual.half_widths[0] == pytest.approx(stats.t.ppf(0.975, 2) * 0.1 * (1 + 1 / 3) ** 0.5, rel=1e-3)


def test_case_noise_alone_gives_the_group_t_test():
    entries = make_entries([0.7], [0.66], case_deviation=0.01)
    standard_error = np.std(entries[0].deviations - entries[1].deviations) * (12 / 11) ** 0.5
    assert compare_pairs(entries, 12).p[0] == pytest.approx(2 * stats.t.sf(0.04 / standard_error, 11), rel=1e-3)


def draw_seed_values(seed):
    """Return the values of 12 entries with 1 to 5 seeds each."""
    rng = np.random.default_rng(seed)
    return [rng.normal(rng.normal(0, 3), 0.3, rng.choice([1, 3, 3, 5])) for _ in range(12)]


@pytest.mark.parametrize("seed", range(6))
def test_p_value_agrees_with_the_interval(seed):
    actual = compare_pairs(make_entries(*draw_seed_values(seed), case_deviation=1), 20)
    assert ((actual.p < 0.05) == (abs(actual.values) > actual.half_widths)).all()
    assert 0 < (actual.p < 0.05).mean() < 1


@pytest.mark.parametrize("seed", range(6))
def test_p_value_is_scale_invariant(seed):
    values = draw_seed_values(seed)
    expected = compare_pairs(make_entries(*values, case_deviation=1), 20)
    actual = compare_pairs(make_entries(*(1e-4 * seed_values for seed_values in values), case_deviation=1e-4), 20)
    assert actual.p == pytest.approx(expected.p, rel=1e-6)


@pytest.mark.parametrize("seed", range(6))
def test_ties_agree_with_holm_adjusted_p_values(seed):
    values = draw_seed_values(seed)
    actual = compare_pairs(make_entries(*values, case_deviation=1), 20)
    p_holm = np.zeros((12, 12))
    p_holm[np.triu_indices(12, 1)] = actual.p_holm
    best_index = np.argmax([seeds.mean() for seeds in values])
    ties = np.array([standing.tied for standing in compare_with_best(make_entries(*values, case_deviation=1), 20)])
    assert not (ties & ((p_holm + p_holm.T + np.eye(12))[best_index] < 0.05)).any()


def test_threshold_matches_one_sided_dunnett_test():
    residuals = np.array([[-1, 0, 1], [1, -1, 0], [0, 1, -1], [-1, 1, 0.0]])
    for gap in (1.9, 2.05):
        values = residuals + np.array([[0], [gap], [gap - 0.1], [gap - 0.2]])
        p = stats.dunnett(*values[1:], control=values[0], alternative="greater", rng=0).pvalue.min()
        assert list_ties(*values) == [p >= 0.05, True, True, True]
        assert (p >= 0.05) == (gap == 1.9)


def test_significant_paired_difference_is_not_a_tie():
    first = [0.5, 0.6, 0.7]
    second = [0.39, 0.52, 0.57]
    assert stats.ttest_rel(first, second).pvalue < 0.05 < stats.ttest_ind(first, second, alternative="greater").pvalue
    assert list_ties(first, second) == [True, False]


def test_duplicate_entries_count_once():
    first = [1.0, 1.6, 0.7]
    second = [0.5, -0.3, 0.4]
    assert list_ties(first, second) == [True, False]
    assert list_ties(*[first] * 9, second) == [True] * 9 + [False]
    assert list_ties(*[first] * 9, *[[0.9, 0.1, 0.8]] * 9) == [True] * 18


def test_outlying_seed_variance_is_not_pooled():
    stable_entries = np.random.default_rng(0).normal(0, 0.01, (8, 3))
    assert list_ties(*stable_entries, [-0.5, 0.3, -0.1])[-1]
    assert not list_ties(*stable_entries, [-0.1, -0.11, -0.09])[-1]
    assert not list_ties(*stable_entries, [0.5, -0.3, 0.1], [-0.1, -0.11, -0.09])[-1]


def test_seeds_needed_only_if_seed_noise_causes_the_tie():
    def get_standing(seed_count, case_deviation):
        residuals = stats.zscore(np.random.default_rng(2).normal(size=(2, seed_count)), axis=1, ddof=1)
        entries = make_entries(*(residuals + np.array([[1], [0]])), case_deviation=case_deviation)
        return compare_with_best(entries, 1000)[1]

    standing = get_standing(3, 0)
    # A one-sided t test has 80% power for a gap of one deviation with 14 seeds each.
    assert (standing.tied, standing.seeds_needed) == (True, 15)
    assert not get_standing(standing.seeds_needed, 0).tied
    assert (get_standing(3, 1).tied, get_standing(3, 1).seeds_needed) == (True, None)


def test_ties_are_undefined_without_resamples():
    entries = [Scores({0: value}, np.empty(0)) for value in (1.0, 0.0)]
    assert [standing.tied for standing in compare_with_best(entries, 1)] == [None, None]
    assert compare_pairs(entries, 1).get_estimate(0)["low"] is None
