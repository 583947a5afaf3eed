"""Run every check and timing that needs a GPU, in order of priority: python benchmarks/gpu.py

It needs neither network access nor an installed uqbench. First, on a machine that has both, put the wheels, weights
and data in the directory .carry, and copy it with the checkout: python benchmarks/gpu.py --pack LIDC_CROPS
"""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
BUNDLE_DIRECTORY = ROOT / ".carry"
WHEELS = ("msgspec", "netcal", "platformdirs", "pydicom", "pyro-api", "pyro-ppl", "submitit", "torchao")
WHEELS += ("isal", "nibabel", "pynrrd")
"""The dependencies that an image with torch, timm, lightning and the usual scientific packages lacks."""
PEER_WHEELS = ("torch-uncertainty", "laplace-torch", "curvlinops-for-pytorch==3.0.1", "backpack-for-pytorch")
PEER_WHEELS += ("einconv", "unfoldNd")
WEIGHTS_REPOSITORY = "timm/resnet18.tv_in1k"
CONFORMANCE_TEST_FILE = "tests/testing/test_conformance.py"
METHOD_TEST_FILES = (
    "tests/nn/test_passes.py",
    "tests/plugins/test_baselines.py",
    "tests/plugins/test_calibrators.py",
    "tests/plugins/test_detection.py",
    "tests/plugins/test_mcmc.py",
    "tests/plugins/test_risk.py",
    "tests/plugins/test_training_methods.py",
    "tests/task/test_predictions.py",
    "tests/training/test_training_hooks.py",
)
MIN_STEP_SECONDS = 5
"""A step is not started with less time than this."""


