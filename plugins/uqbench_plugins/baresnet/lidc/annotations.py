"""Parses the radiologists' XML annotation files."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from lxml import etree

from uqbench import UqbenchError
from uqbench.data import parallel_map

MAX_BYTES = 32 << 20
_NAMESPACES = {"n": "http://www.nih.gov"}
_ROOT_TAG = "{http://www.nih.gov}LidcReadMessage"


@dataclass(frozen=True)
class Outline:
    """One closed contour on the slice at `z` mm. `points` has the shape `[n, 2]`: row and column."""

    z: float
    sop_uid: str
    points: np.ndarray


@dataclass(frozen=True)
class Mark:
    """One reader's rating of a nodule. `reading_number` counts from 1, and `outlines` excludes holes."""

    reading_number: int
    name: str
    rating: int
    outlines: list[Outline]


@dataclass(frozen=True)
class Annotation:
    """The marks of all readers for one CT series, from the file at `path`."""

    path: Path
    series_uid: str
    reading_count: int
    marks: list[Mark]


def read_annotation(path: Path) -> Annotation | None:
    """Read the annotation of a CT series. Return None for any other XML, such as the chest X-ray readings."""
    if path.stat().st_size > MAX_BYTES:
        raise UqbenchError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB for an annotation file.")
    try:
        parser = etree.XMLParser(resolve_entities=False, no_network=True, remove_comments=True)
        root = etree.fromstring(path.read_bytes(), parser)
        if root.tag != _ROOT_TAG:
            return None
        readings = root.findall("n:readingSession", _NAMESPACES)
        marks = [
            _parse_mark(reading_number, nodule)
            for reading_number, reading in enumerate(readings, 1)
            for nodule in reading.iterfind("n:unblindedReadNodule", _NAMESPACES)
        ]
        series_uid = _get_required_text(root, "n:ResponseHeader/n:SeriesInstanceUid")
    except (etree.XMLSyntaxError, ValueError) as error:
        raise UqbenchError(f"{path} is not a valid annotation XML: {error}") from None
    return Annotation(path, series_uid, len(readings), [mark for mark in marks if mark])


def read_annotations(paths: Iterable[Path]) -> dict[str, Annotation]:
    """Read the XML files among `paths`, by series UID. A resubmitted correction replaces its original."""
    xml_paths = [path for path in paths if path.suffix.lower() == ".xml"]
    xml_paths.sort(key=lambda path: ("correction" not in path.name.lower(), path))
    annotations: dict[str, Annotation] = {}
    for annotation in parallel_map(read_annotation, xml_paths, "Reading annotations"):
        if annotation:
            annotations.setdefault(annotation.series_uid, annotation)
    return annotations


def _get_required_text(element: Any, xpath: str) -> str:
    text = element.findtext(xpath, "", _NAMESPACES).strip()
    if not text:
        raise ValueError(f"the element at line {element.sourceline} has no {xpath.replace('n:', '')}")
    return str(text)


def _parse_mark(reading_number: int, nodule: Any) -> Mark | None:
    """Parse the element `nodule`. Return None if it has no malignancy rating from 1 to 5, or no outline."""
    rating = int(nodule.findtext("n:characteristics/n:malignancy", "", _NAMESPACES).strip() or 0)
    if not 1 <= rating <= 5:
        return None
    rois = [
        roi
        for roi in nodule.iterfind("n:roi", _NAMESPACES)
        if _get_required_text(roi, "n:inclusion").upper() != "FALSE"
    ]
    outlines = [outline for outline in map(_parse_outline, rois) if len(outline.points)]
    name = nodule.findtext("n:noduleID", "", _NAMESPACES).strip()
    return Mark(reading_number, name, rating, outlines) if outlines else None


def _parse_outline(roi: Any) -> Outline:
    rows = _parse_coordinates(roi, "yCoord")
    columns = _parse_coordinates(roi, "xCoord")
    if len(rows) != len(columns):
        raise ValueError(f"the outline at line {roi.sourceline} has a point with only one coordinate")
    z = round(float(_get_required_text(roi, "n:imageZposition")), 2)
    return Outline(z, roi.findtext("n:imageSOP_UID", "", _NAMESPACES).strip(), np.array([rows, columns]).T)


def _parse_coordinates(roi: Any, tag: str) -> list[int]:
    return [int(element.text or "") for element in roi.iter(f"{{{_NAMESPACES['n']}}}{tag}")]
