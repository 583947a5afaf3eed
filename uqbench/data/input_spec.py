"""What a run takes as input, and the one function that converts new files to it.

`--external`, `--ood`, `evaluate` and `predict` all read files through `apply_input_spec`.
"""

import collections
import dataclasses
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from uqbench.data.contract import Acquisition, Traits
from uqbench.data.decoding import Decoded, decode
from uqbench.data.scans import Cubes, Scan, apply_windows, decode_scans
from uqbench.io.intensity import Display, Range, to_grey_levels
from uqbench.util.errors import UqbenchError

MAX_RANGE_RATIO = 3
"""Values whose typical range is this many times wider or narrower than the run's have another scale or bit depth."""
_CHANNEL_SYNONYMS = {"t1w": "t1", "t1n": "t1", "t2w": "t2", "t2f": "flair", "t2flair": "flair", "pdw": "pd"}
_CHANNEL_SYNONYMS |= dict.fromkeys(("t1c", "t1gd", "t1wce", "t1post"), "t1ce")
_GENERIC_WORDS = re.compile(r"(?<![a-z0-9])(?:path|file|filename|filepath|image|img|nifti|nii|scan)(?![a-z0-9])")
_PLAIN_RADIOGRAPHS = {"CR": "DX"}


@dataclass(frozen=True)
class InputSpec:
    """The specification that converts files to a run's input. It is stored with the run, in each fold's traits.

    shape: the shape of one channel.
    display: the windows, spacing, orientation and resizing.
    acquisition: the names of the channels, and the modality, units and typical range of the values.
    """

    shape: tuple[int, ...]
    display: Display
    acquisition: Acquisition

    @classmethod
    def from_traits(cls, traits: Traits, shape: Sequence[int]) -> "InputSpec":
        """Return the specification of a dataset with `traits`, whose channels each have `shape`."""
        display = traits.display
        if traits.volume and not display.spacing:  # Volumes that came as arrays were each stretched to their cube.
            display = dataclasses.replace(display, windows=display.windows or {"channel 1": traits.window})
        return cls(tuple(shape), display, traits.acquisition)

    @property
    def is_volume(self) -> bool:
        """Whether the input has three spatial axes."""
        return len(self.shape) == 3


@dataclass
class Conversion:
    """The result of `apply_input_spec`. `mismatches` are the reasons why the values are incomparable with the run's."""

    decoded: Decoded | Cubes
    mismatches: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def apply_input_spec(spec: InputSpec, scans: Sequence[Scan], channel_names: Sequence[str], origin: str) -> Conversion:
    """Decode `scans`, whose channels are `channel_names`, as the run's files were decoded. Nothing is fitted on them.

    `origin` names them in errors.
    """
    decoded: Decoded | Cubes
    if spec.is_volume:
        if any(scan.centred != spec.display.centred for scan in scans):
            raise UqbenchError(f"Of {origin} and the run's data, only one has centres or masks to cut around.")
        if order := _find_channel_order(spec.acquisition.channel_names, channel_names, origin):
            scans = [dataclasses.replace(scan, channels=[scan.channels[index] for index in order]) for scan in scans]
        expected_names = spec.acquisition.channel_names
        if spec.display.frames != "channels" and len(scans[0].channels) < len(expected_names):
            raise UqbenchError(
                f"{origin} has fewer channels than the run's {', '.join(expected_names)}. Name each file for its "
                "channel, or list them in a table with a column for each."
            )
        decoded = decode_scans(scans, spec.shape[0], spec.display, [False] * len(scans))
    else:
        height, width = spec.shape
        decoded = decode(
            [[files[0] for files in scan.channels] for scan in scans], width, display=spec.display, height=height
        )
    conversion = Conversion(decoded)
    _assign_windows_and_record_mismatches(spec, infer_acquisition(decoded, channel_names), conversion)
    return conversion


def _squeeze_shape(shape: Sequence[int]) -> list[int]:
    return [length for length in shape if length > 1]


def split_array(array: np.ndarray, channel_count: int, shape: Sequence[int], name: str) -> dict[str, np.ndarray]:
    """Return the case that `array` is, or the cases along its first axis, by name and with their channels last.

    The channels of `array` may come first or last. `shape` is that of one channel.
    """
    full_shape = (*shape, channel_count)
    if array.dtype.kind not in "iuf" or not np.isfinite(array).all():
        raise UqbenchError(f"{name} must hold finite numbers.")
    for is_batch in (False, True):
        cases = array if is_batch else array[None]
        if cases.shape[1:] == (channel_count, *shape) != full_shape:
            cases = np.moveaxis(cases, 1, -1)
        elif _squeeze_shape(cases.shape[1:]) != _squeeze_shape(full_shape):
            continue
        names = [f"{name}#{index + 1}" if is_batch else name for index in range(len(cases))]
        return {case_name: np.array(case).reshape(full_shape) for case_name, case in zip(names, cases, strict=True)}
    raise UqbenchError(
        f"{name} has shape {array.shape}; expected finite numbers of shape {full_shape}, or a batch of such cases."
    )


def convert_array(traits: Traits, values: np.ndarray, name: str) -> np.ndarray:
    """Return the case `values`, with its channels last, on the scale of the run's prepared data.

    An array is in the units of the run's files, and gets their window, unless it has the dtype of prepared data.
    `name` is for errors.
    """
    display = traits.display
    if traits.window != (0, 255) or values.dtype == np.float16:
        return values
    if traits.volume and display.spacing:
        cubes = np.moveaxis(values, -1, 0).astype(np.float32)
        return apply_windows(cubes, np.ones(len(cubes), np.float32), display.windows)
    if display.windows and values.dtype != np.uint8:
        scale = "float" if values.dtype.kind == "f" else "integer"
        window = display.windows.get(scale) or next(iter(display.windows.values()))
        return to_grey_levels(values.astype(np.float32), window).astype(np.float16)
    low = float(values.min())
    high = float(values.max())
    if low <= -1 or high >= 256 or (values.dtype.kind == "f" and 0 < high <= 1):
        raise UqbenchError(f"{name} has values from {low:g} to {high:g}, and the run takes levels from 0 to 255.")
    return values


