"""`uqbench evaluate`: score a finished run on new evaluation sets, without training."""

import contextlib
import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from uqbench.config import provenance, user_code
from uqbench.config.defaults import DEFAULT_DATA
from uqbench.config.run_config import RunConfig, Settings, make_dataset_config
from uqbench.data import sets
from uqbench.data.store import PreparedDataset
from uqbench.io.table import read_table
from uqbench.leaderboards import boards
from uqbench.pipeline import set_scores
from uqbench.pipeline.job_builder import JobBuilder
from uqbench.pipeline.request import External, OodRoot, Request
from uqbench.results import fold_artifacts, record, run_directory
from uqbench.results.pooling import FoldResults
from uqbench.results.result import Result
from uqbench.results.stored_run import RunLike, StoredRun
from uqbench.util import cache, files, progress
from uqbench.util.errors import UqbenchError


def evaluate(
    run: RunLike,
    *,
    external: External = None,
    ood: str | Sequence[str] | None = None,
    ood_root: OodRoot = None,
    shift: bool = False,
    data_root: str | Path | None = None,
    settings: Settings | None = None,
    device: str = "auto",
    download: bool = False,
) -> Result:
    """Score a run's stored networks on new sets, and add the scores to its directory, record and leaderboards.

    run: a result or a run directory.
    external: the path of each external set, by name. For a run derived from tables, it is a table of outputs.
    ood: the names of the datasets on which to score out-of-distribution detection.
    ood_root: the root of the `ood` datasets, or a mapping from their names to their roots.
    shift: whether to score corrupted test images.
    data_root: the root of the run's dataset, if it has moved. The dataset is needed to detect the patients and images
        that the new sets share with it.
    settings: the options of `sets`, except `sets.by`, and of the shifts.
    device: "auto", "cpu", "cuda" or "mps".
    download: whether to download a missing dataset of a new set.
    """
    request = Request.from_arguments(locals() | {"model": "", "uq": "", "data": "", "data_root": None})
    requested_plan = make_dataset_config(DEFAULT_DATA, settings)
    run_path = StoredRun.open(run).directory
    _validate_request(request, requested_plan)
    with user_code.command_scope(), cache.hold_lock(f"run-{files.digest(str(run_path))}"):
        stored_run = StoredRun.open(run)
        if stored_run.record.parent:
            return _evaluate_derived_run(stored_run, request, data_root)
        plan = dataclasses.replace(stored_run.plan, sets=requested_plan.sets, shifts=requested_plan.shifts)
        dataset = stored_run.load_dataset(data_root)
        test_set = _restore_test_set(stored_run, dataset)
        new_sets = JobBuilder().build_extra_sets(request, plan, test_set, _list_used_rows(stored_run, dataset))
        sets.validate_set_names(new_set.name for new_set in new_sets)
        new_sets = [_ensure_unique_name(new_set, stored_run.record) for new_set in new_sets]
        updated_record = _score_and_store_sets(stored_run, new_sets, request)
    output_directory = run_path.parent.parent
    board_directory = None
    if run_path.parent.name == "runs" and (output_directory / "leaderboards").is_dir():
        board_directory = boards.add_record(updated_record, output_directory)
    return Result(record.to_builtins(updated_record), run_path, board_directory, in_memory={"plan": stored_run.plan})


def _evaluate_derived_run(run: StoredRun, request: Request, data_root: str | Path | None) -> Result:
    """Add the external sets of `request` to a run that `adapt` derived. It is on no leaderboard."""
    from uqbench.sites.derived_sets import add_external_sets

    if request.ood or request.shift or not request.external:
        raise UqbenchError(
            f"{run.directory} is adapted to a site, so it takes only --external. Pass --ood or --shift with its source."
        )
    sites = {name: source.strip(":") for name, source in request.external.items()}
    updated_record = add_external_sets(run, sites, request.settings, data_root, request.device)
    return Result(record.to_builtins(updated_record), run.directory)


