"""Presents a multi-label fold as one binary fold per finding, for methods that are written for two classes."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from uqbench.nn.images import Images, Labelled
from uqbench.nn.method import Fold, Method, Sampler
from uqbench.nn.network import Network
from uqbench.task.labels import STATES
from uqbench.task.prediction import Prediction
from uqbench.util.errors import UqbenchError


class _LogitSelector(nn.Module):
    """Selects a slice of the last axis of the logits."""

    def __init__(self, logit_slice: slice) -> None:
        super().__init__()
        self.logit_slice = logit_slice

    def forward(self, logits: Tensor) -> Tensor:
        return logits[..., self.logit_slice]


class FindingFold:
    """The `Fold` of one finding of `parent_fold`.

    It has no `__getattr__`, so that an attribute added to `Fold` cannot silently return the values of all findings.
    """

    def __init__(self, parent_fold: Fold, finding_index: int) -> None:
        self._parent_fold = parent_fold
        self._finding_index = finding_index
        self._finding_name = parent_fold.traits.classes[finding_index]
        self.traits = parent_fold.traits.of_one_finding()
        self.task = dataclasses.replace(parent_fold.task, classes=2, names=STATES, findings=False)
        self._subset_sources: dict[Images, tuple[Images, Tensor]] = {}
        """For each subset of images, the parent's images and the mask that selects it. Features come from those."""

    @property
    def index(self) -> int:
        return self._parent_fold.index

    @property
    def device(self) -> torch.device:
        return self._parent_fold.device

    def by_finding(self) -> dict[str, Fold]:
        return {}

    def trace(self, title: str, values: np.ndarray) -> None:
        self._parent_fold.trace(title, values)

    def note(self, sentence: str) -> None:
        self._parent_fold.note(sentence)

    def note_float_body(self) -> None:
        self._parent_fold.note_float_body()

    def flag(self, words: str) -> None:
        self._parent_fold.flag(words)

    def _select_labelled_cases(self, cases: Labelled) -> Labelled:
        """Return the cases that have a label for this finding, with only that label."""
        labels = cases.labels[:, self._finding_index]
        labelled_mask = labels >= 0
        finding_cases = dataclasses.replace(cases, labels=labels)
        if not labelled_mask.all():
            finding_cases = finding_cases.take(labelled_mask)
            self._subset_sources[finding_cases.images] = (cases.images, labelled_mask)
        return finding_cases

    @functools.cached_property
    def train(self) -> Labelled:
        return self._select_labelled_cases(self._parent_fold.train)

    @functools.cached_property
    def stop(self) -> Labelled:
        return self._select_labelled_cases(self._parent_fold.stop)

    def _build_binary_network(self, network: Network) -> Network:
        """Return a network that shares the body of `network`, and outputs only this finding's two logits."""
        logit_slice = slice(2 * self._finding_index, 2 * self._finding_index + 2)
        last_layer = network.head[-1]
        if type(last_layer) is nn.Linear:
            last_layer = copy.deepcopy(last_layer)
            last_layer.weight = nn.Parameter(last_layer.weight[logit_slice])
            last_layer.out_features = 2
            if last_layer.bias is not None:
                last_layer.bias = nn.Parameter(last_layer.bias[logit_slice])
        else:
            last_layer = nn.Sequential(last_layer, _LogitSelector(logit_slice))
        head = nn.Sequential(*network.head[:-1], last_layer)
        binary_network = Network(self.task, network.body, head, network.stages, network.dense)
        binary_network.mean = network.mean
        binary_network.deviation = network.deviation
        binary_network.half_type = network.half_type
        return binary_network.eval()

    @functools.cached_property
    def network(self) -> Network:
        return self._build_binary_network(self._parent_fold.network)

    @functools.cached_property
    def float_network(self) -> Network:
        return self._build_binary_network(self._parent_fold.float_network)

    def features(self, images: Images) -> Tensor:
        return self.stage_features(images)[-1]

    def stage_features(self, images: Images) -> list[Tensor]:
        parent_images, selection = self._subset_sources.get(images, (images, slice(None)))
        return [features[selection] for features in self._parent_fold.stage_features(parent_images)]

    def member(self, number: int) -> "FindingFold":
        return FindingFold(self._parent_fold.member(number), self._finding_index)

    def rng(self, *purpose: str | int) -> np.random.Generator:
        return self._parent_fold.rng(self._finding_index, *purpose)

    def keep(self, name: str, fit: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        return self._parent_fold.keep(f"{name}-{self._finding_index}", fit)

    def report(self, **figures: Any) -> None:
        self._parent_fold.report(finding=self._finding_name, **figures)

    def fine_tune(self, network: Network, after_epoch: Callable[[], None], **settings: Any) -> None:
        if settings.get("cases") is None:
            settings["cases"] = self.train
        self._parent_fold.fine_tune(network, after_epoch, **settings)


def split_by_finding(fold: Fold) -> dict[str, Fold]:
    """Return the fold of each finding by name, or an empty dict if the cases have one label."""
    names = fold.traits.classes if fold.traits.findings else ()
    return {name: FindingFold(fold, index) for index, name in enumerate(names)}


def fit_sampler_by_finding(fit_sampler: Callable[[Fold], Sampler], fold: Fold) -> Sampler:
    """Call `fit_sampler` for each finding, or once if the cases have one label, and return the combined sampler.

    A finding needs positive and negative training cases and a labelled stopping case. Otherwise it keeps the
    network's prediction, and takes the mean of the fitted findings' scores.
    """
    finding_folds = fold.by_finding()
    if not finding_folds:
        return fit_sampler(fold)

    def compute_fittable_mask() -> dict[str, Tensor]:
        train_labels = fold.train.labels
        stop_labels = fold.stop.labels
        return {"findings": (train_labels == 0).any(0) & (train_labels == 1).any(0) & (stop_labels >= 0).any(0)}

    fittable_mask = fold.keep("findings", compute_fittable_mask)["findings"].tolist()
    is_fittable = dict(zip(finding_folds, fittable_mask, strict=True))
    if not any(fittable_mask):
        raise UqbenchError(f"In fold {fold.index + 1}, no finding has both positive and negative training cases.")
    samplers = {
        name: fit_sampler(finding_fold) if is_fittable[name] else Method(None).sampler(finding_fold)
        for name, finding_fold in finding_folds.items()
    }

    @torch.no_grad()
    def sample(images: Images) -> Prediction:
        predictions = {name: sampler(images) for name, sampler in samplers.items()}
        score_names = {score_name for prediction in predictions.values() for score_name in prediction.scores}
        for score_name in score_names:
            fitted_scores = [predictions[name].scores[score_name] for name in samplers if is_fittable[name]]
            mean_score = np.mean(fitted_scores, axis=0)
            for name in samplers:
                if not is_fittable[name]:
                    predictions[name] = predictions[name].with_scores(**{score_name: mean_score})
        return Prediction.of_findings(predictions)

    return sample
