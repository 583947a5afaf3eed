"""Input files, either loose or inside zip archives, which are read without extraction."""

import dataclasses
import functools
import lzma
import posixpath
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from uqbench.io.dicom import is_dicom
from uqbench.io.pictures import MAX_FILE_BYTES
from uqbench.io.unzip import open_member
from uqbench.util.errors import UqbenchError

_CHUNK_BYTES = 1 << 18
_DICOM_PROBE_BYTES = 132
"""The 128-byte preamble and the prefix "DICM"."""
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, RuntimeError, EOFError, ValueError, OSError)
IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".dcm", ".dicom"}
VOLUME_SUFFIXES = {".nii", ".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd", ".hdr"}
_GZIP_SUFFIXES = (".nii.gz", ".csv.gz", ".tsv.gz")


@dataclass(frozen=True, slots=True)
class File:
    """A file on disk or inside a zip archive.

    name: its path relative to the data root or inside its archive, with `/` as the separator.
    path: the file on disk, which is the archive if `member` is set.
    member: its name in the archive, or None for a loose file.
    is_stack: whether it is a TIFF whose pages are the slices of a volume.
    """

    name: str
    path: Path
    member: str | None = None
    is_stack: bool = False

    def __str__(self) -> str:
        return f"{self.path}/{self.member}" if self.member else str(self.path)

    @property
    def folders(self) -> list[str]:
        """The directory names in `name`, outermost first."""
        return self.name.split("/")[:-1]

    @property
    def base(self) -> str:
        """The last component of `name`."""
        return self.name.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        """The lower-case extension, such as ".png" or ".nii.gz"."""
        base = self.base.lower()
        # All of `_GZIP_SUFFIXES` have the same length.
        return base[-len(".nii.gz") :] if base.endswith(_GZIP_SUFFIXES) else posixpath.splitext(base)[1]

    def open(self) -> IO[bytes]:
        """Open the file as a binary stream, with no size limit."""
        return open_member(_get_zip(self.path), self.member) if self.member else self.path.open("rb")

    def read(self, count: int = MAX_FILE_BYTES + 1) -> bytes:
        """Return the first `count` bytes, by default all. Raise UqbenchError if that is more than 1 GiB."""
        try:
            with self.open() as file:
                size = _get_zip(self.path).getinfo(self.member).file_size if self.member else self.path.stat().st_size
                if min(size, count) > MAX_FILE_BYTES:
                    raise UqbenchError(f"{self} is larger than the limit of {MAX_FILE_BYTES >> 30} GiB for a file.")
                return file.read(min(size, count))
        except ZIP_ERRORS as error:
            raise UqbenchError(f"{self} cannot be read: {error}") from None

    def is_volume(self) -> bool:
        """Return whether the file is NIfTI, Analyze, NRRD, MetaImage or a TIFF stack."""
        return self.is_stack or self.suffix in VOLUME_SUFFIXES

    def as_volume(self) -> "File":
        """Return the file marked as a stack if it is a TIFF, for data whose cases are known to be volumes."""
        return dataclasses.replace(self, is_stack=True) if self.suffix in (".tif", ".tiff") else self

    def is_image(self) -> bool:
        """Return whether the file has an image's suffix, or DICOM content: DICOM files often have no suffix."""
        return self.suffix in IMAGE_SUFFIXES or is_dicom(self.read(_DICOM_PROBE_BYTES))


def read_exactly(stream: IO[bytes], byte_count: int) -> np.ndarray:
    """Read `byte_count` bytes into a uint8 array, in chunks, which is quicker for a decompressor than one read."""
    content = np.empty(byte_count, np.uint8)
    offset = 0
    while offset < byte_count:
        chunk = stream.read(min(byte_count - offset, _CHUNK_BYTES))
        if not chunk:
            raise ValueError(f"it is truncated: its voxels have {offset} bytes; expected {byte_count}")
        content[offset : offset + len(chunk)] = np.frombuffer(chunk, np.uint8)
        offset += len(chunk)
    stream.read(1)  # A decompressor verifies its checksum at the end of the stream.
    return content


def _get_zip(path: Path) -> zipfile.ZipFile:
    stat = path.stat()
    return _open_cached_zip(path, stat.st_mtime_ns, stat.st_size)


@functools.lru_cache(maxsize=4)
def _open_cached_zip(path: Path, *stat_key: int) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(path)
    except ZIP_ERRORS as error:
        raise UqbenchError(f"{path} is not a readable zip: {error}") from None


def zip_members(path: Path, prefix: str = "") -> list[File]:
    """List the files in a zip archive, sorted by name, without hidden files and `__MACOSX`.

    path: the archive.
    prefix: text to prepend to each `File.name`.
    """
    member_by_name = {member.replace("\\", "/"): member for member in _get_zip(path).namelist()}
    return [
        File(prefix + name, path, member)
        for name, member in sorted(member_by_name.items())
        if not name.endswith("/") and not _is_hidden(name)
    ]


def _is_hidden(name: str) -> bool:
    return any(component.strip(".") and component.startswith((".", "__MACOSX")) for component in name.split("/"))
