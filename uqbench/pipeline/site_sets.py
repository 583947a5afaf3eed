"""Predicts an evaluation set with methods that use its unlabelled cases. No case is predicted by a fit on its group."""

import numpy as np

from uqbench.data.group_folds import assign_group_folds, list_fold_indices
from uqbench.nn.images import Images
from uqbench.pipeline.calibration import SiteOutputs
from uqbench.pipeline.predictor import Predictor
from uqbench.pipeline.site_weights import SiteWeights
from uqbench.task.base_prediction import BasePrediction
from uqbench.util.errors import UqbenchError

OUTPUT_FOLD_COUNT = 5
NETWORK_FOLD_COUNT = 2
"""Each fold of a method that changes the network needs a fit and a pass, so there are fewer."""


def predict_site_set(predictor: Predictor, images: Images, groups: np.ndarray, set_name: str) -> BasePrediction:
    """Return the prediction of `images` by cross-fitting over their `groups`."""
    if len(np.unique(groups)) < 2:
        raise UqbenchError(f"{predictor.composition.name} needs two or more patients in {set_name}, which has one.")
    network_methods = predictor.composition.list_overriding_methods("fit_site_network")
    fold_count = NETWORK_FOLD_COUNT if network_methods else OUTPUT_FOLD_COUNT
    folds = list_fold_indices(assign_group_folds(groups, fold_count, np.random.default_rng(0)))
    uncalibrated = None if network_methods else predictor.sample(images)
    predictions = []
    for fit_indices, test_indices in folds:
        if network_methods:
            site_predictor = predictor.with_site_weights(SiteWeights(network_methods, images.take(fit_indices)))
            uncalibrated = site_predictor.sample(images)
            predictor.last_sampling_seconds = site_predictor.last_sampling_seconds
        assert uncalibrated is not None
        site = SiteOutputs(uncalibrated.take(fit_indices), groups[fit_indices])
        predictions.append(predictor.calibrate_for_site(uncalibrated.take(test_indices), site))
    case_indices = np.concatenate([test_indices for _, test_indices in folds])
    return predictions[0].concatenate(predictions).take(np.argsort(case_indices))
