"""A summary of a Python source file: a digest that ignores comments and docstrings, and the names that it mentions."""

import ast
import functools
import hashlib
import re
from dataclasses import dataclass

_STRING_LENGTH_LIMIT = 500
_DOTTED_NAME = re.compile(r"([A-Za-z_][\w.]{0,199})(:\S*)?")


@dataclass(frozen=True)
class SourceSummary:
    """The digest of a source file, and the names that it mentions.

    imports: every dotted name that an import statement may load, with leading dots if it is relative.
    strings: the string literals that are short enough to name a module or a file.
    """

    digest: str
    imports: frozenset[str] = frozenset()
    strings: frozenset[str] = frozenset()

    @property
    def quoted_modules(self) -> set[str]:
        """The literals that could name a module, as `import_module` or a factory "module:name" would."""
        return {match[1] for match in map(_DOTTED_NAME.fullmatch, self.strings) if match}


@functools.lru_cache(maxsize=4096)
def summarise_source(source: bytes) -> SourceSummary:
    """Summarise `source`. A file that does not parse, such as a compiled module, is digested byte for byte."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return SourceSummary(_hash_bytes(source))
    imports: set[str] = set()
    strings: set[str] = set()
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [statement for statement in body if not _is_docstring(statement)]
        elif isinstance(node, ast.Import):
            imports.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            prefix = "." * node.level + (f"{node.module}." if node.module else "")
            imports.update(prefix + alias.name for alias in node.names)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and len(node.value) < _STRING_LENGTH_LIMIT:
            strings.add(node.value)
    digest = _hash_bytes(ast.unparse(tree).encode(errors="backslashreplace"))
    return SourceSummary(digest, frozenset(imports), frozenset(strings))


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:20]
