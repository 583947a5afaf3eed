"""Resamples many volumes to cubes with one orientation, spacing and window, with few in memory at a time."""

import collections
import dataclasses
import functools
import itertools
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from uqbench.data.decoding import Found, map_collecting_errors
from uqbench.data.input_scaling import (
    Measurements,
    compute_upper_quartile_offset,
    detect_hounsfield,
    fit_volume_windows,
    fit_voxel_spacing,
)
from uqbench.data.label_maps import is_label_map
from uqbench.data.thumbnails import THUMBNAIL_WIDTH, Spool, SpooledArray, make_volume_thumbnail
from uqbench.io.alignment import align_volume, has_same_field_of_view
from uqbench.io.archives import File
from uqbench.io.grid import Grid, Volume
from uqbench.io.intensity import LEGACY_READER_VERSION, READER_VERSION, Display, Range, to_grey_levels
from uqbench.io.pet import ACTIVITY, SUV
from uqbench.io.pictures import pixel_digest
from uqbench.io.volumes import read_grid, read_volumes
from uqbench.util import cache, files
from uqbench.util.errors import UqbenchError

MAX_CUBE_SIZE = 256
_MAX_WORKERS = 4
_MASK_MARGIN_FACTOR = 1.5
"""A cube is this many times as wide as a large mask."""
_CUBE_OVERFLOW_RATIO = 1.02
"""A scan or mask that is over this many times as long as its cube is reported."""
_DIGEST_SAMPLE_LENGTH = 128
_HOUNSFIELD_SAMPLE_LENGTH = 32


@dataclass(frozen=True)
class Scan:
    """The files of one case, and where to cut its cube.

    name: the case's id.
    channels: for each channel, a volume file or the files of a DICOM series.
    centre: the point that the cube is centred on, if any.
    mask: the files of a mask that the cube is centred on, if any.
    coordinates: the coordinate system of `centre`. "lps" is DICOM's, in millimetres, and "ras" is NIfTI's. "voxel"
        counts from 0 along the file's i, j and k. "auto" is "lps", and an error if `centre` may also be voxel indices.
    """

    name: str
    channels: Sequence[Sequence[File]]
    centre: Sequence[float] | None = None
    mask: Sequence[File] = ()
    coordinates: Literal["auto", "lps", "ras", "voxel"] = "auto"

    @property
    def centred(self) -> bool:
        """Whether it has a `centre` or a `mask`."""
        return self.centre is not None or bool(self.mask)

    def middle(self, grid: Grid, reader_version: int = READER_VERSION) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the cube's centre in LPS, and the extent of any mask along z, y and x, in millimetres.

        grid: the first channel's, in its file's axis order.
        reader_version: `Display.reader_version` of the run that the cube is for.
        """
        location = self._locate_centre(grid, reader_version)
        return location.centre, location.mask_extent

    def _locate_centre(self, grid: Grid, reader_version: int) -> "_Location":
        if self.mask:
            return self._locate_mask(grid, reader_version)
        if self.centre is None:
            return _Location(grid.centre)
        centre = np.array(self.centre, float)
        points = {"lps": centre, "ras": centre * [-1, -1, 1], "voxel": grid.index_to_point(centre[::-1])}
        point = points.get(self.coordinates, centre)
        may_be_indices = (
            self.coordinates == "auto" and (centre == centre.round()).all() and grid.contains_point(points["voxel"])
        )
        if may_be_indices and not np.allclose(point, points["voxel"]):
            raise UqbenchError(f"The centre of {self.name} may be in voxels or in millimetres. {_COORDINATES_HINT}")
        if not grid.contains_point(point):
            raise UqbenchError(f"The centre of {self.name} lies outside {self.channels[0][0]}. {_COORDINATES_HINT}")
        return _Location(point)

    def _locate_mask(self, grid: Grid, reader_version: int) -> "_Location":
        layers = read_volumes(self.mask, "channels", reader_version=reader_version)
        mask = dataclasses.replace(layers[0], values=functools.reduce(np.fmax, (layer.values for layer in layers)))
        threshold = 0.0
        if reader_version != LEGACY_READER_VERSION:
            mask = self._align_volume(mask, self.mask[0], grid)
            if mask.values.dtype.kind == "f":  # A scale factor in the file leaves the background slightly off 0.
                threshold = float(np.clip(np.fmax.reduce(mask.values, axis=None) / 100, 0, 0.5))
        remarks = mask.remarks
        if mask.grid.shape == grid.shape and not has_same_field_of_view(mask.grid, grid):
            remarks += ("displaced mask",)
        mask = mask.upright()
        foreground = mask.values > threshold
        occupied_indices = [np.flatnonzero(foreground.any(other_axes)) for other_axes in ((1, 2), (0, 2), (0, 1))]
        if not len(occupied_indices[0]):
            raise UqbenchError(f"The mask {self.mask[0]} is empty.")
        first_indices, last_indices = np.array([span[[0, -1]] for span in occupied_indices]).T
        point = mask.grid.index_to_point((first_indices + last_indices) / 2)
        if not grid.contains_point(point):
            raise UqbenchError(f"The mask {self.mask[0]} lies outside {self.channels[0][0]}: their geometries differ.")
        return _Location(point, (last_indices - first_indices + 1) * mask.grid.spacing, remarks)

    def _align_volume(self, volume: Volume, file: File, grid: Grid) -> Volume:
        """Position the mask or additional channel `volume`, from `file`, on the first channel's `grid`."""
        scan_file = self.channels[0][0]
        if not file.is_volume():
            return volume
        try:
            return align_volume(volume, grid, is_dicom_scan=not scan_file.is_volume())
        except ValueError as error:
            raise UqbenchError(
                f"{file} cannot be positioned on {scan_file}: {error}. Save it with the scan's geometry."
            ) from None

    def read_channels(self, display: Display) -> Iterator[Volume]:
        """Yield each channel's volume in the units of `display`, one file or series at a time, with finite values."""
        first_grid = None
        for channel in self.channels:
            for volume in read_volumes(channel, display.frames, reader_version=display.reader_version):
                first_grid = first_grid or volume.grid
                if display.reader_version == LEGACY_READER_VERSION:
                    yield volume
                else:
                    yield _fill_missing_values(self._align_volume(volume, channel[0], first_grid), channel[0])


