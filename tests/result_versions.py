"""Stored predictions of every bundled model, method and transform, which detect a change without a new version.

After incrementing a `RESULT_VERSION`, or adding a declaration, update them with: python tests/result_versions.py
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from uqbench.config import keys, options, registry
from uqbench.config.core_options import SplitOptions
from uqbench.config.run_config import make_run_config
from uqbench.data.split import make_split
from uqbench.pipeline.engine import Engine
from uqbench.task.geometry import ImageGeometry, VectorGeometry
from uqbench.testing.samples import make_sample_dataset
from uqbench.training.device import select_device
from uqbench.util import cache, files, progress

FIXTURE_PATH = Path(__file__).parent / "fixtures" / "result_versions.json"
TOLERANCE = 3e-4
"""Exceeds the differences that another CPU's rounding causes in these short trainings."""
CHAIN_TOLERANCE = 0.02
"""A Markov chain magnifies rounding up to its Monte Carlo error."""


def list_cases():
    """Return the name of each test case, in the form "MODEL METHOD [TRANSFORM]"."""
    bundled_names = {
        plugin_type: [name for name, entry in entries.items() if entry.plugin.is_bundled and ":" not in name]
        for plugin_type, entries in registry.get_registry().entries.items()
    }
    transforms = registry.get_registry().entries["transforms"]
    batch_transforms = [name for name in bundled_names["transforms"] if transforms[name].spec.acts_on == "batches"]
    return [
        *(f"{model} softmax" for model in bundled_names["models"]),
        *(f"ecg-cnn {method}" for method in bundled_names["methods"] if method != "softmax"),
        *(f"ecg-cnn softmax {transform}" for transform in batch_transforms),
    ]


def compute_case(name, directory):
    """Return the identity of the case's leaderboard row, and its outputs. Only the smallest model is trained."""
    model, uq, *transforms = name.split()
    plan = make_run_config(model, uq, "phantom", transforms=transforms)
    settings = {}
    for component in plan.components:
        settings |= component.spec.recipes.get("check", {})
    settings |= {"train.epochs": 2, "train.batch_size": 16, "train.precision": "fp32", "train.size": None}
    settings |= {"train.optimizer": "sgd", "train.lr": 0.01}  # Adam would magnify the rounding of tiny gradients.
    if "pretrained" in options.list_option_names(plan.model.spec.options):
        settings["model.pretrained"] = False
    plan = make_run_config(model, uq, "phantom", settings, transforms=transforms)
    geometry = ImageGeometry(1, 28) if "image" in plan.model.spec.geometries else VectorGeometry(8)
    (directory / "data").mkdir()
    data = make_sample_dataset(geometry, 2, directory / "data")
    split = make_split(data, SplitOptions(folds=1, validation=0.5))
    engine = Engine(plan, data, split, select_device("cpu", "fp32"))
    if model == "ecg-cnn":
        prediction = engine.fit_fold(0, directory / "fold").predict(engine.get_images(split.folds[0].test[:3]))
        arrays = [prediction.probabilities[:, 0], prediction.score(engine.composition.uncertainty)]
        arrays += [np.ravel(array) for array in (prediction.sets, prediction.referred) if array is not None]
        outputs = np.concatenate(arrays)
    else:
        outputs = engine.factory.compute_probe_logits(engine.factory.build(0, skip_pretrained=False)).numpy().ravel()
    identity = files.digest(keys.make_row_identity(plan, ""), plan.get_public_settings())[:8]
    return {"identity": identity, "outputs": [float(f"{value:.5g}") for value in outputs]}


def has_same_outputs(name, actual_case, expected_case):
    tolerance = CHAIN_TOLERANCE if name.endswith(("hmc", "metropolis")) else TOLERANCE
    actual = actual_case["outputs"]
    expected = expected_case["outputs"]
    return len(actual) == len(expected) and np.allclose(actual, expected, rtol=tolerance, atol=tolerance)


def update_stored_cases():
    stored_cases = json.loads(FIXTURE_PATH.read_text()) if FIXTURE_PATH.exists() else {}
    cases = {}
    with tempfile.TemporaryDirectory() as root, cache.use_cache_directory(Path(root)), progress.quiet():
        for name in list_cases():
            cases[name] = compute_case(name, Path(tempfile.mkdtemp(dir=root)))
            if name in stored_cases and stored_cases[name]["identity"] == cases[name]["identity"]:
                if not has_same_outputs(name, cases[name], stored_cases[name]):
                    sys.exit(f"The outputs of {name} changed. Increment RESULT_VERSION in the code that changed them.")
                cases[name] = stored_cases[name]
    lines = [f"{json.dumps(name)}: {json.dumps(case)}" for name, case in cases.items()]
    FIXTURE_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    update_stored_cases()
