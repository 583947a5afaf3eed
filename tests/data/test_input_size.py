"""The default edge length of the user's images."""

import numpy as np
import pytest
from support import load_prepared_dataset, save_image

from uqbench import UqbenchError


def write_images(shapes):
    rng = np.random.default_rng(0)
    for index, shape in enumerate(shapes):
        save_image(f"images/{'ab'[index % 2]}/{chr(97 + index)}.png", rng.integers(0, 256, shape, dtype=np.uint8))


@pytest.mark.parametrize(
    ("shapes", "settings", "expected"),
    [
        ([(28, 28)] * 4, {}, 64),
        ([(40, 150)] * 4, {}, 160),
        ([(96, 96)] * 3 + [(400, 400)], {}, 96),
        ([(300, 400)] * 4, {}, 224),
        ([(300, 400)] * 4, {"data.size_range": "64,512"}, 416),
        ([(300, 400)] * 4, {"data.size": 48}, 48),
        ([(300, 400)] * 4, {"data.shorter": 144}, 144),
    ],
)
def test_size_follows_the_images_within_its_range(shapes, settings, expected):
    write_images(shapes)
    data = load_prepared_dataset("folder", "images", settings)
    assert data.images.shape[2:] == (expected, expected)
    assert data.traits.size == expected


def test_reversed_size_range_is_rejected():
    write_images([(28, 28)] * 4)
    with pytest.raises(UqbenchError, match=r"data\.size_range must be LOW,HIGH .* got 224,64"):
        load_prepared_dataset("folder", "images", {"data.size_range": "224,64"})
