"""Read a site's images as the run read its own, and predict them with one of its folds."""

import contextlib
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from uqbench.config import keys, machine, registry
from uqbench.config.core_options import SetOptions
from uqbench.config.defaults import DIRECTORY_READER, TABLE_READER
from uqbench.config.plugin_options import NamedOptions
from uqbench.config.run_config import RunConfig, Settings
from uqbench.data import prepare
from uqbench.data.audit import duplicates
from uqbench.data.audit.overlap import find_overlap
from uqbench.data.columns import column_names
from uqbench.data.contract import Source
from uqbench.data.decoding import list_files
from uqbench.data.external_labels import encode_external_labels
from uqbench.data.manifest.table_rows import TABLE_SUFFIXES
from uqbench.data.sets import EvaluationSet
from uqbench.data.store import PreparedDataset
from uqbench.io.column_table import factorize
from uqbench.io.table import NoHeaderError, column_name, open_records
from uqbench.pipeline import job_builder
from uqbench.results import fold_artifacts, run_directory
from uqbench.results.stored_run import StoredRun
from uqbench.sites import overlap
from uqbench.sites.cases import PredictedCases, SourceModel, make_site_name
from uqbench.sites.stored_sets import RunData, read_seen_cases
from uqbench.task.geometry import make_geometry
from uqbench.task.prediction import Prediction
from uqbench.util import cache, files, progress
from uqbench.util.errors import UqbenchError

if TYPE_CHECKING:
    from uqbench.nn.images import Images
    from uqbench.pipeline.stored_folds import StoredFolds

_PREDICTION_FILE = "prediction.npz"
_COLUMN_OPTIONS = ("label_column", "patient_column", "path_column", "mask_column")
_UNCOMPARED_NOTE = (
    "The run's own images were unavailable, so only ids were compared with them, and not the site's images. "
    "--data-root gives their location."
)


@dataclasses.dataclass(frozen=True)
class ImageSite:
    """The location of a site's images.

    dataset_name: the dataset plugin that reads them, or "" to select one.
    root: their directory, zip or table, or None if the dataset needs none.
    settings: the user's `data.*` settings.
    """

    dataset_name: str
    root: Path | None
    settings: Settings


def load_image_site(
    source: SourceModel, run_data: RunData, site: ImageSite, set_options: SetOptions, device: str, reads_labels: bool
) -> PredictedCases:
    """Return the cases of `site` that share no patient or image with those that the fold `source` has seen.

    They are all unlabelled unless `reads_labels` is true, and the site's column of labels is not "none".
    """
    reads_labels &= column_name(str(site.settings.get("data.label_column", ""))) != "none"
    run = run_data.run
    origin = str(site.root or site.dataset_name)
    try:
        data = _load_dataset(source, run, site, set_options, reads_labels)
    except UqbenchError as error:  # Here --data-root is the location of the run's data, and not of the site's.
        raise UqbenchError(str(error).replace(" Check --data-root.", "")) from error
    run_geometry = make_geometry(run.local_metadata["shape"][0], run.traits.size, run.traits.volume)
    job_builder.check_same_geometry(origin, data, run_geometry)
    labels = source.traits.target.encode_labels([None] * len(data.images))
    notes: list[str] = []
    if reads_labels and any(label is not None for label in data.columns["label"]):
        labels, notes = encode_external_labels(source.traits.target, data, "The site")
    unit_ids, rows, overlap_notes = _exclude_seen_cases(source, run_data, data, set_options.shared_ids, origin)
    name = make_site_name(site.root) if site.root else site.dataset_name
    fold_rows = [rows] * len(run.record.folds)
    evaluation_set = EvaluationSet(name, "external", data, fold_rows, labels, unit_ids, needs_filters=True)

    def load_images(stored_folds: "StoredFolds") -> "Images":
        return stored_folds.get_set_images(evaluation_set, source.fold_index)

    summary = data.summarise()
    metas = [data.columns["meta"][row] for row in rows.tolist()]
    meta_keys = dict.fromkeys(key for meta in metas for key in meta if key not in data.traits.private)
    group_rows = unit_ids[rows].tolist()
    return PredictedCases(
        name=name,
        ids=np.array(data.columns["id"])[rows],
        groups=factorize(group_rows)[1],
        group_names=np.array([data.groups[row] for row in group_rows]),
        labels=labels[rows],
        prediction=_predict_with_cache(run, source.fold_index, evaluation_set, device),
        unit=summary["unit"],
        fingerprint=files.digest(evaluation_set.cache_key_inputs),
        meta={key: [str(meta.get(key, "")) for meta in metas] for key in meta_keys},
        notes=[*overlap_notes, *notes, *summary["notes"]],
        load_images=load_images,
    )


