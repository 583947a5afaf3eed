import json
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import ROOT
from wandb_server import serve_wandb

import uqbench
from uqbench.config import keys
from uqbench_plugins.wandb import WandbOptions, session
from uqbench_plugins.wandb.listener import WandbListener

pytestmark = pytest.mark.slow

API_KEY = "0" * 40
SWEEP_ARGUMENTS = {"model": "toy", "data": "blobs", "folds": 1, "epochs": 2, "device": "cpu", "workers": 1}


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    """The library, with no settings or credentials from outside the test."""
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    library = session.import_wandb()
    library.teardown()
    yield library
    library.teardown()


@pytest.fixture
def server(wandb, tmp_path, monkeypatch, few_resamples):
    with serve_wandb() as server:
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        (tmp_path / "no-netrc").write_text(f"machine 127.0.0.1:{server.server_port} login user password {API_KEY}\n")
        yield server
        wandb.teardown()


def test_offline_log_omits_machine_and_case_details(tmp_path):
    arguments = shlex.split("run --model bnn-cnn --epochs 2 --folds 1 --set data.patients=40 --wandb --json")
    process = subprocess.run([sys.executable, "-m", "uqbench", *arguments], capture_output=True, text=True, check=True)
    assert "wandb sync" in process.stderr
    paths = [*tmp_path.glob("wandb/offline-run-*/run-*.wandb"), *tmp_path.glob("wandb/offline-run-*/files/**/*.*")]
    payload = b"".join(path.read_bytes() for path in paths)
    for private_text in map(str, (socket.gethostname(), tmp_path, ROOT, Path.home(), sys.prefix, "phantom-000")):
        assert len(private_text) < 4 or private_text.encode() not in payload, private_text
    accuracy = json.loads(process.stdout)["metrics"]["accuracy"]["value"]
    for text in ('"passes"', "fold1/train_loss", "uncertainty_auc_low", repr(accuracy), '"columns"', "test cases in"):
        assert text.encode() in payload, text


def test_listener_failure_preserves_the_run(toy, monkeypatch, capsys):
    monkeypatch.setattr(WandbListener, "start", lambda *arguments: 1 / 0)
    assert (toy(wandb=True).run_dir / "record.json").exists()
    assert capsys.readouterr().err.count("The listener 'wandb' failed") == 1


@pytest.mark.parametrize(
    ("netrc", "variables", "expected"),
    [
        ("", {}, "offline"),
        ("machine example.org", {}, "offline"),
        ("machine api.wandb.ai", {}, "online"),
        ("machine api.forge.coreweave.com", {}, "online"),
        ("machine api.wandb.ai", {"WANDB_BASE_URL": "http://127.0.0.1:1"}, "offline"),
        ("machine api.wandb.ai", {"WANDB_MODE": "offline"}, "offline"),
        ("machine api.wandb.ai", {"WANDB_MODE": "disabled"}, "disabled"),
        ("", {"WANDB_API_KEY": API_KEY}, "online"),
    ],
)
def test_mode_follows_wandb_credentials(wandb, tmp_path, monkeypatch, netrc, variables, expected):
    """Only files are read: wandb's service process, which makes its requests, is not started."""
    (tmp_path / "no-netrc").write_text(netrc and f"{netrc} login user password {API_KEY}\n")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    settings = wandb.Settings()
    settings.update_from_env_vars(variables)
    monkeypatch.setattr(wandb, "setup", lambda: SimpleNamespace(settings=settings))
    assert session.get_mode() == expected


