"""End-to-end runs of trained models: absent classes, oriented volumes and the weights of earlier runs."""

import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torch import nn

import uqbench
from uqbench.config.run_config import make_run_config
from uqbench.data import write_table
from uqbench.nn import Task

CLASSES = ["benign", "malignant"]


def write_cases(paths, splits, labels=CLASSES):
    """Write cases.csv, and return the arguments of `uqbench.run` that read it."""
    rows = [
        [path, labels[index % len(labels)], f"p{index}", split]
        for index, (path, split) in enumerate(zip(paths, splits, strict=True))
    ]
    write_table(Path("cases.csv"), ["path", "label", "patient", "split"], rows)
    return {"data": "table", "data_root": "cases.csv"}


def write_images(count, shape=(16, 16), dtype="u1"):
    """Write random images, and return their paths and their pixels divided by 255."""
    rng = np.random.default_rng(0)
    images = np.stack([rng.integers(0, 60 + 4 * index, shape, dtype) for index in range(count)])
    paths = [f"{index:02}.png" for index in range(count)]
    for path, image in zip(paths, images, strict=True):
        Image.fromarray(image).save(path)
    return paths, torch.tensor(images.astype("f4"))[:, None] / 255


def get_probabilities(result, column="p_malignant"):
    return result.predictions().sort_values("id")[column].to_numpy()


def test_scores_class_absent_from_data():
    paths, images = write_images(24)
    arguments = write_cases(paths, ["val"] * 12 + ["test"] * 12)
    module = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(392, 3))
    arguments |= {"classes": ["normal", "malignant", "benign"], "settings": {"data.size": 16}}
    result = uqbench.run(module, "softmax", **arguments)
    expected = module(images[12:]).softmax(1).detach().numpy()
    for index, name in enumerate(arguments["classes"]):
        assert get_probabilities(result, f"p_{name}") == pytest.approx(expected[:, index], abs=1e-5)
    (prediction,) = uqbench.predict(result, paths[12])["predictions"]
    assert prediction["probabilities"]["normal"] == pytest.approx(expected[0, 0], abs=1e-5)


class LayerFromNibabelFile(nn.Module):
    """An identity layer whose source file imports nibabel."""

    def forward(self, logits):
        return logits


def test_volumes_require_training_axes():
    rng = np.random.default_rng(0)
    paths = [f"{index}.nii" for index in range(6)]
    affine = np.array([[0, 0, -1, 0], [1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1]], float)
    for path in paths:
        nibabel.save(nibabel.Nifti1Image(rng.integers(0, 255, (16, 16, 16)).astype("f4"), affine), path)
    arguments = write_cases(paths, ["test"] * 6) | {"classes": CLASSES}
    module = nn.Sequential(nn.Conv3d(1, 2, 4, 4), nn.Flatten(), nn.Linear(128, 2))
    settings = {"data.size": 16, "data.window": "0,255", "data.spacing": 1}
    assert "model.axes=SPL" in " ".join(uqbench.run(module, "softmax", settings=settings, **arguments).record["notes"])
    with pytest.raises(uqbench.UqbenchError, match=r"model\.axes=RAS"):
        uqbench.run(nn.Sequential(module, LayerFromNibabelFile()), "softmax", settings=settings, **arguments)
    scans = [nibabel.as_closest_canonical(nibabel.load(path)).get_fdata() for path in paths]
    expected = module(torch.tensor(np.stack(scans)).float()[:, None] / 255).softmax(1)[:, 1].detach().numpy()
    result = uqbench.run(module, "softmax", settings=settings | {"model.axes": "RAS"}, **arguments)
    assert get_probabilities(result) == pytest.approx(expected, abs=1e-5)


def test_run_weights_reproduce_predictions():
    paths, _ = write_images(40, (20, 28), "u2")
    arguments = write_cases(paths, ["train"] * 24 + ["val"] * 8 + ["test"] * 8)
    settings = {"data.size": 32, "model.pretrained": False, "train.precision": "fp32"}
    training_result = uqbench.run("timm:test_resnet", "softmax", epochs=1, settings=settings, **arguments)
    weights_path = training_result.run_dir / "fold0/member0/weights.safetensors"
    arguments = write_cases(paths[32:], ["test"] * 8)
    result = uqbench.run("timm:test_resnet", "softmax", checkpoint=weights_path, **arguments)
    assert get_probabilities(result) == pytest.approx(get_probabilities(training_result), abs=1e-6)

    with pytest.raises(uqbench.UqbenchError, match="--model timm:test_resnet"):
        uqbench.run("resnet18", "softmax", checkpoint=weights_path, **arguments)
    shutil.copy(weights_path, "copy.safetensors")
    shutil.rmtree(training_result.run_dir)
    (prediction,) = uqbench.predict(result.run_dir, paths[32])["predictions"]
    assert prediction["probabilities"]["malignant"] == pytest.approx(get_probabilities(result)[0], abs=1e-6)
    settings = {key: result.record["settings"][key] for key in ("data.size", "data.window")} | settings
    copied_result = uqbench.run(
        "timm:test_resnet",
        "softmax",
        checkpoint="copy.safetensors",
        classes=CLASSES[::-1],
        settings=settings,
        **arguments,
    )
    assert get_probabilities(copied_result, "p_benign") == pytest.approx(get_probabilities(result), abs=1e-6)


@pytest.mark.parametrize(
    ("channels", "transform_input", "settings"),
    [(3, True, {}), (3, False, {"model.transform_input": False}), (1, False, {})],
)
def test_googlenet_matches_torchvision(channels, transform_input, settings):
    module = torchvision.models.googlenet(
        num_classes=2, aux_logits=False, transform_input=transform_input, init_weights=False
    )
    module.conv1.conv = nn.Conv2d(channels, 64, 7, 2, 3, bias=False)
    images = torch.rand(4, 1, 32, 32)
    inputs = (images.expand(-1, channels, -1, -1) - 0.4) / 0.2
    torch.optim.swa_utils.update_bn([inputs], module)
    torch.save(module.state_dict(), "best.pt")
    settings = settings | {"model.checkpoint": "best.pt", "model.classes": CLASSES, "model.mean": 0.4, "model.std": 0.2}
    plan = make_run_config("torchvision:googlenet", "softmax", "table", settings)
    network = plan.model.make(Task(1, 2, 32, names=tuple(CLASSES))).eval()
    torch.testing.assert_close(network(images), module.eval()(inputs), atol=1e-4, rtol=0)


def test_recipe_drops_no_stage_of_trained_model():
    assert make_run_config("resnet18", "softmax", "breastmnist").model.options.dropped_stages == 1
    assert (
        make_run_config("resnet18", "softmax", "breastmnist", {"model.classes": CLASSES}).model.options.dropped_stages
        == 0
    )
