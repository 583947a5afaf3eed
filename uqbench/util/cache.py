"""The cache: directories named by a digest of all inputs that determine their content."""

import contextlib
import contextvars
import errno
import os
import re
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import platformdirs

from uqbench.util import files, progress
from uqbench.util.errors import unknown

if TYPE_CHECKING:
    import filelock

RECOMPUTABLE_STAGES = ("data", "networks", "features", "predictions")
"""The stages whose entries uqbench can recompute. Downloads are excluded."""
STAGES = (*RECOMPUTABLE_STAGES, "downloads")
Stamp = str | Callable[[Path], str] | None
"""A version of an entry's inputs, or a function that computes it from the entry's directory."""
MANIFEST_NAME = "entry.json"
LEASE_SECONDS = 60.0
"""The duration of the lease that replaces a lock on a file system without flock. All processes must agree on it."""
_NO_FLOCK_ERRORS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_DIRECTORY_OVERRIDE: contextvars.ContextVar[Path | None] = contextvars.ContextVar("cache", default=None)
_ENTRY_NAME_PATTERN = re.compile(r"\.{0,2}[0-9a-f]{20}(\.resume)?(\.[0-9a-f]{8}\.part)?")


def get_cache_directory() -> Path:
    """Return the cache directory: a temporary override, else UQBENCH_CACHE, else the platform's default."""
    directory = _DIRECTORY_OVERRIDE.get() or os.environ.get("UQBENCH_CACHE")
    return Path(directory).expanduser().resolve() if directory else platformdirs.user_cache_path("uqbench")


@contextlib.contextmanager
def use_cache_directory(directory: Path) -> Iterator[None]:
    """Use `directory` as the cache within the block."""
    token = _DIRECTORY_OVERRIDE.set(directory)
    try:
        yield
    finally:
        _DIRECTORY_OVERRIDE.reset(token)


def _acquire_lock(name: str, timeout: float) -> "filelock.AcquireReturnProxy":
    """Return the held lock `name` as a context manager. Raise TimeoutError after `timeout` seconds, or never if -1.

    A lock ends with its holder. The kernel releases a flock. On a file system without flock it is a lease, which
    expires unless its holder renews it; filelock's default there is a marker that no other host ever removes.
    """
    import filelock

    directory = get_cache_directory() / "locks"
    directory.mkdir(parents=True, exist_ok=True)
    try:
        return filelock.FileLock(directory / f"{name}.lock", fallback_to_soft=False).acquire(timeout)
    except OSError as error:
        if error.errno not in _NO_FLOCK_ERRORS:
            raise
    return filelock.SoftFileLease(directory / f"{name}.lease", lease_duration=LEASE_SECONDS).acquire(timeout)


@contextlib.contextmanager
def hold_lock(name: str) -> Iterator[None]:
    """Hold the inter-process lock `name` of this cache within the block. Acquiring it has no timeout."""
    try:
        lock = _acquire_lock(name, timeout=2)
    except TimeoutError:
        if not progress.is_worker_process():
            progress.say("Waiting for another uqbench process that is doing the same work.")
        lock = _acquire_lock(name, timeout=-1)
    with lock:
        yield


@contextlib.contextmanager
def get_or_create_entry(stage: str, key: str, build: Callable[[Path], None], *, stamp: Stamp = "") -> Iterator[Path]:
    """Yield the entry's directory. `build(directory)` fills it if it is missing, corrupt or has a different `stamp`.

    Only one process builds the entry, and none clears it during the block, so read or link its files within the block.
    `stamp=None` accepts any stored stamp.
    """
    directory = get_cache_directory() / stage / key
    with hold_lock(f"{stage}-{key}"):
        if not _is_entry_valid(directory, stamp):
            with files.staged(directory, alone=True) as temporary_directory:
                temporary_directory.mkdir()
                build(temporary_directory)
                manifest = {"stamp": _read_stamp(stamp, temporary_directory), "files": _stat_files(temporary_directory)}
                files.write_json(temporary_directory / MANIFEST_NAME, manifest)
        yield directory


