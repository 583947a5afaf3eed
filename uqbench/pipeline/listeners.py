"""The base class of listeners, and the dispatcher that isolates a run from their exceptions."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, cast

from uqbench.config.defaults import DEFAULT_DATA, DEFAULT_METHOD, DEFAULT_MODEL
from uqbench.config.run_config import ConfiguredComponent, RunConfig, Settings, make_run_config
from uqbench.util import progress
from uqbench.util.errors import UqbenchError

if TYPE_CHECKING:
    from uqbench.data.split import Split
    from uqbench.data.store import PreparedDataset
    from uqbench.results.record import Record


class Listener:
    """Receives the events of one run. It gets aggregates only: no case id, image or data path.

    options: an instance of the `ListenerSpec`'s options class, stored as `self.options`.
    """

    def __init__(self, options: Any) -> None:
        self.options = options

    def start(self, config: Mapping[str, Any], out: Path) -> None:
        """Handle the start of a run.

        `config` has its names, settings, `board` and `entry`, and `out` is the output directory.
        """

    def epoch(self, network: str, figures: Mapping[str, float]) -> None:
        """Handle the end of an epoch, live or replayed from the cache.

        `network` names the fold and member, and `figures` has the epoch's metrics by name.
        """

    def finish(self, record: Mapping[str, Any], leaderboard: Sequence[Mapping[str, Any]]) -> None:
        """Handle the result of a run: its `record`, which is already on disk, and the rows of its `leaderboard`.

        An override may also take `boards`, the leaderboards of the other evaluation sets.
        """

    def fail(self) -> None:
        """Handle a run that ended without a result."""

    def update_leaderboards(self, boards: Sequence[Mapping[str, Any]], out: Path) -> None:
        """Handle the `boards` that a run or a whole sweep has added to, once, at its end.

        `out` is the output directory.
        """

    def publish(self, boards: Sequence[Mapping[str, Any]], records: Sequence[Mapping[str, Any]], out: Path) -> None:
        """Publish the existing `boards` and `records` of the output directory `out`.

        `uqbench leaderboard` calls this, and none of the other methods.
        """


def make_leaderboard_ids(record: "Record") -> dict[str, str]:
    """Return the name of the leaderboard that `record` belongs to, and the key of its row there."""
    from uqbench.leaderboards import boards, ranking

    return {"board": boards.make_board_name(record), "entry": ranking.make_entry_key(record)}


def make_listener_config(
    plan: RunConfig, data: "PreparedDataset", split: "Split", *, is_validating: bool
) -> dict[str, Any]:
    """Return the `config` of `Listener.start`: those fields of a run's record that are known before it trains."""
    from uqbench.config import keys
    from uqbench.pipeline import recording
    from uqbench.results.record import to_builtins

    config = to_builtins(recording.make_config_fields(plan))
    partial_record = SimpleNamespace(
        **config,
        code=keys.make_row_identity(plan, data.input_digest),
        data=SimpleNamespace(name=plan.dataset_title, fingerprint=data.fingerprint),
        split=SimpleNamespace(**split.summarise()),
    )
    identity = make_leaderboard_ids(cast("Record", partial_record))
    return {**config, **identity, "data": plan.dataset_title, "scored_on": "validation" if is_validating else "test"}


def publish_to_listeners(listener_names: Sequence[str], settings: Settings, *arguments: Any) -> None:
    """Call `Listener.publish` with `arguments` on each listener. Its exceptions are raised as `UqbenchError`."""
    unique_names = list(dict.fromkeys(listener_names))
    plan = make_run_config(DEFAULT_MODEL, DEFAULT_METHOD, DEFAULT_DATA, settings, listeners=unique_names)
    for choice in plan.listeners:
        try:
            choice.make().publish(*arguments)
        except Exception as error:
            raise UqbenchError(f"The listener {choice.name!r} could not publish: {error}") from error


class ListenerDispatcher:
    """Dispatches a run's events to its listeners. A listener that raises is disabled, and the run continues."""

    def __init__(self, choices: Sequence[ConfiguredComponent]) -> None:
        self._enabled_choices = {choice.name: choice for choice in choices}
        self._instances: dict[str, Listener] = {}

    def notify(self, send_event: Callable[[Listener], None]) -> None:
        """Call `send_event` with each enabled listener, which is instantiated on first use."""
        for name, choice in list(self._enabled_choices.items()):
            try:
                if name not in self._instances:
                    self._instances[name] = choice.make()
                send_event(self._instances[name])
            except Exception as error:
                del self._enabled_choices[name]
                progress.warn(f"The listener {name!r} failed, and the run continues without it: {error}")
