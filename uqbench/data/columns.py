"""Infers the roles of a table's columns. The `table` dataset and `uqbench score` follow the same rules.

A role is assigned if the columns' names and values determine it. If it is ambiguous and the choice matters, an error
names the candidates and the option that selects one.
"""

import re
from collections.abc import Callable, Mapping, Sequence

from uqbench.data.contract import Side, side_named
from uqbench.data.identifiers import MIN_PATIENT_COUNT, Repetition, classify_repetition, normalize_ids
from uqbench.data.labels import is_missing, unify_spellings
from uqbench.io.table import Row, column_name
from uqbench.util.errors import UqbenchError, unknown

CellsByColumn = Mapping[str, Sequence[str]]
OptionFormatter = Callable[[str, str], str]
"""Formats how the user sets an option, such as "patient_column", to a value. It is used in error messages."""

_CONVENTIONAL_NAMES = {
    "path": ("path", "file", "file_name", "file_path", "image", "image_path", "image_id", "image_name", "image_index"),
    "label": ("label", "class", "diagnosis", "target", "dx", "classification", "category", "finding_labels"),
    "split": ("split", "set", "subset"),
}
_LABEL_NAME = re.compile(r"(final_|true_|gt_)?(label|class|diagnosis|finding)(s|es)?(_?(name|id|index|idx|code))?")
_ID_SUFFIX = r"(id|uid|no|nr|num|number|code|key|name|index|identifier)"
_PERSON_COLUMN = re.compile(
    rf"(\w*(patient|subject|participant|person|donor){_ID_SUFFIX}|patient|subject|participant|person|donor|(pat|pt|subj|p)_?id|mrn|medicalrecordnumber)"
)
_SUBPATIENT_COLUMN = re.compile(
    rf"(case|lesion|nodule|study|studyinstance|exam|visit|accession|slide|series|seriesinstance|scan){_ID_SUFFIX}|case|accession"
)
FILE_PROPERTY_KEYS = {
    "width",
    "height",
    "depth",
    "pixel_mm",
    "slice_mm",
    "bytes",
    "file_size",
    "format",
    "mode",
    "bits",
}
"""The metadata keys that describe a case's file, and not its patient."""
FILE_PROPERTY_KEYS |= {"units"}
_IMPERSONAL_COLUMNS = {"sex", "gender", "age", "site", "hospital", "centre", "center", "scanner", "manufacturer"}
_IMPERSONAL_COLUMNS |= {"modality", "kernel", "view", "magnification", "readers", *FILE_PROPERTY_KEYS}
_MAX_LISTED_CANDIDATES = 20


def column_names(role: str) -> list[str]:
    """Return the conventional names of a column, the most likely first.

    role: "path", "label" or "split".
    """
    return list(dict.fromkeys(form for name in _CONVENTIONAL_NAMES[role] for form in (name, name.replace("_", ""))))


def resolve_requested_column(requested_name: str, table_columns: Sequence[str], table: object) -> str:
    """Return the one of `table_columns` that `requested_name` refers to, or "" for "none". `table` is for errors."""
    name = column_name(requested_name)
    if name in table_columns:
        return name
    if name != "none":
        raise unknown(f"column of {table}:", requested_name, table_columns)
    return ""


def make_ambiguous_column_error(
    table: object, subject: str, candidates: Sequence[str], example_option: str, alternative: str = ""
) -> UqbenchError:
    """Return the error that `subject`, such as "the label", may be in any of the `candidates` of `table`.

    `example_option` shows how to select one, and `alternative` is appended to it.
    """
    listing = ", ".join(candidates[:_MAX_LISTED_CANDIDATES])
    if len(candidates) > _MAX_LISTED_CANDIDATES:
        listing += ", ..."
    return UqbenchError(
        f"In {table}, {subject} may be in: {listing}. Select one, as with {example_option}{alternative}."
    )


def _compute_partition(cells: Sequence[str]) -> list[int]:
    """Return a code for each cell. The codes are equal for two columns that partition the rows identically."""
    spelling_by_cell = unify_spellings(cells)
    codes = {"": -1}
    return [codes.setdefault("" if is_missing(cell) else spelling_by_cell[cell], len(codes)) for cell in cells]


def _have_equal_partitions(values: CellsByColumn, columns: Sequence[str]) -> bool:
    return all(_compute_partition(values[name]) == _compute_partition(values[columns[0]]) for name in columns[1:])


def find_column_by_name(role: str, values: CellsByColumn, table: object, format_option: OptionFormatter) -> str:
    """Return the column with a conventional name for `role`, which is "label" or "split", or "".

    Several such columns that disagree are an error, unless one is named exactly `role`.
    """
    matches = [name for name in column_names(role) if name in values]
    if role not in matches and not _have_equal_partitions(values, matches):
        raise make_ambiguous_column_error(table, f"the {role}", matches, format_option(f"{role}_column", matches[0]))
    return next(iter(matches), "")


def find_split_column(values: CellsByColumn, table: object, format_option: OptionFormatter) -> str:
    """Return the column of the split, or "": by its name, or else the one that holds only train, val and test."""
    if name := find_column_by_name("split", values, table, format_option):
        return name
    splits_by_column = {name: list(map(side_named, cells)) for name, cells in values.items() if side_named(cells[0])}
    matches = [name for name, splits in splits_by_column.items() if all(splits) and len(set(splits)) > 1]
    if any(splits_by_column[name] != splits_by_column[matches[0]] for name in matches[1:]):
        raise make_ambiguous_column_error(table, "the split", matches, format_option("split_column", matches[0]))
    return next(iter(matches), "")


