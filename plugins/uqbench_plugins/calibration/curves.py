"""Calibrators that map each class's probability through a curve fitted by netcal."""

import warnings
from typing import Any

import numpy as np
from torch import Tensor

from uqbench.nn import Calibrator, Method, Prediction, get_array_functions

PRIOR_PATIENT_COUNT = 35
"""The weight of the uncalibrated probability, in patients. A curve fitted on few can give errors a probability of 0."""


class _CurveCalibrator(Method):
    """Fit a one-vs-rest curve for each class, or for the second of two classes. The predicted class may change."""

    def make_curve(self) -> Any:
        """Return an unfitted netcal calibrator."""
        raise NotImplementedError

    def apply_curve_to_tensor(self, curve: Any, probabilities: Tensor) -> Any:
        """Return `curve.transform(probabilities)` for an export. netcal itself takes only NumPy arrays."""
        raise NotImplementedError

    def _apply_curve(self, curve: Any, probabilities: Any) -> Any:
        if isinstance(probabilities, Tensor):
            return self.apply_curve_to_tensor(curve, probabilities)
        # Two padding values make netcal treat a batch of any size as a vector of cases.
        return np.ravel(curve.transform(np.append(probabilities, [0.25, 0.75])))[:-2]

    def calibrator(self, prediction: Prediction, labels: np.ndarray, groups: np.ndarray | None = None) -> Calibrator:
        class_count = prediction.probabilities.shape[1]
        class_indices = [1] if class_count == 2 else list(range(class_count))
        curves = {}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for index in class_indices:
                class_mask = labels == index
                if 0 < class_mask.mean() < 1:
                    curves[index] = self.make_curve().fit(prediction.probabilities[:, index], class_mask.astype(int))
        notes = []
        if len(curves) < len(class_indices):
            notes.append("A class that is the label of none or all of the calibration cases is left uncalibrated.")
        patient_count = len(labels) if groups is None else len(np.unique(groups))
        curve_weight = patient_count / (patient_count + PRIOR_PATIENT_COUNT)

        def calibrate(new_prediction: Prediction) -> Prediction:
            uncalibrated = new_prediction.probabilities
            xp = get_array_functions(uncalibrated)
            columns = [uncalibrated[:, index] for index in range(class_count)]
            for index, curve in curves.items():
                columns[index] = self._apply_curve(curve, columns[index])
            if len(class_indices) == 1:
                columns[0] = 1 - columns[1]
            mapped = xp.maximum(xp.stack(columns, 1), 1e-300)
            weight = xp.asarray(curve_weight)
            calibrated = weight * mapped / mapped.sum(1)[:, None] + (1 - weight) * uncalibrated
            return new_prediction.revised(calibrated=calibrated, notes=notes)

        return calibrate


class Isotonic(_CurveCalibrator):
    """Isotonic regression (Zadrozny and Elkan 2002)."""

    exportable = True

    def make_curve(self) -> Any:
        from netcal.binning import IsotonicRegression

        return IsotonicRegression()

    def apply_curve_to_tensor(self, curve: Any, probabilities: Tensor) -> Any:
        regression = curve._iso
        return get_array_functions(probabilities).interp(
            probabilities, regression.X_thresholds_, regression.y_thresholds_
        )


class Beta(_CurveCalibrator):
    """Beta calibration (Kull et al. 2017)."""

    exportable = True

    def make_curve(self) -> Any:
        from netcal.scaling import BetaCalibration

        return BetaCalibration()

    def apply_curve_to_tensor(self, curve: Any, probabilities: Tensor) -> Any:
        xp = get_array_functions(probabilities)
        weights = curve._sites["weights"]["values"]  # netcal's property `weights` raises a KeyError.
        epsilon = curve.epsilon(np.dtype(float))
        log_probabilities = xp.log(xp.maximum(xp.stack([probabilities, 1 - probabilities], 1), epsilon))
        return xp.expit(log_probabilities @ xp.asarray(np.ravel(weights) * [1, -1]) + xp.asarray(curve.intercept))
