"""Trains networks and stores them in the cache. Each distinct network is trained once, whichever run requests it."""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from uqbench.config import keys, options
from uqbench.config.core_options import TrainOptions
from uqbench.nn.images import Labelled
from uqbench.nn.method import Method, Transform
from uqbench.nn.network import Network
from uqbench.results.fold_artifacts import INT8_METADATA_FILE, METADATA_FILE
from uqbench.training import quantise
from uqbench.training.data import TrainingData
from uqbench.training.randomisation import RANDOMISATION_BY_MODALITY
from uqbench.training.sources import TrainerFactory
from uqbench.training.spec import TrainSpec
from uqbench.training.tensors import WEIGHTS_FILE, load_tensors, save_tensors, serialise_tensors
from uqbench.training.trainer import EpochMetrics, Trainer
from uqbench.util import cache, files, progress
from uqbench.util.errors import UqbenchError

_KEY_PARTS_FILE = "key.json"
_MAX_REPORTED_DIFFERENCES = 4
"""A cache miss is explained only if at most this many parts of a cached network's key differ."""
_DIGEST_PART_PREFIXES = ("the code", "the training", "the untrained")
"""The values of key parts with these names are digests, which messages omit."""


class NetworkStore:
    """The cache of trained networks.

    on_epoch: receives a network's name and each epoch's metrics, during training or replayed from the cache.
    """

    def __init__(self, on_epoch: Callable[[str, EpochMetrics], None] = lambda *_: None) -> None:
        self.on_epoch = on_epoch
        self._transforms: dict[str, list[Transform]] = {}
        self._has_reported_cache_miss = False

    def ensure_networks(self, specs: Sequence[TrainSpec], output_directories: Sequence[Path]) -> list[Network | None]:
        """Link each spec's weights and training history into its output directory, training it on a cache miss.

        Return each network that this call trained, and None for each that was cached.
        """
        return [
            self._ensure_network(spec, directory) for spec, directory in zip(specs, output_directories, strict=True)
        ]

    def _ensure_network(self, spec: TrainSpec, output_directory: Path) -> Network | None:
        factory = spec.factory
        factory.get_source().check_member_count(spec.member_index + 1)
        new_network = None

        def train_and_save(directory: Path) -> None:
            nonlocal new_network
            network, trainer = self.start_training(spec)
            if trainer:
                checkpoint = directory.with_name(f".{spec.key}.resume")
                trainer.run(spec.name, functools.partial(self.on_epoch, spec.name), checkpoint)
            save_network(spec, network, trainer, directory)
            if factory.is_built_by_user_code:
                network = _reload_and_verify_network(network, spec, directory)
            new_network = network

        def write_entry(directory: Path) -> None:
            with factory.hardware.use_seed(spec.derive_seed()):
                factory.hardware.retry_on_out_of_memory(lambda: train_and_save(directory))

        with cache.get_or_create_entry("networks", spec.key, write_entry) as directory:
            _link_files(directory, output_directory, METADATA_FILE, WEIGHTS_FILE)
        for checkpoint in directory.parent.glob(f".*{spec.key}.resume*"):
            checkpoint.unlink(missing_ok=True)
        if new_network is None:
            for metrics in files.read_json(output_directory / METADATA_FILE)["history"]:
                self.on_epoch(spec.name, metrics)
        return new_network

    def start_training(self, spec: TrainSpec) -> tuple[Network, Trainer | None]:
        """Build the network of `spec`, and return it with its trainer, or with None if its weights are final.

        Call it with torch seeded by `spec.derive_seed()`. After training, `save_network` fills a cache entry.
        """
        factory = spec.factory
        network = factory.build(spec.derive_seed(), skip_pretrained=False, member_index=spec.member_index)
        trainer_factory = self._bind_trainer_arguments(spec, factory.plan.train, spec.derive_seed())
        trainer = factory.get_source(network).create_trainer(network, spec.data, trainer_factory)
        if trainer:
            self._report_cache_miss(spec)
            _report_unknown_modality(spec)
        return network, trainer

    def _report_cache_miss(self, spec: TrainSpec) -> None:
        """Log, at most once, how the key of `spec` differs from that of the most similar cached network."""
        if self._has_reported_cache_miss:
            return
        family_prefix = spec.key[: keys.FAMILY_PREFIX_LENGTH]
        differences_by_network = []
        for path in cache.get_cache_directory().glob(f"networks/{family_prefix}*/{_KEY_PARTS_FILE}"):
            with contextlib.suppress(OSError, ValueError):
                differences_by_network.append(_list_key_differences(files.read_json(path), spec.key_parts))
        differences = min(differences_by_network, key=len, default=[])
        if 0 < len(differences) <= _MAX_REPORTED_DIFFERENCES:
            progress.say(f"Training again. The nearest network in the cache differs in {'; '.join(differences)}.")
            self._has_reported_cache_miss = True

    def create_fine_tuner(
        self,
        spec: TrainSpec,
        network: Network,
        train_options: TrainOptions,
        seed: int,
        cases: Labelled | None = None,
        method: Method | None = None,
    ) -> Trainer:
        """Return a trainer that continues from the weights of `network`.

        cases: replace the training cases of `spec`.
        method: its loss, optimiser and training step take precedence over those of the run's methods.
        """
        data = spec.data if cases is None else dataclasses.replace(spec.data, train=cases, soft=None)
        trainer_factory = self._bind_trainer_arguments(spec, train_options, seed, method)
        return spec.factory.get_source(network).create_fine_tuner(network, data, trainer_factory)

    def _bind_trainer_arguments(
        self, spec: TrainSpec, train_options: TrainOptions, seed: int, first_method: Method | None = None
    ) -> TrainerFactory:
        def create_trainer(network: Network, data: TrainingData) -> Trainer:
            methods = [*filter(None, [first_method]), *spec.factory.methods.values()]
            transforms = self._get_or_fit_transforms(spec)
            return Trainer(network, data, train_options, spec.factory.hardware, seed, methods, transforms)

        return create_trainer

    def _get_or_fit_transforms(self, spec: TrainSpec) -> list[Transform]:
        """Return the batch transforms of the fold of `spec`. They are fitted on first use, once for all members."""
        fold_key = dataclasses.replace(spec, member_index=0).key
        if fold_key not in self._transforms:
            transforms = [component.make() for component in spec.factory.plan.get_transforms("batches")]
            with spec.factory.use_fold_seed(spec.fold_index), torch.enable_grad():
                for transform in transforms:
                    transform.fit(spec.data.train, spec.factory.task)
            self._transforms = {fold_key: transforms}
        return self._transforms[fold_key]

    def fine_tune(self, spec: TrainSpec, trainer: Trainer, purpose: object, after_epoch: Callable[[], None]) -> None:
        """Run `trainer`, which is from `create_fine_tuner`, and resume it if it was interrupted.

        purpose: distinguishes this fine-tuning's checkpoint from others of the same network.
        after_epoch: is called with each epoch's weights loaded. They are all saved until training ends, so that it is
            also called for the epochs before an interruption.
        """
        network = trainer.network
        weights_digest = hashlib.sha256(serialise_tensors(network.state_dict())).hexdigest()
        key = files.digest(spec.key, options.get_public_values(trainer.options), trainer.seed, weights_digest, purpose)
        resume_directory = cache.get_cache_directory() / "networks" / f".{key}.resume"

        def handle_epoch(metrics: EpochMetrics) -> None:
            weights_path = resume_directory / f"epoch{metrics['epoch']}.safetensors"
            if weights_path.exists():
                network.load_state_dict(load_tensors(weights_path))
            else:
                save_tensors(network.state_dict(), weights_path)
            after_epoch()

        with cache.hold_lock(f"networks-{key}"):
            try:
                trainer.run(f"{spec.name} (fine-tuning)", handle_epoch, resume_directory / "checkpoint")
            except UqbenchError:  # Resuming from this checkpoint would fail in the same way.
                files.remove_path(resume_directory)
                raise
            files.remove_path(resume_directory)

    def ensure_int8_network(self, spec: TrainSpec, network: Network, output_directory: Path) -> None:
        """Link the int8 form of `network`, which `spec` gives, into `output_directory`. Train it on a cache miss."""
        train_options = spec.factory.plan.train

        def write_entry(directory: Path) -> None:
            transforms = self._get_or_fit_transforms(spec)
            seed = spec.derive_seed("int8")
            is_first_network = spec.fold_index == 0 and spec.member_index == 0  # All have the same size and speed.
            with spec.factory.hardware.use_seed(seed):
                costs = quantise.train_int8_body(
                    network,
                    spec.data,
                    transforms,
                    train_options,
                    seed,
                    spec.name,
                    directory / quantise.WEIGHTS_FILE,
                    measure_inference=is_first_network,
                )
            files.write_json(directory / INT8_METADATA_FILE, costs)

        key = files.digest(spec.key, train_options.quantise_epochs)
        with cache.get_or_create_entry("networks", key, write_entry) as directory:
            _link_files(directory, output_directory, INT8_METADATA_FILE, quantise.WEIGHTS_FILE)


