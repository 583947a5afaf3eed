"""Kill and resume runs at random times, and check that each ends with the metrics of an uninterrupted run.

python tests/kill_check.py [KILL_COUNT]
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time

RUN_ARGUMENTS = ["--model", "ecg-cnn", "--uq", "dropweak", "--folds", "2", "--epochs", "12", "--json"]


def start_run(directory):
    command = [sys.executable, "-m", "uqbench", "run", *RUN_ARGUMENTS]
    environment = os.environ | {"UQBENCH_CACHE": f"{directory}/cache"}
    return subprocess.Popen(command, cwd=directory, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def wait_for_metrics(process):
    stdout, stderr = process.communicate()
    assert process.returncode == 0, stderr.decode()
    assert b"Warning" not in stderr, stderr.decode()
    return json.loads(stdout)["metrics"]


def run_with_kills(directory, rng, max_timeout):
    """Restart a run until it finishes within a random timeout in seconds. Return its metrics and the kill count."""
    kill_count = 0
    while True:
        process = start_run(directory)
        try:
            process.wait(rng.uniform(0, max_timeout))
        except subprocess.TimeoutExpired:
            process.kill()
            process.communicate()
            kill_count += 1
        else:
            return wait_for_metrics(process), kill_count


def main():
    min_kill_count = int(sys.argv[1]) if len(sys.argv) > 1 else 50
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.perf_counter()
        expected_metrics = wait_for_metrics(start_run(directory))
        run_seconds = time.perf_counter() - start_time

    rng = random.Random(0)
    total_kill_count = 0
    run_count = 0
    while total_kill_count < min_kill_count:
        with tempfile.TemporaryDirectory() as directory:
            metrics, kill_count = run_with_kills(directory, rng, max_timeout=0.7 * run_seconds)
        assert metrics == expected_metrics
        total_kill_count += kill_count
        run_count += 1
    print(
        f"{run_count} runs were killed {total_kill_count} times in total. All matched the uninterrupted run's metrics."
    )


if __name__ == "__main__":
    main()
