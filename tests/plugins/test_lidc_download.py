import sys

import pytest
from lidc_files import (
    READINGS,
    SLICE_Z_POSITIONS,
    create_annotation_xml,
    create_ct_dicom,
    make_series_uid,
    make_sop_uid,
    write_lidc_tree,
)
from support import SHARED_DATA_DIRECTORY, make_zip_bytes, read_csv, requires_real_data, serve_on_loopback

import uqbench
from uqbench.data import roots
from uqbench.io import idc
from uqbench_plugins.baresnet.lidc import download

PATIENTS = (1, 2, 3)


def build_response(path, query):
    """Serve TCIA's site and API, and IDC's bucket. Patient 3's XML has wrong UIDs, and patient 2's headers are long."""
    if path == "/xml.zip":
        wrong_uid_xml = create_annotation_xml(
            3, READINGS, lambda patient, z: "9.9" if z < -10 else make_sop_uid(patient, -15.0)
        )
        return make_zip_bytes(
            {
                "tcia/1.xml": create_annotation_xml(1, READINGS),
                "../../2.xml": create_annotation_xml(2, READINGS),
                "3.xml": wrong_uid_xml,
            }
        )
    series_name = (query.get("SeriesInstanceUID") or query.get("prefix") or path).strip("/").split("/")[0]
    patient = int(series_name[-1])
    padding = 6000 if patient == 2 else 0
    files = {z: create_ct_dicom(patient, z, -1024 * (patient % 2), padding=padding) for z in SLICE_Z_POSITIONS}
    if path == "/getSingleImage":
        return next((body for z, body in files.items() if make_sop_uid(patient, z) == query["SOPInstanceUID"]), 500)
    if path == "/getImage":
        return make_zip_bytes({f"{z}.dcm": body for z, body in files.items()} | {"LICENSE": b"text"})
    if path == "/":
        return build_bucket_listing(patient, int(query.get("continuation-token", 0)))
    return files[SLICE_Z_POSITIONS[int(path[-5])]]


def build_bucket_listing(patient, start):
    """Return the page of an S3 listing of five slices that begins at the index `start`. A page has three."""
    indices = range(start, min(5, start + 3))
    keys = "".join(f"<Contents><Key>uuid{patient}/{index}.dcm</Key></Contents>" for index in indices)
    token = "" if start else "<NextContinuationToken>3</NextContinuationToken>"
    namespace = "http://s3.amazonaws.com/doc/2006-03-01/"
    return f'<ListBucketResult xmlns="{namespace}">{keys}{token}</ListBucketResult>'.encode()


def make_settings(server, mirror="tcia"):
    return {"data.mirror": mirror, "data.xml_url": f"{server.url}/xml.zip", "data.slices_url": server.url}


@pytest.mark.parametrize("mirror", ["tcia", "idc"])
def test_download_matches_the_complete_collection(tmp_path, monkeypatch, mirror):
    index = [
        idc.Series(make_series_uid(patient), str(patient), "CT", f"s3://bucket/uuid{patient}/*") for patient in PATIENTS
    ]
    monkeypatch.setattr(idc, "read_index", {"lidc_idri": index}.get)
    with serve_on_loopback(build_response) as server:
        server.faults = ["busy", "garbage", None, "cut", "busy"]
        actual = uqbench.prepare("lidc", data_root="a/b/root", settings=make_settings(server, mirror), download=True)
    assert len(list(tmp_path.glob("a/b/root/dicom/*/*"))) == 9
    assert all(path.parent.name == "xml" for path in tmp_path.rglob("*.xml"))
    assert sum(path == "/getImage" for path, _, _ in server.requests) == (mirror == "tcia")
    expected = uqbench.prepare("lidc", data_root=write_lidc_tree(tmp_path / "all", PATIENTS))
    assert actual["fingerprint"] == expected["fingerprint"]


def test_failed_download_is_rejected_until_resumed(cli, monkeypatch):
    def build_failing_response(path, query):
        return 503 if query.get("SeriesInstanceUID") == make_series_uid(1) else build_response(path, query)

    monkeypatch.setattr(download, "THREAD_COUNT", 1)
    with serve_on_loopback(build_failing_response) as server:
        with pytest.raises(uqbench.UqbenchError, match="again to resume"):
            uqbench.prepare("lidc", settings=make_settings(server), download=True)
        assert "is unfinished. --download resumes it" in cli.error("data", "prepare", "lidc")
        server.get_response = build_response
        server.requests = []
        assert uqbench.prepare("lidc", settings=make_settings(server), download=True)["n_cases"] == 6
    assert {query["SeriesInstanceUID"] for _, query, _ in server.requests} == {make_series_uid(1)}


@pytest.mark.parametrize("is_confirmed", [True, False])
def test_download_prompts_in_a_terminal(monkeypatch, is_confirmed):
    prompts = []
    monkeypatch.setattr(roots, "_is_interactive", lambda: True)
    monkeypatch.setattr("rich.prompt.Confirm.ask", lambda prompt, **_: prompts.append(str(prompt)) or is_confirmed)
    with serve_on_loopback(build_response) as server:
        if is_confirmed:
            assert uqbench.prepare("lidc", settings=make_settings(server))["n_cases"] == 6
        else:
            with pytest.raises(uqbench.UqbenchError, match="phantom"):
                uqbench.prepare("lidc", settings=make_settings(server))
    assert bool(server.requests) == is_confirmed
    assert "about 1.4 GB, licence CC BY 3.0" in prompts[0]


def test_missing_idc_index_error_names_the_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "idc_index_data", None)
    with pytest.raises(uqbench.UqbenchError, match="pip install idc-index"):
        idc.read_index("lidc_idri")


@requires_real_data
def test_idc_index_lists_every_series():
    pytest.importorskip("idc_index_data")
    expected = {
        row["series_uid"]: row["idc_series_uuid"]
        for row in read_csv(SHARED_DATA_DIRECTORY / "lidc/reference/series.csv")
    }
    locations = {series.uid: series.location for series in idc.read_index("lidc_idri")}
    assert {uid: locations[uid].split("/")[3] for uid in expected} == expected


def test_rejects_oversized_annotation_zip_without_retry(tmp_path, monkeypatch):
    assert download.MAX_XML_BYTES == 1 << 30
    monkeypatch.setattr(download, "MAX_XML_BYTES", 100)
    with (
        serve_on_loopback(build_response) as server,
        pytest.raises(uqbench.UqbenchError, match="unpacks to more than the limit"),
    ):
        uqbench.prepare("lidc", data_root="root", settings=make_settings(server), download=True)
    assert len(server.requests) == 1
    assert not list(tmp_path.rglob("*.xml"))
