"""The title, tables and sentences that summarise a record, for the terminal and the report."""

import math
import statistics
from collections.abc import Iterator, Mapping
from typing import Any

from uqbench.leaderboards.set_tables import build_set_table
from uqbench.leaderboards.tables import format_heading
from uqbench.results import statements
from uqbench.results.record import Record, to_builtins
from uqbench.results.set_summaries import summarise_sets
from uqbench.results.text import METRIC_TITLES_BY_SET_KIND, format_decimal, format_estimate, format_metric_title
from uqbench.scoring.subgroups import compute_gaps

Estimate = Mapping[str, Any]
"""A metric's `value`, and the `low` and `high` end of its interval."""
SubgroupScores = Mapping[str, Mapping[str, Any]]
"""For each metadata column, the scores of each of its values."""
Table = list[list[str]]
"""A header, and then rows of cells."""

LEADING_METRIC_COUNT = 4
_VALIDATION_RULE = "validation threshold"
_FINDING_METRIC_ABBREVIATIONS = {
    "auroc": "AUROC",
    "auprc": "AUPRC",
    "sensitivity": "Sens.",
    "specificity": "Spec.",
    "ece": "ECE",
    "uncertainty_auc": "U-AUC",
}
_CLASS_RATE_TITLES = {"sensitivity": "sensitivity", "specificity": "specificity", "precision": "precision", "f1": "F1"}


def format_title(record: Record) -> str:
    """Return a title that names the model, the method and the data."""
    entry_name = record.model if record.uq == "external" else f"{record.model} with {record.uq}"
    fields = to_builtins(record)
    if is_on_other_set(record):
        fields |= {"set": record.scored_on, "kind": record.sets[record.scored_on].kind}
    return f"{entry_name} on {format_heading(fields)}"


def format_rule_title(record: Record, rule_name: str) -> str:
    """Return the description of the referral rule whose key in `record.referral` is `rule_name`."""
    if rule_name == _VALIDATION_RULE:
        if record.has_referral_guarantee:
            return "The guarantee's referral rule"
        if record.uq == "external":
            return "The input table's refer column"
        return f"A threshold set on {statements.describe_threshold_cases(record)}"
    fraction = float(rule_name.split()[-1])
    max_entropy = math.log(record.target.output_shape[-1])
    return f"Entropy above {fraction * max_entropy:.3f} nats, which is {fraction:g} of its maximum"


def tabulate_metrics(record: Record, *, all_metrics: bool = False) -> Table:
    """Return a table of the target's leading and secondary metrics, followed by the others if `all_metrics`."""
    target = record.target
    remarks = target.get_metric_remarks() | {"uncertainty_auc": f"by {record.uncertainty}"}
    if record.ece_floor is not None:
        remarks["ece"] = f"{record.ece_floor:.3f} if perfectly calibrated"
    metrics = [*target.main_metrics[:LEADING_METRIC_COUNT], *target.secondary_metrics]
    if all_metrics:
        metrics.extend(record.metrics)
    table = [["Metric", "Value", "95% interval", ""]]
    for metric in dict.fromkeys(metrics):
        if estimate := record.metrics.get(metric):
            interval = "" if estimate["low"] is None else f"{estimate['low']:.3f} to {estimate['high']:.3f}"
            remark = estimate.get("reason", remarks.get(metric, ""))
            table.append([format_metric_title(metric), format_decimal(estimate["value"]), interval, remark])
    return table


def tabulate_subgroups(record: Record, subgroups: SubgroupScores) -> Table:
    """Return a table of the summary metrics for each value of each column of `subgroups`, and each column's gaps."""
    metrics = record.target.summary_metrics
    table = [["Subgroup", *map(format_metric_title, metrics), "ECE if calibrated"]]
    for column, scores_by_value in subgroups.items():
        for value, scores in scores_by_value.items():
            cells = [format_estimate(scores["metrics"].get(metric)) for metric in metrics]
            floor = scores.get("ece_floor")
            table.append(
                [f"{column}: {value} ({scores['n_cases']:,} cases)", *cells, format_decimal(floor) if floor else ""]
            )
        if hidden_count := record.n_cases - sum(scores["n_cases"] for scores in scores_by_value.values()):
            table.append([f"{column}: values too rare to show ({hidden_count:,} cases)", *[""] * (len(metrics) + 1)])
        if gap_by_metric := compute_gaps({value: scores["metrics"] for value, scores in scores_by_value.items()}):
            cells = [format_estimate(gap_by_metric.get(metric, {}).get("gap")) for metric in metrics]
            table.append([f"{column}: highest minus lowest", *cells, ""])
    return [row[:-1] for row in table] if record.ece_floor is None else table


