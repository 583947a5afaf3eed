"""Augmentations of training batches, in addition to those that a dataset declares safe."""

from collections.abc import Iterator
from dataclasses import dataclass

from uqbench import TARGETS, NoOptions, TransformSpec, hookimpl, option

RESULT_VERSION = 1


@dataclass(frozen=True)
class ElasticOptions:
    strength: float = option(
        0.03, "Standard deviation of the displacements, as a fraction of the image width.", above=0, most=0.5
    )
    knots: int = option(5, "Number of control points along each axis.", least=2, most=64)


@dataclass(frozen=True)
class FlipOptions:
    vertical: bool = option(True, "Flip vertically as well as horizontally.")


@dataclass(frozen=True)
class ScaleOptions:
    most: float = option(0.2, "Maximum relative change of size.", above=0, most=1)


@dataclass(frozen=True)
class LesionOptions:
    share: float = option(0.25, "Fraction of training images that receive another case's lesion.", above=0, most=1)
    radius: float = option(
        0.7, "Radius of the pasted region, as a fraction of half the image width. It must cover a lesion.", above=0
    )


_TRANSFORMS: list[tuple[str, str, str, type]] = [
    ("rotate", "Rotation by 30, 60, 90 or 120 degrees, or none.", "Rotate", NoOptions),
    ("flip", "Random flips.", "Flip", FlipOptions),
    ("scale", "Random zoom.", "Scale", ScaleOptions),
    ("elastic", "Smooth random deformation.", "Elastic", ElasticOptions),
    ("lesion", "Pastes the central lesion of one training case onto another.", "Lesion", LesionOptions),
]


@hookimpl
def uqbench_transforms() -> Iterator[TransformSpec]:
    for name, summary, class_name, options_class in _TRANSFORMS:
        yield TransformSpec(
            name,
            summary,
            f"{__name__}.batches:{class_name}",
            options_class,
            geometries=("image", "volume"),
            targets=TARGETS[:1] if name == "lesion" else TARGETS,
        )
