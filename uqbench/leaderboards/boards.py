"""Leaderboards on disk: `leaderboards/BOARD/records/*.json`, and the pages that are rebuilt from those records."""

import collections
import contextlib
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from msgspec.structs import replace

from uqbench.config import provenance
from uqbench.leaderboards import formats, ranking, tables
from uqbench.results import record as record_io
from uqbench.results import statements
from uqbench.results.board_types import Board
from uqbench.results.record import Record, SetScores
from uqbench.util import cache, files, progress
from uqbench.util.errors import UqbenchError

_PREDICTION_METRICS = ("nll", "brier", "augrc", "coverage", "set_size")
_MARKER_SEARCH_BYTES = 200
_MAX_DIRECTORY_NAME_LENGTH = 60
"""In characters. At four bytes each, they leave room for a digest within 255 bytes."""


def make_board_name(record: Record) -> str:
    """Return the name of the record's leaderboard. Records share one only if data, labels, split and protocol match."""
    protocol = [record.protocol] if record.protocol > 1 else []
    key = files.digest(record.data.fingerprint, record.split.fingerprint, *protocol)
    leak_marker = ["leaking"] if record.split.leaks else []
    return record_io.make_slug(record.data.name, *leak_marker, key[:8])


def add_record(record: Record, output_directory: Path, *, rebuild: bool = True) -> Path:
    """Store `record` as the result of its entry and seed, and return its leaderboard's directory.

    An earlier record of that entry and seed is merged into it if the predictions are the same, and is otherwise moved
    to `replaced/`. If `rebuild`, all pages in `output_directory` are written again.
    """
    board_directory = output_directory / "leaderboards" / make_board_name(record)
    prefix = f"{record_io.make_slug(record.model, record.uq)}-{ranking.make_recipe_key(record)}"
    stem = f"{prefix}-{record.code}" if record.code else prefix
    path = board_directory / "records" / f"{stem}-seed{record.seed}.json"
    with _lock_leaderboards(output_directory):
        stored_records = {match: _try_read_record(match) for match in path.parent.glob(f"{prefix}-*.json")}
        earlier_record = stored_records.get(path)
        if earlier_record and _has_same_scores(earlier_record, record):
            record = merge_records(earlier_record, record)
        elif path.exists():
            backup_path = board_directory / "replaced" / f"{path.stem}-{files.hash_file(path)[:8]}.json"
            files.write_text(backup_path, path.read_text(encoding="utf-8", errors="replace"))
            progress.warn(f"This replaces another result of that entry and seed, which is kept as {backup_path}.")
        other_versions = [other for other in stored_records.values() if other and other.code != record.code]
        if any(ranking.get_update_time(other) > ranking.get_update_time(record) for other in other_versions):
            record = replace(record, filed=provenance.get_timestamp())
        record_io.write_record(path, record)
    if rebuild:
        rebuild_leaderboards(output_directory)
    return board_directory


def _try_read_record(path: Path) -> Record | None:
    """Read the record at `path`, or return None if it is unreadable."""
    with contextlib.suppress(UqbenchError):
        return record_io.read_record(path)
    return None


def _has_same_scores(first: Record, second: Record) -> bool:
    """Return whether two records have equal scores, which indicates equal predictions even if cache keys differ."""

    def get_measured_values(record: Record) -> object:
        metric_values = [
            record.metrics[name]["value"]
            for name in (*_PREDICTION_METRICS, record.target.default_metric)
            if name in record.metrics
        ]
        return metric_values, record.confusion, record.referral, record.uncertainty_auc_by_score

    return get_measured_values(first) == get_measured_values(second)


def merge_records(earlier_record: Record, record: Record) -> Record:
    """Return `record` with the sets, subgroups and metrics that only `earlier_record`, of the same predictions, has."""
    same_name_sets = {}
    sets = earlier_record.sets | record.sets
    for name, scores in sets.items():
        candidates = [*_list_sets_named(earlier_record, name), *_list_sets_named(record, name)]
        by_fingerprint = {candidate.fingerprint: candidate for candidate in candidates}
        if other_sets := [other for fingerprint, other in by_fingerprint.items() if fingerprint != scores.fingerprint]:
            same_name_sets[name] = other_sets
    merged_record = replace(
        record,
        metrics=earlier_record.metrics | record.metrics,
        replicates=earlier_record.replicates | record.replicates,
        subgroups=earlier_record.subgroups | record.subgroups,
        same_name_sets=same_name_sets,
        filed=record.filed or earlier_record.filed,
    )
    return record_io.add_set_scores(replace(merged_record, sets=earlier_record.sets), record.sets)


