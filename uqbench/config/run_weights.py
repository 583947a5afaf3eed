"""Infer the settings for a checkpoint that is the `weights.safetensors` of a uqbench run."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from uqbench.config import options, registry
from uqbench.config.plugin_options import TrainedOptions
from uqbench.util import files
from uqbench.util.errors import UqbenchError

_NETWORK_ATTRIBUTES = {"mean", "deviation", "body", "head"}
_CHECKPOINT_SETTINGS = ("model.checkpoint", "model.origin", "model.prefix", "model.ignore")
_TRAIN_SETTINGS = ("train.augment", "train.precision", "train.volumes")
_EVALUATE_ADVICE = "Score that run with `uqbench evaluate RUN --external NAME=PATH`."


def is_run_weights(path: Path) -> bool:
    """Return whether `path` is a safetensors file with the keys of a `Network`."""
    with path.open("rb") as file:
        header_length = int.from_bytes(file.read(8), "little")
        if file.peek(1)[:1] != b"{" or header_length > path.stat().st_size:
            return False
        try:
            keys = json.loads(file.read(header_length)).keys() - {"__metadata__"}
        except ValueError:
            return False
    return {key.partition(".")[0] for key in keys} | {"body"} == _NETWORK_ATTRIBUTES


def read_run_settings(
    model: str, options_class: type, model_settings: Mapping[str, Any], transforms: Sequence[str]
) -> dict[str, object]:
    """Return the settings with which the checkpoints in `model_settings` predict as they did in their run.

    They are empty for other checkpoints. For a file outside its run directory, only `model.run_weights` is inferred.
    `transforms` names the transforms of the new run.
    """
    raw_values = {"checkpoint": model_settings.get("checkpoint", ()), "classes": model_settings.get("classes") or "?"}
    model_options = options.parse_options(TrainedOptions, "model", raw_values)
    if not model_options.checkpoint or not is_run_weights(model_options.checkpoint[0]):
        return {}
    first_settings, *other_settings = (
        _read_settings(path, model, options_class, transforms) for path in model_options.checkpoint
    )
    for path, settings in zip(model_options.checkpoint[1:], other_settings, strict=True):
        differing_keys = [key for key, value in first_settings.items() if settings.get(key, value) != value]
        if differing_keys:
            raise UqbenchError(
                f"{model_options.checkpoint[0]} and {path} were trained with different values of {differing_keys[0]}, "
                f"so they cannot share one input. {_EVALUATE_ADVICE}"
            )
    run_classes = [name.casefold() for name in first_settings.get("model.classes", ())]
    class_names = [name.casefold() for name in model_options.classes]
    if class_names != run_classes and sorted(class_names) == sorted(run_classes):
        raise UqbenchError(
            f"The outputs of {model_options.checkpoint[0]} are {', '.join(first_settings['model.classes'])}, "
            "in that order. Omit --classes."
        )
    return first_settings


def find_run_directory(path: Path) -> Path | None:
    """Return the run directory that has `path` in its `foldN/memberN`, if there is one."""
    fold_directory = path.parent.parent
    is_in_run = (
        fold_directory.name.removeprefix("fold").isdecimal() and fold_directory.with_name("local.json").is_file()
    )
    return fold_directory.parent if is_in_run else None


def _read_settings(path: Path, model: str, options_class: type, transforms: Sequence[str]) -> dict[str, Any]:
    """Return the model and input settings of the run that contains the checkpoint `path`."""
    run_directory = find_run_directory(path)
    if not run_directory:
        return {"model.run_weights": "trained"}
    fold_index = int(path.parent.parent.name.removeprefix("fold"))
    record = files.read_json(run_directory / "record.json")
    local_metadata = files.read_json(run_directory / "local.json")
    _check_run_compatibility(path, record, model, transforms)

    run_settings = {f"model.{name}": value for name, value in options.get_legacy_values(options_class).items()}
    run_settings |= record["settings"] | local_metadata["private"]
    run_settings |= {key: file if Path(str(file)).is_file() else None for key, file in local_metadata["files"].items()}
    settings = {
        key: value
        for key, value in run_settings.items()
        if (key.startswith("model.") or key in _TRAIN_SETTINGS) and key not in _CHECKPOINT_SETTINGS
    }
    if settings["model.run_weights"] == "none":
        settings["model.run_weights"] = "adopted" if settings["model.classes"] else "trained"

    traits = local_metadata["fold_traits"][fold_index] if "fold_traits" in local_metadata else local_metadata["traits"]
    settings["model.classes"] = traits["classes"]
    settings["train.size"] = run_settings.get("train.size") or traits["size"]
    settings["data.size"] = local_metadata["shape"][-1]
    settings |= {f"data.{name}": traits["display"].get(name, 0) for name in ("fit", "filter", "shorter", "spacing")}
    windows = {tuple(window) for window in (traits["display"]["windows"] or {}).values()}
    if len(windows) > 1:
        raise UqbenchError(f"{path} was trained with several windows, but data.window takes one. {_EVALUATE_ADVICE}")
    if windows:
        settings["data.window"] = ",".join(map(repr, windows.pop()))
    elif traits.get("volume") or run_settings.get("data.window") == "file":
        settings["data.window"] = "file"
    return settings


def _check_run_compatibility(path: Path, record: Mapping[str, Any], model: str, transforms: Sequence[str]) -> None:
    """Raise UqbenchError unless `model` and `transforms` reproduce the network and input of the run in `record`."""
    if record["model"] != model:
        raise UqbenchError(f"{path} holds the weights of --model {record['model']}, not of {model}.")
    if record["format"] == 1:
        raise UqbenchError(
            f"{path} is from a run of format 1, which resampled its input differently. {_EVALUATE_ADVICE}"
        )
    for name in record["transforms"]:
        if name not in transforms and registry.get_registry().get_entry("transforms", name).spec.acts_on != "batches":
            raise UqbenchError(f"{path} was trained on images with the transform {name}. Pass --transform {name}.")
