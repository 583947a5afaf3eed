import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import load_prepared_dataset, read_probabilities
from torch import nn

import uqbench
from uqbench.data import Case, Dataset
from uqbench.nn import Method, Prediction
from uqbench.testing import check_dataset, check_method, check_metric

pytestmark = pytest.mark.slow

PLUGIN_TEMPLATE = """
import numpy as np, torch, uqbench
from uqbench.nn import Method, Prediction

class Mine(Method):
    def sampler(self, fold):
        {setup}
        def sample(images):
            logits = fold.network.head(fold.features(images))
            return {prediction}
        return sample

@uqbench.hookimpl
def {hook}():
    return [uqbench.MethodSpec("{name}", "", Mine)]
"""


def write_plugin(
    path="mine.py", setup="", prediction="Prediction.from_logits(logits)", hook="uqbench_methods", name="mine"
):
    """Write a method plugin whose sampler runs the statement `setup`, and returns the expression `prediction`."""
    Path(path).write_text(PLUGIN_TEMPLATE.format(setup=setup, prediction=prediction, hook=hook, name=name))
    return path


def test_edited_plugin_is_not_served_from_cache(toy):
    results = []
    for scale, helper_source in ((1, "A = 1"), (2, "A = 1"), (2, "A = 2"), (2, "A = 2")):
        Path("helper_of_mine.py").write_text(helper_source)
        path = write_plugin(setup="import helper_of_mine", prediction=f"Prediction.from_logits({scale} * logits)")
        uqbench.add_plugin(path)
        results.append(toy("mine"))
    assert len({result.run_dir for result in results}) == 3
    assert results[0].metrics["nll"] != results[1].metrics["nll"]
    assert results[0].record["provenance"]["plugins"]["mine"]["package"] == "mine.py"
    assert uqbench.cache_info()["kinds"]["networks"]["entries"] == 1


@pytest.fixture
def run_with_broken_plugins(tmp_path):
    """Return a function that runs the CLI in a process that has one valid and three broken plugins installed."""
    Path("crashes.py").write_text("raise RuntimeError('no licence server')")
    write_plugin("misspelt.py", hook="uqbench_method")
    write_plugin("duplicate.py", name="softmax")
    write_plugin("well_formed.py", name="well-formed")
    dist_info_directory = Path("external-1.2.dist-info")
    dist_info_directory.mkdir()
    (dist_info_directory / "METADATA").write_text("Metadata-Version: 2.1\nName: external\nVersion: 1.2\n")
    entry_points = [f"{name} = {name}\n" for name in ("crashes", "misspelt", "duplicate", "well_formed")]
    (dist_info_directory / "entry_points.txt").write_text("".join(["[uqbench]\n", *entry_points]))

    def run_command(*arguments):
        command = [sys.executable, "-m", "uqbench", *arguments]
        return subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True)

    return run_command


def test_list_warns_of_broken_plugins_and_continues(run_with_broken_plugins):
    process = run_with_broken_plugins("list", "methods")
    assert process.returncode == 0
    assert "well-formed" in process.stdout
    assert uqbench.catalogue("methods", "softmax")["methods"][0]["summary"] in process.stdout
    assert "'crashes' (external)" in process.stderr
    assert "no licence server" in process.stderr
    assert "Did you mean 'uqbench_methods'" in process.stderr
    assert "'softmax' is taken by" in process.stderr


def test_unknown_method_error_names_broken_plugins(run_with_broken_plugins):
    process = run_with_broken_plugins("run", "--uq", "mine")
    assert process.returncode == 1
    assert "failed to load: crashes" in process.stderr
    assert "Traceback" not in process.stderr


@pytest.mark.parametrize(
    ("setup", "prediction", "message"),
    [
        ("", "Prediction(logits[None])", "do not sum to 1"),
        ("", "Prediction.from_logits(logits.T)", "log_probabilities has shape"),
        ("", "logits", "must return a Prediction"),
        ("", "Prediction.from_logits(logits / 0)", "not finite"),
        ("", "Prediction.from_logits(torch.stack([logits, logits]))", "are equal"),
        ("", "Prediction.from_logits(logits * (1 + np.random.default_rng().random()))", "Draw from fold.rng"),
        ("", "Prediction.from_logits(logits + torch.randn_like(logits))", "depends on the rest of its batch"),
        ("", "Prediction.from_logits(logits - logits.mean(0))", "depends on the rest of its batch"),
        ("fold.network.head[1].weight.mul_(2)", "Prediction.from_logits(logits)", "modified the shared"),
        ("len(fold.train)", "Prediction.from_logits(logits)", "passed to fold.keep"),
    ],
)
def test_check_method_reports_defect(setup, prediction, message):
    uqbench.add_plugin(write_plugin(setup=setup, prediction=prediction))
    with pytest.raises(AssertionError, match=message):
        check_method("mine")


