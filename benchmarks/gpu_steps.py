"""Run gpu.py's timings, on a GPU if there is one: gpu_steps.py headline|workers LIDC_CROPS, or sweep|epochs."""

import sys

import torch
import whole
from common import PlainNetwork, print_comparison, time_call
from torch.utils.data import BatchSampler, RandomSampler

from uqbench.pipeline.job_builder import JobBuilder
from uqbench.pipeline.request import Request
from uqbench.training.trainer import Trainer

REPEAT_COUNT = 4


def compare_workers(crops_directory: str) -> None:
    """Check that the headline's metrics are identical with --workers=1."""
    assert whole.time_headline(crops_directory)[1] == whole.time_headline(crops_directory, "--workers=1")[1]


def compare_epoch(model: str, image_size: int) -> None:
    """Time an epoch against a loop with device-resident images, half precision, channels-last and a fused optimiser.

    Only uqbench's epoch includes rendering, augmentation and the early-stopping set.
    """
    settings = {"train.size": image_size, "split.folds": 1, "model.pretrained": False, "data.patients": 600}
    job = JobBuilder().build_job(Request(model, "softmax", "phantom", settings | {"train.batch_size": 64}))
    engine = job.make_engine()
    data = engine.make_fold(0, job.output_directory).spec.data
    network = engine.factory.build(0, skip_pretrained=False)
    plain_network = PlainNetwork(network, tuned=True).train()
    trainer = Trainer(network, data, job.plan.train, engine.hardware, 0)
    images = data.train.images.batch(torch.arange(len(data.train)))
    optimizer = torch.optim.AdamW(plain_network.parameters(), fused=True)

    def run_plain_epoch() -> float:
        for indices in BatchSampler(RandomSampler(range(len(images))), 64, drop_last=False):
            optimizer.zero_grad()
            batch = torch.tensor(indices).to(images.device, non_blocking=True)
            loss = torch.nn.functional.cross_entropy(plain_network(images[batch]), data.train.labels[batch])
            loss.backward()
            optimizer.step()
        return loss.item()

    seconds = time_call(lambda: trainer.run_epoch(0), REPEAT_COUNT)[0]
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, deterministic=False):
        plain_seconds = time_call(run_plain_epoch, REPEAT_COUNT)[0]
    print_comparison(
        f"An epoch of {model} on {len(images)} images at {image_size} px", "a tuned loop", seconds, plain_seconds
    )


def compare_epochs() -> None:
    compare_epoch("resnet18", 64)
    compare_epoch("timm:resnet50", 224)


if __name__ == "__main__":
    {
        "headline": whole.compare_headline,
        "workers": compare_workers,
        "sweep": lambda: whole.compare_sweep(3, ["tuned"]),
        "epochs": compare_epochs,
    }[sys.argv[1]](*sys.argv[2:])
