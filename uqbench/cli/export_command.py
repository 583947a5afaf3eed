"""The command `export`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import uqbench
from uqbench.cli import flags, output

if TYPE_CHECKING:
    from uqbench.api.export import ExportResult


def _print_result(result: "ExportResult") -> None:
    if "promise" in result:
        output.print_line(f"{result['promise']}\n")
    output.print_line(result["predictor"])
    if "decision" in result:
        output.print_line(result["decision"])
    output.print_line(result["referral"])
    output.print_line(f"\nWrote {', '.join(result['files'])} to {result['directory']}.")
    output.print_line(result["check"])
    command = shlex.join(["python", str(Path(result["directory"], "example.py")), "FILE"])
    output.print_line(f"To use it: {command}")
    output.print_line(result["notice"], "yellow")


@click.command()
@click.argument("run", type=flags.DIRECTORY)
@click.option(
    "--out", type=flags.DIRECTORY, required=True, help="Directory to create. Only an earlier export is overwritten."
)
@click.option("--fold", type=int, default=0, help="Index of the fold to export. Default: 0.")
@flags.combine_options(flags.plugin, flags.as_json)
def export(as_json: bool, **arguments: Any) -> None:
    """Write the predictor of a finished RUN as an ONNX model, with a model card and an example. For research only."""
    output.print_json_or_text(uqbench.export(**arguments), as_json, _print_result)
