"""Statements about what a run guarantees, and whether the guarantee held on each labelled set."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from uqbench.results import guarantees
from uqbench.results.board_types import Board, GuaranteeSummary, OutcomeSummary
from uqbench.results.record import Record, to_builtins
from uqbench.results.statements.cases import (
    get_run_group_unit,
)
from uqbench.results.statements.operating_points import describe_decision_rule
from uqbench.results.statements.predictors import describe_predictor
from uqbench.results.text import (
    format_count,
    format_entry_name,
    format_estimate,
    format_grouped_set_names,
    join_names,
)
from uqbench.scoring.guarantees import BROKEN, NO_CASES, NOTHING_KEPT, VERDICTS

_METRIC_NAMES = {"error": "error", "sensitivity": "fraction predicted positive or referred", "coverage": "coverage"}
_COVERAGE_SCOPES = {
    (False, False): "over all cases, and not for each class",
    (False, True): "for each class",
    (True, False): "for each finding over all cases, and not where it is present",
    (True, True): "where each finding is present, and where it is absent",
}
"""By whether there are several findings, and whether coverage is guaranteed for each class."""


def get_guarantee_unit(record: Record) -> str:
    """Return the noun for the units that a guarantee weights equally, such as "patient", "group" or "case"."""
    unit = get_run_group_unit(record)
    if unit == "row":
        return "case"
    return unit if unit and unit != "image" else "group"


def describe_guarantee_terms(summary: GuaranteeSummary, unit: str) -> str:
    """Return a guarantee's bound, weighting and confidence as a noun phrase. `unit` is from `get_guarantee_unit`."""
    level = f"{100 * summary['level']:g}%"
    weighting = f"with each {unit} weighted equally"
    if summary["kind"] == "coverage":
        scope = _COVERAGE_SCOPES[bool(summary["findings"]), bool(summary["by_class"])]
        if summary["by_case_calibration"]:
            weighting = "only if cases are independent"
        return f"at least {level} coverage {scope}, {weighting}, on average over calibration sets"
    bound = f"at most {level} error among the cases kept"
    if summary["kind"] == "sensitivity":
        positive = f"{summary['positive']} cases" if summary["positive"] else "cases with a finding"
        bound = f"at least {level} of the {positive} predicted positive or referred"
    assert summary["confidence"] is not None  # Only coverage has no confidence level.
    confidence = f"at {100 * summary['confidence']:g}% confidence"
    if summary["findings"] > 1:
        confidence += " for all findings at once" if summary["simultaneous"] else " for each finding, not all at once"
    return f"{bound}, {weighting}, {confidence}"


def describe_verdicts(verdicts: Sequence[str], broken_names: Sequence[str] = ()) -> str:
    """Format the `verdicts` of an entry's seeds, worst first, as "broken (1 of 3 seeds); held (2 of 3 seeds)".

    `broken_names` are the classes, findings or shifts for which the guarantee is broken.
    """
    counts = collections.Counter(sorted(verdicts, key=VERDICTS.index, reverse=True))
    parts = []
    for verdict, count in counts.items():
        names = f" for {format_grouped_set_names(broken_names)}" if verdict == BROKEN and broken_names else ""
        seeds = f" ({count} of {len(verdicts)} seeds)" if len(counts) > 1 else ""
        parts.append(f"{verdict}{names}{seeds}")
    return "; ".join(parts)


def describe_run_guarantee(record: Record) -> list[str]:
    """Return sentences on a run's guarantee and its outcome on each labelled set, or `[]` if it has none."""
    summary = guarantees.summarise_guarantee(record)
    return describe_entry_guarantee([record], summary) if summary else []


def describe_entry_guarantee(records: Sequence[Record], summary: GuaranteeSummary) -> list[str]:
    """Return sentences on an entry's guarantee, any folds that lack it, and its outcome on each labelled set.

    records: the record of each of the entry's seeds.
    summary: their merged outcomes.
    """
    unit = get_guarantee_unit(records[0])
    terms = describe_guarantee_terms(summary, unit)
    incomplete_records = [record for record in records if record.promise and record.promise.made < summary["folds"]]
    sentences = []
    if incomplete_records:
        sentences.append(_describe_missing_guarantee(incomplete_records[0], terms, unit, len(records)))
        if other_seeds := [str(record.seed) for record in incomplete_records[1:]]:
            noun = "seeds" if len(other_seeds) > 1 else "seed"
            sentences.append(f"A guarantee is missing with {noun} {join_names(other_seeds)} too.")
        if not any(map(_makes_any_guarantee, records)):
            return sentences
    if summary["leaks"]:
        sentences.append(f"The split leaks, so new {unit}s have no guarantee of {terms}.")
    else:
        prefix = "Wherever cases are kept, guaranteed" if incomplete_records else "Guaranteed"
        source = " by each fold" if summary["folds"] > 1 else ""
        sentences.append(f"{prefix}{source} for {_describe_population(unit, records[0])}: {terms}.")
    for set_name, outcome in _get_outcomes_by_set(summary, records[0].scored_on).items():
        sentences.append(f"{_describe_set_outcome(summary['kind'], set_name, outcome, unit)}.")
    return sentences


