"""An uncertainty that detects both errors on in-distribution cases and out-of-distribution cases."""

import numpy as np

from uqbench.nn import Calibrator, Prediction, get_array_functions
from uqbench_plugins.detection import GuardOptions
from uqbench_plugins.detection.distances import Mahalanobis

_NORMAL_UPPER_DECILE = 1.2816
"""The 0.9 quantile of the standard normal distribution."""


class Guard(Mahalanobis):
    """Add to another method's uncertainty a penalty that is quadratic in the excess Mahalanobis log distance.

    The log distance is converted to a z-score about the validation cases' median. Between the z-scores
    `options.start` and `options.full`, the penalty rises from 0 to the range of those cases' uncertainty.
    """

    options: GuardOptions
    uncertainty = "guarded"
    exportable = True

    def _compute_log_distances(self, prediction: Prediction) -> np.ndarray:
        distances = prediction.score(self.score_name)
        xp = get_array_functions(distances)
        return xp.log(xp.maximum(distances, 1e-30))

    def rescorer(self, prediction: Prediction, uncertainty: str) -> Calibrator:
        median, upper_decile = np.quantile(self._compute_log_distances(prediction), [0.5, 0.9]).tolist()
        # This is the standard deviation of a normal with the same upper decile, which a few outliers cannot inflate.
        std = max((upper_decile - median) / _NORMAL_UPPER_DECILE, 1e-3)
        uncertainty_range = float(np.ptp(prediction.score(uncertainty))) or 1.0
        options = self.options

        def add_guarded_score(new_prediction: Prediction) -> Prediction:
            z_scores = (self._compute_log_distances(new_prediction) - median) / std
            excess = get_array_functions(z_scores).maximum(z_scores - options.start, 0) / (options.full - options.start)
            return new_prediction.with_scores(guarded=new_prediction.score(uncertainty) + uncertainty_range * excess**2)

        return add_guarded_score
