"""View a stored run on another evaluation set, so that reports, plots and comparisons treat it as the test set."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from uqbench.data.store import PreparedDataset
from uqbench.results import guarantees, set_parts
from uqbench.results.case_table import TableCases
from uqbench.results.pooling import FoldResults, PooledPredictions
from uqbench.results.record import FindingSummary, GuaranteeOutcome, Record
from uqbench.results.split_names import list_held_out_names
from uqbench.results.stored_run import ScoredCases, StoredRun
from uqbench.results.text import SET_KIND_LABELS
from uqbench.scoring import bootstrap, scorecard
from uqbench.scoring.base_rows import BaseRows
from uqbench.scoring.rows import Rows
from uqbench.targets.classification import score_referral
from uqbench.util.errors import UqbenchError

_LABELLED_SET_KINDS = ("external", "shift")


@dataclass(frozen=True, kw_only=True)
class SetRun(StoredRun):
    """The run `source` on the labelled set `set_name`. `select_set` creates it."""

    source: StoredRun

    @property
    def is_held_out(self) -> bool:
        """Whether the set's images are in the run's own dataset."""
        held_out_names = set(list_held_out_names(self.record.split.name))
        scores = self.record.sets[self.set_name]
        return scores.kind == "external" and held_out_names.issuperset(scores.members or [self.set_name])

    def load_dataset(self, root: str | Path | None) -> PreparedDataset:
        """Load the run's dataset. Raise `UqbenchError` if the images of the set are not in it."""
        if not self.is_held_out:
            raise UqbenchError(f"The images of {self.set_name} are not in the run's dataset: it is not a held-out set.")
        return self.source.load_dataset(root)


def validate_set_name(run: StoredRun, set_name: str) -> None:
    """Raise `UqbenchError`, with the valid names, unless `run` has the evaluation set `set_name`."""
    if set_name != "test" and set_name not in run.record.sets:
        names = ", ".join(["test", *run.record.sets])
        raise UqbenchError(f"Unknown evaluation set {set_name!r} of {run.directory}. Choose from: {names}.")


def has_labelled_cases(record: Record, set_name: str) -> bool:
    """Return whether the set `set_name` of `record` is the test set, an external set or a shifted set."""
    return set_name == "test" or record.sets[set_name].kind in _LABELLED_SET_KINDS


def select_set(run: StoredRun, set_name: str) -> StoredRun:
    """Return `run` with the cases and scores of the labelled set `set_name` instead of those of its test set."""
    validate_set_name(run, set_name)
    if set_name == "test":
        return run
    if not has_labelled_cases(run.record, set_name):
        label = SET_KIND_LABELS[run.record.sets[set_name].kind]
        names = ", ".join(name for name in ("test", *run.record.sets) if has_labelled_cases(run.record, name))
        raise UqbenchError(
            f"{set_name} is a set of type {label}, and has no labelled cases of its own. Use it with `leaderboard`, "
            f"`compare` or a report on several runs, or choose from: {names}."
        )
    cases, scores = _concatenate_parts(_read_set(run, set_name))
    record = _make_set_record(run.record, set_name, cases.list_parts())
    cached_values: dict[str, Any] = {name: vars(run)[name] for name in ("plan", "has_networks") if name in vars(run)}
    cached_values["test_cases"] = cases
    if isinstance(cases.rows, Rows):
        cached_values["cases"] = TableCases(
            ids=cases.ids,
            classes=list(record.target.classes),
            rows=cases.rows,
            has_patient_column=True,
            column_by_role={},
            scored_on=set_name,
            uncertainty_source=record.uncertainty,
            folds=cases.folds,
            scores=scores,
            meta={},
            patients=[],
        )
    view = SetRun(run.directory, record, set_name, source=run)
    vars(view).update(cached_values)
    return view


def complete_set_scores(run: StoredRun) -> StoredRun:
    """Return `run` with the scores that a report shows, and that its record does not store for its set.

    A shifted set stores only the main metrics, and no set stores the outcome of the referral rule.
    """
    if not isinstance(run, SetRun):
        return run
    record = run.record
    parts = run.test_cases.list_parts()
    fields: dict[str, Any] = {}
    if record.sets[run.set_name].kind == "shift":
        metric_names = list(scorecard.get_metric_specs())
        estimates = set_parts.estimate_part_means(parts, metric_names, bootstrap.QUICK_REPLICATE_COUNT)
        macro_estimates = bootstrap.compute_macro_estimates(list(estimates.values()))
        fields = record.target.summarise_set(parts[0], estimates)
        fields["metrics"] = scorecard.serialize_estimates(macro_estimates) | record.metrics
    rows = run.test_cases.rows
    if isinstance(rows, Rows):
        by_finding = fields.get("by_finding", record.by_finding)
        # The rows of one case are in one group, so the bootstrap resamples them together.
        if rows.referred is not None:
            fields["referral"] = {"validation threshold": score_referral(rows, bootstrap.QUICK_REPLICATE_COUNT)}
        fields["findings"] = {
            name: _summarise_finding(summary, name, rows, len(parts), by_finding[name])
            for name, summary in record.findings.items()
        }
    view = SetRun(run.directory, replace(record, **fields), run.set_name, source=run.source)
    vars(view).update({name: value for name, value in vars(run).items() if name != "record"})
    return view


