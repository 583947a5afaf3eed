"""Print the results of commands to standard output.

Each function imports the modules that it needs, so that `uqbench list` and `--help` do not import NumPy.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

from uqbench.util import progress

if TYPE_CHECKING:
    from uqbench.api.compare import RunComparison
    from uqbench.api.predict import PredictionResult
    from uqbench.api.prepare import DatasetSummary
    from uqbench.results.board_types import Board, BoardRow
    from uqbench.sweeps.runner import SweepResult

type JsonObject = Mapping[str, Any]

_PATH_TITLES = {"data_root": "Data", "run_dir": "Run", "leaderboard": "Leaderboard", "report": "Report"}
_REFERRAL_LABELS = {True: "yes", False: "no", None: ""}
_SHORT_METRIC_TITLES = {"accuracy": "Acc.", "uncertainty_auc": "U-AUC"}
_MIN_WIDE_TERMINAL_COLUMNS = 110
_WIDE_TERMINAL_METRICS = ("auroc", "nll")
"""A leaderboard omits these metrics in a narrower terminal, unless it is ranked by them."""


def print_json_or_text[T](result: T, as_json: bool, print_text: Callable[[T], None]) -> None:
    """Print a command's `result` as JSON if `as_json` is true, and otherwise with `print_text`."""
    if as_json:
        click.echo(json.dumps(result, indent=1, allow_nan=False))
    else:
        print_text(result)


def print_line(line: str = "", style: str | None = None) -> None:
    """Print `line` in the rich `style`, with its control characters replaced."""
    progress.get_console(stderr=False).print(progress.replace_control_characters(line), style=style, soft_wrap=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], *, bold_row_count: int = 0) -> None:
    """Print a table whose first `bold_row_count` rows are bold."""
    from rich import box
    from rich.table import Column, Table

    table = Table(
        *(Column(progress.replace_control_characters(title), overflow="fold") for title in header),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
    )
    for row_index, row in enumerate(rows):
        style = "bold" if row_index < bold_row_count else None
        table.add_row(*map(progress.replace_control_characters, row), style=style)
    progress.get_console(stderr=False).print(table)


def print_run_result(result: JsonObject) -> None:
    """Print the metrics, notes and paths of a run, from `Result.to_json()`."""
    from uqbench.reporting import run_summary
    from uqbench.results import record, statements

    # The JSON omits the bootstrap replicates, which a record requires.
    set_scores = {name: scores | {"replicates": {}} for name, scores in result["sets"].items()}
    run = record.parse_record({**result, "replicates": {}, "sets": set_scores})
    print_line(run_summary.format_title(run), "bold")
    for sentence in statements.describe_run_violations(run):
        print_line(sentence, "red")
    for answer in statements.answer_run_sites(run, result.get("run_dir") or statements.RUN_PLACEHOLDER):
        for line in answer.format_lines():
            print_line(line, "red" if answer.verdict == statements.UNUSABLE else None)
    print_line(f"{statements.describe_run_case_counts(run)}\n")
    for header, *rows in (
        run_summary.tabulate_metrics(run),
        run_summary.tabulate_findings(run),
        run_summary.tabulate_sets(run, compact=True),
        run_summary.tabulate_shifts(run),
        run_summary.tabulate_ood_scores(run),
    ):
        if rows:
            print_table(header, rows, bold_row_count=run_summary.LEADING_METRIC_COUNT if header[0] == "Metric" else 0)
            print_line()
    for sentence in (*run_summary.describe_supplementary_results(run), *run.notes):
        print_line(sentence)
    for flag in run.flags:
        print_line(f"Flag: {flag}", "yellow")
    for key, title in _PATH_TITLES.items():
        if result.get(key):
            print_line(f"{title}: {result[key]}", "dim")


