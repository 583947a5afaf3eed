"""Finds the files that a table's cell names."""

import collections
import dataclasses
import functools
import itertools
import os
import posixpath
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from uqbench.data.contract import Source
from uqbench.data.decoding import list_files
from uqbench.data.identifiers import get_id_key
from uqbench.data.manifest.masks import get_stem
from uqbench.io.archives import File

_MAX_NAME_LENGTH = 250
_MAX_ADDED_WORDS = 2
_MIN_UNIQUE_FRACTION = 0.9
_PREFIXED_NUMBER = re.compile(r"([a-z]+)[ _-]?(\d+)(?![^ _.-])", re.IGNORECASE)
_LONG_NUMBER = re.compile(r"(?<![^ _.-])\d{5,}(?![^ _.-])")
_LEADING_WORD = re.compile(r"^(?:t[12])?[a-z]*[ _.-]+")

FilesByDirectory = dict[str, list[File]]


@dataclass
class FileLocator:
    """Resolves cells to files: as paths relative to the directory of `table`, or by searching `search_source`."""

    table: File
    search_source: Source
    _directories_by_cell: dict[str, FilesByDirectory] = dataclasses.field(default_factory=dict)

    def refers_to_directories(self, cells: Sequence[str]) -> bool:
        """Return whether most of a sample of one column's `cells` name directories.

        A column decides that as a whole, since the id 1 may equal the name of a class's directory or of a slice.
        """
        texts = [_normalize_path(cell) for cell in cells if cell]
        directory_count = sum(
            not self._find_file_at_path(text) and bool(self._find_directories(text)) for text in texts
        )
        return 2 * directory_count > len(texts)

    def find_files(self, cell: str, *, prefers_directory: bool = False) -> list[File]:
        """Return the files that `cell` may name, which can include masks and several channels.

        A path gives its file. Otherwise `cell` is the end of a file's path, in any letter case and perhaps without its
        suffix; or of a directory's; or it is an id, which may lack leading zeros or letters, and words such as `_0000`.
        """
        if not cell:
            return []
        text = _normalize_path(cell)
        if file := self._find_file_at_path(text):
            return [file]
        files = self._find_by_path_ending(text)
        if files and files[0].suffix and text.casefold().endswith(files[0].suffix):
            return files
        directories = self._find_directories(text)
        if not (directories and prefers_directory):
            # A file that has the id alone may be the mask of those that have more, as in nnU-Net's layout.
            files = files + [file for file in self._files_by_id.get(get_id_key(text), []) if file not in files]
            if files:
                return files
            directories = directories or self._matches_by_prefixed_id.get(get_id_key(text), {})
            if "" in directories:
                return directories[""]
        self._directories_by_cell[cell] = directories
        # A file in that directory or the next is a slice that has the id's number. One elsewhere may be a mask.
        parents = tuple(posixpath.join(posixpath.dirname(name), "").casefold() for name in directories)
        other_files = [file for file in files if not (file.folders and file.name.casefold().startswith(parents))]
        return [*other_files, *itertools.chain.from_iterable(directories.values())]

    def is_exact_match(self, cell: str, file: File) -> bool:
        """Return whether `cell` has the whole name or stem of `file`, and does not name its directory."""
        if file.name.startswith(tuple(f"{name}/" for name in self._directories_by_cell.get(cell, ()))):
            return False
        name = posixpath.basename(_normalize_path(cell)).casefold()
        return name == file.base.casefold() or get_id_key(name) == get_id_key(get_stem(file))

    def list_matched_directories(self, cell: str, files: Collection[File]) -> list[str]:
        """Return the directories that `cell` has matched and that hold any of `files`."""
        directories = self._directories_by_cell.get(cell, {})
        return [name for name, directory_files in directories.items() if not set(directory_files).isdisjoint(files)]

    def list_searched_directories(self) -> list[Path]:
        """Return the directories in which a new file could change what an id or a directory's name has matched."""
        files = list(vars(self).get("_image_files", []))
        for directories in self._directories_by_cell.values():
            files += itertools.chain.from_iterable(directories.values())
        return [path for path in dict.fromkeys(file.path.parent for file in files) if path != self._directory]

    @functools.cached_property
    def _directory(self) -> Path:
        return self.table.path.parent

    def _list_path_variants(self, text: str) -> list[str]:
        """Return the path `text`, and also without its first directory, which may be a former name of the table's."""
        has_prefix = text.count("/") > 1 or text.startswith(f"{self._directory.name}/")
        return [text, text.partition("/")[2]] if has_prefix else [text]

    def _find_file_at_path(self, text: str) -> File | None:
        if self.table.member:
            return None
        for form in self._list_path_variants(text):
            path = os.path.join(self._directory, os.path.expanduser(form) if form.startswith("~/") else form)
            if os.path.isfile(path):
                prefix = os.path.join(self._directory, "")
                name = path[len(prefix) :].replace(os.sep, "/") if path.startswith(prefix) else text
                return File(name, Path(path))
        return None

    def _find_by_path_ending(self, text: str) -> list[File]:
        """Return the files whose path ends with `text`, in any letter case and with or without the suffix."""
        keys = [*(posixpath.join("", *self.table.folders, form) for form in self._list_path_variants(text)), text]
        # A path from another machine matches by its longest ending that exists here, if that has a directory.
        parts = text.split("/")
        keys += ["/".join(parts[start:]) for start in range(1, len(parts) - 1)]
        files: list[File] = next(filter(None, (self._files_by_ending.get(key.casefold()) for key in keys)), [])
        return [file for file in files if file.name.casefold() == text.casefold()] or files

    def _find_directories(self, text: str) -> FilesByDirectory:
        """Return the image and volume files below each directory that `text` may name."""
        for form in self._list_path_variants(text):
            is_local = not self.table.member and len(form) < _MAX_NAME_LENGTH and form != "."
            if is_local and (path := self._directory / os.path.expanduser(form)).is_dir():
                files = [dataclasses.replace(file, name=f"{form}/{file.name}") for file in list_files(Source(path))]
                files = [file for file in files if file.is_volume() or file.is_image()]
                return {form: files} if files else {}
        return self._directories_by_ending.get(get_id_key(text), {})

    @functools.cached_property
    def _image_files(self) -> list[File]:
        return [file for file in list_files(self.search_source) if file.is_volume() or file.is_image()]

    @functools.cached_property
    def _files_by_ending(self) -> dict[str, list[File]]:
        endings = collections.defaultdict(list)
        for file in self._image_files:
            parts = file.name.casefold().split("/")
            suffix = file.suffix
            for start in range(len(parts)):
                ending = "/".join(parts[start:])
                for key in {ending, ending.removesuffix(suffix)}:
                    endings[key].append(file)
        return endings

    @functools.cached_property
    def _files_by_id(self) -> dict[str, list[File]]:
        """The files by the key of each id that their stem may contain."""
        files_by_id = collections.defaultdict(list)
        for file in self._image_files:
            stem = get_stem(file)
            ends = [match.start() for match in re.finditer(r"[ _.-]+", stem)][-_MAX_ADDED_WORDS:]
            ids = [*(stem[:end] for end in (*ends, len(stem))), *_LONG_NUMBER.findall(stem)]
            if file.is_volume():
                ids.append(_LEADING_WORD.sub("", stem))
            for key in set(map(get_id_key, ids)):
                files_by_id[key].append(file)
        return files_by_id

    @functools.cached_property
    def _directories_by_ending(self) -> dict[str, FilesByDirectory]:
        """For each ending of a directory's path, the files below each outermost directory that has it."""
        endings: dict[str, FilesByDirectory] = collections.defaultdict(lambda: collections.defaultdict(list))
        files_by_directory = collections.defaultdict(list)
        for file in self._image_files:
            files_by_directory[tuple(file.folders)].append(file)
        for parts, files in files_by_directory.items():
            directory_by_key: dict[str, str] = {}
            for start, end in itertools.combinations(range(len(parts) + 1), 2):
                directory_by_key.setdefault(get_id_key("/".join(parts[start:end])), "/".join(parts[:end]))
            for key, directory in directory_by_key.items():
                endings[key][directory] += files
        return endings

    @functools.cached_property
    def _matches_by_prefixed_id(self) -> dict[str, FilesByDirectory]:
        """The directories whose names are letters and an id, as s57264426 is; or under "", the files that start so.

        Names with the same letters are a family. One whose names recur, as slice1 does, holds no ids. Of the others,
        the largest that has an id wins.
        """
        families: dict[tuple[str, bool], dict[str, FilesByDirectory]] = collections.defaultdict(dict)
        for name, directories in self._directories_by_ending.items():
            if match := _PREFIXED_NUMBER.fullmatch(name):
                families[match[1], True][get_id_key(match[2])] = directories
        for file in self._image_files:
            if match := _PREFIXED_NUMBER.match(get_stem(file)):
                families[match[1], False].setdefault(get_id_key(match[2]), {"": []})[""].append(file)

        def is_unique(matches: FilesByDirectory) -> bool:
            files = matches.get("", [])
            return len(matches) == 1 and len({file.base for file in files}) == len(files)

        def get_precedence(family_key: tuple[str, bool]) -> tuple[int, bool]:
            _, is_directory_family = family_key
            return len(families[family_key]), is_directory_family

        matches_by_id: dict[str, FilesByDirectory] = {}
        for letters, is_directory_family in sorted(families, key=get_precedence):
            family = families[letters, is_directory_family]
            if sum(map(is_unique, family.values())) >= _MIN_UNIQUE_FRACTION * len(family):
                matches_by_id |= family | {letters + number: matches for number, matches in family.items()}
        return matches_by_id


def _normalize_path(cell: str) -> str:
    """Return `cell` as a path with slashes. Analyze's header stands for both of its files."""
    return re.sub(r"\.img$", ".hdr", posixpath.normpath(cell.replace("\\", "/")))
