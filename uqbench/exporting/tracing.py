"""Records the tensor operations of a fitted predictor, by running its own renderer, samplers and calibrators.

Nothing here restates a method. While they run, a sampler's `Prediction` is replaced by a `TensorPrediction`.
"""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx

from uqbench.exporting.tensor_prediction import TensorPrediction
from uqbench.nn.array_functions import get_array_functions
from uqbench.nn.convolution import use_small_map_convolutions
from uqbench.nn.frozen import FrozenBackbone
from uqbench.nn.images import Images
from uqbench.nn.method import Method, Sampler
from uqbench.nn.network import Network
from uqbench.pipeline.calibration import FittedChain
from uqbench.pipeline.composition import Composition
from uqbench.pipeline.fold import RunFold
from uqbench.pipeline.predictor import Predictor
from uqbench.task.prediction import Prediction
from uqbench.training import features
from uqbench.training.image_renderer import ImageRenderer

Outputs = dict[str, Any]
"""The outputs of an exported model by name: tensors, or NumPy arrays."""
_HALF_OCTAVE_COUNTS = range(-4, 17)
"""A view of `2 ** (-count / 2)` is supported for each count, so from 1/256 to 4."""


@dataclass(frozen=True)
class DecisionStage:
    """What follows the sampler.

    chains: the fitted steps of the run, after those of its parent if it has one.
    uncertainty: the name of the headline score.
    threshold: the referral threshold on that score, or that of each finding. It is NaN if there is none.
    """

    chains: Sequence[FittedChain]
    uncertainty: str
    threshold: np.ndarray

    def collect_outputs(self, prediction: Any) -> Outputs:
        """Return the outputs for a finished `prediction`, of either arrays or tensors."""
        uncertainty = prediction.score(self.uncertainty)
        referred_mask = prediction.referred
        if referred_mask is None and not np.isnan(self.threshold).any():
            referred_mask = get_array_functions(uncertainty).greater(uncertainty, self.threshold)
        outputs = {
            "probabilities": prediction.probabilities[..., 1] if prediction.findings else prediction.probabilities,
            "predicted": prediction.predicted,
            "uncertainty": uncertainty,
            "refer": referred_mask,
            "sets": prediction.sets,
        }
        return {name: values for name, values in outputs.items() if values is not None}

    def compute_outputs(self, prediction: TensorPrediction) -> Outputs:
        """Apply the chains to the sampler's `prediction`, and return the outputs."""
        for index, chain in enumerate(self.chains):
            received = prediction.clear_decisions() if index else prediction
            prediction = chain(received).replace(features=received.features)
        return self.collect_outputs(prediction)


@contextlib.contextmanager
def _substitute_tensor_predictions() -> Iterator[None]:
    """Make the constructors of `Prediction` return a `TensorPrediction`, and disable kernels that ONNX lacks."""
    with contextlib.ExitStack() as exit_stack:
        for name in ("from_logits", "pooled", "of_findings"):
            exit_stack.callback(setattr, Prediction, name, vars(Prediction)[name])
            setattr(Prediction, name, getattr(TensorPrediction, name))
        exit_stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        exit_stack.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        yield


class _InlinedBackbone(nn.Module):
    """A `FrozenBackbone` with its own copy of the encoder."""

    def __init__(self, backbone: FrozenBackbone) -> None:
        super().__init__()
        self.backbone = backbone
        self.encoder = copy.deepcopy(backbone.load_encoder_network()).cpu()
        self.encoder.half_type = None

    def forward(self, images: Tensor) -> Tensor:
        return self.backbone.standardise(self.encoder.features(images.expand(-1, self.encoder.task.channels, -1, -1)))


class _TracedFold(RunFold):
    """A stored fold whose features are never read from the disk cache."""

    @property
    def network(self) -> Network:
        network = self.float_network
        if isinstance(network.body, FrozenBackbone):
            network.body = _InlinedBackbone(network.body)
        use_small_map_convolutions(network, enabled=False)
        return network

    def stage_features(self, images: Images) -> list[Tensor]:
        features_by_images = self._cache.features_by_images
        if images not in features_by_images:
            features_by_images[images] = features.compute_stage_features(self.network, images)
        return list(features_by_images[images])


class _TracedComposition(Composition):
    """A composition whose samplers' predictions are not validated, since validation reads their values."""

    def _fit_validated_sampler(self, method_name: str, fit: Callable[[RunFold], Sampler], fold: RunFold) -> Sampler:
        sampler: Any = fit(dataclasses.replace(fold, method_name=method_name))
        finding_count = len(fold.traits.classes) if fold.traits.findings else 0
        return lambda images: sampler(images).split_findings(finding_count)


@contextlib.contextmanager
def _substitute_default_sampler() -> Iterator[None]:
    """Make `Method.sampler` keep its logits as a tensor."""
    original = Method.sampler
    Method.sampler = lambda self, fold: lambda images: Prediction.from_logits(fold.network.head(fold.features(images)))  # type: ignore[method-assign]
    try:
        yield
    finally:
        Method.sampler = original  # type: ignore[method-assign]


