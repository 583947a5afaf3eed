import itertools

import numpy as np
import pytest
from support import make_prepared_dataset

from uqbench import UqbenchError
from uqbench.config.core_options import SplitOptions
from uqbench.data import Case
from uqbench.data.split import make_split


def make_clustered_cases(seed, patient_count=120):
    rng = np.random.default_rng(seed)
    labels = ["a", "a", "b", None]
    return [
        Case(f"{patient}-{index}", labels[rng.integers(4)], f"p{patient}")
        for patient in range(patient_count)
        for index in range(rng.integers(1, 6))
    ]


@pytest.mark.parametrize("fold_count", [1, 2, 5])
@pytest.mark.parametrize("seed", range(4))
def test_folds_are_grouped_and_stratified(seed, fold_count):
    data = make_prepared_dataset(make_clustered_cases(seed))
    split = make_split(data, SplitOptions(fold_count, seed))
    groups = np.array(data.groups)
    labelled = np.flatnonzero(data.labels >= 0)
    for fold in split.folds:
        subsets = [fold.train, fold.stop, fold.calibration, np.concatenate([fold.test, fold.ambiguous])]
        assert not any(set(groups[first]) & set(groups[second]) for first, second in itertools.combinations(subsets, 2))
        assert sorted(np.concatenate([*subsets[:3], fold.test])) == labelled.tolist()
        assert len(fold.test) / len(labelled) == pytest.approx(0.1 if fold_count == 1 else 1 / fold_count, abs=0.02)
        assert data.labels[fold.test].mean() == pytest.approx(data.labels[labelled].mean(), abs=0.06)
    if fold_count > 1:
        evaluated_rows = np.concatenate([rows for fold in split.folds for rows in (fold.test, fold.ambiguous)])
        assert sorted(evaluated_rows) == list(range(len(groups)))


def test_split_ignores_row_order():
    cases = make_clustered_cases(0)
    images = np.random.default_rng(0).integers(0, 255, (len(cases), 4, 4), dtype=np.uint8)
    forward = make_prepared_dataset(cases, images)
    backward = make_prepared_dataset(cases[::-1], images[::-1])
    assert forward.fingerprint == backward.fingerprint
    assert make_split(forward, SplitOptions()).summarise() == make_split(backward, SplitOptions()).summarise()


def test_split_depends_on_seed():
    cases = make_clustered_cases(0)
    data = make_prepared_dataset(cases, np.random.default_rng(0).integers(0, 255, (len(cases), 4, 4), dtype=np.uint8))
    first, second = (make_split(data, SplitOptions(seed=seed)).folds[0].test for seed in (0, 1))
    assert len(np.intersect1d(first, second)) < len(first) / 2


def test_duplicates_stay_together_across_patients():
    images = np.random.default_rng(0).integers(0, 255, (100, 4, 4), dtype=np.uint8)
    images[50:] = images[:50]
    data = make_prepared_dataset([Case(f"{index:03}", "ab"[index % 2], f"p{index}") for index in range(100)], images)
    split = make_split(data, SplitOptions())
    for fold in split.folds:
        assert set(fold.test % 50).isdisjoint(fold.train % 50)
    assert split.notes[0] == "Exact duplicates that were assigned to the group of the matching image: 50."


@pytest.mark.parametrize("validation_count", [0, 10, 80])
def test_official_split_drops_leaking_training_cases(validation_count):
    split_names = ["train"] * 100 + ["val"] * validation_count + ["test"] * 20
    groups = [f"p{index}" for index in range(len(split_names))]
    groups[0] = groups[-1]
    images = np.random.default_rng(0).integers(0, 255, (len(split_names), 4, 4), dtype=np.uint8)
    images[1] = images[-2]
    cases = [
        Case(f"{index:03}", "ab"[index % 2], groups[index], split_name) for index, split_name in enumerate(split_names)
    ]
    split = make_split(make_prepared_dataset(cases, images), SplitOptions())
    (fold,) = split.folds
    assert fold.test.tolist() == list(range(len(split_names) - 20, len(split_names)))
    assert sorted(np.concatenate([fold.train, fold.stop, fold.calibration])) == list(range(2, 100 + validation_count))
    assert (len(fold.train) == 98) == bool(validation_count)
    assert split.notes[-1].startswith("2 training or validation cases were dropped")


def prepare_patients(patient_count):
    pairs = itertools.product(range(patient_count), range(3))
    return make_prepared_dataset(
        [Case(f"{patient}-{index}", "ab"[patient % 2], f"p{patient}") for patient, index in pairs]
    )


def test_ten_patients_fill_both_validation_halves():
    folds = make_split(prepare_patients(10), SplitOptions()).folds
    assert all(len(fold.stop) and len(fold.calibration) for fold in folds)


@pytest.mark.parametrize("fold_count", [1, 5])
def test_rejects_three_patients(fold_count):
    with pytest.raises(UqbenchError, match="3 groups"):
        make_split(prepare_patients(3), SplitOptions(fold_count))


def test_notes_class_missing_from_folds():
    data = make_prepared_dataset([Case(str(index), "b" if index < 2 else "a", f"p{index}") for index in range(60)])
    assert "Class b has no test case in 3 of 5 folds." in make_split(data, SplitOptions()).notes
