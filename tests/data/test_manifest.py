"""One dataset in many equivalent forms gives one result, and the manifest accounts for every file."""

import itertools
import json
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
import tifffile
from support import load_prepared_dataset, make_dicom_bytes, make_texture, read_csv, save_image

import uqbench
from uqbench.data.findings import find_list_separator
from uqbench.data.identifiers import Repetition, classify_repetition, normalize_ids
from uqbench.data.label_maps import has_few_values, is_label_map
from uqbench.data.labels import find_continuous_label, is_typo

SMALL_SIZE_SETTINGS = {"data.size": 16}
CLASSES = ("benign", "malignant")


def make_mask(seed, shape=(32, 32), value=255):
    mask = np.zeros(shape, np.uint8)
    start = 2 + seed % 3
    mask[(slice(start, start + 10),) * len(shape)] = value
    return mask


def make_volume(seed):
    return np.random.default_rng(seed).integers(1, 500, (16, 16, 16), dtype=np.int16)


def save_volume(path, values, axis_order=(0, 1, 2)):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(sitk.PermuteAxes(sitk.GetImageFromArray(values), list(axis_order)), path)


def save_table(path, columns, **arguments):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(columns).to_csv(path, index=False, **arguments)
    return Path(path)


def save_images(directory, count):
    names = [f"{index}.png" for index in range(count)]
    for index, name in enumerate(names):
        save_image(Path(directory, name), make_texture(index, 16))
    return names


def describe_cases(data):
    """Return each case's label and the cases of its group, by its pixels."""
    keys = [image.tobytes() for image in data.images]
    labels = data.traits.target.decode_labels(data.labels)
    return {
        key: (
            label.casefold(),
            {other for other, other_group in zip(keys, data.groups, strict=True) if other_group == group},
        )
        for key, label, group in zip(keys, labels, data.groups, strict=True)
    }


def check_manifest(data, root, settings):
    """Assert that the manifest lists each image file once, and gives the same data when it is read back."""
    paths = [row["path"] for row in read_csv(data.manifest["path"])]
    image_paths = {str(path.resolve()) for path in Path(root).rglob("*.*") if path.suffix not in (".csv", ".json")}
    assert len(paths) == len(set(paths))
    assert image_paths <= set(paths)
    reloaded = load_prepared_dataset("table", shutil.copy(data.manifest["path"], f"{root}-manifest.csv"), settings)
    assert (reloaded.fingerprint, reloaded.input_digest) == (data.fingerprint, data.input_digest)


