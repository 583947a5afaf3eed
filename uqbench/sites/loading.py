"""Read the SOURCE and SITE of `adapt` and `monitor`."""

from pathlib import Path
from typing import Any

from uqbench.config import user_code
from uqbench.config.defaults import DEFAULT_DATA, DEVICES
from uqbench.config.run_config import Settings, make_dataset_config
from uqbench.data.class_matching import find_class_indices
from uqbench.data.columns import column_names
from uqbench.data.contract import Traits
from uqbench.data.manifest.table_rows import TABLE_SUFFIXES, is_path
from uqbench.pipeline.request import is_dataset_name
from uqbench.results import output_names, prediction_files, run_directory
from uqbench.results.label_matching import is_index_range
from uqbench.results.output_values import ReadOptions
from uqbench.results.stored_run import RunLike, StoredRun
from uqbench.sites import derived_source, image_sites, output_tables, stored_sets
from uqbench.sites.cases import PredictedCases, SourceModel
from uqbench.sites.output_tables import OutputTable
from uqbench.targets.classification import require_classification
from uqbench.util.errors import UqbenchError, unknown

SITE_SETTING_PREFIXES = ("data.", "sets.")
"""The prefixes of the settings that `load_site` reads. It ignores any others."""
_SET_SETTINGS = ("sets.shared_ids", "sets.window")


def load_source(
    source: RunLike | Any,
    options: ReadOptions,
    *,
    fold: int = 0,
    data_root: str | Path | None = None,
    device: str = "auto",
) -> SourceModel:
    """Return the model of `source`, a run or a table of outputs, with its prediction of its validation cases.

    options: how to read a table. A column that they name may be absent, if the site's table has it.
    fold: the index of the run's fold. The folds of a table are pooled.
    data_root: the root of the run's dataset, if it has moved.
    device: the device on which features are computed, if the run does not store them.
    """
    if device not in DEVICES:
        raise unknown("device", device, DEVICES)
    if _is_run(source):
        run = StoredRun.open(source)
        require_classification(run.record.target, str(run.directory), "A source model")
        if run.has_networks:
            with user_code.command_scope():
                return stored_sets.load_run_source(run, fold, data_root, device)
        if run.record.parent:
            return derived_source.read_table_source(run)
    if fold:
        raise UqbenchError(f"fold is {fold}, but only a run with networks has folds to choose from.")
    return output_tables.load_table_source(source, options)


def load_site(
    source: SourceModel,
    site: Any,
    options: ReadOptions,
    *,
    settings: Settings | None = None,
    data_root: str | Path | None = None,
    device: str = "auto",
    reads_image_labels: bool = True,
) -> PredictedCases:
    """Return the cases of `site` with the prediction of `source`, except those that share a patient with its own.

    site: a table of outputs; or, if `source` has networks, the name of one of its sets, a directory, a table of paths,
        or DATASET:PATH.
    options: how to read a table. Only the columns of labels and patients apply to a table of paths.
    settings: `sets.shared_ids`, `sets.window`, and the `data.*` options that read images. Others are ignored.
    data_root: the root of the run's dataset, if it has moved.
    device: the device on which images are predicted.
    reads_image_labels: if false, images are unlabelled, so they may be of classes that the model lacks.
    """
    settings = {key: value for key, value in (settings or {}).items() if key.startswith(SITE_SETTING_PREFIXES)}
    data_settings = {key: value for key, value in settings.items() if key.startswith("data.")}
    set_settings = {key: value for key, value in settings.items() if key not in data_settings}
    set_options = make_dataset_config(DEFAULT_DATA, set_settings).sets
    for key in set_settings:
        if key.replace("-", "_") not in _SET_SETTINGS:
            raise UqbenchError(f"The setting {key} does not apply to a site; expected {' or '.join(_SET_SETTINGS)}.")

    if source.run:
        run_data = stored_sets.RunData(source.run, data_root)
        with user_code.command_scope():
            if isinstance(site, str) and site in stored_sets.list_site_sets(source.run):
                _reject_image_settings(data_settings, f"the stored set {site}")
                cases = stored_sets.load_stored_site(source, run_data, site, device)
                return image_sites.attach_external_images(source, source.run, cases, set_options)
            image_site = _find_image_site(source, source.run, site, options, data_settings)
            if image_site:
                cases = image_sites.load_image_site(
                    source, run_data, image_site, set_options, device, reads_image_labels
                )
                if source.run.record.parent:
                    return derived_source.exclude_fitted_patients(source, cases, set_options.shared_ids)
                return cases
    elif not (prediction_files.is_data_frame(site) or _is_run(site)) and Path(site).expanduser().is_dir():
        raise UqbenchError(
            f"{source.path} has outputs and no network, so it cannot predict the images in {site}. Pass a table of "
            "the model's outputs on them as SITE, or a run with networks as SOURCE."
        )
    outputs = output_tables.open_site_table(source, site, options)
    _reject_image_settings(data_settings, f"the outputs in {outputs.path}")
    seen = source.table or stored_sets.read_seen_cases(source)
    cases = output_tables.load_table_site(source, outputs, seen, set_options.shared_ids)
    if source.run and source.run.record.parent:
        return derived_source.exclude_fitted_patients(source, cases, set_options.shared_ids)
    return cases


