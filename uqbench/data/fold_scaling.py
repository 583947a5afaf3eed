"""Gives each fold a version of the dataset whose window and spacing come from that fold's training cases alone."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from uqbench.data import input_scaling
from uqbench.data.contract import Traits
from uqbench.data.store import PreparedDataset
from uqbench.io.intensity import Display, Range
from uqbench.util import files

DatasetReloader = Callable[[Display], PreparedDataset]
"""Prepares the same files again, with the windows and spacing of a `Display`."""


def scale_by_fold(
    data: PreparedDataset, training_rows: Sequence[np.ndarray], reload: DatasetReloader
) -> PreparedDataset:
    """Return `data` with a version for each fold, which is fitted on that fold's entry of `training_rows`."""
    if not any(data.columns.get("measurements", ())):
        return data
    return combine_fold_versions(data, [_fit_fold_version(data, rows.tolist(), reload) for rows in training_rows])


def restore_fold_versions(
    data: PreparedDataset, fold_traits: Sequence[Traits], reload: DatasetReloader
) -> PreparedDataset:
    """Return `data` with the version of each fold of a finished run, as its `fold_traits` describe it."""
    if not any(data.columns.get("measurements", ())):
        return data
    versions = [_replace_window(_apply_display(data, traits.display, reload), traits.window) for traits in fold_traits]
    return combine_fold_versions(data, versions)


def combine_fold_versions(data: PreparedDataset, versions: Sequence[PreparedDataset]) -> PreparedDataset:
    """Return one dataset whose `get_fold_version` returns each of `versions`, or the first if all are equal."""
    presentations = [version.input_digest for version in versions]
    if len({_hash_scaling(version.traits.display, version.traits.window) for version in versions}) == 1:
        return versions[0]
    return dataclasses.replace(data, input_digest=files.digest(presentations), fold_versions=tuple(versions))


def _fit_fold_version(data: PreparedDataset, rows: Sequence[int], reload: DatasetReloader) -> PreparedDataset:
    """Return `data` with the windows and spacing that are fitted on `rows`."""

    def select_measurements(version: PreparedDataset) -> list[input_scaling.Measurements]:
        return [version.columns["measurements"][row] or input_scaling.Measurements() for row in rows]

    measurements = select_measurements(data)
    if "array_span" in measurements[0]:
        return _replace_window(data, input_scaling.fit_array_window(measurements))
    version = data
    if "spacing" in measurements[0]:  # The spacing comes first, since it decides which voxels a window is fitted to.
        display = dataclasses.replace(data.traits.display, spacing=input_scaling.fit_voxel_spacing(measurements))
        version = _apply_display(data, display, reload)
        measurements = select_measurements(version)
    if "channel_spans" in measurements[0]:
        windows = input_scaling.fit_volume_windows(measurements)
    elif data.traits.volume:
        return version
    else:
        windows = input_scaling.fit_image_windows(measurements)
    return _apply_display(version, dataclasses.replace(version.traits.display, windows=windows), reload)


def _hash_scaling(display: Display, window: Range = (0, 0)) -> str:
    windows = {scale: list(map(float, limits)) for scale, limits in (display.windows or {}).items()}
    reader_version = display.reader_version if display.spacing or windows else None
    return files.digest(windows, display.spacing, reader_version, list(map(float, window)))


def _apply_display(data: PreparedDataset, display: Display, reload: DatasetReloader) -> PreparedDataset:
    return data if _hash_scaling(display) == _hash_scaling(data.traits.display) else reload(display)


def _replace_window(data: PreparedDataset, window: Range) -> PreparedDataset:
    if window == data.traits.window:
        return data
    traits = dataclasses.replace(data.traits, window=window)
    return dataclasses.replace(data, traits=traits, input_digest=files.digest(data.input_digest, window))
