"""Builds the manifest of a directory or zip."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Sequence

from uqbench.config.input_options import FolderOptions, TableOptions
from uqbench.data.contract import Source
from uqbench.data.decoding import list_files
from uqbench.data.manifest import channels, layout, masks, site_labels
from uqbench.data.manifest.model import Manifest, ManifestCase
from uqbench.io.archives import File
from uqbench.util.errors import UqbenchError

NOT_AN_IMAGE = "not an image"
NESTED_COPY = "a nested copy"
MASK = "a mask"
_VOXEL_SUFFIXES = (".img", ".raw", ".zraw")
NO_CHANNEL = "not a channel of any case"


def scan_directory(source: Source, options: FolderOptions) -> Manifest:
    """Return the manifest of the files under a root, whose directories name their classes and splits.

    source: its `root` is a directory or a zip.
    options: the dataset's `data.*` settings.
    """
    manifest = Manifest(str(source.root))
    files, other_files = _partition(list_files(source), lambda file: file.is_volume() or file.is_image())
    if not files:
        raise UqbenchError(f"{source.root} holds no PNG, JPEG, TIFF, BMP or DICOM image or volume. Check --data-root.")
    voxel_files, other_files = _partition(other_files, lambda file: file.suffix in _VOXEL_SUFFIXES)
    manifest.exclude(voxel_files, "ignored", "the voxels of a header file")
    manifest.exclude(other_files, "ignored", NOT_AN_IMAGE)
    copies = _find_nested_copies(files)
    manifest.exclude(sorted(copies, key=str), "ignored", NESTED_COPY)
    files = [file for file in files if file not in copies] if copies else files

    manifest.is_volume = source.like.volume if source.like else channels.contains_volumes(options, files, source.root)
    if manifest.is_volume:
        if not any(file.is_volume() or channels.is_dicom_file(file) for file in files):
            files = list(map(File.as_volume, files))
        files, other_files = _partition(files, lambda file: file.is_volume() or channels.is_dicom_file(file))
    else:
        has_only_slices = all(map(File.is_volume, files)) and not channels.is_volume_file(files[0])
        files, other_files = _partition(files, lambda file: has_only_slices or not file.is_volume())
    manifest.exclude(
        other_files, "ignored", "an image among volumes" if manifest.is_volume else "a volume among images"
    )
    if not files:
        raise UqbenchError(f"{source.root} holds no {'volume' if manifest.is_volume else 'image'}. Check --data-root.")
    files = exclude_masks(manifest, files, options)
    if manifest.is_volume:
        _add_volumes(manifest, files, options, source)
    else:
        manifest.cases = list(map(ManifestCase.from_image, files))
    if source.like and source.allows_unlabelled:
        site_labels.apply_site_layout(manifest, options.layout, source.root, source.like.classes)
    elif source.needs_labels:
        layout.apply_layout(manifest, options.layout, source.root)
    return manifest


def exclude_masks(manifest: Manifest, files: list[File], options: FolderOptions | TableOptions) -> list[File]:
    """Return `files` without the masks, which are recorded in `manifest`. A slice of a DICOM series is never one."""
    candidates = [file for file in files if file.is_volume()] if manifest.is_volume else files
    if options.masks == "none" or not candidates:
        return files
    is_beside_dicom = len(candidates) < len(files) and masks.are_masks(candidates)
    mask_files = masks.find_masks_by_values(candidates) if is_beside_dicom else masks.find_masks(candidates)
    if not mask_files:
        return files
    files, ordered_masks = _partition(files, lambda file: file not in mask_files)
    manifest.exclude(ordered_masks, "mask", MASK)
    return files


def apply_run_channel_names[Options: (FolderOptions, TableOptions)](
    options: Options, source: Source, files: Sequence[File]
) -> Options:
    """Return `options` with the run's channels as `data.series`, if this is a new set and its file names show them."""
    names = source.like.acquisition.channel_names if source.like else ()
    if options.series or len(names) < 2:
        return options
    named_options = dataclasses.replace(options, series=tuple(names))
    try:
        channels.group_volume_files(files, named_options)
    except UqbenchError:  # Its own names are then compared with the run's.
        return options
    return named_options


def _add_volumes(manifest: Manifest, files: Sequence[File], options: FolderOptions, source: Source) -> None:
    """Group `files` into scans, and set the cases and channel names of `manifest`."""
    volume_files, dicom_files = _partition(files, File.is_volume)
    scans = channels.group_dicom_files(dicom_files, options)
    manifest.channel_names = channels.get_series_words(options)
    if volume_files:
        has_classes = source.needs_labels
        if source.like and source.allows_unlabelled:
            has_classes = any(site_labels.find_class_directories(volume_files, source.like.classes))
        grouped_scans, manifest.channel_names = channels.group_volume_files(
            volume_files,
            apply_run_channel_names(options, source, volume_files),
            class_depth=layout.find_class_depth(volume_files) if has_classes else -1,
        )
        scans = [*grouped_scans, *scans]
    if not scans:
        raise UqbenchError(f"{source.root} holds no volume. Check --data-root.")
    manifest.cases = list(map(ManifestCase, scans))
    used_files = {file for scan in scans for channel in scan.channels for file in channel}
    manifest.exclude((file for file in files if file not in used_files), "ignored", NO_CHANNEL)


def _partition(files: Iterable[File], predicate: Callable[[File], bool]) -> tuple[list[File], list[File]]:
    """Return the files for which `predicate` is true, and the others."""
    accepted: list[File] = []
    rejected: list[File] = []
    for file in files:
        (accepted if predicate(file) else rejected).append(file)
    return accepted, rejected


def _find_nested_copies(files: Sequence[File]) -> set[File]:
    """Return the files that have the same bytes as another, and the same path except for additional directories."""
    files_by_ending = collections.defaultdict(list)
    for file in files:
        files_by_ending[tuple(file.name.rsplit("/", 2)[-2:])].append(file)
    copies = set()
    for same_name_files in files_by_ending.values():
        if len(same_name_files) == 1:
            continue
        depth = min(len(file.folders) for file in same_name_files)
        originals = [file for file in same_name_files if len(file.folders) == depth]
        for file in (file for file in same_name_files if len(file.folders) > depth):
            if any(set(other.folders) <= set(file.folders) and other.read() == file.read() for other in originals):
                copies.add(file)
    return copies
