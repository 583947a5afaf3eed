"""Measure how resampling shifts the validation cases' mean probability: python benchmarks/views.py MODEL DATA ROOT"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from uqbench.config.run_config import make_run_config
from uqbench.data import Augmentation, prepare
from uqbench.data.split import make_split
from uqbench.nn import Images, Network, draw_warps
from uqbench.pipeline.engine import Engine
from uqbench.training.device import select_device

IMAGE_SIZE = 64


def compute_mean_probability(network: Network, images: Images) -> float:
    """Return the mean probability of class 1."""
    return images.map(network).softmax(1)[:, 1].mean().item()


def main(model: str, dataset_name: str, data_root: str) -> None:
    plan = make_run_config(model, "tta", dataset_name, {"train.size": IMAGE_SIZE})
    data, _ = prepare.load_dataset(plan, data_root, False)
    engine = Engine(plan, data, make_split(data, plan.split), select_device())
    images = engine.get_images(engine.split.folds[0].validation)
    rng = np.random.default_rng(0)
    half_pixel_warps = torch.eye(3).repeat(4, 1, 1)
    half_pixel_warps[:, :2, 2] = torch.tensor([[1, 1], [1, -1], [-1, 1], [-1, -1]]) / IMAGE_SIZE

    with tempfile.TemporaryDirectory() as fold_directory, torch.no_grad():
        fold = engine.make_fold(0, Path(fold_directory))
        baseline = compute_mean_probability(fold.network, images)
        for title, warps in {
            "Half a pixel, along each diagonal": half_pixel_warps,
            "Up to 2 degrees, 2% in scale and 1% in position": draw_warps(Augmentation(2, 0.02, 0.01), 16, rng),
            "Training's whole augmentation": draw_warps(data.traits.augmentation, 16, rng),
        }.items():
            changes = [compute_mean_probability(fold.network, images.warped(warp)) - baseline for warp in warps]
            print(f"{title}: {np.mean(changes):+.4f} on average, and at most {np.abs(changes).max():.4f}")
        print(f"tta: {engine.composition.fit_sampler(fold)(images).probabilities[:, 1].mean() - baseline:+.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
