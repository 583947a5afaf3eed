"""The conformance checks that need torch. A failed check raises UqbenchError, whose message states the fix."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from uqbench.config.core_options import SplitOptions
from uqbench.config.run_config import ConfiguredComponent, RunConfig
from uqbench.data.split import make_split
from uqbench.pipeline.engine import Engine
from uqbench.pipeline.fold import FoldState, RunFold
from uqbench.pipeline.predictor import Predictor
from uqbench.results import fold_artifacts
from uqbench.task.base_prediction import BasePrediction
from uqbench.task.geometry import Geometry, ImageGeometry, VectorGeometry, VolumeGeometry
from uqbench.testing.samples import SampleConfig, make_sample_dataset
from uqbench.training.device import select_device
from uqbench.util import cache
from uqbench.util.errors import UqbenchError

_IMAGE_SIZE = 28
_VOLUME_SIZE = 16
_FEATURES_PER_CHANNEL = 8


def _select_geometry(sample_config: SampleConfig, model_geometries: Sequence[str]) -> Geometry:
    """Return the geometry of `sample_config`, replacing images by volumes or vectors if the model takes no images."""
    channel_count = sample_config.channel_count
    geometries = {
        "image": ImageGeometry(channel_count, _IMAGE_SIZE),
        "volume": VolumeGeometry(channel_count, _VOLUME_SIZE),
        "vector": VectorGeometry(_FEATURES_PER_CHANNEL * channel_count),
    }
    if sample_config.geometry != "image":
        return geometries[sample_config.geometry]
    return geometries[next((name for name in geometries if name in model_geometries), "vector")]


def _are_close(expected: BasePrediction, actual: BasePrediction) -> bool:
    """Return whether two predictions have the same samples and scores, up to rounding."""
    actual_arrays = actual.to_comparable_arrays()
    array_pairs = [(array, actual_arrays[name]) for name, array in expected.to_comparable_arrays().items()]
    return all(
        left.shape == right.shape and np.allclose(left, right, rtol=1e-3, atol=1e-4) for left, right in array_pairs
    )


@torch.no_grad()
def check_conformance(
    plan: RunConfig, sample_config: SampleConfig, working_directory: Path, cache_directory: Path, device: str
) -> None:
    """Fit one fold twice on generated data, and check that its predictions repeat, also after saving and loading.

    The fit itself checks shapes, normalisation, and that samples differ. The two fits use separate caches below
    `cache_directory`, so each trains its own network.
    """
    geometry = _select_geometry(sample_config, plan.model.spec.geometries)
    data = make_sample_dataset(
        geometry,
        sample_config.class_count,
        working_directory,
        target=sample_config.target,
        image_transforms=[transform.make for transform in plan.get_transforms("images")],
    )
    if not sample_config.is_default_type:
        plan.check_support(geometry.name, data.traits.target.name)
    with cache.use_cache_directory(cache_directory / "first cache"):
        split = make_split(data, SplitOptions(folds=1))
    engine = Engine(plan, data, split, select_device(device, plan.train.precision))
    row_indices = np.concatenate([split.folds[0].validation, split.folds[0].test])
    engine.factory.check_compatibility()

    first_fold_directory = working_directory / "first"
    with cache.use_cache_directory(cache_directory / "first cache"):
        expected = engine.fit_fold(0, first_fold_directory).predict(engine.get_images(row_indices))
    calibration_data = fold_artifacts.read_fold_artifacts(
        first_fold_directory, data.traits.target
    ).read_calibration_data()

    with cache.use_cache_directory(cache_directory / "second cache"):
        fold = engine.make_fold(0, working_directory / "second")
        original_logits = engine.get_images(row_indices).map(fold.network)
        predictor = Predictor(fold, engine.composition).fit_calibrators(calibration_data)
        if not _are_close(expected, predictor.predict(engine.get_images(row_indices))):
            if engine.hardware.device.type == "cpu":
                raise UqbenchError(
                    "Two fits with the same seed gave different predictions. Draw from fold.rng(...) instead of "
                    "another random generator."
                )
            # Some GPU gradients, such as those of attention, are not deterministic, so repeat the check on the CPU.
            cpu_directory = working_directory / "on the cpu"
            cpu_directory.mkdir()
            check_conformance(plan, sample_config, cpu_directory, cache_directory, "cpu")
            return

        subset_indices = np.array([len(row_indices) - 1, 2, 0])
        subset_prediction = predictor.predict(engine.get_images(row_indices[subset_indices]))
        if not _are_close(expected.take(subset_indices), subset_prediction):
            raise UqbenchError(
                "An image's prediction depends on the rest of its batch, or on earlier calls. Draw the noise once, in "
                "sampler(), share it between images, and keep batch norm in evaluation mode."
            )

        is_training = any(module.training for module in fold.network.modules())
        if is_training or not torch.equal(original_logits, engine.get_images(row_indices).map(fold.network)):
            raise UqbenchError(
                "The method modified the shared fold.network. Modify a copy.deepcopy() of it, or undo the change."
            )

    stored_fold = RunFold(FoldState(engine.factory, first_fold_directory), 0, data.traits)
    stored_predictor = Predictor(stored_fold, engine.composition).fit_calibrators(calibration_data)
    if not _are_close(expected, stored_predictor.predict(engine.get_images(row_indices))):
        raise UqbenchError(
            "The predictions change after the run is saved and loaded. Keep all state in parameters, buffers or "
            "fold.keep()."
        )


def check_corruption(shift: ConfiguredComponent) -> None:
    """Check the output of `shift` on random images, at each strength and in each geometry that it supports."""
    candidates = (ImageGeometry(1, _IMAGE_SIZE), ImageGeometry(3, _IMAGE_SIZE), VolumeGeometry(3, _VOLUME_SIZE))
    geometries = [geometry for geometry in candidates if geometry.name in shift.spec.geometries]
    for geometry, strength in itertools.product(geometries, shift.spec.strengths):
        images = torch.rand(geometry.get_batch_shape(5), generator=torch.Generator().manual_seed(0))
        row_ids = torch.arange(5)
        corrupted = shift.make(images.clone(), strength, row_ids)
        if corrupted.shape != images.shape:
            raise UqbenchError(f"The shift returned shape {tuple(corrupted.shape)}; expected {tuple(images.shape)}.")
        if not 0 <= corrupted.min() <= corrupted.max() <= 1 + 1e-6:
            raise UqbenchError(
                f"The shift returned values from {corrupted.min():g} to {corrupted.max():g}; expected 0 to 1."
            )
        if torch.equal(corrupted, images):
            raise UqbenchError(f"At strength {strength:g} the shift returned its input unchanged.")
        if not torch.allclose(corrupted[3:], shift.make(images[3:].clone(), strength, row_ids[3:]), atol=1e-4):
            raise UqbenchError(
                "An image's corruption depends on the rest of its batch, or on earlier calls. Derive any noise from "
                "the argument rows."
            )
