"""Detectors that measure the distance from the training cases, in the body's feature space."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uqbench.nn import Fold, Images, Labelled
from uqbench_plugins.detection import KnnOptions, MahalanobisOptions, VimOptions
from uqbench_plugins.detection.logits import Detector, Scorer, compute_logits

MAX_REFERENCE_CASES = 20_000
_QUERY_CHUNK_SIZE = 1024


def _select_reference_cases(fold: Fold) -> Labelled:
    """Return the training cases, or a random sample of `MAX_REFERENCE_CASES` of them."""
    if len(fold.train) <= MAX_REFERENCE_CASES:
        return fold.train
    fold.note(f"Distances are measured from a random sample of {MAX_REFERENCE_CASES:,} training cases.")
    return fold.train.take(fold.rng("reference").permutation(len(fold.train))[:MAX_REFERENCE_CASES])


def _move_to_device(tensors: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def _compute_distances(queries: Tensor, references: Tensor) -> Tensor:
    """Return the Euclidean distances `[queries, references]`.

    Both are centred on the mean reference first, so that a common offset causes no loss of precision.
    """
    centre = references.mean(0)
    return torch.cdist(queries - centre, references - centre, compute_mode="use_mm_for_euclid_dist")


def fit_class_gaussians(features: Tensor, labels: Tensor, shrinkage: float | None) -> tuple[Tensor, Tensor]:
    """Return the whitening matrix of the classes' shared covariance, and the whitened mean of each class in `labels`.

    If `shrinkage` is None, use the oracle approximating shrinkage (Chen et al. 2010).
    """
    features = features.cpu().double()
    case_count, feature_count = features.shape
    classes, class_indices = labels.cpu().unique(return_inverse=True)
    class_means = torch.stack([features[class_indices == index].mean(0) for index in range(len(classes))])
    residuals = features - class_means[class_indices]
    covariance = residuals.T @ residuals / case_count
    mean_variance = max(float(covariance.diagonal().mean()), 1e-12)
    if shrinkage is None:
        mean_square = float(covariance.square().mean())
        denominator = (case_count + 1) * (mean_square - mean_variance**2 / feature_count)
        shrinkage = min(1.0, (mean_square + mean_variance**2) / max(denominator, 1e-300))
    identity = torch.eye(feature_count, dtype=features.dtype)
    shrunk_covariance = (1 - shrinkage) * covariance + max(shrinkage, 1e-10) * mean_variance * identity
    whitening = torch.linalg.solve_triangular(torch.linalg.cholesky(shrunk_covariance), identity, upper=False).T
    return whitening.float(), (class_means @ whitening).float()


class Mahalanobis(Detector):
    """The Mahalanobis distance from the nearest class (Lee et al. 2018), without input perturbation.

    The score is the sum over the stages of the squared distance divided by the stage's channel count. Features after
    a ReLU are skewed, which gives in-distribution cases a long tail of distances; Tukey's power transform shortens it.
    With several findings, the two classes are the cases with any finding and the cases with none.
    """

    options: MahalanobisOptions
    uncertainty = "mahalanobis"
    score_name = "mahalanobis"
    exportable = True

    def _compute_stage_features(self, fold: Fold, images: Images) -> list[Tensor]:
        """Return the power-transformed features `[cases, channels]` of each stage that `options.stages` selects."""
        stage_features = fold.stage_features(images)
        if self.options.stages != "all":
            stage_features = stage_features[-1:]
        return [features.abs().pow(self.options.power).copysign(features) for features in stage_features]

    def _fit_gaussians(self, fold: Fold) -> dict[str, Tensor]:
        cases = _select_reference_cases(fold)
        labels = (cases.labels == 1).any(1) if fold.task.findings else cases.labels
        state = {}
        for stage_index, features in enumerate(self._compute_stage_features(fold, cases.images)):
            whitening, centres = fit_class_gaussians(features, labels, self.options.shrinkage)
            state[f"whitening {stage_index}"] = whitening
            state[f"centres {stage_index}"] = centres
        return state

    def fit_scorer(self, fold: Fold) -> Scorer:
        state = _move_to_device(fold.keep("gaussians", lambda: self._fit_gaussians(fold)), fold.device)

        def score_images(images: Images) -> Tensor:
            stage_scores = []
            for stage_index, features in enumerate(self._compute_stage_features(fold, images)):
                whitened = features @ state[f"whitening {stage_index}"]
                distances = _compute_distances(whitened, state[f"centres {stage_index}"])
                stage_scores.append(distances.amin(1).square() / whitened.shape[1])
            return torch.stack(stage_scores).sum(0)

        return score_images


class Knn(Detector):
    """The distance to the k-th nearest training case, between features of unit length (Sun et al. 2022)."""

    options: KnnOptions
    uncertainty = "knn"
    score_name = "knn"

    def fit_scorer(self, fold: Fold) -> Scorer:
        def compute_references() -> dict[str, Tensor]:
            return {"x": F.normalize(fold.features(_select_reference_cases(fold).images))}

        references = fold.keep("neighbours", compute_references)["x"].to(fold.device)
        neighbour_count = min(self.options.k, len(references))

        def score_images(images: Images) -> Tensor:
            scores = []
            for queries in F.normalize(fold.features(images)).split(_QUERY_CHUNK_SIZE):
                nearest = _compute_distances(queries, references).topk(neighbour_count, largest=False)
                scores.append(nearest.values[:, -1])
            return torch.cat(scores)

        return score_images


class Vim(Detector):
    """Virtual-logit matching (Wang et al. 2022). If the head is not one linear layer, the origin is the mean."""

    options: VimOptions
    uncertainty = "vim"
    score_name = "vim"
    by_finding = True
    exportable = True

    def fit_scorer(self, fold: Fold) -> Scorer:
        state = _move_to_device(fold.keep("residual", lambda: self._fit_residual_subspace(fold)), fold.device)

        def score_images(images: Images) -> Tensor:
            residual_norms = ((fold.features(images) - state["origin"]) @ state["residual"]).norm(dim=1)
            return state["scale"] * residual_norms - compute_logits(fold, images).logsumexp(1)

        return score_images

    def _fit_residual_subspace(self, fold: Fold) -> dict[str, Tensor]:
        """Return the feature space's origin, a basis of the residual subspace, and the virtual logit's scale."""
        images = _select_reference_cases(fold).images
        features = fold.features(images).cpu().double()
        logits = compute_logits(fold, images).cpu().double()
        origin = _find_origin(fold.network.head, features)
        max_rank = min(features.shape)
        principal_count = min(self.options.dimensions or max_rank // 2, max_rank - 1)
        _, eigenvectors = torch.linalg.eigh((features - origin).T @ (features - origin))
        residual_basis = eigenvectors[:, : features.shape[1] - principal_count]
        # The paper matches the mean maximum logit, which would reverse the score's direction if it were negative.
        logit_scale = logits.amax(1).mean()
        if not logit_scale > 0:
            logit_scale = (logits.amax(1) - logits.mean(1)).mean()
        scale = logit_scale / ((features - origin) @ residual_basis).norm(dim=1).mean().clamp(min=1e-9)
        return {"origin": origin.float(), "residual": residual_basis.float(), "scale": scale.float()}


def _find_origin(head: nn.Sequential, features: Tensor) -> Tensor:
    """Return the point that cancels the bias if `head` is one linear layer, and otherwise the mean of `features`."""
    last_layer = head[-1]
    layers_with_parameters = [layer for layer in head if list(layer.parameters())]
    if layers_with_parameters == [last_layer] and isinstance(last_layer, nn.Linear) and last_layer.bias is not None:
        return -torch.linalg.pinv(last_layer.weight.cpu().double()) @ last_layer.bias.cpu().double()
    return features.mean(0)
