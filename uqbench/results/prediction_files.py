"""Open a file of predictions in any form that `score` accepts: a table, an .npz, a DataFrame or a run."""

import dataclasses
from pathlib import Path
from typing import Any

from uqbench.data.in_memory import write_frame_to_cache
from uqbench.results import case_table, run_directory, samples
from uqbench.results.output_values import ReadOptions
from uqbench.util.errors import UqbenchError

_UNSUPPORTED_SUFFIXES = (".npy", ".json", ".jsonl", ".parquet", ".pkl", ".pt", ".rds")


def is_data_frame(value: Any) -> bool:
    """Return whether `value` is a pandas DataFrame, without importing pandas."""
    return hasattr(value, "itertuples")


def ensure_table_file(file: Any) -> Path:
    """Return the path of `file`, or of a run's predictions.csv. A DataFrame is first written to the cache."""
    path = Path(write_frame_to_cache(file) if is_data_frame(file) else file).expanduser()
    return path / "predictions.csv" if path.is_dir() else path


def is_run_predictions(path: Path) -> bool:
    """Return whether `path` is the predictions.csv of a run directory."""
    return path.name == "predictions.csv" and path.with_name(run_directory.RECORD_FILE).exists()


def open_predictions(path: Path, options: ReadOptions) -> tuple[case_table.PredictionTable, int | None, list[str]]:
    """Return the table at `path`; and for an .npz, its number of samples and the notes on its conversion."""
    if path.suffix.lower() in _UNSUPPORTED_SUFFIXES:
        raise UqbenchError(
            f"{path} is not a CSV table, a workbook or an .npz. Save the labels and outputs together as one of those, "
            "or pass a DataFrame to uqbench.score."
        )
    if path.suffix.lower() == ".npz":
        converted = samples.convert_to_table(path, options)
        table = case_table.PredictionTable(path, converted.options, converted.content)
        return table, converted.sample_count, converted.notes
    if is_run_predictions(path):
        defaults = {key: value for key, value in case_table.RUN_TABLE_OPTIONS.items() if not getattr(options, key)}
        options = dataclasses.replace(options, **defaults)
    return case_table.PredictionTable(path, options), None, []
