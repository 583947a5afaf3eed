"""The provenance of a result. It contains no host name, user name or path."""

import datetime
import functools
import platform
from collections.abc import Sequence
from importlib import metadata
from typing import Any

from uqbench.config import sources
from uqbench.config.registry import Plugin
from uqbench.config.run_config import ConfiguredComponent

_RECORDED_LIBRARIES = ("torch", "timm", "numpy", "scikit-learn", "netcal")


@functools.cache
def _get_library_versions() -> dict[str, str]:
    return {name: metadata.version(name) for name in _RECORDED_LIBRARIES}


def get_timestamp() -> str:
    """Return the current UTC time in ISO 8601 format, with milliseconds."""
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")


def collect_provenance(components: Sequence[ConfiguredComponent]) -> dict[str, Any]:
    """Return the time, and the versions of uqbench, the plugins of `components`, the libraries and the platform."""
    core_digest = sources.hash_snapshot(sources.read_bundled_package("uqbench"))
    return {
        "created": get_timestamp(),
        "uqbench": {"version": metadata.version("uqbench"), "code": core_digest},
        "plugins": {component.plugin.name: _collect_plugin_provenance(component.plugin) for component in components},
        "libraries": _get_library_versions(),
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
    }


def _collect_plugin_provenance(plugin: Plugin) -> dict[str, str]:
    code_digest = plugin.fingerprint.digest or sources.hash_snapshot(plugin.source)
    return {"package": plugin.package, "version": plugin.version, "code": code_digest}
