"""The command `adapt`."""

from typing import Any

import click

import uqbench
from uqbench.cli import flags, output


@click.command()
@click.argument("source")
@click.argument("site")
@click.option(
    "--uq", default="auto", help="Methods to fit, joined by +. Default: auto, which chooses by cross-validation."
)
@click.option(
    "--labels",
    default="",
    metavar="20,50,100",
    help="Draw the learning curve at these numbers of labelled patients, and fit on the largest.",
)
@click.option("--absent", multiple=True, metavar="CLASS", help="Class that does not occur at the site. Repeatable.")
@click.option("--fold", type=int, default=0, help="Index of the run's fold to adapt, from 0.")
@click.option("--seed", type=click.IntRange(0), default=0, help="Seed of the cross-validation and of the draws.")
@flags.combine_options(
    flags.settings, flags.output_columns, flags.data_root, flags.device, flags.plugin, flags.out, flags.as_json
)
def adapt(as_json: bool, **arguments: Any) -> None:
    """Derive a run from SOURCE that is adapted to SITE.

    SOURCE is a run, and SITE one of its external sets or a directory or table of images; or both are tables of outputs.
    """
    output.print_json_or_text(uqbench.adapt(**arguments).to_json(), as_json, _print_derived_run)


def _print_derived_run(result: output.JsonObject) -> None:
    """Print what was fitted, the metrics before and after, any learning curve, and the run's directory."""
    from uqbench.reporting import adaptation, run_summary
    from uqbench.results import record, statements
    from uqbench.results.adaptation import LEARNING_CURVE_FILE

    run = record.parse_record({**result, "replicates": {}, "sets": {}})
    output.print_line(run_summary.format_title(run), "bold")
    for sentence in statements.describe_run_violations(run):
        output.print_line(sentence, "red")
    if run.n_cases:
        output.print_line(f"{statements.describe_run_case_counts(run)}\n")
        header, *rows = adaptation.tabulate_changes(run)
        output.print_table(header, rows)
        output.print_line()
    for sentence in (
        *statements.describe_adaptation(run),
        *statements.describe_operating_point(run),
        *statements.describe_run_guarantee(run),
        *run.notes,
    ):
        output.print_line(sentence)
    header, *rows = adaptation.tabulate_learning_curve(run)
    if rows:
        output.print_line()
        output.print_table(header, rows)
        output.print_line(f"\n{statements.describe_learning_curve(run)}")
        for sentence in statements.describe_guarantee_sizes(run):
            output.print_line(sentence)
        output.print_line(f"Learning curve: {result['run_dir']}/{LEARNING_CURVE_FILE}", "dim")
    output.print_line(f"Run: {result['run_dir']}", "dim")
