"""Convert an .npz of labels and outputs, with any number of Monte Carlo samples, to a table of predictions."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from uqbench.data.columns import make_ambiguous_column_error
from uqbench.data.contract import side_named
from uqbench.io.arrays import list_array_names, read_arrays
from uqbench.io.table import column_name, format_csv
from uqbench.results import output_names, output_scale
from uqbench.results.finding_table import is_one_hot
from uqbench.results.output_scale import Scale
from uqbench.results.output_values import ReadOptions
from uqbench.task.labels import UNLABELLED
from uqbench.task.prediction import Prediction
from uqbench.util.errors import UqbenchError, unknown

_COLUMN_BY_ARRAY = {"ids": "id", "patients": "patient", "groups": "group", "splits": "split", "folds": "fold"}
_COLUMN_BY_ARRAY |= {"patient_ids": "patient_id", "paths": "path", "filenames": "filename"}
_COLUMN_BY_ARRAY |= dict.fromkeys(("class_names", "classes_", "target_names", "label_names"), "classes")


@dataclass(frozen=True)
class ConvertedTable:
    """The CSV `content` of an .npz, the `options` that read it, its number of samples, and `notes` on conversions."""

    content: bytes
    options: ReadOptions
    sample_count: int
    notes: list[str]


@dataclass(frozen=True)
class _Samples:
    """`values` is `[samples, cases, outputs]`. If `exclusive`, the outputs are mutually exclusive classes."""

    values: np.ndarray
    scale: Scale
    exclusive: bool

    def to_prediction(self) -> Prediction:
        """Return the prediction, with an axis of findings unless the outputs are `exclusive`."""
        if self.scale is Scale.LOGITS:
            logits = self.values if self.exclusive else np.stack([np.zeros_like(self.values), self.values], axis=-1)
            return Prediction.from_logits(logits)
        probabilities = output_scale.convert_to_probabilities(self.values, self.scale, exclusive=self.exclusive)
        # The plain mean keeps the file's zeros and decimals, by which rounding is recognised.
        unnormalised = output_scale.remove_scale(self.values, self.scale) if self.exclusive else probabilities
        return Prediction.from_logits(np.log(probabilities.clip(min=1e-30))).revised(calibrated=unnormalised.mean(0))


def convert_to_table(path: Path, options: ReadOptions) -> ConvertedTable:
    """Return each case's label, mean probabilities and scores, and every other array with one value for each case."""
    names = list_array_names(path)
    arrays = dict(zip(map(column_name, names), read_arrays(path, names, texts=True), strict=True))
    arrays = {_COLUMN_BY_ARRAY.get(name, name): values for name, values in _concatenate_splits(arrays).items()}
    class_names = [_format_cell(name) for name in arrays.pop("classes", np.empty(0)).ravel().tolist()]
    arrays = _rename_positional_arrays(arrays)
    options = options.apply_default_columns(arrays)
    labels = _pop_labels(path, arrays, options)
    outputs = _find_output_arrays(path, arrays, len(labels), options)
    columns: dict[str, list] = {
        name: list(map(_format_cell, values.ravel().tolist()))
        for name, values in arrays.items()
        if values.size == len(labels) and (name not in outputs or values.ndim == 1)
    }
    options = dataclasses.replace(options, label_column=None)
    if labels.ndim == 1 and all(values.ndim == 1 for values in outputs.values()):
        for name in columns.keys() - outputs.keys():
            if output_names.is_predicted_class_name(name):
                columns[name] = _format_labels(arrays[name].ravel(), class_names)
        columns = {"label": _format_labels(labels, class_names), **columns}
        if class_names and not options.positive:
            options = dataclasses.replace(options, positive=class_names[-1])
        return ConvertedTable(_format_table(columns), options, 1, [])

    name, samples = _select_sample_array(path, outputs, labels, options)
    prediction = samples.to_prediction()
    if labels.ndim == 2 and samples.exclusive:
        labels = _decode_one_hot(labels, class_names)
    elif labels.ndim == 1 and not samples.exclusive:
        prediction = prediction.finding(0)
    class_count = prediction.probabilities.shape[1]
    if class_names and len(class_names) != class_count:
        raise UqbenchError(f"{path} names {len(class_names)} classes, but its samples have {class_count}.")
    classes = class_names or list(map(str, range(class_count)))
    if labels.ndim == 2:
        for index, finding in enumerate(classes):
            columns[f"label_{finding}"] = list(map(_format_cell, labels[:, index].tolist()))
            columns[f"p_{finding}"] = prediction.probabilities[:, index, 1].tolist()
    else:
        columns = {"label": _format_labels(labels, class_names), **columns}
        columns |= {f"p_{label}": prediction.probabilities[:, index].tolist() for index, label in enumerate(classes)}
        columns |= {f"u_{score}": values.tolist() for score, values in prediction.uncertainties.items()}
    notes = output_scale.describe_scale(samples.scale, [name], logits=options.logits)
    options = dataclasses.replace(options, logits=False, probability_column=None)
    return ConvertedTable(_format_table(columns), options, prediction.drawn, notes)


