"""`adapt` on two tables of outputs."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from prediction_tables import make_calibrated_table, make_findings_table
from scipy.special import expit, logit
from sklearn.metrics import log_loss
from support import SHARED_DATA_DIRECTORY, read_csv

import uqbench
from uqbench.data.group_folds import assign_group_folds
from uqbench.sites import validation

pytestmark = pytest.mark.usefixtures("few_resamples")
MAMMOGRAPHY_DIRECTORY = SHARED_DATA_DIRECTORY / "mammography-outputs"


def make_site(row_count=300, seed=1, *, slope=3.0, offset=2.0):
    """Return a table whose logits are those of a calibrated model, times `slope`, plus `offset`."""
    table = make_calibrated_table(row_count, seed, deviation=1.5)
    risks = expit(slope * logit(table["p_malignant"]) + offset)
    return table.assign(patient=f"site{seed}-" + table["patient"], p_benign=1 - risks, p_malignant=risks)


@pytest.fixture
def source():
    make_calibrated_table(400, deviation=1.5).to_csv("source.csv", index=False)
    return "source.csv"


@pytest.fixture(autouse=True)
def _few_draws(monkeypatch):
    monkeypatch.setattr(validation, "DRAW_COUNT", 4)


def get_value(metrics, name):
    return metrics[name]["value"]


def test_default_recovers_calibration(source):
    site = make_site()
    result = uqbench.adapt(source, site)
    true_risks = expit((logit(site["p_malignant"]) - 2) / 3)
    assert result.record["parent"]["methods"] == ["vector-scaling"]
    assert get_value(result.metrics_before, "nll") == pytest.approx(log_loss(site["label"], site["p_malignant"]))
    assert get_value(result.metrics, "nll") == pytest.approx(log_loss(site["label"], true_risks), abs=0.02)
    predictions = uqbench.predict(result, site)["predictions"]
    actual_risks = [row["probabilities"]["malignant"] for row in predictions]
    assert np.abs(actual_risks - true_risks).mean() < 0.05
    assert get_value(uqbench.score(result).metrics, "nll") == pytest.approx(get_value(result.metrics, "nll"))


def test_default_leaves_a_calibrated_site_nearly_unchanged(source):
    result = uqbench.adapt(source, make_site(slope=1, offset=0))
    assert "none" in result.record["parent"]["candidates"]
    assert get_value(result.metrics, "nll") < get_value(result.metrics_before, "nll") + 0.01


def test_no_patient_is_predicted_by_a_fit_on_its_label(source):
    Path("memory.py").write_text(
        """
import numpy as np, uqbench
from uqbench.nn import Method
class Memory(Method):
    def calibrator(self, prediction, labels):
        seen = prediction.probabilities[:, 1].round(2)
        def calibrate(new):
            is_seen = np.isin(new.probabilities[:, 1].round(2), seen)
            return new.revised(calibrated=np.where(is_seen[:, None], [0.1, 0.9], [0.9, 0.1]))
        return calibrate
@uqbench.hookimpl
def uqbench_methods():
    return [uqbench.MethodSpec("memory", "Recognises the patients of its fit.", Memory)]
