"""`uqbench adapt`: derive a run for a new site from a finished run, or from tables of outputs."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from uqbench.config import keys, user_code
from uqbench.config.run_config import Settings
from uqbench.results import record, run_directory
from uqbench.results.adaptation import LEARNING_CURVE_FILE
from uqbench.results.output_values import ReadOptions
from uqbench.results.result import Result
from uqbench.results.stored_run import StoredRun
from uqbench.scoring.rows import Rows
from uqbench.sites import checks, validation
from uqbench.sites.derived_record import build_derived_record
from uqbench.sites.derived_run import write_derived_files
from uqbench.sites.fitting import SiteFitter
from uqbench.sites.guarantee_sizes import estimate_guarantee_sizes
from uqbench.sites.loading import SITE_SETTING_PREFIXES, load_site, load_source
from uqbench.sites.methods import AUTO, resolve_methods
from uqbench.util import cache, files, progress
from uqbench.util.errors import UqbenchError


def adapt(
    source: Any,
    site: Any,
    *,
    uq: str = AUTO,
    labels: int | str | Sequence[int] = (),
    absent: str | Sequence[str] = (),
    settings: Settings | None = None,
    fold: int = 0,
    seed: int = 0,
    positive: str | None = None,
    ordered: bool = False,
    logits: bool = False,
    probability_column: str | None = None,
    label_column: str | None = None,
    patient_column: str | None = None,
    split_column: str | None = None,
    data_root: str | Path | None = None,
    device: str = "auto",
    out: str | Path = ".",
) -> Result:
    """Derive a run that is adapted to a site, and score it on the site's patients that it was not fitted on.

    source: a result or a run directory; or a table of a model's outputs on its own held-out cases.
    site: the name of one of the run's external sets, or a directory or table of the site's images; or a table of the
        same model's outputs at the site. Labels may be missing for some cases, or for all.
    uq: the methods to fit, joined by "+". "auto" chooses a calibrator, or no change, by cross-validation on the site's
        labelled patients. The source's own operating point and guarantee are refitted too.
    labels: numbers of labelled patients, for which a learning curve is computed over random draws. The run is then
        fitted on one draw of the largest number. By default it is fitted on all, and scored by cross-validation.
    absent: the classes that do not occur at the site. Every other class needs a labelled case.
    settings: the options of the methods, and those of `sets`.
    fold: the index of the run's fold to adapt.
    seed: the seed of the cross-validation and of the draws.
    positive, ordered, logits, probability_column, label_column, patient_column, split_column: how to read a table, as
        in `score`.
    data_root: the root of the run's dataset, if it has moved. If it is available, images are compared with it.
    device: "auto", "cpu", "cuda" or "mps".
    out: the directory that contains `runs/`.

    Returns the derived run, which `predict`, `evaluate`, `report` and `export` accept. Its `metrics_before` are the
    source's on the same cases.
    """
    patient_counts = _parse_patient_counts(labels)
    absent_classes = [absent] if isinstance(absent, str) else list(absent)
    input_settings = {key: value for key, value in (settings or {}).items() if key.startswith(SITE_SETTING_PREFIXES)}
    method_settings = {key: value for key, value in (settings or {}).items() if key not in input_settings}
    options = ReadOptions(logits, positive, label_column, probability_column, patient_column, split_column)
    _reject_derived_source(source)
    with user_code.command_scope():
        source_model = load_source(source, options, fold=fold, data_root=data_root, device=device)
        cases = load_site(source_model, site, options, settings=input_settings, data_root=data_root, device=device)
        methods = resolve_methods(uq, method_settings, source_model, cases)
        notes = checks.check_site(source_model, cases, methods, patient_counts, absent_classes)
        fitter = SiteFitter(source_model, cases, methods, seed, device)
        run_path = _make_run_path(fitter, patient_counts, Path(out).expanduser().resolve())
        with cache.hold_lock(f"run-{files.digest(str(run_path))}"):
            if run_directory.find_corrupt_file(run_path):
                with threadpool_limits(1, "blas"):  # Threads slow down the hundreds of fits on small matrices.
                    _write_run(run_path, fitter, patient_counts, notes)
            else:
                progress.say("This run has already finished; reusing its result.")
    in_memory = {"plan": source_model.run.plan} if source_model.run else {}
    return Result(record.to_builtins(StoredRun.open(run_path).record), run_path, in_memory=in_memory)


def _parse_patient_counts(labels: int | str | Sequence[int]) -> list[int]:
    """Return the distinct numbers in `labels`, in ascending order."""
    texts = str(labels).replace(",", " ").split() if isinstance(labels, int | str) else list(map(str, labels))
    if not all(text.isdecimal() and int(text) >= checks.MIN_DRAWN_PATIENT_COUNT for text in texts):
        raise UqbenchError(
            f"--labels is {labels!r}; expected numbers of patients from {checks.MIN_DRAWN_PATIENT_COUNT}, such as "
            "20,50,100."
        )
    return sorted(set(map(int, texts)))


def _reject_derived_source(source: Any) -> None:
    if hasattr(source, "itertuples") or not Path(source, run_directory.RECORD_FILE).is_file():
        return
    run = StoredRun.open(source)
    if run.record.parent:
        raise UqbenchError(f"{run.directory} is already adapted. Adapt its source, {run.record.parent.source}.")


def _make_run_path(fitter: SiteFitter, patient_counts: Sequence[int], output_directory: Path) -> Path:
    """Return the derived run's directory. Its name ends in a digest of all that determines its content."""
    source = fitter.source
    site = fitter.site
    methods = fitter.methods
    probabilities = [cases.prediction.probabilities for cases in (source.validation, site)]
    predictions = [hashlib.sha256(array.tobytes()).hexdigest() for array in probabilities]
    source_key = [source.path.name, source.fold_index, source.validation.fingerprint, repr(source.traits)]
    site_key = [site.name, site.fingerprint, site.notes, site.meta]
    method_names = [[choice.name for choice in choices] for choices in (methods.candidates, methods.requested)]
    prediction_key = keys.make_prediction_key(
        methods.plan, source_key, site_key, predictions, method_names, patient_counts, fitter.seed
    )
    model_name = source.run.record.model if source.run else "predictions"
    uq = "+".join([AUTO, *method_names[1]] if methods.candidates else method_names[1])
    name = f"{record.make_slug(site.name, model_name, 'adapted', uq)}-seed{fitter.seed}"
    return output_directory / "runs" / f"{name}-{keys.make_record_key(prediction_key)[:8]}"


