"""The listener behind `--wandb`. Each seed of a leaderboard's entry is one W&B run, and so is each leaderboard."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import uqbench
from uqbench_plugins.wandb import session

Json = Mapping[str, Any]
_CHARTED_METRICS = ("accuracy", "kappa", "ece", "uncertainty_auc", "augrc", "ood_auroc")
_CONFIG_KEYS = ("board", "entry", "protocol", "model", "uq", "data", "seed", "transforms", "scored_on")


class WandbListener(uqbench.Listener):
    """Sends results and leaderboards to W&B, and skips those whose receipt shows that they are unchanged."""

    def start(self, config: Json, out: Path) -> None:
        self._output_directory = out
        self._config = config
        self._run = None
        self._logged_epochs: dict[str, float] = {}
        if not session.Receipt(self.options, out, _make_run_id(config)).exists():
            self._run = self._open_result_run(config, out)

    def epoch(self, network: str, figures: Mapping[str, float]) -> None:
        if self._run is None:
            return
        section = network.replace(", ", "_").replace(" ", "")
        if section not in self._logged_epochs:
            self._run.define_metric(f"{section}/*", step_metric=f"{section}/epoch")
            # After an interruption, the resumed run already has the first epochs.
            self._logged_epochs[section] = self._run.summary.get(f"{section}/epoch", 0)
        if figures["epoch"] > self._logged_epochs[section]:
            self._run.log({f"{section}/{name}": value for name, value in figures.items()})

    def finish(self, record: Json, leaderboard: Sequence[Json]) -> None:
        config = {**self._config, "entry": record.get("entry", self._config["entry"])}
        if self._run is not None and config["entry"] != self._config["entry"]:
            # An entry's key includes the files that a plugin reads in training, so the scores belong to another run.
            session.finish_run(self._run)
            self._run = None
        self._send_result(config, record, self._output_directory, self._run)

    def fail(self) -> None:
        if self._run is not None:
            session.finish_run(self._run, failed=True)

    def update_leaderboards(self, boards: Sequence[Json], out: Path) -> None:
        for board in boards:
            self._send_board(board, out)

    def publish(self, boards: Sequence[Json], records: Sequence[Json], out: Path) -> None:
        """Send each result and each leaderboard that is new or has changed."""
        sent_count = sum(
            self._send_result({**record, "data": record["data"]["name"]}, record, out) for record in records
        )
        sent_count += sum(self._send_board(board, out) for board in boards)
        unchanged_count = len(records) + len(boards) - sent_count
        uqbench.say(f"W&B: {sent_count} runs logged, {unchanged_count} unchanged.")

    def _open_result_run(self, config: Json, output_directory: Path) -> Any:
        """Open the run of `config`. W&B averages the runs of a group, so a group holds only one entry's seeds."""
        label = f"{config['model']} {config['uq']}"
        is_validation = config["scored_on"] != "test"
        group = f"{config['board'][-56:]} {label[:48]} {config['entry']}"  # W&B allows 128 characters.
        return session.open_run(
            self.options,
            output_directory,
            _make_run_id(config),
            name=f"{label} seed {config['seed']}",
            group=f"{group} validation" if is_validation else group,
            job_type="validation" if is_validation else "result",
            config={key: config[key] for key in _CONFIG_KEYS} | {"settings": _nest_settings(config["settings"])},
        )

    def _send_result(self, config: Json, record: Json, output_directory: Path, run: Any = None) -> bool:
        """Send the scores of `record`, and return True, unless they were sent before. `run` is its run, if open."""
        summary = _build_summary(record)
        notes = " ".join(uqbench.list_statements(record))
        receipt = session.Receipt(self.options, output_directory, _make_run_id(config))
        if run is None:
            if receipt.matches(summary, notes):
                return False
            run = self._open_result_run(config, output_directory)
        run.summary.update(summary)
        run.notes = notes
        session.finish_run(run)
        receipt.write(summary, notes)
        return True

    def _send_board(self, board: Json, output_directory: Path) -> bool:
        """Replace the table and charts in the run of `board`, and return True, unless they are unchanged."""
        identity = [board["name"]]
        if board["set"] != "test":
            identity += [board["set"], board["set_fingerprint"]]
        run_id = uqbench.digest(*identity)
        header, rows = uqbench.flat_table(board["rows"])
        header = [*header, "entry"]
        rows = [[*row, board_row["key"]] for row, board_row in zip(rows, board["rows"], strict=True)]
        notes = " ".join(uqbench.list_statements(board))
        receipt = session.Receipt(self.options, output_directory, run_id)
        if receipt.matches(header, rows, notes):
            return False
        name = " ".join(["leaderboard", *identity[:2]])
        run = session.open_run(
            self.options,
            output_directory,
            run_id,
            name=name,
            group=f"{name[:118]} {run_id[:8]}",
            job_type="leaderboard",
            config={"board": board["name"], "set": board["set"], "data": board["data"]["name"]},
        )
        run.notes = notes
        # W&B merges the tables that different runs log under one key, so each board has unique keys.
        prefix = _sanitise_key(f"{'_'.join(identity[:2])[:48]}_{run_id[:8]}")
        table_key = f"leaderboard_{prefix}"
        table = session.create_table(run, table_key, header, rows)
        run.log({table_key: table, **_build_charts(run, prefix, header, rows)})
        session.finish_run(run, replaces_earlier=True)
        receipt.write(header, rows, notes)
        return True


