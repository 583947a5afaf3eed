"""Grouped, stratified splits. They depend on ids, labels, groups and the split's seed, and on nothing else."""

import collections
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from uqbench.config import keys
from uqbench.config.core_options import SplitOptions
from uqbench.data import hold_out
from uqbench.data.audit import checks, duplicates
from uqbench.data.store import PreparedDataset
from uqbench.util import cache, files
from uqbench.util.errors import UqbenchError

DEFAULT_FOLD_COUNT = 5
MAX_UNGROUPED_FRACTION = 0.01


@dataclass(frozen=True)
class FoldIndices:
    """The row indices of one fold. The field names are stored in split.csv, and their order enters the fingerprint.

    stop, calibration: the two halves of the validation set, for tuning and for calibration.
    ambiguous: unlabelled cases whose groups this fold never fits on.
    """

    train: np.ndarray
    stop: np.ndarray
    calibration: np.ndarray
    test: np.ndarray
    ambiguous: np.ndarray

    @property
    def validation(self) -> np.ndarray:
        """The stopping rows, followed by the calibration rows."""
        return np.concatenate([self.stop, self.calibration])


class _LabelledFold(NamedTuple):
    """The fields of `FoldIndices` that contain labelled cases."""

    train: np.ndarray
    stop: np.ndarray
    calibration: np.ndarray
    test: np.ndarray


@dataclass(frozen=True)
class Split:
    """The folds of a dataset.

    name: a description of the split, which records store.
    unit_ids: each row's unit. A unit is never divided: a group, and any group that shares an image with it.
    leaks: whether images were split without regard to their units.
    is_official: whether this is the split that the dataset declares.
    held_out_rows: for each held-out set's name, the rows that each fold predicts.
    leaderboard_fingerprint: that of another split with the same test cases, whose leaderboard this one joins.
    """

    name: str
    folds: list[FoldIndices]
    unit_ids: np.ndarray
    notes: list[str]
    leaks: bool
    is_official: bool
    held_out_rows: dict[str, list[np.ndarray]]
    leaderboard_fingerprint: str = ""

    def summarise(self) -> dict[str, Any]:
        """Return the fields of `record.SplitSummary`."""
        fingerprint_inputs: list[object] = [
            [[rows.tolist() for rows in vars(fold).values()] for fold in self.folds],
            self.leaks,
        ]
        if self.held_out_rows:
            fingerprint_inputs.append(
                {name: [rows.tolist() for rows in fold_rows] for name, fold_rows in self.held_out_rows.items()}
            )
        return {
            "name": self.name,
            "folds": len(self.folds),
            "leaks": self.leaks,
            "fingerprint": self.leaderboard_fingerprint or files.digest(*fingerprint_inputs),
        }


