"""Convert in-memory data: arrays or a torch Dataset to a `Dataset`, and a DataFrame to a table file."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from uqbench.data.columns import is_identifier_column, patient_column
from uqbench.data.contract import Case, Dataset, Side, side_named
from uqbench.data.identifiers import normalize_ids
from uqbench.data.input_scaling import Measurements, fit_array_window
from uqbench.data.labels import MOST_CLASSES, find_continuous_label, is_missing, named_positive
from uqbench.data.patients import find_patients_in_paths
from uqbench.io.table import column_name, format_csv
from uqbench.targets.multilabel import MultilabelTarget
from uqbench.task.labels import UNLABELLED
from uqbench.task.prediction import to_numpy
from uqbench.util import cache, files
from uqbench.util.errors import UqbenchError, unknown

_ALIASES_BY_FIELD = {
    "images": ("image", "img", "x", "features", "pixel_values"),
    "labels": ("label", "y", "target", "targets"),
    "patients": ("groups",),
    "split": ("splits",),
    "classes": (),
}
"""The fields of in-memory data, in their order in a tuple, and their other keys in a dict."""
_MAX_IMAGE_CHANNELS = 4


def write_frame_to_cache(frame: Any) -> Path:
    """Write the DataFrame `frame` as a CSV file in the cache, so that it is read like any table. Return its path."""
    if any(frame.index.names):
        frame = frame.reset_index()
    frame = frame.convert_dtypes().astype(object)
    text = format_csv(list(map(str, frame.columns)), frame.where(frame.notna(), "").itertuples(index=False))

    def write_entry(directory: Path) -> None:
        files.write_text(directory / "frame.csv", text)

    with cache.get_or_create_entry("data", files.digest(text), write_entry) as directory:
        return directory / "frame.csv"


def extract_fields(data: Any) -> dict[str, Any]:
    """Return the images, labels and other fields of `data` by name.

    `data` is a tuple or dict of arrays, or a torch Dataset whose items are such tuples or dicts.
    """
    if isinstance(data, tuple | Mapping):
        return _parse_fields(data, strict=True)
    items = [_parse_fields(data[index], strict=False) for index in range(len(data))]
    if not items:
        raise UqbenchError("The Dataset has no items.")
    fields: dict[str, Any] = {name: [item[name] for item in items] for name in items[0]}
    has_patient_field = not fields.keys() <= {"images", "labels", "split"}
    if not has_patient_field and getattr(data, "samples", None) and hasattr(data, "root"):  # torchvision's ImageFolder
        paths = [Path(os.path.relpath(path, data.root)) for path, _ in data.samples]
        fields["patients"] = _infer_patients_from_paths(paths, fields["labels"])
    return fields | {"classes": getattr(data, "classes", None)}


def _parse_fields(container: Any, *, strict: bool) -> dict[str, Any]:
    """Return the values of a tuple or dict by field name. An unknown key is an error if `strict`, and else ignored."""
    fields = {}
    if isinstance(container, Mapping):
        field_by_key = {key: name for name, aliases in _ALIASES_BY_FIELD.items() for key in (name, *aliases)}
        field_by_key |= {
            key: key for key in map(column_name, container) if is_identifier_column(key) and key not in field_by_key
        }
        unknown_keys = [key for key in container if column_name(key) not in field_by_key]
        if strict and unknown_keys:
            raise unknown("part of the data", unknown_keys[0], _ALIASES_BY_FIELD)
        fields = {field_by_key[column_name(key)]: value for key, value in container.items() if key not in unknown_keys}
    elif isinstance(container, tuple | list):
        fields = dict(zip(_ALIASES_BY_FIELD, container, strict=False))
    if not {"images", "labels"} <= fields.keys():
        raise UqbenchError(
            "Pass images and labels, and optionally patients and split: as a tuple, or as a dict with those keys."
        )
    return fields


def _infer_patients_from_paths(paths: Sequence[Path], labels: Sequence[object]) -> list[str | None] | None:
    """Return the patient that each of the relative `paths` names, or None. Raise if the evidence is inconclusive."""
    evidence = find_patients_in_paths(
        [path.as_posix() for path in paths], labels, [path.parts[1:-1] for path in paths], strict=True
    )
    if evidence and not evidence.is_conclusive:
        raise UqbenchError(
            f"The Dataset's files may show their patients: {evidence.examples}. Return the patient as the last element "
            "of each item, or pass the directory as data_root."
        )
    return evidence.patients if evidence else None


def _convert_to_texts(values: Any, case_count: int, field_name: str) -> list[str | None]:
    """Return each case's scalar in `values` as text, or None if it is missing."""
    if values is None:
        return [None] * case_count
    arrays = [to_numpy(value) for value in values]
    if len(arrays) != case_count or any(array.size != 1 for array in arrays):
        raise UqbenchError(f"There must be one value of {field_name} for each of the {case_count} cases.")
    return [_format_scalar(array.item()) for array in arrays]


