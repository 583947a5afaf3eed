"""The guarantee of a record of any protocol, and its outcome on each labelled set.

Before protocol 3, a record had no guarantee for its prediction sets, and several findings had one verdict on their
mean. The missing terms and outcomes are derived here from the fields that such a record has.
"""

from collections.abc import Mapping
from typing import Any, cast

from uqbench.results.board_types import GuaranteeSummary, GuaranteeTerms, OutcomeSummary
from uqbench.results.record import Record, SetScores, to_builtins
from uqbench.scoring.guarantees import BROKEN, Outcome, compute_calibration_margin, compute_verdict, select_worst

_ALPHA_SETTING = "conformal.alpha"
_BY_CLASS_SETTING = "conformal.by_class"
_MEAN_OVER_FINDINGS = "the mean over the findings"
_ALL_CLASSES = "all classes together"
_DEFAULT_VALIDATION_FRACTION = 1 / 8
_SINGLE_FOLD_NON_TEST_FRACTION = 0.8
POOLED_SUBJECTS = (_MEAN_OVER_FINDINGS, _ALL_CLASSES)
"""The values of an outcome's `subject` that do not name the worst class, finding or shift."""
_UNRECORDED_ESTIMATE = {"value": None, "low": None, "high": None, "reason": "this protocol did not record it"}


def summarise_guarantee(record: Record, set_name: str = "test") -> GuaranteeSummary | None:
    """Return the record's guarantee and its outcome on `set_name`, or None if either does not exist."""
    terms = get_terms(record)
    outcome = get_outcome(record, set_name)
    if not terms or not outcome:
        return None
    outcomes_by_set = {}
    if set_name == "test":
        for name, scores in record.sets.items():
            if not scores.shift and (set_outcome := get_outcome(record, name)):
                outcomes_by_set[name] = summarise_outcome(set_outcome)
    return {**terms, **summarise_outcome(outcome), "sets": outcomes_by_set}


def get_outcome(record: Record, set_name: str) -> Outcome | None:
    """Return the outcome of the record's guarantee on the set `set_name`, or None if there is none.

    For a summary of shifts it is the outcome under the worst shift, so `record.sets` must contain the single shifts.
    """
    if not (terms := get_terms(record)):
        return None
    scores = record if set_name == "test" else record.sets[set_name]
    if isinstance(scores, Record) and record.promise:
        outcome: Outcome = to_builtins(record.promise.test)
        by_finding = {
            name: to_builtins(finding.promise.test) for name, finding in record.findings.items() if finding.promise
        }
        if by_finding and not record.promise.test.subject:
            return select_worst(terms["kind"], by_finding) | {"kept": outcome["kept"]}
        return outcome
    if isinstance(scores, SetScores):
        if scores.promise:
            return ({"subject": _MEAN_OVER_FINDINGS} if record.findings else {}) | to_builtins(scores.promise)
        if scores.kind == "shift" and scores.members:
            members = [name for name in scores.members if name in record.sets]
            by_shift = {name: shift_outcome for name in members if (shift_outcome := get_outcome(record, name))}
            return select_worst(terms["kind"], by_shift) if by_shift else None
    return _derive_coverage_outcome(record, scores, terms["level"]) if terms["kind"] == "coverage" else None


def get_terms(record: Record) -> GuaranteeTerms | None:
    """Return the terms of the record's guarantee, or None if it has no guarantee."""
    fold_count = max(1, len(record.folds))
    if record.promise:
        terms = {name: getattr(record.promise, name) for name in record.promise.__struct_fields__ if name != "test"}
    elif record.protocol < 3 and _ALPHA_SETTING in record.settings:
        terms = {
            "kind": "coverage",
            "level": round(1 - record.settings[_ALPHA_SETTING], 12),
            "made": fold_count,
            "by_class": record.settings.get(_BY_CLASS_SETTING, False),
            "simultaneous": False,
        } | dict.fromkeys(("confidence", "patients", "needed", "positive"))
    else:
        return None
    terms |= {
        "folds": fold_count,
        "findings": len(record.findings),
        "leaks": record.split.leaks,
        "by_case_calibration": record.protocol == 1,
    }
    return cast(GuaranteeTerms, terms)


def _derive_coverage_outcome(record: Record, scores: Record | SetScores, level: float) -> Outcome | None:
    """Return an outcome from the metric `coverage`, which weights cases equally and pools the classes."""
    if "coverage" not in scores.metrics:
        return None
    by_subject: Mapping[str, Mapping[str, Any]] = scores.by_finding or {"": scores.metrics}
    # The number of calibration groups was not recorded. They are at least half of a fold's validation groups.
    fold_count = max(1, len(record.folds))
    non_test_fraction = 1 - 1 / fold_count if fold_count > 1 else _SINGLE_FOLD_NON_TEST_FRACTION
    fraction = record.settings.get("split.validation", _DEFAULT_VALIDATION_FRACTION) / 2 * non_test_fraction
    group_count = max(int(fraction * (record.data.n_groups or 0)), round(1 / (1 - level)))
    margin = compute_calibration_margin(level, [group_count] * fold_count, len(by_subject))
    outcomes = {
        name: {
            "observed": _UNRECORDED_ESTIMATE,
            "by_case": metrics["coverage"],
            "verdict": compute_verdict("coverage", level, metrics["coverage"], len(by_subject), margin),
        }
        for name, metrics in by_subject.items()
    }
    outcome = select_worst("coverage", outcomes)
    if record.findings and not scores.by_finding:
        return outcome | {"subject": _MEAN_OVER_FINDINGS}
    if record.settings.get(_BY_CLASS_SETTING):
        return outcome | {"subject": ", ".join(filter(None, [outcome["subject"], _ALL_CLASSES]))}
    return outcome


def summarise_outcome(outcome: Outcome) -> OutcomeSummary:
    """Convert one seed's `outcome` to a summary, whose lists allow the summaries of several seeds to be merged."""
    subject = outcome.get("subject")
    return {
        "observed": outcome.get("observed"),
        "by_case": outcome.get("by_case"),
        "kept": outcome.get("kept"),
        "verdicts": [outcome["verdict"]],
        "subjects": [subject] if subject else [],
        "broken": outcome.get("broken", []) if outcome["verdict"] == BROKEN else [],
    }
