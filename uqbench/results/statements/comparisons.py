"""Statements and marks about ties, significant differences and the recommended entry."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from uqbench.results.board_types import BoardRow
from uqbench.results.text import (
    format_count,
    format_entry_name,
    format_estimate,
    format_metric_title,
    join_names,
)
from uqbench.scoring.differences import LEVEL

TIE_MARK = "*"
_MAX_NAMES = 3
_TEST_NAME = f"multiple comparisons with the best, at {LEVEL:.0%}"


def is_tied(row: Mapping[str, Any], metric: str) -> bool:
    """Return whether a test found `row` not significantly worse than the best. Only then is it bold or marked."""
    return bool(row["ranks"].get(metric, {}).get("tied"))


def format_tie_mark(row: BoardRow, metric: str) -> str:
    """Return `TIE_MARK` if `row` is tied with the best under `metric`, and otherwise an empty string."""
    return TIE_MARK if is_tied(row, metric) else ""


def describe_ties(rows: Sequence[BoardRow], metric: str) -> list[str]:
    """Return sentences that explain the tie marks of `rows` under `metric`, with the test's caveats."""
    ranked_rows = _sort_by_rank(rows, metric)
    tested_rows = _select_tested(ranked_rows, metric)
    if not ranked_rows and rows:
        return [f"No entry can be ranked by {format_metric_title(metric)}."]
    if len(ranked_rows) < 2:
        return []
    if not tested_rows:
        return [_describe_untested([metric])]
    sentences = [f"Rows marked {TIE_MARK} are not significantly worse than the best ({_TEST_NAME})."]
    if untested_rows := [row for row in ranked_rows if row["ranks"][metric]["tied"] is None]:
        sentences.append(f"No test was possible for {_join_entry_names(untested_rows)}.")
    return [*sentences, *describe_seed_caveats(tested_rows, metric), *_describe_unusual_ties(tested_rows, metric)]


def describe_tie_marks(mark: str, columns: Sequence[tuple[Sequence[BoardRow], str]]) -> list[str]:
    """Return the caption of a table whose `mark`, such as "Bold", shows ties.

    `columns` has the rows and the metric of each of the table's columns.
    """
    seed_counts = [len(row["seeds"]) for rows, metric in columns for row in _select_tested(rows, metric)]
    untested_metrics = [
        metric for rows, metric in columns if len(_sort_by_rank(rows, metric)) > 1 and not _select_tested(rows, metric)
    ]
    sentences = []
    if seed_counts:
        sentences.append(
            f"{mark} marks the entries that are not significantly worse than a column's best ({_TEST_NAME})."
        )
        sentences += describe_single_seed_caveat(seed_counts)
    if untested_metrics:
        sentences.append(_describe_untested(untested_metrics))
    return sentences


def describe_best_entry(rows: Sequence[BoardRow], metric: str) -> str:
    """Return text that names the first-ranked of `rows` under `metric`, and counts the significantly worse rows."""
    ranked_rows = _sort_by_rank(rows, metric)
    title = format_metric_title(metric)
    if len(ranked_rows) < 2:
        return f"{title}: there is nothing to compare."
    best_rows = [row for row in ranked_rows if row["ranks"][metric]["rank"] == 1]
    verb = "share the first rank" if len(best_rows) > 1 else "ranks first"
    best_estimate = format_estimate(ranked_rows[0]["metrics"][metric])
    sentence = f"{title}: {_join_entry_names(best_rows)} {verb}, with {best_estimate}."
    other_rows = _select_tested(ranked_rows[1:], metric)
    if not other_rows:
        return f"{sentence} {_describe_untested([metric])}"
    worse_count = sum(not is_tied(row, metric) for row in other_rows)
    return f"{sentence} Significantly worse than the best: {worse_count or 'none'} of the other {len(other_rows)}."


