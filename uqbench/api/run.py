"""`uqbench run`: train and score one model and method on one dataset."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from uqbench.config.defaults import DEFAULT_DATA, DEFAULT_METHOD, DEFAULT_MODEL
from uqbench.config.run_config import Settings
from uqbench.pipeline import inline_plugins, scheduler
from uqbench.pipeline.job_builder import JobBuilder
from uqbench.pipeline.request import External, OodRoot, Request
from uqbench.results.result import Result


def run(
    model: Any = DEFAULT_MODEL,
    uq: Any = DEFAULT_METHOD,
    data: Any = DEFAULT_DATA,
    *,
    data_root: str | Path | None = None,
    settings: Settings | None = None,
    recipe: str = "default",
    epochs: int | None = None,
    folds: int | None = None,
    split: str | None = None,
    seed: int = 0,
    transforms: Sequence[str] = (),
    shift: bool = False,
    hold_out: str | Sequence[str] = (),
    external: External = None,
    ood: str | Sequence[str] | None = None,
    ood_root: OodRoot = None,
    listeners: Sequence[str] = (),
    wandb: bool = False,
    device: str = "auto",
    out: str | Path = ".",
    download: bool = False,
    validate: bool = False,
    trained: bool = False,
    checkpoint: str | Path | Sequence[str | Path] | None = None,
    classes: str | Sequence[str] | None = None,
    workers: int | None = None,
) -> Result:
    """Train and score one model and method on one dataset, and add the result to its leaderboard.

    model: a name, a `ModelSpec`, a torch module or "FILE.py:factory".
    uq: a method's name, several names joined by "+", a `MethodSpec`, a `Method`, or a list of those.
    data: a name, a `DatasetSpec`, a `Dataset`, a DataFrame, a tuple or dict of arrays, or a torch Dataset.
    data_root: the file or directory of the dataset. For a DataFrame, the directory that its paths are relative to.
    settings: the options that `--set` takes, as in `{"model.depth": 50}`.
    recipe: the name of a group of settings, such as "paper". `settings` overrides it.
    epochs: the setting `train.epochs`.
    folds: the number of grouped folds; 1 is an 80/10/10 split. The default is the official split, or else 5.
    split: "group", or "image" to measure the effect of a split that leaks patients.
    seed: the seed of training and sampling. It does not affect the split.
    transforms: the names of the transforms to apply.
    shift: whether to also score corrupted test images.
    hold_out: "COLUMN=VALUE" to hold those cases out as an external set, or "COLUMN" to hold out each value in turn.
    external: the path of each external set, by name.
    ood: the names of the datasets on which to score out-of-distribution detection.
    ood_root: the root of the `ood` datasets, or a mapping from their names to their roots.
    listeners: the names of the listeners to notify.
    wandb: whether to also log to Weights & Biases.
    device: "auto", "cpu", "cuda" or "mps".
    out: the directory that contains `runs/` and `leaderboards/`.
    download: whether to download the dataset if it is missing.
    validate: whether to score only validation cases and record nothing, to tune settings without seeing a test score.
    trained: whether to score a torch module with its current weights. It needs `classes`, unless in-memory `data`
        defines their order.
    checkpoint: a file of trained weights to score, or several for an ensemble. It needs `classes` as `trained` does.
    classes: a trained model's classes, in the order of its outputs. The model is then scored without training, on the
        dataset's own test split.
    workers: the number of networks to train in parallel, which does not affect the result.
    """
    with inline_plugins.register_objects(locals(), join_methods=True) as arguments:
        job = JobBuilder().build_job(Request.from_arguments(arguments))
        return scheduler.run_job(job, workers, validate=validate)
