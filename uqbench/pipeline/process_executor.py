"""The executor that runs tasks in worker processes. A spawned worker runs this module as its program."""

import collections
import contextlib
import dataclasses
import functools
import json
import os
import sys
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from uqbench.config import registry, user_code
from uqbench.pipeline.executor import Families, list_jobs, list_tasks
from uqbench.pipeline.job import Job
from uqbench.pipeline.job_builder import JobBuilder
from uqbench.pipeline.request import Request
from uqbench.util import cache, files, process, progress, workers
from uqbench.util.errors import UqbenchError

_MAX_CRASHES = 2
"""A job that has crashed this many workers fails, since it would crash the main process too."""


class SerializedJobs(TypedDict):
    """All that another process needs to rebuild some jobs, as JSON."""

    cache_directory: str
    plugin_paths: list[str]
    requests: list[dict[str, Any]]


class _TaskMessage(TypedDict):
    """A `NetworkTask` as a worker receives it. The worker skips the jobs at `crashed_indices`."""

    fold_index: int
    member_index: int
    job_indices: Sequence[int]
    crashed_indices: list[int]
    is_validating: bool


def serialize_jobs(jobs: Sequence[Job]) -> SerializedJobs:
    """Return the description of `jobs` for `deserialize_jobs`. Their downloads are complete, so none is requested."""
    requests = [
        dataclasses.replace(job.request, download=False, data_root=str(job.data_root) if job.data_root else None)
        for job in jobs
    ]
    return {
        "cache_directory": str(cache.get_cache_directory()),
        "plugin_paths": [str(plugin.file) for plugin in registry.get_registry().plugins if plugin.file],
        "requests": [json.loads(json.dumps(vars(request), default=str)) for request in requests],
    }


def deserialize_jobs(serialized: SerializedJobs) -> Callable[[int], Job]:
    """Configure this new process for the `serialized` jobs, and return a function that builds one by its index."""
    process.configure_process()
    os.environ["UQBENCH_CACHE"] = serialized["cache_directory"]
    for path in serialized["plugin_paths"]:
        registry.add_plugin(path)
    builder = JobBuilder()
    return functools.cache(lambda index: builder.build_job(Request(**serialized["requests"][index])))


@dataclass(frozen=True)
class ProcessExecutor:
    """Runs the tasks in a pool of processes.

    environments: the environment variables of each worker. Forked workers keep those of this process.
    busy_count: how many workers run at once, after the first task has ended.
    use_fork: fork the workers, in place of starting new interpreters.
    forward_epochs: send each epoch's metrics to the jobs' listeners as it ends.
    """

    environments: Sequence[Mapping[str, str]]
    busy_count: int
    use_fork: bool
    forward_epochs: bool = False

    def run(self, families: Families) -> Generator[Job, None, None]:
        jobs = list_jobs(families)
        for job in jobs:
            job.check_compatibility()
        crash_log = _CrashLog(jobs)
        tasks: list[_TaskMessage] = [
            {
                "fold_index": task.fold_index,
                "member_index": task.member_index,
                "job_indices": task.job_indices,
                "crashed_indices": crash_log.crashed_indices,  # Shared, so that a task is sent with the current list.
                "is_validating": jobs[task.job_indices[0]].is_validating,
            }
            for task in list_tasks(families)
        ]
        pending_task_counts = collections.Counter(index for task in tasks for index in task["job_indices"])
        running_job_by_task: dict[int, int] = {}
        with contextlib.ExitStack() as stack:
            pool = self._start_workers(jobs, stack.enter_context(cache.create_scratch_directory()))
            stack.callback(cache.remove_abandoned_files, *cache.RECOMPUTABLE_STAGES)
            events = workers.dispatch_tasks(
                tasks, pool, self.busy_count, lambda task: bool(_list_runnable_job_indices(task))
            )
            stack.enter_context(contextlib.closing(events))
            advance = stack.enter_context(progress.bar("Networks", len(tasks)))
            for task_index, event in events:
                job_indices = tasks[task_index]["job_indices"]
                if event is None:
                    advance()
                    pending_task_counts.subtract(job_indices)
                    yield from (jobs[index] for index in job_indices if not pending_task_counts[index])
                elif isinstance(event, workers.Crash):
                    running_index = running_job_by_task.pop(task_index, None)
                    crash_log.record_crash(job_indices if running_index is None else [running_index], event.cause)
                elif "job" in event:
                    running_job_by_task[task_index] = event["job"]
                else:
                    network_name, metrics = event["epoch"]
                    if self.forward_epochs:
                        for index in job_indices:
                            jobs[index].on_epoch(network_name, metrics)
                    advance(f"{network_name}: epoch {metrics['epoch']}, loss {metrics['train_loss']:.3f}", 0)

    def _start_workers(self, jobs: Sequence[Job], scratch_directory: Path) -> list[workers.Worker]:
        if self.use_fork:
            handler = functools.partial(_run_task, jobs.__getitem__, scratch_directory)
            return [workers.Worker.fork(handler) for _ in self.environments]
        jobs_path = scratch_directory / "jobs.json"
        files.write_json(jobs_path, serialize_jobs(jobs))
        return [workers.Worker.spawn(__name__, str(jobs_path), environment) for environment in self.environments]


class _CrashLog:
    """Counts the workers that each of `jobs` has crashed. `crashed_indices` lists the jobs that reached the limit."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._jobs = jobs
        self._crash_counts: collections.Counter[int] = collections.Counter()
        self.crashed_indices: list[int] = []

    def record_crash(self, job_indices: Sequence[int], cause: str) -> None:
        for index in job_indices:
            self._crash_counts[index] += 1
            if self._crash_counts[index] == _MAX_CRASHES:
                self.crashed_indices.append(index)
                self._jobs[index].crash_cause = cause


def _list_runnable_job_indices(task: _TaskMessage) -> list[int]:
    return [index for index in task["job_indices"] if index not in task["crashed_indices"]]


def _run_task(
    get_job: Callable[[int], Job], scratch_directory: Path, task: _TaskMessage, send: workers.SendEvent
) -> None:
    """Fill the cache for each job of `task`. An error in a job's settings or data is left for the job to report."""
    with contextlib.redirect_stdout(sys.stderr):
        for index in _list_runnable_job_indices(task):
            send({"job": index})
            with contextlib.suppress(UqbenchError, OSError):
                job = get_job(index)
                job.is_validating = task["is_validating"]
                job.precompute_fold(
                    task["fold_index"], task["member_index"], scratch_directory, lambda *epoch: send({"epoch": epoch})
                )


def _serve_tasks(jobs_path: Path) -> None:
    """Run tasks from standard input. Only responses go to standard output; all other output goes to standard error."""
    responses = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    with user_code.command_scope():
        handler = functools.partial(_run_task, deserialize_jobs(files.read_json(jobs_path)), jobs_path.parent)
        workers.serve(handler, sys.stdin, responses)


if __name__ == "__main__":
    _serve_tasks(Path(sys.argv[1]))
