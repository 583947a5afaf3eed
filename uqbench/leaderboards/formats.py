"""Format leaderboards as Markdown, CSV, LaTeX and HTML. Each format escapes the text that comes from users."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence

from uqbench import templates
from uqbench.io import table as table_io
from uqbench.leaderboards import page_data, ranking, set_tables, tables
from uqbench.results import statements
from uqbench.results.board_types import Board, BoardRow, SetSummary
from uqbench.results.text import (
    METRIC_TITLES_BY_SET_KIND,
    SET_KIND_LABELS,
    format_entry_name,
    format_metric_title,
    format_row_modifiers,
)
from uqbench.scoring.json_types import MetricEstimate
from uqbench.targets.base import Target
from uqbench.targets.classification import ClassificationTarget
from uqbench.targets.factory import restore_target

GENERATED_PAGE_MARKER = "Built by uqbench from the records. Edits are overwritten."
"""Identifies a generated page, which may be overwritten. Pages on disk contain it, so it must not change."""
_SITE_METRICS = ("accuracy", "sensitivity", "ece")
_MAX_LATEX_SITES = 2
"""The number of external sets in one LaTeX table."""
_LATEX_ARROWS = {"higher": r" $\uparrow$", "lower": r" $\downarrow$"}
_LATEX_SYMBOL_NAMES = {
    "\\": "backslash",
    "~": "asciitilde",
    "^": "asciicircum",
    "<": "less",
    ">": "greater",
    "|": "bar",
}


def escape_markdown(text: str) -> str:
    """Escape `text` so that Markdown renders it literally, on one line."""
    text = " ".join(text.split()).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"([\\`*\[\]|#~$!]|(?<!\w)_|_(?!\w))", r"\\\1", text)


def format_markdown_table(lines: Sequence[Sequence[str]], format_cell: Callable[[str], str] = escape_markdown) -> str:
    """Format `lines`, of which the first is the header, as a Markdown table. `format_cell` is applied to each cell."""
    header, *body = lines
    separator = ["---"] * len(header)
    return "\n".join(f"| {' | '.join(map(format_cell, line))} |" for line in (header, separator, *body))


def format_markdown(boards: Sequence[Board]) -> str:
    """Format `boards` as one Markdown page, which ends with the methods' mean ranks if there are any."""
    return (
        f"<!-- {GENERATED_PAGE_MARKER} -->\n"
        + "\n".join(map(_format_markdown_board, boards))
        + _format_markdown_mean_ranks(boards)
    )


def _format_markdown_board(board: Board) -> str:
    parts = [f"# {escape_markdown(tables.format_heading(board))}\n\n"]
    parts += [f"> {escape_markdown(sentence)}\n\n" for sentence in statements.describe_board_violations(board)]
    parts += [f"{escape_markdown(sentence)}\n\n" for sentence in statements.describe_board_sites(board)]
    parts.append(f"{format_markdown_table(tables.build_main_table(board))}\n\n")
    parts += [f"- {escape_markdown(sentence)}\n" for sentence in tables.build_legend(board)]
    parts += [
        f"\n## {title}\n\n{format_markdown_table(lines)}\n"
        for title, lines in tables.build_detail_tables(board).items()
    ]
    return "".join(parts)


def format_markdown_index(boards: Sequence[Board]) -> str:
    """Format the Markdown page that links to each of `boards`, which must have their `folder`."""
    lines = [["Leaderboard", "Test cases", "Entries", "Ranked first"]]
    for board in boards:
        link = f"[{escape_markdown(tables.format_heading(board))}]({board['folder']}/README.md)"
        best_entry = escape_markdown(format_entry_name(board["rows"][0])) if board["rows"][0]["rank"] else ""
        lines.append([link, f"{board['n_cases']:,}", str(len(board["rows"])), best_entry])
    table = format_markdown_table(lines, str)
    return f"<!-- {GENERATED_PAGE_MARKER} -->\n# Leaderboards\n\n{table}\n{_format_markdown_mean_ranks(boards)}"


