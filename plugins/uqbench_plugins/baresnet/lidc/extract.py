"""Extracts one crop for each nodule from a tree of DICOM and XML files, in any layout."""

import collections
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from uqbench import UqbenchError, warn
from uqbench.data import Source, parallel_map
from uqbench_plugins.baresnet.lidc import crops, slices
from uqbench_plugins.baresnet.lidc.annotations import Annotation, read_annotations
from uqbench_plugins.baresnet.lidc.nodules import Nodule, cluster_marks_into_nodules
from uqbench_plugins.baresnet.lidc.slices import Header


def extract_crops(source: Source, output_directory: Path, cubes: bool = False) -> None:
    """Write the crops of all rated nodules in `source` to `output_directory`: cubes if `cubes`, otherwise squares."""
    annotations = read_annotations(source.files)
    series, damaged_paths = _read_headers_by_series([path for path in source.files if path.suffix.lower() != ".xml"])
    _check_source(source.root, annotations, series, damaged_paths)
    located_nodules = _locate_nodules(annotations, series, damaged_paths)
    if not located_nodules:
        raise UqbenchError(f"The CT series under {source.root} have no rated nodule.")
    if damaged_paths:
        warn(f"{len(damaged_paths)} damaged DICOM files were skipped, such as {damaged_paths[0]}.")

    located_nodules.sort(key=lambda pair: pair[1].patient_id)
    jobs = [(nodule, header, series[header.series_uid] if cubes else []) for nodule, header in located_nodules]
    results = parallel_map(_crop_nodule, jobs, "Cropping nodules")
    nodule_counts: collections.Counter[str] = collections.Counter()
    images = []
    rows = []
    for (_, header), (image, row) in zip(located_nodules, results, strict=True):
        nodule_counts[header.patient_id] += 1
        nodule_id = f"{header.patient_id}-n{nodule_counts[header.patient_id]:02}"
        images.append(image)
        rows.append({"patient_id": header.patient_id, "nodule_id": nodule_id} | row)
    crops.write_crops(output_directory, np.stack(images), rows)


def _read_headers_by_series(paths: Sequence[Path]) -> tuple[dict[str, list[Header]], list[Path]]:
    """Return the headers of the CT slices among `paths` by series UID, and the paths of damaged DICOM files."""
    series = collections.defaultdict(list)
    damaged_paths = []
    for header_or_path in parallel_map(slices.read_header, paths, "Reading DICOM headers"):
        if isinstance(header_or_path, Header):
            series[header_or_path.series_uid].append(header_or_path)
        elif header_or_path:
            damaged_paths.append(header_or_path)
    return series, damaged_paths


def _check_source(
    root: Path, annotations: dict[str, Annotation], series: dict[str, list[Header]], damaged_paths: list[Path]
) -> None:
    """Raise unless there are CT series, and each has an annotation.

    An annotation without a series only warns, since a user may have all XML files but only some patients' scans.
    """
    if not series:
        if damaged_paths:
            raise UqbenchError(f"{damaged_paths[0]} is damaged, and there is no readable CT slice under {root}.")
        if annotations:
            raise UqbenchError(f"{root} contains LIDC annotations but no CT slice. Check --data-root.")
        raise UqbenchError(f"{root} contains neither LIDC's DICOM and XML files nor crops. Check --data-root.")
    if unannotated_uids := sorted(series.keys() - annotations.keys()):
        directory = Path(series[unannotated_uids[0]][0].location).parent
        raise UqbenchError(
            f"{len(unannotated_uids)} of {len(series)} CT series have no annotation XML, such as the one in "
            f"{directory}. IDC provides no XML: unpack TCIA's LIDC-XML-only.zip anywhere under {root}."
        )
    unmatched_annotations = [annotation for uid, annotation in annotations.items() if uid not in series]
    for annotation in unmatched_annotations:
        if damaged_path := _find_path_in(annotation.path.parent, damaged_paths):
            raise UqbenchError(f"{damaged_path} is damaged, and its series has no other slice.")
    if skipped_paths := sorted(annotation.path for annotation in unmatched_annotations if annotation.marks):
        warn(f"{len(skipped_paths)} annotated series have no slice and are skipped, such as {skipped_paths[0]}.")


def _locate_nodules(
    annotations: dict[str, Annotation], series: dict[str, list[Header]], damaged_paths: list[Path]
) -> list[tuple[Nodule, Header]]:
    """Return each nodule with the header of its centre slice, and raise if a slice is missing."""
    located_nodules = []
    missing_nodules = []
    for uid in sorted(annotations.keys() & series.keys()):
        for nodule in cluster_marks_into_nodules(annotations[uid]):
            if header := slices.find_slice(nodule, series[uid]):
                located_nodules.append((nodule, header))
            else:
                missing_nodules.append(nodule)
    if missing_nodules:
        raise _make_missing_slice_error(missing_nodules, series[missing_nodules[0].series_uid][0], damaged_paths)
    return located_nodules


def _make_missing_slice_error(nodules: list[Nodule], series_header: Header, damaged_paths: list[Path]) -> UqbenchError:
    """Return the error for `nodules` that have no slice. `series_header` is any header of the first one's series."""
    nodule = nodules[0]
    directory = Path(series_header.location).parent
    message = (
        f"{directory} lacks the slice at z = {nodule.z:g} mm ({nodule.sop_uid}) "
        f"of a nodule of {series_header.patient_id}."
    )
    if damaged_path := _find_path_in(directory, damaged_paths):
        message += f" It may be {damaged_path.name}, which is damaged."
    if len(nodules) > 1:
        message += f" The slices of {len(nodules) - 1} more nodules are missing."
    return UqbenchError(message)


def _find_path_in(directory: Path, paths: list[Path]) -> Path | None:
    return next((path for path in paths if path.parent == directory), None)


def _crop_nodule(job: tuple[Nodule, Header, list[Header]]) -> tuple[np.ndarray, dict[str, object]]:
    """Return the crop and table row for a nodule, its centre slice and its series. An empty series gives a square."""
    nodule, header, series = job
    image, dicom = slices.crop_square(Path(header.location), nodule.row, nodule.column)
    if series:
        image = slices.crop_cube(header, series, nodule.row, nodule.column)
    return image, {
        "ratings": ";".join(str(mark.rating) for mark in nodule.marks),
        "pixel_spacing_mm": float(dicom.PixelSpacing[0]),
        "slice_thickness_mm": float(dicom.get("SliceThickness") or 0) or None,
        "manufacturer": str(dicom.get("Manufacturer", "")),
        "series_uid": header.series_uid,
        "sop_uid": header.sop_uid,
        "z_mm": nodule.z,
        "centre_row": nodule.row,
        "centre_col": nodule.column,
    }
