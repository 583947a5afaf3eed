"""Each call that changes the file system is interrupted in turn. Nothing stored is lost, and a retry succeeds."""

import contextlib
import functools
import itertools
import os
import shutil
import sys
from pathlib import Path

import pytest
from PIL import Image
from support import make_texture, save_image

import uqbench
from uqbench.reporting import plotting
from uqbench.results import record, run_directory
from uqbench.results.stored_run import StoredRun

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("few_resamples")]
MUTATING_EVENTS = {"os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.link", "os.truncate", "shutil.rmtree"}
SETTINGS = {"data.patients": 24, "train.epochs": 1}
INTERRUPTERS = []


def handle_audit_event(event, arguments):
    if INTERRUPTERS and (event in MUTATING_EVENTS or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))):
        INTERRUPTERS[0](event, arguments)


@functools.cache
def install_audit_hook():
    """Install the hook on first use. It cannot be removed, and slows every later test of this process."""
    sys.addaudithook(handle_audit_event)


@contextlib.contextmanager
def interrupt_call(call_index):
    """Raise KeyboardInterrupt at call `call_index`, after copying `state` to `killed` to simulate SIGKILL."""
    counter = itertools.count()

    def raise_interrupt(event, arguments):
        path = str(arguments[0])
        is_no_op = os.path.isdir(path) if event == "os.mkdir" else False
        is_no_op |= event == "os.remove" and arguments[1] == -1 and not os.path.lexists(path)
        if is_no_op or "locks" in Path(path).parts or "__pycache__" in path or next(counter) < call_index:
            return
        INTERRUPTERS.clear()
        if event == "open" and arguments[2] & os.O_TRUNC and os.path.isfile(path):
            Path(path).write_bytes(b"")
        replace_tree("state", "killed")
        raise KeyboardInterrupt

    install_audit_hook()
    INTERRUPTERS.append(raise_interrupt)
    try:
        yield
    finally:
        INTERRUPTERS.clear()


def replace_tree(source, target):
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(source, target)


def read_results(root):
    """Open all that is stored under `root`, and return the measured values by file and set."""
    values = {}
    for run_path in Path(root).glob("runs/[!.]*"):
        assert run_directory.find_corrupt_file(run_path) is None
        run = StoredRun.open(run_path)
        assert run.cases.ids
        for name in run.record.sets:
            assert run.record.sets[name].members or run.read_fold_artifacts(0).read_prediction(name).ids.size
    for path in [*Path(root).glob("runs/[!.]*/record.json"), *Path(root).glob("leaderboards/*/records/*.json")]:
        run_record = record.read_record(path)
        all_scores = [("test", run_record), *run_record.sets.items()]
        for name, same_name_scores in run_record.same_name_sets.items():
            all_scores += [(name, scores) for scores in same_name_scores]
        for name, scores in all_scores:
            key = (path.relative_to(root), name, getattr(scores, "fingerprint", ""))
            values[key] = {metric: estimate["value"] for metric, estimate in scores.metrics.items()}
    for path in Path(root).rglob("[!.]*.*"):
        if path.is_file() and not any(part.startswith(".") for part in path.parts) and "cache" not in path.parts:
            assert path.stat().st_size, path
            values[path.relative_to(root), "exists", ""] = True
    for path in Path(root).glob("runs/*/report/*.png"):
        Image.open(path).close()
    return values


@pytest.fixture
def commands(toy, monkeypatch):
    """Store a run under `state`, and return a function for each command that modifies it."""
    monkeypatch.setenv("UQBENCH_CACHE", str(Path("state/cache").resolve()))
    draw = plotting.render_figures
    # Every figure is written by the same calls, so only one is drawn.
    monkeypatch.setattr(
        plotting, "render_figures", lambda run, *plots: draw(run, *(plot for plot in plots if plot.name == "confusion"))
    )
    for site, index in itertools.product((0, 1), range(8)):
        save_image(f"site{site}/c{index % 2}/{index}.png", make_texture(10 * site + index, 28))
    run_path = toy(settings=SETTINGS, out="state").run_dir
    uqbench.evaluate(run_path, external={"first": "site0"})
    uqbench.report(run_path, images=False)
    (run_path / "notes.txt").write_text("The user's own file")
    return {
        "run": lambda: toy(settings=SETTINGS, out="state", seed=1),
        "evaluate": lambda: uqbench.evaluate(run_path, external={"second": "site1"}),
        "report": lambda: uqbench.report(run_path, images=False),
        "leaderboard": lambda: uqbench.leaderboard(out="state"),
    }


@pytest.mark.parametrize("name", ["run", "evaluate", "report", "leaderboard"])
def test_interrupted_command_loses_no_results(commands, name, request):
    initial_results = read_results("state")
    replace_tree("state", "initial")
    commands[name]()
    expected = read_results("state")
    # A second mixture gives the generated tables of the first another directory.
    initial_results = {
        key: value for key, value in initial_results.items() if key in expected or "mixture" not in key[0].parts
    }
    for call_index in itertools.count(step=request.config.getoption("interruption_step")):
        replace_tree("initial", "state")
        with contextlib.suppress(KeyboardInterrupt), interrupt_call(call_index):
            commands[name]()
            break
        for root in ("state", "killed"):
            actual = read_results(root)
            lost_keys = [key for key, value in initial_results.items() if actual.get(key) != value]
            assert not lost_keys, (root, call_index, lost_keys)
        if call_index % 2:
            replace_tree("killed", "state")
        commands[name]()
        assert read_results("state") == expected, call_index
    assert call_index >= 6


def test_interrupted_repair_keeps_added_sets(commands, toy, request):
    (run_path,) = Path("state/runs").glob("blobs*")
    expected = read_results("state")
    (run_path / "split.csv").write_text("damaged")
    replace_tree("state", "initial")
    for call_index in itertools.count(step=request.config.getoption("interruption_step")):
        replace_tree("initial", "state")
        with contextlib.suppress(KeyboardInterrupt), interrupt_call(call_index):
            toy(settings=SETTINGS, out="state")
            break
        replace_tree("killed", "state")
        toy(settings=SETTINGS, out="state")
        assert read_results("state") == expected, call_index
    assert call_index > 20