def write_random_image_layout(root, rng):
    """Write 24 images of 12 patients in a random layout, and return the dataset's name and root."""

    def choose(*choices):
        return choices[rng.integers(len(choices))]

    dataset_name = choose("folder", "table", "table")
    suffix = choose(".png", ".tif", ".bmp", ".PNG")
    mask_pattern = choose(None, "{}_mask", "{}_tumor", "{}-outline_1", "../drawn/{}")
    rows = []
    for index in range(24):
        patient = index // 2 + 1
        label = CLASSES[index // 2 % 2]
        directory = f"{label}/patient{patient}/scans" if dataset_name == "folder" else "scans"
        stem = f"{1000 + 37 * index}"
        save_image(Path(root, directory, stem + suffix), make_texture(index, 32))
        if mask_pattern:
            save_image(Path(root, directory, mask_pattern.format(stem) + ".png").resolve(), make_mask(index))
        Path(root, directory, f"{stem}.json").write_text("{}")
        spelled_label = choose(label, label.upper(), f"{label}.", f" {label} ")
        rows.append((f"{directory}/{stem}{suffix}", stem, spelled_label, choose(f"R{patient:03}", f"r{patient}")))
    if dataset_name == "folder":
        return dataset_name, root
    paths, stems, labels, patients = zip(*rows, strict=True)
    path_column = choose({"path": paths}, {"File Name": [Path(path).name for path in paths]}, {"image_id": stems})
    is_one_hot = [label.strip(" .").lower() == "benign" for label in labels]
    label_columns = choose(
        {"Diagnosis": labels},
        {"label": [str([label.strip()]) for label in labels]},
        {"benign": is_one_hot, "malignant": np.logical_not(is_one_hot)},
    )
    patient_name = choose("PatientID", "subject", "Record #", "Pseudonym")
    if patient_name in ("Record #", "Pseudonym"):
        patients = [f"R{index // 2 + 1:03}" for index in range(24)]
    columns = path_column | label_columns | {patient_name: patients, "age": rng.integers(20, 90, 24)}
    frame = pd.DataFrame(columns).sample(frac=1, random_state=rng).sample(frac=1, axis=1, random_state=rng)
    return dataset_name, save_table(Path(root, "cases.csv"), frame, sep=choose(",", ";", "\t"))


def test_equivalent_image_layouts_load_identically():
    expected = None
    for seed in range(24):
        dataset_name, root = write_random_image_layout(f"form{seed}", np.random.default_rng(seed))
        data = load_prepared_dataset(dataset_name, root, SMALL_SIZE_SETTINGS)
        expected = expected or describe_cases(data)
        assert (len(set(data.groups)), describe_cases(data) == expected) == (12, True), seed
        if seed < 6 and dataset_name == "folder":
            check_manifest(data, root, SMALL_SIZE_SETTINGS)


VOLUME_LAYOUTS = {
    "suffixes": ("{label}/B_{case:03}/B_{case:03}_{channel}", "{label}/B_{case:03}/B_{case:03}_seg"),
    "prefixes": ("{label}/{channel}_B_{case:03}", "{label}/lesion_B_{case:03}"),
    "bare names": ("{label}/B_{case:03}/{channel}", "{label}/B_{case:03}/final_v{case}"),
    "directories": ("{label}/{channel}/B_{case:03}", "{label}/drawn/B_{case:03}"),
    "nnU-Net": ("imagesTr/B_{case:03}_{number:04}", "labelsTr/B_{case:03}"),
}


@pytest.mark.parametrize("layout", VOLUME_LAYOUTS)
def test_equivalent_volume_layouts_load_identically(layout):
    rng = np.random.default_rng(len(layout))
    suffix = rng.choice([".nii", ".nii.gz", ".nrrd", ".mha"])
    image_pattern, mask_pattern = VOLUME_LAYOUTS[layout]
    ids = [f"B_{case:03}" for case in range(6)]
    labels = [CLASSES[case % 2] for case in range(6)]
    columns = {"t1": [], "t2": []}
    for case, label in enumerate(labels):
        for number, channel in enumerate(columns):
            values = make_volume(2 * case + number)
            name = image_pattern.format(label=label, case=case, channel=channel, number=number)
            save_volume(f"data/{name}{suffix}", values, rng.permutation(3).tolist())
            save_volume(f"plain/{case}{channel}.nii", values)
            columns[channel].append(f"{case}{channel}.nii")
        save_volume(f"data/{mask_pattern.format(label=label, case=case)}{suffix}", make_mask(case, (16,) * 3, 1))
    expected = load_prepared_dataset(
        "table", save_table("plain/cases.csv", columns | {"label": labels}), SMALL_SIZE_SETTINGS
    )
    settings = SMALL_SIZE_SETTINGS | {"data.patient_column": "none"}
    if layout != "nnU-Net":
        data = load_prepared_dataset("folder", "data", settings)
        assert describe_cases(data) == describe_cases(expected)
        assert data.manifest["files"] == {"channel": 12, "mask": 6}
        check_manifest(data, "data", SMALL_SIZE_SETTINGS)
    data = load_prepared_dataset("table", save_table("data/cases.csv", {"id": ids, "label": labels}), settings)
    assert describe_cases(data) == describe_cases(expected)


@pytest.mark.parametrize(
    "format_list",
    [
        "|".join,
        ", ".join,
        ";".join,
        " ".join,
        " + ".join,
        " and ".join,
        str,
        json.dumps,
        lambda names: f"{{{','.join(names)}}}",
    ],
)
def test_list_syntaxes_give_same_findings(format_list):
    lists = [["Edema"], ["Mass"], ["Nodule"], ["Edema", "Mass"], ["Nodule", "Mass"], ["Mass", "Edema", "Nodule"], []]
    paths = save_images("data", len(lists))
    data = load_prepared_dataset(
        "table",
        save_table("data/cases.csv", {"path": paths, "label": list(map(format_list, lists))}),
        SMALL_SIZE_SETTINGS,
    )
    assert data.labels.tolist() == [[name in names for name in ("Edema", "Mass", "Nodule")] for names in lists]


@pytest.mark.parametrize(
    "names",
    [
        ["Carcinoma, ductal", "Carcinoma, lobular", "Normal"],
        ["benign", "benign without callback", "malignant"],
        ["very mild", "mild", "N/A"],
        ["ER+/PR+", "ER+/PR-", "ER-/PR-"],
    ],
)
def test_class_name_with_separator_is_not_a_list(names):
    assert find_list_separator(names) is None


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["benign"] * 10 + ["malignant"] * 9 + ["malignnat"], "'malignnat' for 1 of its cases, which nearly equals"),
        (["benign", "malignant"] * 9 + ["benign/malignant"] * 2, "'benign/malignant' may be one class or a list"),
        ([1, 2, 3, 1.6667] * 5, "1.6667, which are a continuous quantity"),
    ],
)
def test_suspicious_label_requires_declaration(labels, message):
    table = save_table("data/cases.csv", {"path": save_images("data", 20), "label": labels})
    with pytest.raises(uqbench.UqbenchError, match=message):
        load_prepared_dataset("table", table, SMALL_SIZE_SETTINGS)
    assert len(
        load_prepared_dataset("table", table, SMALL_SIZE_SETTINGS | {"data.classes": str(labels[-1])}).traits.classes
    ) == len(set(labels))


