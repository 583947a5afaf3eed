"""The parts of a report that are specific to cases with several findings."""

import itertools
from collections.abc import Sequence

import numpy as np

from uqbench.reporting.base_report import Answer
from uqbench.reporting.classification_report import MODERATE_EXCESS_ECE, ClassificationReport, get_interval
from uqbench.reporting.run_summary import Estimate
from uqbench.results import statements
from uqbench.results.text import format_estimate
from uqbench.task.labels import NO_FINDING, STATES


class MultilabelReport(ClassificationReport):
    decision_noun = "decisions on single findings"

    def assess_discrimination(self) -> Answer:
        question = "Does the model detect the findings better than chance?"
        mean_auroc = self.record.metrics["auroc"]
        values = {name: metrics["auroc"]["value"] for name, metrics in self.record.by_finding.items()}
        aurocs = {name: value for name, value in values.items() if value is not None}
        sentences = [f"Over {len(aurocs)} findings, the mean AUROC is {format_estimate(mean_auroc)}."]
        if aurocs:
            worst = min(aurocs, key=aurocs.__getitem__)
            best = max(aurocs, key=aurocs.__getitem__)
            sentences.append(
                f"It ranges from {aurocs[worst]:.3f} for {worst} to {aurocs[best]:.3f} for {best}; 0.5 is chance."
            )
        if get_interval(mean_auroc)[0] > 0.5:
            return Answer(question, "good", "Yes, on average.", sentences)
        return Answer(question, "bad", "Not significantly.", sentences)

    def describe_calibration_bias(self, mean_forecast: float, mean_outcome: float) -> str:
        return f"The findings' mean predicted probability is {mean_forecast:.1%}, and {mean_outcome:.1%} are present."

    def find_miscalibrated_subproblems(self) -> dict[str, Estimate]:
        estimates = self._get_estimates("ece")
        return {name: ece for name, ece in estimates.items() if get_interval(ece)[0] > MODERATE_EXCESS_ECE}

    def list_class_checks(self) -> tuple[list[str], list[str]]:
        return statements.list_finding_checks(self.record)

    def list_class_failures(self) -> list[str]:
        names = [name for name, auroc in self._get_estimates("auroc").items() if get_interval(auroc)[0] <= 0.5]
        return [f"It is not significantly better than chance for {', '.join(names)}."] if names else []

    def build_referred_case_columns(self, indices: np.ndarray) -> dict[str, list[str]]:
        cases = self.run.cases
        referred_masks = np.asarray(cases.rows.referred)[indices]
        return {"Referred for": [", ".join(itertools.compress(cases.classes, mask)) for mask in referred_masks]}

    def assign_legend_groups(self, indices: np.ndarray) -> tuple[np.ndarray, Sequence[str]]:
        return (self.run.cases.rows.labels[indices] == 1).any(1), [NO_FINDING, "Any finding"]

    def format_gallery_title_lines(self, decision_index: int, class_names: Sequence[str]) -> list[str]:
        rows = self.run.cases.rows
        case_index, finding_index = divmod(decision_index, len(class_names))
        return [
            f"Label: {STATES[rows.labels[case_index, finding_index]]}",
            f"Pred.: {STATES[rows.predicted[case_index, finding_index]]}",
            f"P({class_names[finding_index]}) {rows.probabilities[case_index, finding_index, 1]:.2f}",
        ]

    def _get_estimates(self, metric: str) -> dict[str, Estimate]:
        """Return the estimate of `metric` for each finding that is not too rare to score."""
        findings = self.record.findings
        return {name: self.record.by_finding[name][metric] for name in findings if not findings[name].left_out}
