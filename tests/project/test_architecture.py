"""The import contract."""

import ast
import graphlib
import importlib
import re

import grimp
import pytest
from support import ROOT

import uqbench

PUBLIC_MODULES = ("uqbench", "uqbench.data", "uqbench.nn", "uqbench.scoring")
PLUGINS_DIRECTORY = ROOT / "plugins" / "uqbench_plugins"


def list_imports(path):
    """Yield the module of each import in the file `path`, with the imported name or None."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.module, alias.name) for alias in node.names)


@pytest.mark.parametrize("plugin", sorted(path.parent.name for path in PLUGINS_DIRECTORY.glob("*/__init__.py")))
def test_bundled_plugin_imports_only_public_api(plugin):
    for path in (PLUGINS_DIRECTORY / plugin).rglob("*.py"):
        for module, name in list_imports(path):
            if module.split(".")[0] == "uqbench":
                assert module in PUBLIC_MODULES, path
                assert name is None or name in importlib.import_module(module).__all__, (path, name)
            elif module.startswith("uqbench_plugins"):
                assert module.split(".")[1] == plugin, path


def test_import_graph_has_no_cycles():
    """import-linter's contracts are between packages and their children. This also covers each __init__."""
    graph = grimp.build_graph("uqbench", "uqbench_plugins", cache_dir=None)
    edges = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(edges).static_order())) == len(edges)


def test_core_names_plugins_only_in_defaults():
    names = {declaration["name"] for declarations in uqbench.catalogue().values() for declaration in declarations}
    names -= {"table", "folder", "linear"}  # These names are also ordinary words.
    for path in (ROOT / "uqbench").rglob("*.py"):
        assert path.name == "defaults.py" or not names & set(re.findall(r'"([\w-]+)"', path.read_text())), path
