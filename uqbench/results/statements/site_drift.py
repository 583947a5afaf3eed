"""Statements about a test of a site's cases for drift."""

from collections.abc import Sequence

from uqbench.results.drift_types import DriftMeasure, DriftResult, SampleSummary
from uqbench.results.text import format_count

_MAX_SENTENCE_COUNT = 6
_MAX_ROW_COUNT = 12
_TITLE_BY_KIND = {
    "probability": "mean probability of {subject}",
    "predicted": "share predicted {subject}",
    "tails": "share of outlying probabilities of {subject}",
    "uncertainty": "mean {uncertainty}",
    "features": "features",
}


def describe_drift_verdict(result: DriftResult) -> str:
    """Return a sentence that says whether drift was detected, between which cases, and with what p-value."""
    reference = result["reference"]
    origin = reference["name"] if result["fold"] is None else f"the {reference['name']} set of fold {result['fold']}"
    return (
        f"{'Drift' if result['drift'] else 'No drift was detected'} at {result['site']['name']} "
        f"({_format_p_clause(result['p_value'])}, alpha = {result['alpha']:g}): {_format_size(result['site'])}, "
        f"against {_format_size(reference)} in {origin}."
    )


def describe_drift_changes(result: DriftResult) -> list[str]:
    """Return a sentence for each measure that moved, with its direction and size. Without drift, return `[]`."""
    moved = [measure for measure in _list_shown_measures(result) if measure["drift"]]
    if result["drift"] and not moved:
        return ["The measures differ together, but no single one is significant after adjustment for the others."]
    selected = _select_strongest(moved, _MAX_SENTENCE_COUNT)
    sentences = [_describe_change(measure, result) for measure in selected]
    if omitted_count := len(moved) - len(selected):
        sentences.append(f"{format_count(omitted_count, 'other measure')} moved too.")
    return sentences


def tabulate_drift(result: DriftResult) -> list[list[str]]:
    """Return a header, and a row for each measure. Of many measures, those with the strongest evidence are kept."""
    rows = [["Measure", "Source", "Site", "Shift (SD)", "p", "Moved"]]
    for measure in _select_strongest(_list_shown_measures(result), _MAX_ROW_COUNT):
        title = _format_title(measure, result)
        shift = format(measure["shift"], ".2f" if measure["kind"] == "features" else "+.2f")
        moved = "yes" if measure["drift"] else ""
        p_value = _format_p_value(measure["p_value"])
        rows.append([title[0].upper() + title[1:], *_format_means(measure), shift, p_value, moved])
    return rows


def describe_drift_limits(result: DriftResult) -> list[str]:
    """Return sentences on what the test assumes, and on what its verdict does not show."""
    sentences = [
        "The p-values are adjusted for all measures, and stay valid if the test is repeated as the site's set grows."
    ]
    if len(_list_shown_measures(result)) > _MAX_ROW_COUNT:
        sentences.append(f"The table has the {_MAX_ROW_COUNT} measures with the strongest evidence; --json has all.")
    for title, sample in (("source", result["reference"]), ("site", result["site"])):
        if sample["unit"] in ("image", "row"):
            sentences.append(
                f"The {title} has no patient ids. If a patient has several {sample['unit']}s there, false alarms are "
                "more frequent than alpha."
            )
    if not any(measure["kind"] == "features" for measure in result["measures"]):
        sentences.append("Features were not tested, because they are not available for both sets.")
    if result["drift"]:
        sentences.append(
            "Drift can come from the images or from the mix of patients. Only labels can show its effect on accuracy, "
            "calibration and guarantees."
        )
    else:
        sentences.append(
            "This does not show that the model is accurate there. A small drift can be missed, and errors can increase "
            "while the outputs look the same. Only labels can show that."
        )
    return sentences


def _list_shown_measures(result: DriftResult) -> list[DriftMeasure]:
    """Return all measures except the tails, which are shown only if they moved and their probability did not."""
    shifted_subjects = {
        measure["subject"] for measure in result["measures"] if measure["kind"] == "probability" and measure["drift"]
    }
    return [
        measure
        for measure in result["measures"]
        if measure["kind"] != "tails" or (measure["drift"] and measure["subject"] not in shifted_subjects)
    ]


def _select_strongest(measures: Sequence[DriftMeasure], max_count: int) -> list[DriftMeasure]:
    """Return at most `max_count` of `measures`, those with the lowest p-values, in their original order."""
    ranking = sorted(
        range(len(measures)), key=lambda index: (measures[index]["p_value"], -abs(measures[index]["shift"]))
    )
    return [measures[index] for index in sorted(ranking[:max_count])]


def _describe_change(measure: DriftMeasure, result: DriftResult) -> str:
    shift = measure["shift"]
    if measure["reference"] is None or measure["site"] is None:
        return f"The network's features moved by {shift:.1f} standard deviations."
    reference, site = _format_means(measure)
    title = _format_title(measure, result)
    if (
        measure["site"] - measure["reference"]
    ) * shift <= 0:  # A few extreme cases can move the mean against the ranks.
        return (
            f"The {title.removeprefix('mean ')} is typically {'higher' if shift > 0 else 'lower'}, by {abs(shift):.1f} "
            f"standard deviations, although its mean went from {reference} to {site}."
        )
    explanation = " Those are outside the source's central 80%." if measure["kind"] == "tails" else ""
    return f"The {title} {'rose' if shift > 0 else 'fell'} from {reference} to {site}.{explanation}"


def _format_title(measure: DriftMeasure, result: DriftResult) -> str:
    subject = measure["subject"]
    if subject is not None and subject.isdecimal():
        subject = f"class {subject}"
    uncertainty = "uncertainty"
    if result["uncertainty"] != uncertainty:
        uncertainty += f" ({result['uncertainty'].replace('_', ' ')})"
    if subject is not None:
        uncertainty += f" of {subject}"
    return _TITLE_BY_KIND[measure["kind"]].format(subject=subject, uncertainty=uncertainty)


def _format_means(measure: DriftMeasure) -> list[str]:
    number_format = ".1%" if measure["kind"] in ("predicted", "tails") else "#.3g"
    return ["" if mean is None else format(mean, number_format) for mean in (measure["reference"], measure["site"])]


def _format_size(sample: SampleSummary) -> str:
    if sample["unit"] in ("image", "row"):
        return format_count(sample["n_cases"], sample["unit"])
    return f"{format_count(sample['n_cases'], 'case')} of {format_count(sample['n_groups'], sample['unit'])}"


def _format_p_value(p_value: float) -> str:
    return "<0.001" if p_value < 0.001 else f"{p_value:.3f}"


def _format_p_clause(p_value: float) -> str:
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}"