def attach_external_images(
    source: SourceModel, run: StoredRun, cases: PredictedCases, set_options: SetOptions
) -> PredictedCases:
    """Return the stored set `cases` with a `load_images` that reads its files again, if the run has their path."""
    location = run.local_metadata.get("external", {}).get(cases.name)
    if not location:
        return cases
    dataset_name, _, root = location["source"].partition(":")
    site = ImageSite(dataset_name, Path(root) if root else None, {})

    def load_images(stored_folds: "StoredFolds") -> "Images":
        is_missing = site.root and not site.root.exists()
        data = None if is_missing else _load_dataset(source, run, site, set_options, reads_labels=True)
        if not data or data.input_digest != location["input_digests"][source.fold_index]:
            raise UqbenchError(
                f"The images of {cases.name} in {root or dataset_name} have moved or changed since {run.directory} "
                "predicted them. Pass their path as SITE."
            )
        rows = np.array([data.row_by_id[case_id] for case_id in cases.ids.tolist()], int)
        all_rows = np.arange(len(data.images))
        fold_rows = [rows] * len(run.record.folds)
        evaluation_set = EvaluationSet(
            cases.name, "external", data, fold_rows, data.labels, all_rows, needs_filters=True
        )
        return stored_folds.get_set_images(evaluation_set, source.fold_index)

    return dataclasses.replace(cases, load_images=load_images)


def _load_dataset(
    source: SourceModel, run: StoredRun, site: ImageSite, set_options: SetOptions, reads_labels: bool
) -> PreparedDataset:
    """Return the prepared dataset of `site`.

    If the run's dataset plugin has a layout of its own, which the site does not follow, its files are read as those of
    any directory or table.
    """
    traits = job_builder.apply_set_window(source.traits, set_options.window)

    def read_with_plugin(dataset_name: str) -> PreparedDataset:
        plan = _make_site_plan(run, dataset_name, site)
        reads_like_run = site.root or issubclass(plan.data.spec.options, NamedOptions)
        like = traits if reads_like_run else None
        try:  # Labels that are not used still help to tell the patients from the classes.
            return prepare.load_dataset(plan, site.root, False, like, allows_unlabelled=True)[0]
        except UqbenchError:
            if reads_labels:
                raise
        return prepare.load_dataset(plan, site.root, False, like, needs_labels=False, allows_unlabelled=True)[0]

    if site.dataset_name or not site.root:
        return read_with_plugin(site.dataset_name)
    spec = run.plan.data.spec
    reader_name = job_builder.select_reader(run.plan, site.root)
    needs_run_reader = spec.read or run.plan.get_transforms("volumes") or issubclass(spec.options, NamedOptions)
    if reader_name == run.plan.data.name and not needs_run_reader:
        with contextlib.suppress(UqbenchError):
            return read_with_plugin(reader_name)
        has_table = any(file.suffix in TABLE_SUFFIXES for file in list_files(Source(site.root)))
        reader_name = TABLE_READER if has_table else DIRECTORY_READER
        progress.say(f"{site.root} does not have the layout of {run.plan.data.name}, so it is read as a {reader_name}.")
    try:
        return read_with_plugin(reader_name)
    except UqbenchError as error:
        if reader_name != TABLE_READER or not site.root.is_dir():
            raise
        raise UqbenchError(f"{error} To ignore the tables in {site.root}, pass {DIRECTORY_READER}:PATH.") from error