_COORDINATES_HINT = "Give --set data.centre=lps, ras or voxel."


@dataclass(frozen=True)
class _Location:
    """A cube's centre in LPS, and the extent of any mask's bounding box along z, y and x, in millimetres."""

    centre: np.ndarray
    mask_extent: np.ndarray | None = None
    remarks: tuple[str, ...] = ()


def _fill_missing_values(volume: Volume, file: File) -> Volume:
    """Replace NaN and infinity, which would spread in resampling, with the lowest finite value or 0 if lower."""
    values = volume.values
    if values.dtype.kind != "f" or np.isfinite([values.min(), values.max()]).all():
        return volume
    finite_mask = np.isfinite(values)
    if not finite_mask.any():
        raise UqbenchError(f"{file} holds only NaN or infinity.")
    values = np.where(finite_mask, values, values.min(where=finite_mask, initial=0))
    return dataclasses.replace(volume, values=values, remarks=(*volume.remarks, "missing values"))


def _compute_preferred_cube_width(scan: Scan, size: int, display: Display) -> float:
    """Return the width, in millimetres, of the cube that would suit `scan`."""
    grid = read_grid(scan.channels[0], reader_version=display.reader_version)
    _, mask_extent = scan.middle(grid, display.reader_version)
    if mask_extent is not None:
        return float(max(_MASK_MARGIN_FACTOR * mask_extent.max(), size * grid.spacing.min() / 2))
    if scan.centred:
        return float(size * grid.spacing.min())
    return float(grid.extent.min() if display.fit == "crop" else grid.extent.max())


@dataclass(frozen=True)
class _Channel:
    """The statistics of one channel of a cube.

    span: its range, in the file's units.
    is_hounsfield: whether it is in Hounsfield units, or None if that is unknown.
    unit_factors: the factor that converts it to each PET unit.
    level: the result of `compute_upper_quartile_offset`.
    """

    span: Range
    is_hounsfield: bool | None
    unit_factors: dict[str, float]
    level: float


