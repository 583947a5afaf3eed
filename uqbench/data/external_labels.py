"""Encode the labels of an external set as those of a run's target."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from uqbench.data.labels import get_label_key, is_typo, unify_labels
from uqbench.data.store import PreparedDataset
from uqbench.targets.base import Target
from uqbench.targets.multiclass import MulticlassTarget
from uqbench.targets.multilabel import MultilabelTarget
from uqbench.task.labels import UNLABELLED
from uqbench.util.errors import UqbenchError


def encode_external_labels(target: Target, external: PreparedDataset, set_name: str) -> tuple[np.ndarray, list[str]]:
    """Return the labels of the set `external` in the encoding of `target`, and notes on those that do not match."""
    external_target = external.traits.target
    if external_target.name != target.name:
        raise UqbenchError(f"{set_name} has {external_target.name} per case; the run's data have {target.name}.")
    return _convert_labels(target, external, set_name)


@functools.singledispatch
def _convert_labels(target: Target, external: PreparedDataset, set_name: str) -> tuple[np.ndarray, list[str]]:
    return target.encode_labels(external.columns["label"]), []


@_convert_labels.register
def _convert_classes(
    target: MulticlassTarget, external: PreparedDataset, set_name: str
) -> tuple[np.ndarray, list[str]]:
    indices = _find_class_indices(external.traits.classes, target.classes)
    unmatched_indices = np.flatnonzero((indices < 0) & external.class_mask.any(0)).tolist()
    if unmatched_indices:
        raise UqbenchError(
            f"{set_name} has the class {external.traits.classes[unmatched_indices[0]]!r}, and the run's classes are "
            f"{', '.join(target.classes)}."
        )
    return np.where(external.labelled_mask, indices[external.labels], UNLABELLED), []


@_convert_labels.register
def _convert_findings(
    target: MultilabelTarget, external: PreparedDataset, set_name: str
) -> tuple[np.ndarray, list[str]]:
    """Map findings by name. Those that `external` does not label are unknown for all its cases."""
    indices = _find_class_indices(external.traits.classes, target.classes)
    if (indices < 0).all():
        raise UqbenchError(f"{set_name} labels none of the run's findings: {', '.join(target.classes)}.")
    unused_names = list(itertools.compress(external.traits.classes, indices < 0))
    missing_names = [name for index, name in enumerate(target.classes) if index not in indices]
    for unused, missing in itertools.product(unused_names, missing_names):
        shorter, longer = sorted(map(get_label_key, (unused, missing)), key=len)
        if is_typo(unused, missing) or (len(shorter) > 3 and longer.endswith(shorter)):
            raise UqbenchError(
                f"{set_name} has the finding {unused!r}, which may be the run's {missing!r}. "
                "If so, rename it. If not, remove it from the table."
            )
    labels = np.full((len(external.labels), len(target.classes)), UNLABELLED)
    labels[:, indices[indices >= 0]] = external.labels[:, indices >= 0]
    notes = [f"{set_name} does not label {', '.join(missing_names)}."] if missing_names else []
    if unused_names:
        notes.append(f"{set_name} has findings that the run does not predict: {', '.join(unused_names)}.")
    return labels, notes


def _find_class_indices(names: Sequence[str], classes: Sequence[str]) -> np.ndarray:
    """Return the index in `classes` of each of `names`, in any spelling, or `UNLABELLED`."""
    unified = unify_labels(names, classes)
    index_by_class = {name: index for index, name in enumerate(classes)}
    return np.array([index_by_class.get(unified[name], UNLABELLED) for name in names])
