"""The folds' predictions of an evaluation set, concatenated into one table of cases."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from uqbench.results.fold_artifacts import FoldArtifacts, FoldMetadata, LabelledPrediction
from uqbench.scoring import referral
from uqbench.scoring.base_rows import BaseRows, factorize_groups, get_ranking_folds
from uqbench.targets.base import DecisionRules
from uqbench.task.base_prediction import Promise


@dataclass(frozen=True)
class PooledPredictions:
    """The predictions of all folds, sorted by case id. A case has one row for each fold that predicted it.

    folds: each row's fold index.
    scores: each uncertainty score of the rows, by name.
    sample_count: the largest number of samples that a fold drew for a case.
    seconds: the total sampling time.
    """

    ids: np.ndarray
    groups: np.ndarray
    folds: np.ndarray
    rows: BaseRows
    scores: dict[str, np.ndarray]
    sample_count: int
    seconds: float

    def compute_case_scores(self, score_name: str) -> np.ndarray:
        """Return the uncertainty score `score_name` as one value per row, averaged over any findings."""
        return np.asarray(self.scores[score_name].reshape(len(self.ids), -1).mean(1))

    @property
    def has_repeated_cases(self) -> bool:
        """Whether any case has more than one row."""
        return bool((self.ids[1:] == self.ids[:-1]).any())


def _parse_guarantees(metadata: FoldMetadata) -> list[Promise]:
    """Return a fold's guarantee, or one for each finding. The list is empty if the fold gives none."""
    serialized_guarantees = metadata.get("promises") or [metadata.get("promise") or {}]
    return [Promise(**fields) for fields in serialized_guarantees if fields]


class FoldResults:
    """The results of a run's folds. A fold's referral threshold is fitted on its validation cases, if it has any."""

    def __init__(self, fold_artifacts: Sequence[FoldArtifacts]) -> None:
        self.artifacts = fold_artifacts
        self.target = fold_artifacts[0].target
        self.uncertainty_name = fold_artifacts[0].metadata["uncertainty"]
        validation_predictions = [
            fold.read_prediction("validation").prediction for fold in self.artifacts if fold.has_set("validation")
        ]
        fold_guarantees = [_parse_guarantees(fold.metadata) for fold in self.artifacts]
        self.rules = DecisionRules(
            thresholds=[
                referral.fit_threshold(prediction.score(self.uncertainty_name)) for prediction in validation_predictions
            ],
            guarantees=[guarantees for guarantees in fold_guarantees if guarantees],
            cutoffs=[prediction.cutoff for prediction in validation_predictions],
            operating_point=validation_predictions[0].operating_point if validation_predictions else None,
        )
        self._pooled_by_set_names: dict[tuple[str, ...], PooledPredictions] = {}

    def has_set(self, set_name: str) -> bool:
        """Return whether any fold has predicted the evaluation set `set_name`."""
        return any(fold.has_set(set_name) for fold in self.artifacts)

    def pool_predictions(self, *set_names: str) -> PooledPredictions:
        """Return all folds' predictions of `set_names`, which must be sets of one dataset. Results are cached."""
        if set_names not in self._pooled_by_set_names:
            self._pooled_by_set_names[set_names] = self._concatenate_predictions(set_names)
        return self._pooled_by_set_names[set_names]

    def _concatenate_predictions(self, set_names: Sequence[str]) -> PooledPredictions:
        chunks: list[LabelledPrediction] = []
        chunk_fold_indices = []
        for set_name in set_names:
            for fold_index, fold in enumerate(self.artifacts):
                if fold.has_set(set_name):
                    chunks.append(fold.read_prediction(set_name))
                    chunk_fold_indices.append(np.full(len(chunks[-1].ids), fold_index))
        predictions = [chunk.prediction for chunk in chunks]
        id_order = np.argsort(np.concatenate([chunk.ids for chunk in chunks]), kind="stable")

        def concatenate_by_id(arrays: Sequence[np.ndarray | None]) -> np.ndarray:
            return np.concatenate([np.asarray(array) for array in arrays])[id_order]

        scores = {
            name: concatenate_by_id([prediction.uncertainties[name] for prediction in predictions])
            for name in predictions[0].uncertainties
        }
        fold_indices = concatenate_by_id(chunk_fold_indices)
        groups = concatenate_by_id([chunk.groups for chunk in chunks])
        group_indices = factorize_groups(groups)
        uncertainty = scores[self.uncertainty_name]
        referred_mask = None
        if predictions[0].referred is not None:
            referred_mask = concatenate_by_id([prediction.referred for prediction in predictions])
        elif self.rules.thresholds:
            referred_mask = uncertainty > np.array(self.rules.thresholds)[fold_indices]
        row_arrays = [prediction.to_row_arrays() for prediction in predictions]
        rows = self.target.make_rows(
            **{name: concatenate_by_id([arrays[name] for arrays in row_arrays]) for name in row_arrays[0]},
            labels=concatenate_by_id([chunk.labels for chunk in chunks]),
            uncertainty=uncertainty,
            groups=group_indices,
            referred=referred_mask,
            folds=get_ranking_folds(fold_indices, group_indices),
        )
        return PooledPredictions(
            ids=concatenate_by_id([chunk.ids for chunk in chunks]),
            groups=groups,
            folds=fold_indices,
            rows=rows,
            scores=scores,
            sample_count=max(prediction.drawn for prediction in predictions),
            seconds=sum(chunk.seconds for chunk in chunks),
        )