class StratifiedGroupAssigner:
    """Partitions rows by whole units, so that each partition gets its fraction of every stratum.

    unit_ids: for each row of `data`, the index of the row that represents its unit.
    row_names: each row's name. Units are shuffled by the hash of their representative's name and `seed`.
    validation_fraction: the fraction of rows that `split_off_validation` assigns to validation.
    """

    def __init__(
        self,
        data: PreparedDataset,
        unit_ids: np.ndarray,
        row_names: Sequence[str],
        seed: int,
        validation_fraction: float = 0,
    ) -> None:
        self.data = data
        self.unit_ids = unit_ids
        self.row_names = row_names
        self.seed = seed
        self.validation_fraction = validation_fraction

    def split_off_validation(self, rows: np.ndarray, fold_index: int) -> list[np.ndarray]:
        """Partition `rows` into training, stopping and calibration rows."""
        fractions = [1 - self.validation_fraction, self.validation_fraction / 2, self.validation_fraction / 2]
        return self.partition(rows, fractions, f"carve{fold_index}")

    def partition(self, rows: np.ndarray, fractions: Sequence[float], salt: str = "") -> list[np.ndarray]:
        """Return a partition of `rows` for each of `fractions`.

        `salt` selects an independent shuffle. Changing a caller's salt changes its splits and their fingerprints.
        """
        row_strata = self.data.traits.target.compute_strata(self.data.labels[rows])
        stratum_counts_by_unit: dict[int, dict[int, int]] = collections.defaultdict(dict)
        for unit_id, strata in zip(self.unit_ids[rows].tolist(), row_strata, strict=True):
            for stratum in strata:
                stratum_counts_by_unit[unit_id][stratum] = stratum_counts_by_unit[unit_id].get(stratum, 0) + 1
        stratum_totals = np.bincount([stratum for strata in row_strata for stratum in strata]).tolist()
        assigned_counts = [[0] * len(stratum_totals) for _ in fractions]
        partition_indices = range(len(fractions))

        def compute_sort_key(unit_id: int) -> tuple[int, bytes]:
            # Large units are first, so that small ones can restore the balance. Sizes are rounded to powers of two, so
            # that the seed still affects the order.
            shuffle_key = hashlib.sha256(f"{self.seed}/{salt}/{self.row_names[unit_id]}".encode()).digest()
            return -sum(stratum_counts_by_unit[unit_id].values()).bit_length(), shuffle_key

        partition_by_unit = np.full(len(self.unit_ids), -1)
        for unit_id in sorted(stratum_counts_by_unit, key=compute_sort_key):
            unit_counts = stratum_counts_by_unit[unit_id].items()
            # The highest averages method: choose the partition whose quota of these strata would be least filled.
            fill_ratios = [
                sum(
                    count * (counts[stratum] + count / 2) / stratum_totals[stratum] ** 2
                    for stratum, count in unit_counts
                )
                / fraction
                for counts, fraction in zip(assigned_counts, fractions, strict=True)
            ]
            best_index = min(partition_indices, key=lambda index: (fill_ratios[index], sum(assigned_counts[index])))
            partition_by_unit[unit_id] = best_index
            for stratum, count in unit_counts:
                assigned_counts[best_index][stratum] += count
        # With few units, a small partition can be empty. It then takes the smallest unit of the one with most units.
        for index in partition_indices:
            partition_sizes = np.bincount(partition_by_unit[partition_by_unit >= 0], minlength=len(fractions))
            if not partition_sizes[index] and partition_sizes.max() > 1:
                donor_unit_ids = np.flatnonzero(partition_by_unit == partition_sizes.argmax()).tolist()
                partition_by_unit[max(donor_unit_ids, key=compute_sort_key)] = index
        partition_by_row = partition_by_unit[self.unit_ids[rows]]
        return [rows[partition_by_row == index] for index in partition_indices]


def draw_case_order(case_count: int) -> np.ndarray:
    """Return a deterministic permutation of `case_count` indices, since the order by id often follows the labels."""
    return np.random.default_rng(case_count).permutation(case_count)


def make_split(data: PreparedDataset, options: SplitOptions, hold_out_texts: Sequence[str] = ()) -> Split:
    """Return the split of `data`, from the cache if possible. `hold_out_texts` are the arguments of `--hold-out`."""

    def write_entry(directory: Path) -> None:
        _write_split(directory, _compute_split(data, options, hold_out.parse_hold_out(data, hold_out_texts)))

    key = keys.make_stage_key(
        "split", data.fingerprint, data.input_digest, data.metadata_digest, vars(options), hold_out_texts
    )
    with cache.get_or_create_entry("data", key, write_entry) as directory:
        return _read_split(directory)