"""
    )
    uqbench.add_plugin("memory.py")
    risks = np.repeat(np.arange(1, 41) / 50, 3) + np.tile([0, 1e-4, 2e-4], 40)
    site = make_site(120).assign(patient=np.repeat(np.arange(40), 3), p_benign=1 - risks, p_malignant=risks)
    for labels, case_count in (((), 120), (10, 90)):
        result = uqbench.adapt(source, site, uq="memory", labels=labels)
        assert result.predictions()["p_malignant"].tolist() == pytest.approx([0.1] * case_count)


def test_alignment_ignores_site_labels_and_needs_none(source):
    site = make_site()
    results = [uqbench.adapt(source, table, uq="align+operating-point") for table in (site, site.drop(columns="label"))]
    labelled, unlabelled = (uqbench.predict(result, site) for result in results)
    assert labelled["predictions"] == unlabelled["predictions"]
    assert results[1].metrics == {}
    assert "not scored" in unlabelled["predictor"]
    assert "not scored" in uqbench.report(results[1]).read_text()
    evaluated = uqbench.evaluate(results[1], external={"later": write_table(make_site(seed=2))})
    assert get_value(evaluated.sets["later"]["metrics"], "ece") < 0.1
    assert "At later" in uqbench.report(evaluated).read_text()
    assert "Uncertainty-AUC" in uqbench.report(evaluated, on="later").read_text()
    with pytest.raises(uqbench.UqbenchError, match="overlaps the source"):
        uqbench.evaluate(results[0], external={"same": write_table(site)})


def write_table(table):
    table.to_csv("table.csv", index=False)
    return "table.csv"


def test_command_prints_curve_and_guarantee_sizes(source, cli):
    arguments = ("adapt", source, write_table(make_site()), "--labels", "80,10", "--uq", "auto+conformal")
    result = cli.json(*arguments)
    curve = result["parent"]["learning_curve"]
    assert [point["patients"] for point in curve] == [10, 80]
    assert result["n_cases"] == 220
    assert curve[1]["metrics"]["nll"]["mean"] < get_value(result["metrics_before"], "nll") - 0.1
    assert curve[1]["metrics"]["coverage"]["mean"] >= 0.88
    # Each class needs 9 patients, in the half that the calibrator leaves.
    assert 36 <= result["parent"]["guarantee_sizes"][0]["patients"] <= 80
    output = cli(*arguments).stdout
    assert "labelled patients here" in output
    assert Path(result["run_dir"], "learning-curve.png").stat().st_size
    assert 'id="learning-curve"' in uqbench.report(result["run_dir"]).read_text()


def test_monitor_compares_a_derived_run_with_its_site(source):
    result = uqbench.adapt(source, write_table(make_site()), uq="temperature")
    assert not uqbench.monitor(result, make_site(seed=2))["drift"]
    drift = uqbench.monitor(result, make_site(seed=2, offset=-2))
    assert "patients in table." in drift["statements"][0]
    assert drift["next_command"] == "uqbench adapt source.csv SITE"


def test_findings_are_adapted_separately():
    site = make_findings_table(300, 2, seed=1)
    site = site.assign(patient="site-" + site["patient"], p_F1=expit(3 * logit(site["p_F1"]) + 2))
    result = uqbench.adapt(make_findings_table(200, 2), site)
    actual = pd.DataFrame([row["probabilities"] for row in uqbench.predict(result, site)["predictions"]])
    assert np.abs(actual["F0"] - site["p_F0"]).mean() < 0.05
    assert np.abs(actual["F1"] - expit((logit(site["p_F1"]) - 2) / 3)).mean() < 0.05
    assert len(read_csv(result.run_dir / "predictions.csv")) == 300


def test_finding_without_local_labels_keeps_its_cutoff():
    source = make_findings_table(400, 2, mean=-3)
    site = make_findings_table(100, 2, seed=1, mean=-3)
    result = uqbench.adapt(source, site.assign(patient="site-" + site["patient"], label_F1=None))
    cutoff = uqbench.predict(result, site)["cutoffs"]["F1"]
    assert (source["p_F1"] >= cutoff).sum() == source["label_F1"].sum()


@pytest.mark.parametrize(
    ("change_site", "arguments", "message"),
    [
        (lambda site: site[:9], {}, "too few labelled patients: 9"),
        (lambda site: site.assign(label="benign"), {}, "No labelled case of .* has 'malignant'"),
        (lambda site: site.drop(columns="label"), {}, "has no labels, which auto needs"),
        (lambda site: site, {"labels": 298}, "--labels is 298"),
        (lambda site: site, {"labels": "ten"}, "expected numbers of patients"),
        (lambda site: site, {"uq": "refit-head"}, "needs a run's network"),
        (lambda site: site, {"uq": "tent"}, "needs a run's network"),
        (lambda site: site, {"uq": "mc-dropout"}, "samples the network"),
        (lambda site: site, {"uq": "align+conformal"}, "conformal needs the site's labels"),
        (lambda site: site, {"settings": {"train.lr": 1}}, "train.lr is not an option"),
    ],
)
def test_invalid_request_is_rejected_before_writing(source, change_site, arguments, message):
    with pytest.raises(uqbench.UqbenchError, match=message):
        uqbench.adapt(source, change_site(make_site()), **arguments)
    assert not Path("runs").exists()


@pytest.mark.parametrize("seed", range(5))
def test_group_folds_keep_groups_whole_and_spread_a_rare_class(seed):
    rng = np.random.default_rng(seed)
    groups = rng.integers(40, size=200) * 3
    rare_mask = np.isin(groups, np.unique(groups)[:5])
    folds = assign_group_folds(groups, 5, rng, np.stack([~rare_mask, rare_mask], 1))
    assert pd.Series(folds).groupby(groups).nunique().max() == 1
    assert np.ptp(pd.Series(groups).groupby(folds).nunique()) <= 1
    assert set(folds[rare_mask]) == set(range(5))


@pytest.mark.skipif(not MAMMOGRAPHY_DIRECTORY.exists(), reason="needs the mammography outputs")
@pytest.mark.parametrize(
    ("site", "before", "after"), [("B", (0.970, 0.324), (0.832, 0.811)), ("D", (0.740, 0.904), (0.827, 0.811))]
)
def test_alignment_reproduces_roschewitz_2023(site, before, after):
    paths = [MAMMOGRAPHY_DIRECTORY / f"{name}.csv" for name in ("A", site)]
    result = uqbench.adapt(*paths, uq="align+operating-point")
    names = ("sensitivity", "specificity")
    assert [get_value(result.metrics_before, name) for name in names] == pytest.approx(before, abs=0.005)
    assert [get_value(result.metrics, name) for name in names] == pytest.approx(after, abs=0.02)
