"""Merge the records of one leaderboard into one row for each entry, and rank the rows."""

import collections
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import msgspec
import numpy as np
from msgspec.structs import replace

from uqbench.config.specs import MetricSpec
from uqbench.results import guarantees, statements
from uqbench.results.board_types import (
    Board,
    BoardRow,
    EntryGuarantee,
    MeanRank,
    OutcomeSummary,
    SetSummary,
    SubgroupSummary,
)
from uqbench.results.record import GuaranteeOutcome, Record, to_builtins
from uqbench.results.set_parts import average_class_scores
from uqbench.results.set_summaries import summarise_sets
from uqbench.scoring import scorecard, subgroups
from uqbench.scoring.best import compare_with_best
from uqbench.scoring.differences import Scores, compute_seed_margin
from uqbench.scoring.json_types import MetricEstimate
from uqbench.util import files
from uqbench.util.errors import unknown

OOD_METRICS = {
    "ood_auroc": MetricSpec("ood_auroc", "", "", limits=(0, 1)),
    "fpr95": MetricSpec("fpr95", "", "", better="lower", limits=(0, 1)),
}
_NON_METHOD_SETTING_PREFIXES = ("data.", "model.", "train.", "split.")

RecordsByEntry = Mapping[str, list[Record]]
"""The records of each entry in order of seed, by entry key."""


def make_recipe_key(record: Record) -> str:
    """Return a digest of the record's plugins and settings, which does not depend on the seed or on the code."""
    return files.digest(record.model, record.uq, record.transforms, record.settings)[:8]


def make_entry_key(record: Record) -> str:
    """Return a digest of the record's plugins, settings, code and protocol. All seeds of an entry share it."""
    return files.digest(make_recipe_key(record), record.code, record.protocol)[:8]


def get_update_time(record: Record) -> str:
    """Return when `record` was created, or when it was last requested after different code had run."""
    return record.filed or record.provenance.created


def _get_metric_specs() -> dict[str, MetricSpec]:
    return OOD_METRICS | scorecard.get_metric_specs()


def get_metric_spec(metric: str) -> MetricSpec:
    """Return the spec of `metric`. Raise `UqbenchError` if there is no such metric."""
    specs = _get_metric_specs()
    if metric not in specs:
        raise unknown("metric", metric, specs)
    return specs[metric]


def get_default_metric(record: Record, set_name: str) -> str:
    """Return the metric that ranks results on the set `set_name` of `record`, unless another is specified."""
    is_ood = set_name in record.sets and record.sets[set_name].kind == "ood"
    return "ood_auroc" if is_ood else record.target.default_metric


def get_better_direction(metric: str) -> str:
    """Return the direction in which `metric` improves, such as "higher", "lower" or "nearer 1"."""
    return statements.format_better_direction(get_metric_spec(metric))


def select_evaluation_set(record: Record, set_name: str) -> Record:
    """Return a copy of `record` in which the scores of the set `set_name` replace those of the internal test set."""
    set_scores = record.sets[set_name]
    if outcome := guarantees.get_outcome(record, set_name):
        set_scores = replace(set_scores, promise=msgspec.convert(outcome, GuaranteeOutcome))
    return replace(
        record,
        metrics=set_scores.metrics,
        replicates=set_scores.replicates,
        n_cases=set_scores.n_cases,
        n_groups=set_scores.n_groups,
        notes=set_scores.notes,
        by_finding=set_scores.by_finding,
        ece_floor=(set_scores.ece_floor or 0) if record.ece_floor else record.ece_floor,
        subgroups={},
        sets={set_name: set_scores},
    )


def build_ranked_rows(records: Sequence[Record], metric: str, set_name: str = "test") -> list[BoardRow]:
    """Build one row for each entry, best first by `metric`. Rows with no value for it come last, with no rank.

    Unless `set_name` is "test", the records must come from `select_evaluation_set`.
    """
    get_metric_spec(metric)  # Raises for an unknown metric.
    entries = _group_records_by_entry(records)
    rows = [_build_row(key, seed_records, set_name) for key, seed_records in sorted(entries.items())]
    _disambiguate_settings(rows, entries)
    _mark_current_code(rows, entries)
    for name, spec in _get_metric_specs().items():
        _assign_ranks(rows, entries, name, spec)
    for row in rows:
        if metric_rank := row["ranks"].get(metric):
            row["rank"] = metric_rank["rank"]
            row["tied"] = metric_rank["tied"]
            row["seeds_needed"] = metric_rank["seeds_needed"]
    return sorted(rows, key=lambda row: row["rank"] or math.inf)


