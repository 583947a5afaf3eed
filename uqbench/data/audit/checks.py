"""The audit's checks. Each yields an `AuditIssue` for every reason to distrust a dataset's scores."""

import collections
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from uqbench.data.audit.duplicates import DuplicatePairs, find_connected_components, find_equal_key_pairs
from uqbench.data.columns import is_impersonal
from uqbench.data.store import PreparedDataset
from uqbench.scoring.metrics.ranking import auc

MIN_UNITS_PER_CLASS = 10
MIN_SHORTCUT_AUC = 0.75
_SHORTCUT_BIN_COUNT = 16
_SHORTCUT_FOLD_COUNT = 5
_SHORTCUT_MIN_Z_SCORE = 4
_MAX_EXAMPLE_COUNT = 5
_MAX_LISTED_VALUES = 4
_REDACTED_COLUMN = "a column (named only in the audit's output)"


@dataclass(frozen=True)
class AuditIssue:
    """One problem in a dataset. Its fields are keys of the audit's JSON output.

    kind: the identifier of the check, such as "shortcut".
    message: the description. It may name a private column, so it is only shown to the user.
    count: the number of cases, groups or values that the issue affects.
    repaired: whether a run corrects it automatically.
    examples: pairs of case ids, which are only shown to the user.
    """

    kind: str
    message: str
    count: int
    repaired: bool = False
    examples: Sequence[Sequence[str]] = field(default_factory=list)

    @property
    def redacted_message(self) -> str:
        """The message without the name of any private column."""
        return redact_column_name(self.message)

    @property
    def is_split_leakage(self) -> bool:
        """Whether the issue is a leak in the dataset's own split."""
        return self.kind.endswith("across splits")


def redact_column_name(message: str) -> str:
    """Return an issue's `message` with a shortcut's column name redacted, unless the column is impersonal."""
    # Records of format 1 have "alone tells".
    match = re.fullmatch(r"Shortcut: (.*?)( alone (?:predicts class|tells) .*)", message, re.DOTALL)
    if not match or is_impersonal(match[1]):
        return message
    return f"Shortcut: {_REDACTED_COLUMN}{match[2]}"


def run_checks(data: PreparedDataset, duplicate_pairs: DuplicatePairs, unit_ids: np.ndarray) -> list[AuditIssue]:
    """Run every check on `data`. `unit_ids` is equal for the rows that a split keeps together."""
    return [
        *_check_split_leakage(data, duplicate_pairs),
        *_check_duplicates(data, duplicate_pairs, unit_ids),
        *_check_class_sizes(data, unit_ids),
        *_check_mixed_acquisition(data),
        *_check_shortcuts(data, unit_ids),
    ]


def _get_example_ids(data: PreparedDataset, row_pairs: Iterable[Iterable[int]]) -> list[list[str]]:
    """Return the case ids of the first few `row_pairs`."""
    return [[data.columns["id"][row] for row in pair] for pair in itertools.islice(row_pairs, _MAX_EXAMPLE_COUNT)]


def _select_differing_pairs(row_pairs: np.ndarray, row_values: np.ndarray) -> np.ndarray:
    """Return the `row_pairs` whose two `row_values` differ."""
    first_values, second_values = row_values[row_pairs.T]
    return np.asarray(row_pairs[first_values != second_values])


def _check_split_leakage(data: PreparedDataset, duplicate_pairs: DuplicatePairs) -> Iterator[AuditIssue]:
    """Report the groups and images that occur in two subsets of the dataset's own split."""
    split_names = np.array([name or "" for name in data.columns["split"]])
    if not (split_names == "test").any():
        return
    leaking_pairs = _select_differing_pairs(find_equal_key_pairs(data.columns["group"]), split_names)
    if group_count := len(set(leaking_pairs[:, 0].tolist())):
        message = f"Groups (by {data.traits.unit}) that occur in two subsets of the dataset's split: {group_count}."
        examples = _get_example_ids(data, leaking_pairs)
        yield AuditIssue("patients across splits", message, group_count, repaired=True, examples=examples)

    edges_by_match_type = {"exact": [duplicate_pairs.exact], "near": [duplicate_pairs.exact, duplicate_pairs.certain]}
    reported_mask = np.zeros(len(split_names), bool)
    for match_type, edge_arrays in edges_by_match_type.items():
        clusters = find_connected_components(len(split_names), *edge_arrays)
        training_row_by_cluster = {clusters[row]: row for row in np.flatnonzero(split_names == "train").tolist()}
        duplicate_mask = np.isin(clusters, list(training_row_by_cluster)) & ~reported_mask
        reported_mask |= duplicate_mask
        for split_name, (label, class_name) in itertools.product(("test", "val"), enumerate(data.traits.classes)):
            class_mask = (split_names == split_name) & data.class_mask[:, label]
            rows = np.flatnonzero(class_mask & duplicate_mask).tolist()
            if not rows:
                continue
            message = (
                f"{len(rows)} of {class_mask.sum()} {split_name} cases of {class_name} are {match_type} duplicates of "
                "training images."
            )
            examples = _get_example_ids(data, ((training_row_by_cluster[clusters[row]], row) for row in rows))
            yield AuditIssue(f"{match_type} copies across splits", message, len(rows), repaired=True, examples=examples)