def _write_split(directory: Path, split: Split) -> None:
    """Write `split` into its cache entry, `directory`."""
    arrays: dict[str, Any] = {"units": split.unit_ids}
    for fold_index, fold in enumerate(split.folds):
        arrays |= {f"{fold_index} {split_name}": rows for split_name, rows in vars(fold).items()}
    for set_index, fold_rows in enumerate(split.held_out_rows.values()):
        arrays |= {f"{fold_index} {set_index}": rows for fold_index, rows in enumerate(fold_rows)}
    np.savez(directory / "rows.npz", **arrays)
    metadata = {
        "name": split.name,
        "parts": len(split.folds),
        "notes": split.notes,
        "leaks": split.leaks,
        "official": split.is_official,
        "external": list(split.held_out_rows),
        "ranked_with": split.leaderboard_fingerprint,
    }
    files.write_json(directory / "split.json", metadata)


def _read_split(directory: Path) -> Split:
    metadata = files.read_json(directory / "split.json")
    fold_indices = range(metadata["parts"])
    with np.load(directory / "rows.npz") as arrays:
        return Split(
            name=metadata["name"],
            folds=[
                FoldIndices(*(arrays[f"{index} {field.name}"] for field in fields(FoldIndices)))
                for index in fold_indices
            ],
            unit_ids=arrays["units"],
            notes=metadata["notes"],
            leaks=metadata["leaks"],
            is_official=metadata["official"],
            held_out_rows={
                name: [arrays[f"{fold_index} {set_index}"] for fold_index in fold_indices]
                for set_index, name in enumerate(metadata["external"])
            },
            leaderboard_fingerprint=metadata["ranked_with"],
        )


def _compute_split(data: PreparedDataset, options: SplitOptions, held_out: hold_out.HoldOut) -> Split:
    """Audit `data`, exclude the cases of `held_out`, and assign the others to folds."""
    ungrouped_count = _count_ungrouped_duplicates(data, options, held_out)
    if ungrouped_count and options.copies == "ask":
        raise UqbenchError(
            f"At least {ungrouped_count:,} of the {len(data.images):,} images are rotated or rescaled duplicates of "
            "images in another group. The search misses some such duplicates, which would then be in both the training "
            "and the test set. Set each image's group to its source, with a column of patients, data.patient_pattern "
            "or the dataset's table of groups; or accept that leak with --set split.copies=search."
        )
    duplicate_pairs = duplicates.find_duplicates(data)
    unit_ids = duplicates.assign_unit_ids(data, duplicate_pairs)
    is_by_image = options.by == "image"
    if is_by_image:
        assigner = StratifiedGroupAssigner(
            data, np.arange(len(unit_ids)), data.columns["id"], options.seed, options.validation
        )
    else:
        assigner = StratifiedGroupAssigner(data, unit_ids, data.groups, options.seed, options.validation)

    # These lists have an item for each fold with leave-one-out, and otherwise one item for all folds.
    excluded_masks, dropped_count = _compute_held_out_unit_masks(unit_ids, held_out)
    eligible_rows = [np.flatnonzero(data.labelled_mask & ~mask) for mask in excluded_masks]
    if not all(map(len, eligible_rows)):
        raise UqbenchError("--hold-out leaves no case to train on that shares no patient or image with those held out.")
    declared_split_names = {data.columns["split"][row] for row in eligible_rows[0].tolist()}
    has_declared_split = bool(declared_split_names & {"val", "test"})
    is_official = has_declared_split and options.folds is None and not (is_by_image or held_out.is_leave_one_out)

    notes = [
        issue.redacted_message
        for issue in checks.run_checks(data, duplicate_pairs, unit_ids)
        if not (is_by_image and issue.repaired) and (is_official or not issue.is_split_leakage)
    ]
    if dropped_count:
        notes.append(
            f"{dropped_count} cases were dropped: they share a patient or an image with a set that is held out."
        )
    if held_out.is_leave_one_out:
        name = f"each of {', '.join(held_out.rows)} held out in turn"
        labelled_folds = _make_leave_one_out_folds(assigner, eligible_rows, options.folds)
    elif is_official:
        name, labelled_folds, declared_notes = _split_as_declared(data, unit_ids, assigner, eligible_rows[0])
        notes += declared_notes
    else:
        name, labelled_folds = _make_folds(assigner, eligible_rows[0], options.folds or DEFAULT_FOLD_COUNT, is_by_image)
    if has_declared_split and not is_official:
        notes.append("The dataset's own split is not used, since another split was requested.")
    if ungrouped_count:
        notes.append("Rotated duplicates were grouped by a search that misses some, so scores may be too high.")
    if is_by_image:
        notes.append("Patients and duplicates are in both the training and the test set, so scores are too high.")

    folds = _add_ambiguous_rows(data, unit_ids, labelled_folds, excluded_masks)
    _validate_held_out_classes(data, held_out, eligible_rows)
    _validate_fold_sizes(data, folds)
    return Split(
        name=name + _format_name_suffix(options, held_out),
        folds=folds,
        unit_ids=unit_ids,
        notes=notes + _describe_missing_classes(data, folds),
        leaks=is_by_image,
        is_official=is_official,
        held_out_rows=_assign_held_out_rows_to_folds(held_out, len(folds)),
    )