def _make_site_plan(run: StoredRun, dataset_name: str, site: ImageSite) -> RunConfig:
    """Return the plan that reads `site` with the plugin `dataset_name`."""

    def make_plan(settings: Settings) -> RunConfig:
        root = str(site.root) if site.root else None
        return job_builder.make_extra_set_plan(
            dataset_name, root, run.plan, run.traits, inherit_options=not site.dataset_name, overrides=settings
        )

    inherited_options = vars(make_plan({}).data.options)
    settings: dict[str, Any] = {}
    if "split_column" in inherited_options:  # Nothing at a site depends on a split.
        settings["data.split_column"] = "none"
    if site.root and site.root.is_file() and site.root.name.lower().endswith(TABLE_SUFFIXES):
        settings |= _reset_absent_columns(inherited_options, site.root)
    return make_plan({**settings, **site.settings})


def read_header(table: Path) -> tuple[dict[str, str], list[str]]:
    """Return the title of each column of `table` by name, and the cells of its first row. Both may be empty."""
    for required_columns in ([column_names("path")], []):
        with contextlib.suppress(NoHeaderError):
            names, titles, records = open_records(table, required_columns)
            return dict(zip(names, titles, strict=True)), next(records, (0, []))[1]
    return {}, []


def _reset_absent_columns(inherited_options: Mapping[str, Any], table: Path) -> dict[str, object]:
    """Return the default of each option that names a column of the run's table, which the site's `table` lacks."""
    columns = {*read_header(table)[0], "auto", "none"}
    defaults = vars(registry.get_registry().get_entry("datasets", TABLE_READER).spec.options())
    return {
        f"data.{name}": defaults[name]
        for name in _COLUMN_OPTIONS
        if (title := inherited_options.get(name)) and column_name(title.split(",")[0]) not in columns
    }


def _exclude_seen_cases(
    source: SourceModel, run_data: RunData, data: PreparedDataset, shared_ids: str, origin: str
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Return the unit id of each row of `data`, the rows that the source has not seen, and notes."""
    seen = read_seen_cases(source)
    notes = []
    if dataset := run_data.dataset:
        seen_rows = np.array([row for case_id, row in dataset.row_by_id.items() if case_id in seen.case_ids], int)
        shared = find_overlap(dataset, seen_rows, data, np.arange(len(data.images)))
        unit_ids = shared.unit_ids
        id_mask = shared.patient_mask
        image_mask = shared.image_mask
    else:
        unit_ids = duplicates.assign_unit_ids(data, duplicates.find_duplicates(data))
        patient_keys = overlap.make_id_keys(seen.patient_ids)
        id_mask = overlap.find_shared_ids([group or "" for group in data.columns["group"]], patient_keys)
        if not (patient_keys and all(data.columns["group"])):  # Two hospitals may well name their files alike.
            id_mask |= overlap.find_shared_ids(data.columns["id"], overlap.make_id_keys(seen.case_ids))
        image_mask = np.zeros_like(id_mask)
        notes.append(_UNCOMPARED_NOTE)
    rows, exclusion_notes = overlap.exclude_overlap(
        unit_ids, id_mask, image_mask, shared_ids=shared_ids, origin=origin, content="an image"
    )
    return unit_ids, rows, [*exclusion_notes, *notes]


def _predict_with_cache(run: StoredRun, fold_index: int, evaluation_set: EvaluationSet, device: str) -> Prediction:
    """Return a fold's prediction of `evaluation_set`, with features. Labels and patients are not in the cache key."""

    def write_prediction(directory: Path) -> None:
        from uqbench.pipeline.stored_folds import StoredFolds

        stored_folds = StoredFolds(run, device)
        images = stored_folds.get_set_images(evaluation_set, fold_index)
        prediction = stored_folds.load_predictor(fold_index).predict(images, with_features=True)
        arrays: dict[str, Any] = prediction.drop_samples().to_arrays()
        np.savez(directory / _PREDICTION_FILE, **arrays)

    run_files = [run.directory / run_directory.RECORD_FILE, *files.iter_files(run.directory / f"fold{fold_index}")]
    key = keys.make_prediction_key(
        run.plan,
        "site",
        files.hash_file_stats(run_files),
        [device, machine.describe_cpu(), machine.describe_gpus()],
        evaluation_set.data.input_digest,
        evaluation_set.fold_rows[fold_index].tolist(),
    )
    with cache.get_or_create_entry("predictions", key, write_prediction) as directory:
        prediction: Prediction = fold_artifacts.load_prediction(directory / _PREDICTION_FILE, run.record.target)[0]
    return prediction
