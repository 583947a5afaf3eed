"""Decode a dataset's files into a prepared dataset in the cache."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

from uqbench.config import keys, specs, user_code
from uqbench.config.run_config import RunConfig
from uqbench.data import roots, store
from uqbench.data.contract import Source, Traits
from uqbench.io.intensity import Display
from uqbench.util import cache, files, progress, tracing
from uqbench.util.errors import UqbenchError

_WATCHED_PATHS_FILE = "watched.json"


@user_code.command_scope()
def load_dataset(
    plan: RunConfig,
    data_root: str | Path | None,
    download: bool,
    like: Traits | None = None,
    held_out: Sequence[tuple[str, str]] = (),
    display: Display | None = None,
    *,
    needs_labels: bool = True,
    allows_unlabelled: bool = False,
) -> tuple[store.PreparedDataset, Source | None]:
    """Return the prepared dataset of `plan`, and its source if it reads files.

    It is decoded again if its files, options or code have changed. `like` and the later parameters are the fields of
    `Source`.
    """
    dataset = plan.data
    source = None
    if dataset.spec.layout:
        volume_transforms = [
            functools.partial(specs.resolve_factory(transform.spec.factory), transform.options)
            for transform in plan.get_transforms("volumes")
        ]
        source = Source(
            roots.resolve_or_download_root(plan, data_root, download),
            keys.hash_data_code(plan),
            volume_transforms,
            like=like,
            held_out=held_out,
            display=display,
            needs_labels=needs_labels,
            allows_unlabelled=allows_unlabelled,
        )
        progress.say(f"Reading {plan.dataset_title} from {source.root}")
    elif data_root is not None:
        raise UqbenchError(f"{dataset.name} reads no files, so it takes no --data-root.")
    root = source.root if source else None
    is_root_missing = root is not None and not root.exists()
    source_stamp = source.stamp if source else keys.hash_data_code(plan)

    def write_entry(directory: Path) -> None:
        if is_root_missing:
            raise UqbenchError(f"{root}, where {dataset.name} was prepared, no longer exists. Pass --data-root.")
        with tracing.ignore_reads_under(root):
            filters = [transform.make for transform in plan.get_transforms("images")]
            requires_label = needs_labels and not allows_unlabelled
            store.write_dataset(dataset.make(source), dataset.name, directory, filters, needs_labels=requires_label)
        files.write_json(directory / _WATCHED_PATHS_FILE, [str(path) for path in source.watched] if source else [])

    def compute_stamp(directory: Path) -> str:
        return files.digest(source_stamp, files.hash_file_stats(files.read_json(directory / _WATCHED_PATHS_FILE)))

    key_context: list[object] = [repr(like) if like else None, held_out] if like or held_out else []
    if not needs_labels:
        key_context.append("unlabelled")
    if allows_unlabelled:
        key_context.append("optional labels")
    if display:
        key_context.append([display.windows, display.spacing, display.units, display.reader_version])
    key = keys.make_data_key(plan, root, *key_context)
    if is_root_missing and not key_context and not (cache.get_cache_directory() / "data" / key).exists():
        key = keys.make_data_key(plan, root, format_1=True)
    stamp = None if is_root_missing else compute_stamp
    with cache.get_or_create_entry("data", key, write_entry, stamp=stamp) as directory:
        if is_root_missing:
            progress.warn("That directory no longer exists, so the prepared dataset in the cache is used.")
        prepared = store.read_dataset(directory)
    for sentence in prepared.traits.decisions:
        progress.say(sentence)
    return prepared, source


def create_reloader(plan: RunConfig, root: str | Path | None) -> Callable[[Display], store.PreparedDataset]:
    """Return a function that prepares the dataset of `plan` with the windows and spacing of a display."""

    def reload_dataset(display: Display) -> store.PreparedDataset:
        with progress.quiet():
            return load_dataset(plan, root, False, display=display)[0]

    return reload_dataset
