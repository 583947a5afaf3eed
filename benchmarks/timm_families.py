"""Check one model of each timm family: it builds, uses every pixel, and accepts or clearly rejects a body method.

python benchmarks/timm_families.py [FAMILY ...]
"""

import sys

import timm
import torch

import uqbench
from uqbench.config.run_config import make_run_config
from uqbench.data import Traits
from uqbench.pipeline.evaluator import Evaluator
from uqbench.training.device import select_device
from uqbench.training.factory import NetworkFactory

IMAGE_SIZE = 64
_SIZE_MARKERS = (
    "atto", "femto", "pico", "nano", "xxs", "micro", "tiny", "_ti", "xs", "mini", "small", "b0", "s0", "18", "_t", "_s",
)  # fmt: skip
"""Substrings of the names of small models, in order of preference."""


def find_small_model(family: str) -> str:
    def get_size_rank(name: str) -> int:
        return next((rank for rank, marker in enumerate(_SIZE_MARKERS) if marker in name), len(_SIZE_MARKERS))

    return min(timm.list_models(module=family), key=get_size_rank)


def make_network_factory(model_name: str, uq: str) -> NetworkFactory:
    plan = make_run_config(f"timm:{model_name}", uq, "phantom", {"model.pretrained": False})
    return Evaluator(plan, Traits(classes=("a", "b"), size=IMAGE_SIZE), 1, select_device("cpu")).factory


def check_model(model_name: str) -> str:
    """Return "takes" if the timm model accepts se-attention, or else "refuses: " and the error. Other faults raise."""
    try:
        factory = make_network_factory(model_name, "se-attention")
        factory.check_compatibility()
        network = factory.build(0, skip_pretrained=True)
        outcome = "takes"
    except uqbench.UqbenchError as error:
        network = make_network_factory(model_name, "softmax").build(0, skip_pretrained=True)
        outcome = f"refuses: {error}"
    images = torch.rand(3, 1, IMAGE_SIZE, IMAGE_SIZE, requires_grad=True)
    network.train()(images).square().sum().backward()
    assert images.grad.isfinite().all(), "the input gradient is not finite"
    nonzero_gradient_mask = images.grad.ne(0).any(0)[0]
    assert nonzero_gradient_mask.any(0).all(), "an image column has no gradient"
    assert nonzero_gradient_mask.any(1).all(), "an image row has no gradient"
    if outcome == "takes":
        gate_gradients = [parameter.grad for path, parameter in network.named_parameters() if ".1.gate.2." in path]
        assert all(gradient is not None for gradient in gate_gradients), "an inserted layer has no gradient"
    return outcome


def main(families: list[str]) -> None:
    failure_count = 0
    for family in families or timm.list_modules():
        model_name = find_small_model(family)
        try:
            print(f"{model_name}: {check_model(model_name)}", flush=True)
        except Exception as error:
            print(f"{model_name}: FAILED {type(error).__name__}: {str(error)[:200]}", flush=True)
            failure_count += 1
    sys.exit(bool(failure_count))


if __name__ == "__main__":
    main(sys.argv[1:])
