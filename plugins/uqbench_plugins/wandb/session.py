"""Opens W&B runs that disclose nothing about the machine."""

import os
import shlex
import shutil
from pathlib import Path
from typing import Any

import uqbench
from uqbench_plugins.wandb import WandbOptions

_MAX_DELETIONS = 20
_PRIVACY_SETTINGS = {
    "host": "uqbench",
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
    "disable_git": True,
    "disable_code": True,
    "disable_job_creation": True,
    "save_code": False,
    "console": "off",
    "silent": True,
    "symlink": False,
}


def import_wandb() -> Any:
    """Import wandb with its error reports and its query for a container's image switched off."""
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    os.environ["WANDB_DOCKER"] = "none"
    import wandb

    return wandb


def get_mode() -> str:
    """Return the mode in wandb's settings, but "offline" if wandb has no credentials for its server."""
    settings = import_wandb().setup().settings
    if settings.mode != "online":
        return str(settings.mode)
    # This is the lookup of `wandb.login`, which also rewrites the user's settings, and is False during a caller's run.
    from wandb.sdk.lib.wbauth import authenticate_session

    credentials = authenticate_session(host=settings.base_url, source="uqbench", prompt=False, update_session=False)
    return "online" if credentials else "offline"


def _get_destination(options: WandbOptions) -> dict[str, str | None]:
    settings = import_wandb().setup().settings
    return {"project": options.project or settings.project or "uqbench", "entity": options.entity or settings.entity}


def open_run(options: WandbOptions, output_directory: Path, run_id: str, **arguments: Any) -> Any:
    """Create or resume the run `run_id`, with those `arguments` of `wandb.init`.

    W&B refuses the id of a deleted run, so such an id gets a numeric suffix. wandb reports that only at its
    `init_timeout`, so each refusal is stored.
    """
    wandb = import_wandb()
    mode = get_mode()
    (output_directory / "wandb").mkdir(parents=True, exist_ok=True)
    ignore_file = output_directory / "wandb" / ".gitignore"
    if not ignore_file.exists():
        ignore_file.write_text("*\n")
    for deletion_count in range(_MAX_DELETIONS):
        candidate_id = f"{run_id}-{deletion_count}" if deletion_count else run_id
        refusal = Receipt(options, output_directory, f"{candidate_id} deleted")
        if refusal.exists():
            continue
        try:
            return wandb.init(
                id=candidate_id,
                resume="allow" if mode == "online" else None,
                dir=str(output_directory),
                mode=mode,
                reinit="create_new",
                settings=wandb.Settings(**_PRIVACY_SETTINGS),
                **_get_destination(options),
                **arguments,
            )
        except wandb.errors.Error as error:
            if "deleted" not in str(error):
                raise
            refusal.write()
    raise uqbench.UqbenchError(f"The W&B run {run_id} was deleted {_MAX_DELETIONS} times. Set another wandb.project.")


def finish_run(run: Any, *, failed: bool = False, replaces_earlier: bool = False) -> None:
    """Finish `run`. If `replaces_earlier`, remove the earlier offline copies of it, which a sync could apply last."""
    run_directory = Path(run.dir).parent
    is_offline = run.offline
    url = None if is_offline or run.disabled else run.url
    copies = set(run_directory.parent.glob(f"offline-run-*-{run.id}")) - {run_directory}
    run.finish(exit_code=int(failed))
    shutil.rmtree(run_directory / "logs", ignore_errors=True)  # The debug logs contain paths, and are never sent.
    if replaces_earlier:
        for directory in copies:
            shutil.rmtree(directory, ignore_errors=True)
    if is_offline:
        uqbench.say(
            f"W&B logged offline. To upload: wandb login, and then wandb sync {shlex.quote(str(run_directory))}"
        )
    elif url:
        uqbench.say(f"W&B: {url}")


def create_table(run: Any, key: str, header: list[str], rows: list[list[Any]]) -> Any:
    """Return a table that is a file of `run`. As an artifact, its record would hold the home directory's path."""
    table = import_wandb().Table(columns=header, data=rows, allow_mixed_types=True)
    table.bind_to_run(run, key, "summary")
    return table


class Receipt:
    """A digest of the content that the run `run_id` last received, for one server, project and mode."""

    def __init__(self, options: WandbOptions, output_directory: Path, run_id: str) -> None:
        mode = get_mode()
        server = None if mode == "offline" else import_wandb().setup().settings.base_url
        name = uqbench.digest(run_id, _get_destination(options), mode, server)
        self._path = output_directory / "wandb" / "receipts" / name

    def exists(self) -> bool:
        return self._path.exists()

    def matches(self, *content: object) -> bool:
        """Return whether `content` is what was last sent."""
        return self.exists() and self._path.read_text() == uqbench.digest(*content)

    def write(self, *content: object) -> None:
        """Record that `content` was sent."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.write_text(uqbench.digest(*content))
