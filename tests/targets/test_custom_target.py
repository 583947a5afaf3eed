"""A regression target that this file alone defines trains, scores, ranks and reports, with no edit to the core."""

import sys
from dataclasses import dataclass

import numpy as np
import pytest
from PIL import Image
from scipy import stats
from sklearn.metrics import mean_absolute_error
from support import make_texture, save_image
from torch import nn

import uqbench
from uqbench import DatasetSpec, MethodSpec, MetricSpec, ModelSpec, UqbenchError, hookimpl
from uqbench.config import registry
from uqbench.data import Case, Dataset
from uqbench.nn import Method, Network
from uqbench.reporting.base_report import Answer, TargetReport
from uqbench.reporting.target_report import make_target_report
from uqbench.scoring.base_rows import BaseRows
from uqbench.scoring.metrics import ranking
from uqbench.scoring.scorecard import estimate_metrics
from uqbench.targets.base import Target, deserialize_target, make_uncertainty_columns
from uqbench.task.base_prediction import BasePrediction

TARGET_NAME = "measurement"


@dataclass(frozen=True)
class GaussianPrediction(BasePrediction):
    mean: np.ndarray
    deviation: np.ndarray

    @property
    def uncertainties(self):
        return {"deviation": self.deviation}

    def to_row_arrays(self):
        return {"predicted": self.mean}


@dataclass(frozen=True, eq=False)
class MeasurementRows(BaseRows):
    predicted: np.ndarray
    labels: np.ndarray
    uncertainty: np.ndarray
    groups: np.ndarray
    referred: np.ndarray | None = None
    folds: np.ndarray | None = None
    resolution: int | None = None
    among: tuple[int, int] | None = None

    target_names = (TARGET_NAME,)
    row_fields = (*BaseRows.row_fields, "predicted")

    @property
    def risk(self):
        return np.abs(self.predicted - self.labels)


@dataclass(frozen=True)
class MeasurementTarget(Target):
    unit: str

    name = TARGET_NAME
    prediction_class = GaussianPrediction
    default_metric = "absolute_error"
    main_metrics = ("absolute_error", "error_aurc")
    output_shape = (2,)

    def encode_labels(self, labels):
        return np.array([np.nan if label is None else float(label) for label in labels], np.float32)

    def decode_labels(self, encoded):
        return [None if np.isnan(value) else f"{value:g}" for value in encoded]

    def compute_labelled_mask(self, encoded):
        return ~np.isnan(encoded)

    def compute_loss(self, outputs, labels):
        errors = outputs[:, 0] - labels
        return errors.square() + (outputs[:, 1].exp() - errors.detach().abs()).square()

    def make_prediction(self, outputs):
        return GaussianPrediction(outputs[:, 0].astype(float), np.exp(outputs[:, 1], dtype=float))

    def make_rows(self, **arrays):
        return MeasurementRows(**arrays)

    def summarise_rows(self, rows, estimates, scores, rules):
        return {"summary": {"bias": float(np.mean(rows.predicted - rows.labels))}}

    def make_columns(self, rows, folds, scores):
        columns = {"label": self.decode_labels(rows.labels), "predicted": rows.predicted.tolist()}
        return columns | make_uncertainty_columns(rows, folds, scores)


class MeasurementReport(TargetReport):
    def list_answers(self, subgroups):
        bias = f"{self.record.summary['bias']:+.3f} {self.record.target.unit}"
        return [Answer("Is it biased?", "plain", bias, [])]


make_target_report.register(MeasurementTarget, lambda target, run: MeasurementReport(run))


class Gaussian(Method):
    uncertainty = "deviation"


def create_dataset(options, source):
    """Return images whose brightness is their label, of which the first three are unlabelled."""
    rng = np.random.default_rng(0)
    values = rng.uniform(-1, 1, 240).round(3)
    images = (128 + 90 * values[:, None, None] + rng.normal(0, 10, (len(values), 28, 28))).clip(0, 255)
    cases = [
        Case(
            f"case{index:03}", str(value) if index > 2 else None, f"patient{index // 2}", meta={"sex": "FM"[index % 2]}
        )
        for index, value in enumerate(values)
    ]
    return Dataset(cases=cases, images=images.astype(np.uint8), size=28, target_spec=MeasurementTarget("mm"))


def create_network(options, task):
    body = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.BatchNorm1d(task.channels))
    return Network(task, body, nn.Sequential(nn.Linear(task.channels, task.classes)))


def compute_absolute_error(rows, weights):
    return rows.mean("risk", weights, lambda: rows.risk)


@hookimpl
def uqbench_datasets():
    return [DatasetSpec("brightness", "Toy measurements.", create_dataset, targets=[TARGET_NAME])]


@hookimpl
def uqbench_models():
    recipes = {"default": {"train.epochs": 12, "train.lr": 0.1, "train.batch_size": 32, "train.augment": False}}
    return [ModelSpec("line", "A line.", create_network, recipes=recipes, targets=[TARGET_NAME])]


@hookimpl
def uqbench_methods():
    return [MethodSpec("gaussian-head", "A predicted deviation.", Gaussian, targets=[TARGET_NAME])]


@hookimpl
def uqbench_metrics():
    common_fields = {"better": "lower", "paired": True, "limits": (0, np.inf), "targets": [TARGET_NAME]}
    return [
        MetricSpec("absolute_error", "Mean absolute error.", compute_absolute_error, **common_fields),
        MetricSpec("error_aurc", "AURC of the absolute error.", ranking.aurc, **common_fields),
    ]