DEFECTIVE_PLUGIN_SOURCE = """
import numpy as np, uqbench
from uqbench.data import Case, Dataset

def make_dataset(seed, scale=255, get_split=lambda index: None):
    cases = [Case(str(index), "ab"[index % 2], f"p{index // 2}", get_split(index)) for index in range(80)]
    return Dataset(cases=cases, images=scale * np.random.default_rng(seed).random((80, 28, 28)), classes=("a", "b"))

def get_leaky_split(index):
    return "test" if index < 9 else "train"

@uqbench.hookimpl
def uqbench_datasets():
    yield uqbench.DatasetSpec("unseeded", "", lambda *_: make_dataset(None))
    yield uqbench.DatasetSpec("dark", "", lambda *_: make_dataset(0, scale=1))
    yield uqbench.DatasetSpec("leaky", "", lambda *_: make_dataset(0, get_split=get_leaky_split))

@uqbench.hookimpl
def uqbench_metrics():
    yield uqbench.MetricSpec("unweighted", "", lambda rows, weights: np.full(weights.shape[1], rows.confidence.mean()))
"""


@pytest.fixture
def defective_plugin():
    path = Path("defective.py")
    path.write_text(DEFECTIVE_PLUGIN_SOURCE)
    return path


def test_plugin_check_counts_failures(cli, defective_plugin):
    assert "4 of 4 checks failed" in cli.error("plugin", "check", "defective", "--plugin", defective_plugin)


@pytest.mark.parametrize(
    ("name", "message"),
    [("unseeded", "Seed any generator"), ("dark", "Set Dataset.window"), ("leaky", "p4 is in both")],
)
def test_check_dataset_reports_defect(defective_plugin, name, message):
    uqbench.add_plugin(defective_plugin)
    with pytest.raises(AssertionError, match=message):
        check_dataset(name)


def test_check_metric_rejects_unweighted_metric(defective_plugin):
    uqbench.add_plugin(defective_plugin)
    with pytest.raises(AssertionError, match=r"rows\.mean"):
        check_metric("unweighted")


@pytest.mark.parametrize("name", ["metrics", "phantom"])
def test_bundled_declarations_conform(name):
    assert {check["status"] for check in uqbench.check_plugin(name)} == {"passed"}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(1, 4, 7, stride=7)
        self.linear = nn.Linear(64, 2)

    def forward(self, images):
        return self.linear(self.convolution(images).relu().view(len(images), -1))


def make_user_dataset(*, has_test_split):
    """Return the blobs dataset as an object in memory. With `has_test_split`, its first 60 cases are for testing."""
    blobs = load_prepared_dataset("blobs")
    split_names = ["test"] * 60 + ["train"] * 180 if has_test_split else [None] * 240
    cases = [
        Case(case.id, case.label, case.group, split_name)
        for case, split_name in zip(blobs.cases, split_names, strict=True)
    ]
    return Dataset(cases=cases, images=iter(blobs.images[:, 0]), classes=("c0", "c1"), size=28)


def test_runs_model_method_and_dataset_objects():
    module = Net()
    original_weights = module.linear.weight.clone()

    def run_with_scale(scale):
        class Sharpen(Method):
            def sampler(self, fold):
                return lambda images: Prediction.from_logits(scale * images.map(fold.network))

        settings = {"train.lr": 0.02, "train.epochs": 5}
        dataset = make_user_dataset(has_test_split=False)
        return uqbench.run(module, [Sharpen, "tta"], dataset, folds=2, settings=settings)

    result = run_with_scale(1)
    assert result.record["model"] == "own-net"
    assert result.record["uq"] == "own-sharpen+tta"
    assert result.record["flags"] == ["external"]
    assert result.metrics["auroc"]["value"] > 0.85
    assert result.metrics["nll"] != run_with_scale(3).metrics["nll"]
    assert torch.equal(original_weights, module.linear.weight)
    assert "own-net" not in [model["name"] for model in uqbench.catalogue("models")["models"]]


def test_scores_checkpoint_without_training():
    module = Net()
    torch.save(module.state_dict(), "net.pt")
    dataset = make_user_dataset(has_test_split=True)
    result = uqbench.run(Net(), "softmax", dataset, checkpoint="net.pt", settings={"train.precision": "fp32"})
    expected = module(torch.from_numpy(np.array(load_prepared_dataset("blobs").images[:60])) / 255).softmax(1)
    assert read_probabilities(result) == pytest.approx(expected.detach().numpy(), abs=1e-5)
    assert result.record["flags"] == ["external"]
    assert result.record["cost"]["epochs"] == 0


@pytest.mark.parametrize(
    ("uq", "has_test_split", "message"),
    [
        ("softmax", False, "own test split"),
        ("dropweak", True, "changes training"),
        ("ensemble", True, "several"),
        ("temperature", True, "with the split val"),
    ],
)
def test_trained_model_rejects_unsupported_run(uq, has_test_split, message):
    with pytest.raises(uqbench.UqbenchError, match=message):
        uqbench.run(Net(), uq, make_user_dataset(has_test_split=has_test_split), trained=True)


def test_plugin_stdout_does_not_corrupt_json(cli):
    path = write_plugin(setup="print('hello')")
    arguments = ["--plugin", path, "--model", "toy", "--uq", "mine", "--data", "blobs", "--folds", 1]
    assert cli.json("run", *arguments)["uq"] == "mine"
