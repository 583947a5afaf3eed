"""Resolves component names and settings into a validated run configuration, before any work starts."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from uqbench.config import options, registry, specs
from uqbench.config.core_options import SetOptions, SplitOptions, TrainOptions
from uqbench.config.defaults import BASELINE_METHOD, DEFAULT_METHOD, DEFAULT_MODEL, ENSEMBLE_METHOD
from uqbench.config.plugin_options import NamedOptions, TrainedOptions
from uqbench.config.run_weights import read_run_settings
from uqbench.util.errors import UqbenchError, unknown

Settings = Mapping[str, object]
"""Values by their `--set` key, "SECTION.OPTION"."""
type _SectionValues = dict[str, dict[str, object]]
"""Unparsed values by section and option name."""
type _OptionsClasses = Mapping[str, type]
"""The options class of each section."""

_EXTERNAL_MODEL_SETTINGS = {
    "train.precision": "fp32",
    "model.dropout": 0,
    "data.fit": "stretch",
    "data.filter": "bilinear",
    "data.size_range": (128, 128),  # A trained model's input size must not depend on the files.
}
"""The most likely training conditions of a model that was trained outside uqbench."""
_DISABLED_VALUES = ("0", "0.0", "none", "false")
_DATASET_RECIPE_PREFIX = "on "


@dataclass(frozen=True)
class ConfiguredComponent[SpecT: specs.Spec]:
    """A declaration with its parsed options.

    name: as the user wrote it. For a model family it is "timm:resnet18", whereas `spec.name` is "timm:NAME".
    spec: the declaration.
    plugin: the plugin that declared it.
    options: an instance of `spec.options`, a class that the plugin defines.
    """

    name: str
    spec: SpecT
    plugin: registry.Plugin
    options: Any

    def make(self, *arguments: object) -> Any:
        """Call the declaration's factory with `options` and `arguments`."""
        return specs.resolve_factory(self.spec.factory)(self.options, *arguments)


