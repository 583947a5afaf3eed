"""Generate the reference pages from the code: python docs/generate.py. A test fails if they are stale."""

import dataclasses
import importlib
import inspect
import re
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

import uqbench
from uqbench.cli import main
from uqbench.config import hookspecs
from uqbench.leaderboards.formats import escape_markdown, format_markdown_table
from uqbench.leaderboards.tables import format_setting_value
from uqbench.scoring.base_rows import BaseRows
from uqbench.task.base_prediction import BasePrediction

HEADER_COMMENT = "<!-- Written by docs/generate.py. -->"
PUBLIC_MODULES = ("uqbench", "uqbench.data", "uqbench.nn", "uqbench.plots", "uqbench.scoring", "uqbench.testing")
CATALOGUE_CATEGORIES = ("datasets", "models", "methods", "transforms", "shifts", "listeners", "settings", "metrics")
ESSENTIAL_NAMES = {
    "Declaring": "DatasetSpec ModelSpec MethodSpec MetricSpec TransformSpec ShiftSpec ListenerSpec option UqbenchError",
    "Datasets": "Dataset Case Source Augmentation list_images decode read_table scan_directory scan_table "
    "load_manifest Manifest ManifestCase",
    "Models": "Network Task Stage default_head timm_body",
    "Methods": "Method Fold Images Labelled Prediction Step Stochastic sample_passes",
    "Metrics, transforms and listeners": "Rows Transform Listener",
    "Running and checking": "run Result add_plugin check_plugin",
}
"""The sections that open the API reference, each with its space-separated names."""
CLASSES_WITHOUT_CONSTRUCTOR = ("Fold", "Images", "Labelled", "Source", "Row", "Found", "Decoded", "Result", "Step")
"""A plugin receives instances of these classes, and never constructs one."""
INTERNAL_MEMBERS = {
    "concatenate", "drop_samples", "from_arrays", "list_guarantees", "list_subproblems", "replace", "select_fold",
    "subsample_draws", "to_arrays", "to_comparable_arrays", "to_probe_arrays", "to_row_arrays",
    "transform_with_stored_rows", "validate_arrays",
}  # fmt: skip
"""The methods by which the core handles images, and the predictions and rows of any target. They are not public."""
INTERNAL_BASE_CLASSES = (BasePrediction, BaseRows)
"""A public subclass lists their other members as its own."""

CatalogueEntry = dict[str, Any]


def list_option_rows(category: str, entries: list[CatalogueEntry]) -> list[list[str]]:
    """Return a table row for each option. Entries whose option has the same default, type and help share a row."""
    entry_names_by_option: dict[tuple[str, ...], list[str]] = {}
    for entry in entries:
        section = {"datasets": "data", "models": "model"}.get(category, entry["name"])
        default_recipe = entry.get("recipes", {}).get("default", {})
        for option in entry["options"]:
            setting = f"{section}.{option['name']}"
            default = default_recipe.get(setting, option["default"])
            default_text = "the publisher's URL" if str(default).startswith("http") else format_setting_value(default)
            description = (setting, default_text, option["type"], option["help"])
            entry_names_by_option.setdefault(description, []).append(entry["name"])
    return [[setting, ", ".join(names), *details] for (setting, *details), names in entry_names_by_option.items()]


def list_recipe_rows(entries: list[CatalogueEntry]) -> list[list[str]]:
    """Return a table row for each recipe, except "check" and those that only set model.name."""
    return [
        [
            entry["name"],
            recipe_name,
            " ".join(f"{key}={format_setting_value(value)}" for key, value in settings.items()),
        ]
        for entry in entries
        for recipe_name, settings in entry.get("recipes", {}).items()
        if recipe_name != "check" and set(settings) != {"model.name"}
    ]


def render_catalogue() -> Iterator[str]:
    """Yield the Markdown blocks of catalogue.md."""
    yield "# Catalogue\n\nEverything that ships with uqbench, with its options for `--set`."
    plugins = uqbench.catalogue("plugins")["plugins"]
    bundled_plugins = {plugin["name"] for plugin in plugins if plugin["package"] == "uqbench"}
    for category in CATALOGUE_CATEGORIES:
        entries = [
            entry
            for entry in uqbench.catalogue(category)[category]
            if "plugin" not in entry or entry["plugin"] in bundled_plugins
        ]
        yield f"## {category.capitalize()}"
        yield format_markdown_table(
            [["Name", "Description"], *([entry["name"], entry["summary"]] for entry in entries)]
        )
        if option_rows := list_option_rows(category, entries):
            yield format_markdown_table([["Option", "Applies to", "Default", "Type", "Meaning"], *option_rows])
        if recipe_rows := list_recipe_rows(entries):
            yield format_markdown_table([["Applies to", "Recipe", "Settings"], *recipe_rows])


def render_command_help(command: click.Command, command_path: str) -> Iterator[str]:
    """Yield a Markdown section with the help of `command`, or one for each subcommand if it is a group."""
    if isinstance(command, click.Group):
        for name, subcommand in command.commands.items():
            yield from render_command_help(subcommand, f"{command_path} {name}")
    else:
        context = click.Context(command, info_name=command_path, terminal_width=110, help_option_names=[])
        yield f"## {command_path}\n\n```text\n{command.get_help(context)}\n```"


