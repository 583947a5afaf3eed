"""Applies calibrators and guarantees to a table of predictions that were made outside uqbench."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from uqbench.config.defaults import BASELINE_METHOD, DEFAULT_DATA, DEFAULT_MODEL
from uqbench.config.run_config import RunConfig, Settings, get_changed_settings, make_run_config
from uqbench.data.contract import Traits
from uqbench.data.split import draw_case_order
from uqbench.nn.method import TRAINING_PARTS
from uqbench.pipeline.composition import Composition
from uqbench.results import rounding
from uqbench.results.case_table import CUSTOM_SCORE_NAME, TableCases, is_custom_score
from uqbench.results.fold_artifacts import CalibrationData
from uqbench.results.validation_rows import describe_exclusions, match_folds
from uqbench.scoring import referral
from uqbench.scoring.base_rows import factorize_groups
from uqbench.targets.base import DecisionRules
from uqbench.task.prediction import MEAN_PROBABILITY_SCORES, Prediction
from uqbench.util import files
from uqbench.util.errors import UqbenchError


def make_calibration_plan(uq: str, settings: Settings | None) -> RunConfig:
    """Return the plan of `uq`. Raise `UqbenchError` if a method needs a network, or a setting is not a method's."""
    plan = make_run_config(DEFAULT_MODEL, uq, DEFAULT_DATA, settings)
    for name, method in Composition(plan.methods).methods.items():
        if name != BASELINE_METHOD and any(map(method.has, ("sampler", "wrap", *TRAINING_PARTS))):
            raise UqbenchError(
                f"{name} needs the network, not only its outputs. Use it with `uqbench run --checkpoint`."
            )
    valid_sections = ("uq", *plan.uq.split("+"))
    for key in settings or {}:
        if key.rpartition(".")[0] not in valid_sections:
            raise UqbenchError(f"{key} is not an option of {uq}.")
    return plan


