"""Decodes many image files in parallel, with few in memory at a time."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from uqbench.data.contract import Case, Source
from uqbench.data.input_scaling import Measurements, fit_image_windows
from uqbench.data.label_maps import is_label_map
from uqbench.data.thumbnails import Spool, SpooledArray, make_image_thumbnail
from uqbench.io.archives import File, zip_members
from uqbench.io.images import read_channel_files, read_image_file
from uqbench.io.intensity import (
    LEGACY_READER_VERSION,
    Display,
    Range,
    find_adjacent_pair_extremes,
    pad_to_size,
    resize_to_fit,
    to_grey_levels,
)
from uqbench.io.pictures import Measured, Picture, pixel_digest
from uqbench.util import cache, progress
from uqbench.util.errors import UqbenchError
from uqbench.util.parallel import parallel_map

PictureSplitter = Callable[[Picture], dict[str, Picture]]
"""Splits a file's picture into several named ones, such as the leads of an ECG sheet."""
_MAX_LISTED_ERRORS = 5


@dataclass(frozen=True, slots=True)
class Found:
    """The description of one decoded image or volume.

    index: the index of its file in the list that was decoded.
    file: its file, or the file of its first channel.
    part: the name that the `cut` function of `decode` gave it, or "".
    digest: the digest of its original pixels.
    meta: properties of its file, such as the width and modality.
    patient: the patient id in its header, if there is one.
    grey: whether it has no colour.
    thumbnail: returns a small copy, for the duplicate search.
    is_label_map: whether it has the values of a segmentation mask.
    """

    index: int
    file: File
    part: str
    digest: str
    meta: dict[str, str | float]
    patient: str | None
    grey: bool
    thumbnail: Callable[[], np.ndarray] | None = None
    is_label_map: bool = False

    def case(self, label: str | None, group: str | None = None, **more: Any) -> Case:
        """Return its `Case` with `label`. `group` defaults to `patient`.

        `more` sets other fields of `Case`. The id defaults to the file's name.
        """
        case_id = f"{self.file.name}#{self.part}" if self.part else self.file.name
        fields: dict[str, Any] = {"id": case_id, "meta": self.meta, "thumbnail": self.thumbnail} | more
        return Case(label=label, group=group or self.patient, digest=self.digest, **fields)


@dataclass(frozen=True, slots=True)
class _IntensityInfo:
    """What is needed to window an image once its dataset's windows are fitted. The fields are those of `Measured`."""

    scale: str
    span: Range
    requested_window: Range | None
    is_inverted: bool

    def apply_window(self, values: np.ndarray, display: Display) -> np.ndarray:
        """Return `values` from 0 to 255, under the window of `display` for this scale, or else under their range."""
        low, high = (display.windows or {}).get(self.scale, self.span)
        return to_grey_levels(values, (high, low) if self.is_inverted else (low, high))


class _DecodedImage(NamedTuple):
    """A worker's result for one image. `pixels` are resized and not padded; with `intensity`, not windowed either."""

    part: str
    digest: str
    meta: dict[str, str | float]
    patient: str | None
    pixels: np.ndarray
    intensity: _IntensityInfo | None
    thumbnail: np.ndarray
    is_label_map: bool


@dataclass
class Decoded:
    """The result of `decode`. The pixels stay in a temporary file until `images` reads them.

    size: the width of the images in pixels.
    spool: the temporary file.
    found: the description of each image.
    notes: sentences about skipped files, for `Dataset.notes`.
    display: how the files were resized and windowed, for `Dataset.display`.
    """

    size: int
    spool: Spool
    found: list[Found] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    display: Display = field(default_factory=Display)
    _images: list[tuple[SpooledArray, _IntensityInfo | None]] = field(default_factory=list)
    _height: int = 0

    def list_measurements(self) -> list[Measurements]:
        """Return what each image contributes to `share_windows`, for `Case.measurements`."""
        return [
            Measurements(scale=intensity.scale, span=intensity.span, requested_window=intensity.requested_window)
            if intensity
            else {}
            for _, intensity in self._images
        ]

    def share_windows(self, window: Range | None = None, among: Sequence[bool] | None = None) -> None:
        """Set one window for each intensity scale: `window`, the one in all its files' headers, or their value range.

        `among` is true for the images that the windows are fitted on.
        """
        measurements = self.list_measurements()
        selected_measurements = list(itertools.compress(measurements, among)) if among else measurements
        windows = fit_image_windows(measurements) | fit_image_windows(selected_measurements)
        if window:
            windows = dict.fromkeys(windows, window)
        self.display = replace(self.display, windows=windows)

    def images(self) -> Iterator[np.ndarray]:
        """Yield the images in the order of `found`, from 0 to 255: grey if all of them are, and RGB otherwise.

        They are uint8, or float16 if any has a shared window.
        """
        channel_count = 1 if all(image_info.grey for image_info in self.found) else 3
        dtype = np.float16 if any(intensity for _, intensity in self._images) else np.uint8
        for read_pixels, intensity in self._images:
            pixels = read_pixels()
            if intensity:
                pixels = intensity.apply_window(pixels, self.display)
            image = np.atleast_3d(pad_to_size(pixels, self.size, self._height)).astype(dtype, copy=False)
            yield image if image.shape[2] == channel_count else image.repeat(channel_count, 2)


