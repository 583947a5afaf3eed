"""The model card of an export, in Markdown. Its metrics are those of the exported predictor alone."""

from collections.abc import Iterable, Mapping
from typing import Any

from uqbench.leaderboards.formats import escape_markdown, format_markdown_table
from uqbench.results import statements
from uqbench.results.record import Record
from uqbench.results.statements import adaptation, model_card, sites
from uqbench.results.text import format_decimal, format_estimate, format_metric_title, format_setting_value
from uqbench.templates import render_template

_EXTRA_METRICS = ("sensitivity", "specificity", "coverage", "set_size")
_FINDING_METRICS = ("auroc", "sensitivity", "specificity", "ece")
_OUTPUT_DESCRIPTIONS = {
    "probabilities": ("The calibrated probability of each class", "The calibrated probability of each finding"),
    "predicted": ("The index of the predicted class", "1 for each finding that is predicted present"),
    "uncertainty": ("The uncertainty score; higher is less certain", "The uncertainty score of each finding"),
    "refer": ("Whether the case is referred", "Whether each finding is referred"),
    "sets": ("Whether each class is in the prediction set", "Whether absent, and present, are in each finding's set"),
}
"""What each output holds: with one label, and with several findings."""


def _format_paragraphs(sentences: Iterable[str]) -> str:
    return "\n\n".join(map(escape_markdown, sentences))


def _format_metric_table(record: Record) -> str:
    """Return the main metrics on the scored cases, on each external site, and under shift."""
    sets = {
        name: scores
        for name, scores in record.sets.items()
        if scores.kind == "external" or (scores.kind == "shift" and scores.members)
    }
    columns = {record.scored_on: record.metrics} | {name: scores.metrics for name, scores in sets.items()}
    lines = [
        ["Metric", *columns],
        ["Cases", f"{record.n_cases:,}", *(f"{scores.n_cases:,}" for scores in sets.values())],
    ]
    for name in (*record.target.main_metrics, *_EXTRA_METRICS):
        if name in record.metrics:
            lines.append(
                [format_metric_title(name), *(format_estimate(column.get(name)) for column in columns.values())]
            )
    return format_markdown_table(lines)


def _format_class_table(record: Record) -> str:
    if record.data.findings:
        header = ["Finding", *map(format_metric_title, _FINDING_METRICS)]
        lines = [
            [finding, *(format_estimate(metrics.get(name)) for name in _FINDING_METRICS)]
            for finding, metrics in record.by_finding.items()
        ]
    else:
        header = ["Class", "Cases", "Sensitivity", "Specificity"]
        lines = [
            [name, str(rates["n_cases"]), *(format_decimal(rates.get(key.lower())) for key in header[2:])]
            for name, rates in record.by_class.items()
        ]
    return format_markdown_table([header, *lines]) if lines else ""


def _format_referral_table(record: Record) -> str:
    metrics = record.referral.get("validation threshold", {})
    lines = [[format_metric_title(name), format_estimate(estimate)] for name, estimate in metrics.items()]
    return format_markdown_table([["With the referral rule", record.scored_on], *lines]) if lines else ""


def _format_output_table(description: Mapping[str, Any]) -> str:
    lines = [
        [
            name,
            tensor["dtype"],
            " x ".join(map(str, tensor["shape"])),
            _OUTPUT_DESCRIPTIONS[name][bool(description["states"])],
        ]
        for name, tensor in description["outputs"].items()
    ]
    return format_markdown_table([["Output", "Type", "Shape", "Content"], *lines])


def _format_provenance_table(description: Mapping[str, Any]) -> str:
    provenance = description["provenance"]
    run = provenance["run"]

    def format_pairs(values: Mapping[str, Any], separator: str = " ") -> str:
        return ", ".join(f"{name}{separator}{format_setting_value(value)}" for name, value in values.items())

    return format_markdown_table(
        [
            ["Item", "Value"],
            ["Model, method and seed", f"{provenance['model']}, {provenance['uq']}, {provenance['seed']}"],
            ["Settings that differ from their defaults", format_pairs(provenance["settings"], "=") or "None"],
            ["Fingerprint of the data", provenance["data"]["fingerprint"] or "None"],
            ["Run created", run["created"]],
            ["Run with", format_pairs({"uqbench": run["uqbench"]["version"], **run["libraries"]})],
            ["Digest of uqbench's code", run["uqbench"]["code"]],
            ["Exported with", format_pairs(provenance["export"])],
        ]
    )


def render_model_card(record: Record, training_record: Record, description: Mapping[str, Any], check: str) -> str:
    """Return the card.

    record: that of the exported fold alone.
    training_record: that of the run that trained the networks.
    description: the content of model.json.
    check: the sentence on the comparison of the ONNX model with the predictor.
    """
    rules = description["rules"]
    is_scored = bool(record.n_cases)
    site_answers = sites.answer_run_sites(record) if is_scored else []
    datasets = [training_record.data] if training_record.data == record.data else [training_record.data, record.data]
    data_lines = [
        [data.name, ", ".join(f"{name} {count:,}" for name, count in data.classes.items()), data.unit]
        for data in datasets
    ]
    return render_template(
        "export/README.md.jinja",
        title=escape_markdown(f"{record.model} with {record.uq}, for {record.data.name}"),
        notice=description["notice"],
        violations=_format_paragraphs(statements.describe_run_violations(record)),
        intended_use=model_card.INTENDED_USE,
        classes=escape_markdown(", ".join(description["classes"])),
        has_findings=record.data.findings,
        predictor=escape_markdown(rules["predictor"]),
        data_table=format_markdown_table([["Dataset", "Cases by label", "Grouped by"], *data_lines]),
        notes=_format_paragraphs(dict.fromkeys([*training_record.notes, *record.notes])),
        metric_tables=[table(record) for table in (_format_metric_table, _format_class_table, _format_referral_table)]
        if is_scored
        else [],
        intervals=statements.describe_run_intervals(record),
        scope=escape_markdown(" ".join(adaptation.describe_adaptation(record)[1:])) or model_card.FOLD_SCOPE,
        rules=_format_paragraphs(rules[key] for key in ("decision", "referral") if key in rules),
        guarantee=_format_paragraphs(statements.describe_run_guarantee(record)) or model_card.NO_GUARANTEE,
        sites=_format_paragraphs(answer.format_lines()[0] for answer in site_answers),
        limits=model_card.list_export_limits(record, training_record.provenance.precision),
        requirements=description["requirements"],
        channel_names=escape_markdown(
            ", ".join(description["requirements"].get("acquisition", {}).get("channel_names", ()))
        ),
        output_table=_format_output_table(description),
        check=check,
        provenance_table=_format_provenance_table(description),
    )