def _decode_one_hot(labels: np.ndarray, class_names: list[str]) -> np.ndarray:
    """Return the class name of each row of the one-hot `labels`, or "" for a row with no class."""
    indices = np.where(labels.max(1) == 1, labels.argmax(1), UNLABELLED).tolist()
    name_by_index = dict(enumerate(class_names or map(str, range(labels.shape[1]))))
    return np.array([name_by_index.get(index, "") for index in indices])


def _concatenate_splits(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Concatenate arrays such as val_logits and test_logits along the axis of cases, and add an array `split`."""
    arrays_by_split: dict[str, dict[str, np.ndarray]] = {"val": {}, "test": {}}
    for name, values in arrays.items():
        words = name.split("_")
        for split_word, other_words in ((words[0], words[1:]), (words[-1], words[:-1])):
            split_name = "val" if split_word in ("cal", "calib") else side_named(split_word)
            if other_words and split_name in arrays_by_split:
                arrays_by_split[split_name]["_".join(other_words)] = values
    label_name = next((name for name in output_names.list_label_names() if name in arrays_by_split["test"]), None)
    if label_name is None or not any(map(output_names.is_output_name, arrays_by_split["test"])):
        return arrays
    class_arrays = {name: values for name, values in arrays.items() if _COLUMN_BY_ARRAY.get(name, name) == "classes"}
    if label_name not in arrays_by_split["val"]:
        return arrays_by_split["test"] | class_arrays
    case_counts = [np.atleast_1d(split_arrays[label_name]).shape[0] for split_arrays in arrays_by_split.values()]
    concatenated = {"split": np.repeat(list(arrays_by_split), case_counts)}
    for name, test_values in arrays_by_split["test"].items():
        validation_values = arrays_by_split["val"].get(name)
        if validation_values is None:
            continue
        shape = validation_values.shape
        case_axes = (1, 0) if len(shape) == 3 else (0,)
        for axis in case_axes:
            expected_shapes = [(*shape[:axis], count, *shape[axis + 1 :]) for count in case_counts]
            if [shape, test_values.shape] == expected_shapes:
                concatenated[name] = np.concatenate([validation_values, test_values], axis)
                break
    return concatenated | class_arrays


def _has_fractions(values: np.ndarray) -> bool:
    """Return whether any finite element of `values` is not an integer."""
    return values.dtype.kind == "f" and bool((np.modf(values)[0] != 0).any(where=np.isfinite(values)))


def _rename_positional_arrays(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Name the two arrays of `np.savez(file, a, b)` by their values."""
    if len(arrays) != 2 or not all(re.fullmatch(r"arr_\d", name) for name in arrays):
        return arrays
    renamed_arrays = {"outputs" if _has_fractions(values) else "labels": values for values in arrays.values()}
    return renamed_arrays if len(renamed_arrays) == 2 else arrays


def _pop_labels(path: Path, arrays: dict[str, np.ndarray], options: ReadOptions) -> np.ndarray:
    """Remove and return the labels, `[cases]` or `[cases, classes]`."""
    requests_no_labels = column_name(options.label_column or "") == "none"
    has_labels = options.label_column or any(name in arrays for name in output_names.list_label_names())
    if not options.needs_labels and (requests_no_labels or not has_labels):
        return _make_missing_labels(path, arrays, options)
    if options.label_column:
        name = column_name(options.label_column)
        if name not in arrays:
            raise unknown(f"array of {path}:", options.label_column, arrays)
    else:
        name = next((name for name in output_names.list_label_names() if name in arrays), "")
        if not name:
            raise UqbenchError(
                f"{path} needs an array named labels, and has {', '.join(arrays)}. Name it with --label-column."
            )
    labels = arrays.pop(name).squeeze()
    if labels.ndim not in (1, 2) or not labels.size:
        raise UqbenchError(f"{path}: {name} has the shape {labels.shape}; expected [cases] or [cases, classes].")
    return labels


def _make_missing_labels(path: Path, arrays: Mapping[str, np.ndarray], options: ReadOptions) -> np.ndarray:
    """Return NaN for each case. The cases are on the axis that an array of ids shows, or else on the usual one."""
    shape = max((values.shape for values in _find_output_arrays(path, arrays, 0, options).values()), key=len)
    id_counts = [values.size for name, values in arrays.items() if name in _COLUMN_BY_ARRAY.values()]
    case_count = next((count for count in id_counts if count in shape), shape[-2:][0])
    return np.full((case_count, len(options.classes)) if options.has_findings else case_count, np.nan)


def _find_output_arrays(
    path: Path, arrays: Mapping[str, np.ndarray], case_count: int, options: ReadOptions
) -> dict[str, np.ndarray]:
    """Return the arrays that may hold the outputs. Those with an axis of classes or samples come before others."""
    numeric_arrays = {name: values for name, values in arrays.items() if values.dtype.kind in "iuf" and values.ndim}
    if options.probability_column:
        name = column_name(options.probability_column)
        if name not in numeric_arrays:
            raise unknown(f"numeric array of {path}:", options.probability_column, numeric_arrays)
        return {name: numeric_arrays[name]}
    outputs = {name: values for name, values in numeric_arrays.items() if output_names.is_output_name(name)}
    outputs = {name: values for name, values in outputs.items() if case_count in values.shape} or outputs
    outputs = {name: values for name, values in outputs.items() if _has_fractions(values)} or outputs
    if not outputs:
        raise UqbenchError(
            f"{path} needs an array named probabilities, logits or samples, and has {', '.join(arrays) or 'no other'}. "
            "Name it with --probability-column."
        )
    matrices = {name: values for name, values in outputs.items() if values.ndim > 1 or len(values) != case_count}
    return matrices or outputs


def _select_sample_array(
    path: Path, outputs: Mapping[str, np.ndarray], labels: np.ndarray, options: ReadOptions
) -> tuple[str, _Samples]:
    """Return the name and samples of the array with the most samples. Raise if the means of `outputs` differ."""
    candidates = {name: _read_samples(path, name, values, labels, options) for name, values in outputs.items()}
    name = max(candidates, key=lambda name: len(candidates[name].values))
    if len(candidates) > 1:
        means = [samples.to_prediction().probabilities.reshape(len(labels), -1) for samples in candidates.values()]
        tolerance = 2 * output_scale.ROUNDING_ERROR
        if any(mean.shape != means[0].shape or np.abs(mean - means[0]).max() > tolerance for mean in means):
            raise make_ambiguous_column_error(
                path, "the outputs", list(outputs), output_names.format_flag("probability_column", name)
            )
    return name, candidates[name]


def _read_samples(path: Path, name: str, values: np.ndarray, labels: np.ndarray, options: ReadOptions) -> _Samples:
    """Return `values` as `[samples, cases, outputs]`, inferring the axis order and the scale."""
    values = values.astype(float)
    if np.isnan(values).any() or np.isposinf(values).any():
        raise UqbenchError(f"{path}: {name} has values that are not finite.")
    values = values.clip(min=-1e4)  # The logarithm of a probability of 0.
    views = _list_axis_orders(values, labels)
    if not views:
        raise UqbenchError(
            f"{path}: {name} has the shape {values.shape}, and the labels have {labels.shape}. Expected "
            f"[samples, {len(labels)} cases, classes] or [{len(labels)} cases, classes]."
        )
    candidates = []
    for view in views:
        rows = view.reshape(-1, view.shape[-1])
        exclusive = rows.shape[1] > 1
        if labels.ndim == 2:
            states = np.nan_to_num(labels.astype(float), nan=-1) if labels.dtype.kind in "iufb" else None
            exclusive = states is not None and is_one_hot(states, rows, [name], logits=options.logits)
        if scale := output_scale.detect_scale(rows, [name], logits=options.logits, exclusive=exclusive):
            candidates.append(_Samples(view, scale, exclusive))
    if not candidates:
        raise UqbenchError(
            f"The samples of {path}, in {name}, are not probabilities that sum to 1. If they are logits, pass --logits."
        )
    if normalised_candidates := [samples for samples in candidates if samples.scale is not Scale.LOGITS]:
        return normalised_candidates[0]
    # Logits have no sums to show the axis of classes. Samples differ less from each other than classes do.
    label_count = len(np.unique(labels))
    alternatives = [
        samples for samples in candidates[1:] if values.ndim == 3 and samples.values.shape[-1] == label_count
    ]
    if labels.ndim == 2 or candidates[0].values.shape[-1] in (1, label_count):
        return candidates[0]
    return min([candidates[0], *alternatives], key=lambda samples: samples.values.var(0).mean())


def _list_axis_orders(values: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    """Return each view of `values` as `[samples, cases, outputs]` that fits `labels`, the usual one first."""
    if values.ndim == 3:
        views = [values.transpose(axes) for axes in ((0, 1, 2), (1, 0, 2), (2, 0, 1), (0, 2, 1))]
    elif values.ndim == 2:
        views = [values[None], values.T[None], values[..., None], values.T[..., None]]
    else:
        views = []
    views = [view for view in views if view.size and view.shape[1 : 1 + labels.ndim] == labels.shape]
    if labels.ndim == 2 or values.ndim != 2:
        return views
    # A matrix with more columns than two labels need, and without sums of 1, has samples of one probability.
    is_binary = len(np.unique(labels[labels == labels])) <= 2
    may_be_samples = is_binary and (min(values.shape) != 2)
    views = [view for view in views if view.shape[0] == 1 or may_be_samples]
    is_samples_first = may_be_samples and values.shape[0] != len(labels)
    return views[::-1] if is_samples_first and (values.min() < 0 or values.max() > 1) else views


def _format_labels(labels: np.ndarray, class_names: list[str]) -> list[str]:
    """Return `labels` as cells. Indices of `class_names`, from 0 or from 1, become those names."""
    texts = list(map(_format_cell, labels.tolist()))
    distinct_texts = set(texts)
    if labels.dtype.kind not in "iufb" or not class_names or distinct_texts <= set(class_names):
        return texts
    first_index = int(str(len(class_names)) in distinct_texts and "0" not in distinct_texts)
    name_by_text = {str(index): name for index, name in enumerate(class_names, first_index)}
    if any(text in class_names for text in distinct_texts - name_by_text.keys()):
        return texts
    return [name_by_text.get(text, "" if text.startswith("-") else text) for text in texts]


def _format_cell(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()):
        return str(int(value))
    return str(value)


def _format_table(columns: Mapping[str, list]) -> bytes:
    return format_csv(list(columns), zip(*columns.values(), strict=True)).encode()
