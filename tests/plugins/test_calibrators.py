"""Temperature scaling, calibration curves and conformal prediction sets."""

import numpy as np
import pytest
from scipy import integrate, stats
from scipy.optimize import minimize_scalar
from scipy.special import expit, log_softmax, softmax
from sklearn.isotonic import IsotonicRegression
from sklearn.metrics import log_loss
from support import read_csv

import uqbench
from uqbench.nn import Method, Prediction
from uqbench_plugins.calibration import ConformalOptions, curves
from uqbench_plugins.calibration.conformal import Conformal, compute_conformal_quantile
from uqbench_plugins.calibration.temperature import PRIOR_SCALE, TEMPERATURE_BOUNDS, Temperature, fit_temperature

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("margin", "correct_count", "error_count"), [(4, 3, 1), (30, 14, 6), (1, 40, 2), (30, 20, 0)])
def test_temperature_gives_posterior_mean_probability(margin, correct_count, error_count):
    def compute_density(log_temperature, extra_error_count):
        probability = expit(margin / np.exp(log_temperature))
        likelihood = probability**correct_count * (1 - probability) ** (error_count + extra_error_count)
        return stats.cauchy.pdf(log_temperature, 0, PRIOR_SCALE) * likelihood

    def compute_mass(extra_error_count):
        bounds = np.log(TEMPERATURE_BOUNDS)
        return integrate.quad(compute_density, *bounds, args=(extra_error_count,), points=[0, 3], epsabs=0)[0]

    labels = np.repeat([1, 0], [correct_count, error_count])
    temperature = fit_temperature(softmax(np.array([[0.0, margin]] * len(labels)), axis=1), labels)
    assert expit(-margin / temperature) == pytest.approx(compute_mass(1) / compute_mass(0), rel=0.01)


def test_temperature_prior_vanishes_with_many_patients():
    probabilities = softmax(np.array([[0.0, 4.0]] * 4), axis=1)
    temperature = fit_temperature(probabilities, np.array([1, 1, 1, 0]), patient_count=10**9)
    assert temperature == pytest.approx(4 / np.log(3), rel=1e-3)


def test_temperature_is_one_for_uniform_probabilities():
    assert fit_temperature(np.full((4, 2), 0.5), np.array([1, 1, 1, 0])) == 1


@pytest.mark.parametrize("scale", [0.5, 2, 25])
def test_temperature_minimises_nll_with_many_cases(scale):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 1.5, (5000, 3))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    probabilities = softmax(scale * logits, axis=1)

    def compute_nll(temperature):
        return -log_softmax(scale * logits / temperature, 1)[range(5000), labels].mean()

    expected = minimize_scalar(compute_nll, bounds=(0.1, 99)).x
    assert fit_temperature(probabilities, labels) == pytest.approx(expected, rel=0.02)
    if scale < 5:  # At larger scales netcal clips the probabilities.
        reference = pytest.importorskip("netcal.scaling").TemperatureScaling().fit(probabilities, labels)
        assert expected == pytest.approx(1 / float(np.ravel(reference.temperature)[0]), rel=0.01)


