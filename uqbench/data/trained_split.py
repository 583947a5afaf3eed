"""The split for a model that was trained elsewhere. Its training cases cannot be dropped or used for calibration."""

import contextlib
import dataclasses
from collections.abc import Sequence

import numpy as np

from uqbench.config.core_options import SplitOptions
from uqbench.data import hold_out
from uqbench.data.audit import checks, duplicates
from uqbench.data.split import FoldIndices, Split, StratifiedGroupAssigner, assign_ambiguous_rows, make_split
from uqbench.data.store import PreparedDataset
from uqbench.util.errors import UqbenchError

MAX_SHARED_FRACTION = 0.2


def check_shared_ids(shared_count: int, case_count: int, set_name: str, shared_ids: str) -> None:
    """Raise an error if many cases would be dropped for their patient ids alone, and `sets.shared_ids` is "auto"."""
    if shared_ids == "auto" and shared_count > MAX_SHARED_FRACTION * case_count:
        raise UqbenchError(
            f"{shared_count} of the {case_count} cases of {set_name} have a patient id that also occurs in the "
            "training data, as happens when ids restart. If they are different patients, pass --set "
            "sets.shared_ids=different. To exclude those cases, pass --set sets.shared_ids=same."
        )


def make_trained_model_split(
    data: PreparedDataset, options: SplitOptions, hold_out_arguments: Sequence[str] = (), shared_ids: str = "auto"
) -> Split:
    """Return the split that `data` declares, without the cases that have a training case's patient or image.

    `hold_out_arguments` are the values of `--hold-out`, and `shared_ids` is `sets.shared_ids`.
    """
    split_names = np.array([name or "train" for name in data.columns["split"]])
    held_out = hold_out.parse_hold_out(data, hold_out_arguments)
    _check_declared_split(split_names, options, held_out)
    duplicate_pairs = duplicates.find_duplicates(data)
    unit_ids, seen_mask = _find_training_overlap(data, split_names, duplicate_pairs, shared_ids)

    labelled_mask = data.labelled_mask
    unseen_mask = ~seen_mask
    external_rows = {name: np.compress(unseen_mask[rows], rows) for name, rows in held_out.rows.items()}
    for name, rows in external_rows.items():
        if not labelled_mask[rows].any():
            raise UqbenchError(
                f"Every labelled case of {name} overlaps the training split, so it cannot be held out from a trained "
                "model."
            )
    external_mask = np.isin(unit_ids, [unit_id for rows in external_rows.values() for unit_id in unit_ids[rows]])
    fold = _build_fold(data, split_names, unit_ids, ~seen_mask & ~external_mask, options.seed)

    notes = [
        issue.redacted_message
        for issue in checks.run_checks(data, duplicate_pairs, unit_ids)
        if (issue.kind, shared_ids) != ("patients across splits", "different")
    ]
    if shared_ids == "different":
        notes.append("A patient id that occurs in two splits is treated as two patients (sets.shared_ids).")
    for split_name, description in (("test", "test"), ("val", "validation")):
        if count := int((labelled_mask & (split_names == split_name) & seen_mask).sum()):
            notes.append(f"{count} {description} cases were left out: a training case has their patient's id or image.")
    name = "official split"
    if external_rows:
        name += f", without {', '.join(external_rows)}"
    external = {set_name: [rows] for set_name, rows in external_rows.items()}
    split = Split(name, [fold], unit_ids, notes, leaks=False, is_official=True, held_out_rows=external)

    # With the same evaluation cases, the result joins the leaderboard of the models that are trained here.
    with contextlib.suppress(UqbenchError):
        standard_split = make_split(data, options, hold_out_arguments)
        has_same_external_rows = all(
            np.array_equal(standard_split.held_out_rows[set_name][0], rows) for set_name, rows in external_rows.items()
        )
        if has_same_external_rows and np.array_equal(standard_split.folds[0].test, fold.test):
            fingerprint = standard_split.summarise()["fingerprint"]
            return dataclasses.replace(split, name=standard_split.name, leaderboard_fingerprint=fingerprint)
    return split


def _check_declared_split(split_names: np.ndarray, options: SplitOptions, held_out: hold_out.HoldOut) -> None:
    """Raise an error if the data declare no test split, or if another split is requested."""
    if "test" not in split_names:
        raise UqbenchError(
            "A trained model may have seen any case, so the data must declare their own test split: a directory named "
            "'test', or a column 'split' with the value 'test' for each case that the model was not trained on."
        )
    if (
        options.folds
        or options.by != "group"
        or held_out.is_leave_one_out
        or options.validation != SplitOptions.validation
    ):
        raise UqbenchError(
            "A trained model is scored on the data's own test split, so the cases cannot be split again. Remove "
            "split.folds, split.by, split.validation and any --hold-out COLUMN without a value."
        )


def _find_training_overlap(
    data: PreparedDataset, split_names: np.ndarray, duplicate_pairs: duplicates.DuplicatePairs, shared_ids: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's unit id, and the mask of the rows whose unit has a training case."""
    training_mask = split_names == "train"
    # These units treat one patient id in two splits as two patients.
    group_pairs = duplicates.find_equal_key_pairs(list(zip(split_names.tolist(), data.groups, strict=True)))
    per_split_unit_ids = duplicates.find_connected_components(
        len(split_names), group_pairs, duplicate_pairs.exact, duplicate_pairs.certain
    )
    unit_ids = per_split_unit_ids if shared_ids == "different" else duplicates.assign_unit_ids(data, duplicate_pairs)
    seen_mask = np.isin(unit_ids, unit_ids[training_mask])
    only_id_seen_mask = seen_mask & ~np.isin(per_split_unit_ids, per_split_unit_ids[training_mask])
    for split_name in ("test", "val"):
        split_mask = data.labelled_mask & (split_names == split_name)
        shared_count = int((only_id_seen_mask & split_mask).sum())
        check_shared_ids(shared_count, int(split_mask.sum()), f"the {split_name} split", shared_ids)
    return unit_ids, seen_mask


def _build_fold(
    data: PreparedDataset, split_names: np.ndarray, unit_ids: np.ndarray, usable_mask: np.ndarray, seed: int
) -> FoldIndices:
    """Return the only fold. Its validation, test and ambiguous rows are limited to `usable_mask`."""
    labelled_mask = data.labelled_mask
    train_rows = np.flatnonzero(labelled_mask & (split_names == "train"))
    test_rows = np.flatnonzero(labelled_mask & (split_names == "test") & usable_mask)
    if not len(test_rows):
        raise UqbenchError(
            "No test case is left: each is held out, or shares a patient or an image with a training case."
        )
    test_unit_mask = np.isin(unit_ids, unit_ids[test_rows])
    validation_rows = np.flatnonzero(labelled_mask & (split_names == "val") & usable_mask & ~test_unit_mask)
    if len(np.unique(unit_ids[validation_rows])) > 1:
        tuning_rows, calibration_rows = StratifiedGroupAssigner(data, unit_ids, data.groups, seed).partition(
            validation_rows, [0.5, 0.5]
        )
    else:
        tuning_rows = validation_rows[:0]
        calibration_rows = validation_rows[:0]
    (unlabelled_rows,) = assign_ambiguous_rows(data, unit_ids, [[test_rows]])
    return FoldIndices(
        train_rows, tuning_rows, calibration_rows, test_rows, unlabelled_rows[usable_mask[unlabelled_rows]]
    )