@pytest.mark.parametrize(
    "pair",
    [
        "normal/abnormal",
        "typical/atypical",
        "class1/class2",
        "grade II/grade III",
        "stageII/stageIII",
        "type a/type b",
        "CNV/CMV",
    ],
)
def test_distinct_classes_are_not_typos(pair):
    assert not is_typo(*pair.split("/"))


@pytest.mark.parametrize("labels", [["0", "0.5", "1", "2"], list(map(str, range(40))), ["6", "7", "8", "9", "10"]])
def test_grades_and_indices_are_not_measurements(labels):
    assert find_continuous_label(labels) is None


def test_repetition_check_error_rate_and_power():
    """Check the false positive rate on random columns of common types, and the power on patient ids."""
    rng = np.random.default_rng(0)
    false_count = 0
    for _ in range(100):
        count = rng.integers(30, 400)
        labels = rng.random(count) < rng.uniform(0.05, 0.5)
        columns = [rng.integers(20, 90, count), rng.integers(1e4, 1e5, count), rng.normal(25, 4, count).round(1)]
        repetitions = [classify_repetition(list(map(str, column)), labels.tolist()) for column in columns]
        false_count += repetitions != [Repetition.NONE] * 3
        patients = np.arange(count) // 3
        patient_labels = (patients % 2).tolist()
        assert classify_repetition([f"X{100 + patient}" for patient in patients], patient_labels) is Repetition.CERTAIN
        assert classify_repetition(list(map(str, patients)), patient_labels) is Repetition.POSSIBLE
    assert false_count <= 1


def test_images_with_few_values_are_not_label_maps():
    rng = np.random.default_rng(0)
    line_drawing = np.full((64, 64), 255, np.uint8)
    line_drawing[::8] = 0
    blank = np.zeros((64, 64), np.uint8)
    dark_noise = rng.integers(0, 3, (64, 64), dtype=np.uint8)
    assert not any(map(is_label_map, [blank, dark_noise, make_texture(0), make_texture(1) * make_mask(0, (64, 64), 1)]))
    assert not is_label_map(np.where(np.eye(64, dtype=bool), 0, 255).astype(np.uint8))
    assert is_label_map(make_mask(0, (512, 512), 1))


