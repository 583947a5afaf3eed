"""Time 50 Monte Carlo passes over 64 px images, with dropout in the head or throughout the body."""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np
import torch
from baal.bayesian import dropout as baal_dropout
from baal.bayesian.caching_utils import MCCachingModule
from baal.modelwrapper import ModelWrapper, TrainingArgs
from common import PlainNetwork, format_mean_difference, print_comparison, time_call, train_fold
from lightning_uq_box.uq_methods import MCDropoutClassification
from torch import Tensor, nn
from torch_uncertainty.methods import mc_dropout

from uqbench.nn import Method, Network, Sampler
from uqbench.pipeline.fold import RunFold

PASS_COUNT = 50
IMAGE_COUNT = 128
PeerPredictor = Callable[[Tensor], Tensor]
"""Maps a batch of images to the mean probabilities over the passes."""


def make_torch_uncertainty_predictor(network: Network, *, tuned: bool) -> PeerPredictor:
    model = mc_dropout(PlainNetwork(network, tuned=tuned), PASS_COUNT, on_batch=not tuned).eval()
    return lambda images: model(images).softmax(1).unflatten(0, (PASS_COUNT, -1)).mean(0)


def make_baal_predictor(network: Network, *, tuned: bool) -> PeerPredictor:
    model = MCCachingModule(baal_dropout.patch_module(PlainNetwork(network, tuned=tuned))).eval()
    wrapper = ModelWrapper(model, TrainingArgs(replicate_in_memory=False, use_cuda=False))
    return lambda images: wrapper.predict_on_batch(images, PASS_COUNT).softmax(1).mean(2)


def make_uq_box_predictor(network: Network, *, tuned: bool) -> PeerPredictor:
    model = PlainNetwork(network, tuned=tuned)
    layer_names = [name for name, layer in model.named_modules() if isinstance(layer, nn.Dropout)]
    method = MCDropoutClassification(model, PASS_COUNT, nn.CrossEntropyLoss(), dropout_layer_names=layer_names)
    return lambda images: method.predict_step(images)["pred"]


def iterate_peers(network: Network, dropout_location: str) -> Iterator[tuple[str, PeerPredictor]]:
    """Yield the name and predictor of each peer that supports `dropout_location`, which is "head" or "body"."""
    factories = {"torch-uncertainty": make_torch_uncertainty_predictor, "baal with its cache": make_baal_predictor}
    if dropout_location == "head":
        factories["lightning-uq-box"] = make_uq_box_predictor
    for name, make_predictor in factories.items():
        for tuned in (False, True):
            yield f"{name}, {'tuned' if tuned else 'as documented'}", make_predictor(network, tuned=tuned)


@torch.no_grad()
def compare_with_one_pass(model: str, uq: str) -> None:
    engine, fold = train_fold(uq, model, passes=PASS_COUNT)
    rows = np.arange(512)

    def time_sampler(make_sampler: Callable[[RunFold], Sampler]) -> float:
        return time_call(lambda: make_sampler(fold)(engine.get_images(rows)))[0]

    durations = [[time_sampler(engine.composition.fit_sampler), time_sampler(Method(None).sampler)] for _ in range(7)]
    seconds, one_pass_seconds = np.min(durations, axis=0)
    cost = f"costs {seconds / one_pass_seconds:.2f} passes"
    print_comparison(f"50 passes, {model} with {uq}", "one plain pass of ours", seconds, one_pass_seconds, cost)


def time_peer(predict: PeerPredictor, images: Tensor) -> tuple[float, Tensor]:
    """Return the seconds and the probabilities of `predict` on `images`, after a warm-up call."""
    predict(images[:2])
    return time_call(lambda: torch.cat([predict(batch) for batch in images.split(64)]).cpu())


@torch.no_grad()
def compare_with_peers(dropout_location: str) -> None:
    engine, fold = train_fold("mc-dropout", passes=PASS_COUNT, where=dropout_location)
    rows = np.arange(IMAGE_COUNT)
    seconds, probabilities = time_call(
        lambda: engine.composition.fit_sampler(fold)(engine.get_images(rows)).probabilities, 3
    )
    reseeded = engine.composition.fit_sampler(dataclasses.replace(fold, index=1))(engine.get_images(rows))
    sampling_noise = format_mean_difference(probabilities, reseeded.probabilities).split()[-1]
    images = engine.get_images(rows).batch(torch.arange(IMAGE_COUNT))
    for peer_name, predict in iterate_peers(fold.network, dropout_location):
        peer_seconds, peer_probabilities = time_peer(predict, images)
        difference = format_mean_difference(probabilities, peer_probabilities)
        agreement = f"{difference}; ours with other draws: {sampling_noise}"
        print_comparison(f"50 passes, dropout in the {dropout_location}", peer_name, seconds, peer_seconds, agreement)


if __name__ == "__main__":
    compare_with_one_pass("resnet18", "mc-dropout")
    compare_with_one_pass("baresnet", "dropweak")
    compare_with_peers("head")
    compare_with_peers("body")
