"""Read a table of predictions, from a run directory or from another tool."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from uqbench.data.columns import is_impersonal
from uqbench.io.archives import File
from uqbench.io.column_table import ColumnTable, read_columns
from uqbench.io.table import NoHeaderError, column_name, parse_number
from uqbench.results import case_identity, output_names, output_scale
from uqbench.results.class_columns import ClassOutputs, find_class_outputs
from uqbench.results.finding_table import FindingOutputs, find_finding_outputs
from uqbench.results.output_names import NATIVE_PREFIX, find_class
from uqbench.results.output_values import ReadOptions
from uqbench.results.training_overlap import find_training_overlap
from uqbench.scoring.base_rows import get_ranking_folds
from uqbench.scoring.rows import Rows
from uqbench.targets.classification import ClassificationTarget
from uqbench.targets.factory import make_classification_target
from uqbench.targets.multiclass import CUTOFF_PREFIX, DECISION_COLUMN
from uqbench.task.labels import is_labelled
from uqbench.task.prediction import entropy
from uqbench.util.errors import UqbenchError, unknown

RUN_TABLE_OPTIONS: dict[str, Any] = {"label_column": "label", "patient_column": "group", "is_stored": True}
"""The options that read the table of a run directory."""
CUSTOM_SCORE_NAME = "given"
"""The score name of a table's uncertainty column, if that column is not the entropy."""
_PER_CLASS_PREFIXES = (NATIVE_PREFIX, "set_")
_AMBIGUOUS_LABEL_NAMES = ("true", "y")
"""Names of label columns that are also common cell values, and so do not identify the header line."""


@dataclass(frozen=True)
class TableCases:
    """The cases to score from a table of predictions, sorted by id if they have ids.

    has_patient_column: whether a column names the patients.
    column_by_role: the column title for each role: "label", "patient", "split", and "outputs" unless named p_CLASS.
    scored_on: "test" or "validation".
    uncertainty_source: a description of where the uncertainty comes from.
    folds: each row's fold index.
    scores: the `u_` columns, by name without that prefix.
    meta: the non-identifying columns and the `meta_` columns, by key.
    patients: each row's patient, if any are named.
    has_decisions: whether the table has a decision for each of several findings.
    titles: the table's spelling of each key of `meta`.
    names: each case's id, or else its path.
    fold_names: the table's name for each index in `folds`.
    may_infer_patients: whether patients may be inferred from the ids: no column names them, and none was ruled out.
    notes: sentences on what was excluded or converted.
    """

    ids: list[str] | None
    classes: list[str]
    rows: Rows
    has_patient_column: bool
    column_by_role: dict[str, str]
    scored_on: str
    uncertainty_source: str
    folds: np.ndarray | None
    scores: dict[str, np.ndarray]
    meta: dict[str, list[str]]
    patients: list[str]
    has_decisions: bool = False
    titles: dict[str, str] = dataclasses.field(default_factory=dict)
    names: list[str] = dataclasses.field(default_factory=list)
    fold_names: list[str] = dataclasses.field(default_factory=list)
    may_infer_patients: bool = False
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def target(self) -> ClassificationTarget:
        has_positive = len(self.classes) == 2 and not self.rows.symmetric
        positive = self.classes[self.rows.positive] if has_positive else None
        return make_classification_target(self.classes, positive, self.rows.ordered, findings=bool(self.rows.findings))

    @property
    def positive(self) -> str | None:
        """The class that sensitivity refers to, if there are two and one is known to be positive."""
        return None if self.rows.symmetric else self.target.get_default_positive()

    def get_fold_indices(self) -> np.ndarray:
        """Return each row's fold, which is 0 if there are no folds."""
        return np.zeros(len(self.rows.labels), int) if self.folds is None else self.folds

    def reorder_classes(self, classes: Sequence[str], positive: str | None, ordered: bool) -> "TableCases":
        """Return the cases with the order and spelling of `classes`, and the given `positive` and `ordered`."""
        indices = [find_class(name, self.classes) for name in classes]
        if len(classes) != len(self.classes) or set(indices) != set(range(len(classes))):
            raise UqbenchError(f"The predictions' classes are {self.classes}; expected {list(classes)}.")
        if positive is not None:
            positive_index = find_class(positive, classes)
            if positive_index is None:
                raise unknown("class", str(positive), classes)
            positive = classes[positive_index]
        target = make_classification_target(classes, positive, ordered, findings=bool(self.rows.findings))
        return dataclasses.replace(self, classes=list(classes), rows=target.reorder_rows(self.rows, np.array(indices)))


