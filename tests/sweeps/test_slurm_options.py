"""The options of `--slurm`, as they appear in the script that submitit passes to sbatch."""

import os
from pathlib import Path

import pytest

from uqbench import UqbenchError
from uqbench.sweeps import slurm_options

SWEEP_ARGUMENTS = ["sweep", "--model", "toy", "--uq", "softmax", "--data", "blobs", "--folds", 1, "--executor", "slurm"]


@pytest.fixture
def build_script(tmp_path):
    from submitit.slurm.slurm import _make_sbatch_string

    def build_script(options):
        return _make_sbatch_string(
            "work", tmp_path, map_count=9, **slurm_options.build_parameters(options, needs_gpu=True)
        )

    return build_script


@pytest.mark.parametrize(
    ("options", "expected", "absent"),
    [
        ({"use_srun": "false"}, ["\nwork\n"], ["srun --"]),
        ({"use-srun": "0"}, ["\nwork\n"], ["srun --"]),
        ({"use_srun": False}, ["\nwork\n"], ["srun --"]),
        ({"use_srun": "True", "stderr_to_stdout": "False"}, ["srun --", "#SBATCH --error="], []),
        ({"stderr_to_stdout": "yes"}, [], ["--error"]),
        ({"exclusive": "true"}, ["--exclusive\n"], []),
        ({"exclusive": "user"}, ["--exclusive=user\n"], []),
        ({"exclusive": "false"}, [], ["--exclusive"]),
        ({"exclusive": False}, [], ["--exclusive"]),
        ({"account": "007", "array_parallelism": "2"}, ["--account=007\n", "--array=0-8%2\n"], []),
        ({"srun_args": "--cpu-bind=none --mpi pmi2"}, [" --cpu-bind=none --mpi pmi2 work"], []),
        ({"setup": '["module purge", "module load cuda"]'}, ["\nmodule purge\nmodule load cuda\n"], []),
        ({"setup": "[ -f env ] && . env"}, ["\n[ -f env ] && . env\n"], []),
        ({"num_gpus": None, "mem_per_gpu": "8G"}, ["--gpus-per-node=1", "--mem-per-gpu=8G"], ["--mem="]),
        ({"additional_parameters": "licenses=a:1,b:2,nice=1"}, ["--licenses=a:1,b:2\n", "--nice=1\n"], []),
        (
            {"additional_parameters": '{"requeue": true, "hold": false, "nice": 5}'},
            ["--requeue\n", "--nice=5"],
            ["hold"],
        ),
        ({"additional_parameters": {"cpus-per-task": 8}}, ["--cpus-per-task=8"], ["--cpus-per-task=4"]),
        (
            {"additional_parameters.gpus": "2", "additional-parameters.mem-per-cpu": "1G"},
            ["--gpus=2\n", "--mem-per-cpu=1G\n"],
            ["--gpus-per-node", "--mem="],
        ),
        ({"additional_parameters": "time=02:00:00,requeue=true"}, ["--time=120\n", "--requeue\n"], []),
    ],
)
def test_script_contains_options(build_script, options, expected, absent):
    script = build_script(options)
    assert [text for text in expected if text not in script] == []
    assert [text for text in absent if text in script] == []


@pytest.mark.parametrize(
    ("key", "value"),
    [("use_srun", "maybe"), ("nodes", "two"), ("additional_parameters", "[1]"), ("srun_args", "'a"), ("time", "2h")],
)
def test_error_names_invalid_value(build_script, key, value):
    with pytest.raises(UqbenchError, match=key) as error:
        build_script({key: value})
    assert repr(value) in str(error.value)


def test_sweep_passes_options_to_sbatch(cli, tmp_path, monkeypatch):
    """A stub of sbatch stores the script, and rejects the job."""
    for name in ("sbatch", "srun"):
        (tmp_path / name).write_text('#!/bin/sh\ncp "$1" submitted.sh\necho "invalid partition" >&2\nexit 1\n')
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    assert "true or false" in cli.error(*SWEEP_ARGUMENTS, "--slurm", "use_srun=maybe", "--dry-run")
    options = ["use_srun=false", "exclusive=true", "additional_parameters=reservation=course"]
    assert "Cannot submit to Slurm" in cli.error(*SWEEP_ARGUMENTS, *(f"--slurm={option}" for option in options))
    script = Path("submitted.sh").read_text()
    assert {"#SBATCH --exclusive", "#SBATCH --reservation=course"} <= set(script.splitlines())
    assert "srun --" not in script
