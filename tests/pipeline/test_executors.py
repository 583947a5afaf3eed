"""Executors only fill the cache, so each gives the same results."""

import numpy as np
import pytest
from support import read_probabilities

from uqbench.pipeline import worker_allocation
from uqbench.pipeline.executor import NetworkTask, SerialExecutor, list_jobs, list_tasks
from uqbench.pipeline.job_builder import JobBuilder
from uqbench.pipeline.process_executor import ProcessExecutor
from uqbench.pipeline.request import Request
from uqbench.util import cache

requires_fork = pytest.mark.skipif(not worker_allocation.can_fork("cpu"), reason="the workers are forked")


def make_family(output_directory=".", seed=0):
    """Return a job with one network in each of two folds, and one with two."""
    settings = {"split.folds": 2, "train.epochs": 1, "data.patients": 40}
    builder = JobBuilder()
    return [
        builder.build_job(
            Request("toy", uq, "blobs", settings | overrides, seed=seed, device="cpu", out=output_directory)
        )
        for uq, overrides in (("softmax", {}), ("ensemble+laplace", {"uq.members": 2}))
    ]


def test_lists_each_network_once_with_member_0_last():
    assert list_tasks([make_family(), make_family(seed=1)[:1]]) == [
        NetworkTask(0, 1, (1,)),
        NetworkTask(1, 1, (1,)),
        NetworkTask(0, 0, (0, 1)),
        NetworkTask(1, 0, (0, 1)),
        NetworkTask(0, 0, (2,)),
        NetworkTask(1, 0, (2,)),
    ]


@requires_fork
def test_executors_give_identical_predictions(monkeypatch, tmp_path):
    predictions = {}
    for name, executor in (("serial", SerialExecutor()), ("process", ProcessExecutor([{}, {}], 2, use_fork=True))):
        monkeypatch.setenv("UQBENCH_CACHE", str(tmp_path / f"{name}-cache"))
        jobs = executor.run([make_family(name)])
        predictions[name] = {job.plan.uq: read_probabilities(job.finish()) for job in jobs}
    assert len(predictions["serial"]) == 2
    np.testing.assert_equal(predictions["process"], predictions["serial"])


@requires_fork
def test_workers_cache_exactly_the_jobs_train_specs():
    families = [make_family()]
    list(ProcessExecutor([{}, {}], 2, use_fork=True).run(families))
    expected_keys = {spec.key for job in list_jobs(families) for spec in job.list_train_specs()}
    assert len(expected_keys) == 4
    assert {path.name for path in (cache.get_cache_directory() / "networks").iterdir()} == expected_keys
