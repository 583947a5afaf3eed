"""`uqbench plugin new`: write a starter package."""

import re
from pathlib import Path

from uqbench import templates
from uqbench.config import registry
from uqbench.util import files
from uqbench.util.errors import UqbenchError, unknown

_COMPONENTS = ("dataset", "model", "method")


def new_plugin(name: str, *, only: str | None = None, into: str | Path = ".") -> Path:
    """Write an installable plugin package with a dataset, a model and a method, and return its directory.

    name: the name of the plugin and its declarations, in lower-case letters, digits and hyphens.
    only: "dataset", "model" or "method", to write only that component.
    into: the directory in which `uqbench-NAME` is created.
    """
    if not re.fullmatch(r"[a-z][a-z0-9]*(-[a-z0-9]+)*", name):
        raise UqbenchError(
            f"{name!r} is not a valid plugin name. Use lower-case letters, digits and hyphens, starting with a letter."
        )
    if only not in (None, *_COMPONENTS):
        raise unknown("component", str(only), _COMPONENTS)
    if name in _list_reserved_names():
        raise UqbenchError(f"The name {name!r} is taken. `uqbench list plugins` shows which plugin uses it.")
    output_directory = Path(into).resolve() / f"uqbench-{name}"
    if output_directory.exists():
        raise UqbenchError(f"{output_directory} exists already.")

    package = f"uqbench_{name.replace('-', '_')}"
    components = [only] if only else list(_COMPONENTS)
    relative_paths = ["pyproject.toml", "README.md", "tests/test_plugin.py", f"{package}/__init__.py"]
    relative_paths += [f"{package}/{component}.py" for component in components]
    with files.staged(output_directory) as temporary_directory:
        for relative_path in map(Path, relative_paths):
            template_name = f"plugin/{relative_path.name}.jinja"
            text = templates.render_template(template_name, name=name, package=package, components=components)
            files.write_text(temporary_directory / relative_path, text)
    return output_directory


def _list_reserved_names() -> set[str]:
    """Return the names of all plugins and declarations, and "plugins", whose package would be the bundled one."""
    installed_registry = registry.get_registry()
    names = {"plugins", *(plugin.name for plugin in installed_registry.plugins)}
    return names.union(*installed_registry.entries.values())
