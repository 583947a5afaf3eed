"""Voxels in patient coordinates, and their resampling to a cube. Coordinates are DICOM's: LPS, in millimetres."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

MAX_VOXELS = 400_000_000
_VOXEL_TOLERANCE = 1e-3
"""In voxels. Formats round positions differently, and that rounding must not move an edge."""


@dataclass(frozen=True)
class Grid:
    """The positions of a volume's voxels.

    shape: the number of voxels along each array axis.
    origin: x, y and z of the first voxel.
    steps: `[3, 3]`; each row is the displacement to the next voxel along one array axis. The rows need not be
        orthogonal, as with gantry tilt.
    has_geometry: False if the file states no position, so that `origin` and the directions are the format's defaults.
    """

    shape: tuple[int, ...]
    origin: np.ndarray
    steps: np.ndarray
    has_geometry: bool = True

    @property
    def spacing(self) -> np.ndarray:
        return np.asarray(np.linalg.norm(self.steps, axis=1))

    @property
    def centre(self) -> np.ndarray:
        return self.index_to_point((np.array(self.shape) - 1) / 2)

    @property
    def axis_order(self) -> tuple[int, ...]:
        """The array axes that are closest to z, y and x."""
        directions = self.steps / self.spacing[:, None]
        cosines = np.abs(directions).round(4)
        return max(itertools.permutations(range(3)), key=lambda axes: cosines[list(axes), [2, 1, 0]].sum())

    @property
    def extent(self) -> np.ndarray:
        """The lengths in millimetres along the array axes that are closest to z, y and x."""
        return np.asarray((self.spacing * self.shape)[list(self.axis_order)])

    def index_to_point(self, index: np.ndarray) -> np.ndarray:
        """Convert a fractional array `index` to x, y and z."""
        return np.asarray(self.origin + index @ self.steps)

    def point_to_index(self, point: np.ndarray) -> np.ndarray:
        """Convert x, y and z to a fractional array index."""
        return np.asarray((point - self.origin) @ np.linalg.inv(self.steps))

    def contains_point(self, point: np.ndarray) -> bool:
        """Return whether `point`, as x, y and z, is inside the grid."""
        distances = np.abs(self.point_to_index(point) - self.point_to_index(self.centre))
        return bool((distances <= np.array(self.shape) / 2 + _VOXEL_TOLERANCE).all())

    def validate(self, volume_count: int = 1) -> "Grid":
        """Return the grid. Raise ValueError if it is degenerate, or if `volume_count` volumes exceed `MAX_VOXELS`."""
        if math.prod(self.shape) * volume_count > MAX_VOXELS:
            sizes = list(self.shape[::-1])
            if volume_count > 1:
                sizes.append(volume_count)
            size_text = " x ".join(map(str, sizes))
            raise ValueError(f"{size_text} is more than the limit of {MAX_VOXELS // 10**6} million voxels")
        is_finite = np.isfinite(self.origin).all() and np.isfinite(self.steps).all()
        # The threshold is relative to the spacing, since a voxel of a micrometre is valid.
        if not (is_finite and min(self.shape) > 0 and abs(np.linalg.det(self.steps)) > 1e-6 * self.spacing.prod()):
            raise ValueError("its voxels have no size or position")
        return self


def create_grid(sizes: Sequence[int], origin: np.ndarray, steps: np.ndarray, *, has_geometry: bool = True) -> Grid:
    """Return the grid of a file with up to three axes. `sizes` and the rows of `steps` are in its order: i, j, k.

    A file of one slice often has no third step. It gets one of 1 mm along the slice's normal.
    """
    shape = tuple(int(size) for size in (*sizes, 1, 1)[2::-1])
    steps = np.vstack([steps, np.zeros((3 - len(steps), 3))])
    normal = np.cross(steps[0], steps[1])
    if shape[0] == 1 and not steps[2].any() and normal.any():
        steps[2] = normal / np.linalg.norm(normal)
    return Grid(shape, np.asarray(origin, float), steps[::-1], has_geometry)


@dataclass(frozen=True)
class VolumeHeader:
    """A volume file's geometry. `read_values` loads its voxels as `[volume_count, *grid.shape]`."""

    grid: Grid
    volume_count: int
    read_values: Callable[[], np.ndarray]