def render_commands() -> Iterator[str]:
    """Yield the Markdown blocks of commands.md."""
    yield "# Commands\n\nEach has a [Python function](api.md) behind it."
    yield from render_command_help(main, "uqbench")


def _format_annotation(annotation: Any) -> str:
    """Format `annotation` as source code, without module names."""
    if isinstance(annotation, typing.TypeAliasType):
        annotation = annotation.__value__
    is_plain_class = inspect.isclass(annotation) and not typing.get_args(annotation)
    text = annotation.__name__ if is_plain_class else str(annotation)
    text = re.sub(r"ForwardRef\('(.*?)'\)", r"\1", text).replace("NoneType", "None").replace("~", "")
    return re.sub(r"\b(?:[a-z_]\w*\.)+(?=\w)", "", text)


def _format_parameter(parameter: inspect.Parameter) -> str:
    """Format `parameter`. A default is shortened to its class's name, with `()` if it is an instance."""
    prefix = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
    text = f"{prefix}{parameter.name}: {_format_annotation(parameter.annotation)}"
    if parameter.default is parameter.empty:
        return text
    default_text = re.sub(r"(?<=\w)\(.+\)$", "()", repr(parameter.default))
    default_text = re.sub(r"<class '[\w.]*?(\w+)'>", r"\1", default_text)
    return f"{text} = {default_text}"


def _format_signature(name: str, function_or_class: Any) -> str:
    signature = inspect.signature(function_or_class)
    parameter_texts: list[str] = []
    for parameter in signature.parameters.values():
        if parameter.name in ("self", "cls") or parameter.name.startswith("_"):
            continue
        if parameter.kind is parameter.KEYWORD_ONLY and not any(text.startswith("*") for text in parameter_texts):
            parameter_texts.append("*")
        parameter_texts.append(_format_parameter(parameter))
    call_text = f"{name}({', '.join(parameter_texts)})"
    if inspect.isclass(function_or_class):
        return call_text
    return f"{call_text} -> {_format_annotation(signature.return_annotation)}"


def _format_paragraph(paragraph: str) -> str:
    """Convert a paragraph of `name: meaning` lines to a Markdown list. Return any other paragraph unchanged."""
    field_start = r"^(?=\w+(, \w+)*: )"
    if re.match(field_start, paragraph):
        return re.sub(field_start, "- ", paragraph, flags=re.MULTILINE)
    return paragraph


def _format_docstring(name: str, function_or_class: Any) -> str:
    """Return the docstring as Markdown, or "" if it is missing, inherited, or generated by `dataclass`."""
    docstring = inspect.getdoc(function_or_class) if function_or_class.__doc__ else ""
    if not docstring or docstring.startswith(f"{name}("):
        return ""
    return "\n\n".join(map(_format_paragraph, docstring.split("\n\n")))


def _list_option_lines(cls: type) -> Iterator[str]:
    """Yield a Markdown list item with the help text of each field of `cls` that is declared with `option`."""
    if dataclasses.is_dataclass(cls):
        for field in dataclasses.fields(cls):
            if "help" in field.metadata:
                yield f"- {field.name}: {escape_markdown(field.metadata['help'])}"


def _collect_members(cls: type) -> dict[str, Any]:
    """Return the attributes that `cls` defines, and those that it inherits from `INTERNAL_BASE_CLASSES`, by name."""
    members = dict(vars(cls))
    for base in INTERNAL_BASE_CLASSES:
        if issubclass(cls, base):
            members |= {name: attribute for name, attribute in vars(base).items() if name not in members}
    return {name: attribute for name, attribute in members.items() if name not in INTERNAL_MEMBERS}


def _list_member_lines(class_name: str, cls: type) -> Iterator[str]:
    """Yield a Markdown list item for each public method and property, after the fields if no constructor shows them."""
    if class_name in CLASSES_WITHOUT_CONSTRUCTOR and dataclasses.is_dataclass(cls):
        public_fields = [field for field in dataclasses.fields(cls) if not field.name.startswith("_")]
        if public_fields:
            yield "- Fields: " + ", ".join(
                f"`{field.name}: {_format_annotation(field.type)}`" for field in public_fields
            )
    for name, attribute in _collect_members(cls).items():
        member = getattr(attribute, "__func__", attribute)
        is_public = name == "__call__" or not name.startswith("_")
        if not is_public or not hasattr(member, "__get__") or inspect.ismemberdescriptor(member):
            continue
        getter = getattr(member, "fget", None) or getattr(member, "func", None)
        if getter:
            declaration = f"{name}: {_format_annotation(getter.__annotations__['return'])}"
        else:
            declaration = _format_signature(name, member)
        yield f"- `{declaration}` {' '.join((member.__doc__ or '').split())}".rstrip()


