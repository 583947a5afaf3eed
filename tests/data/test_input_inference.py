"""Every inference is determined by the data and printed, or raises an error that names the option to set."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from support import (
    SHARED_DATA_DIRECTORY,
    load_prepared_dataset,
    make_dicom_bytes,
    make_texture,
    requires_real_data,
    save_image,
)

import uqbench
from uqbench.data import Case, Dataset, named_positive, write_table
from uqbench.data.audit import duplicates


def write_images(*names):
    for number, name in enumerate(names):
        if name.endswith(".dcm"):
            Path("own", name).parent.mkdir(parents=True, exist_ok=True)
            Path("own", name).write_bytes(
                make_dicom_bytes(make_texture(number, 28).astype(np.uint16), PatientID="Anonymous")
            )
        else:
            save_image(Path("own", name), make_texture(number, 28))


def write_case_table(name="t.csv", **columns):
    write_table(Path("own", name), list(columns), zip(*columns.values(), strict=True))
    return Path("own", name)


def load_with_suggested_setting(dataset_name, root, settings=None):
    """Load a dataset, retrying with the first setting that an error suggests. Return it and that setting's key."""
    try:
        return load_prepared_dataset(dataset_name, root, settings), None
    except uqbench.UqbenchError as error:
        key, _, value = shlex.split(re.search(r"--set ('.*?'|[^\s;]*[^\s;.])", str(error))[1])[0].partition("=")
    return load_prepared_dataset(dataset_name, root, {**(settings or {}), key: value}), key


def count_groups(data):
    return data.summarise()["n_groups"]


