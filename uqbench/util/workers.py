"""Worker processes that respond to JSON lines, and a task queue that tolerates their failure."""

import collections
import contextlib
import contextvars
import ctypes
import faulthandler
import functools
import json
import os
import queue
import re
import signal
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any

from uqbench.util import progress, tracing

SendEvent = Callable[[Any], None]
Handler = Callable[[Any, SendEvent], None]
"""Runs one task, and may send events meanwhile."""

_PR_SET_PDEATHSIG = 1
_TRACEBACK_LINE = re.compile(r'\s*File "(.+)", line (\d+) in ')


@dataclass(frozen=True)
class Crash:
    """A worker ended without a Python exception, and without being killed. `cause` says how, and where."""

    cause: str


def serve(handler: Handler, requests: IO[str], responses: IO[str]) -> None:
    """Run `handler` on each JSON line of `requests`.

    Exit the process at the end of input, on an exception, or when the parent exits. A crash writes its traceback to
    `responses`. Log messages are sent there too, and `dispatch_tasks` logs them in the parent.
    """
    parent_id = os.getppid()
    send_lock = threading.Lock()

    def send(message_type: str, content: Any) -> None:
        with send_lock:  # Any thread may log a message.
            print(json.dumps([message_type, content]), file=responses, flush=True)

    def handle_requests() -> None:
        try:
            for line in requests:
                handler(json.loads(line), functools.partial(send, "event"))
                send("done", None)
        except BaseException as error:
            send("failed", f"{type(error).__name__}: {str(error).strip()[:300]}")
        os._exit(0)

    if sys.platform == "linux":  # The loop below cannot run while compiled code holds the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    faulthandler.enable(responses, all_threads=False)
    progress.configure_worker(lambda *log_arguments: send("log", log_arguments))
    # A new thread gets a new OpenMP thread pool. The pool that a fork inherits has no live threads.
    threading.Thread(target=contextvars.copy_context().run, args=(handle_requests,), daemon=True).start()
    while os.getppid() == parent_id:
        time.sleep(0.2)
    os._exit(1)


@dataclass(eq=False)
class Worker:
    """A worker process and its pipes.

    stop: kills the process, and returns its exit status, or its negated signal number.
    restart: starts another worker with the same arguments.
    """

    requests: IO[str]
    responses: IO[str]
    stop: Callable[[], int]
    restart: Callable[[], "Worker"]

    @classmethod
    def fork(cls, handler: Handler) -> "Worker":
        """Fork a process that runs `handler` on each task."""
        request_reader, request_writer = os.pipe()
        response_reader, response_writer = os.pipe()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            child_id = os.fork()
        if not child_id:
            serve(handler, os.fdopen(request_reader), os.fdopen(response_writer, "w"))
        os.close(request_reader)
        os.close(response_writer)

        @functools.cache
        def stop() -> int:
            os.kill(child_id, signal.SIGKILL)
            return os.waitstatus_to_exitcode(os.waitpid(child_id, 0)[1])

        return cls(os.fdopen(request_writer, "w"), os.fdopen(response_reader), stop, lambda: cls.fork(handler))

    @classmethod
    def spawn(cls, module: str, argument: str, environment: Mapping[str, str]) -> "Worker":
        """Start `module`, which must call `serve` on its standard input and output."""
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        process = subprocess.Popen([sys.executable, "-m", module, argument], env={**os.environ, **environment}, **pipes)
        assert process.stdin
        assert process.stdout

        def stop() -> int:
            process.kill()
            return process.wait()

        return cls(process.stdin, process.stdout, stop, lambda: cls.spawn(module, argument, environment))

    def forward_responses(self, messages: queue.SimpleQueue[tuple["Worker", str, Any]]) -> None:
        """Put each response in `messages`, and at the end an "exited" message with the lines that were no JSON."""
        other_lines = []
        with self.responses:
            for line in self.responses:
                try:
                    message_type, content = json.loads(line)
                except ValueError:
                    other_lines.append(line)
                else:
                    messages.put((self, message_type, content))
        messages.put((self, "exited", other_lines))


def _detect_crash(exit_status: int, traceback_lines: Sequence[str]) -> Crash | None:
    """Return the cause and location of a worker's crash, or None if it got SIGKILL or SIGTERM."""
    if sys.platform != "win32" and -exit_status in (signal.SIGKILL, signal.SIGTERM):
        return None
    cause = signal.strsignal(-exit_status) if exit_status < 0 else f"exit status {exit_status}"
    frames = [match for match in map(_TRACEBACK_LINE.match, traceback_lines) if match]
    user_frames = [match for match in frames if tracing.classify_source(match[1]) == "user"]
    if frame := next(iter(user_frames or frames), None):
        return Crash(f"{cause} in {frame[1]}, line {frame[2]}")
    return Crash(str(cause))


def dispatch_tasks(
    tasks: Sequence[Any],
    workers: Sequence[Worker],
    busy_count: int,
    is_needed: Callable[[Any], bool] = lambda task: True,
) -> Generator[tuple[int, Any], None, None]:
    """Yield a task's index with each of its events, with each `Crash`, and with None once the workers are done with it.

    All workers begin at once, and then `busy_count` of them continue. If one fails or is killed, another tries its task
    once. One that crashes is replaced, and its task is tried for as long as `is_needed`. A task may be left undone.
    """
    messages: queue.SimpleQueue[tuple[Worker, str, Any]] = queue.SimpleQueue()
    waiting = collections.deque(range(len(tasks)))
    started: list[Worker] = list(workers)
    idle: list[Worker] = []
    running: dict[Worker, int] = {}
    retried: set[int] = set()
    max_running = len(workers)

    def add_idle_worker(worker: Worker) -> None:
        idle.append(worker)
        threading.Thread(target=worker.forward_responses, args=(messages,), daemon=True).start()

    try:
        for worker in workers:
            add_idle_worker(worker)
        while True:
            while waiting and idle and len(running) < max_running:
                index = waiting.popleft()
                if not is_needed(tasks[index]):
                    yield index, None
                    continue
                worker = idle.pop(0)
                running[worker] = index
                with contextlib.suppress(OSError):
                    print(json.dumps(tasks[index]), file=worker.requests, flush=True)
            if not running:
                break
            worker, message_type, content = messages.get()
            if message_type == "log":
                progress.log_message(*content)
            elif message_type == "event":
                yield running[worker], content
            elif message_type == "done":
                max_running = busy_count
                idle.insert(0, worker)
                yield running.pop(worker), None
            elif worker in idle:
                idle.remove(worker)
            elif worker in running:
                index = running.pop(worker)
                if message_type == "exited" and (crash := _detect_crash(worker.stop(), content)):
                    yield index, crash
                    waiting.appendleft(index)
                    started.append(worker.restart())
                    add_idle_worker(started[-1])
                    continue
                cause = content if message_type == "failed" else "it was killed"
                progress.warn(f"A worker ended, and the others go on: {cause}")
                if index in retried:
                    yield index, None
                else:
                    retried.add(index)
                    waiting.appendleft(index)
        yield from ((index, None) for index in waiting)
    finally:
        for worker in started:
            worker.stop()
            with contextlib.suppress(OSError):
                worker.requests.close()
