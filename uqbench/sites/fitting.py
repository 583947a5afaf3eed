"""Fits the methods of `adapt` on some of a site's cases."""

import functools
from dataclasses import dataclass, field, replace

import numpy as np

from uqbench.data.group_folds import assign_group_folds
from uqbench.data.split import draw_case_order
from uqbench.nn.images import Images
from uqbench.pipeline.calibration import SiteOutputs
from uqbench.pipeline.predictor import Predictor
from uqbench.pipeline.site_fit import SiteFit, clear_decisions
from uqbench.pipeline.site_weights import SiteWeights, check_site_weights_support
from uqbench.pipeline.stored_folds import StoredFolds
from uqbench.results.fold_artifacts import CalibrationData
from uqbench.scoring.base_rows import factorize_groups
from uqbench.sites.cases import PredictedCases, SourceModel
from uqbench.sites.methods import Choices, SiteMethods, get_rule_role
from uqbench.sites.selection import Selection, select_calibrator
from uqbench.task.prediction import Prediction
from uqbench.util.callbacks import call_with_supported_kwargs
from uqbench.util.errors import UqbenchError


@dataclass(frozen=True)
class FittedSite:
    """The result of one fit.

    fit_indices: the site's cases that it was fitted on.
    parent_prediction: the parent's prediction of all the site's cases, with any `weights` applied.
    candidate_losses: the cross-validated NLL of each candidate, if one was chosen.
    """

    fit: SiteFit
    fit_indices: np.ndarray
    parent_prediction: Prediction
    weights: SiteWeights | None = None
    candidate_losses: dict[str, float] = field(default_factory=dict)

    def predict(self, indices: np.ndarray) -> Prediction:
        """Return the adapted prediction of the site's cases at `indices`."""
        return self.fit.apply(self.parent_prediction.take(indices))


class SiteFitter:
    """Fits `methods` on subsets of `site`. The constructor raises `UqbenchError` if the network does not suit them."""

    def __init__(self, source: SourceModel, site: PredictedCases, methods: SiteMethods, seed: int, device: str) -> None:
        self.source = source
        self.site = site
        self.methods = methods
        self.seed = seed
        self.target = source.traits.target
        self.labelled_mask = self.target.compute_labelled_mask(site.labels)
        self.network_methods = methods.list_methods("fit_site_network")
        self._has_guarantee = any(method.final for method in methods.list_methods("calibrator"))
        self._has_site_calibrator = bool(methods.list_methods("fit_site_calibrator"))
        if self.network_methods:
            self._predictor, self._images = self._load_network(device)

    def _load_network(self, device: str) -> tuple[Predictor, Images]:
        assert self.source.run
        assert self.site.load_images
        stored_folds = StoredFolds(self.source.run, device)
        predictor = stored_folds.load_predictor(self.source.fold_index)
        for choice in self.methods.requested:
            method = choice.make()
            if method.has("fit_site_network"):
                check_site_weights_support(stored_folds.factory, choice.name)
                network = predictor.fold.network
                call_with_supported_kwargs(
                    method.check, network, traits=self.source.traits, train=stored_folds.plan.train
                )
        return predictor, self.site.load_images(stored_folds)

    def fit(self, indices: np.ndarray) -> FittedSite:
        """Fit on the cases at `indices`.

        A guarantee needs patients on which nothing else was fitted or chosen. So if there is one, the patients are
        divided: the stopping half fits the network and chooses the calibrator, and the other half sets the guarantee.
        """
        rng = np.random.default_rng(self.seed)
        indices = indices[draw_case_order(len(indices))]
        labelled_indices = indices[self.labelled_mask[indices]]
        stop_mask = assign_group_folds(self.site.groups[labelled_indices], 2, rng) == 0
        is_divided = self._has_guarantee and bool(self.network_methods or self.methods.candidates)
        tuning_indices = indices
        if is_divided:
            guarantee_groups = self.site.groups[labelled_indices[~stop_mask]]
            tuning_indices = indices[~np.isin(self.site.groups[indices], guarantee_groups)]
        weights, parent_prediction = self._fit_network(tuning_indices)

        selection = Selection([], {})
        if self.methods.uses_labels:
            calibration = _make_calibration_data(self.site, parent_prediction, labelled_indices, stop_mask, is_divided)
            if self.source.traits.findings:  # A finding without positive cases at the site keeps this cutoff.
                calibration = replace(
                    calibration, prediction=calibration.prediction.replace(cutoff=self._source_cutoff)
                )
            if self.methods.candidates:
                tuning_data = calibration.take(np.flatnonzero(stop_mask | (not is_divided)), used_stop=False)
                selection = select_calibrator(self.methods.candidates, tuning_data, self.source.traits, rng)
        else:
            calibration = self._source_data
        unlabelled = None
        if self._has_site_calibrator:
            unlabelled = SiteOutputs(clear_decisions(parent_prediction.take(indices)), self.site.groups[indices])
        fit = self._make_fit([*selection.choices, *self.methods.choices], calibration, unlabelled)
        return FittedSite(fit, indices, parent_prediction, weights, selection.losses)

    def _fit_network(self, indices: np.ndarray) -> tuple[SiteWeights | None, Prediction]:
        """Return the network's changes for the images at `indices`, and its prediction of all the site's cases."""
        if not self.network_methods:
            return None, self.site.prediction
        weights = SiteWeights(self.network_methods, self._images.take(indices))
        prediction = self._predictor.with_site_weights(weights).predict(self._images, with_features=True)
        assert isinstance(prediction, Prediction)
        return weights, prediction.drop_samples()

    def _make_fit(self, choices: Choices, calibration: CalibrationData, unlabelled: SiteOutputs | None) -> SiteFit:
        return SiteFit(choices, self.methods.base_uncertainty, self.source.traits, calibration, unlabelled)

    @functools.cached_property
    def _source_data(self) -> CalibrationData:
        """The parent's validation cases."""
        validation = self.source.validation
        indices = draw_case_order(len(validation.labels))
        stop_mask = assign_group_folds(validation.groups[indices], 2, np.random.default_rng(self.seed)) == 0
        return _make_calibration_data(validation, validation.prediction, indices, stop_mask, used_stop=False)

    @functools.cached_property
    def _source_cutoff(self) -> np.ndarray | None:
        return self.predict_before()[0].cutoff

    def predict_before(self) -> tuple[Prediction, Prediction, str]:
        """Return the unadapted predictions of the parent's validation cases and of the site, and their headline score.

        A threshold or guarantee that `uq` adds is fitted on those validation cases, where their labels allow that.
        """
        rules = [choice for choice in self.methods.choices if get_rule_role(choice.make())]
        has_new_rules = not self.source.run or any(choice in self.methods.requested for choice in rules)
        if has_new_rules and self.target.compute_labelled_mask(self.source.validation.labels).any():
            fit = self._make_fit(rules, self._source_data, None)
            try:
                validation_prediction = fit.apply(self.source.validation.prediction)
                return validation_prediction, fit.apply(self.site.prediction), fit.composition.uncertainty
            except UqbenchError:  # The validation cases lack a class.
                pass
        return self.source.validation.prediction, self.site.prediction, self.source.uncertainty


def _make_calibration_data(
    cases: PredictedCases, prediction: Prediction, indices: np.ndarray, stop_mask: np.ndarray, used_stop: bool
) -> CalibrationData:
    """Return the data of `cases` at `indices`, where `prediction` is that of all of them."""
    groups = factorize_groups(cases.groups[indices])
    return CalibrationData(
        clear_decisions(prediction.take(indices)), cases.labels[indices], groups, stop_mask, used_stop
    )
