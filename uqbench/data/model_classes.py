"""Extend prepared data with the classes of a trained model that none of their cases has."""

import dataclasses
from collections.abc import Sequence

from uqbench.data.labels import named_positive
from uqbench.data.store import PreparedDataset
from uqbench.targets.multiclass import MulticlassTarget
from uqbench.util import files


def add_model_classes(data: PreparedDataset, model_classes: Sequence[str]) -> PreparedDataset:
    """Return `data` with the missing `model_classes` appended, so that all the model's outputs are scored.

    Findings are independent, so the model's head drops those that the data lack. Data with a class that the model
    lacks are returned unchanged, and rejected when the model is built.
    """
    traits = data.traits
    data_names = [name.strip().casefold() for name in traits.classes]
    model_names = {name.strip().casefold(): name.strip() for name in model_classes}
    if not isinstance(traits.target, MulticlassTarget) or not set(data_names) < model_names.keys():
        return data
    missing_classes = [name for key, name in model_names.items() if key not in data_names]
    classes = [*traits.classes, *missing_classes]
    positive = named_positive(classes) if len(classes) == 2 else None
    traits = dataclasses.replace(
        traits,
        classes=classes,
        positive=positive,
        symmetric=len(classes) == 2 and not positive,
        ordered=traits.ordered and list(model_names)[: len(data_names)] == data_names,
        notes=[*traits.notes, f"The model also predicts {', '.join(missing_classes)}, which no case has."],
    )
    padding = [0.0] * len(missing_classes)
    padded_columns = {
        name: [[*fractions, *padding] if fractions else fractions for fractions in data.columns[name]]
        for name in ("votes", "truth")
    }
    description = files.digest(data.metadata_digest, classes)
    return dataclasses.replace(data, traits=traits, columns=data.columns | padded_columns, metadata_digest=description)
