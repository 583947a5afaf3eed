"""Whether a model can be used at a site. Each claim is tested against a record for which it would be false."""

import copy
import shlex

import pytest
from support import ROOT

from uqbench.leaderboards import boards, formats, tables
from uqbench.reporting.verdict import Verdict
from uqbench.results import record as records
from uqbench.results import split_names, statements
from uqbench.results.statements import sites

SITE = "breast-usg"
PUBLISHED_RECORD = records.to_builtins(
    records.read_record(min(ROOT.glob("leaderboards/breast-us-03f2ec33/records/*-softmax-*.json")))
)


def make_estimates(margin=0.03, **values):
    return {name: {"value": value, "low": value - margin, "high": value + margin} for name, value in values.items()}


def make_record(
    uq="softmax", seed=0, margin=0.03, counts=(150, 100), sensitivities=(0.85, 0.85), fields=None, **values
):
    """Return a record of two classes that passes every check at `SITE`, unless the arguments change it."""
    record = copy.deepcopy(PUBLISHED_RECORD) | {"uq": uq, "seed": seed, "protocol": records.PROTOCOL, "shift": []}
    record["data"] |= {"classes": {"benign": 591, "malignant": 308}, "positive": "malignant"}
    del record["by_class"]["normal"]
    passing_values = {"accuracy": 0.85, "sensitivity": 0.85, "specificity": 0.85, "kappa": 0.7, "ece": 0.05}
    record["metrics"] |= make_estimates(**passing_values)
    site = record["sets"][SITE]
    site["metrics"] |= make_estimates(margin, **passing_values | values)
    site["by_class"] = {
        name: {"n_cases": count, "sensitivity": sensitivity if count else None}
        for name, count, sensitivity in zip(("benign", "malignant"), counts, sensitivities, strict=True)
    }
    site["constant_accuracy"] = max(counts) / sum(counts)
    return records.parse_record(record | {"sets": {SITE: site}} | (fields or {}))


def answer_site(record):
    (answer,) = statements.answer_run_sites(record)
    return answer.verdict, " ".join(answer.format_lines())


@pytest.mark.parametrize(
    ("arguments", "expected_verdict", "expected_text"),
    [
        ({}, "yes", "a constant guess has 0.600; its sensitivity is 0.850 (0.820 to 0.880) for malignant"),
        ({"accuracy": 0.81, "margin": 0.001}, "yes", "its accuracy is 0.810"),
        ({"accuracy": 0.531}, "no", "accuracy is below that of a constant guess"),
        ({"sensitivities": (0.99, 0.47)}, "no", "misses 53% of the cases of malignant"),
        ({"sensitivities": (0.3, 0.99)}, "no", "misses 70% of the cases of benign"),
        ({"sensitivity": 0.7}, "no", "sensitivity falls from 0.850 to 0.700."),
        ({"specificity": 0.7}, "no", "specificity falls from 0.850 to 0.700."),
        ({"ece": 0.2}, "no", "is not calibrated"),
        ({"accuracy": 0.75, "margin": 0.1}, "inconclusive", "falls from 0.850 to 0.750, although that may be chance"),
        ({"margin": 0.3}, "inconclusive", "not significantly above that of a constant guess"),
        ({"counts": (20, 9)}, "inconclusive", "fewer than 10 cases of malignant"),
        ({"counts": (200, 0), "kappa": 0}, "inconclusive", "fewer than 10 cases of malignant"),
        ({"counts": (950, 50)}, "yes", "a constant guess has 0.950; its kappa is 0.700"),
        ({"counts": (950, 50), "kappa": -0.1}, "no", "kappa is below that of a constant guess"),
    ],
)
def test_verdict_follows_each_criterion(arguments, expected_verdict, expected_text):
    verdict, text = answer_site(make_record(**arguments))
    assert verdict == expected_verdict
    assert expected_text in text
    assert (f"uqbench adapt RUN_DIRECTORY {SITE}" in text) == (verdict != "yes")


def test_broken_guarantee_makes_a_site_unusable():
    record = records.to_builtins(make_record())
    outcome = {"observed": make_estimates(coverage=0.6)["coverage"], "verdict": "broken"}
    record["sets"][SITE]["promise"] = outcome
    record["promise"] = {"kind": "coverage", "level": 0.9, "made": 3, "patients": 50, "test": outcome}
    record["promise"] |= dict.fromkeys(("confidence", "needed", "positive"))
    verdict, text = answer_site(records.parse_record(record))
    assert (verdict, "Its guarantee is broken." in text) == ("no", True)


