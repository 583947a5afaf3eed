"""Downloads the bounding boxes from TCIA, and from TCIA or IDC the annotated slices or, for PET, complete series."""

import collections
import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from uqbench import UqbenchError
from uqbench.data import TCIA_URL, Fetcher, File, IdcMirror, parallel_map, read_dicom_header, read_rescaled, zip_members
from uqbench_plugins.petct import DataOptions, boxes

THREAD_COUNT = 8
_MIRROR_HINT = "Or try the other mirror, with --set data.mirror=idc or tcia: the downloaded files are kept."


class _RemoteSlice(NamedTuple):
    uid: str
    url: str
    query: dict[str, str] | None = None


class _TciaSource:
    def __init__(self, fetcher: Fetcher, base_url: str | None) -> None:
        self._fetcher = fetcher
        self._base_url = (base_url or TCIA_URL).rstrip("/")

    def list_series(self, patient_id: str) -> dict[str, str]:
        """Return the modality of each series of `patient_id`, by the series' UID."""
        rows = self._read_rows("getSeries", Collection="Lung-PET-CT-Dx", PatientID=patient_id)
        return {row["SeriesInstanceUID"]: row.get("Modality", "") for row in rows}

    def list_slices(self, series_uid: str) -> Iterator[_RemoteSlice]:
        for row in self._read_rows("getSOPInstanceUIDs", SeriesInstanceUID=series_uid):
            query = {"SeriesInstanceUID": series_uid, "SOPInstanceUID": row["SOPInstanceUID"]}
            yield _RemoteSlice(row["SOPInstanceUID"], f"{self._base_url}/getSingleImage", query)

    def _read_rows(self, endpoint: str, **query: str) -> list[dict[str, str]]:
        url = f"{self._base_url}/{endpoint}"
        try:
            rows = json.loads(self._fetcher.read(url, query) or "[]")
        except ValueError:
            rows = None
        if not isinstance(rows, list):
            raise UqbenchError(f"{url} did not respond with a JSON list.")
        return rows


class _IdcSource:
    def __init__(self, fetcher: Fetcher, base_url: str | None) -> None:
        self._mirror = IdcMirror(fetcher, "lung_pet_ct_dx", base_url)

    def list_series(self, patient_id: str) -> dict[str, str]:
        return self._mirror.list_series(patient_id)

    def list_slices(self, series_uid: str) -> Iterator[_RemoteSlice]:
        def parse_header(file: BinaryIO, url: str) -> _RemoteSlice:
            return _RemoteSlice(str(read_dicom_header(file, ["SOPInstanceUID"]).SOPInstanceUID), url)

        return self._mirror.read_headers(series_uid, parse_header)


def download_dataset(options: DataOptions, root: Path) -> None:
    """Download the boxes to `root/annotations.zip` and the slices to `root/dicom`. Existing files are kept."""
    fetcher = Fetcher()
    source_class = _IdcSource if options.mirror == "idc" else _TciaSource
    source = source_class(fetcher, options.slices_url)
    fetcher.save_zip(options.xml_url, root / "annotations.zip")
    annotated_uids = collections.defaultdict(set)
    for uid, file in boxes.index_annotation_files(zip_members(root / "annotations.zip")).items():
        annotated_uids[f"Lung_Dx-{''.join(file.folders[-1:])}"].add(uid)

    def download_patient(patient_id: str) -> None:
        if options.pet:
            slices = _select_complete_series(source, patient_id, annotated_uids[patient_id])
        else:
            missing_uids = {uid for uid in annotated_uids[patient_id] if not _get_slice_path(root, uid).exists()}
            slices = _select_ct_slices(source, patient_id, missing_uids)
        try:
            for uid, url, query in slices:
                fetcher.save(url, _get_slice_path(root, uid), functools.partial(_verify_slice, uid), query)
        except UqbenchError as error:
            raise UqbenchError(f"{error} {_MIRROR_HINT}") from error

    for _ in parallel_map(download_patient, sorted(annotated_uids), "Downloading patients", threads=THREAD_COUNT):
        pass


def _select_ct_slices(source: _TciaSource | _IdcSource, patient_id: str, uids: set[str]) -> Iterator[_RemoteSlice]:
    """Yield the CT slices with those `uids`, and list no more slices once all are located."""
    if not uids:
        return
    remaining_uids = set(uids)
    for series_uid, modality in source.list_series(patient_id).items():
        if modality != "CT":
            continue
        for ct_slice in source.list_slices(series_uid):
            if ct_slice.uid in remaining_uids:
                yield ct_slice
                remaining_uids.remove(ct_slice.uid)
                if not remaining_uids:
                    return


def _select_complete_series(
    source: _TciaSource | _IdcSource, patient_id: str, uids: set[str]
) -> Iterator[_RemoteSlice]:
    """Yield all slices of each PET series, and of each CT series that has one of `uids`."""
    for series_uid, modality in source.list_series(patient_id).items():
        if modality in ("CT", "PT"):
            slices = list(source.list_slices(series_uid))
            if modality == "PT" or any(ct_slice.uid in uids for ct_slice in slices):
                yield from slices


def _get_slice_path(root: Path, uid: str) -> Path:
    return root / "dicom" / f"{re.sub(r'[^0-9.]', '_', uid)}.dcm"


def _verify_slice(uid: str, path: Path) -> None:
    """Raise unless the file at `path` has the SOP UID `uid`, and its pixels decode."""
    dataset = read_rescaled(File(path.name, path))[1]
    if uid != dataset.SOPInstanceUID:
        raise ValueError(f"its SOP UID is {dataset.SOPInstanceUID}; expected {uid}")
