"""Compares training recipes for `breast-us` on BUSI's validation cases, and on simulated shifts of them.

    python benchmarks/recipe.py DATA_ROOT [--device cuda] [--seeds 3] [CANDIDATE ...]

A candidate is a name in `CANDIDATES`, or settings such as `train.steps=500,train.lr=1e-3`. The other sites are held
out, and neither they nor BUSI's test cases are predicted. No shift is one of the randomisation's own operations.
"""

import argparse
import dataclasses
import logging
import time
from collections.abc import Callable

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor
from torch.nn import functional as F

from uqbench.config.run_config import make_run_config
from uqbench.data import prepare
from uqbench.data.split import make_split
from uqbench.nn import Network
from uqbench.pipeline.engine import Engine
from uqbench.training.device import select_device
from uqbench.training.trainer import Trainer
from uqbench_plugins.shifts.general import apply_compression, apply_resolution

BASE_SETTINGS = {
    "split.folds": 5,
    "split.validation": 0.3,  # More cases than the default, for a less noisy comparison.
    "data.size": 128,
    "train.randomise": "auto",
    "train.steps": 300,
    "train.batch_size": 16,
    "train.lr": 5e-4,
    "train.average": 0,
    "model.dropped_stages": 1,
    "model.fixed_stages": 0,
}
CANDIDATES = {
    "not-randomised": "train.randomise=none",
    "randomised": "train.randomise=auto",
    "4-stages": "model.dropped_stages=0",
    "wider-zoom": "range.zoom_out=1.6",
    "wider-zoom-fixed-stage": "range.zoom_out=1.6,model.fixed_stages=1",
    "900-steps-fixed-stage": "train.steps=900,model.fixed_stages=1",
    "900-steps-smaller-zoom": "train.steps=900,model.fixed_stages=1,range.zoom_out=1.8,range.zoom_in=1.3",
    "900-steps-averaged": "train.steps=900,model.fixed_stages=1,train.lr=2e-4,train.average=0.5",
}


def reframe_images(images: Tensor, left: float, right: float, top: float, bottom: float) -> Tensor:
    """Add a black margin of these fractions of the width, or crop it if negative, and resize to the original size."""
    margins = [round(fraction * images.shape[-1]) for fraction in (left, right, top, bottom)]
    return F.interpolate(F.pad(images, margins), images.shape[2:], mode="bilinear", antialias=True)


def attenuate_with_depth(images: Tensor) -> Tensor:
    return images * torch.linspace(1.2, 0.35, images.shape[-2], device=images.device)[:, None]


def apply_median_filter(images: Tensor) -> Tensor:
    """Imitate a scanner's speckle reduction."""
    windows = F.pad(images, [1] * 4, mode="replicate").unfold(2, 3, 1).unfold(3, 3, 1)
    return windows.flatten(-2).sort().values[..., 4]


SHIFTS: dict[str, Callable[[Tensor], Tensor]] = {
    "margin": lambda images: reframe_images(images, 0.1, 0.1, 0.05, 0.4),
    "crop": lambda images: reframe_images(images, -0.08, -0.08, 0, -0.3),
    "attenuation": attenuate_with_depth,
    "s-curve": lambda images: torch.sigmoid(9 * (images - 0.45)),
    "median": apply_median_filter,
    "resolution": lambda images: apply_resolution(None, images, 0.4, torch.empty(0)),
    "jpeg": lambda images: apply_compression(None, images, 15, torch.empty(0)),
}


@torch.no_grad()
def score_images(network: Network, images: Tensor, labels: np.ndarray) -> list[float]:
    """Return the accuracy, the NLL and the mean one-against-rest AUROC."""
    logits = torch.cat([network(batch) for batch in images.split(32)])
    probabilities = logits.cpu().double().softmax(1).numpy()
    return [
        np.mean(probabilities.argmax(1) == labels),
        -np.log(probabilities[np.arange(len(labels)), labels]).mean(),
        roc_auc_score(labels, probabilities, multi_class="ovr"),
    ]


def measure_candidate(candidate: str, seed: int, arguments: argparse.Namespace) -> np.ndarray:
    """Train on fold `seed`. Return the scores without a shift, their means over shifts, and the training seconds."""
    settings = BASE_SETTINGS | dict(text.split("=") for text in CANDIDATES.get(candidate, candidate).split(","))
    ranges = {key.partition(".")[2]: float(settings.pop(key)) for key in list(settings) if key.startswith("range.")}
    plan = make_run_config(arguments.model, "softmax", "breast-us", settings, seed=seed)
    data, _ = prepare.load_dataset(plan, arguments.data_root, False)
    other_sites = sorted({metadata["site"] for metadata in data.columns["meta"]} - {"busi"})
    split = make_split(data, plan.split, [f"site={site}" for site in other_sites])
    engine = Engine(plan, data, split, select_device(arguments.device))
    fold_index = seed % len(split.folds)
    training_data = engine.make_train_spec(fold_index).data
    training_data = dataclasses.replace(training_data, stop=training_data.stop.take(slice(2)))  # It only costs time.
    if ranges:
        randomisation = dataclasses.replace(training_data.randomisation, **ranges)
        training_data = dataclasses.replace(training_data, randomisation=randomisation)
    network = engine.factory.build(seed, skip_pretrained=False)
    trainer = engine.factory.get_source().create_trainer(
        network, training_data, lambda *inputs: Trainer(*inputs, plan.train, engine.hardware, seed)
    )
    start_time = time.perf_counter()
    trainer.run(candidate, lambda metrics: None)
    seconds = time.perf_counter() - start_time
    rows = split.folds[fold_index].validation
    images = engine.get_images(rows, fold_index).batch(torch.arange(len(rows)))
    shifted_scores = {name: score_images(network, shift(images), data.labels[rows]) for name, shift in SHIFTS.items()}
    if arguments.verbose:
        print(len(rows), *(f"{name} {scores[0]:.3f}" for name, scores in shifted_scores.items()), sep=", ")
    clean_scores = score_images(network, images, data.labels[rows])
    return np.array([*clean_scores, *np.mean(list(shifted_scores.values()), 0), seconds])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_root")
    parser.add_argument("candidates", nargs="*", help="range.NAME=VALUE sets a field of the Randomisation")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--model", default="resnet18")
    parser.add_argument("--seeds", type=int, default=1, help="the number of networks, each on another fold")
    parser.add_argument("--verbose", action="store_true", help="print the accuracy under each shift")
    arguments = parser.parse_intermixed_args()
    logging.disable(logging.WARNING)
    print("| Candidate | Accuracy | NLL | AUROC | Shifted: accuracy | NLL | AUROC | Seconds |\n|" + " --- |" * 8)
    for candidate in arguments.candidates or CANDIDATES:
        *scores, seconds = np.mean(
            [measure_candidate(candidate, seed, arguments) for seed in range(arguments.seeds)], 0
        )
        print(f"| {candidate} |", *(f"{score:.3f} |" for score in scores), f"{seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
