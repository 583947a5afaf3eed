"""Writes the directory of an export."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from uqbench.exporting import bundling, description, input_reader, onnx_file
from uqbench.exporting.fold_record import build_fold_record
from uqbench.exporting.model_card import render_model_card
from uqbench.exporting.models import TracedModel, trace_model
from uqbench.results.statements.model_card import describe_export_check
from uqbench.results.stored_run import StoredRun
from uqbench.task.labels import NO_FINDING
from uqbench.templates import render_template
from uqbench.util import files, progress
from uqbench.util.errors import UqbenchError

_READER_DOCSTRING = "Reads a file as `uqbench predict` does. uqbench generated this from its own source (MIT licence)."
_MAX_REASON_LENGTH = 300


@dataclass(frozen=True)
class CheckedModel:
    """A traced model, the session of its ONNX file, and the largest difference between their probabilities."""

    traced: TracedModel
    session: Any
    max_difference: float

    def describe_check(self) -> str:
        return describe_export_check(self.traced.prediction.n_cases, self.max_difference)


def _summarise_error(error: BaseException) -> str:
    """Return the first line of the root cause of `error`, which the exporter wraps in pages of advice."""
    while error.__cause__:
        error = error.__cause__
    return str(error).strip().partition("\n")[0][:_MAX_REASON_LENGTH].rstrip(".") or type(error).__name__


def write_model(run: StoredRun, fold_index: int, directory: Path) -> CheckedModel:
    """Write model.onnx into `directory`. Raise `UqbenchError` unless it reproduces the predictor."""
    progress.say("Converting the predictor to ONNX.")
    path = directory / "model.onnx"
    try:
        model = trace_model(run, fold_index)
        expected = model.expected_outputs
        onnx_file.write_onnx(path, model.module, model.example_inputs, list(expected), is_batched=model.is_batched)
        session = onnx_file.open_session(path)
        actual = onnx_file.run_session(session, model.probe_batches)
        return CheckedModel(model, session, onnx_file.compare_outputs(actual, expected, model.decisions.threshold))
    except (OSError, UqbenchError):
        raise
    except Exception as error:  # A plugin's code, the exporter and the runtime each raise their own types.
        name = f"{run.record.model} with {run.record.uq}"
        raise UqbenchError(f"{name} cannot be exported: {_summarise_error(error)}. Nothing was written.") from error


def write_documents(
    run: StoredRun, fold_index: int, model: CheckedModel, rules: Mapping[str, Any], notice: str, directory: Path
) -> None:
    """Write all other files of the export into `directory`. `rules` and `notice` are those of `predict`."""
    fold_record = build_fold_record(run, fold_index)
    content = description.describe_model(fold_record, rules, notice, model.traced, model.session)
    files.write_json(directory / "model.json", content)
    files.write_text(
        directory / "README.md", render_model_card(fold_record, run.training_record, content, model.describe_check())
    )
    example = render_template(
        "export/example.py.jinja",
        is_table=not run.has_networks,
        has_findings=run.record.data.findings,
        no_finding=json.dumps(NO_FINDING),
    )
    files.write_text(directory / "example.py", example)
    if run.has_networks:
        files.write_text(directory / "reader.py", bundling.bundle_module(input_reader.__name__, _READER_DOCSTRING))
