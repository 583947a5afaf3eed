"""Read a source model, or a site's cases, from a table of outputs."""

import dataclasses
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from uqbench.data.class_matching import match_class_names
from uqbench.data.columns import is_person_column
from uqbench.data.contract import Traits
from uqbench.data.labels import is_missing, named_positive
from uqbench.io.column_table import ColumnTable, factorize
from uqbench.io.table import column_name
from uqbench.results import output_scale, prediction_files, record, rounding, run_directory
from uqbench.results.case_table import CUSTOM_SCORE_NAME, PredictionTable, find_meta_columns, is_custom_score
from uqbench.results.class_columns import ClassOutputs, is_predictive
from uqbench.results.finding_table import FindingOutputs
from uqbench.results.label_matching import is_index_range, sort_classes, sort_names
from uqbench.results.output_names import find_class
from uqbench.results.output_values import OutputFormat, ReadOptions
from uqbench.sites import overlap
from uqbench.sites.cases import PredictedCases, SourceModel, SourceTable, TableFormat, make_site_name
from uqbench.task.labels import UNLABELLED, is_labelled
from uqbench.task.prediction import MEAN_PROBABILITY_SCORES, Prediction
from uqbench.util import files, progress
from uqbench.util.errors import UqbenchError, unknown

COLUMN_OPTIONS = ("label_column", "probability_column", "patient_column", "split_column")
SATURATION_FLOOR = 1e-8
"""Replaces a probability of 0 in a table that is not rounded. In single precision, 1 - p is 0 below 3e-8."""


