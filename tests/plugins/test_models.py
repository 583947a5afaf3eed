"""The bundled models, their pretrained weights and quantisation, and the MedMNIST datasets."""

import dataclasses
import hashlib

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from scipy import special, stats
from support import SHARED_DATA_DIRECTORY, build_engine_and_fold, requires_real_data, serve_on_loopback

import uqbench
from uqbench.config.run_config import make_run_config
from uqbench.nn import Task
from uqbench_plugins.baresnet.model import NaiveBayes
from uqbench_plugins.datasets.medmnist_sets import SETS
from uqbench_plugins.densenet.attention import add_attention
from uqbench_plugins.petct.equalise import equalise_channel_scales


def build_network(model, task=None, settings=None):
    return make_run_config(model, "softmax", "phantom", settings).model.make(task or Task(1, 2, 32)).eval()


def save_random_weights(architecture, path):
    """Save the state of a randomly initialised timm model to `path`, and return it."""
    state = timm.create_model(architecture).state_dict()
    safetensors.torch.save_file(state, path)
    return state


def test_ecg_cnn_has_published_parameter_count():
    network = build_network("ecg-cnn", Task(1, 5, 70))
    assert sum(parameter.numel() for parameter in network.parameters()) == 488_229


@torch.no_grad()
def test_naive_bayes_is_scaled_gaussian_posterior():
    layer = NaiveBayes(9, 3)
    inputs = torch.randn(5, 9)
    layer.log_variance.normal_()
    layer.log_prior.normal_()
    log_likelihoods = stats.norm.logpdf(inputs[:, None], layer.mean, (layer.log_variance / 2).exp()).sum(2)
    expected = special.softmax(layer.log_prior.numpy() + log_likelihoods / 3, axis=1)
    assert layer(inputs).softmax(1).numpy() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("model", ["resnet18", "mobilenetv3", "shufflenet", "timm:test_vit", "timm:test_convnext"])
def test_attention_is_initially_the_identity(model):
    network = build_network(model, settings={"model.pretrained": False})
    images = torch.rand(2, 1, 32, 32)
    expected = network(images)
    tensor_count = len(list(network.parameters()))
    add_attention(network, 16)
    assert network.stages
    assert len(list(network.parameters())) == tensor_count + 4 * len(network.stages)
    torch.testing.assert_close(network(images), expected)


def test_local_weights_are_loaded_hashed_and_validated(tmp_path):
    state = save_random_weights("resnet18", tmp_path / "w.safetensors")
    settings = {"model.weights": tmp_path / "w.safetensors"}
    stem_weight = build_network("baresnet", settings=settings).body.backbone.conv1.weight
    torch.testing.assert_close(stem_weight, state["conv1.weight"].sum(1, keepdim=True))
    assert (
        make_run_config("baresnet", "softmax", "phantom", settings)
        .get_public_settings()["model.weights"]
        .startswith("sha256:")
    )
    with pytest.raises(uqbench.UqbenchError, match=r"w\.safetensors does not hold weights for squeezenet"):
        build_network("squeezenet", settings=settings)


def test_torchvision_model_loads_local_pth_file(tmp_path):
    state = torchvision.models.squeezenet1_1().state_dict()
    torch.save(state, tmp_path / "w.pth")
    network = build_network("squeezenet", Task(3, 2, 32), {"model.weights": tmp_path / "w.pth"})
    assert torch.equal(next(network.parameters()), state["features.0.weight"])


def test_failed_weight_download_names_both_remedies(monkeypatch):
    def raise_connection_error(*arguments):
        raise ConnectionError("no network")

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *arguments: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", raise_connection_error)
    with pytest.raises(uqbench.UqbenchError, match=r"(?s)no network.*model\.weights=FILE.*model\.pretrained=false"):
        build_network("resnet18")


def test_misspelt_timm_name_gets_suggestion():
    with pytest.raises(uqbench.UqbenchError, match="Did you mean 'convnext_atto'"):
        build_network("timm:convnext_ato")


def test_att_densenet_keeps_weights_and_replaces_layers(tmp_path):
    state = save_random_weights("densenet121", tmp_path / "w.safetensors")
    network = build_network("att-densenet", Task(3, 2, 32), {"model.weights": tmp_path / "w.safetensors"})
    backbone = network.body.backbone
    assert torch.equal(backbone.transition2.conv.weight, state["features.transition2.conv.weight"])
    assert isinstance(backbone.transition3.pool, torch.nn.MaxPool2d)
    assert sum(isinstance(layer, torch.nn.PReLU) for layer in backbone.modules()) == 121


def test_att_densenet_paper_recipe_has_32_filters():
    network = make_run_config("att-densenet", "softmax", "phantom", recipe="paper").model.make(Task(3, 2, 32))
    assert network.body.backbone.conv0.out_channels == 32


