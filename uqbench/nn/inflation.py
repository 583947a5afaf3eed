"""Convert a 2D network to 3D and keep its weights, with ACS convolutions (Yang et al. 2021, arXiv:1911.10477)."""

import copy
import dataclasses

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uqbench.nn.backbones import Body
from uqbench.nn.network import Network
from uqbench.util.errors import UqbenchError

_MIN_CONV3D_CHANNELS = 8
_MIN_CONV3D_OUTPUT_SIZE = 4
_SIMD_WIDTH = 16


class AcsConv(nn.Conv2d):
    """A 3D convolution that applies about a third of its 2D filters to each of the axial, coronal and sagittal axes."""

    def forward(self, x: Tensor) -> Tensor:
        stride = self.stride[0]
        if self.kernel_size == (1, 1):
            voxels = x[..., ::stride, ::stride, ::stride].movedim(1, -1)
            return F.linear(voxels, self.weight.flatten(1), self.bias).movedim(-1, 1)
        # The CPU's 3D kernels are slow on few channels, and in bf16 give wrong gradients on tiny maps.
        needs_conv2d = (
            self.in_channels < _MIN_CONV3D_CHANNELS
            or x.shape[-1] // stride < _MIN_CONV3D_OUTPUT_SIZE
            or x.device.type == "mps"
        )
        convolve = self._convolve_planes if needs_conv2d else self._convolve_volume
        weights = self.weight.split(self._count_filters_per_axis())
        outputs = torch.cat([convolve(x, weight, axis).movedim(1, -1) for axis, weight in enumerate(weights, 2)], -1)
        if self.bias is not None:
            outputs = outputs + self.bias.to(outputs.dtype)
        return outputs.movedim(-1, 1)

    def _count_filters_per_axis(self) -> list[int]:
        """Return three nearly equal counts, which are multiples of the CPU's SIMD width if possible."""
        is_aligned = self.out_channels >= 3 * _SIMD_WIDTH and self.out_channels % _SIMD_WIDTH == 0
        block_size = _SIMD_WIDTH if is_aligned else 1
        block_count = self.out_channels // block_size
        return [block_size * ((block_count + 2 - index) // 3) for index in range(3)]

    def _convolve_volume(self, x: Tensor, weight: Tensor, normal_axis: int) -> Tensor:
        """Apply `weight` as a 3D kernel of depth 1 along `normal_axis`."""
        padding = [0 if axis == normal_axis else int(self.padding[0]) for axis in (2, 3, 4)]
        return F.conv3d(x, weight.unsqueeze(normal_axis), None, self.stride[0], padding, self.dilation[0])

    def _convolve_planes(self, x: Tensor, weight: Tensor, normal_axis: int) -> Tensor:
        """Apply `weight` as a 2D kernel to each plane that is perpendicular to `normal_axis`."""
        planes = x.movedim(1, -1).movedim(normal_axis - 1, 1)[:, :: self.stride[0]]
        batch = planes.flatten(0, 1).movedim(-1, 1)
        outputs = F.conv2d(batch, weight, None, self.stride, self.padding, self.dilation)
        return outputs.movedim(1, -1).unflatten(0, planes.shape[:2]).movedim(1, normal_axis - 1).movedim(-1, 1)


class _SeparablePool3d(nn.Module):
    """Pools each axial plane, and then along the third axis. torch's 3D pooling is several times slower."""

    def __init__(self, pool: nn.MaxPool2d | nn.AvgPool2d) -> None:
        super().__init__()
        self.plane_pool = pool
        self.depth_pool = copy.copy(pool)
        for name, neutral_value in (("kernel_size", 1), ("stride", 1), ("padding", 0)):
            setting = getattr(pool, name)
            depth_value = setting[0] if isinstance(setting, tuple) else setting
            setattr(self.depth_pool, name, (depth_value, neutral_value))

    def forward(self, x: Tensor) -> Tensor:
        planes = self.plane_pool(x.movedim(1, -1).flatten(0, 1).movedim(-1, 1)).movedim(1, -1)
        columns = self.depth_pool(planes.unflatten(0, (len(x), -1)).flatten(2, 3).movedim(-1, 1)).movedim(1, -1)
        pooled: Tensor = columns.unflatten(2, planes.shape[1:3]).movedim(-1, 1)
        return pooled


class _GlobalAveragePool3d(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        # With this order of axes, its gradient and those of all earlier layers have the maps' memory layout.
        means = F.adaptive_avg_pool2d(x.movedim(1, -1).flatten(2, 3).movedim(-1, 1), 1)
        return means[..., None]


def _inflate_layer(layer: nn.Module) -> nn.Module:
    """Return the 3D equivalent of `layer`: a new module, or `layer` itself after modifying it in place."""
    if isinstance(layer, nn.MaxPool2d | nn.AvgPool2d):
        return _SeparablePool3d(layer)
    if isinstance(layer, nn.AdaptiveAvgPool2d) and layer.output_size in (1, (1, 1)):
        return _GlobalAveragePool3d()
    if isinstance(layer, nn.Conv2d):
        if layer.groups > 1 or layer.kernel_size[0] != layer.kernel_size[1] or layer.padding_mode != "zeros":
            raise RuntimeError("it has a convolution with groups, a non-square kernel or non-zero padding values")
        layer.__class__ = AcsConv
    elif isinstance(layer, nn.BatchNorm2d):
        activation = layer._modules.pop("act", None)  # timm fuses batch norm and activation in one layer.
        layer.__class__ = nn.BatchNorm3d  # type: ignore[assignment]
        return nn.Sequential(layer, activation) if activation else layer
    elif isinstance(layer, Body):
        layer.interpolation = "trilinear"
    return layer


def inflate(network: Network, model_name: str) -> None:
    """Convert `network` from images to volumes in place. Raise an error if a layer has no 3D equivalent."""
    network.task = dataclasses.replace(network.task, volume=True)
    network.mean = network.mean[..., None]
    network.deviation = network.deviation[..., None]
    try:
        for path, layer in list(network.named_modules())[1:]:
            inflated_layer = _inflate_layer(layer)
            if inflated_layer is not layer:
                network.set_submodule(path, inflated_layer)
        with torch.no_grad():  # The meta device checks the shapes and computes nothing.
            meta_network = copy.deepcopy(network).to("meta").eval()
            meta_network(torch.empty(network.task.geometry.get_batch_shape(2), device="meta"))
    except (RuntimeError, ValueError, AssertionError, TypeError) as error:
        cause = str(error).strip().partition("\n")[0][:120]
        raise UqbenchError(
            f"{model_name} cannot run in 3D: {cause}. Pass --set train.volumes=slices, or planes."
        ) from None
