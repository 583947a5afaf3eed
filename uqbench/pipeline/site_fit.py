"""The stage that a derived run adds after its parent's predictor, and its files in the run's `site` directory."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from uqbench.config.defaults import BASELINE_METHOD, DEFAULT_DATA, DEFAULT_MODEL
from uqbench.config.run_config import ConfiguredComponent, RunConfig, Settings, make_run_config
from uqbench.data import store
from uqbench.data.contract import Traits
from uqbench.pipeline.calibration import FittedChain, SiteOutputs
from uqbench.pipeline.composition import Composition
from uqbench.results import fold_artifacts, run_directory
from uqbench.results.fold_artifacts import CalibrationData
from uqbench.results.stored_run import StoredRun
from uqbench.task.prediction import MEAN_PROBABILITY_SCORES, Prediction
from uqbench.util import files
from uqbench.util.errors import UqbenchError

SITE_DIRECTORY = "site"
_METADATA_FILE = "site.json"
_CALIBRATION_FILE = "calibration.npz"
_UNLABELLED_FILE = "unlabelled.npz"


def wrap_probabilities(probabilities: np.ndarray, **fields: Any) -> Prediction:
    """Return a prediction whose only sample is `probabilities`, with other `fields`."""
    return Prediction(np.log(np.maximum(probabilities, 1e-300))[None], calibrated=probabilities, **fields)


def clear_decisions(prediction: Prediction) -> Prediction:
    """Return the probabilities, features and method-specific scores of a finished prediction, to be revised again."""
    scores = {name: score for name, score in prediction.uncertainties.items() if name not in MEAN_PROBABILITY_SCORES}
    return wrap_probabilities(prediction.probabilities, scores=scores, features=prediction.features)


def make_methods_plan(names: Sequence[str], settings: Settings) -> RunConfig:
    """Return a configuration of the methods `names`, or else of the baseline. Its model and dataset are unused."""
    return make_run_config(DEFAULT_MODEL, "+".join(names) or BASELINE_METHOD, DEFAULT_DATA, settings)


def configure_methods(names: Sequence[str], settings: Settings) -> tuple[ConfiguredComponent[Any], ...]:
    """Return the methods `names`, with their options from `settings`."""
    return make_methods_plan(names, settings).methods if names else ()


@dataclass(frozen=True)
class SiteFit:
    """Methods that revise a parent's prediction, with the cases that they are fitted on.

    base_uncertainty: the parent's headline score, before any rescorer.
    calibration: the site's labelled cases; or, if no label of the site is used, the parent's validation cases.
    unlabelled: the site's cases, if a method is fitted to them without labels.
    """

    choices: Sequence[ConfiguredComponent[Any]]
    base_uncertainty: str
    traits: Traits
    calibration: CalibrationData
    unlabelled: SiteOutputs | None = None

    @functools.cached_property
    def composition(self) -> Composition:
        return Composition(self.choices, self.base_uncertainty)

    @functools.cached_property
    def chain(self) -> FittedChain:
        """The fitted steps. They take a prediction from `clear_decisions`."""
        return self.composition.fit_calibrators(self.calibration, self.traits, self.unlabelled)

    def apply(self, parent_prediction: Prediction) -> Prediction:
        """Return the site's prediction, given the parent's."""
        prediction = self.traits.target.validate_prediction(
            self.chain(clear_decisions(parent_prediction)), self.composition.name, parent_prediction.n_cases
        )
        assert isinstance(prediction, Prediction)
        return prediction.replace(features=parent_prediction.features)

    def write(self, directory: Path, settings: Settings) -> None:
        """Write what `read_site_fit` needs to repeat the fit. `settings` has every option of the methods."""
        names = [choice.name for choice in self.choices]
        metadata = {
            "methods": names,
            "settings": {key: value for key, value in settings.items() if key.rpartition(".")[0] in names},
            "base_uncertainty": self.base_uncertainty,
            "traits": store.serialize_traits(self.traits),
            "used_stop": self.calibration.used_stop,
            "fitted": self.chain.reports,
        }
        self.calibration.write(directory / _CALIBRATION_FILE)
        if self.unlabelled:
            path = directory / _UNLABELLED_FILE
            fold_artifacts.save_prediction(path, self.unlabelled.prediction, groups=self.unlabelled.groups)
        files.write_json(directory / _METADATA_FILE, metadata)


def read_site_fit(run: StoredRun) -> SiteFit:
    """Return the site's stage of the derived `run`."""
    if corrupt_name := run_directory.find_corrupt_file(run.directory, SITE_DIRECTORY):
        raise UqbenchError(f"{run.directory / corrupt_name} is damaged. Repeat the run's command to repair it.")
    directory = run.directory / SITE_DIRECTORY
    metadata = files.read_json(directory / _METADATA_FILE)
    traits = store.deserialize_traits(metadata["traits"])
    calibration = CalibrationData.read(
        directory / _CALIBRATION_FILE, traits.target, metadata["used_stop"], metadata["fitted"]
    )
    unlabelled = None
    if (directory / _UNLABELLED_FILE).exists():
        prediction, arrays = fold_artifacts.load_prediction(directory / _UNLABELLED_FILE, traits.target, "groups")
        unlabelled = SiteOutputs(prediction, arrays["groups"])
    choices = configure_methods(metadata["methods"], metadata["settings"])
    return SiteFit(choices, metadata["base_uncertainty"], traits, calibration, unlabelled)
