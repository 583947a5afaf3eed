"""Exclude the patients of a site that the source model was trained, validated or adapted on."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from uqbench.data.trained_split import MAX_SHARED_FRACTION
from uqbench.results.training_overlap import get_name_key
from uqbench.results.validation_rows import find_duplicate_outputs
from uqbench.util.errors import UqbenchError

_MIN_DUPLICATE_COUNT = 4
"""Fewer rows with a source row's outputs occur by chance in large tables."""
_ADAPTED_REMEDY = (
    " Once such cases have labels, `uqbench adapt` on the original source scores them by cross-validation."
)


def make_id_keys(ids: Iterable[str]) -> frozenset[str]:
    """Return `ids` without differences of spelling, such as letter case and leading zeros."""
    return frozenset(map(get_name_key, set(ids)))


def find_shared_ids(ids: Sequence[str], source_keys: Collection[str]) -> np.ndarray:
    """Return a mask of the `ids` that are among `source_keys`, which come from `make_id_keys`."""
    shared_ids = {name for name in set(ids) if get_name_key(name) in source_keys} if source_keys else set()
    return np.fromiter(map(shared_ids.__contains__, ids), bool, len(ids))


def find_shared_outputs(source_probabilities: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return a mask of the rows of `probabilities` that repeat a row of `source_probabilities`."""
    mask = find_duplicate_outputs(source_probabilities, probabilities)
    return np.asarray(mask & (mask.sum() >= min(_MIN_DUPLICATE_COUNT, len(mask))))


def exclude_overlap(
    groups: np.ndarray,
    id_mask: np.ndarray,
    content_mask: np.ndarray,
    *,
    shared_ids: str,
    origin: str,
    content: str,
    is_adapted: bool = False,
) -> tuple[np.ndarray, list[str]]:
    """Return the indices of the cases whose group shares nothing with the source, and a note on the others.

    id_mask: true for each case whose patient id or case id occurs in the source's training or validation cases.
    content_mask: true for each case whose image or outputs occur there.
    shared_ids: the value of `sets.shared_ids`. With "auto", a substantial overlap is an error.
    origin: names the site in errors.
    content: what `content_mask` compared, such as "an image".
    is_adapted: whether the masks refer instead to the cases on which a derived run was adapted.
    """
    seen_cases = "the cases on which the run was adapted" if is_adapted else "the source's training or validation cases"
    adapted_remedy = _ADAPTED_REMEDY if is_adapted else ""
    case_count = len(groups)
    excluded_by_id_mask = np.isin(groups, groups[id_mask & (shared_ids != "different")])
    excluded_by_content_mask = np.isin(groups, groups[content_mask])
    excluded_mask = excluded_by_id_mask | excluded_by_content_mask
    excluded_count = int(excluded_mask.sum())
    content_count = int(excluded_by_content_mask.sum())
    max_count = MAX_SHARED_FRACTION * case_count
    if content_count == case_count or (content_count > max_count and shared_ids != "same"):
        remedy = "" if content_count == case_count else ", or pass --set sets.shared_ids=same to exclude those"
        raise UqbenchError(
            f"{origin} overlaps the source: {content_count:,} of its {case_count:,} cases have {content} of "
            f"{seen_cases}, or belong to such a patient. Pass only new cases{remedy}.{adapted_remedy}"
        )
    if excluded_count == case_count or (excluded_count > max_count and shared_ids == "auto"):
        remedy = "" if excluded_count == case_count else " To exclude those cases, pass --set sets.shared_ids=same."
        raise UqbenchError(
            f"{origin} overlaps the source: {excluded_count:,} of its {case_count:,} cases have a patient id or case "
            f"id of {seen_cases}. If they are different patients, as when both hospitals "
            f"count from 1, pass --set sets.shared_ids=different.{remedy}{adapted_remedy}"
        )
    notes = []
    if excluded_count:
        notes.append(
            f"{excluded_count:,} of the site's {case_count:,} cases were left out: their patients share an id or "
            f"{content} with {seen_cases}."
        )
    return np.flatnonzero(~excluded_mask), notes