class OutputTable:
    """An open table of outputs, whose rows may have no labels. `file` is anything that `score` accepts."""

    def __init__(self, file: Any, options: ReadOptions) -> None:
        self.path = prediction_files.ensure_table_file(file)
        if not self.path.is_file():
            problem = "is a directory, and not a run" if Path(file).expanduser().is_dir() else "does not exist"
            raise UqbenchError(f"{file} {problem}. Expected a table of the model's outputs, or a run directory.")
        self.is_stored = prediction_files.is_run_predictions(self.path)
        self.name = make_site_name(self.path.parent if self.is_stored else self.path)
        self.has_logit_arrays = options.logits and _is_npz(self.path)
        self.content: PredictionTable
        self.content, _, self.notes = prediction_files.open_predictions(
            self.path, dataclasses.replace(options, needs_labels=False)
        )
        self.layout = self.content.layout
        self.table = self.content.table
        self.has_findings = isinstance(self.layout, FindingOutputs)
        self.all_indices = np.arange(len(self.table.lines))

    @classmethod
    def open_for_model(cls, file: Any, source: SourceModel, options: ReadOptions) -> "OutputTable":
        """Open a table with outputs of the model `source`. A derived run reads it as it read its site's."""
        traits = source.traits
        if source.table and (adapted_formats := source.table.adapted_formats):
            has_logit_arrays = adapted_formats[0].has_logit_arrays and _is_npz(prediction_files.ensure_table_file(file))
            options = dataclasses.replace(
                options,
                logits=options.logits or has_logit_arrays,
                known_formats=[table_format.outputs for table_format in adapted_formats],
            )
        positive = options.positive
        if not positive and len(traits.classes) == 2 and traits.positive != sort_classes(traits.classes)[-1]:
            positive = traits.positive
        outputs = cls(
            file, dataclasses.replace(options, classes=traits.classes, has_findings=traits.findings, positive=positive)
        )
        outputs._check_numbered_order(source)
        return outputs

    def _check_numbered_order(self, source: SourceModel) -> None:
        """Raise `UqbenchError` if two numbered outputs may be in either order, and no labels show which."""
        if not (isinstance(self.layout, ClassOutputs) and self._list_numbered_columns(source.traits)):
            return
        adapted_formats = source.table.adapted_formats if source.table else ()
        table_formats = adapted_formats or filter(None, [source.validation.table_format])
        is_ambiguous = any(table_format.is_order_ambiguous for table_format in table_formats)
        if is_ambiguous and not (
            self.content.options.find_known_format(self.table.titles) or is_predictive(self.layout)
        ):
            negative, positive = source.traits.classes
            raise UqbenchError(
                f"{self.path} has numbered outputs, whose order is ambiguous: the source's first column is for "
                f"{positive}, but by convention the first is for {negative}. Name the columns p_{negative} and "
                f"p_{positive}."
            )

    def _list_numbered_columns(self, traits: Traits) -> list[str]:
        """Return the column of each class of `traits` if the outputs are numbered and not named; otherwise `[]`."""
        column_by_name = {name: column for column, name in self.layout.class_by_column.items()}
        names = list(column_by_name)
        if len(names) != len(traits.classes) or set(names) == set(traits.classes) or not is_index_range(names):
            return []
        return [column_by_name[name] for name in sort_names(names)]

    def _describe_format(self, indices: np.ndarray, traits: Traits) -> TableFormat:
        """Return how the rows at `indices` are read."""
        class_by_column = self.layout.class_by_column
        names = [class_by_column[column] for column in self.table.titles if column in class_by_column]
        has_positive_first = len(names) == 2 and not self.has_findings and names[0] == named_positive(names)
        return TableFormat(
            outputs=OutputFormat(class_by_column, self.layout.outputs.scale),
            columns=_list_reusable_columns(self),
            decimals=self.layout.outputs.detect_decimals(indices),
            has_logit_arrays=self.has_logit_arrays,
            is_order_ambiguous=has_positive_first and not (self.is_stored or is_index_range(names)),
        )

    def detect_floor(self) -> float:
        """Return the probability that a rounded 0 stands for, or 0 if the outputs are not rounded."""
        return self.layout.outputs.detect_floor(self.all_indices)

    def read_probabilities(self, indices: np.ndarray, traits: Traits) -> np.ndarray:
        """Return the probabilities of the rows at `indices`, in the class order of `traits`."""
        class_order = self._find_class_order(traits)
        self.table.require_numbers(self.layout.outputs.columns, indices)
        layout = self.layout
        probabilities = layout.outputs.probabilities if isinstance(layout, FindingOutputs) else layout.probabilities
        return np.take(probabilities[indices], class_order, axis=1)

    def read_uncertainty(self, indices: np.ndarray, traits: Traits) -> np.ndarray | None:
        """Return the table's own uncertainty of the rows at `indices`, or None if it has no such column."""
        if isinstance(self.layout, FindingOutputs):
            columns = self.layout.optional_columns.get("uncertainty")
            if not columns:
                return None
            return np.take(self.table.require_numbers(columns, indices), self._find_class_order(traits), axis=1)
        if "uncertainty" not in self.table.titles:
            return None
        return self.table.require_numbers(["uncertainty"], indices)[:, 0]

    def read_cases(
        self, indices: np.ndarray, traits: Traits, uncertainty: str, *, floor: float = 0.0, sort: bool = True
    ) -> PredictedCases:
        """Return the rows at `indices`, sorted by id if `sort` is true.

        `uncertainty` names the headline score. `floor` replaces a probability of 0 if the table's rounding is unknown,
        and always for a derived run.
        """
        identity = self.content.identity.read(indices)
        name_column = self.content.id_columns.name
        indices = identity.indices
        if name_column:
            ids = np.array(self.content.identity.read_names(indices))
        else:
            ids = np.strings.zfill(indices.astype(f"U{len(str(len(self.all_indices)))}"), 8)
        order = np.argsort(ids if sort else indices, kind="stable")
        indices = indices[order]
        ids = ids[order]
        group_names = np.array(identity.patients)[order] if identity.patients else ids
        groups = factorize(group_names.tolist())[1] if identity.patients else np.arange(len(ids))
        unit = "row"
        if identity.patient_column:
            is_person = is_person_column(identity.patient_column) or identity.patient_column == name_column
            unit = "patient" if is_person else "group"
        labels = self._read_labels(indices, traits)
        prediction = self._read_prediction(indices, traits, uncertainty, floor)
        arrays = [groups, labels, prediction.probabilities, prediction.score(uncertainty)]
        array_digests = [hashlib.sha256(array.tobytes()).hexdigest() for array in arrays]
        output_titles = [self.table.titles[column] for column in self.layout.outputs.columns]
        scale_notes = output_scale.describe_scale(
            self.layout.outputs.scale, output_titles, logits=self.content.options.logits
        )
        if self.content.options.known_formats:
            scale_notes = []
        progress.say(self._describe_columns(len(ids), labels, identity.patient_column))
        if numbered_columns := self._list_numbered_columns(traits):
            pairs = zip(numbered_columns, traits.classes, strict=True)
            mapping = ", ".join(f"{self.table.titles[column]!r} is {name}" for column, name in pairs)
            progress.say(f"The outputs of {self.name} are numbered: {mapping}.")
        return PredictedCases(
            name=self.name,
            ids=ids,
            groups=groups,
            group_names=group_names,
            labels=labels,
            prediction=prediction,
            unit=unit,
            fingerprint=files.digest(ids.tolist(), array_digests),
            meta=self._read_meta(indices),
            notes=[*self.notes, *scale_notes],
            table_format=self._describe_format(indices, traits),
        )

    def _describe_columns(self, row_count: int, labels: np.ndarray, patient_column: str) -> str:
        """Return a sentence that says which columns were read."""

        def describe_role(role: str, columns: Sequence[str]) -> str:
            titles = [repr(self.table.titles[column]) for column in columns if column]
            if len(titles) > 3:
                titles[2:] = [f"{len(titles) - 2} more"]
            return f"{role} from {', '.join(titles)}" if titles else f"no column of {role}"

        labelled_count = int(is_labelled(labels).sum())
        label_role = f"{labelled_count:,} labels" if 0 < labelled_count < row_count else "labels"
        scale = self.layout.outputs.scale
        roles = [
            describe_role(
                "outputs" if scale is output_scale.Scale.PROBABILITIES else f"outputs ({scale.value})",
                self.layout.outputs.columns,
            ),
            describe_role(label_role, self.layout.label_columns),
            describe_role("patients", [patient_column]),
        ]
        return f"Read {row_count:,} rows of {self.name}: {'; '.join(roles)}."

    def _find_class_order(self, traits: Traits) -> list[int]:
        """Return the index among the table's classes of each class of `traits`."""
        classes = self.layout.classes
        order = None
        if self.has_findings == traits.findings and len(classes) == len(traits.classes):
            order = match_class_names(traits.classes, classes)
            if not order and is_index_range(classes) and self._list_numbered_columns(traits):
                order = [classes.index(name) for name in sort_names(classes)]
        if not order or len(set(order)) < len(classes):
            nouns = {True: "findings", False: "classes"}
            raise UqbenchError(
                f"{self.path} has the {nouns[self.has_findings]} {', '.join(classes)}, and the model has the "
                f"{nouns[traits.findings]} {', '.join(traits.classes)}. Use the model's names."
            )
        return order

    def _read_labels(self, indices: np.ndarray, traits: Traits) -> np.ndarray:
        class_order = self._find_class_order(traits)
        labels = self.layout.labels[indices]
        if self.has_findings:
            return np.take(labels, class_order, axis=1)
        return np.asarray(np.append(np.argsort(class_order), UNLABELLED)[labels])

    def _read_prediction(self, indices: np.ndarray, traits: Traits, uncertainty: str, floor: float) -> Prediction:
        probabilities = self.read_probabilities(indices, traits)
        if not probabilities.all():
            if not self.content.options.known_formats:
                floor = self.detect_floor() or floor
            probabilities = rounding.replace_zeros(probabilities, floor or SATURATION_FLOOR)
        scores = {}
        for column in self.table.titles:
            name = column.removeprefix("u_")
            if name != column and name not in MEAN_PROBABILITY_SCORES and not self.has_findings:
                scores[name] = self.table.require_numbers([column], indices)[:, 0]
        if uncertainty not in {*scores, *MEAN_PROBABILITY_SCORES}:
            values = self.read_uncertainty(indices, traits)
            if values is None:
                raise UqbenchError(
                    f"The model's uncertainty score, {uncertainty}, cannot be computed from probabilities, and "
                    f"{self.path} has no column named uncertainty."
                )
            scores[uncertainty] = values
        return Prediction(np.log(probabilities)[None], scores, probabilities)

    def _read_meta(self, indices: np.ndarray) -> dict[str, list[str]]:
        """Return the cells of the non-identifying columns, by key."""
        used_columns = [*self.layout.label_columns, *self.layout.outputs.columns, self.content.identity.patient_column]
        column_by_key = find_meta_columns(self.table.titles, used_columns, with_meta=False)
        return {key: self.table.cells[column][indices].tolist() for key, column in column_by_key.items()}

    def list_inferred_patients(self, cases: PredictedCases) -> list[str]:
        """Return the patient of each of `cases` if the table's ids or paths show them, and otherwise `[]`."""
        return [] if self.is_stored or cases.unit == "row" else cases.group_names.tolist()

    def list_ids(self, table: ColumnTable, role: str) -> list[str]:
        """Return each row's cell in the column of the `role` "patient" or "case" of `table`, or `[]` if there is none.

        A run of external predictions numbers its groups, so they identify no patient.
        """
        column = self.content.id_columns.name
        if role == "patient":
            column = "" if self.is_stored else self.content.identity.patient_column
        return table.get_texts(column) if column else []


