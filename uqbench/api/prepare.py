"""`uqbench data prepare`: decode a dataset into the cache."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict, cast

from uqbench.config import registry, specs
from uqbench.config.run_config import Settings, make_dataset_config
from uqbench.data import roots
from uqbench.data.prepare import load_dataset
from uqbench.util import files
from uqbench.util.errors import UqbenchError


class ManifestSummary(TypedDict):
    """A manifest's `path`, its file counts by role and by reason for exclusion, its channels and its columns' roles."""

    files: dict[str, int]
    excluded: dict[str, int]
    channels: list[str]
    columns: dict[str, str]
    path: str


class DatasetSummary(TypedDict):
    """The return value of `prepare`. The dataset's `Target` may add the keys that identify it in a record.

    n_cases, n_groups: the numbers of labelled cases and of their groups.
    classes: the number of cases of each class.
    n_ambiguous, ambiguous: the number of cases without a label, and the dataset's term for them.
    unit: what the cases are grouped by.
    shape: the shape of one image.
    decisions: how the user's files were interpreted.
    """

    name: str
    n_cases: int
    n_groups: int
    classes: dict[str, int]
    positive: str | None
    ordered: bool
    n_ambiguous: int
    ambiguous: str
    unit: str
    shape: list[int]
    synthetic: bool
    notes: list[str]
    fingerprint: str
    decisions: list[str]
    manifest: ManifestSummary | None
    data_root: str | None
    export: str | None


def prepare(
    data: str,
    *,
    data_root: str | Path | None = None,
    settings: Settings | None = None,
    transforms: Sequence[str] = (),
    download: bool = False,
    export: str | Path | None = None,
    manifest: str | Path | None = None,
) -> DatasetSummary:
    """Decode a dataset into the cache, and return a dict of its counts and notes.

    data: the dataset's name.
    data_root: the file or directory of the dataset. It is saved as the default for later commands.
    settings: the options that `--set` takes. For your own data, they are saved with `data_root`.
    transforms: the names of the transforms to apply.
    download: whether to download the dataset if it is missing.
    export: a directory to write a compact copy to, which another machine can use as its `data_root`.
    manifest: a CSV file to copy the manifest to. It can be edited, and read as the dataset `table`.
    """
    data, settings = roots.resolve_saved_dataset(data, data_root, settings)
    plan = make_dataset_config(data, settings, transforms)
    if plan.dataset_title != data and plan.dataset_title in registry.get_registry().entries["datasets"]:
        raise UqbenchError(f"data.name cannot be {plan.dataset_title}, which is another dataset's name.")
    if export is not None and not plan.data.spec.export:
        raise UqbenchError(f"The dataset {data} does not support --export: it has no compact format.")
    dataset, source = load_dataset(plan, data_root, download)
    if source:
        roots.save_root_and_settings(plan, source.root, settings)
    if export is not None:
        export_dataset = specs.resolve_factory(plan.data.spec.export)
        export_dataset(plan.data.options, source, Path(export))
    manifest_summary = dataset.manifest
    if manifest is not None:
        if not manifest_summary:
            raise UqbenchError(f"The dataset {data} has no manifest. Only your own image and volume files have one.")
        copy_path = Path(manifest).expanduser().resolve()
        _copy_manifest(Path(manifest_summary["path"]), copy_path)
        manifest_summary = manifest_summary | {"path": str(copy_path)}
    summary = {
        "name": plan.dataset_title,
        **dataset.summarise(),
        "decisions": list(dataset.traits.decisions),
        "manifest": manifest_summary,
        "data_root": str(source.root) if source else None,
        "export": export and str(export),
    }
    return cast(DatasetSummary, summary)


def _copy_manifest(source_path: Path, copy_path: Path) -> None:
    """Copy a manifest. An existing file at `copy_path` may contain the user's edits, and is never overwritten."""
    text = source_path.read_text(encoding="utf-8")
    if not copy_path.exists():
        files.write_text(copy_path, text)
    elif copy_path.read_bytes().replace(b"\r\n", b"\n") != text.encode():
        raise UqbenchError(f"{copy_path} exists, and may contain your edits. Pass another path to --manifest.")
