"""Every hook a plugin can implement.

A plugin is a module named in the `uqbench` entry-point group. Each hook takes no arguments, is called once
when uqbench starts, and returns declarations; those of all plugins are merged. Keep the module quick to import:
name factories as `"package.module:name"`, so that listing and help never import torch.
"""

from collections.abc import Iterable

import pluggy

from uqbench.config.specs import DatasetSpec, ListenerSpec, MethodSpec, MetricSpec, ModelSpec, ShiftSpec, TransformSpec

hookspec = pluggy.HookspecMarker("uqbench")
hookimpl = pluggy.HookimplMarker("uqbench")


@hookspec
def uqbench_datasets() -> Iterable[DatasetSpec]:
    """Declare datasets for `--data`: cases and their images, `[height, width]` or `[height, width, channels]`."""
    raise NotImplementedError


@hookspec
def uqbench_models() -> Iterable[ModelSpec]:
    """Declare models for `--model`: a body from images to `[cases, features]`, and a head from features to logits."""
    raise NotImplementedError


@hookspec
def uqbench_methods() -> Iterable[MethodSpec]:
    """Declare uncertainty methods for `--uq`, which output log-probabilities `[samples, cases, classes]`."""
    raise NotImplementedError


@hookspec
def uqbench_metrics() -> Iterable[MetricSpec]:
    """Declare metrics. Every run is scored on all metrics, each with a bootstrap interval."""
    raise NotImplementedError


@hookspec
def uqbench_transforms() -> Iterable[TransformSpec]:
    """Declare transforms for `--transform`: of training batches, of every image, or of PET and CT volumes."""
    raise NotImplementedError


@hookspec
def uqbench_shifts() -> Iterable[ShiftSpec]:
    """Declare corruptions of the test images for `--shift`."""
    raise NotImplementedError


@hookspec
def uqbench_listeners() -> Iterable[ListenerSpec]:
    """Declare listeners for `--listener`, which are notified of a run's start, epochs and result."""
    raise NotImplementedError