def _write_run(run_path: Path, fitter: SiteFitter, patient_counts: Sequence[int], notes: Sequence[str]) -> None:
    """Fit and score the methods, and write the run directory."""
    files.mark_output_directory(run_path.parents[1])
    learning_curve = []
    guarantee_sizes = []
    if patient_counts:
        scores = validation.score_hold_out(fitter, patient_counts[-1])
        learning_curve = validation.compute_learning_curve(fitter, patient_counts)
        assert scores.after
        assert isinstance(scores.after.rows, Rows)
        guarantee_sizes = estimate_guarantee_sizes(fitter.methods, fitter.source.traits, scores.after.rows)
    else:
        scores = validation.cross_validate(fitter)
    fitted_prediction = scores.final.predict(scores.final.fit_indices)
    rules = validation.fit_rules(fitter, scores.final, fitted_prediction)
    derived_record = build_derived_record(
        fitter, scores, fitted_prediction, rules, notes, learning_curve, guarantee_sizes
    )
    with run_directory.create_run_directory(run_path) as directory:
        write_derived_files(directory, derived_record, fitter, scores, fitted_prediction)
        if learning_curve:
            from uqbench.reporting.learning_curve import save_learning_curve

            save_learning_curve(derived_record, directory / LEARNING_CURVE_FILE)
