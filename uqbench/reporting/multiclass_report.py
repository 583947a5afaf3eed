"""The parts of a report that are specific to cases with one label."""

from collections.abc import Sequence

import numpy as np

from uqbench.reporting import run_tables
from uqbench.reporting.base_report import Answer
from uqbench.reporting.classification_report import ClassificationReport, get_interval
from uqbench.reporting.run_summary import Table
from uqbench.results import statements
from uqbench.results.text import format_estimate, format_mean_count
from uqbench.scoring.rows import MIN_CASE_COUNT

_MAX_NAMED_CLASSES = 3


class MulticlassReport(ClassificationReport):
    decision_noun = "cases"

    def assess_discrimination(self) -> Answer:
        if self.record.operating_point:
            return self._assess_agreement()
        question = "Is the model more accurate than a constant prediction?"
        labels = self.run.cases.rows.labels
        accuracy = self.record.metrics["accuracy"]
        majority_fraction = np.bincount(labels).max() / len(labels)
        sentences = [
            f"It is correct on {accuracy['value']:.1%} of {self.record.n_cases:,} cases. "
            f"Always predicting the most common class would be correct on {majority_fraction:.1%}."
        ]
        if get_interval(accuracy)[0] > majority_fraction:
            return Answer(question, "good", "Yes.", sentences)
        conclusion = "No." if (accuracy["value"] or 0) <= majority_fraction else "Not significantly."
        return Answer(question, "bad", conclusion, sentences)

    def _assess_agreement(self) -> Answer:
        """Compare by kappa, because a cutoff that detects a rare class is less accurate than a constant prediction."""
        question = "Is the model better than a constant prediction?"
        kappa = self.record.metrics["kappa"]
        sentences = [
            f"Its kappa is {format_estimate(kappa)}, and that of any constant prediction is 0.",
            *statements.describe_operating_point(self.record),
        ]
        if get_interval(kappa)[0] > 0:
            return Answer(question, "good", "Yes.", sentences)
        return Answer(question, "bad", "No." if (kappa["value"] or 0) <= 0 else "Not significantly.", sentences)

    def describe_calibration_bias(self, mean_forecast: float, mean_outcome: float) -> str:
        direction = "overconfident" if mean_forecast > mean_outcome else "underconfident"
        scope = " without its operating point" if self.record.operating_point else ""
        return (
            f"It is {direction}: its mean confidence is {mean_forecast:.0%}, "
            f"and its accuracy{scope} {mean_outcome:.0%}."
        )

    def list_class_checks(self) -> tuple[list[str], list[str]]:
        return statements.list_class_checks(self.record)

    def list_class_failures(self) -> list[str]:
        confusion = np.array(self.record.confusion)
        case_counts = confusion.sum(1).round().astype(int)
        predicted_counts = confusion.sum(0)
        correct_counts = confusion.diagonal()
        names = self.run.cases.classes
        sentences = []
        unpredicted_indices = np.flatnonzero((case_counts > 0) & (predicted_counts == 0))
        if len(unpredicted_indices):
            sentences.append(
                f"It never predicts {' or '.join(names[index] for index in unpredicted_indices)}, and misses all "
                f"{case_counts[unpredicted_indices].sum():,} such cases."
            )
        missed_mask = (case_counts >= MIN_CASE_COUNT) & (predicted_counts > 0) & (correct_counts < case_counts / 2)
        missed_indices = sorted(
            np.flatnonzero(missed_mask), key=lambda index: correct_counts[index] / case_counts[index]
        )
        for index in missed_indices[:_MAX_NAMED_CLASSES]:
            miss_count = format_mean_count(case_counts[index] - correct_counts[index])
            sentences.append(f"It misses {miss_count} of the {case_counts[index]:,} cases of {names[index]}.")
        if other_count := len(missed_indices[_MAX_NAMED_CLASSES:]):
            sentences.append(f"It also misses most cases of {other_count} more of the classes.")
        return sentences

    def tabulate_classes(self) -> Table:
        return run_tables.tabulate_classes(self.record.by_class)

    def build_referred_case_columns(self, indices: np.ndarray) -> dict[str, list[str]]:
        cases = self.run.cases
        predicted = [cases.classes[index] for index in cases.rows.predicted[indices]]
        return super().build_referred_case_columns(indices) | {"Predicted": predicted}

    def assign_legend_groups(self, indices: np.ndarray) -> tuple[np.ndarray, Sequence[str]]:
        return self.run.cases.rows.labels[indices], self.run.cases.classes

    def format_gallery_title_lines(self, decision_index: int, class_names: Sequence[str]) -> list[str]:
        rows = self.run.cases.rows
        predicted = rows.predicted[decision_index]
        probability_title = "Confidence" if rows.cutoffs is None else "Probability"
        return [
            f"Label: {class_names[rows.labels[decision_index]]}",
            f"Pred.: {class_names[predicted]}",
            f"{probability_title}: {rows.probabilities[decision_index, predicted]:.0%}",
        ]
