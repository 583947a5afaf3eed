"""Reads and writes tensors as safetensors files, which contain no code."""

from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from uqbench.util import files
from uqbench.util.errors import UqbenchError

WEIGHTS_FILE = "weights.safetensors"


def serialise_tensors(tensors: dict[str, Tensor]) -> bytes:
    """Return the content of a safetensors file of `tensors`, whatever their device and memory layout."""
    contiguous_tensors = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()
    }
    return safetensors.torch.save(contiguous_tensors)


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """Write `tensors` to `path` atomically."""
    with files.staged(path) as temporary_path:
        temporary_path.write_bytes(serialise_tensors(tensors))


def load_tensors(path: Path) -> dict[str, Tensor]:
    """Return the tensors in `path`, on the CPU. Raise UqbenchError if it is missing or corrupt."""
    try:
        return safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise UqbenchError(f"{path} cannot be read: {error}") from None