def add_class_scores(run: StoredRun) -> Record:
    """Return the record of `run`, with the per-class scores of external sets that an earlier version did not store."""
    sets = dict(run.record.sets)
    for name, scores in sets.items():
        if scores.kind == "external" and not scores.by_class and run.has_networks:
            with contextlib.suppress(UqbenchError):  # Without the predictions, the site's answer says what is missing.
                (pooled,) = _read_set(run, name)
                parts = set_parts.split_into_parts(pooled)
                sets[name] = replace(scores, **set_parts.summarise_classes(run.record.target, parts))
    return replace(run.record, sets=sets)


def _read_set(run: StoredRun, set_name: str) -> list[PooledPredictions]:
    """Return the predictions of the set `set_name`, or of each shift if it is the mean over shifts."""
    scores = run.record.sets[set_name]
    member_names = scores.members or [set_name]
    fold_results = FoldResults([run.read_fold_artifacts(index) for index in range(len(run.record.folds))])
    for name in member_names:
        if not fold_results.has_set(name):
            raise UqbenchError(
                f"{run.directory} has no predictions of {name}. Repeat the command that scored that set."
            )
    if scores.kind == "shift":
        return [fold_results.pool_predictions(name) for name in member_names]
    return [fold_results.pool_predictions(*member_names)]


def _concatenate_parts(pooled_sets: Sequence[PooledPredictions]) -> tuple[ScoredCases, dict[str, np.ndarray]]:
    """Return the parts of all `pooled_sets`, one after another, and each uncertainty score of their rows."""
    parts = [rows for pooled in pooled_sets for rows in set_parts.split_into_parts(pooled)]
    selections = [(pooled, mask) for pooled in pooled_sets for mask in set_parts.list_part_masks(pooled)]
    ids = np.concatenate([pooled.ids[mask] for pooled, mask in selections]).tolist()
    fold_indices = np.concatenate([pooled.folds[mask] for pooled, mask in selections])
    scores = {
        name: np.concatenate([pooled.scores[name][mask] for pooled, mask in selections])
        for name in pooled_sets[0].scores
    }
    if len(parts) == 1:
        return ScoredCases(ids, parts[0], fold_indices, {}, {}), scores
    arrays = {
        name: np.concatenate([getattr(rows, name) for rows in parts])
        for name in ("groups", *parts[0].row_fields)
        if getattr(parts[0], name) is not None
    }
    # Scores are ranked within a part, and within any folds that the part has.
    part_indices = np.arange(len(parts)).repeat(len(parts[0].labels))
    arrays["folds"] = part_indices * (fold_indices.max() + 1) + arrays.get("folds", 0)
    return ScoredCases(ids, parts[0].replace(**arrays), fold_indices, {}, {}, parts), scores


def _make_set_record(record: Record, set_name: str, parts: Sequence[BaseRows]) -> Record:
    """Return `record` with the scores of the set `set_name`, and without those that describe only the test set."""
    scores = record.sets[set_name]
    class_fields = set_parts.summarise_classes(record.target, parts)
    guarantee = None
    if record.promise and (outcome := guarantees.get_outcome(record, set_name)):
        guarantee = replace(record.promise, test=msgspec.convert(outcome, GuaranteeOutcome))
    data = record.data
    if scores.kind == "external":  # The record does not say what another site's cases are grouped by.
        data = replace(data, unit="group", n_ungrouped=0)
    return replace(
        record,
        data=data,
        scored_on=set_name,
        n_cases=scores.n_cases,
        n_groups=scores.n_groups,
        notes=scores.notes if scores.kind == "external" else record.notes,
        metrics=scores.metrics,
        replicates=scores.replicates,
        ece_floor=scores.ece_floor,
        by_finding=scores.by_finding,
        confusion=class_fields.get("confusion", []),
        by_class=class_fields.get("by_class", {}),
        promise=guarantee,
        sets={set_name: scores},
        referral={},
        uncertainty_auc_by_score={},
        decision_curve={},
        subgroups={},
        summary={},
        shift=[],
        by_group=None,
        ambiguous=None,
        disagreement=None,
        ood=None,
    )


def _summarise_finding(
    summary: FindingSummary, name: str, rows: Rows, part_count: int, metrics: dict[str, Any]
) -> FindingSummary:
    """Return the finding's `summary` with the counts and referral of `rows`, and with its rules unchanged."""
    finding_rows = rows.finding(name)
    is_scored = name in rows.scored_findings()
    has_referral = is_scored and finding_rows.referred is not None
    return replace(
        summary,
        n_cases=len(finding_rows.labels) // part_count,
        n_positive=int(finding_rows.labels.sum()) // part_count,
        left_out=None if is_scored else metrics["auroc"]["reason"],
        ece_floor=None,
        referral=score_referral(finding_rows, bootstrap.QUICK_REPLICATE_COUNT) if has_referral else {},
    )
