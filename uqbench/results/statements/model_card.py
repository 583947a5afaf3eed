"""Statements of a model card: what an exported predictor is for, and where its measurements do not apply."""

from uqbench.results.record import Record

INTENDED_USE = (
    "This model is for research on cases like those that it was scored on. A case that it refers needs a human reader. "
    "It has had no clinical validation."
)
FOLD_SCOPE = "These are the metrics of the exported predictor alone."
NO_GUARANTEE = "No guarantee was measured for this predictor."


def describe_export_check(input_count: int, max_difference: float) -> str:
    """Return a sentence with the outcome of comparing an ONNX model with its predictor."""
    return (
        f"On {input_count} synthetic inputs, the ONNX model's probabilities differ from the predictor's by at most "
        f"{max_difference:.0e}."
    )


def list_export_limits(record: Record, precision: str | None) -> list[str]:
    """Return the limits of the predictor of the one-fold `record`, whose cases were predicted in `precision`."""
    limits = []
    if record.data.synthetic:
        limits.append("The data are synthetic, so the metrics say nothing about patients.")
    if record.split.leaks:
        limits.append("The split leaks: a patient can be in both training and test, so the metrics are too high.")
    if record.scored_on != "test":
        limits.append("The metrics are from validation cases, on which the model's rules were fitted.")
    if not any(scores.kind == "external" for scores in record.sets.values()):
        scope = "site other than the one that it was adapted to" if record.parent else "external site"
        limits.append(f"This predictor was scored on no {scope}.")
    limits.append(
        "The metrics, the calibration, the thresholds and any guarantee apply to cases from the same source. At "
        "another site, scanner or protocol, test for drift with `uqbench monitor`, and refit with `uqbench adapt`."
    )
    limits.append("The model gives an answer for any input. A low uncertainty does not show that an input is valid.")
    if precision not in (None, "fp32"):
        limits.append(
            f"The metrics were measured, and the rules fitted, with the network in {precision}; this model computes in "
            "fp32. Its probabilities differ by that rounding, which can change the decision on a case near a "
            "threshold."
        )
    return limits