def bundle_weights() -> None:
    """Store the weights in fp16, so that the bundle and a checkout without leaderboards/ total less than 64 MiB."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file, save_file

    weights_path = Path(hf_hub_download(WEIGHTS_REPOSITORY, "model.safetensors"))
    source_repository = weights_path.parents[2]
    bundled_repository = BUNDLE_DIRECTORY / "hub" / source_repository.name
    shutil.copytree(source_repository / "refs", bundled_repository / "refs")
    snapshot_directory = bundled_repository / "snapshots" / weights_path.parent.name
    snapshot_directory.mkdir(parents=True)
    state = load_file(weights_path)
    half_state = {name: tensor.half() if tensor.is_floating_point() else tensor for name, tensor in state.items()}
    save_file(half_state, snapshot_directory / weights_path.name)


def create_bundle(crops_directory: Path, python_version: str) -> None:
    """Fill `BUNDLE_DIRECTORY` with the LIDC crops, the weights, and the wheels for `python_version`."""
    shutil.rmtree(BUNDLE_DIRECTORY, ignore_errors=True)
    shutil.copytree(crops_directory, BUNDLE_DIRECTORY / "lidc")
    bundle_weights()
    pip_options = [f"--platform=manylinux{version}_x86_64" for version in ("_2_28", "2014")]
    pip_options += ["--no-deps", "--only-binary=:all:", "--python-version", python_version]
    pip_options += ["--dest", str(BUNDLE_DIRECTORY / "wheels")]
    subprocess.run([sys.executable, "-m", "pip", "download", "-q", *pip_options, *WHEELS, *PEER_WHEELS], check=True)
    byte_count = sum(path.stat().st_size for path in BUNDLE_DIRECTORY.rglob("*"))
    print(f"{BUNDLE_DIRECTORY} holds {byte_count / 2**20:.0f} MiB.")


def prepare_environment(site_directory: Path) -> dict[str, str]:
    """Install the bundled wheels and uqbench's entry points in `site_directory`, and return the steps' environment."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    dist_info = site_directory / f"uqbench-{project['version']}.dist-info"
    dist_info.mkdir(parents=True)
    (dist_info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: uqbench\nVersion: {project['version']}\n")
    entry_points = [f"{name} = {module}" for name, module in project["entry-points"]["uqbench"].items()]
    (dist_info / "entry_points.txt").write_text("\n".join(["[uqbench]", *entry_points]))
    import_paths = [site_directory, ROOT, ROOT / "plugins", *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = dict(os.environ)
    # An image may ship no bytecode and forbid writing it, which makes every process compile torch again.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    environment["PYTHONPATH"] = os.pathsep.join(map(str, import_paths))
    environment |= {"PYTHONUNBUFFERED": "1", "WANDB_MODE": "offline"}
    if BUNDLE_DIRECTORY.exists():
        pip_arguments = ["install", "-q", "--no-index", "--no-deps", "--no-compile", "--target", str(site_directory)]
        wheel_paths = BUNDLE_DIRECTORY.glob("wheels/*.whl")
        subprocess.run([sys.executable, "-m", "pip", *pip_arguments, *wheel_paths], check=True)
        environment |= {"HF_HUB_CACHE": str(BUNDLE_DIRECTORY / "hub"), "HF_HUB_OFFLINE": "1"}
    return environment


class Step(NamedTuple):
    """A Python command, and its timeout in seconds."""

    timeout: int
    arguments: list[str]
    thread_count: int | None = None
    """The threads per process, for a step that starts many processes."""


def list_steps(device: str) -> dict[str, Step]:
    timing_script = str(ROOT / "benchmarks/gpu_steps.py")
    crops_directory = str(BUNDLE_DIRECTORY / "lidc")
    precisions = ["bf16", "fp16"] if device == "cuda" else ["fp32"]
    run_conformance = ["-m", "pytest", "-q", "--tb=short", "--maxfail=8", "-n", str(min(8, os.cpu_count() or 1))]
    run_conformance += ["-p", "no:cacheprovider", "-p", "no:benchmark", "--device", device]
    run_conformance.append(str(ROOT / CONFORMANCE_TEST_FILE))
    return {
        "imports": Step(
            60, ["-c", "import lightning, matplotlib.figure, scipy.stats, sklearn.svm, timm, uqbench.api.run"]
        ),
        "headline": Step(120, [timing_script, "headline", crops_directory]),
        "agreement": Step(150, [str(ROOT / "benchmarks/gpu_agreement.py"), device, *precisions], 1),
        "epochs": Step(60, [timing_script, "epochs"]),
        "sweep": Step(180, [timing_script, "sweep"]),
        "workers": Step(90, [timing_script, "workers", crops_directory]),
        "doctor": Step(75, ["-m", "uqbench", "doctor", "--device", device]),
        "methods": Step(150, [*run_conformance, *(str(ROOT / path) for path in METHOD_TEST_FILES)], 1),
        "pairs": Step(600, [*run_conformance, "--all-pairs"], 1),  # The same selection as `tox -e pairs`.
    }


def run_step(arguments: list[str], timeout: float, environment: dict[str, str]) -> str:
    """Run Python with `arguments` in an empty directory with an empty cache, and return a status for the summary.

    After `timeout` seconds the step's process group is interrupted, and then killed.
    """
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        environment = environment | {"UQBENCH_CACHE": f"{directory}/cache"}
        process = subprocess.Popen([sys.executable, *arguments], cwd=directory, env=environment, start_new_session=True)
        try:
            return "failed" if process.wait(timeout) else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGINT)  # pytest then reports the failures so far.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(8)
            return "timed out"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"Run only these steps, from: {', '.join(list_steps(''))}.")
    parser.add_argument("--pack", type=Path, metavar="LIDC_CROPS", help="Fill .carry, and run no step.")
    parser.add_argument("--python", default="3.12", help="The GPU machine's Python version, for --pack.")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--minutes", type=float, default=9.5, help="The time limit for all steps together.")
    arguments = parser.parse_args()
    if arguments.pack:
        create_bundle(arguments.pack, arguments.python)
        return
    deadline = time.monotonic() + 60 * arguments.minutes
    steps = list_steps(arguments.device)
    if unknown_names := set(arguments.steps) - set(steps):
        parser.error(f"unknown steps: {', '.join(unknown_names)}; expected any of {', '.join(steps)}")
    statuses = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        environment = prepare_environment(Path(temporary_directory, "site-packages"))
        for name in arguments.steps or steps:
            step = steps[name]
            start_time = time.monotonic()
            print(f"\n## {name}", flush=True)
            timeout = min(step.timeout, deadline - start_time)
            thread_limit = {"OMP_NUM_THREADS": str(step.thread_count)} if step.thread_count else {}
            if timeout > MIN_STEP_SECONDS:
                status = run_step(step.arguments, timeout, environment | thread_limit)
            else:
                status = "was not started"
            statuses[name] = f"{status}, {time.monotonic() - start_time:.0f} s"
    print("", *(f"{name}: {status}" for name, status in statuses.items()), sep="\n")
    sys.exit(any(status.startswith("failed") for status in statuses.values()))


if __name__ == "__main__":
    main()
