"""`uqbench monitor`: test a site's unlabelled cases for drift."""

import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from uqbench.config.run_config import Settings
from uqbench.results import statements
from uqbench.results.drift_types import DriftResult
from uqbench.results.output_values import ReadOptions
from uqbench.results.stored_run import StoredRun
from uqbench.results.text import format_setting_value
from uqbench.sites.drift import detect_drift
from uqbench.sites.loading import SITE_SETTING_PREFIXES, load_site, load_source
from uqbench.util.errors import UqbenchError


class MonitorResult(DriftResult):
    """The return value of `monitor`."""

    statements: list[str]
    next_command: str | None


def monitor(
    source: Any,
    site: Any,
    *,
    alpha: float = 0.05,
    fold: int = 0,
    settings: Settings | None = None,
    positive: str | None = None,
    ordered: bool = False,
    logits: bool = False,
    probability_column: str | None = None,
    label_column: str | None = None,
    patient_column: str | None = None,
    split_column: str | None = None,
    data_root: str | Path | None = None,
    device: str = "auto",
) -> MonitorResult:
    """Test whether a model's outputs, uncertainty and features at a site differ from those on its validation cases.

    source: a result or run directory; or a table of the model's outputs, as for `score`. Of a table with a split
        column, the validation rows are the reference.
    site: for a run, the name of one of its sets, or a directory or table of images; or a table of outputs. It needs no
        labels, and the test reads none.
    alpha: the probability of any false alarm, over all measures and over all calls on a set that only grows.
    fold: the index of the run's fold, from 0.
    settings: the `data.*` options that read the site's images, `sets.shared_ids` and `sets.window`.
    positive: the positive one of a table's two classes. By default it is inferred from the class names.
    ordered: whether a table's classes are grades. The test does not depend on it, and `next_command` repeats it.
    logits: whether a table's outputs are logits, although their column names do not say so.
    probability_column: the column of the positive class's probability, if names and values do not identify it.
    label_column: the column of labels, if there is one. By default it is detected by name.
    patient_column: the column of patient ids, or "none". By default it is detected as for the dataset `table`.
    split_column: the column of train, val and test, or "none". By default it is detected as for the dataset `table`.
    data_root: the root of the run's dataset, if it has moved.
    device: the device on which images are predicted.

    Returns a dict with `drift` and `p_value`. Each of its `measures` has a `kind`, its class or finding as `subject`,
    its means `reference` and `site`, its `shift` in standard deviations, and its own `p_value` and `drift`.
    `statements` says what moved, and `next_command` is the `adapt` command if there is drift. The patient is the unit,
    and each side needs at least 10.
    """
    if not 0 < alpha < 1:
        raise UqbenchError(f"alpha is {alpha}; expected a number above 0 and below 1, such as 0.05.")
    for key in settings or {}:
        if not key.startswith(SITE_SETTING_PREFIXES):
            prefixes = " or ".join(f"{prefix}*" for prefix in SITE_SETTING_PREFIXES)
            raise UqbenchError(f"The setting {key} does not apply to monitor; expected {prefixes}.")
    column_options: dict[str, Any] = {
        "positive": positive,
        "logits": logits,
        "probability_column": probability_column,
        "label_column": label_column,
        "patient_column": patient_column,
        "split_column": split_column,
    }
    options = ReadOptions(**column_options)
    source_model = load_source(source, options, fold=fold, data_root=data_root, device=device)
    site_cases = load_site(
        source_model, site, options, settings=settings, data_root=data_root, device=device, reads_image_labels=False
    )
    result = detect_drift(source_model, site_cases, alpha)
    parent = StoredRun.open(source_model.path).record.parent if source_model.path.is_dir() else None
    if parent:  # The reference is the site that the run was adapted to.
        result["reference"]["name"] = parent.site
        result["fold"] = None

    sentences = [
        statements.describe_drift_verdict(result),
        *statements.describe_drift_changes(result),
        *statements.describe_drift_limits(result),
    ]
    next_command = None
    if result["drift"]:
        shared_options = {"fold": fold, **column_options, "ordered": ordered, "data_root": data_root}
        if parent:
            parent_directory = source_model.path.with_name(parent.source)  # Only that can be adapted.
            source = parent_directory if parent_directory.is_dir() else parent.source
            shared_options["fold"] = parent.fold
        next_command = _format_adapt_command(source, site, shared_options, settings or {})
    return MonitorResult(**result, statements=sentences, next_command=next_command)


def _format_adapt_command(source: Any, site: Any, options: Mapping[str, Any], settings: Settings) -> str:
    """Return the `adapt` command that reads the same input. An argument with no path is left as a placeholder."""
    arguments = ["uqbench", "adapt", _format_path(source, "SOURCE"), _format_path(site, "SITE")]
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        if value is True:
            arguments.append(flag)
        elif value:
            arguments += [flag, str(value)]
    for key, value in settings.items():
        arguments += ["--set", f"{key}={format_setting_value(value)}"]
    return shlex.join(arguments)


def _format_path(value: Any, placeholder: str) -> str:
    if not isinstance(value, str | os.PathLike):
        return placeholder
    path = os.path.expanduser(value)
    return os.path.join(".", path) if path.startswith("-") else path
