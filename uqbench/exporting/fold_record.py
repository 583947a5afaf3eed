"""Scores one fold of a run by itself, since the run's record pools or averages its folds."""

from types import SimpleNamespace
from typing import Any

import msgspec

from uqbench.pipeline import set_scores
from uqbench.results import record
from uqbench.results.pooling import FoldResults
from uqbench.results.stored_run import StoredRun

_RUN_FIELDS = (
    *("protocol", "code", "model", "uq", "transforms", "seed", "settings", "changed", "data", "split", "scored_on"),
    *("uncertainty", "notes", "flags", "cost", "diagnostics", "provenance", "samples"),
)
"""The fields of a record that describe the run, and not its scores."""


def build_fold_record(run: StoredRun, fold_index: int) -> record.Record:
    """Return the record that `run` would have with only that fold, from its stored predictions."""
    run_record = run.record
    if len(run_record.folds) == 1:
        return run_record
    results = FoldResults([run.read_fold_artifacts(fold_index)])
    pooled = results.pool_predictions(run_record.scored_on)
    fields = {name: getattr(run_record, name) for name in _RUN_FIELDS}
    fields["split"] = msgspec.structs.replace(run_record.split, folds=1)
    fold_record = record.build_record(results.target, pooled.rows, pooled.scores, pooled.folds, results.rules, **fields)
    evaluation_sets: list[Any] = [
        SimpleNamespace(
            name=name,
            kind=scores.kind,
            fingerprint=scores.fingerprint,
            notes=scores.notes,
            shift=scores.shift and (SimpleNamespace(name=scores.shift), scores.strength),
        )
        for name, scores in run_record.sets.items()
        if not scores.members and results.has_set(name)
    ]
    return record.add_set_scores(fold_record, set_scores.score_sets(results, evaluation_sets, {}))
