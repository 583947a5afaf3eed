"""Worked examples whose values were computed independently of this code."""

import numpy as np
import pytest
from support import make_rows

from uqbench.config import specs
from uqbench.scoring import Prediction, bootstrap, bulk_ess, holm, permutation_test, referral, rhat
from uqbench.scoring.metrics import calibration, classification
from uqbench.scoring.scorecard import estimate_metrics, get_metric_specs
from uqbench.task.prediction import entropy
from uqbench_plugins.calibration import conformal

LABELS = [0, 0, 0, 0, 1, 1, 1, 2, 2, 1]
PROBABILITIES = np.array([[100, 0, 0], [95, 5, 0], [70, 20, 10], [25, 62, 13], [10, 85, 5],
                          [15, 70, 15], [45, 30, 25], [5, 10, 85], [55, 10, 35], [2, 3, 95]]) / 100  # fmt: skip


def compute_metric(name, rows):
    return specs.resolve_factory(get_metric_specs()[name].factory)(rows, rows.unit_weights())[0]


def make_approx(expected):
    return pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("name", "expected"),
    {
        "accuracy": 0.6, "balanced_accuracy": 0.583333, "kappa": 0.375, "quadratic_kappa": 0.406780,
        "sensitivity": 0.583333, "specificity": 0.791667, "precision": 0.588889, "f1": 0.579365, "ece": 0.342,
        "adaptive_ece": 0.342, "nll": 0.823633, "brier": 0.46476, "rmse": 0.393599, "uncertainty_auc": 0.8125,
        "aurc": 0.206429, "augrc": 0.125,
    }.items(),
)  # fmt: skip
def test_worked_example(name, expected):
    assert compute_metric(name, make_rows(PROBABILITIES, LABELS, ordered=True)) == make_approx(expected)


def test_confusion_matrix_and_class_rates():
    rows = make_rows(PROBABILITIES, LABELS)
    weights = rows.unit_weights()
    matrix = classification.compute_confusion_matrix(rows, weights)[..., 0]
    assert matrix.tolist() == [[3, 1, 0], [1, 2, 1], [1, 0, 1]]
    assert classification.compute_class_rates(rows, weights)["specificity"][:, 0] == make_approx(
        [0.666667, 0.833333, 0.875]
    )


@pytest.mark.parametrize(("bin_count", "expected"), [(3, 0.222), (2, 0.162)])
def test_adaptive_ece_with_few_bins(bin_count, expected):
    rows = make_rows(PROBABILITIES, LABELS)
    assert calibration.adaptive_ece(rows, rows.unit_weights(), bin_count)[0] == make_approx(expected)


def test_uncertainty_auc_of_entropy():
    assert compute_metric("uncertainty_auc", make_rows(PROBABILITIES, LABELS, entropy(PROBABILITIES))) == make_approx(
        0.833333
    )


def test_mean_absolute_deviation():
    assert compute_metric("mad", make_rows(PROBABILITIES, LABELS)) == make_approx(
        np.abs(PROBABILITIES - np.eye(3)[LABELS]).mean()
    )


def test_referral_metrics():
    rows = make_rows(PROBABILITIES, LABELS)
    actual = referral.compute_metrics(rows, rows.unit_weights(), "test", rows.uncertainty > 0.25)
    names = ("accuracy", "sensitivity", "specificity", "precision")
    assert [actual[f"uncertainty_{name}"][0] for name in names] == make_approx([0.7, 0.75, 0.666667, 0.6])


@pytest.mark.parametrize(
    ("probabilities", "labels", "expected"),
    [
        ([[0.95, 0.05], [1, 0]], [0, 1], 0.475),
        ([[0.6, 0.4], [0.62, 0.38]], [0, 1], 0.51),
        ([[0.7, 0.3], [0.3, 0.7]], [0, 0], 0.2),
    ],
)
def test_ece_is_top_label_with_bins_closed_on_the_right(probabilities, labels, expected):
    assert compute_metric("ece", make_rows(probabilities, labels)) == make_approx(expected)


def test_hard_predictions():
    assert [compute_metric(name, make_rows(np.eye(2), [0, 1])) for name in ("ece", "nll", "brier")] == [0, 0, 0]
    assert entropy(np.eye(2)).tolist() == [0, 0]
    assert compute_metric("nll", make_rows([[1, 0]], [1])) == make_approx(27.631021)


def test_unused_classes():
    assert compute_metric(
        "quadratic_kappa", make_rows(np.eye(4)[[0, 3, 1, 3]], [0, 1, 3, 3], ordered=True)
    ) == make_approx(0.407407)
    assert compute_metric("f1", make_rows(np.eye(3)[[0, 1, 1, 1]], [0, 0, 1, 1])) == make_approx(0.733333)