def _group_records_by_entry(records: Sequence[Record]) -> RecordsByEntry:
    entries = collections.defaultdict(list)
    for record in sorted(records, key=lambda record: record.seed):
        entries[make_entry_key(record)].append(record)
    return entries


class Orientation(NamedTuple):
    """Maps an entry's values of a metric to `sign * (value - origin)`, of which higher is better."""

    sign: int
    origin: float = 0.0

    def apply(self, value: float) -> float:
        return self.sign * (value - self.origin)

    def orient(self, entry: Scores) -> Scores:
        """Apply the orientation to each seed's value and to the bootstrap deviations of `entry`."""
        return Scores({seed: self.apply(value) for seed, value in entry.by_seed.items()}, self.sign * entry.deviations)


def get_orientation(spec: MetricSpec, record: Record, mean: float) -> Orientation | None:
    """Return the `Orientation` that makes higher values of the metric `spec` better, for an entry with that `mean`.

    Return None if `spec.better` is "guaranteed" and `record` has no coverage guarantee.
    """
    ideal = spec.ideal
    if spec.better == "guaranteed":
        terms = guarantees.get_terms(record)
        if not terms or terms["kind"] != "coverage":
            return None
        ideal = terms["level"]
    if ideal is None:
        return Orientation(1 if spec.better == "higher" else -1)
    return Orientation(1 if mean < ideal else -1, ideal)


class _OrientedRow(NamedTuple):
    """A row, and its value of a metric after `orientation` is applied."""

    row: BoardRow
    orientation: Orientation
    value: float


def _assign_ranks(rows: Sequence[BoardRow], entries: RecordsByEntry, metric: str, spec: MetricSpec) -> None:
    """Set `ranks[metric]` of each row that has a value of `metric` and an orientation, and test the rows for ties."""
    oriented_rows = []
    for row in rows:
        value = row["metrics"][metric]["value"] if metric in row["metrics"] else None
        if value is not None and (orientation := get_orientation(spec, entries[row["key"]][0], value)):
            oriented_rows.append(_OrientedRow(row, orientation, orientation.apply(value)))
    oriented_rows.sort(key=lambda oriented_row: -oriented_row.value)
    rank_by_value: dict[float, int] = {}
    for position, (row, _, oriented_value) in enumerate(oriented_rows, 1):
        rank = rank_by_value.setdefault(oriented_value, position)
        row["ranks"][metric] = {"rank": rank, "tied": None, "seeds_needed": None}
    if len(oriented_rows) > 1:
        _assign_ties(oriented_rows, entries, metric)


def _assign_ties(oriented_rows: Sequence[_OrientedRow], entries: RecordsByEntry, metric: str) -> None:
    """Test each row that has bootstrap replicates of `metric` against the best. `oriented_rows` has the best first.

    Nothing is tested unless the best row and another have replicates, and all have the same number of them.
    """
    paired_rows = []
    paired_scores = []
    for row, orientation, _ in oriented_rows:
        seed_records = entries[row["key"]]
        if any(metric in record.replicates for record in seed_records):
            paired_rows.append(row)
            paired_scores.append(orientation.orient(collect_paired_scores(seed_records, metric)))
    replicate_counts = {len(entry.deviations) for entry in paired_scores}
    if len(paired_rows) < 2 or paired_rows[0] is not oriented_rows[0].row or len(replicate_counts) != 1:
        return
    standings = compare_with_best(paired_scores, entries[paired_rows[0]["key"]][0].n_groups)
    for row, standing in zip(paired_rows, standings, strict=True):
        row["ranks"][metric]["tied"] = standing.tied
        row["ranks"][metric]["seeds_needed"] = standing.seeds_needed


