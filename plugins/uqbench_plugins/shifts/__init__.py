"""Corruptions of the test images, each at three strengths (after Hendrycks and Dietterich 2019)."""

from collections.abc import Iterator
from typing import Any

from uqbench import ShiftSpec, hookimpl

_SHIFTS: list[tuple[str, str, tuple[float, ...], tuple[Any, ...]]] = [
    ("noise", "Gaussian noise, with standard deviation", (0.03, 0.08, 0.18), ()),
    ("blur", "Gaussian blur, with sigma relative to the image width of", (0.01, 0.02, 0.045), ()),
    ("contrast", "Contrast multiplied by", (0.7, 0.45, 0.2), ()),
    ("resolution", "Resolution multiplied by", (0.5, 0.25, 0.125), ()),
    ("gamma", "Gamma correction, inverted for half of the images, with exponent", (1.25, 1.6, 2.2), ()),
    ("compression", "JPEG compression, with quality", (50, 20, 8), ()),
    ("bias-field", "A smooth gain field, with log standard deviation", (0.1, 0.25, 0.5), ("mr", "xray")),
    ("speckle", "Multiplicative noise, with log standard deviation", (0.1, 0.25, 0.5), ("ultrasound",)),
    (
        "stain",
        "Haematoxylin and eosin scaled by random factors, with log standard deviation",
        (0.1, 0.25, 0.5),
        ("histology",),
    ),
    ("ct-kernel", "A sharper reconstruction kernel, which adds fine detail with gain", (1, 2.5, 5), ("ct",)),
    ("ct-dose", "Ramp-filtered noise of a lower dose, with standard deviation", (0.02, 0.05, 0.1), ("ct",)),
]
"""Each shift's name, description (which the strengths complete), strengths and modalities (empty for any)."""


@hookimpl
def uqbench_shifts() -> Iterator[ShiftSpec]:
    for name, description, strengths, modalities in _SHIFTS:
        module_name = "scanners" if modalities else "general"
        summary = f"{description} {', '.join(map(str, strengths))}."
        if modalities:
            summary += f" For {' and '.join(modalities)}."
        yield ShiftSpec(
            name,
            summary,
            f"{__name__}.{module_name}:apply_{name.replace('-', '_')}",
            strengths=strengths,
            modalities=modalities,
            geometries=("image", "volume"),
            replaceable=True,
        )