def _count_ungrouped_duplicates(data: PreparedDataset, options: SplitOptions, held_out: hold_out.HoldOut) -> int:
    """Count an augmented dataset's duplicates that neither a group nor a declared split keeps together; 0 if few."""
    if options.by == "image":
        return 0
    duplicate_pairs = duplicates.run_duplicate_search(data, thorough=False)
    if not duplicate_pairs.is_augmented:
        return 0
    groupings = [np.array(data.groups)]
    if {"val", "test"} <= set(data.columns["split"]) and options.folds is None and not held_out.is_leave_one_out:
        groupings.append(_get_declared_split_names(data))
    first_rows, second_rows = duplicate_pairs.certain.T
    separable_mask = np.all([grouping[first_rows] != grouping[second_rows] for grouping in groupings], axis=0)
    count = len(np.unique(duplicate_pairs.certain[separable_mask]))
    return count if count > MAX_UNGROUPED_FRACTION * len(data.images) else 0


def _get_declared_split_names(data: PreparedDataset) -> np.ndarray:
    """Return each case's `Case.split`, which is "train" if it has none."""
    return np.array([split_name or "train" for split_name in data.columns["split"]])


def _compute_held_out_unit_masks(unit_ids: np.ndarray, held_out: hold_out.HoldOut) -> tuple[list[np.ndarray], int]:
    """Return masks of the rows that share a unit with a held-out case, and how many of those are not held out.

    With leave-one-out there is a mask for each value, and otherwise one for all. A held-out set stays complete, so
    the overlap is dropped from the other cases.
    """
    held_out_rows = list(held_out.rows.values())
    if not held_out.is_leave_one_out:
        held_out_rows = [np.concatenate([np.empty(0, int), *held_out_rows])]
    masks = [np.isin(unit_ids, unit_ids[rows]) for rows in held_out_rows]
    dropped_count = sum(
        int(mask.sum()) - len(set(rows.tolist())) for mask, rows in zip(masks, held_out_rows, strict=True)
    )
    return masks, dropped_count


def _assign_held_out_rows_to_folds(held_out: hold_out.HoldOut, fold_count: int) -> dict[str, list[np.ndarray]]:
    """Return the rows of each held-out set that each fold predicts. With leave-one-out, one fold predicts each set."""
    if not held_out.is_leave_one_out:
        return {name: [rows] * fold_count for name, rows in held_out.rows.items()}
    return {
        name: [rows if fold_index == set_index else np.empty(0, int) for fold_index in range(fold_count)]
        for set_index, (name, rows) in enumerate(held_out.rows.items())
    }


def _format_name_suffix(options: SplitOptions, held_out: hold_out.HoldOut) -> str:
    """Return the end of a split's name, which lists the options that differ from their defaults."""
    suffix = ""
    if options.by == "image":
        suffix += " by image (LEAKING)"
    if held_out.rows and not held_out.is_leave_one_out:
        suffix += f", without {', '.join(held_out.rows)}"
    if options.validation != SplitOptions.validation:
        suffix += f", {options.validation:.0%} for validation"
    if options.seed:
        suffix += f", split seed {options.seed}"
    return suffix