@dataclass(frozen=True)
class RunConfig:
    """The components, options and seed of one run. `shifts` has every registered shift; `sets` selects among them."""

    data: ConfiguredComponent[Any]
    model: ConfiguredComponent[specs.ModelSpec]
    methods: tuple[ConfiguredComponent[specs.MethodSpec], ...]
    transforms: tuple[ConfiguredComponent[specs.TransformSpec], ...]
    listeners: tuple[ConfiguredComponent[specs.ListenerSpec], ...]
    train: TrainOptions
    split: SplitOptions
    seed: int
    sets: SetOptions
    shifts: tuple[ConfiguredComponent[specs.ShiftSpec], ...]

    @property
    def uq(self) -> str:
        """The methods' names, as in `--uq`."""
        return "+".join(method.name for method in self.methods)

    @property
    def dataset_title(self) -> str:
        """The dataset's display name: `data.name` if the user set it, or else its registered name."""
        if isinstance(self.data.options, NamedOptions) and self.data.options.name:
            return self.data.options.name
        return self.data.name

    @property
    def is_trained(self) -> bool:
        """Whether the model is already trained, and so is scored without training."""
        return _is_trained(self.model.spec, self.model.options)

    @property
    def has_frozen_backbone(self) -> bool:
        """Whether the model's options declare that only its head is trained."""
        return bool(getattr(self.model.options, "frozen", False))

    @property
    def has_run_weights(self) -> bool:
        """Whether the checkpoints are those of a uqbench run."""
        return isinstance(self.model.options, TrainedOptions) and self.model.options.run_weights != "none"

    @property
    def is_trained_externally(self) -> bool:
        """Whether the model is already trained, and not by uqbench."""
        return self.is_trained and getattr(self.model.options, "run_weights", None) != "trained"

    @property
    def has_hub_model(self) -> bool:
        """Whether the model names a repository on the Hugging Face hub, whose owner can replace its weights."""
        return any(prefix in self.model.name for prefix in ("hf-hub:", "hf_hub:"))

    @property
    def member_count(self) -> int:
        """The number of networks in each fold."""
        return int(self.get_public_settings().get(f"{ENSEMBLE_METHOD}.members", 1))

    @property
    def checkpoint_count(self) -> int:
        return len(self.model.options.checkpoint) if isinstance(self.model.options, TrainedOptions) else 0

    @property
    def components(self) -> tuple[ConfiguredComponent[Any], ...]:
        """Every component that affects the result: the dataset, the model, the methods and the transforms."""
        return (self.data, self.model, *self.methods, *self.transforms)

    @property
    def volume_form(self) -> str:
        """The form in which the model takes volumes: "3d", "slices" or "planes"."""
        is_3d_model = "volume" in self.model.spec.geometries
        can_inflate = not (self.is_trained_externally or self.train.quantise or self.has_frozen_backbone)
        if self.train.volumes == "auto":
            return "3d" if is_3d_model or (self.model.spec.inflates and can_inflate) else "slices"
        if self.train.volumes == "3d" and not (is_3d_model or can_inflate):
            raise UqbenchError("A frozen, trained or quantised 2D model cannot run in 3D. Set train.volumes=slices.")
        return self.train.volumes

    def check_support(self, geometry: str, target: str) -> None:
        """Raise UqbenchError if the model, a method or a transform does not declare `geometry` or `target`."""
        can_adapt_volumes = geometry == "volume" and not self.is_trained_externally
        batch_geometry = "image" if can_adapt_volumes and self.volume_form != "3d" else geometry
        for component in self.components[1:]:
            if component is self.model:
                is_inflatable = can_adapt_volumes and "image" in component.spec.geometries
                input_geometry = "image" if is_inflatable else batch_geometry
            elif component in self.get_transforms("batches"):
                input_geometry = batch_geometry
            else:
                input_geometry = geometry
            self._check_declared(component, input_geometry, component.spec.geometries)
            self._check_declared(component, target, component.spec.targets)

    def _check_declared(self, component: ConfiguredComponent[Any], required: str, supported: Sequence[str]) -> None:
        """Raise UqbenchError unless `required`, a geometry or a target, is among those that `component` supports."""
        if required in supported:
            return
        message = f"{component.name} supports {' or '.join(supported)}, and {self.dataset_title} has {required}."
        if component is self.model:
            for name, entry in registry.get_registry().entries["models"].items():
                if required in (*entry.spec.geometries, *entry.spec.targets):
                    raise UqbenchError(f"{message} Use --model {name}.")
        raise UqbenchError(message)

    def get_transforms(self, acts_on: str) -> list[ConfiguredComponent[specs.TransformSpec]]:
        """Return the transforms that act on "batches", "images" or "volumes"."""
        return [transform for transform in self.transforms if transform.spec.acts_on == acts_on]

    @property
    def options_by_section(self) -> dict[str, Any]:
        """The options that affect the result, by their section of `--set`."""
        return {
            "data": self.data.options,
            "model": self.model.options,
            **{method.name: method.options for method in self.methods},
            **{transform.name: transform.options for transform in self.transforms},
            "train": self.train,
            "split": self.split,
        }

    def _collect_settings(self, get_values: Callable[[str, Any], Mapping[str, Any]]) -> dict[str, Any]:
        """Return the values that `get_values(section, section_options)` gives for all sections, by `--set` key."""
        return {
            f"{section}.{name}": value
            for section, section_options in self.options_by_section.items()
            for name, value in get_values(section, section_options).items()
        }

    def get_public_settings(self) -> dict[str, Any]:
        """Return the publishable settings that affect the result. Files and private text are replaced by digests."""
        public_settings = self._collect_settings(lambda _, section_options: options.get_public_values(section_options))
        return public_settings | {
            key: options.mask_private_value(value) for key, value in self.get_private_settings().items()
        }

    def get_legacy_settings(self) -> dict[str, Any]:
        """Return the value of each setting that the public settings omit while it equals `option(before=...)`."""
        return self._collect_settings(lambda _, section_options: options.get_legacy_values(type(section_options)))

    def get_private_settings(self) -> dict[str, Any]:
        """Return the text settings that the public settings replace by digests."""
        return self._collect_settings(
            lambda section, section_options: options.get_private_values(section_options, is_dataset=section == "data")
        )

    def get_path_settings(self) -> dict[str, str | list[str]]:
        """Return the paths that the public settings replace by digests."""
        return self._collect_settings(lambda _, section_options: options.get_path_values(section_options))

    def get_option_types(self) -> dict[str, str]:
        """Return the name of the type of every key that `--set` accepts for this run."""
        sections = [*self.options_by_section.items(), ("sets", self.sets)]
        sections += [(listener.name, listener.options) for listener in self.listeners]
        sections += [(shift.name, shift.options) for shift in self.shifts]
        sections += [("uq", method.options) for method in self.methods]
        return {
            f"{section}.{description['name']}": description["type"]
            for section, section_options in sections
            for description in options.describe_options(type(section_options))
        }


