"""PNG, JPEG, TIFF and BMP. Pillow reads up to 8 bits a sample, and tifffile and imagecodecs read more."""

import io
import math
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from uqbench.io.intensity import compute_robust_range, to_grey_levels, to_uint8
from uqbench.io.pictures import Measured, Picture, check_pixel_and_frame_count

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_QUARTER_TURNS_BY_ORIENTATION = {3: 2, 4: 2, 5: 3, 6: 3, 7: 1, 8: 1}
_MIRRORED_ORIENTATIONS = (2, 4, 5, 7)
PNG_BIT_DEPTH_OFFSET = 24
_MIN_OPAQUE_ALPHA = 128
_DARK_GREY_LIMIT = 32


def read_raster(content: bytes) -> Picture:
    """Decode the PNG, JPEG, TIFF or BMP file in `content`."""
    if content.startswith(TIFF_SIGNATURES):
        return _read_tiff(content)
    with Image.open(io.BytesIO(content), formats=("PNG", "JPEG", "BMP")) as image:
        check_pixel_and_frame_count(*image.size, 1)
        if image.format == "PNG" and content[PNG_BIT_DEPTH_OFFSET] == 16:
            import imagecodecs

            values = imagecodecs.png_decode(content)
            return make_high_depth_picture(values, {"format": "PNG", "mode": image.mode, "bits": 16})
        meta: dict[str, str | float] = {"format": str(image.format), "mode": image.mode, "bits": 8}
        return Picture(_flatten_alpha(ImageOps.exif_transpose(image)), meta)


def _flatten_alpha(image: Image.Image) -> np.ndarray:
    """Return the pixels of `image` composited over black, or over white if it is a dark drawing on transparency."""
    if image.has_transparency_data:
        image = image.convert("RGBA")
        grey, alpha = np.moveaxis(np.asarray(image.convert("LA")), 2, 0)
        is_mostly_transparent = np.mean(alpha < _MIN_OPAQUE_ALPHA) > 0.5
        is_dark_drawing = is_mostly_transparent and alpha.any() and np.mean(grey[alpha > 0] < _DARK_GREY_LIMIT) > 0.25
        background = Image.new("RGBA", image.size, "white" if is_dark_drawing else "black")
        image = Image.alpha_composite(background, image)
    return np.asarray(image if image.mode in ("L", "RGB") else image.convert("RGB"))


def _read_tiff(content: bytes) -> Picture:
    import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as tiff:
        page: Any = tiff.pages.first
        photometric = getattr(page.photometric, "name", "unknown")
        _check_single_image(tiff, page, photometric)
        meta: dict[str, str | float] = {"format": "TIFF", "mode": photometric, "bits": max(8, page.bitspersample)}
        if (
            photometric not in ("MINISBLACK", "MINISWHITE", "RGB", "PALETTE")
            or page.bitspersample < 8
            or (page.dtype == np.uint8 and page.extrasamples)
        ):  # Pillow handles other colour spaces, packed bits and alpha.
            with Image.open(io.BytesIO(content), formats=["TIFF"]) as image:
                return Picture(_flatten_alpha(ImageOps.exif_transpose(image)), meta)
        values = _read_oriented_values(page)
        if photometric == "PALETTE":
            palette = page.colormap.T
            if palette.max() > 255:
                palette = palette >> 8
            return Picture(palette.astype(np.uint8)[values], meta)
    inverted = photometric == "MINISWHITE"
    if values.dtype == np.uint8:
        return Picture(255 - values if inverted else values, meta)
    return make_high_depth_picture(values, meta, inverted=inverted)


def _check_single_image(tiff: Any, page: Any, photometric: str) -> None:
    """Raise ValueError unless `tiff`, whose first page is `page`, is one greyscale or colour image of a valid size."""
    page_count = sum(other.shape == page.shape and not other.keyframe.is_mask for other in tiff.pages)
    frame_count = max(page_count * page.imagedepth, math.prod(tiff.series[0].shape) // math.prod(page.shape))
    if frame_count > 1:
        raise ValueError(
            f"it contains {frame_count} frames. If they are a volume's slices, use --set data.kind=volumes"
        )
    check_pixel_and_frame_count(page.imagewidth, page.imagelength, frame_count)
    sample_count = page.samplesperpixel
    if sample_count - len(page.extrasamples) > 4 or (photometric.startswith("MINIS") and sample_count > 2):
        raise ValueError(f"it contains {sample_count} channels that are not colours; save each as an image")


def _read_oriented_values(page: Any) -> np.ndarray:
    """Return the values of a TIFF `page` with channels last, rotated and mirrored by its Orientation tag."""
    values: np.ndarray = page.asarray()
    if page.axes.startswith("S"):
        values = np.moveaxis(values, 0, 2)
    orientation = int(page.tags.valueof("Orientation", 1))
    values = np.rot90(values, _QUARTER_TURNS_BY_ORIENTATION.get(orientation, 0))
    return values[:, ::-1] if orientation in _MIRRORED_ORIENTATIONS else values


def make_high_depth_picture(values: np.ndarray, meta: dict[str, str | float], *, inverted: bool = False) -> Picture:
    """Return the picture of `values` that are not uint8, with their robust range as the display window."""
    scale = "float" if values.dtype.kind == "f" else "integer"
    values = values.astype(np.float32)
    if values.ndim == 3 and values.shape[2] in (2, 4):  # Transparent pixels are padding.
        opaque_mask = values[..., -1:] > 0
        values = np.where(opaque_mask, values[..., :-1], np.float32("nan"))
    if values.shape[2:] == (1,):
        values = values[..., 0]
    if np.isinf(values).any():
        raise ValueError("it contains infinite values")
    value_range = compute_robust_range(values)
    levels = to_grey_levels(values, value_range[::-1] if inverted else value_range)
    return Picture(to_uint8(levels), meta, measured=Measured(values, scale, value_range, inverted=inverted))
