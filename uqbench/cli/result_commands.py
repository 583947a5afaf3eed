"""The commands that read results: `leaderboard`, `report`, `score`, `compare` and `predict`."""

from pathlib import Path
from typing import Any

import click

import uqbench
from uqbench.cli import flags, output


@click.command()
@click.argument("data", required=False)
@flags.combine_options(flags.metric, flags.on)
@click.option(
    "--format", "output_format", type=click.Choice(["markdown", "csv", "latex", "html"]), help="Output format."
)
@flags.combine_options(flags.listeners, flags.settings, flags.plugin, flags.out, flags.as_json)
def leaderboard(output_format: str | None, as_json: bool, **arguments: Any) -> None:
    """Rebuild the leaderboards from their records, and print them, ranked by --metric."""
    from uqbench.leaderboards import formats, ranking

    boards = uqbench.leaderboard(**arguments)
    if output_format and not as_json:
        click.echo(formats.FORMATTERS[output_format](boards), nl=False)
    else:
        listing = {"leaderboards": boards, "mean_ranks": ranking.compute_mean_ranks(boards)}
        output.print_json_or_text(listing, as_json, output.print_leaderboards)


@click.command()
@click.argument("run", nargs=-1, required=True, type=flags.DIRECTORY)
@click.option("--columns", default="", metavar="METRICS", help="Metrics of a comparison, such as auroc,ece,augrc.")
@click.option(
    "--images/--no-images", default=True, help="Include images of cases. Without them the page can be shared."
)
@click.option("--by", multiple=True, metavar="COLUMN", help="Also report metrics by this column's values. Repeatable.")
@flags.combine_options(flags.on, flags.data_root, flags.device, flags.plugin)
def report(**arguments: Any) -> None:
    """Write a self-contained HTML report on one run, or a comparison of several runs or a leaderboard's entries."""
    output.print_line(str(uqbench.report(**arguments)))


@click.command()
@click.argument("file", type=click.Path(exists=True, path_type=Path))
@click.option("--uq", help="Calibrators or risk-control, joined by +, to fit on the validation rows.")
@flags.settings
@click.option("--name", help="Add the result under this name to the leaderboard with the same test cases.")
@click.option("--board", help="Leaderboard to add the result to, if several match.")
@click.option("--seed", type=int, default=0, help="Seed under which the result is recorded.")
@flags.output_columns
@click.option("--report", "keep", is_flag=True, help="Also write an HTML report.")
@flags.combine_options(flags.plugin, flags.out, flags.as_json)
def score(as_json: bool, **arguments: Any) -> None:
    """Score the predictions of any model, from a table or an .npz of labels and probabilities or logits, or a run."""
    result = uqbench.score(**arguments)
    report_fields = {}
    if arguments["keep"] and result.run_dir:
        report_fields["report"] = str(uqbench.report(result.run_dir))
    output.print_json_or_text(result.to_json() | report_fields, as_json, output.print_run_result)


@click.command()
@click.argument("runs", nargs=-1, required=True, type=flags.DIRECTORY)
@flags.combine_options(flags.metric, flags.on, flags.plugin, flags.as_json)
def compare(as_json: bool, **arguments: Any) -> None:
    """Test whether runs on the same cases differ significantly. The seeds of an entry are pooled."""
    output.print_json_or_text(uqbench.compare(**arguments), as_json, output.print_comparison)
