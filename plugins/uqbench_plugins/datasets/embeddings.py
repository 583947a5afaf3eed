"""Precomputed features: an .npy whose rows correspond to those of a table in the same directory."""

import dataclasses
import shlex
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from uqbench import UqbenchError
from uqbench.data import Augmentation, Dataset, Source, attach_arrays, scan_rows
from uqbench_plugins.datasets import EmbeddingOptions

MAX_FEATURE_COUNT = 16_384


def load_dataset(options: EmbeddingOptions, source: Source) -> Dataset:
    """Load each row of features as a 1x1 image. `source.root` is the table, the .npy or their directory."""
    is_array_root = source.root.suffix.lower() == ".npy"
    table_source = dataclasses.replace(source, root=source.root.parent) if is_array_root else source
    manifest = scan_rows(table_source, options)
    table_path = manifest.cases[0].file.path
    array_path = source.root if is_array_root else _find_array(options, table_path)
    source.watched.append(array_path)
    features = _read_features(array_path)
    if len(manifest.cases) != len(features):
        raise UqbenchError(
            f"{array_path} has {len(features)} rows and {table_path} has {len(manifest.cases)}. "
            "They must have the same rows, in the same order."
        )
    return attach_arrays(
        manifest,
        features[:, None, None],
        source,
        options,
        channels=features.shape[1],
        size=1,
        window=(float(features.min()), float(features.max())),
        augmentation=Augmentation(0, 0, 0),
    )


def read_inputs(options: EmbeddingOptions, argument: str) -> Iterator[tuple[np.ndarray, float]]:
    """Yield each row of the .npy that an `argument` of `uqbench predict` names, as a 1x1 image with its `Case.view`."""
    return ((row[None, None], 1.0) for row in _read_features(Path(argument)))


def _find_array(options: EmbeddingOptions, table_path: Path) -> Path:
    """Return the .npy that `options.features` names, or else the one with the table's stem, or else the only one."""
    if options.features != "auto":
        return table_path.parent / options.features
    paths = sorted(
        path for path in table_path.parent.iterdir() if path.suffix.lower() == ".npy" and path.name[0] != "."
    )
    paths = [path for path in paths if path.stem == table_path.stem] or paths
    if not paths:
        raise UqbenchError(f"No .npy of features is in the directory of {table_path}.")
    if len(paths) > 1:
        raise UqbenchError(
            f"The directory of {table_path} contains several feature files: {', '.join(path.name for path in paths)}. "
            f"Select one, for example with --set {shlex.quote(f'data.features={paths[0].name}')}."
        )
    return paths[0]


def _read_features(path: Path) -> np.ndarray:
    """Read and validate the .npy at `path`, as float32 of shape `[cases, features]`."""
    try:
        features = np.atleast_2d(np.load(path, mmap_mode="r", allow_pickle=False).squeeze())
    except (ValueError, EOFError, AttributeError) as error:
        raise UqbenchError(f"{path} is not a readable .npy of numbers: {error}") from None
    if features.ndim != 2 or features.dtype.kind not in "iuf" or features.shape[1] > MAX_FEATURE_COUNT:
        raise UqbenchError(
            f"{path} has dtype {features.dtype} and shape {features.shape}; "
            f"expected a row of at most {MAX_FEATURE_COUNT:,} numbers for each case."
        )
    non_finite_rows = np.flatnonzero(~np.isfinite(features).all(1))
    if len(non_finite_rows):
        raise UqbenchError(f"{path} has NaN or infinity in row {non_finite_rows[0]}, counted from 0.")
    return np.asarray(features, np.float32)
