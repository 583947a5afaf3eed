"""Evidential classification (Sensoy et al. 2018), with exponential evidence: the output is a Dirichlet."""

import math

import torch
from torch import Tensor, nn

from uqbench.nn import Fold, Images, Method, Network, Prediction, Sampler
from uqbench_plugins.baselines import EvidentialOptions

MAX_LOG_EVIDENCE = 10.0


def compute_kl_to_uniform(alpha: Tensor) -> Tensor:
    """Return KL(Dirichlet(alpha) || Dirichlet(1, ..., 1)) for each row of `alpha`, `[cases, classes]`."""
    total = alpha.sum(1)
    expected_logs = alpha.digamma() - total.digamma()[:, None]
    return total.lgamma() - math.lgamma(alpha.shape[1]) - alpha.lgamma().sum(1) + ((alpha - 1) * expected_logs).sum(1)


class Evidential(Method):
    """Predict a Dirichlet distribution, scored by its vacuity: the class count over the total concentration."""

    options: EvidentialOptions
    by_finding = True
    uncertainty = "vacuity"
    exportable = True

    def adapt(self, network: Network) -> None:
        # With evidence exp(z), log alpha is softplus(z), and its softmax is the Dirichlet's mean.
        network.head.append(nn.Softplus())

    def loss(self, logits: Tensor, labels: Tensor, progress: float) -> Tensor:
        """Return the expected cross-entropy plus a penalty on evidence for incorrect classes.

        The penalty's weight grows linearly over the first half of training.
        """
        capped_logits = logits - (logits - MAX_LOG_EVIDENCE).clamp(min=0).detach()
        alpha = capped_logits.exp()
        label_mask = nn.functional.one_hot(labels, logits.shape[1]).bool()
        cross_entropy = alpha.sum(1).digamma() - alpha.gather(1, labels[:, None])[:, 0].digamma()
        penalty_weight = self.options.penalty * min(1.0, 2 * progress)
        return cross_entropy + penalty_weight * compute_kl_to_uniform(torch.where(label_mask, 1.0, alpha))

    def sampler(self, fold: Fold) -> Sampler:
        def sample(images: Images) -> Prediction:
            log_alpha = fold.network.head(fold.features(images))
            vacuity = fold.task.classes * torch.exp(-log_alpha.logsumexp(1))
            return Prediction.from_logits(log_alpha, vacuity=vacuity)

        return sample
