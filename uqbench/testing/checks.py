"""The conformance check of each type of declaration."""

import contextlib
import functools
import math
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from uqbench.config import options, registry, specs
from uqbench.config.defaults import CHECK_METHOD, CHECK_MODEL, DEFAULT_DATA
from uqbench.config.run_config import Settings, make_dataset_config, make_run_config
from uqbench.data import prepare, roots
from uqbench.data.contract import apply_window
from uqbench.scoring.rows import Rows
from uqbench.testing.samples import DEFAULT_GEOMETRY, DEFAULT_TARGET, LABELLERS, SampleConfig
from uqbench.util import cache, progress
from uqbench.util.errors import UqbenchError, unknown

_DEFAULT_SAMPLE_CONFIGS = (SampleConfig(channel_count=1, class_count=2), SampleConfig(channel_count=3, class_count=5))
_SETTINGS_BY_GEOMETRY: dict[str, Settings] = {"volume": {"train.volumes": "3d"}}
"""The settings with which `CHECK_MODEL` processes a geometry natively."""
_MAX_INSPECTED_IMAGES = 200
_MIN_INTENSITY_RANGE = 0.02
"""Images that span a smaller fraction of their dataset's window are blank."""


@contextlib.contextmanager
def _check_context(subject: str) -> Iterator[Path]:
    """Yield a temporary directory, and convert UqbenchError to an AssertionError that names `subject`."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        try:
            yield Path(directory)
        except UqbenchError as error:
            raise AssertionError(f"{subject}: {error}") from error


def check_pair(
    model: str,
    uq: str,
    *,
    channels: int = 1,
    classes: int = 2,
    volume: bool = False,
    findings: bool = False,
    settings: Settings | None = None,
    transforms: Sequence[str] = (),
    device: str = "auto",
    networks: Path | None = None,
) -> None:
    """Train a model and a method briefly on generated images, and check their predictions.

    It checks shapes, normalised probabilities, samples that differ, the same output for the same seed, independence
    from the batch, an unchanged shared network, and the predictions of the saved run. If a declaration has a recipe
    named "check", that recipe applies; use it to make the check faster.

    model: the model's name.
    uq: the method's name, or several names joined with "+".
    channels: the number of channels of the generated images.
    classes: the number of classes, or of findings.
    volume: generate volumes instead of 2D images.
    findings: generate several findings per case instead of one label.
    settings: values for `--set` keys, which override the "check" recipes.
    transforms: the names of the transforms to apply.
    device: "auto", "cpu", "cuda" or "mps".
    networks: a directory that caches the trained networks between calls. By default nothing is kept.
    """
    sample_config = SampleConfig(
        channel_count=channels,
        class_count=classes,
        geometry="volume" if volume else DEFAULT_GEOMETRY,
        target="several labels" if findings else DEFAULT_TARGET,
    )
    _train_and_check_pair(model, uq, sample_config, settings, transforms, device, networks)


def _train_and_check_pair(
    model: str,
    uq: str,
    sample_config: SampleConfig,
    settings: Settings | None,
    transforms: Sequence[str],
    device: str,
    cache_directory: Path | None = None,
) -> None:
    """Run the checks of `check_pair` on the data that `sample_config` describes."""
    from uqbench.testing.conformance import check_conformance

    subject = (
        f"{model} with {uq} (geometry={sample_config.geometry!r}, target={sample_config.target!r}, "
        f"channels={sample_config.channel_count}, classes={sample_config.class_count})"
    )
    with _check_context(subject) as directory:
        merged_settings = {**_get_check_settings(model, uq, transforms), **(settings or {})}
        plan = make_run_config(model, uq, DEFAULT_DATA, merged_settings, transforms=transforms)
        check_conformance(plan, sample_config, directory, cache_directory or directory, device)


def _get_check_settings(model: str, uq: str, transforms: Sequence[str]) -> Settings:
    """Return settings for brief training without downloads, overridden by each declaration's "check" recipe."""
    installed_registry = registry.get_registry()
    model_entry = installed_registry.get_entry("models", model)
    method_entries = [installed_registry.get_entry("methods", name) for name in uq.split("+")]
    transform_entries = [installed_registry.get_entry("transforms", name) for name in transforms]
    settings: dict[str, object] = {"train.epochs": 2, "train.batch_size": 24}
    if "pretrained" in options.list_option_names(model_entry.spec.options):
        settings["model.pretrained"] = False
    for entry in (model_entry, *method_entries, *transform_entries):
        settings |= entry.spec.recipes.get("check", {})
    if ":" in model:
        settings.pop("model.name", None)
    return settings


