"""Write and verify a run directory, the only output that contains case ids, per-case predictions and local paths."""

import contextlib
import glob
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any, NotRequired, TypedDict

import numpy as np

from uqbench.data.sets import EvaluationSet
from uqbench.data.split import Split
from uqbench.data.store import PreparedDataset, serialize_traits
from uqbench.io.table import write_table
from uqbench.results import record
from uqbench.results.case_table import TableCases
from uqbench.results.fold_artifacts import get_set_path
from uqbench.results.pooling import FoldResults, PooledPredictions
from uqbench.targets.base import Columns
from uqbench.task.geometry import RESAMPLING
from uqbench.util import files
from uqbench.util.errors import UqbenchError

RECORD_FILE = "record.json"
LOCAL_METADATA_FILE = "local.json"
CONTENTS_FILE = "contents.json"
CASE_TABLE_FILES = {"test": "predictions.csv", "ambiguous": "ambiguous.csv"}
"""The tables at the top level of a run directory, by set name. Those of other sets are in sets/."""


class ExternalSource(TypedDict):
    """Where an external set was read from.

    source: "DATASET:PATH", of which either part may be empty.
    input_digests: the digest of its images as each fold received them.
    """

    source: str
    input_digests: list[str]


class LocalMetadata(TypedDict):
    """The content of local.json: the paths, private settings and input format that are needed to reopen a run.

    held_out: the metadata column and the value of each set that `--hold-out` named.
    external: the location of each set that `--external` named, so that its images can be read again.
    files: the settings that are paths.
    private: the other settings that the record masks.
    shape, dtype: those of one stored image, with its channels first.
    view: the median of `Case.view`.
    traits: the serialized `Traits` of the dataset.
    fold_traits: those of each fold, if the folds' windows or spacings differ.
    resampling: the interpolation that the networks were trained with.
    format: 1, if the metadata were migrated from format 1.
    """

    data_root: str | None
    held_out: NotRequired[list[list[str]]]
    external: NotRequired[dict[str, ExternalSource]]
    files: dict[str, str | list[str]]
    private: dict[str, Any]
    shape: list[int]
    dtype: str
    view: float
    traits: dict[str, Any]
    fold_traits: NotRequired[list[dict[str, Any]]]
    resampling: str
    format: NotRequired[int]


class _FileEntry(TypedDict):
    """A file's entry in contents.json. `time` is its modification time in nanoseconds."""

    bytes: int
    time: int
    sha256: str


@contextlib.contextmanager
def create_run_directory(directory: Path) -> Iterator[Path]:
    """Yield a temporary directory to fill, whose files then become the run `directory`.

    An existing run is never deleted: its files are replaced one by one, and any others are kept.
    """
    with _create_temporary_directory(directory) as temporary_directory:
        yield temporary_directory
        if not directory.exists():
            files.write_json(temporary_directory / CONTENTS_FILE, _list_contents(temporary_directory))
            temporary_directory.replace(directory)
            return
        # The old listing is kept until the end, so that an interrupted repair leaves the run marked as damaged.
        intact_contents = {
            name: entry for name, entry in _read_contents(directory).items() if _is_intact(directory / name, entry)
        }
        new_contents = _list_contents(temporary_directory)
        _move_files(temporary_directory, directory, new_contents)
        files.write_json(directory / CONTENTS_FILE, intact_contents | new_contents)


@contextlib.contextmanager
def update_run_directory(directory: Path) -> Iterator[Path]:
    """Yield a temporary directory with links to the files of the run `directory`, and then move its changes to the run.

    Replace a linked file, and never write into it. The run is complete at every instant.
    """
    if (directory / CONTENTS_FILE).exists() and (corrupt_name := find_corrupt_file(directory)):
        raise UqbenchError(f"{directory / corrupt_name} is damaged. Repeat the run's command to repair it.")
    old_contents = _read_contents(directory) or _list_contents(directory)  # Format 1 has no listing.
    old_contents = {name: entry for name, entry in old_contents.items() if not name.startswith("report/")}
    with _create_temporary_directory(directory) as temporary_directory:
        for name in old_contents:
            files.link_or_copy(directory / name, temporary_directory / name)
        yield temporary_directory
        new_contents = {
            name: entry
            for name, entry in _list_contents(temporary_directory).items()
            if name not in old_contents or entry["sha256"] != old_contents[name].get("sha256")
        }
        # A file is unlisted while it is replaced, since both its old and its new version are valid.
        unchanged_contents = {name: entry for name, entry in old_contents.items() if name not in new_contents}
        files.write_json(directory / CONTENTS_FILE, unchanged_contents)
        _move_files(temporary_directory, directory, new_contents)
        files.write_json(directory / CONTENTS_FILE, unchanged_contents | new_contents)


