"""Builds the record of a derived run."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from uqbench.config import provenance
from uqbench.config.defaults import BASELINE_METHOD
from uqbench.config.run_config import get_changed_settings
from uqbench.data.columns import FILE_PROPERTY_KEYS, is_impersonal
from uqbench.nn.method import SITE_PARTS
from uqbench.results import record
from uqbench.results.adaptation import Adaptation, CurvePoint, GuaranteeSize
from uqbench.results.fold_artifacts import SITE_FLAG
from uqbench.scoring import bootstrap, differences, scorecard, subgroups
from uqbench.scoring.base_rows import BaseRows
from uqbench.scoring.json_types import MetricEstimate
from uqbench.sites.fitting import SiteFitter
from uqbench.sites.methods import NO_CHANGE, get_rule_role
from uqbench.sites.validation import SiteScores
from uqbench.targets.base import DecisionRules
from uqbench.task.prediction import Prediction
from uqbench.util import files

_CHANGE_METRICS = ("accuracy", "sensitivity", "specificity", "nll")


def build_derived_record(
    fitter: SiteFitter,
    scores: SiteScores,
    fitted_prediction: Prediction,
    rules: DecisionRules,
    notes: Sequence[str],
    learning_curve: list[CurvePoint],
    guarantee_sizes: list[GuaranteeSize],
) -> record.Record:
    """Return the record, which has one fold.

    fitted_prediction: the final fit's prediction of the cases that it was fitted on.
    rules: the thresholds and guarantees of that fit.
    """
    source = fitter.source
    site = fitter.site
    fit = scores.final.fit
    parent = Adaptation(
        source=source.path.name,
        fold=source.fold_index,
        site=site.name,
        methods=[choice.name for choice in fit.choices],
        uses_labels=fitter.methods.uses_labels,
        patients=len(np.unique(site.groups[_get_used_indices(fitter, scores)])),
        scoring=scores.scheme,
        candidates=scores.final.candidate_losses,
        metrics_before={},
        changes={},
        learning_curve=learning_curve,
        guarantee_sizes=guarantee_sizes,
    )
    fields = {
        **_make_config_fields(fitter, scores),
        "data": _make_data_fields(fitter),
        "split": record.SplitSummary(f"adapted, {parent.scoring}" if scores.after else "adapted", leaks=False),
        "scored_on": "test",
        "uncertainty": fit.composition.uncertainty,
        "notes": list(dict.fromkeys([*site.notes, *fitter.methods.notes, *notes, *fitted_prediction.notes])),
        "cost": {},
        "diagnostics": [files.to_json_values({"fold": 0, **fitted_prediction.figures})],
        "provenance": provenance.collect_provenance(fitter.methods.plan.methods),
        "parent": parent,
    }
    if not (scores.after and scores.before):
        return record.build_unscored_record(fitter.target, rules, **fields)
    parent.metrics_before, parent.changes = _compare_with_parent(scores.after.rows, scores.before.rows)
    rows = scores.after.rows
    case_indices = scores.after.ids.tolist()
    subgroup_columns = {
        key: [cells[index] for index in case_indices]
        for key, cells in site.meta.items()
        if is_impersonal(key) and key not in FILE_PROPERTY_KEYS
    }
    fields["by_group"] = fitter.target.score_by_group(rows, rows.groups)
    fields["subgroups"] = subgroups.score_columns(rows, subgroup_columns)
    single_fold = np.zeros(len(case_indices), int)
    return record.build_record(fitter.target, rows, scores.after.scores, single_fold, rules, **fields)


def _get_used_indices(fitter: SiteFitter, scores: SiteScores) -> np.ndarray:
    """Return the cases of the final fit; only the labelled ones, if it uses labels."""
    indices = scores.final.fit_indices
    return np.asarray(indices[fitter.labelled_mask[indices]]) if fitter.methods.uses_labels else indices


def _make_config_fields(fitter: SiteFitter, scores: SiteScores) -> dict[str, Any]:
    """Return the fields that name the model, the methods and their settings: the parent's, and then the site's."""
    plan = fitter.methods.plan
    choices = scores.final.fit.choices
    names = [choice.name for choice in choices]

    def select_settings(settings: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in settings.items() if key.rpartition(".")[0] in names}

    fields: dict[str, Any] = {"model": "predictions", "transforms": [], "settings": {}, "changed": {}}
    flags = ["external"]
    parent_names = []
    if run := fitter.source.run:
        fields = {name: getattr(run.record, name) for name in fields}
        flags = list(run.record.flags)
        parent_names = [choice.name for choice in run.plan.methods if not get_rule_role(choice.make())]
        if names and parent_names == [BASELINE_METHOD]:
            parent_names = []
    if any(choice.make().has(part) for choice in choices for part in SITE_PARTS):
        flags.append(SITE_FLAG)
    return fields | {
        "code": "",
        "uq": "+".join([*parent_names, *names]) or NO_CHANGE,
        "seed": fitter.seed,
        "settings": fields["settings"] | select_settings(plan.get_public_settings()),
        "changed": fields["changed"] | select_settings(get_changed_settings(plan)),
        "flags": flags,
    }


def _make_data_fields(fitter: SiteFitter) -> dict[str, Any]:
    traits = fitter.source.traits
    class_counts = fitter.target.compute_class_mask(fitter.site.labels).sum(0).tolist()
    run = fitter.source.run
    return {
        "name": fitter.site.name,
        "classes": dict(zip(traits.classes, class_counts, strict=True)),
        "positive": run.record.data.positive if run else traits.positive,
        **fitter.target.to_record_fields(),
        "ordered": traits.ordered,
        "unit": fitter.site.unit,
        "synthetic": bool(run and run.record.data.synthetic),
        "fingerprint": fitter.site.fingerprint,
    }


def _compare_with_parent(
    rows: BaseRows, parent_rows: BaseRows
) -> tuple[dict[str, MetricEstimate], dict[str, MetricEstimate]]:
    """Return the metrics of `parent_rows`, and the paired differences of `rows` from them."""
    replicate_count = bootstrap.QUICK_REPLICATE_COUNT
    before, metrics_before = scorecard.estimate_metrics(parent_rows, scorecard.get_metric_specs(), replicate_count)
    after, _ = scorecard.estimate_metrics(rows, _CHANGE_METRICS, replicate_count)
    changes = {}
    for name, estimate in after.items():
        entries = [
            differences.Scores({0: entry.value}, entry.replicates - entry.value) for entry in (estimate, before[name])
        ]
        if np.isfinite(estimate.value - before[name].value):
            changes[name] = differences.compare_pairs(entries, rows.n_groups).get_estimate(0)
    return metrics_before, changes
