"""The training loop, which can also be advanced one step at a time."""

import contextlib
import copy
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uqbench.config.core_options import TrainOptions
from uqbench.nn.images import draw_warps
from uqbench.nn.method import Method, Step, Transform, find_overriding_method
from uqbench.nn.network import Network
from uqbench.training.data import TrainingData
from uqbench.training.device import DeviceConfig, RandomStream, is_out_of_memory
from uqbench.training.objective import get_objective_class
from uqbench.util import files, progress
from uqbench.util.callbacks import call_with_supported_kwargs
from uqbench.util.errors import UqbenchError

EpochMetrics = dict[str, float]
"""An epoch's number from 1, its losses and accuracies, its last learning rate and its duration in seconds."""
_MIN_DERIVED_EPOCHS = 4
_MAX_DERIVED_EPOCHS = 60
_INITIAL_RATE_FACTOR = 0.04
"""The fraction of the peak learning rate at which the one-cycle schedule starts."""
WARM_UP_FRACTION = 0.25
PLATEAU_EPOCHS = 5
CHECKPOINT_SECONDS = 2.0


@dataclass
class _TrainingState:
    """What a checkpoint holds beside the weights, the optimiser and the loss scaler."""

    history: list[EpochMetrics] = field(default_factory=list)
    final_weights: dict[str, Tensor] | None = None
    """The weights to end with, if not the last: the best so far, or the mean so far."""
    best_loss: float = math.inf
    stalled_epoch_count: int = 0
    plateau_factor: float = 1.0
    micro_batch_count: int = 0
    """The number of micro-batches in a batch if the device ran out of memory, and otherwise 0."""


@dataclass
class _Epoch:
    """The epoch in progress. Its tensors are on the device."""

    index: int
    random_stream: RandomStream
    batch_indices: Sequence[Tensor]
    batch_warps: Sequence[Tensor]
    metric_sums: Tensor
    """The objective's metrics, each summed over the cases so far."""
    step_index: int = 0
    learning_rate: float = 0.0
    seconds: float = 0.0
    """The time spent in this trainer's own calls, which excludes that of interleaved trainers."""

    @contextlib.contextmanager
    def resume(self) -> Iterator[None]:
        """Draw from this epoch's random stream with gradients enabled, and add the elapsed time to `seconds`."""
        start_time = time.perf_counter()
        with self.random_stream.activate(), torch.enable_grad():
            yield
        self.seconds += time.perf_counter() - start_time


def count_epochs(options: TrainOptions, case_count: int) -> int:
    """Return the number of epochs that `options` give for `case_count` training cases."""
    if options.epochs:
        return options.epochs
    count = max(1, round(options.steps / math.ceil(case_count / options.batch_size)))
    return min(_MAX_DERIVED_EPOCHS, max(_MIN_DERIVED_EPOCHS, count)) if options.bounded else count


def compute_learning_rate_factor(schedule: str, completed_fraction: float) -> float:
    """Return the fraction of the peak learning rate after `completed_fraction` of the training."""
    if schedule == "one-cycle":
        if completed_fraction < WARM_UP_FRACTION:
            cosine = math.cos(math.pi * completed_fraction / WARM_UP_FRACTION)
            return _INITIAL_RATE_FACTOR + (1 - _INITIAL_RATE_FACTOR) * (1 - cosine) / 2
        completed_fraction = (completed_fraction - WARM_UP_FRACTION) / (1 - WARM_UP_FRACTION)
    return (1 + math.cos(math.pi * completed_fraction)) / 2 if schedule in ("one-cycle", "cosine") else 1.0


