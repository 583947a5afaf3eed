"""Measure a training step's fraction of the peak bf16 matrix throughput: python benchmarks/step.py [profile]

The step is ResNet-18's on 64 images at 64 px, with augmentation and the optimiser.
Its floating-point operations are counted on torch's standard layers.
It uses torch's default thread count; a worker process has OMP_NUM_THREADS=1.
"""

import sys

import numpy as np
import torch
from common import PlainNetwork, time_call, train_fold
from torch.utils.flop_counter import FlopCounterMode

from uqbench.nn import draw_warps
from uqbench.training.trainer import Trainer
from uqbench.util import process

BATCH_SIZE = 64
MATRIX_SIZE = 2048


def measure_peak_flops() -> float:
    """Return the floating-point operations per second of a large bf16 matrix product."""
    matrix = torch.randn(MATRIX_SIZE, MATRIX_SIZE).bfloat16()
    return 2 * MATRIX_SIZE**3 / time_call(lambda: matrix @ matrix, 20)[0]


def main(*, profile: bool) -> None:
    process.configure_process()
    engine, fold = train_fold("softmax")
    network = engine.factory.build(0, skip_pretrained=False).train()
    indices = torch.arange(BATCH_SIZE)
    warps = draw_warps(fold.spec.data.augmentation, BATCH_SIZE, np.random.default_rng(0))
    with FlopCounterMode(display=False) as flop_counter:
        PlainNetwork(network, tuned=False)(fold.train.images.batch(indices)).sum().backward()
    trainer = Trainer(network, fold.spec.data, engine.plan.train, engine.hardware, 0)

    def run_step() -> None:
        trainer.train_on_batch(trainer.images.batch(indices, warps), trainer.targets[indices], 1e-4, 0.5)

    peak_flops = measure_peak_flops()
    seconds = time_call(run_step, 30)[0]
    utilisation = flop_counter.get_total_flops() / seconds / peak_flops
    print(
        f"A step takes {1000 * seconds:.0f} ms: {utilisation:.0%} of {peak_flops / 1e9:.0f} GFLOP/s, "
        f"threads: {torch.get_num_threads()}"
    )
    if profile:
        with torch.profiler.profile(record_shapes=True) as profiler:
            time_call(run_step, 10)
        for group_by_shape in (False, True):
            averages = profiler.key_averages(group_by_shape)
            print(averages.table("self_cpu_time_total", row_limit=25, max_name_column_width=40))


if __name__ == "__main__":
    main(profile=len(sys.argv) > 1)
