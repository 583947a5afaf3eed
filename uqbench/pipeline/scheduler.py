"""Selects the executor that suits some jobs and this machine, and runs them with it."""

from collections.abc import Generator

from uqbench.pipeline.executor import Executor, Families, SerialExecutor, list_jobs, list_tasks
from uqbench.pipeline.inline_plugins import OBJECT_PACKAGE
from uqbench.pipeline.job import Job
from uqbench.pipeline.process_executor import ProcessExecutor
from uqbench.results.result import Result
from uqbench.util import progress
from uqbench.util.errors import UqbenchError

_MIN_IMAGES_TO_SPAWN = 30_000
"""Training on fewer images, over all epochs and networks, takes less time than starting a new interpreter."""


def select_executor(families: Families, worker_count: int | None, *, forward_epochs: bool = False) -> Executor:
    """Return a process pool for `families`, or a serial executor if a pool would not help. Log the device.

    worker_count: the user's number of workers, or None for the most that all of the jobs allow.
    forward_epochs: have workers send each epoch's metrics to the jobs' listeners as it ends.
    """
    jobs = list_jobs(families)
    if not jobs:
        return SerialExecutor()
    if worker_count is not None and worker_count < 1:
        raise UqbenchError(f"workers must be at least 1; got {worker_count}.")
    from uqbench.pipeline import worker_allocation

    task_count = len(list_tasks(families))
    allocations = [
        worker_allocation.allocate_workers(job.hardware, job.training_batch_pixel_count, task_count, worker_count)
        for job in jobs
    ]
    allocation = min(allocations, key=lambda candidate: candidate.busy_count)
    use_fork = worker_allocation.can_fork(jobs[0].device)
    has_mixed_devices = len({job.device for job in jobs}) > 1
    # A new interpreter cannot rebuild a plugin that was given as an object.
    has_objects = any(choice.plugin.package == OBJECT_PACKAGE for job in jobs for choice in job.plan.components)
    is_short = not worker_count and task_count * _count_training_images(jobs[0]) < _MIN_IMAGES_TO_SPAWN
    should_spawn = not (has_objects or is_short)
    description = f"Device: {jobs[0].hardware.name}, in {jobs[0].hardware.precision}"
    if allocation.busy_count == 1 or has_mixed_devices or not (use_fork or should_spawn):
        progress.say(f"{description}.")
        return SerialExecutor()
    progress.say(f"{description}; {allocation.busy_count} networks at once.")
    return ProcessExecutor(allocation.environments, allocation.busy_count, use_fork, forward_epochs)


def _count_training_images(job: Job) -> int:
    """Return the number of images that the first network of `job` trains on, over all epochs."""
    from uqbench.training.trainer import count_epochs

    case_count = len(job.split.folds[0].train)
    return case_count * count_epochs(job.plan.train, max(1, case_count))


def schedule_jobs(
    families: Families, worker_count: int | None, *, forward_epochs: bool = False
) -> Generator[Job, None, None]:
    """Yield each job of `families` when it is ready to finish. The arguments are those of `select_executor`."""
    return select_executor(families, worker_count, forward_epochs=forward_epochs).run(families)


def run_job(job: Job, worker_count: int | None = None, *, validate: bool = False) -> Result:
    """Return the result of `job`, with its folds and members run in parallel. `validate` scores the validation set."""
    job.is_validating = validate

    def fill_cache() -> None:
        for _ in schedule_jobs([[job]], worker_count, forward_epochs=True):
            pass

    return job.score_validation_set(fill_cache) if validate else job.finish(fill_cache=fill_cache)