@dataclass(frozen=True)
class _Cube:
    """A worker's result for one scan. `values` is `[channels, size, size, size]`, in the files' units, NaN outside."""

    values: np.ndarray
    channels: list[_Channel]
    scan_digest: str
    meta: dict[str, str | float]
    patient: str | None
    remarks: tuple[str, ...]
    thumbnail: np.ndarray
    is_label_map: bool


def _cut_cube(scan: Scan, size: int, display: Display) -> _Cube:
    """Read `scan`, and resample each channel to a cube of `size` voxels that is positioned by the first channel."""
    cubes: list[np.ndarray] = []
    channels = []
    digests = []
    remarks: set[str] = set()
    for file_volume in scan.read_channels(display):
        volume = file_volume.upright()
        if not cubes:
            grid = volume.grid
            location = scan._locate_centre(file_volume.grid, display.reader_version)
            lengths = grid.extent if display.fit == "stretch" and not scan.centred else size * display.spacing
            thumbnail = _make_thumbnail(volume, location.centre, scan.centred)
            patient = volume.patient
            is_mask = len(scan.channels) == 1 and is_label_map(file_volume.values, is_volume=True)
            meta = volume.meta | dict(zip(("depth", "height", "width"), grid.shape, strict=True))
            meta |= {"slice_mm": round(float(grid.spacing[0]), 3), "pixel_mm": round(float(grid.spacing[2]), 3)}
            remarks.update(location.remarks)
            extent = grid.extent if location.mask_extent is None else location.mask_extent
            if scan.centre is None and display.fit != "crop" and np.any(extent > _CUBE_OVERFLOW_RATIO * lengths):
                remarks.add("larger than the cube")
        cube = volume.cube(size, lengths, location.centre)
        cubes.append(cube)
        if np.isnan(cube).all():
            raise UqbenchError(
                f"Channel {len(cubes)} of {scan.name} has no voxel in the cube. Check that its channels overlap."
            )
        digests.append(pixel_digest(np.nan_to_num(_subsample(volume.values, _DIGEST_SAMPLE_LENGTH))))
        span = float(np.nanmin(cube)), float(np.nanmax(cube))
        channels.append(
            _Channel(span, _is_hounsfield(volume), volume.unit_factors, compute_upper_quartile_offset(cube))
        )
        remarks.update(volume.remarks)
    digest = files.digest(digests) if any(digests) else ""
    return _Cube(np.stack(cubes), channels, digest, meta, patient, tuple(sorted(remarks)), thumbnail, is_mask)


def _subsample(values: np.ndarray, max_length: int) -> np.ndarray:
    """Return every n-th voxel of `values` as float32, so that no axis is longer than `max_length`."""
    strides = tuple(slice(None, None, math.ceil(length / max_length)) for length in values.shape)
    return values[strides].astype(np.float32)


def _is_hounsfield(volume: Volume) -> bool | None:
    """Return whether `volume` is in Hounsfield units, by its header or else its values, or None if inconclusive."""
    if "units" in volume.meta or volume.meta.get("modality") in ("MR", "PT", "NM"):
        return volume.meta.get("units") == "HU"
    return detect_hounsfield(_subsample(volume.values, _HOUNSFIELD_SAMPLE_LENGTH))


def _choose_units(channels: Sequence[_Channel]) -> str:
    """Return the PET units for one channel of all scans: those that they share, or else those that most convert to."""
    factors = [channel.unit_factors for channel in channels if channel.unit_factors]
    stated_units = [next(iter(scan_factors)) for scan_factors in factors]
    if len(set(stated_units)) <= 1:
        return next(iter(stated_units), "")
    candidates = dict.fromkeys([SUV, ACTIVITY, *stated_units])
    return max(candidates, key=lambda units: sum(units in scan_factors for scan_factors in factors))


def _get_unit_factors(scan: Scan, channels: Sequence[_Channel], units: Sequence[str]) -> np.ndarray:
    """Return the factor that converts each channel to its `units`. It is 1 for any but PET with stated units."""
    factors = np.ones(len(channels), np.float32)
    for index, (channel, expected) in enumerate(zip(channels, units, strict=False)):
        if not (expected and channel.unit_factors):
            continue
        if expected not in channel.unit_factors:
            raise UqbenchError(
                f"The PET of {scan.name} has the units {next(iter(channel.unit_factors))}; expected {expected}, as in "
                "the other scans. Its header allows no conversion: between BQML and SUVbw that needs PatientWeight, "
                "the dose, half-life and time of the injection, and DecayCorrection START or ADMIN."
            )
        factors[index] = channel.unit_factors[expected]
    return factors