def _pool_volumes_by_matrices(volumes: Tensor, shape: Sequence[int]) -> Tensor:
    """Return `adaptive_avg_pool3d(volumes, shape)`, which ONNX lacks, as a matrix product for each axis."""
    for new_length in shape:
        length = volumes.shape[-3]
        indices = np.arange(new_length)
        positions = np.arange(length)[:, None]
        mask = (positions >= indices * length // new_length) & (positions * new_length < (indices + 1) * length)
        volumes = volumes.movedim(-3, -1) @ torch.from_numpy(mask / mask.sum(0)).to(volumes.dtype)
    return volumes.contiguous()


def _copy_sign(values: Tensor, signs: Tensor) -> Tensor:
    return torch.where(signs < 0, -values.abs(), values.abs())


_DECOMPOSITIONS: dict[Any, Callable[..., Tensor]] = {
    torch.ops.aten._adaptive_avg_pool3d.default: _pool_volumes_by_matrices,
    torch.ops.aten.copysign.Tensor: _copy_sign,
}
"""Replacements of the operators that the exporter cannot translate."""


class _TracedRenderer:
    """Feeds one stored image to a copy of `renderer`, which was created for one case."""

    def __init__(self, renderer: ImageRenderer) -> None:
        self._renderer = renderer
        self._matrices: dict[tuple[int, int], Tensor] = {}

    def _get_downscale_matrix(self, length: int, new_length: int, axis_count: int) -> Tensor:
        """Return the renderer's downscale along one axis, as a matrix `[length, new_length]`."""
        if (length, new_length) not in self._matrices:
            unit_axes = [1] * (axis_count - 2)
            identity = torch.eye(length).view(1, 1, length, length, *unit_axes)
            matrix = self._renderer._downscale(identity, [length, new_length, *unit_axes])
            self._matrices[length, new_length] = matrix.reshape(length, new_length)
        return self._matrices[length, new_length]

    def _downscale(self, images: Tensor, shape: list[int]) -> Tensor:
        """Downscale by matrix products, since ONNX's antialiased resize has another kernel than torch's."""
        for new_length in shape:
            images = images.movedim(2, -1) @ self._get_downscale_matrix(images.shape[2], new_length, len(shape))
        return images

    def get_images(self, image: Tensor, view: Tensor | None) -> Images:
        """Return the `Images` of the stored `image`. `view` replaces the renderer's constant view."""
        renderer = copy.copy(self._renderer)
        overrides = {"device_images": image, "_downscale": self._downscale, "compute_batch_size": lambda count: 1}
        if view is not None:
            widths = [renderer._compute_downscale_width(2 ** (-count / 2)) for count in _HALF_OCTAVE_COUNTS]
            counts = (-2 * view.log2()).round().long().clamp(_HALF_OCTAVE_COUNTS[0], _HALF_OCTAVE_COUNTS[-1])
            overrides |= {
                "view_fractions": view,
                "_is_stored_as_rendered": False,
                "_distinct_downscale_widths": sorted(set(widths)),
                "_downscale_width_by_row": torch.tensor(widths)[counts - _HALF_OCTAVE_COUNTS[0]],
            }
        vars(renderer).update(overrides)
        return renderer.get_images()


def trace_predictor(
    predictor: Predictor, renderer: ImageRenderer, decisions: DecisionStage, inputs: Sequence[Tensor]
) -> nn.Module:
    """Return a module of the operations that predict one case.

    renderer: that of one stored image.
    inputs: an example of the stored image `[1, channels, *spatial]`, and of its view `[1]` if that is an input.
    """
    state = dataclasses.replace(predictor.fold.state, generators=[])
    fold = _TracedFold(state, predictor.fold.index, predictor.fold.traits)
    traced_renderer = _TracedRenderer(renderer)
    reads_features = any(stage and stage.composition.reads_features for stage in (predictor, predictor.site_fit))
    with torch.no_grad(), state.factory.use_fold_seed(fold.index):
        with _substitute_default_sampler():
            sampler = _TracedComposition(state.factory.plan.methods).fit_sampler(fold)

        def compute_outputs(image: Tensor, view: Tensor | None = None) -> Outputs:
            images = traced_renderer.get_images(image, view)
            prediction: Any = sampler(images)
            if reads_features:
                prediction = prediction.replace(features=fold.features(images))
            return decisions.compute_outputs(prediction)

        with _substitute_tensor_predictions():
            # This first call loads the networks and draws the Monte Carlo masks, which are constants from then on.
            compute_outputs(*inputs)
            module = make_fx(lambda *tensors: tuple(compute_outputs(*tensors).values()), _DECOMPOSITIONS)(*inputs)
    module.graph.eliminate_dead_code()
    module.recompile()
    return module.eval()


class TableModule(nn.Module):
    """Maps another model's probabilities, `[cases, classes]` or `[cases, findings]`, to the outputs of `decisions`.

    floor: replaces a probability of 0, as it does when a table is read.
    score_name: the name of that model's own uncertainty score, if that is a second input.
    """

    def __init__(self, decisions: DecisionStage, floor: float, score_name: str, *, has_findings: bool) -> None:
        super().__init__()
        self.decisions = decisions
        self.floor = floor
        self.score_name = score_name
        self.has_findings = has_findings

    def forward(self, probabilities: Tensor, uncertainty: Tensor | None = None) -> tuple[Tensor, ...]:
        if self.has_findings:
            probabilities = torch.stack([1 - probabilities, probabilities], -1)
        zero_mask = probabilities == 0
        floored = torch.where(zero_mask, get_array_functions(probabilities).asarray(self.floor), probabilities)
        probabilities = torch.where(zero_mask.any(-1, True), floored / floored.sum(-1, True), probabilities)
        scores = {} if uncertainty is None else {self.score_name: uncertainty}
        with _substitute_tensor_predictions():
            prediction = TensorPrediction.from_probabilities(probabilities, scores, None)
            return tuple(self.decisions.compute_outputs(prediction).values())
