"""Find the source files of uqbench, and of the local modules that user code imports, without importing them."""

import contextlib
import functools
import hashlib
import importlib.machinery
import importlib.util
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from uqbench.util import tracing
from uqbench.util.source_code import SourceSummary, summarise_source

BUNDLED_PACKAGES = ("uqbench", "uqbench_plugins")
_LOADED_SOURCES: weakref.WeakKeyDictionary[ModuleType, bytes] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class SourceFile:
    path: Path
    content: bytes

    @property
    def summary(self) -> SourceSummary:
        return summarise_source(self.content)


Snapshot = Mapping[str, SourceFile]
"""Source files by module name."""


def hash_snapshot(snapshot: Snapshot) -> str:
    """Return a digest of the bytes of `snapshot`, for provenance."""
    return hashlib.sha256(b"\0".join(snapshot[name].content for name in sorted(snapshot))).hexdigest()[:16]


@functools.cache
def read_bundled_package(package: str) -> Snapshot:
    """Return every module of one of `BUNDLED_PACKAGES`, as it was at the first call."""
    snapshot = {}
    for directory in find_locations(package):
        for path in directory.rglob("*.py"):
            name = ".".join([package, *path.relative_to(directory).with_suffix("").parts])
            snapshot[name.removesuffix(".__init__")] = SourceFile(path, path.read_bytes())
    return snapshot


def find_locations(top_level_name: str) -> list[Path]:
    """Return the directories of a top-level package, or the file of a top-level module."""
    members = vars(sys.modules[top_level_name]) if sys.modules.get(top_level_name) else {}
    if "__path__" in members:
        return list(map(Path, members["__path__"]))
    if members.get("__file__"):
        return [Path(members["__file__"])]
    with contextlib.suppress(ValueError, ImportError):
        spec = importlib.util.find_spec(top_level_name)
        if spec and spec.submodule_search_locations:
            return list(map(Path, spec.submodule_search_locations))
        if spec and spec.has_location:
            return [Path(str(spec.origin))]
    return []


def is_local_path(path: Path) -> bool:
    """Return whether `path` holds user code, as opposed to Python, an installed library or uqbench."""
    return path.is_absolute() and tracing.classify_source(str(path)) == "user"


def is_local_module(module: ModuleType | None) -> bool:
    """Return whether `module` was loaded from a file of user code."""
    file = vars(module).get("__file__") if module else None
    return bool(file and is_local_path(Path(file)))


def collect_sources(
    module_names: Iterable[str], entry_files: Mapping[str, Path] | None = None
) -> tuple[dict[str, SourceFile], set[str]]:
    """Return the local modules that importing `module_names` may load, and the top-level names of the libraries.

    Imports are followed at any nesting level, and so are string literals that name a local module. `entry_files` maps
    the names of additional modules, which were not loaded from `sys.path`, to their files.
    """
    snapshot: dict[str, SourceFile] = {}
    libraries: set[str] = set()
    pending = list((entry_files or {}).items())

    def add_module(dotted_name: str, *, is_import: bool = True) -> None:
        top_level_name = dotted_name.partition(".")[0]
        if top_level_name in (*BUNDLED_PACKAGES, "__main__") or top_level_name in sys.stdlib_module_names:
            return
        locations = find_locations(top_level_name)
        pending.extend(_resolve_module(dotted_name, list(filter(is_local_path, locations))))
        if is_import and not any(map(is_local_path, locations)):
            libraries.add(top_level_name)

    for name in module_names:
        add_module(name)
    while pending:
        name, path = pending.pop()
        if name in snapshot or not path.is_file():
            continue
        snapshot[name] = SourceFile(path, path.read_bytes())
        package = name if path.stem == "__init__" else name.rpartition(".")[0]
        for imported_name in snapshot[name].summary.imports:
            with contextlib.suppress(ImportError):
                add_module(importlib.util.resolve_name(imported_name, package))
        for quoted_name in snapshot[name].summary.quoted_modules:
            add_module(quoted_name, is_import=False)
    return snapshot, libraries


def _resolve_module(dotted_name: str, locations: list[Path]) -> Iterator[tuple[str, Path]]:
    """Yield the name and candidate files of each module along `dotted_name`, whose top level is at `locations`."""
    name, *submodule_names = dotted_name.split(".")
    for location in locations:
        yield name, location / "__init__.py" if location.is_dir() else location
    for submodule_name in submodule_names:
        name = f"{name}.{submodule_name}"
        locations = [location / submodule_name for location in locations if location.is_dir()]
        for location in locations:
            yield name, location / "__init__.py"
            for suffix in (".py", *importlib.machinery.EXTENSION_SUFFIXES):
                yield name, location.parent / f"{submodule_name}{suffix}"


def get_or_record_loaded_source(module: ModuleType, current_source: bytes) -> bytes:
    """Return the source of `module` as it was loaded, which an edit of its file does not change.

    The first call for a module records `current_source` as that source.
    """
    return _LOADED_SOURCES.setdefault(module, current_source)


def unload_sibling_modules(file: Path) -> None:
    """Unload the modules in the directory of `file` that it may import, so that they are loaded again from source.

    Their cached bytecode is deleted, since it can miss an edit made within the same second.
    """
    unloaded_names = {"__entry__"}
    while True:
        importlib.invalidate_caches()
        snapshot, _ = collect_sources([], {"__entry__": file})
        # A loaded module with a sibling's name may be from another directory and have other imports, so repeat.
        sibling_names = {
            name
            for name in {module_name.partition(".")[0] for module_name in snapshot} - unloaded_names
            if file.with_name(name).is_dir() or file.with_name(f"{name}.py").is_file()
        }
        if not sibling_names:
            break
        unloaded_names |= sibling_names
        for loaded_name in [name for name in sys.modules if name.partition(".")[0] in sibling_names]:
            del sys.modules[loaded_name]
    for name, source_file in snapshot.items():
        if name not in sys.modules:
            tracing.forget_reads(str(source_file.path))
            with contextlib.suppress(OSError):
                Path(importlib.util.cache_from_source(str(source_file.path))).unlink()
