"""The methods that adapt a model to a site."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from scipy import optimize, stats
from scipy.special import expit, log_softmax, logit, softmax
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import QuantileTransformer
from support import build_engine_and_fold
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

from uqbench import UqbenchError
from uqbench.nn import Images, Network, Prediction, Task, default_head
from uqbench_plugins.adaptation import TentOptions, normalisation
from uqbench_plugins.adaptation.alignment import MAX_KNOT_COUNT, Align
from uqbench_plugins.adaptation.evidence import compute_case_weights
from uqbench_plugins.adaptation.label_shift import LabelShift, estimate_class_frequencies
from uqbench_plugins.adaptation.normalisation import AdaBN, Tent
from uqbench_plugins.adaptation.regression import Likelihood, PriorComponent, fit_posterior
from uqbench_plugins.adaptation.scaling import RefitHead, VectorScaling

pytestmark = pytest.mark.slow


def draw_cases(rng, case_count, offsets=(0, -0.7, -1.5)):
    """Return calibrated logits, and labels that are drawn from them."""
    logits = rng.normal(offsets, 1.2, (case_count, len(offsets)))
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(1)


def compute_expected_nll(prediction, true_logits):
    return -(softmax(true_logits, axis=1) * np.log(prediction.probabilities)).sum(1).mean()


def make_binary_prediction(log_odds):
    return Prediction.from_logits(np.column_stack([np.zeros_like(log_odds), log_odds]))


def test_gaussian_prior_matches_ridge_logistic_regression():
    rng = np.random.default_rng(0)
    logits, labels = draw_cases(rng, 200)
    covariates = logits + rng.normal(size=logits.shape)
    case_weights = rng.uniform(0.2, 1, len(labels))
    likelihood = Likelihood(np.zeros_like(logits), np.eye(3)[labels], case_weights, covariates)
    (parameters,) = fit_posterior(likelihood, [PriorComponent(1, 1, 1, bias=0.3, weight=0.3)]).modes
    oracle = LogisticRegression(alpha=0.3**-2, fit_intercept=False, tol=1e-10)
    oracle.fit(np.column_stack([np.ones(len(labels)), covariates]), labels, case_weights)
    np.testing.assert_allclose(parameters[:, 1:], oracle.coef_, atol=1e-4)


def test_posterior_matches_importance_sampling_from_the_prior():
    rng = np.random.default_rng(1)
    logits, labels = draw_cases(rng, 30)
    log_probabilities = log_softmax(1.7 * logits, axis=1)
    prior = [PriorComponent(0.3, 0.8, 0.2, 0.5), PriorComponent(0.7, 0.1, 0.05, 0.1)]
    masses = []
    weighted_predictions = []
    for component in prior:
        log_scales = rng.normal(0, component.temperature, (8000, 1, 1))
        log_scales = log_scales + rng.normal(0, component.class_scale, (8000, 1, 3))
        draws = np.exp(log_scales) * log_probabilities + rng.normal(0, component.bias, (8000, 1, 3))
        draws = softmax(draws, axis=2)
        draw_weights = component.probability * draws[:, np.arange(30), labels].prod(1)
        masses.append(draw_weights.sum())
        weighted_predictions.append(np.tensordot(draw_weights, draws, 1))
    covariates = np.empty((30, 0))
    posterior = fit_posterior(Likelihood(log_probabilities, np.eye(3)[labels], np.ones(30), covariates), prior)
    np.testing.assert_allclose(posterior.probabilities, masses / np.sum(masses), atol=0.03)
    expected = sum(weighted_predictions) / sum(masses)
    np.testing.assert_allclose(posterior.predict(log_probabilities, covariates), expected, atol=0.02)


def test_vector_scaling_matches_beta_calibration_with_many_cases():
    rng = np.random.default_rng(0)
    prediction = make_binary_prediction(rng.normal(0, 4, 30_000))
    design = np.log(prediction.probabilities)
    labels = (rng.random(len(design)) < expit(design @ [-0.2, 0.6] + 0.8)).astype(int)
    actual = VectorScaling(None).calibrator(prediction, labels)(prediction).probabilities
    expected = LogisticRegression(alpha=0, tol=1e-8).fit(design, labels).predict_proba(design)
    np.testing.assert_allclose(actual, expected, atol=0.005)


def compute_mean_excess_nll(method, distort, patient_count, repeat_count=1, trial_count=100):
    """Return by how much the NLL exceeds that of the true probabilities, after a fit to `distort(logits)`."""
    rng = np.random.default_rng(0)

    def predict(logits):
        return Prediction.from_logits(distort(logits)).replace(features=rng.normal(size=(len(logits), 16)))

    test_logits, _ = draw_cases(rng, 500)
    test_prediction = predict(test_logits)
    groups = np.arange(patient_count).repeat(repeat_count)
    losses = []
    for _ in range(trial_count):
        logits, labels = draw_cases(rng, patient_count)
        calibrate = method.calibrator(predict(logits).take(groups), labels[groups], groups)
        losses.append(compute_expected_nll(calibrate(test_prediction), test_logits))
    return np.mean(losses) - compute_expected_nll(Prediction.from_logits(test_logits), test_logits)


@pytest.mark.parametrize("method", [VectorScaling(None), RefitHead(None)])
@pytest.mark.parametrize("repeat_count", [1, 8])
def test_calibrated_model_loses_little_with_ten_patients(method, repeat_count):
    assert compute_mean_excess_nll(method, lambda logits: logits, 10, repeat_count) < 0.01


@pytest.mark.parametrize("method", [VectorScaling(None), RefitHead(None)])
def test_twenty_patients_correct_an_overconfident_model(method):
    def distort(logits):
        return 4 * logits + [0, 4, 0]

    logits, _ = draw_cases(np.random.default_rng(0), 500)
    assert compute_expected_nll(Prediction.from_logits(distort(logits)), logits) > 1.5
    assert compute_mean_excess_nll(method, distort, 20, trial_count=20) < 0.15


def test_absent_class_stays_possible():
    logits, _ = draw_cases(np.random.default_rng(0), 10)
    prediction = Prediction.from_logits(logits)
    calibrated = VectorScaling(None).calibrator(prediction, np.zeros(10, int))(prediction).probabilities
    assert 0.01 < calibrated[:, 2].mean() < prediction.probabilities[:, 2].mean()


@pytest.mark.parametrize("correlation", [0, 0.4, 1])
def test_effective_count_matches_design_effect(correlation):
    rng = np.random.default_rng(0)
    groups = np.arange(2000).repeat(6)
    shared = rng.normal(size=(2000, 2))[groups]
    residuals = np.sqrt(correlation) * shared + np.sqrt(1 - correlation) * rng.normal(size=shared.shape)
    expected = len(groups) / (1 + 5 * correlation)
    assert compute_case_weights(residuals, groups).sum() == pytest.approx(expected, rel=0.05)


def test_refit_head_learns_what_the_outputs_lack_in_any_units():
    rng = np.random.default_rng(0)
    latent = rng.normal(size=(1200, 4))
    logits = np.column_stack([np.zeros(1200), latent[:, 0] + 2 * latent[:, 1]])
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    features = latent @ rng.normal(size=(4, 300)) + rng.normal(size=(1200, 300))
    prediction = make_binary_prediction(latent[:, 0]).replace(features=features)

    def fit_and_predict(method, cases):
        return method.calibrator(cases.take(slice(200)), labels[:200])(cases.take(slice(200, None)))

    refitted = fit_and_predict(RefitHead(None), prediction)
    optimal_nll = compute_expected_nll(Prediction.from_logits(logits[200:]), logits[200:])
    assert compute_expected_nll(refitted, logits[200:]) < optimal_nll + 0.03
    assert compute_expected_nll(fit_and_predict(VectorScaling(None), prediction), logits[200:]) > optimal_nll + 0.15
    rescaled = fit_and_predict(RefitHead(None), prediction.replace(features=50 * features + 7))
    np.testing.assert_allclose(rescaled.probabilities, refitted.probabilities, atol=1e-6)


def test_refit_head_rejects_outputs_without_features():
    with pytest.raises(UqbenchError, match="refit-head needs the network's features"):
        RefitHead(None).calibrator(make_binary_prediction(np.zeros(4)), np.zeros(4, int))


@pytest.mark.parametrize("seed", range(12))
def test_fitted_functions_are_valid_deterministic_and_independent_of_the_batch(seed):
    rng = np.random.default_rng(seed)
    case_count = rng.choice([5, 12, 60])
    class_count = rng.choice([2, 3, 9])
    logits = rng.normal(0, [0, 1, 30, 1000][seed % 4], (case_count, class_count))
    features = rng.normal(0, seed % 3, (case_count, 20)).astype(np.float32)
    prediction = Prediction.from_logits(logits).replace(features=features)
    reference = Prediction.from_logits(rng.normal(0, 3, logits.shape))
    labels = rng.integers(rng.integers(1, class_count + 1), size=case_count)
    groups = rng.integers(rng.choice([1, 4, 100]), size=case_count)
    for fit in (
        lambda: VectorScaling(None).calibrator(prediction, labels, groups),
        lambda: RefitHead(None).calibrator(prediction, labels, groups),
        lambda: Align(None).fit_site_calibrator(prediction, reference, labels),
        lambda: LabelShift(None).fit_site_calibrator(prediction, reference, labels, groups, groups),
    ):
        calibrate = fit()
        revised = calibrate(prediction).checked("method", case_count, class_count)
        assert dataclasses.is_dataclass(calibrate)
        assert np.isfinite(list(revised.figures.values())).all()
        np.testing.assert_array_equal(fit()(prediction).probabilities, revised.probabilities)
        np.testing.assert_allclose(calibrate(prediction.take([3])).probabilities, revised.probabilities[[3]], rtol=1e-9)


def fit_alignment(site_log_odds, reference_log_odds):
    reference = make_binary_prediction(reference_log_odds)
    return Align(None).fit_site_calibrator(
        make_binary_prediction(site_log_odds), reference, np.zeros(reference.n_cases)
    )


def test_align_matches_quantile_transformer():
    rng = np.random.default_rng(0)
    site = rng.gamma(3, 1, 5000) - 2
    reference = rng.normal(-3, 2, 4000)
    alignment = fit_alignment(site, reference)
    levels = QuantileTransformer().fit_transform(site[:, None])
    expected = QuantileTransformer().fit(reference[:, None]).inverse_transform(levels)[:, 0]
    errors = np.abs(logit(alignment(make_binary_prediction(site)).probabilities[:, 1]) - expected)
    assert np.quantile(errors, 0.98) < 0.03
    assert len(alignment.curves[0].inputs) <= MAX_KNOT_COUNT


def test_align_is_strictly_increasing_with_ties_and_beyond_its_range():
    rng = np.random.default_rng(0)
    alignment = fit_alignment(rng.normal(0, 2, 300).round(), rng.choice([-2.0, 1.0], 200))
    aligned = alignment(make_binary_prediction(np.linspace(-20, 20, 2001))).probabilities[:, 1]
    assert (np.diff(aligned) > 0).all()


def test_align_knots_are_no_case_values():
    site, reference = np.random.default_rng(0).normal(0, 3, (2, 20))
    (curve,) = fit_alignment(site, reference).curves
    assert np.abs(curve.inputs[:, None] - site).min() > 1e-3
    assert np.abs(curve.outputs[:, None] - reference).min() > 1e-3
    with pytest.raises(UqbenchError, match="align needs at least 5 cases"):
        fit_alignment(site[:4], reference)


def test_align_approximately_inverts_a_distortion_of_three_classes():
    rng = np.random.default_rng(0)
    reference_logits, labels = draw_cases(rng, 3000)
    logits, _ = draw_cases(rng, 3000)
    site = Prediction.from_logits(2 * logits + [0, 2, -1])
    aligned = Align(None).fit_site_calibrator(site, Prediction.from_logits(reference_logits), labels)(site)
    assert np.abs(site.probabilities - softmax(logits, axis=1)).mean() > 0.15
    assert np.abs(aligned.probabilities - softmax(logits, axis=1)).mean() < 0.03


def test_em_maximises_the_likelihood():
    probabilities = make_binary_prediction(np.random.default_rng(0).normal(0.3, 2, 500)).probabilities
    source = np.array([0.7, 0.3])
    expected = optimize.minimize_scalar(
        lambda frequency: -np.log(probabilities / source @ [1 - frequency, frequency]).sum(), bounds=(0, 1)
    ).x
    assert estimate_class_frequencies(probabilities, source)[1] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("overconfidence", [1, 3])
def test_label_shift_recovers_the_frequency_of_gaussian_classes(overconfidence):
    rng = np.random.default_rng(0)

    def draw(frequency):
        labels = stats.bernoulli.rvs(frequency, size=10_000, random_state=rng)
        return make_binary_prediction(overconfidence * (2 * rng.normal(2 * labels - 1) + logit(0.4))), labels

    reference, labels = draw(0.4)
    site, _ = draw(0.1)
    correction = LabelShift(None).fit_site_calibrator(site, reference, labels)
    assert correction(site).figures["site_frequency_1"] == pytest.approx(0.1, abs=0.02)
    assert np.diff(correction.biases)[0] == pytest.approx(logit(0.1) - logit(0.4), abs=0.2)
    unchanged = LabelShift(None).fit_site_calibrator(reference, reference, labels)(reference)
    np.testing.assert_allclose(unchanged.probabilities, reference.probabilities, atol=1e-6)


@dataclasses.dataclass
class TensorRenderer:
    pixels: torch.Tensor

    def render(self, rows, warps):
        return self.pixels[rows]

    def to_network_input(self, images):
        return images

    def compute_batch_size(self, copy_count):
        return 8


def make_network_and_images(make_norm, volume=False, findings=False):
    torch.manual_seed(0)
    convolution = nn.Conv3d if volume else nn.Conv2d
    layers = [convolution(1, 4, 3), make_norm(4), nn.ReLU(), convolution(4, 4, 3), make_norm(4), nn.Flatten()]
    task = Task(1, 4, 6, volume=volume, findings=findings)
    network = Network(task, nn.Sequential(*layers), default_head(32 if volume else 16, 4)).eval()
    pixels = torch.rand(task.geometry.get_batch_shape(21))
    return network, Images(TensorRenderer(pixels), torch.arange(21))


@pytest.mark.parametrize("max_pixels", [0, 10**6])
@pytest.mark.parametrize("norm_class", [nn.BatchNorm2d, FrozenBatchNorm2d, nn.BatchNorm3d])
def test_adabn_equals_one_training_batch_of_all_images(norm_class, max_pixels, monkeypatch):
    monkeypatch.setattr(normalisation, "MAX_SINGLE_PASS_PIXELS", max_pixels)
    volume = norm_class is nn.BatchNorm3d
    oracle, _ = make_network_and_images(nn.BatchNorm3d if volume else nn.BatchNorm2d, volume)
    network, images = make_network_and_images(norm_class, volume)
    network.requires_grad_(False).unused = nn.BatchNorm1d(3)
    AdaBN(None).fit_site_network(network, images.take(np.random.default_rng(0).permutation(21)))
    oracle.body.train()
    torch.testing.assert_close(images.map(network), oracle(images.batch(torch.arange(21))), atol=1e-5, rtol=0)
    assert not any(layer._forward_pre_hooks for layer in network.modules())


@pytest.mark.parametrize(
    ("make_norm", "volume", "findings"),
    [
        (nn.BatchNorm2d, False, False),
        (nn.BatchNorm3d, True, False),
        (lambda channel_count: nn.GroupNorm(2, channel_count), False, True),
    ],
)
def test_tent_lowers_entropy_and_changes_only_normalisation(make_norm, volume, findings):
    original, images = make_network_and_images(make_norm, volume, findings)
    original.requires_grad_(False)
    normalisation.estimate_batch_norm(original, images)
    adapted = copy.deepcopy(original)
    repeated = copy.deepcopy(original)
    for network in (adapted, repeated):
        with torch.no_grad():
            Tent(TentOptions(epochs=3, lr=0.02, batch_size=8)).fit_site_network(network, images)

    def compute_entropy(network):
        probabilities = images.map(network).view(21, *network.task.outcomes).softmax(-1)
        return stats.entropy(probabilities.numpy(), axis=-1).mean()

    assert compute_entropy(adapted) < compute_entropy(original) - 0.01
    assert torch.equal(images.map(adapted), images.map(repeated))
    changed_names = {
        name for name, value in adapted.named_parameters() if not value.equal(original.get_parameter(name))
    }
    assert changed_names == {"body.1.weight", "body.1.bias", "body.4.weight", "body.4.bias"}
    assert not any(layer.training for layer in adapted.modules())
    assert not any(parameter.requires_grad for parameter in adapted.parameters())


@pytest.mark.parametrize(("name", "method"), [("adabn", AdaBN(None)), ("tent", Tent(TentOptions()))])
def test_unsupported_networks_are_rejected_by_name(name, method):
    network, images = make_network_and_images(nn.Identity)
    with pytest.raises(UqbenchError, match=f"{name} needs a model with batch"):
        method.check(network)
    with pytest.raises(UqbenchError, match=f"{name} needs at least 2 images"):
        method.fit_site_network(make_network_and_images(nn.BatchNorm2d)[0], images.take([0]))
    with pytest.raises(UqbenchError, match=f"{name} cannot adapt an int8 body"):
        build_engine_and_fold(name, {"train.quantise": True})[0].factory.check_compatibility()
    settings = {"model.frozen": True, "model.pretrained": False}
    with pytest.raises(UqbenchError, match=f"{name} cannot adapt a frozen backbone"):
        build_engine_and_fold(name, settings, "resnet18")[0].factory.check_compatibility()
