"""Everything that determines a trained network, as an immutable value."""

import functools
from dataclasses import dataclass
from typing import Any

from uqbench.config import keys
from uqbench.results.fold_artifacts import format_network_name
from uqbench.training.data import TrainingData
from uqbench.training.factory import NetworkFactory


@dataclass(frozen=True)
class TrainSpec:
    """One member of one fold. Specs with equal `key` give the same network, whichever run requests it."""

    factory: NetworkFactory
    data: TrainingData
    fold_index: int
    member_index: int = 0

    @property
    def name(self) -> str:
        """The network's name in messages and training curves."""
        return format_network_name(self.fold_index, self.member_index)

    def derive_seed(self, *purpose: object) -> int:
        """Return a seed that depends only on the run's seed, this fold and member, and `purpose`."""
        return self.factory.derive_seed(self.fold_index, self.member_index, *purpose)

    @functools.cached_property
    def key_parts(self) -> dict[str, Any]:
        """The inputs of `key` other than names and the seed, keyed by a description for messages."""
        factory = self.factory
        return keys.collect_network_key_parts(factory.plan, factory.training_methods) | {
            "the training cases": self.data.key,
            "the device": factory.hardware.fingerprint,
            "the untrained network": factory.build_digest,
        }

    @functools.cached_property
    def key(self) -> str:
        """The cache key of the trained network."""
        factory = self.factory
        member_id = factory.get_source().identify_member(self.fold_index, self.member_index, self.derive_seed())
        family = [factory.plan.data.name, factory.plan.model.name, list(factory.training_methods), member_id]
        return keys.make_network_key(family, self.key_parts)
