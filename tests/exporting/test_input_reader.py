"""The reader in an export must give the array that `predict` gives, or refuse the file."""

import dataclasses
import importlib.util
import sys
import types
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image
from support import make_dicom_bytes, make_texture, save_image

from uqbench.data.contract import Acquisition
from uqbench.data.input_spec import InputSpec, apply_input_spec
from uqbench.data.scans import Scan
from uqbench.data.store import convert_channels
from uqbench.exporting import bundling, input_reader
from uqbench.io.archives import File
from uqbench.io.intensity import Display

GREY = make_texture(0, 200)[:131]
COLOUR = np.stack([make_texture(seed, 90)[:, :37] for seed in range(3)], -1)
DEEP = GREY.astype(np.uint16) * 12
ACQUISITION = Acquisition(value_ranges={"integer": [0, 3000]})
DISPLAYS = [
    Display(),
    Display("pad", {}),
    Display("pad", {"integer": (100, 2900), "CT": (-1000, 400)}),
    Display("crop", {"integer": (0, 3000)}, "bilinear", shorter=40),
]


@pytest.fixture(scope="module")
def reader_source():
    return bundling.bundle_module(input_reader.__name__, "A reader.")


@pytest.fixture
def reader(reader_source, monkeypatch):
    """The bundled reader, which finds none of the optional decoders."""
    module = types.ModuleType("reader")
    monkeypatch.setitem(sys.modules, "reader", module)
    exec(reader_source, vars(module))
    find_spec = types.SimpleNamespace(find_spec=lambda name: name == "pydicom" and importlib.util.find_spec(name))
    module.importlib = types.SimpleNamespace(util=find_spec, import_module=importlib.import_module)
    return module


def make_requirements(display=DISPLAYS[2], channel_count=1, **changes):
    return {
        "kind": "image",
        "shape": [channel_count, 32, 32],
        "window": [0, 255],
        "has_view_input": False,
        "reads_image_files": True,
        "display": dataclasses.asdict(display),
        "acquisition": dataclasses.asdict(ACQUISITION),
    } | changes


def write_supported_files():
    exif = Image.Exif()
    exif[274] = 6
    save_image("grey.png", GREY)
    save_image("colour.bmp", COLOUR)
    save_image("rotated.jpg", COLOUR, exif=exif)
    save_image("alpha.png", np.dstack([COLOUR, COLOUR[..., 0]]))
    save_image("equal-channels.png", np.dstack([GREY] * 3))
    save_image("tiny.png", GREY[:3, :5])
    save_image("deep.png", DEEP)
    tifffile.imwrite("colour.tif", COLOUR, compression="lzw")
    tifffile.imwrite("deep.tif", DEEP, byteorder=">")
    tifffile.imwrite("float.tif", DEEP.astype(np.float32))
    Path("mr.dcm").write_bytes(make_dicom_bytes(DEEP, "MONOCHROME1", Modality="MR"))
    Path("other.dcm").write_bytes(make_dicom_bytes(DEEP, Modality="OT"))
    return sorted(path for path in Path().iterdir() if path.is_file())


@pytest.mark.parametrize("display", DISPLAYS)
def test_array_equals_that_of_predict(reader, display):
    for path in write_supported_files():
        spec = InputSpec((32, 32), display, ACQUISITION)
        (levels,) = apply_input_spec(spec, [Scan("", [[File(path.name, path)]])], (), "").decoded.images()
        for channel_count in (1, 3):
            (inputs,) = reader.read_cases(str(path), make_requirements(display, channel_count)).values()
            expected = np.moveaxis(convert_channels(levels, channel_count), -1, 0)[None]
            np.testing.assert_array_equal(inputs["image"], expected, err_msg=path.name)


def test_refuses_files_that_it_cannot_read_exactly(reader):
    Path("deep-colour.png").write_bytes(imagecodecs.png_encode(COLOUR.astype(np.uint16) * 200))
    tifffile.imwrite("signed.tif", DEEP.astype(np.int16) - 1000)
    tifffile.imwrite("inverted.tif", DEEP, photometric="miniswhite")
    tifffile.imwrite("stack.tif", np.stack([GREY] * 2))
    tifffile.imwrite("other-scale.tif", DEEP.astype(np.float32) / 3000)
    Path("notes.png").write_text("not an image")
    np.save("small.npy", GREY[:8, :8])
    messages = dict.fromkeys(["deep-colour.png", "signed.tif", "inverted.tif", "stack.tif"], "pip install tifffile")
    messages |= {
        "other-scale.tif": "another bit depth",
        "notes.png": "is not a PNG",
        "small.npy": "has shape",
        "missing.png": "is not a file",
    }
    for name, message in messages.items():
        with pytest.raises(reader.UqbenchError, match=f"{name}.*{message}"):
            reader.read_cases(name, make_requirements())


def test_view_is_required_if_the_model_takes_one(reader):
    requirements = make_requirements(has_view_input=True, reads_image_files=False)
    np.save("crop.npy", GREY[:32, :32])
    assert reader.read_cases("crop.npy@0.5", requirements)["crop.npy"]["view"].tolist() == [0.5]
    with pytest.raises(reader.UqbenchError, match="has no view"):
        reader.read_cases("crop.npy", requirements)
