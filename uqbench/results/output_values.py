"""Parse a table's columns of outputs, and detect their scale."""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from uqbench.io.column_table import ColumnTable
from uqbench.io.table import column_name
from uqbench.results import output_scale, rounding
from uqbench.results.output_scale import Scale
from uqbench.util.errors import UqbenchError

_SCALE_REMEDY = "Name the columns for their scale, as in p_CLASS, prob_CLASS_percent or logit_CLASS."


@dataclass(frozen=True)
class OutputFormat:
    """How the outputs of a table were read.

    class_by_column: the class of each column of outputs, as the table names it. It is "" for a column that holds the
        confidence in the predicted class.
    """

    class_by_column: dict[str, str]
    scale: Scale


@dataclass(frozen=True)
class ReadOptions:
    """The options of `score` that say how to read a table.

    is_stored: whether it is the table of a run directory.
    needs_labels: whether a table without labels is an error.
    classes: the classes or findings of the model, if they are known.
    has_findings: whether `classes` are findings.
    default_columns: by option name, the column that an unset option takes if the table has that column.
    known_formats: the formats of the tables from which a run was derived, by priority. If there are any, no row's
        probabilities depend on the other rows.
    """

    logits: bool = False
    positive: str | None = None
    label_column: str | None = None
    probability_column: str | None = None
    patient_column: str | None = None
    split_column: str | None = None
    is_stored: bool = False
    needs_labels: bool = True
    classes: Sequence[str] = ()
    has_findings: bool = False
    default_columns: Mapping[str, str] = field(default_factory=dict)
    known_formats: Sequence[OutputFormat] = ()

    def find_known_format(self, columns: Collection[str]) -> OutputFormat | None:
        """Return the first of `known_formats` that a table with `columns` has, and that has `probability_column`."""
        for output_format in self.known_formats:
            names = output_format.class_by_column.keys()
            if names <= set(columns) and (not self.probability_column or column_name(self.probability_column) in names):
                return output_format
        return None

    def apply_default_columns(self, columns: Collection[str]) -> "ReadOptions":
        """Return the options for a table with the normalized `columns`."""
        changes: dict[str, Any] = {
            option: title
            for option, title in self.default_columns.items()
            if not getattr(self, option) and column_name(title) in {*columns, "none"}
        }
        return replace(self, default_columns={}, **changes)


@dataclass(frozen=True)
class OutputValues:
    """The parsed columns of a model's outputs.

    columns: their names in the table.
    values: `[rows, columns]`, with NaN for invalid cells.
    scale: whether the values are probabilities, percentages, log-probabilities or logits.
    exclusive: whether the columns are mutually exclusive classes, rather than independent binary outcomes.
    """

    columns: list[str]
    values: np.ndarray
    scale: Scale
    exclusive: bool

    @functools.cached_property
    def probabilities(self) -> np.ndarray:
        """`[rows, classes]` if `exclusive`, and otherwise `[rows, columns, 2]`."""
        return output_scale.convert_to_probabilities(self.values, self.scale, exclusive=self.exclusive)

    def detect_floor(self, indices: np.ndarray) -> float:
        """Return the probability that replaces a rounded 0 in the rows at `indices`."""
        if self.scale is Scale.LOGITS:
            return 0.0
        return rounding.detect_floor(output_scale.remove_scale(self.values[indices], self.scale))

    def detect_decimals(self, indices: np.ndarray) -> int | None:
        """Return the number of decimals of the probabilities in the rows at `indices`, or None if it is not fixed."""
        if self.scale is Scale.LOGITS:
            return None
        return rounding.detect_decimals(output_scale.remove_scale(self.values[indices], self.scale))


def read_outputs(table: ColumnTable, columns: Sequence[str], options: ReadOptions, *, exclusive: bool) -> OutputValues:
    """Parse `columns`, or raise an error that quotes the first row that fits no scale."""
    values = table.parse_numbers(columns)
    titles = [table.titles[column] for column in columns]
    if np.isnan(values).any(1).all():
        table.require_numbers(columns, np.arange(len(values)))
    if scale := _find_fixed_scale(table, columns, values, options, exclusive=exclusive):
        outputs = OutputValues(list(columns), values, scale, exclusive)
        _check_fixed_scale(table, outputs)
        return outputs
    if scale := output_scale.detect_scale(values, titles, logits=options.logits, exclusive=exclusive):
        return OutputValues(list(columns), values, scale, exclusive)
    index = int(output_scale.find_invalid_rows(values, exclusive=exclusive).argmax())
    numbers = ", ".join(f"{value:g}" for value in values[index])
    expected = "that sum to 1" if exclusive else "from 0 to 1"
    raise UqbenchError(
        f"{table.path}, line {table.lines[index]}: {numbers} are not probabilities {expected}, in "
        f"{', '.join(titles)}. If they are logits, pass --logits."
    )


def _find_fixed_scale(
    table: ColumnTable, columns: Sequence[str], values: np.ndarray, options: ReadOptions, *, exclusive: bool
) -> Scale | None:
    """Return the scale of `columns` for a derived run, or None if there are no `options.known_formats`."""
    if not options.known_formats or options.is_stored:
        return None
    if options.logits:
        return Scale.LOGITS
    for output_format in options.known_formats:
        if set(columns) <= output_format.class_by_column.keys():
            return output_format.scale
    titles = [table.titles[column] for column in columns]
    if exclusive:  # The sum of any one row shows its scale.
        scale = output_scale.detect_scale(values, titles, logits=False, exclusive=True)
        if scale and not output_scale.is_named_logits(titles):
            return scale
    if scale := output_scale.find_named_scale(titles):
        return scale
    site_format = options.known_formats[0]
    if site_format.scale is not Scale.PROBABILITIES:
        raise UqbenchError(
            f"The scale of {', '.join(titles)} in {table.path} is unknown: the run was adapted on "
            f"{site_format.scale.value} in {', '.join(site_format.class_by_column)}. {_SCALE_REMEDY}"
        )
    return Scale.PROBABILITIES


def _check_fixed_scale(table: ColumnTable, outputs: OutputValues) -> None:
    """Raise `UqbenchError` if the values of `outputs` contradict its scale."""
    scale = outputs.scale
    titles = [table.titles[column] for column in outputs.columns]
    expectation = f"The run reads {', '.join(titles)} as {scale.value}"
    if scale is not Scale.LOGITS:
        probabilities = output_scale.remove_scale(outputs.values, scale)
        invalid_mask = output_scale.find_invalid_rows(probabilities, exclusive=outputs.exclusive)
        if invalid_mask.any():
            index = int(invalid_mask.argmax())
            numbers = ", ".join(f"{value:g}" for value in outputs.values[index])
            raise UqbenchError(
                f"{table.path}, line {table.lines[index]}: {expectation}, and cannot read {numbers}. {_SCALE_REMEDY}"
            )
    is_declared = scale is Scale.PERCENTAGES and output_scale.find_named_scale(titles) is scale
    if scale in (Scale.LOGITS, Scale.PERCENTAGES) and not is_declared:
        is_conclusive = outputs.values.size >= output_scale.MIN_VALUE_COUNT or (
            outputs.exclusive and outputs.values.size > len(titles) * 2
        )
        if is_conclusive and not output_scale.find_invalid_rows(outputs.values, exclusive=outputs.exclusive).any():
            raise UqbenchError(f"{expectation}, but every row of {table.path} holds probabilities. {_SCALE_REMEDY}")
