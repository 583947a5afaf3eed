"""Digests of a plugin that is not bundled: its modules, their values, its libraries, and the inputs it has read."""

import contextlib
import contextvars
import functools
import sys
import traceback
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from uqbench.config import fingerprint, libraries, sources, specs
from uqbench.config.dependency_log import DependencyLog
from uqbench.config.fingerprint import ModuleState
from uqbench.config.registry import Plugin
from uqbench.util import cache, files, tracing
from uqbench.util.errors import UqbenchError
from uqbench.util.source_code import summarise_source
from uqbench.util.tracing import Dependency


@dataclass(frozen=True)
class CodeDigest:
    """The digests of the user code behind one declaration.

    identity: identifies a leaderboard row, and does not depend on where the code is installed.
    key: enters cache keys. It also covers the code's location and its state in memory.
    versions: the versions of the libraries that the code imports, which also enter cache keys.
    log: the log of the dependencies that the code reads while running.
    """

    identity: str
    key: str
    versions: Mapping[str, str]
    log: DependencyLog


@dataclass
class _CommandState:
    """The state of one `command_scope`.

    memo: the results of `compute_once`.
    initial_states: each module and its state when its digest was computed, or None if it was not loaded yet.
    """

    memo: dict[Hashable, Any] = field(default_factory=dict)
    initial_states: dict[tuple[str, sources.SourceFile], tuple[ModuleType, ModuleState] | None] = field(
        default_factory=dict
    )


_FACTORY_FIELDS = ("configure", "gaps")
_CURRENT_COMMAND: contextvars.ContextVar[_CommandState | None] = contextvars.ContextVar("command", default=None)
_PRE_COMMAND_STATES: weakref.WeakKeyDictionary[ModuleType, dict[ModuleState, ModuleState | None]] = (
    weakref.WeakKeyDictionary()
)
"""Maps a module's state after a command to its state before, so that a plugin's counters and caches change no key."""


@contextlib.contextmanager
def convert_exit_to_error() -> Iterator[None]:
    """Convert `SystemExit` within the block to a `UqbenchError` that names the location of the `sys.exit` call."""
    try:
        yield
    except SystemExit as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise UqbenchError(f"{frame.filename}, line {frame.lineno}, called sys.exit({error.code!r}).") from error


@contextlib.contextmanager
def command_scope() -> Iterator[None]:
    """Compute each digest once within the block, even if plugins mutate their state. Nested scopes have no effect."""
    if _CURRENT_COMMAND.get():
        yield
        return
    command = _CommandState()
    token = _CURRENT_COMMAND.set(command)
    try:
        with convert_exit_to_error():
            yield
    finally:
        _CURRENT_COMMAND.reset(token)
        tracing.state.subscribers.clear()
        tracing.state.written_paths.clear()
        _record_final_states(command)


def _record_final_states(command: _CommandState) -> None:
    """Map the state of each module at the end of `command` to its state at the start."""
    for (name, source_file), initial in command.initial_states.items():
        module, initial_state = initial or (sys.modules.get(name), None)
        if module:
            sources.get_or_record_loaded_source(module, source_file.content)
            states = _PRE_COMMAND_STATES.setdefault(module, {})
            states.setdefault(fingerprint.read_module_state(module), initial_state)


def compute_once[T](key: Hashable, compute: Callable[[], T]) -> T:
    """Return `compute()`, memoised by `key` and cache directory within a `command_scope`."""
    command = _CURRENT_COMMAND.get()
    if not command:
        return compute()
    key = (key, cache.get_cache_directory())
    if key not in command.memo:
        command.memo[key] = compute()
    return command.memo[key]


def digest_declaration(plugin: Plugin, spec: specs.Spec) -> CodeDigest:
    """Return the digests of the code behind `spec`, and start logging the dependencies that this code reads."""
    return compute_once((plugin, type(spec).__name__, spec.name), functools.partial(_digest_declaration, plugin, spec))


def _digest_declaration(plugin: Plugin, spec: specs.Spec) -> CodeDigest:
    tracing.start_tracing()
    entry_modules = _list_entry_modules(plugin, spec)
    entry_files = {name: Path(str(module.__file__)) for name, module in entry_modules.items()}
    snapshot, import_names = sources.collect_sources([*plugin.fingerprint.module_names, *entry_modules], entry_files)
    loaded_modules = {name: sys.modules[name] for name in snapshot if sources.is_local_module(sys.modules.get(name))}
    loaded_modules |= entry_modules
    states = _read_states(snapshot, loaded_modules, entry_modules)
    source_paths = {str(source_file.path) for source_file in snapshot.values()}
    import_reads = _merge_reads(tracing.state.import_reads, map(str, entry_files.values()), source_paths)

    static_identity = files.digest(
        plugin.fingerprint.digest,
        {name: source_file.summary.digest for name, source_file in snapshot.items()},
        {name: states[name].values for name in entry_modules},
        sorted(digest for dependency, digest in import_reads.items() if dependency.kind != "optional file"),
        _hash_native_files(snapshot, states),
    )
    # A copy of the code in another directory may read different sibling files, so it has a separate log.
    log = DependencyLog(files.digest(static_identity, sorted(source_paths)))
    source_files = source_paths | plugin.fingerprint.source_files
    previous_reads = _merge_reads(tracing.state.import_reads, source_files, source_paths)
    previous_reads = {
        dependency: digest for dependency, digest in previous_reads.items() if dependency not in import_reads
    }
    previous_reads |= _merge_reads(tracing.state.reads, source_files, source_paths)
    outdated_reads = _start_logging_reads(log, source_files, previous_reads)

    identity = files.digest(static_identity, log.generation)
    memory_digests = {name: state.values_and_bytecode for name, state in states.items()}
    outdated_sources = _hash_outdated_sources(snapshot, loaded_modules)
    key = files.digest(identity, sorted(source_paths), memory_digests, outdated_sources, outdated_reads)
    return CodeDigest(identity, key, libraries.get_import_versions(import_names), log)


