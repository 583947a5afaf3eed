"""Guarantees are checked in the unit that they name, on every labelled set, and a broken one is reported first."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from prediction_tables import add_split, make_calibrated_table, make_findings_table
from support import ROOT, make_texture, save_image

import uqbench
from uqbench.results.record import read_record, to_builtins

pytestmark = pytest.mark.slow


def join_statements(record):
    return " ".join(uqbench.list_statements(record))


def make_table_with_hard_large_patients():
    """One patient in twenty has 30 images, 30% of them misclassified. The others have one, classified correctly."""
    rng = np.random.default_rng(0)
    patients = np.repeat(np.arange(800), np.where(np.arange(800) % 20 == 0, 30, 1))
    labels = rng.integers(2, size=len(patients))
    predicted = labels ^ (rng.random(len(patients)) < np.where(patients % 20 == 0, 0.3, 0))
    risks = abs(1 - predicted - rng.uniform(0.8, 0.99, len(patients)))
    split = np.where(patients < 400, "val", "test")
    return pd.DataFrame({"patient": patients, "label": labels, "p_0": 1 - risks, "p_1": risks, "split": split})


def test_error_is_reported_by_patient_and_by_case():
    result = uqbench.score(make_table_with_hard_large_patients(), uq="risk-control")
    cases = result.predictions()
    assert not cases["refer"].any()
    errors = (cases["p_1"] > 0.5) != (cases["label"] == "1")
    by_patient, by_case = errors.groupby(cases["group"]).mean().mean(), errors.mean()
    outcome = result.record["promise"]["test"]
    assert (outcome["observed"]["value"], outcome["by_case"]["value"]) == pytest.approx((by_patient, by_case))
    assert outcome["verdict"] == "held"
    assert by_case > 0.15
    text = join_statements(result.record)
    assert "at most 5% error among the cases kept, with each patient weighted equally, at 90% confidence" in text
    assert f"held; error {by_patient:.3f} (" in text
    assert f") by patient and {by_case:.3f} (" in text


def test_guarantee_without_patient_ids_is_for_cases():
    table = add_split(make_calibrated_table(400), 200).drop(columns="patient")
    text = join_statements(uqbench.score(table, uq="conformal").record)
    assert "if cases are independent" in text
    assert "patient" not in text


def test_class_conditional_sets_cover_a_rare_class():
    table = add_split(make_calibrated_table(4000, mean=-3.5, deviation=1.3), 2000)
    default = uqbench.score(table, uq="conformal")
    marginal = uqbench.score(table, uq="conformal", settings={"uq.by_class": False})
    coverages = [result.record["by_class"]["malignant"]["coverage"] for result in (default, marginal)]
    assert coverages[1] < 0.2 < 0.85 < coverages[0]
    assert "90% coverage for each class" in join_statements(default.record)
    assert "90% coverage over all cases, and not for each class" in join_statements(marginal.record)


@pytest.mark.parametrize(("uq", "settings"), [("conformal", {}), ("risk-control", {"uq.sensitivity": 0.9})])
def test_one_broken_finding_breaks_the_guarantee(uq, settings):
    table = add_split(make_findings_table(900, 6), 500)
    table.loc[(table["split"] == "test") & (table["label_F4"] == 1) & (table.index % 2 == 0), "p_F4"] = 1e-4
    record = uqbench.score(table, uq=uq, settings=settings).record
    assert (record["promise"]["test"]["verdict"], record["promise"]["test"]["broken"]) == ("broken", ["F4"])
    first_statement = uqbench.list_statements(record)[0]
    assert first_statement.startswith("Broken guarantee")
    assert "broken for F4" in first_statement


def test_per_finding_guarantee_is_not_called_simultaneous():
    table = add_split(make_findings_table(400, 3), 300)
    records = [
        uqbench.score(table, uq="risk-control", settings={"uq.sensitivity": 0.9, "uq.simultaneous": value}).record
        for value in (True, False)
    ]
    # The smallest n for which 0.9 ** n is under 0.1 / 3, and under 0.1.
    assert [record["promise"]["needed"] for record in records] == [33, 22]
    assert "for all findings at once" in join_statements(records[0])
    assert "for each finding, not all at once" in join_statements(records[1])
    assert "risk-control.simultaneous" not in records[1]["settings"]
    assert "simultaneous" not in records[1]["promise"]


@pytest.fixture
def two_site_arguments():
    """Return the arguments of a run whose held-out site has the classes' appearances swapped."""
    lines = ["path,label,patient,site"]
    for index in range(260):
        is_far = index >= 200
        save_image(f"data/{index}.png", make_texture(index, 28) // 2 + 100 * (index % 2 ^ is_far))
        lines.append(f"{index}.png,{('benign', 'malignant')[index % 2]},P{index},{'far' if is_far else 'near'}")
    Path("data/cases.csv").write_text("\n".join(lines))
    settings = {"data.size": 28, "split.validation": 0.4}
    return {"data": "table", "data_root": "data/cases.csv", "hold_out": "site=far", "folds": 2, "settings": settings}


def test_broken_coverage_comes_first_in_every_output(two_site_arguments, cli):
    benchmark = uqbench.benchmark(
        model="toy", uq=["softmax", "conformal"], shift=False, workers=1, **two_site_arguments
    )
    title, sentences = next(iter(benchmark["verdict"].items()))
    assert title == "Broken guarantees"
    assert "On far: broken for benign, malignant" in sentences[0]
    result = uqbench.load(next(Path("runs").glob("*conformal*")))
    assert (result.record["promise"]["test"]["verdict"], result.sets["far"]["promise"]["verdict"]) == ("held", "broken")
    prediction = uqbench.predict(result, ["data/0.png"], fold="all")
    assert "union of the sets of 2 folds" in prediction["promise"]
    assert "union" not in uqbench.predict(result, ["data/0.png"], fold=1)["promise"]
    outputs = {
        "benchmark": (Path(benchmark["page"]).read_text(), "What to use"),
        "report": (uqbench.report(result, images=False).read_text(), "Is it calibrated?"),
        "terminal": (cli("leaderboard").stdout, "Entry"),
        "markdown": (cli("leaderboard", "--format", "markdown").stdout, "| Rank"),
        "latex": (cli("leaderboard", "--format", "latex").stdout, "test cases"),
        "notebook": (result._repr_html_(), "test cases"),
        "predict": (prediction["promise"], "Guaranteed"),
    }
    for name, (text, later_text) in outputs.items():
        assert text.index("Broken guarantee") < text.index(later_text), name
    table = cli("leaderboard", "--format", "markdown").stdout.partition("## Guarantees")[2].splitlines()
    assert [line.split(" | ")[2:4] for line in table[4:6]] == [["far", "broken"], ["test", "held"]]
    assert list(uqbench.to_frame(uqbench.leaderboard(on="far"))["verdict"].dropna()) == ["broken"]


def test_leaking_split_voids_the_guarantee(toy):
    text = join_statements(toy("conformal", settings={"split.by": "image"}).record)
    assert "The split leaks, so new patients have no guarantee" in text
    assert "Guaranteed" not in text


def test_protocol_2_record_states_its_coverage_guarantee():
    (path,) = ROOT.glob("leaderboards/breast-us-*/records/baresnet-conformal-*-seed0.json")
    statements = uqbench.list_statements(to_builtins(read_record(path)))
    coverage = read_record(path).sets["breast-usg"].metrics["coverage"]["value"]
    assert f"On breast-usg: broken; coverage {coverage:.3f} (" in statements[0]
    assert "over all cases, and not for each class" in " ".join(statements)


def test_protocol_1_run_uses_its_stored_quantile():
    shutil.copytree(ROOT / "tests" / "fixtures" / "format1", "old")
    uqbench.add_plugin("old/small.py")
    run = next(Path("old/runs").iterdir())
    metadata = json.loads((run / "fold0/facts.json").read_text())
    metadata["diagnostics"][-1]["conformal_quantile"] = 0.01
    (run / "fold0/facts.json").write_text(json.dumps(metadata))
    (run / "contents.json").unlink(missing_ok=True)
    np.save("case.npy", np.load("old/prepared/images.npy")[0, 0])
    prediction = uqbench.predict(run, ["case.npy"])
    assert max(prediction["predictions"][0]["probabilities"].values()) < 0.99
    assert prediction["predictions"][0]["set"] == []
    assert "only if cases are independent" in prediction["promise"]
