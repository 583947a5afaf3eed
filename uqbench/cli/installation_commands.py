"""The commands that inspect the installation: `list`, `plugin`, `cache` and `doctor`."""

import functools
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

import click

import uqbench
from uqbench.cli import flags, output


@click.command("list")
@click.argument("kind", required=False)
@click.argument("name", default="*")
@flags.combine_options(flags.plugin, flags.as_json)
def list_(kind: str | None, name: str, as_json: bool) -> None:
    """List the installed components.

    KIND is datasets, models, methods, metrics, transforms, shifts, listeners, settings or plugins. With a NAME,
    which may contain wildcards, the options are listed too.
    """
    print_text = functools.partial(output.print_catalogue, with_options=name != "*" or kind == "settings")
    output.print_json_or_text(uqbench.catalogue(kind, name), as_json, print_text)


@click.group()
def plugin() -> None:
    """Create or check a plugin."""


@plugin.command()
@click.argument("name")
@click.option("--only", type=click.Choice(["dataset", "model", "method"]), help="Generate only this component.")
@click.option("--into", type=flags.DIRECTORY, default=".", help="Parent directory of the new package.")
def new(name: str, only: str | None, into: Path) -> None:
    """Generate an installable package with a working dataset, model and method."""
    directory = uqbench.new_plugin(name, only=only, into=into)
    output.print_line(
        f"Wrote {directory}. Next:\n  pip install -e {shlex.quote(str(directory))}\n  uqbench plugin check {name}"
    )


@plugin.command()
@click.argument("name", required=False)
@flags.combine_options(flags.data_root, flags.device, flags.plugin, flags.as_json)
def check(name: str | None, data_root: Path | None, device: str, as_json: bool) -> None:
    """Run the conformance checks on the plugin or component NAME, or by default on all."""
    checks = uqbench.check_plugin(name, data_root=data_root, device=device)
    output.print_json_or_text({"checks": checks}, as_json, output.print_checks)
    _raise_if_checks_failed(checks)


def _raise_if_checks_failed(checks: Sequence[Mapping[str, object]]) -> None:
    failed_count = sum(outcome["status"] == "failed" for outcome in checks)
    if failed_count:
        raise uqbench.UqbenchError(f"{failed_count} of {len(checks)} checks failed.")


@click.group()
def cache() -> None:
    """Inspect or clear the cache. UQBENCH_CACHE sets its directory."""


@cache.command()
@flags.as_json
def info(as_json: bool) -> None:
    """Print the cache directory, and the number and size of its entries."""
    output.print_json_or_text(uqbench.cache_info(), as_json, output.print_cache_info)


@cache.command()
@click.argument("kinds", nargs=-1)
def clear(kinds: tuple[str, ...]) -> None:
    """Remove cached data, networks, features and predictions, or only KINDS. Downloads are removed only if named."""
    for kind, removed_count in uqbench.cache_clear(*kinds).items():
        click.echo(f"{kind}: {removed_count} removed")


@click.command()
@flags.device
@click.option(
    "--precision",
    type=click.Choice(["auto", "fp32", "fp16"]),
    default="auto",
    help="Floating-point precision, as in train.precision.",
)
@flags.as_json
def doctor(device: str, precision: str, as_json: bool) -> None:
    """Check the GPU's results against the CPU's, and measure its throughput. This takes about a minute."""
    diagnosis = uqbench.doctor(device=device, precision=precision)
    output.print_json_or_text(diagnosis, as_json, output.print_device_diagnosis)
    _raise_if_checks_failed(diagnosis["checks"])
