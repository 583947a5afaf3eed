"""`uqbench predict`: apply a finished run to new images."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict, cast

import numpy as np

from uqbench.io.table import write_table
from uqbench.results import statements
from uqbench.results.new_cases import read_new_cases
from uqbench.results.record import Record
from uqbench.results.stored_run import RunLike, StoredRun
from uqbench.task.base_prediction import BasePrediction
from uqbench.task.prediction import MEAN_PROBABILITY_SCORES, to_numpy
from uqbench.util import files
from uqbench.util.errors import UqbenchError, unknown

NOTICE = "For research only. This is not a medical device, and must not guide the care of a patient."
_PRECISIONS = ("auto", "fp32")


class PredictionRules(TypedDict):
    """The rules that `predict` applied.

    uncertainty: the name of the uncertainty score.
    threshold: the score above which a case is referred, by finding if there are several; None if there is none.
    folds: the indices of the folds that predicted.
    cutoffs: the probability from which each finding is predicted present.
    cutoff, positive: with one label and an operating point, the probability from which that class is predicted.
    decision: with an operating point, the sentence that states it.
    predictor: the sentences that name the predictor, and give its test metrics or say that it was never scored.
    referral, promise: the sentences that state the referral rule and the guarantee.
    """

    uncertainty: str
    threshold: float | dict[str, float] | None
    folds: list[int]
    cutoffs: NotRequired[dict[str, float]]
    cutoff: NotRequired[float]
    positive: NotRequired[str]
    decision: NotRequired[str]
    predictor: str
    referral: str
    promise: NotRequired[str]


class PredictionResult(PredictionRules):
    """The return value of `predict`. The run's `Target` defines the keys of each of the `predictions`."""

    notice: str
    predictions: list[dict[str, Any]]


def predict(
    run: RunLike,
    images: Any,
    *,
    fold: int | Literal["all"] | None = 0,
    device: str = "auto",
    precision: Literal["auto", "fp32"] = "fp32",
    csv: str | Path | None = None,
) -> PredictionResult:
    """Predict the class, probabilities, uncertainty and referral of new images, with a run's preprocessing.

    run: a result or a run directory.
    images: a file, a directory, a table of paths, or an array of one or more cases in the dataset's units; or a list
        of those. A volume is a file or a series directory, with commas between channels, and optionally @X,Y,Z or
        @MASK to crop around. For a run that `adapt` derived from tables, it is a table of the source's outputs.
    fold: the index of the fold to predict with, from 0 as in predictions.csv. None is 0. With "all", the
        probabilities and thresholds of all folds are averaged, a prediction set is the union of the folds' sets, and
        a case on which the folds disagree is referred. That predictor was never scored.
    device: "auto", "cpu", "cuda" or "mps".
    precision: "fp32" equals an `export` on any device. "auto" uses mixed precision if the run was scored in it and the
        device supports it, and so reproduces the run's predictions.csv there.
    csv: the path of a CSV file to write the predictions to. Only a file that `predict` wrote is overwritten.

    Returns a dict of the rules that were applied, and `predictions`, which has a dict for each case. With several
    findings, each value is given by finding.

    A fold's threshold refers 20% of its validation cases. A guarantee of `risk-control` holds for one fold, so for
    such a run "all" selects the first fold. A run without validation cases has no threshold, and `refer` is None.
    """
    if precision not in _PRECISIONS:
        raise unknown("precision", str(precision), _PRECISIONS)
    stored_run = StoredRun.open(run)
    fold_indices = select_folds(stored_run, fold)
    sources = [images] if hasattr(images, "itertuples") and not stored_run.has_networks else _list_inputs(images)
    if not sources:
        raise UqbenchError("images is empty; expected one or more images.")
    if csv is not None and Path(csv).exists() and not _is_prediction_table(Path(csv)):
        raise UqbenchError(f"{csv} exists, and is not a table that `predict` wrote. Pass another path to --csv.")
    if stored_run.record.parent and not stored_run.has_networks:
        case_names, predictions = _predict_from_outputs(stored_run, sources)
    else:
        case_names, predictions = _predict_with_folds(stored_run, sources, fold_indices, device, precision)
    rules, columns = merge_folds(stored_run.record, fold_indices, predictions)
    rows = [
        {"image": name} | {key: column[case_index] for key, column in columns.items()}
        for case_index, name in enumerate(case_names)
    ]
    if csv is not None:
        _write_csv(Path(csv), rows)
    return {"notice": NOTICE, **rules, "predictions": rows}


def select_folds(run: StoredRun, fold: int | str | None) -> list[int]:
    """Return the indices of the folds to predict with, given the user's `fold`."""
    fold_count = len(run.record.folds)
    if fold == "all":
        return [0] if run.record.has_referral_guarantee else list(range(fold_count))
    fold_index = 0 if fold is None else fold
    if fold_index not in range(fold_count):
        raise UqbenchError(f"{run.directory} has no fold {fold!r}; expected 0 to {fold_count - 1}.")
    return [int(fold_index)]


