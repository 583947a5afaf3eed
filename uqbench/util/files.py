"""Digests, directory traversal and atomic writes."""

import contextlib
import errno
import glob
import hashlib
import json
import math
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

_OUTPUT_DIRECTORY_NAMES = ("runs", "leaderboards", "wandb")
_GITIGNORE_CONTENT = "# uqbench keeps case ids and per-case predictions here.\n*\n"
_MARKER_NAME = ".uqbench"
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xlsm", ".xls", ".ods", ".csv.gz")
_MAX_HASHED_BYTES = 256 << 20
_MIN_CACHED_DIGEST_BYTES = 1 << 20
_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def digest(*parts: object) -> str:
    """Return a stable hash of 20 hexadecimal digits.

    parts: the values to hash, which must be JSON-serializable.
    """
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def derive_seed(*parts: object) -> int:
    """Return a 60-bit seed that depends only on the JSON-serializable `parts`."""
    return int(digest(*parts)[:15], 16)


_DIGEST_CACHE: dict[tuple[int, ...], str] = {}


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file at `path`.

    The digest of a large file is cached until its timestamps change. A file under 1 MiB is always read, since it could
    be rewritten within one clock tick.
    """
    stat = path.stat()
    key = (stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    if key not in _DIGEST_CACHE or stat.st_size < _MIN_CACHED_DIGEST_BYTES or not stat.st_ino:
        with path.open("rb") as file:
            _DIGEST_CACHE[key] = hashlib.file_digest(file, "sha256").hexdigest()
    return _DIGEST_CACHE[key]


def hash_file_stats(paths: Iterable[str | Path]) -> str:
    """Return a digest that changes whenever one of `paths` does.

    A table is hashed by content, and any other file by size, mtime and ctime. Extracting an archive or `cp -p` can
    restore an old mtime, but not an old ctime.
    """
    hasher = hashlib.sha256()
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            stat = os.stat(path)
            version = f"{stat.st_mtime_ns}:{stat.st_ctime_ns}"
            if str(path).lower().endswith(_TABLE_SUFFIXES) and stat.st_size <= _MAX_HASHED_BYTES:
                version = hash_file(Path(path))
            hasher.update(os.fsencode(f"{path}:{stat.st_size}:{version}\n"))
    return hasher.hexdigest()


def iter_files(root: Path) -> Iterator[Path]:
    """Yield the files of `iter_file_names` as `Path` objects."""
    return map(Path, iter_file_names(root))


def iter_file_names(root: Path) -> Iterator[str]:
    """Yield the path of each file under `root` in a fixed order, following symbolic links.

    Hidden files, `__MACOSX` directories and uqbench's output directories are skipped.
    """
    if root.is_file():
        yield str(root)
        return
    visited_ids = set()
    for directory, subdirectories, file_names in os.walk(root, onerror=_raise_unless_missing, followlinks=True):
        stat = os.stat(directory)
        directory_id = (stat.st_dev, stat.st_ino)
        if directory_id in visited_ids and stat.st_ino:
            subdirectories.clear()
            continue
        visited_ids.add(directory_id)
        skipped_names = ["__MACOSX"]
        if "runs" in subdirectories and _is_output_directory(Path(directory)):
            skipped_names += _OUTPUT_DIRECTORY_NAMES
        subdirectories[:] = sorted(
            name for name in subdirectories if not name.startswith(".") and name not in skipped_names
        )
        yield from (directory + os.sep + name for name in sorted(file_names) if not name.startswith("."))


def mark_output_directory(output_directory: Path) -> None:
    """Mark `output_directory/runs` as uqbench's output, so that git and dataset scans skip it."""
    ensure_gitignore(output_directory / "runs")
    if not _is_output_directory(output_directory):  # The existing .gitignore is the user's.
        write_text(output_directory / "runs" / _MARKER_NAME, _GITIGNORE_CONTENT)


def ensure_gitignore(directory: Path) -> None:
    """Make git ignore the contents of `directory`, unless it already has a .gitignore."""
    if not (directory / ".gitignore").exists():
        write_text(directory / ".gitignore", _GITIGNORE_CONTENT)


def _is_output_directory(directory: Path) -> bool:
    marker_paths = (directory / "runs" / name for name in (".gitignore", _MARKER_NAME))
    return any(path.is_file() and path.read_bytes() == _GITIGNORE_CONTENT.encode() for path in marker_paths)


def _raise_unless_missing(error: OSError) -> None:
    """Raise `error`, so that an unreadable directory is not mistaken for an empty one."""
    if not isinstance(error, FileNotFoundError):
        raise error


@contextlib.contextmanager
def staged(target: Path, *, alone: bool = False) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, which atomically replaces `target` if the block succeeds.

    target: the final path. Its parent directories are created.
    alone: whether no other process can be writing `target`. If so, temporary files of killed processes are removed.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    if alone:
        for abandoned_path in target.parent.glob(f".{glob.escape(target.name)}.*.part"):
            remove_path(abandoned_path)
    temporary_path = make_temporary_path(target)
    try:
        with add_path_to_write_errors(temporary_path, target):
            yield temporary_path
        if target.is_dir():
            _replace_directory(temporary_path, target)
        else:
            temporary_path.replace(target)
    finally:
        remove_path(temporary_path)


@contextlib.contextmanager
def add_path_to_write_errors(temporary_path: Path, target: Path) -> Iterator[None]:
    """Make a failed write under `temporary_path` name `target`. By itself, such an error names no file."""
    try:
        yield
    except OSError as error:
        if error.errno in _WRITE_ERRORS and str(error.filename or temporary_path).startswith(str(temporary_path)):
            error.filename = str(target)
        raise


def make_temporary_path(target: Path) -> Path:
    """Return an unused hidden path beside `target`."""
    return target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.part")


def _replace_directory(source: Path, target: Path) -> None:
    """Replace `target` with `source`. A rename cannot overwrite a directory, so `target` is renamed first."""
    backup_path = make_temporary_path(target)
    try:
        target.replace(backup_path)
        source.replace(target)
    finally:
        if target.exists():
            remove_path(backup_path)
        else:
            backup_path.replace(target)


def remove_path(path: Path) -> None:
    """Remove the file, link or directory tree at `path`, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with staged(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, value: object) -> None:
    """Write `value` to `path` atomically. NaN and infinity raise ValueError."""
    write_text(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def to_json_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` with NumPy types converted to Python's, and non-finite floats replaced by None."""
    json_values = {}
    for name, value in values.items():
        python_value = value.tolist() if hasattr(value, "tolist") else value
        is_non_finite = isinstance(python_value, float) and not math.isfinite(python_value)
        json_values[name] = None if is_non_finite else python_value
    return json_values


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def link_or_copy(source: Path, target: Path) -> None:
    """Hard-link the immutable file `source` at `target`, or copy it if linking fails."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def link_or_copy_tree(source: Path, target: Path) -> Path:
    """Link or copy each file under `source` that `target` lacks, and return `target`."""
    for path in source.rglob("*"):
        target_path = target / path.relative_to(source)
        if path.is_file() and not target_path.exists():
            link_or_copy(path, target_path)
    return target
