"""The prediction of a classification target, and the uncertainty scores computed from its samples."""

import functools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from uqbench.task.base_prediction import BasePrediction, OperatingPoint, Promise
from uqbench.util.errors import UqbenchError

MAX_STORED_VALUES = 4000
"""The maximum of samples times classes that a run stores for a case."""
_CHUNK_ELEMENTS = 1 << 21
_SCORE_PREFIX = "score:"
_STORED_FIELDS = ("log_probabilities", "calibrated", "sets", "drawn", "referred", "cutoff", "features")


def compute_log_softmax(logits: np.ndarray) -> np.ndarray:
    """Return the log-probabilities of `logits`, over the last axis."""
    with np.errstate(invalid="ignore"):
        shifted = logits - functools.reduce(np.maximum, np.moveaxis(logits, -1, 0))[..., None]
    return np.asarray(shifted - np.log(np.einsum("...k->...", np.exp(shifted)))[..., None])


def predict_classes(probabilities: np.ndarray, cutoff: np.ndarray | None = None, positive_index: int = 1) -> np.ndarray:
    """Return the index of the most probable class, the first on a tie.

    With a `cutoff`, return `positive_index` where its probability is at least that, and else the most probable other.
    """
    if cutoff is None:
        return np.asarray(probabilities.argmax(-1), int)
    other_indices = np.delete(probabilities, positive_index, -1).argmax(-1)
    other_indices += other_indices >= positive_index
    positive_mask = probabilities[..., positive_index] >= cutoff
    return np.asarray(np.where(positive_mask, positive_index, other_indices), int)


def compute_least_confidence(probabilities: np.ndarray) -> np.ndarray:
    """Return 1 minus the highest probability. It is computed as the sum of the others, which is precise near 0."""
    return np.asarray(np.sort(probabilities, axis=-1)[..., :-1].sum(-1))


def entropy(probabilities: np.ndarray) -> np.ndarray:
    """Return the entropy in nats, over the last axis."""
    log_probabilities = np.log(probabilities, out=np.zeros_like(probabilities), where=probabilities > 0)
    # The logarithm of a rounded probability near 1 would reorder confident cases.
    saturated_indices = np.nonzero(probabilities > 1 - 1e-6)
    complements = compute_least_confidence(np.atleast_2d(probabilities[saturated_indices[:-1]]))
    log_probabilities[saturated_indices] = np.log1p(-complements)
    return np.asarray(0.0 - np.einsum("...k,...k->...", probabilities, log_probabilities))


MEAN_PROBABILITY_SCORES = {"entropy": entropy, "least_confidence": compute_least_confidence}
"""The uncertainty scores that are functions of the mean probabilities alone."""


def _to_probabilities(log_probabilities: np.ndarray) -> np.ndarray:
    """Return float64 probabilities, renormalised over the last axis."""
    probabilities = np.exp(log_probabilities, dtype=float)
    return np.asarray(probabilities / np.einsum("...k->...", probabilities)[..., None])


def _compute_sample_scores(samples: np.ndarray) -> dict[str, np.ndarray]:
    """Return the uncertainty scores that need two or more `samples`, which are `[samples, cases, ..., classes]`."""
    sample_count = len(samples)
    mean = samples.mean(0)
    variance = samples.var(0)
    total_entropy = entropy(mean)
    expected_entropy = entropy(samples).mean(0)
    leave_one_out_entropy = entropy(np.maximum(sample_count * mean - samples, 0) / (sample_count - 1)).mean(0)
    jackknife_entropy = sample_count * total_entropy - (sample_count - 1) * leave_one_out_entropy
    return {
        "expected_entropy": expected_entropy,
        "mutual_information": np.maximum(total_entropy - expected_entropy, 0),
        "jackknife_mutual_information": jackknife_entropy - expected_entropy,
        "variance": variance.mean(-1),
        "deviation": np.sqrt(variance).mean(-1),
    }


def to_numpy(values: Any) -> np.ndarray:
    """Return `values`, which may be a tensor on any device, as a NumPy array."""
    return np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)


