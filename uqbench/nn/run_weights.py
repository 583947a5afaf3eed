"""Load the `weights.safetensors` of a uqbench run into a new network."""

from collections.abc import Sequence
from pathlib import Path

import torch

from uqbench.nn.checkpoint_formats import read_tensors
from uqbench.nn.network import Network
from uqbench.nn.output_layout import select_output_layout
from uqbench.util.errors import UqbenchError


def load_run_weights(network: Network, path: Path, class_names: Sequence[str]) -> None:
    """Load `path`, whose outputs are `class_names`, with the outputs in the order of the network's task."""
    task = network.task
    state = read_tensors(path)
    layout = select_output_layout(task)
    row_indices = torch.arange(len(class_names) * layout.logits_per_output).view(-1, layout.logits_per_output)
    selected_rows = row_indices[layout.find_output_indices(class_names)].flatten()
    for key in state.keys() & {f"head.{len(network.head) - 1}.{name}" for name in ("weight", "bias")}:
        if len(state[key]) != row_indices.numel():
            raise UqbenchError(f"{path} has {len(state[key])} outputs; expected {row_indices.numel()} from --classes.")
        state[key] = state[key][selected_rows]
    if "mean" in state and len(state["mean"]) != task.channels:
        raise UqbenchError(f"{path} takes {len(state['mean'])} channels, but the data have {task.channels}.")
    try:
        network.load_state_dict(state)
    except RuntimeError as error:
        cause = " ".join(str(error).split(":", 1)[-1].split())[:200]
        raise UqbenchError(
            f"{path} contains the weights of a uqbench run with another model, or with a method that changes the "
            f"network: {cause} Score that run with `uqbench evaluate RUN --external NAME=PATH`."
        ) from None
