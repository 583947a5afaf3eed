"""The report of a classification run. It opens with five questions, each answered from an interval."""

import abc
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import numpy as np

from uqbench.reporting import prediction_plots, run_summary
from uqbench.reporting.base_report import UNCERTAINTY_HEADING, Answer, TargetReport
from uqbench.reporting.plotting import Plot
from uqbench.reporting.run_summary import Estimate, SubgroupScores
from uqbench.results import statements
from uqbench.results.record import Record
from uqbench.results.statements import POOR_ECE
from uqbench.results.text import format_estimate, format_grouped_set_names, format_mean_count
from uqbench.scoring import referral

POOR_UNCERTAINTY_AUC = 0.7
"""An uncertainty-AUC below this is poor."""
POOR_OOD_AUROC = 0.8
"""An OOD AUROC below this is poor."""
NEGLIGIBLE_EXCESS_ECE = 0.02
"""The largest excess over the ECE of perfect calibration that is not reported as miscalibration."""
MODERATE_EXCESS_ECE = 0.05
"""The largest excess that is reported as only slight miscalibration."""


def get_interval(estimate: Estimate) -> tuple[float, float]:
    """Return the low and high end of `estimate`, or (0, 1) if it has no interval."""
    return (0, 1) if estimate["low"] is None else (estimate["low"], estimate["high"])


class ClassificationReport(TargetReport, abc.ABC):
    has_galleries = True
    decision_noun: ClassVar[str]
    """The plural noun for what is referred or retained."""

    @abc.abstractmethod
    def assess_discrimination(self) -> Answer:
        """Return the `Answer` on whether the model is better than one that ignores the images."""

    @abc.abstractmethod
    def describe_calibration_bias(self, mean_forecast: float, mean_outcome: float) -> str:
        """Return a sentence on the gap between the two means of `Rows.forecast`."""

    @abc.abstractmethod
    def list_class_failures(self) -> list[str]:
        """Return a sentence for each way in which a class or finding fails."""

    @abc.abstractmethod
    def list_class_checks(self) -> tuple[list[str], list[str]]:
        """Return the checks that `list_class_failures` makes, and the classes or findings too rare to check."""

    def list_answers(self, subgroups: SubgroupScores) -> list[Answer]:
        return [
            self.assess_discrimination(),
            self.assess_calibration(),
            self._assess_error_detection(),
            self._assess_referral(),
            self._assess_failures(subgroups),
        ]

    def list_plots(self) -> dict[str, Sequence[Plot]]:
        return {
            "Are the predictions correct, and their probabilities calibrated?": prediction_plots.PROBABILITY_PLOTS,
            UNCERTAINTY_HEADING: prediction_plots.UNCERTAINTY_PLOTS,
        }

    def find_miscalibrated_subproblems(self) -> dict[str, Estimate]:
        """Return the ECE of each subproblem that is clearly miscalibrated, although their mean may not be."""
        return {}

    def assess_calibration(self) -> Answer:
        """Return the `Answer` on whether the ECE exceeds that of perfect calibration, and by how much."""
        question = "Is it calibrated?"
        ece = self.record.metrics["ece"]
        floor = self.record.ece_floor or 0
        low, high = get_interval(ece)
        excess = (ece["value"] or 0) - floor
        sentences = [
            f"Its probabilities differ from the observed frequencies by {format_estimate(ece)} on average (ECE), "
            f"where perfect calibration would show {floor:.3f} on this many cases."
        ]
        if low > 0 and excess > NEGLIGIBLE_EXCESS_ECE:
            mean_forecast, mean_outcome = (float(values.mean()) for values in self.run.cases.rows.pooled().forecast)
            if abs(mean_forecast - mean_outcome) > excess / 2:
                sentences.append(self.describe_calibration_bias(mean_forecast, mean_outcome))
            else:
                sentences.append("Some probabilities are too high, and others too low.")
            if excess > MODERATE_EXCESS_ECE:
                return Answer(question, "bad", "No.", [*sentences, "Do not interpret its probabilities as risks."])
            return Answer(question, "fair", "Slightly miscalibrated.", sentences)
        if miscalibrated := self.find_miscalibrated_subproblems():
            errors = ", ".join(f"{format_estimate(estimate)} for {name}" for name, estimate in miscalibrated.items())
            conclusion = f"Not for every {self.record.target.class_noun}."
            return Answer(question, "bad", conclusion, [*sentences, f"The ECE is {errors}."])
        if high > POOR_ECE:
            return Answer(question, "fair", "Inconclusive: there are too few cases.", sentences)
        return Answer(question, "good", "Yes.", sentences)

    def _assess_error_detection(self) -> Answer:
        question = "Does its uncertainty detect its errors?"
        auc = self.record.metrics["uncertainty_auc"]
        if auc["value"] is None:
            return Answer(question, "plain", "This cannot be assessed:", [f"{auc.get('reason', 'it is undefined')}."])
        low, high = get_interval(auc)
        sentences = [
            f"An incorrect prediction is more uncertain than a correct one in {auc['value']:.0%} of pairs, "
            f"where 50% is chance: an uncertainty-AUC of {format_estimate(auc)}."
        ]
        if high < 0.5:
            return Answer(question, "bad", "No: it is more confident when it is incorrect.", sentences)
        if low <= 0.5:
            return Answer(question, "bad", "Not significantly better than chance.", sentences)
        if auc["value"] < POOR_UNCERTAINTY_AUC:
            return Answer(question, "fair", "Only weakly.", sentences)
        return Answer(question, "good", "Yes.", sentences)

    def _assess_referral(self) -> Answer:
        question = "Which cases should be referred to a clinician?"
        record = self.record
        rows = self.run.cases.rows.pooled()
        if rows.referred is None:
            coverages, risks = prediction_plots.compute_risk_coverage(rows)
            sentences = ["A threshold must be set on validation cases, and this result has none."]
            index = np.searchsorted(coverages, 1 - referral.REFERRED_FRACTION + 1e-9) - 1
            if index >= 0:
                sentences.append(
                    f"If the most uncertain {1 - coverages[index]:.0%} are referred, accuracy on the rest is "
                    f"{1 - risks[index]:.1%}."
                )
            return Answer(question, "plain", "There is no referral rule.", sentences)
        referred_mask = rows.referred
        error_mask = ~rows.right
        referred_count, total_count, referred_error_count, error_count = (
            format_mean_count(count / self.run.test_cases.part_count)
            for count in (referred_mask.sum(), len(referred_mask), (referred_mask & error_mask).sum(), error_mask.sum())
        )
        sentences = [
            f"This rule refers {referred_count} of {total_count} {self.decision_noun} "
            f"({referred_mask.mean():.0%}), including {referred_error_count} of the {error_count} errors."
        ]
        if not referred_mask.all():
            retained_accuracy = rows.right[~referred_mask].mean()
            sentences.append(f"Accuracy is {retained_accuracy:.1%} on the rest, and {rows.right.mean():.1%} overall.")
        rule = _describe_referral_rule(record)
        if record.has_referral_guarantee:
            is_bad = statements.describe_run_violations(record) or referred_mask.all()
            sentences += statements.describe_run_guarantee(record)
            return Answer(question, "bad" if is_bad else "plain", rule, sentences)
        if error_mask.any() and get_interval(record.metrics["uncertainty_auc"])[0] <= 0.5:
            return Answer(question, "bad", "The referral rule may be no better than chance.", [rule, *sentences])
        return Answer(question, "plain", rule, sentences)

    def _assess_failures(self, subgroups: SubgroupScores) -> Answer:
        question = "Where does it fail?"
        failures = [
            *statements.describe_run_violations(self.record),
            *self.list_class_failures(),
            *statements.describe_subgroup_gaps(subgroups),
            *_describe_failing_sets(self.record),
        ]
        checks = statements.describe_failure_checks(self.record, subgroups, *self.list_class_checks())
        if failures:
            return Answer(question, "bad", "Failures were found.", failures + checks)
        return Answer(question, "plain", statements.NO_FAILURE_MESSAGE, checks)


