"""`uqbench data audit`: check a dataset, and write a contact sheet of the model's inputs."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from uqbench.config.run_config import RunConfig, Settings, make_dataset_config
from uqbench.data import prepare, roots
from uqbench.data.audit import checks, duplicates
from uqbench.data.store import PreparedDataset
from uqbench.pipeline import inline_plugins
from uqbench.reporting.contact_sheet import render_contact_sheet
from uqbench.util import files


def audit(
    data: Any,
    *,
    data_root: str | Path | None = None,
    settings: Settings | None = None,
    transforms: Sequence[str] = (),
    download: bool = False,
    out: str | Path = ".",
) -> dict[str, Any]:
    """Check a dataset for leakage, duplicates, rare classes and shortcuts, and write a contact sheet of its cases.

    data: The dataset, in any form that `run` accepts.
    data_root: The location of the dataset's files.
    settings: Settings by name, as `--set` takes them.
    transforms: The names of the transforms that are applied to the data.
    download: Whether to download the dataset if it is missing.
    out: The output directory. The contact sheet is written to `out/runs/audits/`.
    """
    with inline_plugins.register_objects({"data": data, "data_root": data_root, "settings": settings}) as arguments:
        resolved = roots.resolve_saved_dataset(arguments["data"], arguments["data_root"], arguments["settings"])
        plan = make_dataset_config(*resolved, transforms)
        prepared = prepare.load_dataset(plan, arguments["data_root"], download)[0]
        return audit_prepared_dataset(plan, prepared, Path(out))


def audit_prepared_dataset(plan: RunConfig, prepared: PreparedDataset, output_directory: Path) -> dict[str, Any]:
    """Write the contact sheet of `prepared`, and return its summary and the issues that the checks report."""
    duplicate_groups = duplicates.find_duplicates(prepared)
    unit_ids = duplicates.assign_unit_ids(prepared, duplicate_groups)
    sheet_path = output_directory.resolve() / "runs" / "audits" / f"{plan.dataset_title}-{prepared.fingerprint[:8]}.png"
    files.mark_output_directory(output_directory)
    files.ensure_gitignore(sheet_path.parent)
    with files.staged(sheet_path) as temporary_path:
        render_contact_sheet(prepared, plan.train.size or prepared.traits.size).save(temporary_path, "PNG")
    return {
        "name": plan.dataset_title,
        **prepared.summarise(),
        "n_units": len(np.unique(unit_ids)),
        "findings": [dataclasses.asdict(issue) for issue in checks.run_checks(prepared, duplicate_groups, unit_ids)],
        "contact_sheet": str(sheet_path),
    }
