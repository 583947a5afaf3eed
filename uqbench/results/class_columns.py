"""Find the labels and the outputs in a table whose cases have one label each."""

import collections
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from uqbench.data.class_matching import find_class_indices, get_truth_value, match_class_names
from uqbench.data.columns import is_impersonal, make_ambiguous_column_error, resolve_requested_column
from uqbench.data.labels import MOST_CLASSES, is_missing, named_positive, score_class_polarity
from uqbench.io.column_table import ColumnTable
from uqbench.results import output_names
from uqbench.results.label_matching import (
    SIGNIFICANT_Z,
    Labels,
    can_match,
    compute_z_score,
    match_labels,
    match_model_classes,
    read_labels,
    sort_classes,
)
from uqbench.results.output_names import NATIVE_PREFIX, find_class, format_flag
from uqbench.results.output_scale import MIN_VALUE_COUNT, ROUNDING_ERROR, Scale, find_invalid_rows
from uqbench.results.output_values import OutputValues, ReadOptions, read_outputs
from uqbench.util.errors import UqbenchError, unknown

_MAX_LABEL_SPELLINGS = 10 * MOST_CLASSES
_MAX_ABSENT_CLASS_FRACTION = 0.1
_TOP_K_INDEX_NAME = re.compile(r"(top_?k?_?)?(index|indices|idx|label|class|pred)(e?s)?")
_TRUTH_WORDS = {"true", "truth", "target", "label", "gt", "actual"}


@dataclass(frozen=True)
class ClassOutputs:
    """The labels and outputs of a table with one label for each row.

    label_columns: the columns that the labels were read from; `[""]` if the table has no labels.
    classes: the names of the classes.
    labels: each row's index in `classes`, or `UNLABELLED`.
    probabilities: `[rows, classes]`.
    outputs: the parsed columns that `probabilities` were computed from.
    class_by_column: as in `OutputFormat`.
    """

    label_columns: list[str]
    classes: list[str]
    labels: np.ndarray
    probabilities: np.ndarray
    outputs: OutputValues
    class_by_column: dict[str, str] = field(default_factory=dict)

    def get_label_probabilities(self) -> np.ndarray:
        """Return the probability of each row's label, or NaN. It does not depend on the order of the classes."""
        values = np.take_along_axis(self.probabilities, self.labels[:, None], axis=1)[:, 0]
        return np.where(self.labels >= 0, values, np.nan)

    def has_misclassified_rows(self) -> bool:
        """Return whether any label is not the most probable class. Otherwise the labels may be predictions."""
        return bool((self.get_label_probabilities() < self.probabilities.max(1)).any())


def find_class_outputs(table: ColumnTable, options: ReadOptions, reserved: Collection[str]) -> ClassOutputs:
    """Return the labels and outputs of `table`. The `reserved` columns have other roles."""
    if options.label_column:
        column = resolve_requested_column(options.label_column, list(table.titles), table.path)
        if not (options.needs_labels or (column and has_values(table, column))):
            return _read_unlabelled_outputs(table, options)
        if not column:
            raise UqbenchError(f"{table.path} cannot be scored without a column of labels.")
        return _find_outputs(table, column, options)
    named_columns = [
        name
        for name in output_names.list_label_names()
        if name in table.titles and (options.needs_labels or has_values(table, name))
    ]
    if columns := [name for name in named_columns if not _is_continuous(table, name)]:
        return _read_named_label_column(table, columns, options)
    return _read_inferred_label_column(table, options, reserved)


def has_values(table: ColumnTable, column: str) -> bool:
    """Return whether any cell of `column` is not missing."""
    return not all(map(is_missing, table.factorize(column)[0]))


