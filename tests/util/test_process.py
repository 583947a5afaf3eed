"""The command's exit: everything is written, and only the interpreter's teardown is skipped."""

import importlib.util
import subprocess
import sys

import pytest

SCRIPT = """
import atexit, os, sys, threading

atexit.register(print, "atexit handler", file=sys.stderr)
unclosed_file = open("unclosed.txt", "w")
unclosed_file.write("buffered")

class Teardown:
    def __del__(self, write=os.write):
        write(2, b"teardown")

teardown = Teardown()
threading.Thread(target=lambda: (threading.main_thread().join(), print("thread", end=""))).start()

from uqbench.cli import main

main()
"""


def run_python(script, *arguments):
    return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    ("arguments", "exit_status"), [(["cache", "info"], 0), (["list", "--plugin", "missing.py"], 1), (["missing"], 2)]
)
def test_exit_skips_only_teardown(tmp_path, arguments, exit_status):
    completed = run_python(SCRIPT, *arguments)
    assert completed.returncode == exit_status
    assert completed.stdout.endswith("thread")
    assert completed.stderr.endswith("atexit handler\n")
    assert (tmp_path / "unclosed.txt").read_text() == "buffered"


def test_later_exception_sets_exit_status():
    completed = run_python("from uqbench.cli import main\ntry:\n    main()\nexcept SystemExit:\n    1 / 0", "--version")
    assert completed.returncode == 1
    assert "ZeroDivisionError" in completed.stderr


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed.")
def test_triton_reports_no_leaks():
    completed = run_python("import triton\nfrom uqbench.cli import main\nmain()", "cache", "info")
    assert (completed.returncode, completed.stderr) == (0, "")
