"""`uqbench list`: describe the installed plugins and their declarations as JSON values."""

import fnmatch
from typing import Any

from uqbench.config import options, registry
from uqbench.config.core_options import SetOptions, SplitOptions, TrainOptions
from uqbench.util.errors import unknown

SECTIONS = (*registry.SPEC_CLASSES, "settings", "plugins")
_DEFAULT_SECTIONS = ("datasets", "models", "methods")


def catalogue(kind: str | None = None, name: str = "*") -> dict[str, list[dict[str, Any]]]:
    """List the installed declarations with their options, grouped by kind.

    kind: "datasets", "models", "methods", "metrics", "transforms", "shifts", "listeners", "settings" or "plugins".
        By default the first three are listed.
    name: the name to select, which may contain shell-style wildcards.
    """
    if kind is not None and kind not in SECTIONS:
        raise unknown("kind", kind, SECTIONS)
    sections = (kind,) if kind else _DEFAULT_SECTIONS
    listing = {}
    for section in sections:
        descriptions = _list_section_entries(section)
        matches = [description for description in descriptions if fnmatch.fnmatchcase(description["name"], name)]
        if name != "*" and not matches:
            raise unknown(section.removesuffix("s"), name, (description["name"] for description in descriptions))
        listing[section] = matches
    return listing


def _list_section_entries(section: str) -> list[dict[str, Any]]:
    installed_registry = registry.get_registry()
    if section == "settings":
        return [
            {"name": "train", "summary": "Training of networks.", "options": options.describe_options(TrainOptions)},
            {
                "name": "split",
                "summary": "Assignment of cases to folds.",
                "options": options.describe_options(SplitOptions),
            },
            {
                "name": "sets",
                "summary": "Evaluation sets and subgroups.",
                "options": options.describe_options(SetOptions),
            },
        ]
    if section == "plugins":
        return [_build_plugin_entry(plugin, installed_registry) for plugin in installed_registry.plugins]
    return [
        {
            "name": name,
            "summary": entry.spec.summary,
            "plugin": entry.plugin.name,
            "citation": entry.spec.citation,
            "options": options.describe_options(entry.spec.options),
            "recipes": {recipe: dict(settings) for recipe, settings in entry.spec.recipes.items()},
        }
        for name, entry in sorted(installed_registry.entries[section].items())
    ]


def _build_plugin_entry(plugin: registry.Plugin, installed_registry: registry.Registry) -> dict[str, Any]:
    declared_names = [
        name
        for entries in installed_registry.entries.values()
        for name, entry in entries.items()
        if entry.plugin is plugin
    ]
    summary = f"{plugin.package} {plugin.version}: {', '.join(declared_names)}"
    return {
        "name": plugin.name,
        "summary": " ".join([summary, *(f"FAILED: {error}" for error in plugin.errors)]),
        "package": plugin.package,
        "version": plugin.version,
        "adds": declared_names,
        "errors": plugin.errors,
    }
