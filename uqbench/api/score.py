"""`uqbench score`: compute the metrics of predictions that were made outside uqbench."""

import dataclasses
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from uqbench.config import provenance
from uqbench.config.run_config import Settings
from uqbench.data.columns import FILE_PROPERTY_KEYS, is_impersonal, is_person_column
from uqbench.data.labels import named_positive
from uqbench.leaderboards import boards
from uqbench.results import case_table, record, run_directory, statements
from uqbench.results.finding_cutoffs import fit_and_apply_cutoffs
from uqbench.results.label_matching import sort_classes
from uqbench.results.output_values import ReadOptions
from uqbench.results.prediction_files import ensure_table_file, is_run_predictions, open_predictions
from uqbench.results.result import Result
from uqbench.scoring import subgroups
from uqbench.scoring.base_rows import get_ranking_folds
from uqbench.targets.base import DecisionRules
from uqbench.targets.classification import require_classification
from uqbench.targets.multiclass import MulticlassTarget
from uqbench.util import cache, files, progress
from uqbench.util.errors import UqbenchError

_UNGROUPED_NOTE = "With no column of patients, intervals resample rows, and may be too narrow."


def score(
    file: Any,
    *,
    uq: str | None = None,
    settings: Settings | None = None,
    name: str | None = None,
    board: str | None = None,
    positive: str | None = None,
    ordered: bool = False,
    logits: bool = False,
    probability_column: str | None = None,
    label_column: str | None = None,
    patient_column: str | None = None,
    split_column: str | None = None,
    seed: int = 0,
    keep: bool = False,
    out: str | Path = ".",
) -> Result:
    """Score the predictions of any model, from a table of labels and outputs.

    file: a CSV file, a workbook, an .npz, a DataFrame, or a run. The outputs are a column for each class, such as
        `p_CLASS`, `prob_CLASS` or `logit_0`, or one column for the positive one of two classes. With several findings,
        each has a column `p_FINDING`; and `label` lists them as A|B, or each has a column `label_FINDING`.
    uq: calibrators or `risk-control`, joined by "+". They are fitted on the validation rows that share no case or
        patient with the test rows.
    settings: the options of `uq`.
    name: the name under which to add the result, marked as external, to the leaderboard whose test cases have the
        same ids and labels.
    board: the name of that leaderboard, if several match.
    positive: the positive one of two classes. By default it is inferred from the class names.
    ordered: whether the classes are grades, in the order of their columns.
    logits: whether the outputs are logits, although their column names do not say so.
    probability_column: the column of the positive class's probability, if names and values do not identify it.
    label_column: the column of labels. By default it is detected by name.
    patient_column: the column of patient ids, or "none". By default it is detected as for the dataset `table`.
    split_column: the column of train, val and test, or "none". By default it is detected as for the dataset `table`.
    seed: the seed under which the result is recorded, and with which `uq` is fitted.
    keep: whether to write a run directory, which `report` needs. `name` implies it.
    out: the directory that contains `runs/` and `leaderboards/`.

    With a split column, only the test rows are scored. Rows with a missing label are excluded and counted.
    Non-identifying columns, such as `sex` and `hospital`, define subgroups.
    """
    path = ensure_table_file(file)
    output_directory = Path(out).expanduser().resolve()
    if settings and not uq:
        raise UqbenchError("--set is for the options of --uq, and no --uq was specified.")
    options = ReadOptions(logits, positive, label_column, probability_column, patient_column, split_column)
    source_record = record.read_record(path.with_name(run_directory.RECORD_FILE)) if is_run_predictions(path) else None
    if source_record:
        require_classification(source_record.target, str(path), "score")
    table, sample_count, conversion_notes = open_predictions(path, options)
    cases = table.read_cases(with_meta=keep or name is not None)
    cases = dataclasses.replace(cases, notes=[*cases.notes, *conversion_notes])
    progress.say(_describe_columns(cases))

    board_record = _find_board_record(cases, path, output_directory, board) if name else None
    if source_record:
        rows = dataclasses.replace(cases.rows, probability_floor=source_record.probability_floor)
        cases = dataclasses.replace(cases, rows=rows)
    if board_record:
        cases = _apply_reference_classes(cases, board_record, None, ordered=ordered)
        cases = _copy_board_groups(cases, board_record, path, output_directory)
    elif source_record:
        cases = _apply_reference_classes(cases, source_record, positive, ordered=ordered)
    elif isinstance(cases.target, MulticlassTarget):
        cases = _resolve_class_order_and_positive(cases, positive, ordered=ordered, is_calibrated=bool(uq))

    if uq:
        cases, rules, record_fields = _calibrate_cases(cases, table, path, uq, settings, seed)
    else:
        cases, rules, cutoff_notes = fit_and_apply_cutoffs(cases, table, path)
        record_fields = {"notes": cutoff_notes}
    new_record = _score_cases(cases, rules, name or "predictions", seed, record_fields | {"samples": sample_count})
    if board_record:
        new_record = replace(new_record, data=board_record.data, split=board_record.split, cases=board_record.cases)
    if not (keep or name):
        return Result(record.to_builtins(new_record), in_memory={"cases": cases})

    digest_inputs = [files.hash_file(path), logits, cases.column_by_role]
    if uq:
        digest_inputs += [new_record.settings, seed]
    if probability_column or "outputs" in cases.column_by_role:
        digest_inputs += [probability_column, positive]
    new_record.predictions = files.digest(*digest_inputs)
    run_path = _write_external_run(new_record, cases, output_directory)
    return Result(
        record.to_builtins(new_record),
        run_path,
        boards.add_record(new_record, output_directory) if board_record else None,
    )


