"""Inputs above a documented limit are rejected, even by a process with too little memory to load them."""

import gzip
import io
import os
import resource
import struct
import subprocess
import sys
import tracemalloc
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pydicom
import pytest
from lidc_files import create_ct_dicom
from support import make_texture, save_image

import uqbench
from uqbench.data import read_arrays, read_picture, read_table, zip_members
from uqbench.io import http

pytestmark = pytest.mark.slow

MEMORY_LIMIT_BYTES = 1 << 30


def write_image_directory(name, content):
    """Write two valid images and the file `name`, and return the arguments that prepare their directory."""
    for label in "ab":
        save_image(f"data/{label}/lungaca{ord(label)}.png", make_texture(ord(label)))
    Path("data", name).write_bytes(content)
    return ["data", "prepare", "folder", "--data-root", "data"]


def write_zip_with_declared_size(path, names, size):
    with zipfile.ZipFile(path, "w") as archive:
        for name in names:
            archive.writestr(name, b"")
            archive.getinfo(name).file_size = size


def write_png_header(width):
    def encode_chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", width, width, 8, 6, 0, 0, 0)
    return write_image_directory("a/big.png", b"\x89PNG\r\n\x1a\n" + encode_chunk(header) + encode_chunk(b"IDAT"))


def make_modified_dicom(transfer_syntax=pydicom.uid.ExplicitVRLittleEndian, **elements):
    file = pydicom.dcmread(io.BytesIO(create_ct_dicom(2, 0)))
    file.update(elements)
    file.file_meta.TransferSyntaxUID = transfer_syntax
    content = io.BytesIO()
    pydicom.dcmwrite(content, file, enforce_file_format=True)
    return content.getvalue()


def write_deflated_dicom():
    content = make_modified_dicom(pydicom.uid.DeflatedExplicitVRLittleEndian)
    header_length = 144 + struct.unpack_from("<I", content, 140)[0]
    compressor = zlib.compressobj(wbits=-15)
    compressed_megabyte = compressor.compress(bytes(1 << 20)) + compressor.flush(zlib.Z_FULL_FLUSH)
    return write_image_directory("a/big.dcm", content[:header_length] + compressed_megabyte * 3000)


def write_large_file():
    command = write_image_directory("a/big.png", b"")
    os.truncate("data/a/big.png", 3 << 30)
    return command


def write_large_zip_member():
    write_zip_with_declared_size("big.zip", ["a/1.png", "b/2.png"], 3 << 30)
    return ["data", "prepare", "folder", "--data-root", "big.zip"]


def write_large_npz():
    write_zip_with_declared_size("big.npz", ["images.npy"], 20 << 30)
    Path("big.csv").write_text("patient_id,nodule_id,ratings,pixel_spacing_mm\np,n,1,0.7\n")
    return ["data", "prepare", "lidc", "--data-root", "."]


def write_long_table(*command):
    Path("big.csv").write_bytes(b"path,label,p_a,p_b\n" + b"x,a,1,0\n" * 6_000_000)
    return [*command, "big.csv"]


def write_gzipped_table():
    write_image_directory("big.csv.gz", gzip.compress(b"x" * (1 << 20)) * 3000)
    return ["data", "prepare", "lc25000", "--data-root", "data", "--set", "data.groups=data/big.csv.gz"]


def write_large_annotation():
    Path("slice.dcm").write_bytes(create_ct_dicom(2, 0))
    Path("big.xml").touch()
    os.truncate("big.xml", 3 << 30)
    return ["data", "prepare", "lidc", "--data-root", "."]


# Each writes an oversized input, and returns the arguments of a command that reads it.
INPUT_WRITERS = {
    "png": lambda: write_png_header(11_000),
    "far larger png": lambda: write_png_header(60_000),
    "dicom": lambda: write_image_directory("a/big.dcm", make_modified_dicom(Rows=60_000, Columns=60_000)),
    "deflated dicom": write_deflated_dicom,
    "file": write_large_file,
    "zip member": write_large_zip_member,
    "arrays": write_large_npz,
    "predictions": lambda: write_long_table("score"),
    "table of cases": lambda: write_long_table("data", "prepare", "table", "--data-root"),
    "gzipped table": write_gzipped_table,
    "annotation": write_large_annotation,
}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
@pytest.mark.parametrize("input_name", INPUT_WRITERS)
def test_rejects_oversized_input_within_memory_limit(input_name):
    completed = subprocess.run(
        [sys.executable, "-m", "uqbench", *INPUT_WRITERS[input_name]()],
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES)),
        capture_output=True,
        text=True,
    )
    message = completed.stderr.partition("Error: ")[2]
    assert completed.returncode == 1, completed.stderr
    assert "Traceback" not in completed.stderr
    assert "big." in message
    assert "the limit of" in message


COMPRESSIONS = [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA, zipfile.ZIP_DEFLATED, zipfile.ZIP_ZSTANDARD]


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_error_names_corrupt_zip_member(compression):
    with zipfile.ZipFile("bad.zip", "w", compression) as archive:
        archive.writestr("a.png", make_texture(0, 64).tobytes())
    content = Path("bad.zip").read_bytes()
    Path("bad.zip").write_bytes(content[:35] + b"\xff" * 40 + content[75:])
    with pytest.raises(uqbench.UqbenchError, match=r"bad\.zip/a\.png cannot be read"):
        zip_members(Path("bad.zip"))[0].read()


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_bounds_memory_while_decompressing_zip_member(compression):
    content = make_texture(0, 400).tobytes()
    with zipfile.ZipFile("big.zip", "w", compression) as archive:
        archive.writestr("correct-size", content)
        for name in ("wrong-size", "images.npy"):
            archive.writestr(name, bytes(30 << 20))
            archive.getinfo(name).file_size = 100
    valid_member, _, wrong_size_member = zip_members(Path("big.zip"))
    assert valid_member.read() == content
    assert valid_member.read(132) == content[:132]
    tracemalloc.start()
    for read in (wrong_size_member.read, lambda: read_arrays(Path("big.zip"), ["images"])):
        with pytest.raises(uqbench.UqbenchError, match=r"big\.zip"):
            read()
    with pytest.raises(zipfile.BadZipFile):
        http._check_zip(1 << 30, Path("big.zip"))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 8 << 20


def test_table_limit_counts_rows_not_lines(monkeypatch):
    monkeypatch.setattr("uqbench.io.table.MAX_ROWS", 30)
    rows = 'x,"two\r\nlines"\r\n\r\n,\r\n' * 30
    Path("t.csv").write_text(f"A title\na,b\n{rows}")
    assert len(read_table(Path("t.csv"), ["a"])) == 30
    Path("t.csv").write_text("a,b\n" + "x,y\n" * 31)
    with pytest.raises(uqbench.UqbenchError, match="the limit of 30 rows"):
        read_table(Path("t.csv"), ["a"])


def test_reads_deflated_dicom_within_limit():
    expected = read_picture(create_ct_dicom(2, 0), "x")
    actual = read_picture(make_modified_dicom(pydicom.uid.DeflatedExplicitVRLittleEndian), "x")
    assert np.array_equal(actual.pixels, expected.pixels)
