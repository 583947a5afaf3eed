"""Stochastic-gradient Hamiltonian Monte Carlo (Chen et al. 2014), with cyclical steps (Zhang et al. 2020)."""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn

from uqbench.nn import Fold, Images, Method, Prediction, Sampler, Step
from uqbench_plugins.training import SghmcOptions


class SghmcOptimizer(torch.optim.Optimizer):
    """An optimiser whose iterates converge in distribution to the posterior raised to `1 / options.temperature`.

    The gradients must be those of the mean loss, and `case_count` is the size of the training set. The step size is
    the learning rate times the attribute `step_size_factor`.
    """

    def __init__(self, parameters: list[nn.Parameter], options: SghmcOptions, case_count: int) -> None:
        super().__init__(parameters, {"lr": options.lr})
        self.options = options
        self.case_count = case_count
        self.step_size_factor = 1.0

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        options = self.options
        (group,) = self.param_groups
        step_size = group["lr"] * self.step_size_factor
        noise_std = math.sqrt(2 * options.friction * step_size * options.temperature / self.case_count)
        for parameter in group["params"]:
            if parameter.grad is None:
                continue
            state = self.state[parameter]
            if "momentum" not in state:
                state["momentum"] = torch.zeros_like(parameter)
            momentum = state["momentum"]
            momentum.mul_(1 - options.friction)
            momentum.add_(parameter.grad, alpha=-step_size)
            momentum.add_(parameter, alpha=-step_size * options.precision / self.case_count)
            momentum.add_(torch.randn_like(parameter), alpha=noise_std)
            parameter.add_(momentum)


class _SghmcTraining(Method):
    """The optimiser and training step of the chain, with one cosine cycle of the step size for each sample."""

    options: SghmcOptions

    def configure_optimizer(self, parameters: list[nn.Parameter], n_cases: int = 1) -> torch.optim.Optimizer:
        self.optimizer = SghmcOptimizer(parameters, self.options, n_cases)
        return self.optimizer

    def training_step(self, step: Step) -> None:
        cycle_progress = step.progress * self.options.samples % 1
        self.optimizer.step_size_factor = (1 + math.cos(math.pi * cycle_progress)) / 2
        super().training_step(step)


class Sghmc(Method):
    """Sample all trainable weights. The chain starts at the shared network, whose training serves as burn-in."""

    options: SghmcOptions
    exportable = True

    def sampler(self, fold: Fold) -> Sampler:
        fold.note_float_body()
        offsets = fold.keep("draws", lambda: self._sample_state_offsets(fold))
        initial_state = fold.float_network.state_dict()
        networks = []
        for sample_index in range(self.options.samples):
            sampled_state = {
                name: initial_state[name] + offset[sample_index].to(initial_state[name])
                for name, offset in offsets.items()
            }
            network = copy.deepcopy(fold.float_network)
            network.load_state_dict(initial_state | sampled_state)
            networks.append(network)

        def sample(images: Images) -> Prediction:
            logits = []
            for network in networks:
                with network.predicting():
                    logits.append(images.map(network))
            return Prediction.from_logits(torch.stack(logits))

        return sample

    def _sample_state_offsets(self, fold: Fold) -> dict[str, Tensor]:
        """Run the chain, and return its samples minus the initial state, as `[samples, ...]` by state key.

        Parameters are in half precision, and buffers, such as batch norm's statistics, in single precision.
        """
        options = self.options
        network = copy.deepcopy(fold.float_network)
        initial_state = fold.float_network.state_dict()
        dtypes = {name: torch.bfloat16 for name, parameter in network.named_parameters() if parameter.requires_grad}
        for name, buffer in network.named_buffers():
            if buffer.is_floating_point() and name in initial_state:
                dtypes[name] = torch.float32
        offsets: dict[str, list[Tensor]] = {name: [] for name in dtypes}
        epoch_count = 0

        def record_sample_at_cycle_end() -> None:
            nonlocal epoch_count
            epoch_count += 1
            if epoch_count % options.cycle == 0:
                state = network.state_dict()
                for name, dtype in dtypes.items():
                    offsets[name].append((state[name] - initial_state[name]).to("cpu", dtype))

        fold.fine_tune(
            network,
            record_sample_at_cycle_end,
            method=_SghmcTraining(options),
            epochs=options.samples * options.cycle,
            lr=options.lr,
            schedule="constant",
            patience=0,
        )
        return {name: torch.stack(samples) for name, samples in offsets.items()}
