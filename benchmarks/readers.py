"""Measure LIDC's inter-reader agreement, and accuracy by agreement: python benchmarks/readers.py CROPS.csv [RUN...]

It covers the labelled nodules with at least three readers. Each reader is scored against the other readers' median, so
that the reference label excludes that reader's rating.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import uqbench
from uqbench.data import read_table
from uqbench_plugins.baresnet.lidc import crops
from uqbench_plugins.baresnet.lidc.dataset import assign_label

RatingsByNodule = dict[str, list[int]]


def read_labelled_nodules(table_path: Path) -> RatingsByNodule:
    """Return the malignancy ratings of the nodules that have at least three readers and a median other than 3."""
    nodules = {
        row.text("nodule_id"): crops.parse_ratings(row) for row in read_table(table_path, crops.REQUIRED_COLUMNS)
    }
    return {
        nodule_id: ratings
        for nodule_id, ratings in nodules.items()
        if len(ratings) >= 3 and assign_label(ratings, "median")
    }


def score_readers(nodules: RatingsByNodule) -> dict[str, float]:
    """Score each rating against the other readers' median, unless that is 3. A rating of 3 counts as half correct."""
    readings = []
    for nodule_ratings in nodules.values():
        for index, rating in enumerate(nodule_ratings):
            reference_label = assign_label(nodule_ratings[:index] + nodule_ratings[index + 1 :], "median")
            if reference_label:
                readings.append((rating, reference_label == "malignant"))
    ratings, malignant_mask = map(np.array, zip(*readings, strict=True))
    correctness = np.where(ratings == 3, 0.5, (ratings > 3) == malignant_mask)
    return {
        "readings": len(readings),
        "accuracy": correctness.mean(),
        "accuracy where the reader took a side": correctness[ratings != 3].mean(),
        "auroc": roc_auc_score(malignant_mask, ratings),
    }


def compute_accuracy_by_agreement(nodules: RatingsByNodule, run_directories: list[Path]) -> pd.DataFrame:
    """Return the runs' mean accuracy on the nodules whose ratings are all above or all below 3, and on the rest."""
    cases = pd.concat(uqbench.load(directory).predictions() for directory in run_directories)
    cases["is_correct"] = (cases["p_malignant"] > 0.5) == (cases["label"] == "malignant")
    is_unanimous = {nodule_id: min(ratings) > 3 or max(ratings) < 3 for nodule_id, ratings in nodules.items()}
    cases["unanimous"] = cases["id"].map(is_unanimous)
    return cases.groupby("unanimous").agg(nodules=("id", "nunique"), accuracy=("is_correct", "mean"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("runs", type=Path, nargs="*")
    arguments = parser.parse_args()
    nodules = read_labelled_nodules(arguments.table)
    print(len(nodules), "nodules:", {name: round(float(value), 3) for name, value in score_readers(nodules).items()})
    if arguments.runs:
        print(compute_accuracy_by_agreement(nodules, arguments.runs).round(3))


if __name__ == "__main__":
    main()
