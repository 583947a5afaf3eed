"""The training loop, and the rendering and layers that it depends on."""

import copy

import numpy as np
import pytest
import torch
from support import build_engine_and_fold
from torch import nn

from uqbench import UqbenchError
from uqbench.data import Augmentation
from uqbench.nn import Labelled, draw_warps
from uqbench.nn.convolution import SmallMapConv2d, use_small_map_convolutions
from uqbench.nn.images import Images
from uqbench.nn.stochastic import SamplingState
from uqbench.training.data import TrainingData
from uqbench.training.device import DeviceConfig
from uqbench.training.image_renderer import ImageRenderer
from uqbench.training.trainer import Trainer, compute_learning_rate_factor


def make_trainer(settings, select_rows=None):
    """Return a trainer of the toy model. `select_rows(labels)` returns its training rows, by default the fold's."""
    engine, fold = build_engine_and_fold(settings=settings)
    train = fold.train
    if select_rows is not None:
        rows = select_rows(engine.data.labels)
        train = Labelled(engine.get_images(rows), torch.from_numpy(engine.data.labels[rows]), rows)
    data = TrainingData(train, fold.stop, fold.traits.target, Augmentation())
    return Trainer(engine.factory.build(0, skip_pretrained=False), data, engine.plan.train, engine.hardware, 0)


def train_to_end(trainer):
    """Run `trainer`, and return each epoch's metrics."""
    trainer.run("test", lambda metrics: None)
    return trainer.state.history


@pytest.mark.parametrize("optimizer", ["adamw", "adam", "sgd", "adagrad", "rmsprop"])
def test_every_optimiser_reduces_the_loss(optimizer):
    losses = [epoch["train_loss"] for epoch in train_to_end(make_trainer({"train.optimizer": optimizer}))]
    assert losses[-1] < min(losses[0], 0.6)


def test_schedule_rate_factors():
    assert [compute_learning_rate_factor("one-cycle", fraction) for fraction in (0, 0.25, 0.625, 1)] == pytest.approx(
        [0.04, 1, 0.5, 0]
    )
    assert [compute_learning_rate_factor(name, 0.5) for name in ("cosine", "constant")] == pytest.approx([0.5, 1])


def test_plateau_lowers_rate_then_stops_at_best_epoch(monkeypatch):
    trainer = make_trainer({"train.epochs": 30, "train.patience": 7, "train.schedule": "plateau"})
    weights = []

    def evaluate_scripted_loss(cases):
        stop_loss = abs(len(weights) - 2)
        weights.append(trainer.network.head[1].weight.detach().clone())
        return torch.tensor([stop_loss, 1.0])

    monkeypatch.setattr(trainer.objective, "evaluate_cases", evaluate_scripted_loss)
    assert [metrics["lr"] for metrics in train_to_end(trainer)] == pytest.approx([0.02] * 8 + [0.004] * 2)
    assert torch.equal(trainer.network.head[1].weight, weights[2])


@pytest.mark.parametrize(("settings", "expected"), [({}, [1, 1]), ({"train.class_weights": True}, [2 / 3, 2])])
def test_class_weights_apply_only_if_enabled(settings, expected):
    def select_imbalanced_rows(labels):
        return np.concatenate([np.flatnonzero(labels == 0)[:30], np.flatnonzero(labels == 1)[:10]])

    assert make_trainer(settings, select_imbalanced_rows).objective.class_weights.equal(torch.tensor(expected).float())


def test_batches_use_every_case_and_have_similar_sizes():
    trainer = make_trainer({"train.epochs": 1}, lambda labels: np.arange(33))  # The batch size is 32.
    batch_sizes = []

    def record_batch_size(network, inputs, logits):
        if network.training:
            batch_sizes.append(len(logits))

    trainer.network.register_forward_hook(record_batch_size)
    train_to_end(trainer)
    assert batch_sizes == [17, 16]
    assert len(trainer.data.train.images.map(trainer.network)) == 33


def test_micro_batches_preserve_the_gradient():
    trainer = make_trainer({"train.precision": "fp32", "train.optimizer": "sgd"})
    network = trainer.network
    train = trainer.data.train
    batch = (train.images.batch(torch.arange(30)), train.labels[:30])
    trainer._compute_gradients(*batch, 0)
    full_batch_gradient = network.head[1].weight.grad.clone()

    def raise_on_large_batch(module, inputs):
        if len(inputs[0]) > 8:
            raise torch.OutOfMemoryError

    network.register_forward_pre_hook(raise_on_large_batch)
    trainer.train_on_batch(*batch, 0, 0)
    assert trainer.micro_batch_count == 4
    torch.testing.assert_close(network.head[1].weight.grad, full_batch_gradient)