def describe_finding_guarantee(record: Record, finding: str) -> list[str]:
    """Return the outcome of one finding's guarantee on the scored cases, if it has one."""
    guarantee = record.findings[finding].promise
    if not guarantee:
        return []
    outcome = guarantees.summarise_outcome(to_builtins(guarantee.test))
    return [_describe_outcome(guarantee.kind, outcome, get_guarantee_unit(record))]


def describe_run_violations(record: Record) -> list[str]:
    """Return a sentence for each set on which a run's guarantee is broken. Every output puts these first."""
    if not (summary := guarantees.summarise_guarantee(record)):
        return []
    unit = get_guarantee_unit(record)
    return list(_describe_violations("", summary, unit, record.scored_on))


def describe_board_violations(board: Board) -> list[str]:
    """Return a sentence for each row of `board` and each set on which the row's guarantee is broken."""
    sentences: list[str] = []
    for row in board["rows"]:
        if summary := row.get("promise"):
            sentences += _describe_violations(f" ({format_entry_name(row)})", summary, summary["unit"], board["set"])
    return sentences


def summarise_board_violations(board: Board) -> list[str]:
    """Return one sentence, short enough for a caption, that names each broken guarantee and its sets."""
    parts = []
    for row in board["rows"]:
        if (summary := row.get("promise")) and (outcomes := _select_broken(summary, board["set"])):
            parts.append(f"{_format_bound(summary)} ({format_entry_name(row)}) on {join_names(list(outcomes))}")
    return [f"Broken guarantees: {'; '.join(parts)}."] if parts else []


def build_guarantee_table(board: Board) -> list[list[str]]:
    """Return a header, and a line for each guarantee of a leaderboard on each of its sets. Broken ones are first."""
    lines = []
    for row in board["rows"]:
        summary = row.get("promise")
        if not summary:
            continue
        terms = describe_guarantee_terms(summary, summary["unit"])
        if summary["leaks"]:
            terms += "; void, as the split leaks"
        for set_name, outcome in _get_outcomes_by_set(summary, board["set"]).items():
            estimates = map(_format_if_defined, (outcome["observed"], outcome["by_case"], outcome["kept"]))
            verdicts = describe_verdicts(outcome["verdicts"])
            lines.append(
                [format_entry_name(row), terms, set_name, verdicts, *estimates, ", ".join(outcome["subjects"])]
            )
    header = ["Entry", "Guarantee", "Set", "Verdict", "By group", "By case", "Cases kept", "Estimates are for"]
    verdict_index = header.index("Verdict")
    return [header, *sorted(lines, key=lambda line: not line[verdict_index].startswith(BROKEN))]


def build_prediction_statements(
    record: Record, rules: Mapping[str, Any], unguaranteed_names: Sequence[str]
) -> dict[str, str]:
    """Return the sentences `predictor` and `referral` for `predict`, and `decision` and `promise` if they apply.

    rules: the `folds` that predicted, the name of their `uncertainty` score, its `threshold`, and any `cutoff`.
    unguaranteed_names: the subproblems for which the fold makes no guarantee.
    """
    folds = rules["folds"]
    summary = guarantees.summarise_guarantee(record)
    target = record.target
    referral = target.describe_referral_rule(rules["uncertainty"], rules["threshold"], has_several_folds=len(folds) > 1)
    sentences = {"predictor": describe_predictor(record, folds)}
    if record.operating_point:
        cutoffs = [rules["cutoff"]] if "cutoff" in rules else []
        sentences["decision"] = describe_decision_rule(record, cutoffs)
    if not summary:
        return sentences | {"referral": referral}
    unit = get_guarantee_unit(record)
    terms = describe_guarantee_terms(summary, unit)
    guarantee = f"Guaranteed for {_describe_population(unit, record)}: {terms}."
    if summary["leaks"]:
        guarantee = f"The run's split leaks, so new {unit}s have no guarantee of {terms}."
    if summary["kind"] == "coverage":
        if len(folds) > 1:
            guarantee += f" Each set is the union of the sets of {len(folds)} folds."
    elif len(unguaranteed_names) == len(target.list_subproblems()):
        referral = "Every case is referred."
        guarantee = f"Fold {folds[0]} cannot guarantee {terms}."
    else:
        referral = f"Cases are referred by the rule of fold {folds[0]}, which its guarantee needs."
        if unguaranteed_names:
            guarantee += f" That leaves out {join_names(unguaranteed_names)}, for which every case is referred."
    promise = " ".join([*describe_run_violations(record), guarantee])
    return sentences | {"referral": referral, "promise": promise}