def _format_scalar(scalar: object) -> str | None:
    """Return `scalar` as text, with a whole float as an integer, or None if it is missing."""
    text = str(int(scalar) if isinstance(scalar, float) and scalar.is_integer() else scalar)
    return None if scalar is None or text == "<NA>" or is_missing(text) else text


def _stack_images(raw_images: Any) -> np.ndarray:
    """Return one channels-last array. A feature vector becomes one pixel, and a volume must have a channel axis."""
    arrays = [to_numpy(image) for image in raw_images]
    shapes = {array.shape for array in arrays}
    if len(shapes) != 1 or arrays[0].dtype.kind not in "iuf":
        raise UqbenchError(
            f"The images must be numbers of one shape, and have {sorted(shapes)[:2]}. Resize them first."
        )
    images = np.stack(arrays)
    if images.ndim == 2:
        return images[:, None, None].astype(np.float32)
    is_channels_first = images.ndim > 3 and images.shape[1] <= _MAX_IMAGE_CHANNELS < images.shape[-1]
    if is_channels_first:
        images = np.moveaxis(images, 1, -1)
    if images.ndim not in (3, 4, 5):
        raise UqbenchError(f"A case has shape {images.shape[1:]}; expected an image, a volume or a row of features.")
    return images if images.ndim > 3 else images[..., None]


def _decode_indicator_matrix(matrix: np.ndarray, column_names: Any) -> tuple[list[str], list[str | None]]:
    """Return the class names and each case's label, from a `matrix` `[cases, classes]` of 1, 0, and -1 or NaN.

    A one-hot matrix gives one class for each case. In any other the classes are findings, and -1 or NaN is unknown.
    """
    classes = list(map(str, range(matrix.shape[1]) if column_names is None else column_names))
    indicators = np.nan_to_num(matrix.astype(float), nan=UNLABELLED)
    if len(classes) != matrix.shape[1] or not np.isin(indicators, (1, 0, UNLABELLED)).all():
        raise UqbenchError(f"Labels of several findings must be 1, 0 or -1, for each of {len(classes)} findings.")
    if (indicators.sum(1) == 1).all() and indicators.min() == 0:
        return classes, [classes[index] for index in indicators.argmax(1).tolist()]
    return classes, MultilabelTarget(classes).decode_labels(indicators.astype(int))


def _has_vector_labels(raw_labels: Any) -> bool:
    if not len(raw_labels):
        return False
    first_label = to_numpy(next(iter(raw_labels)))
    return first_label.size > 1 and first_label.ndim == 1


def _read_patients(fields: Mapping[str, Any], case_count: int) -> Sequence[str | None]:
    """Return each case's patient, from the field `patients` or else from another field of identifiers."""
    identifier_columns = {
        name: [text or "" for text in _convert_to_texts(fields[name], case_count, name)]
        for name in fields.keys() - _ALIASES_BY_FIELD
    }
    field_name = "patients"
    if field_name not in fields:
        field_name = patient_column(identifier_columns, "The data", lambda _, key: f"{key} as patients")
    return normalize_ids([text or "" for text in _convert_to_texts(fields.get(field_name), case_count, "patients")])


