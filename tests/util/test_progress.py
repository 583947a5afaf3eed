"""Messages go through `logging`, and are printed while it is unconfigured."""

import io
import logging
import os

import click
import pytest
from click.testing import CliRunner

import uqbench
from uqbench.cli import main
from uqbench.util import progress, workers

LOGGER = logging.getLogger("uqbench")
DEFAULT_OUTPUT = "[b]100%s[/b] [2J\nWarning: few cases\n"


def log_messages(*arguments):
    uqbench.say("[b]100%s[/b]\x1b[2J")
    uqbench.warn("few cases")


@pytest.fixture
def add_handler():
    """Return a function that adds a handler to a logger and returns its stream. Restore the loggers afterwards."""
    root_level = logging.root.level
    added_handlers = []

    def add_handler(logger):
        handler = logging.StreamHandler(io.StringIO())
        handler.setFormatter(logging.Formatter("%(name)s %(levelname)s"))
        logger.addHandler(handler)
        added_handlers.append((logger, handler))
        return handler.stream

    yield add_handler
    for logger, handler in added_handlers:
        logger.removeHandler(handler)
    logging.root.setLevel(root_level)
    LOGGER.setLevel(logging.NOTSET)


def test_prints_to_stderr_by_default(capsys):
    log_messages()
    assert capsys.readouterr() == ("", DEFAULT_OUTPUT)


def test_records_name_level_and_caller(caplog):
    log_messages()
    assert [(record.name, record.levelname, record.funcName) for record in caplog.records] == [
        ("uqbench", "INFO", "log_messages"),
        ("uqbench", "WARNING", "log_messages"),
    ]


def test_prints_warnings_of_child_loggers(capsys):
    logging.getLogger("uqbench.plugin").warning("%d cases", 3)
    assert capsys.readouterr().err == "Warning: 3 cases\n"


@pytest.mark.parametrize(
    ("logger_name", "level", "expected"),
    [("uqbench", "WARNING", "Warning: few cases\n"), ("uqbench", "ERROR", ""), ("root", "ERROR", "")],
)
def test_level_filters_default_output(capsys, caplog, logger_name, level, expected):
    with caplog.at_level(level, logger_name):
        log_messages()
    assert capsys.readouterr().err == expected


@pytest.mark.parametrize("logger", [logging.root, LOGGER], ids=["root", "uqbench"])
@pytest.mark.parametrize(("level", "expected"), [("INFO", ["INFO", "WARNING"]), ("WARNING", ["WARNING"])])
def test_user_handler_replaces_default_output(capsys, add_handler, logger, level, expected):
    stream = add_handler(logger)
    logger.setLevel(level)
    log_messages()
    assert stream.getvalue().splitlines() == [f"uqbench {name}" for name in expected]
    assert capsys.readouterr().err == ""


def test_warning_level_hides_progress_bars(caplog, monkeypatch):
    caplog.set_level(logging.WARNING, "uqbench")
    monkeypatch.setattr(progress, "_get_progress_display", pytest.fail)
    with progress.bar("Folds", 2) as advance:
        assert advance("note", steps=2) is None


def test_quiet_keeps_only_warnings(capsys):
    with progress.quiet():
        log_messages()
    assert capsys.readouterr().err == "Warning: few cases\n"


def test_command_ignores_root_handlers(add_handler, monkeypatch):
    stream = add_handler(logging.root)
    monkeypatch.setitem(main.commands, "log", click.Command("log", callback=log_messages))
    assert CliRunner().invoke(main, ["log"]).stderr == DEFAULT_OUTPUT
    assert stream.getvalue() == ""
    assert (LOGGER.level, LOGGER.propagate) == (logging.NOTSET, True)


SPAWNED_WORKER = """
import sys
import uqbench
from uqbench.util import workers

workers.serve(lambda task, send: (uqbench.say("a"), uqbench.warn("b")), sys.stdin, sys.stdout)
"""


@pytest.mark.parametrize("start_method", ["fork", "spawn"] if hasattr(os, "fork") else ["spawn"])
def test_worker_messages_reach_parent_handlers(tmp_path, capfd, add_handler, start_method):
    stream = add_handler(LOGGER)
    LOGGER.setLevel(logging.INFO)
    if start_method == "fork":
        worker = workers.Worker.fork(log_messages)
    else:
        (tmp_path / "logging_worker.py").write_text(SPAWNED_WORKER)
        worker = workers.Worker.spawn("logging_worker", "", {})
    assert list(workers.dispatch_tasks(["task"], [worker], 1)) == [(0, None)]
    assert stream.getvalue() == "uqbench INFO\nuqbench WARNING\n"
    assert capfd.readouterr().err == ""