def _list_extra_sample_configs(plugin_type: str, name: str) -> list[SampleConfig]:
    """Return sample configs that cover the geometry and targets that a declaration supports beyond the defaults.

    Volumes are combined with those targets, so they need no separate check.
    """
    spec = registry.get_registry().get_entry(plugin_type, name).spec
    geometry = "volume" if "volume" in spec.geometries or getattr(spec, "inflates", False) else DEFAULT_GEOMETRY
    extra_targets = [target for target in LABELLERS if target != DEFAULT_TARGET and target in spec.targets]
    configs = [
        SampleConfig(class_count=3, geometry=geometry, target=target) for target in extra_targets or [DEFAULT_TARGET]
    ]
    return [config for config in configs if not config.is_default_type]


def check_model(name: str, *, settings: Settings | None = None, device: str = "auto") -> None:
    """Run `check_pair` on a model, with plain softmax as the method.

    It uses two classes in greyscale, five in colour, and the other geometries and targets that the model declares.

    name: the model's name.
    settings: values for `--set` keys.
    device: "auto", "cpu", "cuda" or "mps".
    """
    for sample_config in _DEFAULT_SAMPLE_CONFIGS:
        _train_and_check_pair(name, CHECK_METHOD, sample_config, settings, (), device)
    for sample_config in _list_extra_sample_configs("models", name):
        _train_and_check_pair(name, CHECK_METHOD, sample_config, settings, (), device)


def check_method(name: str, *, settings: Settings | None = None, device: str = "auto") -> None:
    """Run `check_pair` on a method, with a small CNN as the model.

    It uses two classes in greyscale, five in colour, and the other geometries and targets that the method declares.

    name: the method's name.
    settings: values for `--set` keys.
    device: "auto", "cpu", "cuda" or "mps".
    """
    for sample_config in _DEFAULT_SAMPLE_CONFIGS:
        _train_and_check_pair(CHECK_MODEL, name, sample_config, settings, (), device)
    for sample_config in _list_extra_sample_configs("methods", name):
        merged_settings = {**_SETTINGS_BY_GEOMETRY.get(sample_config.geometry, {}), **(settings or {})}
        _train_and_check_pair(CHECK_MODEL, name, sample_config, merged_settings, (), device)


def check_transform(name: str, *, device: str = "auto") -> None:
    """Run `check_pair` with a transform of batches or images, a small CNN and plain softmax.

    name: the transform's name.
    device: "auto", "cpu", "cuda" or "mps".
    """
    _train_and_check_pair(CHECK_MODEL, CHECK_METHOD, SampleConfig(channel_count=3, class_count=3), None, [name], device)
    for sample_config in _list_extra_sample_configs("transforms", name):
        settings = _SETTINGS_BY_GEOMETRY.get(sample_config.geometry)
        _train_and_check_pair(CHECK_MODEL, CHECK_METHOD, sample_config, settings, [name], device)


def check_dataset(name: str, *, data_root: str | Path | None = None, settings: Settings | None = None) -> None:
    """Check that a dataset is well formed, is the same when loaded twice, and has no group in both train and test.

    name: the dataset's name.
    data_root: the path of its files. By default it is the path that `uqbench data prepare` stored.
    settings: values for `--set` keys.
    """
    with _check_context(name) as directory:
        plan = make_dataset_config(name, settings)
        root = data_root or roots.get_saved_root(name)
        with cache.use_cache_directory(directory / "first"):
            data = prepare.load_dataset(plan, root, False)[0]
        with cache.use_cache_directory(directory / "second"):
            reloaded_data = prepare.load_dataset(plan, root, False)[0]
        if (data.fingerprint, data.input_digest) != (reloaded_data.fingerprint, reloaded_data.input_digest):
            raise UqbenchError(
                "Loading the dataset twice gave different cases or images. Seed any generator, and derive ids from "
                "the files, not from their order."
            )

        stride = math.ceil(len(data.images) / _MAX_INSPECTED_IMAGES)
        if np.ptp(apply_window(data.images[::stride], data.traits.window)) < _MIN_INTENSITY_RANGE:
            low, high = data.traits.window
            raise UqbenchError(
                f"The images are almost uniform in the window {low:g} to {high:g}. Set Dataset.window to the range of "
                "their values."
            )

        groups = np.array(data.groups)
        split_names = np.array(data.columns["split"])
        shared_groups = set(groups[split_names == "train"]) & set(groups[split_names == "test"])
        if shared_groups:
            raise UqbenchError(
                f"The group {min(shared_groups)} is in both train and test. Give all its cases the same Case.split."
            )