def _render_api_entry(name: str, module_name: str, function_or_class: Any) -> str:
    blocks = [f"### {name}", f"From `{module_name}`."]
    is_class = inspect.isclass(function_or_class)
    if not is_class or _shows_constructor(name, function_or_class):
        blocks.append(f"`{_format_signature(name, function_or_class)}`")
    blocks.append(_format_docstring(name, function_or_class))
    if is_class:
        blocks.append("\n".join(_list_option_lines(function_or_class)))
        blocks.append("\n".join(_list_member_lines(name, function_or_class)))
    return "\n\n".join(filter(None, blocks))


def _render_hook_table() -> str:
    rows = [["Hook", "Returns", "Description"]]
    for name, hook in vars(hookspecs).items():
        if name.startswith("uqbench_"):
            spec_class = hook.__annotations__["return"].__args__[0]
            rows.append([f"`{name}()`", f"`{spec_class.__name__}`s", hook.__doc__])
    return format_markdown_table(rows, str)


def _collect_public_objects() -> dict[str, tuple[str, Any]]:
    """Return each public function and class by its name, as a pair of the exporting module's name and the object."""
    public_objects = {}
    for module_name in PUBLIC_MODULES:
        module = importlib.import_module(module_name)
        for name in module.__all__:
            exported = getattr(module, name)
            if inspect.isfunction(exported) or (inspect.isclass(exported) and name != "Sampler"):
                public_objects[name] = (module_name, exported)
    public_objects["Prediction"] = ("uqbench.nn", public_objects["Prediction"][1])  # uqbench.scoring also exports it.
    return public_objects


def list_undescribed_parameters() -> list[str]:
    """Return each parameter of a public function, constructor or method that the API reference does not describe."""
    undescribed = []
    public_objects = {name: exported for name, (_, exported) in _collect_public_objects().items()}
    public_classes = list(filter(inspect.isclass, public_objects.values()))
    for name, exported in public_objects.items():
        callables = {name: exported} if not inspect.isclass(exported) or _shows_constructor(name, exported) else {}
        if inspect.isclass(exported):
            for member_name, attribute in _collect_members(exported).items():
                member = getattr(attribute, "__func__", attribute)
                is_public = member_name == "__call__" or not member_name.startswith("_")
                is_override = any(member_name in vars(base) for base in exported.__mro__[1:] if base in public_classes)
                if inspect.isfunction(member) and is_public and not is_override:
                    callables[f"{name}.{member_name}"] = member
        for qualified_name, function in callables.items():
            # A subclass's entry refers to that of its base for the fields that it inherits.
            documented = getattr(function, "__mro__", [function])
            text = " ".join(filter(None, (item.__doc__ for item in documented if not _has_generated_docstring(item))))
            text += " ".join(_list_option_lines(function))
            for parameter in inspect.signature(function).parameters:
                is_described = re.search(rf"`{parameter}[`(]|\b{parameter}(, \w+)*: ", text)
                if not (is_described or parameter in ("self", "cls") or parameter.startswith("_")):
                    undescribed.append(f"{qualified_name}({parameter})")
    return undescribed


def _has_generated_docstring(function_or_class: Any) -> bool:
    return (function_or_class.__doc__ or "").startswith(f"{function_or_class.__name__}(")


def _shows_constructor(name: str, cls: type) -> bool:
    return (dataclasses.is_dataclass(cls) or "__init__" in vars(cls)) and name not in CLASSES_WITHOUT_CONSTRUCTOR


def render_api() -> Iterator[str]:
    """Yield the Markdown blocks of api.md."""
    yield (
        "# Hooks and API\n\nThese are the names that a plugin needs; [Plugins](plugins.md) explains how they fit. "
        "The commands' functions and the helpers [follow](#more-in-uqbench). Nothing else is public."
    )
    index_rows = [
        [title, ", ".join(f"[`{name}`](#{name.lower()})" for name in names.split())]
        for title, names in ESSENTIAL_NAMES.items()
    ]
    yield format_markdown_table([["For", "Names"], *index_rows], str)
    yield (
        "Mark each hook with `@uqbench.hookimpl`. A `Sampler` is `Callable[[Images], Prediction]`, "
        "and a `Calibrator` is `Callable[[Prediction], Prediction]`."
    )
    yield "## Hooks"
    yield _render_hook_table()
    remaining_objects = _collect_public_objects()
    for title, names in ESSENTIAL_NAMES.items():
        yield f"## {title}"
        for name in names.split():
            yield _render_api_entry(name, *remaining_objects.pop(name))
    for module_name in PUBLIC_MODULES:
        yield f"## More in {escape_markdown(module_name)}"
        for name, (exporting_module, function_or_class) in remaining_objects.items():
            if exporting_module == module_name:
                yield _render_api_entry(name, module_name, function_or_class)


def render_pages() -> dict[Path, str]:
    """Return the text of each reference page by its path."""
    renderers = {"catalogue": render_catalogue, "commands": render_commands, "api": render_api}
    return {
        Path(__file__).with_name(f"{name}.md"): f"{HEADER_COMMENT}\n" + "\n\n".join(render()) + "\n"
        for name, render in renderers.items()
    }


if __name__ == "__main__":
    for page_path, page_text in render_pages().items():
        page_path.write_text(page_text, encoding="utf-8")
