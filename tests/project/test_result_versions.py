"""A change of predictions needs a new declared version, or old and new seeds would share a leaderboard's row."""

import json

import pytest
from result_versions import FIXTURE_PATH, compute_case, has_same_outputs, list_cases

from uqbench.config import keys
from uqbench.config.run_config import make_run_config
from uqbench.targets.classification import ClassificationTarget

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.mark.parametrize("name", list_cases())
def test_predictions_match_declared_version(name, tmp_path, shared_cache, monkeypatch):
    monkeypatch.setenv("UQBENCH_CACHE", str(shared_cache))
    expected = json.loads(FIXTURE_PATH.read_text()).get(name, {})
    actual = compute_case(name, tmp_path)
    assert actual["identity"] == expected.get("identity"), "Run python tests/result_versions.py"
    assert has_same_outputs(name, actual, expected), "Increment RESULT_VERSION, and run python tests/result_versions.py"


def test_detects_changed_loss(tmp_path, monkeypatch):
    original_loss = ClassificationTarget.compute_loss

    def compute_scaled_loss(self, logits, labels):
        return 1.2 * original_loss(self, logits, labels)

    monkeypatch.setattr(ClassificationTarget, "compute_loss", compute_scaled_loss)
    expected = json.loads(FIXTURE_PATH.read_text())["ecg-cnn softmax"]
    assert not has_same_outputs("ecg-cnn softmax", compute_case("ecg-cnn softmax", tmp_path), expected)


def test_result_version_changes_row_identity(monkeypatch):
    for name in list_cases():
        model, uq, *transforms = name.split()
        plan = make_run_config(model, uq, "phantom", transforms=transforms)
        for module in (keys, *(component.plugin.module for component in keys.list_prediction_components(plan))):
            original_identity = keys.make_row_identity(plan, "")
            monkeypatch.setattr(module, "RESULT_VERSION", module.RESULT_VERSION + 1)
            assert keys.make_row_identity(plan, "") != original_identity
