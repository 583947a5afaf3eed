"""The GPU code path, on a fake device. With --device cuda, the other tests run on a real GPU."""

import contextlib
import functools
import os
import re
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fake_gpu import fake_device
from support import ROOT, build_engine_and_fold, make_texture, save_image

import uqbench
import uqbench.nn
from uqbench.config import machine, registry
from uqbench.nn import Network
from uqbench.pipeline.job_builder import JobBuilder
from uqbench.pipeline.request import Request
from uqbench.training import device
from uqbench.training.image_renderer import ImageRenderer
from uqbench.training.trainer import Trainer

pytestmark = pytest.mark.slow

DEVICE_BY_PRECISION = {"fp16": ("cuda", (7, 0)), "bf16": ("cuda", (9, 0)), "fp32": ("mps",)}
METHOD_NAMES = [entry["name"] for entry in uqbench.catalogue("methods")["methods"]]
SMALL_SETTINGS = {"data.patients": 30, "train.epochs": 2}
SMALL_BATCH_PIXELS = 1 << 17


@pytest.fixture(autouse=True)
def _skip_on_real_gpu():
    if torch.cuda.is_available() or torch.backends.mps.is_available():
        pytest.skip("The fake device cannot replace a real GPU.")


@pytest.fixture(params=DEVICE_BY_PRECISION)
def gpu(request, monkeypatch, few_resamples):
    """A fake device for each precision. Its prediction batches are small, since a GPU's would be mostly padding."""
    monkeypatch.setattr(device.DeviceConfig, "prediction_batch_pixels", SMALL_BATCH_PIXELS)
    with fake_device(*DEVICE_BY_PRECISION[request.param]) as mode:
        mode.precision = request.param
        yield mode


def get_check_settings(uq):
    """Return the settings of the "check" recipes of the methods in `uq`."""
    settings = {}
    for name in uq.split("+"):
        settings |= registry.get_registry().get_entry("methods", name).spec.recipes.get("check", {})
    return settings


def test_every_method_runs_and_predicts(gpu, toy, capsys):
    save_image("a.png", make_texture(0))
    for uq in METHOD_NAMES:
        is_validation_run = uq not in ("swag", "hmc", "guard", "conformal")
        settings = SMALL_SETTINGS | get_check_settings(uq)
        if uq == "operating-point":
            settings["uq.positive"] = "c1"
        result = toy(uq, settings=settings, device="auto", validate=is_validation_run)
        assert result.record["provenance"]["precision"] == gpu.precision, uq
        assert not result.run_dir or uqbench.predict(result, "a.png")["predictions"][0]["uncertainty"] >= 0
    assert f"in {gpu.precision}." in capsys.readouterr().err
    assert sum(count for (call_site, _), count in gpu.sync_counts.items() if "mcmc" in call_site) < 40


def test_network_is_adapted_to_a_site(gpu, toy):
    parent = toy("softmax", settings=SMALL_SETTINGS, folds=2, device="auto")
    result = uqbench.adapt(parent, "test", uq="tent+refit-head")
    save_image("a.png", make_texture(0))
    assert list(result.run_dir.glob("site/member0*"))
    assert uqbench.predict(result, "a.png")["predictions"][0]["uncertainty"] >= 0


def make_blobs(shape, is_multilabel):
    """Return 60 images of `shape` whose brightness depends on the first finding, and their labels."""
    rng = np.random.default_rng(0)
    findings = rng.integers(2, size=(60, 2))
    images = rng.random((60, *shape), np.float32) / 2 + findings[:, :1].reshape(-1, *[1] * len(shape)) / 2
    return images, findings if is_multilabel else findings[:, 0]


@pytest.mark.parametrize(
    ("model", "uq", "shape", "is_multilabel", "settings"),
    [
        (
            "ecg-cnn",
            "mc-dropout+tta",
            (1, 16, 16, 16),
            True,
            {
                "train.volumes": "3d",
                "mc-dropout.passes": 2,
                "train.epochs": 1,
                "sets.shifts": "resolution",
                "tta.views": 2,
            },
        ),
        ("ecg-cnn", "mixup+laplace+temperature+energy", (1, 16, 16, 16), True, {"train.volumes": "planes"}),
        ("linear", "dropweak+guard", (12,), False, {}),
        ("resnet18", "hmc", (1, 32, 32), False, {"model.frozen": True, "model.pretrained": False, "train.size": 32}),
        ("toy", "softmax", (3, 28, 28), False, {"train.quantise": True}),
    ],
    ids=["3d", "planes", "vector", "frozen", "int8"],
)
def test_each_geometry_and_target_runs_and_reports(gpu, toy, model, uq, shape, is_multilabel, settings, monkeypatch):
    # Lowering targets the CPU's kernels, whatever the device.
    monkeypatch.setattr("uqbench.training.quantise._lower_to_int8_kernels", lambda int8_graph, batch: int8_graph)
    result = toy(
        uq,
        model,
        make_blobs(shape, is_multilabel),
        {"train.epochs": 2} | get_check_settings(uq) | settings,
        device="auto",
    )
    assert np.isfinite(result.metrics["nll"]["value"])
    if gpu.precision == "bf16":
        assert "feature-space" in uqbench.report(result).read_text()