def list_files(source: Source, besides: Sequence[Path] = ()) -> list[File]:
    """Return the files under a root. Each zip is replaced by its members, or skipped if there are unpacked images.

    source: has the root.
    besides: paths to omit.
    """
    root_directory = source.root if source.root.is_dir() else source.root.parent
    root_depth = len(root_directory.parts)
    all_files = [File("/".join(path.parts[root_depth:]), path) for path in source.files if path not in besides]
    zip_files = [file for file in all_files if file.suffix == ".zip"]
    files = [file for file in all_files if file.suffix != ".zip"]
    if zip_files and any(file.is_volume() or file.is_image() for file in files):
        progress.warn(
            f"{zip_files[0]} is skipped, since there are unpacked images too. To read it, pass it as --data-root."
        )
        return files
    for zip_file in zip_files:
        # With several zips, such as train.zip and test.zip, each one's stem acts as a directory.
        prefix = f"{zip_file.name[: -len(zip_file.suffix)]}/" if len(zip_files) > 1 else ""
        files += zip_members(zip_file.path, prefix)
    return files


def list_images(source: Source, *, volumes: bool = False) -> tuple[list[File], list[str]]:
    """Return the image files under a root, and a note with the number of other files if there are any.

    source: has the root.
    volumes: whether to include volume files.
    """
    files = list_files(source)
    image_files = [file for file in files if (volumes and file.is_volume()) or file.is_image()]
    if not image_files:
        expected = "image or volume" if volumes else "image"
        raise UqbenchError(f"{source.root} holds no PNG, JPEG, TIFF, BMP or DICOM {expected}. Check --data-root.")
    skipped_count = len(files) - len(image_files)
    notes = [f"Files skipped as not images: {skipped_count}."] if skipped_count else []
    return image_files, notes


def drop_nested_copies(files: Sequence[File], key: Callable[[File], str]) -> tuple[list[File], int]:
    """Return the least nested file of each key, and the number of files dropped. Some archives hold every file twice.

    files: the files to deduplicate. Files with one key must have equal bytes.
    key: returns a name that is equal for a file and its copies.
    """
    files_by_key = collections.defaultdict(list)
    for file in sorted(files, key=lambda file: (len(file.folders), file.name)):
        files_by_key[key(file)].append(file)
    originals = []
    for original, *nested_files in files_by_key.values():
        if differing_files := [file for file in nested_files if file.read() != original.read()]:
            raise UqbenchError(
                f"{original} and {differing_files[0]} have the same name and different contents. Keep one copy of the "
                "data."
            )
        originals.append(original)
    return sorted(originals, key=lambda file: file.name), len(files) - len(originals)


def decode(
    files: Sequence[File | Sequence[File]],
    size: int,
    cut: PictureSplitter | None = None,
    display: Display | None = None,
    *,
    height: int = 0,
) -> Decoded:
    """Read and resize image files in parallel. One error names the unreadable files.

    files: a file for each image, or three files that are the channels of a colour image.
    size: the output width in pixels.
    cut: splits a file's picture into several named ones, such as the leads of an ECG sheet.
    display: how to resize and window. Unless its `windows` is None, CT and other images of over 8 bits keep their
        values until `Decoded.share_windows`.
    height: the output height in pixels; by default `size`.
    """
    cache.get_cache_directory().mkdir(parents=True, exist_ok=True)
    height = height or size
    decoded = Decoded(size, Spool(), display=display or Display(), _height=height)
    decode_file = functools.partial(_decode_file, width=size, height=height, splitter=cut, display=decoded.display)
    channel_files = [[entry] if isinstance(entry, File) else entry for entry in files]
    empty_count = 0
    for index, images in map_collecting_errors(decode_file, channel_files, "Reading images"):
        if not images:
            empty_count += 1
        for image in images:
            pixels = decoded.spool.add(image.pixels)
            thumbnail = pixels if image.thumbnail is image.pixels else decoded.spool.add(image.thumbnail)
            image_info = Found(
                index=index,
                file=channel_files[index][0],
                part=image.part,
                digest=image.digest,
                meta=image.meta,
                patient=image.patient,
                grey=image.pixels.ndim == 2,
                thumbnail=thumbnail,
                is_label_map=image.is_label_map,
            )
            decoded.found.append(image_info)
            decoded._images.append((pixels, image.intensity))
    if empty_count:
        decoded.notes.append(f"DICOM files skipped as holding no image: {empty_count}.")
    return decoded


