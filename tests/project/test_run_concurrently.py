"""The script that tox uses to run mypy beside pytest hides no failure."""

import subprocess
import sys

import pytest
from support import ROOT


@pytest.mark.parametrize(("first_status", "second_status"), [(0, 0), (1, 0), (0, 1)])
def test_fails_if_either_command_fails(first_status, second_status):
    first_command = [sys.executable, "-c", f"print('first'.upper()); raise SystemExit({first_status})"]
    second_command = [sys.executable, "-c", f"print('second'.upper()); raise SystemExit({second_status})"]
    command = [sys.executable, ROOT / "tests" / "run_concurrently.py", *first_command, "--", *second_command]
    completed = subprocess.run(command, capture_output=True, text=True)
    assert completed.returncode == max(first_status, second_status)
    assert "FIRST" in completed.stdout
    assert "SECOND" in completed.stdout
