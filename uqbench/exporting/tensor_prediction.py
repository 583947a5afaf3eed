"""A `Prediction` of tensors, which the fitted methods receive while they are traced."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uqbench.nn.array_functions import TensorFunctions
from uqbench.task.prediction import MEAN_PROBABILITY_SCORES, Prediction

_FUNCTIONS = TensorFunctions()
_SATURATION = 1 - 1e-6


def _compute_entropy(probabilities: Tensor) -> Tensor:
    """Return the entropy over the last axis. For a probability near 1, log1p is replaced by its series."""
    saturated_mask = probabilities > _FUNCTIONS.asarray(_SATURATION)
    complements = (probabilities * ~saturated_mask).sum(-1, keepdim=True)
    saturated_terms = probabilities * (complements + complements * complements / 2)
    return torch.where(saturated_mask, saturated_terms, _FUNCTIONS.entr(probabilities)).sum(-1)


def _compute_least_confidence(probabilities: Tensor) -> Tensor:
    other_mask = torch.arange(probabilities.shape[-1]) != probabilities.argmax(-1, keepdim=True)
    return (probabilities * other_mask).sum(-1)


def _compute_sample_scores(samples: Tensor) -> dict[str, Tensor]:
    sample_count = len(samples)
    mean = samples.mean(0)
    variance = ((samples - mean) * (samples - mean)).mean(0)
    total_entropy = _compute_entropy(mean)
    expected_entropy = _compute_entropy(samples).mean(0)
    leave_one_out_means = _FUNCTIONS.maximum(sample_count * mean - samples, 0) / (sample_count - 1)
    jackknife_entropy = sample_count * total_entropy - (sample_count - 1) * _compute_entropy(leave_one_out_means).mean(
        0
    )
    return {
        "expected_entropy": expected_entropy,
        "mutual_information": _FUNCTIONS.maximum(total_entropy - expected_entropy, 0),
        "jackknife_mutual_information": jackknife_entropy - expected_entropy,
        "variance": variance.mean(-1),
        "deviation": variance.sqrt().mean(-1),
    }


class TensorPrediction(Prediction):
    """A prediction whose arrays are float64 or boolean tensors, except for `cutoff`, which is a constant."""

    log_probabilities: Any
    scores: Mapping[str, Any]
    calibrated: Any
    sets: Any
    referred: Any

    def __post_init__(self) -> None:
        scores = {name: score.double() for name, score in self.scores.items()}
        for finding_count in self.log_probabilities.shape[2:-1]:
            for name, score in scores.items():
                if score.ndim == 1:  # A score of the whole case applies to each finding.
                    scores[name] = score[:, None].expand(-1, finding_count)
        object.__setattr__(self, "scores", scores)
        object.__setattr__(self, "drawn", len(self.log_probabilities))

    @classmethod
    def from_logits(cls, logits: Tensor, **scores: Tensor) -> "TensorPrediction":
        return cls((logits[None] if logits.ndim == 2 else logits).double().log_softmax(-1), scores)  # type: ignore[arg-type]

    @classmethod
    def from_probabilities(cls, probabilities: Tensor, scores: Mapping[str, Any], features: Any) -> "TensorPrediction":
        """Return a prediction of one sample, which has exactly `probabilities`."""
        log_probabilities: Any = _FUNCTIONS.maximum(probabilities, 1e-300).log()[None]
        return cls(log_probabilities, scores, features=features).replace(calibrated=probabilities)

    @classmethod
    def pooled(cls, parts: Sequence[Any]) -> "TensorPrediction":
        """Pool the predictions of samplers. A calibrator's fields are not pooled."""
        log_probabilities: Any = torch.cat([part.log_probabilities for part in parts])
        scores: Any = {name: torch.stack([part.scores[name] for part in parts]).mean(0) for name in parts[0].scores}
        return cls(log_probabilities, scores)

    @classmethod
    def of_findings(cls, parts: Mapping[str, Any]) -> "TensorPrediction":
        predictions = list(parts.values())
        first = predictions[0]

        def stack_field(name: str) -> Any:
            tensors = [getattr(part, name) for part in predictions]
            return None if any(tensor is None for tensor in tensors) else torch.stack(tensors, 1)

        log_probabilities: Any = torch.stack(
            torch.broadcast_tensors(*(part.log_probabilities for part in predictions)), 2
        )
        scores: Any = {name: torch.stack([part.scores[name] for part in predictions], 1) for name in first.scores}
        is_calibrated = any(part.calibrated is not None for part in predictions)
        return cls(
            log_probabilities,
            scores,
            calibrated=stack_field("probabilities") if is_calibrated else None,
            sets=stack_field("sets"),
            referred=stack_field("referred"),
            cutoff=None if first.cutoff is None else np.array([part.cutoff for part in predictions], float),
            operating_point=first.operating_point,
        )

    @property
    def samples(self) -> Any:
        return self.log_probabilities.exp()

    @functools.cached_property
    def probabilities(self) -> Any:
        return self.samples.mean(0) if self.calibrated is None else self.calibrated

    @property
    def predicted(self) -> Any:
        probabilities = self.probabilities
        if self.cutoff is None:
            return probabilities.argmax(-1)
        positive_index = self.cutoff_class
        other_indices = (
            probabilities - 2 * _FUNCTIONS.asarray(np.eye(probabilities.shape[-1])[positive_index])
        ).argmax(-1)
        below_mask = _FUNCTIONS.greater(-probabilities[..., positive_index], -np.asarray(self.cutoff))
        return torch.where(below_mask, other_indices, positive_index)

    @functools.cached_property
    def uncertainties(self) -> dict[str, Any]:
        scores = {
            "entropy": _compute_entropy(self.probabilities),
            "least_confidence": _compute_least_confidence(self.probabilities),
        }
        if len(self.log_probabilities) > 1:
            scores |= _compute_sample_scores(self.samples)
        return scores | dict(self.scores)

    def subsample_draws(self) -> "TensorPrediction":
        return self

    def split_findings(self, finding_count: int) -> "TensorPrediction":
        """Convert a softmax over all logits to one for each of `finding_count` findings, if there are any."""
        if self.findings or not finding_count:
            return self
        return self.replace(log_probabilities=self.log_probabilities.unflatten(2, (finding_count, 2)).log_softmax(-1))

    def clear_decisions(self) -> "TensorPrediction":
        """Return what the next chain of a derived run receives, as `site_fit.clear_decisions` does."""
        scores = {name: score for name, score in self.uncertainties.items() if name not in MEAN_PROBABILITY_SCORES}
        return self.from_probabilities(self.probabilities, scores, self.features)
