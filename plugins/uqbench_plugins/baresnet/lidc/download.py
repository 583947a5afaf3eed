"""Downloads the annotations, and then only the slice at each nodule's centre."""

import functools
import io
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from uqbench import UqbenchError
from uqbench.data import TCIA_URL, Fetcher, IdcMirror, Refused, parallel_map, staged, zip_members
from uqbench_plugins.baresnet import LidcOptions
from uqbench_plugins.baresnet.lidc import annotations, slices
from uqbench_plugins.baresnet.lidc.nodules import Nodule, cluster_marks_into_nodules

XML_URL = "https://www.cancerimagingarchive.net/wp-content/uploads/LIDC-XML-only.zip"
THREAD_COUNT = 8
MAX_XML_BYTES = 1 << 30
_MIRROR_HINT = "Or try the other mirror, with --set data.mirror=idc or tcia: the downloaded files are kept."

SliceDownloader = Callable[[Sequence[Nodule], Path], None]
"""Saves the slices of one series' nodules in a directory."""


def download_dataset(options: LidcOptions, root: Path) -> None:
    """Download the annotations to `root/xml` and the slices to `root/dicom`. Existing files are kept."""
    if options.cubes:
        raise UqbenchError(
            "data.cubes=true requires complete scans, about 125 GB. "
            "Download them from TCIA or IDC, and pass --data-root."
        )
    fetcher = Fetcher()
    download_slices = _create_slice_downloader(options, fetcher)
    xml_directory = root / "xml"
    if not xml_directory.exists():
        archive_path = root / ".LIDC-XML-only.zip"
        fetcher.save_zip(options.xml_url or XML_URL, archive_path, most_unpacked=MAX_XML_BYTES)
        _unpack_xml(archive_path, xml_directory)
        archive_path.unlink()
    all_annotations = list(annotations.read_annotations(xml_directory.iterdir()).values())

    def download_series(annotation: annotations.Annotation) -> None:
        if not re.fullmatch(r"\d[\d.]{0,63}", annotation.series_uid):
            raise UqbenchError(f"{annotation.path} has the invalid series UID {annotation.series_uid!r}.")
        directory = root / "dicom" / annotation.series_uid
        pending_nodules = _list_nodules_without_slice(cluster_marks_into_nodules(annotation), directory)
        if not pending_nodules:
            return
        try:
            download_slices(pending_nodules, directory)
        except UqbenchError as error:
            raise UqbenchError(f"{error} {_MIRROR_HINT}") from error
        if missing_nodules := _list_nodules_without_slice(pending_nodules, directory):
            raise UqbenchError(
                f"The series {annotation.series_uid} at {options.mirror} has no slice at "
                f"z = {missing_nodules[0].z:g} mm. {_MIRROR_HINT}"
            )

    for _ in parallel_map(download_series, all_annotations, "Downloading series", threads=THREAD_COUNT):
        pass


def _create_slice_downloader(options: LidcOptions, fetcher: Fetcher) -> SliceDownloader:
    if options.mirror == "idc":
        return functools.partial(_download_from_idc, fetcher, IdcMirror(fetcher, "lidc_idri", options.slices_url))
    # TCIA responds with status 500, not 404, to an unknown slice, so that status is not retried.
    slice_fetcher = Fetcher(refusals=[500])
    base_url = (options.slices_url or TCIA_URL).rstrip("/")
    return functools.partial(_download_from_tcia, fetcher, slice_fetcher, base_url)


def _get_slice_path(directory: Path, nodule: Nodule) -> Path:
    return directory / f"z{nodule.z:+.2f}.dcm"


def _list_nodules_without_slice(nodules: Sequence[Nodule], directory: Path) -> list[Nodule]:
    return [nodule for nodule in nodules if not _get_slice_path(directory, nodule).exists()]


def _unpack_xml(archive_path: Path, output_directory: Path) -> None:
    """Unpack the XML members under flat, sanitised names, so that none is written outside `output_directory`."""
    with staged(output_directory) as temporary_directory:
        temporary_directory.mkdir()
        for file in zip_members(archive_path):
            if file.suffix == ".xml":
                name = re.sub(r"[^\w.-]+", "_", file.name).lstrip(".")
                (temporary_directory / name).write_bytes(file.read())


def _verify_slice(nodule: Nodule, path: Path) -> None:
    """Raise unless the file at `path` decodes, and has the series and position of `nodule`."""
    slices.read_slice(path)
    header = slices.read_header(path)
    if not (isinstance(header, slices.Header) and header.series_uid == nodule.series_uid and header.is_at(nodule)):
        raise Refused(f"The server sent a different slice for z = {nodule.z:g} mm of the series {nodule.series_uid}.")


def _download_from_tcia(
    fetcher: Fetcher, slice_fetcher: Fetcher, base_url: str, nodules: Sequence[Nodule], directory: Path
) -> None:
    """Save the slices of one series' `nodules` in `directory`. `slice_fetcher` requests single slices."""
    series_query = {"SeriesInstanceUID": nodules[0].series_uid}
    refused_nodules = []
    for nodule in nodules:
        query = series_query | {"SOPInstanceUID": nodule.sop_uid}
        verify = functools.partial(_verify_slice, nodule)
        try:
            slice_fetcher.save(f"{base_url}/getSingleImage", _get_slice_path(directory, nodule), verify, query)
        except Refused:
            refused_nodules.append(nodule)
    if refused_nodules:
        # The XML has a wrong UID for a few slices, which can only be located in the complete series.
        archive_path = directory / ".series.zip"
        fetcher.save_zip(f"{base_url}/getImage", archive_path, series_query)
        _unpack_slices(archive_path, refused_nodules, directory)
        archive_path.unlink()


def _unpack_slices(archive_path: Path, nodules: Sequence[Nodule], directory: Path) -> None:
    """Save the slices of `nodules` in `directory`, from the zip of their series at `archive_path`."""
    members = {file.name: file for file in zip_members(archive_path) if file.suffix == ".dcm"}
    headers = [slices.parse_header(io.BytesIO(file.read()), name) for name, file in members.items()]
    ct_headers = [header for header in headers if header]
    for nodule in nodules:
        if header := slices.find_slice(nodule, ct_headers):
            with staged(_get_slice_path(directory, nodule)) as temporary_path:
                temporary_path.write_bytes(members[header.location].read())
                _verify_slice(nodule, temporary_path)


def _download_from_idc(fetcher: Fetcher, mirror: IdcMirror, nodules: Sequence[Nodule], directory: Path) -> None:
    """Save the slices of one series' `nodules` in `directory`. Headers are read until each nodule's UID is located."""
    headers: list[slices.Header] = []
    for header in filter(None, mirror.read_headers(nodules[0].series_uid, slices.parse_header)):
        headers.append(header)
        if all(_has_exact_slice(nodule, headers) for nodule in nodules):
            break
    for nodule in nodules:
        if match := slices.find_slice(nodule, headers):
            fetcher.save(match.location, _get_slice_path(directory, nodule), functools.partial(_verify_slice, nodule))


def _has_exact_slice(nodule: Nodule, headers: Sequence[slices.Header]) -> bool:
    """Return whether one of `headers` has both the position and the SOP UID of `nodule`."""
    header = slices.find_slice(nodule, headers)
    return header is not None and header.sop_uid == nodule.sop_uid