def _format_markdown_mean_ranks(boards: Sequence[Board]) -> str:
    lines = tables.build_mean_rank_table(boards)
    if len(lines) < 2:
        return ""
    caption = escape_markdown(statements.describe_mean_ranks(boards))
    return f"\n## Methods across datasets\n\n{format_markdown_table(lines)}\n\n{caption}\n"


def format_csv(boards: Sequence[Board]) -> str:
    """Format the rows of all `boards` as one CSV table, with every metric at full precision."""
    rows = []
    for board in boards:
        board_columns = {"board": board["name"]}
        if board["set"] != "test":
            board_columns["set"] = board["set"]
        rows += [{**row, **board_columns} for row in board["rows"]]
    return table_io.format_csv(*tables.flat_table(rows))


def _escape_latex(text: str) -> str:
    """Escape `text` so that LaTeX renders it literally, on one line."""

    def escape_character(match: re.Match[str]) -> str:
        character = match[0]
        if character in _LATEX_SYMBOL_NAMES:
            return f"\\text{_LATEX_SYMBOL_NAMES[character]}{{}}"
        return f"{{{character}}}" if character in "[]" else f"\\{character}"

    return re.sub(r"[\\~^<>|\[\]&%$#_{}]", escape_character, " ".join(text.split()))


def format_latex(boards: Sequence[Board], columns: Sequence[str] = ()) -> str:
    """Format each of `boards` as a LaTeX table for a paper. Entries that a test finds tied with the best are bold.

    `columns` names the metrics to show. It defaults to the summary metrics and the ranking metric. A board with
    external sets also gets a table of internal against external results.
    """
    lines = [f"% {GENERATED_PAGE_MARKER} It needs booktabs and graphicx."]
    for board in boards:
        summary_metrics = METRIC_TITLES_BY_SET_KIND.get(board["kind"], restore_target(board["data"]).summary_metrics)
        metrics = list(columns or dict.fromkeys([*summary_metrics, board["metric"]]))
        lines += _format_latex_float(_format_caption(board, metrics), _format_latex_tabular(board["rows"], metrics))
        lines += _format_latex_site_tables(board)
    return "\n".join(lines) + "\n"


def _format_latex_float(caption: str, tabular: str) -> list[str]:
    return [
        r"\begin{table*}",
        r"\centering",
        rf"\caption{{{_escape_latex(caption)}}}",
        r"\resizebox{\ifdim\width>\textwidth\textwidth\else\width\fi}{!}{%",
        tabular + "}",
        r"\end{table*}",
    ]


def _format_latex_site_tables(board: Board) -> list[str]:
    """Return the tables of internal against external results, with a group of columns for each set."""
    rows = set_tables.list_rows_with_sites(board)
    summary_by_set = {name: summary for row in rows for name, summary in set_tables.select_site_summaries(row).items()}
    target = restore_target(board["data"])
    caption_sentences = [
        f"{set_tables.SET_TABLE_TITLE}: {tables.format_heading({**board, 'set': 'test'})}.",
        statements.describe_set_table(summary_by_set, target),
        statements.describe_board_intervals(board),
    ]
    lines = []
    for site_names in itertools.batched(list(summary_by_set)[1:], _MAX_LATEX_SITES):
        shown_sets = {name: summary_by_set[name] for name in ("test", *site_names)}
        lines += _format_latex_float(" ".join(caption_sentences), _format_latex_site_tabular(rows, shown_sets, target))
    return lines