@pytest.mark.parametrize("seed", range(12))
def test_temperature_keeps_classes_and_never_raises_nll(seed):
    rng = np.random.default_rng(seed)
    class_count = (2, 3, 5)[seed % 3]
    logit_std = (0.3, 3, 10, 3)[seed % 4]
    logits = rng.normal(0, logit_std, (3, 30, class_count))
    prediction = Prediction.from_logits(logits)
    labels = (rng.integers(2, size=30), prediction.probabilities.argmin(1), logits[0].argmax(1))[seed // 4]
    calibrated = Temperature(None).calibrator(prediction, labels)(prediction)
    assert calibrated.figures["temperature"] > 0
    assert (calibrated.probabilities.argmax(1) == prediction.probabilities.argmax(1)).all()
    uncalibrated_nll = log_loss(labels, prediction.probabilities, labels=range(class_count))
    assert log_loss(labels, calibrated.probabilities, labels=range(class_count)) <= uncalibrated_nll + 1e-9


class SaturatedSoftmax(Method):
    """Scale the logits so that many top probabilities round to 1."""

    def sampler(self, fold):
        return lambda images: Prediction.from_logits(40 * fold.network.head(fold.features(images)))


@pytest.mark.parametrize("sampler", ["softmax", "mc-dropout", SaturatedSoftmax])
def test_binary_temperature_changes_no_rank_metric(toy, sampler):
    uncalibrated = toy([sampler], folds=3)
    calibrated = toy([sampler, "temperature"], folds=3)
    assert len({diagnostics["temperature"] for diagnostics in calibrated.record["diagnostics"]}) == 3
    rescored = uqbench.score(calibrated.run_dir / "predictions.csv")
    for name in ("auroc", "auprc", "uncertainty_auc", "augrc", "aurc"):
        expected = uncalibrated.metrics[name]["value"]
        assert calibrated.metrics[name]["value"] == expected, name
        assert rescored.metrics[name]["value"] == expected, name


class CaseCounter(Method):
    """Report the numbers of cases and patients that the calibrator receives."""

    def calibrator(self, prediction, labels, groups):
        counts = {"cases": len(labels), "patients": len(set(groups))}
        return lambda new_prediction: new_prediction.revised(figures=counts)


@pytest.mark.parametrize(
    ("preceding_methods", "settings", "split_names"),
    [
        ([], {}, {"stop", "calibration"}),
        (["laplace"], {}, {"calibration"}),
        (["temperature"], {}, {"calibration"}),
        ([], {"train.patience": 2}, {"calibration"}),
        ([], {"train.schedule": "plateau"}, {"calibration"}),
    ],
)
def test_calibrator_receives_only_unused_validation_cases(toy, preceding_methods, settings, split_names):
    result = toy([*preceding_methods, CaseCounter], settings=settings)
    rows = [row for row in read_csv(result.run_dir / "split.csv") if row["side"] in split_names]
    counts = result.record["diagnostics"][-1]
    assert counts["cases"] == len(rows)
    assert counts["patients"] == len({row["group"] for row in rows})


def simulate_overconfident_model(rng, case_count, prevalence=0.5):
    """Return a binary prediction whose log-odds are three times the calibrated ones, and the labels."""
    labels = (rng.random(case_count) < prevalence).astype(int)
    log_odds = 1.5 * (1.5 * (labels - 0.5) + rng.normal(size=case_count)) + np.log(prevalence / (1 - prevalence))
    return Prediction.from_logits(np.stack([0 * log_odds, 3 * log_odds], 1)), labels


@pytest.fixture(params=[12, 2000])
def curve_data(request):
    """The prediction and labels of a small or large calibration set, followed by those of a test set."""
    rng = np.random.default_rng(0)
    return (*simulate_overconfident_model(rng, request.param), *simulate_overconfident_model(rng, 5000))


@pytest.mark.parametrize("method_class", [curves.Isotonic, curves.Beta])
def test_curve_lowers_nll_independently_of_batch(method_class, curve_data):
    prediction, labels, test_prediction, test_labels = curve_data
    calibrate = method_class(None).calibrator(prediction, labels)
    calibrated = calibrate(test_prediction).probabilities

    def compute_nll(probabilities):
        return -np.log(probabilities[np.arange(len(test_labels)), test_labels]).mean()

    max_ratio = 1 if len(labels) == 12 else 0.75
    assert compute_nll(calibrated) < max_ratio * compute_nll(test_prediction.probabilities)
    assert calibrate(test_prediction.take([7])).probabilities == pytest.approx(calibrated[[7]])


@pytest.mark.parametrize("method_class", [curves.Isotonic, curves.Beta])
def test_curve_is_identity_with_one_calibration_class(method_class, curve_data):
    prediction, labels, test_prediction, _ = curve_data
    calibrate = method_class(None).calibrator(prediction, np.zeros_like(labels))
    assert calibrate(test_prediction).probabilities == pytest.approx(test_prediction.probabilities)


def test_isotonic_matches_blend_with_scikit_learn(curve_data):
    prediction, labels, test_prediction, _ = curve_data
    reference = IsotonicRegression(out_of_bounds="clip").fit(prediction.probabilities[:, 1], labels)
    uncalibrated = test_prediction.probabilities[:, 1]
    expected = np.average([reference.predict(uncalibrated), uncalibrated], axis=0, weights=[len(labels), 35])
    calibrate = curves.Isotonic(None).calibrator(prediction, labels)
    assert calibrate(test_prediction).probabilities[:, 1] == pytest.approx(expected, abs=1e-6)


def test_conformal_quantile_weights_patients_equally():
    patient_scores = np.arange(19.0)
    groups = np.arange(19).repeat([500, *[1] * 18])
    assert (
        compute_conformal_quantile(patient_scores[groups], 0.1, groups)
        == compute_conformal_quantile(patient_scores, 0.1)
        == 17
    )
    assert compute_conformal_quantile(np.arange(800.0), 0.1, np.arange(800) % 8) == np.inf


@pytest.mark.parametrize("score", ["lac", "aps"])
@pytest.mark.parametrize("signal", [1, 5])
def test_sets_have_top_class_and_only_it_if_confident(score, signal):
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=400)
    prediction = Prediction.from_logits(signal * np.eye(2)[labels] + rng.normal(size=(400, 2)))
    sets = Conformal(ConformalOptions(0.1, score)).calibrator(prediction, labels)(prediction).sets
    assert sets[range(400), prediction.probabilities.argmax(1)].all()
    most_confident_indices = np.argsort(prediction.score("entropy"))[:100]
    assert (sets[most_confident_indices].sum(1) == 1).all()