@pytest.fixture
def run_measurement():
    module = sys.modules[__name__]
    registry.get_registry().load_plugin(registry.Plugin("measurement", "measurement", "0"), lambda: module)

    def run(**arguments):
        return uqbench.run("line", "gaussian-head", "brightness", **{"folds": 2, "device": "cpu"} | arguments)

    return run


def test_trains_and_scores(run_measurement):
    result = run_measurement()
    table = result.predictions()
    expected = mean_absolute_error(table["label"].astype(float), table["predicted"])
    error = result.metrics["absolute_error"]
    assert set(result.metrics) == {"absolute_error", "error_aurc"}
    assert error["value"] == pytest.approx(expected, abs=1e-6)
    assert error["low"] < error["value"] < error["high"] < 0.25  # A constant has 0.5.
    assert (result.record["n_cases"], result.record["ambiguous"]["n_cases"]) == (237, 3)
    assert set(result.record["subgroups"]["sex"]["values"]) == {"F", "M"}


def test_ranks_by_its_default_metric(run_measurement, cli):
    run_measurement()
    run_measurement(settings={"train.lr": 1e-5})
    (board,) = uqbench.leaderboard()
    assert board["metric"] == "absolute_error"
    assert [(row["settings"], row["tied"]) for row in board["rows"]] == [({}, True), ({"train.lr": 1e-5}, False)]
    assert "Absolute error" in cli("leaderboard").output
    assert "Absolute error" in uqbench.report(f"leaderboards/{board['name']}").read_text()


def test_report_uses_the_registered_class(run_measurement, cli):
    result = run_measurement(settings={"sets.shifts": ["noise"]})
    page = uqbench.report(result).read_text()
    assert f"Is it biased? <b>{result.record['summary']['bias']:+.3f} mm</b>" in page
    assert all(f'id="{name}"' in page for name in ("risk-coverage", "training-loss", "shift-uncertainty"))
    assert "Accuracy" not in page
    output = cli("run", "--model", "line", "--uq", "gaussian-head", "--data", "brightness", "--folds", 2).output
    assert "Absolute error by fold" in output


def test_predicts_new_images(run_measurement):
    images = np.full((2, 28, 28), 128, np.uint8)
    images[1] += 45
    predictions = uqbench.predict(run_measurement(), images, device="cpu")["predictions"]
    assert [prediction["predicted"] for prediction in predictions] == pytest.approx([0, 0.5], abs=0.2)


def test_rejects_a_classification_method(run_measurement):
    with pytest.raises(UqbenchError, match=f"softmax.*{TARGET_NAME}"):
        uqbench.run("line", "softmax", "brightness")


def test_compares_runs(run_measurement):
    comparison = uqbench.compare([run_measurement(), run_measurement(settings={"train.lr": 1e-5})])
    assert comparison["metric"] == "absolute_error"
    assert comparison["pairs"][0]["difference"]["high"] < 0


def test_detects_unlabelled_ood_images(run_measurement):
    for seed in range(12):
        save_image(f"textures/{seed}.png", make_texture(seed))
    sets = run_measurement(ood="folder", ood_root="textures").sets
    assert [(scores["kind"], scores["n_cases"]) for scores in sets.values()] == [("ood", 12)]


def test_classification_commands_reject_it(run_measurement):
    with pytest.raises(UqbenchError, match="score supports only classification"):
        uqbench.score(run_measurement())
    with pytest.raises(UqbenchError, match="benchmark supports only classification"):
        uqbench.benchmark("brightness", model="line", uq="gaussian-head")
    assert [check["status"] for check in uqbench.check_plugin("gaussian-head")] == ["skipped"]


def test_is_stored_by_name_and_fields():
    stored = MeasurementTarget("mm").serialize()
    assert deserialize_target(stored) == MeasurementTarget("mm")
    with pytest.raises(UqbenchError, match="'volume' is unknown"):
        deserialize_target(stored | {"name": "volume"})


def test_risk_curves_match_their_definitions():
    rng = np.random.default_rng(0)
    rows = MeasurementRows(rng.normal(size=50), np.zeros(50), rng.random(50), np.arange(50))
    cumulative_risks = rows.risk[np.argsort(rows.uncertainty)].cumsum()
    selective_risks = cumulative_risks / np.arange(1, 51)
    weights = rows.unit_weights()
    assert ranking.aurc(rows, weights) == pytest.approx(np.trapezoid([selective_risks[0], *selective_risks], dx=1 / 50))
    assert ranking.augrc(rows, weights) == pytest.approx(np.trapezoid([0, *cumulative_risks / 50], dx=1 / 50))


@pytest.mark.all_resamples
def test_mean_interval_matches_the_t_interval(run_measurement):
    errors = np.random.default_rng(0).normal(5, 1, 200)
    rows = MeasurementRows(errors, np.zeros(200), errors, np.arange(200))
    estimate = estimate_metrics(rows, ["absolute_error"])[0]["absolute_error"]
    expected = stats.ttest_1samp(errors, 0).confidence_interval()
    assert (estimate.low, estimate.high) == pytest.approx(expected, abs=0.015)


@pytest.mark.usefixtures("run_measurement")
def test_contact_sheet_has_one_block():
    sheet = np.asarray(Image.open(uqbench.audit("brightness")["contact_sheet"]))
    assert sheet.shape[:2] == (212, 1152)
    assert sheet.std() > 20