def _check_duplicates(
    data: PreparedDataset, duplicate_pairs: DuplicatePairs, unit_ids: np.ndarray
) -> Iterator[AuditIssue]:
    """Report nested files, duplicates in different groups or with different labels, and uncertain duplicates."""
    if file_count := data.traits.nested_copies:
        message = f"Files skipped as nested copies of others: {file_count}."
        yield AuditIssue("nested copies", message, file_count, repaired=True)

    groups = np.array(data.groups)
    for kind, description, pairs in (
        ("exact copies", "Exact duplicates", duplicate_pairs.exact),
        ("near copies", "Near duplicates (compressed, resized, flipped or rotated)", duplicate_pairs.certain),
    ):
        cross_group_pairs = _select_differing_pairs(pairs, groups)
        if len(cross_group_pairs):
            image_count = len(groups) - len(np.unique(find_connected_components(len(groups), cross_group_pairs)))
            message = f"{description} that were assigned to the group of the matching image: {image_count}."
            examples = _get_example_ids(data, cross_group_pairs)
            yield AuditIssue(kind, message, image_count, repaired=True, examples=examples)

    confirmed_pairs = np.concatenate([duplicate_pairs.exact, duplicate_pairs.certain])
    first_labels, second_labels = data.labels[confirmed_pairs.T]
    conflict_mask = (first_labels != second_labels) & (first_labels >= 0) & (second_labels >= 0)
    conflicting_pairs = confirmed_pairs[conflict_mask.any(tuple(range(1, conflict_mask.ndim)))]
    if len(conflicting_pairs):
        clusters = find_connected_components(len(groups), confirmed_pairs)
        image_count = len(set(clusters[conflicting_pairs[:, 0]].tolist()))
        message = f"Images that have a duplicate with a different label: {image_count}."
        yield AuditIssue("two labels", message, image_count, examples=_get_example_ids(data, conflicting_pairs))

    uncertain_pairs = _select_differing_pairs(duplicate_pairs.likely, unit_ids)
    if pair_count := len(uncertain_pairs):
        message = f"Pairs of possible near duplicates, below the similarity threshold for grouping: {pair_count}."
        yield AuditIssue("possible copies", message, pair_count, examples=_get_example_ids(data, uncertain_pairs))


def _check_class_sizes(data: PreparedDataset, unit_ids: np.ndarray) -> Iterator[AuditIssue]:
    """Report each class with fewer than `MIN_UNITS_PER_CLASS` independent units."""
    for label, class_name in enumerate(data.traits.classes):
        class_mask = data.class_mask[:, label]
        class_unit_ids = unit_ids[class_mask]
        unit_count = len(np.unique(class_unit_ids))
        if unit_count < MIN_UNITS_PER_CLASS:
            message = f"Class {class_name} has too few independent groups for reliable metrics: {unit_count}."
            yield AuditIssue("few groups", message, unit_count)


def _check_mixed_acquisition(data: PreparedDataset) -> Iterator[AuditIssue]:
    """Report files that differ in modality, bit depth or window."""
    for key, description in (("modality", "modalities"), ("bits", "bit depths"), ("window", "windows")):
        metadata_by_row = {row: metadata for row, metadata in enumerate(data.columns["meta"]) if metadata.get(key)}
        last_row_by_value = {metadata[key]: row for row, metadata in metadata_by_row.items()}
        if len(last_row_by_value) < 2:
            continue
        value_counts = collections.Counter(metadata[key] for metadata in metadata_by_row.values())
        entries = [f"{value} ({count:,})" for value, count in value_counts.most_common(_MAX_LISTED_VALUES)]
        if len(value_counts) > _MAX_LISTED_VALUES:
            entries.append("...")
        message = f"The files have mixed {description}: {', '.join(entries)}."
        modalities = {metadata.get("modality") for metadata in metadata_by_row.values()}
        is_repaired = key == "window" and modalities == {"CT"} and "CT" in (data.traits.display.windows or {})
        if is_repaired:
            message += " All are read with one window."
        examples = _get_example_ids(data, [list(last_row_by_value.values())[:2]])
        yield AuditIssue(f"mixed {description}", message, len(value_counts), is_repaired, examples)


