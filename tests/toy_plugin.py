"""A model and a dataset small enough to train in a fraction of a second."""

from dataclasses import dataclass

import numpy as np
from torch import nn

from uqbench import DatasetSpec, ModelSpec, hookimpl, option
from uqbench.data import Case, Dataset
from uqbench.nn import Network, Stage, default_head


@dataclass(frozen=True)
class BlobOptions:
    patients: int = option(80, "Number of patients.")
    each: int = option(3, "Number of cases per patient.")
    classes: int = option(2, "Number of classes.")
    channels: int = option(1, "Number of image channels.")
    names: str = option("", "Class names, separated by slashes; overrides data.classes.")
    noise: float = option(0.4, "Standard deviation of the brightness, relative to the distance between classes.")
    unlabelled: int = option(0, "Number of initial cases that have no label.")


@dataclass(frozen=True)
class ToyOptions:
    dropout: float = option(0.2, "Dropout rate before the linear head.")


def load_blobs(options, source):
    """Generate noise images whose mean brightness depends on the class. The classes overlap."""
    rng = np.random.default_rng(0)
    class_names = options.names.split("/") if options.names else [f"c{index}" for index in range(options.classes)]
    case_count = options.patients * options.each
    labels = rng.permutation(case_count) % len(class_names)
    brightness = (labels + 1 + rng.normal(0, options.noise, case_count)) * 255 / (len(class_names) + 1)
    images = brightness[:, None, None, None] + rng.normal(0, 20, (case_count, 28, 28, options.channels))
    cases = []
    for index, label in enumerate(labels):
        class_name = None if index < options.unlabelled else class_names[label]
        cases.append(Case(f"secret-case-{index:04}", class_name, f"secret-patient-{index // options.each}"))
    return Dataset(cases=cases, images=images.clip(0, 255).astype(np.uint8), classes=class_names, size=28)


def build_toy_network(options, task):
    first_stage = nn.Sequential(nn.Conv2d(task.channels, 8, 3, stride=3), nn.BatchNorm2d(8), nn.ReLU())
    second_stage = nn.Sequential(nn.Conv2d(8, 16, 3, stride=2), nn.BatchNorm2d(16), nn.ReLU())
    body = nn.Sequential(first_stage, second_stage, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return Network(task, body, default_head(16, task.classes, options.dropout), [Stage("0", 8), Stage("1", 16)])


@hookimpl
def uqbench_datasets():
    return [DatasetSpec("blobs", "Toy data.", load_blobs, BlobOptions)]


@hookimpl
def uqbench_models():
    recipes = {"default": {"train.epochs": 4, "train.lr": 0.02, "train.batch_size": 32}}
    return [ModelSpec("toy", "A toy model.", build_toy_network, ToyOptions, recipes=recipes)]
