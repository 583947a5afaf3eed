"""Create the target that a dataset's traits or a record's fields declare."""

from collections.abc import Mapping, Sequence
from typing import Any

from uqbench.targets.base import Target, deserialize_target
from uqbench.targets.classification import ClassificationTarget
from uqbench.targets.multiclass import MulticlassTarget
from uqbench.targets.multilabel import MultilabelTarget


def make_classification_target(
    classes: Sequence[str], positive: str | None = None, ordered: bool = False, *, findings: bool = False
) -> ClassificationTarget:
    """Return the target that the fields of `Traits` with these names declare."""
    return MultilabelTarget(classes) if findings else MulticlassTarget(classes, positive, ordered)


def restore_target(data: Mapping[str, Any]) -> Target:
    """Return the target of a record or a leaderboard, from the fields of its `data`."""
    if data.get("target"):
        return deserialize_target(data["target"])
    findings = data.get("findings", False)
    return make_classification_target(list(data["classes"]), data["positive"], data["ordered"], findings=findings)