class NoValidationRowsError(UqbenchError):
    """The table has no row whose split is val."""


def is_custom_score(uncertainty: np.ndarray, probabilities: np.ndarray) -> bool:
    """Return whether a table's `uncertainty` differs from the entropy of its `probabilities`."""
    return not np.allclose(uncertainty, entropy(probabilities), atol=1e-6)


def read_case_table(path: Path, *, with_meta: bool = False, **options: Any) -> TableCases:
    """Return the cases to score in the table at `path`. `options` are the fields of `ReadOptions`."""
    return PredictionTable(path, ReadOptions(**options)).read_cases(with_meta=with_meta)


class PredictionTable:
    """A table of predictions without its training rows, and the role of each column.

    The roles are decided once, so that test and validation rows are read alike. `content` replaces the file's bytes.
    """

    def __init__(self, path: Path, options: ReadOptions, content: bytes | None = None) -> None:
        table = _load_table(path, options, content)
        options = options.apply_default_columns(table.titles)
        self.split_column = case_identity.find_split_column(table, options)
        self.table, self.validation_mask, self.training_table = case_identity.separate_training_rows(
            table, self.split_column
        )
        self.options = options
        self.id_columns = case_identity.find_id_columns(self.table)
        reserved_columns = {self.split_column, *dataclasses.astuple(self.id_columns), "refer"}
        self.layout = find_finding_outputs(self.table, options) or find_class_outputs(
            self.table, options, reserved_columns
        )
        reserved_columns |= {*self.layout.label_columns, *self.layout.outputs.columns}
        if _has_native_header(self.table, self.layout):
            options = dataclasses.replace(options, patient_column=options.patient_column or "group")
        self.identity = case_identity.CaseIdentity(
            self.table, self.id_columns, self.validation_mask, self.layout.labels, options, reserved_columns
        )
        self.trained_mask = np.zeros_like(self.validation_mask)
        if self.training_table:
            label_column = self.layout.label_columns[0]
            self.trained_mask = find_training_overlap(
                self.training_table, self.identity, label_column, ~self.validation_mask
            )

    def read_cases(self, *, with_meta: bool = False, validation: bool = False) -> TableCases:
        """Return the test rows, or the validation rows if `validation` is true or no test row has a label.

        Non-identifying metadata columns are always read. If `with_meta` is true, so is every `meta_` column.
        """
        table = self.table
        layout = self.layout
        indices, is_validation, notes = self._select_rows(validation)
        identity = self.identity.read(indices)
        indices = identity.indices
        table.require_numbers(layout.outputs.columns, indices)
        if isinstance(layout, FindingOutputs):
            fields = layout.read_fields(table, indices)
            has_uncertainty = "uncertainty" in layout.optional_columns
            score_columns = []
        else:
            fields = _read_class_fields(table, layout, indices)
            has_uncertainty = "uncertainty" in table.titles
            score_columns = [name for name in table.titles if name.startswith("u_")]
        rows = Rows(
            **fields,
            labels=layout.labels[indices],
            groups=identity.groups,
            folds=get_ranking_folds(identity.folds, identity.groups),
            probability_floor=layout.outputs.detect_floor(indices),
        )
        roles = {"label": layout.label_columns[0], "patient": identity.patient_column, "split": self.split_column}
        columns = {role: table.titles[name] for role, name in roles.items() if name}
        output_titles = [table.titles[name] for name in layout.outputs.columns]
        if not all(name.startswith(NATIVE_PREFIX) for name in layout.outputs.columns):
            columns["outputs"] = ", ".join(output_titles)
        used_columns = [*roles.values(), *layout.outputs.columns]
        meta_columns = {} if validation else find_meta_columns(table.titles, used_columns, with_meta)
        return TableCases(
            ids=identity.ids,
            classes=layout.classes,
            rows=rows.marking_rare(),
            has_patient_column=bool(identity.patient_column),
            column_by_role=columns,
            scored_on="validation" if is_validation else "test",
            uncertainty_source="the uncertainty column" if has_uncertainty else "entropy",
            folds=identity.folds,
            scores={name.removeprefix("u_"): table.require_numbers([name], indices)[:, 0] for name in score_columns},
            meta={key: _read_interned_cells(table, name, indices) for key, name in meta_columns.items()},
            patients=identity.patients,
            has_decisions=isinstance(layout, FindingOutputs) and "call" in layout.optional_columns,
            titles={key: table.titles[name][len(name) - len(key) :].strip() for key, name in meta_columns.items()},
            names=self.identity.read_names(indices) if self.split_column else [],
            fold_names=identity.fold_names,
            may_infer_patients=self.identity.may_infer_patients,
            notes=notes + output_scale.describe_scale(layout.outputs.scale, output_titles, logits=self.options.logits),
        )

    def _select_rows(self, validation: bool) -> tuple[np.ndarray, bool, list[str]]:
        """Return the indices of the rows to read, whether they are validation rows, and notes on excluded rows."""
        labelled_mask = is_labelled(self.layout.labels)
        if not labelled_mask.any():
            raise UqbenchError(f"{self.table.path} has no known label.")
        if validation and not (labelled_mask & self.validation_mask).any():
            raise NoValidationRowsError(f"{self.table.path} has no rows with the split val and a label.")
        is_validation = validation or not (labelled_mask & ~self.validation_mask).any()
        split_mask = self.validation_mask == is_validation
        counted_mask = split_mask if validation else split_mask | ~self.validation_mask
        notes = []
        if missing_count := int((counted_mask & ~labelled_mask).sum()):
            noun = "validation row" if validation else "row"
            subject = f"1 {noun} was" if missing_count == 1 else f"{missing_count:,} {noun}s were"
            notes.append(f"{subject} left out for a missing label.")
        if trained_count := int((split_mask & labelled_mask & self.trained_mask).sum()):
            split_name = "validation" if is_validation else "test"
            notes.append(
                f"{trained_count:,} {split_name} rows were left out: a training row has their patient or case."
            )
        indices = np.flatnonzero(split_mask & labelled_mask & ~self.trained_mask)
        if not len(indices):
            raise NoValidationRowsError(f"Each row of {self.table.path} with the split val is a training row too.")
        return indices, is_validation, notes


