"""Time each command and its Python function, at a typical size and ten times that: python benchmarks/wide.py [PART...]

The parts are images, sets, tables and large. Each cell has the seconds and peak memory of a separate process.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import uqbench
from uqbench.data import Source

ALL_METHODS = ",".join(method["name"] for method in uqbench.catalogue("methods")["methods"])

# A child's peak memory includes its parent's size at the fork, so a small intermediate process starts it.
_LAUNCHER_SOURCE = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def measure_python(*arguments: object) -> tuple[str, str]:
    """Run Python with `arguments`. Return a cell with its seconds and its largest process's memory, and its stdout."""
    start_time = time.perf_counter()
    command = [sys.executable, "-S", "-c", _LAUNCHER_SOURCE, sys.executable, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-2000:]
    stdout, _, peak_kibibytes = process.stdout.rstrip().rpartition("\n")
    return f"{time.perf_counter() - start_time:.1f} s, {int(peak_kibibytes) / 2**20:.2f} GB", stdout


def measure_command(*arguments: object) -> str:
    """Run a uqbench command, and return a cell with its seconds and peak memory."""
    return measure_python("-m", "uqbench", *arguments)[0]


def time_api_call(call_source: str) -> str:
    """Return a cell with the seconds of `uqbench.<call_source>`, without imports, on the current cache."""
    script = (
        f"import time, uqbench; function = uqbench.{call_source.partition('(')[0]}; start_time = time.perf_counter(); "
        f"uqbench.{call_source}; print(time.perf_counter() - start_time)"
    )
    return f"{float(measure_python('-c', script)[1]):.1f} s"


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def write_images(directory: Path, image_count: int, image_size: int, seed: int = 0) -> None:
    """Write random JPEG images in two classes, four for each patient."""
    rng = np.random.default_rng(seed)
    for index in range(image_count):
        path = directory / "ab"[index % 2] / f"p{seed * image_count + index // 4}" / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = rng.normal(120 + 4 * (index % 2), 40, (28, 28)).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).resize((image_size, image_size)).save(path)


def measure_all_methods(run_flags: list[object]) -> str:
    """Run a sweep of every method, and return a cell with its cost and its three slowest methods."""
    settings = ["--set", "ensemble.members=2", "--set", "swag.epochs=2", "--set", "swag.samples=4"]
    sweep_cost, stdout = measure_python("-m", "uqbench", "sweep", "--uq", ALL_METHODS, *run_flags, *settings)
    seconds_by_method = {
        row["uq"]: row["cost"]["fit_seconds"] + row["cost"]["predict_seconds"]
        for row in json.loads(stdout)["leaderboards"][0]["rows"]
    }
    slowest_methods = sorted(seconds_by_method, key=seconds_by_method.get)[:-4:-1]
    slowest_text = ", ".join(f"{uq} {seconds_by_method[uq]:.1f} s" for uq in slowest_methods)
    return f"all {len(seconds_by_method)}: {sweep_cost}; {slowest_text}"


def measure_image_commands() -> None:
    """Use ecg-cnn for one epoch on one fold, so that the harness and the methods dominate, not the training."""
    print_row(
        "Images", "prepare", "again, in Python", "audit", "run", "again, in Python", "predict", "report",
        "Slowest methods",
    )  # fmt: skip
    for image_size in (28, 64, 224):
        for image_count in (200, 2000):
            data_root = Path(f"images-{image_size}-{image_count}")
            write_images(data_root, image_count, image_size)
            data_flags = ["--data-root", data_root, "--set", f"data.size={image_size}"]
            settings_source = f"settings={{'data.size': {image_size}}}"
            cells = [
                measure_command("data", "prepare", "folder", *data_flags),
                time_api_call(f"prepare('folder', {settings_source})"),
                measure_command("data", "audit", "folder", *data_flags),
            ]
            run_flags = ["--model", "ecg-cnn", "--data", "folder", "--epochs", 1, "--folds", 1, *data_flags, "--json"]
            run_cost, stdout = measure_python("-m", "uqbench", "run", *run_flags)
            run_directory = json.loads(stdout)["run_dir"]
            cells += [
                run_cost,
                time_api_call(f"run('ecg-cnn', data='folder', epochs=1, folds=1, {settings_source})"),
                measure_command("predict", run_directory, data_root / "a/p0/0.jpg"),
                measure_command("report", run_directory),
                measure_all_methods(run_flags),
            ]
            print_row(f"{image_count:,} at {image_size} px", *cells)


def write_split_predictions(path: Path, row_count: int) -> None:
    """Write a calibrated model's predictions, with half of the patients in the validation set."""
    rng = np.random.default_rng(0)
    lines = ["patient,label,p_b,split"]
    for index, probability in enumerate(rng.random(row_count)):
        patient = index // 3
        label = "ab"[int(rng.random() < probability)]
        lines.append(f"{patient},{label},{probability},{'val' if patient % 2 else 'test'}")
    path.write_text("\n".join(lines))