def _list_entry_modules(plugin: Plugin, spec: specs.Spec) -> dict[str, ModuleType]:
    """Return the local modules that are loaded whenever `spec` is used, by name."""
    module_names = list(plugin.fingerprint.module_names)
    factories = [spec.factory, spec.options, *(getattr(spec, name, None) for name in _FACTORY_FIELDS)]
    for factory in filter(None, factories):
        with contextlib.suppress(UqbenchError):  # A factory that cannot be loaded is reported where it is used.
            module_names.append(getattr(specs.resolve_factory(factory), "__module__", None) or "")
        if isinstance(factory, str):
            module_names.append(factory.partition(":")[0])
    # Code in __main__ is part of an object's fingerprint. The rest of that script or notebook has no effect.
    pending = [*(sys.modules.get(name) for name in module_names), plugin.module]
    modules: dict[str, ModuleType] = {}
    while pending:
        module = pending.pop()
        if module and sources.is_local_module(module) and module.__name__ not in (*modules, "__main__"):
            modules[module.__name__] = module
            pending += fingerprint.list_referenced_modules(module)
    return modules


def _read_states(
    snapshot: sources.Snapshot, loaded_modules: Mapping[str, Any], entry_modules: Mapping[str, ModuleType]
) -> dict[str, ModuleState]:
    """Return the state of each loaded module, ignoring the changes and imports made by previous commands."""
    states = {}
    for name, source_file in snapshot.items():
        state = None
        if module := loaded_modules.get(name):
            current_state = fingerprint.read_module_state(module)
            state = _PRE_COMMAND_STATES.get(module, {}).get(current_state, current_state)
            if state is None and name in entry_modules:
                state = current_state
        if state:
            states[name] = state
        if command := _CURRENT_COMMAND.get():
            command.initial_states.setdefault((name, source_file), (module, state) if module and state else None)
    return states


def _hash_native_files(snapshot: sources.Snapshot, states: Mapping[str, ModuleState]) -> list[str]:
    """Return the digests of the natively read files that the modules' string literals or values name."""
    digests: set[str] = set()
    for name, source_file in snapshot.items():
        candidate_paths = list(source_file.summary.strings)
        if name in states:
            candidate_paths += states[name].native_paths
        for candidate_path in candidate_paths:
            digests.update(fingerprint.hash_native_files(candidate_path, source_file.path.parent))
    return sorted(digests)


def _hash_outdated_sources(snapshot: sources.Snapshot, loaded_modules: Mapping[str, Any]) -> dict[str, str]:
    """Return the digest that each module's source had when it was loaded, if its file has been edited since."""
    digests = {
        name: summarise_source(sources.get_or_record_loaded_source(module, snapshot[name].content)).digest
        for name, module in loaded_modules.items()
        if name in snapshot
    }
    return {name: digest for name, digest in digests.items() if digest != snapshot[name].summary.digest}


def _merge_reads(
    reads_by_file: Mapping[str, tracing.Reads], source_files: Iterable[str], excluded_paths: set[str]
) -> tracing.Reads:
    """Merge the reads made by the code in `source_files`, except those of the files in `excluded_paths`."""
    return {
        dependency: digest
        for source_file in sorted(source_files)
        for dependency, digest in reads_by_file.get(source_file, {}).items()
        if dependency.name not in excluded_paths
    }


def _start_logging_reads(log: DependencyLog, source_files: set[str], previous_reads: tracing.Reads) -> list[str]:
    """Log the future reads of the code in `source_files`, and its `previous_reads`, whose values it may have kept.

    Return the digests of the previous reads whose dependency has changed since.
    """

    def log_read(reading_files: set[str], dependency: Dependency, digest: str) -> None:
        if reading_files & source_files and dependency.name not in source_files:
            log.append(dependency, digest)

    tracing.state.subscribers[log.key] = log_read
    outdated_digests = []
    for dependency, digest in previous_reads.items():
        if tracing.has_changed(dependency, digest):
            outdated_digests.append(digest)
        else:
            log.append(dependency, digest)
    return sorted(outdated_digests)
