"""The tables of a run's report."""

from uqbench.reporting import adaptation, run_summary
from uqbench.reporting.run_summary import Table
from uqbench.results.record import Record
from uqbench.results.set_parts import ClassScores
from uqbench.results.text import format_decimal, format_estimate, format_metric_title, format_setting_value


def build_report_tables(record: Record, class_table: Table, subgroup_table: Table) -> dict[str, Table]:
    """Return the tables that follow the table of metrics, by heading. The page omits a table that has no rows."""
    score_rows = [[name, format_decimal(value)] for name, value in record.uncertainty_auc_by_score.items()]
    return {
        **_tabulate_adaptation(record),
        "By finding": run_summary.tabulate_findings(record, all_intervals=True),
        "Decision rules by finding": run_summary.tabulate_finding_rules(record),
        "Under each shift": run_summary.tabulate_shifts(record),
        "Out of distribution": run_summary.tabulate_ood_scores(record),
        "By class": class_table,
        **_tabulate_external_classes(record),
        "Referring uncertain cases": _tabulate_referral_rules(record),
        "Uncertainty-AUC by score": [["Score", "Uncertainty-AUC"], *score_rows],
        "By subgroup": subgroup_table,
        "Settings": tabulate_settings(record),
    }


def tabulate_classes(by_class: ClassScores, noun: str = "class") -> Table:
    """Return a table of the case count and the rates of each class or finding. `noun` is the first column's title."""
    rates = list(dict.fromkeys(name for scores in by_class.values() for name in scores if name != "n_cases"))
    rows = [
        [name, f"{scores['n_cases']:,}", *(format_decimal(scores.get(rate)) for rate in rates)]
        for name, scores in by_class.items()
    ]
    return [[noun.capitalize(), "Cases", *map(format_metric_title, rates)], *rows]


def _tabulate_adaptation(record: Record) -> dict[str, Table]:
    """Return the tables of a derived run, which refer to its own site and not to another set."""
    if record.scored_on != "test":
        return {}
    return {
        "Before and after adaptation": adaptation.tabulate_changes(record),
        "Learning curve": adaptation.tabulate_learning_curve(record),
    }


def _tabulate_external_classes(record: Record) -> dict[str, Table]:
    """Return the table of classes or findings of each external set, by heading."""
    noun = record.target.class_noun
    return {
        f"By {noun} at {name} (external)": tabulate_classes(scores.by_class, noun)
        for name, scores in record.sets.items()
        if name != record.scored_on
    }


def _tabulate_referral_rules(record: Record) -> Table:
    metrics = list(next(iter(record.referral.values()), ()))
    rows = [
        [run_summary.format_rule_title(record, rule_name), *(format_estimate(estimates[metric]) for metric in metrics)]
        for rule_name, estimates in record.referral.items()
    ]
    return [["Rule", *map(format_metric_title, metrics)], *rows]


def tabulate_settings(record: Record) -> Table:
    """Return a table of the run's settings, and of when and where it ran."""
    provenance = {name: getattr(record.provenance, name) for name in ("created", "device", "precision")}
    settings = {**record.settings, **provenance}
    rows = [[name, format_setting_value(value)] for name, value in settings.items() if value is not None]
    return [["Setting", "Value"], *rows]