def _list_sets_named(record: Record, name: str) -> list[SetScores]:
    """Return the scores of every distinct set that `record` has under `name`, the newest last."""
    return [*record.same_name_sets.get(name, ()), record.sets[name]] if name in record.sets else []


def rebuild_leaderboards(
    output_directory: Path, *, with_sets: bool = False
) -> tuple[list[Board], dict[str, list[Record]]]:
    """Write all leaderboard pages again, and return the boards and the records by board name.

    The pages always rank by the default metric, so that viewing another metric changes no file. Single shifts get no
    pages. If `with_sets`, each returned board is followed by the boards of its other evaluation sets.
    """
    root = output_directory / "leaderboards"
    with _lock_leaderboards(output_directory):
        records_by_board = _load_records(output_directory)
        boards = [
            board for name, records in records_by_board.items() for board in build_all_leaderboards(name, records)
        ]
        tables.disambiguate_headings(boards)
        _assign_directories(boards)
        for board in boards:
            _write_page(root / board["folder"] / "README.md", formats.format_markdown([board]))
            _write_page(root / board["folder"] / "leaderboard.tex", formats.format_latex([board]))
            files.write_text(root / board["folder"] / "leaderboard.csv", formats.format_csv([board]))
        _remove_outdated_pages(root, boards)
        if boards:
            _write_page(root / "README.md", formats.format_markdown_index(boards))
            _write_page(root / "index.html", formats.format_html(boards))
    return [board for board in boards if with_sets or board["set"] == "test"], records_by_board


def _assign_directories(boards: Sequence[Board]) -> None:
    """Set each board's `folder` to a path that is unique even on a case-insensitive file system."""
    names = [re.sub(r"[^\w+.-]+", "_", board["set"]).strip(".")[:_MAX_DIRECTORY_NAME_LENGTH] for board in boards]
    counts = collections.Counter((board["name"], name.casefold()) for board, name in zip(boards, names, strict=True))
    for board, name in zip(boards, names, strict=True):
        if not name or counts[board["name"], name.casefold()] > 1:
            suffix = board["set_fingerprint"]
            if name != board["set"]:
                suffix = files.digest(board["set"], suffix)
            name = f"{name}-{suffix[:8]}"
        board["folder"] = board["name"] if board["set"] == "test" else f"{board['name']}/sets/{name}"


def _remove_outdated_pages(root: Path, boards: Sequence[Board]) -> None:
    """Remove the generated pages in set directories that none of `boards` uses."""
    current_directories = [root / board["folder"] for board in boards]
    for name in {board["name"] for board in boards}:
        for page in (root / name).glob("sets/*/README.md"):
            if page.parent not in current_directories and _is_generated(page):
                if any(map(page.parent.samefile, current_directories)):  # The file system spells it differently.
                    continue
                for file_name in ("leaderboard.tex", "leaderboard.csv", "README.md"):
                    page.with_name(file_name).unlink(missing_ok=True)
                with contextlib.suppress(OSError):
                    page.parent.rmdir()


def build_all_leaderboards(name: str, records: Sequence[Record]) -> list[Board]:
    """Build the leaderboard `name` on the internal test set, and then on every other set except single shifts."""
    other_set_names = dict.fromkeys(
        set_name for record in records for set_name, scores in record.sets.items() if not scores.shift
    )
    return [
        board
        for set_name in ("test", *other_set_names)
        for board in build_set_leaderboards(name, records, None, set_name)
    ]


def build_set_leaderboards(name: str, records: Sequence[Record], metric: str | None, set_name: str) -> list[Board]:
    """Build the leaderboard `name` on each distinct evaluation set that is called `set_name`.

    If `metric` is None, the rows are ranked by the default metric of the set.
    """
    if set_name == "test":
        board = build_leaderboard(name, records, metric)
        ranking.add_set_summaries(board["rows"], records)
        return [board]
    records_by_fingerprint = collections.defaultdict(list)
    for record in records:
        for scores in reversed(_list_sets_named(record, set_name)):
            # Keep the other sets: the guarantee's outcome under shift is derived from the single shifts.
            records_by_fingerprint[scores.fingerprint].append(replace(record, sets=record.sets | {set_name: scores}))
    boards = []
    for set_records in records_by_fingerprint.values():
        selected_records = [ranking.select_evaluation_set(record, set_name) for record in set_records]
        board = build_leaderboard(name, selected_records, metric, set_name)
        if board["kind"] == "external":
            ranking.add_set_summaries(board["rows"], set_records)
        boards.append(board)
    return boards


