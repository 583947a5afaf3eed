"""Expand arguments or a TOML file into the requests of a sweep."""

import itertools
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from uqbench.config.defaults import DEFAULT_DATA, DEFAULT_METHOD, DEFAULT_MODEL
from uqbench.pipeline.request import SETTING_KEY_BY_ARGUMENT, Request, is_dataset_name
from uqbench.util import files
from uqbench.util.errors import UqbenchError, unknown

MAX_RUN_COUNT = 10_000

type Grid = Mapping[str, Any]
"""The arguments of `uqbench.run`, in which a list stands for the values to sweep over."""


class _FileKeyType(NamedTuple):
    """The TOML types of a key in a sweep file: one `scalar`, or a `container` of them if there is one."""

    scalar: type
    container: type[Any] | None
    description: str


_FILE_KEY_TYPES = {
    **dict.fromkeys(
        ("model", "uq", "data", "transforms", "listeners", "split", "ood", "hold_out", "checkpoint", "classes"),
        _FileKeyType(str, list, "a string or a list of strings"),
    ),
    **dict.fromkeys(("seeds", "epochs", "folds"), _FileKeyType(int, list, "an integer or a list of integers")),
    **dict.fromkeys(("recipe", "device"), _FileKeyType(str, None, "a string")),
    **dict.fromkeys(("shift", "wandb", "download"), _FileKeyType(bool, None, "true or false")),
    **dict.fromkeys(("data_root", "ood_root", "external"), _FileKeyType(str, dict, "a path or a table of paths")),
    "set": _FileKeyType(dict, None, "a table of settings"),
}
_ARGUMENT_NAMES = (_FILE_KEY_TYPES.keys() - {"set"}) | {"settings"}


def select_specified_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `arguments` that are not None, False, `()` or `{}`. Raise `UqbenchError` for an unknown name."""
    if unknown_names := arguments.keys() - _ARGUMENT_NAMES:
        raise unknown("argument", min(unknown_names), _ARGUMENT_NAMES)
    return {key: value for key, value in arguments.items() if value not in (None, (), {}) and value is not False}


def read_sweep_file(path: Path) -> list[Grid]:
    """Return a grid for each `[[grid]]` block of a sweep file, with the top-level values as its defaults.

    Paths are resolved against the file's directory.
    """
    try:
        top_level = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise UqbenchError(f"{path} is not valid TOML: {error}") from None
    blocks = top_level.pop("grid", [{}])
    if not isinstance(blocks, list):
        blocks = [blocks]
    grids: list[Grid] = []
    for block in blocks:
        if not isinstance(block, dict):
            raise UqbenchError(f"{path}: grid cannot be {block!r}; expected [[grid]] blocks.")
        _validate_table(top_level, path)
        _validate_table(block, path)
        settings = _flatten_table(top_level.get("set", {})) | _flatten_table(block.get("set", {}))
        grids.append(_resolve_paths({**top_level, **block, "settings": settings}, path))
    return grids


def _validate_table(table: Mapping[str, Any], path: Path) -> None:
    """Raise an error if `table`, of the sweep file at `path`, has an unknown key or a value of the wrong type."""
    for key, value in table.items():
        if key not in _FILE_KEY_TYPES:
            raise unknown(f"key in {path}:", key, _FILE_KEY_TYPES)
        expected_type = _FILE_KEY_TYPES[key]
        if not _has_type(value, expected_type):
            raise UqbenchError(f"{path}: {key} cannot be {value!r}; expected {expected_type.description}.")


def _has_type(value: Any, expected_type: _FileKeyType) -> bool:
    scalars = [value]
    if expected_type.container and isinstance(value, expected_type.container):
        scalars = list(value.values()) if isinstance(value, dict) else value
    # `isinstance` would accept a boolean as an integer.
    return all(type(scalar) is expected_type.scalar for scalar in scalars)


def _flatten_table(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the values of nested tables by their dotted keys. TOML parses `train.lr = 1` as nested tables."""
    flat_table = {}
    for key, value in table.items():
        if isinstance(value, dict):
            flat_table.update(_flatten_table(value, f"{prefix}{key}."))
        else:
            flat_table[prefix + key] = value
    return flat_table


def _resolve_paths(grid: Grid, sweep_path: Path) -> Grid:
    """Return `grid` with its paths to data, checkpoints and models joined to the directory of `sweep_path`."""
    directory = sweep_path.parent
    resolved_grid = dict(grid)
    for key in {"data_root", "ood_root", "external"} & grid.keys():
        roots = grid[key]
        is_external = key == "external"
        if isinstance(roots, dict):
            resolved_grid[key] = {
                name: _resolve_root(directory, root, is_external=is_external) for name, root in roots.items()
            }
        elif is_external:
            raise UqbenchError(f"{sweep_path}: external must be a table of names and paths.")
        else:
            resolved_grid[key] = _resolve_root(directory, roots, is_external=False)
    if "checkpoint" in grid:
        checkpoints = _to_flat_list(grid["checkpoint"], split_commas=False)
        resolved_grid["checkpoint"] = [directory / Path(checkpoint).expanduser() for checkpoint in checkpoints]
    if "model" in grid:
        resolved_grid["model"] = [
            str(directory / Path(model).expanduser()) if ".py:" in model else model
            for model in _to_flat_list(grid["model"])
        ]
    return resolved_grid


