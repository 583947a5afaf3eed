"""Messages and progress bars.

Messages go to the logger "uqbench". Unless the user has added a handler of their own, they are printed to stderr, like
the progress bars, and are never parsed as markup.
"""

import contextlib
import contextvars
import functools
import logging
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress


_LOGGER = logging.getLogger("uqbench")
_IS_QUIET = contextvars.ContextVar("quiet", default=False)
_is_worker = False


def replace_control_characters(text: object) -> str:
    """Return `text` with each control character except the newline replaced by a space."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", " ", str(text))


class _ConsoleHandler(logging.Handler):
    """The default handler. It prints a record to stderr only if no handler of the user's receives it."""

    def emit(self, record: logging.LogRecord) -> None:
        if _has_user_handler(logging.getLogger(record.name)):
            return
        if record.levelno >= logging.WARNING:
            get_console().print(
                replace_control_characters(f"Warning: {self.format(record)}"), style="yellow", soft_wrap=True
            )
        else:
            get_console().print(replace_control_characters(self.format(record)), soft_wrap=True)


class _ForwardingHandler(logging.Handler):
    """Passes each record's level, message and logger name to `forward`."""

    def __init__(self, forward: Callable[[int, str, str], None]) -> None:
        super().__init__()
        self._forward = forward

    def emit(self, record: logging.LogRecord) -> None:
        self._forward(record.levelno, self.format(record), record.name)


_LOGGER.addHandler(_ConsoleHandler())


def _iter_logger_and_ancestors(logger: logging.Logger | None) -> Iterator[logging.Logger]:
    """Yield `logger` and each ancestor that its records propagate to."""
    while logger:
        yield logger
        logger = logger.parent if logger.propagate else None


def _has_user_handler(logger: logging.Logger) -> bool:
    """Return whether the records of `logger` reach a handler that the user added.

    pytest adds its handlers to every test, so they do not mean that logging was configured.
    """
    return any(
        not isinstance(handler, _ConsoleHandler) and not type(handler).__module__.startswith("_pytest.")
        for ancestor in _iter_logger_and_ancestors(logger)
        for handler in ancestor.handlers
    )


def _is_enabled(logger: logging.Logger, level: int) -> bool:
    """Return `logger.isEnabledFor(level)`, except that the default level is INFO while logging is unconfigured.

    Setting that level on the logger would override the level that the user later gives to `logging.basicConfig`.
    """
    has_default_levels = logging.root.level == logging.WARNING and not any(
        ancestor.level for ancestor in _iter_logger_and_ancestors(logger) if ancestor is not logging.root
    )
    if has_default_levels and not _has_user_handler(logger):
        return level >= logging.INFO and level > logger.manager.disable
    return logger.isEnabledFor(level)


def log_message(level: int, message: str, logger_name: str = _LOGGER.name) -> None:
    """Log `message` without its control characters. The record's source location is the caller of `say` or `warn`."""
    logger = logging.getLogger(logger_name)
    if (level < logging.WARNING and _IS_QUIET.get()) or not _is_enabled(logger, level):
        return
    path, line_number, function_name, _ = logger.findCaller(stacklevel=3)
    logger.handle(
        logger.makeRecord(
            logger.name, level, path, line_number, replace_control_characters(message), (), None, function_name
        )
    )


@contextlib.contextmanager
def log_to_console() -> Iterator[None]:
    """Print messages within the block, even if an imported library configures the root logger."""
    previous_level = _LOGGER.level
    previous_propagate = _LOGGER.propagate
    _LOGGER.setLevel(previous_level or logging.INFO)
    _LOGGER.propagate = False
    try:
        yield
    finally:
        _LOGGER.setLevel(previous_level)
        _LOGGER.propagate = previous_propagate


def configure_worker(forward: Callable[[int, str, str], None]) -> None:
    """Disable progress bars, and call `forward(level, message, logger_name)` for each record instead of handling it.

    The console inherited from the parent is discarded, since the parent may have held its lock.
    """
    global _is_worker
    _is_worker = True
    # The parent applies its level and filters, which a spawned worker does not inherit.
    _LOGGER.handlers = [_ForwardingHandler(forward)]
    _LOGGER.filters = []
    _LOGGER.setLevel(logging.DEBUG)
    _LOGGER.propagate = False
    get_console.cache_clear()
    _get_progress_display.cache_clear()


def is_worker_process() -> bool:
    return _is_worker


@functools.cache
def get_console(*, stderr: bool = True) -> "Console":
    """Return the shared console for stderr, or for stdout if `stderr` is False."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Suppress messages below the level WARNING within the block, in the current context."""
    token = _IS_QUIET.set(True)
    try:
        yield
    finally:
        _IS_QUIET.reset(token)


def say(message: str) -> None:
    """Log `message` to the logger "uqbench" at the level INFO. By default it is printed to stderr."""
    log_message(logging.INFO, message)


def warn(message: str) -> None:
    """Log `message` to the logger "uqbench" at the level WARNING. By default it is printed after "Warning: "."""
    log_message(logging.WARNING, message)


@functools.cache
def _get_progress_display() -> "Progress":
    from rich import progress

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.fields[note]}", markup=False),
        console=get_console(),
        transient=True,
        refresh_per_second=3,
        redirect_stdout=False,
        disable=_is_worker or not (get_console().is_terminal or get_console().is_jupyter),
    )


@contextlib.contextmanager
def bar(description: str, total: int | None) -> Iterator[Callable[..., None]]:
    """Show a progress bar, and yield the function `advance(note="", steps=1)` to call after each step. Bars can nest.

    description: the bar's label.
    total: the number of steps, or None if it is unknown.
    """
    if _LOGGER.level > logging.INFO:
        yield lambda note="", steps=1: None
        return
    display = _get_progress_display()
    display.start()
    task_id = display.add_task(replace_control_characters(description), total=total, note="")

    def advance(note: str = "", steps: int = 1) -> None:
        display.update(task_id, advance=steps, note=note)

    try:
        yield advance
    finally:
        display.remove_task(task_id)
        if not display.tasks and not display.disable:
            display.stop()
