"""A job executes one run: it trains and fits each fold, predicts each evaluation set, and writes the record."""

import contextlib
import functools
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from uqbench.config import dependency_log, keys, machine
from uqbench.config.run_config import RunConfig
from uqbench.data import sets
from uqbench.data.split import Split
from uqbench.data.store import PreparedDataset
from uqbench.leaderboards import boards
from uqbench.pipeline import recording
from uqbench.pipeline.listeners import ListenerDispatcher, make_leaderboard_ids, make_listener_config
from uqbench.pipeline.request import Request
from uqbench.results import fold_artifacts, record, run_directory
from uqbench.results.pooling import FoldResults
from uqbench.results.result import Result
from uqbench.util import cache, files, progress
from uqbench.util.callbacks import call_with_supported_kwargs
from uqbench.util.errors import UqbenchError

if TYPE_CHECKING:
    from uqbench.pipeline.engine import Engine
    from uqbench.training.device import DeviceConfig
    from uqbench.training.spec import TrainSpec

_DEPENDENCIES_FILE = "dependencies.json"


@dataclass
class Job:
    """A request with its data loaded and split.

    data_root: the directory that the data were read from, or None if the dataset reads no files.
    extra_sets: the evaluation sets other than the validation, test and ambiguous cases of `split`.
    held_out_values: the (column, value) pairs whose cases were excluded from the estimate of the intensity window.
    """

    request: Request
    plan: RunConfig
    data: PreparedDataset
    data_root: Path | None
    split: Split
    extra_sets: Sequence[sets.EvaluationSet]
    held_out_values: Sequence[tuple[str, str]]

    def __post_init__(self) -> None:
        self.output_directory = Path(self.request.out)
        self._listeners = ListenerDispatcher(self.plan.listeners)
        self._engine: Engine | None = None
        self.is_compatibility_checked = False
        self.is_validating = False
        self.is_remote = False
        """Whether a cluster node will run the job. If so, a finished run from any machine is reused."""
        self.crash_cause: str | None = None
        self._reported_epochs: set[tuple[str, float]] = set()

    @functools.cached_property
    def device(self) -> str:
        """The requested device name, with "auto" resolved for this machine."""
        if self.request.device != "auto":
            return self.request.device
        if "torch" not in sys.modules and (machine.list_gpus() or not machine.may_have_gpu()):
            # A GPU that torch cannot use raises an error later, if the job has anything to compute.
            return "cuda" if machine.list_gpus() else "cpu"
        from uqbench.training import device

        return device.resolve_device_name("auto")

    @functools.cached_property
    def training_batch_pixel_count(self) -> int:
        """The number of pixels in a training batch. For a frozen backbone, all the images count as one batch."""
        case_count = len(self.data.images) if self.plan.has_frozen_backbone else self.plan.train.batch_size
        return case_count * self.data.traits.task(1, self.plan.train.size).geometry.pixels

    @functools.cached_property
    def hardware(self) -> "DeviceConfig":
        """The device, precision and thread count of each network."""
        from uqbench.pipeline import worker_allocation
        from uqbench.training import device

        hardware = device.select_device(self.device, self.plan.train.precision)
        if self.device == "cpu":
            hardware.thread_count = worker_allocation.choose_thread_count(
                self.core_count, len(self.split.folds), self.training_batch_pixel_count
            )
        return hardware

    @functools.cached_property
    def core_count(self) -> int:
        return machine.count_cores()

    @functools.cached_property
    def prediction_key(self) -> str:
        """The machine-independent part of the predictions' cache key."""
        plan = self.plan
        data = self.data
        units_digest = files.digest(self.split.unit_ids.tolist(), self.split.folds[0].validation.tolist())
        inputs = [self.device, data.fingerprint, data.input_digest, self.split.summarise(), units_digest]
        if plan.has_hub_model or not all(choice.plugin.is_bundled for choice in (plan.model, *plan.methods)):
            inputs.append(self.make_engine(on_cpu=True).factory.build_digest)
        return keys.make_prediction_key(plan, *inputs)

    @functools.cached_property
    def machine_key(self) -> str:
        """A digest of the hardware that affects rounding. It imports torch only for a GPU that nvidia-smi omits."""
        gpus = None
        if self.device != "cpu":
            gpus = machine.describe_gpus() or self.hardware.name
        return files.digest(machine.describe_cpu(), self.core_count, gpus)

    @functools.cached_property
    def run_directory(self) -> Path:
        """The run directory. Its name ends in 8 digits of the record's key and 4 of the machine's."""
        plan = self.plan
        set_contents = [(extra_set.name, extra_set.cache_key_inputs, extra_set.notes) for extra_set in self.extra_sets]
        record_key = keys.make_record_key(
            self.prediction_key, self.data.metadata_digest, self.split.notes, plan.sets.by, set_contents
        )
        runs_directory = self.output_directory / "runs"
        prefix = f"{record.make_slug(plan.dataset_title, plan.model.name, plan.uq)}-seed{plan.seed}-{record_key[:8]}"
        if self.is_remote:
            for directory in sorted(runs_directory.glob(f"{prefix}????")):
                if not run_directory.find_corrupt_file(directory) and not _list_changed_user_inputs(directory):
                    return directory
            return runs_directory / prefix
        suffix = self.machine_key
        # A run that was made with another cache may have read inputs that this cache has not logged.
        while changes := _list_changed_user_inputs(runs_directory / f"{prefix}{suffix[:4]}"):
            suffix = files.digest(suffix, changes)
        return runs_directory / f"{prefix}{suffix[:4]}"

    @property
    def is_finished(self) -> bool:
        """Whether the run directory exists, with no missing or corrupt file."""
        return not run_directory.find_corrupt_file(self.run_directory)

    def read_record(self) -> record.Record:
        """Read the record in the run directory."""
        return record.read_record(self.run_directory / run_directory.RECORD_FILE)

    def make_engine(self, *, on_cpu: bool = False) -> "Engine":
        """Return a new engine. This imports torch, so a finished run must not call it."""
        from uqbench.pipeline.engine import Engine
        from uqbench.training import device
        from uqbench.training.store import NetworkStore

        hardware = device.select_device("cpu") if on_cpu else self.hardware
        return Engine(self.plan, self.data, self.split, hardware, NetworkStore(self.on_epoch))

    def check_compatibility(self) -> None:
        """Raise `UqbenchError` if the model, methods and data are incompatible. This does not use the GPU."""
        if not self.is_compatibility_checked:
            self.make_engine(on_cpu=True).check_compatibility()
            self.is_compatibility_checked = True

    def list_network_indices(self) -> list[tuple[int, int]]:
        """Return the fold index and member index of each network, with member 0 last. This does not import torch."""
        member_indices = [*range(1, self.plan.member_count), 0]
        fold_indices = range(len(self.split.folds))
        return [(fold_index, member_index) for member_index in member_indices for fold_index in fold_indices]

    def list_train_specs(self) -> list["TrainSpec"]:
        """Return the spec of each network of `list_network_indices`, with its data on this process's device."""
        engine = self._get_engine()
        return [engine.make_train_spec(*indices) for indices in self.list_network_indices()]

    def precompute_fold(
        self,
        fold_index: int,
        member_index: int,
        scratch_directory: Path,
        on_epoch: Callable[[str, dict[str, float]], None],
    ) -> None:
        """Fill the cache for a fold, in a worker process. `on_epoch` replaces the job's listeners.

        If `member_index` is above 0, only train that member; otherwise also fit the fold and predict its sets.
        """
        self.is_compatibility_checked = True
        self.hardware.is_shared = True
        self._listeners = ListenerDispatcher([])
        self._engine = None
        engine = self._get_engine()
        engine.network_store.on_epoch = on_epoch
        with tempfile.TemporaryDirectory(dir=scratch_directory, ignore_cleanup_errors=True) as directory:
            if member_index > 0:
                engine.network_store.ensure_networks(
                    [engine.make_train_spec(fold_index, member_index)], [Path(directory)]
                )
            else:
                self._write_fold(fold_index, Path(directory, "fold"), self._list_non_validation_sets())
        self._engine = None

    def _list_non_validation_sets(self) -> list[sets.EvaluationSet]:
        """Return the sets to predict other than the validation set, which is predicted when a fold is fitted."""
        if self.is_validating:
            return []
        internal_sets = [
            sets.build_split_set(self.data, self.split, split_name) for split_name in sets.INTERNAL_SET_NAMES[1:]
        ]
        return [*internal_sets, *self.extra_sets]

    def score_validation_set(self, fill_cache: Callable[[], None]) -> Result:
        """Call `fill_cache`, train and fit each fold, and score the validation set. Only the cache is written to."""
        if not len(self.split.folds[0].validation):
            raise UqbenchError("These data have no validation cases to score.")
        with self._report_start_and_failure(), cache.create_scratch_directory() as scratch_directory:
            fill_cache()
            fold_results = self._write_folds(scratch_directory, [])
            record_fields = record.to_builtins(
                recording.build_record(self.plan, self.data, self.split, fold_results, [], self.prediction_key)
            )
        self._listeners.notify(lambda listener: listener.finish(record_fields, []))
        return Result(record_fields, data_root=self.data_root)

    def finish(self, *, rebuild_leaderboards: bool = True, fill_cache: Callable[[], None] = lambda: None) -> Result:
        """Write the run directory unless it is complete, and add the record to its leaderboard.

        rebuild_leaderboards: also rewrite the leaderboards' tables.
        fill_cache: called first unless the run directory is complete. It may put any stage's results in the cache.
        """
        _prepare_output_directory(self.output_directory)
        with self._report_start_and_failure(), cache.hold_lock(f"run-{files.digest(str(self.run_directory))}"):
            if self.is_finished:
                progress.say("This run has already finished; reusing its result.")
                if self.plan.listeners:
                    for fold_index in range(len(self.split.folds)):
                        self._replay_epochs(fold_index, self.run_directory / f"fold{fold_index}")
            else:
                if self.run_directory.exists():
                    corrupt_path = self.run_directory / str(run_directory.find_corrupt_file(self.run_directory))
                    progress.warn(f"{corrupt_path} is damaged; repairing the run directory.")
                fill_cache()
                self._write_run_directory()
            run_record = self.read_record()
            board_directory = boards.add_record(run_record, self.output_directory, rebuild=False)
        record_fields = record.to_builtins(run_record)
        if rebuild_leaderboards or self.plan.listeners:
            # The leaderboard of the internal test set comes first, then those of the other evaluation sets.
            all_boards, _ = boards.rebuild_leaderboards(self.output_directory, with_sets=True)
            run_boards = [board for board in all_boards if board["name"] == board_directory.name]
            listener_record = record_fields | make_leaderboard_ids(run_record)
            self._listeners.notify(
                lambda listener: call_with_supported_kwargs(
                    listener.finish, listener_record, run_boards[0]["rows"], boards=run_boards[1:]
                )
            )
            if rebuild_leaderboards:
                self._listeners.notify(lambda listener: listener.update_leaderboards(run_boards, self.output_directory))
        return Result(record_fields, self.run_directory, board_directory, self.data_root, {"plan": self.plan})

    def _write_run_directory(self) -> None:
        local_metadata: dict[str, object] = {
            "data_root": None if self.data_root is None else str(self.data_root),
            "held_out": self.held_out_values,
            "external": run_directory.describe_external_sources(self.extra_sets, self.request.external),
            "files": self.plan.get_path_settings(),
            "private": self.plan.get_private_settings(),
        }
        with run_directory.create_run_directory(self.run_directory) as temporary_directory:
            fold_results = self._write_folds(temporary_directory, self._list_non_validation_sets())
            run_record = recording.build_record(
                self.plan, self.data, self.split, fold_results, self.extra_sets, self.prediction_key
            )
            with contextlib.suppress(UqbenchError):  # A repaired run keeps the sets that `evaluate` added.
                run_record = boards.merge_records(self.read_record(), run_record)
            shifts_and_strengths = [extra_set.shift for extra_set in self.extra_sets if extra_set.shift]
            shifts = [shift for shift, _ in shifts_and_strengths]
            if dependencies := keys.list_user_code_inputs([*self.plan.components, *shifts]):
                files.write_json(temporary_directory / _DEPENDENCIES_FILE, dependencies)
            run_directory.write_run_files(
                temporary_directory, run_record, self.data, self.split, fold_results, local_metadata
            )

    @contextlib.contextmanager
    def _report_start_and_failure(self) -> Iterator[None]:
        """Call each listener's `start` on entry, and its `fail` if the block raises."""
        make_config = functools.partial(
            make_listener_config, self.plan, self.data, self.split, is_validating=self.is_validating
        )
        self._listeners.notify(lambda listener: listener.start(make_config(), self.output_directory))
        try:
            yield
        except BaseException:
            self._listeners.notify(lambda listener: listener.fail())
            raise

    def _write_folds(self, parent_directory: Path, evaluation_sets: Sequence[sets.EvaluationSet]) -> FoldResults:
        """Write a directory for each fold in `parent_directory`, with the fold's predictions of `evaluation_sets`."""
        if self.crash_cause:
            raise UqbenchError(
                f"{self.plan.model.name} with {self.plan.uq} crashed two worker processes: {self.crash_cause}. "
                "Pass --workers 1 to run it in the main process."
            )
        fold_directories = [parent_directory / f"fold{fold_index}" for fold_index in range(len(self.split.folds))]
        # Standard output is reserved for --json, so a plugin's own output goes to standard error.
        with progress.bar("Folds", len(fold_directories)) as advance, contextlib.redirect_stdout(sys.stderr):
            for fold_index, fold_directory in enumerate(fold_directories):
                self._write_fold(fold_index, fold_directory, evaluation_sets)
                advance()
        self._engine = None
        return FoldResults(
            [fold_artifacts.read_fold_artifacts(directory, self.data.traits.target) for directory in fold_directories]
        )

    def _get_engine(self) -> "Engine":
        self.check_compatibility()
        self._engine = self._engine or self.make_engine()
        return self._engine

    def _write_fold(self, fold_index: int, fold_directory: Path, evaluation_sets: Sequence[sets.EvaluationSet]) -> None:
        """Link a fitted fold and its predictions from the cache into `fold_directory`, computing any missing entry."""
        predictor = None

        def fit_fold(entry_directory: Path) -> None:
            nonlocal predictor
            predictor = self._get_engine().fit_fold(fold_index, entry_directory)

        def predict_set(evaluation_set: sets.EvaluationSet, entry_directory: Path) -> None:
            nonlocal predictor
            predictor = predictor or self._get_engine().restore_fold(fold_index, fold_directory)
            self._get_engine().predict_set(predictor, evaluation_set, entry_directory / "set.npz")

        fold_inputs = (self.prediction_key, self.machine_key, self.hardware.fingerprint, fold_index)
        with cache.get_or_create_entry("predictions", files.digest(*fold_inputs), fit_fold) as entry_directory:
            (files.link_or_copy_tree(entry_directory, fold_directory) / cache.MANIFEST_NAME).unlink()
        if predictor:
            predictor.fold.state.directory = fold_directory
        else:
            self._replay_epochs(fold_index, fold_directory)
        for evaluation_set in evaluation_sets:
            if not len(evaluation_set.fold_rows[fold_index]):
                continue
            set_key = files.digest(*fold_inputs, evaluation_set.cache_key_inputs)
            create_entry = functools.partial(predict_set, evaluation_set)
            with cache.get_or_create_entry("predictions", set_key, create_entry) as entry_directory:
                files.link_or_copy(
                    entry_directory / "set.npz", fold_artifacts.get_set_path(fold_directory, evaluation_set.name)
                )
        if predictor and not progress.get_console().is_terminal:
            progress.say(f"Fold {fold_index + 1} of {len(self.split.folds)} is done.")

    def _replay_epochs(self, fold_index: int, fold_directory: Path) -> None:
        """Send the training history stored in `fold_directory` to the listeners."""
        for network in fold_artifacts.read_fold_artifacts(fold_directory, self.data.traits.target).network_metadata:
            for metrics in network["history"]:
                self.on_epoch(fold_artifacts.format_network_name(fold_index, network["member"]), metrics)

    def on_epoch(self, network_name: str, metrics: dict[str, float]) -> None:
        """Send an epoch's `metrics` to the listeners, unless they have received that epoch."""
        epoch_id = (network_name, metrics["epoch"])
        if epoch_id not in self._reported_epochs:
            self._reported_epochs.add(epoch_id)
            self._listeners.notify(lambda listener: listener.epoch(network_name, metrics))


def _list_changed_user_inputs(run_directory: Path) -> list[tuple[str, str, str]]:
    """Return the files and variables that the user code of a stored run read, and that have changed since."""
    try:
        return dependency_log.list_changes(files.read_json(run_directory / _DEPENDENCIES_FILE))
    except (FileNotFoundError, ValueError, TypeError):  # `find_corrupt_file` reports a missing or corrupt file.
        return []


def _prepare_output_directory(output_directory: Path) -> None:
    """Create and mark `output_directory/runs`. Raise `UqbenchError`, before any training, if it is not writable."""
    try:
        files.mark_output_directory(output_directory)
        tempfile.TemporaryFile(dir=output_directory / "runs").close()
    except OSError as error:
        raise UqbenchError(f"Cannot write results to {output_directory}: {error.strerror}.") from None
