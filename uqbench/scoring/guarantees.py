"""Check a method's guarantee about its referral rule or its prediction sets on labelled cases."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict, cast

import numpy as np
import scipy

from uqbench.scoring import bootstrap
from uqbench.scoring.base_rows import ratio
from uqbench.scoring.differences import LEVEL, compute_bonferroni_widening
from uqbench.scoring.json_types import MetricEstimate
from uqbench.scoring.rows import Rows
from uqbench.task.base_prediction import Promise

NO_CASES = "no case to check"
NOTHING_KEPT = "nothing kept"
HELD = "held"
WITHIN_NOISE = "missed, within noise"
BROKEN = "broken"
VERDICTS = (NO_CASES, NOTHING_KEPT, HELD, WITHIN_NOISE, BROKEN)
"""In the order in which one finding's or class's verdict overrides another's."""
_NO_CASES_REASON = "there is no such case"


class Outcome(TypedDict):
    """The result of checking a guarantee on a labelled set, with the fields of `record.GuaranteeOutcome`.

    observed: the guaranteed rate, with each group weighted equally.
    by_case: the same rate, with each case weighted equally.
    verdict: one of `VERDICTS`.
    kept: for a referral rule, the fraction of cases not referred.
    subject: the worst class or finding, which the other fields describe.
    broken: all classes or findings whose verdict is `BROKEN`.
    """

    observed: MetricEstimate
    by_case: NotRequired[MetricEstimate | None]
    verdict: str
    kept: NotRequired[MetricEstimate | None]
    subject: NotRequired[str | None]
    broken: NotRequired[list[str]]


def select_worst(kind: str, outcomes: Mapping[str, Mapping[str, Any]]) -> Outcome:
    """Return the worst of `outcomes`, whose keys become part of its `subject` and of its list of `broken` ones.

    kind: the `Promise.kind` of the guarantee.
    outcomes: an `Outcome` for each class, finding or shift.
    """

    def compute_severity(name: str) -> tuple[int, float]:
        outcome = outcomes[name]
        estimate = outcome.get("by_case") if outcome["observed"]["value"] is None else outcome["observed"]
        return VERDICTS.index(outcome["verdict"]), _get_sign(kind) * ((estimate or {}).get("value") or 0)

    worst_name = max(outcomes, key=compute_severity)
    subject = ", ".join(filter(None, [worst_name, outcomes[worst_name].get("subject")]))
    broken_names = [name for name, outcome in outcomes.items() if name and outcome["verdict"] == BROKEN]
    return cast(Outcome, {**outcomes[worst_name], "subject": subject or None, "broken": broken_names})


def compute_verdict(
    kind: str, level: float, estimate: Mapping[str, Any], check_count: int = 1, calibration_margin: float = 0.0
) -> str:
    """Return the verdict on an observed `estimate`, which is one of `check_count` that are checked together.

    It is broken only if it misses `level` by more than the noise of the cases and `calibration_margin` explain.
    """
    if estimate["value"] is None:
        return NO_CASES
    shortfall = _get_sign(kind) * (estimate["value"] - level)
    if shortfall <= 1e-12:
        return HELD
    if (best_value := estimate["low" if kind == "error" else "high"]) is None:
        return WITHIN_NOISE
    case_margin = (best_value - estimate["value"]) * compute_bonferroni_widening(check_count)
    return BROKEN if shortfall > math.hypot(case_margin, calibration_margin) else WITHIN_NOISE


def compute_calibration_margin(level: float, patient_counts: Sequence[int], check_count: int) -> float:
    """Return the shortfall of mean coverage below `level` that sampling the calibration patients can explain.

    Conformal coverage is guaranteed on average over that draw. For one draw it has a beta distribution.
    """
    count = min(patient_counts)
    rank = math.ceil((count + 1) * level - 1e-9)
    if rank > count:
        # Those sets always cover, so only the other folds' can fall short.
        remaining_counts = [other for other in patient_counts if other > count]
        return compute_calibration_margin(level, remaining_counts, check_count) if remaining_counts else 0.0
    lowest_coverage = float(scipy.special.betaincinv(rank, count + 1 - rank, LEVEL / 2 / check_count))
    return max(level - lowest_coverage, 0) / math.sqrt(len(patient_counts))


