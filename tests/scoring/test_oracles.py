"""Metrics of random rows, compared with scikit-learn, netcal and SciPy."""

import numpy as np
import pytest
from netcal.metrics import ECE
from scipy import stats
from sklearn import metrics as sklearn_metrics
from support import make_rows

from uqbench.config import specs
from uqbench.scoring import ambiguity, bootstrap
from uqbench.scoring.metrics import calibration
from uqbench.scoring.scorecard import get_metric_specs

ROW_COUNT = 150


def draw_rows(seed, class_count):
    """Return calibrated rows in which probabilities and uncertainties have ties."""
    rng = np.random.default_rng(seed)
    probabilities = rng.dirichlet(np.ones(class_count), 60)[rng.integers(60, size=ROW_COUNT)]
    labels = np.array([rng.choice(class_count, p=row) for row in probabilities])
    uncertainty = rng.integers(12, size=ROW_COUNT) / 12
    return make_rows(probabilities, labels, uncertainty, rng.integers(40, size=ROW_COUNT), ordered=True)


def draw_disagreement():
    """Return the uncertainty, the annotators' disagreement and the group of 200 cases."""
    rng = np.random.default_rng(0)
    disagreement = rng.integers(5, size=200) / 2
    groups = rng.integers(50, size=200)
    return (disagreement + rng.normal(size=200)).round(1), disagreement, groups


def compute_all_metrics(rows, weights):
    outputs = {name: specs.resolve_factory(spec.factory)(rows, weights) for name, spec in get_metric_specs().items()}
    return {name: values for name, values in outputs.items() if values is not None}


@pytest.mark.parametrize("class_count", [2, 3, 5])
@pytest.mark.parametrize("seed", range(3))
def test_metrics_match_scikit_learn_and_netcal(seed, class_count):
    rows = draw_rows(seed, class_count)
    y_true = rows.labels
    y_pred = rows.predicted
    averaging = {"average": "binary" if class_count == 2 else "macro", "zero_division": np.nan}
    indicators = y_true if class_count == 2 else np.eye(class_count)[y_true]
    scores = rows.probabilities[:, 1] if class_count == 2 else rows.probabilities
    expected = {
        "accuracy": sklearn_metrics.accuracy_score(y_true, y_pred),
        "balanced_accuracy": sklearn_metrics.balanced_accuracy_score(y_true, y_pred),
        "kappa": sklearn_metrics.cohen_kappa_score(y_true, y_pred),
        "quadratic_kappa": sklearn_metrics.cohen_kappa_score(
            y_true, y_pred, weights="quadratic", labels=range(class_count)
        ),
        "sensitivity": sklearn_metrics.recall_score(y_true, y_pred, **averaging),
        "precision": sklearn_metrics.precision_score(y_true, y_pred, **averaging),
        "f1": sklearn_metrics.f1_score(y_true, y_pred, **averaging),
        "auroc": sklearn_metrics.roc_auc_score(indicators, scores),
        "auprc": sklearn_metrics.average_precision_score(indicators, scores),
        "nll": sklearn_metrics.log_loss(y_true, rows.probabilities),
        "brier": sklearn_metrics.brier_score_loss(y_true, rows.probabilities, scale_by_half=False),
        "uncertainty_auc": sklearn_metrics.roc_auc_score(y_pred != y_true, rows.uncertainty),
        "ece": ECE(15).measure(rows.probabilities.max(1), (y_pred == y_true).astype(int)),
    }
    accuracy = expected["accuracy"]
    expected["augrc"] = (1 - expected["uncertainty_auc"]) * accuracy * (1 - accuracy) + (1 - accuracy) ** 2 / 2
    actual = compute_all_metrics(rows, rows.unit_weights())
    assert {name: actual[name][0] for name in expected} == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("class_count", [2, 4])
def test_weights_equal_explicitly_resampled_rows(class_count):
    rows = draw_rows(1, class_count)
    weights = next(bootstrap.iter_resample_weights(rows.n_groups, 5, 5))
    actual = compute_all_metrics(rows, weights)
    for column in range(5):
        row_indices = np.repeat(np.arange(ROW_COUNT), weights[rows.groups, column].astype(int))
        resampled_rows = rows.take(np.random.default_rng(column).permutation(row_indices))
        expected = compute_all_metrics(resampled_rows, resampled_rows.unit_weights())
        for name, values in actual.items():
            tolerance = 1e-3 if "calibration_" in name else 1e-9  # Resamples fit these on a grid of logits.
            assert values[column] == pytest.approx(expected[name][0], abs=tolerance), name


def test_resamples_do_not_depend_on_chunk_size():
    (weights,) = bootstrap.iter_resample_weights(37, 50, 50)
    assert (np.hstack(list(bootstrap.iter_resample_weights(37, 50, 7))) == weights).all()
    assert (weights.sum(0) == 37).all()


def test_rates_use_the_declared_positive_class():
    rows = make_rows(np.eye(2)[[0, 0, 0, 1]], [0, 0, 1, 1], positive=0)
    actual = compute_all_metrics(rows, rows.unit_weights())
    assert actual["sensitivity"][0] == 1
    assert actual["specificity"][0] == 0.5


def test_ece_floor_of_one_bin_matches_closed_form():
    floor = calibration.simulate_ece_floor(make_rows([[0.7, 0.3]] * 1000, [0] * 1000), draw_count=2000)
    assert floor == pytest.approx(np.sqrt(2 / np.pi * 0.21 / 1000), rel=0.06)


def test_disagreement_correlation_matches_scipy():
    uncertainty, disagreement, groups = draw_disagreement()
    correlation = ambiguity.correlate_with_disagreement(uncertainty, disagreement, groups)["spearman"]
    assert correlation["value"] == pytest.approx(stats.spearmanr(uncertainty, disagreement).statistic)
    assert correlation["low"] < correlation["value"] < correlation["high"]


def test_ambiguous_case_auc_matches_scikit_learn():
    uncertainty, disagreement, groups = draw_disagreement()
    auc = ambiguity.score_ambiguous_cases(uncertainty, disagreement > 1, groups)["auc"]
    assert auc["value"] == pytest.approx(sklearn_metrics.roc_auc_score(disagreement > 1, uncertainty))