def print_sweep_plan(sweep: "SweepResult") -> None:
    """Print the runs of a dry run, sorted by the network that they start from."""
    from uqbench.results.text import format_entry_name

    runs = sorted(sweep["cells"], key=lambda run: run["network"] or 0)
    rows = [
        [run["network"] or "finished", run["data"], format_entry_name({**run, "flags": []}), run["seed"]]
        for run in runs
    ]
    print_table(["Network", "Data", "Entry", "Seed"], rows)
    pending_count = sum(run["network"] is not None for run in runs)
    print_line(
        f"\n{pending_count} of {len(runs)} runs are pending, with {sweep['networks']} distinct networks in each fold."
    )


def print_benchmark(benchmark: JsonObject) -> None:
    """Print the verdict, table and page that `uqbench.benchmark` returns."""
    for title, sentences in benchmark["verdict"].items():
        print_line(title, "bold")
        for sentence in sentences:
            print_line(sentence)
        print_line()
    if benchmark["site_table"][1:]:
        header, *rows = benchmark["site_table"]
        print_table(header, rows)
        print_line(f"\n{benchmark['site_caption']}\n")
    if benchmark["table"]:
        header, *rows = benchmark["table"]
        print_table(header, rows)
        print_line(f"\n{benchmark['caption']}")
    if benchmark["page"]:
        print_line(f"\nPage: {benchmark['page']}", "dim")


def print_comparison(comparison: "RunComparison") -> None:
    """Print the difference and p-values of each pair of entries."""
    from uqbench.results import statements
    from uqbench.results.text import format_decimal, format_estimate

    rows = [
        [
            pair["first"],
            pair["second"],
            format_estimate(pair["difference"]),
            format_decimal(pair["p"]),
            format_decimal(pair["p_holm"]),
        ]
        for pair in comparison["pairs"]
    ]
    print_table(["First", "Second", "First minus second", "p", "Holm p"], rows)
    print_line()
    for sentence in statements.describe_pairwise_tests(comparison):
        print_line(sentence)


def print_predictions(result: "PredictionResult") -> None:
    """Print the guarantee, each case's prediction, and the referral rule."""
    cases = result["predictions"]
    if "promise" in result:
        print_line(f"{result['promise']}\n")
    if "cutoffs" in result:
        _print_multilabel_predictions(cases, result["cutoffs"])
    elif "class" in cases[0]:
        _print_multiclass_predictions(cases)
    else:
        _print_generic_predictions(cases)
    print_line(result["referral"])
    print_line(result["notice"], "yellow")


def _print_generic_predictions(cases: Sequence[JsonObject]) -> None:
    """Print one table, with a column for each key of `cases`."""

    def format_value(value: object) -> str:
        if isinstance(value, list):
            return ", ".join(map(format_value, value))
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    rows = [list(map(format_value, case.values())) for case in cases]
    print_table([key.replace("_", " ").capitalize() for key in cases[0]], rows)
    print_line()


def _print_multilabel_predictions(cases: Sequence[JsonObject], cutoffs: Mapping[str, float]) -> None:
    """Print a table for each case, with a row for each finding."""
    for case in cases:
        print_line(f"{case['image']}: {case['class']}", "bold")
        header = ["Finding", "Probability", "Decision threshold", "Uncertainty", "Refer"]
        if "set" in case:
            header.append("Set")
        rows = []
        for finding, probability in case["probabilities"].items():
            is_referred = None if case["refer"] is None else case["refer"][finding]
            values = (probability, cutoffs[finding], case["uncertainty"][finding])
            row = [finding, *(f"{value:.3f}" for value in values), _REFERRAL_LABELS[is_referred]]
            if "set" in case:
                row.append(", ".join(case["set"][finding]))
            rows.append(row)
        print_table(header, rows)
        print_line()


def _print_multiclass_predictions(cases: Sequence[JsonObject]) -> None:
    """Print one table, with a row for each case and a column for each class's probability."""
    header = ["Image", "Class", *cases[0]["probabilities"], "Uncertainty", "Refer"]
    if "set" in cases[0]:
        header.append("Set")
    rows = []
    for case in cases:
        values = (*case["probabilities"].values(), case["uncertainty"])
        row = [case["image"], case["class"], *(f"{value:.3f}" for value in values), _REFERRAL_LABELS[case["refer"]]]
        if "set" in case:
            row.append(", ".join(case["set"]))
        rows.append(row)
    print_table(header, rows)
    print_line()


