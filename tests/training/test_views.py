"""Cropping, resizing and preprocessing of stored images."""

import numpy as np
import pytest
import torch
from support import load_prepared_dataset, make_texture, save_image

from uqbench.config.core_options import SplitOptions
from uqbench.data import Case, Dataset
from uqbench.data.split import make_split
from uqbench.nn import Method
from uqbench.training.device import DeviceConfig
from uqbench.training.image_renderer import ImageRenderer

CPU = DeviceConfig(torch.device("cpu"))


def render_views(stored_images, view_fractions, size=64, shift_pixels=0.0):
    """Return the views of `stored_images`, translated by `shift_pixels` on both axes, with values from 0 to 255."""
    warp = torch.eye(3)
    warp[:2, 2] = 2 * shift_pixels / size
    images = ImageRenderer(stored_images[:, None], view_fractions, (0, 255), size, CPU).get_images().warped(warp)
    return images.batch(torch.arange(len(stored_images)))[:, 0].numpy() * 255


@pytest.mark.parametrize("width", [64, 128, 400])
def test_subpixel_shift_preserves_sharpness(width):
    stored_images = np.stack([make_texture(seed, width) for seed in range(4)])

    def measure_sharpness(shift_pixels):
        return np.diff(render_views(stored_images, [1.0] * 4, shift_pixels=shift_pixels), axis=2).std()

    assert measure_sharpness(0.25) == pytest.approx(measure_sharpness(0), rel=0.1 if width > 64 else 0.03)


def test_small_view_is_cropped_before_downscaling():
    stored_images = np.random.default_rng(0).integers(256, size=(2, 512, 512), dtype=np.uint8)
    small_view, full_view = render_views(stored_images, [1 / 8, 1.0])
    assert small_view == pytest.approx(stored_images[0, 224:288, 224:288], abs=0.05)
    assert full_view.std() < stored_images.std() / 7  # Each pixel averages 8 x 8 pixels, so there is no aliasing.


def test_large_images_use_micro_batches_on_the_cpu():
    assert [CPU.count_micro_batches(64 * size**2) for size in (64, 128, 512)] == [1, 1, 16]


def test_image_transforms_apply_to_ood_images(toy):
    """Both datasets are samples of one population, so only a difference in preprocessing could separate them."""
    for index in range(160):
        dataset_name = ("internal", "other")[index % 2]
        label = "ab"[index // 2 % 2]
        save_image(f"{dataset_name}/{label}/{index}.png", make_texture(index, 48) // 3)

    class Brightness(Method):
        uncertainty = "brightness"

        def sampler(self, fold):
            sample = super().sampler(fold)

            def sample_with_brightness(images):
                return sample(images).revised(scores={"brightness": images.map(lambda batch: batch.mean((1, 2, 3)))})

            return sample_with_brightness

    arguments = {"data": "folder", "data_root": "internal", "ood": "folder", "ood_root": "other", "folds": 2}
    result = toy(Brightness, transforms=["retinex"], settings={"data.size": 32}, **arguments)
    auroc = result.record["ood"]["auroc"]
    assert auroc["low"] < 0.5 < auroc["high"]


def test_split_is_independent_of_size_and_transforms():
    for index in range(40):
        save_image(f"images/{'ab'[index % 2]}/{index}.png", make_texture(index, 150))
    for index in range(8):
        save_image(f"images/{'ab'[index % 2]}/copy{index}.jpg", np.rot90(make_texture(index, 150)), quality=60)
    splits = [
        make_split(load_prepared_dataset("folder", "images", {"data.size": size}, transforms), SplitOptions())
        for size, transforms in ((28, []), (128, []), (64, ["retinex"]))
    ]
    assert len({split.summarise()["fingerprint"] for split in splits}) == 1
    assert len(set(splits[0].unit_ids)) == 40


def test_rejects_a_view_of_zero(toy):
    data = Dataset(cases=[Case("x", "a", view=0)], images=[make_texture(0)], classes="ab")
    with pytest.raises(Exception, match="the view of x must be above 0"):
        toy(data=data)
