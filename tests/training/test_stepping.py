"""A trainer that is advanced step by step."""

import itertools

import pytest
import torch
from support import build_engine_and_fold

SETTINGS = {"train.epochs": 2, "train.average": 1.0, "model.dropout": 0.5}


def create_trainer(member_index=0, settings=None):
    """Return a trainer whose steps draw from torch's generator, for dropout."""
    engine, _ = build_engine_and_fold(settings=SETTINGS | (settings or {}))
    return engine.network_store.start_training(engine.make_train_spec(0, member_index))[1]


def iterate_steps(trainer):
    """Train to the end, and yield after each call of the trainer."""
    while not trainer.is_finished:
        step_count = trainer.begin_epoch()
        yield
        for _ in range(step_count):
            trainer.step()
            yield
        trainer.end_epoch()
        yield
    trainer.finish()


def test_interleaved_trainers_match_separate_runs():
    arguments = [(0, {}), (1, {"train.batch_size": 20})]
    interleaved = list(itertools.starmap(create_trainer, arguments))
    for _ in itertools.zip_longest(*map(iterate_steps, interleaved)):
        torch.rand(1)
    for actual, expected in zip(interleaved, itertools.starmap(create_trainer, arguments), strict=True):
        expected.run("test", lambda metrics: None)
        torch.testing.assert_close(actual.network.state_dict(), expected.network.state_dict(), rtol=0, atol=0)
        assert actual.state.history[-1]["stop_loss"] == expected.state.history[-1]["stop_loss"]


def test_stepping_leaves_the_global_generator_unchanged():
    trainer = create_trainer()
    initial_state = torch.get_rng_state()
    for _ in iterate_steps(trainer):
        assert torch.equal(torch.get_rng_state(), initial_state)


def test_step_requires_an_epoch_in_progress():
    with pytest.raises(RuntimeError, match="Call begin_epoch first"):
        create_trainer().step()


def test_end_epoch_requires_all_steps():
    trainer = create_trainer()
    step_count = trainer.begin_epoch()
    trainer.step()
    with pytest.raises(RuntimeError, match=f"after 1 of {step_count} steps"):
        trainer.end_epoch()
