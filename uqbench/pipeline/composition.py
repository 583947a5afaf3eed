"""Combines the methods that `uq` joins with `+`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from uqbench.config.run_config import ConfiguredComponent
from uqbench.data.contract import Traits
from uqbench.nn.images import Images
from uqbench.nn.method import SITE_PARTS, Method, Sampler, find_overriding_method
from uqbench.pipeline.calibration import CalibrationChain, FittedChain, SiteOutputs
from uqbench.pipeline.finding_fold import fit_sampler_by_finding
from uqbench.pipeline.fold import RunFold
from uqbench.results.fold_artifacts import CalibrationData
from uqbench.task.prediction import Prediction
from uqbench.util.errors import UqbenchError

_MAX_CHUNK_ELEMENTS = 1 << 23
_ASSUMED_SAMPLE_COUNT = 1000
"""Sizes the first chunk, before the sampler's actual sample count is known."""
_EXCLUSIVE_HOOKS = {
    "sampler": "sample the same head",
    "rescorer": "replace the headline uncertainty",
    "fit_decision_rule": "set the operating point",
    "fit_site_calibrator": "correct a site's outputs",
    "loss": "replace the training loss",
    "configure_optimizer": "replace the optimiser",
    "training_step": "replace the training step",
}
"""The hooks that at most one method may override, and what each does, for the error message."""


class Composition:
    """The methods of a run, in order. The constructor raises `UqbenchError` if they are incompatible."""

    def __init__(self, choices: Sequence[ConfiguredComponent], default_uncertainty: str = "entropy") -> None:
        """Instantiate the methods. `default_uncertainty` is the headline score if none of them names one."""
        self.name = "+".join(choice.name for choice in choices)
        self.methods: dict[str, Method] = {choice.name: choice.make() for choice in choices}
        self._check_compatibility()
        self.rescorer = find_overriding_method("rescorer", self.methods.values())
        decision_method = find_overriding_method("fit_decision_rule", self.methods.values())
        score_names = [
            method.uncertainty
            for method in self.methods.values()
            if method.uncertainty and method not in (self.rescorer, decision_method)
        ]
        if decision_method and default_uncertainty == "entropy":  # Its score replaces no score that was selected.
            default_uncertainty = decision_method.uncertainty or default_uncertainty
        self.base_uncertainty = score_names[-1] if score_names else default_uncertainty
        rescorer_uncertainty = self.rescorer.uncertainty if self.rescorer else None
        self.uncertainty = rescorer_uncertainty or self.base_uncertainty
        self.reads_features = any(method.reads_features for method in self.methods.values())
        self.uses_site = any(map(self.list_overriding_methods, SITE_PARTS))

    def _check_compatibility(self) -> None:
        for hook_name, effect in _EXCLUSIVE_HOOKS.items():
            names = list(self._find_overriding_methods(hook_name))
            if len(names) > 1:
                raise UqbenchError(f"{names[0]} and {names[1]} both {effect}, so they cannot be combined.")
        calibrator_names = list(self._find_overriding_methods("calibrator"))
        if len(calibrator_names) > 2:
            raise UqbenchError(
                f"uq={self.name!r} has {len(calibrator_names)} calibrators; the maximum is 2, one for each half of "
                "the validation set."
            )
        if len(calibrator_names) == 2 and self.methods[calibrator_names[0]].final:
            first, second = calibrator_names
            remedy = "Run them separately" if self.methods[second].final else f"Write {second}+{first}"
            raise UqbenchError(f"{second} would invalidate the guarantee of {first}. {remedy}.")

    def _find_overriding_methods(self, hook_name: str) -> dict[str, Method]:
        return {name: method for name, method in self.methods.items() if method.has(hook_name)}

    def list_overriding_methods(self, hook_name: str) -> list[Method]:
        """Return the methods that override the part `hook_name`, in order."""
        return list(self._find_overriding_methods(hook_name).values())

    def fit_sampler(self, fold: RunFold) -> Sampler:
        """Fit the sampler and its wrappers to `fold`, and return a function that validates their predictions."""
        sampler_name = next(iter(self._find_overriding_methods("sampler")), "")
        sampler_method = self.methods.get(sampler_name, Method(None))
        fit: Callable[[Any], Sampler] = sampler_method.sampler
        if sampler_method.by_finding:
            fit = functools.partial(fit_sampler_by_finding, fit)
        fit = functools.partial(self._fit_validated_sampler, sampler_name, fit)
        for name, method in self._find_overriding_methods("wrap").items():
            fit = functools.partial(self._fit_validated_sampler, name, functools.partial(method.wrap, inner=fit))
        return functools.partial(_sample_in_chunks, fit(fold), fold.task.classes)

    def _fit_validated_sampler(self, method_name: str, fit: Callable[[RunFold], Sampler], fold: RunFold) -> Sampler:
        """Call `fit` on behalf of `method_name`, and wrap its sampler in a check of each prediction."""
        sampler = fit(dataclasses.replace(fold, method_name=method_name))
        target = fold.traits.target

        def sample(images: Images) -> Any:
            prediction = sampler(images)
            if not isinstance(prediction, target.prediction_class):
                expected = target.prediction_class.__name__
                actual = type(prediction).__name__
                message = f"The sampler of {self.name} must return a {expected}, and returned a {actual}."
                if expected == "Prediction":
                    message += " Use Prediction.from_logits."
                raise UqbenchError(message)
            return target.validate_prediction(prediction, self.name, len(images))

        return sample

    def fit_calibrators(
        self, validation: CalibrationData, traits: Traits, site: SiteOutputs | None = None
    ) -> FittedChain:
        """Fit every method that revises a prediction. A site calibrator is skipped unless `site` is given."""
        chain = CalibrationChain(
            calibrators=self.list_overriding_methods("calibrator"),
            site_calibrator=find_overriding_method("fit_site_calibrator", self.methods.values()),
            decision_rule=find_overriding_method("fit_decision_rule", self.methods.values()),
            rescorer=self.rescorer,
            base_uncertainty=self.base_uncertainty,
            uncertainty=self.uncertainty,
        )
        return chain.fit(validation, traits, site)


def _sample_in_chunks(sampler: Sampler, class_count: int, images: Images) -> Prediction:
    """Call `sampler` on chunks of `images`, and subsample each chunk's draws before the next, to bound the memory."""
    predictions = []
    start_index = 0
    sample_count = _ASSUMED_SAMPLE_COUNT
    while start_index < len(images):
        remaining_count = len(images) - start_index
        chunk_count = math.ceil(remaining_count * sample_count * class_count / _MAX_CHUNK_ELEMENTS)
        chunk_size = math.ceil(remaining_count / chunk_count)
        chunk = images if chunk_size == len(images) else images.take(slice(start_index, start_index + chunk_size))
        predictions.append(sampler(chunk).subsample_draws())
        start_index += chunk_size
        sample_count = predictions[0].drawn
    return predictions[0].concatenate(predictions) if len(predictions) > 1 else predictions[0]
