"""Reads the members of a zip archive with bounded memory.

Some releases of `zipfile` decompress bzip2, LZMA and Zstandard without a limit, and a kilobyte can expand to gigabytes.
"""

import bz2
import copy
import io
import lzma
import zipfile
import zlib
from typing import IO, Any

_ZSTANDARD = 93


def open_member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    """Open the member `name` like `archive.open`: read at most its declared size, then verify its checksum."""
    info = archive.getinfo(name)
    if info.compress_type not in (zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA, _ZSTANDARD):
        return archive.open(info)
    raw_info = copy.copy(info)
    raw_info.compress_type = zipfile.ZIP_STORED
    raw_info.file_size = info.compress_size
    del raw_info.CRC
    return io.BufferedReader(_BoundedDecompressingReader(archive.open(raw_info), info))


class _BoundedDecompressingReader(io.RawIOBase):
    """Decompresses the stream `compressed`, never producing more than the caller requests."""

    def __init__(self, compressed: IO[bytes], info: zipfile.ZipInfo) -> None:
        self._compressed = compressed
        self._info = info
        self._remaining_bytes = info.file_size
        self._checksum = 0
        factories = {
            zipfile.ZIP_BZIP2: bz2.BZ2Decompressor,
            zipfile.ZIP_LZMA: self._create_lzma_decompressor,
            _ZSTANDARD: self._create_zstandard_decompressor,
        }
        self._decompressor: Any = factories[info.compress_type]()

    def _create_zstandard_decompressor(self) -> Any:
        from compression import zstd

        return zstd.ZstdDecompressor()

    def _create_lzma_decompressor(self) -> lzma.LZMADecompressor:
        """Parse the 9-byte header: 4 bytes of zip's, 1 that encodes lc, lp and pb, and 4 of dictionary size."""
        header = self._compressed.read(9).ljust(9, b"\0")
        dictionary_size = min(int.from_bytes(header[5:], "little"), max(self._remaining_bytes, 4096))
        settings = {"lc": header[4] % 9, "lp": header[4] // 9 % 5, "pb": header[4] // 45, "dict_size": dictionary_size}
        return lzma.LZMADecompressor(lzma.FORMAT_RAW, filters=[{"id": lzma.FILTER_LZMA1, **settings}])

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = b""
        while self._remaining_bytes and not chunk:
            compressed_chunk = self._compressed.read(1 << 16) if self._decompressor.needs_input else b""
            if self._decompressor.eof or (self._decompressor.needs_input and not compressed_chunk):
                raise zipfile.BadZipFile(f"{self._info.filename} is truncated")
            try:
                chunk = self._decompressor.decompress(
                    compressed_chunk, min(len(buffer), self._remaining_bytes, 1 << 24)
                )
            except Exception as error:  # Each decompressor raises a different type.
                raise zipfile.BadZipFile(f"{self._info.filename} is damaged: {error}") from None
        self._remaining_bytes -= len(chunk)
        self._checksum = zlib.crc32(chunk, self._checksum)
        if not self._remaining_bytes and self._checksum != self._info.CRC:
            raise zipfile.BadZipFile(f"{self._info.filename} fails its checksum")
        buffer[: len(chunk)] = chunk
        return len(chunk)

    def close(self) -> None:
        self._compressed.close()
        super().close()