def make_dataset_config(data: str, settings: Settings | None = None, transforms: Sequence[str] = ()) -> RunConfig:
    """Return a configuration with the default model and method, for commands that only read the dataset `data`."""
    return make_run_config(DEFAULT_MODEL, DEFAULT_METHOD, data, settings, transforms=transforms)


def make_run_config(
    model: str,
    uq: str,
    data: str,
    settings: Settings | None = None,
    *,
    recipe: str = "default",
    seed: int = 0,
    transforms: Sequence[str] = (),
    listeners: Sequence[str] = (),
) -> RunConfig:
    """Look up the named components, and parse their options. The parameters are those of `uqbench.run`.

    In rising precedence, settings come from the default recipes, from `recipe`, from the run that wrote the model's
    checkpoint, from what the model's options imply, and from `settings`.
    """
    settings = settings or {}
    methods = [name.strip() for name in uq.split("+")]
    entries = _look_up_entries(data, model, methods, transforms, listeners)
    _check_recipe_exists(recipe, entries.values(), f"{model} with {uq} on {data}")
    classes = _collect_options_classes(entries)
    model_spec = entries["model"].spec
    layers = _list_recipe_layers(entries.values(), recipe, data)
    if model_spec.name.endswith(":NAME"):
        layers.append({"model.name": model.partition(":")[2]})
    takes_checkpoint = issubclass(classes["model"], TrainedOptions)
    if not takes_checkpoint and ("model.checkpoint" in settings or "model.classes" in settings):
        raise UqbenchError(
            f"{model} takes no checkpoint. Name your model as timm:NAME, torchvision:NAME or FILE.py:factory. "
            "To score one of its runs on other data, use `uqbench evaluate RUN --external NAME=PATH`."
        )

    user_values = _group_by_section(settings, classes, methods)
    if takes_checkpoint:
        if run_settings := read_run_settings(model, classes["model"], user_values["model"], transforms):
            layers.append(_select_valid_settings(run_settings, classes))
        elif user_values["model"].get("classes") and recipe == "default":
            # A dataset's recipe tunes training, and may drop layers that the checkpoint contains.
            dataset_recipe = model_spec.recipes.get(_DATASET_RECIPE_PREFIX + data)
            layers = [layer for layer in layers if layer is not dataset_recipe]
    values = _merge_layers([*layers, settings], classes, methods)
    model_options: Any = options.parse_options(classes["model"], "model", values["model"])
    if takes_checkpoint and len(model_options.checkpoint) > 1 and ENSEMBLE_METHOD not in methods:
        uq = "+".join([ENSEMBLE_METHOD, *(name for name in methods if name != BASELINE_METHOD)])
        return make_run_config(
            model, uq, data, settings, recipe=recipe, seed=seed, transforms=transforms, listeners=listeners
        )
    if implied_settings := _derive_implied_settings(model_spec, model_options, classes, user_values):
        values = _merge_layers([*layers, implied_settings, settings], classes, methods)
    _set_dependent_defaults(values, classes, user_values)
    for name in transforms:
        if entries[name].spec.acts_on == "volumes" and not entries["data"].spec.volumes:
            raise UqbenchError(f"{name} acts on PET and CT volumes, which {data} does not read.")

    parsed_options: dict[str, Any] = {
        section: options.parse_options(cls, section, values[section]) for section, cls in classes.items()
    }

    def configure(section: str, name: str | None = None) -> ConfiguredComponent[Any]:
        return ConfiguredComponent(
            name or section, entries[section].spec, entries[section].plugin, parsed_options[section]
        )

    shifts = []
    for name, entry in registry.get_registry().entries["shifts"].items():
        is_shadowed = name in entries or name in ("train", "split")  # Then `--set` cannot reach the shift's options.
        shift_options = entry.spec.options() if is_shadowed else parsed_options[name]
        shifts.append(ConfiguredComponent(name, entry.spec, entry.plugin, shift_options))
    return RunConfig(
        data=configure("data", data),
        model=configure("model", model),
        methods=tuple(map(configure, methods)),
        transforms=tuple(map(configure, transforms)),
        listeners=tuple(map(configure, listeners)),
        train=parsed_options["train"],
        split=parsed_options["split"],
        seed=seed,
        sets=parsed_options["sets"] if classes["sets"] is SetOptions else SetOptions(),
        shifts=tuple(shifts),
    )


