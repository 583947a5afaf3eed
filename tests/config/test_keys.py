"""A warm cache gives the same predictions as a cold one, and a row's identity survives a refactoring."""

import importlib
import random
import shutil
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from support import read_probabilities
from torch import nn
from user_project import EDITS, Project

import uqbench
from uqbench.config import fingerprint, keys, machine, sources
from uqbench.config.run_config import make_run_config
from uqbench.nn import Method, Network, Prediction, default_head
from uqbench.util import cache

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("few_resamples")]


@pytest.fixture
def project(monkeypatch):
    return Project(monkeypatch)


def count_cache_entries(stage):
    return uqbench.cache_info()["kinds"][stage]["entries"]


def predict_with_cold_cache(run_model, *arguments, **keyword_arguments):
    for stage in (*cache.RECOMPUTABLE_STAGES, "dependencies"):
        shutil.rmtree(Path("cold-cache", stage), ignore_errors=True)
    shutil.rmtree("cold", ignore_errors=True)
    with cache.use_cache_directory(Path("cold-cache").resolve()):
        return read_probabilities(run_model(*arguments, out="cold", **keyword_arguments))


@pytest.mark.parametrize("seed", range(2))
def test_warm_cache_matches_cold_after_random_edits(project, seed):
    rng = random.Random(seed)
    edits = list(EDITS)[seed::2]
    rng.shuffle(edits)
    for edit in edits:
        original_probabilities = read_probabilities(project.run(*EDITS[edit]))
        project.toggle_edit(edit)
        project.run(EDITS[edit][0], rng.choice(["softmax", "energy", "sampler", "sharpened"]))
        warm_probabilities = read_probabilities(project.run(*EDITS[edit]))
        assert not np.array_equal(warm_probabilities, original_probabilities), edit
        np.testing.assert_array_equal(warm_probabilities, predict_with_cold_cache(project.run, *EDITS[edit]), edit)
        if rng.random() < 0.5:
            project.toggle_edit(edit)
            np.testing.assert_array_equal(read_probabilities(project.run(*EDITS[edit])), original_probabilities, edit)


@pytest.mark.parametrize("edit", ["comment", "docstring"])
def test_comment_or_docstring_edit_does_not_retrain(project, edit):
    first = project.run("tiny", "loss+sampler")
    project.toggle_edit(edit)
    assert project.run("tiny", "loss+sampler").run_dir == first.run_dir
    assert count_cache_entries("networks") == 1


def test_input_change_is_detected_after_cache_is_deleted(project):
    first = project.run("tiny", "sampler")
    shutil.rmtree(cache.get_cache_directory())
    project.toggle_edit("variable in a sampler")
    second = project.run("tiny", "sampler")
    assert second.run_dir != first.run_dir
    np.testing.assert_array_equal(read_probabilities(second), predict_with_cold_cache(project.run, "tiny", "sampler"))


def test_reads_in_workers_are_tracked(project):
    original_probabilities = read_probabilities(project.run("tiny", "sampler", folds=2, workers=2))
    project.toggle_edit("variable in a sampler")
    assert not np.array_equal(
        read_probabilities(project.run("tiny", "sampler", folds=2, workers=2)), original_probabilities
    )


def test_seeds_share_row_until_input_changes(project):
    for seed, uq in ((0, "softmax"), (0, "sampler"), (1, "softmax"), (1, "sampler")):
        project.run("tiny", uq, seed=seed)
    project.toggle_edit("checkpoint in a sampler")
    project.run("tiny", "sampler", seed=2)
    rows = sorted((row["uq"], row["seeds"]) for row in uqbench.leaderboard()[0]["rows"])
    assert rows == [("sampler", [0, 1]), ("sampler", [2]), ("softmax", [0, 1])]


