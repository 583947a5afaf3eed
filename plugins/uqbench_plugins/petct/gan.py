"""A small class-conditional GAN (Mirza and Osindero 2014), over all channels, that oversamples the rare classes."""

import itertools
import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import spectral_norm

from uqbench import bar
from uqbench.nn import Labelled, Task, Transform
from uqbench_plugins.petct import GanOptions

LATENT_SIZE = 64
BATCH_SIZE = 32
MAX_IMAGE_SIZE = 64


class Generator(nn.Module):
    """Maps a latent vector and a label to an image. Each of `channel_counts` is a layer that doubles a 4x4 map."""

    def __init__(self, task: Task, channel_counts: list[int]) -> None:
        super().__init__()
        self.class_count = task.classes
        self.layers = nn.Sequential(
            nn.Linear(LATENT_SIZE + task.classes, channel_counts[0] * 16), nn.Unflatten(1, (-1, 4, 4))
        )
        for in_channels, out_channels in itertools.pairwise([*channel_counts, task.channels]):
            self.layers.extend(
                [nn.GroupNorm(1, in_channels), nn.ReLU(), nn.ConvTranspose2d(in_channels, out_channels, 4, 2, 1)]
            )

    def forward(self, latent: Tensor, labels: Tensor) -> Tensor:
        return torch.sigmoid(self.layers(torch.cat([latent, 4.0 * F.one_hot(labels, self.class_count)], dim=1)))


def _build_critic(task: Task, channel_counts: list[int]) -> nn.Module:
    """Build the mirror image of `Generator`, with one output for each class."""
    layers = nn.Sequential()
    for in_channels, out_channels in itertools.pairwise([task.channels, *reversed(channel_counts)]):
        layers.extend([spectral_norm(nn.Conv2d(in_channels, out_channels, 4, 2, 1)), nn.LeakyReLU(0.2)])
    return layers.extend([nn.Flatten(), spectral_norm(nn.Linear(channel_counts[0] * 16, task.classes))])


class Gan(Transform):
    """Appends generated cases to each training batch."""

    options: GanOptions

    def fit(self, train: Labelled, task: Task) -> None:
        """Train the generator on class-balanced batches of `train`, with the hinge loss."""
        layer_count = round(math.log2(min(task.size, MAX_IMAGE_SIZE) / 4))
        channel_counts = [16 << exponent for exponent in reversed(range(layer_count))]
        image_size = 4 << layer_count
        device = train.labels.device
        self.generator = Generator(task, channel_counts).to(device)
        critic = _build_critic(task, channel_counts).to(device)
        critic_optimizer = torch.optim.Adam(critic.parameters(), 1e-3, betas=(0.5, 0.99))
        generator_optimizer = torch.optim.Adam(self.generator.parameters(), 1e-3, betas=(0.5, 0.99))
        case_counts = torch.bincount(train.labels, minlength=task.classes).float()
        self.class_weights = (case_counts.max() - case_counts + 1e-3) * (case_counts > 0)

        def score_images(images: Tensor, labels: Tensor) -> Tensor:
            return torch.gather(critic(2 * images - 1), 1, labels[:, None])

        with bar("Training the GAN", self.options.steps) as advance:
            for _ in range(self.options.steps):
                indices = torch.multinomial(1 / case_counts[train.labels], BATCH_SIZE, replacement=True)
                real_images = F.interpolate(train.images.batch(indices), image_size, mode="bilinear")
                labels = train.labels[indices]
                fake_images = self.generator(torch.randn(BATCH_SIZE, LATENT_SIZE, device=device), labels)
                real_loss = (1 - score_images(real_images, labels)).relu().mean()
                fake_loss = (1 + score_images(fake_images.detach(), labels)).relu().mean()
                _take_gradient_step(critic_optimizer, real_loss + fake_loss)
                _take_gradient_step(generator_optimizer, -score_images(fake_images, labels).mean())
                advance()

    @torch.no_grad()
    def __call__(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Append generated cases. A class is sampled in proportion to its deficit of cases against the largest."""
        count = math.ceil(self.options.share * len(images))
        generated_labels = torch.multinomial(self.class_weights, count, replacement=True)
        start, end = torch.randn(2, count, LATENT_SIZE, device=images.device)
        latent = start.lerp(end, torch.rand(count, 1, device=images.device))
        generated_images = F.interpolate(self.generator(latent, generated_labels), images.shape[2:], mode="bilinear")
        return torch.cat([images, generated_images]), torch.cat([labels, generated_labels])


def _take_gradient_step(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
