"""Estimates how many of a site's labelled patients a guarantee needs, by fitting it on resampled patients."""

import bisect
import functools

import numpy as np

from uqbench.config.defaults import GUARANTEE_METHODS
from uqbench.data.contract import Traits
from uqbench.pipeline.site_fit import SiteFit, configure_methods, wrap_probabilities
from uqbench.results.adaptation import GuaranteeSize
from uqbench.results.fold_artifacts import CalibrationData
from uqbench.scoring.rows import Rows
from uqbench.sites.methods import Choices, SiteMethods, get_rule_role
from uqbench.task.base_prediction import Promise
from uqbench.util.errors import UqbenchError

DRAW_COUNT = 10
MAX_FAILED_DRAW_COUNT = 2
_PATIENT_COUNTS = (10, 15, 20, 30, 40, 50, 60, 80, 100, 120, 150, 200, 250, 300, 400, 500, 700, 1000, 1500, 2000)
_MAX_EXTRAPOLATION_FACTOR = 4
"""A resample has at most this many times the site's patients, whose rarer errors it cannot show."""
_MIN_LIMIT = 100


def estimate_guarantee_sizes(methods: SiteMethods, traits: Traits, rows: Rows) -> list[GuaranteeSize]:
    """Return the size for the guarantee among `methods`, or else for each default guarantee.

    rows: the adapted predictions of patients that they were not fitted on.
    """
    roles = {choice.name: get_rule_role(choice.make()) for choice in methods.choices}
    decision_rules = [choice for choice in methods.choices if roles[choice.name] == "fit_decision_rule"]
    guarantees = [choice for choice in methods.choices if roles[choice.name] == "guarantee"]
    limit = max(_MIN_LIMIT, _MAX_EXTRAPOLATION_FACTOR * rows.n_groups)
    patient_counts = [count for count in _PATIENT_COUNTS if count <= limit]
    # Any other fit takes one half of the patients.
    factor = 2 if methods.candidates or None in roles.values() else 1
    resampler = _PatientResampler(traits, rows)
    sizes = []
    for choice in guarantees or configure_methods(GUARANTEE_METHODS, {}):
        choices = [*decision_rules, choice]
        index = bisect.bisect_left(patient_counts, True, key=functools.partial(resampler.is_sufficient, choices))
        patient_count = factor * patient_counts[index] if index < len(patient_counts) else None
        terms = resampler.fit_guarantees([choice], patient_counts[0], 0)[0]
        sizes.append(
            GuaranteeSize(
                choice.name, terms.kind, terms.level, terms.confidence, patient_count, factor * patient_counts[-1]
            )
        )
    return sizes


class _PatientResampler:
    """Draws the patients of `rows` with replacement."""

    def __init__(self, traits: Traits, rows: Rows) -> None:
        self._traits = traits
        self._labels = rows.labels
        self._prediction = wrap_probabilities(rows.probabilities)
        group_ends = np.bincount(rows.groups).cumsum()
        self._indices_by_group = np.split(np.argsort(rows.groups, kind="stable"), group_ends[:-1])

    def fit_guarantees(self, choices: Choices, patient_count: int, draw_index: int) -> list[Promise]:
        """Return the guarantee of each subproblem, fitted on one draw of `patient_count` patients."""
        drawn_groups = np.random.default_rng(draw_index).integers(len(self._indices_by_group), size=patient_count)
        partitions = [self._indices_by_group[group] for group in drawn_groups]
        indices = np.concatenate(partitions)
        groups = np.repeat(np.arange(patient_count), list(map(len, partitions)))
        data = CalibrationData(self._prediction.take(indices), self._labels[indices], groups, groups % 2 == 0, False)
        fit = SiteFit(choices, "entropy", self._traits, data)
        return fit.apply(self._prediction.take(indices[:1])).list_guarantees()

    def is_sufficient(self, choices: Choices, patient_count: int) -> bool:
        """Return whether most draws of `patient_count` patients support a guarantee for every class and finding."""
        failed_count = 0
        for draw_index in range(DRAW_COUNT):
            try:
                guarantees = self.fit_guarantees(choices, patient_count, draw_index)
                failed_count += not all(entry.made and entry.patients >= (entry.needed or 0) for entry in guarantees)
            except UqbenchError:  # The draw lacks a class.
                failed_count += 1
            if failed_count > MAX_FAILED_DRAW_COUNT:
                return False
        return True