def _make_thumbnail(volume: Volume, centre: np.ndarray, is_centred: bool) -> np.ndarray:
    """Return a thumbnail that no option affects. That of a thin stack has three slices, not three orthogonal planes."""
    width = min(THUMBNAIL_WIDTH, max(volume.grid.shape))
    cube = volume.cube(width, width * volume.grid.spacing.min() if is_centred else volume.grid.extent, centre)
    thin_axis = int(np.argmin(volume.grid.shape)) if min(volume.grid.shape) < width / 4 else None
    return make_volume_thumbnail(cube[None], _compute_robust_range(cube), thin_axis)


def _compute_robust_range(cube: np.ndarray) -> Range:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        low, high = np.nanquantile(cube, [0.005, 0.999]).tolist()
        return (low, high) if high > low else (float(np.nanmin(cube)), float(np.nanmax(cube)))


def apply_windows(cubes: np.ndarray, factors: np.ndarray, windows: Mapping[str, Range] | None) -> np.ndarray:
    """Return `cubes`, times each channel's unit factor, from 0 to 255 and with the channels last."""
    scaled_cubes = cubes * factors[:, None, None, None]
    channels = [
        to_grey_levels(cube, (windows or {}).get(f"channel {number}") or _compute_robust_range(cube))
        for number, cube in enumerate(scaled_cubes, 1)
    ]
    return np.stack(channels, -1).astype(np.float16)


@dataclass
class Cubes:
    """The result of `decode_scans`, with the methods of `Decoded`.

    display: how the scans were resampled and windowed, for `Dataset.display`.
    found: the description of each cube.
    scans: a digest for each cube, which is equal for the cubes that were cut from one scan.
    notes: sentences about corrections to the scans, for `Dataset.notes`.
    """

    display: Display
    found: list[Found] = field(default_factory=list)
    scans: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    _cubes: list[tuple[SpooledArray, np.ndarray]] = field(default_factory=list)
    _measurements: list[Measurements] = field(default_factory=list)

    def list_measurements(self) -> list[Measurements]:
        """Return what each volume contributes to the windows and the spacing, for `Case.measurements`."""
        return [measurements.copy() for measurements in self._measurements]

    def share_windows(self, window: Range | None = None, among: Sequence[bool] | None = None) -> None:
        """Set each channel's window: `window`, or one fitted on the cases that `among` marks.

        No window is fitted for a channel whose scale differs between the cases, as that of MR does.
        """
        cases = self.list_measurements()
        if window:
            windows = {f"channel {index + 1}": window for index in range(len(cases[0]["channel_spans"]))}
        else:
            windows = fit_volume_windows(list(itertools.compress(cases, among or ())) or cases)
        self.display = dataclasses.replace(self.display, windows=windows)

    def images(self) -> Iterator[np.ndarray]:
        """Yield the cubes in the order of `found`, as float16 from 0 to 255 with the channels last."""
        return (apply_windows(read(), factors, self.display.windows) for read, factors in self._cubes)


