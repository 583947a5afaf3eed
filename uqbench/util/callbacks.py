"""Calls to plugin functions, so that new optional arguments do not break existing plugins."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

_SIGNATURE_OPTIONS: dict[str, Any] = {}
"""A plugin's annotations may name what it imports only under TYPE_CHECKING."""
if sys.version_info >= (3, 14):  # A GPU image that runs benchmarks/gpu.py may have an older Python.
    import annotationlib

    _SIGNATURE_OPTIONS["annotation_format"] = annotationlib.Format.FORWARDREF


def get_extra_parameter_names(function: Callable[..., Any], required_count: int) -> set[str]:
    """Return the names of the parameters of `function` after the first `required_count`."""
    return set(list(inspect.signature(function, **_SIGNATURE_OPTIONS).parameters)[required_count:])


def call_with_supported_kwargs[T](function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Call `function` with all of `args`, and with the `kwargs` that its signature names."""
    supported_names = get_extra_parameter_names(function, len(args)) & kwargs.keys()
    return function(*args, **{name: kwargs[name] for name in supported_names})
