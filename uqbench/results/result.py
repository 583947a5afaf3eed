"""The return value of `run`, `score` and `adapt`."""

import html
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from uqbench.io.table import open_table
from uqbench.results import fold_artifacts, run_directory, statements
from uqbench.targets.factory import restore_target
from uqbench.util.errors import UqbenchError, unknown

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, repr=False)
class Result:
    """The record of a run, and the paths where it is stored. It is accepted wherever a run directory is.

    record: the content of record.json.
    run_dir: the run directory. It is None for a run that only validated.
    leaderboard: the directory of the run's leaderboard, if it joined one.
    data_root: the path from which the dataset was read, if any.
    in_memory: values that no run directory stores, such as objects from a notebook. They are not pickled.
    """

    record: dict[str, Any]
    run_dir: Path | None = None
    leaderboard: Path | None = None
    data_root: Path | None = None
    in_memory: Mapping[str, Any] = field(default_factory=dict, compare=False)

    def __fspath__(self) -> str:
        if not self.run_dir:
            raise UqbenchError("This result has no run directory. Run without validate, or score with keep=True.")
        return str(self.run_dir)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"in_memory": {}}

    @property
    def title(self) -> str:
        """The names of the model, the method and the dataset."""
        return f"{self.record['model']} with {self.record['uq']} on {self.record['data']['name']}"

    def __repr__(self) -> str:
        names = restore_target(self.record["data"]).summary_metrics
        values = {name: self.metrics[name]["value"] for name in names if name in self.metrics}
        metrics_text = ", ".join(f"{name} {value:.3f}" for name, value in values.items() if value is not None)
        return f"<Result of {self.title}: {metrics_text}>"

    def _repr_html_(self) -> str:
        frame = self.to_frame()
        target = restore_target(self.record["data"])
        names = dict.fromkeys([*target.summary_metrics, *target.main_metrics, "coverage"])
        summary_frame = frame.loc[[name for name in names if name in frame.index]]
        sentences = [*statements.list_statements(self.record), *self.record["notes"], *self.record["flags"]]
        notes = "".join(f"<li>{html.escape(sentence)}</li>" for sentence in sentences)
        table = summary_frame.to_html(float_format="{:.3f}".format, index_names=False, na_rep="undefined")
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><b>{html.escape(self.title)}</b>{table}<ul>{notes}</ul></div>'
        )

    def to_frame(self, on: str = "test") -> "pd.DataFrame":
        """Return a row for each metric, with its `value`, `low` and `high`. `on` is "test" or a key of `sets`."""
        import pandas as pd

        if on != "test" and on not in self.sets:
            raise unknown("evaluation set", on, ["test", *self.sets])
        metrics = self.metrics if on == "test" else self.sets[on]["metrics"]
        frame = pd.DataFrame.from_dict(metrics, orient="index")[["value", "low", "high"]]
        return frame.astype(float).rename_axis("metric")

    def predictions(self, on: str = "test") -> "pd.DataFrame":
        """Return a row for each case of the evaluation set `on`, with the columns of predictions.csv."""
        import pandas as pd

        if not self.run_dir and on == "test" and "cases" in self.in_memory:
            return pd.DataFrame(run_directory.make_external_columns(self.in_memory["cases"]))
        table_paths = self._find_case_tables()
        if on not in table_paths:
            raise unknown("set with cases", on, table_paths)
        table = open_table(table_paths[on], ["id"], exact=("p_", "set_"))
        frame = pd.DataFrame([row.cells for row in table.rows])
        numeric_columns = [
            name for name in frame if name not in ("id", "group", "label") and not name.startswith("meta_")
        ]
        frame[numeric_columns] = frame[numeric_columns].replace("", "nan")
        dtypes = dict.fromkeys(numeric_columns, float) | dict.fromkeys({"fold", "refer"} & {*frame}, int)
        return frame.astype(dtypes).rename(columns=table.titles)

    def _find_case_tables(self) -> dict[str, Path]:
        """Return the path of each CSV table of cases that the run directory has, by set name."""
        directory = Path(self)
        paths = {
            name: fold_artifacts.get_set_path(directory, name).with_suffix(".csv")
            for name in ("validation", *self.sets)
        }
        paths |= {name: directory / file_name for name, file_name in run_directory.CASE_TABLE_FILES.items()}
        return {name: path for name, path in paths.items() if path.exists()}

    @property
    def metrics(self) -> dict[str, dict[str, Any]]:
        """Each metric's `value`, and the bounds `low` and `high` of its 95% interval, by name."""
        return dict(self.record["metrics"])

    @property
    def metrics_before(self) -> dict[str, dict[str, Any]]:
        """For a run that `adapt` derived, its parent's `metrics` on the same cases. It is empty for any other."""
        return dict(self.record.get("parent", {}).get("metrics_before", {}))

    @property
    def sets(self) -> dict[str, dict[str, Any]]:
        """Each additional evaluation set's `kind`, `n_cases`, `metrics` and other scores, by name."""
        return {name: _drop_replicates(scores) for name, scores in self.record.get("sets", {}).items()}

    def to_json(self) -> dict[str, Any]:
        """Return what `--json` prints: the record without its bootstrap replicates, and the paths."""
        paths = {"run_dir": self.run_dir, "leaderboard": self.leaderboard, "data_root": self.data_root}
        values = _drop_replicates(self.record) | {"sets": self.sets}
        if "parent" in self.record:
            values["metrics_before"] = self.metrics_before
        return values | {name: None if path is None else str(path) for name, path in paths.items()}


def _drop_replicates(scores: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in scores.items() if name != "replicates"}
