"""The parts of a run's report that depend on its target, with defaults that need only the rows' risk."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from uqbench.reporting import prediction_plots
from uqbench.reporting.plotting import Plot
from uqbench.reporting.run_summary import SubgroupScores, Table
from uqbench.results.stored_run import StoredRun

Tone = Literal["good", "fair", "bad", "plain"]
UNCERTAINTY_HEADING = "Does uncertainty detect errors?"


@dataclass(frozen=True)
class Answer:
    """A paragraph of the summary that opens a report. `conclusion` is in bold, and `tone` sets the colour."""

    question: str
    tone: Tone
    conclusion: str
    sentences: list[str]


class TargetReport:
    """Register a subclass with `make_target_report` to give a target its own answers, plots and tables."""

    MAX_REFERRED_CASES = 500
    has_galleries: ClassVar[bool] = False
    """Whether Grad-CAM galleries apply. They need `format_gallery_title_lines`."""

    def __init__(self, run: StoredRun) -> None:
        self.run = run
        self.record = run.record

    def list_answers(self, subgroups: SubgroupScores) -> list[Answer]:
        """Return the paragraphs of the summary that opens the report."""
        return []

    def list_plots(self) -> dict[str, Sequence[Plot]]:
        """Return the plots of the predictions, by heading."""
        return {UNCERTAINTY_HEADING: [prediction_plots.risk_coverage]}

    def tabulate_classes(self) -> Table:
        """Return a table of the metrics of each class."""
        return []

    def tabulate_referred_cases(self) -> Table:
        """Return the cases that the run's rule refers, the most uncertain first.

        A case that several folds predict is listed once, with the most uncertain prediction that refers it.
        """
        cases = self.run.test_cases
        if cases.rows.referred is None or not cases.ids:
            return []
        referred_mask = cases.rows.referred.reshape(len(cases.ids), -1)
        uncertainty = np.where(referred_mask, cases.rows.uncertainty.reshape(referred_mask.shape), -np.inf).max(1)
        uncertainty_by_part = uncertainty.reshape(cases.part_count, -1)
        case_count = uncertainty_by_part.shape[1]
        indices = uncertainty_by_part.argmax(0) * case_count + np.arange(case_count)
        indices = indices[referred_mask.any(1)[indices]]
        indices = indices[np.argsort(-uncertainty[indices], kind="stable")][: self.MAX_REFERRED_CASES]
        columns = {
            "Case": [cases.ids[index] for index in indices],
            **self.build_referred_case_columns(indices),
            "Uncertainty": [f"{value:.3f}" for value in uncertainty[indices]],
        }
        return [list(columns), *map(list, zip(*columns.values(), strict=True))]

    def build_referred_case_columns(self, indices: np.ndarray) -> dict[str, list[str]]:
        """Return the columns that describe the test cases at `indices`, by title."""
        labels = self.record.target.decode_labels(self.run.test_cases.rows.labels[indices])
        return {"Label": list(map(str, labels))}

    def assign_legend_groups(self, indices: np.ndarray) -> tuple[np.ndarray, Sequence[str]]:
        """Return the legend entry of each test case at `indices`, and the entries' names."""
        return np.zeros(len(indices), int), ["Test cases"]

    def format_gallery_title_lines(self, decision_index: int, class_names: Sequence[str]) -> list[str]:
        """Return the lines above a gallery's image, for the element `decision_index` of the flattened labels."""
        return []
