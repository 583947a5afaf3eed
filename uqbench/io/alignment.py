"""Positions a mask or a further channel on its scan, where its file has lost the scan's geometry."""

import dataclasses

import numpy as np

from uqbench.io.grid import Grid, Volume

_TOLERANCE = 1e-3


def align_volume(volume: Volume, scan_grid: Grid, *, is_dicom_scan: bool) -> Volume:
    """Return `volume` on `scan_grid` if only their indices relate them, and otherwise at its own position.

    Both are in their files' axis order. Raise ValueError if neither the indices nor the headers relate them.
    """
    grid = volume.grid
    if has_same_field_of_view(grid, scan_grid) and grid.has_geometry == scan_grid.has_geometry:
        return volume
    if grid.shape == scan_grid.shape:
        if not _has_lost_geometry(grid, scan_grid):
            return volume
        # Converters order a series' rows and slices differently. Only ITK's default direction implies DICOM's order.
        if is_dicom_scan and not any(_has_directions(grid, steps) for steps in (np.eye(3)[::-1], scan_grid.steps)):
            raise ValueError("it has no geometry, and the order of its rows and slices in the DICOM series is unknown")
        return dataclasses.replace(volume, grid=scan_grid, remarks=(*volume.remarks, "geometry of the scan"))
    is_identity = _has_default_position(grid) and np.allclose(grid.spacing, 1)
    is_corner_crop = np.allclose(grid.origin, scan_grid.origin) and np.allclose(grid.steps, scan_grid.steps)
    is_transposed = sorted(grid.shape) == sorted(scan_grid.shape)
    if not (grid.has_geometry and scan_grid.has_geometry) or (is_identity and (is_transposed or not is_corner_crop)):
        raise ValueError(
            f"its size {grid.shape[::-1]} differs from the scan's {scan_grid.shape[::-1]}, and one has no geometry"
        )
    return volume


def has_same_field_of_view(first: Grid, second: Grid) -> bool:
    """Return whether two grids cover the same box, to within half a voxel."""
    tolerance = max(first.spacing.max(), second.spacing.max()) / 2
    return bool(np.abs([first.centre - second.centre, first.extent - second.extent]).max() <= tolerance)


def _has_lost_geometry(grid: Grid, scan_grid: Grid) -> bool:
    """Return whether `grid`, of the scan's shape, has defaults where the scan has a position or a spacing."""
    if not (grid.has_geometry and scan_grid.has_geometry):
        return True
    if np.allclose(grid.spacing, 1):
        return _has_default_position(grid) or np.allclose(grid.origin, scan_grid.origin, atol=_TOLERANCE)
    return _has_default_position(grid) and np.allclose(grid.spacing, scan_grid.spacing, atol=_TOLERANCE)


def _has_directions(grid: Grid, steps: np.ndarray) -> bool:
    directions = steps / np.linalg.norm(steps, axis=1, keepdims=True)
    return np.allclose(grid.steps / grid.spacing[:, None], directions, atol=_TOLERANCE)


def _has_default_position(grid: Grid) -> bool:
    """Return whether `grid` is what a library writes for a bare array: at the origin, along the axes of LPS or RAS."""
    is_axis_aligned = any(_has_directions(grid, np.diag(signs)[::-1]) for signs in ((1, 1, 1), (-1, -1, 1)))
    return is_axis_aligned and not grid.origin.any()
