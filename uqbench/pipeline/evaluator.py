"""Predicts evaluation sets with fitted folds, whether newly trained or restored from a run directory."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from uqbench.config import keys
from uqbench.config.run_config import RunConfig
from uqbench.data.contract import Traits
from uqbench.data.scans import MAX_CUBE_SIZE
from uqbench.data.sets import EvaluationSet
from uqbench.data.store import PreparedDataset, convert_channels, to_stored_image
from uqbench.nn.images import Images
from uqbench.pipeline.composition import Composition
from uqbench.pipeline.predictor import Predictor
from uqbench.pipeline.site_sets import predict_site_set
from uqbench.results import fold_artifacts
from uqbench.task.base_prediction import BasePrediction
from uqbench.task.geometry import RESAMPLING
from uqbench.training import volume_renderer
from uqbench.training.device import DeviceConfig
from uqbench.training.factory import NetworkFactory
from uqbench.training.image_renderer import ImageRenderer
from uqbench.util import files
from uqbench.util.errors import UqbenchError


class Evaluator:
    """The methods, network factory and image renderers of a run. It needs no training data.

    channel_count: the number of channels of the run's stored images.
    resampling: the name of the resampling algorithm that the networks were trained with.
    run_format: the format version of a stored run, or None for a new run.
    """

    def __init__(
        self,
        plan: RunConfig,
        traits: Traits,
        channel_count: int,
        hardware: DeviceConfig,
        resampling: str = RESAMPLING,
        run_format: int | None = None,
    ) -> None:
        self.plan = plan
        self.hardware = hardware
        self.resampling = resampling
        self.channel_count = channel_count
        self.composition = Composition(plan.methods)
        task = dataclasses.replace(traits.task(channel_count, plan.train.size), format=run_format)
        self.volume_form = plan.volume_form if traits.volume else ""
        """How volumes are passed to the network. It is empty for 2D images."""
        if self.volume_form == "3d" and task.size > MAX_CUBE_SIZE:
            raise UqbenchError(f"train.size is {task.size}; the maximum in 3D is {MAX_CUBE_SIZE}.")
        task = volume_renderer.adapt_task_to_volume_form(task, self.volume_form)
        self.factory = NetworkFactory(plan, self.composition.methods, task, hardware, traits)
        self._renderers: dict[str, ImageRenderer] = {}

    def get_renderer(self, data: PreparedDataset) -> ImageRenderer:
        """Return the renderer of all the stored images of `data`. It is created on first use."""
        key = data.input_digest
        if key not in self._renderers:
            self._renderers[key] = self.create_renderer(data.images, data.columns["view"], data.traits.window, key)
        return self._renderers[key]

    def create_renderer(
        self, stored_images: np.ndarray, views: list[float], window: tuple[float, float], key: str = ""
    ) -> ImageRenderer:
        """Return a renderer that converts `stored_images` to network inputs.

        views: the `Case.view` of each image.
        window: the stored values that map to 0 and 1.
        key: identifies the images in the feature cache. If it is empty, their features are not cached.
        """
        arguments = (stored_images, views, window, self.factory.task.size, self.hardware, self.resampling, key)
        return (
            volume_renderer.VolumeRenderer(*arguments, form=self.volume_form)
            if self.volume_form
            else ImageRenderer(*arguments)
        )

    def predict_set(self, predictor: Predictor, evaluation_set: EvaluationSet, output_path: Path) -> None:
        """Predict the fold's cases of `evaluation_set`, and write the prediction to `output_path`.

        The Monte Carlo samples are stored only for the internal test set and the ambiguous cases, and the features
        only for an external set.
        """
        images = self.get_set_images(evaluation_set, predictor.fold.index)
        if self.composition.uses_site and evaluation_set.kind in ("external", "shift"):
            groups = evaluation_set.unit_ids[evaluation_set.fold_rows[predictor.fold.index]]
            prediction = predict_site_set(predictor, images, groups, evaluation_set.name)
        else:
            prediction = predictor.predict(images, with_features=evaluation_set.kind == "external")
        if evaluation_set.kind not in ("test", "ambiguous"):
            prediction = prediction.drop_samples()
        self.write_prediction(prediction, predictor, evaluation_set, output_path)

    @staticmethod
    def write_prediction(
        prediction: BasePrediction, predictor: Predictor, evaluation_set: EvaluationSet, output_path: Path
    ) -> None:
        """Write `prediction` with the ids, groups and labels of the fold's cases of `evaluation_set`."""
        rows = evaluation_set.fold_rows[predictor.fold.index]
        data = evaluation_set.data
        ids = np.array([data.columns["id"][row] for row in rows.tolist()])
        groups = np.array([data.groups[row] for row in evaluation_set.unit_ids[rows].tolist()])
        labels = evaluation_set.labels[rows]
        fold_artifacts.LabelledPrediction(prediction, ids, groups, labels, predictor.last_sampling_seconds).write(
            output_path
        )

    def get_set_images(self, evaluation_set: EvaluationSet, fold_index: int) -> Images:
        """Return a fold's images of `evaluation_set`, with the run's channels and transforms, and the set's shift."""
        data = evaluation_set.data.get_fold_version(fold_index)
        rows = evaluation_set.fold_rows[fold_index]
        components = self.plan.get_transforms("images") if evaluation_set.needs_filters else []
        transforms = [component.make for component in components]
        if transforms or data.images.shape[1] != self.channel_count:
            images = self._convert_images(data, rows, transforms)
        else:
            images = self.get_renderer(data).get_images(rows)
        if not evaluation_set.shift:
            return images
        shift, strength = evaluation_set.shift
        return images.transform_with_stored_rows(
            lambda batch, batch_rows: shift.make(batch, strength, batch_rows), evaluation_set.shift_key
        )

    def _convert_images(self, data: PreparedDataset, rows: np.ndarray, transforms: list[Callable[..., Any]]) -> Images:
        """Return the images at `rows`, converted to the run's channel count and with `transforms` applied."""
        window = data.traits.window
        stored_images = []
        for row in rows:
            image = convert_channels(np.moveaxis(data.images[row], 0, -1), self.channel_count)
            stored_images.append(to_stored_image(image, window, transforms, bool(self.volume_form)))
        views = [data.columns["view"][row] for row in rows]
        transform_key = keys.make_image_transform_key(self.plan)
        key = files.digest(data.input_digest, rows.tolist(), self.channel_count, transform_key)
        return self.create_renderer(np.stack(stored_images), views, window, key).get_images()
