"""Compare a run's export with `uqbench predict`: their outputs, and the time from a cold start to the first answer.

Usage: python benchmarks/export.py RUN IMAGE...

The example runs in a new virtual environment that has only onnxruntime, NumPy, Pillow and pydicom.
"""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

import numpy as np

REPEAT_COUNT = 3
UQBENCH = [sys.executable, "-m", "uqbench"]


def measure_command(command: list[str]) -> tuple[float, float, str]:
    """Return the wall seconds, the CPU seconds and the output of `command`."""
    start_cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    start_time = time.perf_counter()
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_cpu_seconds
    return time.perf_counter() - start_time, cpu_seconds, output


def list_numbers(cases: list[dict], key: str) -> np.ndarray:
    return np.array([list(case[key].values()) if isinstance(case[key], dict) else case[key] for case in cases])


def main(run_directory: str, images: list[str], directory: Path) -> None:
    wall_seconds, cpu_seconds, _ = measure_command([*UQBENCH, "export", run_directory, "--out", f"{directory}/export"])
    megabytes = (directory / "export/model.onnx").stat().st_size / 1e6
    print(f"export: {wall_seconds:.1f} s, {cpu_seconds:.1f} CPU s, {megabytes:.0f} MB")
    venv.create(directory / "venv")
    python = str(directory / "venv/bin/python")
    packages = ["onnxruntime", "numpy", "pillow", "pydicom"]
    subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", "-q", *packages], check=True)
    commands = {
        "predict": [*UQBENCH, "predict", "--json", "--precision", "fp32", run_directory],
        "example": [python, "-I", f"{directory}/export/example.py"],
    }
    expected, actual = (
        json.loads(measure_command([*command, *images])[2])["predictions"] for command in commands.values()
    )
    for key in ("probabilities", "uncertainty"):
        difference = np.abs(list_numbers(actual, key) - list_numbers(expected, key)).max()
        print(f"Largest difference in {key}, over {len(images)} images: {difference:.1e}")
    for key in ("class", "refer", "set"):
        print(
            f"Cases with another {key}: {sum(a.get(key) != b.get(key) for a, b in zip(actual, expected, strict=True))}"
        )
    times = {name: [] for name in commands}
    for _ in range(REPEAT_COUNT):
        for name, command in commands.items():
            times[name].append(measure_command([*command, images[0]])[:2])
    for index, unit in enumerate(("s", "CPU s")):
        slow, fast = (statistics.median(pair[index] for pair in pairs) for pairs in times.values())
        print(f"First answer: predict {slow:.2f} {unit}, example {fast:.2f} {unit}, {slow / fast:.1f}x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(sys.argv[1], sys.argv[2:], Path(temporary_directory))