def _describe_referral_rule(record: Record) -> str:
    if record.uq == "external":
        return "Cases marked in the input table's refer column."
    if record.has_referral_guarantee:
        return "Cases that the guarantee cannot cover."
    score_title = record.uncertainty.replace("_", " ")
    is_in_nats = "entropy" in score_title or "information" in score_title
    if not is_in_nats:
        score_title = f"{score_title.removesuffix(' score')} score"
    thresholds = [f"{fold.threshold:.4g}" for fold in record.folds if fold.threshold is not None]
    cases = statements.describe_threshold_cases(record)
    if not thresholds:
        return f"Cases whose {score_title} exceeds a threshold that was set on {cases}."
    unit = " nats" if is_in_nats else ""
    scope = " (by fold)" if len(thresholds) > 1 else ""
    return f"Cases whose {score_title} exceeds {', '.join(thresholds)}{unit}{scope}, as set on {cases}."


def _describe_failing_sets(record: Record) -> Iterator[str]:
    """Yield the failures on external, shifted and out-of-distribution sets."""
    test_accuracy = record.metrics["accuracy"]

    def is_less_accurate(metrics: Mapping[str, Estimate]) -> bool:
        return get_interval(metrics["accuracy"])[1] < get_interval(test_accuracy)[0]

    for name, set_scores in record.sets.items():
        if set_scores.kind != "external":
            continue
        metrics = set_scores.metrics
        if is_less_accurate(metrics):
            accuracy = format_estimate(metrics["accuracy"])
            yield f"On {name} its accuracy falls from {test_accuracy['value']:.3f} to {accuracy}."
        if (metrics["ece"]["value"] or 0) > POOR_ECE and metrics["ece"]["low"]:
            yield f"On {name} it is not calibrated: its ECE is {format_estimate(metrics['ece'])}."
    if shifts := [f"{shift.kind}-{shift.strength:g}" for shift in record.shift if is_less_accurate(shift.metrics)]:
        yield f"It loses accuracy under {format_grouped_set_names(shifts)}."
    for name, (auroc, _) in run_summary.get_ood_estimates(record).items():
        if (auroc["value"] or 0) >= POOR_OOD_AUROC:
            continue
        if get_interval(auroc)[1] < 0.5:
            failure = f"is more confident on the images of {name} than on the test cases"
        else:
            failure = f"often fails to detect the images of {name}"
        yield f"It {failure}: the out-of-distribution AUROC is {format_estimate(auroc)}."
