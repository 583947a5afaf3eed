"""`uqbench benchmark`: audit the data, run a standard panel of methods on every set, and recommend one."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from uqbench.api.audit import audit_prepared_dataset
from uqbench.config import defaults
from uqbench.leaderboards import ranking, tables
from uqbench.pipeline import inline_plugins
from uqbench.pipeline.executor import Families
from uqbench.pipeline.job import Job
from uqbench.pipeline.job_builder import JobBuilder
from uqbench.reporting import comparison
from uqbench.reporting.verdict import Verdict
from uqbench.results import statements
from uqbench.results.record import to_builtins
from uqbench.results.stored_run import StoredRun
from uqbench.sweeps import grid, runner
from uqbench.targets.classification import require_classification
from uqbench.util import progress
from uqbench.util.errors import UqbenchError

_QUICK_FOLD_COUNT = 3
_QUICK_EPOCH_COUNT = 5
_METHOD_INDEPENDENT_SECTIONS = ("data", "model", "train", "split")


def benchmark(
    data: Any = defaults.DEFAULT_DATA,
    *,
    model: Any = defaults.BENCHMARK_MODEL,
    uq: str | Sequence[str] | None = None,
    quick: bool = False,
    out: str | Path = ".",
    dry_run: bool = False,
    workers: int | None = None,
    **arguments: Any,
) -> dict[str, Any]:
    """Audit the data, run a panel of methods that share networks, test them under shift, and recommend one.

    data: One dataset, in any form that `run` accepts.
    model: The model or models, in any form that `sweep` accepts.
    uq: The methods to run instead of the standard panel.
    quick: Whether to use fewer methods, folds and epochs.
    out: The directory that receives `runs/` and `leaderboards/`.
    dry_run: Whether to stop after the audit and the estimate of the duration.
    workers: The number of networks that train concurrently.
    arguments: Other arguments of `sweep`, such as `data_root`, `hold_out`, `external`, `ood` and `seeds`.
    """
    with inline_plugins.register_objects(
        arguments | {"data": data, "model": model, "workers": workers}
    ) as resolved_arguments:
        workers = resolved_arguments.pop("workers")
        sweep_arguments = grid.select_specified_arguments(resolved_arguments) | {"out": out}
        jobs = _build_jobs(sweep_arguments, uq, quick, arguments.get("shift"))
        return _run_benchmark(jobs, dry_run, workers)


def _build_jobs(
    sweep_arguments: dict[str, Any], uq: str | Sequence[str] | None, quick: bool, shift: bool | None
) -> list[Job]:
    """Return the jobs of the methods `uq`, or else of the standard panel.

    For a model that is already trained, the standard panel omits the methods that cannot run with it.
    """
    inputs = JobBuilder()
    user_settings = sweep_arguments.get("settings", {})
    probe_job = _build_probe_job(sweep_arguments, uq, inputs)
    require_classification(probe_job.data.traits.target, probe_job.plan.dataset_title, "benchmark")
    default_settings: dict[str, Any] = {}
    if not probe_job.plan.is_trained:
        if not uq:
            default_settings |= defaults.QUICK_BENCHMARK_SETTINGS if quick else defaults.BENCHMARK_SETTINGS
        if quick and "train.steps" not in user_settings and probe_job.plan.train.augment:
            default_settings["train.epochs"] = _QUICK_EPOCH_COUNT
    sweep_arguments = sweep_arguments | {
        "uq": uq or (defaults.QUICK_BENCHMARK_METHODS if quick else defaults.BENCHMARK_METHODS),
        "shift": probe_job.data.geometry.has_pixels if shift is None else shift,
        "settings": default_settings | user_settings,
    }
    if quick and not (probe_job.split.is_official or probe_job.plan.split.folds):
        sweep_arguments["folds"] = _QUICK_FOLD_COUNT
    jobs = runner.build_jobs([sweep_arguments], inputs)
    if uq or not probe_job.plan.is_trained:
        return jobs
    probe_job.check_compatibility()
    return [job for job in jobs if _check_or_log_skip(job)]


def _build_probe_job(sweep_arguments: dict[str, Any], uq: str | Sequence[str] | None, inputs: JobBuilder) -> Job:
    """Return one job of `uq`, or of the baseline method, whose model, data and split determine the defaults."""
    settings = sweep_arguments.get("settings", {})
    if not uq:  # The baseline method would reject the settings of the other methods.
        settings = {
            name: value for name, value in settings.items() if name.partition(".")[0] in _METHOD_INDEPENDENT_SECTIONS
        }
    overrides = {"uq": uq or defaults.BASELINE_METHOD, "seeds": 1, "settings": settings}
    return runner.build_jobs([sweep_arguments | overrides], inputs)[0]


def _check_or_log_skip(job: Job) -> bool:
    """Return whether `job` passes its checks, and log the reason if it does not."""
    try:
        job.check_compatibility()
    except UqbenchError as error:
        progress.say(f"Skipped: {error}")
        return False
    return True


def _run_benchmark(jobs: Sequence[Job], dry_run: bool, workers: int | None) -> dict[str, Any]:
    if len({(job.data.fingerprint, job.split.name) for job in jobs}) > 1:
        raise UqbenchError("A benchmark takes one dataset and one split. For several, use `uqbench sweep`.")
    audit = audit_prepared_dataset(jobs[0].plan, jobs[0].data, jobs[0].output_directory)
    for issue in audit["findings"]:
        progress.say(f"Audit: {issue['message']}")
    progress.say(f"Audit: a contact sheet of the model's inputs is in {audit['contact_sheet']}")
    summary: dict[str, Any] = {"audit": audit, "minutes": 0.0, "verdict": {}, "page": None}
    summary |= {"table": [], "caption": "", "site_table": [], "site_caption": ""}

    def log_estimated_duration(families: Families) -> None:
        if families:
            from uqbench.sweeps.estimate import estimate_sweep_seconds

            summary["minutes"] = round(estimate_sweep_seconds(families, workers) / 60, 1)
            rounded_minutes = max(1, round(summary["minutes"]))
            progress.say(f"This will take about {rounded_minutes} min, or less with networks in the cache.")

    summary |= runner.run_sweep(
        jobs, dry_run=dry_run, executor="local", workers=workers, on_validated=log_estimated_duration
    )
    if dry_run:
        return summary
    finished_jobs = [job for job in jobs if job.is_finished]
    return summary | _write_verdict(finished_jobs, jobs[0].output_directory) if finished_jobs else summary


def _write_verdict(finished_jobs: Sequence[Job], output_directory: Path) -> dict[str, Any]:
    """Write benchmark.html in the leaderboard's directory, and return the verdict's part of the summary."""
    records = [job.read_record() for job in finished_jobs]
    verdict = Verdict(records)
    set_table, caption = verdict.build_set_table()
    site_table, site_caption = verdict.build_site_table()
    run_directory = next(
        job.run_directory
        for job, record in zip(finished_jobs, records, strict=True)
        if ranking.make_entry_key(record) == verdict.recommended_row["key"]
    )
    page_path = output_directory / "leaderboards" / verdict.board_name / "benchmark.html"
    comparison.write_comparison(
        page_path,
        page_path.with_suffix(""),
        records,
        [StoredRun.open(job.run_directory) for job in finished_jobs],
        title=f"Benchmark on {tables.format_heading(to_builtins(records[0]))}",
        verdict=verdict.build_sections(statements.format_published_path(run_directory)),
        site_table=site_table,
        site_table_caption=site_caption,
        set_table=set_table,
        set_table_caption=caption,
    )
    return {
        "verdict": verdict.build_sections(run_directory),
        "site_table": verdict.build_site_table(compact=True)[0],
        "site_caption": site_caption,
        "table": set_table,
        "caption": caption,
        "leaderboards": list(verdict.board_by_set.values()),
        "recommended": {key: verdict.recommended_row[key] for key in ("model", "uq")},
        "page": str(page_path),
    }
