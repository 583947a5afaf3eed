"""The content of model.json: the classes, inputs, outputs and rules of an exported model. It names no case or path."""

from collections.abc import Mapping
from importlib import metadata
from typing import Any

from uqbench.exporting.destination import GENERATOR
from uqbench.exporting.models import TracedModel
from uqbench.exporting.onnx_file import OPSET
from uqbench.results.record import Record, to_builtins
from uqbench.task.labels import STATES

_FORMAT = 1


def _describe_tensors(tensors: list[Any]) -> dict[str, Any]:
    """Return the dtype and shape of each input or output of an ONNX Runtime session, by name."""
    dtypes = {"float": "float32", "double": "float64"}
    type_names = [tensor.type.removeprefix("tensor(").removesuffix(")") for tensor in tensors]
    return {
        tensor.name: {"dtype": dtypes.get(type_name, type_name), "shape": tensor.shape}
        for tensor, type_name in zip(tensors, type_names, strict=True)
    }


def describe_model(
    record: Record, rules: Mapping[str, Any], notice: str, model: TracedModel, session: Any
) -> dict[str, Any]:
    """Return the content of model.json. `record` is that of the exported fold alone."""
    classes = list(record.data.classes)
    has_findings = record.data.findings
    return {
        "generator": GENERATOR,
        "format": _FORMAT,
        "notice": notice,
        "classes": classes,
        "positive": (record.data.positive or classes[1]) if len(classes) == 2 and not has_findings else None,
        "states": list(STATES) if has_findings else None,
        "inputs": _describe_tensors(session.get_inputs()),
        "outputs": _describe_tensors(session.get_outputs()),
        "requirements": model.requirements,
        "rules": rules,
        "metrics": record.metrics,
        "provenance": {
            "model": record.model,
            "uq": record.uq,
            "seed": record.seed,
            "data": {"name": record.data.name, "fingerprint": record.data.fingerprint},
            "settings": record.changed,
            "run": to_builtins(record.provenance),
            "export": {"opset": OPSET} | {name: metadata.version(name) for name in ("uqbench", "torch", "onnx")},
        },
    }
