"""Records the files, directories and environment variables that user code reads while uqbench calls it.

User code is any source file outside Python, the installed libraries and uqbench, and any installed plugin's package.
Nothing is traced until `start_tracing` is called, which a run of bundled plugins never does.
"""

import contextlib
import contextvars
import functools
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple

from uqbench.util import cache, files
from uqbench.util.source_code import summarise_source

MISSING = "missing"
NATIVE_SUFFIXES = (".safetensors", ".h5", ".hdf5", ".nii", ".nii.gz", ".nrrd", ".mha", ".parquet", ".onnx")
"""Formats that libraries open in compiled code, which raises no audit event."""
_CORE_DIRECTORY = Path(__file__).parents[1]
_STDLIB_DIRECTORY = Path(contextlib.__file__).parent
_READER_PATHS = tuple(_CORE_DIRECTORY / name for name in ("io", "data", "nn", "util/files.py"))
"""The parts of uqbench that read a file on behalf of their caller."""
_WRITE_FLAGS = os.O_WRONLY | os.O_TRUNC | os.O_APPEND | os.O_EXCL
_DEVICE_DIRECTORIES = ("/dev/", "/proc/", "/sys/")


class Dependency(NamedTuple):
    """An input of user code. `name` is a path or a variable's name. A missing "optional file" is not a change."""

    kind: Literal["file", "optional file", "directory", "variable"]
    name: str


Reads = dict[Dependency, str]
"""The digest that each dependency had when it was read."""


@dataclass
class _TraceState:
    """The process-wide state of tracing.

    import_reads: the reads made while a module was being imported, by its source file.
    reads: all other reads, by each source file of user code on the call stack.
    subscribers: each is called with the source files on the call stack, the dependency and its digest.
    """

    is_started: bool = False
    reads: dict[str, Reads] = field(default_factory=dict)
    import_reads: dict[str, Reads] = field(default_factory=dict)
    written_paths: set[str] = field(default_factory=set)
    plugin_paths: set[Path] = field(default_factory=set)
    subscribers: dict[object, Callable[[set[str], Dependency, str], None]] = field(default_factory=dict)


state = _TraceState()
_IGNORED_ROOT: contextvars.ContextVar[Path | None] = contextvars.ContextVar("ignored_root", default=None)


def start_tracing() -> None:
    """Trace for the rest of the process. Python cannot remove an audit hook."""
    if state.is_started:
        return
    state.is_started = True
    sys.addaudithook(_handle_audit_event)
    _monitor_calls()

    class TracedEnviron(type(os.environ)):  # type: ignore[misc]
        def __getitem__(self, name: str) -> str:
            _record_read("variable", name, sys._getframe(1))
            return super().__getitem__(name)

    os.environ.__class__ = TracedEnviron


def add_plugin_path(path: Path) -> None:
    """Treat the installed module or package at `path` as user code."""
    state.plugin_paths.add(path)
    classify_source.cache_clear()
    sys.monitoring.restart_events()


def forget_reads(source_file: str) -> None:
    """Drop the reads of the module in `source_file`, which is about to be loaded again."""
    state.reads.pop(source_file, None)
    state.import_reads.pop(source_file, None)


@contextlib.contextmanager
def ignore_reads_under(root: Path | None) -> Iterator[None]:
    """Do not record the files under `root`, whose changes the caller detects by other means."""
    token = _IGNORED_ROOT.set(root)
    try:
        yield
    finally:
        _IGNORED_ROOT.reset(token)


@functools.cache
def classify_source(filename: str) -> Literal["user", "core", "library", "python"]:
    """Return the origin of the code in `filename`. Bundled plugins and uqbench's file readers count as libraries."""
    path = Path(filename)
    if path.is_relative_to(_CORE_DIRECTORY):
        return "library" if any(map(path.is_relative_to, _READER_PATHS)) else "core"
    if any(map(path.is_relative_to, state.plugin_paths)):
        return "user"
    if {"site-packages", "dist-packages", "uqbench_plugins"} & set(path.parts):
        return "library"
    return "python" if filename.startswith("<frozen") or path.is_relative_to(_STDLIB_DIRECTORY) else "user"


def compute_digest(dependency: Dependency) -> str:
    """Return the digest of the current value of `dependency`, or `MISSING`."""
    if dependency.kind == "variable":
        value = os.environ.get(dependency.name)
        return MISSING if value is None else files.digest(value)
    path = Path(dependency.name)
    try:
        if dependency.kind == "directory":
            return files.digest(sorted(name for name in os.listdir(path) if not name.startswith((".", "__pycache__"))))
        if not path.is_file():
            return MISSING
        return summarise_source(path.read_bytes()).digest if path.suffix == ".py" else files.hash_file(path)[:20]
    except OSError:
        return MISSING