@pytest.mark.parametrize(
    ("values", "expected_verdict"),
    [({}, "yes"), ({"auroc": 0.49}, "no"), ({"auroc": 0.7}, "no"), ({"sensitivity": 0.4}, "no")],
)
def test_one_failing_finding_makes_a_site_unusable(values, expected_verdict):
    record = records.to_builtins(make_record(accuracy=0.5, auroc=0.8))
    passing_values = {"auroc": 0.85, "sensitivity": 0.8}
    record["data"] |= {"findings": True, "positive": None}
    record["by_finding"] = dict.fromkeys(record["data"]["classes"], make_estimates(**passing_values))
    record["sets"][SITE]["by_finding"] = record["by_finding"] | {"malignant": make_estimates(**passing_values | values)}
    assert answer_site(records.parse_record(record))[0] == expected_verdict


def test_record_without_class_scores_gets_a_true_answer():
    verdict, text = answer_site(records.parse_record(PUBLISHED_RECORD))
    assert verdict == "no"
    assert f"a constant guess has {154 / 256:.3f}" in text
    record = records.to_builtins(make_record())
    record["sets"][SITE] |= {"by_class": {}, "constant_accuracy": None}
    verdict, text = answer_site(records.parse_record(record))
    assert verdict == "inconclusive"
    assert "a constant guess was not recorded" in text


@pytest.mark.parametrize("accuracy", [0.85, 0.531])
def test_benchmark_quotes_the_recommended_method_and_qualifies_its_advice(accuracy):
    other_record = make_record("temperature", accuracy=0.86)
    other_record.metrics.update(make_estimates(augrc=0.4))
    verdict = Verdict(
        [make_record(seed=0, accuracy=accuracy - 0.01), make_record(seed=1, accuracy=accuracy + 0.01), other_record]
    )
    sections = verdict.build_sections("my runs/a")
    site_text = " ".join(sections["At each site"])
    assert verdict.recommended_row["uq"] == "softmax"
    assert f"as means over 2 seeds, its accuracy is {accuracy:.3f}" in site_text
    if accuracy == 0.85:
        assert sections["What to use"][0].startswith("Use baresnet with softmax.")
    else:
        assert f"but it cannot be used at {SITE}." in sections["What to use"][0]
        assert "Use " not in " ".join(sections["What to use"])
        assert f"uqbench adapt 'my runs/a' {SITE}" in site_text
        assert "1 of the 2 entries (temperature)" in site_text


def test_benchmark_does_not_say_use_of_a_model_at_chance():
    record = make_record(fields={"sets": {}})
    record.metrics.update(make_estimates(accuracy=0.6))
    advice = Verdict([record]).build_sections()["What to use"][0]
    assert "but on the internal test set its accuracy is below that of a constant guess" in advice


@pytest.mark.parametrize("set_name", ["test", SITE])
def test_leaderboard_answers_for_each_entry(set_name):
    (board,) = boards.build_set_leaderboards("b", [make_record("a"), make_record("b", ece=0.3)], "nll", set_name)
    header, *lines = tables.build_detail_tables(board)["Internal against external results"]
    verdicts = {line[0]: line[header.index("Usable")] for line in lines if line[header.index("Type")] == "external"}
    assert verdicts == {"baresnet a": "yes", "baresnet b": "no"}
    page = formats.format_markdown([board])
    assert f"Usable at {SITE}: 1 of the 2 entries (baresnet a)." in page
    assert f"3 grouped folds, {SITE} held out" in page


@pytest.mark.parametrize("name", ["a b", "it's", "$(id)", "-x", "é;`"])
def test_adapt_command_survives_the_shell(name):
    arguments = shlex.split(sites.format_adapt_command("runs/a b", name))
    assert arguments == ["uqbench", "adapt", *(["--"] if name == "-x" else []), "runs/a b", name]


@pytest.mark.parametrize(
    ("split_name", "expected"),
    [
        ("5 grouped folds", []),
        ("5 grouped folds, without a, b c, 40% for validation", ["a", "b c"]),
        ("each of a, b held out in turn, 40% for validation", ["a", "b"]),
    ],
)
def test_lists_held_out_names(split_name, expected):
    assert split_names.list_held_out_names(split_name) == expected
