"""Typed options: one dataclass drives `--set`, validation, help and the cache keys."""

import contextlib
import dataclasses
import math
import operator
import os
import types
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

from uqbench.util.errors import UqbenchError
from uqbench.util.files import digest, hash_file

Affects = Literal["training", "prediction", "nothing"]
_BOOLEAN_BY_TEXT = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_DESCRIPTION_BY_TYPE = {bool: "true or false", int: "an integer", float: "a finite number", Path: "an existing file"}
_COMPARISON_BY_RELATION = {"at least": operator.ge, "at most": operator.le, "above": operator.gt, "below": operator.lt}


@dataclasses.dataclass(frozen=True)
class NoOptions:
    """The options class of a declaration that has no options."""


class OptionDescription(TypedDict):
    """One option, as `uqbench list` shows it."""

    name: str
    type: str
    default: Any
    help: str


def option[T](
    default: T,
    help: str,
    *,
    least: float | None = None,
    most: float | None = None,
    above: float | None = None,
    below: float | None = None,
    affects: Affects = "training",
    overrides: Mapping[str, object] | None = None,
    public: bool = False,
    before: object = None,
) -> T:
    """Declare a field of an options dataclass: a bool, int, float, str, Literal, Path or tuple, optionally `| None`.

    A Path enters cache keys by its file's content, and is never published.

    default: the value if no recipe or setting gives one.
    help: the description that `uqbench list` shows.
    least, most: inclusive lower and upper bounds of the value, or of each element of a tuple.
    above, below: exclusive lower and upper bounds.
    affects: the first stage that depends on the option. Runs that differ only in a "prediction" option share a trained
        network, and runs that differ only in a "nothing" option share a result.
    overrides: the values that other options of the class must have for this one to take effect. Setting this option
        also sets them.
    public: publish the text of a dataset's option. Otherwise results show its digest, since it may identify patients.
    before: for a new option, the value that reproduces the behaviour without it. Stored runs predict with that value,
        and it is omitted from cache keys and records.
    """
    limits = {"at least": least, "at most": most, "above": above, "below": below}
    metadata = {
        "help": help,
        "limits": {relation: limit for relation, limit in limits.items() if limit is not None},
        "affects": affects,
        "public": public,
        "before": before,
        "overrides": dict(overrides or {}),
    }
    return dataclasses.field(default=default, metadata=metadata)


def validate_options_class(cls: Any) -> None:
    """Raise ValueError unless `cls` is a dataclass with resolvable type hints and defaults that can be hashed."""
    if not (isinstance(cls, type) and dataclasses.is_dataclass(cls)):
        raise ValueError(f"options must be a class decorated with @dataclass, not {cls!r}")
    try:
        hints = typing.get_type_hints(cls)
    except NameError as error:
        raise ValueError(f"a type hint of its options class cannot be resolved: {error}") from None
    for field in dataclasses.fields(cls):
        try:
            digest(_to_json_value(_get_default(field)))
        except TypeError:
            type_name = _format_type_name(hints[field.name])
            raise ValueError(f"option {field.name!r} has type {type_name}; expected numbers or text") from None


def get_overrides(cls: type, name: str) -> Mapping[str, object]:
    """Return the values that setting the option `name` assigns to other options of `cls`."""
    return next(field.metadata.get("overrides", {}) for field in dataclasses.fields(cls) if field.name == name)


def list_option_names(cls: type) -> list[str]:
    """Return the names of the options of `cls`."""
    return [field.name for field in dataclasses.fields(cls)]