def _resolve_root(directory: Path, root: str, *, is_external: bool) -> str | Path:
    """Join `root` to `directory`. The root of an external set may also be DATASET or DATASET:PATH."""
    dataset_name, colon, path = root.partition(":")
    if is_external and not (directory / root).exists() and is_dataset_name(dataset_name):
        return f"{dataset_name}:{directory / Path(path).expanduser()}" if colon else root
    return directory / Path(root).expanduser()


def _to_flat_list(value: Any, *, split_commas: bool = True) -> list[Any]:
    """Return the scalars in `value`, which may be one scalar or nested sequences."""
    if isinstance(value, list | tuple | range):
        return [scalar for element in value for scalar in _to_flat_list(element, split_commas=split_commas)]
    if split_commas and isinstance(value, str):
        return [text.strip() for text in value.split(",")]
    return [value]


def build_requests(grids: Sequence[Grid]) -> list[Request]:
    """Return a request for each distinct run of `grids`.

    A setting applies only to the runs that have that option, and must apply to at least one.
    """
    request_by_digest: dict[str, Request] = {}
    specified_options: set[str] = set()
    available_options: set[str] = set()
    for grid in grids:
        shortcut_settings = {key: grid[name] for name, key in SETTING_KEY_BY_ARGUMENT.items() if name in grid}
        settings = {**grid.get("settings", {}), **shortcut_settings}
        seeds = _list_seeds(grid.get("seeds", 1))
        for arguments, option_types in _iterate_combinations(grid):
            if "model.classes" in settings or "model.checkpoint" in settings:
                # A model without these options must fail, rather than train in place of the trained model.
                option_types = {"model.classes": "list", "model.checkpoint": "list"} | option_types
            specified_options |= settings.keys()
            available_options |= option_types.keys()
            values_by_option = {
                key: _list_option_values(value, option_types[key])
                for key, value in settings.items()
                if key in option_types
            }
            for *option_values, seed in itertools.product(*values_by_option.values(), seeds):
                run_settings = dict(zip(values_by_option, option_values, strict=True))
                request = Request.from_arguments(arguments | {"seed": seed, "settings": run_settings})
                request_by_digest.setdefault(_hash_run(request, arguments["model"]), request)
                if len(request_by_digest) > MAX_RUN_COUNT:
                    raise UqbenchError(f"The sweep has more than the limit of {MAX_RUN_COUNT:,} runs.")
    if unused_options := specified_options - available_options:
        raise unknown("option", min(unused_options), available_options)
    if not request_by_digest:
        raise UqbenchError("The sweep has no runs, because one of its lists is empty.")
    return list(request_by_digest.values())


def _list_seeds(count_or_seeds: Any) -> Sequence[int]:
    seeds: Sequence[Any]
    if isinstance(count_or_seeds, int):
        seeds = range(min(count_or_seeds, MAX_RUN_COUNT + 1))
    else:
        seeds = _to_flat_list(count_or_seeds)
    if not seeds or not all(isinstance(seed, int) for seed in seeds):
        raise UqbenchError(f"seeds is {count_or_seeds!r}; expected a count of at least 1, or a list of integers.")
    return seeds


def _iterate_combinations(grid: Grid) -> Iterator[tuple[dict[str, Any], dict[str, str]]]:
    """Yield, for each dataset, model and method of `grid`, the arguments without settings, and each option's type."""
    shared_arguments = {key: value for key, value in grid.items() if key not in SETTING_KEY_BY_ARGUMENT}
    shared_arguments |= {key: _to_flat_list(grid[key]) for key in ("transforms", "listeners", "ood") if key in grid}
    roots = grid.get("data_root")
    root_by_dataset = roots if isinstance(roots, Mapping) else {None: roots}
    datasets = _to_flat_list(grid.get("data", DEFAULT_DATA))
    models = _to_flat_list(grid.get("model", DEFAULT_MODEL))
    methods = _to_flat_list(grid.get("uq", DEFAULT_METHOD))
    for data, model, uq in itertools.product(datasets, models, methods):
        for name in (data, model, uq):
            if not isinstance(name, str):
                raise UqbenchError(f"A sweep takes the names of models, methods and datasets; got {name!r}.")
        arguments: dict[str, Any] = shared_arguments | {"model": model, "uq": uq, "data": data}
        arguments |= {"settings": {}, "data_root": None}
        plan = Request.from_arguments(arguments).build_plan()
        # A root without a dataset's name applies to every dataset that reads files.
        default_root = root_by_dataset.get(None) if plan.data.spec.layout else None
        arguments["data_root"] = root_by_dataset.get(data, default_root)
        yield arguments, plan.get_option_types()


def _list_option_values(value: Any, option_type: str) -> list[Any]:
    """Return the values of an option to sweep over. An option of type "list" is swept over a list of lists."""
    if option_type == "list":
        is_nested = isinstance(value, list) and value and isinstance(value[0], list | tuple)
        return list(value) if is_nested else [value]
    return _to_flat_list(value, split_commas=option_type not in ("str", "file"))


def _hash_run(request: Request, model: str) -> str:
    """Return a digest that is equal for requests of the same run. `model` is the model as the grid names it."""
    plan = request.build_plan()
    identity = [
        request.data,
        model,
        plan.uq,
        request.seed,
        request.transforms,
        request.data_root,
        request.shift,
        request.ood,
        request.hold_out,
        request.external,
    ]
    return files.digest(identity, plan.get_public_settings())
