"""The commands that prepare data and train: `run`, `sweep`, `benchmark`, `evaluate` and `data`."""

from collections.abc import Mapping, Sequence
from typing import Any

import click
from click.core import ParameterSource

import uqbench
from uqbench.cli import flags, output
from uqbench.config.defaults import BENCHMARK_MODEL, DEFAULT_DATA, DEFAULT_METHOD, DEFAULT_MODEL

_data_option = click.option(
    "--data", default=DEFAULT_DATA, show_default=True, help="Dataset name. See `uqbench list datasets`."
)
_seeds_option = click.option("--seeds", type=int, help="Number of seeds, starting at seed 0.")


@click.command()
@click.option(
    "--model",
    default=DEFAULT_MODEL,
    show_default=True,
    help="Model name, or FILE.py:factory. See `uqbench list models`.",
)
@click.option("--uq", default=DEFAULT_METHOD, show_default=True, help="Uncertainty method, or several joined by +.")
@_data_option
@flags.data_root
@click.option("--seed", type=int, default=0, show_default=True, help="Training seed. It does not affect the split.")
@click.option("--validate", is_flag=True, help="Score only validation cases and record nothing, to tune settings.")
@flags.training
def run(as_json: bool, **arguments: Any) -> None:
    """Train and score a model and method, and add the result to its leaderboard."""
    output.print_json_or_text(uqbench.run(**arguments).to_json(), as_json, output.print_run_result)


@click.command()
@click.argument("file", type=flags.EXISTING_FILE, required=False)
@click.option("--model", help="Comma-separated models.")
@click.option("--uq", help="Comma-separated methods.")
@click.option("--data", help="Comma-separated datasets.")
@click.option(
    "--data-root", multiple=True, metavar="[DATASET=]PATH", help="File or directory of a dataset. Repeatable."
)
@_seeds_option
@click.option("--dry-run", is_flag=True, help="Validate the grid and print the plan, without training.")
@click.option(
    "--executor", type=click.Choice(["local", "slurm"]), default="local", show_default=True, help="Execution backend."
)
@click.option(
    "--slurm",
    multiple=True,
    metavar="KEY=VALUE",
    callback=flags.parse_key_value_pairs,
    help="Slurm parameter, such as partition=gpu. Repeatable.",
)
@flags.training
@click.pass_context
def sweep(ctx: click.Context, /, as_json: bool, data_root: Sequence[str], **arguments: Any) -> None:
    """Run a grid, from flags or a TOML FILE. Numbers and choices in --set may be lists, as in train.lr=1e-3,1e-4."""
    sweep_result = uqbench.sweep(data_root=_parse_data_roots(data_root), **_drop_default_arguments(ctx, arguments))
    if arguments["dry_run"]:
        output.print_json_or_text(sweep_result, as_json, output.print_sweep_plan)
    else:
        output.print_json_or_text(sweep_result, as_json, output.print_leaderboards)
    _raise_if_runs_failed(sweep_result)


def _parse_data_roots(texts: Sequence[str]) -> dict[str | None, str]:
    """Return the path in each `[DATASET=]PATH` by its dataset. A path without a dataset has the key None."""
    dataset_names = {dataset["name"] for dataset in uqbench.catalogue("datasets")["datasets"]}
    root_by_dataset: dict[str | None, str] = {}
    for text in texts:
        name, separator, path = text.partition("=")
        if separator and name in dataset_names:
            root_by_dataset[name] = path
        else:
            root_by_dataset[None] = text
    return root_by_dataset


def _drop_default_arguments(ctx: click.Context, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return only the `arguments` that the user specified, so that no default overrides a sweep file."""
    return {
        name: value for name, value in arguments.items() if ctx.get_parameter_source(name) != ParameterSource.DEFAULT
    }


def _raise_if_runs_failed(sweep_result: Mapping[str, Any]) -> None:
    """Raise an error if the return value of `uqbench.sweep` or `uqbench.benchmark` has a failed run."""
    if sweep_result["failed"]:
        raise uqbench.UqbenchError(
            f"{sweep_result['failed']} of {len(sweep_result['cells'])} runs failed. The same command retries them."
        )


@click.command()
@_data_option
@flags.data_root
@click.option("--model", default=BENCHMARK_MODEL, show_default=True, help="Comma-separated models.")
@click.option("--uq", help="Comma-separated methods, instead of the standard panel.")
@click.option("--quick", is_flag=True, help="Use fewer methods, 3 folds and 5 epochs, for a preliminary result.")
@_seeds_option
@click.option("--dry-run", is_flag=True, help="Audit, validate and estimate the duration, without training.")
@flags.training
@click.pass_context
def benchmark(ctx: click.Context, /, as_json: bool, **arguments: Any) -> None:
    """Audit the data, run the standard panel of methods under shift and on any other sets, and recommend one."""
    benchmark_result = uqbench.benchmark(**_drop_default_arguments(ctx, arguments))
    output.print_json_or_text(benchmark_result, as_json, output.print_benchmark)
    _raise_if_runs_failed(benchmark_result)


@click.command()
@click.argument("run", type=flags.DIRECTORY)
@flags.combine_options(
    flags.evaluation_sets, flags.data_root, flags.download, flags.settings, flags.device, flags.plugin, flags.as_json
)
def evaluate(as_json: bool, **arguments: Any) -> None:
    """Score a finished RUN on new sets without training, and add them to its directory and leaderboards."""
    output.print_json_or_text(uqbench.evaluate(**arguments).to_json(), as_json, output.print_run_result)


@click.group()
def data() -> None:
    """Prepare or audit a dataset."""


_dataset_options = flags.combine_options(
    click.argument("data"),
    flags.data_root,
    flags.download,
    flags.settings,
    flags.transforms,
    flags.plugin,
    flags.as_json,
)


@data.command()
@_dataset_options
@click.option("--export", type=flags.DIRECTORY, help="Also write a compact copy of the dataset to this directory.")
@click.option(
    "--manifest", metavar="FILE", help="Also write each file's role to this CSV file, to edit and read as a table."
)
def prepare(as_json: bool, **arguments: Any) -> None:
    """Decode a dataset into the cache, and save its --data-root for later commands."""
    output.print_json_or_text(uqbench.prepare(**arguments), as_json, output.print_dataset_summary)


@data.command()
@_dataset_options
@flags.out
def audit(as_json: bool, **arguments: Any) -> None:
    """Check for leaks, duplicates, rare classes and shortcuts, and write a contact sheet of the model's inputs."""
    output.print_json_or_text(uqbench.audit(**arguments), as_json, output.print_audit)