def describe_single_seed_caveat(seed_counts: Sequence[int]) -> list[str]:
    """Return a caveat if any of `seed_counts` is 1, so that an entry's seed variance is unknown; otherwise `[]`."""
    if max(seed_counts) == 1:
        return [
            "With one seed each, this compares these trained models, and not their methods: another seed may differ."
        ]
    if min(seed_counts) == 1:
        return ["An entry with one seed is assumed to vary between seeds as much as the others do."]
    return []


def describe_seed_caveats(rows: Sequence[BoardRow], metric: str) -> list[str]:
    """Return the single-seed caveat for the tested `rows`, and the seed counts needed to separate the tied ones."""
    tested_rows = _select_tested(_sort_by_rank(rows, metric), metric)
    if not tested_rows:
        return []
    seed_counts = [row["metrics"][metric].get("seeds", len(row["seeds"])) for row in tested_rows]
    seeds_needed = [(format_entry_name(row), row["ranks"][metric]["seeds_needed"]) for row in tested_rows]
    return describe_single_seed_caveat(seed_counts) + describe_seeds_needed(seeds_needed)


def describe_seeds_needed(seeds_needed: Sequence[tuple[str, int | None]]) -> list[str]:
    """Return text with the seed count needed to separate each tied entry from the best, or `[]` if none has one.

    seeds_needed: each entry's name and `Standing.seeds_needed`.
    """
    pairs = sorted(((name, count) for name, count in seeds_needed if count), key=lambda pair: pair[1])
    if not pairs:
        return []
    parts = [f"about {count} seeds for {name}" for name, count in pairs[:_MAX_NAMES]]
    if remaining_pairs := pairs[_MAX_NAMES:]:
        parts.append(f"up to {remaining_pairs[-1][1]} for {len(remaining_pairs)} more")
    return [
        f"There are too few seeds to separate {len(pairs)} of the tied entries from the best. If the differences "
        f"persist, that takes {join_names(parts)}."
    ]


def describe_pairwise_tests(comparison: Mapping[str, Any]) -> list[str]:
    """Return the notes below the table of `uqbench compare`: the tests, the worse entries and the seed caveats."""
    location = "" if comparison["on"] == "test" else f" on {comparison['on']}"
    sentences = [
        f"In {comparison['metric']}{location}, {comparison['better']} is better. The p-values are two-sided, and the "
        f"Holm family has {format_count(len(comparison['pairs']), 'pair')}."
    ]
    tested_rows = [row for row in comparison["entries"] if row["tied"] is not None]
    if not tested_rows:
        return sentences
    worse_names = join_names([row["name"] for row in tested_rows if not row["tied"]]) or "none"
    sentences.append(f"Significantly worse than the best, as on a leaderboard (one-sided {_TEST_NAME}): {worse_names}.")
    sentences += describe_single_seed_caveat([len(row["runs"]) for row in tested_rows])
    return sentences + describe_seeds_needed([(row["name"], row["seeds_needed"]) for row in tested_rows])


def describe_chart_points(rows: Sequence[BoardRow], metric: str) -> str:
    """Return a chart's caption: point labels are ranks, and a filled point is tied with the best under `metric`."""
    fill = ", and a filled point is not significantly worse than the best" if _select_tested(rows, metric) else ""
    return f"The numbers are ranks{fill}."