def test_device_and_memory_mapped_images_are_equal(monkeypatch):
    streaming_engine, _ = build_engine_and_fold()
    streamed_batch = streaming_engine.get_images(np.arange(9)).batch(torch.arange(9))
    monkeypatch.setattr(DeviceConfig, "image_memory_budget", 1 << 30)
    uploading_engine, _ = build_engine_and_fold()
    assert streaming_engine.get_renderer(streaming_engine.data).device_images is None
    assert uploading_engine.get_renderer(uploading_engine.data).device_images.shape == (240, 1, 28, 28)
    assert torch.equal(uploading_engine.get_images(np.arange(9)).batch(torch.arange(9)), streamed_batch)


def test_standardisation_uses_only_training_cases():
    engine, fold = build_engine_and_fold()
    training_images = engine.data.images[engine.split.folds[0].train] / 255
    assert fold.network.mean.item() == pytest.approx(training_images.mean(), abs=1e-5)
    assert fold.network.deviation.item() == pytest.approx(training_images.std(), abs=1e-5)


def test_rendering_applies_window_crop_and_flip():
    stored_images = np.random.default_rng(0).integers(-1500, 900, (2, 1, 56, 56)).astype(np.int16)
    images = Images(
        ImageRenderer(stored_images, [0.5, 0.5], (-1000, 400), 28, DeviceConfig(torch.device("cpu"))), torch.arange(2)
    )
    expected = ((stored_images[:, :, 14:42, 14:42] + 1000) / 1400).clip(0, 1)
    assert images.batch(torch.arange(2)).numpy() == pytest.approx(expected, abs=1e-4)
    mirrored = images.warped(torch.diag(torch.tensor([-1.0, 1, 1]))).batch(torch.arange(2))
    assert mirrored.numpy() == pytest.approx(expected[..., ::-1], abs=1e-4)


def test_warps_stay_within_the_allowed_augmentation():
    rng = np.random.default_rng(0)
    warps = draw_warps(Augmentation(degrees=5, scale=0.1), 500, rng)
    assert 1 / 1.1**2 - 1e-6 <= warps.det().min() <= warps.det().max() <= 1.1**2 + 1e-6
    assert 4.5 < torch.atan2(warps[:, 1, 0], warps[:, 0, 0]).rad2deg().abs().max() <= 5.001
    assert 0.4 < (draw_warps(Augmentation(flip_horizontal=True), 500, rng).det() < 0).float().mean() < 0.6


@pytest.mark.parametrize("width", [1, 2, 3, 4, 6])
@pytest.mark.parametrize(("kernel", "stride", "padding"), [(3, 1, 1), (3, 2, 1), (5, 1, 2), (7, 2, 3), (2, 2, 1)])
@pytest.mark.parametrize("groups", [1, 3])
def test_small_map_convolution_matches_conv2d(kernel, stride, padding, width, groups):
    layer = nn.Conv2d(3, 6, kernel, stride, padding, groups=groups).double()
    inputs = torch.randn(2, 3, width, width).double().requires_grad_()
    outputs_and_gradients = []
    for is_enabled in (False, True):
        use_small_map_convolutions(layer, is_enabled)
        assert isinstance(layer, SmallMapConv2d) == is_enabled
        outputs = layer(inputs)
        outputs_and_gradients.append([outputs, *torch.autograd.grad(outputs.square().sum(), [inputs, layer.weight])])
    torch.testing.assert_close(*outputs_and_gradients)


def test_kernel_taps_over_padding_get_no_gradient():
    layer = nn.Conv2d(288, 288, 5, 2, 2, groups=288).to(memory_format=torch.channels_last)
    use_small_map_convolutions(layer)
    for _ in range(10):
        inputs = torch.randn(25, 288, 1, 1).bfloat16().contiguous(memory_format=torch.channels_last)[1:]
        with torch.autocast("cpu", torch.bfloat16):
            (gradient,) = torch.autograd.grad(layer(inputs).float().square().sum(), layer.weight)
        assert gradient.count_nonzero() == gradient[:, :, 2, 2].count_nonzero() > 0


@torch.no_grad()
def test_prediction_mode_preserves_outputs_and_weights():
    engine, _ = build_engine_and_fold(model="resnet18", settings={"model.pretrained": False, "train.size": 64})
    network = engine.factory.build(0, skip_pretrained=True)
    inputs = torch.rand(3, 1, 64, 64)
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.weight.fill_(1)
    initial_state = {name: value.clone() for name, value in network.state_dict().items()}
    for half_dtype, tolerance in ((None, 1e-4), (torch.bfloat16, 0.03)):
        network.half_type = half_dtype
        expected_features = network.features(inputs)
        with network.predicting():
            assert (network.features(inputs) - expected_features).norm() < tolerance * expected_features.norm()
    torch.testing.assert_close(dict(network.state_dict()), initial_state, rtol=0, atol=0)


