"""Prepared data on disk: `dataset.json` and a memory-mapped `images.npy`, both sorted by case id.

If the images were resized or filtered, `originals.npy` holds thumbnails, or the unfiltered images.
"""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from uqbench.data.columns import is_impersonal
from uqbench.data.contract import Acquisition, Case, Dataset, Traits, apply_window
from uqbench.data.thumbnails import make_volume_thumbnail
from uqbench.io.intensity import Display, resize
from uqbench.io.pictures import pixel_digest
from uqbench.targets.base import deserialize_target
from uqbench.task.geometry import Augmentation, Geometry, make_geometry
from uqbench.util import files, progress
from uqbench.util.errors import UqbenchError

FORMAT = 3
_METADATA_FILE = "dataset.json"
_IMAGES_FILE = "images.npy"
_ORIGINALS_FILE = "originals.npy"
_MANIFEST_FILE = "manifest.csv"
_MAX_UNDECLARED_CHANNELS = 16
_RGBA_CHANNEL_COUNT = 4
ImageFilter = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class PreparedDataset:
    """A dataset after decoding.

    columns: each field of `Case`, for all cases.
    images: `[cases, channels, height, width]`, with a depth before the height if they are volumes.
    fingerprint: a digest of the original images, labels and groups. Results are comparable only where it is the same.
    input_digest: a digest of the stored pixels and votes, and of the traits that turn them into a network's input.
    metadata_digest: a digest of everything else that a run reports about the cases.
    originals, originals_window: the images for the duplicate search, which no size or filter option changes.
        For a volume they are its three central planes, stored as channels.
    fold_versions: the same cases as each fold sees them, if the folds' windows or spacings differ.
    manifest: the summary of the manifest of the user's files, with the `path` of its CSV file.
    """

    traits: Traits
    columns: dict[str, list[Any]]
    images: np.ndarray
    fingerprint: str
    input_digest: str
    metadata_digest: str
    originals: np.ndarray
    originals_window: tuple[float, float]
    fold_versions: tuple["PreparedDataset", ...] = ()
    manifest: dict[str, Any] | None = None

    @property
    def geometry(self) -> Geometry:
        """The geometry of the cases at the dataset's default input size."""
        return make_geometry(self.images.shape[1], self.traits.size, self.traits.volume)

    def get_fold_version(self, fold_index: int) -> "PreparedDataset":
        """Return the version of the dataset whose images the fold `fold_index` uses."""
        return self.fold_versions[fold_index] if self.fold_versions else self

    @functools.cached_property
    def cases(self) -> list[Case]:
        return [Case(**dict(zip(self.columns, row, strict=True))) for row in zip(*self.columns.values(), strict=True)]

    @functools.cached_property
    def labels(self) -> np.ndarray:
        """The labels `[cases, ...]`, as the target encodes them."""
        return self.traits.target.encode_labels(self.columns["label"])

    @functools.cached_property
    def labelled_mask(self) -> np.ndarray:
        """A mask of the cases whose label is known, at least in part."""
        return self.traits.target.compute_labelled_mask(self.labels)

    @functools.cached_property
    def class_mask(self) -> np.ndarray:
        """A mask `[cases, classes]` of the classes that each case has."""
        return self.traits.target.compute_class_mask(self.labels)

    @functools.cached_property
    def groups(self) -> list[str]:
        """Each case's group, which is its id if it has none."""
        pairs = zip(self.columns["id"], self.columns["group"], strict=True)
        return [case_id if group is None else group for case_id, group in pairs]

    @functools.cached_property
    def votes(self) -> np.ndarray:
        """The vote fractions `[cases, classes]`, with NaN for a case without votes."""
        missing_votes = [np.nan] * len(self.traits.classes)
        return np.array([missing_votes if votes is None else votes for votes in self.columns["votes"]], np.float32)

    @functools.cached_property
    def row_by_id(self) -> dict[str, int]:
        """The row index of each case id."""
        return {case_id: row for row, case_id in enumerate(self.columns["id"])}

    def get_column_values(self, column: str, case_ids: Iterable[str]) -> list[Any]:
        """Return the `Case` field `column` of each of `case_ids`."""
        return [self.columns[column][self.row_by_id[case_id]] for case_id in case_ids]

    def summarise(self) -> dict[str, Any]:
        """Return the dataset's `notes`, and the fields of `record.DatasetSummary` that describe it."""
        labelled_rows = np.flatnonzero(self.labelled_mask)
        class_counts = self.class_mask.sum(0)
        ungrouped_count = self.columns["group"].count(None)
        has_no_groups = ungrouped_count == len(self.labels)
        notes = list(self.traits.notes)
        if ungrouped_count:
            subject = "The cases" if has_no_groups else f"{ungrouped_count} cases"
            notes.append(f"{subject} have no patient ids, so they are grouped by image only.")
        return {
            "n_cases": len(labelled_rows),
            "n_groups": len({self.groups[row] for row in labelled_rows.tolist()}),
            "classes": dict(zip(self.traits.classes, class_counts.tolist(), strict=True)),
            "positive": self.traits.positive,
            "ordered": self.traits.ordered,
            "n_ambiguous": len(self.labels) - len(labelled_rows),
            "ambiguous": self.traits.ambiguous,
            "unit": "image" if has_no_groups else self.traits.unit,
            "shape": list(self.images.shape[1:]),
            "synthetic": self.traits.synthetic,
            "notes": notes,
            "fingerprint": self.fingerprint,
            **self.traits.target.to_record_fields(),
        }


