"""A faster CPU convolution for the tiny feature maps that small images leave in a network's last stages."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_MAX_OUTPUT_PIXELS = 4
_TAP_INDICES = [3 * (k - i + 1) + m - j + 1 for i, j, k, m in itertools.product((0, 1), repeat=4)]
"""On a 2x2 map, the tap of a 3x3 kernel through which the output at (i, j) reads the input at (k, m)."""


class SmallMapConv2d(nn.Conv2d):
    """A convolution that runs as one matrix product on small maps, without the taps that only read padding.

    On such maps the CPU kernels spend most of their time repacking the weights.
    """

    weight_cache: dict[str, Tensor] | None = None
    """Holds the rearranged weights while they cannot change. None disables caching."""

    def forward(self, x: Tensor) -> Tensor:
        kernel_size = self.kernel_size[0]
        stride = self.stride[0]
        padding = int(self.padding[0])
        width = x.shape[3]
        output_width = (width + 2 * padding - kernel_size) // stride + 1
        if x.device.type != "cpu" or x.shape[2] != width or output_width**2 > _MAX_OUTPUT_PIXELS:
            return super().forward(x)
        if self.groups > 1:
            # If oneDNN pads such a map itself, its depthwise kernel reads stray memory into the weights' gradient.
            return F.conv2d(F.pad(x, (padding,) * 4), self.weight, self.bias, stride, groups=self.groups)
        if (kernel_size, stride, padding, width) == (3, 1, 1, 2) and self.bias is None:
            return self._convolve_2x2_map(x)
        span = stride * (output_width - 1) + 1
        taps = range(max(0, padding - span + 1), min(kernel_size, padding + width))
        padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, padding, padding, padding, padding))
        patches = torch.cat([padded[:, i : i + span : stride, j : j + span : stride] for i in taps for j in taps], -1)
        weight = self.weight.permute(0, 2, 3, 1)
        if len(taps) < kernel_size:
            weight = weight[:, taps.start : taps.stop, taps.start : taps.stop]
        return F.linear(patches, weight.flatten(1), self.bias).permute(0, 3, 1, 2)

    def _convolve_2x2_map(self, x: Tensor) -> Tensor:
        """Apply a 3x3 kernel as a dense layer. Each output reads all four inputs, so five of nine taps are skipped."""
        cache = {} if self.weight_cache is None else self.weight_cache
        if not cache:
            dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else self.weight.dtype
            taps = self.weight.permute(0, 2, 3, 1).to(dtype).flatten(1, 2).unbind(1)
            cache["weight"] = torch.stack([taps[index] for index in _TAP_INDICES], 1).view(4 * self.out_channels, -1)
        outputs = F.linear(x.permute(0, 2, 3, 1).flatten(1), cache["weight"])
        return outputs.view(len(x), -1, 2, 2).contiguous(memory_format=torch.channels_last)


def use_small_map_convolutions(network: nn.Module, enabled: bool = True) -> None:
    """Make each eligible convolution a `SmallMapConv2d`, or revert it. Weights and results do not change."""
    for layer in network.modules():
        if type(layer) in (nn.Conv2d, SmallMapConv2d):
            assert isinstance(layer, nn.Conv2d)
            layer.__class__ = SmallMapConv2d if enabled and _is_eligible(layer) else nn.Conv2d


def _is_eligible(layer: nn.Conv2d) -> bool:
    is_square = all(len(set(pair)) == 1 for pair in (layer.kernel_size, layer.stride, layer.padding))
    return is_square and layer.dilation == (1, 1) and layer.padding_mode == "zeros" and layer.kernel_size[0] > 1


def optimise_convolutions_and_layout(network: nn.Module) -> None:
    """Use small-map convolutions and channels-last memory, unless the body sets `requires_default_layout`."""
    if getattr(network.body, "requires_default_layout", False):
        return
    use_small_map_convolutions(network)
    for parameter in network.parameters():
        if parameter.ndim in (4, 5):
            memory_format = torch.channels_last if parameter.ndim == 4 else torch.channels_last_3d
            parameter.data = parameter.data.to(memory_format=memory_format)
