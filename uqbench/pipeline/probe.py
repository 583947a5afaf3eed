"""A fold's prediction of fixed images, stored with a run of user code to detect a later edit of that code."""

from pathlib import Path

import numpy as np

from uqbench.config import keys
from uqbench.data.store import to_stored_image
from uqbench.pipeline.evaluator import Evaluator
from uqbench.pipeline.predictor import Predictor
from uqbench.task.geometry import make_geometry
from uqbench.task.probe import make_probe_images
from uqbench.util import files
from uqbench.util.errors import UqbenchError

PROBE_FILE = "probe.json"
_IMAGE_COUNT = 4
_SAME_DEVICE_TOLERANCE = 1e-5
_FP32_TOLERANCE = 1e-3
_HALF_PRECISION_TOLERANCE = 0.05
"""Applies to probabilities. Scores are not compared across half precisions, since they have no common scale."""

ProbeOutputs = dict[str, list[float]]


def list_user_plugins(evaluator: Evaluator) -> list[str]:
    """Return the names of the plugins, other than bundled ones, that affect an image's prediction."""
    choices = [*keys.list_prediction_components(evaluator.plan), *evaluator.plan.get_transforms("images")]
    return list(dict.fromkeys(choice.plugin.name for choice in choices if not choice.plugin.is_bundled))


def write_probe(evaluator: Evaluator, predictor: Predictor, fold_directory: Path) -> None:
    """Write the outputs of `predictor` for the probe images, with the identity of the code and the device."""
    hardware = evaluator.hardware
    probe = {
        "outputs": _predict_probe(evaluator, predictor),
        "code": _make_code_identity(evaluator),
        "device": hardware.fingerprint,
        "precision": hardware.precision,
        "threads": hardware.thread_count,
    }
    files.write_json(fold_directory / PROBE_FILE, probe)


def check_probe(evaluator: Evaluator, predictor: Predictor, fold_directory: Path) -> None:
    """Raise `UqbenchError` if the current plugins do not reproduce the probe in `fold_directory`."""
    probe = files.read_json(fold_directory / PROBE_FILE)
    hardware = evaluator.hardware
    original_thread_count = hardware.thread_count
    hardware.thread_count = probe["threads"]
    try:
        is_same_device = hardware.fingerprint == probe["device"]
        expected = probe["outputs"]
        tolerance = _SAME_DEVICE_TOLERANCE if is_same_device else _FP32_TOLERANCE
        if not is_same_device and {hardware.precision, probe["precision"]} != {"fp32"}:
            expected = {"probabilities": expected["probabilities"]}
            tolerance = _HALF_PRECISION_TOLERANCE
        actual = _predict_probe(evaluator, predictor)
        output_name = _find_differing_output(actual, expected, tolerance)
        if not output_name:
            return
        # Unchanged code may differ on another device, or draw from a generator that has no seed.
        if _make_code_identity(evaluator) == probe["code"] and (
            not is_same_device or _find_differing_output(_predict_probe(evaluator, predictor), actual, tolerance)
        ):
            return
    finally:
        hardware.thread_count = original_thread_count
    raise UqbenchError(
        f"{fold_directory.parent} was made with other code or inputs of {', '.join(list_user_plugins(evaluator))}: "
        f"its stored probe images now give different {output_name}. Restore that version, or run the command again."
    )


def _make_code_identity(evaluator: Evaluator) -> str:
    return keys.make_row_identity(evaluator.plan, keys.make_user_transform_identity(evaluator.plan))


def _predict_probe(evaluator: Evaluator, predictor: Predictor) -> ProbeOutputs:
    is_volume = bool(evaluator.volume_form)
    window = (0.0, 1.0)
    geometry = make_geometry(evaluator.channel_count, evaluator.factory.task.size, is_volume)
    transforms = [choice.make for choice in evaluator.plan.get_transforms("images")]
    stored_images = [
        to_stored_image(np.moveaxis(image, 0, -1), window, transforms, is_volume)
        for image in make_probe_images(geometry, _IMAGE_COUNT)
    ]
    cache_key = "" if transforms else "probe"
    renderer = evaluator.create_renderer(np.stack(stored_images), [1.0] * _IMAGE_COUNT, window, cache_key)
    prediction = predictor.predict(renderer.get_images())
    arrays = {
        **prediction.to_probe_arrays(),
        "uncertainties": prediction.score(evaluator.composition.uncertainty),
        "referrals": prediction.referred,
    }
    return {name: array.astype(float).ravel().tolist() for name, array in arrays.items() if array is not None}


def _find_differing_output(actual: ProbeOutputs, expected: ProbeOutputs, tolerance: float) -> str | None:
    """Return the name of the first output in `expected` that `actual` lacks or differs from by over `tolerance`."""
    for name, values in expected.items():
        if len(actual.get(name, ())) != len(values) or not np.allclose(actual[name], values, tolerance, tolerance):
            return name
    return None
