"""Run two commands at once, and fail if either fails. Usage: run_concurrently.py FIRST... -- SECOND...

The first command's output is buffered, and printed when it exits.
"""

import concurrent.futures
import shlex
import subprocess
import sys


def run_with_buffered_output(command):
    """Run `command`, print its output and exit status, and return that status."""
    completed = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(f"\n{completed.stdout}{shlex.join(command)} exited with status {completed.returncode}.", flush=True)
    return completed.returncode


def main():
    separator_index = sys.argv.index("--")
    first_command, second_command = sys.argv[1:separator_index], sys.argv[separator_index + 1 :]
    with concurrent.futures.ThreadPoolExecutor() as executor:
        first_future = executor.submit(run_with_buffered_output, first_command)
        second_status = subprocess.run(second_command).returncode
    if first_future.result():
        sys.exit(f"{shlex.join(first_command)} failed; see its output above.")
    sys.exit(second_status)


if __name__ == "__main__":
    main()
