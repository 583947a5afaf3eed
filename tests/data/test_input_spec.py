"""A run reads every later set as it read its own files, and `predict` agrees with that set's stored predictions."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
import torch
from support import load_prepared_dataset, make_dicom_bytes, make_texture, read_csv, save_image

import uqbench

pytestmark = pytest.mark.usefixtures("few_resamples")
CLASSES = ("benign", "malignant")


def save_volume(path, values):
    sitk.WriteImage(sitk.GetImageFromArray(values), path)


def write_case(file_type, stem, seed, gain):
    """Write one case's files, and return its cells by column."""
    pixels = make_texture(seed, 32)[:, :28] // (1 + seed % 2)
    if file_type == "8-bit":
        save_image(f"{stem}.png", np.stack([pixels, pixels // 2, pixels], -1) if seed >= 100 else pixels)
    elif file_type == "16-bit":
        save_image(f"{stem}.png", (pixels * (16.0 * gain)).astype(np.uint16))
    elif file_type == "CT":
        values = (pixels * (4.0 * gain)).astype(np.uint16)
        Path(f"{stem}.dcm").write_bytes(make_dicom_bytes(values, Modality="CT", RescaleIntercept=-1024, RescaleSlope=1))
    else:
        channels = ["t1", "t2"] if seed < 100 else ["t2", "t1"]
        for channel in channels:
            values = np.random.default_rng([seed, channel == "t1"]).integers(0, 200 * gain, (16, 16, 16))
            save_volume(f"{stem}_{channel}.nii", (values + 300 * (channel == "t1")).astype(np.int16))
        return {channel: f"{Path(stem).name}_{channel}.nii" for channel in channels}
    return {"path": Path(stem).name + (".dcm" if file_type == "CT" else ".png")}


def write_site(file_type, name, first_seed, count, gain=1.0):
    Path(name).mkdir()
    rows = [
        write_case(file_type, f"{name}/{name}{index}x", first_seed + index, gain)
        | {"label": CLASSES[index % 2], "patient": f"{name}{index}"}
        for index in range(count)
    ]
    pd.DataFrame(rows).to_csv(f"{name}/cases.csv", index=False)
    return f"{name}/cases.csv"


def get_risks(output):
    return {Path(row["image"]).name.split("x")[0]: row["probabilities"]["malignant"] for row in output["predictions"]}


def get_stored_risks(result, name):
    return {row.id.split("x")[0]: row.p_malignant for row in result.predictions(name).itertuples()}


@pytest.mark.parametrize("file_type", ["8-bit", "16-bit", "CT", "two channels"])
def test_predict_matches_stored_predictions(toy, file_type):
    table = write_site(file_type, "home", 0, 30)
    external_table = write_site(file_type, "north", 100, 6, gain=0.7)
    Path(write_site(file_type, "unlabelled", 200, 6, gain=0.2)).unlink()
    arguments = {"ood": "folder", "ood_root": "unlabelled", "settings": {"data.size": 16, "train.epochs": 1}}
    result = toy(data="table", data_root=table, **arguments)
    result = uqbench.evaluate(result, external={"north": external_table})
    for name, inputs in (("north", external_table), ("north", "north"), ("folder", "unlabelled")):
        assert get_risks(uqbench.predict(result, inputs)) == pytest.approx(get_stored_risks(result, name), abs=1e-5)
    internal_risks = get_risks(uqbench.predict(result, table))
    test_risks = get_stored_risks(result, "test")
    assert {name: internal_risks[name] for name in test_risks} == pytest.approx(test_risks, abs=1e-5)
    if file_type == "two channels":
        swapped = get_risks(uqbench.predict(result, "home/home0x_t2.nii,home/home0x_t1.nii"))
        assert list(swapped.values()) == pytest.approx([internal_risks["home0"]], abs=1e-5)


def test_other_bit_depth_requires_a_window(toy):
    table = write_site("16-bit", "home", 0, 30)
    result = toy(data="table", data_root=table, settings={"data.size": 16, "data.window": "0,4096"})
    twelve_bits = write_site("16-bit", "low", 100, 6)
    sixteen_bits = write_site("16-bit", "high", 100, 6, gain=16)
    with pytest.raises(uqbench.UqbenchError, match=r"another bit depth.*sets\.window"):
        uqbench.evaluate(result, external={"high": sixteen_bits})
    uqbench.evaluate(result, external={"low": twelve_bits})
    result = uqbench.evaluate(result, external={"high": sixteen_bits}, settings={"sets.window": "0,65536"})
    assert list(result.predictions("high").p_malignant) == pytest.approx(list(result.predictions("low").p_malignant))


def test_findings_and_patients_match_in_any_spelling(toy):
    internal_table = pd.read_csv(write_site("8-bit", "home", 0, 40)).drop(columns="label")
    internal_table = internal_table.assign(
        Edema=[0, 1] * 20, Pleural_Effusion=[0, 0, 1, 1] * 10, patient=[f"{index:04}" for index in range(40)]
    )
    internal_table.to_csv("home/cases.csv", index=False)
    external_table = (
        pd.read_csv(write_site("8-bit", "north", 100, 10)).drop(columns="label").assign(patient=range(39, 49))
    )
    external_table.assign(**{"pleural effusion": [0, 1] * 5, "OEDEMA": 1}).to_csv("north/cases.csv", index=False)
    external_table.assign(Effusion=[0, 1] * 5, Edema=1).to_csv("north/short.csv", index=False)
    result = toy(
        model="bnn-cnn",
        epochs=1,
        data="table",
        data_root="home/cases.csv",
        external={"north": "north/cases.csv"},
        settings={"data.size": 28},
    )
    predictions = result.predictions("north")
    assert (len(predictions), predictions.label_Pleural_Effusion.sum(), predictions.label_Edema.sum()) == (9, 5, 9)
    with pytest.raises(uqbench.UqbenchError, match="'Effusion', which may be the run's 'Pleural_Effusion'"):
        uqbench.evaluate(result, external={"short": "north/short.csv"})


def test_held_out_cases_are_not_leakage(toy):
    frame = pd.read_csv(write_site("8-bit", "home", 0, 40)).assign(site=["a"] * 30 + ["b"] * 10)
    frame.to_csv("home/cases.csv", index=False)
    frame.tail(11).to_csv("home/again.csv", index=False)
    result = toy(data="table", data_root="home/cases.csv", hold_out="site=b", settings={"data.size": 16})
    assert uqbench.evaluate(result, external={"again": "home/again.csv"}).sets["again"]["n_cases"] == 10


def test_predict_accepts_arrays_and_writes_csv(toy, cli):
    result = toy()
    data = load_prepared_dataset("blobs")
    stored = result.predictions().head(3)
    images = np.array(data.images[[data.row_by_id[case_id] for case_id in stored.id]])
    for inputs in (images, images[:, 0], torch.from_numpy(images), list(images[:, 0])):
        risks = [row["probabilities"]["c1"] for row in uqbench.predict(result, inputs)["predictions"]]
        assert risks == pytest.approx(list(stored.p_c1), abs=1e-5)
    for index, image in enumerate(images):
        save_image(f"new/{index}.png", image[0])
    cli.json("predict", result.run_dir, "new", "--csv", "out.csv")
    rows = read_csv("out.csv")
    assert [row["image"] for row in rows] == ["new/0.png", "new/1.png", "new/2.png"]
    assert [float(row["p_c1"]) for row in rows] == pytest.approx(list(stored.p_c1), abs=1e-5)
    Path("cases.csv").write_text("path,label\n")
    assert "is not a table that `predict` wrote" in cli.error("predict", result.run_dir, "new", "--csv", "cases.csv")


@pytest.mark.parametrize("file_type", ["8-bit", "16-bit", "CT", "two channels"])
def test_predict_accepts_arrays_in_file_units(toy, file_type):
    size = 16 if file_type == "two channels" else 32
    result = toy(data="table", data_root=write_site(file_type, "home", 0, 30), settings={"data.size": size})
    pixels = make_texture(3, 32)
    if file_type == "two channels":
        file = "home/home0x_t1.nii,home/home0x_t2.nii"
        array = np.stack([sitk.GetArrayFromImage(sitk.ReadImage(path)) for path in file.split(",")])
    elif file_type == "CT":
        file = "case.dcm"
        array = pixels * 4.0 - 1024
        Path(file).write_bytes(
            make_dicom_bytes(pixels * np.uint16(4), Modality="CT", RescaleIntercept=-1024, RescaleSlope=1)
        )
    else:
        file = "case.png"
        array = pixels if file_type == "8-bit" else pixels * np.uint16(16)
        save_image(file, array)
    np.save("case.npy", array)
    from_file, from_array = uqbench.predict(result, [file, "case.npy"])["predictions"]
    assert from_array["probabilities"] == pytest.approx(from_file["probabilities"], abs=1e-4)
    if file_type == "8-bit":
        for invalid_array in (pixels / 255, pixels * 16.0):
            with pytest.raises(uqbench.UqbenchError, match="takes levels from 0 to 255"):
                uqbench.predict(result, [invalid_array])
