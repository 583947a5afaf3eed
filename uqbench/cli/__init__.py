"""The command line. Each command parses its flags, calls one Python function, and prints the result."""

import signal
from typing import Any

import click

from uqbench.cli import (
    adapt_command,
    export_command,
    installation_commands,
    monitor_command,
    predict_command,
    result_commands,
    run_commands,
)
from uqbench.util import process, progress
from uqbench.util.errors import UqbenchError


class _MainGroup(click.Group):
    """The top-level command group. It reports an error that the user can fix as one message, with exit status 1."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the command. With no arguments it is the process's entry point, and so also ends the process."""
        try:
            return super().__call__(*args, **kwargs)
        except SystemExit as error:
            if not (args or kwargs) and isinstance(error.code, int):
                process.schedule_fast_exit(error.code)
            raise

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with process.handle_fatal_signals(), progress.log_to_console():
                return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except process.Termination:
            click.echo("Error: Terminated by SIGTERM. The same command resumes.", err=True)
            ctx.exit(128 + signal.SIGTERM)
        except (UqbenchError, OSError) as error:
            raise click.ClickException(progress.replace_control_characters(error)) from error


@click.group(cls=_MainGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="uqbench")
def main() -> None:
    """Benchmark models and uncertainty methods on medical images."""
    process.configure_process()


for _command in (
    run_commands.run,
    run_commands.sweep,
    run_commands.benchmark,
    run_commands.evaluate,
    run_commands.data,
    result_commands.leaderboard,
    result_commands.report,
    result_commands.score,
    result_commands.compare,
    predict_command.predict,
    monitor_command.monitor,
    adapt_command.adapt,
    export_command.export,
    installation_commands.list_,
    installation_commands.plugin,
    installation_commands.cache,
    installation_commands.doctor,
):
    main.add_command(_command)
