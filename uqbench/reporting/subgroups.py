"""Scores by subgroup. Reports are shared, so they show no column or value that could identify a patient."""

from collections.abc import Callable, Sequence
from typing import Any

from uqbench.data.columns import FILE_PROPERTY_KEYS, is_impersonal
from uqbench.data.store import PreparedDataset
from uqbench.io.table import column_name
from uqbench.results.record import to_builtins
from uqbench.results.stored_run import StoredRun
from uqbench.scoring.rows import MIN_CASE_COUNT, MIN_GROUP_COUNT
from uqbench.scoring.subgroups import score_by_value
from uqbench.util.errors import UqbenchError, unknown


def score_subgroups(
    run: StoredRun, column_names: Sequence[str], load_data: Callable[[], PreparedDataset]
) -> dict[str, dict[str, dict[str, Any]]]:
    """Return the scores of each value of each metadata column, by column title.

    The columns are the non-identifying ones, those in the run's record, and `column_names`. Titles keep the user's
    spelling, and columns of file properties come last. `load_data` is called only for a private column.
    """
    cases = run.test_cases
    requested_columns = {column_name(name): _read_column(run, name, load_data) for name in column_names}
    scores_by_column = {key: to_builtins(scores.values) for key, scores in run.record.subgroups.items()}
    default_columns = {
        key: values for key, values in cases.meta.items() if is_impersonal(key) and key not in scores_by_column
    }
    for key, values in (default_columns | requested_columns).items():
        is_requested = key in requested_columns
        scores_by_column[key] = score_by_value(cases.rows, values, key, is_requested=is_requested)
        if is_requested and not scores_by_column[key]:
            raise UqbenchError(
                f"No value of {key} has the {MIN_CASE_COUNT} cases and {MIN_GROUP_COUNT} groups needed to be shown."
            )
    titles = cases.titles
    if run.has_dataset:
        titles = {**titles, **{column_name(name): name for name in run.traits.private}, **run.traits.titles}
    sorted_keys = sorted(scores_by_column, key=lambda key: key in FILE_PROPERTY_KEYS)
    return {titles.get(key, key): scores_by_column[key] for key in sorted_keys if scores_by_column[key]}


def _read_column(run: StoredRun, name: str, load_data: Callable[[], PreparedDataset]) -> Sequence[str]:
    """Return each test case's value in column `name`. Run directories omit private columns, so those need the data."""
    key = column_name(name)
    if key in run.test_cases.meta:
        return run.test_cases.meta[key]
    private_titles = {column_name(title): title for title in run.traits.private} if run.has_dataset else {}
    if key not in private_titles:
        raise unknown("column", name, [*run.test_cases.meta, *private_titles])
    columns = load_data().columns
    metadata_by_id = dict(zip(columns["id"], columns["meta"], strict=True))
    return [str(metadata_by_id[case_id].get(private_titles[key], "")) for case_id in run.test_cases.ids]