def tabulate_findings(record: Record, *, all_intervals: bool = False) -> Table:
    """Return a table of the scored findings. Unless `all_intervals`, titles are short and only AUROC has intervals."""
    metrics = _FINDING_METRIC_ABBREVIATIONS
    titles = map(format_metric_title, metrics) if all_intervals else metrics.values()
    table = [["Finding", "Cases", *titles]]
    for name, finding in record.findings.items():
        if finding.left_out:
            continue
        row = [name, f"{finding.n_positive:,}"]
        for metric in metrics:
            estimate = record.by_finding[name][metric]
            row.append(
                format_estimate(estimate) if all_intervals or metric == "auroc" else format_decimal(estimate["value"])
            )
        table.append(row)
    return table


def tabulate_finding_rules(record: Record) -> Table:
    """Return a table of each finding's cutoff and referral, as means over the folds, and its guarantee's verdict."""
    header = ["Finding", "Decision threshold", "Referred", "Retained accuracy"]
    has_guarantee = record.promise and not is_on_other_set(record)
    if has_guarantee:
        header.append("Guarantee")
    table = [header]
    for name, finding in record.findings.items():
        if finding.referral:
            cutoff = format_decimal(statistics.fmean(finding.cutoffs)) if finding.cutoffs else ""
            cells = [format_estimate(finding.referral[metric]) for metric in ("referred", "retained_accuracy")]
            if has_guarantee:
                cells += statements.describe_finding_guarantee(record, name)
            table.append([name, cutoff, *cells])
    return table


def tabulate_sets(record: Record, *, compact: bool = False) -> Table:
    """Return the table of internal against external results. `compact` is that of `build_set_table`."""
    return build_set_table(summarise_sets(record), record.target, compact=compact)


def is_on_other_set(record: Record) -> bool:
    """Return whether `record` is from `set_run.select_set`, so that its folds' scores are those of another set."""
    return record.scored_on in record.sets


def tabulate_ood_scores(record: Record) -> Table:
    """Return a table of how well each uncertainty score detects each out-of-distribution set, the headline first."""
    table = [["Out of distribution", "Score", *METRIC_TITLES_BY_SET_KIND["ood"].values()]]
    for set_name, scores in record.sets.items():
        for score_name in sorted(scores.by_score, key=lambda name: name != record.uncertainty):
            score_title = f"{score_name} (headline)" if score_name == record.uncertainty else score_name
            table.append([set_name, score_title, *map(format_estimate, scores.by_score[score_name].values())])
    return table


def tabulate_shifts(record: Record) -> Table:
    """Return a table with one row for each type and strength of shift."""
    metrics = record.target.set_metrics[:3]
    table = [["Shift", *map(format_metric_title, metrics), "Mean uncertainty"]]
    for shift in record.shift:
        values = [shift.metrics[metric]["value"] for metric in metrics]
        table.append([f"{shift.kind} {shift.strength:g}", *map(format_decimal, [*values, shift.mean_uncertainty])])
    return table


def get_ood_estimates(record: Record) -> dict[str, tuple[Estimate, Estimate]]:
    """Return the AUROC and FPR95 of each out-of-distribution set, by name."""
    estimates: dict[str, tuple[Estimate, Estimate]] = {}
    if record.ood:
        estimates[record.ood.data] = (record.ood.auroc, record.ood.fpr95)
    for name, scores in record.sets.items():
        if scores.kind == "ood":
            estimates[name] = (scores.metrics["ood_auroc"], scores.metrics["fpr95"])
    return estimates


