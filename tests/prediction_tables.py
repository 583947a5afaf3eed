"""Tables of predictions with known properties."""

import numpy as np
import pandas as pd
from scipy.special import expit


def make_calibrated_table(row_count, seed=0, *, mean=0.0, deviation=3.0):
    """Return calibrated predictions of two classes, with one patient a row."""
    rng = np.random.default_rng(seed)
    risks = expit(rng.normal(mean, deviation, row_count))
    columns = {
        "patient": [f"P{index}" for index in range(row_count)],
        "label": np.where(rng.random(row_count) < risks, "malignant", "benign"),
    }
    return pd.DataFrame(columns | {"p_benign": 1 - risks, "p_malignant": risks})


def make_findings_table(row_count, finding_count, seed=0, *, mean=0.0):
    """Return calibrated predictions of the findings F0, F1 and so on, with one patient a row."""
    rng = np.random.default_rng(seed)
    columns = {"patient": [f"P{index}" for index in range(row_count)]}
    for index in range(finding_count):
        risks = expit(rng.normal(mean, 2, row_count))
        columns |= {f"label_F{index}": (rng.random(row_count) < risks).astype(int), f"p_F{index}": risks}
    return pd.DataFrame(columns)


def add_split(table, validation_count):
    """Return `table` with its first `validation_count` rows as validation rows, and the others as test rows."""
    return table.assign(split=np.where(np.arange(len(table)) < validation_count, "val", "test"))
