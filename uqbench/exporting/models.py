"""The two kinds of exported model: that of a run with networks, and that of a run derived from tables of outputs."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from uqbench.exporting import eligibility
from uqbench.exporting.tracing import DecisionStage, Outputs, TableModule, trace_predictor
from uqbench.pipeline.composition import Composition
from uqbench.pipeline.site_fit import read_site_fit
from uqbench.pipeline.stored_folds import StoredFolds
from uqbench.results.rounding import replace_zeros
from uqbench.results.stored_run import StoredRun
from uqbench.sites.derived_source import read_table_source
from uqbench.sites.output_tables import SATURATION_FLOOR
from uqbench.task.prediction import MEAN_PROBABILITY_SCORES, Prediction
from uqbench.task.probe import make_probe_batch

_PROBE_IMAGE_COUNT = 6
_PROBE_ROW_COUNT = 256
_VIEW_FACTORS = (1.0, 0.6, 1.3, 0.8, 0.45, 1.1)
"""The probe images' views, as multiples of the run's median view, if the view is an input."""


@dataclass(frozen=True)
class TracedModel:
    """A module that can be converted to ONNX, with the predictor's own outputs for synthetic inputs.

    probe_batches: those inputs by name, for each call of the model.
    prediction: the predictor's prediction of all of them.
    requirements: how an input is obtained, as JSON values.
    is_batched: whether the module takes any number of cases, and not only one.
    """

    module: nn.Module
    decisions: DecisionStage
    probe_batches: Sequence[Mapping[str, np.ndarray]]
    prediction: Prediction
    requirements: dict[str, Any]
    is_batched: bool = False

    @property
    def example_inputs(self) -> dict[str, Tensor]:
        return {name: torch.from_numpy(values) for name, values in self.probe_batches[0].items()}

    @property
    def expected_outputs(self) -> Outputs:
        return self.decisions.collect_outputs(self.prediction)


def check_exportable(run: StoredRun) -> None:
    """Raise `UqbenchError` that names any part of `run` that cannot be exported. No network is loaded."""
    if run.has_networks:
        eligibility.check_methods(Composition(run.plan.methods).methods)
        eligibility.check_preprocessing(run.plan)
    if run.record.parent:
        eligibility.check_methods(read_site_fit(run).composition.methods)


def _make_stored_probe_images(shape: Sequence[int], window: tuple[float, float]) -> np.ndarray:
    """Return float32 synthetic images of `shape`, whose values extend a little beyond `window`."""
    low, high = window
    images = make_probe_batch((_PROBE_IMAGE_COUNT, *shape))
    return np.asarray(low + (1.1 * images - 0.05) * (high - low), np.float32)


def _describe_requirements(run: StoredRun, fold_index: int, *, has_view_input: bool) -> dict[str, Any]:
    traits = run.fold_traits[fold_index]
    channel_count, *shape = run.local_metadata["shape"]
    kind = traits.task(channel_count, run.plan.train.size).geometry.name
    return {
        "kind": kind,
        "shape": [channel_count, *shape],
        "window": list(traits.window),
        "view": run.local_metadata["view"],
        "has_view_input": has_view_input,
        "reads_image_files": kind == "image" and not run.plan.data.spec.read,
        "display": dataclasses.asdict(dataclasses.replace(traits.display, series=())),
        "acquisition": dataclasses.asdict(traits.acquisition),
    }


def _trace_network_model(run: StoredRun, fold_index: int) -> TracedModel:
    """Trace the predictor of a fold, on the CPU and in fp32."""
    stored_folds = StoredFolds(run, "cpu", "fp32")
    predictor = stored_folds.load_predictor(fold_index)
    window = run.fold_traits[fold_index].window
    images = _make_stored_probe_images(run.local_metadata["shape"], window)
    # Only a dataset's own reader gives each case its own view.
    has_view_input = bool(run.plan.data.spec.read) and stored_folds.factory.task.geometry.has_pixels
    views = run.local_metadata["view"] * np.array(_VIEW_FACTORS if has_view_input else [1] * len(images))
    batches = [{"image": image[None]} for image in images]
    if has_view_input:
        batches = [batch | {"view": np.array([view], np.float32)} for batch, view in zip(batches, views, strict=True)]
    prediction = predictor.predict(stored_folds.render_images(images, views.tolist(), fold_index))
    assert isinstance(prediction, Prediction)
    decisions = DecisionStage(predictor.chains, run.record.uncertainty, run.record.get_referral_threshold(fold_index))
    renderer = stored_folds.create_renderer(images[:1], views[:1].tolist(), window)
    module = trace_predictor(predictor, renderer, decisions, list(map(torch.from_numpy, batches[0].values())))
    requirements = _describe_requirements(run, fold_index, has_view_input=has_view_input)
    return TracedModel(module, decisions, batches, prediction, requirements)


def _trace_table_model(run: StoredRun) -> TracedModel:
    """Return the model of a run that was derived from tables, whose input is the original model's probabilities."""
    source = read_table_source(run)
    assert source.table
    site_fit = read_site_fit(run)
    has_findings = source.traits.findings
    floor = source.table.probability_floor or SATURATION_FLOOR
    rng = np.random.default_rng(0)
    *finding_shape, outcome_count = source.traits.target.output_shape
    probabilities = rng.dirichlet(np.full(outcome_count, 0.3), (_PROBE_ROW_COUNT, *finding_shape))
    probabilities[0] = np.eye(outcome_count)[0]
    if has_findings:
        probabilities[..., 0] = 1 - probabilities[..., 1]
    inputs = {"original_probabilities": np.ascontiguousarray(probabilities[..., 1] if has_findings else probabilities)}
    scores = {}
    if source.uncertainty not in MEAN_PROBABILITY_SCORES:
        scores[source.uncertainty] = inputs["original_uncertainty"] = rng.random(probabilities.shape[:-1])
    probabilities = replace_zeros(probabilities, floor)
    prediction = site_fit.apply(Prediction(np.log(probabilities)[None], scores, probabilities))
    decisions = DecisionStage([site_fit.chain], run.record.uncertainty, run.record.get_referral_threshold(0))
    module = TableModule(decisions, floor, source.uncertainty, has_findings=has_findings)
    requirements = {"kind": "table", "probability_floor": floor, "uncertainty": next(iter(scores), None)}
    return TracedModel(module.eval(), decisions, [inputs], prediction, requirements, is_batched=True)


def trace_model(run: StoredRun, fold_index: int) -> TracedModel:
    """Return the model of the fold `fold_index` of `run`."""
    return _trace_network_model(run, fold_index) if run.has_networks else _trace_table_model(run)