def test_detects_mask_by_values_alone():
    for index in range(20):
        save_image(f"data/{CLASSES[index % 2]}/{index}.png", make_mask(0) if index == 18 else make_texture(index, 32))
    data = load_prepared_dataset("folder", "data", SMALL_SIZE_SETTINGS)
    assert (len(data.images), data.manifest["files"]) == (19, {"image": 19, "mask": 1})
    assert len(load_prepared_dataset("folder", "data", SMALL_SIZE_SETTINGS | {"data.masks": "none"}).images) == 20
    table = save_table("data/cases.csv", {"image": list(range(20)), "label": CLASSES * 10})
    with pytest.raises(uqbench.UqbenchError, match=r"18\.png as an image, and it has the values of a mask"):
        load_prepared_dataset("table", table, SMALL_SIZE_SETTINGS)


def test_keeps_shapes_and_class_named_mask():
    for index in range(12):
        save_image(f"shapes/{CLASSES[index % 2]}/{index // 2}.png", np.roll(make_mask(0), index))
        save_image(f"faces/{('mask', 'bare')[index % 2]}/{index // 2}.png", make_texture(index, 32))
    assert [len(load_prepared_dataset("folder", root, SMALL_SIZE_SETTINGS).images) for root in ("shapes", "faces")] == [
        12,
        12,
    ]


def test_scan_numbers_and_class_names_are_not_channels():
    for index in range(8):
        save_volume(f"numbered/{CLASSES[index % 2]}/pancreas_{index // 2:04}.nii", make_volume(index))
        save_volume(f"stages/T{1 + index % 2}/scan{index // 2}.nii", make_volume(index))
    for root in ("numbered", "stages"):
        assert load_prepared_dataset(
            "folder", root, SMALL_SIZE_SETTINGS | {"data.patient_column": "none"}
        ).images.shape[:2] == (8, 1)


def test_directory_of_one_row_is_one_patient():
    for index in range(12):
        save_image(f"data/scans/{index // 3:03}/{index % 3}.png", make_texture(index, 16))
    data = load_prepared_dataset(
        "table", save_table("data/cases.csv", {"id": range(4), "label": CLASSES * 2}), SMALL_SIZE_SETTINGS
    )
    assert (data.groups, data.labels.tolist()) == (list("000111222333"), [0, 0, 0, 1, 1, 1] * 2)


def test_edited_manifest_is_used_unchanged(cli):
    for index in range(8):
        save_image(f"data/{CLASSES[index % 2]}/{index}.png", make_texture(index, 16))
    Path("data/benign/report.dcm").write_bytes(make_dicom_bytes(make_texture(0, 16).astype(np.uint16)))
    Path("data/notes.txt").write_text("text")
    archive = shutil.make_archive("data", "zip", "data")
    summary = cli.json("data", "prepare", "folder", "--data-root", archive, "--manifest", "manifest.csv")["manifest"]
    assert (summary["files"], summary["excluded"]) == ({"ignored": 1, "image": 9}, {"not an image": 1})
    frame = pd.read_csv("manifest.csv", dtype=str)
    frame.loc[frame.path.str.endswith("report.dcm"), "role"] = "ignored"
    frame.loc[frame.case == "benign/0.png", "label"] = "malignant"
    frame.loc[frame.label == "benign", "patient"] = "P1"
    frame.assign(site="north").to_csv("manifest.csv", index=False)
    data = load_prepared_dataset("table", "manifest.csv")
    assert (data.summarise()["classes"], data.summarise()["n_groups"]) == ({"benign": 3, "malignant": 5}, 6)
    assert data.cases[0].meta["site"] == "north"
    assert "may contain your edits" in cli.error("data", "prepare", "folder", "--manifest", "manifest.csv")