def read_outputs(table: Any, source: SourceModel) -> PredictedCases:
    """Return all rows of `table` in file order, as outputs of the model `source`, which has no network."""
    assert source.table
    options = ReadOptions(split_column="none", default_columns=source.table.columns)
    outputs = OutputTable.open_for_model(table, source, options)
    floor = source.table.probability_floor
    return outputs.read_cases(outputs.all_indices, source.traits, source.uncertainty, floor=floor, sort=False)


def _is_run(value: Any) -> bool:
    return not prediction_files.is_data_frame(value) and Path(value, run_directory.RECORD_FILE).expanduser().is_file()


def _reject_image_settings(data_settings: Settings, subject: str) -> None:
    for key in data_settings:
        raise UqbenchError(f"The setting {key} is for reading images, and does not apply to {subject}.")


def _find_image_site(
    source: SourceModel, run: StoredRun, site: Any, options: ReadOptions, data_settings: Settings
) -> image_sites.ImageSite | None:
    """Return the location of the images of `site`, or None if it is a table of outputs."""
    column_settings = {"data.label_column": options.label_column, "data.patient_column": options.patient_column}
    settings = {key: title for key, title in column_settings.items() if title} | dict(data_settings)
    if _is_run(site):
        return None
    path = prediction_files.ensure_table_file(site) if prediction_files.is_data_frame(site) else Path(site).expanduser()
    if not path.exists():
        dataset_name, _, root = str(site).partition(":")
        if not is_dataset_name(dataset_name):
            set_names = ", ".join(stored_sets.list_site_sets(run))
            raise UqbenchError(f"{site} does not exist, and is not a set of the run, whose sets are {set_names}.")
        if root and not Path(root).expanduser().exists():
            raise UqbenchError(f"{root} does not exist.")
        return image_sites.ImageSite(dataset_name, Path(root).expanduser().resolve() if root else None, settings)
    if path.is_file() and _has_outputs(path, source.traits, options, takes_features=bool(run.plan.data.spec.read)):
        return None
    if prediction_files.is_data_frame(site):
        settings.setdefault("data.paths_from", str(Path.cwd()))
    return image_sites.ImageSite("", path.resolve(), settings)


def _has_outputs(path: Path, traits: Traits, options: ReadOptions, *, takes_features: bool) -> bool:
    """Return whether the file `path` holds a model's outputs, and not its inputs.

    Beside paths, or rows of features, only a column for each class counts: one named `score` may be a clinical score.
    """
    if options.probability_column or options.logits or path.suffix.lower() == ".npz":
        return True
    if not path.name.lower().endswith(TABLE_SUFFIXES):
        return False
    titles, first_cells = image_sites.read_header(path)
    output_titles = {name: title for name, title in titles.items() if output_names.has_output_word(title)}
    groups = [output_names.find_native_class_columns(output_titles), *output_names.list_column_groups(output_titles)]
    for group in groups:
        group_names = list(group.values())
        has_indices = len(group_names) == len(traits.classes) and is_index_range(group_names)
        if has_indices or None not in find_class_indices(traits.classes, group_names):
            return True
    has_paths = not titles.keys().isdisjoint(column_names("path")) or any(map(is_path, first_cells))
    return not (has_paths or takes_features) and (not titles or any(map(output_names.is_output_name, titles.values())))