@dataclass(frozen=True)
class Prediction(BasePrediction):
    """A method's class probabilities and uncertainty scores for some cases. Tensors are accepted wherever arrays are.

    log_probabilities: `[samples, cases, classes]`.
    scores: method-specific uncertainty scores by name, each `[cases]`. Higher means less certain.
    calibrated: probabilities `[cases, classes]` that replace the mean of the samples.
    sets: a mask `[cases, classes]` of the classes in each case's prediction set.
    figures: numbers that a calibrator adds to the record, such as a fitted parameter.
    notes: sentences that a calibrator adds to the record.
    drawn: the number of samples drawn, if `log_probabilities` holds only a subset.
    referred: a mask `[cases]` of the cases to refer, which replaces the default referral threshold.
    promise: the guarantee of `referred` or `sets`.
    cutoff: the probability from which the positive class is predicted. Below it, the most probable other class is.
    promises: with several findings, the guarantee of each.
    features: the body's output `[cases, features]`, which uqbench adds for a method that declares `reads_features`.
    operating_point: the positive class of `cutoff`, by default the second, and what the cutoff was fitted for.

    With several findings, every other array has an axis of findings after that of cases, and two classes. A calibrator
    receives one finding at a time.
    """

    log_probabilities: np.ndarray
    scores: Mapping[str, np.ndarray] = field(default_factory=dict)
    calibrated: np.ndarray | None = None
    sets: np.ndarray | None = None
    figures: Mapping[str, float] = field(default_factory=dict)
    notes: Sequence[str] = ()
    drawn: int = 0
    referred: np.ndarray | None = None
    promise: Promise | None = None
    cutoff: np.ndarray | None = None
    promises: Sequence[Promise] = ()
    features: np.ndarray | None = None
    operating_point: OperatingPoint | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "log_probabilities", to_numpy(self.log_probabilities).astype(np.float32, copy=False))
        scores = {name: to_numpy(score).astype(float) for name, score in self.scores.items()}
        for finding_count in self.log_probabilities.shape[2:-1]:
            for name, score in scores.items():
                if score.ndim == 1:  # A score of the whole case applies to each finding.
                    scores[name] = score[:, None].repeat(finding_count, 1)
        object.__setattr__(self, "scores", scores)
        object.__setattr__(self, "drawn", max(int(self.drawn), len(self.log_probabilities)))
        for name, dtype in (("calibrated", float), ("sets", bool), ("referred", bool), ("cutoff", float)):
            if (values := getattr(self, name)) is not None:
                object.__setattr__(self, name, to_numpy(values).astype(dtype, copy=False))

    @classmethod
    def from_logits(cls, logits: Any, **scores: Any) -> "Prediction":
        """Create a prediction from `logits`: `[samples, cases, classes]`, or `[cases, classes]` for one sample.

        scores: the uncertainty scores `[cases]`, by name.
        """
        logits = to_numpy(logits).astype(float)
        return cls(compute_log_softmax(logits[None] if logits.ndim == 2 else logits), scores)

    @classmethod
    def pooled(cls, parts: Sequence["Prediction"]) -> "Prediction":
        """Return one prediction with the samples of all `parts`, which are predictions of the same cases.

        Their `scores` and `calibrated` probabilities are averaged, and each prediction set is the union of theirs.
        """
        if len({(*sorted(part.scores), part.sets is None) for part in parts}) > 1:
            raise UqbenchError("Predictions can be pooled only if all have the same scores, and all or none have sets.")
        first = parts[0]
        sample_counts = [part.drawn for part in parts]
        calibrated = None
        if any(part.calibrated is not None for part in parts):
            calibrated = np.average([part.probabilities for part in parts], axis=0, weights=sample_counts)
        common_names = [name for name in first.figures if all(name in part.figures for part in parts)]
        return cls(
            log_probabilities=np.concatenate([part.log_probabilities for part in parts]),
            scores={name: np.mean([part.scores[name] for part in parts], axis=0) for name in first.scores},
            calibrated=calibrated,
            sets=None if first.sets is None else np.any([np.asarray(part.sets) for part in parts], axis=0),
            figures={name: float(np.mean([part.figures[name] for part in parts])) for name in common_names},
            notes=list(dict.fromkeys(note for part in parts for note in part.notes)),
            drawn=sum(sample_counts),
            referred=None if first.referred is None else np.any([np.asarray(part.referred) for part in parts], axis=0),
            cutoff=None if first.cutoff is None else np.mean([np.asarray(part.cutoff) for part in parts], axis=0),
            operating_point=first.operating_point,
        )

    @classmethod
    def of_findings(cls, parts: Mapping[str, "Prediction"]) -> "Prediction":
        """Create a prediction of several findings from `parts`, which has each finding's prediction by its name."""
        predictions = list(parts.values())

        def stack_field(name: str, axis: int = 1) -> np.ndarray | None:
            arrays = [getattr(part, name) for part in predictions]
            return None if any(array is None for array in arrays) else np.stack(arrays, axis)

        is_calibrated = any(part.calibrated is not None for part in predictions)
        return cls(
            log_probabilities=np.stack(np.broadcast_arrays(*(part.log_probabilities for part in predictions)), 2),
            scores={name: np.stack([part.scores[name] for part in predictions], 1) for name in predictions[0].scores},
            calibrated=stack_field("probabilities") if is_calibrated else None,
            sets=stack_field("sets"),
            figures={
                f"{name} ({finding})": value for finding, part in parts.items() for name, value in part.figures.items()
            },
            notes=_merge_finding_notes(parts),
            drawn=max(part.drawn for part in predictions),
            referred=stack_field("referred"),
            cutoff=stack_field("cutoff", 0),
            promises=[part.promise for part in predictions if part.promise],
            operating_point=predictions[0].operating_point,
        )

    @property
    def findings(self) -> int:
        """The number of findings, or 0 if the cases have one label."""
        return int(self.log_probabilities.shape[2]) if self.log_probabilities.ndim == 4 else 0

    def finding(self, number: int) -> "Prediction":
        """Return the prediction of the finding with the index `number`."""
        cutoff = None if self.cutoff is None else self.cutoff[number]
        selected = self.replace(features=None).take((slice(None), number))
        return selected.replace(cutoff=cutoff, promises=(), features=self.features)

    def take(self, places: Any) -> "Prediction":
        """Return the prediction of the cases at the indices `places`."""
        return self.replace(
            log_probabilities=self.log_probabilities[:, *np.index_exp[places]],
            scores={name: score[places] for name, score in self.scores.items()},
            calibrated=None if self.calibrated is None else self.calibrated[places],
            sets=None if self.sets is None else self.sets[places],
            referred=None if self.referred is None else self.referred[places],
            features=None if self.features is None else self.features[places],
        )

    def with_scores(self, **scores: Any) -> "Prediction":
        """Return a copy with additional uncertainty `scores`, each `[cases]`."""
        return self.replace(scores={**self.scores, **scores})

    def revised(self, **changes: Any) -> "Prediction":
        """Return a copy with `changes` to its fields. `figures` and `notes` are added to the existing ones."""
        changes["figures"] = {**self.figures, **changes.get("figures", {})}
        changes["notes"] = [*self.notes, *changes.get("notes", ())]
        return self.replace(**changes)

    @property
    def n_cases(self) -> int:
        """The number of cases."""
        return int(self.log_probabilities.shape[1])

    @property
    def samples(self) -> np.ndarray:
        """Each sample's probabilities, `[samples, cases, classes]`."""
        return _to_probabilities(self.log_probabilities)

    def _iter_sample_chunks(self) -> Iterator[np.ndarray]:
        """Yield `samples` in chunks of cases, to limit memory."""
        chunk_count = max(1, min(self.n_cases, self.log_probabilities.size // _CHUNK_ELEMENTS))
        return map(_to_probabilities, np.array_split(self.log_probabilities, chunk_count, axis=1))

    @functools.cached_property
    def probabilities(self) -> np.ndarray:
        """`[cases, classes]`: `calibrated` if it is set, or else the mean of `samples`."""
        if self.calibrated is not None:
            return self.calibrated
        return np.concatenate([chunk.mean(0) for chunk in self._iter_sample_chunks()])

    @property
    def cutoff_class(self) -> int:
        """The index of the class whose probability is compared with `cutoff`."""
        return (self.operating_point or OperatingPoint()).positive

    @property
    def predicted(self) -> np.ndarray:
        """Each case's predicted class index."""
        return predict_classes(self.probabilities, self.cutoff, self.cutoff_class)

    @functools.cached_property
    def uncertainties(self) -> dict[str, np.ndarray]:
        """Every uncertainty score, by name. Scores of the samples' spread need two samples, and ignore calibration."""
        scores = {name: compute_score(self.probabilities) for name, compute_score in MEAN_PROBABILITY_SCORES.items()}
        if len(self.log_probabilities) > 1:
            chunks = list(map(_compute_sample_scores, self._iter_sample_chunks()))
            scores |= {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}
        return scores | dict(self.scores)

    def checked(self, method: str, cases: int, *outcomes: int) -> "Prediction":
        """Raise `UqbenchError` if a shape or a value is invalid, and otherwise return the prediction.

        `method` is the name in messages, `cases` the expected number of cases, and `outcomes` the expected shape of one
        case's probabilities.
        """
        self._validate_shapes(method, cases, outcomes)
        self._validate_values(method)
        return self

    def _validate_shapes(self, method_name: str, case_count: int, outcome_shape: tuple[int, ...]) -> None:
        shape = (case_count, *outcome_shape)
        findings_text = f"{outcome_shape[0]} findings, " if len(outcome_shape) > 1 else ""
        shape_text = f"{case_count} cases, {findings_text}{outcome_shape[-1]} classes"
        if self.log_probabilities.shape[1:] != shape or not len(self.log_probabilities):
            raise UqbenchError(
                f"{method_name}: log_probabilities has shape {self.log_probabilities.shape}; "
                f"expected [samples, {shape_text}]."
            )
        per_case_arrays = {f"scores[{name!r}]": score for name, score in self.scores.items()}
        if self.referred is not None:
            per_case_arrays["referred"] = self.referred
        for name, array in per_case_arrays.items():
            if array.shape != shape[:-1]:
                raise UqbenchError(f"{method_name}: {name} has shape {array.shape}; expected {shape[:-1]}.")
        for name, per_class_array in (("calibrated", self.calibrated), ("sets", self.sets)):
            if per_class_array is not None and per_class_array.shape != shape:
                raise UqbenchError(f"{method_name}: {name} has shape {per_class_array.shape}; expected [{shape_text}].")

    def _validate_values(self, method_name: str) -> None:
        probability_sums = [np.einsum("...k->...", np.exp(self.log_probabilities))]
        if self.calibrated is not None:
            probability_sums.append(self.calibrated.sum(-1))
        if not all(np.isfinite(array).all() for array in (*probability_sums, *self.scores.values())):
            raise UqbenchError(f"{method_name}: the probabilities or scores are not finite, so the run is not scored.")
        if any(np.abs(sums - 1).max() > 1e-3 for sums in probability_sums):
            raise UqbenchError(f"{method_name}: the probabilities do not sum to 1. Use Prediction.from_logits.")
        sample_count = len(self.log_probabilities)
        if sample_count > 1 and (self.log_probabilities == self.log_probabilities[0]).all():
            raise UqbenchError(
                f"All {sample_count} samples of {method_name} are equal. Check that it samples, and that no rate is 0."
            )

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays that a run directory stores."""
        fields = {name: getattr(self, name) for name in _STORED_FIELDS}
        arrays = {name: np.asarray(value) for name, value in fields.items() if value is not None}
        if self.operating_point:
            arrays["operating_point"] = np.array(json.dumps(asdict(self.operating_point)))
        return arrays | {_SCORE_PREFIX + name: score for name, score in self.scores.items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> "Prediction":
        """Return the prediction whose `to_arrays` returned `arrays`."""
        fields = {name: array for name, array in arrays.items() if not name.startswith(_SCORE_PREFIX)}
        scores = {name.removeprefix(_SCORE_PREFIX): array for name, array in arrays.items() if name not in fields}
        if "operating_point" in fields:
            fields["operating_point"] = OperatingPoint(**json.loads(str(fields["operating_point"])))
        return cls(scores=scores, **fields)

    def to_row_arrays(self) -> dict[str, np.ndarray]:
        """Return the fields of `Rows` that the prediction determines."""
        arrays = {"probabilities": self.probabilities}
        if self.sets is not None:
            arrays["sets"] = self.sets
        if self.cutoff is not None:
            arrays["called"] = self.predicted
            if not self.findings:
                arrays["cutoffs"] = np.full(self.probabilities.shape, np.nan)
                arrays["cutoffs"][:, self.cutoff_class] = self.cutoff
        return arrays

    def to_probe_arrays(self) -> dict[str, np.ndarray | None]:
        """Return the arrays that are compared to detect an edit of a plugin, by their names in a message."""
        return {
            "probabilities": self.probabilities,
            "log-probabilities": np.log(np.maximum(self.probabilities, 1e-300)),
            "prediction sets": self.sets,
        }

    def to_comparable_arrays(self) -> dict[str, np.ndarray]:
        """Return the samples and scores that a plugin's conformance checks expect to repeat, up to rounding."""
        return {"samples": self.samples} | {_SCORE_PREFIX + name: score for name, score in self.scores.items()}

    @classmethod
    def concatenate(cls, parts: Sequence["Prediction"]) -> "Prediction":
        """Return one prediction of the cases of all `parts`, in order."""
        first = parts[0]
        return first.replace(
            log_probabilities=np.concatenate([part.log_probabilities for part in parts], axis=1),
            scores={name: np.concatenate([part.scores[name] for part in parts]) for name in first.scores},
            calibrated=None if first.calibrated is None else np.concatenate([part.probabilities for part in parts]),
            sets=None if first.sets is None else np.concatenate([np.asarray(part.sets) for part in parts]),
            referred=None if first.referred is None else np.concatenate([np.asarray(part.referred) for part in parts]),
            features=None if first.features is None else np.concatenate([np.asarray(part.features) for part in parts]),
        )

    def subsample_draws(self) -> "Prediction":
        """Return a prediction with the same mean and scores, and no more samples than a run stores."""
        sample_count, _, *outcome_shape = self.log_probabilities.shape
        max_sample_count = max(2, MAX_STORED_VALUES // math.prod(outcome_shape))
        if sample_count <= max_sample_count:
            return self
        spread_scores = {
            name: score for name, score in self.uncertainties.items() if name not in MEAN_PROBABILITY_SCORES
        }
        sample_indices = np.linspace(0, sample_count - 1, max_sample_count).round().astype(int)
        return self.replace(
            log_probabilities=self.log_probabilities[sample_indices],
            scores=spread_scores | dict(self.scores),
            calibrated=self.probabilities,
        )

    def drop_samples(self) -> "Prediction":
        """Return a prediction with the same mean and scores, and that mean as its only sample."""
        log_mean = np.log(np.maximum(self.probabilities, 1e-300))[None]
        return self.replace(log_probabilities=log_mean, scores=self.uncertainties, calibrated=self.probabilities)


def _merge_finding_notes(parts: Mapping[str, Prediction]) -> list[str]:
    """Return each distinct note of `parts`, prefixed by the names of the findings that have it."""
    notes = dict.fromkeys(note for part in parts.values() for note in part.notes)
    return [f"{', '.join(name for name, part in parts.items() if note in part.notes)}: {note}" for note in notes]
