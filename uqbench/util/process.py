"""Process-wide settings of the command and its workers. The Python API applies none to its caller's process."""

import atexit
import contextlib
import ctypes
import faulthandler
import gc
import io
import os
import platform
import signal
import sys
import threading
from collections.abc import Iterator

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_is_configured = False


def configure_process() -> None:
    """Configure the garbage collector and the memory allocator of this process for training."""
    global _is_configured
    _is_configured = True
    # Importing torch makes a million long-lived objects, which the garbage collector would scan repeatedly.
    gc.set_threshold(100_000)
    if platform.libc_ver()[0] == "glibc":
        # By default each training step returns its tensors' pages to the system, and then faults them in again.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 30)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def schedule_fast_exit(exit_status: int) -> None:
    """Skip the interpreter's teardown: exit with `exit_status` once threads are joined and `atexit` handlers have run.

    The teardown spends about a second collecting torch's objects. `gc.freeze` avoids that too, but Triton, which torch
    imports even on a CPU, then reports its uncollected bindings as leaks.
    """
    # Handlers that were registered earlier run later, so the exit cannot be a handler itself. `atexit` releases its
    # handlers' arguments after the last one has run.
    atexit.register(lambda _: None, _ExitOnRelease(exit_status))


class _ExitOnRelease:
    """Flushes every open file and ends the process when the last reference to it is released."""

    def __init__(self, exit_status: int) -> None:
        self._exit_status = exit_status
        self._process_id = os.getpid()

    def __del__(self) -> None:
        # A fork, or a caller that caught SystemExit and then failed, has a different exit status.
        if os.getpid() != self._process_id or hasattr(sys, "last_exc"):
            return
        _flush_open_files()
        os._exit(self._exit_status)


def _flush_open_files() -> None:
    """Flush the standard streams, and any file that a plugin left for the teardown to close."""
    file_types = {io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom}
    for file in [obj for obj in gc.get_objects() if type(obj) in file_types] + [sys.stdout, sys.stderr]:
        with contextlib.suppress(OSError, ValueError, AttributeError):  # It is closed, or the stream is None.
            file.flush()
    if sys.platform != "win32":
        ctypes.CDLL(None).fflush(None)


class Termination(BaseException):
    """The process got SIGTERM. Like `KeyboardInterrupt`, it unwinds the stack, so that temporary files are removed."""


@contextlib.contextmanager
def handle_fatal_signals() -> Iterator[None]:
    """Turn SIGTERM into `Termination`, and make a crash in compiled code print its cause and traceback."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def raise_termination(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        raise Termination

    if not faulthandler.is_enabled():
        faulthandler.enable(2, all_threads=False)
    previous_handler = signal.signal(signal.SIGTERM, raise_termination)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


@contextlib.contextmanager
def block_import(module: str) -> Iterator[None]:
    """Make `import module` fail within the block, after `configure_process`, unless `module` is imported already."""
    should_block = _is_configured and module not in sys.modules
    if should_block:
        sys.modules[module] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if should_block:
            del sys.modules[module]
