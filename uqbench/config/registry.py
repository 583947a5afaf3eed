"""Discover plugins, and register their declarations."""

import functools
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

import pluggy

from uqbench.config import hookspecs, options, sources, specs
from uqbench.config.fingerprint import ObjectFingerprint
from uqbench.util import progress, tracing
from uqbench.util.errors import UqbenchError, unknown

SPEC_CLASSES: dict[str, type[specs.Spec]] = {
    "datasets": specs.DatasetSpec,
    "models": specs.ModelSpec,
    "methods": specs.MethodSpec,
    "metrics": specs.MetricSpec,
    "transforms": specs.TransformSpec,
    "shifts": specs.ShiftSpec,
    "listeners": specs.ListenerSpec,
}
"""The class of the declarations of each plugin type. The hook of a type is named `uqbench_<type>`."""
_RESERVED_NAMES = ("data", "model", "uq", "train", "split")
"""Sections of `--set`, which no declaration may use as its name."""


@dataclass(eq=False)
class Plugin:
    """A source of declarations: an entry point, a file, or an object in memory.

    fingerprint: for an object in memory, its digest. Such a plugin has no `module` or `source`.
    file: the path of a plugin that was loaded with `add_plugin`.
    errors: the messages of the failures while loading.
    source: the code of `module` and its local imports, as it was when loaded.
    """

    name: str
    package: str
    version: str
    fingerprint: ObjectFingerprint = field(default_factory=ObjectFingerprint)
    file: Path | None = None
    errors: list[str] = field(default_factory=list)
    module: ModuleType | None = None
    source: sources.Snapshot = field(default_factory=dict, repr=False)

    @property
    def is_bundled(self) -> bool:
        return self.package == "uqbench"

    def set_module(self, module: ModuleType) -> None:
        """Record `module`, which has just been loaded, and its source."""
        self.module = module
        if self.is_bundled:
            self.source = sources.read_bundled_package(module.__name__.partition(".")[0])
        elif module.__file__:
            self.source, _ = sources.collect_sources([], {module.__name__: Path(module.__file__)})
            for name, source_file in self.source.items():
                loaded_module = sys.modules.get(name)
                if loaded_module:
                    sources.get_or_record_loaded_source(loaded_module, source_file.content)


@dataclass(frozen=True)
class Entry:
    """A registered declaration. `replaced` is the replaceable entry that had the same name, if any."""

    spec: Any
    plugin: Plugin
    replaced: "Entry | None" = None


class Registry:
    """The loaded `plugins`, and their `entries` by plugin type and name."""

    def __init__(self) -> None:
        self.plugins: list[Plugin] = []
        self.entries: dict[str, dict[str, Entry]] = {plugin_type: {} for plugin_type in SPEC_CLASSES}

    def load_plugin(self, plugin: Plugin, load_module: Callable[[], ModuleType]) -> None:
        """Import a plugin with `load_module` and register its declarations. Append failures to `plugin.errors`."""
        self.plugins.append(plugin)
        try:
            module = load_module()
            plugin.set_module(module)
            plugin.errors += _list_hook_errors(module)
            # A separate manager for each plugin attributes every declaration and failure to its plugin.
            manager = pluggy.PluginManager("uqbench")
            manager.add_hookspecs(hookspecs)
            manager.register(module, plugin.name)
            for plugin_type in SPEC_CLASSES:
                for hook_result in getattr(manager.hook, f"uqbench_{plugin_type}")():
                    declarations = hook_result if isinstance(hook_result, Iterable) else [hook_result]
                    for spec in declarations:
                        self.register_spec(plugin_type, spec, plugin)
        except (Exception, SystemExit) as error:
            plugin.errors.append(f"{type(error).__name__}: {error}")

    def register_spec(self, plugin_type: str, spec: Any, plugin: Plugin) -> None:
        """Register `spec` under `plugin_type`, such as "models". If it is invalid, append to `plugin.errors`."""
        spec_class = SPEC_CLASSES[plugin_type]
        if not isinstance(spec, spec_class):
            plugin.errors.append(f"uqbench_{plugin_type} must return {spec_class.__name__} objects, not {spec!r}")
            return
        existing_entry = self.entries[plugin_type].get(spec.name)
        if existing_entry and not existing_entry.spec.replaceable:
            plugin.errors.append(f"the name {spec.name!r} is taken by the plugin {existing_entry.plugin.name!r}")
            return
        if spec.name in _RESERVED_NAMES or not spec.name or set(spec.name) & set("+,=/\\ "):
            plugin.errors.append(
                f"the name {spec.name!r} is invalid: for --set and --uq to parse it, it must not be empty, be one of "
                f"{', '.join(_RESERVED_NAMES)}, or contain a space or any of + , = / \\"
            )
            return
        try:
            options.validate_options_class(spec.options)
        except ValueError as error:
            plugin.errors.append(f"{spec.name!r} is not registered: {error}")
            return
        self.entries[plugin_type][spec.name] = Entry(spec, plugin, existing_entry)
        if existing_entry:
            progress.say(f"{spec.name} is taken from {plugin.package} instead of {existing_entry.plugin.package}.")

    def remove_plugin(self, plugin: Plugin) -> None:
        """Remove `plugin` and its entries, and restore the entries that they replaced."""
        self.plugins = [other for other in self.plugins if other is not plugin]
        for plugin_type, entries in self.entries.items():
            restored = {name: entry.replaced if entry.plugin is plugin else entry for name, entry in entries.items()}
            self.entries[plugin_type] = {name: entry for name, entry in restored.items() if entry}

    def get_entry(self, plugin_type: str, name: str) -> Entry:
        """Return the entry `name`, or raise UqbenchError. A name such as `timm:resnet18` also matches `timm:NAME`."""
        entries = self.entries[plugin_type]
        if name in entries:
            return entries[name]
        family, separator, _ = name.partition(":")
        if separator and f"{family}:NAME" in entries:
            return entries[f"{family}:NAME"]
        error = unknown(plugin_type.removesuffix("s"), name, entries)
        failed_names = [plugin.name for plugin in self.plugins if plugin.errors]
        if failed_names:
            raise UqbenchError(f"{error} It may belong to a plugin that failed to load: {', '.join(failed_names)}.")
        raise error


