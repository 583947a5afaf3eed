"""Statements about what a derived run was fitted on, how it was scored, and what it changed."""

from uqbench.results.adaptation import Adaptation, GuaranteeSize
from uqbench.results.record import Record
from uqbench.results.set_summaries import summarise_sets
from uqbench.results.statements import site_checks
from uqbench.results.text import format_count, format_estimate, format_metric_title, join_names

_LOWER_IS_BETTER = {"accuracy": False, "sensitivity": False, "specificity": False, "nll": True}


def get_patient_noun(record: Record) -> str:
    """Return the noun for the groups of a derived run's site."""
    return {"patient": "patient", "group": "group"}.get(record.data.unit, "case")


def describe_adaptation(record: Record) -> list[str]:
    """Return sentences on how a derived run was fitted and scored, and what changed; or `[]` for any other run."""
    if not (parent := record.parent):
        return []
    return [
        *describe_fit_and_scoring(record),
        *_describe_selection(parent),
        *_describe_changes(parent),
        *_describe_remaining_problems(record),
    ]


def describe_fit_and_scoring(record: Record) -> list[str]:
    """Return a sentence on what a derived run was fitted on, and one on how its metrics avoid those patients."""
    assert record.parent
    noun = get_patient_noun(record)
    return [_describe_fit(record.parent, noun), _describe_scoring(record.parent, noun)]


def _describe_fit(parent: Adaptation, noun: str) -> str:
    patients = format_count(parent.patients, f"labelled {noun}" if parent.uses_labels else noun)
    if not parent.methods:
        return f"No probability of {parent.source} was changed. The thresholds were fitted on {patients}."
    cases = patients if parent.uses_labels else f"{patients}, without their labels"
    return f"{parent.source} was adapted to {parent.site} with {'+'.join(parent.methods)}, on {cases}."


def _describe_selection(parent: Adaptation) -> list[str]:
    if not parent.candidates:
        return []
    names = {name: name for name in parent.candidates} | {"none": "no change"}
    losses = join_names([f"{loss:.3f} with {names[name]}" for name, loss in parent.candidates.items()])
    return [f"Cross-validated NLL: {losses}. The last is chosen, unless another is significantly better."]


def _describe_scoring(parent: Adaptation, noun: str) -> str:
    if parent.scoring == "none":
        return (
            f"{parent.site} has no labels, so the run is not scored, and may be worse than its source. Label some "
            "patients and adapt again, or check it on other patients with `uqbench evaluate RUN --external NAME=PATH`."
        )
    if parent.scoring == "hold-out":
        return f"The metrics are from the site's other {noun}s."
    return f"The metrics are cross-validated: each {noun} is predicted by a fit, and any choice, on other {noun}s."


def _describe_changes(parent: Adaptation) -> list[str]:
    sentences = []
    for name, change in parent.changes.items():
        value = change["value"]
        if not value:
            continue
        conclusion = "not a significant change"
        if change["low"] is not None and change["high"] is not None and change["low"] * change["high"] > 0:
            conclusion = "better" if (value < 0) == _LOWER_IS_BETTER[name] else "worse than without adaptation"
        sentences.append(f"{format_metric_title(name)} changed by {format_estimate(change)}: {conclusion}.")
    return sentences


def _describe_remaining_problems(record: Record) -> list[str]:
    """Return the checks for an external site that the adapted model still does not pass."""
    if not record.n_cases:
        return []
    summary = summarise_sets(record)["test"]
    problems = site_checks.find_site_problems(summary, summary, record.data.positive)
    if not problems:
        return []
    verdict = site_checks.decide_verdict(problems)
    conclusion = "It cannot be used at" if verdict == site_checks.UNUSABLE else "It is not shown to be usable at"
    reasons = [problem.reason for problem in problems if problem.verdict == verdict]
    return [f"{conclusion} {record.data.name}: {join_names(reasons)}."]


def describe_learning_curve(record: Record) -> str:
    """Return the caption of a derived run's learning curve."""
    assert record.parent
    noun = get_patient_noun(record)
    draw_counts = sorted({point.draws for point in record.parent.learning_curve})
    draws = " to ".join(map(str, dict.fromkeys([draw_counts[0], draw_counts[-1]])))
    return (
        f"Means over {draws} random draws of the {noun}s to fit on, each scored on the other {noun}s, with the 10th "
        "and 90th percentiles of the draws."
    )


def describe_guarantee_sizes(record: Record) -> list[str]:
    """Return a sentence for each guarantee on how many labelled patients it needs at a derived run's site."""
    sizes = record.parent.guarantee_sizes if record.parent else []
    return [_describe_guarantee_size(size, get_patient_noun(record)) for size in sizes]


def _describe_guarantee_size(size: GuaranteeSize, noun: str) -> str:
    level = f"{100 * size.level:g}%"
    bounds = {"coverage": f"{level} coverage", "error": f"at most {level} error", "sensitivity": f"{level} sensitivity"}
    confidence = f" at {100 * size.confidence:g}% confidence" if size.confidence else ""
    count = f"about {size.patients:,}" if size.patients else f"more than {size.limit:,}"
    return f"A guarantee of {bounds[size.kind]}{confidence} ({size.method}) needs {count} labelled {noun}s here."
