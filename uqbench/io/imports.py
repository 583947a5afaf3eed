"""Imports pydicom and nibabel regardless of what the working directory contains."""

import importlib
import sys
import threading
from typing import Any

_PYTHON2_MODULES = ("dl", "DLFCN")
_LOCK = threading.Lock()


def import_reader_library(name: str) -> Any:
    """Import and return the module `name`, a library that reads a file format.

    pydicom and nibabel import python-gdcm, which mistakes any `dl` or `DLFCN`, such as a directory beside a notebook,
    for the Python 2 module of that name and fails. Those names are blocked during the import.
    """
    with _LOCK:
        if name in sys.modules:
            return importlib.import_module(name)
        user_modules = {key: sys.modules[key] for key in _PYTHON2_MODULES if key in sys.modules}
        sys.modules.update(dict.fromkeys(_PYTHON2_MODULES))  # type: ignore[arg-type]
        try:
            return importlib.import_module(name)
        finally:
            for key in _PYTHON2_MODULES:
                del sys.modules[key]
            sys.modules.update(user_modules)
