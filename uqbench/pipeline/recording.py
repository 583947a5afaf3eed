"""Builds a run's record from the predictions of its folds."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from uqbench.config import keys, provenance
from uqbench.config.plugin_options import TrainedOptions
from uqbench.config.run_config import RunConfig, get_changed_settings
from uqbench.data.columns import FILE_PROPERTY_KEYS, is_impersonal
from uqbench.data.hold_out import get_metadata_column
from uqbench.data.sets import INTERNAL_SET_NAMES, EvaluationSet
from uqbench.data.split import Split
from uqbench.data.store import PreparedDataset
from uqbench.pipeline import set_scores
from uqbench.results import record
from uqbench.results.fold_artifacts import SPLIT_BATCHES_FLAG, FoldArtifacts
from uqbench.results.pooling import FoldResults, PooledPredictions
from uqbench.scoring import ambiguity, subgroups


def make_config_fields(plan: RunConfig) -> dict[str, Any]:
    """Return the record's fields that depend only on `plan`."""
    settings = plan.get_public_settings()
    return {
        "protocol": record.PROTOCOL,
        "model": plan.model.name,
        "uq": plan.uq,
        "transforms": [choice.name for choice in plan.transforms],
        "seed": plan.seed,
        "settings": settings,
        "changed": get_changed_settings(plan),
        "cut": {key: settings[key] for key in ("model.dropped_stages", "model.fixed_stages") if key in settings},
    }


def build_record(
    plan: RunConfig,
    data: PreparedDataset,
    split: Split,
    fold_results: FoldResults,
    extra_sets: Sequence[EvaluationSet],
    prediction_key: str,
) -> record.Record:
    """Score the test cases and `extra_sets`, or the validation cases if the folds predicted no test case."""
    split_name = "test" if fold_results.has_set("test") else "validation"
    pooled = fold_results.pool_predictions(split_name)
    target = fold_results.target
    fold_metadata = [artifacts.metadata for artifacts in fold_results.artifacts]
    true_probabilities = data.get_column_values("truth", pooled.ids)
    rows = pooled.rows
    if all(probabilities is not None for probabilities in true_probabilities):
        rows = rows.replace(truth=np.array(true_probabilities, float))
    data_summary = data.summarise()
    notes = [
        *data_summary.pop("notes"),
        *split.notes,
        *_describe_trained_model_input(plan, data),
        *(note for metadata in fold_metadata for note in metadata["notes"]),
    ]
    group_names = np.array([data.groups[data.row_by_id[case_id]] for case_id in pooled.ids])
    internal_sets = [fold_results.pool_predictions(name) for name in INTERNAL_SET_NAMES if fold_results.has_set(name)]
    device_fields = {name: fold_metadata[0][name] for name in ("device", "precision")}
    fields = {
        **make_config_fields(plan),
        "code": keys.make_row_identity(plan, data.input_digest),
        "predictions": prediction_key,
        "data": {
            "name": plan.dataset_title,
            "dataset": plan.data.name,
            **data_summary,
            **_make_grouping_fields(data, pooled),
        },
        "split": split.summarise(),
        "cases": record.compute_case_digests(pooled.ids.tolist(), rows, target),
        "scored_on": split_name,
        "uncertainty": fold_results.uncertainty_name,
        "samples": pooled.sample_count,
        "notes": list(dict.fromkeys(notes)),
        "flags": _collect_flags(plan, split, fold_results.artifacts),
        "by_group": target.score_by_group(rows, group_names),
        "subgroups": _score_subgroups(data, pooled, plan.sets.by),
        "cost": _summarise_cost(fold_results.artifacts, internal_sets),
        "int8": _find_int8_measurements(fold_results.artifacts),
        "diagnostics": [entry for metadata in fold_metadata for entry in metadata["diagnostics"]],
        "provenance": provenance.collect_provenance(plan.components) | device_fields,
    }
    if split_name == "test":
        fields |= _score_ambiguous_cases(
            data, fold_results.pool_predictions("test", "ambiguous"), fold_results.uncertainty_name
        )
    run_record = record.build_record(target, rows, pooled.scores, pooled.folds, fold_results.rules, **fields)
    return record.add_set_scores(run_record, set_scores.score_sets(fold_results, extra_sets, {}))


def _collect_flags(plan: RunConfig, split: Split, fold_artifacts: Sequence[FoldArtifacts]) -> list[str]:
    """Return the sorted flags of the methods, the split, the model and the training."""
    flags = {flag for artifacts in fold_artifacts for flag in artifacts.metadata["flags"]}
    if split.leaks:
        flags.add("leaking")
    if plan.model.spec.external or plan.is_trained:
        flags.add("external")
    if any("pieces" in network for artifacts in fold_artifacts for network in artifacts.network_metadata):
        flags.add(SPLIT_BATCHES_FLAG)
    return sorted(flags)


