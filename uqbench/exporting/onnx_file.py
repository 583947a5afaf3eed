"""Converts a module to an ONNX file, and checks that file against the outputs that it must reproduce."""

import contextlib
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnxscript import opset20
from torch import Tensor, nn

OPSET = 20
"""The first operator set that can sample a volume."""
TOLERANCE = 1e-4
"""The maximum difference of a probability; and of an uncertainty, relative to its value if that is above 1."""
_MAX_INLINE_BYTES = 15 << 27
"""A protobuf file holds at most 2 GiB, so larger weights go in a second file."""
_LOGGER_NAMES = ("torch.onnx", "torch.export", "onnxscript", "onnx_ir")


@contextlib.contextmanager
def _silence_exporter() -> Iterator[None]:
    with contextlib.ExitStack() as exit_stack:
        exit_stack.enter_context(warnings.catch_warnings(action="ignore"))
        for logger in map(logging.getLogger, _LOGGER_NAMES):
            exit_stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield


def _remove_metadata(model: Any) -> None:
    """Remove the stack traces and source names from an `onnx_ir.Model`, since they contain local paths."""
    graphs = [*model.graphs(), *model.functions.values()]
    nodes = [node for graph in graphs for node in graph]
    values = [*model.graph.inputs, *model.graph.initializers.values(), *(v for node in nodes for v in node.outputs)]
    for element in (model, *graphs, *nodes, *values):
        element.metadata_props.clear()
        element.doc_string = None


def _translate_grid_sample_3d(
    volumes: Any, grid: Any, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Any:
    """Translate torch's sampling of volumes, for which the exporter has no rule."""
    mode = ("linear", "nearest")[interpolation_mode]
    padding = ("zeros", "border", "reflection")[padding_mode]
    return opset20.GridSample(volumes, grid, align_corners=int(align_corners), mode=mode, padding_mode=padding)


def write_onnx(
    path: Path, module: nn.Module, inputs: Mapping[str, Tensor], output_names: Sequence[str], *, is_batched: bool
) -> None:
    """Write `module` to `path`. `inputs` are examples by name, whose first axis has any length if `is_batched`."""
    case_count = torch.export.Dim("cases")
    with _silence_exporter():
        program = torch.onnx.export(
            module,
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=list(output_names),
            dynamic_shapes=[{0: case_count} for _ in inputs] if is_batched else None,
            opset_version=OPSET,
            custom_translation_table={torch.ops.aten.grid_sampler_3d.default: _translate_grid_sample_3d},
            verbose=False,
        )
        assert program
        _remove_metadata(program.model)
        for value in (value for node in program.model.graph for value in node.outputs if value.name in inputs):
            value.name = f"{value.name}_result"  # The exporter names a value after its operator, such as "view".
        initializers = [value.const_value for value in program.model.graph.initializers.values()]
        byte_count = sum(tensor.nbytes for tensor in initializers if tensor is not None)
        program.save(path, external_data=byte_count > _MAX_INLINE_BYTES)


def open_session(path: Path) -> Any:
    """Return an ONNX Runtime session of the file `path`, on the CPU."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def run_session(session: Any, batches: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Return the outputs by name, concatenated over `batches` of inputs."""
    results = [session.run(None, batch) for batch in batches]
    outputs = zip(session.get_outputs(), zip(*results, strict=True), strict=True)
    return {output.name: np.concatenate(arrays) for output, arrays in outputs}


def compare_outputs(
    actual: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray], threshold: np.ndarray
) -> float:
    """Return the largest difference of a probability. Raise `ValueError` if any output is not reproduced.

    threshold: the referral threshold. Rounding may decide the referral of a case whose uncertainty is that.
    """
    differences = np.abs(actual["probabilities"] - expected["probabilities"])
    uncertainty = expected["uncertainty"]
    uncertainty_tolerance = TOLERANCE * np.maximum(1, np.abs(uncertainty))
    agreement_masks = {name: actual[name] == values for name, values in expected.items()}
    agreement_masks["probabilities"] = differences <= TOLERANCE
    agreement_masks["uncertainty"] = np.abs(actual["uncertainty"] - uncertainty) <= uncertainty_tolerance
    if "refer" in expected:
        agreement_masks["refer"] |= np.abs(uncertainty - threshold) <= uncertainty_tolerance
    for name, mask in agreement_masks.items():
        if not mask.all():
            raise ValueError(
                f"the ONNX model's output {name!r} is {actual[name][~mask][0]} for a synthetic input, and the "
                f"predictor's is {expected[name][~mask][0]}"
            )
    return float(differences.max())
