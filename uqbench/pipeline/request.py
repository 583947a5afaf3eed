"""The normalised arguments of a run, before any data are loaded."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from uqbench.config import registry, user_models
from uqbench.config.defaults import DEVICES
from uqbench.config.run_config import RunConfig, make_run_config
from uqbench.data import roots
from uqbench.util.errors import UqbenchError, unknown

External = Mapping[str, str | Path] | Sequence[str] | None
OodRoot = str | Path | Mapping[str, str | Path] | Sequence[str] | None
_DATASET_NAME_LENGTH_LIMIT = 80
"""Text of this length or more is not looked up as the name of a saved dataset."""
SETTING_KEY_BY_ARGUMENT = {
    "epochs": "train.epochs",
    "folds": "split.folds",
    "split": "split.by",
    "checkpoint": "model.checkpoint",
    "classes": "model.classes",
}
"""The arguments of `run` that abbreviate a setting, and the key of that setting."""


@dataclass(frozen=True)
class Request:
    """The arguments of one run, as serialisable values. Each field has the name of a parameter of `uqbench.run`."""

    model: str
    uq: str
    data: str
    settings: dict[str, Any] = field(default_factory=dict)
    recipe: str = "default"
    seed: int = 0
    transforms: Sequence[str] = ()
    listeners: Sequence[str] = ()
    data_root: str | None = None
    shift: bool = False
    hold_out: Sequence[str] = ()
    external: dict[str, str] = field(default_factory=dict)
    """The source of each external set by name, as "DATASET:PATH". Either part may be empty."""
    ood: dict[str, str | None] = field(default_factory=dict)
    """The root of each out-of-distribution dataset by name, or None if it has none."""
    device: str = "auto"
    out: str = "."
    download: bool = False

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> "Request":
        """Build a request from the `arguments` of `run`, with shortcuts moved to `settings` and absolute paths."""
        arguments = {name: value for name, value in arguments.items() if value is not None}
        arguments = {
            name: value
            for name, value in arguments.items()
            if name not in SETTING_KEY_BY_ARGUMENT or value not in ((), [])
        }
        field_names = [request_field.name for request_field in dataclasses.fields(cls)]
        fields = {name: arguments[name] for name in field_names if name in arguments}
        fields |= {name: _make_absolute(fields[name]) for name in ("data_root", "out") if name in fields}
        fields["hold_out"] = _to_unique_list(arguments.get("hold_out"))
        fields["ood"] = _assign_ood_roots(_to_unique_list(arguments.get("ood")), arguments.get("ood_root"))
        external_sources = _parse_external_sets(arguments.get("external"))
        fields["external"] = {name: _normalise_source(source) for name, source in external_sources.items()}
        shortcut_settings = {key: arguments[name] for name, key in SETTING_KEY_BY_ARGUMENT.items() if name in arguments}
        fields["settings"] = {**fields.get("settings", {}), **shortcut_settings}
        if checkpoints := fields["settings"].get("model.checkpoint"):
            fields["settings"]["model.checkpoint"] = _resolve_checkpoint_paths(checkpoints)
        fields["model"] = user_models.make_model_path_absolute(fields["model"])
        listeners = list(fields.get("listeners", ()))
        if arguments.get("wandb"):
            listeners.append("wandb")
        fields["listeners"] = _to_unique_list(listeners)
        return cls(**fields)

    def build_plan(self) -> RunConfig:
        """Resolve the request's names and settings. Raise `UqbenchError` for an invalid one."""
        if self.device not in DEVICES:
            raise unknown("device", self.device, DEVICES)
        for name, root in self.ood.items():  # `get_entry` raises for an unknown dataset.
            registry.get_registry().get_entry("datasets", roots.resolve_saved_dataset(name, root, None)[0])
        model_name = user_models.register_model(self.model)
        dataset_name, settings = roots.resolve_saved_dataset(self.data, self.data_root, self.settings)
        return make_run_config(
            model_name,
            self.uq,
            dataset_name,
            settings,
            recipe=self.recipe,
            seed=self.seed,
            transforms=self.transforms,
            listeners=self.listeners,
        )