def _describe_columns(cases: case_table.TableCases) -> str:
    """Return a sentence that says which rows are scored, and which columns were read."""
    columns = cases.column_by_role
    rows = f"the {cases.scored_on} rows of {columns['split']!r}" if "split" in columns else "all rows"
    sources = f"patients from {columns['patient']!r}" if cases.has_patient_column else "no patient column"
    if "outputs" in columns:
        sources = f"outputs from {columns['outputs']!r}, {sources}"
    classes = ", ".join(cases.classes)
    fold_note = "" if cases.rows.folds is None else " Cases are ranked within their fold."
    if isinstance(cases.target, MulticlassTarget):
        return (
            f"Scoring {rows}, with labels from {columns['label']!r}, {sources}, and the classes {classes}.{fold_note}"
        )
    return f"Scoring {rows}, with {sources}, and the findings {classes}.{fold_note}"


def _apply_reference_classes(
    cases: case_table.TableCases, reference: record.Record, positive: str | None, *, ordered: bool
) -> case_table.TableCases:
    """Return `cases` with the classes of `reference`. `positive` and `ordered` override it if they are set."""
    data = reference.data
    return cases.reorder_classes(list(data.classes), positive or data.positive, ordered or data.ordered)


def _resolve_class_order_and_positive(
    cases: case_table.TableCases, positive: str | None, *, ordered: bool, is_calibrated: bool
) -> case_table.TableCases:
    """Return `cases` with a positive class, and with sorted classes if their column order could decide a tie."""
    classes = cases.classes
    if ordered:
        return cases.reorder_classes(classes, positive or classes[-1], True)
    probabilities = cases.rows.probabilities
    has_ties = (probabilities == probabilities.max(1, keepdims=True)).sum() > len(probabilities)
    if has_ties or is_calibrated:
        classes = sort_classes(classes)
    return cases.reorder_classes(classes, positive or named_positive(classes), False)


def _calibrate_cases(
    cases: case_table.TableCases,
    table: case_table.PredictionTable,
    path: Path,
    uq: str,
    settings: Settings | None,
    seed: int,
) -> tuple[case_table.TableCases, DecisionRules, dict[str, Any]]:
    """Fit `uq` on the validation rows of `table`. Return the calibrated `cases`, their rules, and record fields."""
    from uqbench.pipeline import external_predictions

    plan = external_predictions.make_calibration_plan(uq, settings)
    if "split" not in cases.column_by_role or cases.scored_on != "test":
        raise UqbenchError(
            f"{uq} is fitted on validation rows and scored on test rows, so {path} needs a split column "
            "with val and test."
        )
    validation_cases = table.read_cases(validation=True).reorder_classes(cases.classes, None, False)
    return external_predictions.calibrate_cases(plan, cases, validation_cases, path, seed)


def _score_cases(
    cases: case_table.TableCases, rules: DecisionRules, model_name: str, seed: int, extra_fields: dict[str, Any]
) -> record.Record:
    """Score `cases`. `extra_fields` override the default fields, except that notes and diagnostics are merged."""
    rows = cases.rows
    target = cases.target
    notes = [] if cases.has_patient_column else [_UNGROUPED_NOTE]
    notes = list(dict.fromkeys([*notes, *cases.notes, *extra_fields.pop("notes", ())]))
    notes += statements.describe_probability_floor(rows.probability_floor)
    diagnostics = extra_fields.pop("diagnostics", [])
    if {"expected_entropy", "mutual_information"} <= cases.scores.keys():
        aleatoric = float(cases.scores["expected_entropy"].mean())
        epistemic = float(cases.scores["mutual_information"].mean())
        diagnostics.append({"aleatoric": aleatoric, "epistemic": epistemic})
        notes.append(
            f"On average the samples' entropy is {aleatoric:.3f} nats aleatoric, and {epistemic:.3f} epistemic."
        )
    subgroup_columns = {
        key: column for key, column in cases.meta.items() if is_impersonal(key) and key not in FILE_PROPERTY_KEYS
    }
    default_fields = {
        "code": "",
        "model": model_name,
        "uq": "external",
        "transforms": [],
        "seed": seed,
        "settings": {},
        "changed": {},
        "data": _build_data_fields(cases),
        "split": record.SplitSummary("as given", leaks=False),
        "scored_on": cases.scored_on,
        "uncertainty": cases.uncertainty_source,
        "notes": notes,
        "flags": ["external"],
        "by_group": target.score_by_group(rows, rows.groups),
        "subgroups": subgroups.score_columns(rows, subgroup_columns),
        "cost": {},
        "diagnostics": diagnostics,
        "provenance": provenance.collect_provenance([]),
    }
    return record.build_record(target, rows, cases.scores, cases.folds, rules, **default_fields | extra_fields)