def _is_npz(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def make_columns_optional(options: ReadOptions, option_names: Sequence[str]) -> ReadOptions:
    """Return `options`, in which each of `option_names` applies only to a table that has its column."""
    titles = {name: title for name in option_names if (title := getattr(options, name))}
    titles = {name: title for name, title in titles.items() if column_name(title) != "none"}
    changes: dict[str, Any] = dict.fromkeys(titles)
    return dataclasses.replace(options, default_columns={**options.default_columns, **titles}, **changes)


def load_table_source(file: Any, options: ReadOptions) -> SourceModel:
    """Return the model whose outputs are in `file`. An option may name a column that only the site has."""
    outputs = OutputTable(file, make_columns_optional(options, COLUMN_OPTIONS))
    traits = _infer_traits(outputs, options.positive)
    indices, notes = _select_source_rows(outputs)
    probabilities = outputs.read_probabilities(indices, traits)
    custom_score = outputs.read_uncertainty(indices, traits)
    has_custom_score = custom_score is not None and is_custom_score(custom_score, probabilities)
    uncertainty = CUSTOM_SCORE_NAME if has_custom_score else "entropy"
    cases = outputs.read_cases(indices, traits, uncertainty)

    seen_tables = [outputs.table.take(np.isin(outputs.all_indices, indices))]
    if outputs.content.training_table:
        seen_tables.append(outputs.content.training_table)
    seen_ids = {
        role: frozenset(name for table in seen_tables for name in outputs.list_ids(table, role))
        for role in ("patient", "case")
    }
    source_table = SourceTable(
        patient_ids=seen_ids["patient"] or frozenset(outputs.list_inferred_patients(cases)),
        case_ids=seen_ids["case"],
        probabilities=probabilities,
        probability_floor=outputs.detect_floor(),
        columns=_list_reusable_columns(outputs),
    )
    cases = dataclasses.replace(cases, notes=[*cases.notes, *notes])
    return SourceModel(outputs.path, None, 0, traits, uncertainty, cases, source_table)


def _infer_traits(outputs: OutputTable, positive: str | None) -> Traits:
    """Return the traits of the model of `outputs`. `positive` is the user's choice of the positive class."""
    classes = outputs.layout.classes
    default_positive = named_positive(classes) if len(classes) == 2 and not outputs.has_findings else None
    is_ordered = False
    if outputs.is_stored:
        run_record = record.read_record(outputs.path.with_name(run_directory.RECORD_FILE))
        classes = list(run_record.data.classes)
        default_positive = run_record.data.positive
        is_ordered = run_record.data.ordered
    if positive is not None:
        indices = match_class_names([positive], classes)
        index = indices[0] if indices else find_class(positive, classes)
        if index is None:
            raise unknown("class", positive, classes)
        positive = classes[index]
    positive = positive or default_positive
    return Traits(
        classes=classes,
        positive=positive,
        ordered=is_ordered,
        symmetric=positive is None,
        findings=outputs.has_findings,
    )


def _select_source_rows(outputs: OutputTable) -> tuple[np.ndarray, list[str]]:
    """Return the indices of the validation rows, or else of the test rows; and a note on any that are excluded."""
    content = outputs.content
    selected_mask = content.validation_mask if content.validation_mask.any() else ~content.validation_mask
    notes = []
    if trained_count := int((selected_mask & content.trained_mask).sum()):
        notes.append(f"{trained_count:,} rows of the source were left out: a training row has their patient or case.")
    indices = np.flatnonzero(selected_mask & ~content.trained_mask)
    if not len(indices):
        raise UqbenchError(f"Each validation row of {outputs.path} has the patient or case of a training row.")
    return indices, notes


def _list_reusable_columns(outputs: OutputTable) -> dict[str, str]:
    """Return by option name the columns of `outputs` that have the same role in a site's table, if it has them."""
    if outputs.is_stored:
        return {}
    content = outputs.content
    columns = {name: title for name in COLUMN_OPTIONS if (title := getattr(content.options, name))}
    if len(outputs.layout.label_columns) == 1 and not outputs.has_findings:
        columns.setdefault("label_column", outputs.layout.label_columns[0])
    if content.identity.patient_column != content.id_columns.name:
        columns.setdefault("patient_column", content.identity.patient_column)
    if column_name(columns.get("label_column", "")) == "none":  # Another table may be scored.
        del columns["label_column"]
    return {name: title for name, title in columns.items() if title}


def open_site_table(source: SourceModel, file: Any, options: ReadOptions) -> OutputTable:
    """Open the table of a site. It need not have a column that an option names, if the source's table has it."""
    if source.table:
        source_columns = source.table.columns
        options = dataclasses.replace(options, default_columns=source_columns)
        shared_options = [name for name, title in source_columns.items() if getattr(options, name) == title]
        options = make_columns_optional(options, shared_options)
    outputs = OutputTable.open_for_model(file, source, options)
    if source.table and source.path.is_file() and _is_same_content(outputs.path, source.path):
        raise UqbenchError(
            f"SOURCE and SITE are the same table, {outputs.path}. Pass the outputs on the model's validation cases as "
            "SOURCE, and those on the new site's cases as SITE."
        )
    return outputs


def _is_same_content(first: Path, second: Path) -> bool:
    return first.stat().st_size == second.stat().st_size and files.hash_file(first) == files.hash_file(second)


def load_table_site(source: SourceModel, outputs: OutputTable, seen: SourceTable, shared_ids: str) -> PredictedCases:
    """Return the cases of `outputs`, without training rows and without the patients in `seen`."""
    indices = outputs.all_indices
    cases = outputs.read_cases(indices, source.traits, source.uncertainty, floor=seen.probability_floor, sort=False)
    site_ids = outputs.list_ids(outputs.table, "patient") or outputs.list_inferred_patients(cases)
    source_ids = seen.patient_ids
    if not (site_ids and source_ids):  # A table's only column of ids may name its patients.
        site_ids = outputs.list_ids(outputs.table, "case") or site_ids
        source_ids = seen.case_ids or source_ids
    source_keys = overlap.make_id_keys(name for name in source_ids if not is_missing(name))
    id_mask = overlap.find_shared_ids(site_ids or [""] * len(indices), source_keys)
    duplicate_mask = np.zeros_like(id_mask)
    if not (source.run and source.run.record.parent):  # Otherwise `exclude_fitted_patients` compares the outputs.
        duplicate_mask = overlap.find_shared_outputs(
            seen.probabilities, outputs.read_probabilities(indices, source.traits)
        )
    kept_indices, notes = overlap.exclude_overlap(
        cases.groups,
        id_mask,
        duplicate_mask,
        shared_ids=shared_ids,
        origin=str(outputs.path),
        content="the outputs",
        is_adapted=bool(seen.adapted_formats),
    )
    if training_table := outputs.content.training_table:
        notes.append(
            f"{len(training_table.lines):,} rows of the site were left out as training rows. "
            "--split-column none includes them."
        )
    order = np.argsort(cases.ids[kept_indices], kind="stable")
    return dataclasses.replace(cases.take(kept_indices[order]), notes=[*cases.notes, *notes])
