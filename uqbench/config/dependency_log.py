"""Logs, stored in the cache, of the dependencies that a plugin has read while running.

Those reads are known only after a cache key is computed. So a key refers to a log in which every dependency is
unchanged, and later reads are appended to that log. When a dependency changes, a new log starts, with a new key.
"""

import contextlib
import json
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from uqbench.util import cache, files, tracing
from uqbench.util.tracing import Dependency

LoggedRead = tuple[Any, ...]
"""A dependency's kind and name, and its digest when it was read."""


def list_changes(reads: Iterable[LoggedRead]) -> list[tuple[str, str, str]]:
    """Return the kind, name and current digest of each dependency that has changed since it was read."""
    changed = {
        Dependency(kind, name) for kind, name, digest in reads if tracing.has_changed(Dependency(kind, name), digest)
    }
    return sorted((*dependency, tracing.compute_digest(dependency)) for dependency in changed)


class DependencyLog:
    """The first log of the code with digest `code_key` in which no dependency has changed.

    `generation` is a digest of the changes that invalidated the preceding logs, and is empty for the initial log.
    """

    def __init__(self, code_key: str) -> None:
        self._code_key = code_key
        self._cache_directory = cache.get_cache_directory()
        self._file_name = f"{uuid.uuid4().hex}.jsonl"
        self.generation = ""
        reads = self.read()
        while changes := list_changes(reads):
            self.generation = files.digest(self.generation, [digest for _, _, digest in changes])
            reads = self.read()
        self._logged_reads = set(reads)

    @property
    def key(self) -> str:
        return files.digest(self._code_key, self.generation)

    @property
    def _directory(self) -> Path:
        return self._cache_directory / "dependencies" / self.key

    def read(self) -> list[LoggedRead]:
        """Return the reads that any process has logged."""
        reads = set()
        for path in self._directory.glob("*.jsonl"):
            for line in path.read_bytes().splitlines():
                # A truncated line is harmless: its writer was killed before it could store a result.
                with contextlib.suppress(ValueError):
                    reads.add(tuple(json.loads(line)))
        return sorted(reads)

    def append(self, dependency: Dependency, digest: str) -> None:
        """Log that `dependency` had `digest` when it was read, unless that is already logged."""
        read = (*dependency, digest)
        if read not in self._logged_reads:
            self._directory.mkdir(parents=True, exist_ok=True)
            with (self._directory / self._file_name).open("ab") as file:
                file.write(b"\n" + json.dumps(read).encode())
            self._logged_reads.add(read)
