"""Array functions with which a calibrator is written once, for NumPy arrays and for the tensors of an export."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy import special
from torch import Tensor

_TIE_TOLERANCE = 1e-7
"""The ONNX exporter rounds a Python float in a plugin's formula to float32."""


class ArrayFunctions:
    """Functions that call NumPy and SciPy. `get_array_functions` returns these, or their equivalents for tensors.

    Operators, indexing and `array.sum(axis)` need no equivalent. An array must not be modified in place.
    """

    def asarray(self, values: Any) -> Any:
        """Return the fitted `values`, a number or a NumPy array, as a float64 operand."""
        return np.asarray(values, float)

    def log(self, values: Any) -> Any:
        """Return the natural logarithm of `values`."""
        return np.log(values)

    def maximum(self, values: Any, lower_bound: float) -> Any:
        """Return `values`, raised to at least `lower_bound`."""
        return np.maximum(values, lower_bound)

    def amax(self, values: Any, axis: int) -> Any:
        """Return the maximum of `values` over `axis`."""
        return values.max(axis)

    def greater(self, values: Any, threshold: Any) -> Any:
        """Return where `values` exceed `threshold`. In an export, one within a relative 1e-7 counts as equal."""
        return values > threshold

    def stack(self, arrays: Sequence[Any], axis: int) -> Any:
        """Join `arrays` along the new `axis`."""
        return np.stack(arrays, axis)

    def einsum(self, subscripts: str, *operands: Any) -> Any:
        """Return the Einstein sum `subscripts` of `operands`."""
        return np.einsum(subscripts, *operands)

    def interp(self, values: Any, knots: np.ndarray, knot_values: np.ndarray) -> Any:
        """Interpolate linearly at `values` `[cases]` between the increasing `knots`, which map to `knot_values`."""
        return np.interp(values, knots, knot_values)

    def softmax(self, logits: Any) -> Any:
        """Return the softmax of `logits` `[cases, classes]`."""
        return special.softmax(logits, axis=1)

    def expit(self, values: Any) -> Any:
        """Return the logistic sigmoid of `values`."""
        return special.expit(values)

    def log_expit(self, values: Any) -> Any:
        """Return the logarithm of the logistic sigmoid of `values`."""
        return special.log_expit(values)

    def entr(self, values: Any) -> Any:
        """Return `-x * log(x)` for each x of `values`, which is 0 at 0."""
        return special.entr(values)


class TensorFunctions(ArrayFunctions):
    """The equivalents for float64 tensors. Each uses only operators that ONNX Runtime implements in float64."""

    def asarray(self, values: Any) -> Tensor:
        return values.double() if isinstance(values, Tensor) else torch.from_numpy(np.array(values, float))

    def log(self, values: Tensor) -> Tensor:
        return values.log()

    def maximum(self, values: Tensor, lower_bound: float) -> Tensor:
        return torch.maximum(values, self.asarray(lower_bound))

    def amax(self, values: Tensor, axis: int) -> Tensor:
        return values.amax(axis)

    def greater(self, values: Tensor, threshold: Any) -> Tensor:
        # A threshold is often one case's score. Another runtime's last bit must not change the decision on a tie.
        threshold = np.asarray(threshold, float)
        return values > self.asarray(threshold + _TIE_TOLERANCE * np.abs(np.nan_to_num(threshold)))

    def stack(self, arrays: Sequence[Tensor], axis: int) -> Tensor:
        return torch.stack(list(arrays), axis)

    def einsum(self, subscripts: str, *operands: Any) -> Tensor:
        return torch.einsum(subscripts, *map(self.asarray, operands))

    def interp(self, values: Tensor, knots: np.ndarray, knot_values: np.ndarray) -> Tensor:
        slopes = np.append(np.diff(knot_values) / np.diff(knots), 0)
        values = self.maximum(values, knots[0])
        indices = (values[:, None] >= self.asarray(knots)).long().sum(1) - 1
        starts, start_values, slope = (self.asarray(table)[indices] for table in (knots, knot_values, slopes))
        return start_values + slope * (values - starts)

    def softmax(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def expit(self, values: Tensor) -> Tensor:
        return self.log_expit(values).exp()

    def log_expit(self, values: Tensor) -> Tensor:
        return -self.maximum(-values, 0) - (1 + (-values.abs()).exp()).log()

    def entr(self, values: Tensor) -> Tensor:
        return -values * self.maximum(values, 1e-300).log()


def get_array_functions(array: Any) -> ArrayFunctions:
    """Return the functions that suit `array`, such as a prediction's `probabilities`. It is a tensor during export."""
    return TensorFunctions() if isinstance(array, Tensor) else ArrayFunctions()
