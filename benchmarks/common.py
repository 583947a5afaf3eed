"""Helpers for the benchmarks: a trained network, its equivalent in plain torch, timing and table rows."""

import copy
import logging
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from uqbench.config.run_config import make_run_config
from uqbench.data import prepare
from uqbench.data.split import make_split
from uqbench.nn import Dropout, Network
from uqbench.nn.convolution import use_small_map_convolutions
from uqbench.pipeline.engine import Engine
from uqbench.pipeline.fold import RunFold
from uqbench.training.device import select_device

warnings.simplefilter("ignore")
logging.disable(logging.WARNING)
SETTINGS = {"train.size": 64, "train.epochs": 4, "split.folds": 1}
_TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory()


def train_fold(uq: str, model: str = "resnet18", **method_options: object) -> tuple[Engine, RunFold]:
    """Train `model` on the phantom dataset, and return the engine and its only fold."""
    method_settings = {f"uq.{name}": value for name, value in method_options.items()}
    plan = make_run_config(model, uq, "phantom", SETTINGS | method_settings)
    data, _ = prepare.load_dataset(plan, None, False)
    engine = Engine(plan, data, make_split(data, plan.split), select_device())
    return engine, make_unfitted_fold(engine)


def make_unfitted_fold(engine: Engine) -> RunFold:
    """Return a fold whose network is loaded, with no fitted method and no computed features."""
    fold = engine.make_fold(0, Path(tempfile.mkdtemp(dir=_TEMPORARY_DIRECTORY.name)))
    assert fold.network
    return fold


class PlainNetwork(nn.Module):
    """A copy of `network` in torch's standard layers. With `tuned` it is channels-last, with a half-precision body."""

    def __init__(self, network: Network, *, tuned: bool) -> None:
        super().__init__()
        self.body = copy.deepcopy(network.body)
        self.head = copy.deepcopy(network.head)
        self.mean = network.mean
        self.deviation = network.deviation
        self.autocast_dtype = network.half_type if tuned else None
        self.memory_format = torch.channels_last if tuned else torch.contiguous_format
        use_small_map_convolutions(self, False)
        for path, layer in list(self.named_modules()):
            if isinstance(layer, Dropout):
                dropout_class = nn.Dropout if layer.axis is None else nn.Dropout2d
                self.set_submodule(path, dropout_class(layer.rate))
        self.to(memory_format=self.memory_format).eval()

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.extract_features(images))

    def extract_features(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, self.autocast_dtype, enabled=self.autocast_dtype is not None):
            normalised = (images - self.mean) / self.deviation
            features = self.body(normalised.contiguous(memory_format=self.memory_format))
        return features.float()


def time_call[T](function: Callable[[], T], repeat_count: int = 1) -> tuple[float, T]:
    """Return the shortest duration of `function` in seconds, and its last return value.

    `function` must copy its result to the CPU, so that the duration includes asynchronous GPU work.
    """
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        return_value = function()
        durations.append(time.perf_counter() - start_time)
    return min(durations), return_value


def print_comparison(
    workload: str, peer_name: str, uqbench_value: float, peer_value: float, agreement: str = "", unit: str = "s"
) -> None:
    """Print a Markdown table row with both values and uqbench's speed-up. A `unit` other than "s" denotes a rate."""
    speedup = peer_value / uqbench_value if unit == "s" else uqbench_value / peer_value
    values = f"{uqbench_value:.3g} {unit} | {peer_value:.3g} {unit}"
    print(f"| {workload} | {peer_name} | {values} | {speedup:.3g}x | {agreement} |", flush=True)


def format_mean_difference(first: Any, second: Any) -> str:
    """Format the mean absolute difference of two arrays or tensors."""
    return f"mean gap {float(abs(torch.as_tensor(first) - torch.as_tensor(second)).mean()):.4f}"
