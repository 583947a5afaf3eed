"""Scores a derived run on further external sets, and applies a run that was derived from tables to new outputs."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from uqbench.config.run_config import Settings
from uqbench.data.sets import validate_set_names
from uqbench.pipeline import set_scores
from uqbench.pipeline.site_fit import clear_decisions, read_site_fit
from uqbench.results import fold_artifacts, record, run_directory
from uqbench.results.output_values import ReadOptions
from uqbench.results.pooling import FoldResults
from uqbench.results.stored_run import StoredRun
from uqbench.sites import loading
from uqbench.sites.derived_source import read_table_source
from uqbench.task.prediction import Prediction
from uqbench.util.errors import UqbenchError


def predict_outputs(run: StoredRun, tables: Sequence[Any]) -> tuple[list[str], Prediction]:
    """Return the id and the adapted prediction of each row of `tables`, for a `run` that was derived from tables."""
    source = read_table_source(run)
    parts = [loading.read_outputs(table, source) for table in tables]
    outputs = Prediction.concatenate([clear_decisions(cases.prediction) for cases in parts])
    return [case_id for cases in parts for case_id in cases.ids.tolist()], read_site_fit(run).apply(outputs)


def add_external_sets(
    run: StoredRun, sites: Mapping[str, Any], settings: Settings, data_root: str | Path | None, device: str
) -> record.Record:
    """Score the derived `run` on the labelled cases of `sites`, update its directory, and return its new record.

    sites: each set's images or table of outputs, by name.
    """
    validate_set_names(sites)
    source = loading.load_source(run.directory, ReadOptions(), data_root=data_root, device=device)
    new_scores = {}
    with run_directory.update_run_directory(run.directory) as directory:
        fold = dataclasses.replace(run.read_fold_artifacts(0), directory=directory / "fold0")
        for name, site in sites.items():
            cases = loading.load_site(
                source, site, ReadOptions(), settings=settings, data_root=data_root, device=device
            )
            if source.run and not cases.load_images:
                raise UqbenchError(f"{site} is a table of outputs, and {run.directory} predicts images. Pass those.")
            cases = cases.take(np.flatnonzero(fold.target.compute_labelled_mask(cases.labels)))
            if not len(cases.ids):
                raise UqbenchError(f"{site} has no labels, so it cannot be scored.")
            check_set_name_is_free(name, cases.fingerprint, run.record)
            prediction = cases.prediction if source.run else read_site_fit(run).apply(cases.prediction)
            path = fold_artifacts.get_set_path(fold.directory, name)
            path.unlink(missing_ok=True)
            fold_artifacts.LabelledPrediction(prediction, cases.ids, cases.group_names, cases.labels).write(path)
            new_scores[name] = set_scores.score_external_set(FoldResults([fold]), name, cases.fingerprint, cases.notes)
        updated_record = record.add_set_scores(run.record, new_scores)
        run_directory.write_set_tables(directory, FoldResults([fold]), new_scores)
        record.write_record(directory / run_directory.RECORD_FILE, updated_record)
    return updated_record


def check_set_name_is_free(name: str, fingerprint: str, run_record: record.Record) -> None:
    """Raise `UqbenchError` if the run has an external set of this `name`, ignoring case, with other cases."""
    for other_name, scores in run_record.sets.items():
        if other_name.casefold() == name.casefold() and (other_name, scores.fingerprint) != (name, fingerprint):
            raise UqbenchError(f"The run already has another set named {other_name}. Choose a different name.")