@contextlib.contextmanager
def _create_temporary_directory(destination: Path) -> Iterator[Path]:
    """Yield a temporary sibling of `destination`, and delete it afterwards.

    The caller must hold the lock of `destination`, so any existing such directory was left by a killed process.
    """
    for stale_directory in destination.parent.glob(f".{glob.escape(destination.name)}.*.part"):
        files.remove_path(stale_directory)
    directory = files.make_temporary_path(destination)
    try:
        with files.add_path_to_write_errors(directory, destination):
            files.ensure_gitignore(directory)
            yield directory
    finally:
        files.remove_path(directory)


def _move_files(source: Path, destination: Path, names: Iterable[str]) -> None:
    """Move the files `names` between two directories. The record is last, since it refers to the other files."""
    for name in sorted(names, key=lambda name: name == RECORD_FILE):
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).replace(destination / name)


def _list_contents(directory: Path) -> dict[str, _FileEntry]:
    """Return an entry for each file under `directory`, by its relative path."""
    return {path.relative_to(directory).as_posix(): _make_file_entry(path) for path in files.iter_files(directory)}


def _make_file_entry(path: Path) -> _FileEntry:
    stat = path.stat()
    return {"bytes": stat.st_size, "time": stat.st_mtime_ns, "sha256": files.hash_file(path)}


def _read_contents(directory: Path) -> dict[str, _FileEntry]:
    """Return the entries of contents.json that are inside `directory`, or an empty dict if it is unreadable."""
    with contextlib.suppress(FileNotFoundError, ValueError, AttributeError):
        listing = files.read_json(directory / CONTENTS_FILE)
        return {name: entry for name, entry in listing.items() if ".." not in name.split("/") and name[:1] != "/"}
    return {}


def _is_intact(path: Path, entry: _FileEntry) -> bool:
    """Return whether the file `path` matches `entry`. It is hashed only if its size or modification time differs."""
    try:
        stat = path.stat()
        has_same_stats = (stat.st_size, stat.st_mtime_ns) == (entry["bytes"], entry["time"])
        return has_same_stats or files.hash_file(path) == entry["sha256"]
    except (OSError, KeyError, TypeError):
        return False


def find_corrupt_file(directory: Path, prefix: str = "") -> str | None:
    """Return the relative path of the first missing or modified file of a run that starts with `prefix`, or None."""
    contents = _read_contents(directory)
    if not contents:
        return CONTENTS_FILE
    for name, entry in contents.items():
        if name.startswith(prefix) and not _is_intact(directory / name, entry):
            return name
    return None


def write_run_files(
    directory: Path,
    run_record: record.Record,
    data: PreparedDataset,
    split: Split,
    fold_results: FoldResults,
    request_metadata: Mapping[str, Any],
) -> None:
    """Write all files of a run into `directory`, except the subdirectories of its folds.

    request_metadata: the keys of `LocalMetadata` that do not follow from `data`.
    """
    for set_name, file_name in CASE_TABLE_FILES.items():
        if fold_results.has_set(set_name):
            _write_case_table(directory / file_name, fold_results.pool_predictions(set_name), data)
    write_set_tables(directory, fold_results, ["validation", *run_record.sets])
    _write_split_table(directory / "split.csv", data, split)
    files.write_json(directory / LOCAL_METADATA_FILE, {**request_metadata, **_collect_data_metadata(data)})
    record.write_record(directory / RECORD_FILE, run_record)


def describe_external_sources(
    evaluation_sets: Sequence[EvaluationSet], sources: Mapping[str, str]
) -> dict[str, ExternalSource]:
    """Return the location of each of `evaluation_sets` that `sources`, which is `Request.external`, names."""
    return {
        evaluation_set.name: ExternalSource(
            source=sources[evaluation_set.name],
            input_digests=[
                evaluation_set.data.get_fold_version(fold_index).input_digest
                for fold_index in range(len(evaluation_set.fold_rows))
            ],
        )
        for evaluation_set in evaluation_sets
        if evaluation_set.name in sources
    }


