"""Methods that override the loss, the optimiser or the training step."""

import copy

import numpy as np
import pytest
import torch
from support import build_engine_and_fold, read_probabilities

import uqbench
from uqbench.nn import Method
from uqbench.training.trainer import Trainer


def make_trainer(method, settings=None):
    engine, fold = build_engine_and_fold(settings={"train.precision": "fp32", **(settings or {})})
    return Trainer(
        engine.factory.build(0, skip_pretrained=False), fold.spec.data, engine.plan.train, engine.hardware, 0, [method]
    )


@pytest.mark.parametrize("labels", [torch.zeros(6, dtype=torch.long), torch.full((6, 2), 0.5)], ids=["hard", "soft"])
def test_loss_receives_features_and_network(labels):
    class FeatureNormLoss(Method):
        def loss(self, logits, labels, progress, network, features):
            torch.testing.assert_close(network.head(features), logits)
            return features.square().sum(1)

    trainer = make_trainer(FeatureNormLoss(None), {"model.dropout": 0})
    trainer._compute_gradients(torch.rand(6, 1, 28, 28), labels, 0)
    assert trainer.network.body[0][0].weight.grad.abs().sum() > 0
    features = trainer.data.stop.images.map(trainer.network.eval().features)
    stop_loss = trainer.objective.evaluate_cases(trainer.data.stop)[0]
    assert stop_loss.item() == pytest.approx(features.square().sum(1).mean().item())


def test_schedule_preserves_relative_group_rates():
    class HeadOnlyOptimizer(Method):
        def configure_optimizer(self, parameters, network, train, n_cases):
            assert n_cases == 192
            groups = [{"params": network.head.parameters()}, {"params": network.body.parameters(), "lr": 0.0}]
            return torch.optim.SGD(groups, lr=10 * train.lr)

    trainer = make_trainer(HeadOnlyOptimizer(None))
    initial_network = copy.deepcopy(trainer.network)
    trainer.run("test", lambda metrics: None)
    assert torch.equal(initial_network.body[0][0].weight, trainer.network.body[0][0].weight)
    assert not torch.equal(initial_network.head[1].weight, trainer.network.head[1].weight)
    assert trainer.optimizer.param_groups[0]["lr"] == pytest.approx(10 * trainer.state.history[-1]["lr"])


def test_custom_step_gets_unscaled_gradients():
    gradients = []

    class TwoBackwardPasses(Method):
        def training_step(self, step):
            step.backward(step.images, 1 - step.labels)
            step.backward(step.images, step.labels)
            gradients.append(step.network.head[1].weight.grad.clone())
            step.update()

    batch = (torch.rand(6, 1, 28, 28), torch.arange(6) % 2)
    weights = []
    for method, is_scaled in ((TwoBackwardPasses(None), False), (TwoBackwardPasses(None), True), (Method(None), False)):
        trainer = make_trainer(method, {"model.dropout": 0, "train.optimizer": "sgd"})
        trainer.scaler = torch.amp.GradScaler("cpu", enabled=is_scaled)
        trainer.train_on_batch(*batch, 0.1, 0)
        weights.append(trainer.network.head[1].weight)
    torch.testing.assert_close(*gradients)
    torch.testing.assert_close(weights[:2], weights[1:])


class FlippedLabels(Method):
    def training_step(self, step):
        step.backward(step.images, 1 - step.labels)
        step.update()


class CollidingNames(Method):
    """Has helper and parameter names that uqbench must not mistake for parts or optional arguments."""

    def step(self):
        raise AssertionError

    optimizer = step

    def loss(self, logits, features, network):
        return super().loss(logits, features, network)


def test_only_overridden_parts_change_the_network(toy):
    baseline_result = toy()
    assert baseline_result.metrics["accuracy"]["value"] > 0.7
    assert toy(FlippedLabels).metrics["accuracy"]["value"] < 0.3
    assert (read_probabilities(toy(CollidingNames)) == read_probabilities(baseline_result)).all()


def test_rejects_two_custom_training_steps(toy):
    with pytest.raises(uqbench.UqbenchError, match="both replace the training step"):
        toy([FlippedLabels, uqbench.MethodSpec("again", "", FlippedLabels)])


@pytest.mark.parametrize("indexer", [[5, 2, 2], slice(9, 3, -2), np.arange(192) % 50 == 0, torch.tensor([7, 1])])
def test_take_selects_labelled_cases(indexer):
    train = build_engine_and_fold()[1].train
    subset = train.take(indexer)
    indices = torch.tensor(np.arange(len(train))[indexer].copy())
    assert torch.equal(subset.images.batch(torch.arange(len(subset))), train.images.batch(indices))
    assert subset.labels.tolist() == train.labels[indices].tolist()
    assert subset.groups.tolist() == train.groups[indices].tolist()


def test_fine_tune_uses_the_given_cases_and_method():
    fold = build_engine_and_fold()[1]
    network = copy.deepcopy(fold.network)
    class_0_cases = fold.train.take(fold.train.labels == 0)
    fold.fine_tune(network, lambda: None, cases=class_0_cases, method=FlippedLabels(None), epochs=8, lr=0.1)
    assert class_0_cases.images.map(network).argmax(1).tolist() == [1] * len(class_0_cases)