@pytest.mark.parametrize("visit_names", [("000", "001"), ("20200101", "20210301"), ("pre", "post")])
def test_merges_visit_directories_by_patient(visit_names):
    for index in range(16):
        patient = index % 12
        directory = f"data/{CLASSES[patient % 2]}/GLI-{3 * patient:05}-{visit_names[index // 12]}"
        save_image(f"{directory}/image.png", make_texture(index, 16))
    assert len(set(load_prepared_dataset("folder", "data", SMALL_SIZE_SETTINGS).groups)) == 12


def test_merges_findings_of_repeated_rows():
    paths = save_images("data", 12)
    rows = [
        {"image_id": Path(path).stem, "class_name": name, "rad_id": f"R{index + reader}"}
        for index, path in enumerate(paths)
        for reader, name in enumerate([["No finding"] * 2, ["Mass", "Edema"], ["Mass", "No finding"]][index % 3])
    ]
    data = load_prepared_dataset("table", save_table("data/cases.csv", rows), SMALL_SIZE_SETTINGS)
    assert (data.summarise()["classes"], len(set(data.groups))) == ({"Edema": 4, "Mass": 8}, 12)
    table = save_table("data/cases.csv", [row for row in rows if row["class_name"] != "No finding"])
    with pytest.raises(uqbench.UqbenchError, match=r"adds a finding, give --set data\.findings=Edema,Mass"):
        load_prepared_dataset("table", table, SMALL_SIZE_SETTINGS)
    assert load_prepared_dataset("table", table, SMALL_SIZE_SETTINGS | {"data.findings": "Edema,Mass"}).summarise()[
        "classes"
    ] == {
        "Edema": 4,
        "Mass": 8,
    }


@pytest.mark.parametrize("suffix", [".png", ".nii.gz", ".nrrd"])
def test_id_resolves_to_image_and_not_mask(suffix):
    for index in range(6):
        save_volume(f"data/imagesTr/c_{index}_0000{suffix}", make_texture(index, 16)[None])
        save_volume(f"data/labelsTr/c_{index}{suffix}", make_mask(index, (16, 16), index % 2)[None])
    data = load_prepared_dataset(
        "table",
        save_table("data/cases.csv", {"id": [f"c_{index}" for index in range(6)], "label": CLASSES * 3}),
        SMALL_SIZE_SETTINGS,
    )
    np.testing.assert_array_equal(data.images[:, 0], [make_texture(index, 16) for index in range(6)])


def test_normalizes_spreadsheet_ids():
    assert len(set(normalize_ids(["100", "0100", "100.0", "1.00E+02", "\uff1100"]))) == 1


def test_rejects_rounded_patient_ids():
    columns = {"path": save_images("data", 4), "label": CLASSES * 2, "patient": ["1.23E+11", "1.24E+11"] * 2}
    with pytest.raises(uqbench.UqbenchError, match=r"line 2: the patient '1\.23E\+11' has lost digits"):
        load_prepared_dataset("table", save_table("data/cases.csv", columns), SMALL_SIZE_SETTINGS)


def test_distinguishes_jpeg_mask_from_bright_images():
    lossy_mask = np.abs(make_mask(0).astype(int) - np.random.default_rng(0).integers(0, 20, (32, 32))).astype(np.uint8)
    assert has_few_values(lossy_mask)
    assert not any(map(has_few_values, [make_texture(0).astype(np.float32) * 200, 231 + make_texture(0) % 25]))


