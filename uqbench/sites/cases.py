"""A model's outputs on its own validation cases and on a site's cases, whether they come from a run or from tables."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from uqbench.data.contract import Traits
from uqbench.io.column_table import factorize
from uqbench.results.output_values import OutputFormat
from uqbench.results.stored_run import StoredRun
from uqbench.task.prediction import Prediction
from uqbench.util import files

if TYPE_CHECKING:
    from uqbench.nn.images import Images
    from uqbench.pipeline.stored_folds import StoredFolds

_MAX_NAME_LENGTH = 60


def make_site_name(path: Path) -> str:
    """Return the name of the site at `path`: its last component without suffixes, in a form that suits file names."""
    path = path.resolve()
    stem = path.name if path.is_dir() else Path(path.name.removesuffix(".gz")).stem
    return re.sub(r"[^\w.-]+", "-", stem).strip("-.")[:_MAX_NAME_LENGTH] or "site"


@dataclass(frozen=True)
class TableFormat:
    """How a table of outputs was read.

    columns: the table's column for each option of `ReadOptions`.
    decimals: the number of decimals of its probabilities, or None if they are not rounded.
    has_logit_arrays: whether it is an .npz that was declared to hold logits.
    is_order_ambiguous: whether it has the first column for the positive one of two named classes. Then outputs that
        are numbered 0 and 1 may follow either the columns or the convention that 1 is positive.
    """

    outputs: OutputFormat
    columns: dict[str, str]
    decimals: int | None
    has_logit_arrays: bool
    is_order_ambiguous: bool


@dataclass(frozen=True)
class PredictedCases:
    """Cases with the source model's final prediction of each, sorted by id.

    name: a short name for messages and directories, such as "leeds". It contains no path.
    groups: each case's patient, as integers from 0. Duplicates of an image are in one group.
    group_names: each case's patient id, as text.
    labels: encoded by the source's target; a missing label is `UNLABELLED`.
    prediction: in the source's class order, without samples. It has `features` if there is a network and they are
        known, and the source's headline score.
    unit: what the groups are: "patient", "group", or "image" or "row" if there are no ids.
    fingerprint: a digest of the ids, groups, labels and inputs.
    meta: the cells of each metadata column that is not private, by key.
    notes: sentences to publish with a result. They contain no path and no id.
    load_images: returns the cases' images in this order, or raises `UqbenchError` if they are unavailable. It is None
        for a table of outputs.
    table_format: how their table of outputs was read, if they come from one.
    """

    name: str
    ids: np.ndarray
    groups: np.ndarray
    group_names: np.ndarray
    labels: np.ndarray
    prediction: Prediction
    unit: str
    fingerprint: str
    meta: Mapping[str, Sequence[str]] = field(default_factory=dict)
    notes: Sequence[str] = ()
    load_images: Callable[["StoredFolds"], "Images"] | None = None
    table_format: TableFormat | None = None

    def take(self, indices: np.ndarray) -> "PredictedCases":
        """Return the cases at `indices`, with their groups numbered from 0 again."""
        load_all_images = self.load_images
        index_list = indices.tolist()
        return replace(
            self,
            ids=self.ids[indices],
            groups=factorize(self.groups[indices].tolist())[1],
            group_names=self.group_names[indices],
            labels=self.labels[indices],
            prediction=self.prediction.take(indices),
            fingerprint=files.digest(self.fingerprint, index_list),
            meta={key: [cells[index] for index in index_list] for key, cells in self.meta.items()},
            load_images=(lambda folds: load_all_images(folds).take(indices)) if load_all_images else None,
        )


@dataclass(frozen=True)
class SourceTable:
    """The facts about a source's cases that are needed to read a site, and to detect its overlap with them.

    patient_ids, case_ids: those of the training and validation cases. Each is empty if the source has no such ids.
    probabilities: those of the validation cases, as they were stored.
    probability_floor: the probability that a rounded 0 stands for, or 0.
    columns: the source's column for each option of `ReadOptions` that also applies to a site with that column.
    adapted_formats: for a derived run, the formats of its site's table and of its source's; otherwise empty.
    """

    patient_ids: frozenset[str]
    case_ids: frozenset[str]
    probabilities: np.ndarray
    probability_floor: float = 0.0
    columns: Mapping[str, str] = field(default_factory=dict)
    adapted_formats: Sequence[TableFormat] = ()


@dataclass(frozen=True)
class SourceModel:
    """The model that is monitored or adapted: one fold of a run, or whatever produced a table of outputs.

    path: the run directory or the table.
    run: the run, if it has networks; otherwise None.
    uncertainty: the name of the headline score in each prediction.
    validation: the cases that the model was not trained on, and on which its rules were fitted.
    table: facts about the table, if the source is one.
    """

    path: Path
    run: StoredRun | None
    fold_index: int
    traits: Traits
    uncertainty: str
    validation: PredictedCases
    table: SourceTable | None = None