def _group_comparable_ranks(board: Board) -> list[dict[str, int]]:
    """Return the ranks by method of each group of two or more rows that differ only in their method.

    Among a method's variants, the one with the fewest non-default settings represents it.
    """
    groups: dict[str, dict[str, int]] = collections.defaultdict(dict)
    for row in sorted(board["rows"], key=lambda row: (len(row["settings"]), row["key"])):
        shared_settings = {
            name: value for name, value in row["settings"].items() if name.startswith(_NON_METHOD_SETTING_PREFIXES)
        }
        if row["rank"] and row["cost"] and row["current"]:
            groups[files.digest(row["model"], row["transforms"], shared_settings)].setdefault(row["uq"], row["rank"])
    return [rank_by_method for rank_by_method in groups.values() if len(rank_by_method) > 1]


def compute_mean_ranks(boards: Sequence[Board]) -> list[MeanRank]:
    """Compute each method's rank among those run on the same model, averaged over its datasets, if it has two or more.

    Only boards of the first board's set and of the newest protocol count, and none whose split leaks.
    """
    boards = [board for board in boards if board["set"] == boards[0]["set"]]
    newest_protocol = max((board["protocol"] for board in boards), default=0)
    # By method and dataset: the rank in each group, and the fraction of the other methods that rank higher.
    positions: dict[str, dict[str, list[tuple[float, float]]]] = collections.defaultdict(dict)
    for board in boards:
        if board["protocol"] != newest_protocol or board["split"]["leaks"]:
            continue
        for rank_by_method in _group_comparable_ranks(board):
            for method, rank in rank_by_method.items():
                other_ranks = [other_rank for other, other_rank in rank_by_method.items() if other != method]
                better_count = sum((other_rank < rank) + (other_rank == rank) / 2 for other_rank in other_ranks)
                position = (1 + better_count, better_count / len(other_ranks))
                positions[method].setdefault(board["data"]["name"], []).append(position)
    rows: list[MeanRank] = []
    for method, by_dataset in positions.items():
        if len(by_dataset) > 1:
            dataset_means = [np.mean(dataset_positions, axis=0) for dataset_positions in by_dataset.values()]
            mean_rank, beaten_by = np.mean(dataset_means, axis=0).tolist()
            rows.append({"uq": method, "mean_rank": mean_rank, "beaten_by": beaten_by, "datasets": len(by_dataset)})
    return sorted(rows, key=lambda row: (row["beaten_by"], row["uq"]))


def _build_row(key: str, seed_records: Sequence[Record], set_name: str) -> BoardRow:
    """Build the unranked row of the entry `key` from the records of its seeds."""
    first = seed_records[0]
    ece_floors = [record.ece_floor for record in seed_records if record.ece_floor is not None]
    row: BoardRow = {
        "key": key,
        "rank": None,
        "tied": None,
        "seeds_needed": None,
        "ranks": {},
        "model": first.model,
        "uq": first.uq,
        "transforms": first.transforms,
        "uncertainty": first.uncertainty,
        "code": first.code,
        "cut": first.cut,
        "settings": dict(first.changed),
        "seeds": [record.seed for record in seed_records],
        "flags": sorted({flag for record in seed_records for flag in record.flags}),
        "metrics": _merge_metrics([record.metrics for record in seed_records]),
        "ece_floor": statistics.fmean(ece_floors) if ece_floors else None,
        "cost": {name: statistics.fmean(record.cost[name] for record in seed_records) for name in first.cost},
        "current": True,
    }
    if columns := dict.fromkeys(column for record in seed_records for column in record.subgroups):
        row["subgroups"] = {column: _merge_subgroups(seed_records, column) for column in columns}
    if guarantee := merge_seed_guarantees(seed_records, set_name):
        row["promise"] = guarantee
    if first.by_finding:
        row["by_finding"] = {
            name: _merge_metrics([record.by_finding[name] for record in seed_records]) for name in first.by_finding
        }
    if by_score := _merge_metrics_by_score(seed_records, set_name):
        row["by_score"] = by_score
    return row


