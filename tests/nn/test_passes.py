"""Monte Carlo passes, and the layers that they sample."""

import collections
import contextlib
import copy
import functools

import numpy as np
import pytest
import torch
from scipy import stats
from support import build_engine_and_fold
from torch import nn

import uqbench
from uqbench.nn import Dropout, MaskedLinear, Task, keep_masks, mask_dense_layers, sample_passes
from uqbench.nn.stochastic import SamplingState
from uqbench_plugins.baresnet import BaresnetOptions, DropWeakOptions
from uqbench_plugins.baresnet.dropweak import DropWeak, DropWeakLinear, DropWeakWeights, compute_magnitude_ranks
from uqbench_plugins.baresnet.model import build_network


@torch.no_grad()
def run_passes(layer, inputs, pass_count):
    """Return the sampled outputs of `layer`, `[passes, cases, ...]`."""
    layer.eval().sampling = SamplingState(pass_count, np.random.default_rng(0), len(inputs))
    return layer(inputs).unflatten(0, (pass_count, len(inputs)))


@contextlib.contextmanager
def register_hooks(layers, hook):
    with contextlib.ExitStack() as handles:
        for layer in layers:
            handles.enter_context(layer.register_forward_hook(hook))
        yield


@pytest.fixture
def linear():
    torch.manual_seed(0)
    return nn.Linear(20, 10)


def test_masks_match_keep_probability():
    keep_probabilities = torch.tensor([0.05, 0.5, 0.9, 1.0])
    keep_rates = keep_masks(keep_probabilities, 400_000, np.random.default_rng(0)).float().mean(0)
    assert keep_rates.tolist() == pytest.approx(keep_probabilities.tolist(), abs=0.002)
    assert keep_rates[-1] == 1


def test_magnitude_ranks_match_sorting():
    weights = torch.randn(256, 512)
    expected = (stats.rankdata(weights.abs().flatten(), "min") - 1) / weights.numel()
    assert np.abs(compute_magnitude_ranks(weights).flatten().numpy() - expected).max() < 5e-4


def test_dropweak_drops_by_rank_without_bias(linear):
    layer = DropWeakLinear(linear, DropWeakOptions(unit_rate=0))
    rank = torch.from_numpy(stats.rankdata(linear.weight.detach().abs().flatten()) - 1).view(10, 20).float() / 200
    sampled_weights = layer.draw(torch.zeros(20), 20_000, np.random.default_rng(0)).detach()
    expected = torch.where(rank < 0.1, 1, 0.6 * (1 - rank))
    torch.testing.assert_close((sampled_weights == 0).float().mean(0), expected, atol=0.02, rtol=0)
    torch.testing.assert_close(sampled_weights.mean(0), linear.weight * (rank >= 0.1), atol=0.005, rtol=0)


def test_zeroed_weight_receives_gradient(linear):
    DropWeakLinear(linear, DropWeakOptions(weak=0.5)).eval()(torch.ones(1, 20)).sum().backward()
    assert (linear.weight.grad == 1).all()


def test_dropweak_reduces_to_dropout(linear):
    inputs = torch.randn(4, 20)
    layer = DropWeakLinear(linear, DropWeakOptions(rate=0, weak=0, unit_rate=0.4))
    torch.testing.assert_close(run_passes(layer, inputs, 30), linear(run_passes(Dropout(0.4), inputs, 30)))


def test_dropweak_reduces_to_dropconnect(linear):
    inputs = torch.randn(4, 20)
    layer = DropWeakLinear(linear, DropWeakOptions(graded=False, weak=0, unit_rate=0))
    torch.testing.assert_close(run_passes(layer, inputs, 30), run_passes(MaskedLinear(linear, 0.3), inputs, 30))
    expected_variance = inputs.square() @ linear.weight.square().T * 0.3 / 0.7
    torch.testing.assert_close(run_passes(layer, inputs, 20_000).var(0), expected_variance, rtol=0.06, atol=0)


@torch.no_grad()
def test_dropconnect_at_rate_0_changes_nothing():
    _, fold = build_engine_and_fold()
    network = copy.deepcopy(fold.network)
    mask_dense_layers(network, lambda linear: MaskedLinear(linear, 0).eval())
    assert torch.equal(fold.stop.images.map(network), fold.stop.images.map(fold.network))


