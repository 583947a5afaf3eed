"""The ways to obtain a network: train all of it, train a head on a frozen backbone, or load trained weights."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from uqbench.config.run_config import RunConfig
from uqbench.config.run_weights import find_run_directory
from uqbench.data.contract import Traits
from uqbench.data.split import Split, select_training_rows
from uqbench.data.store import PreparedDataset
from uqbench.nn.frozen import FrozenBackbone
from uqbench.nn.images import Images
from uqbench.nn.method import Method
from uqbench.nn.module_adapter import AdoptedBody, uses_xyz_library
from uqbench.nn.network import Network
from uqbench.task.geometry import Task
from uqbench.training import features
from uqbench.training.costs import NetworkCosts, count_network_costs
from uqbench.training.data import TrainingData
from uqbench.training.device import DeviceConfig
from uqbench.training.features import FeatureExtractor, TimeRecorder
from uqbench.training.objective import get_objective_class
from uqbench.training.trainer import Trainer
from uqbench.util import files, progress
from uqbench.util.errors import UqbenchError

type TrainerFactory = Callable[[Network, TrainingData], Trainer]
"""Creates the trainer of a network on some data, with the caller's options, seed and methods."""


class SourceContext(Protocol):
    """What a source reads of its `NetworkFactory`."""

    @property
    def plan(self) -> RunConfig: ...
    @property
    def methods(self) -> Mapping[str, Method]: ...
    @property
    def training_methods(self) -> Mapping[str, Method]: ...
    @property
    def task(self) -> Task: ...
    @property
    def hardware(self) -> DeviceConfig: ...
    @property
    def traits(self) -> Traits: ...
    @property
    def encoder_key(self) -> str: ...
    @property
    def probe_images(self) -> Tensor: ...


@dataclass(frozen=True)
class NetworkSource(abc.ABC):
    """How a run's networks get their weights. A new way is a subclass, which `select_source` returns.

    The defaults suit any source that trains: every member of every fold starts from its own seed.
    """

    context: SourceContext

    trains_body = False
    """Whether images pass through the body in each training step."""
    shares_body = False
    """Whether all folds, members and seeds have the same body, so that an image passes through it once."""

    def check_plan(self) -> None:  # noqa: B027
        """Raise UqbenchError for a plan that this source cannot serve, before any network is built."""

    @abc.abstractmethod
    def check_network(self, network: Network) -> None:
        """Raise UqbenchError if this source cannot serve the plan with `network`, which is newly built."""

    def check_member_count(self, member_count: int) -> None:  # noqa: B027
        """Raise UqbenchError if this source cannot give a fold `member_count` different networks."""

    def identify_member(self, fold_index: int, member_index: int, seed: int) -> object:
        """Return the part of a network's cache key that differs between folds and members; by default its `seed`."""
        return seed

    def select_training_rows(self, data: PreparedDataset, split: Split, fold_index: int) -> np.ndarray:
        """Return the rows of `data` that are the fold's training cases."""
        return select_training_rows(data, split, fold_index, self.context.plan.train.fraction)

    @abc.abstractmethod
    def create_trainer(self, network: Network, data: TrainingData, factory: TrainerFactory) -> Trainer | None:
        """Initialise the new `network` from `data`, and return its trainer; or None if its weights are final."""

    @abc.abstractmethod
    def create_fine_tuner(self, network: Network, data: TrainingData, factory: TrainerFactory) -> Trainer:
        """Return a trainer that continues from the current weights of `network`."""

    @abc.abstractmethod
    def create_feature_extractor(
        self, network: Network, get_weights_key: Callable[[], str | None], add_seconds: TimeRecorder
    ) -> FeatureExtractor:
        """Return the feature extractor of `network`, which was just loaded.

        `get_weights_key` returns a digest of its weights and code, or None if there is none to cache features under.
        """

    @abc.abstractmethod
    def count_costs(self, network: Network) -> NetworkCosts:
        """Return the parameters and operations of `network`, body included."""


