"""The implementation of `Fold`. It stores networks and fitted tensors in a directory, from which it can be restored."""

import contextlib
import dataclasses
import time
import urllib.parse
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uqbench.config import keys
from uqbench.data.contract import Traits
from uqbench.data.split import draw_case_order
from uqbench.nn.images import Images, Labelled, get_stored_rows
from uqbench.nn.method import Method
from uqbench.nn.network import Network
from uqbench.pipeline.finding_fold import split_by_finding
from uqbench.pipeline.site_weights import SiteWeights
from uqbench.results.fold_artifacts import SPLIT_BATCHES_FLAG
from uqbench.task.geometry import Task
from uqbench.training import features, int8_format1, quantise, tensors
from uqbench.training.data import TrainingData
from uqbench.training.factory import NetworkFactory
from uqbench.training.spec import TrainSpec
from uqbench.training.store import NetworkStore
from uqbench.util import files
from uqbench.util.errors import UqbenchError

_SPLIT_DESCRIPTIONS = {
    "train": "the cases that the model was trained on",
    "val": "cases of two or more patients that the model was not trained on",
}


def make_missing_split_error(method_name: str, split_name: str) -> UqbenchError:
    """Return the error for a trained model's data that lack the split ("train" or "val") that a method needs."""
    return UqbenchError(
        f"{method_name} is fitted on {_SPLIT_DESCRIPTIONS[split_name]}, but the data have none. "
        f"Add such rows, with the split {split_name}."
    )


@dataclass
class FoldLog:
    """The diagnostics, notes and timing that the methods of one fold contribute to the record."""

    diagnostics: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)
    traces: dict[str, list[list[float]]] = field(default_factory=dict)
    used_stopping_set: bool = False
    """Whether anything was tuned on the stopping cases. If not, a calibrator may be fitted on them."""
    _paused_seconds: float = 0.0

    def read_clock(self) -> float:
        """Return a time in seconds that excludes obtaining networks, since that depends on the state of the cache."""
        return time.perf_counter() - self._paused_seconds

    def add_seconds(self, seconds: float) -> None:
        """Advance the clock, to count the time that a cached computation originally took."""
        self._paused_seconds -= seconds

    @contextlib.contextmanager
    def pause_clock(self) -> Iterator[None]:
        """Exclude the duration of the block from `read_clock`."""
        start_time = time.perf_counter()
        yield
        self._paused_seconds += time.perf_counter() - start_time


@dataclass
class FoldState:
    """The state that a fold's members and methods share. `data` is None for a stored run opened without its data.

    `site_weights` changes each network after it is loaded.
    """

    factory: NetworkFactory
    directory: Path
    data: TrainingData | None = None
    store: NetworkStore = field(default_factory=NetworkStore)
    log: FoldLog = field(default_factory=FoldLog)
    generators: list[np.random.Generator] = field(default_factory=list)
    """The random generators that `Fold.rng` has returned."""
    shuffled_cases: dict[str, Labelled] = field(default_factory=dict)
    site_weights: SiteWeights | None = None


@dataclass
class _MemberCache:
    """The networks and features of one member, which the methods of a composition share."""

    networks: dict[str, Network] = field(default_factory=dict)
    features_by_images: MutableMapping[Images, list[Tensor]] = field(default_factory=weakref.WeakKeyDictionary)
    extract_features: features.FeatureExtractor | None = None
    """The cached feature extractor of the float network."""


