"""The interface of an executor, which fills the cache for jobs, and the division of that work into tasks."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Protocol

from uqbench.pipeline.job import Job

type Family = Sequence[Job]
"""Jobs that have the same trained networks, except that one may have more members than another."""
type Families = Sequence[Family]


class Executor(Protocol):
    """Computes networks and predictions ahead of their jobs.

    An executor only writes to the cache, and a job computes whatever it does not find there. So no result depends on
    the executor, and one may skip any work that fails: the job then raises the same error, and reports it.
    """

    def run(self, families: Families) -> Generator[Job, None, None]:
        """Yield each job of `families` once, when no more will be put in the cache for it. Closing stops the work."""


class SerialExecutor:
    """Computes nothing ahead, so that each job fills the cache in this process, one network at a time."""

    def run(self, families: Families) -> Generator[Job, None, None]:
        yield from list_jobs(families)


@dataclass(frozen=True)
class NetworkTask:
    """The work on one network, for the jobs at `job_indices` of `list_jobs(families)`.

    The task of member 0 also fits the fold and predicts its evaluation sets, for each of those jobs.
    """

    fold_index: int
    member_index: int
    job_indices: tuple[int, ...]


def list_jobs(families: Families) -> list[Job]:
    return [job for family in families for job in family]


def find_largest_job(family: Family) -> Job:
    """Return the first job with the most members. Its networks include those of all the others."""
    return max(family, key=lambda job: job.plan.member_count)


def list_tasks(families: Families) -> list[NetworkTask]:
    """Return a task for each distinct network. Member 0 comes last, because fitting its fold needs all members."""
    tasks = []
    start_index = 0
    for family in families:
        job_indices = tuple(range(start_index, start_index + len(family)))
        largest_job = find_largest_job(family)
        largest_index = next(index for index, job in zip(job_indices, family, strict=True) if job is largest_job)
        for fold_index, member_index in largest_job.list_network_indices():
            task_job_indices = job_indices if member_index == 0 else (largest_index,)
            tasks.append(NetworkTask(fold_index, member_index, task_job_indices))
        start_index += len(family)
    return tasks
