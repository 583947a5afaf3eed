"""Decides the classes of a manifest, their order, and the positive class."""

import collections
from collections.abc import Sequence
from typing import Any

from uqbench.config.input_options import ClassOptions
from uqbench.data.contract import Traits
from uqbench.data.labels import MOST_CLASSES, get_natural_sort_key, named_positive, unify_labels
from uqbench.data.manifest import multilabel
from uqbench.data.manifest.label_checks import check_labels
from uqbench.data.manifest.model import Manifest
from uqbench.util.errors import UqbenchError, unknown


def resolve_classes(manifest: Manifest, options: ClassOptions, like: Traits | None) -> dict[str, Any]:
    """Return the fields of `Traits` that describe the classes. An external set's labels take the spelling of `like`."""
    counts = collections.Counter(case.label for case in manifest.cases if case.label is not None)
    if manifest.findings:
        return multilabel.resolve_findings(manifest, counts, options)
    if like:
        classes = list(like.classes)
        unified = unify_labels(counts, classes)
        if unknown_labels := [label for label in counts if unified[label] not in classes]:
            raise UqbenchError(
                f"{manifest.origin} has the class {unknown_labels[0]!r}, and the run's are {', '.join(classes)}."
            )
        for case in manifest.cases:
            case.label = unified[case.label] if case.label else case.label
        positive = like.positive
    else:
        if not manifest.is_declared:
            check_labels(manifest.origin, counts, [*options.classes, *(options.order or "").split(",")])
        classes = _order_classes(manifest, list(counts), options)
        positive = _choose_positive(manifest, classes, options)
    return {"classes": classes, "positive": positive, "symmetric": positive is None, "ordered": bool(options.order)}


def _order_classes(manifest: Manifest, labels: Sequence[str], options: ClassOptions) -> list[str]:
    """Return the distinct `labels` in the order of `data.order`, or else in natural order."""
    classes = sorted(labels, key=get_natural_sort_key)
    # A test set may lack classes, which a trained model then supplies.
    min_class_count = 1 if all(case.split == "test" for case in manifest.cases) else 2
    if not min_class_count <= len(classes) <= MOST_CLASSES:
        examples = ", ".join(classes[:5]) + (", ..." if len(classes) > 5 else "")
        raise UqbenchError(
            f"{manifest.origin} gives {len(classes)} classes ({examples}), and 2 to {MOST_CLASSES} are needed."
        )
    if not options.order:
        return classes
    ordered_classes = [_match_class_name(name, classes) for name in options.order.split(",")]
    if sorted(ordered_classes) != sorted(classes):
        raise UqbenchError(f"data.order must name each class once: {', '.join(classes)}.")
    return ordered_classes


def _choose_positive(manifest: Manifest, classes: Sequence[str], options: ClassOptions) -> str | None:
    """Return the positive class, or None if it is undetermined. An inferred one is recorded in `manifest`."""
    if options.positive:
        return _match_class_name(options.positive, classes)
    if len(classes) != 2:
        return None
    positive = classes[-1] if options.order else named_positive(classes)
    if positive:
        manifest.decisions.append(f"The positive class is {positive}.")
    else:
        manifest.decisions.append(
            "The class names do not determine the positive class, so metrics are reported for both (data.positive)."
        )
    return positive


def _match_class_name(name: str, classes: Sequence[str]) -> str:
    if (class_name := unify_labels([name], classes)[name]) not in classes:
        raise unknown("class", name, classes)
    return class_name
