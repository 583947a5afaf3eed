"""The changes that methods make to a fold's networks for a site."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from uqbench.nn.images import Images
from uqbench.nn.method import Method
from uqbench.nn.network import Network
from uqbench.training import tensors
from uqbench.training.device import DeviceConfig
from uqbench.training.factory import NetworkFactory
from uqbench.util.errors import UqbenchError

_FILE_PATTERN = "member*.safetensors"
_FIT_SEED = 0


@dataclass
class SiteWeights:
    """Adapts each member's network when it is loaded. A member is fitted on first use, and afterwards restored.

    methods: those that override `fit_site_network`, in order. A stored fit has none.
    images: the site's unlabelled images.
    changes: the tensors that differ from the trained network's, by member index.
    """

    methods: Sequence[Method] = ()
    images: Images | None = None
    changes: dict[int, dict[str, Tensor]] = field(default_factory=dict)

    def apply(self, network: Network, member_index: int, hardware: DeviceConfig) -> None:
        """Change the newly loaded `network` in place."""
        if member_index not in self.changes:
            self.changes[member_index] = self._fit(network, hardware)
        network.load_state_dict(self.changes[member_index], strict=False)
        network.eval()

    def _fit(self, network: Network, hardware: DeviceConfig) -> dict[str, Tensor]:
        if self.images is None:
            raise UqbenchError("The run's site weights are missing. Repeat its `uqbench adapt` command.")
        original_state = {name: tensor.clone() for name, tensor in network.state_dict().items()}
        with hardware.use_seed(_FIT_SEED):  # The sampler's own draws must not depend on whether a fit preceded them.
            for method in self.methods:
                method.fit_site_network(network, self.images)
        state = network.state_dict()
        if state.keys() != original_state.keys():
            raise UqbenchError("fit_site_network added or removed parameters; it may only change their values.")
        return {name: tensor.clone() for name, tensor in state.items() if not tensor.equal(original_state[name])}

    def write(self, directory: Path) -> None:
        """Write a file for each fitted member into `directory`."""
        for member_index, changed_tensors in self.changes.items():
            tensors.save_tensors(changed_tensors, directory / _FILE_PATTERN.replace("*", str(member_index)))

    @classmethod
    def read(cls, directory: Path) -> "SiteWeights | None":
        """Return the weights that `write` stored in `directory`, or None if it has none."""
        paths = directory.glob(_FILE_PATTERN)
        changes = {int(path.stem.removeprefix("member")): tensors.load_tensors(path) for path in paths}
        return cls(changes=changes) if changes else None


def check_site_weights_support(factory: NetworkFactory, method_name: str) -> None:
    """Raise `UqbenchError` if the networks of `factory` predict without the weights that the method would change."""
    if factory.plan.has_frozen_backbone or factory.plan.train.quantise:
        raise UqbenchError(f"{method_name} changes the network's body, so that cannot be frozen or quantised.")
