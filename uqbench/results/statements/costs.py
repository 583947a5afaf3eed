"""Statements about time and model size."""

from collections.abc import Mapping

from uqbench.results.board_types import Board
from uqbench.results.record import Record
from uqbench.results.text import (
    format_count,
)


def compute_total_seconds(cost: Mapping[str, float]) -> float:
    """Return a run's total time: training, fitting and prediction, summed over its folds."""
    return cost["train_seconds"] + cost["fit_seconds"] + cost["predict_seconds"]


def format_total_time(cost: Mapping[str, float]) -> str:
    """Format a run's total time in whole seconds."""
    return f"{compute_total_seconds(cost):.0f} s"


def describe_time_column(board: Board) -> list[str]:
    """Return a sentence that defines the Time column of `board`, or `[]` if no row has a `cost`."""
    if not any(row["cost"] for row in board["rows"]):
        return []
    return [f"Time is one seed's total {_describe_time_scope(board['split'].get('folds'))}."]


def describe_model_size_and_time(cost: Mapping[str, float], fold_count: int) -> str:
    """Return a sentence with the network count, parameter count and times of a `cost` over `fold_count` folds."""
    networks = format_count(round(cost["networks"] / fold_count), "network")
    scope = " in each fold" if fold_count > 1 else ""
    return (
        f"{networks}{scope}, of {cost['parameters'] / 1e6:.2f} M parameters; {format_total_time(cost)} "
        f"{_describe_time_scope(fold_count)}; and {cost['ms_per_image']:.1f} ms per image."
    )


def describe_run_cost(record: Record) -> list[str]:
    """Return a run's model size, times, FLOPs and device as text, or `[]` for external predictions."""
    if not (cost := record.cost):
        return []
    device = f"{record.provenance.device}, {record.provenance.precision}"
    size_and_time = describe_model_size_and_time(cost, len(record.folds))
    return [f"{size_and_time} A pass takes {cost['flops'] / 1e6:,.0f} MFLOPs ({device})."]


def _describe_time_scope(fold_count: int | None) -> str:
    folds = f", summed over {fold_count} folds" if (fold_count or 1) > 1 else ""
    return f"to train (cached networks too), to fit, and to predict the validation and test cases{folds}"
