"""Domain randomisation: its ranges, what it must preserve, and which runs use it."""

import dataclasses

import numpy as np
import pytest
import torch
from scipy import ndimage
from support import build_engine_and_fold

from uqbench.config.run_config import make_run_config
from uqbench.data import Display
from uqbench.nn import resample
from uqbench.training.data import select_randomisation_modality
from uqbench.training.randomisation import RANDOMISATION_BY_MODALITY, Randomisation
from uqbench.training.trainer import Trainer


@pytest.mark.parametrize("modality", RANDOMISATION_BY_MODALITY)
@pytest.mark.parametrize("shape", [(1, 16, 16), (3, 17, 17), (2, 8, 8, 8)])
def test_changes_are_seeded_bounded_and_differ_between_cases(modality, shape):
    images = (1.2 * torch.rand(shape) - 0.1).clamp(0, 1).expand(4, *shape).clone()
    original = images.clone()
    outputs = []
    for _ in range(2):
        torch.manual_seed(1)
        outputs.append(RANDOMISATION_BY_MODALITY[modality].change_intensities(images))
    assert torch.equal(*outputs)
    assert torch.equal(images, original)
    assert outputs[0].shape == images.shape
    assert 0 <= outputs[0].min() <= outputs[0].max() <= 1
    assert len(outputs[0].unique(dim=0)) == 4


def test_default_ranges_change_nothing():
    images = torch.rand(3, 1, 8, 8)
    assert torch.equal(Randomisation().change_intensities(images), images)
    assert torch.equal(Randomisation().draw_zooms(3, 2, np.random.default_rng(0)), torch.eye(3).expand(3, 3, 3))


def test_gamma_and_contrast_span_their_ranges():
    images = torch.tensor([0.4, 0.6]).expand(2000, 1, 1, 2)
    exponents = Randomisation(gamma=1.6).change_intensities(images)[..., 0].log() / np.log(0.4)
    assert [exponents.min(), exponents.median(), exponents.max()] == pytest.approx([1 / 1.6, 1, 1.6], abs=0.03)
    changed = Randomisation(contrast=1.4).change_intensities(images)
    factors = changed.diff() / 0.2
    assert [factors.min(), factors.max()] == pytest.approx([1 / 1.4, 1.4], abs=0.01)
    assert changed.mean(-1).numpy() == pytest.approx(0.5, abs=1e-6)


@pytest.mark.parametrize("axis_count", [2, 3])
def test_sharpness_scales_the_detail_of_a_binomial_filter(axis_count):
    image = 0.4 + 0.2 * torch.rand([7] * axis_count)
    blurred = image.numpy()
    for axis in range(axis_count):
        blurred = ndimage.convolve1d(blurred, [0.25, 0.5, 0.25], axis, mode="nearest")
    detail = (image.numpy() - blurred).ravel()
    changes = (Randomisation(sharpness=0.8).change_intensities(image.expand(300, 1, *image.shape)) - image).flatten(1)
    gains = changes.numpy() @ detail / (detail @ detail)
    assert changes.numpy() == pytest.approx(np.outer(gains, detail), abs=1e-6)
    assert [gains.min(), gains.max()] == pytest.approx([-0.8, 0.8], abs=0.05)


def test_stain_is_linear_in_optical_density():
    colour = torch.tensor([0.8, 0.6, 0.7])
    pixels = torch.stack([colour**concentration for concentration in (0, 1, 2)], 1)
    white, single, double = (
        Randomisation(stain=0.1).change_intensities(pixels.expand(50, 1, 3, 3).movedim(1, 2)).unbind(-1)
    )
    assert (white == 1).all()
    assert torch.allclose(double, single**2, atol=1e-5)
    assert (single[:, 0] / single[:, 1]).std() > 0.02