def describe_recommendation(
    choice: Mapping[str, Any], rows: Sequence[BoardRow], labels: Mapping[str, str], location: str
) -> list[str]:
    """Return how the recommended row `choice` compares with the other `rows` in AUGRC.

    labels: the display name of each row, by key.
    location: the phrase that names the evaluation set, such as "on the test cases".
    """
    metric = "augrc"

    def format_labels(selected_rows: Sequence[BoardRow]) -> str:
        return join_names([labels[row["key"]] for row in selected_rows])

    has_one_seed = all(len(row["seeds"]) == 1 for row in rows)
    if choice["rank"] == 1:
        standing = "has the lowest AUGRC, which measures unnoticed errors,"
    elif choice["tied"]:
        standing = "is not significantly worse than the best in AUGRC, which measures unnoticed errors,"
    else:
        standing = f"ranks {choice['rank']} in AUGRC, which measures unnoticed errors,"
    subject = "Its one trained model" if has_one_seed else "It"
    estimate = format_estimate(choice["metrics"][metric])
    sentences = [f"{subject} {standing} {location}: {estimate}."]
    other_rows = _select_tested([row for row in rows if row is not choice], metric)
    scope = "In this one seed, " if has_one_seed else "Over these seeds, "
    if tied_rows := [row for row in other_rows if row["tied"]]:
        sentences.append(f"{scope}these are not significantly worse than the best either: {format_labels(tied_rows)}.")
    if worse_rows := [row for row in other_rows if not row["tied"]]:
        sentences.append(f"{scope}these are significantly worse than the best: {format_labels(worse_rows)}.")
    return sentences + describe_seed_caveats(rows, metric)


def describe_recommendation_caveats(test_row: BoardRow, rows: Sequence[BoardRow], baseline: str) -> Iterator[str]:
    """Yield the limitations of a recommendation among `rows`.

    test_row: the recommended entry's row on the internal test set.
    baseline: the name of the baseline method.
    """
    if test_row["tied"] is False:
        yield "On the test cases alone its AUGRC is significantly worse than the best."
    if any(row["uq"] == baseline and row["tied"] for row in rows):
        yield f"These data cannot show that any method beats plain {baseline} in AUGRC."


def recommend_more_seeds(rows: Sequence[BoardRow]) -> list[str]:
    """Return a sentence that recommends `--seeds 3` if all `rows` have one seed, and otherwise `[]`."""
    if any(len(row["seeds"]) > 1 for row in rows):
        return []
    return ["Whether the methods differ, and not only these trained models: each has one seed. Give --seeds 3."]


def _sort_by_rank(rows: Sequence[BoardRow], metric: str) -> list[BoardRow]:
    return sorted((row for row in rows if metric in row["ranks"]), key=lambda row: row["ranks"][metric]["rank"])


def _select_tested(rows: Sequence[BoardRow], metric: str) -> list[BoardRow]:
    """Return the rows that were tested against the best under `metric`."""
    return [row for row in rows if metric in row["ranks"] and row["ranks"][metric]["tied"] is not None]


def _join_entry_names(rows: Sequence[BoardRow]) -> str:
    names = [format_entry_name(row) for row in rows[:_MAX_NAMES]]
    return join_names([*names, f"{len(rows) - len(names)} more"] if len(rows) > len(names) else names)


def _describe_untested(metrics: Sequence[str]) -> str:
    titles = join_names(list(dict.fromkeys(map(format_metric_title, metrics))))
    return f"Differences in {titles} are not tested, so a gap may be chance."


def _describe_unusual_ties(ranked_rows: Sequence[BoardRow], metric: str) -> Iterator[str]:
    """Yield an explanation of tie marks that seem to contradict the ranks or the intervals."""
    ties = [is_tied(row, metric) for row in ranked_rows]
    if ties != sorted(ties, reverse=True):
        yield "A tied row ranks below a worse one where its difference from the best varies more, over cases or seeds."
    best_estimate = ranked_rows[0]["metrics"][metric]
    tied_estimates = [row["metrics"][metric] for row in ranked_rows if is_tied(row, metric)]
    if any(_has_disjoint_intervals(estimate, best_estimate) for estimate in tied_estimates):
        yield (
            "A row can be tied although its interval does not overlap the best row's: the test allows for the number "
            "of rows, and takes the seeds' variance from all of them."
        )


def _has_disjoint_intervals(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    if first["low"] is None or second["low"] is None:
        return False
    return bool(first["low"] > second["high"] or first["high"] < second["low"])
