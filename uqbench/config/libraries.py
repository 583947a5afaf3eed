"""The versions of the installed distributions that code imports, and of their transitive requirements."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterable
from importlib import metadata

from uqbench.config import sources
from uqbench.util import cache, files

_INFRASTRUCTURE_DISTRIBUTIONS = {
    "click", "filelock", "huggingface_hub", "jinja2", "joblib", "matplotlib", "pip", "platformdirs", "pluggy", "psutil",
    "requests", "rich", "setuptools", "submitit", "tqdm", "wandb",
}  # fmt: skip
"""Distributions that change no result, by normalised name. Neither they nor their requirements are in a key."""
_OPTIONAL_REQUIREMENTS = ("itk-ants",)
"""The extras of uqbench that can change a result."""


@functools.cache
def get_core_versions() -> dict[str, str]:
    """Return the version of each distribution that uqbench and its bundled plugins require."""

    def read_versions() -> dict[str, str]:
        return _read_versions([*_list_requirements(metadata.distribution("uqbench")), *_OPTIONAL_REQUIREMENTS])

    return cache.get_or_compute_json(["core versions", _hash_installations()], read_versions)


def get_import_versions(import_names: Iterable[str]) -> dict[str, str]:
    """Return the version of each distribution behind the top-level `import_names`.

    A module that no distribution lists is represented by the sizes and times of its files.
    """
    versions: dict[str, str] = {}
    installations_digest = _hash_installations()
    for name in sorted(import_names):
        locations = sources.find_locations(name)
        if not locations:
            continue
        distribution_versions = _get_import_versions(name, installations_digest)
        if distribution_versions is None:
            paths = [path for location in locations for path in files.iter_files(location) if path.suffix != ".pyc"]
            distribution_versions = {name: files.hash_file_stats(paths)[:8]}
        versions |= distribution_versions
    return versions


def _hash_installations() -> str:
    """Return a digest that changes whenever a distribution is installed or removed."""
    installations = []
    for directory in sys.path:
        with contextlib.suppress(OSError), os.scandir(directory or ".") as entries:
            installations += [
                (entry.path, entry.stat().st_mtime_ns)
                for entry in entries
                if entry.name.endswith((".dist-info", ".egg-info"))
            ]
    return files.digest(sorted(installations))


@functools.lru_cache(maxsize=256)
def _get_import_versions(import_name: str, installations_digest: str) -> dict[str, str] | None:
    def read_versions() -> dict[str, str] | None:
        if any(metadata.distributions(name=import_name)):  # The usual case, which avoids a scan of all distributions.
            return _read_versions([import_name])
        distribution_names = _map_imports_to_distributions(installations_digest).get(import_name)
        return _read_versions(distribution_names) if distribution_names else None

    return cache.get_or_compute_json(["versions", import_name, installations_digest], read_versions)


@functools.lru_cache(maxsize=1)
def _map_imports_to_distributions(installations_digest: str) -> dict[str, list[str]]:
    """Return the distributions that provide each top-level module. `installations_digest` only keys the memoisation."""
    return dict(metadata.packages_distributions())


def _read_versions(distribution_names: Iterable[str]) -> dict[str, str]:
    """Return the versions of `distribution_names` and of their transitive requirements, by normalised name."""
    pending = list(distribution_names)
    versions: dict[str, str] = {}
    while pending:
        name = re.sub(r"[-_.]+", "_", pending.pop()).lower()
        if name in versions or name in _INFRASTRUCTURE_DISTRIBUTIONS or name == "uqbench":
            continue
        with contextlib.suppress(metadata.PackageNotFoundError):
            distribution = metadata.distribution(name)
            versions[name] = distribution.version
            # The version of an installation from a path or git URL does not identify its code.
            if distribution.read_text("direct_url.json"):
                versions[name] += f"+{files.digest(distribution.read_text('RECORD'))[:8]}"
            pending += _list_requirements(distribution)
    return dict(sorted(versions.items()))


def _list_requirements(distribution: metadata.Distribution) -> list[str]:
    """Return the names of the distributions that `distribution` requires, excluding its extras."""
    requirements = [text for text in distribution.requires or [] if not re.search(r";.*\bextra\b", text)]
    return [re.split(r"[^\w.-]", text, maxsplit=1)[0] for text in requirements]
