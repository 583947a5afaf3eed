"""Infers patients from paths: from directories that are named like ids, or from repeated tokens of file names."""

import collections
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass

from uqbench.data.identifiers import MIN_PATIENT_COUNT

_PREFIXED_ID = r"(?:patient|pat|pt|subject|subj|sub|participant|person|donor|case|mrn|pid|id|p)[ _-]?\d+"
_ID_LIKE_NAME = re.compile(rf"\d{{3}}(?!\d*\)$)|^{_PREFIXED_ID}", re.IGNORECASE)
_COUNTER_OR_DATE = re.compile(
    r"(?:slice|frame|tile|patch|view|aug|rot|fold|part|batch|[xyz])[ _-]?\d+$|^(?:19|20)\d\d(?:[01]\d[0-3]\d)?$",
    re.IGNORECASE,
)
_ID_WITH_VISIT = re.compile(r"(.*\d[a-z]?)[ _.-](?:[a-z]*0*1?\d|(?:19|20)\d{6}|[a-z]{1,9})", re.IGNORECASE)
_MAX_MEAN_VISITS = 5
_MIN_ID_COUNT = 5
"""Fewer distinct ids, with no prefix such as "patient", are weak evidence of patients."""
_MAX_TOKEN_COUNT = 8
_MAX_COUNTER_TO_COUNT_RATIO = 1.2
"""Numbers are a counter, with a few gaps, if none exceeds this multiple of their count."""
_MIN_MEAN_FILES_PER_ID = 1.5
_MIN_LATER_TOKEN_PURITY = 0.99
_PREFIXED_ID_PATTERN = rf"(?i)(?<![a-z0-9])({_PREFIXED_ID}[a-z]?)(?![a-z0-9])"
_LEADING_ID_PATTERN = r"(?:^|/)([^/\d]*\d[^\W_]*)[ _.-][^/]*[^\W_][^/]*\.\w+$"
_FIRST_WORD_PATTERN = r"(?:^|/)([^\W\d_]+)[ _.(-][^/]*$"
_IN_DIRECTORIES = "their directory names"
_IN_FILE_NAMES = "their file names"


@dataclass(frozen=True)
class PatientEvidence:
    """The patient ids that a list of paths appears to contain.

    patients: each path's id, or None if it has none.
    location: which part of the paths has the ids, as a phrase for messages.
    pattern: a value of `data.patient_pattern` that extracts the same ids.
    is_conclusive: whether the evidence is strong enough to use without the user's confirmation.
    """

    patients: list[str | None]
    location: str
    pattern: str
    is_conclusive: bool

    @property
    def examples(self) -> str:
        """The first three distinct ids, separated by commas."""
        return ", ".join(list(dict.fromkeys(filter(None, self.patients)))[:3])


def is_like_an_id(name: str) -> bool:
    """Return whether a name resembles an id: it has three digits in a row, or starts as "patient7" or "sub-2" do.

    name: the name of a directory or file.
    """
    return bool(_ID_LIKE_NAME.search(name))


def find_patients_in_paths(
    paths: Sequence[str], labels: Sequence[object], inner_directories: Sequence[Sequence[str]], *, strict: bool
) -> PatientEvidence | None:
    """Return the strongest evidence of patient ids in `paths`, or None.

    `labels` has each path's label, and `inner_directories` its directories that name neither a class nor a split.
    `strict` means that those directories have no other known purpose, so even a few of them are evidence.
    """
    candidates = [_find_in_directories(paths, inner_directories, strict), _find_in_file_names(paths, labels)]
    return max(filter(None, candidates), key=lambda evidence: evidence.is_conclusive, default=None)


def _count_distinct_ids(ids: Sequence[str | None]) -> int:
    return len(set(ids) - {None})


def _find_in_directories(
    paths: Sequence[str], inner_directories: Sequence[Sequence[str]], strict: bool
) -> PatientEvidence | None:
    """Return the evidence in directory names: prefixed ids first, then id-like names, then any level with many."""
    common_names = set(inner_directories[0]).intersection(*inner_directories)
    varying_names = [[name for name in names if name not in common_names] for names in inner_directories]
    prefixed_ids = [
        next((name for name in names if re.match(_PREFIXED_ID, name, re.IGNORECASE)), None) for names in varying_names
    ]
    if _count_distinct_ids(prefixed_ids) > 1:
        return _make_directory_evidence(paths, prefixed_ids, is_conclusive=True)

    ids = [
        next((name for name in names if is_like_an_id(name) and not _COUNTER_OR_DATE.search(name)), None)
        for names in varying_names
    ]
    id_count = _count_distinct_ids(ids)
    if id_count >= (2 if strict else MIN_PATIENT_COUNT):
        return _make_directory_evidence(paths, ids, is_conclusive=id_count >= _MIN_ID_COUNT)

    names_by_depth = [
        [names[depth] if depth < len(names) else None for names in varying_names]
        for depth in range(max(map(len, varying_names)))
    ]
    for level_names in names_by_depth:
        if _count_distinct_ids(level_names) >= MIN_PATIENT_COUNT:
            return _make_directory_evidence(paths, level_names, is_conclusive=strict)
    if strict and names_by_depth:
        most_varied_names = max(names_by_depth, key=lambda names: len(set(names)))
        return _make_directory_evidence(paths, most_varied_names, is_conclusive=False)
    return None


