"""Fits a composition's calibrators and decision rules on validation cases, once for each subproblem of the target."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from uqbench.data.contract import Traits
from uqbench.nn.method import Method
from uqbench.results.fold_artifacts import CalibrationData
from uqbench.targets.base import Subproblem, Target
from uqbench.task.base_prediction import BasePrediction
from uqbench.util import files
from uqbench.util.callbacks import call_with_supported_kwargs, get_extra_parameter_names

PredictionMap = Callable[[Any], Any]
"""A function from and to a prediction of the run's target."""


@dataclass(frozen=True)
class SiteOutputs:
    """The uncalibrated prediction of a site's unlabelled cases, and integers that are equal for one patient's cases."""

    prediction: BasePrediction
    groups: np.ndarray


@dataclass(frozen=True)
class FittedChain:
    """A function that applies all fitted steps to a prediction of `target`.

    steps: for each subproblem's name, the functions to apply in order.
    reports: the values that each calibrator reported.
    """

    target: Target
    steps: Mapping[str, Sequence[PredictionMap]]
    reports: list[dict[str, Any]]

    def __call__(self, prediction: Any) -> Any:
        revised_predictions = {
            subproblem.name: _apply_steps(self.steps[subproblem.name], subproblem.select_prediction(prediction))
            for subproblem in self.target.list_subproblems()
        }
        return self.target.merge_predictions(revised_predictions)


def _apply_steps(steps: Sequence[PredictionMap], prediction: Any) -> Any:
    return functools.reduce(lambda revised, step: step(revised), steps, prediction)


@dataclass(frozen=True)
class CalibrationChain:
    """The methods that revise a sampler's prediction.

    They apply in this order: the calibrators that are not `final`, `site_calibrator`, `decision_rule`, `rescorer`, and
    a `final` calibrator.

    calibrators: at most two, in order.
    base_uncertainty: the headline score before the rescorer.
    uncertainty: the headline score after it.
    """

    calibrators: Sequence[Method]
    site_calibrator: Method | None
    decision_rule: Method | None
    rescorer: Method | None
    base_uncertainty: str
    uncertainty: str

    def fit(self, validation: CalibrationData, traits: Traits, site: SiteOutputs | None = None) -> FittedChain:
        """Fit each step on `validation`, and the site calibrator also on `site`, if that is given."""
        target = traits.target
        subproblems = target.list_subproblems()
        steps = {}
        reports = {}
        for subproblem in subproblems:
            steps[subproblem.name], reports[subproblem.name] = self._fit_subproblem(
                subproblem,
                len(subproblems),
                validation.select(subproblem),
                replace(traits, **subproblem.get_trait_overrides()),
                site and replace(site, prediction=subproblem.select_prediction(site.prediction)),
            )
        merged_reports = [
            target.merge_values({name: values[index] for name, values in reports.items()})
            for index in range(len(self.calibrators))
        ]
        return FittedChain(target, steps, merged_reports)

    def _fit_subproblem(
        self,
        subproblem: Subproblem,
        subproblem_count: int,
        validation: CalibrationData,
        traits: Traits,
        site: SiteOutputs | None,
    ) -> tuple[list[PredictionMap], list[dict[str, Any]]]:
        decision_indices, calibrator_indices = self._partition_validation_cases(validation, subproblem)
        labelled_mask = traits.target.compute_labelled_mask(validation.labels)
        validation_steps: list[PredictionMap] = []
        steps: list[PredictionMap] = []  # These also include the site calibrator, which validation cases never pass.
        reports = []

        def add_step(step: PredictionMap) -> None:
            validation_steps.append(step)
            steps.append(step)

        def predict_validation(indices: np.ndarray) -> Any:
            return _apply_steps(validation_steps, validation.prediction.take(indices))

        def fit_on_labels(fit: Callable[..., PredictionMap], indices: np.ndarray, **arguments: Any) -> tuple[Any, Any]:
            """Call `fit` on the labelled cases among `indices`, and return its step and their prediction."""
            selected_mask = labelled_mask[indices]
            indices = indices[selected_mask]
            prediction = predict_validation(indices).replace(figures={})
            arguments |= {"groups": validation.groups[indices], "traits": traits, "finding_count": subproblem_count}
            return call_with_supported_kwargs(fit, prediction, validation.labels[indices], **arguments), prediction

        def fit_site_and_decisions() -> None:
            if site and self.site_calibrator:
                indices = np.flatnonzero(labelled_mask)
                site_step = call_with_supported_kwargs(
                    self.site_calibrator.fit_site_calibrator,
                    _apply_steps(steps, site.prediction),
                    predict_validation(indices),
                    validation.labels[indices],
                    groups=site.groups,
                    reference_groups=validation.groups[indices],
                    traits=traits,
                )
                steps.append(site_step)
            if self.decision_rule:
                add_step(fit_on_labels(self.decision_rule.fit_decision_rule, decision_indices)[0])
            elif subproblem.has_decision_rule:
                labels = validation.labels[decision_indices]
                add_step(subproblem.fit_decision_rule(predict_validation(decision_indices), labels))
            if self.rescorer:
                add_step(self.rescorer.rescorer(predict_validation(decision_indices), self.base_uncertainty))

        stored_reports = validation.fitted or [{}, {}]
        for method, indices, stored_report in zip(self.calibrators, calibrator_indices, stored_reports, strict=False):
            if method.final:
                fit_site_and_decisions()
            uncertainty = self.uncertainty if method.final else self.base_uncertainty
            calibrator, prediction = fit_on_labels(
                method.calibrator, indices, fitted=stored_report, uncertainty=uncertainty
            )
            add_step(calibrator)
            reports.append(files.to_json_values(calibrator(prediction).figures))
        if not any(method.final for method in self.calibrators):
            fit_site_and_decisions()
        return steps, reports

    def _partition_validation_cases(
        self, validation: CalibrationData, subproblem: Subproblem
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return the indices on which the decision rule and the rescorer are fitted, and those for each calibrator.

        Of two calibrators, the first gets the stopping cases and the second the calibration cases. A single calibrator
        gets all cases, or only the calibration cases if anything was tuned on the stopping cases. If a `final`
        calibrator reads the rescorer's score or the decision rule, those are fitted on the stopping cases.
        """
        all_indices = np.arange(len(validation.labels))
        stop_indices = all_indices[validation.is_stop]
        calibration_indices = all_indices[~validation.is_stop]
        has_fitted_decisions = bool(self.rescorer or self.decision_rule or subproblem.has_decision_rule)
        reads_fitted_decisions = has_fitted_decisions and any(
            method.final and method.reads_decisions and "uncertainty" in get_extra_parameter_names(method.calibrator, 2)
            for method in self.calibrators
        )
        decision_indices = stop_indices if reads_fitted_decisions else all_indices
        if len(self.calibrators) > 1:
            return decision_indices, [stop_indices, calibration_indices]
        if validation.used_stop or reads_fitted_decisions:
            return decision_indices, [calibration_indices]
        return decision_indices, [all_indices]