def test_all_commands_log_one_run_per_result_and_board(server, toy):
    toy(epochs=2, wandb=True)
    uqbench.sweep(**SWEEP_ARGUMENTS, uq="softmax", seeds=2)
    uqbench.sweep(**SWEEP_ARGUMENTS, uq="softmax", seeds=2, wandb=True)
    toy(epochs=2, folds=2)
    boards = uqbench.leaderboard(wandb=True)

    def check_server():
        results = server.list_runs("result")
        expected = [
            (board["name"], row["key"], seed) for board in boards for row in board["rows"] for seed in row["seeds"]
        ]
        actual = [(run.config["board"], run.config["entry"], run.config["seed"]) for run in results]
        assert sorted(actual) == sorted(expected)
        assert (len(results), len(server.runs)) == (3, 5)
        groups = {(run.fields["groupName"], run.config["board"], run.config["entry"]) for run in results}
        assert len(groups) == len({group[0] for group in groups}) == 2
        assert all(board in group and entry in group for group, board, entry in groups)
        assert not any(run.read_tables() for run in results)
        assert sorted([row["fold1/epoch"] for row in run.history] for run in results) == [[], [1, 2], [1, 2]]
        tables = {run.config["board"]: run.read_tables() for run in server.list_runs("leaderboard")}
        assert not set.intersection(*map(set, tables.values()))
        for board in boards:
            (rows,) = (rows for key, rows in tables[board["name"]].items() if key.startswith("leaderboard"))
            assert [(row["entry"], row["seeds"], row["nll"]) for row in rows] == [
                (row["key"], len(row["seeds"]), row["metrics"]["nll"]["value"]) for row in board["rows"]
            ]

    check_server()
    upsert_count = server.upsert_count
    toy(epochs=2, wandb=True)
    uqbench.sweep(**SWEEP_ARGUMENTS, uq="softmax", seeds=2, wandb=True)
    uqbench.leaderboard(wandb=True)
    assert server.upsert_count == upsert_count
    shutil.rmtree("wandb/receipts")  # As on another machine.
    toy(epochs=2, wandb=True)
    assert server.upsert_count > upsert_count
    check_server()


def test_validation_and_changed_entries_get_separate_runs(server, toy, monkeypatch):
    toy(epochs=2, wandb=True, validate=True)
    (validation_run,) = server.runs.values()
    assert "validation/accuracy" in validation_run.summary
    codes = ["before"]  # The entry's code digest changes during training.
    monkeypatch.setattr(keys, "make_row_identity", lambda *arguments: codes.pop() if codes else "after")
    result = toy(epochs=2, wandb=True)
    (scored_run,) = (run for run in server.runs.values() if "accuracy" in run.summary)
    assert scored_run.config["entry"] == uqbench.leaderboard()[0]["rows"][0]["key"]
    assert scored_run.summary["nll"] == result.metrics["nll"]["value"]
    assert scored_run.fields["groupName"] != validation_run.fields["groupName"]


def test_deleted_run_id_is_replaced_and_not_retried(server, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "4")
    server.deleted_ids.add("board")
    session.finish_run(session.open_run(WandbOptions(), tmp_path, "board"))
    server.deleted_ids.clear()
    session.finish_run(session.open_run(WandbOptions(), tmp_path, "board"))
    assert list(server.runs) == ["board-1"]


def test_offline_keeps_one_run_per_result_and_board(wandb, toy, monkeypatch, few_resamples):
    monkeypatch.setenv("WANDB_MODE", "offline")
    for uq in ("softmax", "mc-dropout", "softmax"):
        toy(uq, epochs=2, wandb=True)
    uqbench.leaderboard(wandb=True)
    assert len(list(Path("wandb").glob("offline-run-*"))) == 3
    (table,) = Path("wandb").glob("offline-run-*/files/**/leaderboard*.json")
    assert len(json.loads(table.read_text())["data"]) == 2


def test_legacy_records_are_published_once(wandb, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("format1", "format2"):
        shutil.copytree(ROOT / "tests" / "fixtures" / name / "leaderboards", "leaderboards", dirs_exist_ok=True)
    uqbench.leaderboard(wandb=True)
    run_count = len(list(Path("wandb").glob("offline-run-*")))
    uqbench.leaderboard(wandb=True)
    assert run_count >= 4
    assert f"0 runs logged, {run_count} unchanged" in capsys.readouterr().err
