"""A quick, seeded subset of benchmarks/simulate.py. The tolerances allow for its small number of trials."""

import runpy
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats
from support import ROOT

pytestmark = pytest.mark.slow

simulate = SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks" / "simulate.py")))


@pytest.mark.parametrize(
    ("scenario", "patient_count", "min_coverage", "max_coverage"),
    [
        ("rare, overconfident", 12, 0.88, 1),
        ("balanced, calibrated", 30, 0.92, 1),
        ("rare, badly overconfident", 60, 0.92, 1),
        ("balanced, overconfident", 200, 0.92, 0.99),
    ],
)
def test_interval_coverage(scenario, patient_count, min_coverage, max_coverage):
    coverage_by_metric = simulate.measure_interval_coverage(simulate.SCENARIOS[scenario], patient_count, 250)
    assert all(min_coverage <= coverage <= max_coverage for coverage in coverage_by_metric.values()), coverage_by_metric


@pytest.mark.parametrize(
    ("entry_count", "seed_count", "noise", "max_rate"),
    [
        (8, 3, {}, 0.07),
        (2, 2, {"network": 5}, 0.07),
        (8, 1, {"first_entry": 1, "cases": 1e4}, 0.07),
        (8, 3, {"first_entry": 5}, 0.1),
    ],
)
def test_type_one_error_rate_is_controlled(entry_count, seed_count, noise, max_rate):
    assert simulate.measure_type_one_error_rate(entry_count, seed_count, simulate.Noise(**noise), 800) <= max_rate


@pytest.mark.parametrize(("entry_count", "seed_count"), [(2, 3), (8, 2), (8, 3)])
def test_power_is_near_that_of_hsu_test(entry_count, seed_count):
    power, hsu_power = simulate.measure_power(entry_count, seed_count, simulate.Noise(), 400)
    assert power >= hsu_power - 0.1


def test_hsu_oracle_matches_scipy_dunnett_test():
    scores = simulate.Noise().draw_scores(np.random.default_rng(0), 1, 4, 3)
    actual = simulate.compute_hsu_statistic(scores, simulate.Noise())[0]
    assert actual == pytest.approx(stats.dunnett(*scores[0, 1:], control=scores[0, 0]).statistic.max())
    # Dunnett's table: three treatments, 8 degrees of freedom, one-sided at 5%.
    assert simulate.find_hsu_critical_value(4, 3, simulate.Noise()) == pytest.approx(2.42, abs=0.03)


def test_advised_seed_count_usually_separates():
    assert simulate.measure_seed_advice(8, 1.5, 150)[1] >= 0.6


def test_level_and_power_from_simulated_predictions():
    assert simulate.measure_marked_worse_rate(2, 2, "separate", "dominant", 200) <= 0.09
    assert simulate.measure_marked_worse_rate(8, 3, "shared", "moderate", 15, gap=1.0) >= 0.9


@pytest.mark.parametrize("case_count", [10, 40])
def test_temperature_scaling_nll_change(case_count):
    for name, max_change in (
        ("balanced, overconfident", 0),
        ("rare, badly overconfident", 0),
        ("balanced, calibrated", 0.005),
    ):
        assert simulate.measure_temperature_nll_change(simulate.SCENARIOS[name], case_count, 150) < max_change, name


@pytest.mark.parametrize("score", ["lac", "aps"])
def test_conformal_sets_cover_new_patients(score):
    coverage, set_sizes = np.transpose(
        [simulate.measure_conformal_sets(patient_count, score, 200) for patient_count in (3, 12, 60)]
    )
    assert (coverage > 0.89).all()
    assert set_sizes[0] == 2
    assert set_sizes[2] < 1.65


@pytest.mark.parametrize("scenario", list(simulate.RISK_SCENARIOS)[2:])
def test_risk_control_violation_rate(scenario):
    violation_rate, kept_fraction = simulate.measure_guarantee_violations(*simulate.RISK_SCENARIOS[scenario], 300, 200)
    assert violation_rate <= 0.13
    assert kept_fraction > 0.3 or "whatever" in scenario


def test_simultaneous_guarantees_hold_jointly():
    cohort = simulate.UnequalCohort((0.3,) * 14)
    violation_rate, guaranteed_fraction, kept_fraction = simulate.measure_risk_control(cohort, "sensitivity", 600, 25)
    assert violation_rate <= 0.2
    assert guaranteed_fraction == 1
    assert kept_fraction > 0.5
    assert simulate.measure_risk_control(cohort, "sensitivity", 600, 15, False)[0] > 0.3


def test_class_conditional_sets_cover_a_rare_class():
    assert simulate.measure_class_coverage(simulate.RARE_LABEL_COHORT, 600, 60)[0] > 0.885
    assert simulate.measure_class_coverage(simulate.RARE_LABEL_COHORT, 600, 10, by_class=False)[0] < 0.8


def test_broken_verdict_level_and_power():
    cohort = simulate.SINGLE_LABEL_COHORT
    assert simulate.measure_broken_verdicts(cohort, 100, cohort.signal, 80) <= 0.05
    assert simulate.measure_broken_verdicts(cohort, 1000, 1.0, 10) >= 0.9


def test_macro_interval_coverage():
    coverage_by_metric = simulate.measure_macro_coverage(1.0, 0.0, 300, 60)
    assert min(coverage_by_metric.values()) >= 0.88, coverage_by_metric