def write_dataset(
    dataset: Dataset, name: str, directory: Path, filters: Sequence[ImageFilter] = (), *, needs_labels: bool = True
) -> None:
    """Validate `dataset`, apply `filters` to its images, and write it into `directory`. `name` is used in messages."""
    if needs_labels and all(case.label is None for case in dataset.cases):
        raise UqbenchError(f"{name} has no labelled case with these options.")
    _validate_dataset(dataset, name)
    if dataset.manifest:
        dataset.manifest.write_csv(directory / _MANIFEST_FILE)
    id_order = sorted(range(len(dataset.cases)), key=lambda index: dataset.cases[index].id)
    sorted_cases = [dataset.cases[index] for index in id_order]
    images_path = directory / _IMAGES_FILE
    originals_path = directory / _ORIGINALS_FILE
    has_thumbnails = all(case.thumbnail for case in dataset.cases)
    if has_thumbnails:
        _write_thumbnails([case.thumbnail for case in sorted_cases], originals_path)
    unfiltered_path = originals_path if filters and not has_thumbnails else None
    case_digests, images_digest = _write_images(
        dataset, name, np.argsort(id_order).tolist(), images_path, filters, unfiltered_path
    )
    if dataset.volume and not has_thumbnails:
        volumes = np.load(unfiltered_path or images_path, mmap_mode="r")
        thumbnail_loaders = [functools.partial(make_volume_thumbnail, volume, dataset.window) for volume in volumes]
        with files.staged(originals_path) as temporary_path:
            _write_thumbnails(thumbnail_loaders, temporary_path)
    traits = serialize_traits(dataset)
    traits["positive"] = None if dataset.symmetric else dataset.target.get_default_positive()
    stored_fields = [field.name for field in dataclasses.fields(Case) if field.name != "thumbnail"]
    columns = {key: [getattr(case, key) for case in sorted_cases] for key in stored_fields}
    columns["digest"] = case_digests
    identity_columns = [columns[key] for key in ("id", "label", "group", "split", "digest")]
    input_columns = [columns["view"], columns["votes"]]
    try:
        metadata = {
            "format": FORMAT,
            "fingerprint": files.digest(traits["classes"], traits["positive"], identity_columns),
            "presentation": files.digest(
                images_digest, input_columns, dataset.size, dataset.window, traits["augmentation"]
            ),
            "description": files.digest(traits, columns["disagreement"], columns["truth"], columns["meta"]),
            "originals_window": (0, 255) if has_thumbnails or dataset.volume else dataset.window,
            "traits": traits,
            "cases": columns,
            "manifest": dataset.manifest.summarize() if dataset.manifest else None,
        }
        (directory / _METADATA_FILE).write_text(json.dumps(metadata, allow_nan=False), encoding="utf-8")
    except (TypeError, ValueError) as error:
        raise UqbenchError(f"The cases of {name} must hold only text and finite Python numbers: {error}.") from None


def read_dataset(directory: Path) -> PreparedDataset:
    """Open the prepared dataset in `directory`, with its images memory-mapped."""
    metadata = files.read_json(directory / _METADATA_FILE)
    if metadata["format"] > FORMAT:
        raise UqbenchError(f"{directory} was prepared by a newer uqbench. Upgrade, or run `uqbench cache clear`.")
    images = np.load(directory / _IMAGES_FILE, mmap_mode="r")
    if metadata["format"] == 1:  # Format 1 did not record which metadata keys are private.
        meta_keys = {key for meta in metadata["cases"]["meta"] for key in meta}
        metadata["traits"]["private"] = sorted(key for key in meta_keys if not is_impersonal(key))
        metadata["originals_window"] = metadata["traits"]["window"]
    originals_path = directory / _ORIGINALS_FILE
    return PreparedDataset(
        traits=deserialize_traits(metadata["traits"]),
        columns=metadata["cases"],
        images=images,
        fingerprint=metadata["fingerprint"],
        input_digest=metadata["presentation"],
        metadata_digest=metadata["description"],
        originals=np.load(originals_path, mmap_mode="r") if originals_path.exists() else images,
        originals_window=tuple(metadata["originals_window"]),
        manifest=metadata.get("manifest") and metadata["manifest"] | {"path": str(directory / _MANIFEST_FILE)},
    )