def test_zoom_changes_an_object_within_its_range():
    image = torch.zeros(1, 1, 100, 100)
    image[..., 40:60, 40:60] = 1
    zooms = Randomisation(zoom_in=1.6, zoom_out=1.25, aspect=1.3).draw_zooms(150, 2, np.random.default_rng(0))
    grid = torch.nn.functional.affine_grid(zooms[:, :2], [150, 1, 100, 100], align_corners=False)
    views = resample(image.expand(150, -1, -1, -1), grid, "bilinear")
    widths, heights = views[:, 0, 50].sum(1) / 20, views[:, 0, :, 50].sum(1) / 20
    sizes = (widths * heights).sqrt()
    assert [sizes.min(), sizes.max()] == pytest.approx([1 / 1.25, 1.6], abs=0.04)
    assert [(widths / heights).min(), (widths / heights).max()] == pytest.approx([1 / 1.3, 1.3], abs=0.04)


@pytest.mark.parametrize(("modality", "axis_count"), [("ct", 2), ("histology", 2), ("other", 2), ("ultrasound", 3)])
def test_size_is_preserved_where_it_may_be_the_label(modality, axis_count):
    zooms = RANDOMISATION_BY_MODALITY[modality].draw_zooms(20, axis_count, np.random.default_rng(0))
    assert (zooms == torch.eye(axis_count + 1)).all()


def test_ct_keeps_the_mean_value_of_a_region():
    images = torch.full((100, 1, 48, 48), 0.2)
    images[..., 8:40, 8:40] = 0.6
    changed = RANDOMISATION_BY_MODALITY["ct"].change_intensities(images)
    assert changed[..., 10:38, 10:38].mean((1, 2, 3)).numpy() == pytest.approx(0.6, abs=0.005)


@pytest.mark.parametrize(
    ("model", "data", "arguments", "expected"),
    [
        ("resnet18", "folder", {}, "auto"),
        ("baresnet", "table", {}, "auto"),
        ("resnet18", "breast-us", {}, "auto"),
        ("baresnet", "lidc", {}, "none"),
        ("baresnet", "phantom", {}, "none"),
        ("resnet18", "folder", {"settings": {"train.randomise": "none"}}, "none"),
        *[
            (model, "folder", {"recipe": "paper"}, "none")
            for model in ("baresnet", "att-densenet", "ecg-cnn", "bnn-cnn", "petct-net")
        ],
    ],
)
def test_default_setting_by_dataset_and_recipe(model, data, arguments, expected):
    plan = make_run_config(model, "softmax", data, **arguments)
    assert plan.get_public_settings().get("train.randomise", "none") == expected


def test_modality_comes_from_the_setting_declaration_header_or_window():
    blobs = build_engine_and_fold()[0].data

    def select_modality(dataset="folder", settings=None, code="", windows=None):
        data = dataclasses.replace(
            blobs,
            columns=blobs.columns | {"meta": [{"modality": code}] * len(blobs.images)},
            traits=dataclasses.replace(blobs.traits, display=Display(windows=windows)),
        )
        return select_randomisation_modality(make_run_config("toy", "softmax", dataset, settings), data)

    assert select_modality() == "other"
    assert select_modality(code="DX") == "xray"
    assert select_modality(windows={"CT": (-1000, 400)}) == "ct"
    assert select_modality("breast-us", code="DX") == "ultrasound"
    assert select_modality(settings={"train.randomise": "mr"}, code="DX") == "mr"
    assert select_modality(settings={"train.augment": False}, code="DX") is None


def test_training_is_reproducible_and_cached_by_modality():
    def train_network(modality):
        engine, fold = build_engine_and_fold(settings={"train.randomise": modality, "train.epochs": 1})
        network = engine.factory.build(0, skip_pretrained=False)
        stop_images = fold.spec.data.stop.images.batch(torch.arange(2))
        Trainer(network, fold.spec.data, engine.plan.train, engine.hardware, 0).run("test", lambda metrics: None)
        assert torch.equal(fold.spec.data.stop.images.batch(torch.arange(2)), stop_images)
        return fold.spec.data.key, torch.cat([weight.flatten() for weight in network.parameters()]).tolist()

    first, repeated, *others = map(train_network, ("ultrasound", "ultrasound", "ct", "none"))
    assert first == repeated
    keys, weights = zip(first, *others, strict=True)
    assert len(set(keys)) == len(set(map(tuple, weights))) == 3
