"""Lung-PET-CT-Dx's tumour boxes: one PASCAL VOC file for each annotated slice, named by its SOP UID."""

import re
from collections.abc import Iterable
from typing import Any

from lxml import etree

from uqbench import UqbenchError
from uqbench.data import File

Box = tuple[float, float, float, float]
"""Left, top, right and bottom, in pixels."""
MAX_BYTES = 1 << 20


def index_annotation_files(files: Iterable[File]) -> dict[str, File]:
    """Return the annotations among `files` by the SOP UID in their names. Their `filename` element is a placeholder."""
    return {file.base[:-4]: file for file in files if re.fullmatch(r"\d[\d.]+\.xml", file.base.lower())}


def read_largest_box(file: File) -> Box | None:
    """Return the bounding box with the largest area in the annotation `file`, or None if it has none."""
    try:
        root = etree.fromstring(file.read(MAX_BYTES), etree.XMLParser(resolve_entities=False))
        boxes = [_parse_box(element) for element in root.iter("bndbox")]
    except (etree.XMLSyntaxError, TypeError, ValueError) as error:
        raise UqbenchError(f"{file} is not a valid annotation XML, or is larger than 1 MiB: {error}") from None
    return max(boxes, key=_compute_area, default=None)


def _compute_area(box: Box) -> float:
    left, top, right, bottom = box
    return (right - left) * (bottom - top)


def _parse_box(element: Any) -> Box:
    left, top, right, bottom = (float(element.findtext(tag)) for tag in ("xmin", "ymin", "xmax", "ymax"))
    return left, top, right, bottom