def decode_scans(scans: Sequence[Scan], size: int, display: Display, among: Sequence[bool]) -> Cubes:
    """Resample each scan to a cube.

    scans: the files of each case.
    size: the cube's edge length in voxels.
    display: how to resample. Without its `spacing`, one is fitted. Without its `units`, PET is converted only if the
        scans' units differ.
    among: true for the scans that the spacing is fitted on.
    """
    if size > MAX_CUBE_SIZE:
        raise UqbenchError(f"Volumes are limited to {MAX_CUBE_SIZE} voxels a side, and data.size is {size}.")
    cache.get_cache_directory().mkdir(parents=True, exist_ok=True)

    # Every header is read first, so that an oversized volume is rejected before any is loaded.
    measure = functools.partial(_compute_preferred_cube_width, size=size, display=display)
    field_widths = dict(map_collecting_errors(measure, scans, "Reading headers", _MAX_WORKERS))
    # A cube that crops its scan suits the median scan. Any other must contain nearly every scan or mask.
    is_cropped = scans[0].centre is not None or (display.fit == "crop" and not scans[0].mask)
    quantile = 0.5 if is_cropped else 0.99
    measurements = [Measurements(spacing=width / size, spacing_quantile=quantile) for width in field_widths.values()]
    if not display.spacing:
        spacing = fit_voxel_spacing(list(itertools.compress(measurements, among)) or measurements)
        display = dataclasses.replace(display, spacing=spacing)

    cubes = Cubes(dataclasses.replace(display, centred=scans[0].centred), _measurements=measurements)
    spool = Spool()
    remark_counts: collections.Counter[str] = collections.Counter()
    spooled_values = []
    scan_channels: list[list[_Channel]] = []
    cut_cube = functools.partial(_cut_cube, size=size, display=display)
    for index, cube in map_collecting_errors(cut_cube, scans, "Reading volumes", _MAX_WORKERS):
        scan = scans[index]
        if scan_channels and len(cube.channels) != len(scan_channels[0]):
            raise UqbenchError(f"{scan.name} has {len(cube.channels)} channels, unlike {scans[0].name}.")
        cubes.found.append(_create_image_info(index, scan, cube, spool))
        cubes.scans.append(cube.scan_digest)
        spooled_values.append(spool.add(cube.values))
        scan_channels.append(cube.channels)
        remark_counts.update(cube.remarks)

    units = list(display.units) or [_choose_units(channels) for channels in zip(*scan_channels, strict=True)]
    if any(units):
        cubes.display = dataclasses.replace(cubes.display, units=tuple(units))
    for index, channels in enumerate(scan_channels):
        factors = _get_unit_factors(scans[index], channels, units)
        if (factors != 1).any():
            remark_counts["converted units"] += 1
        if units[0] and channels[0].unit_factors:
            cubes.found[index].meta["units"] = units[0]
        cubes._cubes.append((spooled_values[index], factors))
        cubes._measurements[index] |= _measure_channels(channels, factors.tolist())
    cubes.notes = [f"{_NOTE_BY_REMARK[remark]}: {count}." for remark, count in remark_counts.items()]
    return cubes


def _create_image_info(index: int, scan: Scan, cube: _Cube, spool: Spool) -> Found:
    """Return the `Found` record of the `cube` of `scan`, and write its thumbnail to `spool`."""
    location_digests = [pixel_digest(np.nan_to_num(cube.thumbnail))] if scan.centred else []
    return Found(
        index=index,
        file=dataclasses.replace(scan.channels[0][0], name=scan.name),
        part="",
        digest=files.digest(cube.scan_digest, location_digests) if cube.scan_digest else "",
        meta=cube.meta,
        patient=cube.patient,
        grey=True,
        thumbnail=spool.add(cube.thumbnail),
        is_label_map=cube.is_label_map,
    )


def _measure_channels(channels: Sequence[_Channel], unit_factors: Sequence[float]) -> Measurements:
    """Return the measurements of one scan's `channels`, each multiplied by its entry of `unit_factors`."""
    channel_factors = list(zip(channels, unit_factors, strict=True))
    return Measurements(
        channel_spans=[(channel.span[0] * factor, channel.span[1] * factor) for channel, factor in channel_factors],
        channel_levels=[channel.level * factor for channel, factor in channel_factors],
        channel_is_hounsfield=[channel.is_hounsfield for channel in channels],
    )


_NOTE_BY_REMARK = {
    "uneven slices": "Series with uneven slices, which were interpolated by their positions",
    "gantry tilt": "Series with a gantry tilt, which was corrected",
    "reference images": "Series with a localizer or screenshot among their slices, which was left out",
    "converted units": "PET series that were converted to the units of the others, as between BQML and SUVbw",
    "missing values": "Scans with NaN or infinite voxels, which became background",
    "geometry of the scan": "Masks or channels with no geometry, which were given their scan's",
    "displaced mask": "Masks with their scan's size and a different geometry, which were positioned by their headers",
    "larger than the cube": "Scans or masks that reach beyond their cube (data.spacing)",
}
