"""Time uqbench against peer libraries, in a separate virtual environment: python benchmarks/run.py [PART...]

The parts are passes, whole, heads, bootstrap, sets and agreement. Use an idle machine.
Every part runs on a GPU if there is one.
"""

import argparse
import subprocess
import venv
from pathlib import Path

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
PEER_PACKAGES = ("torch-uncertainty", "baal", "lightning-uq-box", "pyro-ppl", "laplace-torch", "pytorch-ood", "mapie")
BENCHMARK_NAMES = ("passes", "whole", "heads", "bootstrap", "sets", "agreement")


def create_peer_environment() -> Path:
    """Install uqbench and the peers in benchmarks/.venv, and return its interpreter."""
    environment_directory = BENCHMARK_DIRECTORY / ".venv"
    venv.create(environment_directory, with_pip=True)
    python = environment_directory / "bin" / "python"
    subprocess.run([python, "-m", "pip", "install", "-q", "-e", BENCHMARK_DIRECTORY.parent, *PEER_PACKAGES], check=True)
    return python


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=BENCHMARK_NAMES)
    parser.add_argument("--python", help="An interpreter in which uqbench and the peers are already installed.")
    arguments = parser.parse_args()
    python = arguments.python or create_peer_environment()
    print("| Work | Against | Ours | Theirs | Ratio | Agreement |\n| --- | --- | --- | --- | --- | --- |", flush=True)
    for name in arguments.parts:
        subprocess.run([python, BENCHMARK_DIRECTORY / f"{name}.py"], check=True)


if __name__ == "__main__":
    main()
