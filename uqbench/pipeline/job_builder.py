"""Builds a job by loading and splitting the data of a request. Errors in the data are raised here, before training."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from uqbench.config import keys, options, registry
from uqbench.config.defaults import DIRECTORY_READER, TABLE_READER
from uqbench.config.plugin_options import ImageOptions, NamedOptions
from uqbench.config.run_config import RunConfig, Settings, make_dataset_config
from uqbench.data import fold_scaling, hold_out, input_spec, prepare, roots, sets
from uqbench.data.contract import Source, Traits
from uqbench.data.decoding import list_files
from uqbench.data.manifest.table_rows import TABLE_SUFFIXES
from uqbench.data.model_classes import add_model_classes
from uqbench.data.split import Split, make_split
from uqbench.data.store import PreparedDataset
from uqbench.data.trained_split import make_trained_model_split
from uqbench.pipeline.job import Job
from uqbench.pipeline.request import Request
from uqbench.task.geometry import Geometry
from uqbench.util import files, progress
from uqbench.util.errors import UqbenchError

_ROOT_SPECIFIC_OPTIONS = ("name", "table", "paths_from", "features")
"""The dataset options that describe one data root, and so do not carry over to an external set."""


class JobBuilder:
    """Builds jobs. Each dataset is loaded and split once, however many jobs use it."""

    def __init__(self) -> None:
        self._dataset_cache: dict[str, tuple[PreparedDataset, Path | None]] = {}
        self._split_cache: dict[object, tuple[Split, PreparedDataset]] = {}
        self._extra_set_cache: dict[str, list[sets.EvaluationSet]] = {}

    def _load_dataset(
        self,
        plan: RunConfig,
        root: str | None,
        download: bool,
        reference_traits: Traits | None = None,
        held_out_values: Sequence[tuple[str, str]] = (),
        *,
        needs_labels: bool = True,
    ) -> tuple[PreparedDataset, Path | None]:
        """Return the prepared dataset of `plan`, and its resolved root.

        reference_traits: the traits of the run's data, if this dataset must be preprocessed in the same way.
        held_out_values: the (column, value) pairs whose cases are excluded from the estimate of the intensity window.
        """
        data_key = keys.make_data_key(plan, None)
        key = files.digest(root, plan.dataset_title, data_key, repr(reference_traits), held_out_values, needs_labels)
        if key not in self._dataset_cache:
            data, source = prepare.load_dataset(
                plan, root, download, reference_traits, held_out_values, needs_labels=needs_labels
            )
            self._dataset_cache[key] = (data, source.root if source else None)
        return self._dataset_cache[key]

    def build_job(self, request: Request) -> Job:
        """Return the job of `request`, with its data, split and evaluation sets."""
        plan = request.build_plan()
        data, root = self._load_dataset(plan, request.data_root, request.download)
        held_out = hold_out.parse_hold_out(data, request.hold_out)
        held_out_values = held_out.values if data.traits.display.windows and not held_out.is_leave_one_out else []
        if held_out_values:
            data, root = self._load_dataset(plan, request.data_root, request.download, None, held_out_values)
        plan.check_support(data.geometry.name, data.traits.target.name)
        for column_name in plan.sets.by:
            hold_out.get_metadata_column(data, column_name)  # Raises for an unknown column.

        trained_key = (
            (plan.sets.shared_ids, *plan.get_public_settings().get("model.classes", ())) if plan.is_trained else None
        )
        split_key = (
            data.fingerprint,
            data.input_digest,
            data.metadata_digest,
            plan.split,
            trained_key,
            *request.hold_out,
        )
        if split_key not in self._split_cache:
            self._split_cache[split_key] = _split_and_scale(plan, data, root, request.hold_out)
        split, data = self._split_cache[split_key]

        set_options = repr((split_key, plan.sets, plan.shifts))
        data_key = keys.make_data_key(plan, None)
        sets_key = files.digest([request.shift, request.external, request.ood, data_key, set_options])
        if sets_key not in self._extra_set_cache:
            used_rows = np.concatenate([rows for fold_rows in split.folds for rows in vars(fold_rows).values()])
            extra_sets = self.build_extra_sets(request, plan, sets.build_split_set(data, split, "test"), used_rows)
            self._extra_set_cache[sets_key] = [*sets.build_held_out_sets(data, split), *extra_sets]
            sets.validate_set_names(extra_set.name for extra_set in self._extra_set_cache[sets_key])
        return Job(request, plan, data, root, split, self._extra_set_cache[sets_key], held_out_values)

    def build_extra_sets(
        self, request: Request, plan: RunConfig, test_set: sets.EvaluationSet, used_rows: np.ndarray
    ) -> list[sets.EvaluationSet]:
        """Return the external, shifted and out-of-distribution sets of `request`.

        `used_rows` are the rows of the run's data that any fold trains, validates or tests on.
        """
        data = test_set.data
        fold_count = len(test_set.fold_rows)
        fold_traits = [version.traits for version in data.fold_versions or [data]]
        extra_sets = []
        for name, source in request.external.items():
            external_data = self._load_external_set(name, source, request, plan, data, fold_traits)
            check_same_geometry(name, external_data, data.geometry)
            extra_sets.append(
                sets.build_external_set(
                    name, external_data, data, used_rows, fold_count, shared_ids=plan.sets.shared_ids
                )
            )
        if request.shift or plan.sets.shifts:
            if not data.geometry.has_pixels:
                raise UqbenchError(f"--shift and sets.shifts need images, but {plan.dataset_title} holds features.")
            extra_sets += sets.build_shifted_sets(test_set, plan)
        for dataset_name, root in request.ood.items():
            ood_plan = make_extra_set_plan(dataset_name, root, plan, data.traits)
            if issubclass(ood_plan.data.spec.options, NamedOptions):  # The user's files, which need no labels.
                ood_data = self._load_by_fold(ood_plan, root, request.download, fold_traits, needs_labels=False)
            else:
                ood_data, _ = self._load_dataset(ood_plan, root, request.download)
            check_same_geometry(ood_plan.dataset_title, ood_data, data.geometry)
            extra_sets.append(sets.build_ood_set(ood_plan.dataset_title, ood_data, data, used_rows, fold_count))
        return extra_sets

    def _load_external_set(
        self,
        name: str,
        source: str,
        request: Request,
        plan: RunConfig,
        data: PreparedDataset,
        fold_traits: Sequence[Traits],
    ) -> PreparedDataset:
        """Load the external set `name`. Its `source` is "DATASET:PATH", of which either part may be empty."""
        dataset_name, _, root = source.partition(":")
        if root and not Path(root).exists():
            raise UqbenchError(f"The path of the external set {name} does not exist: {root}")
        reader_name = dataset_name or select_reader(plan, Path(root))
        external_plan = make_extra_set_plan(
            reader_name, root or None, plan, data.traits, inherit_options=not dataset_name
        )
        reads_user_files = issubclass(external_plan.data.spec.options, NamedOptions)
        fold_traits = [apply_set_window(traits, plan.sets.window) for traits in fold_traits]
        try:
            if root or reads_user_files:
                return self._load_by_fold(external_plan, root or None, request.download, fold_traits)
            return self._load_dataset(external_plan, None, request.download)[0]
        except UqbenchError as error:
            message = f"The external set {name}: {error}"
            if not (dataset_name or reads_user_files):
                message += f" For one directory per class, pass --external {name}={DIRECTORY_READER}:PATH."
            raise UqbenchError(message) from error

    def _load_by_fold(
        self,
        plan: RunConfig,
        root: str | None,
        download: bool,
        fold_traits: Sequence[Traits],
        *,
        needs_labels: bool = True,
    ) -> PreparedDataset:
        """Return the dataset of `plan`, with one version for the window and spacing of each of `fold_traits`."""
        versions = [
            self._load_dataset(plan, root, download, traits, needs_labels=needs_labels)[0] for traits in fold_traits
        ]
        return fold_scaling.combine_fold_versions(versions[0], versions)


def apply_set_window(traits: Traits, window: Sequence[float]) -> Traits:
    """Return the `traits` with which to read an external set, given `sets.window`, which may be empty."""
    if not window:
        return traits
    if len(window) != 2 or not window[0] < window[1]:
        actual = ",".join(f"{bound:g}" for bound in window)
        raise UqbenchError(f"sets.window must be LOW,HIGH with LOW < HIGH, such as 0,65535; got {actual}.")
    return input_spec.override_windows(traits, (window[0], window[1]))


def check_same_geometry(set_name: str, set_data: PreparedDataset, run_geometry: Geometry) -> None:
    """Raise `UqbenchError` unless a network for `run_geometry` accepts the cases of `set_data`."""
    actual = set_data.geometry.describe()
    expected = run_geometry.describe()
    if actual != expected:
        raise UqbenchError(f"{set_name} holds {actual}, and the run's data hold {expected}.")


def _split_and_scale(
    plan: RunConfig, data: PreparedDataset, root: Path | None, hold_out_specs: Sequence[str]
) -> tuple[Split, PreparedDataset]:
    """Return the split, and `data` with each fold's window and spacing. A trained model's input is not rescaled."""
    if plan.is_trained:
        data = add_model_classes(data, plan.get_public_settings().get("model.classes", ()))
        return make_trained_model_split(data, plan.split, hold_out_specs, plan.sets.shared_ids), data
    split = make_split(data, plan.split, hold_out_specs)
    training_rows = [fold_rows.train for fold_rows in split.folds]
    scaled_data = fold_scaling.scale_by_fold(data, training_rows, prepare.create_reloader(plan, root))
    if root and scaled_data.input_digest != data.input_digest:
        progress.say("Each fold has the window and spacing of its own training cases, which differ from those above.")
    return split, scaled_data


def select_reader(plan: RunConfig, root: Path) -> str:
    """Return the name of the dataset plugin that reads the external set at `root`.

    That is the run's dataset, unless it cannot read the layout of `root`.
    """
    spec = plan.data.spec
    run_reader = plan.data.name
    if "vector" in spec.geometries:
        return run_reader
    reads_user_files = issubclass(spec.options, NamedOptions)
    if root.name.lower().endswith(TABLE_SUFFIXES):
        return run_reader if reads_user_files and run_reader != DIRECTORY_READER else TABLE_READER
    if run_reader == DIRECTORY_READER or (spec.layout and not reads_user_files):
        return run_reader
    if not any(path.suffix in TABLE_SUFFIXES for path in list_files(Source(root))):
        return DIRECTORY_READER
    return run_reader if spec.layout else TABLE_READER


def make_extra_set_plan(
    dataset_name: str,
    root: str | None,
    run_plan: RunConfig,
    run_traits: Traits,
    *,
    inherit_options: bool = False,
    overrides: Settings | None = None,
) -> RunConfig:
    """Return a plan that loads `dataset_name` with the run's image size, fit and volume transforms.

    inherit_options: if it is the run's dataset plugin, also copy the run's other dataset options.
    overrides: settings that replace any others.
    """
    dataset_name, settings = roots.resolve_saved_dataset(dataset_name, root, None)
    spec = registry.get_registry().get_entry("datasets", dataset_name).spec
    run_options = run_plan.data.options
    transform_names = [choice.name for choice in run_plan.get_transforms("volumes") if spec.volumes]
    if inherit_options and dataset_name == run_plan.data.name and not settings:  # A prepared root has saved settings.
        settings = {
            f"data.{name}": value for name, value in vars(run_options).items() if name not in _ROOT_SPECIFIC_OPTIONS
        }
    for transform_name in transform_names:
        transform_options = vars(run_plan.options_by_section[transform_name])
        settings |= {f"{transform_name}.{name}": value for name, value in transform_options.items()}
    if issubclass(spec.options, ImageOptions) and isinstance(run_options, ImageOptions):
        settings["data.size"] = run_traits.size
    if issubclass(spec.options, NamedOptions) and "fit" in options.list_option_names(spec.options):
        settings["data.fit"] = run_traits.display.fit  # Padding in only one of the sets would distinguish them.
    return make_dataset_config(dataset_name, {**settings, **(overrides or {})}, transform_names)
