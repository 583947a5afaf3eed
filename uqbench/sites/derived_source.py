"""A derived run as the source of `monitor`, `evaluate` and `predict`. Its validation cases are those of its fit."""

import dataclasses
from pathlib import Path
from typing import cast

import msgspec
import numpy as np

from uqbench.data import store
from uqbench.io.column_table import factorize
from uqbench.results import fold_artifacts, rounding
from uqbench.results.stored_run import StoredRun
from uqbench.sites import overlap
from uqbench.sites.cases import PredictedCases, SourceModel, SourceTable, TableFormat
from uqbench.task.prediction import Prediction
from uqbench.util import files

_TABLE_METADATA_FILE = "fold0/table.json"
_OUTPUTS_SET_NAME = "outputs"
_DUPLICATE_TOLERANCE = 1e-3
"""The largest distance between the features of duplicates, relative to the cases' mean distance from their centre."""


def write_table_source(directory: Path, source: SourceModel, fitted_cases: PredictedCases) -> None:
    """Store in the run `directory` how to read the outputs of the table `source`, and those of `fitted_cases`."""
    site_format = fitted_cases.table_format
    assert source.table
    assert site_format
    metadata = {
        "traits": store.serialize_traits(source.traits),
        "uncertainty": source.uncertainty,
        "probability_floor": rounding.compute_floor(site_format.decimals) or source.table.probability_floor,
        "columns": {**source.table.columns, **site_format.columns},
        "formats": msgspec.to_builtins([site_format, source.validation.table_format]),
    }
    files.write_json(directory / _TABLE_METADATA_FILE, metadata)
    outputs = fold_artifacts.LabelledPrediction(
        fitted_cases.prediction, fitted_cases.ids, fitted_cases.group_names, fitted_cases.labels
    )
    outputs.write(fold_artifacts.get_set_path(directory / "fold0", _OUTPUTS_SET_NAME))


def read_table_source(run: StoredRun) -> SourceModel:
    """Return the model from whose tables `run` was derived. Its predictions are the outputs before adaptation."""
    metadata = files.read_json(run.directory / _TABLE_METADATA_FILE)
    outputs = run.read_fold_artifacts(0).read_prediction(_OUTPUTS_SET_NAME)
    prediction = cast(Prediction, outputs.prediction)
    unit = run.record.data.unit
    groups = factorize(outputs.groups.tolist())[1]
    fingerprint = files.digest(run.record.data.fingerprint, outputs.ids.tolist())
    formats = msgspec.convert(metadata["formats"], list[TableFormat])
    cases = PredictedCases(
        "validation",
        outputs.ids,
        groups,
        outputs.groups,
        outputs.labels,
        prediction,
        unit,
        fingerprint,
        table_format=formats[0],
    )
    table = SourceTable(
        patient_ids=frozenset(() if unit == "row" else outputs.groups.tolist()),
        case_ids=frozenset(),
        probabilities=prediction.probabilities,
        probability_floor=metadata["probability_floor"],
        columns=metadata["columns"],
        adapted_formats=formats,
    )
    traits = store.deserialize_traits(metadata["traits"])
    return SourceModel(run.directory, None, 0, traits, metadata["uncertainty"], cases, table)


def exclude_fitted_patients(source: SourceModel, cases: PredictedCases, shared_ids: str) -> PredictedCases:
    """Return `cases` without the patients that the derived run `source` was fitted on.

    The images of those are not stored, so a duplicate is recognised by its features, or in a table by its outputs.
    """
    fitted = source.validation
    id_mask = np.zeros(len(cases.ids), bool)
    if {"image", "row"}.isdisjoint((fitted.unit, cases.unit)):
        id_mask = overlap.find_shared_ids(cases.group_names.tolist(), overlap.make_id_keys(fitted.group_names.tolist()))
    duplicate_mask = np.zeros_like(id_mask)
    features = cases.prediction.features
    if features is not None and fitted.prediction.features is not None:
        from sklearn.metrics import pairwise_distances_argmin_min

        _, distances = pairwise_distances_argmin_min(features.astype(float), fitted.prediction.features.astype(float))
        duplicate_mask = distances <= _DUPLICATE_TOLERANCE * np.linalg.norm(features - features.mean(0), axis=1).mean()
    elif cases.table_format:
        duplicate_mask = overlap.find_shared_outputs(fitted.prediction.probabilities, cases.prediction.probabilities)
    content = "the outputs" if cases.table_format else "an image"
    indices, notes = overlap.exclude_overlap(
        cases.groups,
        id_mask,
        duplicate_mask,
        shared_ids=shared_ids,
        origin=cases.name,
        content=content,
        is_adapted=True,
    )
    return dataclasses.replace(cases.take(indices), notes=[*cases.notes, *notes])