def _make_folds(
    assigner: StratifiedGroupAssigner, rows: np.ndarray, fold_count: int, is_by_image: bool
) -> tuple[str, list[_LabelledFold]]:
    """Return the name and the folds of a cross-validation of `rows`. A single fold tests on a tenth of them."""
    if fold_count == 1:
        is_default = assigner.validation_fraction == SplitOptions.validation
        # The stopping and calibration sets each get half of the validation fraction of the 90% that is not tested.
        half_fraction = 0.05 if is_default else 0.45 * assigner.validation_fraction
        validation_percent = 200 * half_fraction
        name = f"{90 - validation_percent:.0f}/{validation_percent:.0f}/10"
        fractions = [round(0.9 - 2 * half_fraction, 9), half_fraction, half_fraction, 0.1]
        return name, [_LabelledFold(*assigner.partition(rows, fractions))]
    unit_count = len(set(assigner.unit_ids[rows].tolist()))
    if unit_count < fold_count:
        raise UqbenchError(f"{fold_count} folds need more than the {unit_count} groups there are. Lower --folds.")
    test_partitions = assigner.partition(rows, [1 / fold_count] * fold_count)
    folds = [_make_fold(assigner, rows, test_rows, index) for index, test_rows in enumerate(test_partitions)]
    return f"{fold_count} folds" if is_by_image else f"{fold_count} grouped folds", folds


def _make_fold(
    assigner: StratifiedGroupAssigner, rows: np.ndarray, test_rows: np.ndarray, fold_index: int
) -> _LabelledFold:
    """Return the fold that tests on `test_rows`, and trains and validates on the rest of `rows`."""
    train_rows, stop_rows, calibration_rows = assigner.split_off_validation(np.setdiff1d(rows, test_rows), fold_index)
    return _LabelledFold(train_rows, stop_rows, calibration_rows, test_rows)


def _make_leave_one_out_folds(
    assigner: StratifiedGroupAssigner, eligible_rows: Sequence[np.ndarray], requested_fold_count: int | None
) -> list[_LabelledFold]:
    """Return a fold for each held-out value, from its `eligible_rows`.

    Each fold also has an internal test set, of the size that `requested_fold_count` implies. No case is in two of them.
    """
    implied_fold_count = 10 if requested_fold_count == 1 else requested_fold_count or DEFAULT_FOLD_COUNT
    test_divisor = max(len(eligible_rows), implied_fold_count)
    folds = []
    tested_rows = np.empty(0, int)
    for fold_index, rows in enumerate(eligible_rows):
        untested_rows = np.setdiff1d(rows, tested_rows)
        test_rows = untested_rows
        if len(untested_rows):
            fraction = min(0.5, len(rows) / test_divisor / len(untested_rows))
            test_rows = assigner.partition(untested_rows, [fraction, 1 - fraction], f"test{fold_index}")[0]
        folds.append(_make_fold(assigner, rows, test_rows, fold_index))
        tested_rows = np.concatenate([tested_rows, test_rows])
    return folds