def _validate_request(request: Request, requested_plan: RunConfig) -> None:
    """Raise an error if `request` changes a setting of the finished run, or specifies no set."""
    allowed_prefixes = ("sets.", *(f"{shift.name}." for shift in requested_plan.shifts))
    for key in request.settings:
        if not key.startswith(allowed_prefixes) or key == "sets.by":
            raise UqbenchError(f"The setting {key} cannot change for a finished run.")
    if not (request.external or request.ood or request.shift or requested_plan.sets.shifts):
        raise UqbenchError("No evaluation set was specified. Pass --external, --ood or --shift.")


def _ensure_unique_name(new_set: sets.EvaluationSet, stored_record: record.Record) -> sets.EvaluationSet:
    """Return `new_set` under a name that no other set of the run has. A name that the user chose is never changed."""
    for name, scores in stored_record.sets.items():
        is_same_set = name == new_set.name and scores.fingerprint == new_set.fingerprint
        if name.casefold() == new_set.name.casefold() and not is_same_set:
            if new_set.kind == "external":
                raise UqbenchError(f"The run already has another set named {name}. Choose a different name.")
            return dataclasses.replace(new_set, name=f"{new_set.name}-{new_set.fingerprint[:8]}")
    return new_set


def _list_used_rows(run: StoredRun, dataset: PreparedDataset) -> np.ndarray:
    """Return the rows of `dataset` that any fold of `run` trained, validated or tested on."""
    case_ids = {row.text("id") for row in read_table(run.directory / "split.csv", ["id"])}
    return np.array([dataset.row_by_id[case_id] for case_id in case_ids if case_id in dataset.row_by_id], int)


def _restore_test_set(run: StoredRun, dataset: PreparedDataset) -> sets.EvaluationSet:
    """Return the test cases of `run` as rows of `dataset`, with the folds and groups that the run used."""
    test_rows = np.array([dataset.row_by_id[case_id] for case_id in run.test_cases.ids])
    groups = run.test_cases.rows.groups
    _, first_index_by_group = np.unique(groups, return_index=True)
    unit_ids = np.arange(len(dataset.images))
    unit_ids[test_rows] = test_rows[first_index_by_group][groups]
    rows_by_fold = [test_rows[run.test_cases.folds == fold_index] for fold_index in range(len(run.record.folds))]
    labels = run.traits.target.encode_labels(dataset.columns["label"])
    return sets.EvaluationSet("test", "test", dataset, rows_by_fold, labels, unit_ids)


def _score_and_store_sets(run: StoredRun, new_sets: Sequence[sets.EvaluationSet], request: Request) -> record.Record:
    """Predict and score `new_sets`, update the directory of `run`, and return its new record."""
    from uqbench.pipeline.stored_folds import StoredFolds

    stored_folds = StoredFolds(run, request.device)
    fold_count = len(run.record.folds)
    with run_directory.update_run_directory(run.directory) as staging_directory:
        fold_directories = [staging_directory / f"fold{fold_index}" for fold_index in range(fold_count)]
        with progress.bar("Folds", fold_count) as advance, contextlib.redirect_stdout(sys.stderr):
            for fold_index, fold_directory in enumerate(fold_directories):
                predictor = stored_folds.load_predictor(fold_index)
                for new_set in new_sets:
                    if len(new_set.fold_rows[fold_index]):
                        prediction_path = fold_artifacts.get_set_path(fold_directory, new_set.name)
                        prediction_path.unlink(missing_ok=True)
                        stored_folds.predict_set(predictor, new_set, prediction_path)
                advance()
        fold_results = FoldResults(
            [
                dataclasses.replace(run.read_fold_artifacts(fold_index), directory=fold_directory)
                for fold_index, fold_directory in enumerate(fold_directories)
            ]
        )
        updated_record = record.add_set_scores(
            run.record, set_scores.score_sets(fold_results, new_sets, run.record.sets)
        )
        updated_record = replace(boards.merge_records(run.record, updated_record), filed=provenance.get_timestamp())
        run_directory.write_set_tables(
            staging_directory, fold_results, ["validation", *(new_set.name for new_set in new_sets)]
        )
        external_sources = run.local_metadata.get("external", {}) | run_directory.describe_external_sources(
            new_sets, request.external
        )
        local_metadata = {**run.local_metadata, "external": external_sources}
        files.write_json(staging_directory / run_directory.LOCAL_METADATA_FILE, local_metadata)
        record.write_record(staging_directory / run_directory.RECORD_FILE, updated_record)
    return updated_record