def _make_run_id(config: Json) -> str:
    """Return an id that is the same from any command and machine, so that sending a result again updates its run."""
    return uqbench.digest(config["board"], config["entry"], config["seed"], config["scored_on"])


def _sanitise_key(name: str) -> str:
    """Return `name` without punctuation. W&B nests a key at its dots, and uses it in a file name."""
    return re.sub(r"[^\w-]", "_", name)


def _nest_settings(settings: Json) -> dict[str, Any]:
    """Return `settings` by section, since W&B allows no dot in a key."""
    sections: dict[str, Any] = {}
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        sections.setdefault(section.replace(".", "_"), {})[name] = value
    return sections


def _build_summary(record: Json) -> dict[str, float]:
    """Return the metrics and costs of `record`, by their keys in a W&B run's summary."""
    prefix = "" if record["scored_on"] == "test" else f"{record['scored_on']}/"
    summary = _flatten_metrics(prefix, record["metrics"])
    summary |= {f"cost/{name}": value for name, value in record["cost"].items()}
    for name, scores in record.get("sets", {}).items():
        summary |= _flatten_metrics(f"sets/{_sanitise_key(name)}/", scores["metrics"])
    for name, metrics in record.get("by_finding", {}).items():
        summary |= _flatten_metrics(f"{prefix}findings/{_sanitise_key(name)}/", metrics)
    return summary


def _flatten_metrics(prefix: str, metrics: Mapping[str, Json]) -> dict[str, float]:
    return {
        f"{prefix}{name}{suffix}": estimate[field]
        for name, estimate in metrics.items()
        for field, suffix in (("value", ""), ("low", "_low"), ("high", "_high"))
        if estimate[field] is not None
    }


def _build_charts(run: Any, prefix: str, header: list[str], rows: list[list[Any]]) -> dict[str, Any]:
    """Return a bar chart of the entries in `rows` for each main metric, by its key."""
    entries = [dict(zip(header, row, strict=True)) for row in rows]
    charts = {}
    for metric in _CHARTED_METRICS:
        if metric in header:
            key = f"{prefix}_{metric}_chart"
            bars = [
                [f"{entry['model']} {entry['uq']} {entry['settings']}".strip(), entry[metric]]
                for entry in entries
                if entry[metric] is not None
            ]
            table = session.create_table(run, f"{key}_table", ["entry", metric], bars)
            charts[key] = session.import_wandb().plot.bar(table, "entry", metric, title=metric)
    return charts