def _split_as_declared(
    data: PreparedDataset, unit_ids: np.ndarray, assigner: StratifiedGroupAssigner, rows: np.ndarray
) -> tuple[str, list[_LabelledFold], list[str]]:
    """Return the name, the folds and the notes of the dataset's declared split of `rows`, without leaking cases.

    A `val` or `test` row is never trained on, and the test set stays complete. Training rows replace only a split
    that is not declared: a fraction of them is used for validation, or they are cross-validated.
    """
    split_names = _get_declared_split_names(data)[rows]
    train_rows = rows[split_names == "train"]
    val_rows = rows[split_names == "val"]
    test_rows = rows[split_names == "test"]
    if not len(train_rows):
        raise UqbenchError("The official split has no training case. Pass --folds to cross-validate its cases.")
    declared_count = len(train_rows) + len(val_rows)
    val_rows = val_rows[~np.isin(unit_ids[val_rows], unit_ids[test_rows])]
    train_rows = train_rows[~np.isin(unit_ids[train_rows], unit_ids[np.concatenate([val_rows, test_rows])])]
    notes = []
    if dropped_count := declared_count - len(train_rows) - len(val_rows):
        notes.append(f"{dropped_count} training or validation cases were dropped: they leak into another split.")
    if not len(train_rows):
        raise UqbenchError("Every training case shares a patient or an image with a val or test case. Pass --folds.")
    if len(test_rows):
        name = "official split"
        test_partitions = [test_rows]
    else:
        name = f"{DEFAULT_FOLD_COUNT} grouped folds of the training split"
        _, training_folds = _make_folds(assigner, train_rows, DEFAULT_FOLD_COUNT, is_by_image=False)
        test_partitions = [fold.test for fold in training_folds]
    folds = [
        _LabelledFold._make(
            [*_partition_declared_train_and_val(assigner, np.setdiff1d(train_rows, partition), val_rows), partition]
        )
        for partition in test_partitions
    ]
    added_count = len(folds[0].stop) + len(folds[0].calibration) - len(val_rows)
    if len(val_rows) and added_count:
        notes.append(f"{added_count} training cases joined the val split, to reach split.validation.")
    return name, folds, notes


def _partition_declared_train_and_val(
    assigner: StratifiedGroupAssigner, train_rows: np.ndarray, val_rows: np.ndarray
) -> list[np.ndarray]:
    """Return the training, stopping and calibration rows of a declared split.

    Some of `train_rows` become validation rows if `val_rows` is empty, or smaller than a non-default
    `split.validation` requests.
    """
    if not len(val_rows):
        return assigner.split_off_validation(train_rows, 0)
    missing_count = assigner.validation_fraction * (len(train_rows) + len(val_rows)) - len(val_rows)
    if assigner.validation_fraction != SplitOptions.validation and missing_count >= 1:
        fraction = missing_count / len(train_rows)
        train_rows, added_rows = assigner.partition(train_rows, [1 - fraction, fraction], "validation")
        val_rows = np.union1d(val_rows, added_rows)
    if len(np.unique(assigner.unit_ids[val_rows])) < 2:
        raise UqbenchError(
            "The val split has 1 group, and stopping and calibration need one each. Declare more val cases, or add "
            "training cases to them with --set split.validation=0.15."
        )
    return [train_rows, *assigner.partition(val_rows, [0.5, 0.5])]


def assign_ambiguous_rows(
    data: PreparedDataset, unit_ids: np.ndarray, folds: Sequence[Sequence[np.ndarray]]
) -> list[np.ndarray]:
    """Return the unlabelled rows that each of `folds` predicts. The last array of a fold is its test rows.

    A case is assigned to the fold that tests its unit. Units without a labelled case are distributed round-robin.
    """
    rows = np.flatnonzero(~data.labelled_mask)
    unlabelled_unit_mask = ~np.isin(unit_ids[rows], unit_ids[data.labelled_mask])
    round_robin_folds = np.unique(unit_ids[rows], return_inverse=True)[1] % len(folds)
    tested_masks = [np.isin(unit_ids[rows], unit_ids[fold[-1]]) for fold in folds]
    return [
        rows[tested_mask | (unlabelled_unit_mask & (round_robin_folds == fold_index))]
        for fold_index, tested_mask in enumerate(tested_masks)
    ]


def _add_ambiguous_rows(
    data: PreparedDataset, unit_ids: np.ndarray, folds: Sequence[_LabelledFold], excluded_masks: Sequence[np.ndarray]
) -> list[FoldIndices]:
    """Complete `folds` with their unlabelled rows. `excluded_masks` has one mask for each fold, or one for all."""
    if len(excluded_masks) == 1:
        excluded_masks = [excluded_masks[0]] * len(folds)
    return [
        FoldIndices(*fold, ambiguous=rows[~excluded_mask[rows]])
        for fold, rows, excluded_mask in zip(
            folds, assign_ambiguous_rows(data, unit_ids, folds), excluded_masks, strict=True
        )
    ]