def load_one_record_per_board(output_directory: Path) -> dict[str, Record]:
    """Load one record of each leaderboard in `output_directory`, by board name."""
    return {name: records[0] for name, records in _load_records(output_directory).items()}


def load_board_records(board_directory: Path) -> list[Record]:
    """Load the records of the one leaderboard in `board_directory`."""
    records_by_board = _load_records(board_directory, "records/*.json")
    if len(records_by_board) != 1:
        raise UqbenchError(f"{board_directory} has the records of {len(records_by_board)} leaderboards; expected 1.")
    return next(iter(records_by_board.values()))


def _lock_leaderboards(output_directory: Path) -> AbstractContextManager[None]:
    return cache.hold_lock(f"board-{files.digest(str(output_directory))}")


def _load_records(directory: Path, pattern: str = "leaderboards/*/records/*.json") -> dict[str, list[Record]]:
    """Load the records that match `pattern`, by the board name that their contents give, wherever they are stored.

    The newest record of each entry and seed is used. Corrupt records are skipped with a warning.
    """
    newest_records: dict[tuple[str, str, int], Record] = {}
    skipped_counts: collections.Counter[str] = collections.Counter()
    for path in sorted(directory.glob(pattern)):
        try:
            record = record_io.read_record(path)
            key = (make_board_name(record), ranking.make_entry_key(record), int(record.seed))
            _check_record_renders(record)
            if key in newest_records:
                older_record, record = sorted((record, newest_records[key]), key=ranking.get_update_time)
                if _has_same_scores(older_record, record):
                    record = merge_records(older_record, record)
            newest_records[key] = record
        except UqbenchError as error:
            skipped_counts[str(error)] += 1
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            progress.warn(f"{path} is a corrupt record ({error!r}). It is skipped.")
    for reason, count in skipped_counts.items():
        progress.warn(f"{reason} {'It is' if count == 1 else f'{count} records are'} skipped.")
    records_by_board = collections.defaultdict(list)
    for key in sorted(newest_records):
        board_name, _, _ = key
        records_by_board[board_name].append(newest_records[key])
    return records_by_board


def _check_record_renders(record: Record) -> None:
    """Rank and format a leaderboard of `record` alone, only to raise whatever error its contents would cause.

    The schema does not check the keys of `metrics` or `cost`, and one corrupt record must not break a whole board.
    """
    (board,) = build_set_leaderboards(make_board_name(record), [record], None, "test")
    statements.describe_board_sites(board)
    tables.build_main_table(board)
    tables.build_legend(board)
    tables.format_heading(board)
    tables.flat_table(board["rows"])


def build_leaderboard(name: str, records: Sequence[Record], metric: str | None = None, set_name: str = "test") -> Board:
    """Build the leaderboard `name` from `records`, ranked by `metric` or else by the default metric of the set.

    Unless `set_name` is "test", the records must come from `ranking.select_evaluation_set`.
    """
    # Records of external predictions have no cost, and describe the data less completely.
    reference_records = [record for record in records if record.cost] or records
    reference = reference_records[0]
    metric = metric or ranking.get_default_metric(reference, set_name)
    scores = reference.sets.get(set_name)
    other_set_names = dict.fromkeys(other_name for record in records for other_name in record.sets)
    return {
        "name": name,
        "protocol": reference.protocol,
        "data": record_io.to_builtins(reference.data),
        "split": record_io.to_builtins(reference.split),
        "n_cases": reference.n_cases,
        "n_groups": reference.n_groups,
        "set": set_name,
        "kind": scores.kind if scores else "test",
        "set_fingerprint": scores.fingerprint if scores else "",
        "members": scores.members if scores else [],
        "sets": list(other_set_names) if set_name == "test" else [],
        "metric": metric,
        "better": ranking.get_better_direction(metric),
        "notes": [note for note in reference.notes if all(note in record.notes for record in reference_records)],
        "rows": ranking.build_ranked_rows(records, metric, set_name),
    }


def _write_page(path: Path, text: str) -> None:
    """Write `text` to `path`, unless a file that uqbench did not generate is there."""
    if not path.exists() or _is_generated(path):
        files.write_text(path, text)


def _is_generated(path: Path) -> bool:
    return formats.GENERATED_PAGE_MARKER.encode() in path.read_bytes()[:_MARKER_SEARCH_BYTES]
