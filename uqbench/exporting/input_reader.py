"""Converts a file to the input of an exported model. `bundling` copies it into each export, as `reader.py`.

It needs only NumPy and Pillow, and pydicom for DICOM. A file that those might decode differently from `predict` is
refused, unless the library that `predict` decodes it with is installed.
"""

import dataclasses
import importlib.util
import io
import sys
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from PIL import Image

from uqbench.data.decoding import resize_picture
from uqbench.data.input_spec import convert_array, have_same_scale, split_array
from uqbench.data.store import convert_channels
from uqbench.io.dicom import is_dicom, open_dicom
from uqbench.io.images import collapse_gray_and_add_size, read_picture
from uqbench.io.intensity import Display, pad_to_size
from uqbench.io.pictures import Picture, check_pixel_and_frame_count
from uqbench.io.raster import PNG_BIT_DEPTH_OFFSET, TIFF_SIGNATURES, make_high_depth_picture
from uqbench.util.errors import UqbenchError

__all__ = ["UqbenchError", "read_cases"]

_PNG_GREY_16_HEADER = b"\x10\0"
"""The bit depth and the colour type of a 16-bit grey PNG without alpha."""
_LOSSY_JPEG_SYNTAXES = ("1.2.840.10008.1.2.4.50", "1.2.840.10008.1.2.4.51")
_LOSSLESS_TIFF_COMPRESSIONS = (1, 5, 8, 32773, 32946)
_TIFF_LAYOUTS = {("L", 1, 8, 1), ("RGB", 2, 8, 1), ("I;16", 1, 16, 1), ("I;16B", 1, 16, 1), ("F", 1, 32, 3)}
"""Pillow's mode, and the tags PhotometricInterpretation, BitsPerSample and SampleFormat, of each supported TIFF."""


def _require_libraries(name: str, file_type: str, package_by_module: Mapping[str, str]) -> None:
    if not all(map(importlib.util.find_spec, package_by_module)):
        raise UqbenchError(f"{name} is {file_type}. To read it: pip install {' '.join(package_by_module.values())}")


def _is_plain_tiff(image: Any) -> bool:
    tags = image.tag_v2
    layout = (image.mode, tags.get(262), tags.get(258, (1,))[0], tags.get(339, (1,))[0])
    is_single_upright_image = image.n_frames == 1 and tags.get(274, 1) == 1 and "images=" not in str(tags.get(270))
    is_contiguous = tags.get(284, 1) == 1 and not tags.get(338) and tags.get(32997, 1) == 1
    return bool(
        layout in _TIFF_LAYOUTS
        and tags.get(259, 1) in _LOSSLESS_TIFF_COMPRESSIONS
        and is_single_upright_image
        and is_contiguous
        and (image.mode != "F" or (tags.prefix == b"II" and tags.get(317, 1) == 1))
    )


def _read_with_pillow(content: bytes, *, is_tiff: bool) -> Picture | None:
    """Return a TIFF or a 16-bit PNG, or None unless Pillow decodes it as tifffile and imagecodecs do."""
    try:
        with Image.open(io.BytesIO(content), formats=["TIFF", "PNG"]) as image:
            check_pixel_and_frame_count(*image.size, 1)
            is_grey_png = content[PNG_BIT_DEPTH_OFFSET:].startswith(_PNG_GREY_16_HEADER)
            if not (_is_plain_tiff(image) if is_tiff else is_grey_png and not image.has_transparency_data):
                return None
            values = np.asarray(image)
        picture = Picture(values) if values.dtype == np.uint8 else make_high_depth_picture(values, {})
    except (OSError, ValueError, Image.DecompressionBombError):
        return None
    return collapse_gray_and_add_size(picture, len(content))