def _validate_held_out_classes(
    data: PreparedDataset, held_out: hold_out.HoldOut, eligible_rows: Sequence[np.ndarray]
) -> None:
    """Raise `UqbenchError` if a held-out set has a class that none of its `eligible_rows` for training has."""
    for set_index, (name, rows) in enumerate(held_out.rows.items()):
        internal_rows = eligible_rows[set_index if held_out.is_leave_one_out else 0]
        unseen_indices = np.flatnonzero(data.class_mask[rows].any(0) & ~data.class_mask[internal_rows].any(0)).tolist()
        if unseen_indices:
            raise UqbenchError(f"The class {data.traits.classes[unseen_indices[0]]} of {name} has no case to train on.")


def _validate_fold_sizes(data: PreparedDataset, folds: Sequence[FoldIndices]) -> None:
    """Raise `UqbenchError` if a fold has fewer than two training cases, or no stopping, calibration or test case."""
    for fold in folds:
        if len(fold.train) < 2 or not (len(fold.stop) and len(fold.calibration) and len(fold.test)):
            alternative = ", or --folds 1" if len(folds) > 1 else ""
            raise UqbenchError(
                f"{data.summarise()['n_groups']} groups are too few to keep training, stopping, calibration and "
                f"test cases apart. Use more data{alternative}."
            )


def _describe_missing_classes(data: PreparedDataset, folds: Sequence[FoldIndices]) -> list[str]:
    """Return a note for each class that is absent from the training set or the test set of any fold."""
    notes = []
    for class_index, class_name in enumerate(data.traits.classes):
        for split_name, split_title in (("train", "training"), ("test", "test")):
            missing_count = sum(not data.class_mask[getattr(fold, split_name), class_index].any() for fold in folds)
            if missing_count:
                notes.append(f"Class {class_name} has no {split_title} case in {missing_count} of {len(folds)} folds.")
    return notes


def select_training_rows(data: PreparedDataset, split: Split, fold_index: int, fraction: float) -> np.ndarray:
    """Return a fold's training rows, or a stratified `fraction` of them by whole units. Its other rows never change."""
    rows = split.folds[fold_index].train
    if fraction < 1:
        rows = StratifiedGroupAssigner(data, split.unit_ids, data.groups, 0).partition(
            rows, [fraction, 1 - fraction], "fraction"
        )[0]
    if len(rows) < 2:
        raise UqbenchError(f"train.fraction={fraction:g} leaves fewer than two training cases.")
    return rows


def select_soft_label_rows(data: PreparedDataset, split: Split, fold_index: int, train_rows: np.ndarray) -> np.ndarray:
    """Return the unlabelled rows with votes that may be added to `train_rows`, except units that the fold predicts."""
    fold = split.folds[fold_index]
    unit_ids = split.unit_ids
    rows = np.flatnonzero(~data.labelled_mask & ~np.isnan(data.votes[:, 0]))
    other_labelled_rows = np.setdiff1d(np.flatnonzero(data.labelled_mask), train_rows)
    held_out_rows = [fold_rows[fold_index] for fold_rows in split.held_out_rows.values()]
    reserved_rows = np.concatenate([other_labelled_rows, fold.ambiguous, *held_out_rows])
    excluded_mask = np.isin(unit_ids[rows], unit_ids[reserved_rows])
    if split.is_official:
        excluded_mask |= np.isin(_get_declared_split_names(data)[rows], ("val", "test"))
    if len(train_rows) < len(fold.train):  # With train.fraction below 1, no new unit may be added.
        excluded_mask |= ~np.isin(unit_ids[rows], unit_ids[train_rows])
    return rows[~excluded_mask]
