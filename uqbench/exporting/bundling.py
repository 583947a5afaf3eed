"""Copies a module, with the definitions of uqbench that it uses, into one source file that does not import uqbench.

An export therefore reads files with the same code as `predict`.
"""

import ast
import functools
import importlib
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field

_PACKAGE = __name__.partition(".")[0]
_ANNOTATION_FIELDS = ("annotation", "returns")


@functools.cache
def _parse_module(module_name: str) -> tuple[list[str], ast.Module]:
    source = inspect.getsource(importlib.import_module(module_name))
    return source.split("\n"), ast.parse(source)


def _list_used_names(node: ast.AST, is_annotation: bool = False) -> Iterator[tuple[str, bool]]:
    """Yield each name that `node` reads, and whether it is in an annotation."""
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
        yield node.id, is_annotation
    for field_name, value in ast.iter_fields(node):
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST):
                yield from _list_used_names(child, is_annotation or field_name in _ANNOTATION_FIELDS)


def _list_defined_names(statement: ast.stmt) -> list[str]:
    match statement:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.AnnAssign(target=ast.Name(id=name)):
            return [name]
        case ast.Assign(targets=targets):
            return [target.id for target in targets if isinstance(target, ast.Name)]
    return []


@dataclass
class _Bundle:
    """The import statements and definitions that were collected, each definition after those that it uses."""

    imports: set[str] = field(default_factory=set)
    definitions: list[str] = field(default_factory=list)
    module_by_name: dict[str, str] = field(default_factory=dict)

    def add_name(self, module_name: str, name: str, is_annotation: bool = False) -> None:
        """Add what defines `name` in the module `module_name`. A local variable or a builtin adds nothing.

        The bundle does not evaluate annotations, so a class of uqbench is not added for one.
        """
        lines, tree = _parse_module(module_name)
        for statement in tree.body:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                self._add_import(statement, name, is_annotation)
            elif is_annotation and isinstance(statement, ast.ClassDef):
                continue
            elif name in _list_defined_names(statement) and self._reserve_name(module_name, name):
                for use in dict.fromkeys(_list_used_names(statement)):
                    self.add_name(module_name, *use)
                first_line = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
                self.definitions.append("\n".join(lines[first_line - 1 : statement.end_lineno]))

    def _reserve_name(self, module_name: str, name: str) -> bool:
        """Return whether `name` is new. Raise if another module defines it too."""
        is_new = name not in self.module_by_name
        if self.module_by_name.setdefault(name, module_name) != module_name:
            raise ValueError(f"{module_name} and {self.module_by_name[name]} both define {name}.")
        return is_new

    def _add_import(self, statement: ast.Import | ast.ImportFrom, name: str, is_annotation: bool) -> None:
        source_module = getattr(statement, "module", "")
        for alias in statement.names:
            if (alias.asname or alias.name.partition(".")[0]) != name:
                continue
            if source_module.partition(".")[0] == _PACKAGE:
                self.add_name(source_module, name, is_annotation)
            else:
                prefix = f"from {source_module} " if source_module else ""
                self.imports.add(f"{prefix}import {ast.unparse(alias)}")


def bundle_module(module_name: str, docstring: str) -> str:
    """Return the source of the module's `__all__` and of all that it uses. It must import uqbench's names singly."""
    bundle = _Bundle()
    for name in importlib.import_module(module_name).__all__:
        bundle.add_name(module_name, name)
    imports = "\n".join(sorted(bundle.imports, key=lambda line: (line.startswith("from"), line)))
    header = f'"""{docstring}"""\n\nfrom __future__ import annotations\n\n{imports}'
    return "\n\n\n".join([header, *bundle.definitions]) + "\n"