def find_label_column(values: CellsByColumn) -> str:
    """Return the column with a name such as `class_name` or `final_diagnosis`, if all such columns agree, or ""."""
    matches = [name for name in values if _LABEL_NAME.fullmatch(name) and len(set(values[name])) > 1]
    if not _have_equal_partitions(values, matches):
        return ""
    return min(matches, key=lambda name: values[name][0].isdecimal(), default="")


def _remove_separators(column: str) -> str:
    return re.sub(r"[\W_]", "", column)


def is_person_column(column: str) -> bool:
    """Return whether the name `column` denotes people, and not groups or lesions."""
    return bool(_PERSON_COLUMN.fullmatch(_remove_separators(column)))


def _is_subpatient_column(column: str) -> bool:
    """Return whether the name `column` denotes something that belongs to one patient, such as a lesion or a study."""
    return bool(_SUBPATIENT_COLUMN.fullmatch(_remove_separators(column)))


def is_identifier_column(column: str) -> bool:
    """Return whether the name `column` denotes identifiers of any type, which may be those of patients."""
    is_generic_id = column in ("group", "name") or bool(re.fullmatch(rf"\w+_{_ID_SUFFIX}|id", column))
    return is_person_column(column) or _is_subpatient_column(column) or is_generic_id


def patient_column(
    values: CellsByColumn, table: object, option: OptionFormatter, labels: Sequence[object] | None = None
) -> str:
    """Return the column that groups the rows by patient, or "" if there is none. An ambiguous choice is an error.

    A column is a candidate by its name, or because its values repeat as identifiers do.

    values: the cells of each column, by its normalized name.
    table: names the table in errors.
    option: formats how the user sets an option to a value, for errors.
    labels: each row's label, if it is known.
    """
    named_ids = {name: normalize_ids(cells) for name, cells in values.items() if is_identifier_column(name)}
    person_columns = list(filter(is_person_column, named_ids))
    subpatient_columns = [name for name in named_ids if _is_subpatient_column(name) or name == "group"]
    distinct_counts = {name: len(set(ids) - {None}) for name, ids in named_ids.items()}
    repeating_columns = [name for name, ids in named_ids.items() if _count_present_ids(ids) > distinct_counts[name]]

    trusted_columns = [name for name in person_columns if distinct_counts[name] > 1]
    possible_columns: list[str] = []
    if not trusted_columns:
        possible_columns = [name for name in repeating_columns if distinct_counts[name] >= MIN_PATIENT_COUNT]
        repetitions = {
            name: classify_repetition(cells, labels)
            for name, cells in values.items()
            if name not in named_ids and not is_impersonal(name)
        }
        possible_columns += [name for name, repetition in repetitions.items() if repetition is not Repetition.NONE]
        trusted_columns = [
            name
            for name in possible_columns
            if name in subpatient_columns or repetitions.get(name) is Repetition.CERTAIN
        ]
    ids_by_column = {
        name: named_ids.get(name) or normalize_ids(values[name]) for name in (*trusted_columns, *possible_columns)
    }
    # The coarsest column keeps together all the rows that any other would.
    coarsest_columns = [
        name
        for name in trusted_columns
        if all(_contains_groups(ids_by_column[name], other_ids) for other_ids in ids_by_column.values())
    ]
    if coarsest_columns:
        return max(coarsest_columns, key=lambda name: _count_present_ids(ids_by_column[name]))

    low_cardinality_columns = [
        name
        for name in repeating_columns
        if name in (subpatient_columns if distinct_counts[name] > 1 else person_columns)
    ]
    if candidates := list(dict.fromkeys([*ids_by_column, *low_cardinality_columns])):
        alternative = f"; or {option('patient_column', 'none')} if no two rows share a patient"
        raise make_ambiguous_column_error(
            table, "the patient", candidates, option("patient_column", candidates[0]), alternative
        )
    return ""


def _count_present_ids(ids: Sequence[str | None]) -> int:
    return sum(patient_id is not None for patient_id in ids)


def _contains_groups(outer_ids: Sequence[str | None], inner_ids: Sequence[str | None]) -> bool:
    """Return whether all rows with one inner id have one outer id."""
    pairs = {pair for pair in zip(inner_ids, outer_ids, strict=True) if None not in pair}
    return len(pairs) == len({inner_id for inner_id, _ in pairs})


def side_of(row: Row, column: str) -> Side:
    """Return the split that a cell names: "train", "val" or "test". Any other value is an error.

    row: the table's row.
    column: the normalized name of the cell's column.
    """
    split_name = side_named(row.text(column))
    if not split_name:
        raise row.error(f"{column} is {row.text(column)!r}; expected train, val or test")
    return split_name


def is_impersonal(column: str) -> bool:
    """Return whether a column is one of the few, such as sex, age, site and scanner, that results show by default.

    column: its name, in any spelling.
    """
    return column_name(column).removeprefix("patient").lstrip("_") in _IMPERSONAL_COLUMNS