def _makes_any_guarantee(record: Record) -> bool:
    """Return whether any fold makes a guarantee, for the whole run or for one finding."""
    candidates = [record.promise, *(finding.promise for finding in record.findings.values())]
    return any(guarantee.made for guarantee in candidates if guarantee)


def _get_outcomes_by_set(summary: GuaranteeSummary, set_name: str) -> dict[str, OutcomeSummary]:
    """Return all the outcomes in `summary`, whose top-level outcome is that of the set `set_name`."""
    return {set_name: summary, **summary["sets"]}


def _describe_population(unit: str, record: Record) -> str:
    population = f"new {unit}s from {record.parent.site if record.parent else 'the same source'}"
    return f"{population}, if {unit}s are independent" if unit in ("case", "group") else population


def _describe_set_outcome(kind: str, set_name: str, outcome: OutcomeSummary, unit: str) -> str:
    """Return the set's name and the outcome. `unit` is that of the run's own cases, which another set may not share."""
    locations = {"validation": "On the validation cases, to which it was fitted", "shift": "Under shift"}
    details = _describe_outcome(kind, outcome, unit if set_name in ("test", *locations) else "group")
    return f"{locations.get(set_name, f'On {set_name}')}: {details}"


def _format_if_defined(estimate: Mapping[str, Any] | None) -> str:
    return format_estimate(estimate) if estimate and estimate["value"] is not None else ""


def _describe_outcome(kind: str, outcome: OutcomeSummary, unit: str) -> str:
    """Return the verdict, the observed metric by `unit` and by case, and the fraction of cases kept."""
    verdict = describe_verdicts(outcome["verdicts"], outcome["broken"])
    if set(outcome["verdicts"]) <= {NO_CASES, NOTHING_KEPT}:
        return verdict
    by_unit = {unit: _format_if_defined(outcome["observed"]), "case": _format_if_defined(outcome["by_case"])}
    estimates = join_names([f"{text} by {name}" for name, text in by_unit.items() if text])
    if len(by_unit) > 1 and by_unit[unit] == by_unit["case"]:
        estimates = f"{by_unit[unit]} by {unit} and by case"
    subject = f", for {' or '.join(outcome['subjects'])}" if outcome["subjects"] else ""
    qualifier = "worst " if subject and outcome["subjects"][0] not in guarantees.POOLED_SUBJECTS else ""
    kept = f"; {outcome['kept']['value']:.0%} of cases kept" if outcome["kept"] else ""
    return f"{verdict}; {qualifier}{_METRIC_NAMES[kind]} {estimates}{subject}{kept}"


def _format_bound(summary: GuaranteeSummary) -> str:
    relation = "at most" if summary["kind"] == "error" else "at least"
    return f"{relation} {100 * summary['level']:g}% {summary['kind']}"


def _select_broken(summary: GuaranteeSummary, set_name: str) -> dict[str, OutcomeSummary]:
    """Return, by set, the outcomes in which any seed broke the guarantee. `summary` itself is that of `set_name`."""
    outcomes = _get_outcomes_by_set(summary, set_name)
    return {name: outcome for name, outcome in outcomes.items() if BROKEN in outcome["verdicts"]}


def _describe_violations(attribution: str, summary: GuaranteeSummary, unit: str, set_name: str) -> Iterator[str]:
    for name, outcome in _select_broken(summary, set_name).items():
        details = _describe_set_outcome(summary["kind"], name, outcome, unit)
        yield f"Broken guarantee of {_format_bound(summary)}{attribution}. {details}."


def _describe_missing_guarantee(record: Record, terms: str, unit: str, seed_count: int) -> str:
    """Return text that names the folds, findings or seed without a guarantee, with the cause and any remedy."""
    assert record.promise
    guarantee = record.promise
    fold_count = max(1, len(record.folds))
    scope = f" in {fold_count - guarantee.made} of {fold_count} folds" if fold_count > 1 else ""
    names = [name for name, finding in record.findings.items() if finding.promise and finding.promise.made < fold_count]
    if names:
        scope = f" for {join_names(names)}{' in one fold or more' if fold_count > 1 else ''}"
    if seed_count > 1:
        scope += f" with seed {record.seed}"
    qualifier = "positive " if guarantee.kind == "sensitivity" else ""
    groups = format_count(guarantee.patients, f"{qualifier}validation {unit}")
    remedy = "even its least uncertain cases are wrong too often"
    if guarantee.needed:
        action = "Raise split.validation" if record.cost else "Add validation rows"
        if record.parent:
            action = f"Label more {unit}s"
        remedy = f"needs about {guarantee.needed:,}. {action}, or request a weaker guarantee"
    return f"No guarantee of {terms}, so every case is referred{scope}. One rule had {groups}, and {remedy}."
