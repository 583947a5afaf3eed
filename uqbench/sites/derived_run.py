"""Writes the directory of a derived run. It is complete without its parent, whose weights it links or copies."""

from pathlib import Path
from typing import Any

import numpy as np

from uqbench.io.table import read_table, write_table
from uqbench.pipeline.probe import PROBE_FILE
from uqbench.pipeline.site_fit import SITE_DIRECTORY
from uqbench.results import fold_artifacts, record, run_directory
from uqbench.results.adaptation import PARENT_RECORD_FILE
from uqbench.results.pooling import PooledPredictions
from uqbench.results.stored_run import StoredRun
from uqbench.sites.cases import PredictedCases
from uqbench.sites.derived_source import write_table_source
from uqbench.sites.fitting import SiteFitter
from uqbench.sites.validation import SiteScores
from uqbench.targets.base import Target
from uqbench.task.prediction import Prediction
from uqbench.util import files


def write_derived_files(
    directory: Path,
    derived_record: record.Record,
    fitter: SiteFitter,
    scores: SiteScores,
    fitted_prediction: Prediction,
) -> None:
    """Write a derived run into the empty `directory`. Its validation cases are those that it was fitted on.

    fitted_prediction: the final fit's prediction of those cases.
    """
    site = fitter.site
    final = scores.final
    fold_directory = directory / "fold0"
    metadata: dict[str, Any] = {"diagnostics": [], "notes": [], "flags": [], "traces": {}}
    calibration_data = final.fit.calibration
    if run := fitter.source.run:
        parent_fold = run.read_fold_artifacts(fitter.source.fold_index)
        metadata = dict(parent_fold.metadata)
        calibration_data = parent_fold.read_calibration_data()
        _copy_parent_files(run, fitter.source.fold_index, directory)
    else:
        write_table_source(directory, fitter.source, site.take(final.fit_indices))
    metadata |= {"uncertainty": derived_record.uncertainty, **fold_artifacts.serialize_guarantees(fitted_prediction)}
    fold_artifacts.write_fit_artifacts(fold_directory, calibration_data, metadata)
    indices = final.fit_indices
    validation = fold_artifacts.LabelledPrediction(
        fitted_prediction, site.ids[indices], site.group_names[indices], site.labels[indices]
    )
    validation.write(fold_artifacts.get_set_path(fold_directory, "validation"))
    final.fit.write(directory / SITE_DIRECTORY, fitter.methods.settings)
    if final.weights:
        final.weights.write(directory / SITE_DIRECTORY)
    if scores.after:
        _write_predictions(directory / run_directory.CASE_TABLE_FILES["test"], scores.after, site, fitter.target)
    record.write_record(directory / run_directory.RECORD_FILE, derived_record)


def _copy_parent_files(run: StoredRun, fold_index: int, directory: Path) -> None:
    """Add the networks of the parent's fold, and the files that describe their input and training cases."""
    parent_fold_directory = run.directory / f"fold{fold_index}"
    for member_directory in parent_fold_directory.glob("member*"):
        files.link_or_copy_tree(member_directory, directory / "fold0" / member_directory.name)
    if (parent_fold_directory / PROBE_FILE).exists():
        files.link_or_copy(parent_fold_directory / PROBE_FILE, directory / "fold0" / PROBE_FILE)
    split_rows = [row.cells for row in read_table(run.directory / "split.csv", ["id", "fold"])]
    fold_rows = [{**cells, "fold": "0"}.values() for cells in split_rows if cells["fold"] == str(fold_index)]
    write_table(directory / "split.csv", list(split_rows[0]), fold_rows)
    local_metadata: dict[str, Any] = dict(run.local_metadata)
    if fold_traits := run.local_metadata.get("fold_traits"):
        local_metadata["fold_traits"] = [fold_traits[fold_index]]
    files.write_json(directory / run_directory.LOCAL_METADATA_FILE, local_metadata)
    record.write_record(directory / PARENT_RECORD_FILE, run.record)


def _write_predictions(path: Path, scored: PooledPredictions, site: PredictedCases, target: Target) -> None:
    """Write the `scored` predictions, whose `ids` are indices into `site`. `fold` is that of the cross-validation."""
    indices = scored.ids
    id_columns = {"id": site.ids[indices].tolist(), "group": site.group_names[indices].tolist()}
    meta_columns = {key: np.array(cells, object)[indices].tolist() for key, cells in site.meta.items()}
    prediction_columns = target.make_columns(scored.rows, scored.folds, scored.scores)
    run_directory.write_columns(path, id_columns | prediction_columns | run_directory.prefix_meta_columns(meta_columns))