def get_channel_key(name: str) -> str:
    """Return a key that is equal for the usual names of one channel, such as `T1c`, `t1ce` and `t1ce_path`."""
    key = re.sub(r"[\W_]", "", _GENERIC_WORDS.sub("", name.casefold())) or name.casefold()
    return _CHANNEL_SYNONYMS.get(key, key)


def infer_acquisition(
    decoded: Decoded | Cubes, channel_names: Sequence[str], is_training: Sequence[bool] = ()
) -> Acquisition:
    """Return the `Acquisition` of the `decoded` cases that `is_training` marks, or of all if it marks none."""
    is_selected = is_training if any(is_training) else [True] * len(decoded.found)
    spans = collections.defaultdict(list)
    for case in itertools.compress(decoded.list_measurements(), is_selected):
        if "scale" in case:
            spans[case["scale"]].append(case["span"])
        for index, span in enumerate(case.get("channel_spans", ())):
            spans[f"channel {index + 1}"].append(span)

    def get_common_value(key: str) -> str:
        values = {str(image_info.meta.get(key, "")) for image_info in itertools.compress(decoded.found, is_selected)}
        return values.pop() if len(values) == 1 else ""

    value_ranges = {scale: np.median(values, axis=0).tolist() for scale, values in spans.items()}
    return Acquisition(list(channel_names), get_common_value("modality"), get_common_value("units"), value_ranges)


def _find_channel_order(expected_names: Sequence[str], names: Sequence[str], origin: str) -> list[int]:
    """Return the index in `names` of each of `expected_names`, or nothing if either set's channels have no names."""
    if not names or not expected_names or len(names) == len(expected_names) == 1:
        return []
    exact_names = [name.casefold() for name in names]
    keys = list(map(get_channel_key, names))
    if missing_names := [name for name in expected_names if get_channel_key(name) not in keys]:
        raise UqbenchError(
            f"{origin} has the channels {', '.join(names)}, and the run's are {', '.join(expected_names)}. Channels "
            f"are matched by name, so name a column or the files for {missing_names[0]!r}."
        )
    return [
        exact_names.index(name.casefold()) if name.casefold() in exact_names else keys.index(get_channel_key(name))
        for name in expected_names
    ]


def _assign_windows_and_record_mismatches(spec: InputSpec, actual: Acquisition, conversion: Conversion) -> None:
    """Record in `conversion` how `actual` differs from the run's acquisition, and give it the run's windows."""
    expected = spec.acquisition
    modalities = [_PLAIN_RADIOGRAPHS.get(name, name) for name in (expected.modality, actual.modality)]
    if all(modalities) and modalities[0] != modalities[1]:
        conversion.notes.append(
            f"Its modality is {actual.modality}, and that of the run's data is {expected.modality}."
        )
    if expected.units and actual.units and expected.units != actual.units:
        conversion.mismatches.append(f"Its values are in {actual.units}, and the run's are in {expected.units}.")

    windows = dict(spec.display.windows or {})
    if not windows:
        return
    for scale, actual_range in actual.value_ranges.items():
        if spec.is_volume and scale not in windows:  # That channel is scaled in each volume alone.
            continue
        # Files of another type may have the same scale, as when Hounsfield units are saved as floats.
        run_scale = scale if scale in windows else next(iter(windows))
        expected_range = expected.value_ranges.get(run_scale)
        if scale == run_scale == "CT" or not expected_range or have_same_scale(expected_range, actual_range):
            windows[scale] = windows[run_scale]
        else:
            conversion.mismatches.append(
                f"Its values typically run from {actual_range[0]:g} to {actual_range[1]:g}, and the run's from "
                f"{expected_range[0]:g} to {expected_range[1]:g}. They have another bit depth or scale, and would "
                "be saturated or nearly black under the run's window."
            )
    conversion.decoded.display = dataclasses.replace(conversion.decoded.display, windows=windows)


def have_same_scale(expected_range: Sequence[float], actual_range: Sequence[float]) -> bool:
    """Return whether two typical ranges have a similar magnitude, and no offset between them."""
    expected_low, expected_high = expected_range
    actual_low, actual_high = actual_range
    widths = [expected_high - expected_low, actual_high - actual_low]
    extent = max(expected_high, actual_high) - min(expected_low, actual_low)
    magnitudes = [max(map(abs, limits)) for limits in (expected_range, actual_range)]
    if max(magnitudes) > MAX_RANGE_RATIO * min(magnitudes):
        return False
    # An offset, as between Hounsfield units and their stored values, moves the lowest value across zero.
    has_offset = expected_low * actual_low <= 0 and abs(expected_low - actual_low) > extent / 4
    return not (has_offset and min(expected_low, actual_low) < 0 < min(widths))


def override_windows(traits: Traits, window: Range) -> Traits:
    """Return `traits` with `window` for all values of a new set, which are then not compared with the run's."""
    scales = list(traits.display.windows or ()) if traits.volume else ["CT", "integer", "float"]
    return dataclasses.replace(
        traits,
        display=dataclasses.replace(traits.display, windows=dict.fromkeys(scales or ["channel 1"], window)),
        acquisition=dataclasses.replace(traits.acquisition, units="", value_ranges={}),
    )
