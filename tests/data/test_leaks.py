"""No label, declared split or test image leaks into training or into a method."""

import collections
from pathlib import Path

import numpy as np
import pytest
import SimpleITK
import torch
from PIL import Image
from scipy import ndimage
from support import (
    SHARED_DATA_DIRECTORY,
    load_prepared_dataset,
    make_prepared_dataset,
    make_texture,
    read_csv,
    requires_real_data,
    save_image,
)
from torch import nn

import uqbench
from uqbench.config.core_options import SplitOptions
from uqbench.data import Case, Dataset
from uqbench.data.input_scaling import round_outward
from uqbench.data.split import make_split
from uqbench.nn import Method, Prediction

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("few_resamples")]


def count_assignments(counts, options):
    """Return, for each fold, how many rows of each declared split have each role."""
    split_names = [split_name for split_name, count in counts.items() for _ in range(count)]
    data = make_prepared_dataset(
        [Case(f"{index:03}", "ab"[index % 2], f"P{index}", split_name) for index, split_name in enumerate(split_names)]
    )
    return [
        collections.Counter((split_names[row], role) for role, rows in vars(fold).items() for row in rows)
        for fold in make_split(data, options).folds
    ]


@pytest.mark.parametrize("val_count", [2, 16, 50, 100])
def test_keeps_declared_split(val_count):
    (actual,) = count_assignments({"train": 100, "val": val_count, "test": 20}, SplitOptions())
    half = val_count // 2
    assert actual == {
        ("train", "train"): 100,
        ("val", "stop"): half,
        ("val", "calibration"): half,
        ("test", "test"): 20,
    }


def test_cross_validates_train_rows_without_test_split():
    folds = count_assignments({"train": 100, "val": 20}, SplitOptions())
    expected = {("train", "train"): 80, ("train", "test"): 20, ("val", "stop"): 10, ("val", "calibration"): 10}
    assert folds == [expected] * 5


def test_larger_validation_fraction_takes_train_rows():
    (actual,) = count_assignments({"train": 180, "val": 20, "test": 20}, SplitOptions(validation=0.3))
    assert (actual["train", "train"], actual["val", "train"]) == (140, 0)


def test_rejects_val_split_with_one_group():
    with pytest.raises(uqbench.UqbenchError, match="val split has 1 group"):
        count_assignments({"train": 50, "val": 1, "test": 20}, SplitOptions())


def predict_from_rank(values):
    is_high = (torch.as_tensor(values) > torch.as_tensor(values).float().median()).float()
    return Prediction.from_logits(3 * torch.stack([1 - is_high, is_high], 1))


class IndexSampler(Method):
    def sampler(self, fold):
        return lambda images: predict_from_rank(torch.arange(len(images)))


class RowSampler(Method):
    def sampler(self, fold):
        return lambda images: predict_from_rank(
            images.changed(lambda batch, rows: rows.view(-1, 1, 1, 1) + 0 * batch).map(lambda batch: batch[:, 0, 0, 0])
        )


class IndexCalibrator(Method):
    def calibrator(self, prediction, labels):
        return lambda raw: raw.revised(calibrated=predict_from_rank(torch.arange(raw.n_cases)).probabilities)