def _load_table(path: Path, options: ReadOptions, content: bytes | None) -> ColumnTable:
    """Read the table from the header line that has a label column, or else (several findings) from any header."""
    content = File(path.name, path).read() if content is None else content
    label_names = output_names.list_label_names()
    header_names = [name for name in label_names if name not in _AMBIGUOUS_LABEL_NAMES]
    table = None
    with contextlib.suppress(NoHeaderError):
        required_columns = [options.label_column or options.probability_column or header_names]
        table = read_columns(path, required_columns, content, exact=_PER_CLASS_PREFIXES)
    first_line = content.partition(b"\n")[0].decode("utf-8-sig", "replace").strip('"\r')
    named_titles = [options.probability_column, options.default_columns.get("probability_column")]
    is_output_title = output_names.is_output_name(first_line) and first_line.isidentifier()
    is_named = column_name(first_line) in map(column_name, filter(None, named_titles))
    is_one_column = not options.needs_labels and (
        is_output_title or is_named or bool(options.find_known_format([column_name(first_line)]))
    )
    table = table or read_columns(path, [first_line] if is_one_column else [], content, exact=_PER_CLASS_PREFIXES)
    if all(math.isfinite(parse_number(title)) for title in table.titles.values()):
        raise UqbenchError(f"{path} starts with numbers. Add a header line, such as label,p_0,p_1.")
    if not len(table.lines):
        raise UqbenchError(f"{path} has no rows below its header.")
    if options.is_stored:
        return table
    if _has_predict_header(table):  # Its `class` is a prediction, and never a label.
        titles = {name: title for name, title in table.titles.items() if name != "class"}
        table = ColumnTable(table.path, titles, {name: table.cells[name] for name in titles}, table.lines)
    return table.expand_arrays(
        name for name, title in table.titles.items() if name in label_names or output_names.has_output_word(title)
    )


