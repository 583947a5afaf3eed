"""The command `predict`."""

from typing import TYPE_CHECKING, Any

import click

import uqbench
from uqbench.cli import flags, output

if TYPE_CHECKING:
    from uqbench.api.predict import PredictionResult


def _parse_fold(context: click.Context, parameter: click.Parameter, value: str) -> int | str:
    if value != "all" and not value.isdecimal():
        raise click.BadParameter(f"{value!r} is neither a fold index nor 'all'.")
    return value if value == "all" else int(value)


def _print_result(result: "PredictionResult") -> None:
    output.print_predictions(result)
    if "decision" in result:
        output.print_line(result["decision"])
    output.print_line(result["predictor"])


@click.command()
@click.argument("run", type=flags.DIRECTORY)
@click.argument("images", nargs=-1, required=True)
@click.option(
    "--fold",
    default="0",
    metavar="INDEX|all",
    callback=_parse_fold,
    help="Index of the fold to predict with; 'all' is the mean of the folds, which was never scored. Default: 0.",
)
@click.option(
    "--precision",
    type=click.Choice(["auto", "fp32"]),
    default="fp32",
    help="fp32 equals an export on any device; auto uses mixed precision if the run was scored in it.",
)
@click.option("--csv", metavar="FILE", help="Also write the predictions to this CSV file.")
@flags.combine_options(flags.device, flags.plugin, flags.as_json)
def predict(as_json: bool, **arguments: Any) -> None:
    """Predict the class, probabilities, uncertainty and referral of IMAGES with a finished RUN. For research only."""
    output.print_json_or_text(uqbench.predict(**arguments), as_json, _print_result)