def test_evaluation_sets_transforms_and_report_run(gpu, toy, tmp_path):
    for index in range(12):
        save_image(tmp_path / "site" / ("benign", "malignant")[index % 2] / f"{index}.png", make_texture(index))
    shift_names = ",".join(entry["name"] for entry in uqbench.catalogue("shifts")["shifts"])
    result = toy(
        "mc-dropout",
        data="phantom",
        settings=SMALL_SETTINGS | {"sets.shifts": shift_names, "gan.steps": 2},
        device="auto",
        hold_out="scanner=sharp",
        ood="blobs",
        transforms=["rotate", "flip", "scale", "elastic", "lesion", "gan"],
    )
    evaluated_result = uqbench.evaluate(result, external={"site": "site"})
    assert {"site", "sharp", "blobs", "shift", "mixture"} <= evaluated_result.sets.keys()
    assert "most-uncertain" in uqbench.report(result).read_text()


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize(
    ("uq", "data", "settings"),
    [
        *((uq, "blobs", {}) for uq in ("softmax", "dropweak+mixup", "evidential", "sngp+focal")),
        ("softmax", "blobs", {"train.optimizer": "sgd", "train.class_weights": True}),
        ("softmax", "phantom3d", {"train.volumes": "3d", "data.patients": 20, "train.size": 16}),
        *(("softmax", "blobs", {"train.randomise": modality}) for modality in ("ultrasound", "histology")),
    ],
)
def test_training_step_does_not_synchronise(precision, uq, data, settings):
    with fake_device(*DEVICE_BY_PRECISION[precision]) as gpu:
        model = "toy" if data == "blobs" else "ecg-cnn"
        job = JobBuilder().build_job(Request(model, uq, data, settings | {"split.folds": 1, "train.batch_size": 8}))
        engine = job.make_engine()
        _, trainer = engine.network_store.start_training(engine.make_train_spec(0))
        assert trainer.begin_epoch() >= 2
        for _ in range(2):
            gpu.sync_counts.clear()
            trainer.step()
        assert not gpu.sync_counts


def test_sgd_stays_finite_if_fp16_skips_the_first_step(monkeypatch):
    engine, fold = build_engine_and_fold(settings={"train.optimizer": "sgd"})
    monkeypatch.setattr(torch, "empty_like", functools.partial(torch.full_like, fill_value=torch.nan))
    network = engine.factory.build(0, skip_pretrained=False)
    network.half_type = torch.float16
    trainer = Trainer(network, fold.spec.data, engine.plan.train, engine.hardware, 0)
    trainer.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
    trainer.run("", lambda metrics: None)
    assert trainer.scaler.get_scale() < 2**22
    assert all(weight.isfinite().all() for weight in network.parameters())


@pytest.mark.parametrize(
    ("nvidia_smi_output", "cuda_version", "capability", "message"),
    [
        (
            "NVIDIA A100, 535.104, 8.0",
            "13.0",
            None,
            "A100 is present.*CUDA 13.0.*driver 535.104.*Update the driver to 580",
        ),
        ("NVIDIA H100, 580.65, 9.0", None, None, "built without CUDA.*pip install --force-reinstall torch torchvision"),
        ("Tesla T4, 470.82", "13.0", None, "Update the driver"),
        (
            "Tesla V100, 580.65, 7.0",
            "13.0",
            (7, 0),
            "capability 7.0, and this torch needs 7.5.*builds.*start at compute capability 7.5",
        ),
    ],
)
def test_unusable_gpu_raises_with_remedy(
    nvidia_smi_output, cuda_version, capability, message, tmp_path, monkeypatch, toy
):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{nvidia_smi_output}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(torch.version, "cuda", cuda_version)
    with fake_device("cuda", capability) if capability else contextlib.nullcontext(), monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "compute_120"])
        with pytest.raises(uqbench.UqbenchError, match=f"{message}.*--device cpu"):
            toy(device="auto")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert (device.resolve_device_name("auto"), machine.list_gpus()) == ("cpu", [])


def test_results_are_not_reused_across_devices(toy):
    cpu_result = toy(device="auto")
    assert toy(device="cpu").run_dir == cpu_result.run_dir
    with fake_device(*DEVICE_BY_PRECISION["fp16"]):
        gpu_result = toy(device="auto")
    assert gpu_result.run_dir != cpu_result.run_dir
    assert gpu_result.record["provenance"]["device"] == "Fake GPU"


def test_readme_names_no_specific_cuda_build():
    assert not re.search(r"whl/cu\d+", (ROOT / "README.md").read_text(encoding="utf-8"))


@pytest.mark.skipif(not torch.version.cuda, reason="torch was built without CUDA.")
def test_remedy_matches_the_installed_torch_build():
    min_capability = min(map(int, re.findall(r"sm_(\d+)", torch._C._cuda_getArchFlags()))) / 10
    assert "Install" in machine.describe_cuda_remedy("580.65", min_capability)
    assert "Install" not in machine.describe_cuda_remedy("580.65", min_capability - 0.1)


