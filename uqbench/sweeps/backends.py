"""Execute a sweep's jobs on this machine or on Slurm."""

import contextlib
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from uqbench.config import user_code
from uqbench.pipeline import scheduler
from uqbench.pipeline.executor import Families
from uqbench.pipeline.job import Job
from uqbench.pipeline.process_executor import SerializedJobs, deserialize_jobs, serialize_jobs
from uqbench.sweeps import slurm_options
from uqbench.util import progress
from uqbench.util.errors import UqbenchError

type JobOutcomes = Iterator[tuple[Job, str | None]]
"""Each job as it ends, with its error message, or None if it succeeded."""


def _try_finish_job(job: Job) -> str | None:
    """Finish `job`, and return its error message, or None if it succeeded."""
    try:
        with user_code.convert_exit_to_error():
            job.finish(rebuild_leaderboards=False)
    except (UqbenchError, OSError) as error:
        return str(error)
    except Exception as error:
        progress.say(traceback.format_exc())
        return f"{type(error).__name__}: {error}"
    return None


def run_locally(families: Families, worker_count: int | None) -> JobOutcomes:
    """Run the jobs on this machine. Each is scored in this process, while the workers train the next."""
    with contextlib.closing(scheduler.schedule_jobs(families, worker_count)) as jobs:
        for job in jobs:
            yield job, _try_finish_job(job)


def _run_on_node(serialized: SerializedJobs) -> list[tuple[str | None, Path]]:
    """Run one family, and return each job's error message and run directory. A requeued task resumes from the cache."""
    with user_code.command_scope():
        build_job = deserialize_jobs(serialized)
        jobs = [build_job(job_index) for job_index in range(len(serialized["requests"]))]
        error_by_job_id = {id(job): error for job, error in run_locally([jobs], None)}
        return [(error_by_job_id[id(job)], job.run_directory) for job in jobs]


def run_on_slurm(families: Families, options: Mapping[str, Any]) -> JobOutcomes:
    """Submit one Slurm job for each family. It is requeued at its time limit or when it is pre-empted."""
    import submitit

    class ResumableTask(submitit.helpers.Checkpointable):
        def __call__(self, serialized: SerializedJobs) -> list[tuple[str | None, Path]]:
            return _run_on_node(serialized)

    first_job = families[0][0]
    log_directory = first_job.output_directory / "runs" / "slurm"
    try:
        executor = submitit.SlurmExecutor(log_directory / "%j", max_num_timeout=50)
        executor.update_parameters(**slurm_options.build_parameters(options, needs_gpu=first_job.device != "cpu"))
        slurm_jobs = executor.map_array(ResumableTask(), list(map(serialize_jobs, families)))
    except (RuntimeError, ValueError) as error:
        raise UqbenchError(f"Cannot submit to Slurm: {error}") from error
    array_id = slurm_jobs[0].job_id.partition("_")[0]
    progress.say(f"Submitted Slurm job {array_id}. Logs are in {log_directory}.")
    for slurm_job in submitit.helpers.as_completed(slurm_jobs, poll_frequency=2):
        family = families[slurm_jobs.index(slurm_job)]
        try:
            for job, (error_message, run_path) in zip(family, slurm_job.result(), strict=True):
                job.run_directory = run_path
                yield job, error_message
        except submitit.core.utils.UncompletedJobError:
            for job in family:
                del job.run_directory  # It is looked up again, in case this run finished before the Slurm job failed.
                if job.is_finished:
                    yield job, None
                else:
                    yield job, f"Slurm job {slurm_job.job_id} failed. See {slurm_job.paths.stderr}."