def _make_absolute(path: str | Path) -> str:
    return str(Path(path).expanduser().resolve())


def _resolve_checkpoint_paths(checkpoints: Any) -> list[str]:
    """Return the unique absolute paths of one or several files. A string that is not a path is split at commas."""
    if not isinstance(checkpoints, list | tuple):
        checkpoints = [checkpoints]
    paths: list[str] = []
    for text in map(str, checkpoints):
        file_names = [text] if Path(text).expanduser().exists() else text.split(",")
        paths += map(_make_absolute, file_names)
    for path in paths:
        if not Path(path).is_file():
            raise UqbenchError(f"The checkpoint {path} is not a file.")
    return _to_unique_list(paths)


def _to_unique_list(names: str | Iterable[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(dict.fromkeys(names or ()))


def _parse_external_sets(external: External) -> Mapping[str, str | Path]:
    """Return the source of each set by name, from a mapping or from NAME=PATH strings."""
    if isinstance(external, Mapping):
        return external
    sources = {}
    for text in _to_unique_list(external):
        name, separator, source = text.partition("=")
        if not separator:
            raise UqbenchError(f"An external set needs a name, as in --external NAME={text}.")
        if name in sources:
            raise UqbenchError(f"Two external sets have the name {name!r}. Give each a different name.")
        sources[name] = source
    return sources


def is_dataset_name(name: str) -> bool:
    """Return whether `name` is a registered dataset, or a name that `prepare` has saved."""
    if name in registry.get_registry().entries["datasets"]:
        return True
    return len(name) < _DATASET_NAME_LENGTH_LIMIT and bool(roots.get_saved_root(name))


def _normalise_source(source: str | Path) -> str:
    """Return an external set's `source` as "DATASET:PATH", of which either part may be empty."""
    name, separator, path = str(source).partition(":")
    if not Path(source).expanduser().exists() and is_dataset_name(name):
        return f"{name}:{_make_absolute(path) if separator else ''}"
    return f":{_make_absolute(source)}"


def _parse_ood_roots(dataset_names: Sequence[str], ood_root: OodRoot) -> dict[str | None, Any]:
    """Return the roots by dataset name, from a mapping or from PATH and DATASET=PATH. A bare PATH has the key None."""
    if isinstance(ood_root, Mapping):
        return dict(ood_root.items())
    entries = [ood_root] if isinstance(ood_root, str | Path) else ood_root or ()
    root_by_name: dict[str | None, str | Path] = {}
    for text in map(str, entries):
        name, separator, path = text.partition("=")
        has_name = separator and (name in dataset_names or not Path(text).exists())
        key = name if has_name else None
        root = path if has_name else text
        if root_by_name.setdefault(key, root) != root:
            raise UqbenchError("With several --ood-root, name the dataset of each, as in --ood-root DATASET=PATH.")
    return root_by_name


def _assign_ood_roots(dataset_names: Sequence[str], ood_root: OodRoot) -> dict[str, str | None]:
    """Return the absolute root of each dataset, or None. A bare path applies to all the datasets that read files."""
    root_by_name = _parse_ood_roots(dataset_names, ood_root)
    for key in root_by_name:
        if key not in dataset_names and (key or not dataset_names):
            raise UqbenchError(f"--ood-root is given for {key or 'a dataset'}, and --ood does not name it.")
    datasets = registry.get_registry().entries["datasets"]
    file_readers = [name for name in dataset_names if name not in datasets or datasets[name].spec.layout]
    absolute_roots: dict[str, str | None] = {}
    for name in dataset_names:
        default_root = root_by_name.get(None) if name in (file_readers or dataset_names) else None
        root = root_by_name.get(name, default_root)
        absolute_roots[name] = root and _make_absolute(root)
    return absolute_roots
