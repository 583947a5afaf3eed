"""Small generated datasets for the conformance checks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from uqbench.data import store
from uqbench.data.contract import Case, Dataset
from uqbench.task.geometry import Geometry
from uqbench.task.labels import findings_label

CASE_COUNT = 60
DEFAULT_GEOMETRY = "image"
DEFAULT_TARGET = "one label"


@dataclass(frozen=True)
class SampleConfig:
    """The type of data that a check generates. `geometry` is "image" or "volume", and `target` a key of `LABELLERS`."""

    channel_count: int = 1
    class_count: int = 2
    geometry: str = DEFAULT_GEOMETRY
    target: str = DEFAULT_TARGET

    @property
    def is_default_type(self) -> bool:
        """Whether the geometry and target are those that a declaration supports by default."""
        return (self.geometry, self.target) == (DEFAULT_GEOMETRY, DEFAULT_TARGET)


@dataclass(frozen=True)
class Labeller:
    """How to generate the labels of one target.

    make_label: maps a case's index and the class names to the case's label.
    dataset_arguments: the arguments of `Dataset` that select the target.
    """

    make_label: Callable[[int, Sequence[str]], str | None]
    dataset_arguments: Mapping[str, Any] = field(default_factory=dict)


def _make_multiclass_label(case_index: int, class_names: Sequence[str]) -> str:
    return class_names[case_index % len(class_names)]


def _make_multilabel_label(case_index: int, class_names: Sequence[str]) -> str | None:
    """Return the case's class as a finding. The last finding is also present in some cases, and unknown in others."""
    states = {class_names[-1]: None if case_index % 7 == 0 else case_index % 3 == 0, class_names[0]: False}
    states[_make_multiclass_label(case_index, class_names)] = True
    return findings_label(states)


LABELLERS = {
    DEFAULT_TARGET: Labeller(_make_multiclass_label),
    "several labels": Labeller(_make_multilabel_label, {"findings": True}),
}
"""The targets that the checks cover, by name."""


def make_sample_dataset(
    geometry: Geometry,
    class_count: int,
    directory: Path,
    *,
    target: str = DEFAULT_TARGET,
    image_transforms: Sequence[store.ImageFilter] = (),
) -> store.PreparedDataset:
    """Prepare, in `directory`, a dataset of Gaussian noise whose mean brightness depends on the class."""
    labeller = LABELLERS[target]
    class_names = [f"class {index}" for index in range(class_count)]
    cases = [
        Case(f"{index:02}", labeller.make_label(index, class_names), f"patient {index // 2}")
        for index in range(CASE_COUNT)
    ]
    brightness = (np.arange(CASE_COUNT) % class_count + 1) * 255 / (class_count + 1)
    noise = np.random.default_rng(0).normal(0, 40, (CASE_COUNT, *geometry.shape, geometry.channels))
    dataset = Dataset(
        cases=cases,
        images=(brightness + noise.T).T.clip(0, 255).astype(np.uint8),
        classes=class_names,
        size=geometry.size,
        channels=geometry.channels,
        volume=geometry.volume,
        **labeller.dataset_arguments,
    )
    store.write_dataset(dataset, "check", directory, list(image_transforms))
    return store.read_dataset(directory)