def _make_directory_evidence(paths: Sequence[str], ids: list[str | None], *, is_conclusive: bool) -> PatientEvidence:
    """Return the evidence that the directory names `ids`, one for each of `paths`, are patients or their visits."""
    first_path, first_id = next((path, name) for path, name in zip(paths, ids, strict=True) if name)
    prefix = "^" + "[^/]+/" * first_path.split("/").index(first_id)
    patients = _strip_visits(ids) if is_conclusive else None
    if patients:
        return PatientEvidence(patients, _IN_DIRECTORIES, f"{prefix}([^/]+)[ _.-][^/]+/", is_conclusive)
    return PatientEvidence(ids, _IN_DIRECTORIES, f"{prefix}([^/]+)/", is_conclusive)


def _strip_visits(ids: Sequence[str | None]) -> list[str | None] | None:
    """Return `ids` without a suffix that numbers a patient's few visits, as in `P17-001`, or None if they have none."""
    matches = {name: _ID_WITH_VISIT.fullmatch(name) for name in set(ids) if name}
    patient_by_id = {name: match[1] if match else name for name, match in matches.items()}
    patient_count = len(set(patient_by_id.values()))
    if not max(_MIN_ID_COUNT, len(patient_by_id) / _MAX_MEAN_VISITS) <= patient_count < len(patient_by_id):
        return None
    return [patient_by_id[name] if name else name for name in ids]


def _extract_ids(pattern: str, file_names: Sequence[str]) -> list[str | None]:
    """Return the first group of `pattern` in each of `file_names`, or None where it does not match."""
    return [match[1] if match else None for match in map(re.compile(pattern).search, file_names)]


def _count_files_by_id(ids: Sequence[str | None], file_names: Sequence[str]) -> collections.Counter[str]:
    """Count each id's distinct `file_names`. One file name in several directories is only a counter that restarts."""
    return collections.Counter(name for name, _ in set(zip(ids, file_names, strict=True)) if name)


def _compute_label_purity(ids: Sequence[str | None], labels: Sequence[object]) -> float:
    """Return the number of distinct `ids` over that of distinct (id, label) pairs. It is 1 if each id has one label."""
    return len(set(ids)) / len(set(zip(ids, labels, strict=True)))


def _find_in_later_tokens(file_names: Sequence[str]) -> list[PatientEvidence]:
    """Return inconclusive evidence for each token position after the first whose values repeat as ids do."""
    candidates = []
    max_token_count = max(len(re.findall(r"[^\W_]+", file_name)) for file_name in file_names)
    for token_index in range(1, min(_MAX_TOKEN_COUNT, max_token_count - 1)):
        pattern = rf"(?:^|/)(?:[^\W_]+[ _.()-]+){{{token_index}}}([^\W_]+)[^/]*\.\w+$"
        ids = [token if token and re.search(r"\d", token) else None for token in _extract_ids(pattern, file_names)]
        file_counts = _count_files_by_id(ids, file_names)
        id_count = len(file_counts)
        is_counter = all(
            _COUNTER_OR_DATE.search(name) or (name.isdecimal() and int(name) <= _MAX_COUNTER_TO_COUNT_RATIO * id_count)
            for name in file_counts
        )
        ids_repeat = file_counts.total() >= _MIN_MEAN_FILES_PER_ID * id_count
        if id_count >= MIN_PATIENT_COUNT and ids_repeat and not is_counter:
            candidates.append(PatientEvidence(ids, _IN_FILE_NAMES, pattern, is_conclusive=False))
    return candidates


def _find_in_file_names(paths: Sequence[str], labels: Sequence[object]) -> PatientEvidence | None:
    """Return the evidence in file names: prefixed ids first, then a repeated first token, then a later token."""
    file_names = [posixpath.basename(path) for path in paths]
    prefixed_ids = _extract_ids(_PREFIXED_ID_PATTERN, file_names)
    prefixed_counts = _count_files_by_id(prefixed_ids, file_names)
    if len(prefixed_counts) > 1 and max(prefixed_counts.values()) > 1:
        return PatientEvidence(prefixed_ids, _IN_FILE_NAMES, _PREFIXED_ID_PATTERN + "[^/]*$", is_conclusive=True)

    later_candidates = _find_in_later_tokens(file_names)
    for pattern in (_LEADING_ID_PATTERN, _FIRST_WORD_PATTERN):
        ids = _extract_ids(pattern, file_names)
        file_counts = _count_files_by_id(ids, file_names)
        id_count = len(file_counts)
        purity = _compute_label_purity(ids, labels)
        are_class_names = purity == 1 and id_count <= 2 * len(set(labels))
        if id_count < _MIN_ID_COUNT or file_counts.total() < id_count + 2 or are_class_names:
            continue
        for candidate in later_candidates:
            if _compute_label_purity(candidate.patients, labels) > max(_MIN_LATER_TOKEN_PURITY, purity):
                return candidate
        has_many_small_groups = id_count >= MIN_PATIENT_COUNT and max(file_counts.values()) <= len(paths) / 4
        is_conclusive = has_many_small_groups and not any(map(_COUNTER_OR_DATE.search, file_counts))
        return PatientEvidence(ids, _IN_FILE_NAMES, pattern, is_conclusive)
    if len(prefixed_counts) > len(paths) / 2:  # Most files have a patient id, and none repeats.
        return None
    return next(iter(later_candidates), None)