def test_remedy_on_windows_links_to_pytorch(monkeypatch):
    monkeypatch.setattr(machine, "sys", SimpleNamespace(platform="win32"))
    assert "pytorch.org/get-started" in machine.describe_cuda_remedy("581.15", 8.6)


@pytest.mark.parametrize("device_name", ["cuda", "cpu"])
@pytest.mark.parametrize(
    "configure",
    [
        lambda: None,
        lambda: setattr(torch.backends, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends, "fp32_precision", "ieee"),
        lambda: setattr(torch.backends, "fp32_precision", "bf16"),
        lambda: setattr(torch.backends.cudnn, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends.cudnn.conv, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends.mkldnn.conv, "fp32_precision", "bf16"),
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(torch.backends.cudnn, "allow_tf32", False),
        lambda: torch.set_float32_matmul_precision("medium"),
    ],
)
def test_forces_ieee_fp32_and_restores_caller_settings(configure, device_name, request):
    backends = torch.backends
    request.addfinalizer(functools.partial(backends._set_fp32_precision_state, backends._get_fp32_precision_state()))
    operators = [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn, backends.cuda.matmul]
    operators += [backends.cudnn.conv, backends.cudnn.rnn]

    def read_settings():
        matmul_precision = backends._get_fp32_precision_state()["float32_matmul_precision"]
        return [matmul_precision, backends.cudnn.deterministic, *(operator.fp32_precision for operator in operators)]

    configure()
    expected = read_settings()
    with fake_device("cuda"), device.select_device(device_name, "fp32").use_seed(0):
        used_operators = operators if device_name == "cuda" else operators[:3]
        assert {operator.fp32_precision for operator in used_operators} == {"ieee"}
        assert not backends.cuda.matmul.allow_tf32
        if device_name == "cuda":
            assert (backends.cudnn.allow_tf32, backends.cudnn.deterministic) == (False, True)
    assert read_settings() == expected


def test_distinguishes_out_of_memory_from_other_errors():
    with pytest.raises(RuntimeError) as failed_allocation:
        torch.empty(1 << 60, dtype=torch.uint8)
    with pytest.raises(RuntimeError) as wrong_shape:
        torch.ones(2) @ torch.ones(3)
    assert device.is_out_of_memory(failed_allocation.value)
    assert not device.is_out_of_memory(wrong_shape.value)
    with pytest.raises(RuntimeError, match="size"):
        device.select_device("cpu").retry_on_out_of_memory(lambda: torch.ones(2) @ torch.ones(3))


@pytest.mark.parametrize(
    "message", ["MPS backend out of memory (MPS allocated: 17.03 GiB)", "Invalid buffer size: 20.25 GiB"]
)
def test_batches_are_split_when_mps_runs_out_of_memory(toy, monkeypatch, message):
    compute_features = Network.features

    def compute_small_batch(self, images):
        if len(images) > 16:
            raise RuntimeError(message)
        return compute_features(self, images)

    monkeypatch.setattr(Network, "features", compute_small_batch)
    with fake_device("mps"):
        assert toy(device="mps", epochs=1).record["flags"] == ["batches split for memory"]


def test_uploads_images_without_a_full_host_copy():
    stored_images = np.random.default_rng(0).integers(0, 4096, (800, 1, 256, 256), np.uint16)
    with fake_device("cuda"):
        renderer = ImageRenderer(stored_images, [1.0] * 800, (0, 4095), 256, device.select_device("cuda"))
        tracemalloc.start()
        last_image = renderer.device_images[-1].cpu()
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak_bytes < 0.6 * stored_images.nbytes
    np.testing.assert_array_equal(last_image, stored_images[-1])


def test_out_of_memory_is_retried_and_flagged(toy, monkeypatch):
    compute_features = Network.features

    def compute_small_batch(self, images):
        if len(images) > 16:
            raise torch.OutOfMemoryError
        return compute_features(self, images)

    with fake_device("cuda"):
        with monkeypatch.context() as patch:
            patch.setattr(Network, "features", compute_small_batch)
            assert toy("laplace+tta", device="auto").record["flags"] == ["batches split for memory"]
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "get_device_name", lambda *_: "Larger GPU")
            assert toy("softmax", device="auto").record["flags"] == []


def test_doctor_detects_a_gpu_with_wrong_results(cli, monkeypatch, few_resamples):
    monkeypatch.setattr("uqbench.config.defaults.DOCTOR_METHODS", ("softmax", "swag"))
    monkeypatch.setattr("uqbench.config.defaults.CHECK_MODEL", "toy")
    monkeypatch.setattr("uqbench.api.doctor.MIN_AUROC", 0.55)
    monkeypatch.setattr(device.DeviceConfig, "prediction_batch_pixels", SMALL_BATCH_PIXELS)
    compute_features = Network.features

    def compute_wrong_gpu_features(self, images):
        return compute_features(self, images) * (3 if images.is_cuda else 1)

    with fake_device(*DEVICE_BY_PRECISION["bf16"]):
        assert "images per second" in cli("doctor").stdout
        monkeypatch.setattr(Network, "features", compute_wrong_gpu_features)
        assert "checks failed" in cli.error("doctor")
