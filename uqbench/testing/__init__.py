"""Conformance checks for a plugin's tests. A failed check raises AssertionError, whose message states the fix."""

from uqbench.testing.checks import (
    check_dataset,
    check_method,
    check_metric,
    check_model,
    check_pair,
    check_plugin,
    check_shift,
    check_transform,
)

__all__ = [
    "check_dataset", "check_method", "check_metric", "check_model", "check_pair", "check_plugin", "check_shift",
    "check_transform",
]  # fmt: skip
