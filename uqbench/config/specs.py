"""The declarations that hooks return. They import no heavy library, and a factory is loaded on first use."""

import math
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from uqbench.config.options import NoOptions
from uqbench.util.errors import UqbenchError

Modality = Literal["ct", "mr", "xray", "ultrasound", "histology", "other"]
GEOMETRIES = ("image", "volume", "vector")
"""The `geometries` of a declaration that supports them all."""
TARGETS = ("one label", "several labels")
"""The `targets` of a declaration that supports both types of classification."""

Factory = str | Callable[..., Any]
"""A callable, or `"package.module:name"` to import it only when it is needed."""


def resolve_factory(factory: Factory) -> Callable[..., Any]:
    """Return the callable that `factory` is or names. Raise UqbenchError if it cannot be imported."""
    if not isinstance(factory, str):
        return factory
    try:
        return pkgutil.resolve_name(factory)
    except (ImportError, AttributeError) as error:
        raise UqbenchError(f"Cannot load {factory}: {error}") from error


@dataclass(frozen=True)
class Spec:
    """The fields of every declaration. The subclasses describe them, since only those are in the API reference."""

    name: str
    summary: str
    factory: Factory
    options: type = NoOptions
    citation: str = ""
    recipes: Mapping[str, Mapping[str, object]] = field(default_factory=dict)
    geometries: Sequence[str] = field(default=("image",), kw_only=True)
    targets: Sequence[str] = field(default=("one label",), kw_only=True)
    replaceable: bool = field(default=False, kw_only=True)


@dataclass(frozen=True)
class Download:
    """How to download a dataset.

    size: the download's size as text for the user, such as "about 1.2 GB".
    licence: the dataset's licence, such as "CC BY 4.0", which is shown before the download.
    fetch: `fetch(options, directory)` fills the directory. It is called again after an interruption.
    """

    size: str
    licence: str
    fetch: Factory


@dataclass(frozen=True)
class DatasetSpec(Spec):
    """Declares a dataset.

    In any declaration, a function may be given as `"package.module:name"`, and is then imported on first use.

    name: the value of `--data` that selects it.
    summary: one sentence for `uqbench list`.
    factory: `factory(options, source: uqbench.data.Source) -> uqbench.data.Dataset`.
    options: a dataclass whose fields, declared with `option`, are the settings `data.*`.
    citation: the publication to cite.
    recipes: named groups of settings, such as `{"paper": {"train.epochs": 15}}`. The recipe "default" always applies,
        and another when `--recipe` names it. Without `--recipe`, one named "on DATASET" applies on that dataset.
    layout: a description of what `--data-root` must contain. Without one, the dataset reads no files.
    download: how to download its files, if that is possible.
    export: `export(options, source, directory)` writes a compact copy that `factory` can read.
    read: `read(options, text)` returns, for `uqbench predict`, the images that the file name `text` refers to, as
        `factory` would make them: pairs of an image and its `Case.view`. By default the file is read as a viewer
        shows it.
    volumes: whether `factory` applies `Source.transforms`, the transforms that act on "volumes".
    modality: the imaging modality, which selects the applicable shifts.
    geometries, targets: not checked for a dataset; the `Dataset` that it returns determines both.
    replaceable: whether another plugin may declare the same name, and so replace this declaration.
    """

    layout: str = ""
    download: Download | None = None
    export: Factory | None = None
    read: Factory | None = None
    volumes: bool = False
    modality: Modality | None = None


@dataclass(frozen=True)
class ModelSpec(Spec):
    """Declares a model.

    name: the value of `--model` that selects it. A name such as "timm:NAME" declares a family: the text that the user
        writes after the colon sets the option `name`.
    factory: `factory(options, task: uqbench.nn.Task) -> uqbench.nn.Network`.
    options: a dataclass whose fields, declared with `option`, are the settings `model.*`.
    external: whether its weights may have been trained on the evaluation data. Its results are marked.
    trained: whether the network is scored as it is built, without training, on images from 0 to 1. Its results are
        marked as for `external`, and it needs a dataset with an official test split.
    configure: `configure(options)` returns the settings that its options imply, such as a checkpoint's input size.
        They override recipes, and the user's settings override them.
    inflates: whether a 2D model is by default inflated to take volumes in 3D.
    geometries: the inputs that it supports, among "image", "volume" and "vector". A run on any other is rejected before
        training. A model of images also takes volumes, in the form that `train.volumes` selects.
    targets: the labels that it supports, among "one label" and "several labels". A run on any other is rejected too.
    summary, citation, recipes, replaceable: as in `DatasetSpec`.
    """

    external: bool = False
    trained: bool = False
    configure: Factory | None = None
    inflates: bool = False


