"""Read the files, directories, tables and arrays passed to `predict`, in the same way as the run's dataset."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from uqbench.config import specs
from uqbench.config.input_options import FolderOptions, TableOptions
from uqbench.data import store
from uqbench.data.contract import Source
from uqbench.data.decoding import list_files
from uqbench.data.input_spec import InputSpec, apply_input_spec, convert_array, split_array
from uqbench.data.manifest import channels
from uqbench.data.manifest.directory import apply_run_channel_names, scan_directory
from uqbench.data.manifest.table import scan_table
from uqbench.data.manifest.table_rows import TABLE_SUFFIXES
from uqbench.data.scans import Scan
from uqbench.io.archives import File
from uqbench.results.stored_run import StoredRun
from uqbench.task.prediction import to_numpy
from uqbench.util import progress
from uqbench.util.errors import UqbenchError

_NUMBER_PATTERN = r"\s*(-?[\d.]*\d(?:e-?\d+)?)\s*"
_REUSED_TABLE_OPTIONS = ("series", "centre", "masks")


class NewCases(NamedTuple):
    """Cases to predict. `images` have the layout of a prepared dataset, and `views` is each case's `Case.view`."""

    names: list[str]
    images: np.ndarray
    views: list[float]


class _DecodedCase(NamedTuple):
    """One case in the dataset's units, with its channels last."""

    name: str
    values: np.ndarray
    view: float


class _UndecodedCase(NamedTuple):
    """One case's files, which are not decoded yet."""

    scan: Scan
    channel_names: tuple[str, ...] = ()


def read_new_cases(run: StoredRun, inputs: Sequence[Any], fold_index: int) -> NewCases:
    """Return the cases of `inputs`, with the window and spacing of the fold `fold_index`."""
    return _NewCaseReader(run, fold_index).read(inputs)