@dataclass(frozen=True)
class Volume:
    """Voxel values on a grid.

    values: the voxels, with the shape `grid.shape`.
    grid: the voxels' positions, in LPS and millimetres.
    meta: "format", and "modality", "units" and "scanner" where the file states them.
    patient: the PatientID of a DICOM series.
    remarks: the corrections that were applied in reading, such as "uneven slices".
    unit_factors: of PET, the factor that converts `values` to each unit that its header allows, such as "SUVbw".
    """

    values: np.ndarray
    grid: Grid
    meta: dict[str, str | float] = dataclasses.field(default_factory=dict)
    patient: str | None = None
    remarks: tuple[str, ...] = ()
    unit_factors: dict[str, float] = dataclasses.field(default_factory=dict)

    def upright(self) -> "Volume":
        """Return a view whose axes are transposed and flipped to run along z, y and x as closely as possible."""
        axis_order = list(self.grid.axis_order)
        steps = self.grid.steps[axis_order]
        values = self.values.transpose(axis_order)
        flip_mask = steps[[0, 1, 2], [2, 1, 0]] < 0
        origin = self.grid.origin + (flip_mask * (np.array(values.shape) - 1)) @ steps
        grid = Grid(values.shape, origin, steps * np.where(flip_mask, -1, 1)[:, None], self.grid.has_geometry)
        return dataclasses.replace(self, values=np.flip(values, tuple(np.flatnonzero(flip_mask).tolist())), grid=grid)

    def cube(self, size: int, field: np.ndarray | float, centre: np.ndarray) -> np.ndarray:
        """Resample a box to `size` voxels along each axis. Voxels outside the volume are NaN.

        `field` is the box's lengths along z, y and x, and `centre` is its x, y and z, in millimetres.
        """
        from scipy import ndimage

        volume = self.upright()
        grid = volume.grid
        shape = np.array(grid.shape)
        output_spacing = np.broadcast_to(field, 3) / size
        index_steps = (np.eye(3)[::-1] * output_spacing[:, None]) @ np.linalg.inv(grid.steps)
        offsets = np.arange(size) - (size - 1) / 2
        z, y, x = np.ix_(offsets, offsets, offsets)
        source_indices = [
            centre_index + z * step[0] + y * step[1] + x * step[2]
            for centre_index, step in zip(grid.point_to_index(centre), index_steps.T, strict=True)
        ]

        # Blocks of voxels are averaged first, to avoid aliasing in a coarse cube.
        block_sizes = np.clip((output_spacing / grid.spacing + _VOXEL_TOLERANCE).astype(int), 1, shape)
        starts = np.clip([int(indices.min()) - 1 for indices in source_indices], 0, shape - 1)
        starts = starts // block_sizes * block_sizes
        stops = np.clip([int(indices.max()) + 2 for indices in source_indices], starts + 1, shape) + 2 * block_sizes
        block_means = _average_blocks(volume.values[tuple(map(slice, starts, stops))], block_sizes)
        block_indices = [
            (indices - start - (block_size - 1) / 2) / block_size
            for indices, start, block_size in zip(source_indices, starts, block_sizes, strict=True)
        ]
        cube = ndimage.map_coordinates(block_means, block_indices, order=1, mode="nearest")

        # A volume thinner than one output voxel is widened to that voxel, so that it is still sampled.
        for indices, length, step in zip(source_indices, shape, np.abs(index_steps).max(0), strict=True):
            cube[np.abs(indices - (length - 1) / 2) > max(length, step) / 2 + _VOXEL_TOLERANCE] = np.nan
        return np.asarray(cube)


def _average_blocks(values: np.ndarray, block_sizes: np.ndarray) -> np.ndarray:
    """Return the float32 mean of each block of `block_sizes` voxels. The last block along an axis may be shorter."""
    # Reducing the axis with the longest stride first is fastest.
    for axis in np.argsort([-abs(stride) for stride in values.strides]):
        block_size = block_sizes[axis]
        if block_size > 1:
            planes = np.moveaxis(values, axis, 0)
            means = planes[::block_size].astype(np.float32)
            for offset in range(1, block_size):
                offset_planes = planes[offset::block_size]
                means[: len(offset_planes)] += offset_planes
            means /= np.minimum(block_size, len(planes) - block_size * np.arange(len(means)))[:, None, None]
            values = np.moveaxis(means, 0, axis)
    return values.astype(np.float32, copy=False)
