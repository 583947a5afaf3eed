"""The public API for metrics and statistics. It needs numpy and scipy, and never torch."""

from uqbench.scoring.base_rows import ratio
from uqbench.scoring.chains import bulk_ess, rhat
from uqbench.scoring.rows import Rows
from uqbench.scoring.significance import holm, permutation_test
from uqbench.task.prediction import Prediction

__all__ = ["Prediction", "Rows", "bulk_ess", "holm", "permutation_test", "ratio", "rhat"]
