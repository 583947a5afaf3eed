"""The built-in metrics. They are registered through the same hook as a plugin's."""

import math
from collections.abc import Iterator
from typing import Literal

from uqbench.config.hookspecs import hookimpl
from uqbench.config.specs import MetricSpec

_PAIRED_METRICS = ("accuracy", "kappa", "ece", "uncertainty_auc", "auroc", "nll", "augrc")
_IDEAL_VALUES = {"calibration_slope": 1, "calibration_intercept": 0}
_LIMITS = {
    "kappa": (-1, 1),
    "quadratic_kappa": (-1, 1),
    "brier": (0, 2),
    "calibration_slope": (-math.inf, math.inf),
    "calibration_intercept": (-math.inf, math.inf),
    "net_benefit": (-0.25, 1),
    "nll": (0, math.inf),
    "set_size": (0, math.inf),
}
_UNDEFINED_REASONS = {
    "kappa": "labels and predictions are all one class",
    "quadratic_kappa": "labels and predictions are all one class",
    "uncertainty_auc": "the predictions of each fold are all correct or all incorrect",
    "auroc": "the labels of each fold are all one class",
    "auprc": "no case is positive",
    "sensitivity": "no case is positive",
    "specificity": "no case is negative",
    "precision": "no case is predicted positive",
    "npv": "no case is predicted negative",
    "calibration_slope": "the predictions are constant, or completely separate the outcomes",
    "calibration_intercept": "the outcomes are all equal",
    "f1": "no case is positive or predicted positive",
}
_METRICS: list[tuple[str, Literal["higher", "lower", "guaranteed"], str]] = [
    ("classification:accuracy", "higher", "Fraction of correct predictions."),
    ("classification:kappa", "higher", "Cohen's kappa: agreement beyond chance."),
    ("calibration:ece", "lower", "Top-label expected calibration error, in 15 equal-width bins."),
    (
        "ranking:uncertainty_auc",
        "higher",
        "Probability that an incorrect prediction is more uncertain than a correct one.",
    ),
    ("ranking:auroc", "higher", "Area under the ROC curve; macro-averaged for 3+ classes."),
    ("ranking:auprc", "higher", "Average precision; macro-averaged for 3+ classes."),
    ("calibration:nll", "lower", "Mean negative log probability of the label."),
    ("calibration:brier", "lower", "Squared error summed over classes, from 0 to 2."),
    ("ranking:aurc", "lower", "Area under the risk-coverage curve."),
    ("ranking:augrc", "lower", "Area under the generalised risk-coverage curve: the rate of undetected errors."),
    ("calibration:adaptive_ece", "lower", "ECE in 15 bins of equal count."),
    ("classification:balanced_accuracy", "higher", "Mean sensitivity over the classes present."),
    ("classification:quadratic_kappa", "higher", "Kappa weighted by squared distance, for ordered classes."),
    ("classification:sensitivity", "higher", "True positive rate; macro-averaged for 3+ classes."),
    ("classification:specificity", "higher", "True negative rate; macro-averaged for 3+ classes."),
    ("classification:precision", "higher", "Positive predictive value; macro-averaged for 3+ classes."),
    ("classification:f1", "higher", "F1 score of the positive class; macro-averaged for 3+ classes."),
    ("clinical:npv", "higher", "Negative predictive value; macro-averaged for 3+ classes."),
    ("clinical:calibration_slope", "higher", "Slope of outcomes on log-odds. 1 is ideal; less is overconfident."),
    (
        "clinical:calibration_intercept",
        "higher",
        "Intercept with the slope fixed at 1. 0 is ideal; less overstates risk.",
    ),
    ("clinical:net_benefit", "higher", "True minus weighted false positives per case, at a risk threshold of 20%."),
    ("calibration:mad", "lower", "Mean absolute error of the probabilities."),
    ("calibration:rmse", "lower", "Root mean square error of the probabilities."),
    ("classification:coverage", "guaranteed", "Fraction of prediction sets that contain the label."),
    ("classification:set_size", "lower", "Mean number of classes in a prediction set; compare at equal coverage."),
    ("calibration:best_accuracy", "higher", "Accuracy of the true probabilities, where they are known."),
    ("calibration:truth_distance", "lower", "Mean total variation distance from the true probabilities."),
]
"""Each metric's "module:function" in `uqbench.scoring.metrics`, its `MetricSpec.better`, and its summary."""


@hookimpl
def uqbench_metrics() -> Iterator[MetricSpec]:
    for function_path, better, summary in _METRICS:
        name = function_path.partition(":")[2]
        yield MetricSpec(
            name,
            summary,
            f"uqbench.scoring.metrics.{function_path}",
            better=better,
            undefined=_UNDEFINED_REASONS.get(name, MetricSpec.undefined),
            paired=name in _PAIRED_METRICS,
            limits=_LIMITS.get(name, (0, 1)),
            gaps=f"uqbench.scoring.metrics.{function_path}_gaps" if name.endswith("ece") else None,
            ideal=_IDEAL_VALUES.get(name),
            replaceable=function_path.startswith("clinical"),
        )