def test_training_and_sampling_stay_on_the_device():
    """Like CUDA tensors, meta tensors cannot be combined with CPU tensors. Reading their values raises too."""
    engine, _ = build_engine_and_fold("se-attention+dropweak")
    meta_hardware = DeviceConfig(torch.device("meta"))
    network = engine.factory.build(0, skip_pretrained=False).to("meta")
    network.half_type = None
    renderer = ImageRenderer(np.asarray(engine.data.images), [1.0] * 240, (0, 255), 28, meta_hardware)
    renderer.device_images = torch.empty(240, 1, 28, 28, dtype=torch.uint8, device="meta")
    batch = Images(renderer, torch.arange(8, device="meta")).batch(
        torch.arange(8), draw_warps(Augmentation(), 8, np.random.default_rng(0))
    )
    network.train()(batch).sum().backward()
    network.head[1].sampling = SamplingState(5, np.random.default_rng(0), 8)
    sampled_logits = network.eval()(batch)
    assert (sampled_logits.shape, sampled_logits.device.type) == ((40, 2), "meta")


def test_weight_averaging_survives_an_interruption(monkeypatch, tmp_path):
    monkeypatch.setattr("uqbench.training.trainer.CHECKPOINT_SECONDS", 0)
    settings = {"train.epochs": 6, "train.average": 0.5}
    epoch_weights = []
    uninterrupted_trainer = make_trainer(settings)
    uninterrupted_trainer.run(
        "test", lambda metrics: epoch_weights.append(copy.deepcopy(uninterrupted_trainer.network.state_dict()))
    )
    for name, value in uninterrupted_trainer.network.state_dict().items():
        if value.is_floating_point():
            torch.testing.assert_close(value, torch.stack([weights[name] for weights in epoch_weights[3:]]).mean(0))

    def interrupt(metrics):
        if metrics["epoch"] == 6:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        make_trainer(settings).run("test", interrupt, tmp_path / "checkpoint")
    resumed_trainer = make_trainer(settings)
    resumed_trainer.run("test", lambda metrics: None, tmp_path / "checkpoint")
    torch.testing.assert_close(
        resumed_trainer.network.state_dict(), uninterrupted_trainer.network.state_dict(), rtol=0, atol=0
    )


def test_rejects_averaging_with_early_stopping(toy):
    with pytest.raises(UqbenchError, match="both choose the final weights"):
        toy(settings={"train.average": 0.5, "train.patience": 2})


def test_resumed_fine_tuning_replays_finished_epochs(monkeypatch, tmp_path):
    monkeypatch.setattr("uqbench.training.trainer.CHECKPOINT_SECONDS", 0)
    _, fold = build_engine_and_fold()
    initial_network = fold.network
    run_epoch = Trainer.run_epoch
    started_epochs = []

    def fine_tune(interrupted_epoch=None):
        """Return the weights that `after_epoch` saw."""
        network = copy.deepcopy(initial_network)
        epoch_weights = []

        def record_and_run_epoch(trainer, epoch_index):
            started_epochs.append(epoch_index)
            if epoch_index == interrupted_epoch:
                raise KeyboardInterrupt
            return run_epoch(trainer, epoch_index)

        monkeypatch.setattr(Trainer, "run_epoch", record_and_run_epoch)
        fold.fine_tune(network, lambda: epoch_weights.append(copy.deepcopy(network.state_dict())), epochs=4)
        return epoch_weights

    expected_weights = fine_tune()
    with pytest.raises(KeyboardInterrupt):
        fine_tune(interrupted_epoch=2)
    torch.testing.assert_close(fine_tune(), expected_weights, rtol=0, atol=0)
    assert started_epochs == [0, 1, 2, 3, 0, 1, 2, 2, 3]
    assert not list(tmp_path.rglob("*.resume"))


@pytest.mark.parametrize("uq", ["se-attention+dropweak", "evidential"])
@pytest.mark.parametrize("labels", [torch.zeros(8, dtype=torch.long), torch.full((8, 2), 0.5)], ids=["hard", "soft"])
def test_gradient_computation_does_not_synchronise(uq, labels):
    engine, fold = build_engine_and_fold(uq)
    network = engine.factory.build(0, skip_pretrained=False).to("meta").train()
    network.half_type = None
    trainer = Trainer(
        network,
        fold.spec.data,
        engine.plan.train,
        DeviceConfig(torch.device("meta")),
        0,
        list(engine.composition.methods.values()),
    )
    trainer.objective.class_weights = trainer.objective.class_weights.to("meta")
    metrics = trainer._compute_gradients(torch.empty(8, 1, 28, 28, device="meta"), labels.to("meta"), 0.5)
    assert {metrics.device.type, *(parameter.grad.device.type for parameter in network.parameters())} == {"meta"}