def _report_unknown_modality(spec: TrainSpec) -> None:
    """Log, for a run's first network, that `train.randomise=auto` found no modality."""
    is_unknown = spec.data.randomisation is RANDOMISATION_BY_MODALITY["other"]
    if is_unknown and spec.factory.plan.train.randomise == "auto" and spec.fold_index == spec.member_index == 0:
        progress.say(
            "The modality is unknown, so scanner properties are only mildly randomised. Set train.randomise to one of "
            f"{', '.join(RANDOMISATION_BY_MODALITY)}."
        )


def save_network(spec: TrainSpec, network: Network, trainer: Trainer | None, directory: Path) -> None:
    """Write the cache entry of `spec` into `directory`: weights, training history, costs and the parts of its key."""
    metadata: dict[str, object] = {"history": trainer.state.history if trainer else []}
    if trainer and trainer.splits_batches:
        metadata["pieces"] = trainer.micro_batch_count
    save_tensors(network.state_dict(), directory / WEIGHTS_FILE)
    files.write_json(directory / METADATA_FILE, {**metadata, **spec.factory.get_source(network).count_costs(network)})
    files.write_json(directory / _KEY_PARTS_FILE, spec.key_parts)


def _reload_and_verify_network(network: Network, spec: TrainSpec, directory: Path) -> Network:
    """Load the network from `directory`. Raise UqbenchError if its probe logits differ from those of `network`."""
    factory = spec.factory
    reloaded = factory.load_network(directory, spec.fold_index, spec.member_index)
    expected, actual = map(factory.compute_probe_logits, (network, reloaded))
    if not torch.allclose(actual, expected, rtol=1e-3, atol=1e-3, equal_nan=True):
        raise UqbenchError(
            f"{factory.plan.model.name} with {factory.plan.uq} predicts differently once it is saved and loaded. "
            "Keep all state in parameters or persistent buffers."
        )
    return reloaded


def _list_key_differences(cached_parts: Mapping[str, Any], requested_parts: Mapping[str, Any]) -> list[str]:
    """Return the names of the key parts that differ, each with both values unless they are digests."""
    differences = []
    for name in sorted(cached_parts.keys() | requested_parts.keys()):
        if cached_parts.get(name) == requested_parts.get(name):
            continue
        if name.startswith(_DIGEST_PART_PREFIXES):
            differences.append(name)
        else:
            differences.append(f"{name} ({cached_parts.get(name)}, now {requested_parts.get(name)})")
    return differences


def _link_files(source_directory: Path, output_directory: Path, *file_names: str) -> None:
    for file_name in file_names:
        files.link_or_copy(source_directory / file_name, output_directory / file_name)