def print_checks(result: JsonObject) -> None:
    """Print the status and message of each of `result["checks"]`."""
    for check in result["checks"]:
        style = {"failed": "red", "skipped": "dim"}.get(check["status"])
        print_line(f"{check['status']:8}{check['kind']} {check['name']}  {check['message']}".rstrip(), style)


def print_device_diagnosis(diagnosis: JsonObject) -> None:
    """Print the device, checks and throughput that `uqbench.doctor` returns."""
    print_line(f"{diagnosis['device']}, in {diagnosis['precision']}", "bold")
    build = f"for CUDA {diagnosis['cuda']}" if diagnosis["cuda"] else "without CUDA"
    print_line(f"torch {diagnosis['torch']}, built {build}")
    for gpu in diagnosis["gpus"]:
        print_line(f"{gpu['name']}, with driver {gpu['driver']}")
    print_line("" if diagnosis["gpus"] else "No NVIDIA GPU was found.\n")
    print_checks(diagnosis)
    if throughput := diagnosis.get("images_a_second"):
        print_line(
            f"\nResNet-18 at 64 px, in images per second: {throughput['training']:,.0f} in training, "
            f"and {throughput['predicting']:,.0f} in prediction."
        )


def print_dataset_summary(summary: "DatasetSummary") -> None:
    """Print the counts, manifest and paths of a prepared dataset."""
    _print_case_counts(summary)
    if manifest := summary["manifest"]:
        role_counts = ", ".join(f"{role} {count:,}" for role, count in manifest["files"].items())
        print_line(f"Files by role: {role_counts}. Manifest: {manifest['path']}")
        for reason, count in manifest["excluded"].items():
            print_line(f"Excluded files ({reason}): {count:,}.")
    if summary["data_root"]:
        print_line(f"Later commands with --data {summary['name']} default to --data-root {summary['data_root']}.")
    if summary["export"]:
        print_line(f"Exported to {summary['export']}, which any machine can use as its --data-root.")


def _print_case_counts(summary: JsonObject) -> None:
    """Print the class counts and notes in the return value of `uqbench.prepare` or `uqbench.audit`."""
    from uqbench.results import statements
    from uqbench.targets.factory import restore_target

    unit = statements.get_group_unit(summary, summary["notes"])
    counts = statements.describe_case_counts(summary["n_cases"], summary["n_groups"], unit)
    print_line(f"{summary['name']}: {counts}\n", "bold")
    rows = [[class_name, f"{count:,}"] for class_name, count in summary["classes"].items()]
    if summary["n_ambiguous"]:
        rows.append([f"{summary['ambiguous']} (not scored)", f"{summary['n_ambiguous']:,}"])
    if rows:
        print_table([restore_target(summary).class_noun.capitalize(), "Cases"], rows)
        print_line()
    for note in summary["notes"]:
        print_line(note)


def print_audit(audit: JsonObject) -> None:
    """Print the counts and issues that `uqbench.audit` returns, with up to two examples of each issue."""
    _print_case_counts(audit)
    print_line()
    for issue in audit["findings"]:
        if issue["repaired"]:
            print_line(f"Handled automatically: {issue['message']}")
        else:
            print_line(f"Needs review: {issue['message']}", "yellow")
        for case_ids in issue["examples"][:2]:
            print_line(f"    {'  and  '.join(case_ids)}", "dim")
    if not audit["findings"]:
        print_line("No leak, duplicate, rare class or shortcut was found.")
    print_line(f"\nContact sheet: {audit['contact_sheet']}")


