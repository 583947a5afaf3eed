"""Finds the masks among image files. Names select the files to read, and their values confirm a mask."""

import collections
import enum
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from uqbench.data.label_maps import has_few_values, is_label_map
from uqbench.io.archives import File
from uqbench.io.images import read_picture
from uqbench.io.volumes import read_volumes
from uqbench.util.errors import UqbenchError
from uqbench.util.parallel import parallel_map

PROBE_COUNT = 3
MAX_MASKS_PER_IMAGE = 4
"""With more label maps than this for each other file, they are the images, as in a dataset of shapes."""
_MAX_RARE_WORDS = 10
_MIN_WORD_FRACTION = 0.05
_WORD = re.compile(r"[^\W\d_]{2,}")
_MASK_WORD = r"(?:mask|seg|segm|segmentation|gt|ground[ _-]?truth|label|anno|annotation|roi|overlay)s?(?:t[rs])?"
_MASK_NAME = re.compile(rf"(?:^|[ _.-]){_MASK_WORD}(?:[ _-]?\d+$|$|(?=[ _.-]))", re.IGNORECASE)
_LAST_WORDS = re.compile(r"(.+?)[ _.-]([^\W\d_]+(?:[ _-]?[^\W\d_]+)?)(?:[ _-]?\d+)?")


Words = tuple[str, ...]


class FileContent(enum.Enum):
    """What the values of a file look like. All but `IMAGE` may be masks."""

    IMAGE = enum.auto()
    BLANK = enum.auto()
    FEW_VALUES = enum.auto()
    LABEL_MAP = enum.auto()


class _NamePattern(NamedTuple):
    """What files of one role have in common.

    words: the frequent words of their paths.
    is_named: the file or its directory is named like a mask.
    is_paired: another file has its name, or all but a word.
    """

    words: Words
    is_named: bool
    is_paired: bool


def is_mask_name(name: str) -> bool:
    """Return whether a file, directory or column is named like a mask."""
    return bool(_MASK_NAME.search(name))


def classify_file(file: File) -> FileContent:
    """Classify `file` by its values. An unreadable file counts as an image, so that decoding reports it."""
    try:
        if file.is_volume():
            values = read_volumes([file], "first")[0].values
        elif picture := read_picture(file.read(), str(file)):
            values = np.nan_to_num(picture.measured.values) if picture.measured else picture.pixels
        else:
            return FileContent.IMAGE
    except UqbenchError:
        return FileContent.IMAGE
    if is_label_map(values, is_volume=file.is_volume()):
        return FileContent.LABEL_MAP
    if not has_few_values(values, is_volume=file.is_volume()):
        return FileContent.IMAGE
    return FileContent.FEW_VALUES if values.min() < values.max() else FileContent.BLANK


def are_masks(files: Sequence[File]) -> bool:
    """Return whether a sample of `files` all have the values of masks."""
    sample = files[:: max(1, len(files) // PROBE_COUNT)][:PROBE_COUNT]
    return bool(sample) and all(classify_file(file) is not FileContent.IMAGE for file in sample)


def find_masks_by_values(files: Sequence[File]) -> set[File]:
    """Return those of `files` that have the values of masks. Each is read."""
    contents = parallel_map(classify_file, files, "Reading masks")
    return {file for file, content in zip(files, contents, strict=True) if content is not FileContent.IMAGE}


def find_masks(files: Sequence[File]) -> set[File]:
    """Return those of `files` that are masks of the others.

    One file of each name pattern is read, and more only if it looks like a mask. `load_manifest` checks the rest.
    """
    masks, groups = _group_by_name(files)
    if len(groups) == 1:
        return masks
    unnamed_masks: set[File] = set()
    for pattern, group in groups.items():
        if not are_masks(group):
            continue
        if pattern.is_named:
            masks.update(group)
            continue
        contents = list(parallel_map(classify_file, group, "Reading masks"))
        is_supported = pattern.is_paired or group[0].is_volume() or FileContent.LABEL_MAP in contents
        if is_supported and set(contents) != {FileContent.BLANK}:
            unnamed_masks.update(
                file for file, content in zip(group, contents, strict=True) if content is not FileContent.IMAGE
            )
    if len(unnamed_masks) <= MAX_MASKS_PER_IMAGE * (len(files) - len(masks) - len(unnamed_masks)):
        masks |= unnamed_masks
    return masks if len(masks) < len(files) else set()


def get_stem(file: File) -> str:
    """Return the name of `file` without its directories and suffix, in lower case."""
    return file.base[: len(file.base) - len(file.suffix)].casefold()


def _group_by_name(files: Sequence[File]) -> tuple[set[File], dict[_NamePattern, list[File]]]:
    """Return the files whose names identify them as annotations of an image, and the others by name pattern."""
    stems = list(map(get_stem, files))
    stem_counts = collections.Counter(stems)
    path_words = [tuple(_WORD.findall(file.name.casefold())) for file in files]
    words_by_path = _select_common_words(collections.Counter(path_words))
    directories = {file.name.rpartition("/")[0] for file in files}
    mask_parents = {directory: _list_parents(directory, _is_mask_directory) for directory in directories}
    image_parents = {parent for directory in directories for parent in _list_parents(directory, "images".__eq__)}

    annotations: set[File] = set()
    groups = collections.defaultdict(list)
    for file, stem, words in zip(files, stems, path_words, strict=True):
        parents = mask_parents[file.name.rpartition("/")[0]]
        has_mask_name = is_mask_name(stem)
        extends_image_name = has_mask_name and _MASK_NAME.sub("", stem).strip(" _.-") in stem_counts
        if extends_image_name or not image_parents.isdisjoint(parents):
            annotations.add(file)  # An overlay or a soft mask has many values.
            continue
        match = _LAST_WORDS.fullmatch(stem)
        is_paired = stem_counts[stem] > 1 or bool(match and match[1] in stem_counts)
        groups[_NamePattern(words_by_path[words], has_mask_name or bool(parents), is_paired)].append(file)
    return annotations, groups


def _select_common_words(path_counts: Mapping[Words, int]) -> dict[Words, Words]:
    """Return the words of each path, without the rare ones if there are many, as with patients' names."""
    word_counts: collections.Counter[str] = collections.Counter()
    for words, count in path_counts.items():
        word_counts.update(dict.fromkeys(words, count))
    min_count = _MIN_WORD_FRACTION * sum(path_counts.values())
    if sum(count < min_count for count in word_counts.values()) <= _MAX_RARE_WORDS:
        min_count = 0
    return {words: tuple(word for word in words if word_counts[word] >= min_count) for words in path_counts}


def _is_mask_directory(name: str) -> bool:
    return is_mask_name(name) and "image" not in name


def _list_parents(directory: str, predicate: Callable[[str], bool]) -> list[Words]:
    """Return the parent of each part of the path `directory` whose name, in lower case, satisfies `predicate`."""
    names = directory.casefold().split("/")
    return [tuple(names[:depth]) for depth, name in enumerate(names) if predicate(name)]
