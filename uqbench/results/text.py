"""Format numbers and names as text. Sentences that make a claim about them belong in `statements`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

METRIC_TITLES = {
    "accuracy": "Accuracy",
    "kappa": "Kappa",
    "ece": "ECE",
    "uncertainty_auc": "Uncertainty-AUC",
    "augrc": "AUGRC",
    "auroc": "AUROC",
    "nll": "NLL",
}
"""The column titles of the main metrics, by metric name."""
METRIC_TITLES_BY_SET_KIND = {
    "ood": {"ood_auroc": "OOD AUROC", "fpr95": "FPR95"},
    "mixture": {"augrc": "AUGRC", "uncertainty_auc": "Uncertainty-AUC", "aurc": "AURC"},
}
"""The metrics and column titles of the kinds of evaluation set that do not show the main metrics."""
SET_KIND_LABELS = {"test": "internal", "external": "external", "shift": "shifted", "ood": "OOD", "mixture": "mixed"}
"""The label of each kind of evaluation set."""
_ACRONYM_METRICS = ("auprc", "aurc", "npv", "mad", "rmse")


def format_metric_title(name: str) -> str:
    """Return the display title of the metric `name`."""
    if name in _ACRONYM_METRICS:
        return name.upper()
    default_title = name.replace("_", " ").capitalize().replace(" ece", " ECE")
    return (METRIC_TITLES | METRIC_TITLES_BY_SET_KIND["ood"]).get(name, default_title)


def format_decimal(value: float | None) -> str:
    """Format `value` with three decimal places, or as "undefined" if it is None."""
    return "undefined" if value is None else f"{value:.3f}"


def format_estimate(estimate: Mapping[str, Any] | None) -> str:
    """Format `estimate` as "value (low to high)", without the interval if it has none. None gives an empty string."""
    if not estimate:
        return ""
    interval = "" if estimate["low"] is None else f" ({estimate['low']:.3f} to {estimate['high']:.3f})"
    return format_decimal(estimate["value"]) + interval


def format_setting_value(value: object) -> str:
    """Format a setting's `value` in the syntax of `--set`."""
    if isinstance(value, list):
        return ",".join(map(format_setting_value, value))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def format_row_modifiers(row: Mapping[str, Any]) -> str:
    """Format the transforms, dropped or frozen stages, non-default settings and flags of a leaderboard `row`."""
    settings = [
        f"{name}={format_setting_value(value)}" for name, value in (row.get("cut", {}) | row["settings"]).items()
    ]
    return " ".join([*row["transforms"], *settings, *(f"[{flag}]" for flag in row["flags"])])


def format_entry_name(row: Mapping[str, Any]) -> str:
    """Format the full name of a leaderboard `row`: its model, method and variant."""
    return f"{row['model']} {row['uq']} {format_row_modifiers(row)}".strip()


def format_grouped_set_names(names: Sequence[str]) -> str:
    """Join the `names` of evaluation sets, grouping the strengths of one shift, as in "noise-0.03/0.08"."""
    strengths_by_prefix: dict[str, list[str]] = {}
    for name in names:
        match = re.fullmatch(r"(.+-)([\d.]+)", name)
        prefix, strength = match.groups() if match else (name, "")
        strengths_by_prefix.setdefault(prefix, []).append(strength)
    return ", ".join(prefix + "/".join(strengths) for prefix, strengths in strengths_by_prefix.items())


def join_names(names: Sequence[str]) -> str:
    """Return `names` as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def format_mean_count(count: float) -> str:
    """Format `count`, with one decimal place if it is a mean over folds that is not an integer."""
    return f"{count:,.1f}".removesuffix(".0")


def format_count(count: int, noun: str) -> str:
    """Return `count` and `noun`, in the plural unless `count` is 1."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