def _decode_picture(content: bytes, name: str) -> Picture:
    is_tiff = content.startswith(TIFF_SIGNATURES)
    is_deep_png = content.startswith(b"\x89PNG") and content[PNG_BIT_DEPTH_OFFSET:].startswith(b"\x10")
    picture = None
    if is_dicom(content):
        _require_libraries(name, "DICOM", {"pydicom": "pydicom"})
    elif (is_tiff or is_deep_png) and not (picture := _read_with_pillow(content, is_tiff=is_tiff)):
        file_type = f"a {'TIFF' if is_tiff else '16-bit PNG'} that Pillow cannot decode exactly"
        _require_libraries(name, file_type, {"tifffile": "tifffile", "imagecodecs": "imagecodecs"})
    picture = picture or read_picture(content, name)
    if not picture:
        raise UqbenchError(f"{name} holds no image.")
    if is_dicom(content) and open_dicom(content).file_meta.TransferSyntaxUID in _LOSSY_JPEG_SYNTAXES:
        _require_libraries(name, "DICOM with lossy JPEG, whose decoders differ", {"gdcm": "python-gdcm"})
    return picture


def _select_display(picture: Picture, name: str, requirements: Mapping[str, Any]) -> Display:
    """Return the run's display, with a window for the scale of `picture`. Warn if its values are of another range."""
    display = Display(**requirements["display"])
    if not (display.windows and picture.measured):
        return display
    scale = picture.measured.scale
    run_scale = scale if scale in display.windows else next(iter(display.windows))
    expected_range = requirements["acquisition"]["value_ranges"].get(run_scale)
    low, high = picture.measured.span
    if expected_range and not (scale == run_scale == "CT" or have_same_scale(expected_range, (low, high))):
        message = (
            f"{name} has values from {low:g} to {high:g}, and the model's data typically from {expected_range[0]:g} to "
            f"{expected_range[1]:g}. It may have another bit depth or scale."
        )
        if scale != run_scale:
            raise UqbenchError(message)
        print(f"Warning: {message}", file=sys.stderr)
    return dataclasses.replace(display, windows={scale: display.windows[run_scale]})


def _read_image(path: Path, requirements: Mapping[str, Any]) -> np.ndarray:
    """Return the image at `path`, resized and windowed, with its channels last."""
    channel_count, height, width = requirements["shape"]
    picture = _decode_picture(path.read_bytes(), str(path))
    display = _select_display(picture, str(path), requirements)
    pixels, intensity = resize_picture(picture, width, height, display)
    if intensity:
        pixels = intensity.apply_window(pixels, display).astype(np.float16)
    levels = convert_channels(np.atleast_3d(pad_to_size(pixels, width, height)), channel_count)
    low, high = requirements["window"]
    return levels if (low, high) == (0, 255) else low + levels.astype(np.float32) * ((high - low) / 255)


def _read_arrays(path: Path, requirements: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Return the cases of the .npy at `path` by name, with their channels last."""
    try:
        array = np.load(path, allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise UqbenchError(f"{path} is not a readable array: {error}") from None
    channel_count, *shape = requirements["shape"]
    cases = split_array(array, channel_count, shape, str(path))
    traits: Any = SimpleNamespace(
        display=Display(**requirements["display"]),
        window=tuple(requirements["window"]),
        volume=requirements["kind"] == "volume",
    )
    if requirements["kind"] == "vector":
        return cases
    return {name: convert_array(traits, case, name) for name, case in cases.items()}


def read_cases(argument: str, requirements: Mapping[str, Any]) -> dict[str, dict[str, np.ndarray]]:
    """Return the inputs of model.onnx for each case in a file, by the case's name.

    argument: the file's path; followed by @VIEW if the model has the input `view`.
    requirements: the value of `requirements` in model.json.
    """
    extra_inputs = {}
    if requirements["has_view_input"]:
        path_text, _, view_text = argument.rpartition("@")
        if not (view_text.replace(".", "", 1).isdecimal() and float(view_text) > 0):
            raise UqbenchError(f"{argument} has no view; expected ARRAY.npy@VIEW, as README.md describes.")
        argument = path_text
        extra_inputs["view"] = np.array([view_text], np.float32)
    path = Path(argument).expanduser()
    if not path.is_file():
        raise UqbenchError(f"{path} is not a file.")
    if path.suffix.lower() == ".npy":
        cases = _read_arrays(path, requirements)
    elif requirements["reads_image_files"]:
        cases = {argument: _read_image(path, requirements)}
    else:
        raise UqbenchError(f"{path} is not a .npy file. This model takes only the arrays that README.md describes.")
    return {
        name: {"image": np.ascontiguousarray(np.moveaxis(case, -1, 0)[None], np.float32), **extra_inputs}
        for name, case in cases.items()
    }
