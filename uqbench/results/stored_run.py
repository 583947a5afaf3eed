"""Open a stored run: its record, configuration, dataset, test cases and folds."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np

from uqbench.config import registry, user_models
from uqbench.config.run_config import RunConfig, make_run_config
from uqbench.data import fold_scaling, prepare, store
from uqbench.data.contract import Traits
from uqbench.data.model_classes import add_model_classes
from uqbench.io.table import open_table
from uqbench.results import case_table, fold_artifacts, migrations, record, run_directory
from uqbench.results.adaptation import PARENT_RECORD_FILE
from uqbench.results.pooling import FoldResults
from uqbench.results.record import Record
from uqbench.results.run_directory import LocalMetadata
from uqbench.scoring.base_rows import BaseRows
from uqbench.targets.classification import ClassificationTarget, require_classification
from uqbench.util import files
from uqbench.util.errors import UqbenchError

RunLike = str | os.PathLike[str]
"""The path of a run directory, or a `Result`."""


@dataclass(frozen=True)
class ScoredCases:
    """A run's test cases, sorted by id. For another evaluation set, its parts follow each other.

    folds: each row's fold index.
    meta: the cells of each metadata column, by key.
    titles: the original spelling of each key of `meta`.
    parts: the rows of each complete prediction of the cases, if there are several. See `set_parts`.
    """

    ids: list[str]
    rows: BaseRows
    folds: np.ndarray | None
    meta: dict[str, list[str]]
    titles: dict[str, str]
    parts: Sequence[BaseRows] = ()

    def list_parts(self) -> Sequence[BaseRows]:
        """Return the rows of each complete prediction of the cases."""
        return self.parts or [self.rows]

    @property
    def part_count(self) -> int:
        """The number of rows that each case has."""
        return len(self.list_parts())

    def select_one_row_per_case(self) -> np.ndarray:
        """Return the index of one row of each case, taken from the parts in turn."""
        case_indices = np.arange(len(self.rows.labels) // self.part_count)
        return np.asarray(case_indices + len(case_indices) * (case_indices % self.part_count))


@dataclass(frozen=True)
class StoredRun:
    """A run directory and its record. Its other files are read on first use.

    set_name: the evaluation set that `record`, `cases` and `test_cases` describe. See `set_run.select_set`.
    """

    directory: Path
    record: record.Record
    set_name: str = "test"

    @classmethod
    def open(cls, run: RunLike) -> "StoredRun":
        """Open the directory of `run`.

        The `in_memory` values of a `Result`, such as a plan with objects from a notebook, preset the cached properties
        of the same names.
        """
        path = Path(run).expanduser().resolve()
        if not (path / run_directory.RECORD_FILE).is_file():
            raise UqbenchError(
                f"{path} is not a run directory: it has no {run_directory.RECORD_FILE}. Run directories are in runs/."
            )
        stored_run = cls(path, record.read_record(path / run_directory.RECORD_FILE))
        vars(stored_run).update(getattr(run, "in_memory", {}))
        return stored_run

    @functools.cached_property
    def has_networks(self) -> bool:
        """Whether the run stores networks. A run of external predictions does not."""
        return (self.directory / run_directory.LOCAL_METADATA_FILE).exists()

    @property
    def has_dataset(self) -> bool:
        """Whether the scored cases are those of the dataset that the networks were trained on."""
        return self.has_networks and not self.record.parent

    @functools.cached_property
    def training_record(self) -> Record:
        """The record of the run that trained the networks: for a derived run its parent's, and otherwise its own."""
        is_derived = self.record.parent and self.has_networks
        return record.read_record(self.directory / PARENT_RECORD_FILE) if is_derived else self.record

    @functools.cached_property
    def local_metadata(self) -> LocalMetadata:
        """The content of local.json, migrated from any earlier format."""
        if not self.has_networks:
            raise UqbenchError(f"{self.directory} contains external predictions, and no network.")
        try:
            metadata = files.read_json(self.directory / run_directory.LOCAL_METADATA_FILE)
            unmigrated_record = files.read_json(self.directory / run_directory.RECORD_FILE)
            if unmigrated_record["format"] == 1:
                metadata = migrations.migrate_local_metadata_from_1(metadata, unmigrated_record)
            return cast(LocalMetadata, dict(metadata))
        except ValueError as error:
            raise UqbenchError(f"{self.directory / run_directory.LOCAL_METADATA_FILE} is damaged: {error}") from None

    @functools.cached_property
    def traits(self) -> Traits:
        """The traits of the run's dataset."""
        return store.deserialize_traits(self.local_metadata["traits"])

    @functools.cached_property
    def fold_traits(self) -> list[Traits]:
        """The traits of the dataset in each fold. Only windows and spacings can differ."""
        fold_traits = [store.deserialize_traits(values) for values in self.local_metadata.get("fold_traits", ())]
        return fold_traits or [self.traits] * len(self.record.folds)

    @functools.cached_property
    def plan(self) -> RunConfig:
        """The run's configuration. A setting whose file is missing is unset: the run stores its weights.

        A derived run has that of its parent.
        """
        run_record = self.training_record
        settings = run_record.settings | self.local_metadata["private"]
        for key, paths in self.local_metadata["files"].items():
            settings[key] = _drop_missing_paths(paths)
        user_models.register_stored_model(run_record.model, settings.get("model.origin", ""))
        dataset_name = run_record.data.dataset or run_record.data.name
        self._check_plugin_available("datasets", dataset_name)
        for method_name in run_record.uq.split("+"):
            self._check_plugin_available("methods", method_name)
        make_run_plan = functools.partial(
            make_run_config,
            run_record.model,
            run_record.uq,
            dataset_name,
            seed=run_record.seed,
            transforms=run_record.transforms,
        )
        legacy_settings = make_run_plan(settings).get_legacy_settings()
        return make_run_plan(legacy_settings | settings)

    def _check_plugin_available(self, plugin_type: str, name: str) -> None:
        """Raise if `name` resolves to a replaceable declaration from a plugin that the run did not use."""
        entry = registry.get_registry().get_entry(plugin_type, name)
        if entry.spec.replaceable and entry.plugin.name not in self.training_record.provenance.plugins:
            raise UqbenchError(
                f"This run's {name} came from a plugin of your own. Pass it with --plugin, or install it."
            )

    def load_dataset(self, root: str | Path | None) -> store.PreparedDataset:
        """Load the run's dataset from `root`, by default its original data root. Raise if the data have changed."""
        held_out = [(column, value) for column, value in self.local_metadata.get("held_out", ())]
        root = root or self.local_metadata["data_root"]
        data, _ = prepare.load_dataset(self.plan, root, False, held_out=held_out)
        if self.traits.volume and not data.traits.volume:  # Format 2 read a 2D NIfTI file as a volume.
            volume_options = dataclasses.replace(self.plan.data.options, kind="volumes")
            volume_plan = dataclasses.replace(
                self.plan, data=dataclasses.replace(self.plan.data, options=volume_options)
            )
            data, _ = prepare.load_dataset(volume_plan, root, False, held_out=held_out)
        if self.plan.is_trained:
            data = add_model_classes(data, self.traits.classes)
        has_same_labels = self._matches_earlier_protocol(data)
        if data.fingerprint != self.training_record.data.fingerprint and not has_same_labels:
            raise UqbenchError("The data have changed since this run.")
        return fold_scaling.restore_fold_versions(data, self.fold_traits, prepare.create_reloader(self.plan, root))

    def _matches_earlier_protocol(self, data: store.PreparedDataset) -> bool:
        """Return whether the run has an earlier protocol, and `data` has its test cases with the same labels.

        Current readers may infer other patients, or another positive class, from the same files, which changes the
        fingerprint.
        """
        if self.record.protocol >= record.PROTOCOL or not self.record.cases:
            return False
        label_by_id = dict(zip(data.columns["id"], data.columns["label"], strict=True))
        labels = [label_by_id.get(case_id) for case_id in self.cases.ids or []]
        return self.record.cases.labels == files.digest(self.cases.ids, labels)

    @functools.cached_property
    def cases(self) -> case_table.TableCases:
        """The test cases of a classification run, from its predictions.csv."""
        require_classification(self.record.target, str(self.directory), "This command")
        if not self.record.n_cases:
            raise UqbenchError(f"{self.directory} was adapted to a site without labels, so it has no scored cases.")
        dataset = self.record.data
        cases = case_table.read_case_table(
            self.directory / "predictions.csv", with_meta=True, **case_table.RUN_TABLE_OPTIONS
        )
        return cases.reorder_classes(list(dataset.classes), dataset.positive, dataset.ordered)

    @functools.cached_property
    def test_cases(self) -> ScoredCases:
        """The test cases of a run with any target. Those of `score` exist only as predictions.csv."""
        if isinstance(self.record.target, ClassificationTarget):
            cases = self.cases
            return ScoredCases(cases.ids or [], cases.rows, cases.folds, cases.meta, cases.titles)
        pooled = FoldResults(
            [self.read_fold_artifacts(index) for index in range(len(self.record.folds))]
        ).pool_predictions("test")
        table = open_table(self.directory / "predictions.csv", ["id"])
        rows = list(table.rows)
        column_by_key = {name.removeprefix("meta_"): name for name in table.titles if name.startswith("meta_")}
        meta = {key: [row.text(column) for row in rows] for key, column in column_by_key.items()}
        return ScoredCases(pooled.ids.tolist(), pooled.rows, pooled.folds, meta, {})

    def read_fold_artifacts(self, fold_index: int) -> fold_artifacts.FoldArtifacts:
        """Read the artifacts of the fold `fold_index`, in any format."""
        artifacts = fold_artifacts.read_fold_artifacts(self.directory / f"fold{fold_index}", self.record.target)
        return artifacts if "calibration" in artifacts.metadata else migrations.Format1FoldArtifacts(**vars(artifacts))


def _drop_missing_paths(paths: str | list[str]) -> str | list[str] | None:
    """Return the value of a path setting if all its files exist, and otherwise its unset value."""
    if isinstance(paths, list):
        return paths if all(Path(path).is_file() for path in paths) else []
    return paths if Path(paths).is_file() else None