def measure_evaluation_commands() -> None:
    """Use ecg-cnn for one epoch. The external set is as large as the dataset, and `score` has 50 times as many rows."""
    print_row(
        "Images", "benchmark --quick", "evaluate", "in Python", "report of the board", "in Python", "score --uq",
        "in Python",
    )  # fmt: skip
    for image_count in (200, 2000):
        internal_root = Path(f"internal-{image_count}")
        external_root = Path(f"external-{image_count}")
        output_directory = Path(f"out-{image_count}")
        write_images(internal_root, image_count, 64)
        write_images(external_root, image_count, 64, seed=1)
        flags = ["--data", "folder", "--data-root", internal_root, "--set", "data.size=64"]
        flags += ["--model", "ecg-cnn", "--epochs", 1, "--out", output_directory]
        cells = [measure_command("benchmark", "--quick", *flags)]
        first_run, second_run, *_ = sorted(output_directory.glob("runs/folder-*"))
        cells.append(measure_command("evaluate", first_run, "--external", f"away={external_root}"))
        cells.append(time_api_call(f"evaluate('{second_run}', external={{'away': '{external_root}'}})"))
        board_directory = next(output_directory.glob("leaderboards/folder-*"))
        cells += [measure_command("report", board_directory), time_api_call(f"report('{board_directory}')")]
        write_split_predictions(Path("split.csv"), 50 * image_count)
        uq = "temperature+conformal"
        cells += [measure_command("score", "split.csv", "--uq", uq), time_api_call(f"score('split.csv', uq='{uq}')")]
        print_row(f"{image_count:,}", *cells)


def measure_score_command() -> None:
    rng = np.random.default_rng(0)
    for row_count in (10_000, 100_000, 1_000_000):
        probabilities = rng.beta(0.5, 0.5, row_count)
        labels = rng.random(row_count) < probabilities
        lines = (
            f"{index},{index // 3},{'ab'[label]},{1 - probability!r},{probability!r}"
            for index, (probability, label) in enumerate(zip(probabilities.tolist(), labels.tolist(), strict=True))
        )
        Path("p.csv").write_text("id,group,label,p_a,p_b\n" + "\n".join(lines))
        print_row(f"score, {row_count:,} rows", measure_command("score", "p.csv"), time_api_call("score('p.csv')"))


def measure_leaderboard_command() -> None:
    """Time leaderboards of many copies of one record, with three seeds for each method."""
    run_flags = ["--model", "ecg-cnn", "--epochs", 1, "--folds", 1, "--out", "one", "--json"]
    stdout = measure_python("-m", "uqbench", "run", *run_flags)[1]
    board_directory = Path(json.loads(stdout)["leaderboard"])
    (record_path,) = board_directory.glob("records/*")
    record = json.loads(record_path.read_text())
    for record_count in (100, 1000):
        output_directory = Path(f"board-{record_count}")
        records_directory = output_directory / "leaderboards" / board_directory.name / "records"
        records_directory.mkdir(parents=True)
        for index in range(record_count):
            changes = {"uq": f"m{index // 3}", "seed": index % 3}
            (records_directory / f"{index}.json").write_text(json.dumps(record | changes))
        print_row(
            f"leaderboard, {record_count:,} records",
            measure_command("leaderboard", "--out", output_directory),
            time_api_call(f"leaderboard(out='{output_directory}')"),
        )


def measure_table_commands() -> None:
    print_row("Work", "Command", "Python function")
    measure_score_command()
    measure_leaderboard_command()
    print_row("list", measure_command("list"), time_api_call("catalogue()"))


def measure_large_dataset() -> None:
    data_root = Path("many")
    write_images(data_root, 100_000, 64)
    data_arguments = ["folder", "--data-root", data_root, "--set", "data.size=64"]
    cells = [
        f"{title}: {measure_command('data', subcommand, *data_arguments)}"
        for title, subcommand in {"prepare": "prepare", "prepare again": "prepare", "audit": "audit"}.items()
    ]
    print_row("100,000 images at 64 px", *cells)
    start_time = time.perf_counter()
    assert Source(data_root.resolve()).stamp
    print_row("The check that those files are unchanged", f"{time.perf_counter() - start_time:.1f} s")


BENCHMARKS = {
    "images": measure_image_commands,
    "sets": measure_evaluation_commands,
    "tables": measure_table_commands,
    "large": measure_large_dataset,
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as working_directory:
        os.chdir(working_directory)
        os.environ["UQBENCH_CACHE"] = f"{working_directory}/cache"
        for name in sys.argv[1:] or BENCHMARKS:
            BENCHMARKS[name]()
