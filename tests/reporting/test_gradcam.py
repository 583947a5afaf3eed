import numpy as np
import pytest
import torch
from support import build_engine_and_fold
from torch import nn

from uqbench.nn import Dropout, Network, Stage, Task
from uqbench.reporting.gradcam import compute_gradcam
from uqbench.training.device import DeviceConfig
from uqbench.training.image_renderer import ImageRenderer


def test_gradcam_highlights_the_decisive_region():
    convolution = nn.Conv2d(1, 2, 4, stride=4, bias=False)
    convolution.weight.data.fill_(1)
    classifier = nn.Linear(2, 2, bias=False)
    classifier.weight.data.copy_(torch.tensor([[0.0, 0], [1, 1]]))
    body = nn.Sequential(nn.Sequential(convolution, nn.ReLU(inplace=True)), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    network = Network(Task(1, 2, 32), body, nn.Sequential(Dropout(0.5), classifier), [Stage("0", 2)]).eval()
    pixels = np.zeros((1, 1, 32, 32), np.uint8)
    pixels[..., 4:8, 20:24] = 255
    images = ImageRenderer(pixels, [1.0], (0, 255), 32, DeviceConfig(torch.device("cpu"))).get_images()
    _, mean, deviation, guided = compute_gradcam([network], images, np.array([1]))
    assert mean[0, 5:7, 21:23].min() == pytest.approx(1)
    assert mean[0, 16:].max() == 0
    assert deviation[0, 6, 22] > 0.1
    assert guided[0].sum() == pytest.approx(guided[0, 4:8, 20:24].sum())


@pytest.mark.parametrize("model", ["timm:test_vit", "mobilenetv3", "petct-net"])
def test_gradcam_supports_other_backbones(model):
    engine, _ = build_engine_and_fold("softmax", {"model.pretrained": False, "train.size": 64}, model)
    network = engine.factory.build(0, skip_pretrained=True)
    _, *heatmaps = compute_gradcam([network], engine.get_images(np.arange(2)), np.array([0, 1]))
    assert [heatmap.shape for heatmap in heatmaps] == [(2, 64, 64)] * 3
    assert np.isfinite(heatmaps).all()