def _describe_trained_model_input(plan: RunConfig, data: PreparedDataset) -> list[str]:
    """Return a note on the preprocessing assumed for a trained model, which its weights do not record."""
    options = plan.model.options
    if not (isinstance(options, TrainedOptions) and plan.is_trained):
        return []
    display = data.traits.display
    input_text = f"images of train.size={plan.train.size or data.traits.size} px"
    if display.filter != "auto":
        input_text += f" (data.fit={display.fit}, data.filter={display.filter})"
    if plan.has_run_weights:
        return [f"The weights are from a uqbench run. The model received {input_text}."]
    if axes := options.axes or ("SPL" if display.spacing else ""):
        input_text += f" with model.axes={axes}"
    if options.transform_input:
        input_text += " with model.transform_input=true"
    mean = ",".join(f"{value:.4g}" for value in options.mean or [0])
    std = ",".join(f"{value:.4g}" for value in options.std or [1])
    return [
        f"The trained model received {input_text}, scaled to [0, 1] and normalised with model.mean={mean} and "
        f"model.std={std}. These settings must match its training. Its outputs are read as "
        f"{', '.join(options.classes)}."
    ]


def _make_grouping_fields(data: PreparedDataset, pooled: PooledPredictions) -> dict[str, Any]:
    """Return the `record.DatasetSummary` field `unit` or `n_ungrouped`, computed from the scored cases only."""
    ungrouped_count = data.get_column_values("group", pooled.ids).count(None)
    return {"unit": "image"} if ungrouped_count == len(pooled.ids) else {"n_ungrouped": ungrouped_count}


def _score_subgroups(
    data: PreparedDataset, pooled: PooledPredictions, requested_columns: Sequence[str]
) -> dict[str, Any]:
    """Score the subgroups of `requested_columns`, and of the non-identifying columns about a patient or a scan."""
    case_metadata = data.get_column_values("meta", pooled.ids)
    requested_keys = [get_metadata_column(data, name)[0] for name in requested_columns]
    all_keys = dict.fromkeys(key for metadata in case_metadata for key in metadata)
    default_keys = [key for key in all_keys if is_impersonal(key) and key not in FILE_PROPERTY_KEYS]
    columns = {
        key: [str(metadata.get(key, "")) for metadata in case_metadata] for key in [*default_keys, *requested_keys]
    }
    return subgroups.score_columns(pooled.rows, columns, requested_keys)


def _score_ambiguous_cases(data: PreparedDataset, pooled: PooledPredictions, score_name: str) -> dict[str, Any]:
    """Return the record's fields on how well `score_name` detects unlabelled cases and tracks reader disagreement."""
    rows = pooled.rows
    uncertainty = pooled.compute_case_scores(score_name)
    fields = {}
    unlabelled_mask = ~data.traits.target.compute_labelled_mask(rows.labels)
    if unlabelled_mask.any():
        fields["ambiguous"] = ambiguity.score_ambiguous_cases(uncertainty, unlabelled_mask, rows.groups, pooled.folds)
    disagreement = np.array(data.get_column_values("disagreement", pooled.ids), float)
    rated_mask = np.isfinite(disagreement)
    if rated_mask.any():
        fields["disagreement"] = ambiguity.correlate_with_disagreement(
            uncertainty[rated_mask], disagreement[rated_mask], rows.groups[rated_mask], pooled.folds[rated_mask]
        )
    return fields


def _find_int8_measurements(fold_artifacts: Sequence[FoldArtifacts]) -> dict[str, float] | None:
    """Return the comparison of the int8 and float bodies, from the first network that has one."""
    all_measurements = (
        network.get("int8", {}) for artifacts in fold_artifacts for network in artifacts.network_metadata
    )
    return next((measurements for measurements in all_measurements if "int8_ms" in measurements), None)


def _summarise_cost(
    fold_artifacts: Sequence[FoldArtifacts], pooled_sets: Sequence[PooledPredictions]
) -> dict[str, Any]:
    """Return the size of one network, and times summed over folds. Training counts even if it was cached."""
    networks = [network for artifacts in fold_artifacts for network in artifacts.network_metadata]

    train_seconds = sum(epoch["seconds"] for network in networks for epoch in network["history"])
    train_seconds += sum(network["int8"]["train_seconds"] for network in networks if "int8" in network)
    predict_seconds = sum(pooled.seconds for pooled in pooled_sets)
    return {
        **{name: networks[0][name] if networks else 0 for name in ("parameters", "trainable_parameters", "flops")},
        "networks": len(networks),
        "epochs": sum(len(network["history"]) for network in networks),
        "train_seconds": train_seconds,
        "fit_seconds": sum(artifacts.metadata["fit_seconds"] for artifacts in fold_artifacts),
        "predict_seconds": predict_seconds,
        "ms_per_image": 1000 * predict_seconds / sum(len(pooled.ids) for pooled in pooled_sets),
    }