def _format_latex_site_tabular(rows: Sequence[BoardRow], shown_sets: Mapping[str, SetSummary], target: Target) -> str:
    is_classification = isinstance(target, ClassificationTarget)
    metrics = _SITE_METRICS if is_classification else target.set_metrics[: len(_SITE_METRICS)]
    verdicts = [statements.decide_site_verdicts(row["by_set"], target) for row in rows]
    group_titles = [""]
    rules = []
    columns = [["Entry", *(_escape_latex(format_entry_name(row)) for row in rows), "Constant guess"]]
    for name, summary in shown_sets.items():
        first_column = len(columns) + 1
        for metric in metrics:
            estimates = [row["by_set"][name]["metrics"].get(metric) if name in row["by_set"] else None for row in rows]
            guess = summary["constant_accuracy"] if metric == "accuracy" else None
            title = _escape_latex(format_metric_title(metric))
            columns.append([title, *map(_format_latex_estimate, estimates), f"{guess:.3f}" if guess else ""])
        if any(name in by_site for by_site in verdicts):
            columns.append(["Usable", *(by_site.get(name, "--") for by_site in verdicts), ""])
        title = _escape_latex(f"{name} ({SET_KIND_LABELS[summary['kind']]}, {summary['n_cases']:,} cases)")
        group_titles.append(rf"\multicolumn{{{len(columns) - first_column + 1}}}{{c}}{{{title}}}")
        rules.append(rf"\cmidrule(lr){{{first_column}-{len(columns)}}}")
    header, *body, guess_line = map(_join_latex_cells, zip(*columns, strict=True))
    if is_classification:
        body += [r"\midrule", guess_line]
    header_lines = [_join_latex_cells(group_titles), "".join(rules), header]
    return _wrap_latex_tabular("l" + "c" * (len(columns) - 1), header_lines, body)


def _join_latex_cells(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _wrap_latex_tabular(alignment: str, header_lines: Sequence[str], body_lines: Sequence[str]) -> str:
    lines = [r"\toprule", *header_lines, r"\midrule", *body_lines, r"\bottomrule"]
    return "\n".join([rf"\begin{{tabular}}{{{alignment}}}", *lines, r"\end{tabular}"])


def _format_caption(board: Board, metrics: Sequence[str]) -> str:
    sentences = [
        f"{tables.format_heading(board)}.",
        *statements.summarise_board_violations(board),
        *statements.describe_board(board, ranked=False, metrics=metrics),
        *statements.describe_tie_marks("Bold", [(board["rows"], metric) for metric in metrics]),
        f"uqbench protocol {board['protocol']}.",
    ]
    return " ".join(sentences)


def _format_latex_tabular(rows: Sequence[BoardRow], metrics: Sequence[str]) -> str:
    label_columns = {"Model": [row["model"] for row in rows], "Method": [row["uq"] for row in rows]}
    variants = [format_row_modifiers(row) for row in rows]
    if any(variants):
        label_columns["Settings"] = variants
    label_columns["Seeds"] = [str(len(row["seeds"])) for row in rows]
    titles = [
        _escape_latex(format_metric_title(metric)) + _LATEX_ARROWS.get(ranking.get_better_direction(metric), "")
        for metric in metrics
    ]
    table = [[*label_columns, *titles]]
    for row, *labels in zip(rows, *label_columns.values(), strict=True):
        cells = [_format_latex_estimate(row["metrics"].get(name), statements.is_tied(row, name)) for name in metrics]
        table.append([*map(_escape_latex, labels), *cells])
    header, *body = map(_join_latex_cells, table)
    return _wrap_latex_tabular("l" * len(label_columns) + "c" * len(metrics), [header], body)


def _format_latex_estimate(estimate: MetricEstimate | None, is_bold: bool = False) -> str:
    if not estimate or estimate["value"] is None:
        return "--"
    numbers = (estimate["value"], estimate["low"], estimate["high"])
    value, low, high = (f"{number or 0:.3f}".replace("-", "$-$") for number in numbers)
    if is_bold:
        value = rf"\textbf{{{value}}}"
    return value if estimate["low"] is None else rf"{value} {{\scriptsize ({low}, {high})}}"


def format_html(boards: Sequence[Board]) -> str:
    """Render `boards` as one self-contained interactive page."""
    return templates.render_template(
        "leaderboard.html",
        mark=GENERATED_PAGE_MARKER,
        data=page_data.build_page_data(boards),
        mean_rank_table=tables.build_mean_rank_table(boards),
        mean_rank_caption=statements.describe_mean_ranks(boards),
    )


FORMATTERS: dict[str, Callable[[Sequence[Board]], str]] = {
    "markdown": format_markdown,
    "csv": format_csv,
    "latex": format_latex,
    "html": format_html,
}