@dataclass(frozen=True)
class MethodSpec(Spec):
    """Declares an uncertainty method.

    name: the value of `--uq` that selects it.
    factory: `factory(options) -> uqbench.nn.Method`, usually the subclass itself.
    options: a dataclass whose fields, declared with `option`, are the settings `NAME.*`, also available as `uq.*`.
    needs: which of `fold.train` and `fold.stop` it reads. The data of an already trained model may lack them.
    geometries, targets: the data that it supports, as in `ModelSpec`.
    summary, citation, recipes, replaceable: as in `DatasetSpec`.
    """

    needs: Sequence[Literal["train", "stop"]] = field(default=(), kw_only=True)


@dataclass(frozen=True)
class TransformSpec(Spec):
    """Declares a transform.

    name: the value of `--transform` that selects it.
    factory: a function whose signature depends on `acts_on`.
    options: a dataclass whose fields, declared with `option`, are the settings `NAME.*`.
    acts_on: one of three values.
        For "batches", `factory(options) -> uqbench.nn.Transform`, which changes training batches on the device.
        For "images", `factory(options, image)` takes and returns floats `[channels, height, width]` from 0 to 1. It is
        applied to every image once, when the dataset is prepared.
        For "volumes", `factory(options, study)` takes and returns a `uqbench.data.Study`, in datasets with `volumes`.
    geometries, targets: the data that it supports, as in `ModelSpec`.
    summary, citation, recipes, replaceable: as in `DatasetSpec`.
    """

    acts_on: Literal["batches", "images", "volumes"] = "batches"


@dataclass(frozen=True)
class ShiftSpec(Spec):
    """Declares a corruption of the test images, for `--shift`.

    name: its name in `sets.shifts`.
    factory: `factory(options, images, strength, rows)` returns a corrupted batch. `images` is
        `[cases, channels, size, size]`, from 0 to 1. `rows` has a constant integer for each image: derive any noise
        from it, so that the result does not depend on the batch.
    options: a dataclass whose fields, declared with `option`, are the settings `NAME.*`.
    strengths: the values of `strength`, mildest first. Each makes one evaluation set.
    modalities: the modalities to which it applies; by default all.
    geometries: the inputs to which it applies. With "volume" it gets entire volumes, which have one more axis.
    recipes, targets: not used by a run.
    summary, citation, replaceable: as in `DatasetSpec`.
    """

    strengths: Sequence[float] = (1.0,)
    modalities: Sequence[Modality] = ()


@dataclass(frozen=True)
class ListenerSpec(Spec):
    """Declares a listener, which receives a run's events.

    name: the value of `--listener` that selects it.
    factory: `factory(options) -> uqbench.Listener`, usually the subclass itself.
    options: a dataclass whose fields, declared with `option`, are the settings `NAME.*`.
    geometries, targets: not checked for a listener.
    summary, citation, recipes, replaceable: as in `DatasetSpec`.
    """


@dataclass(frozen=True)
class MetricSpec(Spec):
    """Declares a metric.

    name: its key in the record, and the value of `--metric` that selects it.
    factory: `factory(rows: uqbench.scoring.Rows, weights)` returns one value for each column of `weights`.
        `weights` is `[groups, resamples]`: how often each group occurs in each resample. It returns NaN where the
        metric is undefined, and None if the metric does not apply to `rows`.
    better: whether "higher" or "lower" values are better. With "guaranteed", the best value is the coverage level that
        each result guarantees.
    undefined: why the metric can be NaN, as a clause for messages.
    paired: whether leaderboards test, on paired resamples, which results differ significantly from the best.
    limits: the minimum and maximum value. No interval is widened beyond them.
    gaps: for a calibration error, which is a sum of absolute gaps that noise inflates. `gaps(rows, weights)` returns
        the signed gaps `[bins, resamples]`, so that the interval can correct for that bias.
    ideal: the best value, such as 1 for a slope. Results are then ranked by their distance from it.
    targets: the labels to which it applies, as in `ModelSpec`.
    options, recipes, geometries: not used by a run.
    summary, citation, replaceable: as in `DatasetSpec`.
    """

    better: Literal["higher", "lower", "guaranteed"] = "higher"
    undefined: str = "its denominator is zero"
    paired: bool = False
    limits: tuple[float, float] = (-math.inf, math.inf)
    gaps: Factory | None = None
    ideal: float | None = None
