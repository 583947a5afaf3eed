"""Benchmark models and uncertainty methods on medical images.

This module, `uqbench.data`, `uqbench.nn`, `uqbench.plots`, `uqbench.scoring` and `uqbench.testing` are the public
API. Only `uqbench.nn` imports torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from uqbench.api.catalogue import catalogue
from uqbench.config.hookspecs import hookimpl
from uqbench.config.input_options import ColumnOptions, FolderOptions, TableOptions
from uqbench.config.options import NoOptions, option
from uqbench.config.plugin_options import (
    HeadOptions,
    ImageOptions,
    NamedOptions,
    StageOptions,
    TrainedOptions,
    WeightOptions,
)
from uqbench.config.specs import (
    GEOMETRIES,
    TARGETS,
    DatasetSpec,
    Download,
    ListenerSpec,
    MethodSpec,
    MetricSpec,
    ModelSpec,
    ShiftSpec,
    TransformSpec,
)
from uqbench.config.user_models import add_plugin
from uqbench.pipeline.listeners import Listener
from uqbench.util.cache import cache_clear, cache_info
from uqbench.util.errors import UqbenchError, unknown
from uqbench.util.files import digest
from uqbench.util.progress import bar, say, warn

if TYPE_CHECKING:
    from uqbench.api.adapt import adapt
    from uqbench.api.audit import audit
    from uqbench.api.benchmark import benchmark
    from uqbench.api.compare import compare
    from uqbench.api.doctor import doctor
    from uqbench.api.evaluate import evaluate
    from uqbench.api.export import export
    from uqbench.api.frames import load, to_frame
    from uqbench.api.leaderboard import leaderboard
    from uqbench.api.monitor import monitor
    from uqbench.api.new_plugin import new_plugin
    from uqbench.api.predict import predict
    from uqbench.api.prepare import prepare
    from uqbench.api.report import report
    from uqbench.api.run import run
    from uqbench.api.score import score
    from uqbench.api.sweep import sweep
    from uqbench.leaderboards.tables import flat_table
    from uqbench.results.result import Result
    from uqbench.results.statements import list_statements
    from uqbench.testing import check_plugin

__all__ = [
    "GEOMETRIES", "TARGETS",
    "ColumnOptions", "DatasetSpec", "Download", "FolderOptions", "HeadOptions", "ImageOptions",
    "Listener", "ListenerSpec", "MethodSpec", "MetricSpec",
    "ModelSpec", "NamedOptions", "NoOptions", "Result", "ShiftSpec", "StageOptions", "TableOptions",
    "TrainedOptions", "TransformSpec", "UqbenchError",
    "WeightOptions", "adapt", "add_plugin", "audit", "bar", "benchmark",
    "cache_clear", "cache_info", "catalogue",
    "check_plugin", "compare", "digest", "doctor",
    "evaluate", "export", "flat_table", "hookimpl", "leaderboard", "list_statements", "load", "monitor", "new_plugin",
    "option", "predict", "prepare", "report", "run", "say", "score", "sweep", "to_frame", "unknown", "warn",
]  # fmt: skip

_MODULE_BY_LAZY_NAME = {
    "Result": "uqbench.results.result",
    "adapt": "uqbench.api.adapt",
    "audit": "uqbench.api.audit",
    "benchmark": "uqbench.api.benchmark",
    "check_plugin": "uqbench.testing",
    "compare": "uqbench.api.compare",
    "doctor": "uqbench.api.doctor",
    "evaluate": "uqbench.api.evaluate",
    "export": "uqbench.api.export",
    "flat_table": "uqbench.leaderboards.tables",
    "leaderboard": "uqbench.api.leaderboard",
    "list_statements": "uqbench.results.statements",
    "load": "uqbench.api.frames",
    "monitor": "uqbench.api.monitor",
    "new_plugin": "uqbench.api.new_plugin",
    "predict": "uqbench.api.predict",
    "prepare": "uqbench.api.prepare",
    "report": "uqbench.api.report",
    "run": "uqbench.api.run",
    "score": "uqbench.api.score",
    "sweep": "uqbench.api.sweep",
    "to_frame": "uqbench.api.frames",
}
"""The public names that are imported on first access, so that `import uqbench` does not import NumPy."""


def __getattr__(name: str) -> Any:
    if name == "plots":
        return importlib.import_module("uqbench.plots")
    if name not in _MODULE_BY_LAZY_NAME:
        raise AttributeError(f"module 'uqbench' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_BY_LAZY_NAME[name]), name)