@pytest.mark.parametrize("method", [IndexSampler, RowSampler, IndexCalibrator])
def test_case_order_does_not_leak_labels(toy, method):
    images = np.random.default_rng(0).integers(256, size=(300, 28, 28), dtype=np.uint8)
    result = toy(method, data=(images, np.arange(300) // 150), folds=2, epochs=1)
    assert 0.4 < result.metrics["accuracy"]["value"] < 0.6


def test_method_receives_shuffled_training_cases(toy):
    class OrderCheckingMethod(Method):
        def sampler(self, fold):
            assert 0.25 < fold.train.labels[:40].float().mean() < 0.75
            return super().sampler(fold)

    images = np.random.default_rng(0).integers(256, size=(200, 28, 28), dtype=np.uint8)
    assert toy(OrderCheckingMethod, data=(images, np.arange(200) // 100), epochs=1).run_dir


def make_values(index, shape):
    return np.random.default_rng(index).normal(1500 + 300 * (index % 2), 300, shape).clip(0)


def write_cases(input_type, gains):
    """Write 40 cases, each multiplied by its gain, and return the arguments that read them."""
    if input_type == "arrays":
        images = np.stack([gains[index] * make_values(index, (28, 28)) for index in range(40)]).astype(np.float32)
        return {"data": (images, np.arange(40) % 2)}
    suffix = "png" if input_type == "images" else "nii.gz"
    for index in range(40):
        if input_type == "images":
            save_image(f"data/{index:02}.png", (gains[index] * make_values(index, (28, 28))).astype(np.uint16))
        else:
            volume = SimpleITK.GetImageFromArray((gains[index] * make_values(index, (12, 12, 12))).astype(np.int16))
            volume.SetSpacing([1 + gains[index] / 8] * 3)
            Path("data").mkdir(exist_ok=True)
            SimpleITK.WriteImage(volume, f"data/{index:02}.nii.gz")
    rows = "".join(f"{index:02}.{suffix},{index % 2},P{index},{'xyz'[index % 3]}\n" for index in range(40))
    Path("data/cases.csv").write_text(f"path,label,patient,site\n{rows}")
    settings = {"data.size": 28} if input_type == "images" else {"data.size": 16, "train.volumes": "planes"}
    return {"data": "table", "data_root": "data/cases.csv", "settings": settings}


@pytest.mark.parametrize("input_type", ["images", "volumes", "arrays"])
def test_test_images_do_not_affect_fold_scaling(toy, input_type):
    gains = np.ones(40)
    before = toy(**write_cases(input_type, gains), folds=2, epochs=1).predictions().query("fold == 0")
    gains[before.index[:3]] = 8
    result = toy(**write_cases(input_type, gains), folds=2, epochs=1)
    after = result.predictions()
    np.testing.assert_array_equal(after.p_1[before.index[3:]], before.p_1[3:])
    if input_type == "arrays":
        return
    for fold_index in range(2):
        case = after.query(f"fold == {fold_index}").iloc[-1]
        (actual,) = uqbench.predict(result, f"data/{case.id}", fold=fold_index)["predictions"]
        assert actual["probabilities"]["1"] == pytest.approx(case.p_1, abs=1e-5)


def test_external_set_uses_window_of_each_fold(toy):
    for index in range(10):
        save_image(f"away/{index % 2}/{index}.png", make_values(100 + index, (28, 28)).astype(np.uint16))
    arguments = write_cases("images", np.where(np.arange(40) == 0, 8, 1)) | {"folds": 2, "epochs": 1}
    direct = toy(**arguments, external={"away": "away"}, out="direct").predictions("away")
    result = uqbench.evaluate(toy(**arguments), external={"away": "away"})
    np.testing.assert_allclose(result.predictions("away").p_1, direct.p_1, atol=1e-5)
    for case in direct.head(2).itertuples():
        (actual,) = uqbench.predict(result, f"away/{case.id}", fold=case.fold)["predictions"]
        assert actual["probabilities"]["1"] == pytest.approx(case.p_1, abs=1e-5)


def test_held_out_site_does_not_affect_window(toy):
    def predict_site(gain):
        gains = np.where(np.arange(40) == 0, gain, 1)
        return toy(**write_cases("images", gains), hold_out="site", epochs=1).predictions("x").p_1[1:]

    np.testing.assert_array_equal(predict_site(8), predict_site(1))


def test_rounded_window_bounds():
    rng = np.random.default_rng(0)
    for low, width in zip(rng.normal(0, 1000, 500), 10 ** rng.uniform(-3, 5, 500), strict=True):
        rounded_low, rounded_high = round_outward(low, low + width)
        assert rounded_low <= low < low + width <= rounded_high <= rounded_low + 1.5 * width


def write_rotated_duplicates():
    for source in range(40):
        for copy, angle in enumerate((0, 17, 41)):
            rotated = ndimage.rotate(make_texture(source, 96), angle, reshape=False)
            noisy = rotated + np.random.default_rng([source, copy]).normal(0, 22, rotated.shape)
            name = chr(97 + (3 * source + copy) // 26) + chr(97 + (3 * source + copy) % 26)
            Path(f"tiles/{'ab'[source % 2]}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(noisy.clip(0, 255).astype(np.uint8)[16:80, 16:80]).save(
                f"tiles/{'ab'[source % 2]}/{name}.png"
            )
            yield f"tiles/{'ab'[source % 2]}/{name}.png,{'ab'[source % 2]},S{source}\n"


def test_rotated_duplicates_require_groups(toy):
    Path("cases.csv").write_text("path,label,patient\n" + "".join(write_rotated_duplicates()))
    with pytest.raises(uqbench.UqbenchError, match=r"rotated or rescaled duplicates.*split\.copies=search"):
        toy(data="folder", data_root="tiles")
    notes = make_split(load_prepared_dataset("folder", "tiles"), SplitOptions(copies="search")).notes
    assert any("misses some" in note for note in notes)
    assert not any(
        "misses some" in note for note in make_split(load_prepared_dataset("table", "cases.csv"), SplitOptions()).notes
    )


@requires_real_data
@pytest.mark.parametrize("dataset", ["folder", "lc25000"])
def test_real_lc25000_requires_groups(dataset):
    with pytest.raises(uqbench.UqbenchError, match="rotated or rescaled duplicates"):
        make_split(
            load_prepared_dataset(dataset, SHARED_DATA_DIRECTORY / "lc25000" / "lc25000-lung-80px.zip"), SplitOptions()
        )


@pytest.mark.parametrize(
    ("shared_count", "shared_ids", "case_count"),
    [(2, "auto", 18), (9, "same", 11), (9, "different", 20), (9, "auto", 0)],
)
def test_trained_model_handles_shared_patient_ids(toy, shared_count, shared_ids, case_count):
    patients = [*range(30), *range(30 - shared_count, 50 - shared_count)]
    cases = [
        Case(f"{index:02}", "ab"[index % 2], f"P{patient}", "train" if index < 30 else "test")
        for index, patient in enumerate(patients)
    ]
    data = Dataset(cases=cases, images=[make_texture(index, 28) for index in range(50)], classes="ab", size=28)
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1, 2))
    arguments = {"model": model, "data": data, "classes": ["a", "b"], "folds": None}
    if case_count:
        result = toy(**arguments, settings={"sets.shared_ids": shared_ids})
        assert len(read_csv(result.run_dir / "predictions.csv")) == case_count
    else:
        with pytest.raises(uqbench.UqbenchError, match=r"9 of the 20 cases of the test split.*shared_ids=different"):
            toy(**arguments)


@pytest.mark.parametrize(("model", "flags"), [("toy", ["batches split for memory"]), ("without batch norm", [])])
def test_flags_micro_batches_with_batch_norm(toy, monkeypatch, model, flags):
    monkeypatch.setattr("uqbench.training.device.LARGE_BATCH_PIXELS", 8 * 28**2)
    linear_model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1, 2))
    result = toy(model="toy" if model == "toy" else linear_model, epochs=1, device="cpu")
    assert [flag for flag in result.record["flags"] if flag != "external"] == flags