def _resolve_classes(labels: list[str | None], declared_classes: Any) -> tuple[list[str], list[str | None], bool]:
    """Return the class names, `labels` with indices replaced by those names, and whether the user set their order."""
    distinct_labels = set(filter(None, labels))
    if declared_classes is None and (example := find_continuous_label(distinct_labels)):
        raise UqbenchError(
            f"The labels are {len(distinct_labels)} numbers such as {example}, which are a continuous quantity and not "
            "classes. Group them into classes; or if they are classes, list them under the key 'classes'."
        )
    are_integers = all(label.isdecimal() for label in distinct_labels)
    if declared_classes is None:
        classes = sorted(distinct_labels, key=int if are_integers else str)
    else:
        classes = list(map(str, declared_classes))
        are_indices = are_integers and all(int(label) < len(classes) for label in distinct_labels)
        if are_indices and not distinct_labels <= set(classes):
            labels = [classes[int(label)] if label else label for label in labels]
    if len(classes) > MOST_CLASSES:
        raise UqbenchError(f"The labels have {len(classes)} values, and {MOST_CLASSES} classes are the limit.")
    return classes, labels, are_integers or declared_classes is not None


def _parse_split_names(texts: Sequence[str | None]) -> list[Side | None]:
    if invalid_texts := [text for text in texts if text and not side_named(text)]:
        raise UqbenchError(f"The split {invalid_texts[0]!r} is not train, val or test.")
    return [side_named(text) if text else None for text in texts]


def _measure_value_ranges(images: np.ndarray) -> list[Measurements]:
    """Return the minimum and maximum of each of `images`, which must be finite."""
    pixel_axes = tuple(range(1, images.ndim))
    value_ranges = np.stack([images.min(pixel_axes), images.max(pixel_axes)], axis=1).astype(float)
    if not np.isfinite(value_ranges).all():
        raise UqbenchError("The images hold NaN or infinity.")
    return [Measurements(array_span=(low, high)) for low, high in value_ranges.tolist()]


def build_dataset(fields: Mapping[str, Any]) -> tuple[Dataset, bool]:
    """Return the dataset of the `fields` from `extract_fields`, and whether the user set the order of its classes.

    That order is set by the field `classes`, or by integer labels.
    """
    images = _stack_images(fields["images"])
    case_count = len(images)
    raw_labels = fields["labels"]
    declared_classes = fields.get("classes")
    is_multilabel = False
    if _has_vector_labels(raw_labels):
        matrix = np.stack([to_numpy(label) for label in raw_labels])
        declared_classes, raw_labels = _decode_indicator_matrix(matrix, declared_classes)
        is_multilabel = not set(raw_labels) <= set(declared_classes)
    labels = _convert_to_texts(raw_labels, case_count, "labels")
    split_texts = _convert_to_texts(fields.get("split"), case_count, "split")
    patients = _read_patients(fields, case_count)
    classes, labels, has_class_order = _resolve_classes(labels, declared_classes)
    split_names = _parse_split_names(split_texts)
    measurements = _measure_value_ranges(images)
    are_features = images.shape[1:-1] == (1, 1)
    window = (0.0, 255.0) if images.dtype == np.uint8 else fit_array_window(measurements)
    is_window_fitted = images.dtype != np.uint8 and not are_features
    positive = named_positive(classes) if len(classes) == 2 and not is_multilabel else None
    id_width = len(str(case_count))
    dataset = Dataset(
        cases=[
            Case(
                f"{index:0{id_width}}",
                labels[index],
                patients[index],
                split_names[index],
                measurements=measurements[index] if is_window_fitted else None,
            )
            for index in range(case_count)
        ],
        images=images,
        classes=classes,
        positive=positive,
        symmetric=positive is None,
        size=max(images.shape[1:-1]),
        volume=images.ndim == 5,
        findings=is_multilabel,
        window=window,
        channels=images.shape[3] if are_features else None,
    )
    return dataset, has_class_order