@pytest.mark.parametrize("where", ["head", "body"])
@torch.no_grad()
def test_batched_passes_match_loop_and_share_prefix(where):
    _, fold = build_engine_and_fold("mc-dropout", {"uq.where": where})
    network = fold.network
    images = fold.stop.images
    initial_state = copy.deepcopy(network.state_dict())
    first_convolution = next(layer for layer in network.modules() if isinstance(layer, nn.Conv2d))
    dropouts = [layer for layer in network.modules() if isinstance(layer, Dropout)]
    batch_sizes = []
    noise_by_layer = {}

    def record_batch_size(layer, inputs, output):
        batch_sizes.append(len(output))

    def record_noise(layer, inputs, output):
        noise_by_layer[layer] = layer.sampling.noise

    def apply_noise(pass_index, layer, inputs, output):
        return output * noise_by_layer[layer][pass_index]

    with register_hooks([first_convolution], record_batch_size), register_hooks(dropouts, record_noise):
        prediction = sample_passes(fold, Dropout, 7)(images)
    assert batch_sizes == [64]
    assert all(torch.equal(tensor, initial_state[key]) for key, tensor in network.state_dict().items())
    for pass_index in range(7):
        with register_hooks(dropouts, functools.partial(apply_noise, pass_index)):
            expected = images.map(network).softmax(1).numpy()
        assert prediction.samples[pass_index] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("where", "dense_count", "convolution_count"), [("model", 1, 0), ("head", 2, 0), ("body", 2, 10)]
)
def test_dropweak_masks_selected_layers(where, dense_count, convolution_count):
    """Two trained stages of a ResNet-18 have five convolutions each. The frozen stem and first stage are not masked."""
    task = Task(channels=1, classes=2, size=32)
    network = build_network(BaresnetOptions(pretrained=False, dropped_stages=1), task)
    for frozen in (network.body.backbone.conv1, network.body.backbone.layer1):
        frozen.requires_grad_(False)
    DropWeak(DropWeakOptions(where=where)).adapt(network)
    layer_counts = collections.Counter(map(type, network.modules()))
    assert (layer_counts[DropWeakLinear], layer_counts[DropWeakWeights]) == (dense_count, convolution_count)


def test_dropweak_drops_convolution_weights_by_rank(linear):
    masked = DropWeakWeights(DropWeakOptions(body_rate=0.3))
    kernel = linear.weight.detach().view(10, 5, 2, 2)
    rng = np.random.default_rng(0)
    sampled_weights = []
    for _ in range(3000):
        masked.sampling = SamplingState(1, rng)
        sampled_weights.append(masked(kernel))
    masked.sampling = None
    rank = torch.from_numpy(stats.rankdata(kernel.abs().flatten()) - 1).view_as(kernel).float() / 200
    for draws in (torch.stack(sampled_weights), torch.stack([masked(kernel) for _ in range(3000)])):
        expected = torch.where(rank < 0.1, 1, 0.6 * (1 - rank))
        torch.testing.assert_close((draws == 0).float().mean(0), expected, atol=0.04, rtol=0)
        torch.testing.assert_close(draws.mean(0), kernel * (rank >= 0.1), atol=0.012, rtol=0)
    assert torch.equal(masked.eval()(kernel), kernel * (rank >= 0.1))


def test_body_passes_do_not_depend_on_batch():
    _, fold = build_engine_and_fold("dropweak", {"uq.where": "body", "uq.rate": 0, "uq.unit_rate": 0})
    images = fold.stop.images
    deterministic_logits = images.map(fold.network)
    sample = sample_passes(fold, (DropWeakLinear, DropWeakWeights), 4)
    all_samples = sample(images).samples
    assert all_samples.std(0).min() > 0
    assert sample(images.take([3, 1])).samples == pytest.approx(all_samples[:, [3, 1]], abs=1e-6)
    assert torch.equal(images.map(fold.network), deterministic_logits)


def test_rejects_model_without_dropout_before_training(toy):
    with pytest.raises(uqbench.UqbenchError, match="needs a model with dropout"):
        toy("mc-dropout", settings={"model.dropout": 0})
    assert uqbench.cache_info()["kinds"]["networks"]["entries"] == 0


def test_rejects_equal_samples(toy):
    with pytest.raises(uqbench.UqbenchError, match="All 25 samples of dropweak are equal"):
        toy("dropweak", settings={"uq.rate": 0, "uq.unit_rate": 0})
