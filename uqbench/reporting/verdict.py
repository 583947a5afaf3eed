"""A benchmark's verdict: the recommended method, the methods tied with it, its cost, and the failures of all."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from uqbench.config.defaults import BASELINE_METHOD
from uqbench.data.sets import MIXTURE_SUMMARY_NAME
from uqbench.leaderboards import boards, ranking, set_tables
from uqbench.leaderboards.tables import Board
from uqbench.reporting.classification_report import POOR_OOD_AUROC, POOR_UNCERTAINTY_AUC
from uqbench.reporting.run_summary import Estimate, Table
from uqbench.results import statements
from uqbench.results.record import Record
from uqbench.results.text import format_decimal, format_estimate, format_grouped_set_names
from uqbench.targets.multiclass import MulticlassTarget

_METRICS_BY_SET_TYPE = {
    "test": ("accuracy", "ece", "uncertainty_auc"),
    "shift": ("accuracy",),
    "ood": ("ood_auroc",),
    "mixture": ("augrc",),
}
"""The columns of `Verdict.build_set_table`. An external set has those of the test set."""
_SHORT_METRIC_TITLES = {
    "accuracy": "accuracy",
    "ece": "ECE",
    "uncertainty_auc": "U-AUC",
    "ood_auroc": "OOD AUROC",
    "augrc": "AUGRC",
}


class Verdict:
    """The recommendation that follows from the `records` of one leaderboard.

    board_by_set: The leaderboard of each evaluation set.
    primary_rows: The rows that decide the recommendation: those of the mixture set, or else of the test set.
    candidate_rows: The primary rows that may be recommended, the best first.
    recommended_row: The primary row of the recommended entry.
    """

    def __init__(self, records: Sequence[Record]) -> None:
        self.records = records
        self.board_name = boards.make_board_name(records[0])
        self.board_by_set = {board["set"]: board for board in boards.build_all_leaderboards(self.board_name, records)}
        self.primary_rows = self.board_by_set.get(MIXTURE_SUMMARY_NAME, self.board_by_set["test"])["rows"]
        has_one_model = len({record.model for record in records}) == 1
        self._entry_names = {
            row["key"]: row["uq"] if has_one_model else f"{row['model']} {row['uq']}" for row in self.primary_rows
        }
        self._test_row_by_key = {row["key"]: row for row in self.board_by_set["test"]["rows"]}
        # A method that only adds prediction sets or a guarantee ranks cases exactly as its base method does.
        base_rows = [row for row in self.primary_rows if "promise" not in self._test_row_by_key[row["key"]]]
        self.candidate_rows = base_rows or self.primary_rows
        self.recommended_row = self._select_recommended_row()
        self._recommended_name = f"{self.recommended_row['model']} with {self.recommended_row['uq']}"
        self._recommended_by_set = self._test_row_by_key[self.recommended_row["key"]]["by_set"]
        self._target = records[0].target

    def build_sections(self, run_directory: str | Path = statements.RUN_PLACEHOLDER) -> dict[str, list[str]]:
        """Return the verdict's sentences by heading, with broken guarantees first. The headings are `--json` keys.

        run_directory: The path of a run of the recommended entry, for the command that adapts it.
        """
        sentences_by_heading = {
            "Broken guarantees": statements.describe_board_violations(self.board_by_set["test"]),
            "What to use": list(self._describe_recommendation()),
            "At each site": list(self._describe_sites(run_directory)),
            "Guarantees": list(self._describe_guarantees()),
            "At what cost": list(self._describe_costs()),
            "Where all fail": self._describe_common_failures(),
            "What this cannot say": list(self._describe_limitations()),
        }
        return {heading: sentences for heading, sentences in sentences_by_heading.items() if sentences}

    def build_site_table(self, *, compact: bool = False) -> tuple[Table, str]:
        """Return the recommended entry's table of internal against external results, and its caption."""
        table = set_tables.build_set_table(self._recommended_by_set, self._target, compact=compact)
        caption = statements.describe_set_table(self._recommended_by_set, self._target)
        return table, f"The results of {self._recommended_name}. {caption}"

    def build_set_table(self) -> tuple[Table, str]:
        """Return a table of each candidate's metrics on the test set and the other sets, and its caption."""
        columns = [
            (set_name, metric)
            for set_name, board in self.board_by_set.items()
            for metric in _METRICS_BY_SET_TYPE.get(board["kind"], _METRICS_BY_SET_TYPE["test"])
        ]
        if MIXTURE_SUMMARY_NAME not in self.board_by_set:
            columns.append(("test", "augrc"))
        table = [["Method", *(f"{set_name} {_SHORT_METRIC_TITLES[metric]}" for set_name, metric in columns)]]
        rows_by_set = {name: {row["key"]: row for row in board["rows"]} for name, board in self.board_by_set.items()}
        for candidate in self.candidate_rows:
            cells = [self._entry_names[candidate["key"]]]
            for set_name, metric in columns:
                row = rows_by_set[set_name][candidate["key"]]
                cells.append(format_decimal(row["metrics"][metric]["value"]) + statements.format_tie_mark(row, metric))
            table.append(cells)
        ranked_columns = [(self.board_by_set[set_name]["rows"], metric) for set_name, metric in columns]
        tie_sentences = statements.describe_tie_marks(f"A {statements.TIE_MARK}", ranked_columns)
        specs = [ranking.get_metric_spec(metric) for metric in dict.fromkeys(metric for _, metric in columns)]
        set_labels = statements.describe_set_labels(self._recommended_by_set)
        return table, " ".join([set_labels, *tie_sentences, statements.describe_metric_directions(specs)])

    def _select_recommended_row(self) -> Mapping[str, Any]:
        """Return the candidate with the fewest networks among those that are not significantly worse than the best.

        If any of them is also tied on the test set, only those count. At equal cost, a tied ECE is preferred.
        """
        tied_rows = [row for row in self.candidate_rows if row["tied"] is not False] or self.candidate_rows[:1]
        tied_rows = [row for row in tied_rows if self._test_row_by_key[row["key"]]["tied"] is not False] or tied_rows
        worse_ece_keys = {row["key"] for row in self._build_ranked_board("test", "ece")["rows"] if row["tied"] is False}
        return min(tied_rows, key=lambda row: (row["cost"]["networks"], row["key"] in worse_ece_keys))

    def _build_ranked_board(self, set_name: str, metric: str) -> Board:
        return boards.build_set_leaderboards(self.board_name, self.records, metric, set_name)[0]

    def _find_best_estimate(self, set_name: str, metric: str) -> Estimate:
        return self._build_ranked_board(set_name, metric)["rows"][0]["metrics"][metric]

    def _describe_recommendation(self) -> Iterator[str]:
        scope = "on all the sets together" if MIXTURE_SUMMARY_NAME in self.board_by_set else "on the test cases"
        test_row = self._test_row_by_key[self.recommended_row["key"]]
        advice = statements.describe_recommended_use(self._recommended_name, self._recommended_by_set, self._target)
        standing, *comparisons = statements.describe_recommendation(
            self.recommended_row, self.primary_rows, self._entry_names, scope
        )
        yield f"{advice} {standing}"
        yield from comparisons
        yield from statements.describe_recommendation_caveats(test_row, self.primary_rows, BASELINE_METHOD)
        metrics = test_row["metrics"]
        yield (
            f"On the internal test set, its accuracy is {format_estimate(metrics['accuracy'])} and its ECE is "
            f"{format_estimate(metrics['ece'])}, where perfect calibration would show {test_row['ece_floor']:.3f}."
        )

    def _describe_sites(self, run_directory: str | Path) -> Iterator[str]:
        """Yield whether the recommended entry can be used at each site, and which entries can if it cannot."""
        rows = list(self._test_row_by_key.values())
        answers = statements.answer_sites(self._recommended_by_set, self._target, self._recommended_name, run_directory)
        for answer in answers:
            yield from answer.format_lines()
            if answer.verdict != statements.USABLE:
                yield from statements.describe_usable_entries(rows, self._entry_names, self._target, answer.site)

    def _describe_guarantees(self) -> Iterator[str]:
        for key, row in self._test_row_by_key.items():
            if summary := row.get("promise"):
                records = [record for record in self.records if ranking.make_entry_key(record) == key]
                sentences = statements.describe_entry_guarantee(records, summary)
                yield " ".join([f"With {self._entry_names[key]}:", *sentences])

    def _describe_costs(self) -> Iterator[str]:
        """Yield the cost of the recommended entry, and of the first-ranked one if that is another."""
        row_by_key = {row["key"]: row for row in (self.recommended_row, self.candidate_rows[0])}
        for key, row in row_by_key.items():
            cost = statements.describe_model_size_and_time(row["cost"], len(self.records[0].folds))
            yield f"{self._entry_names[key]}: {cost}"

    def _describe_common_failures(self) -> list[str]:
        """Return the failures that all methods share, or else a sentence that lists what was checked."""
        failures = [*self._describe_chance_level_results(), *self._describe_set_failures()]
        return failures or [statements.describe_benchmark_checks(self.records[0])]

    def _describe_chance_level_results(self) -> Iterator[str]:
        first_record = self.records[0]
        if isinstance(first_record.target, MulticlassTarget):
            majority_count = max(scores["n_cases"] or 0 for scores in first_record.by_class.values())
            majority_fraction = majority_count / first_record.n_cases
            lower_bounds = [row["metrics"]["accuracy"]["low"] or 0 for row in self._test_row_by_key.values()]
            if max(lower_bounds) <= majority_fraction:
                yield (
                    "On the internal test set, no method is significantly more accurate than always predicting the "
                    f"most common class ({majority_fraction:.3f})."
                )
        for name, finding in first_record.findings.items():
            lower_bounds = [record.by_finding[name]["auroc"]["low"] or 0 for record in self.records]
            if not finding.left_out and max(lower_bounds) <= 0.5:
                yield f"No method detects {name} significantly better than chance."

    def _describe_set_failures(self) -> Iterator[str]:
        sets = self.records[0].sets
        test_accuracy = self._find_best_estimate("test", "accuracy")

        def has_lower_accuracy(set_name: str) -> bool:
            return bool((self._find_best_estimate(set_name, "accuracy")["high"] or 1) < (test_accuracy["low"] or 0))

        external_names = [name for name, scores in sets.items() if scores.kind == "external"]
        for name in ["test", *external_names]:
            prefix = "On the internal test set" if name == "test" else f"On {name}"
            if has_lower_accuracy(name):
                yield (
                    f"{prefix} the best accuracy is {format_estimate(self._find_best_estimate(name, 'accuracy'))} "
                    f"among all methods, against {test_accuracy['value']:.3f} on the internal test set."
                )
            auc = self._find_best_estimate(name, "uncertainty_auc")
            if auc["value"] is not None and auc["value"] < POOR_UNCERTAINTY_AUC:
                yield (
                    f"{prefix} no method's uncertainty detects its errors well: "
                    f"the best uncertainty-AUC is {format_estimate(auc)}."
                )
            ece = self._find_best_estimate(name, "ece")
            if ece["value"] > statements.POOR_ECE and ece["low"]:
                yield f"{prefix} no method is calibrated: the best ECE is {format_estimate(ece)}."
        if shift_names := [name for name, scores in sets.items() if scores.shift and has_lower_accuracy(name)]:
            yield f"Every method loses accuracy under {format_grouped_set_names(shift_names)}."
        for name, scores in sets.items():
            if scores.kind != "ood":
                continue
            auroc = self._find_best_estimate(name, "ood_auroc")
            if auroc["value"] < POOR_OOD_AUROC:
                yield (
                    f"No method distinguishes the images of {name} well from the test cases: "
                    f"the best AUROC is {format_estimate(auroc)}."
                )

    def _describe_limitations(self) -> Iterator[str]:
        set_types = {scores.kind for scores in self.records[0].sets.values()}
        if "external" not in set_types:
            yield "Performance at another hospital was not measured. Use --hold-out or --external."
        if "ood" not in set_types:
            yield "Detection of out-of-distribution images was not measured. Use --ood."
        yield from statements.recommend_more_seeds(self.primary_rows)
        yield "The method was selected on these same cases, so its estimates may be slightly optimistic."