def parse_options[T](cls: type[T], section: str, raw_values: Mapping[str, object]) -> T:
    """Convert and validate `raw_values`, which may be command-line text, and return them as an instance of `cls`.

    `section` prefixes the option names in error messages.
    """
    fields = {field.name: field for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    hints = typing.get_type_hints(cls)
    values = {}
    for name, raw_value in raw_values.items():
        try:
            values[name] = _convert_value(raw_value, hints[name])
            _check_limits(values[name], fields[name].metadata.get("limits", {}))
        except ValueError as error:
            raise UqbenchError(f"{section}.{name} must be {error}, not {str(raw_value)!r}.") from None
    for name, field in fields.items():
        if name not in values and field.init and field.default is field.default_factory is dataclasses.MISSING:
            raise UqbenchError(f"{section}.{name} has no default. Pass --set {section}.{name}=VALUE.")
    return cls(**values)


def get_public_values(options: Any, *, training_only: bool = False) -> dict[str, Any]:
    """Return the values that affect a result, as JSON values, with each path replaced by its file's digest.

    An option that has its `before` value is omitted. With `training_only`, so is one that affects only prediction.
    """
    excluded_stages = ("nothing", "prediction") if training_only else ("nothing",)
    legacy_values = get_legacy_values(type(options))
    values = {}
    for field in dataclasses.fields(options):
        if field.metadata.get("affects") in excluded_stages:
            continue
        value = getattr(options, field.name)
        if (field.name, value) not in legacy_values.items():
            values[field.name] = _replace_paths_with_digests(value)
    return values


def _replace_paths_with_digests(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return list(map(_replace_paths_with_digests, value))
    return f"sha256:{hash_file(value)[:16]}" if isinstance(value, Path) else value


def get_path_values(options: Any) -> dict[str, str | list[str]]:
    """Return the values of the options that hold one or more paths, as strings."""
    values = {name: getattr(options, name) for name in list_option_names(type(options))}
    return {
        name: _to_json_value(value)
        for name, value in values.items()
        if any(isinstance(element, Path) for element in _wrap_in_sequence(value))
    }


def get_legacy_values(cls: type) -> dict[str, Any]:
    """Return the `before` value of each option of `cls` that has one. Records omit options with these values."""
    return {
        field.name: field.metadata["before"]
        for field in dataclasses.fields(cls)
        if field.metadata.get("before") is not None
    }


def get_private_values(options: Any, *, is_dataset: bool) -> dict[str, Any]:
    """Return the user-supplied text values that must not be published.

    These are absolute paths and, if `options` belong to a dataset, all free text that is not declared public.
    """
    hints = typing.get_type_hints(type(options))
    private_values = {}
    for field in dataclasses.fields(options):
        value = getattr(options, field.name)
        hint, _ = _unwrap_optional(hints[field.name])
        texts = [element for element in _wrap_in_sequence(value) if isinstance(element, str)]
        is_free_text = bool(texts) and typing.get_origin(hint) is not Literal
        if not is_free_text or value == _get_default(field) or field.metadata.get("affects") == "nothing":
            continue
        has_path = any(os.path.isabs(text) or text.startswith("~") for text in texts)
        if has_path or (is_dataset and not field.metadata.get("public")):
            private_values[field.name] = _to_json_value(value)
    return private_values


def mask_private_value(value: object) -> str:
    """Return the digest that replaces a private `value` in a record."""
    return f"sha256:{digest(value)[:16]}"


def describe_options(cls: type) -> list[OptionDescription]:
    """Return the name, type, default and help text of each option of `cls`."""
    hints = typing.get_type_hints(cls)
    return [
        {
            "name": field.name,
            "type": _format_type_name(hints[field.name]),
            "default": _to_json_value(_get_default(field)),
            "help": field.metadata.get("help", ""),
        }
        for field in dataclasses.fields(cls)
    ]


def _get_default(field: dataclasses.Field[Any]) -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return None if field.default is dataclasses.MISSING else field.default


def _to_json_value(value: Any) -> Any:
    """Convert tuples to lists and paths to strings, as a round trip through JSON would."""
    if isinstance(value, tuple | list):
        return list(map(_to_json_value, value))
    return str(value) if isinstance(value, Path) else value


def _wrap_in_sequence(value: Any) -> Sequence[Any]:
    return value if isinstance(value, tuple | list) else [value]


def _is_sequence_type(hint: Any) -> bool:
    return (typing.get_origin(hint) or hint) in (tuple, list, Sequence)


def _unwrap_optional(hint: Any) -> tuple[Any, bool]:
    """Return `hint` without `| None`, and whether it was optional."""
    if typing.get_origin(hint) in (types.UnionType, typing.Union):
        return next(member for member in typing.get_args(hint) if member is not type(None)), True
    return hint, False


def _format_type_name(hint: Any) -> str:
    hint, _ = _unwrap_optional(hint)
    if typing.get_origin(hint) is Literal:
        return ", ".join(map(str, typing.get_args(hint)))
    if hint is Path:
        return "file"
    if _is_sequence_type(hint):
        return "list"
    return str(getattr(hint, "__name__", hint))


def _convert_value(raw_value: object, hint: Any) -> object:
    """Convert `raw_value` to the type `hint`, or raise a ValueError whose message describes the expected value."""
    import msgspec

    try:
        return msgspec.convert(_parse_value(raw_value, hint), hint, strict=False, dec_hook=_resolve_existing_file)
    except (msgspec.ValidationError, TypeError):
        raise ValueError(_describe_expected_value(hint)) from None


def _parse_value(raw_value: object, hint: Any) -> object:
    """Parse text into the None, sequence, literal, number or boolean that `hint` calls for, without validating it."""
    hint, is_optional = _unwrap_optional(hint)
    text = str(raw_value).strip()
    if is_optional and text.lower() in ("none", ""):
        return None
    if _is_sequence_type(hint):
        return _parse_sequence(raw_value, hint)
    if typing.get_origin(hint) is Literal:
        choices = {str(choice).lower(): choice for choice in typing.get_args(hint)}
        return choices.get(text.lower(), text)
    if isinstance(raw_value, dict):
        return raw_value
    if hint in (str, Path):
        return text
    for number_type in (int, float):
        with contextlib.suppress(ValueError, OverflowError):
            number = number_type(text)
            return number if math.isfinite(number) else []  # The list fails validation, which NaN would pass.
    return _BOOLEAN_BY_TEXT.get(text.lower(), text)


def _parse_sequence(raw_value: object, hint: Any) -> list[object]:
    """Parse each element of a tuple, a list or comma-separated text."""
    if isinstance(raw_value, tuple | list):
        elements = raw_value
    else:
        elements = [element for element in str(raw_value).strip().strip("()[]").split(",") if element.strip()]
    element_hints = [argument for argument in typing.get_args(hint) if argument is not ...] or [Any]
    last_index = len(element_hints) - 1
    return [_parse_value(element, element_hints[min(index, last_index)]) for index, element in enumerate(elements)]


def _resolve_existing_file(hint: type, text: str) -> Path:
    """Return the absolute path of the file `text`. This is msgspec's hook for types that it does not support."""
    if hint is not Path:
        raise ValueError(text)
    path = Path(text).expanduser()
    if not path.is_file():
        raise ValueError(text)
    return path.resolve()


def _describe_expected_value(hint: Any) -> str:
    """Return the phrase that completes "must be ..." for an option of type `hint`."""
    hint, _ = _unwrap_optional(hint)
    if typing.get_origin(hint) is Literal:
        return f"one of {_format_type_name(hint)}"
    if not _is_sequence_type(hint):
        return _DESCRIPTION_BY_TYPE.get(hint, f"a {_format_type_name(hint)}")
    element_hints = typing.get_args(hint)
    description = "comma-separated values"
    if typing.get_origin(hint) is tuple and ... not in element_hints:
        description = f"{len(element_hints)} {description}"
    if len(set(element_hints) - {...}) == 1:
        description += f", each {_describe_expected_value(element_hints[0])}"
    return description


def _check_limits(value: Any, limits: Mapping[str, float]) -> None:
    """Raise a ValueError that lists all `limits` if `value`, or any of its elements, violates one."""
    if value is None:
        return
    for element in _wrap_in_sequence(value):
        if not all(_COMPARISON_BY_RELATION[relation](element, limit) for relation, limit in limits.items()):
            raise ValueError(" and ".join(f"{relation} {limit:g}" for relation, limit in limits.items()))