def _build_data_fields(cases: case_table.TableCases) -> dict[str, Any]:
    """Return the fields of the record's `data`."""
    class_counts = cases.target.compute_class_mask(cases.rows.labels).sum(0).tolist()
    return {
        "name": "external data",
        "classes": dict(zip(cases.classes, class_counts, strict=True)),
        "positive": cases.positive,
        **cases.target.to_record_fields(),
        "ordered": cases.rows.ordered,
        "unit": _get_group_unit(cases),
        "synthetic": False,
    }


def _get_group_unit(cases: case_table.TableCases) -> str:
    """Return what the cases are grouped by. A column such as `group` or `lesion_id` need not identify patients."""
    if not cases.has_patient_column:
        return "row"
    return "patient" if is_person_column(cases.column_by_role.get("patient", "")) else "group"


def _write_external_run(new_record: record.Record, cases: case_table.TableCases, output_directory: Path) -> Path:
    """Write the run directory of `new_record` below `output_directory`, and return its path."""
    key = files.digest(record.to_builtins(new_record) | {"provenance": None})
    run_name = f"{record.make_slug('external', new_record.model)}-seed{new_record.seed}-{key[:8]}"
    run_path = output_directory / "runs" / run_name
    files.mark_output_directory(output_directory)
    with cache.hold_lock(f"run-{files.digest(str(run_path))}"):
        run_directory.write_external_run(run_path, new_record, cases)
    return run_path


def _find_board_record(
    cases: case_table.TableCases, path: Path, output_directory: Path, requested_board: str | None
) -> record.Record:
    """Return a record of the one leaderboard whose test cases have the ids and labels of `cases`."""
    if cases.ids is None:
        raise UqbenchError(f"{path} needs an id column to be added to a leaderboard.")
    matches = {}
    for stored_name, candidate in boards.load_one_record_per_board(output_directory).items():
        try:
            reordered_cases = cases.reorder_classes(list(candidate.data.classes), None, False)
        except UqbenchError:
            continue
        label_digest = record.compute_case_digests(cases.ids, reordered_cases.rows, reordered_cases.target).labels
        # A leaderboard of an earlier protocol matches under the name that it has in the current protocol.
        current_name = boards.make_board_name(replace(candidate, protocol=record.PROTOCOL))
        has_same_labels = candidate.cases and label_digest == candidate.cases.labels
        if has_same_labels and requested_board in (None, stored_name, current_name):
            matches[current_name] = candidate
    if not matches:
        raise UqbenchError(
            f"No leaderboard in {output_directory / 'leaderboards'} has the ids and labels of {path} as its test "
            "cases. The split.csv in a run directory lists them."
        )
    if len(matches) > 1:
        raise UqbenchError(f"{path} matches several leaderboards. Select one with --board: {', '.join(matches)}.")
    return next(iter(matches.values()))


def _copy_board_groups(
    cases: case_table.TableCases, board_record: record.Record, path: Path, output_directory: Path
) -> case_table.TableCases:
    """Return `cases` with the groups and folds of the leaderboard, which paired comparisons require.

    If the table lacks them, they are read from any run directory of that leaderboard.
    """
    has_groups = board_record.cases and files.digest(cases.rows.groups.tolist()) == board_record.cases.groups
    has_folds = cases.folds is not None or board_record.split.folds == 1
    if not (has_groups and has_folds):
        run_cases = _read_board_cases(board_record, output_directory)
        if run_cases is not None:
            groups = run_cases.rows.groups
            folds = cases.folds if has_folds else run_cases.folds
            rows = dataclasses.replace(cases.rows, groups=groups, folds=get_ranking_folds(folds, groups))
            return dataclasses.replace(cases, rows=rows, has_patient_column=True, folds=folds)
    if not has_groups:
        raise UqbenchError(
            f"{path} needs the group column of that leaderboard, as in any of its runs' predictions.csv."
        )
    return dataclasses.replace(cases, has_patient_column=True)


def _read_board_cases(board_record: record.Record, output_directory: Path) -> case_table.TableCases | None:
    """Read the predictions.csv of the first run with the cases and split of `board_record`, if there is one."""
    for record_path in sorted(output_directory.glob(f"runs/*/{run_directory.RECORD_FILE}")):
        run_record = record.read_record(record_path)
        if run_record.cases == board_record.cases and run_record.split == board_record.split:
            return case_table.read_case_table(record_path.with_name("predictions.csv"), **case_table.RUN_TABLE_OPTIONS)
    return None
