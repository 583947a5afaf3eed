"""Each exportable calibrator and score must compute on tensors what it computes on NumPy arrays."""

import numpy as np
import pytest
import torch

from uqbench.config.run_config import make_run_config
from uqbench.data.contract import Traits
from uqbench.exporting.tensor_prediction import TensorPrediction
from uqbench.exporting.tracing import DecisionStage
from uqbench.nn import Prediction
from uqbench.pipeline.calibration import SiteOutputs
from uqbench.pipeline.composition import Composition
from uqbench.results.fold_artifacts import CalibrationData

CASE_COUNT = 300


def draw_cases(seed, class_count):
    """Return a prediction whose rounded probabilities have many ties, and labels that are drawn from it."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(CASE_COUNT, class_count))
    probabilities = Prediction.from_logits((4 * features).round()).probabilities
    labels = (probabilities.cumsum(1) < rng.random((CASE_COUNT, 1))).sum(1)
    return Prediction(np.log(probabilities)[None], calibrated=probabilities, features=features), labels


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize(
    ("uq", "settings"),
    [
        ("temperature+conformal", {"conformal.score": "aps"}),
        ("isotonic+conformal", {"conformal.score": "lac"}),
        ("beta+risk-control", {"risk-control.error": 0.2}),
        ("risk-control", {"risk-control.sensitivity": 0.8, "risk-control.positive": "b"}),
        ("risk-control", {"risk-control.error": 0.001}),
        ("align+operating-point", {"operating-point.positive": "a"}),
        ("refit-head+label-shift", {}),
    ],
)
def test_calibrators_agree(uq, settings, class_count):
    composition = Composition(make_run_config("toy", uq, "blobs", settings).methods)
    prediction, labels = draw_cases(0, class_count)
    groups = np.arange(CASE_COUNT)
    validation = CalibrationData(prediction, labels, groups, groups % 2 == 0, used_stop=False)
    site = SiteOutputs(draw_cases(1, class_count)[0], groups)
    chain = composition.fit_calibrators(validation, Traits(classes=list("abc"[:class_count])), site)
    revised = chain(prediction)
    threshold = np.sort(revised.score(composition.uncertainty))[CASE_COUNT // 2]
    decisions = DecisionStage([chain], composition.uncertainty, threshold * (1 + 1e-9))
    tensors = map(torch.from_numpy, (prediction.probabilities, prediction.features))
    actual = decisions.compute_outputs(TensorPrediction.from_probabilities(next(tensors), {}, next(tensors)))
    expected = decisions.collect_outputs(revised)
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name].double(), values.astype(float), rtol=1e-7, atol=1e-12, err_msg=name)


@pytest.mark.parametrize("scale", [1, 30])
def test_scores_agree_also_if_probabilities_saturate(scale):
    logits = scale * np.random.default_rng(0).normal(size=(50, 3)) + np.random.default_rng(1).normal(size=(5, 50, 3))
    expected = Prediction.from_logits(logits).uncertainties
    actual = TensorPrediction.from_logits(torch.from_numpy(logits)).uncertainties
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        is_relative = name in ("entropy", "least_confidence")
        np.testing.assert_allclose(actual[name], values, rtol=1e-4, atol=0 if is_relative else 1e-6, err_msg=name)