def get_or_compute_json[T](key: object, compute: Callable[[], T]) -> T:
    """Return the small JSON value that is stored under `key`, or else store and return `compute()`."""
    path = get_cache_directory() / "values" / f"{files.digest(key)}.json"
    with contextlib.suppress(OSError, ValueError):
        return files.read_json(path)
    value = compute()
    files.write_json(path, value)
    return value


def _read_stamp(stamp: Stamp, directory: Path) -> str | None:
    return stamp(directory) if callable(stamp) else stamp


def _stat_files(directory: Path) -> dict[str, list[int]]:
    """Return each file's size and modification time, by relative path, to detect later writes."""
    stats = {path.relative_to(directory).as_posix(): path.stat() for path in files.iter_files(directory)}
    return {name: [stat.st_size, int(stat.st_mtime)] for name, stat in stats.items() if name != MANIFEST_NAME}


def _is_entry_valid(directory: Path, stamp: Stamp) -> bool:
    """Return whether the files in `directory` match its manifest, and its stored stamp matches `stamp`."""
    try:
        manifest = files.read_json(directory / MANIFEST_NAME)
        return bool(
            manifest["files"] == _stat_files(directory) and _read_stamp(stamp, directory) in (None, manifest["stamp"])
        )
    except (OSError, ValueError, KeyError, TypeError):
        return False


@contextlib.contextmanager
def create_scratch_directory() -> Iterator[Path]:
    """Yield a new directory in the cache, and remove it afterwards. If the process is killed, a later call does."""
    remove_abandoned_files("scratch")
    key = uuid.uuid4().hex[:20]
    directory = get_cache_directory() / "scratch" / f".{key}"
    with hold_lock(f"scratch-{key}"):
        try:
            directory.mkdir(parents=True)
            yield directory
        finally:
            files.remove_path(directory)
    (get_cache_directory() / "locks" / f"scratch-{key}.lock").unlink(missing_ok=True)


def remove_abandoned_files(*stages: str) -> None:
    """Remove the unfinished entries of `stages` that no process is writing. Training checkpoints are kept."""
    for stage in stages:
        for path in (get_cache_directory() / stage).glob(".*"):
            if _ENTRY_NAME_PATTERN.fullmatch(path.name) and not path.name.endswith(".resume"):
                _remove_unless_locked(stage, path)


def _remove_unless_locked(stage: str, path: Path) -> bool:
    """Remove the entry at `path` unless another process holds its lock, and return whether it was removed."""
    key = path.name.lstrip(".").partition(".")[0]
    with contextlib.suppress(TimeoutError), _acquire_lock(f"{stage}-{key}", timeout=0):
        files.remove_path(path)
        return True
    return False


def _list_entries(stage: str) -> list[Path]:
    """List the entries of `stage`. Other files are skipped, since the cache directory may contain the user's."""
    return [
        path for path in sorted((get_cache_directory() / stage).glob("*")) if _ENTRY_NAME_PATTERN.fullmatch(path.name)
    ]


def cache_info() -> dict[str, Any]:
    """Return the cache's "path", and under "kinds" the number of "entries" and "bytes" of each kind of entry."""
    counted_inodes: set[int] = set()
    usage_by_stage = {}
    for stage in STAGES:
        entries = _list_entries(stage)
        stats = [path.stat() for directory in entries for path in files.iter_files(directory)]
        size_by_inode = {stat.st_ino: stat.st_size for stat in stats if stat.st_ino not in counted_inodes}
        usage_by_stage[stage] = {"entries": len(entries), "bytes": sum(size_by_inode.values())}
        counted_inodes.update(size_by_inode)
    return {"path": str(get_cache_directory()), "kinds": usage_by_stage}


def cache_clear(*kinds: str) -> dict[str, int]:
    """Remove cache entries, and return the number removed of each kind. Run directories and entries in use are kept.

    kinds: any of "data", "networks", "features", "predictions" and "downloads". The default is all but "downloads".
    """
    if unknown_stages := [stage for stage in kinds if stage not in STAGES]:
        raise unknown("kind of cache entry", unknown_stages[0], STAGES)
    remove_abandoned_files("scratch")
    removed_counts = {}
    for stage in kinds or RECOMPUTABLE_STAGES:
        removed_counts[stage] = sum(_remove_unless_locked(stage, path) for path in _list_entries(stage))
    return removed_counts