def calibrate_cases(
    plan: RunConfig, test: TableCases, validation: TableCases, path: Path, seed: int
) -> tuple[TableCases, DecisionRules, dict[str, Any]]:
    """Fit the methods of `plan` on `validation` and apply them to `test`, separately for each fold.

    Return the calibrated test cases, their decision rules, and the fields to update in the record.

    path: the table's path, for error messages.
    seed: seeds the division of the validation patients into stopping and calibration cases.
    """
    rows = test.rows
    has_custom_score = is_custom_score(rows.uncertainty, rows.probabilities)
    composition = Composition(plan.methods, CUSTOM_SCORE_NAME if has_custom_score else "entropy")
    traits = Traits(
        classes=test.classes,
        positive=test.positive,
        ordered=rows.ordered,
        symmetric=test.positive is None,
        findings=bool(rows.findings),
    )
    fold_rows = match_folds(test, validation, path)
    fold_indices = test.get_fold_indices()
    changes_probabilities = any(
        method.has("calibrator") and not method.final for method in composition.methods.values()
    )
    floor = rounding.choose_calibration_floor([rows, validation.rows]) if changes_probabilities else 0.0
    test_prediction = _to_prediction(test, has_custom_score, floor)
    validation_prediction = _to_prediction(validation, has_custom_score, floor)

    predictions = []
    thresholds = []
    for fold_index, indices in enumerate(fold_rows):
        validation_indices = indices.validation[draw_case_order(len(indices.validation))]
        test_order = draw_case_order(len(indices.test))
        groups = factorize_groups(validation.rows.groups[validation_indices])
        if groups.max(initial=0) < 1:
            fold_text = f" in the fold {test.fold_names[fold_index]}" if test.fold_names else ""
            raise UqbenchError(
                f"{plan.uq} needs validation rows of two or more patients that no test row has. {path} has "
                f"{len(indices.validation)} such rows{fold_text}, and {indices.excluded_count} that share a case or a "
                "patient with the test rows."
            )
        stop_mask = np.random.default_rng(seed).permutation(groups.max() + 1)[groups] % 2 == 0
        uncalibrated = validation_prediction.take(validation_indices)
        calibration_data = CalibrationData(
            uncalibrated, validation.rows.labels[validation_indices], groups, stop_mask, False
        )
        calibrate = composition.fit_calibrators(calibration_data, traits)
        prediction = calibrate(test_prediction.take(indices.test[test_order]))
        prediction = prediction.checked(plan.uq, len(indices.test), *rows.probabilities.shape[1:])
        predictions.append(prediction.take(np.argsort(test_order)))
        thresholds.append(referral.fit_threshold(calibrate(uncalibrated).score(composition.uncertainty)))

    table_order = np.argsort(np.argsort(fold_indices, kind="stable"))

    def concatenate_folds(arrays: list[Any]) -> Any:
        return None if arrays[0] is None else np.concatenate(arrays)[table_order]

    scores = {
        name: concatenate_folds([prediction.uncertainties[name] for prediction in predictions])
        for name in predictions[0].uncertainties
    }
    uncertainty = scores[composition.uncertainty]
    referred_mask = concatenate_folds([prediction.referred for prediction in predictions])
    if referred_mask is None:
        referred_mask = uncertainty > np.array(thresholds)[fold_indices]
    row_arrays = [prediction.to_row_arrays() for prediction in predictions]
    calibrated_rows = dataclasses.replace(
        rows,
        probabilities=concatenate_folds([prediction.probabilities for prediction in predictions]),
        uncertainty=uncertainty,
        sets=concatenate_folds([prediction.sets for prediction in predictions]),
        called=concatenate_folds([arrays.get("called") for arrays in row_arrays]),
        cutoffs=concatenate_folds([arrays.get("cutoffs") for arrays in row_arrays]),
        referred=referred_mask,
        probability_floor=0.0 if changes_probabilities else rows.probability_floor,
    )
    rules = DecisionRules(
        guarantees=[guarantees for prediction in predictions if (guarantees := prediction.list_guarantees())],
        cutoffs=[prediction.cutoff for prediction in predictions],
        operating_point=predictions[0].operating_point,
    )
    fitted_count = len(np.unique(np.concatenate([indices.validation for indices in fold_rows])))
    notes = [f"{plan.uq} was fitted on {fitted_count:,} validation rows.", *validation.notes]
    notes += describe_exclusions(fold_rows, has_fold_column=bool(test.fold_names))
    score_name = test.uncertainty_source if composition.uncertainty == CUSTOM_SCORE_NAME else composition.uncertainty
    calibrated_cases = dataclasses.replace(test, rows=calibrated_rows, scores=scores, uncertainty_source=score_name)
    return calibrated_cases, rules, _make_record_fields(plan, predictions, notes)


def _make_record_fields(
    plan: RunConfig, fold_predictions: Sequence[Prediction], notes: Sequence[str]
) -> dict[str, Any]:
    """Return the record's fields that describe the methods of `plan` and what they fitted."""
    method_prefixes = tuple(f"{choice.name}." for choice in plan.methods)
    method_notes = [note for prediction in fold_predictions for note in prediction.notes]
    return {
        "uq": plan.uq,
        "settings": {
            key: value for key, value in plan.get_public_settings().items() if key.startswith(method_prefixes)
        },
        "changed": get_changed_settings(plan),
        "notes": list(dict.fromkeys([*notes, *method_notes])),
        "diagnostics": [
            files.to_json_values({"fold": fold_index, **prediction.figures})
            for fold_index, prediction in enumerate(fold_predictions)
        ],
    }


def _to_prediction(cases: TableCases, has_custom_score: bool, floor: np.ndarray | float) -> Prediction:
    """Return the cases' prediction, with `floor` in place of each probability of 0."""
    probabilities = cases.rows.probabilities
    if np.any(floor):
        probabilities = rounding.replace_zeros(probabilities, floor)
    scores = {name: score for name, score in cases.scores.items() if name not in MEAN_PROBABILITY_SCORES}
    if has_custom_score:
        scores[CUSTOM_SCORE_NAME] = cases.rows.uncertainty
    return Prediction(np.log(probabilities.clip(min=1e-300))[None], scores, probabilities)
