"""Merges the readers' marks into nodules, which the XML does not do."""

import collections
import itertools
from dataclasses import dataclass

import numpy as np

from uqbench_plugins.baresnet.lidc.annotations import Annotation, Mark, Outline

Z_TOLERANCE_MM = 0.0101


@dataclass(frozen=True)
class Nodule:
    """A cluster of marks.

    `z` and `sop_uid` identify the slice on which the outlines' summed area is largest. `row` and `column` are the
    centre of the outlines' bounding box on that slice.
    """

    series_uid: str
    marks: list[Mark]
    z: float
    sop_uid: str
    row: int
    column: int


def cluster_marks_into_nodules(annotation: Annotation) -> list[Nodule]:
    """Cluster the marks of `annotation` into nodules, sorted by z.

    Two marks are connected if their bounding boxes overlap on any slice. A nodule is a connected component.
    """
    marks = annotation.marks
    boxes = [
        {z: _compute_bounding_box(outlines) for z, outlines in _group_outlines_by_slice([mark]).items()}
        for mark in marks
    ]
    cluster_ids = list(range(len(marks)))
    for first_index, second_index in itertools.combinations(range(len(marks)), 2):
        first_id = cluster_ids[first_index]
        second_id = cluster_ids[second_index]
        if first_id != second_id and _has_overlap(boxes[first_index], boxes[second_index]):
            cluster_ids = [first_id if cluster_id == second_id else cluster_id for cluster_id in cluster_ids]
    nodules = []
    for nodule_id in set(cluster_ids):
        nodule_marks = [mark for mark, cluster_id in zip(marks, cluster_ids, strict=True) if cluster_id == nodule_id]
        nodules.append(_make_nodule(annotation.series_uid, nodule_marks))
    return sorted(nodules, key=lambda nodule: (nodule.z, nodule.row, nodule.column))


def _group_outlines_by_slice(marks: list[Mark]) -> dict[float, list[Outline]]:
    """Return the outlines of `marks` by their slice's z. Positions within `Z_TOLERANCE_MM` are one slice."""
    outlines = [outline for mark in marks for outline in mark.outlines]
    outlines_by_z: dict[float, list[Outline]] = {}
    slice_z = -np.inf
    for outline in sorted(outlines, key=lambda outline: outline.z):
        if outline.z - slice_z > Z_TOLERANCE_MM:
            slice_z = outline.z
        outlines_by_z.setdefault(slice_z, []).append(outline)
    return outlines_by_z


def _compute_bounding_box(outlines: list[Outline]) -> list[int]:
    """Return the top, left, bottom and right of `outlines`, inclusive."""
    points = np.concatenate([outline.points for outline in outlines])
    return [*points.min(0).tolist(), *points.max(0).tolist()]


def _has_overlap(first_boxes: dict[float, list[int]], second_boxes: dict[float, list[int]]) -> bool:
    """Return whether two marks' bounding boxes, keyed by z, have a common pixel on any slice."""
    return any(
        top <= other_bottom and other_top <= bottom and left <= other_right and other_left <= right
        for z, (top, left, bottom, right) in first_boxes.items()
        for other_z, (other_top, other_left, other_bottom, other_right) in second_boxes.items()
        if abs(z - other_z) <= Z_TOLERANCE_MM
    )


def _compute_area(outline: Outline) -> float:
    """Return the area inside `outline` in pixels, by the shoelace formula."""
    rows, columns = outline.points.T
    return abs(int(rows @ np.roll(columns, 1) - columns @ np.roll(rows, 1))) / 2


def _make_nodule(series_uid: str, marks: list[Mark]) -> Nodule:
    outlines_by_z = _group_outlines_by_slice(marks)
    centre_z = max(outlines_by_z, key=lambda z: sum(map(_compute_area, outlines_by_z[z])))
    outlines = outlines_by_z[centre_z]
    top, left, bottom, right = _compute_bounding_box(outlines)
    sop_uid = collections.Counter(outline.sop_uid for outline in outlines).most_common(1)[0][0]
    return Nodule(series_uid, marks, centre_z, sop_uid, (top + bottom) // 2, (left + right) // 2)