def _look_up_entries(
    data: str, model: str, methods: Sequence[str], transforms: Sequence[str], listeners: Sequence[str]
) -> dict[str, registry.Entry]:
    """Return the registry entry of each named component, by its section of `--set`."""
    requests = [("data", "datasets", data), ("model", "models", model)]
    for plugin_type, names in (("methods", methods), ("transforms", transforms), ("listeners", listeners)):
        requests += [(name, plugin_type, name) for name in names]
    entries: dict[str, registry.Entry] = {}
    for section, plugin_type, name in requests:
        entry = registry.get_registry().get_entry(plugin_type, name)
        if section in entries:
            raise UqbenchError(f"{name!r} is given twice.")
        entries[section] = entry
    return entries


def _check_recipe_exists(recipe: str, entries: Iterable[registry.Entry], run_description: str) -> None:
    declared_names = {name for entry in entries for name in entry.spec.recipes}
    valid_names = {"default", *(name for name in declared_names if not name.startswith(_DATASET_RECIPE_PREFIX))}
    if recipe not in valid_names:
        raise unknown(f"recipe for {run_description}:", recipe, valid_names)


def _list_recipe_layers(entries: Iterable[registry.Entry], recipe: str, data: str) -> list[Settings]:
    """Return each entry's default recipe, and then its `recipe`, or by default its recipe for the dataset `data`."""
    recipe_tables = [entry.spec.recipes for entry in entries]
    specific_recipe = _DATASET_RECIPE_PREFIX + data if recipe == "default" else recipe
    return [recipes.get(name, {}) for name in ("default", specific_recipe) for recipes in recipe_tables]


def _collect_options_classes(entries: Mapping[str, registry.Entry]) -> dict[str, type]:
    """Return the options class of every section of `--set`. Of equal names, a run's component shadows a shift."""
    run_classes = {section: entry.spec.options for section, entry in entries.items()}
    run_classes |= {"train": TrainOptions, "split": SplitOptions}
    shift_entries = registry.get_registry().entries["shifts"]
    shift_classes = {name: entry.spec.options for name, entry in shift_entries.items() if name not in run_classes}
    return {"sets": SetOptions} | shift_classes | run_classes


def _is_trained(spec: specs.ModelSpec, model_options: object) -> bool:
    return spec.trained or (isinstance(model_options, TrainedOptions) and bool(model_options.classes))


def _derive_implied_settings(
    spec: specs.ModelSpec, model_options: object, classes: _OptionsClasses, user_values: _SectionValues
) -> Settings:
    """Return the settings that `model_options` imply, among those that are options of `classes`."""
    implied_settings: dict[str, object] = {}
    if _is_trained(spec, model_options):  # The dataset keeps its split, whatever validation fraction its recipe sets.
        implied_settings["split.validation"] = SplitOptions.validation
        implied_settings["train.randomise"] = "none"
    if isinstance(model_options, TrainedOptions) and model_options.classes:
        implied_settings[f"{ENSEMBLE_METHOD}.members"] = max(1, len(model_options.checkpoint))
        if model_options.run_weights != "none":  # Its input settings are those of its run.
            return _select_valid_settings(implied_settings, classes)
        implied_settings |= _EXTERNAL_MODEL_SETTINGS
    if spec.configure:
        implied_settings |= specs.resolve_factory(spec.configure)(model_options)
    user_sizes = {str(user_values[section]["size"]) for section in ("train", "data") if "size" in user_values[section]}
    if "fit" in user_values["data"] or user_sizes - {str(implied_settings.get("train.size"))}:
        implied_settings.pop("data.shorter", None)  # The model's resizing is valid only for its own size and fit.
    return _select_valid_settings(implied_settings, classes)


