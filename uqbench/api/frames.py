"""Load a stored run as a `Result`, and convert results and leaderboards to a DataFrame."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from uqbench.leaderboards import boards, ranking, tables
from uqbench.results.record import parse_record, to_builtins
from uqbench.results.result import Result
from uqbench.results.stored_run import RunLike, StoredRun

if TYPE_CHECKING:
    import pandas as pd


def load(run: RunLike) -> Result:
    """Load the result of a finished run.

    run: a run directory, or a result.
    """
    stored_run = StoredRun.open(run)
    board_directory = stored_run.directory.parent.parent / "leaderboards" / boards.make_board_name(stored_run.record)
    leaderboard = board_directory if board_directory.is_dir() else None
    return Result(
        to_builtins(stored_run.record), stored_run.directory, leaderboard, None, getattr(run, "in_memory", {})
    )


def to_frame(things: RunLike | Mapping[str, Any] | Sequence[RunLike | Mapping[str, Any]]) -> "pd.DataFrame":
    """Return a DataFrame with one row for each run and for each leaderboard entry.

    things: a result, a run directory, a leaderboard, or the return value of `sweep` or `benchmark`; or a list of those.
    """
    import pandas as pd

    sources: Sequence[Any] = things if isinstance(things, list | tuple) else [things]
    rows = []
    for source in sources:
        if isinstance(source, Mapping):
            for board in source.get("leaderboards", [source]):
                rows += [row | {"board": board["name"], "set": board["set"]} for row in board["rows"]]
        else:
            rows.append(_build_run_row(source))
    header, table_rows = tables.flat_table(rows)
    return pd.DataFrame(table_rows, columns=header)


def _build_run_row(run: RunLike) -> dict[str, Any]:
    """Return the record of `run` in the form of a leaderboard row."""
    result = run if isinstance(run, Result) else load(run)
    record = result.record
    guarantee = ranking.merge_seed_guarantees([parse_record(record)], "test")
    return record | {"settings": record["changed"], "seeds": [record["seed"]], "promise": guarantee}
