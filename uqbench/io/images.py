"""Reads an image file, whatever its format."""

import dataclasses
import warnings
from collections.abc import Sequence

import numpy as np
from PIL import Image

from uqbench.io.archives import File
from uqbench.io.dicom import is_dicom, read_dicom
from uqbench.io.pictures import TOO_MANY_PIXELS, Picture
from uqbench.io.raster import make_high_depth_picture, read_raster
from uqbench.io.volumes import read_grid, read_volumes
from uqbench.util.errors import UqbenchError


def read_picture(content: bytes, name: str) -> Picture | None:
    """Decode a PNG, JPEG, TIFF, BMP or DICOM image. Return None for a DICOM object with no image, such as a report.

    content: the file's bytes.
    name: the file's name in error messages.
    """
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            picture = read_dicom(content) if is_dicom(content) else read_raster(content)
    except Image.UnidentifiedImageError:
        raise UqbenchError(f"{name} is not a PNG, JPEG, TIFF, BMP or DICOM image.") from None
    except Image.DecompressionBombError:
        raise UqbenchError(f"{name} has {TOO_MANY_PIXELS}.") from None
    except Exception as error:  # Decoders raise many types on a damaged file.
        raise UqbenchError(f"{name} cannot be read: {' '.join(str(error).split())[:300]}") from None
    return collapse_gray_and_add_size(picture, len(content)) if picture else None


def read_image_file(file: File) -> Picture | None:
    """Decode `file` as `read_picture` does, or as a volume of one slice, whose second axis becomes the rows."""
    if not file.is_volume():
        return read_picture(file.read(), str(file))
    shape = read_grid([file]).shape
    if min(shape) > 1:
        raise UqbenchError(f"{file} is a volume of {' x '.join(map(str, shape[::-1]))} voxels; expected a 2D image.")
    channels = read_volumes([file], "channels")
    if len(channels) not in (1, 3):
        raise UqbenchError(f"{file} has {len(channels)} values for each pixel; expected 1 or 3.")
    values = np.stack([channel.values.squeeze(shape.index(1)) for channel in channels], -1)
    meta = {**channels[0].meta, "bits": 8 * values.itemsize}
    if values.dtype == np.uint8:
        picture = Picture(values[..., 0] if len(channels) == 1 else values, meta)
    else:
        picture = make_high_depth_picture(np.nan_to_num(values, nan=np.nan, posinf=np.nan, neginf=np.nan), meta)
    return collapse_gray_and_add_size(picture, values.nbytes)


def read_channel_files(files: Sequence[File]) -> Picture:
    """Return the color image whose three channels are the gray images `files`."""
    pictures = [picture for file in files if (picture := read_image_file(file))]
    if len(pictures) != 3 or {picture.pixels.shape for picture in pictures} != {pictures[0].pixels.shape[:2]}:
        raise UqbenchError(f"The channels of the image {files[0]} must be three gray images of one size.")
    values = np.stack([picture.measured.values if picture.measured else picture.pixels for picture in pictures], -1)
    meta = pictures[0].meta
    return collapse_gray_and_add_size(
        Picture(values, meta) if values.dtype == np.uint8 else make_high_depth_picture(values, meta), 0
    )


def collapse_gray_and_add_size(picture: Picture, byte_count: int) -> Picture:
    """Return `picture` as gray if its three channels are equal, and with its size in `meta`."""
    pixels = picture.pixels
    measured = picture.measured
    values = measured.values if measured else pixels
    if values.ndim == 3 and all(np.array_equal(values[..., 0], values[..., channel]) for channel in (1, 2)):
        pixels = pixels[..., 0]
        if measured:
            measured = dataclasses.replace(measured, values=values[..., 0])
    sizes = {"width": pixels.shape[1], "height": pixels.shape[0], "bytes": byte_count}
    return Picture(pixels, {**sizes, **picture.meta}, picture.patient, measured)
