"""The order and direction of the spatial axes that a trained model takes."""

from uqbench.util.errors import UqbenchError

_STORED_AXES = {2: "YX", 3: "SPL"}
"""For a volume, the direction in which each index grows, as `nibabel.aff2axcodes` spells it."""
_OPPOSITES = str.maketrans("RAI", "LPS")


def parse_axes(code: str, axis_count: int) -> tuple[list[int], list[int]]:
    """Return the permutation that takes stored axes to those of `code`, and the axes to reverse after it."""
    stored_code = _STORED_AXES[axis_count]
    letters = code.upper() or stored_code
    forward_letters = letters.translate(_OPPOSITES)
    if sorted(forward_letters) != sorted(stored_code):
        expected = "one letter each of R or L, A or P, and S or I, such as RAS" if axis_count == 3 else "yx or xy"
        raise UqbenchError(f"model.axes is {code!r}; for {axis_count} spatial axes, expected {expected}.")
    permutation = [stored_code.index(letter) for letter in forward_letters]
    return permutation, [axis for axis in range(axis_count) if letters[axis] != forward_letters[axis]]