def _predict_with_folds(
    run: StoredRun, sources: list[Any], fold_indices: Sequence[int], device: str, precision: str
) -> tuple[Sequence[str], list[BasePrediction]]:
    """Read the cases in `sources`, and return their names and each fold's prediction."""
    if run.plan.get_transforms("volumes"):
        raise UqbenchError("This run transforms whole volumes, so it cannot predict from single files.")
    # Folds with equal traits share the images that were read for the first of them.
    reading_folds = {index: run.fold_traits.index(run.fold_traits[index]) for index in fold_indices}
    cases_by_fold = {index: read_new_cases(run, sources, index) for index in set(reading_folds.values())}

    from uqbench.pipeline.stored_folds import StoredFolds

    stored_folds = StoredFolds(run, device, precision)
    images_by_fold = {
        index: stored_folds.render_images(cases.images, cases.views, index) for index, cases in cases_by_fold.items()
    }
    predictions = [
        stored_folds.load_predictor(index).predict(images_by_fold[reading_folds[index]]) for index in fold_indices
    ]
    return cases_by_fold[min(cases_by_fold)].names, predictions


def _predict_from_outputs(run: StoredRun, tables: list[Any]) -> tuple[Sequence[str], list[BasePrediction]]:
    """Return the ids of the rows of `tables`, and their one prediction by a `run` that was derived from tables."""
    from uqbench.sites.derived_sets import predict_outputs

    ids, prediction = predict_outputs(run, tables)
    return ids, [prediction]


def merge_folds(
    record: Record, fold_indices: list[int], predictions: Sequence[BasePrediction]
) -> tuple[PredictionRules, dict[str, list[Any]]]:
    """Merge the `predictions` of those folds. Return the rules that were applied, and the output columns by name."""
    target = record.target
    merged = predictions[0].pooled(predictions)
    if record.uncertainty in MEAN_PROBABILITY_SCORES:
        uncertainty = merged.score(record.uncertainty)
    else:  # The spread across folds would be on another scale than the thresholds.
        uncertainty = np.mean([prediction.score(record.uncertainty) for prediction in predictions], axis=0)
    agreement_mask = target.compute_agreement_mask(predictions)
    threshold = np.mean([record.get_referral_threshold(index) for index in fold_indices], axis=0)
    has_threshold = not np.isnan(threshold).any()
    referred_mask = merged.referred
    if referred_mask is None and has_threshold:
        referred_mask = (uncertainty > threshold) | ~agreement_mask
    shared_columns = {
        "uncertainty": list(map(target.to_json_value, uncertainty)),
        "refer": [None] * merged.n_cases if referred_mask is None else list(map(target.to_json_value, referred_mask)),
    }
    if target.has_decisions:
        shared_columns["folds_agree"] = list(map(target.to_json_value, agreement_mask))

    rules: dict[str, Any] = {
        "uncertainty": record.uncertainty,
        "threshold": target.to_json_value(threshold) if has_threshold else None,
        "folds": fold_indices,
    }
    rules |= target.get_cutoff_fields(merged)
    unguaranteed_names = []
    if record.has_referral_guarantee:
        rules["threshold"] = files.to_json_values(predictions[0].figures).get("threshold")
        pairs = zip(target.list_subproblems(), predictions[0].list_guarantees(), strict=True)
        unguaranteed_names = [subproblem.name for subproblem, guarantee in pairs if not guarantee.made]
    rules |= statements.build_prediction_statements(record, rules, unguaranteed_names)
    return cast(PredictionRules, rules), target.make_predict_output_columns(merged, shared_columns)


def _list_inputs(images: Any) -> list[Any]:
    """Return `images` as a list, in which a numeric array is one item and a column of paths is several."""
    if isinstance(images, str | Path) or not isinstance(images, Iterable):
        return [images]
    is_numeric = hasattr(images, "__array__") and to_numpy(images).dtype.kind in "iuf"
    return [images] if is_numeric else list(images)


def _is_prediction_table(path: Path) -> bool:
    """Return whether the file at `path` has the header that `_write_csv` writes."""
    with path.open("rb") as file:
        header = file.readline()
    return header.startswith(b"image,") and b",refer" in header


def _write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    flat_rows = [_flatten_row(row) for row in rows]
    write_table(path, list(flat_rows[0]), (flat_row.values() for flat_row in flat_rows))


def _flatten_row(row: Mapping[str, Any]) -> dict[str, object]:
    """Expand each dict in `row` to one column for each class or finding, as in `p_benign`, and join lists by "|"."""
    cells: dict[str, object] = {}
    for key, value in row.items():
        if isinstance(value, dict):
            prefix = "p" if key == "probabilities" else key
            cells |= {f"{prefix}_{class_name}": cell for class_name, cell in value.items()}
        else:
            cells[key] = value
    return {column: "|".join(map(str, cell)) if isinstance(cell, list) else cell for column, cell in cells.items()}
