"""The checks that decide whether a model is usable at an external site, from its own scores there."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from uqbench.results.board_types import SetSummary
from uqbench.results.text import format_decimal, join_names
from uqbench.scoring.rows import MIN_CASE_COUNT

USABLE = "yes"
UNUSABLE = "no"
INCONCLUSIVE = "inconclusive"
POOR_ECE = 0.1
"""An ECE above this is poor."""
MIN_SENSITIVITY = 0.5
MAX_METRIC_DROP = 0.05
"""The largest decrease from the internal test set that is accepted."""
IMBALANCED_FRACTION = 0.8
"""From this frequency of the most common class, a model that is tuned to detect the others is less accurate than a
constant guess. They are then compared by kappa, which is 0 for any constant guess."""
_MAX_NAMED_CLASSES = 4

type Estimates = Mapping[str, Mapping[str, Any]]


class Problem(NamedTuple):
    """A check that did not pass. `verdict` is `UNUSABLE` or `INCONCLUSIVE`, and `reason` is a clause."""

    verdict: str
    reason: str


def find_site_problems(site: SetSummary, test: SetSummary, positive: str | None) -> list[Problem]:
    """Return the checks that `site` does not pass.

    test: the summary of the same model on the internal test set.
    positive: the name of the positive class, if there is one.
    """
    problems = list(check_discrimination(site))
    if site["by_finding"]:
        problems += _check_findings(site, test)
    else:
        problems += _check_classes(site, positive)
        metric_names = ["accuracy", "sensitivity", "specificity"] if positive else ["accuracy"]
        for name in metric_names:
            problems += _check_drop(name, site["metrics"], test["metrics"], name)
    ece = site["metrics"]["ece"]
    if (ece["value"] or 0) > POOR_ECE:
        if ece["low"]:
            problems.append(Problem(UNUSABLE, f"it is not calibrated (ECE above {POOR_ECE})"))
        else:
            problems.append(Problem(INCONCLUSIVE, f"its ECE is above {POOR_ECE}, although that may be chance"))
    if site["guarantee_broken"]:
        problems.append(Problem(UNUSABLE, "its guarantee is broken"))
    return problems


def decide_verdict(problems: list[Problem]) -> str:
    """Return the worst verdict of `problems`, or `USABLE` if there are none."""
    verdicts = {problem.verdict for problem in problems}
    return next((verdict for verdict in (UNUSABLE, INCONCLUSIVE) if verdict in verdicts), USABLE)


def list_unchecked_classes(site: SetSummary) -> list[str]:
    """Return the classes or findings that have too few cases at `site` to be checked."""
    if site["by_finding"]:
        return [name for name, metrics in site["by_finding"].items() if metrics["auroc"]["value"] is None]
    return [name for name, rates in site["by_class"].items() if rates["n_cases"] < MIN_CASE_COUNT]


def is_compared_by_kappa(summary: SetSummary) -> bool:
    """Return whether kappa replaces accuracy: the classes are imbalanced, or a cutoff trades accuracy for a rate."""
    return summary.get("has_operating_point", False) or (summary["constant_accuracy"] or 1) >= IMBALANCED_FRACTION


def check_discrimination(summary: SetSummary) -> Iterator[Problem]:
    """Yield a problem unless the model is significantly better than a constant guess on the set of `summary`."""
    metrics = summary["metrics"]
    constant_accuracy = summary["constant_accuracy"]
    if summary["by_finding"]:
        yield from _check_above(metrics["auroc"], 0.5, "its mean AUROC", "that of a constant guess, 0.5")
    elif constant_accuracy is not None and not is_compared_by_kappa(summary):
        yield from _check_above(metrics["accuracy"], constant_accuracy, "its accuracy", "that of a constant guess")
    elif constant_accuracy != 1:
        yield from _check_above(metrics["kappa"], 0, "its kappa", "that of a constant guess, 0")


def _check_above(estimate: Mapping[str, Any], bound: float, subject: str, bound_name: str) -> Iterator[Problem]:
    if estimate["value"] is not None and estimate["value"] <= bound:
        relation = "below" if estimate["value"] < bound else "equal to"
        yield Problem(UNUSABLE, f"{subject} is {relation} {bound_name}")
    elif estimate["low"] is None or estimate["low"] <= bound:
        yield Problem(INCONCLUSIVE, f"{subject} is not significantly above {bound_name}")


def _check_classes(site: SetSummary, positive: str | None) -> Iterator[Problem]:
    """Yield the classes that are mostly missed, and the reasons why that cannot be checked."""
    by_class = site["by_class"]
    unchecked_names = list_unchecked_classes(site)
    if not any("sensitivity" in rates for rates in by_class.values()):
        sensitivity = site["metrics"]["sensitivity"]["value"]
        if sensitivity is not None and sensitivity < MIN_SENSITIVITY:
            yield Problem(UNUSABLE, f"it misses most cases of {positive or 'at least one class'}")
        yield Problem(INCONCLUSIVE, "the record has no per-class scores for the site, which a run's report adds")
        return
    sensitivities = {name: rates["sensitivity"] for name, rates in by_class.items() if name not in unchecked_names}
    yield from _check_sensitivities(sensitivities)
    if positive in unchecked_names or len(sensitivities) < 2:
        names = _join_some_names(unchecked_names)
        yield Problem(INCONCLUSIVE, f"the site has fewer than {MIN_CASE_COUNT} cases of {names}")


def _check_findings(site: SetSummary, test: SetSummary) -> Iterator[Problem]:
    unchecked_names = list_unchecked_classes(site)
    scored_findings = {name: metrics for name, metrics in site["by_finding"].items() if name not in unchecked_names}
    yield from _check_sensitivities({name: item["sensitivity"]["value"] or 0 for name, item in scored_findings.items()})
    for name, metrics in scored_findings.items():
        if len(scored_findings) > 1:
            yield from _check_above(metrics["auroc"], 0.5, f"its AUROC for {name}", "0.5")
        yield from _check_drop("auroc", metrics, test["by_finding"].get(name, {}), f"AUROC for {name}")
        yield from _check_drop("sensitivity", metrics, test["by_finding"].get(name, {}), f"sensitivity for {name}")


def _check_sensitivities(sensitivities: Mapping[str, float]) -> Iterator[Problem]:
    missed_names = sorted(
        (name for name, value in sensitivities.items() if value < MIN_SENSITIVITY), key=sensitivities.__getitem__
    )
    if missed_names:
        texts = [f"{1 - sensitivities[name]:.0%} of the cases of {name}" for name in missed_names]
        yield Problem(UNUSABLE, f"it misses {_join_some_names(texts)}")


def _check_drop(metric: str, site_metrics: Estimates, test_metrics: Estimates, title: str) -> Iterator[Problem]:
    """Yield a problem if `metric` is more than `MAX_METRIC_DROP` lower at the site than on the internal test set."""
    site = site_metrics[metric]
    test = test_metrics.get(metric, site)  # A run that was adapted without labels has no test metrics.
    if site["value"] is None or test["value"] is None or test["value"] - site["value"] <= MAX_METRIC_DROP:
        return
    reason = f"its {title} falls from {format_decimal(test['value'])} to {format_decimal(site['value'])}"
    if site["high"] is not None and test["low"] is not None and site["high"] < test["low"]:
        yield Problem(UNUSABLE, reason)
    else:
        yield Problem(INCONCLUSIVE, f"{reason}, although that may be chance")


def _join_some_names(names: list[str]) -> str:
    remaining_count = len(names) - _MAX_NAMED_CLASSES
    return join_names([*names[:_MAX_NAMED_CLASSES], f"{remaining_count} more"] if remaining_count > 0 else names)