def has_changed(dependency: Dependency, digest: str) -> bool:
    """Return whether `dependency` no longer has `digest`."""
    current_digest = compute_digest(dependency)
    return current_digest != digest and (dependency.kind, current_digest) != ("optional file", MISSING)


def _handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("open", "os.listdir", "os.scandir") or isinstance(arguments[0], int):
        return
    path = os.fsdecode(arguments[0] or ".")
    caller = sys._getframe().f_back
    if event != "open":
        _record_read("directory", path, caller)
    elif arguments[2] & _WRITE_FLAGS:  # The arguments of "open" are the path, the mode and the flags.
        user_frames, _ = _find_user_frames(caller)
        if user_frames:
            state.written_paths.add(os.path.abspath(path))
    else:
        _record_read("file", path, caller)


def _monitor_calls() -> None:
    """Count a file as read when user code passes its path to a function, since compiled code is not audited."""
    monitoring = sys.monitoring

    def handle_call(code: CodeType, offset: int, function: object, first_argument: object) -> object:
        if classify_source(code.co_filename) != "user":
            return monitoring.DISABLE
        if issubclass(type(first_argument), str | PurePath):
            path = str(first_argument)
            if path.lower().endswith(NATIVE_SUFFIXES) and os.path.isfile(path):
                _record_read("file", path, sys._getframe(1))
        return None

    # Debuggers, coverage and profilers have the ids 0 to 2.
    if (tool_id := next((index for index in (4, 3) if not monitoring.get_tool(index)), None)) is not None:
        monitoring.use_tool_id(tool_id, "uqbench")
        monitoring.register_callback(tool_id, monitoring.events.CALL, handle_call)
        monitoring.set_events(tool_id, monitoring.events.CALL)


def _find_user_frames(frame: FrameType | None) -> tuple[list[FrameType], list[str]]:
    """Return the user's frames inside the innermost call from uqbench, and the source files that they called."""
    user_frames: list[FrameType] = []
    called_files: list[str] = []
    while frame:
        owner = classify_source(frame.f_code.co_filename)
        if owner == "core":
            return user_frames, called_files
        if owner == "user":
            user_frames.append(frame)
        elif not user_frames:
            called_files.append(frame.f_code.co_filename)
        frame = frame.f_back
    return [], []


def _record_read(kind: Any, name: str, caller: FrameType | None) -> None:
    user_frames, called_files = _find_user_frames(caller)
    if not user_frames:
        return
    source_files = {frame.f_code.co_filename for frame in user_frames}
    imported_files = {frame.f_code.co_filename for frame in user_frames if frame.f_code.co_name == "<module>"}
    for dependency in _list_dependencies(Dependency(kind, name), called_files):
        digest = compute_digest(dependency)
        for source_file in source_files:
            table = state.import_reads if source_file in imported_files else state.reads
            table.setdefault(source_file, {})[dependency] = digest
        for subscriber in list(state.subscribers.values()):
            subscriber(source_files, dependency, digest)


def _list_dependencies(read: Dependency, called_files: list[str]) -> list[Dependency]:
    """Return the dependencies to record for `read`, which user code made through the code in `called_files`."""
    if read.kind == "variable":  # Libraries read many variables that change no result, such as a Slurm job's id.
        return [] if "library" in map(classify_source, called_files) else [read]
    name = read.name
    if any(filename.startswith("<frozen importlib") for filename in called_files):
        with contextlib.suppress(ValueError):
            name = importlib.util.source_from_cache(name)
        if not name.endswith(".py"):
            return []
    path = Path(os.path.abspath(name))
    ignored_roots = filter(None, (cache.get_cache_directory(), _IGNORED_ROOT.get()))
    if (
        classify_source(str(path.parent / path.name if name.endswith(".py") else path.parent)) != "user"
        or str(path).startswith(_DEVICE_DIRECTORIES)
        or str(path) in state.written_paths
        or any(map(path.is_relative_to, ignored_roots))
    ):
        return []
    dependencies = [Dependency(read.kind, name)]
    if read.kind == "file" and os.path.isabs(name) and path.is_relative_to(Path.cwd()) and not name.endswith(".py"):
        # The path may have been resolved against the working directory, which can differ in the next run.
        dependencies.append(Dependency("optional file", str(path.relative_to(Path.cwd()))))
    return dependencies