def add_set_summaries(rows: Sequence[BoardRow], records: Sequence[Record]) -> None:
    """Set `by_set` of each of `rows`, from the `records` of its seeds."""
    entries = _group_records_by_entry(records)
    for row in rows:
        seed_records = entries[row["key"]]
        by_seed = [summarise_sets(record) for record in seed_records]
        row["by_set"] = {}
        for name in dict.fromkeys(name for by_set in by_seed for name in by_set):
            # Seeds can have different sets of one name. The first seed's is used.
            by_fingerprint = collections.defaultdict(list)
            for record, by_set in zip(seed_records, by_seed, strict=True):
                if name in by_set:
                    by_fingerprint[name != "test" and record.sets[name].fingerprint].append(by_set[name])
            row["by_set"][name] = _merge_set_summaries(next(iter(by_fingerprint.values())))


def _merge_set_summaries(summaries: Sequence[SetSummary]) -> SetSummary:
    """Return the mean of the seeds' `summaries` of one set. Class scores are kept only if every seed has them."""
    least_complete = min(summaries, key=lambda summary: sum(map(len, summary["by_class"].values())))
    by_class = least_complete["by_class"]
    if any("sensitivity" in rates for rates in by_class.values()):
        by_class = average_class_scores([summary["by_class"] for summary in summaries])
    return {
        **least_complete,
        "n_seeds": len(summaries),
        "metrics": _merge_metrics([summary["metrics"] for summary in summaries]),
        "by_class": by_class,
        "by_finding": {
            name: _merge_metrics([summary["by_finding"][name] for summary in summaries])
            for name in least_complete["by_finding"]
        },
        "guarantee_broken": any(summary["guarantee_broken"] for summary in summaries),
    }


def _merge_subgroups(seed_records: Sequence[Record], column: str) -> SubgroupSummary:
    """Merge the seeds' scores in the subgroups of `column`, and compute the gaps between the merged scores."""
    by_seed = [record.subgroups[column].values for record in seed_records if column in record.subgroups]
    metrics = {
        name: _merge_metrics([by_subgroup[name].metrics for by_subgroup in by_seed if name in by_subgroup])
        for name in by_seed[0]
    }
    values = {name: to_builtins(summary) | {"metrics": metrics[name]} for name, summary in by_seed[0].items()}
    return {"values": values, "gaps": subgroups.compute_gaps(metrics)}


def _merge_metrics_by_score(seed_records: Sequence[Record], set_name: str) -> dict[str, dict[str, MetricEstimate]]:
    """Merge the seeds' metrics under each uncertainty score. Only an out-of-distribution set has any."""
    set_scores = [record.sets[set_name] for record in seed_records if set_name in record.sets]
    by_seed = [seed_scores.by_score for seed_scores in set_scores if seed_scores.by_score]
    if not by_seed:
        return {}
    return {name: _merge_metrics([by_score[name] for by_score in by_seed if name in by_score]) for name in by_seed[0]}


def merge_seed_guarantees(seed_records: Sequence[Record], set_name: str) -> EntryGuarantee | None:
    """Merge the guarantee summaries of an entry's seeds on the set `set_name`, or return None if there are none."""
    summaries = [summary for record in seed_records if (summary := guarantees.summarise_guarantee(record, set_name))]
    if not summaries:
        return None
    outcomes_by_set = {
        name: _merge_outcomes([summary["sets"][name] for summary in summaries if name in summary["sets"]])
        for name in dict.fromkeys(name for summary in summaries for name in summary["sets"])
    }
    return {
        **summaries[0],
        **_merge_outcomes(summaries),
        "made": min(summary["made"] for summary in summaries),
        "unit": statements.get_guarantee_unit(seed_records[0]),
        "sets": outcomes_by_set,
    }


def _merge_outcomes(outcomes: Sequence[OutcomeSummary]) -> OutcomeSummary:
    """Return the mean estimates and all the verdicts of the seeds' `outcomes` of one guarantee on one set."""

    def merge_fractions(estimates: Sequence[MetricEstimate | None]) -> MetricEstimate | None:
        recorded_estimates = [estimate for estimate in estimates if estimate]
        # Accuracy has the limits of any fraction.
        return _merge_estimates(get_metric_spec("accuracy"), recorded_estimates) if recorded_estimates else None

    return {
        "verdicts": [verdict for outcome in outcomes for verdict in outcome["verdicts"]],
        "subjects": list(dict.fromkeys(name for outcome in outcomes for name in outcome["subjects"])),
        "broken": list(dict.fromkeys(name for outcome in outcomes for name in outcome["broken"])),
        "observed": merge_fractions([outcome["observed"] for outcome in outcomes]),
        "by_case": merge_fractions([outcome["by_case"] for outcome in outcomes]),
        "kept": merge_fractions([outcome["kept"] for outcome in outcomes]),
    }