@functools.cache
def get_registry() -> Registry:
    """Return the process's registry, loading the `uqbench` entry-point group on the first call.

    Bundled plugins are loaded first, so they win name conflicts.
    """
    registry = Registry()
    discovered = [
        (Plugin(entry_point.name, entry_point.dist.name, entry_point.dist.version), entry_point)
        for entry_point in metadata.entry_points(group="uqbench")
        if entry_point.dist
    ]
    for plugin, entry_point in sorted(discovered, key=lambda pair: (not pair[0].is_bundled, pair[0].name)):
        load_module = entry_point.load if plugin.is_bundled else functools.partial(_load_traced, entry_point)
        registry.load_plugin(plugin, load_module)
        for message in plugin.errors:
            progress.warn(f"Plugin {plugin.name!r} ({plugin.package}) did not load fully: {message}")
    return registry


def _load_traced(entry_point: metadata.EntryPoint) -> Any:
    """Load an installed plugin as user code, since it may read files and variables as a plugin file does."""
    tracing.start_tracing()
    for location in sources.find_locations(entry_point.module.partition(".")[0]):
        tracing.add_plugin_path(location)
    return entry_point.load()


def add_plugin(file: str | Path) -> None:
    """Load one Python file as a plugin, replacing any plugin that was loaded from the same file."""
    path = Path(file).expanduser().resolve()
    registry = get_registry()
    for previous_plugin in [plugin for plugin in registry.plugins if plugin.file == path]:
        registry.remove_plugin(previous_plugin)
    plugin = Plugin(path.stem, path.name, "unpackaged", file=path)
    registry.load_plugin(plugin, functools.partial(load_file, path))
    if plugin.errors:
        registry.remove_plugin(plugin)
        raise UqbenchError(f"The plugin {path} did not load: {'; '.join(plugin.errors)}")


def load_file(path: Path) -> ModuleType:
    """Execute the Python file `path` as a new module, with its directory on `sys.path`."""
    module = ModuleType(f"uqbench_file_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    _add_to_import_path(path)
    tracing.start_tracing()
    sources.unload_sibling_modules(path)
    # Compile from source each time: cached bytecode can miss an edit made within the same second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _add_to_import_path(plugin_file: Path) -> None:
    """Insert the directory of `plugin_file` in `sys.path`, after the libraries and before other plugins' directories.

    The other plugins' helper modules may have the same names as this plugin's.
    """
    other_directories = {
        str(plugin.file.parent) for plugin in get_registry().plugins if plugin.file and plugin.file != plugin_file
    }
    indices = [index for index, directory in enumerate(sys.path) if directory in other_directories]
    insertion_index = min(indices, default=len(sys.path))
    if str(plugin_file.parent) not in sys.path[: insertion_index + 1]:
        sys.path.insert(insertion_index, str(plugin_file.parent))


def _list_hook_errors(module: ModuleType) -> list[str]:
    """Return a message for each misspelt or undecorated hook of `module`, or for the absence of any hook."""
    hook_names = [f"uqbench_{plugin_type}" for plugin_type in SPEC_CLASSES]
    functions = {name: member for name, member in vars(module).items() if callable(member)}
    decorated_names = [
        name for name, function in functions.items() if isinstance(getattr(function, "uqbench_impl", None), dict)
    ]
    errors = [str(unknown("hook", name, hook_names)) for name in decorated_names if name not in hook_names]
    errors += [
        f"{name} lacks @uqbench.hookimpl" for name in hook_names if name in functions and name not in decorated_names
    ]
    if not errors and not decorated_names:
        errors.append("it implements no hook, such as uqbench_methods")
    return errors
