"""Monte Carlo passes, with the deterministic prefix run once."""

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from uqbench.nn.images import Images
from uqbench.nn.method import Fold, Sampler
from uqbench.nn.stochastic import MaskedWeights, SamplingState, Stochastic
from uqbench.task.prediction import Prediction
from uqbench.util.errors import UqbenchError

_MIN_HEAD_CHUNK_CASES = 32
_HEAD_CHUNK_SIZE = 1 << 12
"""The number of rows, passes times cases, that the head processes in one call."""


def sample_passes(fold: Fold, kind: type[Stochastic] | tuple[type[Stochastic], ...], passes: int) -> Sampler:
    """Return a sampler that runs Monte Carlo passes through the fold's network.

    fold: the fold whose network is sampled.
    kind: the class or classes of the layers to sample. All other layers stay deterministic.
    passes: the number of samples for each case.
    """
    layers = {path: layer for path, layer in fold.network.named_modules() if isinstance(layer, kind)}
    if not layers:
        layer_class = kind[0] if isinstance(kind, tuple) else kind
        raise UqbenchError(f"The model has no {layer_class.__name__} layer to sample, so all passes would be equal.")
    if any(isinstance(layer, MaskedWeights) for layer in layers.values()):
        return _make_sequential_sampler(fold, layers, passes)
    return _make_batched_sampler(fold, layers, passes)


def _make_batched_sampler(fold: Fold, layers: dict[str, Stochastic], pass_count: int) -> Sampler:
    """Return a sampler that computes all passes in one forward call. `layers` are the layers to sample, by path."""
    network = fold.network
    states = {layer: SamplingState(pass_count, fold.rng("passes", path)) for path, layer in layers.items()}
    is_head_only = all(path.startswith("head.") for path in layers)
    # A user's module may reuse the batch size of its input, so the number of rows must not change inside it.
    repeats_input = not is_head_only and getattr(network.body, "requires_default_layout", False)

    def run_passes(module: nn.Module, inputs: Tensor) -> Tensor:
        try:
            for layer, state in states.items():
                layer.sampling = state
                state.case_count = len(inputs)
                state.is_input_repeated = repeats_input
            logits: Tensor = module(torch.cat([inputs] * pass_count) if repeats_input else inputs)
        finally:
            for layer in states:
                layer.sampling = None
        return logits.unflatten(0, (pass_count, len(inputs)))

    def run_passes_with_fallback(module: nn.Module, inputs: Tensor) -> Tensor:
        nonlocal repeats_input
        try:
            return run_passes(module, inputs)
        except RuntimeError as error:
            if repeats_input or isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error):
                raise
        # A skip connection around a sampled layer has one row for each case, while the layer has one for each pass.
        repeats_input = True
        return run_passes(module, inputs)

    @torch.no_grad()
    def sample(images: Images) -> Prediction:
        if is_head_only:
            chunks = fold.features(images).split(max(_MIN_HEAD_CHUNK_CASES, _HEAD_CHUNK_SIZE // pass_count))
            logits = [run_passes_with_fallback(network.head, chunk) for chunk in chunks]
        else:
            with network.predicting():
                logits = [
                    run_passes_with_fallback(network, batch)[:, :case_count]
                    for batch, case_count in images.batches(copies=pass_count)
                ]
        return Prediction.from_logits(torch.cat(logits, dim=1))

    return sample


def _make_sequential_sampler(fold: Fold, layers: dict[str, Stochastic], pass_count: int) -> Sampler:
    """Return a sampler that runs the network once for each pass. `layers` are the layers to sample, by path."""
    network = fold.network

    @torch.no_grad()
    def run_pass(images: Images, pass_index: int) -> Tensor:
        try:
            for path, layer in layers.items():
                layer.sampling = SamplingState(1, fold.rng("passes", path, pass_index), is_input_repeated=True)
            with parametrize.cached(), network.predicting():
                return images.map(network)
        finally:
            for layer in layers.values():
                layer.sampling = None

    def sample(images: Images) -> Prediction:
        logits = [run_pass(images, pass_index) for pass_index in range(pass_count)]
        return Prediction.from_logits(torch.stack(logits))

    return sample