class EndToEndSource(NetworkSource):
    """Trains the body and the head on images."""

    trains_body = True

    @torch.no_grad()
    def check_network(self, network: Network) -> None:
        context = self.context
        if not any(method.has("adapt") for method in context.methods.values()):
            return
        try:
            network(torch.zeros(context.task.geometry.get_batch_shape(2), device=context.hardware.device))
        except (RuntimeError, TypeError, AttributeError, ValueError, IndexError) as error:
            raise UqbenchError(
                f"{context.plan.model.name} fails with the layers that {context.plan.uq} inserts: {error}"
            ) from error

    def create_trainer(self, network: Network, data: TrainingData, factory: TrainerFactory) -> Trainer:
        _fit_input_standardisation(network, data.train.images)
        get_objective_class(data.target).initialise_head(network, data.train.labels)
        return factory(network, data)

    def create_fine_tuner(self, network: Network, data: TrainingData, factory: TrainerFactory) -> Trainer:
        return factory(network, data)

    def create_feature_extractor(
        self, network: Network, get_weights_key: Callable[[], str | None], add_seconds: TimeRecorder
    ) -> FeatureExtractor:
        def compute_features(images: Images) -> list[Tensor]:
            return features.compute_stage_features(network, images)

        def compute_probe_features() -> Tensor:
            with self.context.hardware.use_seed(0):
                return network.features(self.context.probe_images)

        weights_key = get_weights_key()
        if weights_key is None:
            return compute_features
        # The conformance checks show that no bundled method modifies weights without changing their version counters.
        is_bundled = all(component.plugin.is_bundled for component in self.context.plan.methods)
        snapshot = features.BodySnapshot(network, None if is_bundled else compute_probe_features)

        def get_features(images: Images) -> list[Tensor]:
            if len(images) > features.MAX_CACHED_CASES or not images.cache_key or not snapshot.is_current():
                return compute_features(images)
            device = network.mean.device
            return features.get_or_compute_features(compute_features, images, weights_key, device, add_seconds)

        return get_features

    def count_costs(self, network: Network) -> NetworkCosts:
        return count_network_costs(network)


class FrozenBackboneSource(NetworkSource):
    """Trains only the head, on the features of a `FrozenBackbone` body, which are computed once for each dataset."""

    shares_body = True

    def check_network(self, network: Network) -> None:
        plan = self.context.plan
        if plan.train.augment or plan.train.quantise or plan.get_transforms("batches"):
            raise UqbenchError(
                "A frozen backbone encodes each image once, so it supports no augmentation, quantisation or batch "
                "transform. Remove those, or set model.frozen=false."
            )

    def create_trainer(self, network: Network, data: TrainingData, factory: TrainerFactory) -> Trainer:
        _fit_feature_standardisation(_get_frozen_body(network), self._encode(network, data.train.images))
        get_objective_class(data.target).initialise_head(network, data.train.labels)
        return self.create_fine_tuner(network, data, factory)

    def create_fine_tuner(self, network: Network, data: TrainingData, factory: TrainerFactory) -> Trainer:
        """Return the trainer of a network that shares the head of `network`, and takes features in place of images."""
        body = _get_frozen_body(network)
        feature_sets = {}
        for name in ("train", "stop", "soft"):
            if (cases := getattr(data, name)) is not None:
                table = body.standardise(self._encode(network, cases.images))
                rows = torch.arange(len(table), device=table.device)
                feature_sets[name] = dataclasses.replace(cases, images=Images(_FeatureTable(table), rows))
        task = dataclasses.replace(network.task, channels=len(body.mean), size=1)
        head_network = Network(task, nn.Flatten(), network.head, dense=network.dense)
        return factory(head_network.to(network.mean.device), dataclasses.replace(data, **feature_sets))

    def create_feature_extractor(
        self, network: Network, get_weights_key: Callable[[], str | None], add_seconds: TimeRecorder
    ) -> FeatureExtractor:
        return lambda images: [_get_frozen_body(network).standardise(self._encode(network, images, add_seconds))]

    def count_costs(self, network: Network) -> NetworkCosts:
        body = _get_frozen_body(network)
        body_costs = _count_encoder_costs(body.architecture_only_encoder.network)
        head_costs = count_network_costs(network, head_inputs=body.mean[None])
        return {
            "parameters": head_costs["parameters"] + body_costs["parameters"],
            "trainable_parameters": head_costs["trainable_parameters"] + body_costs["trainable_parameters"],
            "flops": head_costs["flops"] + body_costs["flops"],
        }

    def _encode(self, network: Network, images: Images, add_seconds: TimeRecorder = lambda seconds: None) -> Tensor:
        """Return the encoder's features `[cases, width]` of `images`, before standardisation."""
        body = _get_frozen_body(network)

        def compute_features(uncached_images: Images) -> list[Tensor]:
            with progress.bar("Encoding images", len(uncached_images)) as advance:

                def encode_batch(batch: Tensor) -> Tensor:
                    advance(steps=len(batch))
                    return body.encode(batch, network.half_type)

                return [uncached_images.map(encode_batch)]

        body_key = files.digest(self.context.encoder_key, body.digest.tolist(), str(network.half_type))
        (encoded_images,) = features.get_or_compute_features(
            compute_features, images, body_key, network.mean.device, add_seconds, full_dataset=True
        )
        return encoded_images


