"""`uqbench sweep`: execute a grid of runs, defined by arguments or a TOML file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from uqbench.pipeline import inline_plugins
from uqbench.sweeps import grid, runner, slurm_options
from uqbench.util.errors import unknown

_EXECUTORS = ("local", "slurm")


def sweep(
    file: str | Path | None = None,
    *,
    out: str | Path = ".",
    dry_run: bool = False,
    executor: str = "local",
    workers: int | None = None,
    slurm: Mapping[str, Any] | None = None,
    **arguments: Any,
) -> runner.SweepResult:
    """Run every combination of models, methods, datasets, seeds and option values.

    file: a TOML file that defines the grid.
    out: the directory that contains `runs/` and `leaderboards/`.
    dry_run: whether to only validate the grid and return the plan.
    executor: "local" or "slurm".
    workers: the number of networks to train in parallel with the local executor.
    slurm: the parameters of submitit's `SlurmExecutor`, as in `{"partition": "gpu"}`.
    arguments: the arguments of `run`, which override the file. `model`, `uq`, `data` and the values of `settings` may
        be lists, `seeds` is a count or a list, and `data_root` may map datasets to their roots.

    Returns a dict of the `leaderboards`, the numbers of distinct `networks` and of `failed` runs, and "cells", which
    describes each run. A run that fails has an `error`, and does not stop the others.
    """
    if executor not in _EXECUTORS:
        raise unknown("executor", executor, _EXECUTORS)
    slurm_options.build_parameters(slurm or {}, needs_gpu=False)  # Reject an invalid value before preparing data.
    with inline_plugins.register_objects(arguments | {"workers": workers}) as resolved_arguments:
        workers = resolved_arguments.pop("workers")
        overrides = grid.select_specified_arguments(resolved_arguments)
        file_grids = grid.read_sweep_file(Path(file)) if file else [{}]
        grids = []
        for file_grid in file_grids:
            settings = {**file_grid.get("settings", {}), **overrides.get("settings", {})}
            grids.append({**file_grid, **overrides, "out": out, "settings": settings})
        return runner.run_sweep(
            runner.build_jobs(grids), dry_run=dry_run, executor=executor, workers=workers, slurm=slurm
        )
