"""`uqbench compare`: paired significance tests between runs."""

import itertools
from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from uqbench.leaderboards import ranking
from uqbench.results import set_parts, set_run
from uqbench.results.record import to_builtins
from uqbench.results.stored_run import RunLike, StoredRun
from uqbench.results.text import format_entry_name
from uqbench.scoring import bootstrap, scorecard
from uqbench.scoring.best import Standing, compare_with_best
from uqbench.scoring.differences import Scores, compare_pairs
from uqbench.scoring.json_types import MetricEstimate
from uqbench.util.errors import UqbenchError

type EntryRuns = Sequence[StoredRun]
"""The runs of one leaderboard entry, one for each seed."""


class PairComparison(TypedDict):
    """The test of one pair of entries. `difference` is first minus second; a p-value is None if it is undefined."""

    first: str
    second: str
    first_runs: list[str]
    second_runs: list[str]
    difference: MetricEstimate
    p: float | None
    p_holm: float | None


class EntrySummary(TypedDict):
    """An entry's name, the names of its run directories, and the fields of its `Standing`."""

    name: str
    runs: list[str]
    tied: bool | None
    seeds_needed: int | None


class RunComparison(TypedDict):
    """The return value of `compare`. `better` says which values of `metric` are better, and `on` names the set."""

    metric: str
    on: str
    better: str
    pairs: list[PairComparison]
    entries: list[EntrySummary]


def compare(runs: Sequence[RunLike], *, metric: str | None = None, on: str = "test") -> RunComparison:
    """Test the difference between each pair of entries, with Holm's correction over all pairs.

    runs: two or more results or run directories, scored on the same cases. The seeds of an entry are pooled, as on a
        leaderboard. If all runs belong to one entry, the runs themselves are compared.
    metric: the name of the metric to compare: by default AUGRC, or OOD AUROC on an out-of-distribution set.
    on: the name of the evaluation set. Where every fold predicts it, a run's metric is the mean over its folds, and
        each case is resampled once.

    Returns a dict. Each of its `pairs` has the `difference` with its interval, `p` and `p_holm`. Each of its `entries`
    has `tied` and `seeds_needed`, as on a leaderboard of these runs.
    """
    if metric is not None:
        ranking.get_metric_spec(metric)  # Raises for an unknown metric, before any run is read.
    stored_runs = [_open_run(run, on) for run in runs]
    if len(stored_runs) < 2:
        raise UqbenchError(f"compare needs two or more run directories; got {len(stored_runs)}.")
    first_run, *other_runs = stored_runs
    metric = metric or ranking.get_default_metric(first_run.record, on)
    direction = ranking.get_better_direction(metric)
    for run in other_runs:
        if _identify_cases(run) != _identify_cases(first_run):
            raise UqbenchError(f"{run.directory} was not scored on the same cases and groups as {first_run.directory}.")
    entries = _group_runs_by_entry(stored_runs)
    scores = [_compute_entry_scores(entry_runs, metric) for entry_runs in entries]
    group_count = first_run.record.n_groups
    pairs = _compare_entry_pairs(entries, scores, metric, group_count)
    standings = _compute_standings(entries, scores, metric, group_count)
    summaries = [
        EntrySummary(
            name=_format_entry_name(entry_runs),
            runs=_list_run_names(entry_runs),
            tied=standing.tied,
            seeds_needed=standing.seeds_needed,
        )
        for entry_runs, standing in zip(entries, standings, strict=True)
    ]
    return {"metric": metric, "on": on, "better": direction, "pairs": pairs, "entries": summaries}


def _open_run(run: RunLike, set_name: str) -> StoredRun:
    """Open `run` on the set `set_name`. On a set without labelled cases, only its record can be read."""
    stored_run = StoredRun.open(run)
    set_run.validate_set_name(stored_run, set_name)
    if set_run.has_labelled_cases(stored_run.record, set_name):
        return set_run.select_set(stored_run, set_name)
    return StoredRun(stored_run.directory, ranking.select_evaluation_set(stored_run.record, set_name), set_name)


def _has_cases(run: StoredRun) -> bool:
    return set_run.has_labelled_cases(run.record, run.set_name)


def _identify_cases(run: StoredRun) -> object:
    """Return a value that is equal for runs whose cases can be paired, whatever their numbers of folds."""
    scores = run.record.sets.get(run.set_name)
    if scores and not _has_cases(run):
        return scores.fingerprint
    rows = run.test_cases.list_parts()[0]
    ids = run.test_cases.ids[: len(rows.labels)]
    member_names = scores.members if scores else []
    return ids, list(run.record.target.classes), rows.labels.tolist(), rows.groups.tolist(), member_names


def _have_same_predictions(first: StoredRun, second: StoredRun) -> bool:
    if not _has_cases(first):
        return first.record.replicates == second.record.replicates
    first_rows = first.test_cases.rows
    second_rows = second.test_cases.rows
    return all(np.array_equal(getattr(first_rows, name), getattr(second_rows, name)) for name in first_rows.row_fields)


