"""SWAG (Maddox et al. 2019): a Gaussian, diagonal plus low-rank, fitted to snapshots of constant-rate SGD."""

import copy
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from uqbench.nn import Fold, Images, Method, Network, Prediction, Sampler, draw_warps
from uqbench_plugins.baselines import SwagOptions

MAX_BATCH_NORM_CASES = 256
_MAX_BATCH_SIZE = 64
_MAX_BATCH_PIXELS = 1 << 24


def sample_swag_posterior(snapshots: Tensor, sample_count: int, rng: np.random.Generator) -> Iterator[Tensor]:
    """Yield samples of the SWAG Gaussian fitted to `snapshots`, `[snapshots, weights]`.

    Its mean is that of the snapshots. Its covariance is the average of their covariance and its diagonal.
    """
    snapshot_count, weight_count = snapshots.shape
    mean = snapshots.mean(0)
    deviations = (snapshots - mean).div_(math.sqrt(2 * (snapshot_count - 1)))
    diagonal_std = deviations.square().sum(0).sqrt_()
    for _ in range(sample_count):
        diagonal_noise = torch.from_numpy(rng.standard_normal(weight_count, np.float32))
        low_rank_noise = torch.from_numpy(rng.standard_normal(snapshot_count, np.float32))
        yield mean + diagonal_std * diagonal_noise + low_rank_noise @ deviations


def _get_trainable_parameters(network: Network) -> list[nn.Parameter]:
    return [parameter for parameter in network.parameters() if parameter.requires_grad]


def _flatten_trainable_parameters(network: Network) -> Tensor:
    return torch.cat([parameter.detach().flatten() for parameter in _get_trainable_parameters(network)]).cpu()


def _draw_augmented_batches(fold: Fold) -> list[Tensor]:
    """Return augmented batches of at most `MAX_BATCH_NORM_CASES` random training cases in total."""
    rng = fold.rng("swag-norm")
    indices = torch.from_numpy(rng.permutation(len(fold.train))[:MAX_BATCH_NORM_CASES])
    batch_size = min(_MAX_BATCH_SIZE, max(2, _MAX_BATCH_PIXELS // fold.task.geometry.pixels))
    batches = []
    for batch_indices in indices.tensor_split(math.ceil(len(indices) / batch_size)):
        warps = draw_warps(fold.traits.augmentation, len(batch_indices), rng, fold.traits.volume)
        batches.append(fold.train.images.batch(batch_indices, warps))
    return batches


def _update_batch_norm(network: Network, batches: list[Tensor]) -> None:
    """Re-estimate, from `batches`, the running statistics of the batch norm layers that are not frozen."""
    norm_layers = [
        layer
        for layer in network.train().modules()
        if isinstance(layer, nn.BatchNorm2d | nn.BatchNorm3d) and layer.training
    ]
    network.eval()
    if not norm_layers:
        return
    for layer in norm_layers:
        layer.reset_running_stats()
        layer.momentum = None
        layer.training = True
    for batch in batches:
        network(batch)


class Swag(Method):
    """Sample all trainable weights. SGD starts from the shared network, so only the additional epochs cost time."""

    options: SwagOptions

    def sampler(self, fold: Fold) -> Sampler:
        fold.note_float_body()
        offsets = fold.keep("swag", lambda: {"steps": self._train_snapshot_offsets(fold)})["steps"]
        buffers = fold.keep("swag-norm", lambda: self._estimate_buffers(fold, offsets))

        def sample(images: Images) -> Prediction:
            logits = []
            for sample_index, network in enumerate(self._iter_sampled_networks(fold, offsets)):
                for name, buffer in network.named_buffers():
                    buffer.copy_(buffers[name][sample_index])
                with network.predicting():
                    logits.append(images.map(network))
            return Prediction.from_logits(torch.stack(logits))

        return sample

    def _train_snapshot_offsets(self, fold: Fold) -> Tensor:
        """Run SGD, and return each epoch's weights minus the initial ones, `[epochs, weights]`.

        The offsets are small enough to be stored in half precision.
        """
        network = copy.deepcopy(fold.float_network)
        initial_weights = _flatten_trainable_parameters(fold.float_network)
        offsets: list[Tensor] = []
        fold.fine_tune(
            network,
            lambda: offsets.append((_flatten_trainable_parameters(network) - initial_weights).bfloat16()),
            epochs=self.options.epochs,
            lr=self.options.lr,
            optimizer="sgd",
            schedule="constant",
            weight_decay=1e-4,
            patience=0,
        )
        return torch.stack(offsets)

    def _iter_sampled_networks(self, fold: Fold, snapshot_offsets: Tensor) -> Iterator[Network]:
        """Yield the same network object repeatedly, loaded with the weights of each posterior sample."""
        network = copy.deepcopy(fold.float_network)
        initial_weights = _flatten_trainable_parameters(fold.float_network)
        parameters = _get_trainable_parameters(network)
        sizes = [parameter.numel() for parameter in parameters]
        for offset in sample_swag_posterior(snapshot_offsets.float(), self.options.samples, fold.rng("swag")):
            for parameter, weights in zip(parameters, (initial_weights + offset).split(sizes), strict=True):
                parameter.data.copy_(weights.view_as(parameter))
            yield network

    def _estimate_buffers(self, fold: Fold, snapshot_offsets: Tensor) -> dict[str, Tensor]:
        """Return the network's buffers, `[samples, ...]` by name, with batch norm re-estimated for each sample."""
        batches = _draw_augmented_batches(fold)
        buffers_per_sample = []
        for network in self._iter_sampled_networks(fold, snapshot_offsets):
            _update_batch_norm(network, batches)
            buffers_per_sample.append({name: buffer.clone() for name, buffer in network.named_buffers()})
        return {name: torch.stack([buffers[name] for buffers in buffers_per_sample]) for name in buffers_per_sample[0]}
