"""Bootstrap intervals, ranking within folds, and metrics from plugins."""

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import average_precision_score
from support import compute_within_fold_auroc, make_rows

import uqbench
from uqbench import MetricSpec
from uqbench.config import registry
from uqbench.scoring import Rows, bootstrap, intervals, scorecard
from uqbench.scoring.base_rows import get_ranking_folds


def estimate_all_metrics(rows):
    return scorecard.estimate_metrics(rows, scorecard.get_metric_specs(), 300)[1]


def compute_metric_values(rows):
    estimates = scorecard.estimate_metrics(rows, scorecard.get_metric_specs(), 0)[0]
    return {name: estimate.value for name, estimate in estimates.items()}


def draw_fold_rows(fold_scales=(1, 1, 1, 1)):
    """Return binary rows in four folds, whose logits are multiplied by `fold_scales`; and the unscaled logits."""
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, 300)
    folds = rng.integers(4, size=300)
    labels = (rng.logistic(size=300) < logits).astype(int)
    probabilities = 1 / (1 + np.exp(np.outer(logits * np.array(fold_scales)[folds], [1, -1])))
    return make_rows(probabilities, labels, probabilities.min(1), folds=folds), logits


def register_metric(name, factory):
    plugin = registry.Plugin(name, name, "0")
    registry.get_registry().plugins.append(plugin)
    registry.get_registry().register_spec("metrics", MetricSpec(name, "", factory, paired=True), plugin)


@pytest.mark.parametrize(
    ("correct_count", "case_count"), [(10, 10), (30, 30), (29, 30), (15, 30), (180, 200), (30_000, 30_000)]
)
def test_accuracy_interval_is_near_wilson_and_exact(correct_count, case_count):
    rows = make_rows([[0.9, 0.1]] * case_count, (np.arange(case_count) >= correct_count).astype(int))
    estimate = scorecard.estimate_metrics(rows, ["accuracy"])[1]["accuracy"]
    binomial_test = stats.binomtest(correct_count, case_count)
    wilson_margin = estimate["value"] - binomial_test.proportion_ci(method="wilson").low
    exact_margin = estimate["value"] - binomial_test.proportion_ci(method="exact").low
    assert 0.75 * wilson_margin < estimate["value"] - estimate["low"] < 1.25 * exact_margin


