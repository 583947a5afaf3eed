"""Builds a run's network from its model, and lets its methods adapt it."""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import torch

from uqbench.config import keys, user_code
from uqbench.config.run_config import RunConfig
from uqbench.data.contract import Traits
from uqbench.nn.convolution import optimise_convolutions_and_layout
from uqbench.nn.frozen import clear_encoder_cache
from uqbench.nn.inflation import inflate
from uqbench.nn.method import TRAINING_PARTS, Method
from uqbench.nn.module_adapter import AdoptedBody
from uqbench.nn.network import Network
from uqbench.nn.run_weights import load_run_weights
from uqbench.task.geometry import Task
from uqbench.task.probe import make_probe_images
from uqbench.training import quantise
from uqbench.training.device import DeviceConfig
from uqbench.training.sources import NetworkSource, select_source
from uqbench.training.tensors import WEIGHTS_FILE, load_tensors, serialise_tensors
from uqbench.util import files, progress
from uqbench.util.callbacks import call_with_supported_kwargs
from uqbench.util.errors import UqbenchError


@dataclass(frozen=True)
class NetworkFactory:
    """Builds and restores the networks of one run. `methods` has the instances of the run's methods, by name."""

    plan: RunConfig
    methods: Mapping[str, Method]
    task: Task
    hardware: DeviceConfig
    traits: Traits

    @property
    def training_methods(self) -> dict[str, Method]:
        """The methods that affect the trained network. Runs that differ only in other methods share it."""
        return {name: method for name, method in self.methods.items() if any(map(method.has, TRAINING_PARTS))}

    @property
    def is_built_by_user_code(self) -> bool:
        """Whether the model, or a method that affects training, comes from a plugin that is not bundled."""
        methods = [component for component in self.plan.methods if component.name in self.training_methods]
        return not all(component.plugin.is_bundled for component in (self.plan.model, *methods))

    @functools.cached_property
    def build_digest(self) -> str:
        """A digest of the untrained network, if its code and settings alone may not determine it; or else empty."""
        if not (self.is_built_by_user_code or self.plan.has_hub_model):
            return ""
        cpu_hardware = DeviceConfig(torch.device("cpu"), thread_count=1)
        factory = dataclasses.replace(self, methods=self.training_methods, hardware=cpu_hardware)
        inputs_digest = files.digest(
            self.plan.model.name, keys.collect_network_key_parts(self.plan, factory.methods), repr(self.task)
        )
        return user_code.compute_once(("build", inputs_digest, tuple(factory.methods)), factory._hash_new_network)

    def _hash_new_network(self) -> str:
        """Hash a new network's structure, initial weights and output, which also reflect every input of its code."""
        clear_encoder_cache()
        network = self.build(0, skip_pretrained=False)
        structure = [(path, type(module).__qualname__) for path, module in network.named_modules()]
        trainable_flags = [parameter.requires_grad for parameter in network.parameters()]
        weights_digest = hashlib.sha256(serialise_tensors(network.state_dict())).hexdigest()
        probe_logits = None
        with contextlib.suppress(Exception):  # A model that cannot run fails later, with a better message.
            probe_logits = self.compute_probe_logits(network).half().tolist()  # CPUs round the last bits differently.
        return files.digest(structure, trainable_flags, weights_digest, probe_logits)

    @functools.cached_property
    def encoder_key(self) -> str:
        """A key of everything that determines a frozen backbone's features, except its weights and the images."""
        build_digest = dataclasses.replace(self, methods={}).build_digest
        return files.digest(keys.make_encoder_key(self.plan), build_digest, self.hardware.fingerprint)

    @property
    def probe_images(self) -> torch.Tensor:
        """Two fixed synthetic images on the device, for comparing networks by their outputs."""
        return torch.from_numpy(make_probe_images(self.task.geometry, 2)).to(self.hardware.device)

    @torch.no_grad()
    def compute_probe_logits(self, network: Network) -> torch.Tensor:
        """Return the output of `network` for `probe_images`, under a fixed seed."""
        with self.hardware.use_seed(0):
            return network(self.probe_images)

    def get_source(self, network: Network | None = None) -> NetworkSource:
        """Return the source of the weights of `network`; or, without one, the source that the settings declare."""
        return select_source(self, network)

    def derive_seed(self, fold_index: int, member_index: int, *purpose: object) -> int:
        """Return a seed that depends only on the run's seed and the arguments."""
        return files.derive_seed(self.plan.seed, fold_index, member_index, *purpose)

    def use_fold_seed(self, fold_index: int) -> AbstractContextManager[None]:
        """Return a context in which torch is seeded for fold `fold_index`."""
        return self.hardware.use_seed(files.derive_seed(self.plan.seed, fold_index))

    def build(self, seed: int, *, skip_pretrained: bool, member_index: int = 0) -> Network:
        """Return a new network that every method has adapted, on the device and in evaluation mode.

        seed: of the initial weights.
        skip_pretrained: load no pretrained weights and no checkpoint, if only the architecture is needed.
        member_index: selects the checkpoint, if the model has several.
        """
        with self.hardware.use_seed(seed):
            network = self._make_network(skip_pretrained, member_index)
            for method in self.methods.values():
                if method.has("adapt"):
                    method.adapt(network)
            for method in self.methods.values():
                call_with_supported_kwargs(method.check, network, traits=self.traits, train=self.plan.train)
        optimise_convolutions_and_layout(network)
        network.half_type = self.hardware.half_dtype
        return network.to(self.hardware.device).eval()

    def _make_network(self, skip_pretrained: bool, member_index: int) -> Network:
        """Return the model's network. The weights of a uqbench run are loaded into the architecture that it built."""
        model = self.plan.model
        if self.plan.has_run_weights and not self.plan.is_trained_externally:
            training_options = dataclasses.replace(model.options, checkpoint=(), classes=(), mean=(), std=(), axes="")
            model = dataclasses.replace(model, options=training_options)
        is_inflated = self.task.volume and "volume" not in model.spec.geometries
        task = dataclasses.replace(
            self.task,
            blank=skip_pretrained or self.plan.has_run_weights,
            member=member_index,
            volume=self.task.volume and not is_inflated,
        )
        network = model.make(task)
        if not isinstance(network, Network):
            raise UqbenchError(
                f"The model {model.name} must build a uqbench.nn.Network; its factory returned a "
                f"{type(network).__name__}."
            )
        if is_inflated:
            inflate(network, model.name)
        if self.plan.has_run_weights and not skip_pretrained:
            model_options = self.plan.model.options
            load_run_weights(network, model_options.checkpoint[member_index], model_options.classes)
        return network

    def check_compatibility(self) -> None:
        """Raise UqbenchError, before any training, if the model, the methods and the settings are incompatible."""
        plan = self.plan
        self.get_source().check_plan()
        for member_index in range(max(1, plan.checkpoint_count)):
            network = self.build(0, skip_pretrained=not plan.checkpoint_count, member_index=member_index)
            if isinstance(network.body, AdoptedBody):
                for warning in network.body.warnings:
                    progress.warn(warning)
        self.get_source(network).check_network(network)
        if plan.train.quantise and self.task.volume:
            raise UqbenchError("A 3D network cannot be quantised. Set train.quantise=false.")
        if plan.train.quantise:
            quantise.check_exportable(network)

    def load_network(self, directory: Path, fold_index: int, member_index: int) -> Network:
        """Load the network in `directory`. It is built from its initial seed, for random state that is not stored."""
        network = self.build(self.derive_seed(fold_index, member_index), skip_pretrained=True)
        try:
            network.load_state_dict(load_tensors(directory / WEIGHTS_FILE))
        except RuntimeError as error:
            raise UqbenchError(
                f"{directory / WEIGHTS_FILE} does not fit the model as its plugin now builds it: {error}"
            ) from None
        return network