def _set_dependent_defaults(values: _SectionValues, classes: _OptionsClasses, user_values: _SectionValues) -> None:
    """Add to `values` the defaults that depend on other settings."""
    if "steps" in user_values["train"]:
        values["train"].setdefault("bounded", False)
    if values["train"].get("size") and "size" in options.list_option_names(classes["data"]):
        values["data"].setdefault("size", values["train"]["size"])  # Or images would be downscaled and then upscaled.


def _select_valid_settings(settings: Settings, classes: _OptionsClasses) -> Settings:
    """Return the `settings` that are options of `classes`."""
    valid_keys = {f"{section}.{name}" for section, cls in classes.items() for name in options.list_option_names(cls)}
    return {key: value for key, value in settings.items() if key in valid_keys}


def _group_by_section(settings: Settings, classes: _OptionsClasses, methods: Sequence[str]) -> _SectionValues:
    """Return `settings` by section, and raise UqbenchError for an unknown key.

    The key `uq.NAME` sets the option NAME of each of `methods` that has it.
    """
    sections_by_key = {
        f"{section}.{name}": [section] for section, cls in classes.items() for name in options.list_option_names(cls)
    }
    for method in methods:
        for name in options.list_option_names(classes[method]):
            sections_by_key.setdefault(f"uq.{name}", []).append(method)
    values: _SectionValues = {section: {} for section in classes}
    for key, value in settings.items():
        prefix, _, name = key.rpartition(".")
        name = name.replace("-", "_")
        sections = sections_by_key.get(f"{prefix}.{name}")
        if not sections:
            similar_keys = [valid_key for valid_key in sections_by_key if valid_key.endswith(f".{name}")]
            if similar_keys:
                raise UqbenchError(f"Unknown option {key!r}. Did you mean {similar_keys[0]!r}?")
            raise unknown("option", key, sections_by_key)
        for section in sections:
            values[section][name] = value
    return values


def _merge_layers(layers: Iterable[Settings], classes: _OptionsClasses, methods: Sequence[str]) -> _SectionValues:
    """Merge `layers` by section. A later layer overrides earlier ones, and an enabled option applies its overrides."""
    merged_values: _SectionValues = {section: {} for section in classes}
    for layer in layers:
        for section, values in _group_by_section(layer, classes, methods).items():
            for name, value in values.items():
                if str(value).strip().lower() not in _DISABLED_VALUES:
                    merged_values[section] |= options.get_overrides(classes[section], name)
            merged_values[section] |= values
    return merged_values


def get_changed_settings(plan: RunConfig) -> dict[str, Any]:
    """Return the settings of `plan` that differ from the defaults of its components.

    The result omits the `split` section, which the leaderboard's name shows, and settings implied by a returned one.
    """
    transform_names = [transform.name for transform in plan.transforms]
    actual_settings = plan.get_legacy_settings() | plan.get_public_settings()

    def find_differences(base_settings: Settings) -> dict[str, Any]:
        base_plan = make_run_config(plan.model.name, plan.uq, plan.data.name, base_settings, transforms=transform_names)
        defaults = plan.get_legacy_settings() | base_plan.get_public_settings()
        return {
            key: value
            for key, value in actual_settings.items()
            if value != defaults.get(key) and not key.startswith("split.")
        }

    differences = find_differences({})
    model_settings = {
        key: value for key, value in differences.items() if key in ("model.checkpoint", "model.classes", "model.frozen")
    }
    unmasked_model_settings = {key: plan.get_path_settings().get(key, value) for key, value in model_settings.items()}
    if model_settings:
        differences = model_settings | find_differences(unmasked_model_settings)
    if plan.train.epochs:  # The step count then has no effect.
        return {key: value for key, value in differences.items() if key not in ("train.steps", "train.bounded")}
    if "train.steps" in differences:
        step_settings = {"train.steps": plan.train.steps}
        return model_settings | step_settings | find_differences(unmasked_model_settings | step_settings)
    return differences
