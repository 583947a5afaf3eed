"""Time eight head methods, five folds and three seeds on frozen DINOv2-S, against one forward pass of its body.

python benchmarks/frozen.py LC25000
"""

import os
import sys
import tempfile
import time

import uqbench
from uqbench.config.run_config import make_run_config
from uqbench.data import prepare
from uqbench.nn import Task
from uqbench.pipeline.evaluator import Evaluator
from uqbench.training.device import select_device
from uqbench.util import process

MODEL = "timm:vit_small_patch14_dinov2.lvd142m"
METHODS = "softmax,temperature,mc-dropout,laplace,conformal,energy,mahalanobis,knn"
SETTINGS = {"model.frozen": True}


def estimate_one_pass_seconds(data_root: str) -> float:
    """Estimate the duration of the body's forward pass over the dataset, from every tenth image."""
    plan = make_run_config(MODEL, "softmax", "lc25000", SETTINGS)
    data = prepare.load_dataset(plan, data_root, False)[0]
    hardware = select_device()
    body = plan.model.make(Task(3, 3, plan.train.size)).body
    images = Evaluator(plan, data.traits, 3, hardware).get_renderer(data).get_images()
    sample = images.take(slice(0, None, 10))
    start_time = time.perf_counter()
    sample.map(lambda batch: body.encode(batch, hardware.half_dtype)).cpu()
    return (time.perf_counter() - start_time) * len(images) / len(sample)


def main(data_root: str) -> None:
    process.configure_process()
    with tempfile.TemporaryDirectory() as output_directory:
        os.environ.setdefault("UQBENCH_CACHE", f"{output_directory}/cache")
        grid = {"model": MODEL, "uq": METHODS, "data": "lc25000", "data_root": data_root, "settings": SETTINGS}
        # Exclude the start-up from the timings: imports, decoding and the duplicate search.
        uqbench.sweep(**grid, dry_run=True, out=output_directory)
        one_pass_seconds = estimate_one_pass_seconds(data_root)

        start_time = time.perf_counter()
        sweep = uqbench.sweep(**grid, seeds=3, out=output_directory)
        sweep_seconds = time.perf_counter() - start_time
        print(uqbench.to_frame(sweep)[["uq", "accuracy", "auroc", "ece", "uncertainty_auc"]].round(3))
        print(
            f"One pass, from a tenth: {one_pass_seconds:.0f} s. "
            f"The sweep: {sweep_seconds:.0f} s, or {sweep_seconds / one_pass_seconds:.2f} passes."
        )


if __name__ == "__main__":
    main(sys.argv[1])