@pytest.mark.parametrize("edit", ["spec argument", "file at import", "lazy import", "variable in a sampler"])
def test_predict_and_evaluate_reject_edited_plugin(project, edit):
    run_directory = project.run("tiny", "sampler").run_dir
    project.toggle_edit("comment")
    assert uqbench.predict(run_directory, "images/0.bmp")["predictions"]
    project.toggle_edit(edit)
    with pytest.raises(uqbench.UqbenchError, match="other code or inputs of plugin: its stored probe"):
        uqbench.predict(run_directory, "images/0.bmp")
    with pytest.raises(uqbench.UqbenchError, match="stored probe"):
        uqbench.evaluate(run_directory, settings={"sets.shifts": "noise"})


def test_reports_reason_for_retraining(project, capsys):
    project.run("tiny", "softmax")
    project.toggle_edit("library version")
    project.run("tiny", "softmax")
    assert "the version of lab_models (1.0, now 2.0)" in capsys.readouterr().err


STATEFUL_MODULE_SOURCE = """
from uqbench.nn import Method, Prediction
SETTINGS = {"scale": 1.0}
CALLS = []
class Scaled(Method):
    def sampler(self, fold):
        CALLS.append(fold.index)
        return lambda images: Prediction.from_logits(SETTINGS["scale"] * fold.network.head(fold.features(images)))
"""


