"""NPV, calibration slope and intercept, net benefit, and gaps between subgroups."""

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import precision_score
from support import make_rows

from uqbench.scoring import bootstrap, scorecard, subgroups
from uqbench.scoring.metrics import clinical

CASE_COUNT = 600
SITES = np.arange(CASE_COUNT) % 4


def draw_miscalibrated_rows(seed, scale=2.0):
    """Return rows and their predicted logits, which are `scale` times the true logits plus 0.5."""
    rng = np.random.default_rng(seed)
    true_logits = rng.normal(0, 1.5, CASE_COUNT)
    logits = scale * true_logits + 0.5
    labels = (rng.random(CASE_COUNT) < expit(true_logits)).astype(int)
    return make_rows(np.stack([1 - expit(logits), expit(logits)], 1), labels), logits


@pytest.mark.parametrize("scale", [0.3, 1, 3])
def test_metrics_match_scikit_learn_and_closed_forms(scale):
    rows, logits = draw_miscalibrated_rows(0, scale)
    labels = rows.labels
    estimates = scorecard.estimate_metrics(rows, scorecard.get_metric_specs(), 0)[0]
    slope = LogisticRegression(alpha=1e-9, tol=1e-9).fit(logits[:, None], labels).coef_[0, 0]
    intercept = brentq(lambda offset: (labels - expit(logits + offset)).sum(), -9, 9)
    treated_labels = labels[expit(logits) >= 0.2]
    net_benefit = ((treated_labels == 1).sum() - (treated_labels == 0).sum() / 4) / CASE_COUNT
    assert estimates["calibration_slope"].value == pytest.approx(slope, rel=1e-4)
    assert estimates["calibration_intercept"].value == pytest.approx(intercept, abs=1e-5)
    assert estimates["npv"].value == pytest.approx(precision_score(labels, rows.predicted, pos_label=0))
    assert estimates["net_benefit"].value == pytest.approx(net_benefit)


@pytest.mark.parametrize("metric", [clinical.calibration_slope, clinical.calibration_intercept])
def test_grid_approximation_matches_exact_fit(metric):
    rows, _ = draw_miscalibrated_rows(1)
    weights = next(bootstrap.iter_resample_weights(CASE_COUNT, 6, 6))
    expected = [metric(rows, column[:, None])[0] for column in weights.T]
    assert metric(rows, weights) == pytest.approx(expected, abs=2e-3)


def test_slope_is_undefined_under_complete_separation():
    rows = make_rows([[0.9, 0.1], [0.7, 0.3], [0.2, 0.8], [0.1, 0.9]], [0, 0, 1, 1])
    assert scorecard.estimate_metrics(rows, ["calibration_slope"])[1]["calibration_slope"]["value"] is None


def test_equal_subgroups_rarely_show_a_gap():
    gap_lows = []
    for seed in range(60):
        rows, _ = draw_miscalibrated_rows(seed)
        by_site = {
            f"site {site}": scorecard.estimate_metrics(
                rows.take(site == SITES), ["accuracy"], bootstrap.QUICK_REPLICATE_COUNT
            )[1]
            for site in range(4)
        }
        gap_lows.append(subgroups.compute_gaps(by_site)["accuracy"]["gap"]["low"])
    assert np.mean(np.array(gap_lows) > 0) <= 0.07


def test_worse_subgroup_shows_a_gap():
    rows, _ = draw_miscalibrated_rows(0)
    rows.labels[SITES == 0] ^= np.random.default_rng(0).random(CASE_COUNT // 4) < 0.7
    summaries = subgroups.score_by_value(rows, [f"site {site}" for site in SITES])
    comparison = subgroups.compute_gaps({name: summary["metrics"] for name, summary in summaries.items()})["accuracy"]
    assert comparison["lowest"] == "site 0"
    assert comparison["gap"]["low"] > 0
