"""Each paper's dataset: on generated files in its layout, and on the real samples."""

import collections
import gzip
import io
import json
import math
from pathlib import Path

import numpy as np
import pydicom
import pytest
from lidc_files import create_ct_dicom
from PIL import Image, ImageDraw
from support import (
    SHARED_DATA_DIRECTORY,
    load_prepared_dataset,
    make_texture,
    make_zip_bytes,
    read_csv,
    requires_real_data,
    save_image,
    serve_on_loopback,
)

import uqbench
from uqbench.config.core_options import SplitOptions
from uqbench.data import read_table
from uqbench.data.audit import duplicates
from uqbench.data.split import make_split
from uqbench_plugins.datasets import named_files

pytestmark = pytest.mark.slow


def encode_png(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()


def draw_ecg_sheet():
    """Return a 4x3 report in which each lead is a bar of grey level 10 times its column-major index."""
    image = Image.new("L", (2213, 1572), 255)
    canvas = ImageDraw.Draw(image)
    canvas.rectangle((900, 10, 1400, 50), 0)
    canvas.rectangle((70, 125, 2150, 135), 0)
    for x in (646, 1137, 1629):
        canvas.rectangle((x - 2, 420, x + 2, 1120), 0)
    for lead_index in range(12):
        x = 155 + 491 * (lead_index // 3)
        y = (460, 765, 1070)[lead_index % 3]
        canvas.rectangle((x + 30, y - 20, x + 460, y + 20), 10 * lead_index)
    return np.asarray(image)


LAYOUTS = {
    "chest-xray": (
        [
            "chest_xray/train/NORMAL/IM-0115-0001.jpeg",
            "chest_xray/test/PNEUMONIA/person1_virus_6.jpeg",
            "chest_xray/train/PNEUMONIA/person1_bacteria_2.jpeg",
            "chest_xray/train/PNEUMONIA/person1_bacteria_3.jpeg",
        ],
        {"normal": 1, "pneumonia": 3},
        3,
    ),
    "breakhis": (
        ["x/40X/SOB_B_A-14-22549AB-40-001.png", "x/SOB_B_A-14-22549CD-100-001.png", "y/SOB_M_DC-14-2523-40-010.png"],
        {"benign": 2, "malignant": 1},
        2,
    ),
    "idc": (
        ["8863/0/8863_idx5_x1_y2_class0.png", "8863/1/8863_idx5_x5_y2_class1.png"],
        {"other tissue": 1, "invasive carcinoma": 1},
        1,
    ),
    "lc25000": (
        ["s/lung_aca/lungaca1.jpeg", "s/lung_n/lungn1.jpeg", "c/colon_n/colonn1.jpeg"],
        {"lung_aca": 1, "lung_n": 1},
        2,
    ),
    "chest-ct": (
        ["Data/test/adenocarcinoma/1.png", "Data/valid/adenocarcinoma_left.lower.lobe_T2/1.png"],
        {"adenocarcinoma": 2, "large.cell.carcinoma": 0, "normal": 0, "squamous.cell.carcinoma": 0},
        2,
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_loads_each_layout_from_a_download_or_zip(name, tmp_path):
    paths, expected_classes, expected_group_count = LAYOUTS[name]
    archive = make_zip_bytes({path: encode_png(make_texture(index)) for index, path in enumerate(paths)})
    if name in ("breakhis", "chest-ct"):
        with pytest.raises(uqbench.UqbenchError, match=r"cannot be downloaded.*(kaggle|ufpr)"):
            uqbench.prepare(name, download=True)
        (tmp_path / "a.zip").write_bytes(archive)
        summary = uqbench.prepare(name, data_root="a.zip")
    else:
        with serve_on_loopback(lambda path, query: archive) as server:
            server.faults = ["garbage"]
            summary = uqbench.prepare(name, download=True, settings={"data.url": server.url})
    assert summary["classes"] == expected_classes
    assert summary["n_groups"] == expected_group_count


def test_ecg_leads_are_cropped_in_order_and_grouped():
    sheet = encode_png(draw_ecg_sheet())
    archive = make_zip_bytes({"Normal Person (9)/N (1).png": sheet, "abnormal heart beats/HB (1).png": sheet})
    with serve_on_loopback(lambda path, query: archive) as server:
        uqbench.prepare("ecg", download=True, settings={"data.url": server.url})
    data = load_prepared_dataset("ecg")
    centre_pixels = {case.meta["lead"]: image[0, 35, 35] for case, image in zip(data.cases, data.images, strict=True)}
    assert [centre_pixels[lead] for lead in ("I", "III", "aVR", "V1", "V6")] == [0, 20, 30, 60, 110]
    assert data.summarise()["n_groups"] == 2
    assert data.images[:, :, :20].min() == 255


def test_single_lead_files_are_grouped_by_sheet():
    names = ["MI/MI (1)_1.png", "MI/MI (1)_lead_2.png", "MI/MI (2)_aVR.png", "Normal/N (1)_V1.png"]
    for index, name in enumerate(names):
        save_image(f"leads/{name}", make_texture(index))
    assert load_prepared_dataset("ecg", "leads", {"data.cropped": True}).summarise()["n_groups"] == 3
    with pytest.raises(uqbench.UqbenchError, match=r"data\.cropped=true"):
        load_prepared_dataset("ecg", "leads")


def test_lung_pet_ct_dx_downloads_only_annotated_slices():
    slices = {}
    for z in (0, 5):
        dataset = pydicom.dcmread(io.BytesIO(create_ct_dicom(1, z)))
        dataset.PatientID = "Lung_Dx-G0001"
        buffer = io.BytesIO()
        dataset.save_as(buffer)
        slices[str(dataset.SOPInstanceUID)] = buffer.getvalue()
    annotated_uid = min(slices)
    box = "<a><object><bndbox><xmin>40</xmin><ymin>50</ymin><xmax>60</xmax><ymax>70</ymax></bndbox></object></a>"
    responses = {
        "/boxes.zip": make_zip_bytes({f"Annotation/G0001/{annotated_uid}.xml": box, "Annotation/G0001/1.9.9.xml": box}),
        "/getSeries": json.dumps([{"SeriesInstanceUID": "1.2.3.1", "Modality": "CT"}]).encode(),
        "/getSOPInstanceUIDs": json.dumps([{"SOPInstanceUID": uid} for uid in slices]).encode(),
    }
    with serve_on_loopback(lambda path, query: responses.get(path) or slices[query["SOPInstanceUID"]]) as server:
        settings = {
            "data.xml_url": f"{server.url}/boxes.zip",
            "data.slices_url": server.url,
            "data.size": 40,
            "data.field_mm": 28,
        }
        summary = uqbench.prepare("lung-pet-ct-dx", download=True, settings=settings)
    assert summary["classes"]["squamous"] == 1
    assert sum(path == "/getSingleImage" for path, _, _ in server.requests) == 1
    hounsfield = pydicom.dcmread(io.BytesIO(slices[annotated_uid])).pixel_array[40:80, 30:70] - 1024
    expected = 255 * (hounsfield + 1000.0) / 1400
    assert np.abs(load_prepared_dataset("lung-pet-ct-dx", None, settings).images[0, 0] - expected).max() <= 0.5


def audit_real_data(name, relative_root):
    """Return the audit report of a real dataset, and its messages joined into one string."""
    report = uqbench.audit(name, data_root=SHARED_DATA_DIRECTORY / relative_root)
    return report, " ".join(issue["message"] for issue in report["findings"])


@requires_real_data
def test_real_chest_ct():
    report, messages = audit_real_data("chest-ct", "chest-ct-hany")
    assert list(report["classes"].values()) == [338, 187, 215, 260]
    assert "46 of 54 test cases of normal are exact duplicates of training images" in messages
    (pair,) = next(issue["examples"] for issue in report["findings"] if issue["kind"] == "two labels")
    assert [name.rpartition("/")[2] for name in pair] == ["l4.png", "sq2.png"]


@requires_real_data
def test_real_chest_xray():
    report, messages = audit_real_data("chest-xray", "kermany-cxr")
    assert report["classes"] == {"normal": 1583, "pneumonia": 4273}
    assert report["n_groups"] == 4097
    assert "two subsets" not in messages


@requires_real_data
def test_real_chest_xray_with_three_classes():
    summary = load_prepared_dataset(
        "chest-xray", SHARED_DATA_DIRECTORY / "kermany-cxr", {"data.classes": 3}
    ).summarise()
    assert list(summary["classes"].values()) == [1583, 2780, 1493]


@requires_real_data
def test_real_idc():
    report, messages = audit_real_data("idc", "idc-patches")
    assert list(report["classes"].values()) == [229, 132]
    assert report["n_groups"] == 12
    assert "nested copies of others: 39" in messages


@requires_real_data
def test_real_lung_pet_ct_dx():
    report, messages = audit_real_data("lung-pet-ct-dx", "lung-pet-ct-dx")
    assert report["n_cases"] == 4
    assert report["n_groups"] == 2
    assert "too few" in messages


@requires_real_data
def test_real_breakhis_names():
    with gzip.open(SHARED_DATA_DIRECTORY / "breakhis/all-paths.txt.gz", "rt") as file:
        matches = [named_files._BREAKHIS_PATTERN.match(line.rpartition("/")[2]) for line in file]
    assert sum(match[1] == "B" for match in matches) == 2480
    assert len({match[3] for match in matches}) == 70
    subtype_counts = collections.Counter(match[2] for match in matches)
    assert [subtype_counts[code] for code in named_files.SUBTYPES] == [444, 1014, 453, 569, 3451, 626, 792, 560]
    assert load_prepared_dataset("breakhis", SHARED_DATA_DIRECTORY / "breakhis").summarise()["classes"] == {
        "benign": 2,
        "malignant": 2,
    }


@requires_real_data
def test_real_ecg_layouts_and_their_shortcut():
    archive_path = "ecg-khan/ecg-images-v1-320px.zip"
    report, messages = audit_real_data("ecg", archive_path)
    assert [count // 12 for count in report["classes"].values()] == [250, 546, 203, 74, 859]
    assert "Shortcut: layout alone predicts class covid-19" in messages
    assert report["n_units"] > 1900
    layout_names = {"6x2-no-grid": "6x2", "6x2-printed-findings": "6x2 with findings", "4x3": "4x3"}
    reference_rows = read_csv(SHARED_DATA_DIRECTORY / "ecg-khan/originals.csv")
    expected = {row["path"]: layout_names.get(row["layout"], "scan") for row in reference_rows}
    for root, expected_mismatches in ((archive_path, ["rhythm strips"]), ("ecg-khan/full-size", [])):
        layouts = {
            case.id.partition("#")[0]: case.meta["layout"]
            for case in load_prepared_dataset("ecg", SHARED_DATA_DIRECTORY / root).cases
        }
        assert [layout for path, layout in layouts.items() if layout != expected[path]] == expected_mismatches


@requires_real_data
def test_real_lc25000_with_and_without_its_table():
    reference = load_prepared_dataset("lc25000", SHARED_DATA_DIRECTORY / "lc25000")
    assert list(reference.summarise()["classes"].values()) == [972, 995, 992]
    assert reference.summarise()["n_groups"] == 740
    data = load_prepared_dataset("lc25000", SHARED_DATA_DIRECTORY / "lc25000/lc25000-lung-80px.zip")
    inferred_groups = duplicates.assign_unit_ids(data, duplicates.find_duplicates(data)).tolist()

    def count_pairs(groups):
        return sum(math.comb(size, 2) for size in collections.Counter(groups).values())

    true_positive_count = count_pairs(zip(inferred_groups, reference.groups, strict=True))
    false_positive_count = count_pairs(inferred_groups) - true_positive_count
    assert true_positive_count >= 0.9 * count_pairs(reference.groups)
    assert false_positive_count < 0.01 * true_positive_count


@requires_real_data
def test_real_rotated_tiles_stay_together():
    """It follows the previous test so that one process runs both, and they share the memoised similarity search."""
    tiles = load_prepared_dataset("folder", SHARED_DATA_DIRECTORY / "lc25000" / "lc25000-lung-80px.zip")
    content = gzip.decompress((SHARED_DATA_DIRECTORY / "lc25000" / "groups.csv.gz").read_bytes())
    rows = read_table(Path("groups.csv"), ["file"], content)
    source_by_file = {row.text("file"): row.text("group") for row in rows}
    sources = np.array([source_by_file[name.rpartition("/")[2]] for name in tiles.columns["id"]])
    folds = make_split(tiles, SplitOptions(copies="search")).folds
    leak_masks = [np.isin(sources[fold.test], sources[fold.train]) for fold in folds]
    assert np.concatenate(leak_masks).mean() < 0.1


def test_lc25000_counts_misnamed_images():
    for seed, name in enumerate(["lungaca1", "lungn1", "colonn1", "scan"]):
        save_image(f"tiles/{name}.jpeg", make_texture(seed))
    data = load_prepared_dataset("lc25000", "tiles")
    assert len(data.cases) == 2
    assert "Images skipped because they are not named like lungaca1.jpeg: 1." in data.traits.notes
