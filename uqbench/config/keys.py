"""The cache key of each stage, and the identity of a leaderboard's row.

A key is a digest of a stage's inputs, options, code and libraries. Code is hashed by whole modules, excluding comments
and docstrings, so a refactoring changes the keys. An identity contains the declared versions of the core and of the
bundled plugins instead, so a refactoring does not split a row.
"""

import functools
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from uqbench.config import libraries, options, registry, sources, user_code
from uqbench.config.dependency_log import LoggedRead
from uqbench.config.run_config import ConfiguredComponent, RunConfig
from uqbench.util import cache, files

RESULT_VERSION = 1
"""Increment it when a change to the core changes predictions. Each bundled plugin has a constant of the same name."""
FAMILY_PREFIX_LENGTH = 8
"""The length of the key prefix shared by networks that differ only in settings, code, libraries or device."""
_PRESENTATION_MODULES = (
    "__main__",
    "api",
    "cli",
    "exporting",
    "leaderboards",
    "plots",
    "reporting",
    "sweeps",
    "templates",
    "testing",
)
"""The subpackages and modules of the core that compute nothing that is cached."""


@functools.cache
def _hash_bundled_code(package: str) -> str:
    """Hash `package`, the core or a bundled plugin.

    The hash is cached on disk, because parsing the code takes longer than looking up a finished run.
    """
    excluded = tuple(f"uqbench.{name}." for name in _PRESENTATION_MODULES)
    snapshot = {
        name: source_file
        for name, source_file in sources.read_bundled_package(package.partition(".")[0]).items()
        if f"{name}.".startswith(f"{package}.") and not f"{name}.".startswith(excluded)
    }
    return cache.get_or_compute_json(
        ["code", sorted(snapshot), sources.hash_snapshot(snapshot)],
        lambda: files.digest({name: source_file.summary.digest for name, source_file in snapshot.items()}),
    )


def _collect_code_key_parts(declarations: Iterable[ConfiguredComponent | registry.Entry]) -> dict[str, str]:
    """Return the digest or version of all code that runs with `declarations`, keyed by a description for messages."""
    digests = {"uqbench": [_hash_bundled_code("uqbench")]}
    versions = {"Python": "{}.{}".format(*sys.version_info), **libraries.get_core_versions()}
    for declaration in declarations:
        plugin = declaration.plugin
        if not plugin.is_bundled:
            code_digest = user_code.digest_declaration(plugin, declaration.spec)
            digests.setdefault(plugin.name, []).append(code_digest.key)
            versions |= code_digest.versions
        elif plugin.module and plugin.module.__name__.startswith("uqbench_plugins."):
            digests.setdefault(plugin.name, []).append(_hash_bundled_code(plugin.module.__name__))
    key_parts = {f"the code in {name}": files.digest(sorted(set(values))) for name, values in digests.items()}
    return key_parts | {f"the version of {name}": version for name, version in versions.items()}


def _list_settings(components: Iterable[ConfiguredComponent]) -> list[tuple[str, dict[str, Any]]]:
    return [(component.name, options.get_public_values(component.options)) for component in components]


def _list_dataset_and_transforms(plan: RunConfig) -> list[ConfiguredComponent]:
    return [plan.data, *plan.get_transforms("volumes"), *plan.get_transforms("images")]


def list_prediction_components(plan: RunConfig) -> list[ConfiguredComponent]:
    """Return the components that turn prepared images into predictions."""
    return [plan.model, *plan.methods, *plan.get_transforms("batches")]


def make_data_key(plan: RunConfig, root: Path | None, *context: object, format_1: bool = False) -> str:
    """Return the key of a prepared dataset, whose cache entry is rebuilt in place if its files or code change.

    `root` is the data root, and `context` holds additional values to hash. With `format_1`, the settings are hashed
    as runs of format 1 stored them.
    """
    settings = _list_settings(_list_dataset_and_transforms(plan))
    _, data_settings = settings[0]  # The dataset precedes its transforms.
    if format_1 and "label_column" in data_settings:  # Format 1 stored an automatic column as null.
        data_settings.update({name: data_settings.get(name) for name in ("patient_column", "split_column")})
    if format_1 and "patient_pattern" in data_settings:  # Its files were always images, by default of 128 px.
        data_settings.update(size=data_settings["size"] or 128)
        data_settings.pop("kind", None)
    return files.digest(settings, None if root is None else str(root), *context)


def hash_data_code(plan: RunConfig) -> str:
    """Return a digest of the code that reads and prepares the dataset of `plan`."""
    return files.digest(_collect_code_key_parts(_list_dataset_and_transforms(plan)))