def _write_split_table(path: Path, data: PreparedDataset, split: Split) -> None:
    """Write a row for each case in each fold. The column `side` is the name of a field of `FoldIndices`."""
    table_rows = [
        (data.columns["id"][row], data.groups[row], data.columns["label"][row], fold_index, split_name)
        for fold_index, fold in enumerate(split.folds)
        for split_name, rows in vars(fold).items()
        for row in rows
    ]
    write_table(path, ("id", "group", "label", "fold", "side"), table_rows)


def _collect_data_metadata(data: PreparedDataset) -> dict[str, Any]:
    """Return the keys of `LocalMetadata` that follow from `data`."""
    metadata: dict[str, Any] = {
        "shape": data.images.shape[1:],
        "dtype": data.images.dtype.str,
        "view": median(data.columns["view"]),
    }
    if data.fold_versions:
        metadata["fold_traits"] = [serialize_traits(version.traits) for version in data.fold_versions]
    return metadata | {"traits": serialize_traits(data.traits), "resampling": RESAMPLING}


def write_set_tables(directory: Path, fold_results: FoldResults, set_names: Iterable[str]) -> None:
    """Write a CSV table of the cases of each of `set_names` that was predicted.

    The many shifted versions of the test set omit the additional uncertainty scores, which are in the folds' files.
    """
    for set_name in filter(fold_results.has_set, set_names):
        pooled = fold_results.pool_predictions(set_name)
        has_test_cases = fold_results.has_set("test") and np.array_equal(
            pooled.ids, fold_results.pool_predictions("test").ids
        )
        scores = {} if has_test_cases else pooled.scores
        id_columns = {"id": pooled.ids.tolist(), "group": pooled.groups.tolist()}
        prediction_columns = fold_results.target.make_columns(pooled.rows, pooled.folds, scores)
        write_columns(get_set_path(directory, set_name).with_suffix(".csv"), id_columns | prediction_columns)


def write_external_run(directory: Path, run_record: record.Record, cases: TableCases) -> None:
    """Create the run `directory` for external predictions, with only their table and their record."""
    with create_run_directory(directory) as temporary_directory:
        write_columns(temporary_directory / "predictions.csv", make_external_columns(cases))
        record.write_record(temporary_directory / RECORD_FILE, run_record)


def make_external_columns(cases: TableCases) -> Columns:
    """Return the columns of predictions.csv for external predictions. Cases without ids are numbered."""
    ids = cases.ids or [f"{index:08}" for index in range(len(cases.rows.labels))]
    id_columns: Columns = {"id": ids, "group": cases.rows.groups.tolist()}
    prediction_columns = cases.target.make_columns(cases.rows, cases.folds, cases.scores)
    meta_columns = {cases.titles.get(key, key): cells for key, cells in cases.meta.items()}
    return id_columns | prediction_columns | prefix_meta_columns(meta_columns)


def _write_case_table(path: Path, pooled: PooledPredictions, data: PreparedDataset) -> None:
    """Write the predictions of `pooled`, with the metadata columns of `data` that are not private."""
    id_columns = {"id": pooled.ids.tolist(), "group": pooled.groups.tolist()}
    case_metadata = data.get_column_values("meta", id_columns["id"])
    keys = dict.fromkeys(key for meta in case_metadata for key in meta)
    meta_columns = {key: [meta.get(key) for meta in case_metadata] for key in keys if key not in data.traits.private}
    prediction_columns = data.traits.target.make_columns(pooled.rows, pooled.folds, pooled.scores)
    write_columns(path, id_columns | prediction_columns | prefix_meta_columns(meta_columns))


def prefix_meta_columns(meta_columns: Columns) -> Columns:
    """Return `meta_columns` under the names that they have in a table of cases."""
    return {f"meta_{key}": cells for key, cells in meta_columns.items()}


def write_columns(path: Path, columns: Columns) -> None:
    """Write `columns` to the CSV file `path`."""
    write_table(path, list(columns), zip(*columns.values(), strict=True))