def _group_runs_by_entry(runs: Sequence[StoredRun]) -> list[EntryRuns]:
    """Return the runs of each entry, or each run as its own entry if all belong to one.

    Runs with the same entry key and seed count once if their predictions are equal, and otherwise as separate entries.
    """
    runs_by_entry: dict[tuple[str, int], dict[int, StoredRun]] = {}
    for run in runs:
        for version in itertools.count():
            run_by_seed = runs_by_entry.setdefault((ranking.make_entry_key(run.record), version), {})
            existing_run = run_by_seed.setdefault(run.record.seed, run)
            if _have_same_predictions(existing_run, run):
                break
    if len(runs_by_entry) == 1:
        return [[run] for run in runs]
    return [list(run_by_seed.values()) for run_by_seed in runs_by_entry.values()]


def _compute_entry_scores(entry_runs: EntryRuns, metric: str) -> Scores:
    """Compute `metric` from each run's predictions, so that any metric can be used, with its current definition."""
    if not _has_cases(entry_runs[0]):
        return _read_entry_scores(entry_runs, metric)
    value_by_seed = {}
    deviations = []
    for run in entry_runs:
        parts = run.test_cases.list_parts()
        if run.record.probability_floor:
            parts = [rows.replace(probability_floor=run.record.probability_floor) for rows in parts]
        estimates = {}
        if metric in scorecard.get_metric_specs():
            means = set_parts.estimate_part_means(parts, [metric], bootstrap.REPLICATE_COUNT)
            estimates = bootstrap.compute_macro_estimates(list(means.values()))
        estimate = estimates.get(metric)
        if not estimate:
            raise UqbenchError(f"The metric {metric} cannot be computed from the predictions of {run.directory}.")
        if np.isfinite(estimate.value):
            value_by_seed[run.record.seed] = estimate.value
            deviations.append(estimate.replicates - estimate.value)
    return Scores(value_by_seed, np.mean(deviations or [np.empty(0)], axis=0))


def _read_entry_scores(entry_runs: EntryRuns, metric: str) -> Scores:
    """Return the values and bootstrap replicates of `metric` that the runs' records store."""
    for run in entry_runs:
        if metric not in run.record.replicates:
            raise UqbenchError(
                f"The metric {metric} cannot be compared on {run.set_name}. "
                f"Choose from: {', '.join(run.record.replicates)}."
            )
    return ranking.collect_paired_scores([run.record for run in entry_runs], metric)


def _compare_entry_pairs(
    entries: Sequence[EntryRuns], scores: Sequence[Scores], metric: str, group_count: int
) -> list[PairComparison]:
    """Return the test of each pair of `entries`. It is undefined if `metric` has no value for one of the two."""
    defined_indices = [index for index, entry_scores in enumerate(scores) if entry_scores.by_seed]
    tests = None
    if len(defined_indices) > 1:
        tests = compare_pairs([scores[index] for index in defined_indices], group_count)
    test_index_by_pair = {pair: index for index, pair in enumerate(itertools.combinations(defined_indices, 2))}
    undefined_reason = ranking.get_metric_spec(metric).undefined
    pairs = []
    for first_index, second_index in itertools.combinations(range(len(entries)), 2):
        pair = PairComparison(
            first=_format_entry_name(entries[first_index]),
            second=_format_entry_name(entries[second_index]),
            first_runs=_list_run_names(entries[first_index]),
            second_runs=_list_run_names(entries[second_index]),
            difference={"value": None, "low": None, "high": None, "reason": undefined_reason},
            p=None,
            p_holm=None,
        )
        test_index = test_index_by_pair.get((first_index, second_index))
        if tests and test_index is not None:
            pair["difference"] = tests.get_estimate(test_index)
            pair["p"] = scorecard.to_json_number(tests.p[test_index])
            pair["p_holm"] = scorecard.to_json_number(tests.p_holm[test_index])
        pairs.append(pair)
    return pairs


def _compute_standings(
    entries: Sequence[EntryRuns], scores: Sequence[Scores], metric: str, group_count: int
) -> list[Standing]:
    """Return each entry's comparison with the best. It is untested if `metric` has no value or no best value for it."""
    oriented_scores = {}
    for index, (entry_runs, entry_scores) in enumerate(zip(entries, scores, strict=True)):
        if values := list(entry_scores.by_seed.values()):
            orientation = ranking.get_orientation(
                ranking.get_metric_spec(metric), entry_runs[0].record, float(np.mean(values))
            )
            if orientation:
                oriented_scores[index] = orientation.orient(entry_scores)
    standings = compare_with_best(list(oriented_scores.values()), group_count) if len(oriented_scores) > 1 else []
    standing_by_index = dict(zip(oriented_scores, standings, strict=False))
    return [standing_by_index.get(index, Standing()) for index in range(len(entries))]


def _list_run_names(entry_runs: EntryRuns) -> list[str]:
    return [run.directory.name for run in entry_runs]


def _format_entry_name(entry_runs: EntryRuns) -> str:
    """Return the entry's label with its seed count, or the run directory's name if the entry has one run."""
    if len(entry_runs) == 1:
        return entry_runs[0].directory.name
    record = entry_runs[0].record
    label = format_entry_name(to_builtins(record) | {"settings": record.changed, "flags": []})
    code_suffix = f", code {record.code}" if record.code else ""
    return f"{label} ({len(entry_runs)} seeds{code_suffix})"
