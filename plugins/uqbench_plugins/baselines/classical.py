"""scikit-learn classifiers on a network's features.

The body was trained on the training cases, so a confidence fitted on them is too high. Each classifier's
hyperparameter and the scale of its scores are therefore selected on the stopping cases.
"""

from typing import Any

import numpy as np
import torch
from sklearn.ensemble import RandomForestClassifier
from sklearn.svm import SVC
from torch import Tensor

from uqbench import UqbenchError
from uqbench.nn import Fold, Images, Method, Prediction, Sampler, held_out_loss
from uqbench_plugins.baselines import ForestOptions

MAX_TRAINING_CASES = 10_000
CANDIDATE_SCALES = np.geomspace(0.05, 20, 61).tolist()
ABSENT_CLASS_SCORE = -1e3
"""The score of a class that has no training case."""
_MIN_SELECTION_LOGIT = ABSENT_CLASS_SCORE / 20
"""The lower bound of the scaled logits in the loss that selects the hyperparameter and the scale."""


class _FeatureClassifier(Method):
    """Base class of the methods that replace the network's head by a scikit-learn estimator.

    hyperparameters: the candidate values of the estimator's one tuned hyperparameter.
    """

    hyperparameters: tuple[float, ...]
    by_finding = True

    def make_estimator(self, hyperparameter: float, seed: int) -> Any:
        """Return an unfitted estimator."""
        raise NotImplementedError

    def compute_class_scores(self, estimator: Any, features: np.ndarray) -> np.ndarray:
        """Return the fitted `estimator`'s scores `[cases, len(estimator.classes_)]`, on a logit-like scale."""
        raise NotImplementedError

    def sampler(self, fold: Fold) -> Sampler:
        estimators: dict[float, Any] = {}

        def compute_logits(training_data: dict[str, Tensor], hyperparameter: float, images: Images) -> Tensor:
            if hyperparameter not in estimators:
                seed = int(fold.rng("estimator").integers(1 << 31))
                estimators[hyperparameter] = self.make_estimator(hyperparameter, seed).fit(
                    training_data["x"].numpy(), training_data["labels"].numpy()
                )
            estimator = estimators[hyperparameter]
            scores = np.full((len(images), fold.task.classes), ABSENT_CLASS_SCORE)
            scores[:, estimator.classes_] = self.compute_class_scores(estimator, fold.features(images).cpu().numpy())
            return torch.from_numpy(scores)

        def select_hyperparameter_and_scale() -> dict[str, Tensor]:
            training_data = _extract_training_data(fold)
            stop_labels = fold.stop.labels.cpu()
            candidates = []
            for hyperparameter in self.hyperparameters:
                logits = compute_logits(training_data, hyperparameter, fold.stop.images)
                for scale in CANDIDATE_SCALES:
                    loss = held_out_loss((scale * logits).clamp(min=_MIN_SELECTION_LOGIT), stop_labels)
                    candidates.append((loss, hyperparameter, scale))
            loss, hyperparameter, scale = min(candidates)
            fold.report(setting=hyperparameter, scale=scale, stop_nll=loss)
            return training_data | {"chosen": torch.tensor([hyperparameter, scale], dtype=torch.float64)}

        # The features are stored instead of a pickled estimator, so that opening a run executes no code.
        state = fold.keep("classifier", select_hyperparameter_and_scale)
        hyperparameter, scale = state["chosen"].tolist()
        return lambda images: Prediction.from_logits(scale * compute_logits(state, hyperparameter, images))


def _extract_training_data(fold: Fold) -> dict[str, Tensor]:
    """Return the features ("x") and labels of at most `MAX_TRAINING_CASES` training cases, in random order."""
    features = fold.features(fold.train.images).cpu()
    labels = fold.train.labels.cpu()
    if len(labels.unique()) < 2:
        raise UqbenchError(
            f"The training cases of fold {fold.index + 1} are all of one class; the classifier needs at least 2."
        )
    if len(features) > MAX_TRAINING_CASES:
        fold.note(f"The classifier is fitted on a random sample of {MAX_TRAINING_CASES:,} training cases.")
    indices = torch.from_numpy(fold.rng("subset").permutation(len(features))[:MAX_TRAINING_CASES])
    return {"x": features[indices], "labels": labels[indices]}


class Svm(_FeatureClassifier):
    """A one-vs-one support vector machine (Cortes and Vapnik 1995) with an RBF kernel. The hyperparameter is C."""

    hyperparameters = (0.1, 1.0, 10.0)

    def make_estimator(self, hyperparameter: float, seed: int) -> Any:
        return SVC(C=hyperparameter, decision_function_shape="ovo")

    def compute_class_scores(self, estimator: Any, features: np.ndarray) -> np.ndarray:
        """Return half of each class's smallest margin against another class.

        The one-vs-rest decision function counts votes, which would discard the margins.
        """
        class_count = len(estimator.classes_)
        margins = estimator.decision_function(features)
        pairwise_margins = np.full((len(features), class_count, class_count), np.inf)
        rows, columns = np.triu_indices(class_count, 1)
        pairwise_margins[:, rows, columns] = -margins[:, None] if class_count == 2 else margins
        pairwise_margins[:, columns, rows] = -pairwise_margins[:, rows, columns]
        return np.asarray(pairwise_margins.min(2) / 2)


class RandomForest(_FeatureClassifier):
    """A random forest (Breiman 2001). The hyperparameter is `min_samples_leaf`."""

    options: ForestOptions
    hyperparameters = (3.0,)

    def make_estimator(self, hyperparameter: float, seed: int) -> Any:
        return RandomForestClassifier(
            self.options.trees, min_samples_leaf=int(hyperparameter), random_state=seed, n_jobs=torch.get_num_threads()
        )

    def compute_class_scores(self, estimator: Any, features: np.ndarray) -> np.ndarray:
        # A single thread sums the trees in a fixed order, which makes the result reproducible.
        probabilities = estimator.set_params(n_jobs=1).predict_proba(features)
        return np.asarray(np.log(probabilities + 1 / self.options.trees))