@dataclass(eq=False)
class RunFold:
    """One member of a fold, as passed to the method `method_name`. `uqbench.nn.Fold` documents the interface."""

    state: FoldState
    index: int
    traits: Traits
    member_index: int = 0
    method_name: str = ""
    _cache: _MemberCache = field(default_factory=_MemberCache)

    @property
    def task(self) -> Task:
        return self.state.factory.task

    @property
    def device(self) -> torch.device:
        return self.state.factory.hardware.device

    @property
    def spec(self) -> TrainSpec:
        """The spec of this member's network. It raises `UqbenchError` if the fold has no training data."""
        if self.state.data is None:
            raise UqbenchError(
                f"{self.state.factory.plan.uq} needs the training cases, which a run directory does not contain. "
                "Move the code that uses them into the function that is passed to fold.keep()."
            )
        return TrainSpec(self.state.factory, self.state.data, self.index, self.member_index)

    @property
    def train(self) -> Labelled:
        return self._shuffle_cases(self.spec.data.train, "train")

    @property
    def stop(self) -> Labelled:
        self.state.log.used_stopping_set = True
        return self._shuffle_cases(self.spec.data.stop, "val")

    def _shuffle_cases(self, cases: Labelled, split_name: str) -> Labelled:
        if not len(cases):
            raise make_missing_split_error(self.method_name, split_name)
        if split_name not in self.state.shuffled_cases:
            self.state.shuffled_cases[split_name] = cases.take(draw_case_order(len(cases)))
        return self.state.shuffled_cases[split_name]

    @property
    def network(self) -> Network:
        float_network = self.float_network
        if not self.state.factory.plan.train.quantise:
            return float_network
        networks = self._cache.networks
        if "int8" not in networks:
            networks["int8"] = self._obtain_int8_network(float_network)
        return networks["int8"]

    @property
    def float_network(self) -> Network:
        networks = self._cache.networks
        if "float" not in networks:
            with self.state.log.pause_clock():
                network = self._obtain_float_network()
                if self.state.site_weights:
                    self.state.site_weights.apply(network, self.member_index, self.state.factory.hardware)
                networks["float"] = network
                self._cache.extract_features = self.state.factory.get_source(network).create_feature_extractor(
                    network, self._make_weights_key, self.state.log.add_seconds
                )
        return networks["float"]

    def _obtain_float_network(self) -> Network:
        """Load this member's float network from its directory or from the cache, or else train it."""
        new_network = None
        if not self._has_file(tensors.WEIGHTS_FILE):
            (new_network,) = self.state.store.ensure_networks([self.spec], [self._member_directory])
        if new_network is None:
            return self.state.factory.load_network(self._member_directory, self.index, self.member_index)
        return new_network

    def _make_weights_key(self) -> str | None:
        """Return a digest of the spec and the weights file, since retraining a spec may give different weights."""
        if not self.state.data:
            return None
        return files.digest(self.spec.key, files.hash_file(self._member_directory / tensors.WEIGHTS_FILE))

    def _obtain_int8_network(self, float_network: Network) -> Network:
        """Load or compute the int8 version of `float_network`. Return `float_network` if it cannot be quantised."""
        if not quantise.should_quantise(float_network):
            self.note_float_body()
            return float_network
        directory = self._member_directory
        with self.state.log.pause_clock():
            if (directory / int8_format1.WEIGHTS_FILE).exists():
                return int8_format1.load_int8_network(float_network, directory / int8_format1.WEIGHTS_FILE)
            if not self._has_file(quantise.WEIGHTS_FILE):
                self.state.store.ensure_int8_network(self.spec, float_network, directory)
            return quantise.load_int8_network(float_network, directory / quantise.WEIGHTS_FILE)

    @property
    def _member_directory(self) -> Path:
        return self.state.directory / f"member{self.member_index}"

    def _has_file(self, file_name: str) -> bool:
        """Return whether the member's directory has that file. Raise if it is missing and cannot be recomputed."""
        path = self._member_directory / file_name
        if self.state.data is None and not path.exists():
            raise UqbenchError(f"{path} is missing. Repeat the run's command to repair its directory.")
        return path.exists()

    def features(self, images: Images) -> Tensor:
        return self.stage_features(images)[-1]

    def stage_features(self, images: Images) -> list[Tensor]:
        cache = self._cache
        if images not in cache.features_by_images:
            network = self.network
            if cache.extract_features and network is self.float_network:
                cache.features_by_images[images] = cache.extract_features(images)
            else:  # The features of an int8 network are not cached on disk.
                cache.features_by_images[images] = features.compute_stage_features(network, images)
        return list(cache.features_by_images[images])

    def compute_scored_features(self, images: Images) -> Tensor:
        """Return `features(images)`; or those of the float body, if the sampler has used that and not the int8 one."""
        if self.state.factory.plan.train.quantise and "int8" not in self._cache.networks:
            return features.compute_stage_features(self.float_network, images)[-1]
        return self.features(images)

    def member(self, number: int) -> "RunFold":
        if number == self.member_index:
            return self
        return dataclasses.replace(self, member_index=number, _cache=_MemberCache())

    def by_finding(self) -> dict[str, Any]:
        return split_by_finding(self)

    def rng(self, *purpose: str | int) -> np.random.Generator:
        generator = np.random.default_rng(self.state.factory.derive_seed(self.index, self.member_index, purpose))
        self.state.generators.append(generator)
        return generator

    def keep(self, name: str, fit: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        file_stem = urllib.parse.quote(f"{self.method_name}+{name}", safe="+")
        path = self._member_directory / "kept" / f"{file_stem}.safetensors"
        if self.state.data is None and not path.parent.exists():  # Format 1 stores them beside the weights.
            path = self._member_directory / f"{name}.safetensors"
        if not path.exists():
            fitted_tensors = fit()
            if self.state.data is None:
                return {key: tensor.detach().cpu() for key, tensor in fitted_tensors.items()}
            tensors.save_tensors(fitted_tensors, path)
        return tensors.load_tensors(path)

    def fine_tune(
        self,
        network: Network,
        after_epoch: Callable[[], None],
        *,
        cases: Labelled | None = None,
        method: Method | None = None,
        **settings: Any,
    ) -> None:
        plan = self.state.factory.plan
        store = self.state.store
        options = plan.train.derive_for_fine_tuning(**settings)
        if cases is not None and len(cases) < 2:
            raise UqbenchError(f"{self.method_name} called fine_tune with {len(cases)} cases; the minimum is 2.")
        for split_name, split_cases in (("train", cases or self.spec.data.train), ("val", self.spec.data.stop)):
            if not len(split_cases):
                raise make_missing_split_error(self.method_name, split_name)
        self.state.log.used_stopping_set |= options.uses_stopping_set
        seed = int(self.rng("fine-tune").integers(1 << 62))
        trainer = store.create_fine_tuner(self.spec, network, options, seed, cases, method)
        case_identity = None
        if cases is not None:
            case_identity = [get_stored_rows(cases.images).tolist(), cases.images.cache_key, cases.labels.tolist()]
        key = keys.make_prediction_key(plan, self.method_name, case_identity)
        store.fine_tune(self.spec, trainer, key, after_epoch)
        if trainer.splits_batches:
            self.flag(SPLIT_BATCHES_FLAG)

    def report(self, **figures: Any) -> None:
        entry = {"fold": self.index, "member": self.member_index, **files.to_json_values(figures)}
        self.state.log.diagnostics.append(entry)

    def trace(self, title: str, values: np.ndarray) -> None:
        self.state.log.traces.setdefault(title, np.round(values.astype(float), 4).tolist())

    def note(self, sentence: str) -> None:
        self.state.log.notes.append(sentence)

    def note_float_body(self) -> None:
        if self.state.factory.plan.train.quantise:
            self.note("The body is sampled, so the float network is scored in place of the int8 one.")

    def flag(self, words: str) -> None:
        self.state.log.flags.append(words)