class _NewCaseReader:
    """Reads inputs with the image format of one fold of a run."""

    def __init__(self, run: StoredRun, fold_index: int) -> None:
        self.plan = run.plan
        self.traits = run.fold_traits[fold_index]
        self.channel_count, *self.shape = run.local_metadata["shape"]
        self.view = run.local_metadata["view"]
        self.spec = InputSpec.from_traits(self.traits, self.shape)

    def read(self, inputs: Sequence[Any]) -> NewCases:
        """Return the cases of all `inputs`, decoded and filtered."""
        cases = [case for index, raw_input in enumerate(inputs) for case in self._expand_input(raw_input, index)]
        images: list[_DecodedCase] = []
        # Adjacent files with the same channels are decoded together, on all cores.
        for channel_names, group in itertools.groupby(cases, lambda case: getattr(case, "channel_names", None)):
            batch: list[Any] = list(group)
            if channel_names is None:
                images += batch
            else:
                images += self._decode_scans([case.scan for case in batch], channel_names)
        filters = [transform.make for transform in self.plan.get_transforms("images")]
        arrays = [
            store.to_stored_image(image.values, self.traits.window, filters, self.traits.volume) for image in images
        ]
        for image, array in zip(images, arrays, strict=True):
            if array.shape != arrays[0].shape or len(array) != self.channel_count:
                expected_shape = (self.channel_count, *self.shape)
                raise UqbenchError(f"{image.name} has shape {array.shape}; the run expects {expected_shape}.")
        return NewCases([image.name for image in images], np.stack(arrays), [image.view for image in images])

    def _expand_input(self, raw_input: Any, index: int) -> Sequence[_DecodedCase | _UndecodedCase]:
        """Return the cases in `raw_input`, a path or an array. Its `index` among the inputs names an array."""
        if not isinstance(raw_input, str | Path):
            return self._split_array(to_numpy(raw_input), f"array {index}")
        text = str(raw_input)
        path = Path(raw_input).expanduser()
        if self.plan.data.spec.read:
            image_paths = []
            if path.is_dir():
                image_paths = [str(file.path) for file in list_files(Source(path)) if file.is_image()]
            return [image for image_path in image_paths or [text] for image in self._read_with_plugin(image_path)]
        if text.lower().endswith(".npy"):
            try:
                return self._split_array(np.load(path, mmap_mode="r", allow_pickle=False), text)
            except (ValueError, EOFError) as error:
                raise UqbenchError(f"{text} is not a readable array: {error}") from None
        if path.is_dir() or (path.is_file() and path.name.lower().endswith((".zip", *TABLE_SUFFIXES))):
            return self._list_cases(path, text)
        return [self._parse_volume(text) if self.traits.volume else _UndecodedCase(Scan(text, [[File(text, path)]]))]

    def _read_with_plugin(self, text: str) -> list[_DecodedCase]:
        """Return the images that the dataset plugin's `read` function finds in the input `text`."""
        images = list(specs.resolve_factory(self.plan.data.spec.read)(self.plan.data.options, text))
        if not images:
            raise UqbenchError(f"{text} holds no image.")
        return [
            _DecodedCase(f"{text}#{number}" if len(images) > 1 else text, image, view)
            for number, (image, view) in enumerate(images, 1)
        ]

    def _split_array(self, array: np.ndarray, name: str) -> list[_DecodedCase]:
        """Return the case that `array` is, or the cases along its first axis."""
        return [
            _DecodedCase(case_name, convert_array(self.traits, case, case_name), self.view)
            for case_name, case in split_array(array, self.channel_count, self.shape, name).items()
        ]

    def _list_cases(self, path: Path, text: str) -> list[_UndecodedCase]:
        """Return the cases of a directory, a zip or a table."""
        source = Source(path.resolve(), like=self.traits, needs_labels=False)
        options = {name: value for name, value in vars(self.plan.data.options).items() if name in _REUSED_TABLE_OPTIONS}
        options["kind"] = "volumes" if self.traits.volume else "images"
        if path.name.lower().endswith(TABLE_SUFFIXES) and path.is_file():
            manifest = scan_table(source, TableOptions(**options))
            prefix = ""
        else:
            self._check_location(text, has_location=False)
            options.pop("centre", None)
            manifest = scan_directory(source, FolderOptions(**options))
            prefix = f"{text.rstrip('/')}/"
        if mask_count := sum(exclusion.role == "mask" for exclusion in manifest.exclusions):
            progress.say(f"Files of {text} skipped as masks: {mask_count}.")
        is_one_volume = bool(prefix) and manifest.is_volume and len(manifest.cases) == 1
        return [
            _UndecodedCase(
                dataclasses.replace(case.scan, name=text if is_one_volume else prefix + case.scan.name),
                tuple(manifest.channel_names),
            )
            for case in manifest.cases
        ]

    def _check_location(self, text: str, *, has_location: bool) -> None:
        """Raise unless the input `text` has a lesion location exactly when the run crops around one."""
        if self.spec.display.centred and not has_location:
            raise UqbenchError(
                f"{text}: this run crops around a lesion. Pass PATH@X,Y,Z, in DICOM's millimetres, or PATH@MASK."
            )
        if has_location and not self.spec.display.centred:
            raise UqbenchError(f"{text}: this run takes whole scans, so it accepts no centre. Remove the @ suffix.")

    def _parse_volume(self, text: str) -> _UndecodedCase:
        """Parse PATH, or comma-separated paths for channels; then @X,Y,Z in millimetres (LPS), or @MASK."""
        paths = text
        location = ""
        if "@" in text and not Path(text).exists():
            paths, _, location = text.rpartition("@")
        self._check_location(text, has_location=bool(location))
        path_texts = [paths] if Path(paths).exists() else paths.split(",")
        scan_channels = [channel for path in path_texts for channel in self._list_channels(Path(path))]
        scan = Scan(text, self._order_channels(scan_channels), coordinates="lps")
        if match := re.fullmatch(",".join([_NUMBER_PATTERN] * 3), location):
            scan = dataclasses.replace(scan, centre=list(map(float, match.groups())))
        elif location:
            scan = dataclasses.replace(scan, mask=self._list_channels(Path(location))[0])
        return _UndecodedCase(scan)

    def _order_channels(self, scan_channels: list[list[File]]) -> Sequence[Sequence[File]]:
        """Return the channels in the run's order if their file names show it, and otherwise in the input order."""
        files = [channel[0] for channel in scan_channels if channel[0].is_volume()]
        options = apply_run_channel_names(FolderOptions(), Source(Path(), like=self.traits), files)
        if len(files) != len(scan_channels) or not options.series:
            return scan_channels
        return channels.group_volume_files(files, options)[0][0].channels

    def _list_channels(self, path: Path) -> list[list[File]]:
        """Return the files of each channel of the volume file or DICOM directory `path`."""
        if not path.exists():
            raise UqbenchError(f"{path} does not exist.")
        if (file := File(path.name, path).as_volume()).is_volume():
            return [[file]]
        if path.is_file() and not channels.is_volume_file(file):
            raise UqbenchError(f"{path} is one slice, and this run takes volumes. Pass the directory of its series.")
        dicom_files = [file for file in list_files(Source(path)) if file.is_image() and channels.is_dicom_file(file)]
        return channels.select_series(dicom_files, self.spec.display.series, path)

    def _decode_scans(self, scans: Sequence[Scan], channel_names: Sequence[str]) -> Iterator[_DecodedCase]:
        """Yield the images of `scans`, from black to white across the dataset's window."""
        origin = scans[0].name + (f" and {len(scans) - 1} more" if len(scans) > 1 else "")
        conversion = apply_input_spec(self.spec, scans, channel_names, origin)
        if not conversion.decoded.found:
            raise UqbenchError(f"{origin} holds no image.")
        # One image may be dark for a valid reason, so a mismatch is a warning here, and an error for a labelled set.
        for message in (*conversion.mismatches, *conversion.notes):
            progress.warn(f"{origin}: {message}")
        low, high = self.traits.window
        for decoded_scan, values in zip(conversion.decoded.found, conversion.decoded.images(), strict=True):
            if not self.traits.volume:
                values = store.convert_channels(values, self.channel_count)
            if (low, high) != (0, 255):
                values = low + values.astype(np.float32) * ((high - low) / 255)
            yield _DecodedCase(scans[decoded_scan.index].name, values, self.view)