def describe_supplementary_results(record: Record) -> Iterator[str]:
    """Yield the sentences that follow the tables, with the results that the tables do not show."""
    yield from statements.describe_operating_point(record)
    yield from _describe_classes(record)
    if len(record.folds) > 1 and not is_on_other_set(record):
        metric = record.target.main_metrics[0]
        fold_values = ", ".join(format_decimal(fold.metrics.get(metric)) for fold in record.folds)
        yield f"{format_metric_title(metric)} by fold: {fold_values}."
    yield from statements.describe_group_scores(record)
    yield from statements.describe_run_guarantee(record)
    yield from _describe_referral(record)
    yield from _describe_label_ambiguity(record)
    subgroups = {column: to_builtins(scores.values) for column, scores in record.subgroups.items()}
    yield from statements.describe_subgroup_gaps(subgroups)
    for name, (auroc, fpr95) in get_ood_estimates(record).items():
        yield statements.describe_ood_confidence(name, auroc, fpr95)
    for scores in record.sets.values():
        yield from scores.notes
    yield from _describe_diagnostics_and_modifications(record)
    yield from statements.describe_run_cost(record)


def _describe_classes(record: Record) -> Iterator[str]:
    """Yield the findings that are not scored, and each class's rates if the data name no positive class."""
    for name, finding in record.findings.items():
        if finding.left_out:
            yield f"{name} is left out, as {finding.left_out}."
    if record.target.get_default_positive() and not record.data.positive:
        for name, scores in record.by_class.items():
            rates = ", ".join(f"{label} {format_decimal(scores[rate])}" for rate, label in _CLASS_RATE_TITLES.items())
            yield f"With {name} as the positive class: {rates}."


def _describe_referral(record: Record) -> Iterator[str]:
    """Yield the outcome of the run's referral rule, unless the sentences on its guarantee state it."""
    estimates = record.referral.get(_VALIDATION_RULE)
    if record.has_referral_guarantee or not estimates:
        return
    averaging_scope = record.target.averaging_scope
    suffix = f", as means over the {averaging_scope}" if averaging_scope else ""
    yield (
        f"{format_rule_title(record, _VALIDATION_RULE)} refers {estimates['referred']['value']:.0%}, "
        f"and accuracy on the rest is {format_estimate(estimates['retained_accuracy'])}{suffix}."
    )


def _describe_label_ambiguity(record: Record) -> Iterator[str]:
    """Yield how uncertainty relates to the ambiguous cases and to the readers' disagreement."""
    if ambiguous := record.ambiguous:
        yield (
            f"Uncertainty on {ambiguous.n_cases:,} {record.data.ambiguous} cases averages "
            f"{ambiguous.mean_uncertainty:.3f}, against {ambiguous.mean_uncertainty_labelled:.3f} on labelled ones; "
            f"AUC {format_estimate(ambiguous.auc)}."
        )
    if disagreement := record.disagreement:
        correlation = format_estimate(disagreement.spearman)
        yield f"Rank correlation of uncertainty with the readers' disagreement: {correlation}."


def _describe_diagnostics_and_modifications(record: Record) -> Iterator[str]:
    """Yield the Markov chain diagnostics, the effect of int8 quantisation, and the dropped or fixed stages."""
    if diagnostics := [entry for entry in record.diagnostics if entry.get("rhat") and entry.get("ess")]:
        max_rhat = max(entry["rhat"] for entry in diagnostics)
        min_ess = min(entry["ess"] for entry in diagnostics)
        divergence_count = sum(entry.get("divergences", 0) for entry in diagnostics)
        yield f"Chains: R-hat at most {max_rhat:.3f}, ESS at least {min_ess:.0f}, {divergence_count} divergences."
    if int8 := record.int8:
        yield (
            f"The scores are those of the int8 backbone: {int8['int8_bytes'] / 1e6:.1f} MB and "
            f"{int8['int8_ms']:.2f} ms per image on the CPU, against {int8['float_bytes'] / 1e6:.1f} MB and "
            f"{int8['float_ms']:.2f} ms in fp32."
        )
    if record.cut:
        dropped_count = record.cut.get("model.dropped_stages", 0)
        fixed_count = record.cut.get("model.fixed_stages", 0)
        yield (
            f"Stages dropped: {dropped_count} (model.dropped_stages). Not trained: {fixed_count} (model.fixed_stages)."
        )