def map_collecting_errors[Input, Output](
    function: Callable[[Input], Output], inputs: Sequence[Input], description: str, max_workers: int | None = None
) -> Iterator[tuple[int, Output]]:
    """Apply `function` to `inputs` in parallel, and yield each index and result. `description` labels the progress bar.

    Every `UqbenchError` is collected, and they are raised as one after the last result.
    """
    results = parallel_map(functools.partial(_call_returning_error, function), inputs, description, most=max_workers)
    messages = []
    for index, result in enumerate(results):
        if isinstance(result, UqbenchError):
            messages.append(str(result))
        else:
            yield index, result
    messages = list(dict.fromkeys(messages))
    if len(messages) > _MAX_LISTED_ERRORS:
        messages[_MAX_LISTED_ERRORS:] = [f"{len(messages) - _MAX_LISTED_ERRORS} more files cannot be read."]
    if messages:
        raise UqbenchError("\n".join(messages))


def _call_returning_error[Input, Output](function: Callable[[Input], Output], argument: Input) -> Output | UqbenchError:
    try:
        return function(argument)
    except UqbenchError as error:
        return error


def _decode_file(
    channel_files: Sequence[File], width: int, height: int, splitter: PictureSplitter | None, display: Display
) -> list[_DecodedImage]:
    """Return the images in one file, or in the three files of a colour image. A DICOM report has none."""
    picture = read_image_file(channel_files[0]) if len(channel_files) == 1 else read_channel_files(channel_files)
    if picture is None:
        return []
    try:
        pictures_by_part = splitter(picture) if splitter else {"": picture}
    except UqbenchError as error:
        raise UqbenchError(f"{channel_files[0]}: {error}") from None
    images = []
    for part, part_picture in pictures_by_part.items():
        pixels, intensity = resize_picture(part_picture, width, height, display)
        measured = part_picture.measured
        original = np.nan_to_num(measured.values) if measured and intensity else part_picture.pixels
        image = _DecodedImage(
            part=part,
            digest=pixel_digest(original),
            meta=part_picture.meta,
            patient=part_picture.patient,
            pixels=pixels,
            intensity=intensity,
            thumbnail=make_image_thumbnail(part_picture.pixels),
            is_label_map=is_label_map(original),
        )
        images.append(image)
    return images


def resize_picture(
    picture: Picture, width: int, height: int, display: Display
) -> tuple[np.ndarray, _IntensityInfo | None]:
    """Return the resized pixels, and their `_IntensityInfo` if they are in the file's units and need a window."""
    measured = picture.measured
    if display.windows is None or not measured:
        return resize_to_fit(picture.pixels, width, height, display), None
    values = measured.values
    # Resizing would smear a hot pixel. CT has none, and its small bright structures matter.
    if measured.scale != "CT":
        values = values.clip(*_get_outlier_limits(measured, display))
    low, high = measured.span
    black_value = high if measured.inverted else low
    values = resize_to_fit(np.nan_to_num(values, nan=black_value), width, height, display)
    return values, _IntensityInfo(measured.scale, measured.span, measured.window, measured.inverted)


def _get_outlier_limits(measured: Measured, display: Display) -> Range:
    """Return the range outside which a value is a hot or dead pixel, and not a small bright lesion."""
    if display.reader_version == LEGACY_READER_VERSION:
        return measured.span
    low, high = measured.span
    if np.nanmin(measured.values) < 2 * low - high or np.nanmax(measured.values) > 2 * high - low:
        low, high = (
            find_adjacent_pair_extremes(measured.values) if min(measured.values.shape[:2]) > 1 else measured.span
        )
    return 2 * low - high, 2 * high - low