def make_stage_key(stage: str, *inputs: object) -> str:
    """Return the key of a `stage` that runs only the core's code, such as "copies", "overlap" or "split"."""
    return files.digest(stage, _collect_code_key_parts([]), inputs)


def collect_network_key_parts(plan: RunConfig, training_methods: Iterable[str]) -> dict[str, Any]:
    """Return the values that `plan` contributes to a network's key, keyed by a description for messages.

    `training_methods` names the methods that affect training.
    """
    transforms = plan.get_transforms("batches")
    components = [*transforms, *(method for method in plan.methods if method.name in training_methods)]
    sections = {"train": plan.train, "model": plan.model.options}
    sections |= {component.name: component.options for component in components}
    settings = {
        f"{section}.{name}": value
        for section, section_options in sections.items()
        for name, value in options.get_public_values(section_options, training_only=True).items()
    }
    structure = {"the transforms": [transform.name for transform in transforms], "trained": plan.is_trained}
    return settings | structure | _collect_code_key_parts([plan.model, *components])


def make_network_key(family: object, key_parts: Mapping[str, Any]) -> str:
    """Return a network's key. Its first `FAMILY_PREFIX_LENGTH` digits depend only on `family`."""
    return files.digest(family)[:FAMILY_PREFIX_LENGTH] + files.digest(family, key_parts)[FAMILY_PREFIX_LENGTH:]


def make_encoder_key(plan: RunConfig) -> str:
    """Return a digest of the code and options of a frozen backbone. The head's dropout changes no feature."""
    settings = {
        name: value for name, value in options.get_public_values(plan.model.options).items() if name != "dropout"
    }
    return files.digest(plan.model.name, settings, _collect_code_key_parts([plan.model]))


def make_prediction_key(plan: RunConfig, *inputs: object) -> str:
    """Return the key of a run's fitted folds. Each fold adds its index, and each evaluation set its content."""
    names = [plan.is_trained, make_image_transform_key(plan), *(component.name for component in plan.components)]
    return files.digest(
        _collect_code_key_parts(list_prediction_components(plan)), names, plan.get_public_settings(), plan.seed, inputs
    )


def make_shift_key(shift: ConfiguredComponent, strength: float) -> str:
    """Return a digest of the settings and code of `shift`, and of its `strength`."""
    return files.digest(_list_settings([shift]), strength, _collect_code_key_parts([shift]))


def make_image_transform_key(plan: RunConfig) -> str:
    """Return a digest of the settings and code of the image transforms, which also apply to external sets."""
    transforms = plan.get_transforms("images")
    return files.digest(_list_settings(transforms), _collect_code_key_parts(transforms))


def make_record_key(prediction_key: str, *inputs: object) -> str:
    """Return the key of a run's directory."""
    metrics = registry.get_registry().entries["metrics"]
    return files.digest(prediction_key, list(metrics), _collect_code_key_parts(metrics.values()), inputs)


def make_row_identity(plan: RunConfig, input_digest: str) -> str:
    """Return a digest of the code versions of `plan`. Runs in one leaderboard row have equal digests and settings.

    `input_digest` identifies the network's input. In a record it hashes the prepared pixels, not the dataset's code.
    """
    identities = {component.name: _get_code_identity(component) for component in list_prediction_components(plan)}
    return files.digest(RESULT_VERSION, identities, input_digest)[:8]


def _get_code_identity(component: ConfiguredComponent) -> int | str | None:
    """Return the `RESULT_VERSION` of a bundled plugin, or the identity digest of any other plugin's code."""
    if component.plugin.is_bundled:
        return getattr(component.plugin.module, "RESULT_VERSION", None)
    return user_code.digest_declaration(component.plugin, component.spec).identity


def make_user_transform_identity(plan: RunConfig) -> str:
    """Return a digest of the identities of the image transforms that are not bundled."""
    transforms = [transform for transform in plan.get_transforms("images") if not transform.plugin.is_bundled]
    return files.digest([_get_code_identity(transform) for transform in transforms])


def list_user_code_inputs(components: Sequence[ConfiguredComponent]) -> list[LoggedRead]:
    """Return the dependencies that the user code of `components`, or of any metric, has read while running."""
    declarations: list[ConfiguredComponent | registry.Entry] = [
        *components,
        *registry.get_registry().entries["metrics"].values(),
    ]
    logs = [
        user_code.digest_declaration(declaration.plugin, declaration.spec).log
        for declaration in declarations
        if not declaration.plugin.is_bundled
    ]
    return sorted({read for log in logs for read in log.read()})
