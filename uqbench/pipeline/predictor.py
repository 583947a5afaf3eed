"""A fitted fold, which maps any images to a prediction."""

import dataclasses

import numpy as np
import torch

from uqbench.data.split import draw_case_order
from uqbench.nn.images import Images, Labelled
from uqbench.pipeline.calibration import FittedChain, SiteOutputs
from uqbench.pipeline.composition import Composition
from uqbench.pipeline.fold import FoldState, RunFold
from uqbench.pipeline.site_fit import SiteFit
from uqbench.pipeline.site_weights import SiteWeights
from uqbench.results import fold_artifacts
from uqbench.task.base_prediction import BasePrediction
from uqbench.task.prediction import Prediction, to_numpy

_SITE_NOTE = (
    "The methods use the unlabelled cases of each external or shifted set, though never those of the patient that they "
    "predict. They are not applied to the test set, or by `predict`: `uqbench adapt` makes a model for one site."
)


class Predictor:
    """The samplers and calibrators of one fold.

    The constructor fits the samplers, or loads their stored tensors. Call `fit` or `fit_calibrators` before `predict`.
    """

    @torch.no_grad()
    def __init__(self, fold: RunFold, composition: Composition) -> None:
        self.fold = fold
        self.composition = composition
        self._log = fold.state.log
        start_time = self._log.read_clock()
        with fold.state.factory.use_fold_seed(fold.index):
            self._sampler = fold.state.factory.hardware.retry_on_out_of_memory(lambda: composition.fit_sampler(fold))
        self._fit_seconds = self._log.read_clock() - start_time
        self._generator_states = [(generator, generator.bit_generator.state) for generator in fold.state.generators]
        self.last_sampling_seconds = 0.0
        self.site_fit: SiteFit | None = None
        """The stage that a derived run adds."""

    @torch.no_grad()
    def _sample(self, images: Images, with_features: bool) -> BasePrediction:
        """Return the uncalibrated prediction of `images`. Features are added on request, or for a calibrator."""
        start_time = self._log.read_clock()
        for generator, state in self._generator_states:  # A set's prediction must not depend on the sets before it.
            generator.bit_generator.state = state
        with self.fold.state.factory.use_fold_seed(self.fold.index):
            prediction = self.fold.state.factory.hardware.retry_on_out_of_memory(lambda: self._sampler(images))
        self.last_sampling_seconds = self._log.read_clock() - start_time
        if isinstance(prediction, Prediction) and (with_features or self.composition.reads_features):
            return prediction.replace(features=to_numpy(self.fold.compute_scored_features(images)))
        return prediction

    def _calibrate(self, uncalibrated: BasePrediction, chain: FittedChain) -> BasePrediction:
        prediction = self.fold.traits.target.validate_prediction(
            chain(uncalibrated), self.composition.name, uncalibrated.n_cases
        )
        prediction.score(self.composition.uncertainty)  # Raises if the headline score is missing.
        if isinstance(prediction, Prediction) and isinstance(uncalibrated, Prediction):
            return prediction.replace(features=uncalibrated.features)
        return prediction

    @property
    def chains(self) -> list[FittedChain]:
        """The fold's fitted steps, and then those of any `site_fit`, which take a prediction without its decisions."""
        return [self.chain, self.site_fit.chain] if self.site_fit else [self.chain]

    def sample(self, images: Images) -> BasePrediction:
        """Return the uncalibrated prediction of `images`. The sampler receives them in shuffled order."""
        order = draw_case_order(len(images))
        return self._sample(images.take(order), with_features=False).take(np.argsort(order))

    def predict(self, images: Images, *, with_features: bool = False) -> BasePrediction:
        """Return the calibrated prediction of `images`. The methods receive them in shuffled order."""
        order = draw_case_order(len(images))
        with_features |= bool(self.site_fit and self.site_fit.composition.reads_features)
        prediction = self._calibrate(self._sample(images.take(order), with_features), self.chain)
        if self.site_fit:
            assert isinstance(prediction, Prediction)
            prediction = self.site_fit.apply(prediction)
        return prediction.take(np.argsort(order))

    def fit_calibrators(self, calibration_data: fold_artifacts.CalibrationData) -> "Predictor":
        """Fit the calibrators on `calibration_data`, and return `self`. Stored data reproduce the original fit."""
        self._calibration_data = calibration_data
        self.chain = self._fit_chain(None)
        return self

    def _fit_chain(self, site: SiteOutputs | None) -> FittedChain:
        with self.fold.state.factory.use_fold_seed(self.fold.index):
            return self.composition.fit_calibrators(self._calibration_data, self.fold.traits, site)

    def calibrate_for_site(self, uncalibrated: BasePrediction, site: SiteOutputs) -> BasePrediction:
        """Return the calibrated form of `uncalibrated`, with any site calibrator fitted on `site`."""
        return self._calibrate(uncalibrated, self._fit_chain(site))

    def with_site_weights(self, site_weights: SiteWeights) -> "Predictor":
        """Return this fitted predictor with new copies of its networks, which `site_weights` changes."""
        state = FoldState(self.fold.state.factory, self.fold.state.directory, site_weights=site_weights)
        predictor = Predictor(RunFold(state, self.fold.index, self.fold.traits), self.composition)
        predictor.chain = self.chain
        return predictor

    def fit(self, validation: Labelled, stop_mask: np.ndarray) -> BasePrediction:
        """Fit the calibrators, store the fold in its directory, and return the prediction of `validation`.

        stop_mask: true for the stopping cases of `validation`, and false for its calibration cases.
        """
        fold = self.fold
        log = self._log
        factory = fold.state.factory
        order = draw_case_order(len(validation))
        validation = validation.take(order)
        stop_mask = stop_mask[order]
        if len(validation):
            uncalibrated = self._sample(validation.images, with_features=True)
        else:
            fold.network.eval()  # Nothing is predicted, but the first access to the network stores it.
            uncalibrated = fold.traits.target.make_empty_prediction()
        start_time = log.read_clock()
        used_stopping_set = log.used_stopping_set or factory.plan.train.uses_stopping_set
        labels = validation.labels.cpu().numpy()
        calibration_data = fold_artifacts.CalibrationData(
            uncalibrated, labels, validation.groups, stop_mask, used_stopping_set
        )
        self.fit_calibrators(calibration_data)
        prediction = self._calibrate(uncalibrated, self.chain) if len(validation) else uncalibrated
        if prediction.figures:
            fold.report(**prediction.figures)
        if self.composition.uses_site:
            fold.flag(fold_artifacts.SITE_FLAG)
            fold.note(_SITE_NOTE)
        metadata = {
            "uncertainty": self.composition.uncertainty,
            "device": factory.hardware.name,
            "precision": factory.hardware.precision,
            "fit_seconds": self._fit_seconds + log.read_clock() - start_time,
            "diagnostics": log.diagnostics,
            "notes": [*log.notes, *prediction.notes],
            "flags": log.flags,
            "traces": log.traces,
            **fold_artifacts.serialize_guarantees(prediction),
        }
        calibration_data = dataclasses.replace(calibration_data, fitted=self.chain.reports)
        fold_artifacts.write_fit_artifacts(fold.state.directory, calibration_data, metadata)
        return prediction.take(np.argsort(order))
