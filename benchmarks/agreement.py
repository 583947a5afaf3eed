"""Compare the detectors, calibrators and guarantees with pytorch-ood, netcal and MAPIE, on the same inputs."""

import numpy as np
import simulate
import torch
from common import train_fold
from mapie.classification import SplitConformalClassifier
from mapie.risk_control import BinaryClassificationController, precision
from netcal.binning import IsotonicRegression
from netcal.scaling import BetaCalibration
from pytorch_ood import detector
from scipy.special import softmax
from scipy.stats import spearmanr
from sklearn.base import BaseEstimator, ClassifierMixin

from uqbench.config.run_config import make_run_config
from uqbench.nn import Method, Prediction
from uqbench_plugins.calibration import curves, risk

VALIDATION_CASE_COUNT = 1000


def make_method(name: str, **method_options: object) -> Method:
    settings = {f"uq.{option_name}": value for option_name, value in method_options.items()}
    return make_run_config("resnet18", name, "phantom", settings).methods[0].make()


def print_agreement(workload: str, peer_name: str, agreement: str) -> None:
    """Print a row of run.py's table, with empty timing columns."""
    print(f"| {workload} | {peer_name} | | | | {agreement} |", flush=True)


@torch.no_grad()
def compare_detectors() -> None:
    engine, fold = train_fold("softmax")
    images = engine.get_images(engine.split.folds[0].test)
    features = fold.features(images)
    logits = fold.network.head(features)
    train_features = fold.features(fold.train.images)
    last_layer = fold.network.head[-1]
    unshrunk_mahalanobis = make_method("mahalanobis", stages="last", shrinkage=0, power=1)

    def score_features(peer: detector.KNN | detector.ViM | detector.Mahalanobis) -> torch.Tensor:
        return peer.fit_features(train_features, fold.train.labels).predict_features(features)

    for name, method, peer_scores in (
        ("energy", make_method("energy"), detector.EnergyBased(None).predict_logits(logits)),
        ("max-logit", make_method("max-logit"), detector.MaxLogit(None).predict_logits(logits)),
        ("knn", make_method("knn"), score_features(detector.KNN(None, k=10))),
        ("vim", make_method("vim"), score_features(detector.ViM(None, 256, last_layer.weight, last_layer.bias))),
        ("mahalanobis, last stage, unshrunk", unshrunk_mahalanobis, score_features(detector.Mahalanobis(None))),
    ):
        scores = method.fit_scorer(fold)(images)
        agreement = f"rank correlation {spearmanr(scores, peer_scores).statistic:.4f}"
        if method is not unshrunk_mahalanobis:
            agreement += f", largest gap {(scores - peer_scores).abs().max():.1e}"
        print_agreement(name, "pytorch-ood", agreement)


class IdentityClassifier(ClassifierMixin, BaseEstimator):
    """A binary classifier that returns its inputs as the probabilities."""

    classes_ = np.arange(2)

    def fit(self, probabilities: np.ndarray, labels: np.ndarray) -> "IdentityClassifier":
        return self

    def predict_proba(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities

    def predict(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities.argmax(1)


def draw_overconfident_predictions() -> tuple[Prediction, np.ndarray, Prediction]:
    """Return a validation prediction, its labels, and a test prediction."""
    logits, labels, _ = simulate.Scenario(mixed_label_fraction=1).draw_cases(np.random.default_rng(0), 700)
    validation = Prediction.from_logits(2 * logits[:VALIDATION_CASE_COUNT])
    test = Prediction.from_logits(2 * logits[VALIDATION_CASE_COUNT:])
    return validation, labels[:VALIDATION_CASE_COUNT], test


def compare_calibration_curves() -> None:
    validation, labels, test = draw_overconfident_predictions()
    curve_weight = VALIDATION_CASE_COUNT / (VALIDATION_CASE_COUNT + curves.PRIOR_PATIENT_COUNT)
    for name, peer in (("isotonic", IsotonicRegression()), ("beta", BetaCalibration())):
        probabilities = make_method(name).calibrator(validation, labels)(test).probabilities[:, 1]
        peer_curve = peer.fit(validation.probabilities, labels).transform(test.probabilities)
        peer_probabilities = curve_weight * peer_curve + (1 - curve_weight) * test.probabilities[:, 1]
        agreement = f"largest gap {abs(probabilities - peer_probabilities).max():.1e}"
        print_agreement(name, "netcal, with the same weight of the raw probability", agreement)


def compare_conformal_sets() -> None:
    validation, labels, test = draw_overconfident_predictions()

    def predict_peer_sets(validation_mask: np.ndarray) -> np.ndarray:
        peer = SplitConformalClassifier(IdentityClassifier(), 0.9)
        peer.conformalize(validation.probabilities[validation_mask], labels[validation_mask])
        return peer.predict_set(test.probabilities)[1][..., 0]

    marginal_sets = predict_peer_sets(np.ones(len(labels), bool))
    class_conditional_sets = np.stack([predict_peer_sets(labels == label)[:, label] for label in range(2)], 1)
    for workload, peer_name, by_class, peer_sets in (
        ("conformal", "MAPIE", False, marginal_sets),
        ("conformal by class", "MAPIE on each class", True, class_conditional_sets),
    ):
        sets = make_method("conformal", by_class=by_class).calibrator(validation, labels)(test).sets
        print_agreement(workload, peer_name, f"{(sets == peer_sets).all(1).mean():.1%} of sets are equal")


def compare_risk_control(trial_count: int = 100) -> None:
    """Compare the fractions of cases retained under an error rate of at most 5%.

    For MAPIE that is a precision of 95% for the label "this prediction is correct".
    """
    rng = np.random.default_rng(0)
    scenario = simulate.Scenario(signal=1.7)

    def draw_independent_cases(patient_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the confidence and the correctness of one case of each patient."""
        logits, labels, groups = scenario.draw_cases(rng, patient_count)
        indices = np.unique(groups, return_index=True)[1]
        return softmax(logits[indices], axis=1).max(1), logits[indices].argmax(1) == labels[indices]

    test_confidence = draw_independent_cases(100_000)[0]
    for case_count in (200, 500, 2000, 10_000):
        retained_fractions = []
        for _ in range(trial_count):
            confidence, correct_mask = draw_independent_cases(case_count)
            threshold = risk.find_error_threshold(-confidence, ~correct_mask, 0.05, 0.1)
            retained_fraction = 0 if threshold is None else np.mean(-test_confidence <= threshold)
            peer = BinaryClassificationController(lambda x: np.stack([1 - x, x], 1), precision, 0.95, 0.9)
            peer_thresholds = peer.calibrate(confidence, correct_mask.astype(int)).valid_predict_params
            peer_fraction = np.mean(test_confidence >= np.min(peer_thresholds, initial=2))
            retained_fractions.append([retained_fraction, peer_fraction])
        agreement = "keeps {:.1%}, against {:.1%}".format(*np.mean(retained_fractions, axis=0))
        print_agreement(f"risk-control, {case_count:,} cases", "MAPIE", agreement)


if __name__ == "__main__":
    compare_detectors()
    compare_calibration_curves()
    compare_conformal_sets()
    compare_risk_control()
