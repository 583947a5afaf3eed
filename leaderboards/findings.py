"""Render the findings page, README.md, from the records: python leaderboards/findings.py"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from scipy import stats

from uqbench.leaderboards import boards, formats, ranking, tables
from uqbench.results import text
from uqbench.results.record import Record
from uqbench.scoring.differences import Scores, compare_pairs

LEADERBOARDS_DIRECTORY = Path(__file__).resolve().parent
RESOURCE_SETTINGS = (
    "data.size",
    "train.steps",
    "ensemble.members",
    "model.pretrained",
    "dropweak.passes",
    "mc-dropout.passes",
)
"""Settings that scale a sweep to the hardware, and never distinguish two of its entries."""


@dataclass(frozen=True)
class Entry:
    """One row of a leaderboard: its records in order of seed, scored on the evaluation set `set_name`.

    The methods have short names because findings.md.jinja calls them inside its sentences and tables.
    """

    records: list[Record]
    set_name: str = "test"

    @functools.cached_property
    def row(self) -> dict[str, Any]:
        return ranking.build_ranked_rows(self.records, "accuracy", self.set_name)[0]

    def on(self, set_name: str) -> "Entry":
        """Return the same entry, scored on the evaluation set `set_name`."""
        if set_name == "test":
            return self
        return Entry([ranking.select_evaluation_set(record, set_name) for record in self.records], set_name)

    def mean(self, metric: str) -> float:
        """Return the mean of `metric` over the seeds."""
        return float(self.row["metrics"][metric]["value"])

    def value(self, metric: str) -> str:
        """Format the mean of `metric`."""
        return text.format_decimal(self.mean(metric))

    def figure(self, metric: str) -> str:
        """Format the mean of `metric` with its confidence interval."""
        return text.format_estimate(self.row["metrics"][metric])

    def minus(self, other: "Entry", metric: str) -> str:
        """Format the difference in `metric`, in bold if its interval excludes 0. On one board it is paired by case."""
        for entry in (self, other):
            seeds = [record.seed for record in entry.records]
            if seeds != [0, 1, 2]:
                raise ValueError(
                    f"{text.format_entry_name(entry.row)} has seeds {seeds}; a difference requires seeds [0, 1, 2]."
                )
        scores = ranking.collect_paired_scores(self.records, metric)
        other_scores = ranking.collect_paired_scores(other.records, metric)
        if boards.make_board_name(self.records[0]) != boards.make_board_name(other.records[0]):
            other_scores = Scores(other_scores.by_seed, np.random.default_rng(0).permutation(other_scores.deviations))
        group_count = min(entry.records[0].n_groups for entry in (self, other))
        value, low, high = compare_pairs([scores, other_scores], group_count).get_estimate(0).values()
        digits = 4 if metric == "augrc" else 3
        emphasis = "**" if low > 0 or high < 0 else ""
        return f"{emphasis}{value:+z.{digits}f}{emphasis} ({low:+z.{digits}f} to {high:+z.{digits}f})"


def format_rank_correlation(entries: Sequence[Entry], metric: str, on: str, other_metric: str = "") -> str:
    """Format Spearman's correlation between `metric` on the test set and `other_metric` on the evaluation set `on`.

    `other_metric` defaults to `metric`. Both are oriented so that higher is better.
    """

    def get_oriented_means(set_name: str, metric_name: str) -> list[float]:
        sign = 1 if ranking.get_better_direction(metric_name) == "higher" else -1
        return [entry.on(set_name).mean(metric_name) * sign for entry in entries]

    correlation = stats.spearmanr(get_oriented_means("test", metric), get_oriented_means(on, other_metric or metric))
    return f"{correlation.statistic:+.2f}"


def _get_changed_options(record: Record) -> dict[str, Any]:
    """Return the record's non-default settings, without their section prefixes and without `RESOURCE_SETTINGS`."""
    return {key.partition(".")[2]: value for key, value in record.changed.items() if key not in RESOURCE_SETTINGS}


def render_page(output_directory: Path = LEADERBOARDS_DIRECTORY.parent) -> str:
    """Rebuild the leaderboards in `output_directory`, and return the findings page as Markdown."""
    all_boards, records_by_board = boards.rebuild_leaderboards(output_directory)

    def find_entry(data: str, model: str, uq: str, split: str = "", **changed_options: object) -> Entry:
        """Return the only entry whose split's name ends with `split`, and that has exactly `changed_options`."""
        matches = [
            record
            for board_records in records_by_board.values()
            for record in board_records
            if (record.data.name, record.model, record.uq) == (data, model, uq)
            and record.split.name.endswith(split)
            and _get_changed_options(record) == changed_options
        ]
        entry_count = len({(boards.make_board_name(record), ranking.make_entry_key(record)) for record in matches})
        if entry_count != 1:
            raise ValueError(
                f"{entry_count} entries match {data=}, {model=}, {uq=}, {split=} and {changed_options}; expected 1."
            )
        return Entry(sorted(matches, key=lambda record: record.seed))

    environment = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    environment.add_extension("jinja2.ext.do")
    template = environment.from_string((LEADERBOARDS_DIRECTORY / "findings.md.jinja").read_text(encoding="utf-8"))
    return template.render(
        entry=find_entry,
        boards=all_boards,
        heading=lambda board: formats.escape_markdown(tables.format_heading(board)),
        rank_correlation=format_rank_correlation,
    )


if __name__ == "__main__":
    (LEADERBOARDS_DIRECTORY / "README.md").write_text(render_page(), encoding="utf-8")
