"""Expose the dropout of a user's module, whether a layer or a function call, as layers that methods can sample."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from uqbench.nn.stochastic import Dropout

_CHANNEL_AXIS_BY_FUNCTION: dict[object, int | None] = {F.dropout: None, F.dropout1d: 1, F.dropout2d: 1, F.dropout3d: 1}


class SampledDropout(Dropout):
    """Dropout that is active only during Monte Carlo sampling. In training, the module's original call applies."""

    def plain(self, x: Tensor) -> Tensor:
        return x


class DropoutCall(NamedTuple):
    """A recorded call of a dropout function: the `layer` that can replace it, and the tensor that it returned."""

    layer: SampledDropout
    output: Tensor


class DropoutInterceptor(TorchFunctionMode):
    """While active, routes each dropout call to the next of `layers`. Once they run out, it records it in `calls`."""

    def __init__(self, layers: Sequence[Callable[[Tensor], Tensor]] = ()) -> None:
        super().__init__()
        self._layers = iter(layers)
        self.calls: list[DropoutCall] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _CHANNEL_AXIS_BY_FUNCTION or not kwargs["p"]:
            return func(*args, **kwargs or {})
        if layer := next(self._layers, None):
            return layer(args[0])
        output = args[0].clone()
        self.calls.append(DropoutCall(SampledDropout(kwargs["p"], _CHANNEL_AXIS_BY_FUNCTION[func]), output))
        return output
