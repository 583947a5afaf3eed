import io
import json

import pydicom
import pytest
from lidc_files import create_ct_dicom
from support import make_zip_bytes, serve_on_loopback

from uqbench import UqbenchError
from uqbench.data import Fetcher, IdcMirror
from uqbench.io import idc
from uqbench_plugins.petct import DataOptions, download

PATIENT_ID = "Lung_Dx-G0001"
MODALITIES = {"1.1": "CT", "1.2": "CT", "1.3": "PT", "1.4": "SR"}
ANNOTATED_UIDS = ["1.2.0", "1.2.2"]


def create_slice(uid):
    dataset = pydicom.dcmread(io.BytesIO(create_ct_dicom(1, 0)))
    dataset.SOPInstanceUID = uid
    file = io.BytesIO()
    dataset.save_as(file)
    return file.getvalue()


def build_response(path, query):
    """Serve the boxes, TCIA's API and IDC's bucket. Each series has three slices."""
    if path == "/boxes.zip":
        return make_zip_bytes({f"Annotation/G0001/{uid}.xml": "<annotation/>" for uid in ANNOTATED_UIDS})
    if path == "/getSeries":
        return json.dumps([{"SeriesInstanceUID": uid, "Modality": name} for uid, name in MODALITIES.items()]).encode()
    if path == "/getSOPInstanceUIDs":
        return json.dumps([{"SOPInstanceUID": f"{query['SeriesInstanceUID']}.{index}"} for index in range(3)]).encode()
    if path == "/getSingleImage":
        return create_slice(query["SOPInstanceUID"])
    if path == "/":
        keys = "".join(f"<Contents><Key>{query['prefix']}{name}.dcm</Key></Contents>" for name in "abc")
        return f"<ListBucketResult>{keys}</ListBucketResult>".encode()
    _, series_uid, name = path.split("/")
    return create_slice(f"{series_uid}.{'cab'.index(name[0])}")


@pytest.fixture
def _idc_index(monkeypatch):
    index = [idc.Series(uid, PATIENT_ID, modality, f"s3://bucket/{uid}/*") for uid, modality in MODALITIES.items()]
    index.append(idc.Series("2.1", "Lung_Dx-A0002", "PT", "s3://bucket/2.1/*"))
    monkeypatch.setattr(idc, "read_index", {"lung_pet_ct_dx": index}.get)


def download_from(server, root, **options):
    download.download_dataset(DataOptions(xml_url=f"{server.url}/boxes.zip", slices_url=server.url, **options), root)


@pytest.mark.usefixtures("_idc_index")
@pytest.mark.parametrize("mirror", ["tcia", "idc"])
@pytest.mark.parametrize(
    ("pet", "expected_uids"), [(False, ANNOTATED_UIDS), (True, ["1.2.0", "1.2.1", "1.2.2", "1.3.0", "1.3.1", "1.3.2"])]
)
def test_both_mirrors_download_the_same_files(tmp_path, mirror, pet, expected_uids):
    with serve_on_loopback(build_response) as server:
        server.faults = [None, "busy", None, "cut"]
        download_from(server, tmp_path, mirror=mirror, pet=pet)
    actual = {path.stem: path.read_bytes() for path in (tmp_path / "dicom").iterdir()}
    assert actual == {uid: create_slice(uid) for uid in expected_uids}
    assert any(path.startswith("/get") for path, _, _ in server.requests) == (mirror == "tcia")


@pytest.mark.usefixtures("_idc_index")
def test_failed_download_resumes_from_the_other_mirror(tmp_path):
    def build_failing_response(path, query):
        return 410 if query.get("SOPInstanceUID") == "1.2.2" else build_response(path, query)

    with serve_on_loopback(build_failing_response) as server:
        with pytest.raises(UqbenchError, match=r"410.*data\.mirror=idc"):
            download_from(server, tmp_path)
        server.requests.clear()
        download_from(server, tmp_path, mirror="idc")
        assert [path for path, _, byte_range in server.requests if path.endswith(".dcm") and not byte_range] == [
            "/1.2/b.dcm"
        ]
        server.requests.clear()
        download_from(server, tmp_path, mirror="idc")
    assert not server.requests


def test_idc_index_lists_every_patient():
    pytest.importorskip("idc_index_data")
    assert len({series.patient_id for series in idc.read_index("lung_pet_ct_dx") if series.modality == "CT"}) == 355
    assert "CT" in IdcMirror(Fetcher(), "lung_pet_ct_dx").list_series(PATIENT_ID).values()
