"""Checks that a site has the patients and classes that an adaptation needs."""

from collections.abc import Sequence

import numpy as np

from uqbench.results.text import join_names
from uqbench.sites.cases import PredictedCases, SourceModel
from uqbench.sites.methods import SiteMethods
from uqbench.util.errors import UqbenchError, unknown

MIN_PATIENT_COUNT = 10
MIN_DRAWN_PATIENT_COUNT = 5
"""The minimum number of patients on either side of a draw for `--labels`."""


def check_site(
    source: SourceModel,
    site: PredictedCases,
    methods: SiteMethods,
    patient_counts: Sequence[int],
    absent_classes: Sequence[str],
) -> list[str]:
    """Raise `UqbenchError` if `methods` cannot be fitted and scored on `site`, and otherwise return notes on it."""
    target = source.traits.target
    labelled_count = len(np.unique(site.groups[target.compute_labelled_mask(site.labels)]))
    noun = "patients" if site.unit == "patient" else "independent cases"
    actual_count = labelled_count if methods.uses_labels else len(np.unique(site.groups))
    if actual_count < MIN_PATIENT_COUNT:
        qualifier = "labelled " if methods.uses_labels else ""
        raise UqbenchError(
            f"{site.name} has too few {qualifier}{noun}: {actual_count}; adapt needs at least {MIN_PATIENT_COUNT}."
        )
    max_count = labelled_count - MIN_DRAWN_PATIENT_COUNT
    if patient_counts and max(patient_counts) > max_count:
        raise UqbenchError(
            f"--labels is {max(patient_counts)}, but {site.name} has {labelled_count} labelled {noun}, of which "
            f"{MIN_DRAWN_PATIENT_COUNT} are needed for scoring. Lower it, or omit it to fit on all of them."
        )
    for name in absent_classes:
        if name not in target.classes:
            raise unknown(target.class_noun, name, target.classes)
    if methods.uses_labels:
        return _check_classes(source, site, absent_classes)
    if methods.list_methods("fit_decision_rule") and not target.compute_labelled_mask(source.validation.labels).any():
        raise UqbenchError(f"{source.path} has no labels, on which the operating point would be fitted.")
    return []


def _check_classes(source: SourceModel, site: PredictedCases, absent_classes: Sequence[str]) -> list[str]:
    """Raise if a class has no labelled case and is not declared absent. A finding may have none, unless all do."""
    target = source.traits.target
    class_counts = target.compute_class_mask(site.labels).sum(0)
    missing_names = [name for name, count in zip(target.classes, class_counts, strict=True) if not count]
    if not missing_names:
        return []
    problem = f"No labelled case of {site.name} has {join_names(list(map(repr, missing_names)))}"
    min_class_count = 1 if source.traits.findings else 2
    if len(target.classes) - len(missing_names) < min_class_count:
        raise UqbenchError(f"{problem}, so nothing can be fitted. Label patients of each {target.class_noun}.")
    if not source.traits.findings and not set(missing_names) <= set(absent_classes):
        raise UqbenchError(
            f"{problem}, which the adapted model would then seldom predict. Label such patients; or if a class does "
            "not occur at this site, name it with --absent."
        )
    if source.traits.findings:
        return [f"{problem}, so the source's cutoff is kept, and nothing about it is checked at the site."]
    return [f"{problem}, which the adapted model will seldom predict."]
