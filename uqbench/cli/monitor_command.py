"""The command `monitor`."""

import shlex
from typing import TYPE_CHECKING, Any

import click

import uqbench
from uqbench.cli import flags, output

if TYPE_CHECKING:
    from uqbench.api.monitor import MonitorResult


def _print_result(result: "MonitorResult") -> None:
    from uqbench.results import statements

    output.print_line(statements.describe_drift_verdict(result), "bold red" if result["drift"] else "bold")
    for sentence in statements.describe_drift_changes(result):
        output.print_line(sentence)
    output.print_line()
    header, *rows = statements.tabulate_drift(result)
    output.print_table(header, rows)
    output.print_line()
    for sentence in (*statements.describe_drift_limits(result), *result["notes"]):
        output.print_line(sentence)
    if result["next_command"]:
        output.print_line(f"Next, with labels for some of the site's patients: {result['next_command']}", "bold")


@click.command()
@click.argument("source")
@click.argument("site")
@click.option(
    "--alpha",
    type=float,
    default=0.05,
    show_default=True,
    help="Probability of any false alarm, over all calls on a growing set.",
)
@click.option("--fold", type=int, default=0, help="Index of the run's fold to monitor. Default: 0.")
@flags.combine_options(flags.output_columns, flags.settings, flags.data_root, flags.device, flags.plugin, flags.as_json)
def monitor(as_json: bool, **arguments: Any) -> None:
    """Test the unlabelled cases of SITE for drift from the validation cases of SOURCE, and say what moved.

    SOURCE is a run, and SITE its kind of data or the name of one of its sets; or both are tables of outputs.
    """
    result = uqbench.monitor(**arguments)
    if result["next_command"]:
        for path in click.get_current_context().meta[flags.PLUGIN_PATHS_KEY]:
            result["next_command"] += f" --plugin {shlex.quote(path)}"
    output.print_json_or_text(result, as_json, _print_result)
