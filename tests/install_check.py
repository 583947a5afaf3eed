"""Install uqbench in a new environment, from a wheel and then from a git URL, and use it outside the checkout."""

import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def run_program(environment_directory, working_directory, program, *arguments):
    """Run `program` of a virtual environment, with a uqbench cache in `working_directory`."""
    variables = os.environ | {"UQBENCH_CACHE": str(working_directory / "cache")}
    command = [environment_directory / "bin" / program, *arguments]
    subprocess.run(command, cwd=working_directory, env=variables, check=True)


def check_installation(environment_directory, working_directory, requirement):
    """Install `requirement`, run the quick start and a new plugin, and uninstall both packages."""

    def run_command(command, *arguments):
        run_program(environment_directory, working_directory, *command.split(), *arguments)

    working_directory.mkdir()
    run_command("pip install -q --no-compile", requirement, "pytest")
    run_command("uqbench run --model baresnet --uq dropweak --data phantom", *sys.argv[1:])
    run_command("uqbench report", next(working_directory.glob("runs/phantom*")))
    run_command("uqbench plugin new demo")
    run_command("pip install -q", working_directory / "uqbench-demo")
    run_command("uqbench plugin check demo")
    run_command("uqbench sweep --model demo,ecg-cnn --uq softmax,demo --data demo --folds 1 --epochs 5")
    run_command("pip uninstall -qy uqbench uqbench-demo")


def main():
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        environment_directory = directory / "env"
        venv.create(environment_directory, with_pip=True)
        run_program(environment_directory, directory, "pip", "wheel", "-q", "--no-deps", ROOT)
        check_installation(environment_directory, directory / "wheel", next(directory.glob("*.whl")))
        check_installation(environment_directory, directory / "git", f"git+{ROOT.as_uri()}")
    print("Both installations work.")


if __name__ == "__main__":
    main()