def _discretize_values(values: Sequence[object], max_bin_count: int) -> tuple[np.ndarray, int]:
    """Return the bin index of each of `values`, and the number of bins.

    Each distinct value has a bin. Numbers with over `max_bin_count` distinct values are cut at quantiles instead, with
    one more bin for missing values.
    """
    texts, text_indices = np.unique(["" if value is None else str(value) for value in values], return_inverse=True)
    try:
        numbers = np.array([float(text.replace(",", ".") or "nan") for text in texts])[text_indices]
    except ValueError:
        return text_indices, len(texts)
    finite_mask = np.isfinite(numbers)
    if len(texts) <= max_bin_count or not finite_mask.any():
        return text_indices, len(texts)
    quantiles = np.quantile(
        numbers[finite_mask], np.arange(1, max_bin_count + 1) / max_bin_count, method="inverted_cdf"
    )
    edges, quantile_counts = np.unique(quantiles, return_counts=True)
    # A value so frequent that it spans several quantiles gets a separate bin.
    lower_edges = [numbers[numbers < edge].max() for edge in edges[quantile_counts > 1] if (numbers < edge).any()]
    edges = np.union1d(edges, lower_edges)
    return np.where(finite_mask, np.searchsorted(edges, numbers), len(edges)), len(edges) + 1


def _compute_lookup_auc(
    cell_indices: np.ndarray, bin_count: int, positive_mask: np.ndarray, labelled_mask: np.ndarray
) -> float:
    """Return the cross-validated AUC of predicting `positive_mask` from the positive rate of each case's bin.

    `cell_indices` has `fold_index * bin_count + bin_index` for each case. Only cases in `labelled_mask` count.
    """

    def count_by_fold_and_bin(mask: np.ndarray) -> np.ndarray:
        return np.bincount(cell_indices, mask, _SHORTCUT_FOLD_COUNT * bin_count).reshape(_SHORTCUT_FOLD_COUNT, -1)

    positive_counts = count_by_fold_and_bin(positive_mask)
    labelled_counts = count_by_fold_and_bin(labelled_mask)
    prior = positive_counts.sum() / max(1, labelled_counts.sum())
    # Each fold is predicted from the other folds, with one pseudo-case at the prior.
    rates = (positive_counts.sum(0) - positive_counts + prior) / (labelled_counts.sum(0) - labelled_counts + 1)
    _, ranks = np.unique(rates.ravel(), return_inverse=True)
    positives_by_rank = np.bincount(ranks, positive_counts.ravel())[:, None, None]
    totals_by_rank = np.bincount(ranks, labelled_counts.ravel())[:, None, None]
    return float(auc(positives_by_rank, totals_by_rank - positives_by_rank)[0])


def _compute_min_significant_auc(positive_count: int, negative_count: int) -> float:
    """Return the AUC that is four standard errors above chance, so that a small dataset gives no false positive."""
    # The variance of the Mann-Whitney AUC under the null hypothesis.
    variance = (positive_count + negative_count + 1) / (12 * positive_count * negative_count)
    return float(0.5 + _SHORTCUT_MIN_Z_SCORE * np.sqrt(variance))


def _check_shortcuts(data: PreparedDataset, unit_ids: np.ndarray) -> Iterator[AuditIssue]:
    """Report each metadata column that alone predicts a class, in a lookup table cross-validated by unit."""
    rows = np.flatnonzero(data.labelled_mask)
    row_metadata = [data.columns["meta"][row] for row in rows.tolist()]
    _, unit_indices = np.unique(unit_ids[rows], return_inverse=True)
    fold_indices = np.random.default_rng(0).integers(_SHORTCUT_FOLD_COUNT, size=unit_indices.max() + 1)[unit_indices]
    positive_mask = data.class_mask[rows]
    labelled_mask = data.traits.target.compute_known_mask(data.labels[rows])
    positive_unit_counts = [len(np.unique(unit_indices[mask])) for mask in positive_mask.T]
    negative_unit_counts = [len(np.unique(unit_indices[mask])) for mask in (labelled_mask & ~positive_mask).T]

    for key in dict.fromkeys(key for metadata in row_metadata for key in metadata):
        values = [metadata.get(key) for metadata in row_metadata]
        bin_indices, bin_count = _discretize_values(values, _SHORTCUT_BIN_COUNT)
        cell_indices = fold_indices * bin_count + bin_indices
        best_auc = 0.0
        best_label = 0
        for label, unit_counts in enumerate(zip(positive_unit_counts, negative_unit_counts, strict=True)):
            class_auc = _compute_lookup_auc(cell_indices, bin_count, positive_mask[:, label], labelled_mask[:, label])
            if all(unit_counts) and class_auc > max(best_auc, _compute_min_significant_auc(*unit_counts)):
                best_auc = class_auc
                best_label = label
        if best_auc >= MIN_SHORTCUT_AUC:
            column = "file size" if key == "bytes" else key
            class_name = data.traits.classes[best_label]
            message = f"Shortcut: {column} alone predicts class {class_name}, with AUC {best_auc:.2f}."
            yield AuditIssue("shortcut", message, positive_unit_counts[best_label])
