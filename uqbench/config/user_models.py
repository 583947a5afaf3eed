"""Declare a user's model: a torch module in memory, or `FILE.py:factory`."""

import functools
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from uqbench.config import registry, sources, specs
from uqbench.config.options import option
from uqbench.config.plugin_options import TrainedOptions
from uqbench.util import cache, files, tracing
from uqbench.util.errors import UqbenchError, unknown

_FILE_FACTORY_PATTERN = re.compile(r"(?P<file>.+\.py):(?P<factory>\w+)")


@dataclass(frozen=True)
class UserModelOptions(TrainedOptions):
    origin: str = option("", "Digest of the model's code and, for a module in memory, its attributes and weights.")


@dataclass(eq=False)
class _NetworkFactory:
    """The factory of a user model's `ModelSpec`. Each call of `build_module()` returns a new torch module."""

    build_module: Callable[[], Any]

    def __call__(self, options: UserModelOptions, task: Any) -> Any:
        return specs.resolve_factory("uqbench.nn.module_adapter:adopt")(self.build_module(), options, task)

    @functools.cached_property
    def _module_settings(self) -> dict[str, object]:
        return dict(specs.resolve_factory("uqbench.nn.module_adapter:get_input_settings")(self.build_module()))

    def configure(self, options: UserModelOptions) -> dict[str, object]:
        """Return the input settings that the module declares, if it is scored as a trained model."""
        return self._module_settings if options.classes else {}


def make_model_spec(name: str, origin: str, build_module: Callable[[], Any]) -> specs.ModelSpec:
    """Return the spec of the model whose torch modules `build_module()` returns. `origin` is a digest of its code."""
    factory = _NetworkFactory(build_module)
    takes_volumes = specs.resolve_factory("uqbench.nn.module_adapter:takes_volumes")(build_module())
    return specs.ModelSpec(
        name,
        "",
        factory,
        UserModelOptions,
        recipes={"default": {"model.origin": origin}},
        external=True,
        configure=factory.configure,
        geometries=("volume",) if takes_volumes else ("image",),
        targets=specs.TARGETS,
    )


def make_model_path_absolute(model: str) -> str:
    """Make the path in `FILE.py:factory` absolute, so that any process can load it. Return other names unchanged."""
    match = _FILE_FACTORY_PATTERN.fullmatch(model)
    if not match:
        return model
    return f"{Path(match['file']).expanduser().resolve()}:{match['factory']}"


def register_model(model: str) -> str:
    """Register `model` if it is a new or edited `FILE.py:factory`, and return its name in the registry and results."""
    match = _FILE_FACTORY_PATTERN.fullmatch(model)
    if not match:
        if model.endswith(".py"):
            raise UqbenchError(f"Name the function or class that builds the model, as in {model}:build.")
        return model
    path = Path(match["file"]).expanduser().resolve()
    installed_registry = registry.get_registry()
    if not path.is_file():
        raise UqbenchError(f"The model file {path} does not exist.")

    name = re.sub(r"[+,=\\ ]", "_", f"{path.name}:{match['factory']}")
    entry = installed_registry.entries["models"].get(name)
    if entry and not _is_outdated(entry.plugin, path):
        plugin = entry.plugin
    else:
        source_module = _load_module(path)
        plugin = registry.Plugin(name, path.name, "unpackaged")
        plugin.set_module(source_module)
        spec = make_model_spec(name, _hash_origin(plugin.source), _wrap_factory(source_module, path, match["factory"]))
        if entry:
            installed_registry.remove_plugin(entry.plugin)
        installed_registry.plugins.append(plugin)
        installed_registry.register_spec("models", spec, plugin)

    pointer_path = _get_pointer_path(name, _hash_origin(plugin.source))
    if not _read_model_path(pointer_path):
        files.write_text(pointer_path, str(path))
    return name


def _hash_origin(snapshot: sources.Snapshot) -> str:
    return files.digest(sorted(source_file.summary.digest for source_file in snapshot.values()))[:8]


def _is_outdated(plugin: registry.Plugin, path: Path) -> bool:
    """Return whether `plugin` was loaded from a file other than `path`, or any of its dependencies has changed."""
    if not plugin.module or plugin.module.__file__ != str(path):
        return True
    reads = {}
    for source_file in plugin.source.values():
        reads[tracing.Dependency("file", str(source_file.path))] = source_file.summary.digest
        reads |= tracing.state.import_reads.get(str(source_file.path), {})
    return any(itertools.starmap(tracing.has_changed, reads.items()))


def _get_pointer_path(name: str, origin: str) -> Path:
    """Return the file in the cache that stores the path of the model `name` with the code digest `origin`."""
    return cache.get_cache_directory() / "roots" / "models" / f"{files.digest(name, origin)}.txt"


def _read_model_path(pointer_path: Path) -> Path | None:
    """Return the path stored in `pointer_path`, or None if either file is missing."""
    if not pointer_path.exists():
        return None
    path = Path(pointer_path.read_text(encoding="utf-8"))
    return path if path.is_file() else None


def register_stored_model(name: str, origin: str) -> None:
    """Register a stored run's `FILE.py:factory` model, if this user has loaded that file before.

    The path comes from the user's cache, because a run directory is never trusted to name code to execute.
    """
    match = _FILE_FACTORY_PATTERN.fullmatch(name)
    if not match:
        return
    entry = registry.get_registry().entries["models"].get(name)
    path = _read_model_path(_get_pointer_path(name, origin))
    if path and not (entry and _hash_origin(entry.plugin.source) == origin):
        register_model(f"{path}:{match['factory']}")
    elif not entry:
        raise UqbenchError(f"This run's model is defined in a user file that is not loaded. Pass --plugin PATH/{name}.")


def add_plugin(file: str | Path) -> None:
    """Load one Python file as a plugin, without packaging it.

    Loading it again picks up edits to the file and to the modules in its directory.

    file: the path of a file that implements hooks, or `FILE.py:factory` to load a model.
    """
    if _FILE_FACTORY_PATTERN.fullmatch(str(file)):
        register_model(str(file))
    else:
        registry.add_plugin(file)


def _load_module(path: Path) -> ModuleType:
    try:
        return registry.load_file(path)
    except (Exception, SystemExit) as error:
        raise UqbenchError(f"{path} did not load: {type(error).__name__}: {error}") from error


def _wrap_factory(source_module: ModuleType, path: Path, factory_name: str) -> Callable[[], Any]:
    """Return a function that calls `factory_name` of `source_module`, and checks that it returns a torch module."""
    members = vars(source_module)
    if not callable(members.get(factory_name)):
        valid_names = [name for name, member in members.items() if callable(member)]
        raise unknown(f"function or class in {path}:", factory_name, valid_names)

    def build_module() -> Any:
        try:
            module = members[factory_name]()
        except Exception as error:
            raise UqbenchError(f"{factory_name}() of {path} failed: {type(error).__name__}: {error}") from error
        if not hasattr(module, "state_dict"):
            raise UqbenchError(f"{factory_name}() of {path} must return a torch module, not a {type(module).__name__}.")
        return module

    return build_module
