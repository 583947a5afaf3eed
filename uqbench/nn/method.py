"""The base classes of methods and transforms, and the objects that a method receives."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from uqbench.data.contract import Traits
from uqbench.nn.images import Images, Labelled
from uqbench.nn.network import Network
from uqbench.targets.classification import compute_cross_entropy
from uqbench.task.geometry import Task
from uqbench.task.prediction import Prediction, to_numpy

Sampler = Callable[[Images], Prediction]
Calibrator = Callable[[Prediction], Prediction]
TRAINING_PARTS = ("adapt", "loss", "configure_optimizer", "training_step")
"""A method that overrides any of these affects training, and so does not share its network with other methods."""
REVISING_PARTS = ("calibrator", "fit_site_calibrator", "fit_decision_rule", "rescorer")
"""These are fitted on the predictions of validation cases, and need no network."""
SITE_PARTS = ("fit_site_network", "fit_site_calibrator")
"""A method that overrides either of these uses a site's unlabelled cases, and its results are marked."""


class Fold(Protocol):
    """One fold's training data and trained network. It contains no test case and no calibration label.

    A finished run predicts without its dataset, so read `train` and `stop`, and call `fine_tune`, only inside `keep`.
    """

    @property
    def index(self) -> int:
        """The fold's index, from 0."""

    @property
    def traits(self) -> Traits:
        """The dataset's metadata: the fields of `Dataset` other than its cases and images."""

    @property
    def task(self) -> Task:
        """The channels, classes and size that the network is built for."""

    @property
    def device(self) -> torch.device:
        """The device of the network and the images."""

    @property
    def train(self) -> Labelled:
        """The cases that the network was trained on."""

    @property
    def stop(self) -> Labelled:
        """The stopping cases, which are held out from training, and may be used to tune a setting."""

    @property
    def network(self) -> Network:
        """The trained network in evaluation mode, with an int8 body under `train.quantise`. No other run shares it."""

    @property
    def float_network(self) -> Network:
        """The network before any quantisation, for methods that need the body's weights or gradients."""

    def features(self, images: Images) -> Tensor:
        """Return the body's output `[cases, features]` for `images`. It is cached, and shared by all methods."""

    def stage_features(self, images: Images) -> list[Tensor]:
        """Return, for `images`, the channel means `[cases, channels]` of the stem and of each stage, from one pass.

        The last tensor is `features(images)`.
        """

    def member(self, number: int) -> "Fold":
        """Return this fold with the independently trained network of index `number`. Other methods share member 0."""

    def by_finding(self) -> dict[str, "Fold"]:
        """Return a two-class fold for each of several findings, by name, with the cases whose label for it is known."""

    def rng(self, *purpose: str | int) -> np.random.Generator:
        """Return a generator whose seed depends only on the run's seed, this fold and member, and `purpose`."""

    def keep(self, name: str, fit: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        """Return the tensors that the run has stored under `name`, on the CPU. If it has none, store those of `fit()`.

        Each method has a separate namespace.
        """

    def fine_tune(
        self,
        network: Network,
        after_epoch: Callable[[], None],
        *,
        cases: Labelled | None = None,
        method: "Method | None" = None,
        **settings: Any,
    ) -> None:
        """Continue training `network` in place, and call `after_epoch()` after each epoch.

        `cases` replace the training cases. The loss, optimiser and training step of `method` replace the run's.
        `settings`, such as `epochs=5`, override the run's `train` options. Weight averaging is disabled.
        """

    def report(self, **figures: Any) -> None:
        """Add `figures`, which are aggregate values such as a selected prior, to the record's diagnostics."""

    def trace(self, title: str, values: np.ndarray) -> None:
        """Save the curves `values`, of shape `[chains, draws]`, in the run directory under `title`."""

    def note(self, sentence: str) -> None:
        """Add `sentence` to the notes that are shown with the result."""

    def note_float_body(self) -> None:
        """Add a note that `float_network` is scored, if `train.quantise` is set."""

    def flag(self, words: str) -> None:
        """Mark the result on its leaderboard with `words`, such as "not converged"."""


def label_shares(labels: Tensor, task: Task) -> Tensor:
    """Convert `labels` to probabilities `[cases, *task.outcomes]`.

    labels: class indices, as in `Labelled`; or probabilities, which are returned unchanged. Both probabilities of an
        unknown finding are 0.
    task: the network's task.
    """
    if labels.is_floating_point():
        return labels
    return (labels[..., None] == torch.arange(task.outcomes[-1], device=labels.device)).float()


@dataclass(frozen=True)
class Step:
    """One training batch, after augmentation, and the functions that train on it.

    network: the network that is being trained.
    images: the batch as the network takes it, with values from 0 to 1.
    labels: as in `Labelled`, or probabilities under `train.soft_labels`. `label_shares` converts both to probabilities.
    progress: the completed fraction of training, from 0 to 1.
    backward: `backward(images, labels)` replaces the gradients with those of the loss. It takes both forms of labels.
    update: `update()` applies the optimiser to the current gradients.
    """

    network: Network
    images: Tensor
    labels: Tensor
    progress: float
    backward: Callable[[Tensor, Tensor], None]
    update: Callable[[], None]


class Method:
    """The base class of uncertainty methods. Override any of its parts, which are the functions below.

    The parts that a method overrides determine which methods it composes with. Where a part "may also take" an
    argument, it receives it by declaring a parameter of that name.

    options: the method's parsed options, an instance of `MethodSpec.options`. It is stored as `self.options`.

    A subclass may set these class attributes:

    uncertainty: the name of the headline score, where higher means more uncertain: one that every prediction has,
        such as "mutual_information", or a key of `Prediction.scores`. With None, another method of the composition
        selects it, and the default is "entropy".
    final: whether no calibrator may follow this one.
    reads_decisions: whether a final calibrator that takes `uncertainty` is fitted to that score or to the predicted
        classes. It then gets none of the cases on which a rescorer or a cutoff was fitted.
    by_finding: whether, with several findings, the sampler is fitted once for each, as a two-class problem. Otherwise
        it is fitted once, and returns all the network's logits. A loss, calibrator or rescorer always gets two classes.
    reads_features: whether its calibrator needs `Prediction.features`, which a table of outputs does not have.
    exportable: whether `export` may trace its fitted functions, and publish every array that they use. Its sampler must
        pass tensors to `Prediction.from_logits`, and its other functions must compute with `get_array_functions`. It
        is not inherited. A method that changes only the network or its training needs no such declaration.
    """

    uncertainty: str | None = None
    final: bool = False
    reads_decisions: bool = True
    by_finding: bool = False
    reads_features: bool = False
    exportable: bool = False

    def __init__(self, options: Any) -> None:
        self.options = options

    def adapt(self, network: Network) -> None:
        """Modify the new `network` in place, before it is trained."""

    def check(self, network: Network) -> None:
        """Raise `UqbenchError` if this method does not support the adapted `network`. It is called before training.

        It may also take `traits`, the dataset's metadata, and `train`, the run's `train` options.
        """

    def loss(self, logits: Tensor, labels: Tensor, progress: float) -> Tensor:
        """Return the training loss `[cases]` of `logits` `[cases, classes]` for the class indices `labels`.

        `progress` is the completed fraction of training, from 0 to 1. It may also take `features`, the body's output
        for those cases, and `network`.
        """
        losses: Tensor = compute_cross_entropy(logits, labels)
        return losses

    def configure_optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        """Return an optimiser of the trainable `parameters`, in place of `train.optimizer`.

        The schedule scales the learning rate of each parameter group. It may also take `network`, `train` (the run's
        `train` options) and `n_cases` (the number of training cases).
        """
        raise NotImplementedError

    def training_step(self, step: Step) -> None:
        """Train on the batch in `step`. The training curves show the loss of the first call of `step.backward`."""
        step.backward(step.images, step.labels)
        step.update()

    def sampler(self, fold: Fold) -> Sampler:
        """Fit to `fold`, and return a function from images to their prediction. A composition has only one sampler."""
        make_prediction = fold.traits.target.make_prediction
        return lambda images: make_prediction(to_numpy(fold.network.head(fold.features(images))))

    def wrap(self, fold: Fold, inner: Callable[[Fold], Sampler]) -> Sampler:
        """Return a sampler for `fold` that builds on the composition's other one. `inner(fold)` fits that sampler."""
        return inner(fold)

    def calibrator(self, prediction: Prediction, labels: np.ndarray) -> Calibrator:
        """Fit to the `prediction` and `labels` of held-out cases, and return a function that revises a prediction.

        It may also take `groups` (integers that are equal for one patient's cases), `fitted` (the `figures` that this
        calibrator reported, when a finished run predicts; otherwise none), `uncertainty` (the name of the headline
        score), `traits` (the dataset's metadata) and `finding_count` (the number of findings, each of which has a
        separate calibrator; or 1).
        """
        return lambda prediction: prediction

    def fit_decision_rule(self, prediction: Prediction, labels: np.ndarray) -> Calibrator:
        """Fit to the `prediction` and `labels` of held-out cases, and return a function that sets a `cutoff`.

        It runs after every calibrator that is not `final`, and replaces the default cutoff of a finding. It may also
        take `groups`, `traits` and `finding_count`, as `calibrator` does.
        """
        return lambda prediction: prediction

    def fit_site_calibrator(self, prediction: Prediction, reference: Prediction, labels: np.ndarray) -> Calibrator:
        """Fit to the `prediction` of a site's unlabelled cases, and return a function that revises a prediction there.

        `reference` and `labels` are those of the model's own validation cases. Both predictions have passed every
        calibrator that is not `final`. The later methods are fitted on the reference, so no label of the site is used.
        It may also take `groups` and `reference_groups` (integers that are equal for one patient's cases), and
        `traits`.
        """
        return lambda prediction: prediction

    def fit_site_network(self, network: Network, images: Images) -> None:
        """Change the parameters or buffers of `network` in place, to suit a site's unlabelled `images`.

        `network` is a copy of a trained one, and is frozen afterwards, so no prediction depends on its batch.
        """

    def rescorer(self, prediction: Prediction, uncertainty: str) -> Calibrator:
        """Fit to the validation cases' `prediction`, and return a function that adds this method's headline score.

        It gets no labels. `uncertainty` names the other methods' headline score. It runs after every calibrator that
        is not `final`.
        """
        return lambda prediction: prediction

    def has(self, part: str) -> bool:
        """Return whether this method overrides `part`, such as "loss".

        Override it if an option disables a part, so that the method then shares its network with others.
        """
        return getattr(type(self), part) is not getattr(Method, part)


def find_overriding_method(part: str, methods: Iterable[Method]) -> Method | None:
    """Return the first of `methods` that overrides `part`, or None."""
    return next((method for method in methods if method.has(part)), None)


class Transform:
    """The base class of transforms that change training batches on the device.

    Draw random numbers from torch's global generator, which uqbench seeds.

    options: the transform's parsed options, an instance of `TransformSpec.options`. It is stored as `self.options`.
    """

    def __init__(self, options: Any) -> None:
        self.options = options

    def fit(self, train: Labelled, task: Task) -> None:
        """Fit to `train`, one fold's training cases. `task` is what the network is built for."""

    def __call__(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the transformed `images` and `labels` of one batch.

        Images are as the network takes them, with values from 0 to 1, and labels are as in `Labelled`. It may also
        take `progress`, the completed fraction of training, from 0 to 1.
        """
        raise NotImplementedError