def _merge_metrics(metrics_by_seed: Sequence[Mapping[str, MetricEstimate]]) -> dict[str, MetricEstimate]:
    """Merge the seeds' estimates of each metric that any seed has."""
    names = dict.fromkeys(name for metrics in metrics_by_seed for name in metrics)
    specs = _get_metric_specs() if len(metrics_by_seed) > 1 else {}
    return {
        name: _merge_estimates(specs.get(name), [metrics[name] for metrics in metrics_by_seed if name in metrics])
        for name in names
    }


def _merge_estimates(spec: MetricSpec | None, estimates: Sequence[Mapping[str, Any]]) -> MetricEstimate:
    """Return the mean of the seeds' `estimates` that have a value.

    Its interval adds the variance between seeds to that between cases, and is clipped to `spec.limits`.
    """
    defined_estimates = [estimate for estimate in estimates if estimate["value"] is not None]
    if len(estimates) == 1 or not defined_estimates:
        return cast(MetricEstimate, dict(estimates[0]))
    values = [estimate["value"] for estimate in defined_estimates]
    mean = statistics.fmean(values)
    merged: MetricEstimate = {"value": mean, "low": None, "high": None}
    if all(estimate["low"] is not None for estimate in defined_estimates):
        minimum, maximum = map(float, (spec or MetricSpec).limits)
        seed_margin = compute_seed_margin(values)

        def compute_bound(bound: str, sign: int) -> float:
            case_margins = [sign * (estimate[bound] - estimate["value"]) for estimate in defined_estimates]
            margin = math.hypot(max(statistics.fmean(case_margins), 0), seed_margin)
            return min(max(mean + sign * margin, minimum), maximum)

        merged["low"] = compute_bound("low", -1)
        merged["high"] = compute_bound("high", 1)
    if len(defined_estimates) < len(estimates):
        merged["seeds"] = len(defined_estimates)
    return merged


def collect_paired_scores(seed_records: Sequence[Record], metric: str) -> Scores:
    """Return each seed's value of `metric` and the seeds' mean bootstrap deviations, for a paired comparison."""
    value_by_seed = {
        record.seed: value
        for record in seed_records
        if metric in record.replicates and (value := record.metrics[metric]["value"]) is not None
    }
    deviations = [
        scorecard.decode_deviations(record.replicates[metric])
        for record in seed_records
        if record.seed in value_by_seed
    ]
    return Scores(value_by_seed, np.mean(deviations or [np.empty(0)], axis=0))


def _mark_current_code(rows: Sequence[BoardRow], entries: RecordsByEntry) -> None:
    """Among rows that differ only in their code, mark the one that ran last as `current`, and flag each of them."""
    rows_by_recipe = collections.defaultdict(list)
    for row in rows:
        rows_by_recipe[make_recipe_key(entries[row["key"]][0])].append(row)
    for recipe_rows in rows_by_recipe.values():
        newest_row = max(recipe_rows, key=lambda row: max(map(get_update_time, entries[row["key"]])))
        for row in recipe_rows:
            row["current"] = row is newest_row
            if len(recipe_rows) > 1:
                row["flags"].append(f"{'current' if row['current'] else 'earlier'} code {row['code']}")


def _disambiguate_settings(rows: Sequence[BoardRow], entries: RecordsByEntry) -> None:
    """Add the settings that differ to rows that would look identical because a default changed between their runs."""
    rows_by_label = collections.defaultdict(list)
    for row in rows:
        rows_by_label[files.digest(row["model"], row["uq"], row["transforms"], row["settings"])].append(row)
    for identical_rows in rows_by_label.values():
        all_settings = [entries[row["key"]][0].settings for row in identical_rows]
        for row, settings in zip(identical_rows, all_settings, strict=True):
            for name, value in settings.items():
                if any(other.get(name) != value for other in all_settings):
                    row["settings"][name] = value
