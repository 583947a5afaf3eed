"""Statements about whether a model can be used at each external site."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from uqbench.results.board_types import Board, BoardRow, SetSummary
from uqbench.results.record import Record
from uqbench.results.set_summaries import summarise_sets
from uqbench.results.statements import site_checks
from uqbench.results.statements.site_checks import INCONCLUSIVE, UNUSABLE, USABLE
from uqbench.results.text import (
    SET_KIND_LABELS,
    format_count,
    format_decimal,
    format_entry_name,
    format_estimate,
    format_metric_title,
    join_names,
)
from uqbench.targets.base import Target
from uqbench.targets.classification import ClassificationTarget
from uqbench.targets.factory import restore_target

RUN_PLACEHOLDER = "RUN_DIRECTORY"
"""Replaces the run directory in a command that is derived from a record alone, which holds no path."""
_MAX_LISTED_ITEMS = 4

type SetSummaries = Mapping[str, SetSummary]
"""The summaries of one model on "test" and on each other set, by name."""


@dataclass(frozen=True)
class SiteAnswer:
    """Whether a model can be used at the external set `site`.

    verdict: `USABLE`, `UNUSABLE` or `INCONCLUSIVE`.
    sentences: the reasons, and the model's own scores at the site.
    command: the shell command that adapts the model to the site; empty if it is usable, or already adapted.
    """

    site: str
    question: str
    verdict: str
    sentences: list[str]
    command: str

    @property
    def conclusion(self) -> str:
        return f"{self.verdict.capitalize()}."

    def format_lines(self) -> list[str]:
        """Return the answer as a paragraph, followed by a line with any command."""
        paragraph = " ".join([self.question, self.conclusion, *self.sentences])
        return [paragraph, f"To adapt it to the site: {self.command}"] if self.command else [paragraph]


def decide_site_verdicts(by_set: SetSummaries, target: Target) -> dict[str, str]:
    """Return the verdict on each external site, by name. There are none for a target other than classification."""
    return {name: site_checks.decide_verdict(problems) for name, problems in _find_problems(by_set, target).items()}


def answer_sites(
    by_set: SetSummaries, target: Target, subject: str, run_directory: str | Path = RUN_PLACEHOLDER
) -> list[SiteAnswer]:
    """Return whether the model of `by_set` can be used at each external site.

    subject: the model's name in the question.
    run_directory: the path in the command that adapts it.
    """
    answers = []
    for name, problems in _find_problems(by_set, target).items():
        verdict = site_checks.decide_verdict(problems)
        reasons = [problem.reason for problem in problems if problem.verdict == verdict]
        sentences = [_describe_reasons(reasons, by_set["test"]), _describe_site_scores(by_set[name], target)]
        if unchecked_names := site_checks.list_unchecked_classes(by_set[name]):
            sentences.append(f"Too rare there to check: {_join_some_items(unchecked_names, ', ')}.")
        command = "" if verdict == USABLE else format_adapt_command(run_directory, name)
        answers.append(SiteAnswer(name, f"Can {subject} be used at {name} (external)?", verdict, sentences, command))
    return answers


def answer_run_sites(record: Record, run_directory: str | Path = RUN_PLACEHOLDER) -> list[SiteAnswer]:
    """Return whether the run of `record`, which is in `run_directory`, can be used at each external site."""
    answers = answer_sites(summarise_sets(record), record.target, "this model", run_directory)
    if record.parent:  # Only its source can be adapted, which lacks these sets.
        return [replace(answer, command="") for answer in answers]
    return answers


def describe_board_sites(board: Board) -> list[str]:
    """Return whether the first-ranked entry of `board` can be used at each site, and which other entries can.

    The board of an external set answers for that site only.
    """
    target = restore_target(board["data"])
    rows = [row for row in board["rows"] if "by_set" in row]
    site_names = dict.fromkeys(name for row in rows for name in decide_site_verdicts(row["by_set"], target))
    lines = []
    for name in site_names:
        if board["set"] not in ("test", name) and name not in board["members"]:
            continue
        site_rows = [row for row in rows if name in row["by_set"]]
        first_row = site_rows[0]
        subject = format_entry_name(first_row)
        if first_row["rank"] == 1 and len(board["rows"]) > 1:
            subject += f", which ranks first here in {format_metric_title(board['metric'])},"
        (answer,) = [answer for answer in answer_sites(first_row["by_set"], target, subject) if answer.site == name]
        names = {row["key"]: format_entry_name(row) for row in site_rows}
        lines += [*answer.format_lines(), *describe_usable_entries(site_rows, names, target, name)]
    return lines


def describe_usable_entries(
    rows: Sequence[BoardRow], labels: Mapping[str, str], target: Target, site_name: str
) -> list[str]:
    """Return a sentence that names the `rows` that are usable at the site, or `[]` if there is only one row.

    labels: the display name of each row, by key.
    """
    if len(rows) < 2:
        return []
    usable_names = [
        labels[row["key"]] for row in rows if decide_site_verdicts(row["by_set"], target).get(site_name) == USABLE
    ]
    if not usable_names:
        return [f"None of the {len(rows)} entries is shown to be usable at {site_name}."]
    listing = _join_some_items(usable_names, ", ")
    return [f"Usable at {site_name}: {len(usable_names)} of the {len(rows)} entries ({listing})."]


def describe_recommended_use(name: str, by_set: SetSummaries, target: Target) -> str:
    """Return the sentence that recommends the entry `name`. It says "Use" only if every check passes."""
    verdicts = decide_site_verdicts(by_set, target)
    limitations = [
        f"it {phrase} at {join_names(sites)}"
        for verdict, phrase in ((UNUSABLE, "cannot be used"), (INCONCLUSIVE, "is not shown to be usable"))
        if (sites := [site for site in verdicts if verdicts[site] == verdict])
    ]
    limitations += [
        f"on the internal test set {problem.reason}" for problem in site_checks.check_discrimination(by_set["test"])
    ]
    if not limitations:
        return f"Use {name}."
    return f"The preferred entry is {name}, but {', and '.join(limitations)}."


def format_adapt_command(run_directory: str | Path, site_name: str) -> str:
    """Return the shell command that adapts the run in `run_directory` to its stored set `site_name`."""
    arguments = [str(run_directory), site_name]
    separator = ["--"] if any(argument.startswith("-") for argument in arguments) else []
    return shlex.join(["uqbench", "adapt", *separator, *arguments])


def format_published_path(run_directory: Path) -> str:
    """Return `run_directory` relative to its output directory, for a page that must hold no absolute path."""
    return f"runs/{run_directory.name}" if run_directory.parent.name == "runs" else RUN_PLACEHOLDER


def describe_set_table(by_set: SetSummaries, target: Target) -> str:
    """Return the caption of a table of internal against external results."""
    sentences = []
    if isinstance(target, ClassificationTarget):
        guess = "each finding's more common state" if target.averaging_scope else "the set's most common class"
        sentences.append(f"The constant guess is the accuracy of always predicting {guess}.")
        sentences.append(f"Sensitivity is {_describe_sensitivity_scope(target)}.")
    if any(summary["kind"] == "external" for summary in by_set.values()):
        sentences.append("Where several folds predict an external set, its metrics are means over those folds.")
    return " ".join(sentences)


def describe_set_labels(by_set: SetSummaries) -> str:
    """Return a sentence with the label of each set, such as "external"."""
    labels = [f"{name} ({SET_KIND_LABELS[summary['kind']]})" for name, summary in by_set.items()]
    return f"The sets are {join_names(labels)}."


def describe_set_parts(kind: str, part_count: int) -> list[str]:
    """Return how a set of `kind` is scored if each case has `part_count` predictions, or `[]` if it has one."""
    if part_count == 1:
        return []
    noun = "shift" if kind == "shift" else "fold"
    return [
        f"Each case is predicted once for each of {format_count(part_count, noun)}. Metrics, counts and curves are "
        f"means over the {noun}s, and intervals resample each case once."
    ]


def _find_problems(by_set: SetSummaries, target: Target) -> dict[str, list[site_checks.Problem]]:
    if not isinstance(target, ClassificationTarget):
        return {}
    return {
        name: site_checks.find_site_problems(summary, by_set["test"], _get_positive(target))
        for name, summary in by_set.items()
        if summary["kind"] == "external" and not summary["members"]
    }


def _get_positive(target: Target) -> str | None:
    return getattr(target, "positive", None)


def _describe_sensitivity_scope(target: Target) -> str:
    positive = _get_positive(target)
    return f"for {positive}" if positive else f"the mean over the {target.averaging_scope or 'classes'}"


def _describe_reasons(reasons: Sequence[str], test: SetSummary) -> str:
    if not reasons:
        comparison = ", loss from the internal test set" if test["n_cases"] else ""
        return f"It passes the checks of discrimination, sensitivity{comparison} and calibration."
    text = _join_some_items(reasons, "; ")
    return f"{text[0].upper()}{text[1:]}."


def _describe_site_scores(site: SetSummary, target: Target) -> str:
    """Return the model's accuracy, sensitivity and ECE at `site`, with the accuracy of a constant guess."""
    metrics = site["metrics"]
    constant_accuracy = site["constant_accuracy"]
    guess = "a constant guess was not recorded"
    if constant_accuracy is not None:
        guess = f"a constant guess has {format_decimal(constant_accuracy)}"
    clauses = [f"its accuracy is {format_estimate(metrics['accuracy'])}, where {guess}"]
    if site["by_finding"]:
        clauses.append(f"its mean AUROC is {format_estimate(metrics['auroc'])}")
    elif site_checks.is_compared_by_kappa(site):
        clauses.append(f"its kappa is {format_estimate(metrics['kappa'])}")
    clauses += [
        f"its sensitivity is {_format_sensitivity(site, target)}",
        f"its ECE is {format_estimate(metrics['ece'])}",
    ]
    seeds = f", as means over {site['n_seeds']} seeds" if site["n_seeds"] > 1 else ""
    return f"On the site's {format_count(site['n_cases'], 'case')}{seeds}, {'; '.join(clauses)}."


def _format_sensitivity(site: SetSummary, target: Target) -> str:
    """Format the positive class's sensitivity; or else each checked class's, lowest first; or else their mean."""
    unchecked_names = site_checks.list_unchecked_classes(site)
    values = {
        name: rates["sensitivity"]
        for name, rates in site["by_class"].items()
        if "sensitivity" in rates and name not in unchecked_names
    }
    estimate = format_estimate(site["metrics"]["sensitivity"])
    if positive := _get_positive(target):
        return f"{estimate} for {positive}"
    if not values:
        return f"{estimate}, as {_describe_sensitivity_scope(target)}"
    texts = [f"{format_decimal(values[name])} for {name}" for name in sorted(values, key=values.__getitem__)]
    return _join_some_items(texts, ", ")


def _join_some_items(items: Sequence[str], separator: str) -> str:
    remaining_count = len(items) - _MAX_LISTED_ITEMS
    text = separator.join(items[:_MAX_LISTED_ITEMS])
    return f"{text}{separator}and {remaining_count} more" if remaining_count > 0 else text
