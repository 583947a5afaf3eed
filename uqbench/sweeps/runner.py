"""Validate a sweep's jobs, group them into families that share a network, and run the unfinished ones."""

import collections
import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

from uqbench.config.run_config import get_changed_settings
from uqbench.leaderboards import boards
from uqbench.pipeline.executor import Families
from uqbench.pipeline.job import Job
from uqbench.pipeline.job_builder import JobBuilder
from uqbench.pipeline.listeners import ListenerDispatcher
from uqbench.results.board_types import Board
from uqbench.results.text import format_count, format_entry_name
from uqbench.sweeps import backends, grid
from uqbench.util import progress
from uqbench.util.errors import UqbenchError


class RunDescription(TypedDict):
    """The arguments of one run. `settings` has only the values that differ from the defaults."""

    model: str
    uq: str
    data: str
    seed: int
    transforms: Sequence[str]
    settings: dict[str, Any]


class RunStatus(RunDescription):
    """One run of a sweep.

    run_dir: its directory, or None if it has not finished.
    network: the number, from 1, of the network that it starts from; None if it had finished before the sweep.
    error: its error message, if it failed.
    """

    run_dir: str | None
    network: int | None
    error: str | None


class SweepResult(TypedDict):
    """The outcome of a sweep, or the plan of a dry run.

    cells: the status of each run.
    networks: the number of distinct networks in each fold that the unfinished runs start from.
    failed: the number of failed runs.
    leaderboards: the test-set leaderboards of the finished runs; empty for a dry run.
    """

    cells: list[RunStatus]
    networks: int
    failed: int
    leaderboards: list[Board]


def build_jobs(grids: Sequence[grid.Grid], inputs: JobBuilder | None = None) -> list[Job]:
    """Return a job for each distinct run of `grids`. Pass `inputs` to reuse the datasets that it has loaded."""
    inputs = inputs or JobBuilder()
    return [inputs.build_job(request) for request in grid.build_requests(grids)]


def run_sweep(
    jobs: Sequence[Job],
    *,
    dry_run: bool,
    executor: str,
    workers: int | None,
    slurm: Mapping[str, Any] | None = None,
    on_validated: Callable[[Families], None] = lambda families: None,
) -> SweepResult:
    """Validate all `jobs`, run the unfinished ones, and rebuild the leaderboards.

    `on_validated` is called with the families of unfinished jobs, after validation and before any training. The other
    parameters are those of `uqbench.sweep`.
    """
    if executor == "slurm":
        for job in jobs:
            # A job that was allocated a GPU must never fall back on its CPU.
            job.request = dataclasses.replace(job.request, device=job.request.device.replace("auto", "cuda"))
            job.is_remote = True
    families = _validate_and_group_jobs(jobs)
    on_validated(families)
    family_number_by_job_id = {id(job): number for number, family in enumerate(families, 1) for job in family}
    error_by_job_id: dict[int, str | None] = {}
    test_boards = []
    if not dry_run:
        pending_count = len(family_number_by_job_id)
        progress.say(
            f"{format_count(len(jobs), 'run')}: {len(jobs) - pending_count} already finished, {pending_count} pending."
        )
        try:
            for job in jobs:
                if id(job) not in family_number_by_job_id:
                    _record_finished_job(job)
            if families:
                if executor == "slurm":
                    outcomes = backends.run_on_slurm(families, slurm or {})
                else:
                    outcomes = backends.run_locally(families, workers)
                error_by_job_id = _collect_outcomes(outcomes, pending_count)
        finally:
            board_names = {id(job): boards.make_board_name(job.read_record()) for job in jobs if job.is_finished}
            all_boards, _ = boards.rebuild_leaderboards(jobs[0].output_directory, with_sets=True)
        test_boards = [
            board for board in all_boards if board["set"] == "test" and board["name"] in board_names.values()
        ]
        _send_leaderboards(jobs, board_names, all_boards)
    statuses: list[RunStatus] = [
        {
            **_make_run_description(job),
            "run_dir": str(job.run_directory) if job.is_finished else None,
            "network": family_number_by_job_id.get(id(job)),
            "error": error_by_job_id.get(id(job)),
        }
        for job in jobs
    ]
    failed_count = sum(map(bool, error_by_job_id.values()))
    return {"cells": statuses, "networks": len(families), "failed": failed_count, "leaderboards": test_boards}


def _record_finished_job(job: Job) -> None:
    """Add the stored result of `job` to its leaderboard, and send it to the job's listeners as `uqbench run` would."""
    if job.plan.listeners:
        job.finish(rebuild_leaderboards=False)
    else:
        boards.add_record(job.read_record(), job.output_directory, rebuild=False)


def _send_leaderboards(jobs: Sequence[Job], board_names: Mapping[int, str], all_boards: Sequence[Board]) -> None:
    """Send each listener the boards of its jobs. `board_names` has that of each finished job, by the job's `id`."""
    listener_by_key = {}
    board_names_by_key = collections.defaultdict(set)
    for job in jobs:
        for listener in job.plan.listeners:
            key = repr((listener.name, listener.options))
            listener_by_key[key] = listener
            board_names_by_key[key].add(board_names.get(id(job)))
    for key, listener in listener_by_key.items():
        listener_boards = [board for board in all_boards if board["name"] in board_names_by_key[key]]
        ListenerDispatcher([listener]).notify(
            operator.methodcaller("update_leaderboards", listener_boards, jobs[0].output_directory)
        )


def _make_run_description(job: Job) -> RunDescription:
    """Return the names, seed and changed settings of `job`. It computes no cache key, so `job` may be invalid."""
    return {
        "model": job.plan.model.name,
        "uq": job.plan.uq,
        "data": job.request.data,
        "seed": job.request.seed,
        "transforms": job.request.transforms,
        "settings": get_changed_settings(job.plan),
    }


def _format_label(job: Job) -> str:
    entry_label = format_entry_name({**_make_run_description(job), "flags": []})
    return f"{entry_label} on {job.request.data}, seed {job.request.seed}"


def _validate_and_group_jobs(jobs: Sequence[Job]) -> list[list[Job]]:
    """Group the unfinished `jobs` by the network that they start from. Raise an error if any of them is invalid."""
    jobs_by_network_key: dict[str, list[Job]] = {}
    validated_configurations = set()
    for job in jobs:
        try:
            if job.is_finished:
                continue
            engine = job.make_engine(on_cpu=True)
            configuration = repr(
                (
                    job.plan.model.name,
                    job.plan.uq,
                    job.plan.get_public_settings(),
                    engine.factory.task,
                    job.data.fingerprint,
                )
            )
            if configuration not in validated_configurations:
                engine.check_compatibility()
                validated_configurations.add(configuration)
            job.is_compatibility_checked = True
            jobs_by_network_key.setdefault(engine.make_train_spec(0).key, []).append(job)
        except UqbenchError as error:
            raise UqbenchError(f"{_format_label(job)}: {error}") from error
    return list(jobs_by_network_key.values())


def _collect_outcomes(outcomes: backends.JobOutcomes, job_count: int) -> dict[int, str | None]:
    """Log each of `outcomes` as it arrives, and return each job's error message, or None, by the job's `id`."""
    error_by_job_id = {}
    with progress.bar("Sweep", job_count) as advance:
        for job, error in outcomes:
            error_by_job_id[id(job)] = error
            status = f"FAILED. {error}" if error else "done"
            progress.say(f"[{len(error_by_job_id)}/{job_count}] {_format_label(job)}: {status}")
            advance()
    return error_by_job_id
