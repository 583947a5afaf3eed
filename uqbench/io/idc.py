"""The public buckets of the Imaging Data Commons (IDC), which mirror TCIA's collections."""

import io
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

from uqbench.io.http import Fetcher
from uqbench.util.errors import UqbenchError

_HEADER_SIZES = (4 << 10, 64 << 10, 4 << 20)
"""The numbers of leading bytes that are requested in turn, until a header is complete."""


class Series(NamedTuple):
    uid: str
    patient_id: str
    modality: str
    location: str
    """Of the form `s3://BUCKET/PREFIX/*`."""


def read_index(collection: str) -> list[Series]:
    """Return the series of `collection` from the index that idc-index installs."""
    try:
        import idc_index_data
    except ImportError:
        raise UqbenchError("data.mirror=idc needs the package idc-index: pip install idc-index") from None
    import pandas as pd

    index = pd.read_parquet(
        idc_index_data.IDC_INDEX_PARQUET_FILEPATH,
        columns=["SeriesInstanceUID", "PatientID", "Modality", "series_aws_url"],
        filters=[("collection_id", "==", collection)],
    )
    return [Series(*row) for row in index.itertuples(index=False)]


class IdcMirror:
    """Lists the DICOM files of one collection of the Imaging Data Commons.

    fetcher: the HTTP client.
    collection: IDC's id of the collection.
    base_url: a URL that replaces that of the collection's bucket.
    """

    def __init__(self, fetcher: Fetcher, collection: str, base_url: str | None = None) -> None:
        self._fetcher = fetcher
        self._base_url = base_url
        self._series = {series.uid: series for series in read_index(collection)}

    def list_series(self, patient_id: str) -> dict[str, str]:
        """Return the modality of each series of `patient_id`, by the series' UID."""
        return {uid: series.modality for uid, series in self._series.items() if series.patient_id == patient_id}

    def read_headers[T](self, series_uid: str, parse: Callable[[BinaryIO, str], T]) -> Iterator[T]:
        """Yield `parse(file, url)` for each file of the series `series_uid`, downloading only what `parse` reads.

        A file's name does not identify its slice. A file on which `parse` raises is left out.
        """
        for url in self._list_urls(series_uid):
            for size in _HEADER_SIZES:
                content = self._fetcher.read(url, first=size)
                file = io.BytesIO(content)
                try:
                    header = parse(file, url)
                except Exception:  # pydicom raises many types on a truncated header.
                    continue
                if file.tell() < len(content):  # Otherwise the last value may be truncated.
                    yield header
                    break

    def _list_urls(self, series_uid: str) -> Iterator[str]:
        from lxml import etree

        if series_uid not in self._series:
            raise UqbenchError(f"IDC's index does not list the series {series_uid}. Upgrade idc-index.")
        bucket, prefix = self._series[series_uid].location.split("/")[2:4]
        base_url = (self._base_url or f"https://{bucket}.s3.amazonaws.com").rstrip("/")
        query = {"list-type": "2", "prefix": f"{prefix}/"}
        while True:
            content = self._fetcher.read(f"{base_url}/", query)
            try:
                page = etree.fromstring(content, etree.XMLParser(resolve_entities=False))
            except etree.XMLSyntaxError as error:
                raise UqbenchError(f"{base_url} did not respond with a list of files: {error}") from None
            yield from (f"{base_url}/{key.text}" for key in page.iter("{*}Key") if key.text.endswith(".dcm"))
            if not (token := page.findtext("{*}NextContinuationToken")):
                return
            query["continuation-token"] = token
