"""Trains and fits the folds of a run, on its data and device."""

from pathlib import Path

import numpy as np
import torch

from uqbench.config.defaults import ENSEMBLE_METHOD
from uqbench.config.run_config import RunConfig
from uqbench.data.sets import build_split_set
from uqbench.data.split import Split
from uqbench.data.store import PreparedDataset
from uqbench.nn.images import Images, Labelled
from uqbench.nn.method import REVISING_PARTS
from uqbench.pipeline import probe
from uqbench.pipeline.evaluator import Evaluator
from uqbench.pipeline.fold import FoldState, RunFold, make_missing_split_error
from uqbench.pipeline.predictor import Predictor
from uqbench.pipeline.site_weights import check_site_weights_support
from uqbench.results import fold_artifacts
from uqbench.training import device
from uqbench.training.data import build_training_data
from uqbench.training.spec import TrainSpec
from uqbench.training.store import NetworkStore


class Engine(Evaluator):
    """An evaluator that also has the run's data and split, and so can train and fit folds."""

    def __init__(
        self,
        plan: RunConfig,
        data: PreparedDataset,
        split: Split,
        hardware: device.DeviceConfig,
        network_store: NetworkStore | None = None,
    ) -> None:
        super().__init__(plan, data.traits, data.images.shape[1], hardware)
        self.data = data
        self.split = split
        self.network_store = network_store or NetworkStore()
        for version in data.fold_versions or [data]:
            self.get_renderer(version).dataset_row_count = len(version.images)

    def check_compatibility(self) -> None:
        """Raise `UqbenchError` if the model and methods are incompatible with each other or with the data."""
        self.factory.check_compatibility()
        fold_rows = self.split.folds[0]
        for choice in self.plan.methods:
            method = self.composition.methods[choice.name]
            if "train" in choice.spec.needs and not len(fold_rows.train):
                raise make_missing_split_error(choice.name, "train")
            if method.has("fit_site_network"):
                check_site_weights_support(self.factory, choice.name)
            needs_validation = "stop" in choice.spec.needs or any(map(method.has, REVISING_PARTS))
            if needs_validation and not len(fold_rows.stop):
                raise make_missing_split_error(choice.name, "val")
        if member_count := self.plan.get_public_settings().get(f"{ENSEMBLE_METHOD}.members"):
            self.factory.get_source().check_member_count(max(2, member_count))

    def get_images(self, rows: np.ndarray, fold_index: int = 0) -> Images:
        """Return the images at `rows` of the run's data, with the window and spacing of a fold."""
        return self.get_renderer(self.data.get_fold_version(fold_index)).get_images(rows)

    def make_train_spec(self, fold_index: int, member_index: int = 0) -> TrainSpec:
        """Return the spec of one of the run's networks."""
        data = self.data.get_fold_version(fold_index)
        rows = self.factory.get_source().select_training_rows(data, self.split, fold_index)
        training_data = build_training_data(self.plan, data, self.split, fold_index, rows, self.get_renderer(data))
        return TrainSpec(self.factory, training_data, fold_index, member_index)

    def make_fold(self, fold_index: int, fold_directory: Path) -> RunFold:
        """Return member 0 of a fold that stores its files in `fold_directory`. Networks are trained on first use."""
        state = FoldState(self.factory, fold_directory, self.make_train_spec(fold_index).data, self.network_store)
        return RunFold(state, fold_index, self.data.get_fold_version(fold_index).traits)

    def fit_fold(self, fold_index: int, fold_directory: Path) -> Predictor:
        """Train and fit a fold, and store it in `fold_directory` with the prediction of its validation cases."""
        predictor = Predictor(self.make_fold(fold_index, fold_directory), self.composition)
        fold_rows = self.split.folds[fold_index]
        rows = fold_rows.validation
        validation = Labelled(
            self.get_images(rows, fold_index), torch.from_numpy(self.data.labels[rows]), self.split.unit_ids[rows]
        )
        prediction = predictor.fit(validation, np.isin(rows, fold_rows.stop))
        if len(rows):
            validation_set = build_split_set(self.data, self.split, "validation")
            self.write_prediction(
                prediction, predictor, validation_set, fold_artifacts.get_set_path(fold_directory, "validation")
            )
        if fold_index == 0 and probe.list_user_plugins(self):
            probe.write_probe(self, predictor, fold_directory)
        return predictor

    def restore_fold(self, fold_index: int, fold_directory: Path) -> Predictor:
        """Return the predictor of a fold that `fit_fold` stored in `fold_directory`."""
        calibration_data = fold_artifacts.read_fold_artifacts(
            fold_directory, self.data.traits.target
        ).read_calibration_data()
        return Predictor(self.make_fold(fold_index, fold_directory), self.composition).fit_calibrators(calibration_data)
