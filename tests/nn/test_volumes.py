"""Networks, augmentation and runs on 3D volumes."""

import copy

import numpy as np
import pytest
import torch
from support import read_csv
from torch import nn
from torch.nn import functional as F
from volume_files import make_ct_values, save_enhanced_dicom, save_itk_volume, save_series

import uqbench
import uqbench.nn
from uqbench.config.run_config import make_run_config
from uqbench.nn import Task
from uqbench.nn.inflation import AcsConv, inflate
from uqbench.task.geometry import Augmentation, VolumeGeometry
from uqbench.training.device import DeviceConfig
from uqbench.training.volume_renderer import VolumeRenderer

pytestmark = pytest.mark.slow

QUICK_SETTINGS = {"data.size": 16, "train.epochs": 1}
CLASSES = ("benign", "malignant")


@pytest.mark.parametrize(
    ("in_channels", "out_channels", "kernel_size", "stride", "size"),
    [(1, 64, 7, 2, 16), (64, 64, 3, 1, 8), (64, 128, 3, 2, 8), (64, 128, 3, 2, 7), (128, 128, 3, 1, 4),
     (128, 256, 3, 2, 4), (256, 256, 3, 1, 2), (16, 32, 3, 1, 3), (64, 64, 3, 1, 5), (64, 128, 1, 2, 8)],
)  # fmt: skip
def test_acs_matches_conv3d_with_planar_kernels(in_channels, out_channels, kernel_size, stride, size):
    padding = kernel_size // 2
    layer = AcsConv(in_channels, out_channels, kernel_size, stride, padding)
    volumes = torch.randn(4, in_channels, size, size, size).contiguous(memory_format=torch.channels_last_3d)
    weight_3d = torch.zeros(out_channels, in_channels, kernel_size, kernel_size, kernel_size)
    for axis, filter_indices in enumerate(torch.arange(out_channels).split(layer._count_filters_per_axis()), 2):
        weight_3d.select(axis, padding)[filter_indices] = layer.weight[filter_indices]
    expected = F.conv3d(volumes, weight_3d, layer.bias, stride, padding)
    torch.testing.assert_close(layer(volumes), expected, atol=1e-4, rtol=1e-4)

    output_gradient = torch.randn_like(expected)
    (expected_gradient,) = torch.autograd.grad(expected, layer.weight, output_gradient)
    # Leave NaN in freed memory, so that a bf16 kernel that reads uninitialised memory fails.
    nan_buffers = [torch.full((1 << exponent,), torch.nan) for exponent in range(8, 22)]
    del nan_buffers
    with torch.autocast("cpu", torch.bfloat16):
        bf16_output = layer(volumes)
    (bf16_gradient,) = torch.autograd.grad(bf16_output, layer.weight, output_gradient.to(bf16_output.dtype))
    assert (bf16_gradient - expected_gradient).norm() < 0.02 * expected_gradient.norm()


@pytest.mark.parametrize("model", ["resnet18", "resnet50", "baresnet", "densenet121", "att-densenet"])
def test_inflated_model_keeps_weights_and_uses_all_planes(model):
    plan = make_run_config(model, "softmax", "phantom3d", {"model.pretrained": False})
    network_2d = plan.model.make(Task(2, 3, 32)).eval()
    network_3d = copy.deepcopy(network_2d)
    inflate(network_3d, model)
    assert all(map(torch.equal, network_2d.parameters(), network_3d.parameters()))
    volumes = torch.rand(2, 2, 32, 32, 32, requires_grad=True)
    (gradient,) = torch.autograd.grad(network_3d.train()(volumes).square().sum(), volumes)
    for axis in (2, 3, 4):
        assert gradient.abs().movedim(axis, 0).flatten(1).sum(1).all()


def test_pooling_matches_torch():
    network = uqbench.nn.Network(
        Task(1, 2, 8), nn.Sequential(nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(2), nn.Flatten()), nn.Sequential()
    )
    inflate(network, "pools")
    volumes = torch.rand(2, 1, 8, 8, 8)
    torch.testing.assert_close(network(volumes), F.avg_pool3d(F.max_pool3d(volumes, 3, 2, 1), 2).flatten(1))


def test_warps_preserve_long_axis():
    augmentation = Augmentation(180, 0, 0, flip_horizontal=True)
    warps = VolumeGeometry(1, 8).draw_warps(augmentation, 50, np.random.default_rng(0))
    np.testing.assert_allclose(warps[:, 2], np.tile([0, 0, 1, 0], (50, 1)))


def test_flips_and_swaps_give_all_cube_symmetries():
    augmentation = Augmentation(0, 0, 0, True, True, flip_depth=True, swap_axes=True)
    warps = VolumeGeometry(1, 8).draw_warps(augmentation, 2000, np.random.default_rng(0))
    assert len(np.unique(warps.round() + 0, axis=0)) == 48