def _has_predict_header(table: ColumnTable) -> bool:
    """Return whether `predict` wrote `table`, to which a user may have added columns."""
    prefixes = {name.partition("_")[0] for name in table.titles}
    return {"class", "p", "uncertainty", "refer"} <= prefixes and ("folds" in prefixes or "image" in table.titles)


def _has_native_header(table: ColumnTable, layout: ClassOutputs | FindingOutputs) -> bool:
    """Return whether `table` is a copy of a run's predictions.csv."""
    has_run_columns = "u_entropy" in table.titles or isinstance(layout, FindingOutputs)
    return has_run_columns and list(table.titles)[:3] == ["id", "group", "label"]


def _read_class_fields(table: ColumnTable, layout: ClassOutputs, indices: np.ndarray) -> dict[str, Any]:
    """Return the fields of `Rows` that the outputs give, for the rows at `indices`."""
    probabilities = layout.probabilities[indices]
    fields = {"probabilities": probabilities}
    if "uncertainty" in table.titles:
        fields["uncertainty"] = table.require_numbers(["uncertainty"], indices)[:, 0]
    else:
        fields["uncertainty"] = entropy(probabilities)
    if "refer" in table.titles:
        fields["referred"] = table.require_numbers(["refer"], indices)[:, 0] != 0
    set_columns = [name for name in table.titles if name.startswith("set_")]
    set_classes = [table.titles[name][len("set_") :].strip() for name in set_columns]
    matched_indices = [find_class(name, set_classes) for name in layout.classes]
    set_indices = [index for index in matched_indices if index is not None]
    if len(set_indices) == len(layout.classes):
        fields["sets"] = table.require_numbers([set_columns[index] for index in set_indices], indices) != 0
    return fields | _read_decisions(table, layout.classes, indices)


def _read_decisions(table: ColumnTable, classes: Sequence[str], indices: np.ndarray) -> dict[str, np.ndarray]:
    """Return `Rows.called` and `Rows.cutoffs` at `indices`, if the table has both decisions and one class's cutoffs."""
    class_index_by_column = {
        name: class_index
        for name, title in table.titles.items()
        if name.startswith(CUTOFF_PREFIX)
        and (class_index := find_class(title[len(CUTOFF_PREFIX) :].strip(), classes)) is not None
    }
    if DECISION_COLUMN not in table.titles or len(class_index_by_column) != 1:
        return {}
    ((column, class_index),) = class_index_by_column.items()
    cutoffs = np.full((len(indices), len(classes)), np.nan)
    cutoffs[:, class_index] = table.require_numbers([column], indices)[:, 0]
    texts, codes = table.factorize(DECISION_COLUMN)
    class_index_by_code = np.zeros(len(texts), int)
    for code in np.unique(codes[indices]).tolist():
        if (decision := find_class(texts[code], classes)) is None:
            raise UqbenchError(
                f"{table.path} has {texts[code]!r} in the column {DECISION_COLUMN}; expected one of {list(classes)}."
            )
        class_index_by_code[code] = decision
    return {"called": class_index_by_code[codes[indices]], "cutoffs": cutoffs}


def _read_interned_cells(table: ColumnTable, column: str, indices: np.ndarray) -> list[str]:
    """Return the cells of `column` at `indices`, with one string object for each distinct cell."""
    texts, codes = table.factorize(column)
    return [texts[code] for code in codes[indices].tolist()]


def find_meta_columns(titles: Mapping[str, str], used_columns: Sequence[str], with_meta: bool) -> dict[str, str]:
    """Return the column for each key of `TableCases.meta`, except `used_columns`. `meta_sex` overrides `sex`."""
    unprefixed = {name: name for name in titles if is_impersonal(name) and name not in used_columns}
    prefixed = {name.removeprefix("meta_"): name for name in titles if name.startswith("meta_")}
    return unprefixed | {key: name for key, name in prefixed.items() if with_meta or is_impersonal(key)}
