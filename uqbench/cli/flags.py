"""The click options that several commands share. Each is a decorator."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

import uqbench
from uqbench.config.defaults import DEVICES

PLUGIN_PATHS_KEY = "uqbench.plugin_paths"
"""The key of the values of `--plugin` in the click context's `meta`."""


def parse_key_value_pairs(ctx: click.Context, param: click.Parameter, texts: Sequence[str]) -> dict[str, str]:
    """Parse the `KEY=VALUE` texts of a repeatable option, as a click callback."""
    value_by_key = {}
    for text in texts:
        key, separator, value = text.partition("=")
        if not separator:
            raise click.BadParameter(f"{text!r} is not of the form {param.metavar}.")
        value_by_key[key.strip()] = value
    return value_by_key


def _load_plugins(ctx: click.Context, param: click.Parameter, paths: Sequence[str]) -> None:
    ctx.meta[PLUGIN_PATHS_KEY] = paths
    for path in paths:
        uqbench.add_plugin(path)


def combine_options[Command: Callable[..., Any]](
    *decorators: Callable[[Command], Command],
) -> Callable[[Command], Command]:
    """Return one decorator that applies all `decorators`. `--help` lists their options in this order."""

    def apply_decorators(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply_decorators


EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
DIRECTORY = click.Path(file_okay=False, path_type=Path)

settings = click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="section.option=value",
    callback=parse_key_value_pairs,
    help="Set an option, such as model.depth=50. See `uqbench list KIND NAME`. Repeatable.",
)
plugin = click.option(
    "--plugin",
    multiple=True,
    metavar="FILE",
    callback=_load_plugins,
    expose_value=False,
    help="Load this Python file as a plugin. Repeatable.",
)
data_root = click.option("--data-root", type=click.Path(path_type=Path), help="File or directory of the dataset.")
download = click.option("--download", is_flag=True, help="Download the dataset if it is missing.")
transforms = click.option(
    "--transform", "transforms", multiple=True, help="Transform to apply. See `uqbench list transforms`. Repeatable."
)
out = click.option("--out", type=DIRECTORY, default=".", help="Directory that contains runs/ and leaderboards/.")
device = click.option(
    "--device",
    type=click.Choice(DEVICES),
    default="auto",
    help="Compute device. auto selects the first available of CUDA, MPS and the CPU.",
)
metric = click.option(
    "--metric", help="Metric name. See `uqbench list metrics`. Default: augrc, or ood_auroc on an OOD set."
)
on = click.option("--on", default="test", metavar="SET", help="Evaluation set to use, such as a site or shift.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of tables.")
listeners = combine_options(
    click.option("--wandb", is_flag=True, help="Also log to Weights & Biases; offline if there is no API key."),
    click.option(
        "--listener", "listeners", multiple=True, help="Listener to notify. See `uqbench list listeners`. Repeatable."
    ),
)
output_columns = combine_options(
    click.option("--positive", help="Positive class of two, for sensitivity. Default: inferred from the class names."),
    click.option("--ordered", is_flag=True, help="Treat the classes as grades, in the order of their columns."),
    click.option("--logits", is_flag=True, help="Treat the outputs as logits, regardless of their column names."),
    click.option(
        "--probability-column", help="Column of the positive class's probability, if the names are ambiguous."
    ),
    click.option("--label-column", help="Column of labels. Default: a name such as label, class or diagnosis."),
    click.option(
        "--patient-column", help="Column of patient ids, or none. Default: a name such as patient, subject or group."
    ),
    click.option(
        "--split-column", help="Column of train, val and test, or none. Default: a name such as split or set."
    ),
)
evaluation_sets = combine_options(
    click.option("--shift", is_flag=True, help="Also score corrupted test images. See `uqbench list shifts`."),
    click.option(
        "--external",
        multiple=True,
        metavar="NAME=[DATASET:]PATH",
        help="Also score this directory or table as an external set. Repeatable.",
    ),
    click.option(
        "--ood",
        multiple=True,
        metavar="DATASET",
        help="Also score out-of-distribution detection on this dataset. Repeatable.",
    ),
    click.option(
        "--ood-root", multiple=True, metavar="[DATASET=]PATH", help="File or directory of an --ood dataset. Repeatable."
    ),
)
training = combine_options(
    click.option(
        "--checkpoint", multiple=True, metavar="FILE", help="Score these trained weights. Repeat it for an ensemble."
    ),
    click.option("--classes", metavar="A,B", help="Classes of a trained model, in the order of its outputs."),
    download,
    settings,
    click.option("--recipe", default="default", help="Named group of settings, such as paper."),
    click.option("--epochs", metavar="N", help="Short for --set train.epochs=N."),
    click.option(
        "--folds",
        metavar="K",
        help="Number of grouped folds; 1 is an 80/10/10 split. Default: the official split, or 5.",
    ),
    click.option(
        "--split", metavar="group|image", help="Unit of the split. image leaks patients, to measure that effect."
    ),
    transforms,
    click.option(
        "--hold-out",
        multiple=True,
        metavar="COLUMN[=VALUE]",
        help="Hold out the cases with VALUE as an external set; without VALUE, each value in turn. Repeatable.",
    ),
    evaluation_sets,
    device,
    click.option(
        "--workers",
        type=click.IntRange(1),
        help="Number of networks to train in parallel. Default: set by the available cores and memory.",
    ),
    listeners,
    plugin,
    out,
    as_json,
)
