"""Read a run's stored predictions as a source model, or as a site."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from uqbench.data.labels import get_label_key
from uqbench.data.store import PreparedDataset
from uqbench.io.column_table import factorize, read_columns
from uqbench.results.stored_run import StoredRun
from uqbench.sites.cases import PredictedCases, SourceModel, SourceTable
from uqbench.task.prediction import Prediction, to_numpy
from uqbench.util import files, progress
from uqbench.util.errors import UqbenchError

if TYPE_CHECKING:
    from uqbench.nn.images import Images
    from uqbench.pipeline.stored_folds import StoredFolds

_UNSEEN_SPLITS = ("test", "ambiguous")


class RunData:
    """The dataset of a run, which a site usually does not have. `data_root` is its location, if it has moved."""

    def __init__(self, run: StoredRun, data_root: str | Path | None) -> None:
        self.run = run
        self.data_root = data_root

    @functools.cached_property
    def dataset(self) -> PreparedDataset | None:
        """The dataset, or None if it is unavailable. With a `data_root`, that is an error."""
        try:
            with progress.quiet():
                return self.run.load_dataset(self.data_root)
        except (UqbenchError, OSError):
            if self.data_root:
                raise
            return None

    def find_rows(self, ids: Sequence[str], set_name: str) -> tuple[PreparedDataset, np.ndarray]:
        """Return the dataset, and its row of each of `ids`, which are the cases of the set `set_name`."""
        dataset = self.dataset
        if set_name in self.run.record.sets and not (dataset and self._is_held_out(dataset, set_name, ids)):
            raise UqbenchError(
                f"{self.run.directory} stores the predictions of {set_name}, but not its images. Pass the path of "
                "those as SITE; or, if the set was held out of the run's data, their path as --data-root."
            )
        if not dataset:
            raise UqbenchError(f"The images of {self.run.directory} are unavailable. Pass their path as --data-root.")
        return dataset, np.array([dataset.row_by_id[case_id] for case_id in ids], int)

    def _is_held_out(self, dataset: PreparedDataset, set_name: str, ids: Sequence[str]) -> bool:
        """Return whether the stored set `set_name` is a part of `dataset`. An external set may have the same ids."""
        if not set(ids) <= dataset.row_by_id.keys():
            return False
        name_key = get_label_key(set_name)
        metas = dataset.get_column_values("meta", ids)
        return all(any(get_label_key(str(value)) == name_key for value in meta.values()) for meta in metas)


def list_site_sets(run: StoredRun) -> list[str]:
    """Return the names of the stored sets of `run` that can be a site."""
    return [*(name for name, scores in run.record.sets.items() if scores.kind == "external"), "test"]


def _has_validation_cases(run: StoredRun, fold_index: int) -> bool:
    artifacts = run.read_fold_artifacts(fold_index)
    return artifacts.has_set("validation") and bool(len(artifacts.read_prediction("validation").ids))


def load_run_source(run: StoredRun, fold_index: int, data_root: str | Path | None, device: str) -> SourceModel:
    """Return the fold `fold_index` of `run`, which has networks."""
    fold_count = len(run.record.folds)
    if not 0 <= fold_index < fold_count:
        raise UqbenchError(f"{run.directory} has no fold {fold_index}; expected 0 to {fold_count - 1}.")
    has_validation_cases = _has_validation_cases(run, fold_index)
    set_name = "validation" if has_validation_cases else "test"
    cases = _read_stored_set(RunData(run, data_root), fold_index, set_name, device)
    if not has_validation_cases:
        cases = dataclasses.replace(cases, notes=["The run has no validation cases, so its test cases replace them."])
    return SourceModel(run.directory, run, fold_index, run.fold_traits[fold_index], run.record.uncertainty, cases)


def load_stored_site(source: SourceModel, run_data: RunData, set_name: str, device: str) -> PredictedCases:
    """Return the stored set `set_name`, from which the run has already excluded the patients of its own data."""
    run = run_data.run
    if set_name == source.validation.name:
        raise UqbenchError(f"The {set_name} cases of {run.directory} are the source's own, so they cannot be the site.")
    if not run.read_fold_artifacts(source.fold_index).has_set(set_name):
        folds = [index for index in range(len(run.record.folds)) if run.read_fold_artifacts(index).has_set(set_name)]
        raise UqbenchError(
            f"Fold {source.fold_index} of {run.directory} has no prediction of {set_name}."
            + "".join(f" Pass --fold {index}." for index in folds[:1])
        )
    return _read_stored_set(run_data, source.fold_index, set_name, device)


def _read_stored_set(run_data: RunData, fold_index: int, set_name: str, device: str) -> PredictedCases:
    """Return a fold's prediction of a set. Features that are not stored are computed if the images are available."""
    run = run_data.run
    stored = run.read_fold_artifacts(fold_index).read_prediction(set_name)
    order = np.argsort(stored.ids, kind="stable")
    ids = stored.ids[order]
    group_names = stored.groups[order]
    groups = factorize(group_names.tolist())[1]
    labels = stored.labels[order]
    prediction = cast(Prediction, stored.prediction).take(order).drop_samples()

    def load_images(stored_folds: "StoredFolds") -> "Images":
        dataset, rows = run_data.find_rows(ids.tolist(), set_name)
        return stored_folds.get_renderer(dataset.get_fold_version(fold_index)).get_images(rows)

    if prediction.features is None and _has_images(run_data, ids.tolist(), set_name):
        import torch

        from uqbench.pipeline.stored_folds import StoredFolds

        stored_folds = StoredFolds(run, device)
        with torch.no_grad():
            features = stored_folds.make_fold(fold_index).features(load_images(stored_folds))
        prediction = prediction.replace(features=to_numpy(features))
    scores = run.record.sets.get(set_name)
    return PredictedCases(
        name=set_name,
        ids=ids,
        groups=groups,
        group_names=group_names,
        labels=labels,
        prediction=prediction,
        unit="image" if set(group_names.tolist()) <= set(ids.tolist()) else run.traits.unit,
        fingerprint=files.digest(
            scores.fingerprint if scores else run.record.data.fingerprint,
            ids.tolist(),
            groups.tolist(),
            labels.tolist(),
        ),
        load_images=load_images,
    )


def _has_images(run_data: RunData, ids: Sequence[str], set_name: str) -> bool:
    if not run_data.dataset:
        return False
    try:
        run_data.find_rows(ids, set_name)
    except UqbenchError:
        return False
    return True


def read_seen_cases(source: SourceModel) -> SourceTable:
    """Return the ids of the cases that the fold of the run `source` was trained or validated on, from split.csv."""
    path = source.path / "split.csv"
    table = read_columns(path, ["id"], path.read_bytes())
    unseen_splits = set(_UNSEEN_SPLITS) - {source.validation.name}
    seen_mask = (table.cells["fold"] == str(source.fold_index)) & np.array(
        [name not in unseen_splits for name in table.get_texts("side")], bool
    )
    table = table.take(seen_mask)
    case_ids = table.get_texts("id")
    groups = table.get_texts("group")
    has_patients = case_ids != groups
    return SourceTable(
        patient_ids=frozenset(groups if has_patients else ()),
        case_ids=frozenset(case_ids),
        probabilities=source.validation.prediction.probabilities,
    )
