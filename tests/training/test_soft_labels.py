"""Training on readers' votes as soft labels."""

import dataclasses

import numpy as np
import pytest
import torch
from support import build_engine_and_fold, make_prepared_dataset, read_csv

from uqbench import UqbenchError
from uqbench.config.core_options import SplitOptions
from uqbench.data import Case, Dataset
from uqbench.data.split import make_split, select_soft_label_rows, select_training_rows
from uqbench.training.trainer import Trainer
from uqbench_plugins.baresnet.lidc.dataset import compute_vote_fractions

pytestmark = pytest.mark.slow


def make_cases(seed, has_test_split=False):
    """Return 1 to 3 cases for each of 150 patients. A third of the cases are unlabelled."""
    rng = np.random.default_rng(seed)
    cases = []
    for patient in range(150):
        split_name = "test" if has_test_split and patient % 5 == 0 else None
        for index in range(rng.integers(1, 4)):
            cases.append(Case(f"{patient}-{index}", ["a", "b", None][rng.integers(3)], f"p{patient}", split_name))
    return cases


@pytest.mark.parametrize("fraction", [1, 0.5])
@pytest.mark.parametrize("folds", [None, 1, 3])
@pytest.mark.parametrize("seed", range(3))
def test_soft_cases_exclude_held_out_patients(seed, folds, fraction):
    cases = [dataclasses.replace(case, votes=(0.5, 0.5)) for case in make_cases(seed, has_test_split=True)]
    data = make_prepared_dataset(cases)
    split = make_split(data, SplitOptions(folds))
    groups = np.array(data.groups)
    for fold_index, fold in enumerate(split.folds):
        train_rows = select_training_rows(data, split, fold_index, fraction)
        extra_rows = select_soft_label_rows(data, split, fold_index, train_rows)
        held_out_rows = np.concatenate([fold.validation, fold.test, fold.ambiguous])
        assert not set(groups[extra_rows]) & set(groups[held_out_rows])
        unlabelled_training_rows = np.flatnonzero(np.isin(groups, groups[train_rows]) & (data.labels < 0))
        assert set(unlabelled_training_rows) <= set(extra_rows)
        assert (len(extra_rows) > len(unlabelled_training_rows)) == (folds == 3 and fraction == 1)


def test_loss_matches_torch_soft_cross_entropy():
    engine, fold = build_engine_and_fold(settings={"data.classes": 3, "train.class_weights": True})
    trainer = Trainer(fold.network, fold.spec.data, engine.plan.train, engine.hardware, 0)
    logits = torch.randn(9, 3)
    targets = torch.rand(9, 3).softmax(1)
    expected = torch.nn.functional.cross_entropy(logits, targets, trainer.objective.class_weights)
    torch.testing.assert_close(trainer.objective._compute_metrics(logits, None, targets, 1.0)[0], expected)


@pytest.mark.parametrize("transforms", [[], ["elastic"]])
@pytest.mark.parametrize(("soft_labels", "expected_probability"), [("ambiguous", 1.0), ("all", 0.8)])
def test_network_learns_the_vote_fractions(toy, soft_labels, expected_probability, transforms):
    brightness_by_label = {"a": 20, None: 120, "b": 220}
    votes_by_label = {"a": (1, 0), None: (0.7, 0.3), "b": (0.2, 0.8)}
    cases = [dataclasses.replace(case, votes=votes_by_label[case.label]) for case in make_cases(0)]
    images = np.array([brightness_by_label[case.label] for case in cases])[:, None, None]
    images = images + np.random.default_rng(0).normal(0, 5, (len(cases), 28, 28))
    data = Dataset(cases=cases, images=images, classes=("a", "b"), size=28)
    settings = {"train.soft_labels": soft_labels, "model.dropout": 0}
    result = toy(data=data, epochs=25, settings=settings, transforms=transforms)
    ambiguous_rows = read_csv(result.run_dir / "ambiguous.csv")
    class_b_rows = [row for row in read_csv(result.run_dir / "predictions.csv") if row["label"] == "b"]
    assert np.mean([float(row["p_b"]) for row in ambiguous_rows]) == pytest.approx(0.3, abs=0.07)
    assert np.mean([float(row["p_b"]) for row in class_b_rows]) == pytest.approx(expected_probability, abs=0.07)


def test_soft_labels_require_votes(toy):
    with pytest.raises(UqbenchError, match="blobs has none"):
        toy(settings={"train.soft_labels": "all"})


@pytest.mark.parametrize("votes", [(1,), (2, 1), (1.5, -0.5)])
def test_rejects_votes_that_are_not_probabilities(votes):
    with pytest.raises(UqbenchError, match="the votes of x"):
        make_prepared_dataset([Case("x", "a", votes=votes)])


@pytest.mark.parametrize(("ratings", "expected"), [([3], (0.5, 0.5)), ([1, 2], (1, 0)), ([2, 3, 4, 5], (0.375, 0.625))])
def test_rating_3_is_half_a_vote_for_each_class(ratings, expected):
    assert compute_vote_fractions(ratings) == expected
