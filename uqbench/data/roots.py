"""Resolves a dataset's root directory: from `--data-root`, from the cache, or by a download that the user accepts."""

import sys
import urllib.parse
from pathlib import Path
from typing import TypedDict

from uqbench.config import registry, specs
from uqbench.config.plugin_options import NamedOptions
from uqbench.config.run_config import ConfiguredComponent, RunConfig, Settings
from uqbench.util import cache, files, progress
from uqbench.util.errors import UqbenchError

_UNFINISHED_MARKER = ".uqbench-download-unfinished"


class _SavedSettings(TypedDict):
    """The JSON file that is saved beside a user dataset's root: its plugin's name, and its `data.*` settings."""

    dataset: str
    settings: dict[str, object]


def _get_entry_path(name: str, suffix: str) -> Path:
    """Return the cache file of the dataset `name`: its root for the `suffix` "txt", and its settings for "json"."""
    return cache.get_cache_directory() / "roots" / f"{urllib.parse.quote(name, safe='')}.{suffix}"


def save_root_and_settings(plan: RunConfig, root: Path, settings: Settings) -> None:
    """Save `root` under the dataset's title. For a dataset that accepts `data.name`, save its `data.*` settings too."""
    files.write_text(_get_entry_path(plan.dataset_title, "txt"), str(root))
    if _supports_custom_name(plan.data.name):
        data_settings: dict[str, object] = {
            key: value if isinstance(value, list) else str(value)
            for key, value in settings.items()
            if key.startswith("data.")
        }
        saved_settings = _SavedSettings(dataset=plan.data.name, settings=data_settings)
        files.write_json(_get_entry_path(plan.dataset_title, "json"), saved_settings)


def _supports_custom_name(dataset: str) -> bool:
    entry = registry.get_registry().entries["datasets"].get(dataset)
    return bool(entry and issubclass(entry.spec.options, NamedOptions))


def get_saved_root(name: str) -> Path | None:
    """Return the root that was saved for the dataset `name`, or None."""
    entry_path = _get_entry_path(name, "txt")
    return Path(entry_path.read_text(encoding="utf-8")) if entry_path.exists() else None


def resolve_saved_dataset(
    data: str, root: str | Path | None, settings: Settings | None
) -> tuple[str, dict[str, object]]:
    """Return the dataset plugin that the name `data` refers to, and its saved settings updated with `settings`.

    A `root` that was prepared under another name also gets its saved settings, since omitting them could leak patients.
    """
    user_settings = {
        key.replace("-", "_") if key.startswith("data.") else key: value for key, value in (settings or {}).items()
    }
    is_plugin_name = data in registry.get_registry().entries["datasets"]
    root_path = Path(root).expanduser().resolve() if root else root
    entry_paths = [_get_entry_path(str(user_settings.get("data.name") or data), "json")]
    if root_path and is_plugin_name and "data.name" not in user_settings:
        entry_paths += sorted(entry_paths[0].parent.glob("*.json"))
    matches: list[tuple[str, _SavedSettings]] = []
    for entry_path in filter(Path.exists, dict.fromkeys(entry_paths)):
        saved_settings: _SavedSettings = files.read_json(entry_path)
        name = urllib.parse.unquote(entry_path.stem)
        if not is_plugin_name or (saved_settings["dataset"] == data and root_path in (None, get_saved_root(name))):
            matches.append((name, saved_settings))
    if not matches:
        return data, user_settings
    first_name, saved_settings = matches[0]
    if len(matches) > 1 and first_name != data:
        names = " and ".join(name for name, _ in matches)
        raise UqbenchError(f"{root_path} was prepared as {names}. Pass one of those names as --data.")
    return saved_settings["dataset"], saved_settings["settings"] | user_settings


def resolve_or_download_root(plan: RunConfig, data_root: str | Path | None, download: bool) -> Path:
    """Return the root to read, and download the dataset to it if necessary.

    A saved root may no longer exist, since its prepared data can still be in the cache. Any other root exists.
    """
    dataset = plan.data
    spec: specs.DatasetSpec = dataset.spec
    if download and not spec.download:
        raise UqbenchError(f"{dataset.name} cannot be downloaded. Give --data-root with {spec.layout}.")
    download_directory = cache.get_cache_directory() / "downloads" / files.digest(dataset.name)
    saved_root = get_saved_root(plan.dataset_title)
    if data_root is not None:
        root = Path(data_root).expanduser().resolve()
    elif saved_root and (saved_root.exists() or not download):
        root = saved_root
    else:
        root = download_directory

    is_unfinished = (root / _UNFINISHED_MARKER).exists()
    is_empty = not root.exists() or next(files.iter_files(root), None) is None
    is_default_root = root == download_directory
    if is_unfinished or (download and is_default_root) or (is_empty and (download or is_default_root)):
        if not download:
            _require_download_consent(spec, root, is_unfinished)
        _download_dataset(dataset, root)
    elif not root.exists() and data_root is not None:
        raise UqbenchError(f"{root} does not exist. For {dataset.name}, --data-root must hold {spec.layout}.")
    return root


def _is_interactive() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


def _require_download_consent(spec: specs.DatasetSpec, root: Path, is_unfinished: bool) -> None:
    """Raise an error unless the session is interactive and the user confirms the download."""
    remedy = f"Give --data-root with {spec.layout}"
    if spec.download:
        terms = f"{spec.download.size}, licence {spec.download.licence}"
        if _is_interactive():
            from rich.prompt import Confirm
            from rich.text import Text

            question = Text(f"Download {spec.name} ({terms}) to {root}?")
            if Confirm.ask(question, console=progress.get_console(), default=False):
                return
        remedy += f"; or pass --download ({terms})"
    if is_unfinished:
        raise UqbenchError(f"The download of {spec.name} in {root} is unfinished. --download resumes it.")
    raise UqbenchError(f"No {spec.name} data found. {remedy}. To try uqbench with no data, use --data phantom.")


def _download_dataset(dataset: ConfiguredComponent, root: Path) -> None:
    """Download `dataset` to `root`. A marker file remains there if the download is interrupted."""
    with cache.hold_lock(f"downloads-{files.digest(dataset.name)}"):
        root.mkdir(parents=True, exist_ok=True)
        (root / _UNFINISHED_MARKER).touch()
        progress.say(f"Downloading {dataset.name} ({dataset.spec.download.licence}) to {root}")
        specs.resolve_factory(dataset.spec.download.fetch)(dataset.options, root)
        (root / _UNFINISHED_MARKER).unlink()