def test_petct_net_freezes_extractor_and_trains_decoder(tmp_path):
    save_random_weights("densenet121", tmp_path / "w.safetensors")
    settings = {"model.weights": tmp_path / "w.safetensors", "model.pretrained": False}
    network = build_network("petct-net", settings=settings)
    extractor = network.body.extractor
    initial_state = {name: tensor.clone() for name, tensor in extractor.state_dict().items()}
    logits, penalty = network.train().logits_and_penalty(torch.rand(4, 1, 32, 32))
    (logits.sum() + penalty).backward()
    assert all(torch.equal(tensor, initial_state[name]) for name, tensor in extractor.state_dict().items())
    assert all(parameter.grad is None for parameter in extractor.parameters())
    assert network.decoder[-1].weight.grad.abs().sum() > 0


@pytest.mark.parametrize(("dropped_stages", "shape"), [(0, (1024, 2, 2)), (1, (1024, 4, 4)), (2, (512, 8, 8))])
def test_petct_net_drops_extractor_stages(dropped_stages, shape):
    network = build_network("petct-net", settings={"model.dropped_stages": dropped_stages, "model.pretrained": False})
    assert network.body.extractor(torch.rand(2, 1, 64, 64)).shape[1:] == shape
    _, penalty = network.logits_and_penalty(torch.rand(2, 1, 64, 64))
    assert penalty > 0


@torch.no_grad()
def test_equalisation_preserves_densenet_output():
    backbone = timm.create_model("densenet121").features
    images = torch.randn(4, 3, 64, 64)
    backbone.train()(images)
    expected = backbone.eval()(images)
    equalise_channel_scales(backbone)
    torch.testing.assert_close(backbone(images), expected, atol=1e-3, rtol=1e-3)
    assert backbone.transition1.norm.running_var == pytest.approx(1, abs=1e-4)


@pytest.mark.slow
def test_int8_body_is_scored_unless_it_is_sampled(toy):
    _, fold = build_engine_and_fold(settings={"train.quantise": True})
    assert [buffer.dtype for buffer in fold.network.body.buffers() if buffer.ndim == 4] == [torch.int8] * 2
    assert fold.network.head[1].weight.dtype == torch.float32
    int8_probabilities = fold.stop.images.map(fold.network).softmax(1)
    float_probabilities = fold.stop.images.map(fold.float_network).softmax(1)
    assert 0 < (int8_probabilities - float_probabilities).abs().mean() < 0.1
    record = toy(settings={"train.quantise": True}).record
    assert {"int8_bytes", "float_bytes", "int8_ms", "float_ms"} <= set(record["int8"])
    for uq, settings in (("swag", {}), ("mc-dropout", {"uq.where": "body"})):
        record = toy(uq, settings={"train.quantise": True, **settings}).record
        assert "int8" not in record
        assert "the float network is scored" in record["notes"][0]


@requires_real_data
@pytest.mark.parametrize(
    ("name", "class_counts", "positive", "channel_count"),
    [
        ("breastmnist", [210, 570], "malignant", 1),
        ("pneumoniamnist", [1583, 4273], "pneumonia", 1),
        ("retinamnist", [714, 186, 326, 282, 92], None, 3),
    ],
)
def test_medmnist_has_expected_classes_and_shape(name, class_counts, positive, channel_count):
    summary = uqbench.prepare(name, data_root=SHARED_DATA_DIRECTORY / "medmnist")
    assert list(summary["classes"].values()) == class_counts
    assert summary["positive"] == positive
    assert summary["shape"] == [channel_count, 28, 28]
    assert summary["ordered"] == (name == "retinamnist")


def test_medmnist_download_verifies_md5(tmp_path, monkeypatch):
    arrays = {}
    for split_name in ("train", "val", "test"):
        arrays[f"{split_name}_images"] = np.zeros((2, 28, 28), np.uint8)
        arrays[f"{split_name}_labels"] = [[0], [1]]
    np.savez(tmp_path / "f.npz", **arrays)
    content = (tmp_path / "f.npz").read_bytes()
    with serve_on_loopback(lambda path, query: content if path == "/breastmnist.npz" else None) as server:
        with pytest.raises(uqbench.UqbenchError, match="MD5"):
            uqbench.prepare("breastmnist", download=True, settings={"data.url": server.url})
        metadata = dataclasses.replace(SETS["breastmnist"], md5=(hashlib.md5(content).hexdigest(),) * 4)
        monkeypatch.setitem(SETS, "breastmnist", metadata)
        assert uqbench.prepare("breastmnist", download=True, settings={"data.url": server.url})["n_cases"] == 6
