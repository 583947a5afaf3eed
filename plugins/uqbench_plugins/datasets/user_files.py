"""The user's own images or volumes, in a directory for each class or listed in a table."""

from uqbench import FolderOptions, TableOptions
from uqbench.data import Dataset, Source, load_manifest, scan_directory, scan_table


def load_folder(options: FolderOptions, source: Source) -> Dataset:
    return load_manifest(scan_directory(source, options), source, options)


def load_table(options: TableOptions, source: Source) -> Dataset:
    return load_manifest(scan_table(source, options), source, options)