def test_three_positive_patients_give_a_wide_interval():
    labels = (np.arange(300) < 30).astype(int)
    estimates = estimate_all_metrics(make_rows(0.05 + 0.9 * np.eye(2)[labels], labels, groups=np.arange(300) // 10))
    assert estimates["sensitivity"]["high"] == estimates["auroc"]["high"] == 1
    assert 0.2 < estimates["sensitivity"]["low"] < 0.5


@pytest.mark.parametrize("seed", range(24))
def test_intervals_contain_the_value_and_have_a_width(seed):
    rng = np.random.default_rng(seed)
    case_count = rng.choice([4, 12, 80])
    class_count = rng.choice([2, 3, 7])
    soft_probabilities = rng.dirichlet(np.full(class_count, 0.05), case_count)
    hard_probabilities = np.eye(class_count)[rng.integers(class_count, size=case_count)]
    probabilities = hard_probabilities if seed % 2 else soft_probabilities
    label_variants = [
        probabilities.argmax(1),
        probabilities.argmin(1),
        rng.integers(class_count, size=case_count),
        np.zeros(case_count, int),
    ]
    sets = probabilities >= (0, 0.3, 2)[seed % 3]
    groups = np.arange(case_count) // 2
    rows = make_rows(probabilities, label_variants[seed // 2 % 4], groups=groups, sets=sets, ordered=True)
    for name, estimate in estimate_all_metrics(rows).items():
        if estimate["low"] is None:
            assert estimate["reason"]
        else:
            assert estimate["low"] <= estimate["value"] <= estimate["high"], name
            assert estimate["low"] < estimate["high"], name


@pytest.mark.parametrize(
    ("lows", "simultaneous_lows", "expected"),
    [
        pytest.param([0.4, 0, 0, 0], [0.32, 0, 0, 0], 0.08, id="one large error: mean of simultaneous lows"),
        pytest.param([0.1] * 4, [0.04] * 4, 0.075, id="similar errors: mean with the largest low set to 0"),
    ],
)
def test_mean_error_lower_bound(lows, simultaneous_lows, expected):
    assert intervals.compute_mean_error_lower_bound(lows, simultaneous_lows) == pytest.approx(expected)


def test_macro_ece_lower_bound_uses_bonferroni_lows():
    rng = np.random.default_rng(0)
    risks = rng.uniform(0.05, 0.6, (400, 4))
    labels = (rng.random(risks.shape) < risks + np.array([0.3, 0, 0, 0])).astype(int)  # One is miscalibrated.
    probabilities = np.stack([1 - risks, risks], -1)
    rows = Rows(probabilities, labels, risks, np.arange(400), called=(risks > 0.5).astype(int), findings=tuple("abcd"))
    by_finding = [scorecard.estimate_metrics(part, ["ece"], 300)[0] for part in rows.list_subproblems().values()]
    lows = [estimates["ece"].low for estimates in by_finding]
    simultaneous_lows = [estimates["ece"].simultaneous_low for estimates in by_finding]
    assert 0 < simultaneous_lows[0] < lows[0]
    assert bootstrap.compute_macro_estimates(by_finding)["ece"].low == pytest.approx(np.mean(simultaneous_lows))


def test_ranking_metrics_ignore_each_folds_scale():
    expected = compute_metric_values(draw_fold_rows()[0])
    actual = compute_metric_values(draw_fold_rows((0.3, 1, 4, 30))[0])
    for name in ("auroc", "auprc", "uncertainty_auc", "aurc", "augrc"):
        assert actual[name] == expected[name], name


def test_ranking_metrics_are_weighted_means_over_folds():
    rows, logits = draw_fold_rows()
    actual = compute_metric_values(rows)
    fold_masks = [rows.folds == fold for fold in range(4)]
    fold_auprcs = [average_precision_score(rows.labels[mask], logits[mask]) for mask in fold_masks]
    fold_augrcs = [compute_metric_values(rows.take(mask).replace(folds=None))["augrc"] for mask in fold_masks]
    assert actual["auprc"] == pytest.approx(np.average(fold_auprcs, weights=np.bincount(rows.folds, rows.labels)))
    assert actual["augrc"] == pytest.approx(np.average(fold_augrcs, weights=np.bincount(rows.folds)))
    assert actual["auroc"] == pytest.approx(compute_within_fold_auroc(rows.labels, logits, rows.folds))
    assert actual["uncertainty_auc"] == pytest.approx(compute_within_fold_auroc(~rows.right, -abs(logits), rows.folds))


def test_folds_of_one_patient_are_ranked_together():
    assert get_ranking_folds(np.arange(20) // 2, np.arange(20) // 2) is None
    assert get_ranking_folds(np.arange(20) // 4, np.arange(20) // 2) is not None


def test_each_metric_has_a_separate_cache():
    for key in ("brier", "unused"):
        register_metric(f"key_{key}", lambda rows, weights, key=key: rows.mean(key, weights, lambda: rows.confidence))
    rng = np.random.default_rng(0)
    estimates = estimate_all_metrics(make_rows(rng.dirichlet([1, 1], 50), rng.integers(2, size=50)))
    assert estimates["key_brier"] == estimates["key_unused"]


@pytest.mark.parametrize(
    "factory", [lambda rows, weights: rows.probabilities[:, 2], lambda rows, weights: np.ones(1), "missing:metric"]
)
def test_failing_metric_warns_and_the_run_continues(toy, capsys, factory):
    register_metric("faulty", factory)
    result = toy()
    assert result.metrics["faulty"]["value"] is None
    assert result.metrics["accuracy"]["value"] > 0.5
    assert capsys.readouterr().err.count("The metric faulty failed") == 1
    assert uqbench.leaderboard(metric="faulty")[0]["rows"][0]["rank"] is None
