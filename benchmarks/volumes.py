"""Time training on volumes, and their preparation: python benchmarks/volumes.py [epoch] [large]

epoch: ResNet-18 in 3D on `phantom3d`, against MONAI's cached pipeline with the same network and augmentation.
large: the time and memory that preparing CT-sized NIfTI files and training on them take.
"""

import copy
import functools
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from common import print_comparison, time_call
from torch.utils.data import DataLoader

from uqbench.pipeline.job import Job
from uqbench.pipeline.job_builder import JobBuilder
from uqbench.pipeline.request import Request
from uqbench.training.trainer import Trainer
from uqbench.util import process


def make_monai_loader(job: Job, rows: np.ndarray) -> DataLoader:
    """Return a loader of the job's `rows`, with MONAI's equivalent of the dataset's augmentation."""
    from monai import data, transforms

    augmentation = job.data.traits.augmentation
    steps = [
        transforms.ScaleIntensityRanged("image", *job.data.traits.window, 0, 1, clip=True),
        *(transforms.RandFlipd("image", 0.5, axis) for axis in range(3)),
        *(transforms.RandRotate90d("image", 0.75, spatial_axes=axes) for axes in ((0, 1), (0, 2))),
        transforms.RandAffined(
            "image",
            [32] * 3,
            1.0,
            (math.radians(augmentation.degrees), 0, 0),
            translate_range=[40 * augmentation.shift] * 3,
            padding_mode="border",
            cache_grid=True,
        ),
    ]
    cases = [{"image": np.array(job.data.images[row]), "label": job.data.labels[row]} for row in rows]
    dataset = data.CacheDataset(cases, transforms.Compose(steps), progress=False)
    return data.DataLoader(dataset, batch_size=job.plan.train.batch_size, shuffle=True, drop_last=True)


def run_monai_epoch(network: torch.nn.Module, optimizer: torch.optim.Optimizer, loader: DataLoader) -> None:
    for batch in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(batch["image"]), batch["label"]).backward()
        optimizer.step()


def compare_epoch() -> None:
    process.configure_process()
    job = JobBuilder().build_job(Request("resnet18", "softmax", "phantom3d", {"split.folds": 1, "data.patients": 160}))
    engine = job.make_engine()
    network = engine.factory.build(0, skip_pretrained=False)
    rows = job.split.folds[0].train
    trainer = Trainer(copy.deepcopy(network), engine.make_fold(0, Path()).spec.data, job.plan.train, engine.hardware, 0)
    seconds = time_call(lambda: trainer.run_epoch(0), 3)[0]
    loader = make_monai_loader(job, rows)
    for peer_name, half_dtype in (("MONAI, as documented", None), ("MONAI, with bf16", network.half_type)):
        peer_network = copy.deepcopy(network).train()
        peer_network.half_type = half_dtype
        optimizer = torch.optim.AdamW(peer_network.parameters())
        peer_seconds = time_call(functools.partial(run_monai_epoch, peer_network, optimizer, loader), 2)[0]
        peer_seconds *= len(rows) / len(loader) / loader.batch_size  # The loader drops the last incomplete batch.
        print_comparison(f"An epoch of {len(rows)} cubes", peer_name, seconds, peer_seconds)


def measure_command(*arguments: object) -> str:
    """Run a uqbench command, and format its duration and the peak total memory of it and its workers."""
    import psutil

    start_time = time.perf_counter()
    peak_bytes = 0
    command = psutil.Popen([sys.executable, "-m", "uqbench", *map(str, arguments)], stdout=subprocess.DEVNULL)
    while command.poll() is None:
        try:
            process_tree = (command, *command.children(recursive=True))
            peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in process_tree))
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.05)
    assert not command.returncode
    return f"{time.perf_counter() - start_time:.0f} s, {peak_bytes / 1e9:.1f} GB"


def measure_large_volumes() -> None:
    import SimpleITK as sitk

    rng = np.random.default_rng(0)
    noise = rng.integers(-20, 20, (200, 512, 512), np.int16)
    with tempfile.TemporaryDirectory() as directory:
        os.environ["UQBENCH_CACHE"] = f"{directory}/cache"
        data_root = Path(directory, "scans")
        for index in range(200):
            blocks = rng.integers(-1000, 400, (25, 16, 16), np.int16).repeat(32, 2).repeat(32, 1).repeat(8, 0)
            image = sitk.GetImageFromArray(blocks + noise)
            image.SetSpacing((0.7, 0.7, 1.5))
            image.SetDirection((-1, 0, 0, 0, -1, 0, 0, 0, 1))
            class_directory = data_root / "ab"[index % 2]
            class_directory.mkdir(parents=True, exist_ok=True)
            sitk.WriteImage(image, class_directory / f"{index}.nii")
            if index + 1 in (50, 200):
                cost = measure_command("data", "prepare", "folder", "--data-root", data_root)
                print(f"| {index + 1} volumes | prepare | {cost} |", flush=True)
        run_flags = ("--model", "resnet18", "--uq", "softmax", "--epochs", 1, "--folds", 1, "--out", directory)
        print(f"| 200 volumes | a run of one epoch | {measure_command('run', '--data', 'folder', *run_flags)} |")


BENCHMARKS = {"epoch": compare_epoch, "large": measure_large_volumes}

if __name__ == "__main__":
    for name in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[name]()