@pytest.mark.parametrize(
    ("pattern", "patient_count", "needs_pattern"),
    [
        ("{c}/{p:05}_idx5_x{k}01_y{p}.png", 12, False),
        ("{c}/LIDC-IDRI-{p:04}_n{k}.png", 12, False),
        ("{c}/slice{k}_patient{p}.png", 4, False),
        ("{c}/{name}_{k}.png", 12, False),
        ("{c}/type {sub}/{p:04}x/{k}.png", 12, False),
        ("{c}/P{p}/{k}.png", 9, False),
        ("{c}/patient{p}/1{k}.dcm", 12, False),
        ("train/{c}/{name}/{k}.png", 12, False),
        ("{c}/{name}/{k}.png", 4, True),
        ("{c}/{p}7_{k}.png", 6, True),
        ("{c}/{n:04}_{p}777.png", 12, True),
        ("{c}/slice{k}_{p}777.png", 12, True),
    ],
)
def test_detects_patients_in_paths(pattern, patient_count, needs_pattern, capsys):
    names = ["abel", "baker", "cole", "diaz", "egan", "fox", "gray", "hall", "ito", "jung", "khan", "lee"]
    path_fields = [
        {"p": p + 1, "k": k, "n": 3 * p + k, "c": "ab"[p % 2], "sub": "xy"[p // 2 % 2], "name": names[p]}
        for p in range(patient_count)
        for k in range(3)
    ]
    write_images(*(pattern.format(**fields) for fields in path_fields))
    data, setting_key = load_with_suggested_setting("folder", "own")
    assert count_groups(data) == patient_count
    assert setting_key == ("data.patient_pattern" if needs_pattern else None)
    assert data.traits.classes == ["a", "b"]
    assert "Patients come from" in capsys.readouterr().err
    assert count_groups(load_prepared_dataset("folder", "own", {"data.patient_column": "none"})) == 3 * patient_count


@pytest.mark.parametrize(
    "pattern",
    ["{c}/{n}.png", "{c}/{k}.png", "{c}/{c} ({k}).png", "{c}/images/ISIC_{n:07}.png", "{c}/img_{k:03}_crop.png"],
)
def test_counters_are_not_patient_ids(pattern):
    write_images(*(pattern.format(c="ab"[index % 2], n=index, k=index // 2) for index in range(40)))
    assert count_groups(load_prepared_dataset("folder", "own")) == 40


def test_rejects_constant_dicom_patient_id():
    write_images(*(f"{'ab'[index % 2]}/{index}.dcm" for index in range(12)))
    with pytest.raises(uqbench.UqbenchError, match="has one PatientID"):
        load_prepared_dataset("folder", "own")
    assert count_groups(load_with_suggested_setting("folder", "own")[0]) == 12


@pytest.fixture
def columns():
    write_images(*(f"{index}.png" for index in range(36)))
    return {"path": [f"{index}.png" for index in range(36)], "label": ["ab"[index // 3 % 2] for index in range(36)]}


@pytest.mark.parametrize(
    "name", ["SubjectID", "Patient Number", "case_id", "MRN", "participant_id", "lesion_id", "group"]
)
def test_selects_patient_column_over_batch_column(columns, name):
    batch_column = {"group": [index % 2 for index in range(36)]} if name in ("MRN", "SubjectID") else {}
    assert (
        count_groups(
            load_prepared_dataset(
                "table", write_case_table(**columns, **batch_column, **{name: [index // 3 for index in range(36)]})
            )
        )
        == 12
    )


@pytest.mark.parametrize(("name", "count"), [("group", 3), ("animal_id", 12), ("patient_id", 1)])
def test_rejects_ambiguous_patient_column(columns, name, count):
    file = write_case_table(**columns, **{name: [index % count for index in range(36)]}, p_a=[0.4] * 36, p_b=[0.6] * 36)
    with pytest.raises(uqbench.UqbenchError, match=f"may be in: {name}.*data.patient_column=none"):
        load_prepared_dataset("table", file)
    with pytest.raises(uqbench.UqbenchError, match=f"may be in: {name}.*--patient-column none"):
        uqbench.score(file)
    assert [
        count_groups(load_prepared_dataset("table", file, {"data.patient_column": column})) for column in (name, "none")
    ] == [
        count,
        36,
    ]


def test_normalizes_numeric_and_missing_labels(columns):
    labels = ["-1", "-1.0", "1", "1.0", "?", "-", "unknown", "Not available", ""] * 4
    summary = load_prepared_dataset("table", write_case_table(**columns | {"label": labels})).summarise()
    assert (summary["classes"], summary["n_ambiguous"], summary["positive"]) == ({"-1": 8, "1": 8}, 20, "1")


def test_pipe_separated_labels_are_findings(columns):
    table = write_case_table(**columns | {"label": ["A", "B", "A|B"] * 12})
    data, setting_key = load_with_suggested_setting("table", table)
    assert (data.traits.classes, data.summarise()["findings"], setting_key) == (["A", "B"], True, None)


def test_label_columns_must_agree(columns):
    paths = columns["path"]
    with pytest.raises(uqbench.UqbenchError, match="the label may be in: diagnosis, target"):
        load_prepared_dataset("table", write_case_table(path=paths, diagnosis=list("xyz") * 12, target=[0, 1] * 18))
    data = load_prepared_dataset("table", write_case_table(path=paths, diagnosis=list("xy") * 18, target=[0, 1] * 18))
    assert data.traits.classes == ["x", "y"]


def test_signed_class_names_round_trip(columns, toy):
    result = toy(
        data="table",
        data_root=write_case_table(**columns | {"label": [-1, 0, 1] * 12}),
        folds=2,
        settings={"data.size": 28},
    )
    assert uqbench.score(result.run_dir / "predictions.csv").metrics == result.metrics


@pytest.mark.parametrize(
    "pair",
    [
        "covid/non-covid", "CT_COVID/CT_NonCOVID", "Effusion/No Finding", "glioma/notumor", "Melanoma/Nevus",
        "HER2+/HER2-", "Parasitized/Uninfected", "DR/No_DR", "abnormal/normal", "1/0", "class1/class0", "yes/no",
        "Unhealthy/Healthy", "nodule/normal", "fractured/not fractured", "MildDemented/NonDemented", "True/False",
    ],
)  # fmt: skip
def test_infers_positive_class_from_names(pair):
    assert named_positive(pair.split("/")) == named_positive(pair.split("/")[::-1]) == pair.split("/")[0]


def test_reports_both_classes_without_a_positive(cli):
    Path("p.csv").write_text(
        "label,p_glioma,p_meningioma\n" + "glioma,.9,.1\n" * 2 + "meningioma,.8,.2\nmeningioma,.2,.8\n"
    )
    result = uqbench.score("p.csv")
    assert (result.record["data"]["positive"], result.metrics["sensitivity"]["value"]) == (None, 0.75)
    stdout = cli("score", "p.csv").stdout
    assert "With glioma as the positive class: sensitivity 1.000" in stdout
    assert "With meningioma as the positive class: sensitivity 0.500" in stdout


def test_score_infers_columns_of_minimal_table():
    rows = "".join(
        f"patient{index // 2}_{index}.png,{index % 2},{0.25 + index % 2 / 2},{index < 5}\n" for index in range(20)
    )
    Path("p.csv").write_text("id,target,p_1,refer\n" + rows)
    record = uqbench.score("p.csv").record
    assert (record["n_groups"], record["data"]["positive"], record["metrics"]["brier"]["value"]) == (10, "1", 0.125)
    assert record["referral"]["validation threshold"]["referred"]["value"] == 0.25


def write_mask(name):
    save_image(Path("own", name), (make_texture(0, 28) > 120).astype(np.uint8) * 255)


@pytest.mark.parametrize(
    ("image_pattern", "mask_pattern"),
    [
        ("{c}/{c} ({n}).png", "{c}/{c} ({n})_mask.png"),
        ("{c}/{c} ({n}).png", "{c}/{c} ({n})_mask_1.png"),
        ("{c}/case{n}.png", "{c}/case{n}_tumor.png"),
        ("{c}/images/{n}.png", "{c}/masks/{n}.png"),
        ("images/{c}/{n}.jpg", "masks/{c}/{n}.png"),
        ("{c}/{n}.png", "{c} mask/{n}.png"),
    ],
)
def test_masks_are_not_cases(image_pattern, mask_pattern):
    write_images(*(image_pattern.format(c=("benign", "malignant")[index % 2], n=index) for index in range(20)))
    for index in range(20):
        write_mask(mask_pattern.format(c=("benign", "malignant")[index % 2], n=index))
    summary = load_prepared_dataset("folder", "own").summarise()
    assert (summary["classes"], summary["n_groups"]) == ({"benign": 10, "malignant": 10}, 20)


def test_top_directory_does_not_override_splits():
    write_images(
        *(
            f"training_data/{split_name}/{label}/{split_name}{index}.png"
            for split_name in ("train", "test")
            for label in "ab"
            for index in range(2)
        )
    )
    assert load_prepared_dataset("folder", shutil.make_archive("own", "zip", "own")).columns["split"].count("test") == 4


def test_rejects_class_renamed_in_test_split():
    write_images("train/normal/1.png", "train/adeno_left/2.png", "test/normal/3.png", "test/adeno/4.png")
    with pytest.raises(uqbench.UqbenchError, match="only the test directory has the class adeno,"):
        load_prepared_dataset("folder", "own")


def test_site_directories_require_layout_setting():
    write_images(
        *(
            f"{site}/{label}/{index}.png"
            for site in ("north", "south")
            for label in ("benign", "malignant")
            for index in range(2)
        )
    )
    with pytest.raises(uqbench.UqbenchError, match="site/class"):
        load_prepared_dataset("folder", "own")
    assert load_prepared_dataset("folder", "own", {"data.layout": "site/class"}).cases[0].meta["site"] == "north"


def write_isic_2020(indices):
    write_images(*(f"train/ISIC_{index:07}.jpg" for index in indices))
    diagnoses = [("melanoma", "nevus", "unknown")[index % 3] for index in indices]
    targets = [int(index % 3 == 0) for index in indices]
    return write_case_table(
        image_name=[f"ISIC_{index:07}" for index in indices],
        patient_id=[f"IP_{index // 2}" for index in indices],
        sex=["male"] * 24,
        diagnosis=diagnoses,
        benign_malignant=[("benign", "malignant")[index] for index in targets],
        target=targets,
    )


def write_isic_2018(indices):
    write_images(*(f"ISIC2018_Task3_Training_Input/ISIC_{index:07}.jpg" for index in indices))
    return write_case_table(
        image=[f"ISIC_{index:07}" for index in indices],
        **{
            class_name: [float(index % 3 == class_index) for index in indices]
            for class_index, class_name in enumerate(["MEL", "NV", "BCC", "UNK"])
        },
    )


def write_ham10000(indices):
    write_images(*(f"HAM10000_images_part_{1 + index % 2}/ISIC_{index:07}.jpg" for index in indices))
    shutil.copytree("own/HAM10000_images_part_1", "own/more/ham10000_images_part_1")
    return write_case_table(
        lesion_id=[f"HAM_{index // 2}" for index in indices],
        image_id=[f"ISIC_{index:07}" for index in indices],
        dx=[("nv", "mel")[index // 2 % 2] for index in indices],
        dx_type=["histo"] * 24,
    )


def write_chexpert(indices):
    paths = [f"train/patient{index // 2:05}/study{1 + index % 2}/view1_frontal.jpg" for index in indices]
    write_images(*paths)
    findings = {"No Finding": ["", 1.0] * 12, "Edema": [1.0, 0.0, -1.0, ""] * 6}
    return write_case_table(Path=[f"CheXpert-v1.0-small/{path}" for path in paths], Age=list(indices), **findings)


def write_rsna(indices):
    ids = [f"{index * 2654435761 % 16**8:08x}-8dfd-4a04-b8c1-{index:012x}" for index in indices]
    write_images(*(f"stage_2_train_images/{name}.dcm" for name in ids))
    rows = [*indices, 1, 3]
    return write_case_table(
        patientId=[ids[index] for index in rows],
        x=list(range(26)),
        width=[index % 2 * 100 or "" for index in rows],
        Target=[index % 2 for index in rows],
    )


def write_nih(indices):
    write_images(*(f"images_00{index % 3}/images/{index // 2:08}_00{index % 2}.png" for index in indices))
    columns = {
        "Image Index": [f"{index // 2:08}_00{index % 2}.png" for index in indices],
        "Finding Labels": ["No Finding", "Mass", "Mass|Edema"] * 8,
    }
    return write_case_table(**columns, **{"Patient ID": [index // 2 for index in indices]})


def write_malaria(indices):
    classes = ("Parasitized", "Uninfected")
    names = [
        f"{classes[index % 2]}/C{index // 2}P{index // 2}ThinF_IMG_20150918_1441{index:02}_cell_{index}.png"
        for index in indices
    ]
    write_images(*(f"cell_images/{name}" for name in names))
    shutil.copytree("own/cell_images", "copy")
    shutil.move("copy", "own/cell_images/cell_images")
    return Path("own")


@pytest.mark.parametrize(
    ("write_dataset", "expected_key", "case_count", "classes", "patient_count"),
    [
        (write_isic_2020, "data.label_column", 24, ["melanoma", "nevus"], 12),
        (write_isic_2018, None, 24, ["bcc", "mel", "nv"], 24),
        (write_ham10000, None, 24, ["mel", "nv"], 12),
        (write_chexpert, "data.label_column", 24, ["-1", "0", "1"], 12),
        (write_rsna, None, 24, ["0", "1"], 24),
        (write_nih, None, 24, ["Edema", "Mass"], 12),
        (write_malaria, None, 24, ["Parasitized", "Uninfected"], 12),
    ],
)
def test_loads_public_dataset_layouts(write_dataset, expected_key, case_count, classes, patient_count):
    root = write_dataset(range(24))
    data, setting_key = load_with_suggested_setting("folder" if root.is_dir() else "table", root)
    assert setting_key == expected_key
    assert len(data.images) == case_count
    assert sorted(data.traits.classes) == classes
    assert len(set(data.groups)) == patient_count


@pytest.mark.parametrize("file_format", ["cp1252", "utf-16", "utf-8", "xlsx"])
def test_reads_excel_table_formats(columns, file_format):
    rows = [
        ["File", "Class", "Patient"],
        *([path, ("bénin", "sévère")[index % 2], 7 + index // 2] for index, path in enumerate(columns["path"])),
    ]
    if file_format == "xlsx":
        workbook = openpyxl.Workbook()
        workbook.active.append(["Read me first"])
        sheet = workbook.create_sheet("cases")
        for row in [["My study"], [], *rows]:
            sheet.append(row)
        workbook.save("own/t.xlsx")
    else:
        Path("own/t.csv").write_bytes("\r\n".join("\t".join(map(str, row)) for row in rows).encode(file_format))
    data = load_prepared_dataset("table", "own")
    assert (data.traits.classes, data.groups[0], count_groups(data)) == (["bénin", "sévère"], "7", 18)


@pytest.mark.slow
def test_prepare_saves_settings_for_each_dataset(toy, cli):
    for root in ("own/lungs", "own/skin"):
        for index in range(40):
            save_image(
                f"{root}/{'ab'[index // 2 % 2]}/x{index // 2}y{index}.png", make_texture(index + len(root) * 100, 28)
            )
    pattern = ["--set", r"data.patient_pattern=x(\d+)y", "--set", "data.size=28"]
    cli.json("data", "prepare", "folder", "--data-root", "own/lungs", *pattern)
    cli.json("data", "prepare", "folder", "--data-root", "own/skin", *pattern, "--set", "data.name=skin")
    requests = [
        {"data": "folder"},
        {"data": "skin"},
        {"data": "folder", "data_root": "own/skin"},
        {"data": "folder", "settings": {"data.name": "skin"}},
    ]
    results = [toy(folds=2, **arguments) for arguments in requests]
    actual = [(result.record["data"]["name"], result.record["n_groups"]) for result in results]
    assert actual == [("folder", 20), *[("skin", 20)] * 3]
    assert "skin, 2 grouped folds" in cli("leaderboard", "skin").stdout
    assert uqbench.audit("skin")["n_groups"] == 20
    estimate = uqbench.sweep(model="toy", uq="softmax", data="skin,folder", folds=2, device="cpu", dry_run=True)
    assert estimate["networks"] == 0
    assert "most-uncertain" in uqbench.report(results[1].run_dir).read_text()
    assert "another dataset's name" in cli.error("data", "prepare", "folder", "--set", "data.name=lidc")


@pytest.mark.parametrize("shape", [(3, 32, 32), (40, 32, 32), (100, 64, 48)])
def test_rejects_channels_first_arrays(toy, shape):
    data = Dataset(cases=[Case("x", "a")], images=[np.zeros(shape, np.uint8)], classes="ab")
    with pytest.raises(uqbench.UqbenchError, match=f"reads as {shape[2]} channels"):
        toy(data=data)


@requires_real_data
def test_loads_real_directory():
    summary = load_prepared_dataset("folder", next((SHARED_DATA_DIRECTORY / "idc-patches").glob("*.zip"))).summarise()
    assert (summary["n_groups"], list(summary["classes"])) == (12, ["0", "1"])


@requires_real_data
def test_loads_real_tables():
    shutil.unpack_archive(SHARED_DATA_DIRECTORY / "breast-us-two-sites" / "breast-us-128px.zip", "us")
    assert load_prepared_dataset("table", "us").summarise()["classes"] == {
        "benign": 591,
        "malignant": 308,
        "normal": 137,
    }
    workbook = next(Path("us").glob("*.xlsx"))
    with pytest.raises(uqbench.UqbenchError, match="may be in: diagnosis, classification"):
        load_prepared_dataset("table", workbook)
    data = load_prepared_dataset("table", workbook, {"data.label_column": "Classification"})
    assert data.summarise()["classes"] == {"benign": 154, "malignant": 98, "normal": 4}
    assert data.columns["id"][0].endswith("case001.png")


@requires_real_data
@pytest.mark.slow
def test_real_ecg_sheets_are_not_duplicates():
    assert not len(
        duplicates.find_duplicates(
            load_prepared_dataset("folder", SHARED_DATA_DIRECTORY / "ecg-khan" / "ecg-images-v1-320px.zip")
        ).certain
    )