def check_metric(name: str) -> None:
    """Check that a metric gives the same value for a column of weights as for the resampled rows, in any order.

    name: the metric's name.
    """
    with _check_context(name):
        metric = specs.resolve_factory(registry.get_registry().get_entry("metrics", name).spec.factory)
        rng = np.random.default_rng(0)
        probabilities = rng.dirichlet(np.ones(3), 90)
        labels = rng.integers(3, size=90)
        uncertainty = rng.random(90)
        groups = np.arange(90) // 3
        rows = Rows(probabilities, labels, uncertainty, groups, 1, True, None, probabilities > 0.3, probabilities[::-1])
        weights = rng.integers(3, size=(30, 2)).astype(float)
        repeat_counts = weights[rows.groups, 1].astype(int)
        resampled_rows = rows.take(rng.permutation(np.repeat(np.arange(90), repeat_counts)))

        actual = metric(rows, weights)
        expected = metric(resampled_rows, resampled_rows.unit_weights())
        if actual is not None and (np.shape(actual) != (2,) or not np.isclose(actual[1], expected[0], equal_nan=True)):
            raise UqbenchError(
                "The metric must return one value for each column of weights, equal to its value on the resampled "
                "rows. Compute it with rows.mean or rows.tally."
            )


def check_shift(name: str) -> None:
    """Check that a shift changes images at each strength, keeps their shape and range, and ignores the batch.

    name: the shift's name.
    """
    from uqbench.testing.conformance import check_corruption

    with _check_context(name):
        check_corruption(next(shift for shift in make_dataset_config(DEFAULT_DATA).shifts if shift.name == name))


def check_plugin(
    name: str | None = None, *, data_root: str | Path | None = None, device: str = "auto"
) -> list[dict[str, str]]:
    """Run the conformance checks of a plugin's declarations, and return one result for each.

    A failed check raises nothing. Each result has a `kind`, a `name`, a `status` ("passed", "failed" or "skipped")
    and a `message`.

    name: the name of a plugin or of one declaration. By default all installed plugins are checked.
    data_root: the path of the files of the datasets that read files.
    device: "auto", "cpu", "cuda" or "mps".
    """
    installed_registry = registry.get_registry()
    declarations = [
        (plugin_type, entry)
        for plugin_type, entries in installed_registry.entries.items()
        for entry in entries.values()
    ]
    valid_names = {plugin.name for plugin in installed_registry.plugins}
    valid_names |= {entry.spec.name for _, entry in declarations}
    if name is not None and name not in valid_names:
        raise unknown("plugin", name, valid_names)

    results = [
        {"kind": "plugin", "name": plugin.name, "status": "failed", "message": "; ".join(plugin.errors)}
        for plugin in installed_registry.plugins
        if plugin.errors and name in (None, plugin.name)
    ]
    selected_specs = [
        (plugin_type, entry.spec)
        for plugin_type, entry in declarations
        if name in (None, entry.spec.name, entry.plugin.name)
    ]
    with progress.bar("Checking", len(selected_specs)) as advance:
        for plugin_type, spec in selected_specs:
            status, message = _run_check(plugin_type, spec, data_root, device)
            kind = plugin_type.removesuffix("s")
            results.append({"kind": kind, "name": spec.name, "status": status, "message": message})
            advance(spec.name)
    return results


def _run_check(plugin_type: str, spec: specs.Spec, data_root: str | Path | None, device: str) -> tuple[str, str]:
    """Check one declaration, and return the status and the message."""
    if isinstance(spec, specs.DatasetSpec) and spec.layout and not (data_root or roots.get_saved_root(spec.name)):
        return "skipped", "The dataset needs --data-root, or an earlier `uqbench data prepare`."
    if not (isinstance(spec, specs.DatasetSpec) or LABELLERS.keys() & set(spec.targets)):
        return "skipped", f"The checks cannot generate data for the target {' or '.join(map(repr, spec.targets))}."
    check = _select_check(plugin_type, spec, data_root, device)
    try:
        check()
    except AssertionError as error:
        return "failed", str(error)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return "failed", f"{type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})"
    return "passed", ""


def _select_check(
    plugin_type: str, spec: specs.Spec, data_root: str | Path | None, device: str
) -> Callable[[], object]:
    """Return the function that checks `spec`. For a listener or a transform of volumes, it only loads the factory."""
    name = spec.name
    if isinstance(spec, specs.DatasetSpec):
        return functools.partial(check_dataset, name, data_root=data_root if spec.layout else None)
    if plugin_type == "metrics":
        return functools.partial(check_metric, name)
    if plugin_type == "shifts":
        return functools.partial(check_shift, name)
    if plugin_type == "listeners" or getattr(spec, "acts_on", None) == "volumes":
        return functools.partial(specs.resolve_factory, spec.factory)
    if plugin_type == "models" and ":" in name:
        name = name.replace("NAME", str(spec.recipes.get("check", {}).get("model.name", "")))
    checks: dict[str, Callable[..., None]] = {
        "models": check_model,
        "methods": check_method,
        "transforms": check_transform,
    }
    return functools.partial(checks[plugin_type], name, device=device)
