"""Decides whether an export may be written to a directory."""

import contextlib
from pathlib import Path

from uqbench.util import files
from uqbench.util.errors import UqbenchError

GENERATOR = "uqbench export"
"""The value of `generator` in model.json, which identifies an export."""
_EXPORT_NAMES = {"model.onnx", "model.onnx.data", "model.json", "README.md", "example.py", "reader.py", "__pycache__"}


def _is_export(directory: Path) -> bool:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return bool(files.read_json(directory / "model.json")["generator"] == GENERATOR)
    return False


def check_destination(directory: Path) -> None:
    """Raise `UqbenchError` unless the resolved `directory` is missing, is empty, or holds only an earlier export."""
    if not directory.exists():
        return
    if not directory.is_dir():
        raise UqbenchError(f"{directory} is a file. Pass a new directory to --out.")
    names = {path.name for path in directory.iterdir()}
    if other_names := names - _EXPORT_NAMES if _is_export(directory) else names:
        raise UqbenchError(
            f"{directory} holds {min(other_names)}, which `export` did not write. Pass a new directory to --out."
        )
    if directory == Path.cwd():
        raise UqbenchError(f"{directory} is the working directory, which cannot be replaced. Pass another to --out.")
