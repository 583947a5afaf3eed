"""`uqbench.report`: write a page about one run, or a page that compares several."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from uqbench import templates
from uqbench.data.store import PreparedDataset
from uqbench.leaderboards import boards
from uqbench.leaderboards.set_tables import SET_TABLE_TITLE
from uqbench.reporting import comparison, plotting, run_summary, run_tables, training_plots
from uqbench.reporting.base_report import TargetReport
from uqbench.reporting.learning_curve import render_learning_curve
from uqbench.reporting.subgroups import score_subgroups
from uqbench.reporting.target_report import make_target_report
from uqbench.results import set_run, statements
from uqbench.results.fold_artifacts import get_set_path
from uqbench.results.record import Record
from uqbench.results.run_directory import RECORD_FILE
from uqbench.results.set_summaries import summarise_sets
from uqbench.results.stored_run import RunLike, StoredRun
from uqbench.util import files, progress
from uqbench.util.errors import UqbenchError

_IMAGE_FIGURE_NAMES = ("feature-space", "most-uncertain", "confidently-wrong")
"""The figures that are computed from the cases' images."""
_DIAGNOSTICS_HEADING = "Model diagnostics"


def report(
    run: RunLike | Sequence[RunLike],
    *,
    data_root: str | Path | None = None,
    images: bool = True,
    by: Sequence[str] = (),
    columns: str | Sequence[str] = (),
    device: str = "auto",
    on: str = "test",
) -> Path:
    """Write the HTML report of one run, or a comparison of several, and return the page's path.

    A run's report is `report/index.html` in its directory, with each figure beside it as SVG and PNG. A comparison
    has overlaid curves as PDF and SVG, and a LaTeX table.

    run: A result or run directory. Several of them, or a leaderboard directory, are compared.
    data_root: The location of the data, if they have moved since the run.
    images: Whether to show individual cases. If false, the report directory holds no case's image or id.
    by: Metadata columns whose subgroups are scored, in addition to sex, age, site, scanner and similar columns.
        For one run only.
    columns: The metrics of the table, as a list or separated by commas. For a comparison only.
    device: The device on which features and Grad-CAM are computed.
    on: The evaluation set to report on. A run's report on another set than "test" is in `report-SET/`, and the set
        must be external or shifted. A comparison takes any set.
    """
    sources: list[RunLike] = [run] if isinstance(run, str | os.PathLike) else list(run)
    if isinstance(columns, str):
        columns = columns.replace(",", " ").split()
    if not sources:
        raise UqbenchError("run is empty; expected one or more run directories, or a leaderboard directory.")
    first_directory = Path(sources[0]).expanduser().resolve()
    if len(sources) == 1 and not (first_directory / "records").is_dir():
        if columns:
            raise UqbenchError("columns applies only to a comparison. Pass several runs, or a leaderboard directory.")
        if by and on != "test":
            raise UqbenchError(f"by applies only to the test set, and on is {on!r}. Omit one of them.")
        subgroup_columns = [by] if isinstance(by, str) else by
        return _write_run_report(StoredRun.open(sources[0]), on, data_root, images, subgroup_columns, device)
    if by:
        raise UqbenchError("by applies only to one run's report. To compare subgroups on a leaderboard, set sets.by.")
    if len(sources) == 1:
        return _write_board_comparison(first_directory, columns, on)
    return _write_run_comparison(list(map(StoredRun.open, sources)), columns, on)


def _make_directory_name(prefix: str, set_name: str) -> str:
    """Return the name of the directory of a page on the set `set_name`."""
    return prefix if set_name == "test" else f"{prefix}-{get_set_path(Path(), set_name).stem}"


def _write_board_comparison(board_directory: Path, columns: Sequence[str], set_name: str) -> Path:
    """Write a comparison inside `board_directory`, with curves from the readable runs of its output directory."""
    records = boards.load_board_records(board_directory)
    runs = []
    if len(board_directory.parents) > 1:
        for record_path in board_directory.parents[1].glob(f"runs/*/{RECORD_FILE}"):
            with contextlib.suppress(UqbenchError):
                runs.append(StoredRun.open(record_path.parent))
    directory = board_directory / _make_directory_name("comparison", set_name)
    return comparison.write_comparison(directory / "index.html", directory, records, runs, columns, set_name)


