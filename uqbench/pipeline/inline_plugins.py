"""Lets commands take Python objects in place of names, by registering them as plugins for the duration of the call."""

import contextlib
import copy
import dataclasses
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from uqbench.config import registry, specs, user_code, user_models
from uqbench.config.defaults import TABLE_READER
from uqbench.config.fingerprint import fingerprint_object
from uqbench.config.options import NoOptions
from uqbench.data import in_memory
from uqbench.data.contract import Dataset
from uqbench.util.errors import UqbenchError

OBJECT_PACKAGE = "an object"
"""The `Plugin.package` of a plugin that was passed as an object. Records store it."""
_EXPECTED_TYPES = {
    "models": "a torch module",
    "methods": "a uqbench.nn.Method",
    "datasets": "a DataFrame, arrays or a Dataset",
}


def is_object(argument: object) -> bool:
    """Return whether `argument` is neither a name nor a sweep's list of names."""
    if isinstance(argument, list | tuple):
        return not all(isinstance(element, str) for element in argument)
    return not isinstance(argument, str)


@contextlib.contextmanager
def register_objects(arguments: Mapping[str, Any], *, join_methods: bool = False) -> Iterator[dict[str, Any]]:
    """Register the objects among a command's `arguments`, and yield the arguments with names in their place.

    join_methods: also register the methods in `uq`, and join their names with `+`.
    """
    arguments = dict(arguments)
    plugin_registry = registry.get_registry()
    plugins = []

    def register(plugin_type: str, obj: Any) -> str:
        if isinstance(obj, str):
            return obj
        spec = obj if isinstance(obj, specs.Spec) else _make_spec(plugin_type, obj)
        fingerprint = fingerprint_object((spec.factory, spec.options, getattr(spec, "configure", None)))
        plugin = registry.Plugin(spec.name, OBJECT_PACKAGE, "unpackaged", fingerprint)
        plugins.append(plugin)
        plugin_registry.register_spec(plugin_type, spec, plugin)
        if plugin.errors:
            raise UqbenchError(f"Cannot register the object {spec.name!r}: {plugin.errors[0]}.")
        return str(spec.name)

    try:
        if is_object(arguments.get("data", "")):
            arguments |= _convert_data_arguments(arguments)
        is_trained = arguments.pop("trained", False)
        if is_trained and not (arguments.get("classes") or "model.classes" in (arguments.get("settings") or {})):
            raise UqbenchError(
                "A trained model needs `classes` in the order of its outputs, as in classes=['no', 'yes']."
            )
        for argument_name, plugin_type in (("model", "models"), ("data", "datasets")):
            if is_object(arguments.get(argument_name, "")):
                arguments[argument_name] = register(plugin_type, arguments[argument_name])
        if join_methods:
            methods = arguments["uq"] if isinstance(arguments["uq"], list | tuple) else [arguments["uq"]]
            arguments["uq"] = "+".join(register("methods", method) for method in methods)
        with user_code.command_scope():
            yield arguments
    finally:
        for plugin in plugins:
            plugin_registry.remove_plugin(plugin)


def _convert_data_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments to override if `data` is a DataFrame, arrays or a dataset in memory."""
    data = arguments["data"]
    settings = dict(arguments.get("settings") or {})
    if hasattr(data, "itertuples"):
        base_directory = Path(arguments.get("data_root") or ".").expanduser().resolve()
        settings = {"data.paths_from": str(base_directory)} | settings
        return {"data": TABLE_READER, "data_root": in_memory.write_frame_to_cache(data), "settings": settings}
    if isinstance(data, specs.Spec) or not (isinstance(data, Dataset) or hasattr(data, "__getitem__")):
        return {}
    if isinstance(data, Dataset):
        dataset = data
        has_class_order = True
    else:
        dataset, has_class_order = in_memory.build_dataset(in_memory.extract_fields(data))
    overrides: dict[str, Any] = {"data": dataset}
    if any(arguments.get(name) for name in ("trained", "checkpoint", "classes")):
        default_classes = list(dataset.classes) if has_class_order else []
        overrides["classes"] = arguments.get("classes") or settings.get("model.classes") or default_classes
        low, high = dataset.window
        if dataset is not data and np.asarray(dataset.images).dtype.kind == "f" and high not in (1, 255):
            # The images are already normalised. These settings invert the window, so the model gets them unchanged.
            overrides["settings"] = {"model.mean": -low / (high - low), "model.std": 1 / (high - low)} | settings
    return overrides


def _make_spec(plugin_type: str, obj: Any) -> specs.Spec:
    """Return a declaration of `obj`. `plugin_type` is "datasets", "methods" or "models"."""
    cls = obj if isinstance(obj, type) else type(obj)
    name = "own-" + re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "-", cls.__name__).lower()
    if plugin_type == "datasets" and isinstance(obj, Dataset):
        dataset = obj if hasattr(obj.images, "__len__") else dataclasses.replace(obj, images=list(obj.images))
        recipes = {"default": {"train.randomise": "auto"}}
        return specs.DatasetSpec(name, "", lambda options, source: dataset, recipes=recipes)
    from torch import nn

    from uqbench.nn import Method

    if plugin_type == "methods" and issubclass(cls, Method):
        options = getattr(obj, "options", None)
        if not dataclasses.is_dataclass(options):
            return specs.MethodSpec(name, "", cls if obj is cls else lambda _: obj, NoOptions)
        option_values = dataclasses.asdict(options)  # type: ignore[arg-type]
        settings = {f"{name}.{key}": value for key, value in option_values.items()}
        return specs.MethodSpec(name, "", cls, type(options), recipes={"default": settings})
    if plugin_type == "models" and isinstance(obj, nn.Module):
        module = copy.deepcopy(obj.module if isinstance(obj, nn.DataParallel) else obj).cpu().eval()
        return user_models.make_model_spec(name, fingerprint_object(module).digest[:8], lambda: copy.deepcopy(module))
    raise UqbenchError(f"Expected a name, a declaration or {_EXPECTED_TYPES[plugin_type]}; got a {cls.__name__}.")