def _read_unlabelled_outputs(table: ColumnTable, options: ReadOptions) -> ClassOutputs:
    """Return the outputs of a table without labels. Unknown classes take their names from the columns."""
    if options.classes:
        return _find_outputs(table, "", options)
    no_labels = read_labels(table, "")
    titles = {name: title for name, title in table.titles.items() if table.is_numeric(name)}
    groups = [
        output_names.find_native_class_columns(titles),
        *output_names.list_column_groups(titles),
        _find_unprefixed_group(table, titles, no_labels),
    ]
    class_lists = [_order_source_classes(list(_drop_statistic_columns(group, no_labels).values())) for group in groups]
    errors = []
    for classes in [*(names for names in class_lists if len(names) > 1), ["0", "1"]]:
        try:
            return _find_outputs(table, "", replace(options, classes=classes))
        except UqbenchError as error:
            errors.append(error)
    raise errors[0]


def _order_source_classes(names: Sequence[str]) -> list[str]:
    """Return the classes `names` in the order of their columns, but sorted if they are two, or are numbers."""
    return sort_classes(names) if len(names) == 2 or all(map(str.isdecimal, names)) else list(names)


def _is_continuous(table: ColumnTable, column: str) -> bool:
    """Return whether `column` has too many distinct fractions to hold labels."""
    if not table.is_numeric(column):
        return False
    values = table.parse_numbers([column])
    return len(np.unique(values[values % 1 > 0])) >= min(MIN_VALUE_COUNT, max(2, len(values) // 2))


def _read_named_label_column(table: ColumnTable, columns: Sequence[str], options: ReadOptions) -> ClassOutputs:
    """Return the labels and outputs for one of the label `columns`, preferring one that differs from the argmax."""
    candidates = {}
    errors = []
    for column in columns:
        try:
            candidates[column] = _find_outputs(table, column, options)
        except UqbenchError as error:
            if column == "label":
                raise
            errors.append(error)
    if not candidates:
        raise errors[0]
    if len(candidates) > 1:
        candidates = {
            name: candidate for name, candidate in candidates.items() if candidate.has_misclassified_rows()
        } or candidates
    first, *others = candidates.values()
    if "label" in candidates or all(_is_equivalent(first, other) for other in others):
        return first
    raise make_ambiguous_column_error(
        table.path, "the label", list(candidates), format_flag("label_column", first.label_columns[0])
    )


def _read_inferred_label_column(table: ColumnTable, options: ReadOptions, reserved: Collection[str]) -> ClassOutputs:
    """Return the labels and outputs, for a table in which no column has a conventional label name.

    The label column is the only one that has the outputs' classes, and either is named for a disease or correlates
    with the outputs without being their argmax.
    """
    min_spelling_count = 1 if options.classes else 2
    columns = [
        name
        for name, title in table.titles.items()
        if name not in reserved
        and not (is_impersonal(name) or output_names.is_derived_name(title) or name.startswith("meta_"))
        and min_spelling_count <= len(table.factorize(name)[0]) <= _MAX_LABEL_SPELLINGS
        and not _is_continuous(table, name)
        and (options.needs_labels or has_values(table, name))
    ]
    candidates = {}
    errors = []
    for column in columns:
        is_named_for_disease = score_class_polarity(table.titles[column]) > 0
        try:
            candidate = _find_outputs(table, column, options)
        except UqbenchError as error:
            if is_named_for_disease:
                errors.append(error)
            continue
        may_be_predictions = not candidate.has_misclassified_rows()
        if _has_model_class_names(table, column, options):  # A site may have too few labels for a test.
            is_label_column = not may_be_predictions or bool((candidate.labels < 0).any())
        else:
            is_label_column = not may_be_predictions and is_predictive(candidate)
        if is_named_for_disease or is_label_column:
            candidates[column] = candidate
    if len(candidates) == 1:
        return next(iter(candidates.values()))
    if errors and not candidates:
        raise errors[0]
    if not (candidates or options.needs_labels):
        return _read_unlabelled_outputs(table, options)
    if choices := list(candidates or columns):
        raise make_ambiguous_column_error(table.path, "the label", choices, format_flag("label_column", choices[0]))
    raise UqbenchError(
        f"{table.path} has no column of labels among {', '.join(list(table.titles.values())[:20])}. "
        "Add each row's true class, in a column named label."
    )


def _has_model_class_names(table: ColumnTable, column: str, options: ReadOptions) -> bool:
    """Return whether each value of `column` is a word that names one of `options.classes`."""
    names = read_labels(table, column).names
    are_words = not any(name.isdecimal() or get_truth_value(name) is not None for name in names)
    return bool(options.classes) and are_words and None not in find_class_indices(names, options.classes)


def is_predictive(candidate: ClassOutputs) -> bool:
    """Return whether the outputs predict the labels significantly better than they predict a rotation of them."""
    indices = list(range(len(candidate.classes)))
    labels = Labels("", candidate.classes, candidate.labels)
    return compute_z_score(candidate.probabilities, labels, indices, indices[1:] + indices[:1]) > SIGNIFICANT_Z


def _is_equivalent(first: ClassOutputs, second: ClassOutputs) -> bool:
    """Return whether both give each row's label the same probability, up to rounding.

    If no label is known, they must give each class the same probability.
    """
    if (first.labels < 0).all() and (second.labels < 0).all():
        if set(first.classes) != set(second.classes):
            return False
        class_order = [second.classes.index(name) for name in first.classes]
        differences = np.abs(first.probabilities - second.probabilities[:, class_order])
    else:
        differences = np.abs(first.get_label_probabilities() - second.get_label_probabilities())
    return not (differences > 2 * ROUNDING_ERROR).any()


def _find_outputs(table: ColumnTable, label_column: str, options: ReadOptions) -> ClassOutputs:
    """Return the outputs for `label_column`: the column that `options` name, the p_CLASS columns, or any others."""
    if known_format := options.find_known_format(table.titles):
        if len(known_format.class_by_column) > 1:
            return _read_group(table, known_format.class_by_column, label_column, options)
        ((column, class_name),) = known_format.class_by_column.items()
        labels = _read_valid_labels(table, label_column, options)
        return _read_single_column(table, column, labels, options, known_class=class_name)
    if options.probability_column:
        if not (column := resolve_requested_column(options.probability_column, list(table.titles), table.path)):
            raise unknown(f"column of {table.path}:", options.probability_column, table.titles)
        return _read_single_column(table, column, _read_valid_labels(table, label_column, options), options)
    native_group = output_names.find_native_class_columns(table.titles)
    labels = _read_valid_labels(table, label_column, options, list(native_group.values()))
    if not options.is_stored:
        native_group = _drop_statistic_columns(native_group, labels)
    is_trusted = options.is_stored or bool(options.classes)
    if len(native_group) > 1 and (is_trusted or can_match(labels, list(native_group.values()))):
        return _read_group(table, native_group, label_column, options)
    labels = _read_valid_labels(table, label_column, options)
    if len(native_group) == 1 and find_class(next(iter(native_group.values())), labels.names) is not None:
        return _read_single_column(table, next(iter(native_group)), labels, options)
    return _find_non_native_outputs(table, labels, options)


def _read_valid_labels(table: ColumnTable, column: str, options: ReadOptions, classes: Sequence[str] = ()) -> Labels:
    """Read the labels in `column`, and raise an error if there are none, or too many distinct ones to be classes."""
    labels = read_labels(table, column, classes)
    if options.classes and (model_labels := labels.convert_to_classes(options.classes)):
        return model_labels
    if not labels.names:
        raise UqbenchError(f"{table.path} has no known label in the column {table.titles[column]}.")
    if len(labels.names) > max(_MAX_LABEL_SPELLINGS, len(table.titles)):
        raise UqbenchError(
            f"The column {table.titles[column]} of {table.path} has {len(labels.names):,} distinct values, which are "
            "not classes. Name the labels with --label-column."
        )
    return labels


def _drop_statistic_columns(group: Mapping[str, str], labels: Labels) -> dict[str, str]:
    """Return `group`, the class name by column, without columns such as p_value that name no label."""
    return {
        column: name
        for column, name in group.items()
        if not output_names.is_non_class_name(name) or find_class(name, labels.names) is not None
    }


def _find_non_native_outputs(table: ColumnTable, labels: Labels, options: ReadOptions) -> ClassOutputs:
    """Return the outputs in columns that are not named p_CLASS. If several groups of columns fit, they must agree."""
    # A class's column stays in its group even if it is malformed, so that the others are not read without it.
    titles = {
        name: title
        for name, title in table.titles.items()
        if name != labels.column and (table.is_numeric(name) or _is_malformed_class_column(table, name, labels))
    }
    groups = [_drop_statistic_columns(group, labels) for group in output_names.list_column_groups(titles)]
    groups.append(_find_unprefixed_group(table, titles, labels))
    groups = [
        group
        for group in groups
        if len(group) > 1
        and can_match(labels, list(group.values()))
        and (_has_fractions(table, list(group)) or all(output_names.has_output_word(titles[name]) for name in group))
    ]
    grouped_columns = {column for group in groups for column in group}
    # Beside a column for each class, only a name such as y_prob is a candidate, and not one such as risk_factor.
    is_candidate = output_names.is_generic_output_name if groups else output_names.is_output_name
    single_columns = [
        name
        for name, title in titles.items()
        if name not in grouped_columns
        and (is_candidate(title) or _find_title_class(title, labels) is not None)
        and _has_fractions(table, [name])
    ]
    readers: list[Callable[[], ClassOutputs]] = [
        *(partial(_read_group, table, group, labels.column, options) for group in groups),
        *(partial(_read_single_column, table, column, labels, options) for column in single_columns),
    ]
    candidates = []
    errors = []
    for read in readers:
        try:
            candidates.append(read())
        except UqbenchError as error:
            errors.append(error)
    if not candidates:
        raise errors[0] if errors else _make_no_outputs_error(table, titles)
    # Logits have no rounding error, but the user computed their metrics from the probabilities, so those come first.
    candidates.sort(key=lambda candidate: (candidate.outputs.scale is Scale.LOGITS) != options.logits)
    if all(_is_equivalent(candidates[0], other) for other in candidates[1:]):
        return candidates[0]
    choices = list(dict.fromkeys(" and ".join(candidate.outputs.columns) for candidate in candidates))
    option = format_flag("probability_column", candidates[0].outputs.columns[-1])
    message_suffix = "" if len(labels.names) == 2 else ", which selects its group of columns"
    raise make_ambiguous_column_error(table.path, "the probabilities", choices, option, message_suffix)


def _is_malformed_class_column(table: ColumnTable, column: str, labels: Labels) -> bool:
    """Return whether the non-numeric `column` is named for a class.

    pandas gives unnamed columns numbers as titles, so such a title names a class only if some cells are numbers.
    """
    title = table.titles[column]
    if _find_title_class(title, labels) is None:
        return False
    return not title.isdecimal() or not np.isnan(table.parse_numbers([column])).all()


def _make_no_outputs_error(table: ColumnTable, numeric_titles: Mapping[str, str]) -> UqbenchError:
    if columns := [name for name in numeric_titles if _has_fractions(table, [name])]:
        option = format_flag("probability_column", columns[0])
        return make_ambiguous_column_error(
            table.path, "the probabilities", columns, option, "; or name a column p_CLASS for each class"
        )
    return UqbenchError(
        f"{table.path} has no column of probabilities, and predicted classes are not enough. It needs a column "
        "p_CLASS for each class, or --probability-column for the positive one of two."
    )


def _has_fractions(table: ColumnTable, columns: Sequence[str]) -> bool:
    """Return whether `columns` hold more than class indices: fractions, or whole percentages."""
    values = table.parse_numbers(columns)
    if (values % 1 > 0).any():
        return True
    is_named = all(output_names.is_output_name(table.titles[column]) for column in columns)
    return is_named and len(np.unique(values[~np.isnan(values)])) > MIN_VALUE_COUNT


def _find_unprefixed_group(table: ColumnTable, titles: Mapping[str, str], labels: Labels) -> dict[str, str]:
    """Return the class name by column, for output columns whose titles are class names without a prefix.

    These are the columns named for a label, or all probability columns if only those sum to 1 in each row.
    """
    group = {column: title for column, title in titles.items() if find_class(title, labels.names) is not None}
    if group and not find_invalid_rows(table.parse_numbers(list(group)), exclusive=True).any():
        return group
    probability_group = {
        column: title
        for column, title in titles.items()
        if not output_names.is_derived_name(title)
        and not find_invalid_rows(table.parse_numbers([column]), exclusive=False).any()
        and _has_fractions(table, [column])
    }
    if probability_group and not find_invalid_rows(table.parse_numbers(list(probability_group)), exclusive=True).any():
        return probability_group
    return group


def _read_group(table: ColumnTable, group: Mapping[str, str], label_column: str, options: ReadOptions) -> ClassOutputs:
    """Read a column for each class. `group` has the class name by column."""
    labels = read_labels(table, label_column, list(group.values()))
    model_labels = labels.convert_to_classes(options.classes) if options.classes else None
    labels = model_labels or labels
    if not (options.needs_labels or options.is_stored):
        class_order = _order_source_classes(list(group.values()))
        group = dict(sorted(group.items(), key=lambda entry: class_order.index(entry[1])))
    if not (options.logits or options.is_stored or options.find_known_format(table.titles)):
        group = _drop_non_class_columns(table, group, labels)
    outputs = read_outputs(table, list(group), options, exclusive=True)
    probabilities = outputs.probabilities if options.is_stored else _reorder_top_k_probabilities(table, group, outputs)
    if model_labels and (indices := match_model_classes(table, labels, list(group.values()), probabilities)):
        return ClassOutputs([label_column], labels.names, labels.codes, probabilities[:, indices], outputs, dict(group))
    if model_labels:
        raise UqbenchError(
            f"{table.path} has outputs for the classes {', '.join(group.values())}, and the model's classes are "
            f"{', '.join(labels.names)}."
        )
    classes, mapping = match_labels(table, labels, list(group.values()), probabilities, is_stored=options.is_stored)
    # Logits have no sums to show that a column without a label is a class, and not an ensemble member or a margin.
    extra_indices = sorted(set(range(len(classes))) - set(mapping))
    is_unverified = outputs.scale is Scale.LOGITS and not options.logits
    if is_unverified and np.isin(probabilities.argmax(1), extra_indices).mean() > _MAX_ABSENT_CLASS_FRACTION:
        extra_titles = [table.titles[outputs.columns[index]] for index in extra_indices[:20]]
        raise UqbenchError(
            f"In {table.path}, no label belongs to {', '.join(extra_titles)}, although they are often the highest. "
            "Remove them; or give --logits if they are classes."
        )
    return ClassOutputs([label_column], classes, labels.encode(mapping), probabilities, outputs, dict(group))


def _reorder_top_k_probabilities(table: ColumnTable, group: Mapping[str, str], outputs: OutputValues) -> np.ndarray:
    """Return the probabilities in class order. Top-k outputs, sorted by rank, are reordered by their index columns."""
    probabilities = outputs.probabilities
    class_count = len(group)
    if (np.diff(probabilities) > 0).any() or not all(map(str.isdecimal, group.values())):
        return probabilities
    columns_by_stem = collections.defaultdict(list)
    for name in table.titles:
        if name not in group and _TOP_K_INDEX_NAME.fullmatch(stem := name.rstrip("0123456789_")):
            columns_by_stem[stem].append(name)
    for columns in columns_by_stem.values():
        cells = zip(*map(table.get_texts, columns), strict=True)
        indices = [list(map(int, re.findall(r"(?<![\w.])\d+", " ".join(row)))) for row in cells]
        if any(len(row) != class_count for row in indices):
            continue
        if (np.sort(indices) != np.sort(indices[0])).any():
            raise UqbenchError(f"{table.path} has only the {class_count} likeliest classes of each row. Save all.")
        return np.take_along_axis(probabilities, np.argsort(indices), axis=1)
    return probabilities


def _drop_non_class_columns(table: ColumnTable, group: Mapping[str, str], labels: Labels) -> dict[str, str]:
    """Drop each column that names no label, if the rows' sums are closer to 1 without it."""
    remaining_columns = dict(group)
    values = table.parse_numbers(list(group))
    values = values[~np.isnan(values).any(1)]
    residuals = values.sum(1) - 1
    for index, (column, name) in enumerate(group.items()):
        if len(remaining_columns) == 2 or not len(values) or find_class(name, labels.names) is not None:
            continue
        new_residuals = residuals - values[:, index]
        is_normalised = np.abs(new_residuals).max() <= ROUNDING_ERROR * len(remaining_columns)
        if is_normalised and np.abs(new_residuals).mean() < np.abs(residuals).mean() / 2 - 1e-6:
            residuals = new_residuals
            del remaining_columns[column]
    return remaining_columns


def _find_title_class(title: str, labels: Labels) -> int | None:
    """Return the index of the label that `title` names, as prob_benign and benign do."""
    names = [title, *output_names.find_native_class_columns({title.lower(): title}).values()]
    names += output_names.extract_class_names(title).values()
    for name in names:
        if (label_index := find_class(name, labels.names)) is not None:
            return label_index
    return None


def _read_single_column(
    table: ColumnTable, column: str, labels: Labels, options: ReadOptions, known_class: str | None = None
) -> ClassOutputs:
    """Read the probability of one of two classes; or, if it is one of a column for each class, those columns.

    `known_class` is the class of `column` in one of `options.known_formats`.
    """
    title = table.titles[column]
    may_have_group = options.probability_column and known_class is None
    if may_have_group and (group_outputs := _read_enclosing_group(table, column, labels, options)):
        return group_outputs
    labels = _add_absent_binary_class(labels)
    if len(labels.names) != 2:
        origin = table.titles[labels.column] if labels.column else "the model"
        raise UqbenchError(
            f"{table.path} needs a column p_CLASS for each class. {title} can only be the probability of one of two "
            f"classes, and {origin} has {len(labels.names)}: {', '.join(labels.names[:20])}."
        )
    outputs = read_outputs(table, [column], options, exclusive=False)
    binary_probabilities = outputs.probabilities[:, 0]
    _reject_true_label_probability(table, column, labels, binary_probabilities[:, 1], options)
    title_index = _find_title_class(title, labels)
    # The number in prob_1 may count outputs or models, and not labels.
    is_numbered = labels.get_integers() and not column.startswith(NATIVE_PREFIX)
    class_indices: np.ndarray | int
    if known_class and (known_indices := match_class_names([known_class], labels.names)):
        class_indices = known_indices[0]
    elif known_class == "":
        class_indices = _read_predicted_classes(table, column, labels)
    elif title_index is None or (is_numbered and _is_inverted(binary_probabilities, labels, title_index)):
        class_indices = _infer_column_class(table, column, labels, binary_probabilities, options)
    else:
        class_indices = title_index
    probabilities = np.where(
        np.reshape(class_indices, (-1, 1)) == 1, binary_probabilities, binary_probabilities[:, ::-1]
    )
    classes = sort_classes(labels.names)
    order = [labels.names.index(name) for name in classes]
    class_name = "" if isinstance(class_indices, np.ndarray) else labels.names[class_indices]
    return ClassOutputs(
        [labels.column], classes, labels.encode(order), probabilities[:, order], outputs, {column: class_name}
    )


def _read_predicted_classes(table: ColumnTable, output_column: str, labels: Labels) -> np.ndarray:
    """Return each row's predicted class as an index of `labels.names`. `output_column` holds the confidence in it."""
    decisions = _find_decisions(table, output_column, labels, min_class_count=1)
    if decisions is None:
        raise UqbenchError(
            f"The run reads {table.titles[output_column]} as the confidence in the predicted class, and {table.path} "
            "has no column of predicted classes. Add one named prediction."
        )
    return decisions


def _reject_true_label_probability(
    table: ColumnTable, column: str, labels: Labels, risks: np.ndarray, options: ReadOptions
) -> None:
    """Raise an error if `column` holds the probability of each row's label, as true_prob does, not of one class."""
    title = table.titles[column]
    if options.probability_column or _TRUTH_WORDS.isdisjoint(output_names.split_words(title)):
        return
    if all(2 * (risks[labels.codes == code] > 0.5).sum() > (labels.codes == code).sum() for code in (0, 1)):
        raise UqbenchError(
            f"In {table.path}, {title} is high for both classes, so it may be the probability of the true label. Save "
            f"that of the positive class; or pass {format_flag('probability_column', title)} if {title} already is."
        )


def _is_inverted(binary_probabilities: np.ndarray, labels: Labels, label_index: int) -> bool:
    """Return whether `binary_probabilities[:, 1]` is significantly lower for `label_index` than for the other label."""
    mapping = [0, 1] if label_index == 1 else [1, 0]
    return compute_z_score(binary_probabilities, labels, mapping[::-1], mapping) > SIGNIFICANT_Z


def _read_enclosing_group(table: ColumnTable, column: str, labels: Labels, options: ReadOptions) -> ClassOutputs | None:
    """Read the group of columns that `column` belongs to, unless that column alone gives all probabilities."""
    values = table.parse_numbers([column])
    if len(labels.names) <= 2 and not find_invalid_rows(values, exclusive=False).any():
        return None
    for group in output_names.list_column_groups(table.titles):
        group = _drop_statistic_columns(group, labels)
        if column in group and len(group) > 1 and can_match(labels, list(group.values())):
            return _read_group(table, group, labels.column, options)
    return None


def _add_absent_binary_class(labels: Labels) -> Labels:
    """Return `labels` with both 0 and 1, or both false and true, if all rows have one of them."""
    for names in (["0", "1"], ["False", "True"]):
        if len(labels.names) == 1 and labels.names[0].title() in names:
            return Labels(labels.column, names, labels.encode([names.index(labels.names[0].title())]))
    return labels


def _infer_column_class(
    table: ColumnTable, column: str, labels: Labels, binary_probabilities: np.ndarray, options: ReadOptions
) -> np.ndarray | int:
    """Return the index of the label whose probability `column` holds, or one for each row if it is a confidence.

    `binary_probabilities` is `[rows, 2]`: 1 minus the column's probability, and that probability.
    """
    title = table.titles[column]
    risks = binary_probabilities[:, 1]
    is_confidence = np.nanmin(risks) >= 0.5
    decisions = _find_decisions(table, column, labels)
    if decisions is not None:
        for index in (1, 0):
            if np.nanmin(risks[decisions == index]) >= np.nanmax(risks[decisions != index]):
                return index
        if is_confidence:
            return decisions
    if is_confidence and len(risks) >= MIN_VALUE_COUNT and not options.probability_column:
        raise UqbenchError(
            f"In {table.path}, {title} is never below 0.5, so it may be the confidence in the predicted class. Add "
            f"that class as a column named prediction; or pass {format_flag('probability_column', title)} if it is "
            "the positive class's probability."
        )
    if options.positive:
        if (positive_index := find_class(options.positive, labels.names)) is None:
            raise unknown("class", options.positive, labels.names)
        return positive_index
    index = labels.names.index(sort_classes(labels.names)[-1])
    is_declared = bool(options.probability_column and named_positive(labels.names))
    if any(score_class_polarity(name) < 0 for name in output_names.extract_class_names(title).values()):
        index = 1 - index
        is_declared = False
    if not is_declared and _is_inverted(binary_probabilities, labels, index):
        other_class = labels.names[1 - index]
        raise UqbenchError(
            f"In {table.path}, {title} was read as the probability of {labels.names[index]!r}, but it is higher for "
            f"{other_class!r}. Name its class, as with {format_flag('positive', other_class)}."
        )
    return index


def _find_decisions(
    table: ColumnTable, output_column: str, labels: Labels, min_class_count: int = 2
) -> np.ndarray | None:
    """Return each row's predicted class as an index of `labels.names`.

    Return None unless a column has at least `min_class_count` of the two classes, and no other value.
    """
    for column, title in table.titles.items():
        if column in (output_column, labels.column) or not output_names.is_predicted_class_name(title):
            continue
        if len(table.factorize(column)[0]) > MIN_VALUE_COUNT:
            continue
        decisions = read_labels(table, column)
        mapping = [index for name in decisions.names if (index := find_class(name, labels.names)) is not None]
        if min_class_count <= len(decisions.names) == len(set(mapping)) and (decisions.codes >= 0).all():
            return decisions.encode(mapping)
    return None