def _write_run_comparison(runs: Sequence[StoredRun], columns: Sequence[str], set_name: str) -> Path:
    """Write a comparison in a new directory beside that of the first of `runs`."""
    run_by_entry_and_seed: dict[tuple[str, int], StoredRun] = {}
    for run in runs:
        set_run.validate_set_name(run, set_name)
        if boards.make_board_name(run.record) != boards.make_board_name(runs[0].record):
            raise UqbenchError(f"{run.directory} has other data or another split than {runs[0].directory}.")
        result_key = comparison.make_result_key(run.record)
        entry_key, seed, _ = result_key
        earlier_run = run_by_entry_and_seed.setdefault((entry_key, seed), run)
        if comparison.make_result_key(earlier_run.record) != result_key:
            raise UqbenchError(
                f"{run.directory} and {earlier_run.directory} are different results of one entry and seed."
            )
    prefix = f"comparison-{files.digest(sorted(run_by_entry_and_seed))[:8]}"
    directory = runs[0].directory.parent / _make_directory_name(prefix, set_name)
    records = list(map(set_run.add_class_scores, run_by_entry_and_seed.values()))
    return comparison.write_comparison(directory / "index.html", directory, records, runs, columns, set_name)


def _write_run_report(
    source_run: StoredRun,
    set_name: str,
    data_root: str | Path | None,
    show_images: bool,
    subgroup_columns: Sequence[str],
    device: str,
) -> Path:
    if set_name == "test" and not source_run.record.n_cases:
        return _write_unscored_report(source_run)
    run = set_run.complete_set_scores(set_run.select_set(source_run, set_name))
    source_record = set_run.add_class_scores(source_run)
    record = source_record if set_name == "test" else run.record
    target_report = make_target_report(record.target, run)
    load_data = functools.cache(functools.partial(run.load_dataset, data_root))
    subgroups = score_subgroups(run, subgroup_columns, load_data)
    show_cases = run.has_dataset and show_images
    notes = [
        *run_summary.describe_supplementary_results(record),
        *record.notes,
        statements.describe_run_case_counts(record),
        statements.describe_run_intervals(record),
        *statements.describe_outdated_protocol(record.protocol),
        "This report is for research only.",
    ]
    directory = run.directory / _make_directory_name("report", set_name)
    with plotting.use_report_style():
        figures_by_heading = _render_plots(run, target_report)
        if set_name == "test" and record.parent and record.parent.learning_curve:
            figures_by_heading = {"How many patients are needed?": [render_learning_curve(record)]} | figures_by_heading
        if show_cases and isinstance(run, set_run.SetRun) and not run.is_held_out:
            notes.append(f"There are no galleries, because the images of {set_name} are not in the run's dataset.")
        elif show_cases:
            try:
                _add_image_figures(figures_by_heading, run, load_data, device)
            except UqbenchError as error:
                progress.warn(f"The report shows no images. {error}")
                notes.append("The galleries are omitted, because the run's data or plugins were not available.")
        embedded_figures = _save_figures(figures_by_heading, directory)
    metric_table = run_summary.tabulate_metrics(record, all_metrics=True)
    subgroup_table = run_summary.tabulate_subgroups(record, subgroups)
    tables = run_tables.build_report_tables(record, target_report.tabulate_classes(), subgroup_table)
    html = templates.render_template(
        "report.html",
        mark="Built by uqbench.",
        title=run_summary.format_title(record),
        broken_guarantees=statements.describe_run_violations(record),
        flags=record.flags,
        **_build_set_context(source_record, run),
        answers=target_report.list_answers(subgroups),
        referred_table=target_report.tabulate_referred_cases() if show_cases else [],
        max_referred_cases=target_report.MAX_REFERRED_CASES,
        metric_table=metric_table,
        figures_by_heading=embedded_figures,
        tables={"All metrics": metric_table, **tables},
        notes=list(dict.fromkeys(notes)),
    )
    page_path = directory / "index.html"
    files.write_text(page_path, html)
    return page_path