@pytest.mark.parametrize("score", ["lac", "aps"])
def test_conformal_mean_coverage_is_nominal(score):
    rng = np.random.default_rng(0)
    method = Conformal(ConformalOptions(0.2, score, by_class=False))
    coverages = []
    for _ in range(400):
        logits = rng.normal(0, 1.5, (249, 6))
        labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
        prediction = Prediction.from_logits(2 * logits)
        calibrate = method.calibrator(prediction.take(np.arange(49)), labels[:49])
        coverages.append(calibrate(prediction).sets[np.arange(49, 249), labels[49:]].mean())
    assert np.mean(coverages) == pytest.approx(0.8, abs=0.01)


def test_conformal_by_class_covers_rare_class():
    rng = np.random.default_rng(0)
    test_prediction, test_labels = simulate_overconfident_model(rng, 20_000, prevalence=0.1)
    coverages = {False: [], True: []}
    for by_class in [False, True] * 30:
        prediction, labels = simulate_overconfident_model(rng, 400, prevalence=0.1)
        calibrate = Conformal(ConformalOptions(by_class=by_class)).calibrator(prediction, labels)
        coverages[by_class].append(calibrate(test_prediction).sets[test_labels == 1, 1].mean())
    assert np.mean(coverages[False]) < 0.6
    assert np.mean(coverages[True]) > 0.89


def test_too_few_calibration_cases_give_full_sets():
    prediction = Prediction.from_logits(np.random.default_rng(0).normal(size=(8, 3)))
    assert Conformal(ConformalOptions(0.1)).calibrator(prediction, np.zeros(8, int))(prediction).sets.all()


def test_record_notes_full_sets(toy):
    record = toy("conformal", settings={"uq.alpha": 0.01}).record
    assert "every set contains each class that has fewer" in record["notes"][0]
    assert record["metrics"]["set_size"]["value"] == 2
    assert record["by_class"]["c0"]["coverage"] == 1
