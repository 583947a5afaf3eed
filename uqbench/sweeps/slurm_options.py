"""Convert `--slurm KEY=VALUE` to the typed parameters of submitit's `SlurmExecutor`."""

import json
import math
import re
import shlex
from collections.abc import Mapping
from typing import Any

from uqbench.util.errors import UqbenchError

_DEFAULT_TIME_MINUTES = 240
_MINUTES_PER_DAY = 24 * 60
_ADDITIONAL_PARAMETERS = "additional_parameters"
_BOOLEAN_KEYS = ("use_srun", "stderr_to_stdout")
_INTEGER_KEYS = ("nodes", "ntasks_per_node", "cpus_per_task", "cpus_per_gpu", "array_parallelism", "signal_delay_s")
_LIST_KEYS = ("setup", "teardown", "srun_args")
_BOOLEANS = {"true": True, "false": False}
_BOOLEAN_SYNONYMS = {"yes": True, "on": True, "1": True, "no": False, "off": False, "0": False}
"""Only for options that are known to be switches. To another option of sbatch, such a value is text."""


def build_parameters(options: Mapping[str, Any], *, needs_gpu: bool) -> dict[str, Any]:
    """Return `options` with the types that submitit expects, and the default of each resource that they omit."""
    parameters: dict[str, Any] = {}
    additional: dict[str, Any] = {}
    for raw_key, value in options.items():
        key, _, flag = _normalise_key(raw_key).partition(".")
        if key == _ADDITIONAL_PARAMETERS:
            flags = {flag: value} if flag else _parse_mapping(value)
            additional |= {_normalise_key(name): _parse_flag(flag_value) for name, flag_value in flags.items()}
        elif value is not None:
            parameters[_normalise_key(raw_key)] = _parse_value(key, value)
    if "time" in additional:  # submitit must know the limit, to requeue a job that reaches it.
        parameters["time"] = parse_minutes(str(additional.pop("time")))
    # submitit would write a false switch as --exclusive=False, which sbatch rejects.
    parameters = {key: value for key, value in parameters.items() if value is not False or key in _BOOLEAN_KEYS}
    additional = {name: value for name, value in additional.items() if value is not False}
    if additional:
        parameters[_ADDITIONAL_PARAMETERS] = additional

    keys = [*parameters, *additional]
    defaults: dict[str, Any] = {"job_name": "uqbench", "time": _DEFAULT_TIME_MINUTES}
    if "cpus_per_gpu" not in keys:
        defaults["cpus_per_task"] = 4
    if needs_gpu and not any(key.startswith(("gpus", "num_gpus", "gres")) for key in keys):
        defaults["gpus_per_node"] = 1
    if not {"mem", "mem_per_cpu", "mem_per_gpu"}.intersection(keys):
        defaults["mem"] = "16G"
    return defaults | parameters


def parse_minutes(time: str) -> int:
    """Return the minutes of a `time` in any of Slurm's forms, such as 90, 02:00:00 or 1-12."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", time.strip())
    if not match:
        raise UqbenchError(f"The Slurm time {time!r} is not minutes, HH:MM:SS or DAYS-HH.")
    days, *fields = (int(text or 0) for text in match.groups())
    has_days = match[1] is not None
    has_three_fields = match[4] is not None
    starts_with_hours = has_days or has_three_fields
    minutes_per_unit = (60, 1, 1 / 60) if starts_with_hours else (1, 1 / 60, 0)
    minutes = sum(field * unit for field, unit in zip(fields, minutes_per_unit, strict=True))
    return _MINUTES_PER_DAY * days + math.ceil(minutes)


def _normalise_key(key: str) -> str:
    return key.strip().lstrip("-").replace("-", "_")


def _parse_value(key: str, value: Any) -> Any:
    """Convert `value` to the type that submitit expects for the parameter `key`."""
    text = str(value).strip()
    boolean = (_BOOLEANS | _BOOLEAN_SYNONYMS).get(text.lower())
    if key == "time":
        return parse_minutes(text)
    if key == "exclusive":  # It also takes a scope, such as "user".
        return text if boolean is None else boolean
    if key in _BOOLEAN_KEYS:
        if boolean is None:
            raise UqbenchError(f"The Slurm option {key} is {value!r}; expected true or false.")
        return boolean
    if key in _INTEGER_KEYS:
        if not text.isdecimal():
            raise UqbenchError(f"The Slurm option {key} is {value!r}; expected an integer.")
        return int(text)
    return _parse_list(key, value) if key in _LIST_KEYS else value


def _parse_flag(value: Any) -> Any:
    """Return a boolean for "true" and "false", and any other value of an sbatch option unchanged."""
    return _BOOLEANS.get(value.lower(), value) if isinstance(value, str) else value


def _parse_list(key: str, value: Any) -> list[str]:
    """Return the items of a list or a JSON list, the words of `srun_args`, or one shell command."""
    if not isinstance(value, str):
        return list(map(str, value))
    try:
        if re.match(r'\s*\[("|\])', value):  # `[ -f FILE ]` is a shell command.
            return list(map(str, json.loads(value)))
        return shlex.split(value) if key == "srun_args" else [value]
    except ValueError as error:
        raise UqbenchError(f"The Slurm option {key} is {value!r}, which cannot be parsed: {error}.") from None


def _parse_mapping(value: Any) -> Mapping[str, Any]:
    """Return the options in a mapping, a JSON object, or text of the form `NAME=VALUE,NAME=VALUE`."""
    if isinstance(value, Mapping):
        return value
    text = str(value).strip()
    items = [item.partition("=") for item in re.split(r",\s*(?=[\w-]+=)", text)]
    if all(separator and re.fullmatch(r"[\w-]+", name) for name, separator, _ in items):
        return {name: item_value for name, _, item_value in items}
    try:
        mapping = json.loads(text)
    except ValueError:
        mapping = None
    if not isinstance(mapping, dict):
        raise UqbenchError(
            f"The Slurm option {_ADDITIONAL_PARAMETERS} is {value!r}; expected NAME=VALUE or a JSON object."
        )
    return mapping
