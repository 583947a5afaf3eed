"""Frozen backbones, precomputed features, and timm models with unusual input sizes."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from support import ROOT, load_prepared_dataset

import uqbench
from uqbench.config.run_config import make_run_config
from uqbench.data import write_table
from uqbench.nn import Task, timm_body
from uqbench.nn.frozen import FrozenBackbone

pytestmark = pytest.mark.slow

FROZEN_SETTINGS = {
    "model.frozen": True,
    "model.weights": "w.safetensors",
    "train.size": 32,
    "train.steps": 30,
    "train.precision": "fp32",
}


def write_weights(seed=0):
    """Save a random resnet10t as w.safetensors, and return it."""
    torch.manual_seed(seed)
    module = timm.create_model("resnet10t").eval()
    safetensors.torch.save_file(module.state_dict(), "w.safetensors")
    return module


def test_encodes_each_image_once_in_a_sweep(monkeypatch):
    write_weights()
    batch_sizes = []
    encode = FrozenBackbone.encode

    def record_and_encode(self, images, *args):
        batch_sizes.append(len(images))
        return encode(self, images, *args)

    monkeypatch.setattr(FrozenBackbone, "encode", record_and_encode)
    methods = "softmax,mc-dropout,dropweak,laplace,mahalanobis,ensemble+temperature"
    summary = uqbench.sweep(
        model="timm:resnet10t", uq=methods, data="blobs", folds=2, seeds=2, settings=FROZEN_SETTINGS | {"uq.members": 2}
    )
    assert summary["failed"] == 0
    assert sum(batch_sizes) == 256  # 240 images, padded to full batches.
    assert max(path.stat().st_size for path in Path("runs").rglob("weights.safetensors")) < 20_000

    result = uqbench.load(summary["cells"][0]["run_dir"])
    assert result.metrics["auroc"]["value"] > 0.85
    assert result.record["cost"]["parameters"] > 4e6
    assert result.record["cost"]["trainable_parameters"] < 2000
    row = result.predictions().iloc[0]
    data = load_prepared_dataset("blobs")
    np.save("case.npy", data.images[data.row_by_id[row["id"]], 0])
    (prediction,) = uqbench.predict(result, "case.npy", fold=int(row["fold"]))["predictions"]
    assert prediction["probabilities"]["c1"] == pytest.approx(row["p_c1"], abs=1e-3)
    assert uqbench.report(result).exists()

    write_weights(seed=1)
    with pytest.raises(uqbench.UqbenchError, match=r"backbone's digest is \w{12}; the run expects \w{12}"):
        uqbench.predict(uqbench.load(result.run_dir), "case.npy")


def test_uses_the_pretrained_normalisation():
    module = write_weights()
    images = torch.rand(2, 1, 32, 32)
    network = make_run_config("timm:resnet10t", "softmax", "blobs", FROZEN_SETTINGS).model.make(Task(1, 2, 32))
    mean = torch.tensor(module.pretrained_cfg["mean"])[:, None, None]
    std = torch.tensor(module.pretrained_cfg["std"])[:, None, None]
    expected = module.forward_head(module.forward_features((images - mean) / std), pre_logits=True)
    assert network.features(images) == pytest.approx(expected.detach(), abs=1e-5)


@pytest.mark.parametrize(
    ("uq", "settings", "message"),
    [("se-attention", {}, "stages"), ("softmax", {"train.augment": True}, "augmentation")],
)
def test_rejects_runs_that_need_a_trainable_body(toy, uq, settings, message):
    write_weights()
    with pytest.raises(uqbench.UqbenchError, match=message):
        toy(uq, "timm:resnet10t", settings=FROZEN_SETTINGS | settings)


def test_supports_fine_tuning_of_the_head(toy):
    write_weights()
    result = toy("swag", "timm:resnet10t", settings=FROZEN_SETTINGS | {"swag.samples": 2, "swag.epochs": 2})
    assert result.record["samples"] == 2


def write_embeddings(directory="e", seed=0, feature_count=20):
    """Write 300 training and 100 test cases with badly scaled features. Return the rescaled features and the labels."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(2, size=400)
    features = (rng.normal(size=(400, feature_count)) + 0.5 * labels[:, None]) * np.logspace(-4, 4, feature_count)
    rows = [
        [f"{directory}{index // 2}", ("benign", "malignant")[label], "train" if index < 300 else "test"]
        for index, label in enumerate(labels)
    ]
    write_table(Path(directory, "cases.csv"), ["Patient ID", "Diagnosis", "split"], rows)
    np.save(Path(directory, "features.npy"), features)
    return features / features[:300].std(0), labels


def test_embeddings_match_logistic_regression():
    features, labels = write_embeddings()
    write_embeddings("other", seed=1)
    data_arguments = {"data": "embeddings", "data_root": "e"}
    result = uqbench.run("linear", "laplace+guard", external={"leeds": "other"}, **data_arguments)
    reference_model = LogisticRegression().fit(features[:300], labels[:300])
    expected_auroc = roc_auc_score(labels[300:], reference_model.decision_function(features[300:]))
    assert result.metrics["auroc"]["value"] == pytest.approx(expected_auroc, abs=0.03)
    assert result.record["n_groups"] == 50
    assert result.sets["leeds"]["metrics"]["auroc"]["value"] > 0.85
    test_predictions = uqbench.predict(result, "e/features.npy")["predictions"][300:]
    probabilities = [prediction["probabilities"]["benign"] for prediction in test_predictions]
    assert probabilities == pytest.approx(result.predictions()["p_benign"], abs=1e-5)
    assert uqbench.report(result).exists()
    assert not uqbench.benchmark(model="linear", quick=True, **data_arguments)["failed"]


def test_embeddings_require_a_vector_model(cli):
    write_embeddings()
    assert "--model linear" in cli.error("run", "--data", "embeddings", "--data-root", "e/features.npy")


def test_embeddings_require_a_row_for_each_case(cli):
    features, _ = write_embeddings()
    np.save("e/features.npy", features[1:])
    assert "399 rows" in cli.error("run", "--model", "linear", "--data", "embeddings", "--data-root", "e/cases.csv")


@pytest.mark.parametrize("name", ["inception_v3", "eva02_tiny_patch14_224", "xcit_nano_12_p16_224"])
def test_supports_a_sample_of_timm_families(name):
    assert runpy.run_path(str(ROOT / "benchmarks" / "timm_families.py"))["check_model"](name) == "takes"


def test_timm_body_reports_a_required_input_size():
    def get_input_size(name, **task_fields):
        body, *_ = timm_body(name, uqbench.WeightOptions(), Task(1, 2, 64, blank=True, **task_fields))
        return body.size

    assert get_input_size("resnet18") is None
    assert get_input_size("inception_v3") == 75
    assert get_input_size("eva02_tiny_patch14_224") == 70
    assert get_input_size("eva02_tiny_patch14_224", format=1) is None


def test_estimates_a_frozen_benchmark_with_several_seeds():
    write_weights()
    arguments = {"model": "timm:resnet10t", "uq": "softmax", "settings": FROZEN_SETTINGS, "folds": 2, "shift": False}
    assert uqbench.benchmark("blobs", seeds=2, dry_run=True, device="cpu", **arguments)["minutes"] > 0