def _write_unscored_report(run: StoredRun) -> Path:
    """Write the page of a run that was adapted to a site without labels. Only its other sets have metrics."""
    record = run.record
    html = templates.render_template(
        "report.html",
        mark="Built by uqbench.",
        title=run_summary.format_title(record),
        broken_guarantees=[],
        flags=record.flags,
        site_answers=[],
        set_notes=[*statements.describe_adaptation(record), *statements.describe_operating_point(record)],
        set_table=[],
        answers=[],
        referred_table=[],
        metric_table=[],
        figures_by_heading={},
        tables={
            **{
                f"At {name}": run_summary.tabulate_metrics(set_run.select_set(run, name).record) for name in record.sets
            },
            "Settings": run_tables.tabulate_settings(record),
        },
        notes=[*record.notes, "This report is for research only."],
    )
    page_path = run.directory / "report" / "index.html"
    files.write_text(page_path, html)
    return page_path


def _build_set_context(source_record: Record, run: StoredRun) -> dict[str, Any]:
    """Return the variables of report.html on the sites and the other sets.

    source_record: The record of `run` on its test set.
    """
    scores = source_record.sets.get(run.set_name)
    answers = statements.answer_run_sites(source_record, statements.format_published_path(run.directory))
    context = {
        "site_answers": answers,
        "set_notes": [
            *statements.describe_adaptation(source_record),
            *statements.describe_guarantee_sizes(source_record),
        ],
        "set_table": run_summary.tabulate_sets(source_record),
        "set_table_title": SET_TABLE_TITLE,
        "set_table_caption": statements.describe_set_table(summarise_sets(source_record), source_record.target),
        "case_table_name": "predictions.csv",
    }
    if not scores:
        return context
    return context | {
        "site_answers": [answer for answer in answers if answer.site in (run.set_name, *scores.members)],
        "set_notes": statements.describe_set_parts(scores.kind, run.test_cases.part_count),
        "case_table_name": "sets/",
    }


def _render_plots(run: StoredRun, target_report: TargetReport) -> dict[str, list[plotting.CaptionedFigure]]:
    """Return the figures that need no images, by heading."""
    plots_by_heading = dict(target_report.list_plots())
    plots_by_heading["Under distribution shift"] = list(training_plots.SHIFT_PLOTS.values())
    plots_by_heading[_DIAGNOSTICS_HEADING] = [training_plots.single_passes]
    if run.has_dataset and run.set_name == "test":
        trace_count = len(training_plots.load_traces(run))
        plots_by_heading[_DIAGNOSTICS_HEADING] = [
            training_plots.single_passes,
            *training_plots.TRAINING_CURVE_PLOTS.values(),
            *map(training_plots.make_trace_plot, range(1, trace_count + 1)),
        ]
    return {heading: list(plotting.render_figures(run, *plots)) for heading, plots in plots_by_heading.items()}


def _add_image_figures(
    figures_by_heading: dict[str, list[plotting.CaptionedFigure]],
    run: StoredRun,
    load_data: Callable[[], PreparedDataset],
    device: str,
) -> None:
    """Add the feature space and the galleries. Raise UqbenchError if the run's data or plugins are unavailable."""
    from uqbench.reporting.gallery import CaseRenderer, make_feature_space_plot

    renderer = CaseRenderer(run, load_data(), device)
    figures_by_heading[_DIAGNOSTICS_HEADING] += plotting.render_figures(
        run, make_feature_space_plot(lambda _: renderer)
    )
    figures_by_heading["Cases to review"] = list(renderer.render_galleries())


def _save_figures(
    figures_by_heading: Mapping[str, Sequence[plotting.CaptionedFigure]], directory: Path
) -> dict[str, list[plotting.EmbeddedFigure]]:
    """Write the figures to `directory`, and delete any other image figures that an earlier report left there."""
    figure_names = {figure.name for figures in figures_by_heading.values() for figure in figures}
    for name, suffix in itertools.product(set(_IMAGE_FIGURE_NAMES) - figure_names, ("png", "svg")):
        (directory / f"{name}.{suffix}").unlink(missing_ok=True)
    return {heading: [figure.save(directory) for figure in figures] for heading, figures in figures_by_heading.items()}