def test_third_warp_axis_is_depth():
    volumes = np.random.default_rng(0).integers(0, 255, (1, 1, 8, 8, 8), np.uint8)
    renderer = VolumeRenderer(volumes, [1.0], (0, 255), 8, DeviceConfig(torch.device("cpu")))
    flipped = renderer.get_images().batch(torch.arange(1), torch.diag(torch.tensor([1.0, 1, -1, 1]))[None])
    np.testing.assert_allclose(255 * flipped.numpy(), volumes[:, :, ::-1], atol=1e-3)


def test_slices_use_every_voxel():
    voxels = VolumeRenderer(
        np.zeros((1, 2, 32, 32, 32), np.uint8), [1.0], (0, 255), 32, DeviceConfig(torch.device("cpu")), form="slices"
    )
    volumes = torch.rand(1, 2, 32, 32, 32, requires_grad=True)
    assert torch.autograd.grad(voxels.to_network_input(volumes).sum(), volumes)[0].all()


@pytest.fixture
def scan_directory(tmp_path):
    for index in range(40):
        save_itk_volume(
            tmp_path / "scans" / CLASSES[index % 2] / f"{index:02}.nii.gz", make_ct_values(index, index % 2), "RAS"
        )
    return tmp_path / "scans"


@pytest.mark.parametrize("volume_mode", ["3d", "slices", "planes"])
def test_predict_matches_run_for_every_file_format(volume_mode, scan_directory, tmp_path, toy):
    settings = {"train.volumes": volume_mode, "train.epochs": 8, "train.batch_size": 8, "train.precision": "fp32"}
    result = toy("mc-dropout+tta+temperature", "ecg-cnn", "folder", QUICK_SETTINGS | settings, data_root=scan_directory)
    assert result.metrics["auroc"]["value"] == 1
    row = read_csv(result.run_dir / "predictions.csv")[0]
    index = int(row["id"][-9:-7])
    volume = make_ct_values(index, index % 2)
    paths = [
        scan_directory / row["id"],
        save_itk_volume(tmp_path / "a.nrrd", volume, "SAL"),
        save_series(tmp_path / "s", volume, "PIL"),
        save_enhanced_dicom(tmp_path / "e.dcm", volume),
    ]
    for prediction in uqbench.predict(result, paths)["predictions"]:
        assert prediction["probabilities"]["malignant"] == pytest.approx(float(row["p_malignant"]), abs=1e-4)


def test_evaluation_sets_and_report_in_3d(scan_directory, tmp_path, toy):
    for index in range(10):
        seed = 100 + index if index else 0  # The first scan duplicates an internal one.
        save_series(tmp_path / "away" / CLASSES[index % 2] / f"x{index}", make_ct_values(seed, index % 2))
    result = toy(
        "guard",
        "resnet18",
        "folder",
        QUICK_SETTINGS | {"model.pretrained": False, "model.dropped_stages": 2, "sets.shifts": "blur"},
        data_root=scan_directory,
        external={"away": tmp_path / "away"},
    )
    assert result.sets["away"]["n_cases"] == 9
    assert {"blur-0.02", "mixture"} <= result.sets.keys()
    assert "sagittal planes" in uqbench.report(result).read_text()
    with pytest.raises(uqbench.UqbenchError, match="phantom holds images"):
        uqbench.evaluate(result, ood="phantom")


def test_trained_3d_module_keeps_its_probabilities(toy):
    module = nn.Sequential(
        nn.Conv3d(1, 4, 3), nn.BatchNorm3d(4), nn.ReLU(), nn.AdaptiveAvgPool3d(2), nn.Flatten(), nn.Linear(32, 2)
    ).eval()
    volumes = torch.rand(12, 1, 16, 16, 16)
    data = {"images": volumes, "labels": np.arange(12) % 2, "split": ["test"] * 12}
    result = toy(model=module, data=data, trained=True, folds=None)
    np.testing.assert_allclose(result.predictions()["p_1"], module(volumes).softmax(1)[:, 1].detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("model", "uq", "arguments", "message"),
    [
        ("mobilenetv3", "softmax", {"settings": {"train.volumes": "3d"}}, "cannot run in 3D.*train.volumes=slices"),
        (
            "ecg-cnn",
            uqbench.MethodSpec("older", "", uqbench.nn.Method),
            {},
            "older supports image, and phantom3d has volume",
        ),
        ("resnet18", "softmax", {"transforms": ["gan"]}, "gan supports image"),
    ],
)
def test_rejects_2d_only_plugins_before_training(model, uq, arguments, message):
    arguments["settings"] = arguments.get("settings", {}) | {"data.patients": 20}
    with pytest.raises(uqbench.UqbenchError, match=message):
        uqbench.run(model, uq, "phantom3d", **arguments)
    assert uqbench.cache_info()["kinds"]["networks"]["entries"] == 0