def serialize_traits(traits: Traits) -> dict[str, Any]:
    """Return the fields of `Traits` as the JSON value that `deserialize_traits` reads."""
    values = {field.name: getattr(traits, field.name) for field in dataclasses.fields(Traits)}
    for name in ("augmentation", "display", "acquisition"):
        values[name] = dataclasses.asdict(values[name])
    if target := values.pop("target_spec"):
        values["target_spec"] = target.serialize()
    return values


def deserialize_traits(values: dict[str, Any]) -> Traits:
    """Return the `Traits` that `serialize_traits` converted to `values`, in any format."""
    converted_fields: dict[str, Any] = {
        "augmentation": Augmentation(**values["augmentation"]),
        "window": tuple(values["window"]),
        "display": Display.from_stored(values.get("display", {})),
        "acquisition": Acquisition(**values.get("acquisition", {})),
    }
    if "target_spec" in values:
        converted_fields["target_spec"] = deserialize_target(values["target_spec"])
    return Traits(**values | converted_fields)


def to_stored_image(
    image: np.ndarray, window: tuple[float, float], filters: Sequence[ImageFilter], is_volume: bool = False
) -> np.ndarray:
    """Return `image` with its channels moved first, and `filters` applied.

    The filters receive `window` scaled to the range 0 to 1. The result has the scale and dtype of `image`.
    """
    has_channel_axis = image.ndim == 3 + is_volume
    image = np.ascontiguousarray(np.moveaxis(image, -1, 0) if has_channel_axis else image[None])
    if not filters:
        return image
    normalized = apply_window(image, window)
    for apply_filter in filters:
        normalized = apply_filter(normalized)
    low, high = window
    values = low + normalized.clip(0, 1) * (high - low)
    return np.ascontiguousarray(values if image.dtype.kind == "f" else values.round(), image.dtype)


def convert_channels(image: np.ndarray, channel_count: int) -> np.ndarray:
    """Return the channels-last `image` with `channel_count` channels, converting it to greyscale if it has others."""
    if image.shape[-1] == channel_count:
        return image
    grey = image.mean(-1, keepdims=True)
    if image.dtype.kind != "f":
        grey = grey.round()
    return np.asarray(grey.astype(image.dtype).repeat(channel_count, -1))


def _validate_dataset(dataset: Dataset, name: str) -> None:
    """Raise `UqbenchError` if the traits or cases of `dataset` are invalid. Its images are not read."""
    if any(case.label is not None for case in dataset.cases):  # An out-of-distribution set needs no classes.
        dataset.target.validate_cases(name, dataset.cases)
    if dataset.positive not in {None, *dataset.classes}:
        raise UqbenchError(f"{name}: the positive class {dataset.positive!r} is not one of its classes.")
    if not dataset.window[0] < dataset.window[1]:
        raise UqbenchError(f"{name}: the window {dataset.window} must run from low to high.")
    id_counts = collections.Counter(case.id for case in dataset.cases)
    for case in dataset.cases:
        if id_counts[case.id] > 1:
            raise UqbenchError(f"{name}: the id {case.id!r} is used by {id_counts[case.id]} cases.")
        if case.split not in (None, "train", "val", "test"):
            raise UqbenchError(f"{name}: the split {case.split!r} of {case.id} is not train, val or test.")
        if not case.view > 0:
            raise UqbenchError(f"{name}: the view of {case.id} must be above 0, and is {case.view}.")


def _validate_channel_count(shape: tuple[int, ...], declared_count: int | None, subject: str) -> None:
    """Reject a channels-first array or a volume, which would otherwise be read as an image with many channels."""
    channel_count = shape[2] if shape[2:] else 1
    is_implausible = channel_count > _MAX_UNDECLARED_CHANNELS or (
        channel_count > _RGBA_CHANNEL_COUNT and channel_count >= min(shape[:2])
    )
    if channel_count != declared_count and (declared_count or is_implausible):
        raise UqbenchError(
            f"{subject} has the shape {shape}, which reads as {channel_count} channels. "
            "Pass [height, width, channels], or declare volumes (as arrays, with an axis of channels). "
            f"If it does have {channel_count}, set Dataset.channels={channel_count}."
        )