class Trainer:
    """Trains one network. `run` does all of it, and is equivalent to:

        while not trainer.is_finished:
            for _ in range(trainer.begin_epoch()):
                trainer.step()
            trainer.end_epoch()
        trainer.finish()

    Each epoch has its own random stream. So the weights are the same if other trainers run between these calls, and if
    training resumes from a checkpoint. The first of `methods` with a loss, an optimiser or a training step provides it.
    """

    def __init__(
        self,
        network: Network,
        data: TrainingData,
        options: TrainOptions,
        hardware: DeviceConfig,
        seed: int,
        methods: Sequence[Method] = (),
        transforms: Sequence[Transform] = (),
    ) -> None:
        self.network = network
        self.data = data
        self.options = options
        self.hardware = hardware
        self.seed = seed
        self.transforms = transforms
        self.name = "the network"
        self.images = data.soft.images if data.soft else data.train.images
        self.randomisation = randomisation = data.randomisation if options.augment else None
        if randomisation:
            self.images = self.images.changed(lambda images, rows: randomisation.change_intensities(images))
        self.targets = data.soft.targets if data.soft else data.train.labels
        self.epochs = count_epochs(options, len(self.images))
        loss_method = find_overriding_method("loss", methods)
        objective_class = get_objective_class(data.target)
        self.objective = objective_class(network, data.target, loss_method, data.train.labels, options.class_weights)
        self._step_method = find_overriding_method("training_step", methods)
        parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        if method := find_overriding_method("configure_optimizer", methods):
            self.optimizer = call_with_supported_kwargs(
                method.configure_optimizer, parameters, network=network, train=options, n_cases=len(self.images)
            )
        else:
            self.optimizer = _create_optimizer(parameters, options, hardware)
        self._relative_rates = [group["lr"] / options.lr for group in self.optimizer.param_groups]
        self.scaler = torch.amp.GradScaler(hardware.device.type, enabled=network.half_type == torch.float16)
        self.state = _TrainingState()
        batch_pixel_count = min(options.batch_size, len(self.images)) * network.task.geometry.pixels
        self.micro_batch_count = hardware.count_micro_batches(batch_pixel_count)
        self._current_epoch: _Epoch | None = None

    @property
    def splits_batches(self) -> bool:
        """Whether a trainable batch norm layer runs on micro-batches, which makes the weights depend on memory size."""
        return self.micro_batch_count > 1 and any(
            isinstance(layer, torch.nn.modules.batchnorm._BatchNorm)
            and (not layer.affine or layer.weight.requires_grad)
            for layer in self.network.modules()
        )

    @property
    def is_finished(self) -> bool:
        """Whether the last epoch has ended, or early stopping applies."""
        return len(self.state.history) >= self.epochs or 0 < self.options.patience <= self.state.stalled_epoch_count

    def run(self, name: str, after_epoch: Callable[[EpochMetrics], None], checkpoint: Path | None = None) -> None:
        """Train to the end, and leave the network in evaluation mode. The metrics are in `state.history`.

        name: of the network, for messages.
        after_epoch: receives each epoch's metrics, including those of epochs that `checkpoint` holds.
        checkpoint: a file to resume from if it exists, and to update periodically.
        """
        self.name = name
        if checkpoint and checkpoint.exists():
            self.load_checkpoint(checkpoint)
        history = self.state.history
        last_save_time = time.monotonic()
        with progress.bar(f"Training {name}", self.epochs) as advance:
            for metrics in history:
                after_epoch(metrics)
                advance()
            while not self.is_finished:
                metrics = self.run_epoch(len(history))
                after_epoch(metrics)
                is_save_due = time.monotonic() - last_save_time > CHECKPOINT_SECONDS
                if checkpoint and is_save_due and len(history) < self.epochs:
                    self.save_checkpoint(checkpoint)
                    last_save_time = time.monotonic()
                advance(f"loss {metrics['train_loss']:.3f}, stopping loss {metrics['stop_loss']:.3f}")
        self.finish()

    def run_epoch(self, epoch_index: int) -> EpochMetrics:
        """Run all of epoch `epoch_index`, and return its metrics."""
        step_count = self.begin_epoch(epoch_index)
        with self._get_current_epoch().random_stream.activate():  # Once, so that no step swaps generator states.
            for _ in range(step_count):
                self.step()
        return self.end_epoch()

    def begin_epoch(self, epoch_index: int | None = None) -> int:
        """Upload the case order and the warps of epoch `epoch_index`, by default the next. Return its step count."""
        start_time = time.perf_counter()
        if epoch_index is None:
            epoch_index = len(self.state.history)
        device = self.hardware.device
        case_count = len(self.images)
        seed = files.derive_seed(self.seed, epoch_index)
        rng = np.random.default_rng(seed)
        # Batches of near-equal size use every case, and never give batch norm a single image.
        step_count = min(math.ceil(case_count / self.options.batch_size), case_count // 2)
        case_order = torch.from_numpy(rng.permutation(case_count)).to(device)
        warps = draw_warps(self.data.augmentation, case_count, rng, self.data.volume)
        if self.randomisation:
            warps = warps @ self.randomisation.draw_zooms(case_count, warps.shape[-1] - 1, rng)
        self.network.train()
        self._current_epoch = _Epoch(
            epoch_index,
            RandomStream(self.hardware, seed),
            case_order.tensor_split(step_count),
            warps.to(device).tensor_split(step_count),
            metric_sums=torch.zeros(len(self.objective.metric_names), device=device),
            seconds=time.perf_counter() - start_time,
        )
        return step_count

    def step(self) -> None:
        """Queue the epoch's next training step on the device, without waiting for its result."""
        epoch = self._get_current_epoch()
        options = self.options
        case_indices = epoch.batch_indices[epoch.step_index]
        warps = epoch.batch_warps[epoch.step_index] if options.augment else None
        completed_fraction = (epoch.index + (epoch.step_index + 0.5) / len(epoch.batch_indices)) / self.epochs
        rate_factor = compute_learning_rate_factor(options.schedule, completed_fraction)
        epoch.learning_rate = options.lr * self.state.plateau_factor * rate_factor
        with epoch.resume():
            images = self.images.batch(case_indices, warps)
            batch_metrics = self.train_on_batch(
                images, self.targets[case_indices], epoch.learning_rate, completed_fraction
            )
            epoch.metric_sums += len(case_indices) * batch_metrics
        epoch.step_index += 1

    def end_epoch(self) -> EpochMetrics:
        """Evaluate the stopping cases, and record and return the epoch's metrics. Only this waits for the device."""
        epoch = self._get_current_epoch()
        if epoch.step_index != len(epoch.batch_indices):
            raise RuntimeError(f"end_epoch was called after {epoch.step_index} of {len(epoch.batch_indices)} steps.")
        with epoch.resume():
            stop_metrics = self.hardware.retry_on_out_of_memory(lambda: self.objective.evaluate_cases(self.data.stop))
            values = torch.cat([epoch.metric_sums / len(self.images), stop_metrics]).tolist()
        self._current_epoch = None
        names = [f"{split}_{name}" for split in ("train", "stop") for name in self.objective.metric_names]
        metrics = {
            "epoch": epoch.index + 1,
            **dict(zip(names, values, strict=True)),
            "lr": epoch.learning_rate,
            "seconds": epoch.seconds,
        }
        if not all(map(math.isfinite, metrics.values())):
            raise UqbenchError(
                f"Training of {self.name} diverged in epoch {epoch.index + 1}: the loss is not finite. "
                "Lower the rate with --set train.lr=..."
            )
        self._record_epoch(metrics)
        return metrics

    def finish(self) -> None:
        """Load the best or the averaged weights, if there are any, and put the network in evaluation mode."""
        if self.state.final_weights is not None:
            self.network.load_state_dict(self.state.final_weights)
        self.network.eval().zero_grad()

    def _get_current_epoch(self) -> _Epoch:
        if self._current_epoch is None:
            raise RuntimeError("No epoch is in progress. Call begin_epoch first.")
        return self._current_epoch

    def train_on_batch(self, images: Tensor, labels: Tensor, learning_rate: float, completed_fraction: float) -> Tensor:
        """Update the weights on one batch, and return its objective's metrics on the device."""
        for transform in self.transforms:
            labels = self.objective.sample_hard_labels(labels)
            images, labels = call_with_supported_kwargs(transform, images, labels, progress=completed_fraction)
        for group, relative_rate in zip(self.optimizer.param_groups, self._relative_rates, strict=True):
            group["lr"] = learning_rate * relative_rate
        pass_metrics = []

        def backward(images: Tensor, labels: Tensor) -> None:
            pass_metrics.append(self._compute_gradients_within_memory(images, labels, completed_fraction))
            self._scale_gradients(-1)

        def update() -> None:
            self._scale_gradients(1)
            self.scaler.step(self.optimizer)
            self.scaler.update()

        method = self._step_method or Method(None)
        method.training_step(Step(self.network, images, labels, completed_fraction, backward, update))
        if not pass_metrics:
            raise UqbenchError(f"{type(method).__name__}.training_step must call step.backward.")
        return pass_metrics[0]

    def _scale_gradients(self, exponent: int) -> None:
        """Multiply the gradients by the fp16 loss scale to the power `exponent`. A method's step sees them unscaled."""
        if self._step_method and self.scaler.is_enabled():
            factor = self.scaler.scale(torch.ones((), device=self.hardware.device)) ** exponent
            gradients = [parameter.grad for parameter in self.network.parameters() if parameter.grad is not None]
            torch._foreach_mul_(gradients, factor)

    def _compute_gradients_within_memory(self, images: Tensor, labels: Tensor, completed_fraction: float) -> Tensor:
        """Call `_compute_gradients`, and double the number of micro-batches each time that it runs out of memory."""
        while True:
            try:
                return self._compute_gradients(images, labels, completed_fraction)
            except RuntimeError as error:
                if self.hardware.is_shared or not is_out_of_memory(error):
                    raise
                if len(images) < 4 * self.micro_batch_count:  # Twice as many would have fewer than 2 images each.
                    raise UqbenchError(
                        "The device ran out of memory on a micro-batch of two images. Lower train.size."
                    ) from None
                self.micro_batch_count *= 2
                self.state.micro_batch_count = self.micro_batch_count
                progress.warn(
                    f"Out of memory; splitting each batch into {self.micro_batch_count} micro-batches, "
                    "which changes batch norm's statistics."
                )

    def _compute_gradients(self, images: Tensor, labels: Tensor, completed_fraction: float) -> Tensor:
        """Set the weights' gradients for one batch, and return its objective's metrics on the device."""
        self.optimizer.zero_grad()
        batch_metrics = images.new_zeros(len(self.objective.metric_names))
        count = max(1, min(self.micro_batch_count, len(images) // 2))
        for micro_images, micro_labels in zip(images.tensor_split(count), labels.tensor_split(count), strict=True):
            metrics, penalty = self.objective.evaluate_batch(micro_images, micro_labels, completed_fraction)
            fraction = len(micro_images) / len(images)
            self.scaler.scale(fraction * (metrics[0] + penalty)).backward()
            batch_metrics += fraction * metrics.detach()
        return batch_metrics

    def _record_epoch(self, metrics: EpochMetrics) -> None:
        """Append `metrics` to the history, and update weight averaging, early stopping and the plateau schedule."""
        state = self.state
        state.history.append(metrics)
        averaged_count = int(metrics["epoch"]) - self.epochs + math.ceil(self.options.average * self.epochs)
        if averaged_count > 0:
            state.final_weights = _update_mean_weights(state.final_weights, self.network.state_dict(), averaged_count)
        if metrics["stop_loss"] < state.best_loss:
            state.best_loss = metrics["stop_loss"]
            state.stalled_epoch_count = 0
            if self.options.patience:
                state.final_weights = copy.deepcopy(self.network.state_dict())
        else:
            state.stalled_epoch_count += 1
            if self.options.schedule == "plateau" and state.stalled_epoch_count % PLATEAU_EPOCHS == 0:
                state.plateau_factor *= self.options.plateau_factor

    def _get_stateful_components(self) -> dict[str, Any]:
        return {"network": self.network, "optimizer": self.optimizer, "scaler": self.scaler}

    def save_checkpoint(self, path: Path) -> None:
        """Write all that `load_checkpoint` needs to `path`. Call it between epochs."""
        content = {name: component.state_dict() for name, component in self._get_stateful_components().items()}
        with files.staged(path) as temporary_path, temporary_path.open("wb") as file:
            torch.save(content | {"state": vars(self.state)}, file)

    def load_checkpoint(self, path: Path) -> None:
        """Continue from the checkpoint at `path`. If it is corrupt, warn and change nothing."""
        try:
            content = torch.load(path, map_location="cpu", weights_only=True)
        except Exception:
            progress.warn(f"The checkpoint {path} is corrupt, so training restarts.")
            return
        for name, component in self._get_stateful_components().items():
            component.load_state_dict(content[name])
        self.state = _TrainingState(**content["state"])
        self.micro_batch_count = self.state.micro_batch_count or self.micro_batch_count
        progress.say(f"Resuming interrupted training from epoch {len(self.state.history) + 1}.")


def _update_mean_weights(
    previous_mean: dict[str, Tensor] | None, weights: dict[str, Tensor], count: int
) -> dict[str, Tensor]:
    """Return the mean of `count` state dicts, batch norm's statistics included. `weights` is the last of them."""
    mean = {}
    for name, tensor in weights.items():
        if previous_mean and tensor.is_floating_point():
            mean[name] = previous_mean[name].to(tensor.device).lerp(tensor, 1 / count)
        else:
            mean[name] = tensor.clone()
    return mean


def _create_optimizer(
    parameters: list[torch.nn.Parameter], options: TrainOptions, hardware: DeviceConfig
) -> torch.optim.Optimizer:
    is_fused = hardware.device.type in ("cpu", "cuda")
    optimizers: dict[str, tuple[Callable[..., torch.optim.Optimizer], dict[str, object]]] = {
        "adamw": (torch.optim.AdamW, {"fused": is_fused}),
        "adam": (torch.optim.Adam, {"fused": is_fused}),
        "sgd": (torch.optim.SGD, {"fused": is_fused, "momentum": 0.9}),
        "adagrad": (torch.optim.Adagrad, {}),
        "rmsprop": (torch.optim.RMSprop, {}),
    }
    optimizer_class, arguments = optimizers[options.optimizer]
    optimizer = optimizer_class(parameters, lr=options.lr, weight_decay=options.weight_decay, **arguments)
    if options.optimizer == "sgd":
        # Fused SGD leaves its momentum unset if fp16's first step is skipped.
        for parameter in parameters:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer
