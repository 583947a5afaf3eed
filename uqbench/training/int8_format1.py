"""Loads the int8 bodies of format 1 runs, which hold the packed tensors of torch's FX quantisation."""

import copy
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from uqbench.nn.convolution import use_small_map_convolutions
from uqbench.nn.network import Network
from uqbench.training.quantise import copy_with_body
from uqbench.util.errors import UqbenchError

WEIGHTS_FILE = "int8.pt"


class _CpuBody(nn.Module):
    """Runs `converted` on the CPU, the only device with its int8 kernels, for images on any device."""

    def __init__(self, converted: nn.Module) -> None:
        super().__init__()
        self.converted = converted

    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = self.converted(images.cpu())
        return features.to(images.device)


def load_int8_network(network: Network, path: Path) -> Network:
    """Return the int8 form of `network`, with the weights in `path`."""
    body = copy.deepcopy(network.body).cpu()
    use_small_map_convolutions(body, False)
    for name, layer in list(body.named_modules()):
        if isinstance(layer, nn.BatchNorm2d) and hasattr(layer, "act"):  # timm fuses batch norm and activation.
            activation = layer._modules.pop("act")
            layer.__class__ = nn.BatchNorm2d
            layer._modules.clear()
            body.set_submodule(name, nn.Sequential(layer, activation))  # type: ignore[arg-type]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            from torch.ao.quantization import get_default_qat_qconfig_mapping, quantize_fx

            qconfig_mapping = get_default_qat_qconfig_mapping(torch.backends.quantized.engine)
            simulated_body = quantize_fx.prepare_qat_fx(
                body.train(), qconfig_mapping, (torch.zeros(network.task.geometry.get_batch_shape(2)),)
            )
            int8_network = copy_with_body(network, _CpuBody(quantize_fx.convert_fx(simulated_body.eval())))
            int8_network.load_state_dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:
        raise UqbenchError(f"{path} cannot be read: {str(error).splitlines()[0]}") from error
    return int8_network
