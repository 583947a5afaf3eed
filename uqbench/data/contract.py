"""The input (`Source`) and the output (`Dataset`) of a dataset plugin."""

import functools
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np

from uqbench.data.input_scaling import Measurements
from uqbench.io.intensity import Display
from uqbench.targets.base import Target
from uqbench.targets.factory import make_classification_target
from uqbench.targets.multilabel import FindingSubproblem
from uqbench.task.geometry import Augmentation, Task
from uqbench.util import cache, files

Side = Literal["train", "val", "test"]


@dataclass(frozen=True)
class Case:
    """One image's row in the table of cases.

    id: a unique name. Cases are stored in order of id.
    label: a class name. None marks an ambiguous case: it is never scored, but a run reports whether
        uncertainty is higher on such cases. With several findings, create it with `findings_label`.
    group: the patient, or any other group whose images must stay in one split. With None, the image is its own group.
    split: its split in the dataset's official partition, if there is one.
    view: the width of the central crop that the model receives, as a fraction of the image's width.
    disagreement: the degree to which its annotators disagreed. A run reports its correlation with uncertainty.
    truth: the true probability of each class, for generated data where it is known.
    meta: metadata that scores can be broken down by, and that the audit tests for shortcuts.
    digest: identifies the original image, so that results stay comparable however it is resized or filtered.
        By default it is computed from the image in `Dataset.images`.
    votes: the fraction of its annotators' votes for each class. `train.soft_labels` trains on them.
    thumbnail: a function that returns a small version of the original, from 0 to 255, for the duplicate search. Set it
        for all cases if an option sets the image size, so that the option cannot change the split. `Found.case` does.
    measurements: the values from which the dataset's window or spacing was fitted. Each fold then refits those on its
        training cases, and the dataset is read again with `Source.display` if they differ.
    """

    id: str
    label: str | None
    group: str | None = None
    split: Side | None = None
    view: float = 1.0
    disagreement: float | None = None
    truth: Sequence[float] | None = None
    meta: Mapping[str, str | float] = field(default_factory=dict)
    digest: str | None = None
    votes: Sequence[float] | None = None
    thumbnail: Callable[[], np.ndarray] | None = field(default=None, compare=False, repr=False)
    measurements: Measurements | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Acquisition:
    """How a dataset's images were acquired. A field is empty if the files omit it, or disagree.

    channel_names: the names of a volume's channels, in order.
    modality: the DICOM modality, such as "PT".
    units: the DICOM units, such as "BQML".
    value_ranges: for each window of `Display`, the typical minimum and maximum of a case, which indicate the bit depth.
    """

    channel_names: Sequence[str] = ()
    modality: str = ""
    units: str = ""
    value_ranges: Mapping[str, Sequence[float]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Traits:
    """The properties of a dataset as a whole.

    classes: the class names, in increasing order if `ordered`.
    positive: of two classes, the one that sensitivity and AUROC refer to; by default the second.
    ordered: whether the classes are ordinal, such as grades.
    size: the default input width in pixels.
    window: the stored values that map to 0 and 1. Values outside it are clipped.
    augmentation: the transformations that preserve an image's label.
    unit: the noun for a group, such as "patient".
    ambiguous: the term for cases without a label.
    synthetic: whether the images are generated rather than real.
    augmented: whether its authors added rotated duplicates. A likely duplicate is then treated as a certain one.
    nested_copies: the number of files that the reader skipped because the archive contains them twice.
    notes: sentences to show beside every result. They are published, so they must name no case or path.
    private: keys of `Case.meta` that may identify people. The audit reads them, and run directories omit them.
    titles: how a report spells keys of `Case.meta`, such as "Patient Age" for "patient_age".
    symmetric: whether neither of two classes is positive. Sensitivity and similar metrics are then means over both.
    decisions: sentences on how the reader interpreted the files. They are printed, and never published.
    display: how the files were resized and windowed, which `uqbench predict` repeats. Take it from `Decoded.display`.
    volume: whether the images are volumes.
    findings: whether the classes are findings, of which a case may have any number.
    acquisition: how the images were acquired, which `InputSpec` checks later sets against. `load_manifest` sets it.
    target_spec: the target, in place of `classes`, if the task is not classification.
    """

    classes: Sequence[str] = ()
    positive: str | None = None
    ordered: bool = False
    size: int = 64
    window: tuple[float, float] = (0.0, 255.0)
    augmentation: Augmentation = Augmentation()
    unit: str = "patient"
    ambiguous: str = "unlabelled"
    synthetic: bool = False
    augmented: bool = False
    nested_copies: int = 0
    notes: Sequence[str] = ()
    private: Sequence[str] = ()
    titles: Mapping[str, str] = field(default_factory=dict)
    symmetric: bool = False
    decisions: Sequence[str] = ()
    display: Display = field(default_factory=Display)
    volume: bool = False
    findings: bool = False
    acquisition: Acquisition = Acquisition()
    target_spec: Target | None = None

    @property
    def target(self) -> Target:
        """`target_spec`, or else the classification target of `classes`."""
        default_target = make_classification_target(self.classes, self.positive, self.ordered, findings=self.findings)
        return self.target_spec or default_target

    def task(self, channels: int, size: int | None = None) -> Task:
        """Return the `Task` that a model is built for, with `channels` input channels and the input width `size`."""
        return Task(
            channels,
            math.prod(self.target.output_shape),
            size or self.size,
            names=tuple(self.classes),
            volume=self.volume,
            findings=self.findings,
        )

    def of_one_finding(self) -> "Traits":
        """Return the traits that the dataset would have if it were labelled for only one of its findings."""
        return replace(self, **FindingSubproblem().get_trait_overrides())


class SavedManifest(Protocol):
    """The methods of `Manifest` that are used to store a prepared dataset."""

    def write_csv(self, path: Path) -> None: ...

    def summarize(self) -> dict[str, Any]: ...


@dataclass(frozen=True, kw_only=True)
class Dataset(Traits):
    """Cases and their images, in the same order and all of one shape and type.

    It also has every field of `Traits`.

    cases: a `Case` for each image.
    images: an array `[height, width]` for each image, or `[depth, height, width]` for a volume, with any channels last.
        It is iterated once, so a generator keeps memory use low.
    channels: confirms a channel count that would otherwise be rejected as a sign of a channels-first array.
    manifest: the manifest of the user's files, which is saved with the prepared data.
    """

    cases: Sequence[Case]
    images: Iterable[np.ndarray]
    channels: int | None = None
    manifest: SavedManifest | None = None


@dataclass(frozen=True)
class Study:
    """The input and output of a transform of volumes: SimpleITK images in patient coordinates.

    ct: the CT, in Hounsfield units.
    pet: the PET, if there is one.
    header: the PET's DICOM elements. A transform must keep them consistent with its changes to `pet`.
    """

    ct: Any
    pet: Any = None
    header: Any = None


@dataclass(frozen=True)
class Source:
    """The location of a dataset's files, and the context in which they are read.

    root: the data root.
    code: the digest of the plugin that reads the files.
    transforms: the user's transforms of volumes, for a dataset that declares `volumes`.
    watched: append each file that is read from outside `root`, so that a change to it invalidates the cache.
    like: for an external set, the traits of the training data. Use their classes and display.
    held_out: pairs of a `Case.meta` key and value. The matching cases must not influence a window.
    display: the windows and spacing to use, for a dataset whose cases have `measurements`.
    needs_labels: false for an out-of-distribution set.
    allows_unlabelled: true for the site of `adapt` or `monitor`, any or all of whose cases may have no label.
    """

    root: Path
    code: str = ""
    transforms: Sequence[Callable[["Study"], "Study"]] = ()
    watched: list[Path] = field(default_factory=list)
    like: Traits | None = None
    held_out: Sequence[tuple[str, str]] = ()
    display: Display | None = None
    needs_labels: bool = True
    allows_unlabelled: bool = False

    @functools.cached_property
    def files(self) -> list[Path]:
        """Every file under `root`, sorted, except hidden files and broken links."""
        return [path for path in files.iter_files(self.root) if path.exists()]

    @functools.cached_property
    def stamp(self) -> str:
        """A digest that changes whenever the plugin or a file under `root` changes."""
        return files.digest(self.code, files.hash_file_stats(files.iter_file_names(self.root)))

    def cached(self, name: str, build: Callable[[Path], None]) -> Path:
        """Return the cache directory `name`, which `build(directory)` fills once per `stamp`, whatever the options."""
        with cache.get_or_create_entry(
            "data", files.digest(name, str(self.root)), build, stamp=self.stamp
        ) as directory:
            return directory


_SPLIT_BY_ALIAS: dict[str, Side] = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLIT_BY_ALIAS |= dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "val")


@functools.lru_cache(maxsize=1024)
def side_named(text: str) -> Side | None:
    """Return the split that `text` names in any common spelling, such as "Valid" or "test_set", or else None."""
    normalized_text = unicodedata.normalize("NFKC", text).strip(" .").lower()
    return _SPLIT_BY_ALIAS.get(re.sub(r"[ _-]?(set|data|images)$", "", normalized_text))


def apply_window(images: np.ndarray, window: tuple[float, float]) -> np.ndarray:
    """Return `images` as float32, scaled and clipped so that the ends of `window` map to 0 and 1."""
    low, high = window
    return np.asarray(((images.astype(np.float32) - low) / (high - low)).clip(0, 1))