def print_catalogue(catalogue: JsonObject, *, with_options: bool) -> None:
    """Print the components that `uqbench.catalogue` returns: a table of summaries, or each with its options."""
    for category, components in catalogue.items():
        if with_options:
            for component in components:
                _print_component(category, component)
        else:
            rows = [[component["name"], component["summary"]] for component in components]
            print_table([category.capitalize(), ""], rows)
            print_line()


def _print_component(category: str, component: JsonObject) -> None:
    """Print the summary, citation, options and recipes of one catalogue entry."""
    section = {"datasets": "data", "models": "model"}.get(category, component["name"])
    print_line(f"{component['name']}: {component['summary']}", "bold")
    if component.get("citation"):
        print_line(component["citation"], "dim")
    if component.get("options"):
        rows = [
            [f"{section}.{option['name']}", option["default"], option["type"], option["help"]]
            for option in component["options"]
        ]
        print_table(["Option", "Default", "Type", ""], rows)
    for recipe_name, settings in component.get("recipes", {}).items():
        assignments = " ".join(f"{key}={value}" for key, value in settings.items())
        print_line(f"Recipe {recipe_name}: {assignments}")
    print_line()


def print_leaderboards(result: JsonObject) -> None:
    """Print each of `result["leaderboards"]`, and the entries' mean ranks across them."""
    from uqbench.leaderboards import tables
    from uqbench.results import statements

    for board in result["leaderboards"]:
        _print_leaderboard(board)
    header, *rows = tables.build_mean_rank_table(result["leaderboards"])
    if rows:
        print_table(header, rows)
        print_line(f"\n{statements.describe_mean_ranks(result['leaderboards'])}")


def _print_leaderboard(board: "Board") -> None:
    from uqbench.leaderboards import tables
    from uqbench.results import statements

    print_line(f"{tables.format_heading(board)} ({board['name']})\n", "bold")
    for sentence in statements.describe_board_violations(board):
        print_line(f"{sentence}\n", "red")
    for sentence in statements.describe_board_sites(board):
        print_line(f"{sentence}\n")
    is_wide = progress.get_console(stderr=False).width >= _MIN_WIDE_TERMINAL_COLUMNS
    title_by_metric = {
        metric: _SHORT_METRIC_TITLES.get(metric, title)
        for metric, title in tables.get_metric_columns(board).items()
        if is_wide or metric not in _WIDE_TERMINAL_METRICS or metric == board["metric"]
    }
    rows = [_format_leaderboard_row(row, title_by_metric, board["metric"]) for row in board["rows"]]
    print_table(["#", "Entry", "Seeds", *title_by_metric.values(), "Time"], rows)
    print_line()
    for sentence in tables.build_legend(board):
        print_line(sentence)
    print_line()
    for title, (header, *extra_rows) in tables.build_detail_tables(board).items():
        print_line(title, "bold")
        print_table(header, extra_rows)
        print_line()


def _format_leaderboard_row(row: "BoardRow", metrics: Iterable[str], ranking_metric: str) -> list[object]:
    """Return the table cells of a leaderboard's `row`. Only `ranking_metric` is shown with its interval."""
    from uqbench.leaderboards import tables
    from uqbench.results.text import format_decimal, format_entry_name, format_estimate

    metric_cells = []
    for metric in metrics:
        estimate = row["metrics"].get(metric)
        if estimate and metric != ranking_metric:
            metric_cells.append(format_decimal(estimate["value"]))
        else:
            metric_cells.append(format_estimate(estimate))
    rank = tables.format_rank(row, ranking_metric)
    time_cell = tables.format_cost_cells(row["cost"])[1]
    return [rank, format_entry_name(row), len(row["seeds"]), *metric_cells, time_cell]


def print_cache_info(info: JsonObject) -> None:
    """Print the directory and the usage that `uqbench.cache_info` returns."""
    print_line(f"{info['path']}\n", "bold")
    rows = [[kind, usage["entries"], f"{usage['bytes'] / 1e6:,.1f} MB"] for kind, usage in info["kinds"].items()]
    print_table(["Kind", "Entries", "Size"], rows)
