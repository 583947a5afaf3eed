import numpy as np
import pytest
from PIL import Image
from support import make_prepared_dataset, make_texture, read_csv, save_image

import uqbench
from uqbench.data import Case
from uqbench.data.audit import checks, duplicates, similarity


def get_issues_by_kind(report):
    return {issue["kind"]: issue for issue in report["findings"]}


@pytest.fixture
def dataset_arguments(tmp_path):
    for index in range(80):
        save_image(f"own/{'test' if index >= 60 else 'train'}/{'ab'[index % 2]}/p{index}_0.png", make_texture(index))
    return {"data_root": tmp_path / "own", "settings": {"data.patient_pattern": r"p\d+", "data.size": 64}}


def test_clean_data_have_no_issues(dataset_arguments):
    report = uqbench.audit("folder", **dataset_arguments)
    assert report["findings"] == []
    assert np.asarray(Image.open(report["contact_sheet"])).std() > 20


def test_detects_and_repairs_split_leakage(dataset_arguments, toy):
    save_image("own/train/a/p60_1.png", make_texture(100))
    save_image("own/train/a/p90_0.png", make_texture(61))
    save_image(
        "own/train/a/p91_0.jpg",
        np.asarray(Image.fromarray(make_texture(62)[::-1]).rotate(33, Image.Resampling.BICUBIC)),
        quality=90,
    )
    issues = get_issues_by_kind(uqbench.audit("folder", **dataset_arguments))
    assert issues["patients across splits"]["count"] == 1
    assert issues["exact copies across splits"]["examples"] == [["train/a/p90_0.png", "test/b/p61_0.png"]]
    assert issues["near copies across splits"]["examples"] == [["train/a/p91_0.jpg", "test/a/p62_0.png"]]
    assert issues["two labels"]["count"] == 1
    result = toy(data="folder", folds=None, **dataset_arguments)
    assert {row["id"] for row in read_csv(result.run_dir / "split.csv")}.isdisjoint(
        {"train/a/p60_1.png", "train/a/p90_0.png", "train/a/p91_0.jpg"}
    )
    assert result.record["n_cases"] == 20
    assert any(note.startswith("3 training or validation cases were dropped") for note in result.record["notes"])


def test_blank_images_are_not_duplicates():
    data = make_prepared_dataset(
        [Case(str(index), "ab"[index % 2], str(index)) for index in range(4)], np.zeros((4, 28, 28), np.uint8)
    )
    assert duplicates.assign_unit_ids(data, duplicates.find_duplicates(data)).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("seed", range(3))
def test_detects_shortcut_and_ignores_noise(seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(2, size=120)
    cases = []
    for index, label in enumerate(labels.tolist()):
        width = 100 + 50 * label + rng.normal(0, 15)
        metadata = {"width": width, "scanner": "xyz"[rng.integers(3)], "name": f"n{index}"}
        cases.append(Case(f"{index:03}", "ab"[label], meta=metadata))
    data = make_prepared_dataset(cases)
    (issue,) = checks.run_checks(data, duplicates.find_duplicates(data), np.arange(120))
    assert issue.message.startswith("Shortcut: width alone")


def test_approximate_neighbour_search_recall():
    rng = np.random.default_rng(0)
    points = np.repeat(rng.normal(size=(5000, 16)), 2, axis=0) + rng.normal(0, 0.05, (10_000, 16))
    pairs = similarity._find_neighbours(points.astype(np.float32), 4)
    assert (pairs[:, 0] ^ 1 == pairs[:, 1]).sum() > 9900
    assert (pairs[:, 0] != pairs[:, 1]).all()


def test_split_by_image_has_flagged_leaderboard(toy):
    grouped = toy(folds=2)
    leaking = toy(folds=2, split="image")
    group_folds = {(row["group"], row["fold"]) for row in read_csv(leaking.run_dir / "predictions.csv")}
    assert len(group_folds) > 80
    assert (grouped.record["flags"], leaking.record["flags"]) == ([], ["leaking"])
    assert "leaking" in leaking.leaderboard.name
    assert "LEAKING" in (leaking.leaderboard / "README.md").read_text()