def _get_sign(kind: str) -> int:
    """Return 1 if a guarantee of that `kind` is an upper bound, and -1 if it is a lower bound."""
    return 1 if kind == "error" else -1


def evaluate_subproblem_guarantee(
    guarantees: Sequence[Promise],
    parts: Sequence[Rows],
    classes: Sequence[str],
    replicate_count: int,
    finding_count: int = 1,
) -> tuple[Outcome, bootstrap.Estimate | None]:
    """Return the outcome for one label or finding, and for a referral rule the fraction of cases not referred.

    `guarantees` has each fold's guarantee. Estimates are means over `parts`, which are several if each fold predicted
    every case. `finding_count` findings are checked together.
    """
    guarantee = guarantees[0]
    class_indices: dict[str, int | None] = {"": guarantee.positive}
    if guarantee.class_patients:
        class_indices = {name: index for index, name in enumerate(classes)}
    statistics: dict[str, bootstrap.Statistic] = {
        f"{field} {name}": functools.partial(_compute_rate, guarantee.kind, class_index, field == "observed")
        for name, class_index in class_indices.items()
        for field in ("observed", "by_case")
    }
    if guarantee.kind != "coverage":
        statistics["kept"] = lambda rows, weights: rows.mean("kept", weights, lambda: ~np.asarray(rows.referred))
    part_estimates = [bootstrap.estimate_statistics(rows, statistics, replicate_count) for rows in parts]
    estimates = {
        name: bootstrap.average_estimates([by_name[name] for by_name in part_estimates]) for name in statistics
    }
    kept_fraction = estimates.get("kept")

    check_count = finding_count * len(class_indices)
    outcomes: dict[str, Outcome] = {}
    for name, class_index in class_indices.items():
        margin = 0.0
        if guarantee.confidence is None:
            patient_counts = [_count_patients(fold_guarantee, class_index) for fold_guarantee in guarantees]
            margin = compute_calibration_margin(guarantee.level, patient_counts, check_count)
        observed = estimates[f"observed {name}"].to_dict(_NO_CASES_REASON)
        outcomes[name] = {
            "observed": observed,
            "by_case": estimates[f"by_case {name}"].to_dict(_NO_CASES_REASON),
            "verdict": compute_verdict(guarantee.kind, guarantee.level, observed, check_count, margin),
        }
        if kept_fraction is not None:
            outcomes[name]["kept"] = kept_fraction.to_dict()
            if not kept_fraction.value:
                outcomes[name]["verdict"] = NOTHING_KEPT
    return select_worst(guarantee.kind, outcomes), kept_fraction


def _count_patients(guarantee: Promise, class_index: int | None) -> int:
    """Return the number of calibration patients: those of one class if `guarantee` holds for each class."""
    return guarantee.class_patients[class_index or 0] if guarantee.class_patients else guarantee.patients


def _compute_rate(kind: str, class_index: int | None, by_group: bool, rows: Rows, weights: np.ndarray) -> np.ndarray:
    """Return the guaranteed rate in each resample, among the cases of `class_index` or else all.

    If `by_group`, each group has the weight 1, divided equally among its cases of that class.
    """

    def compute_terms() -> tuple[np.ndarray, np.ndarray]:
        case_weights = np.ones(len(rows.labels)) if class_index is None else (rows.labels == class_index).astype(float)
        if by_group:
            case_weights /= np.maximum(np.bincount(rows.groups, case_weights), 1)[rows.groups]
        if kind == "coverage":
            return case_weights * np.asarray(rows.sets)[np.arange(len(rows.labels)), rows.labels], case_weights
        referred_mask = np.asarray(rows.referred)
        if kind == "sensitivity":
            return case_weights * (rows.right | referred_mask), case_weights
        return case_weights * (~referred_mask & ~rows.right), case_weights * ~referred_mask

    numerators, denominators = rows.once("terms", compute_terms)
    return ratio(rows.mean("numerator", weights, numerators.copy), rows.mean("denominator", weights, denominators.copy))