@dataclass(frozen=True)
class PretrainedSource(NetworkSource):
    """Takes final weights from checkpoints, or from the model's own name.

    `original` is the source that trains such a network. It serves features, costs and a method's fine-tuning.
    """

    original: NetworkSource

    def check_plan(self) -> None:
        if self.context.training_methods:
            raise UqbenchError(f"{self.context.plan.uq} changes training, and this model is already trained.")

    def check_network(self, network: Network) -> None:
        plan = self.context.plan
        if plan.has_run_weights:
            if not all(map(find_run_directory, plan.model.options.checkpoint)):
                progress.warn(
                    "These weights were copied out of their run directory, which has the size, window and spacing that "
                    "they were trained on. Give the file in that directory, or that run's data settings."
                )
        elif isinstance(network.body, AdoptedBody):
            self._check_axes_declared(network.body)
        self.original.check_network(network)

    def _check_axes_declared(self, body: AdoptedBody) -> None:
        """Require the axes of a 3D model. Scans are reoriented; plain arrays, which have no spacing, are not."""
        if not (self.context.task.volume and self.context.traits.display.spacing) or body.axes:
            return
        advice = (
            "A 3D model's weights do not show the order and direction of the axes that it was trained on. Give "
            "--set model.axes=RAS if training used MONAI's Orientation(axcodes='RAS') or TorchIO's ToCanonical; "
            "the letters of nibabel.aff2axcodes(image.affine) if it took nibabel's or MONAI's arrays as loaded; or "
            "SPL if it took SimpleITK's arrays of axial DICOM series."
        )
        if uses_xyz_library(body.module):
            raise UqbenchError(advice)
        progress.warn(f"The model gets the axes SPL. {advice}")

    def check_member_count(self, member_count: int) -> None:
        plan = self.context.plan
        if member_count > max(1, plan.checkpoint_count):
            raise UqbenchError(f"{plan.uq} needs several trained networks: give --checkpoint for each member.")

    def identify_member(self, fold_index: int, member_index: int, seed: int) -> object:
        return [fold_index, member_index]

    def select_training_rows(self, data: PreparedDataset, split: Split, fold_index: int) -> np.ndarray:
        return split.folds[fold_index].train

    def create_trainer(self, network: Network, data: TrainingData, factory: TrainerFactory) -> None:
        return None

    def create_fine_tuner(self, network: Network, data: TrainingData, factory: TrainerFactory) -> Trainer:
        return self.original.create_fine_tuner(network, data, factory)

    def create_feature_extractor(
        self, network: Network, get_weights_key: Callable[[], str | None], add_seconds: TimeRecorder
    ) -> FeatureExtractor:
        return self.original.create_feature_extractor(network, get_weights_key, add_seconds)

    def count_costs(self, network: Network) -> NetworkCosts:
        return self.original.count_costs(network)


def select_source(context: SourceContext, network: Network | None = None) -> NetworkSource:
    """Return the source of `network`, or without one the source that the plan declares.

    They differ for a model that calls `freeze` without having the option `frozen`, so pass any network that is built.
    """
    is_frozen = context.plan.has_frozen_backbone if network is None else isinstance(network.body, FrozenBackbone)
    source = FrozenBackboneSource(context) if is_frozen else EndToEndSource(context)
    return PretrainedSource(context, source) if context.plan.is_trained else source


@dataclass
class _FeatureTable:
    """A `Renderer` of features `[cases, width]`, as images of one pixel."""

    table: Tensor
    key: str = ""
    dataset_row_count: int = 0

    def render(self, rows: Tensor, warps: Tensor | None) -> Tensor:
        return self.table[rows, :, None, None]

    def to_network_input(self, images: Tensor) -> Tensor:
        return images

    def compute_batch_size(self, copy_count: int) -> int:
        return len(self.table)


def _get_frozen_body(network: Network) -> FrozenBackbone:
    assert isinstance(network.body, FrozenBackbone)
    return network.body


def _fit_input_standardisation(network: Network, training_images: Images) -> None:
    """Set the mean and deviation of each input channel or feature of `network`."""
    if not network.task.geometry.has_pixels:
        _fit_feature_standardisation(network, training_images.map(torch.clone))
        return
    spatial_axes = list(range(2, 1 + network.mean.ndim))

    def compute_moments(batch: Tensor) -> Tensor:
        return torch.stack([batch.mean(spatial_axes), batch.square().mean(spatial_axes)], dim=1)

    mean, mean_square = training_images.map(compute_moments).cpu().double().mean(0)
    network.mean.copy_(mean.view_as(network.mean))
    network.deviation.copy_((mean_square - mean**2).clamp(min=1e-6).sqrt().view_as(network.mean))


def _fit_feature_standardisation(module: Network | FrozenBackbone, values: Tensor) -> None:
    """Set the `mean` and `deviation` of `module` from `values`, which has a row for each case."""
    module.mean.copy_(values.mean(0))
    module.deviation.copy_(torch.where(values.amax(0) > values.amin(0), values.std(0), 1))


@functools.lru_cache(maxsize=1)
def _count_encoder_costs(encoder: Network) -> NetworkCosts:
    return count_network_costs(Network(encoder.task, encoder.body, nn.Sequential()).to(encoder.mean.device).eval())