@pytest.fixture
def stateful_module(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("stateful.py").write_text(STATEFUL_MODULE_SOURCE)
    yield importlib.import_module("stateful")
    del sys.modules["stateful"]


def test_key_tracks_user_assignments_not_plugin_state(toy, stateful_module):
    first = toy(stateful_module.Scaled)
    assert toy(stateful_module.Scaled).run_dir == first.run_dir
    assert stateful_module.CALLS == [0]
    stateful_module.SETTINGS["scale"] = -1.0
    np.testing.assert_allclose(
        read_probabilities(toy(stateful_module.Scaled)), read_probabilities(first)[:, ::-1], atol=1e-6
    )


def test_key_tracks_loaded_code_until_reload(toy, stateful_module):
    Path("stateful.py").write_text(STATEFUL_MODULE_SOURCE.replace('(SETTINGS["scale"]', '(-SETTINGS["scale"]'))
    loaded_probabilities = read_probabilities(toy(stateful_module.Scaled))
    reloaded_probabilities = read_probabilities(toy(importlib.reload(stateful_module).Scaled))
    np.testing.assert_allclose(reloaded_probabilities, loaded_probabilities[:, ::-1], atol=1e-6)


class EditedThroughData(Method):
    def sampler(self, fold):
        weight = next(fold.network.body.parameters())
        weight.data.copy_(weight.data.flip(0))
        return super().sampler(fold)


class ReplacedFeatures(Method):
    def sampler(self, fold):
        features = fold.network.features
        fold.network.features = lambda images: 2 * features(images)
        return super().sampler(fold)


@pytest.mark.parametrize("method", [EditedThroughData, ReplacedFeatures])
def test_modified_network_bypasses_feature_cache(toy, method):
    expected_by_method = {uq: predict_with_cold_cache(toy, uq) for uq in ("softmax", method, "energy")}
    for uq, cold_probabilities in expected_by_method.items():
        np.testing.assert_array_equal(read_probabilities(toy(uq)), cold_probabilities)


class StatefulNoise(Method):
    def sampler(self, fold):
        rng = fold.rng("noise")
        return lambda images: Prediction.from_logits(rng.normal(size=(3, len(images), 2)))


def test_set_is_independent_of_earlier_sets(toy):
    toy(StatefulNoise)
    warm = toy(StatefulNoise, settings={"sets.shifts": "blur"})
    with cache.use_cache_directory(Path("cold-cache").resolve()):
        cold = toy(StatefulNoise, settings={"sets.shifts": "blur"}, out="cold")
    assert warm.sets["shift"]["metrics"] == cold.sets["shift"]["metrics"]


class UnsavedState(nn.Flatten):
    step_count = 0

    def forward(self, x):
        self.step_count += self.training
        return super().forward(x) + self.step_count


def test_rejects_network_with_unsaved_state(toy):
    def build(options, task):
        return Network(task, nn.Sequential(nn.AdaptiveAvgPool2d(1), UnsavedState()), default_head(1, task.classes))

    with pytest.raises(uqbench.UqbenchError, match="predicts differently once it is saved"):
        toy(model=uqbench.ModelSpec("unsaved", "", build), epochs=1)


@pytest.mark.parametrize(("name", "value"), [("count_cores", torch.get_num_threads() + 1), ("describe_cpu", "other")])
def test_machine_changes_run_directory_but_not_row(toy, monkeypatch, name, value):
    first = toy()
    monkeypatch.setattr(machine, name, lambda: value)
    second = toy()
    assert second.run_dir != first.run_dir
    assert count_cache_entries("networks") == 2
    assert second.record["code"] == first.record["code"]


@pytest.mark.parametrize(
    ("module", "retrains"),
    [
        ("uqbench.training.trainer", True),
        ("uqbench.task.labels", True),
        ("uqbench_plugins.baresnet.dropweak", True),
        ("uqbench.reporting.prediction_plots", False),
        ("uqbench.cli.flags", False),
        ("uqbench_plugins.baselines.simple", False),
    ],
)
def test_bundled_code_edit_changes_keys_but_not_row(monkeypatch, module, retrains):
    def compute_keys():
        keys._hash_bundled_code.cache_clear()
        plan = make_run_config("baresnet", "dropweak", "phantom")
        return (
            keys.collect_network_key_parts(plan, ["dropweak"]),
            keys.make_prediction_key(plan),
            keys.make_row_identity(plan, ""),
        )

    snapshot = sources.read_bundled_package(module.partition(".")[0])
    source_file = snapshot[module]
    original_keys = compute_keys()
    with monkeypatch.context() as patch:
        patch.setitem(snapshot, module, sources.SourceFile(source_file.path, source_file.content + b"# A comment.\n"))
        assert compute_keys() == original_keys
        patch.setitem(snapshot, module, sources.SourceFile(source_file.path, source_file.content + b"UNUSED = 1\n"))
        edited_keys = compute_keys()
    assert compute_keys() == original_keys
    has_changed = [original != edited for original, edited in zip(original_keys, edited_keys, strict=True)]
    assert has_changed == [retrains, retrains, False]


def test_refactoring_keeps_evaluation_sets_of_record(toy, monkeypatch):
    toy(settings={"sets.shifts": "blur"})
    monkeypatch.setattr(keys, "_hash_bundled_code", lambda package: "refactored")
    leaderboard_directory = toy().leaderboard
    assert count_cache_entries("networks") == 2
    assert "shift" in uqbench.leaderboard()[0]["sets"]
    assert not (leaderboard_directory / "replaced").exists()


def test_rejects_unsupported_geometry(toy):
    with pytest.raises(uqbench.UqbenchError, match="solid supports volume, and blobs has image"):
        toy(uqbench.MethodSpec("solid", "", Method, geometries=["volume"]))
    assert count_cache_entries("networks") == 0


def test_follows_relative_and_star_imports(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    source_by_path = {
        "lab/__init__.py": "from .layers import *",
        "lab/layers/__init__.py": "def build():\n    from ..deep import helper\n    import scipy.special",
        "lab/deep.py": "from lab import *",
        "lab/unused.py": "import pandas",
    }
    for path, source in source_by_path.items():
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_text(source)
    snapshot, libraries = sources.collect_sources(["lab"])
    assert (sorted(snapshot), libraries) == (["lab", "lab.deep", "lab.layers"], {"scipy"})


def test_moving_a_public_name_keeps_plugin_identity(monkeypatch):
    plugin = types.ModuleType("plugin")
    vars(plugin).update(__file__="plugin.py", option=uqbench.option, DatasetSpec=uqbench.DatasetSpec)
    expected = fingerprint.read_module_state(plugin)
    for definition in (uqbench.option, uqbench.DatasetSpec):
        monkeypatch.setattr(definition, "__module__", "uqbench.moved")
    assert fingerprint.read_module_state(plugin) == expected
