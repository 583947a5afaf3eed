"""`uqbench leaderboard`: rebuild, rank and publish the leaderboards."""

from collections.abc import Sequence
from pathlib import Path

from uqbench.config.run_config import Settings
from uqbench.leaderboards import ranking
from uqbench.leaderboards.boards import build_set_leaderboards, rebuild_leaderboards
from uqbench.pipeline.listeners import make_leaderboard_ids, publish_to_listeners
from uqbench.results.board_types import Board
from uqbench.results.record import to_builtins
from uqbench.util.errors import UqbenchError, unknown


def leaderboard(
    data: str | None = None,
    *,
    out: str | Path = ".",
    metric: str | None = None,
    on: str = "test",
    listeners: Sequence[str] = (),
    wandb: bool = False,
    settings: Settings | None = None,
) -> list[Board]:
    """Rebuild the leaderboard pages on disk, and return the ranked leaderboards as dicts.

    data: the name of a dataset or of one leaderboard. By default all leaderboards are returned.
    out: the output directory that contains `leaderboards/`.
    metric: the metric that ranks the rows: by default AUGRC, or OOD AUROC on an out-of-distribution set. The pages on
        disk always use the default.
    on: the name of the evaluation set whose scores are ranked.
    listeners: the listeners that publish the leaderboards. With the default `metric` and `on`, they also receive the
        leaderboards of the other evaluation sets.
    wandb: whether to add "wandb" to `listeners`.
    settings: the listeners' options.
    """
    output_directory = Path(out).expanduser().resolve()
    if metric is not None:
        ranking.get_metric_spec(metric)  # Raises for an unknown metric, before any page is written.
    all_boards, records_by_board = rebuild_leaderboards(output_directory, with_sets=True)
    if not all_boards:
        raise UqbenchError(
            f"There are no results in {output_directory / 'leaderboards'} that can be read. `uqbench run` adds one."
        )
    published_boards = [board for board in all_boards if data in (None, board["name"], board["data"]["name"])]
    if not published_boards:
        raise unknown("leaderboard", str(data), {board["data"]["name"] for board in all_boards})
    board_names = list(dict.fromkeys(board["name"] for board in published_boards))
    if metric or on != "test":
        published_boards = [
            board for name in board_names for board in build_set_leaderboards(name, records_by_board[name], metric, on)
        ]
    selected_boards = [board for board in published_boards if board["set"] == on]
    if not selected_boards:
        set_names = {set_name for name in board_names for record in records_by_board[name] for set_name in record.sets}
        raise unknown("evaluation set", on, {"test", *set_names})
    selected_names = dict.fromkeys(board["name"] for board in selected_boards)
    records = [
        to_builtins(record) | make_leaderboard_ids(record)
        for name in selected_names
        for record in records_by_board[name]
    ]
    listener_names = [*listeners, "wandb"] if wandb else list(listeners)
    publish_to_listeners(listener_names, settings or {}, published_boards, records, output_directory)
    return selected_boards