@pytest.mark.parametrize("error_index", range(4))
def test_risk_coverage_keeps_ties_together(error_index):
    rows = make_rows([[0.8, 0.2]] * 4, np.arange(4) == error_index)
    assert (compute_metric("aurc", rows), compute_metric("augrc", rows)) == make_approx((0.25, 0.125))


def test_undefined_metrics_are_null_with_a_reason():
    metrics = estimate_metrics(make_rows([[0.9, 0.1]] * 3, [0, 0, 0]), get_metric_specs())[1]
    assert metrics["accuracy"]["value"] == 1
    for name in ("kappa", "uncertainty_auc", "auroc", "sensitivity"):
        assert metrics[name]["value"] is None
        assert metrics[name]["reason"]


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        ([[0.9, 0.1], [0.6, 0.4], [0.3, 0.7]], [0.673012, 0.536320, 0.136692, 0.200392, 0.06, 0.06**0.5]),
        ([[1, 0], [0, 1]], [0.693147, 0, 0.693147, 1.386294, 0.25, 0.5]),
        ([[0.7, 0.3]] * 3, [0.610864, 0.610864, 0, 0, 0, 0]),
    ],
)
def test_sample_uncertainty_scores(samples, expected):
    with np.errstate(divide="ignore"):
        scores = Prediction(np.log(np.array(samples, float))[:, None]).uncertainties
    names = (
        "entropy",
        "expected_entropy",
        "mutual_information",
        "jackknife_mutual_information",
        "variance",
        "deviation",
    )
    assert [scores[name][0] for name in names] == make_approx(expected)


@pytest.mark.parametrize(
    ("alpha", "lac", "aps"), [(0.4, 0.65, 0.45), (0.2, 0.75, 0.62), (0.1, 0.97, 0.95), (0.05, np.inf, np.inf)]
)
def test_conformal_quantiles(alpha, lac, aps):
    for score_name, expected in (("lac", lac), ("aps", aps)):
        label_scores = conformal.compute_nonconformity_scores(PROBABILITIES, score_name)[np.arange(10), LABELS]
        quantile = conformal.compute_conformal_quantile(label_scores, alpha)
        assert quantile == make_approx(expected)
        if alpha == 0.2:
            new_scores = conformal.compute_nonconformity_scores(np.array([[0.5, 0.3, 0.2]]), score_name)
            assert (new_scores <= quantile).tolist() == [[True, True, False]]


def test_conformal_rank_is_exact():
    assert conformal.compute_conformal_quantile(np.arange(1.0, 10), 0.7) == 3
    assert conformal.compute_conformal_quantile(np.arange(1.0, 15), 0.2) == 12


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (lambda x: x, (1.003018, 372.148182)),
        (lambda x: x + 50, (1.213324, 16.148847)),
        (lambda x: 4 * (x - 50) + 50, (1.270231, 383.893369)),
    ],
)
def test_chain_diagnostics(transform, expected):
    chain_indices, draw_indices = np.mgrid[:4, :100]
    steps = draw_indices + 25 * chain_indices
    draws = ((13 * steps * (steps + 7) + 5 * chain_indices) % 101).astype(float)
    draws[-1] = transform(draws[-1])
    assert (rhat(draws), bulk_ess(draws)) == make_approx(expected)
    assert rhat(np.stack([draws, -draws], axis=2)) == make_approx([expected[0]] * 2)


def test_chain_diagnostics_of_short_or_constant_chains():
    assert np.isnan([rhat(np.arange(9.0)[None]), rhat(np.eye(3)), bulk_ess(np.ones((4, 50)))]).all()
    assert np.isnan(bulk_ess(np.arange(4.0)[:, None] * np.ones(50)))


def test_bootstrap_resamples_patients():
    rows = make_rows([[0.9, 0.1]] * 8, [0, 0, 0, 0, 1, 1, 0, 1], groups=list("AAAABBCC"))
    estimates = bootstrap.estimate_statistics(rows, {"accuracy": classification.accuracy}, 40_000)
    assert estimates["accuracy"].to_dict() == {"value": 0.625, "low": 0, "high": 1}
    replicates = estimates["accuracy"].replicates
    assert (replicates.mean(), replicates.std()) == pytest.approx((0.577778, 0.257091), abs=0.004)


def test_one_group_has_no_interval():
    rows = make_rows([[0.9, 0.1]] * 2, [0, 1], groups=["A", "A"])
    assert (
        bootstrap.estimate_statistics(rows, {"accuracy": classification.accuracy})["accuracy"].to_dict()["low"] is None
    )


def test_permutation_test():
    differences = np.array([2, 1, 1, 1, -1, 3])
    assert permutation_test(lambda swap_mask: differences @ np.where(swap_mask, -1, 1), 6) == 0.15625
    assert permutation_test(lambda swap_mask: np.zeros(swap_mask.shape[1]), 50) == 1


def test_holm_correction():
    assert holm([0.01, 0.04, 0.03, 0.005]) == make_approx([0.03, 0.06, 0.06, 0.02])