@pytest.mark.parametrize("name", ["cases.csv", "cases.csv.gz", "headerless.csv"])
def test_study_id_resolves_to_directory(name):
    for index in range(24):
        save_image(f"data/files/p{100 + index // 4}/s{50000 + index // 2}/{index}.png", make_texture(index, 16))
    studies = np.arange(12)
    columns = {"subject_id": 100 + studies // 2, "study_id": 50000 + studies, "label": CLASSES * 6}
    if name == "headerless.csv":
        columns = {
            "path": [f"data/files/p{100 + index // 2}/s{50000 + index}/" for index in studies],
            "label": CLASSES * 6,
        }
    data = load_prepared_dataset(
        "table", save_table(f"data/{name}", columns, header=name != "headerless.csv"), SMALL_SIZE_SETTINGS
    )
    assert (data.summarise()["classes"], len(set(data.groups))) == ({"benign": 12, "malignant": 12}, 6)


def test_analyze_and_tiff_stacks_match_nifti():
    for index in range(4):
        values = make_volume(index)[:8]
        stem = f"{CLASSES[index % 2]}/scan{index}"
        for root in ("nifti", "analyze", "tiff"):
            Path(root, stem).parent.mkdir(parents=True, exist_ok=True)
        nibabel.save(nibabel.Nifti1Image(values.T, np.diag([-1, -1, 2, 1])), f"nifti/{stem}.nii")
        nibabel.save(nibabel.Nifti1Pair(values.T, np.diag([-1, -1, 2, 1])), f"analyze/{stem}.hdr")
        tifffile.imwrite(f"tiff/{stem}_0000.tif", values)
        Path(f"tiff/{stem}.json").write_text('{"spacing": [2, 1, 1]}')
    expected = load_prepared_dataset("folder", "nifti", SMALL_SIZE_SETTINGS).images
    np.testing.assert_array_equal(load_prepared_dataset("folder", "analyze", SMALL_SIZE_SETTINGS).images, expected)
    np.testing.assert_array_equal(
        load_prepared_dataset("folder", "tiff", SMALL_SIZE_SETTINGS | {"data.kind": "volumes"}).images, expected
    )


def test_bright_lesion_keeps_shared_channel_window():
    for index in range(6):
        values = make_volume(index) / 200
        values[6:9, 6:9, 6:9] = (4, 25)[index % 2]
        save_volume(f"data/{CLASSES[index % 2]}/scan{index}.nii", values)
    peaks = load_prepared_dataset("folder", "data", SMALL_SIZE_SETTINGS).images.max((1, 2, 3, 4)).astype(float)
    assert peaks[-1] / peaks[0] == pytest.approx(25 / 4, rel=0.01)


def test_id_resolves_to_sessions_and_prefixed_files():
    for subject, session, channel in itertools.product(range(1, 5), (1, 2), ("T1w", "FLAIR")):
        values = make_volume(8 * subject + 2 * session + len(channel))
        if session == 1:
            save_volume(f"ixi/{channel}/IXI{subject:03}-HH-{800 + subject}-{channel}.nii", values)
        if session == 1 or subject == 2:
            stem = f"sub-{subject}_ses-{session}_acq-{'mprage' if channel == 'T1w' else 'space'}_{channel}"
            save_volume(f"bids/sub-{subject}/ses-{session}/anat/{stem}.nii", values)
    columns = {"participant_id": [f"sub-{subject}" for subject in range(1, 5)], "label": CLASSES * 2}
    bids = load_prepared_dataset("table", save_table("bids/participants.tsv", columns, sep="\t"), SMALL_SIZE_SETTINGS)
    ixi = load_prepared_dataset(
        "table", save_table("ixi/cases.csv", {"IXI_ID": range(1, 5), "label": CLASSES * 2}), SMALL_SIZE_SETTINGS
    )
    assert (bids.images.shape[:2], len(set(bids.groups)), ixi.images.shape[:2]) == ((5, 2), 4, (4, 2))


def test_id_prefers_file_to_coincident_directory():
    labels = [index // 2 % 2 for index in range(12)]
    for index, label in enumerate(labels):
        save_image(f"classes/{label}/{index}.png", make_texture(index, 16))
        save_image(f"parts/part{index // 6}/img{index}.png", make_texture(index, 16))
    for root in ("classes", "parts"):
        data = load_prepared_dataset(
            "table", save_table(f"{root}/cases.csv", {"id": range(12), "label": labels}), SMALL_SIZE_SETTINGS
        )
        actual = {image.tobytes(): label for image, label in zip(data.images, data.labels.tolist(), strict=True)}
        assert actual == {make_texture(index, 16).tobytes(): label for index, label in enumerate(labels)}


def test_declared_window_preserves_small_lesion():
    values = np.random.default_rng(0).integers(10_000, 20_000, (4, 128, 128), dtype=np.uint16)
    values[:, 50:53, 50:53] = 50_000
    for index, pixels in enumerate(values):
        save_image(f"data/{CLASSES[index // 2]}/{index}.png", pixels)
    images = load_prepared_dataset("folder", "data", {"data.window": "0,65535"}).images
    np.testing.assert_allclose(images[:, 0], values / 257, atol=0.1)


def test_three_files_form_one_color_image():
    images = np.stack([[make_texture(3 * index + channel, 16) for channel in range(3)] for index in range(4)])
    for index, channel in np.ndindex(4, 3):
        save_image(f"data/imagesTr/c{index}_{channel:04}.png", images[index, channel])
    data = load_prepared_dataset(
        "table",
        save_table("data/cases.csv", {"id": [f"c{index}" for index in range(4)], "grade": [0, 1] * 2}),
        SMALL_SIZE_SETTINGS,
    )
    np.testing.assert_array_equal(data.images, images)
    check_manifest(data, "data", SMALL_SIZE_SETTINGS)


def test_ignores_dicom_mask_series():
    geometry = {"ImageOrientationPatient": [1, 0, 0, 0, 1, 0], "PixelSpacing": [1, 1]}
    for index, (number, name) in itertools.product(range(2), enumerate(["drawn", "scan"])):
        Path(f"data/case{index}/{name}").mkdir(parents=True)
        for depth, pixels in enumerate(make_volume(index) if number else make_mask(0, (16,) * 3)):
            elements = {"SeriesInstanceUID": f"1.{index}.{number}", "ImagePositionPatient": [0, 0, depth], **geometry}
            Path(f"data/case{index}/{name}/{depth}.dcm").write_bytes(
                make_dicom_bytes(pixels.astype(np.uint16), **elements)
            )
    data = load_prepared_dataset(
        "table", save_table("data/cases.csv", {"path": ["case0", "case1"], "label": CLASSES}), SMALL_SIZE_SETTINGS
    )
    assert (data.manifest["files"], len(np.unique(data.images)) > 100) == ({"ignored": 32, "image": 32}, True)


def test_infers_split_column_from_values():
    save_images("images", 12)
    splits = ["train"] * 8 + ["val"] * 4
    columns = {"path": [f"images/{index}.png" for index in range(12)], "label": CLASSES * 6, "source": splits}
    data = load_prepared_dataset("table", save_table("cases.csv", columns), SMALL_SIZE_SETTINGS)
    assert {case.id: case.split for case in data.cases} == dict(zip(columns["path"], splits, strict=True))
    with pytest.raises(uqbench.UqbenchError, match="split_column=source"):
        load_prepared_dataset("table", save_table("folds.csv", columns | {"fold1": splits[::-1]}), SMALL_SIZE_SETTINGS)


def test_id_prefers_volume_to_snapshot():
    subjects = [f"sub-{index}" for index in range(500, 508)]
    for index, subject in enumerate(subjects):
        save_volume(f"rawdata/{subject}/{subject}_dir-ax_ct.nii.gz", make_volume(index))
        save_volume(f"derivatives/{subject}/{subject}_dir-ax_seg-vert_msk.nii.gz", make_mask(index, (16, 16, 16)))
        save_image(f"derivatives/{subject}/{subject}_dir-ax_seg-vert_snp.png", make_texture(index, 32))
    data = load_prepared_dataset(
        "table", save_table("cases.csv", {"subject": subjects, "label": CLASSES * 4}), SMALL_SIZE_SETTINGS
    )
    assert data.images.shape == (8, 1, 16, 16, 16)