class _NpyWriter:
    """Writes an .npy file of `row_count` arrays with the shape and dtype of `template`, in any order."""

    def __init__(self, file: BinaryIO, row_count: int, template: np.ndarray) -> None:
        header = {"descr": template.dtype.str, "fortran_order": False, "shape": (row_count, *template.shape)}
        np.lib.format.write_array_header_1_0(file, header)
        self.row_shape = template.shape
        self.dtype = template.dtype
        self._file = file
        self._data_offset = file.tell()

    def write_row(self, row: int, array: np.ndarray) -> None:
        self._file.seek(self._data_offset + row * array.nbytes)
        self._file.write(np.ascontiguousarray(array).data)


def _write_thumbnails(thumbnail_loaders: Sequence[Any], path: Path) -> None:
    """Write the image that each loader returns, at the largest height, width and channel count among them."""
    shapes = {np.atleast_3d(load_thumbnail()).shape for load_thumbnail in thumbnail_loaders}
    height, width, channel_count = map(max, zip(*shapes, strict=True))
    with path.open("wb") as file:
        writer = _NpyWriter(file, len(thumbnail_loaders), np.empty((channel_count, height, width), np.uint8))
        for row, load_thumbnail in enumerate(thumbnail_loaders):
            pixels = np.asarray(load_thumbnail(), np.uint8)
            pixels = np.atleast_3d(pixels if pixels.shape[:2] == (height, width) else resize(pixels, width, height))
            writer.write_row(row, pixels.repeat(channel_count // pixels.shape[2], 2).transpose(2, 0, 1))


def _write_images(
    dataset: Dataset,
    name: str,
    rows: list[int],
    path: Path,
    filters: Sequence[ImageFilter],
    unfiltered_path: Path | None,
) -> tuple[list[str], str]:
    """Write the filtered images to `path`, and the unfiltered ones to any `unfiltered_path`, one image at a time.

    `rows` is each case's row in those files. Return the digest of each row's original, and one of all stored pixels.
    """
    case_digests = [""] * len(rows)
    stored_digests = [b""] * len(rows)
    filters_by_path = {path: filters}
    if unfiltered_path:
        filters_by_path[unfiltered_path] = ()
    images = iter(dataset.images)
    writers: list[_NpyWriter] = []
    with contextlib.ExitStack() as exit_stack, progress.bar(f"Preparing {name}", len(rows)) as advance:
        for case, row in zip(dataset.cases, rows, strict=True):
            image = next(images, None)
            if image is None or image.ndim - dataset.volume not in (2, 3):
                expected = "volume" if dataset.volume else "two-dimensional image"
                raise UqbenchError(f"{name} gave no {expected} for {case.id}.")
            subject = f"{name}: the image of {case.id}"
            if not (writers or dataset.volume):
                _validate_channel_count(image.shape, dataset.channels, subject)
            stored_images = [
                to_stored_image(image, dataset.window, path_filters, dataset.volume)
                for path_filters in filters_by_path.values()
            ]
            if not writers:
                writers = [
                    _NpyWriter(exit_stack.enter_context(output_path.open("wb")), len(rows), stored_image)
                    for output_path, stored_image in zip(filters_by_path, stored_images, strict=True)
                ]
            for writer, stored_image in zip(writers, stored_images, strict=True):
                _validate_image(stored_image, writer, subject)
                writer.write_row(row, stored_image)
            case_digests[row] = pixel_digest(image) if case.digest is None else case.digest
            stored_digests[row] = hashlib.sha256(stored_images[0].data).digest()[:12]
            advance()
    if next(images, None) is not None:
        raise UqbenchError(f"{name} gave more images than its {len(rows)} cases.")
    return case_digests, hashlib.sha256(b"".join(stored_digests)).hexdigest()


def _validate_image(image: np.ndarray, writer: _NpyWriter, subject: str) -> None:
    """Raise `UqbenchError` unless `image` is finite, and has the shape and dtype of the rows of `writer`."""
    if (image.shape, image.dtype) != (writer.row_shape, writer.dtype):
        raise UqbenchError(
            f"{subject} is {image.dtype} {image.shape}, unlike the first image's {writer.dtype} {writer.row_shape}."
        )
    if image.dtype.kind == "f" and not np.isfinite(image).all():
        raise UqbenchError(f"{subject} holds NaN or infinity.")
