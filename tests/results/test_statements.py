"""Each claim is tested against a record for which it would be false."""

import copy
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from in_browser import open_page, requires_chromium
from prediction_tables import make_calibrated_table, make_findings_table
from sklearn.metrics import roc_auc_score
from support import ROOT, make_texture, save_image

import uqbench
from uqbench.leaderboards import boards, formats
from uqbench.reporting.verdict import Verdict
from uqbench.results import record as records
from uqbench.results import statements

pytestmark = pytest.mark.slow

PUBLISHED_RECORD = records.to_builtins(records.read_record(min(ROOT.glob("leaderboards/lidc-7020041f/records/*.json"))))
COST = {"train_seconds": 600, "fit_seconds": 100, "predict_seconds": 37}


def make_record(uq, seed=0, fields=None, **values):
    """Return a record of five folds by patient under the current protocol, with those metrics' `values`."""
    record = copy.deepcopy(PUBLISHED_RECORD) | {"uq": uq, "seed": seed, "protocol": records.PROTOCOL} | (fields or {})
    record["cost"] |= COST
    for name, value in values.items():
        record["metrics"][name] = {"value": value, "low": value - 0.02, "high": value + 0.02}
    return records.parse_record(record)


def make_board(*board_records, metric="augrc"):
    return boards.build_leaderboard("board", board_records, metric)


def get_caption(board, columns=()):
    return re.search(r"\\caption\{(.*)\}", formats.format_latex([board], columns))[1]


@pytest.mark.parametrize(
    ("seed_counts", "expected", "unexpected"),
    [
        ((1, 1), "compares these trained models, and not their methods", "means over"),
        ((1, 3), "An entry with one seed is assumed", "Estimates are means over"),
        ((3, 3), "means over 3 seeds", "one seed"),
    ],
)
def test_caption_matches_the_seed_counts(seed_counts, expected, unexpected):
    entries = zip("ab", seed_counts, strict=True)
    caption = get_caption(make_board(*(make_record(uq, seed) for uq, count in entries for seed in range(count))))
    assert expected in caption
    assert unexpected not in caption


@pytest.mark.parametrize(
    ("data", "notes", "expected"),
    [
        ({}, [], "527 groups, by patient."),
        ({"unit": "image"}, [], "527 groups, by image."),
        ({"n_ungrouped": 9}, [], "527 groups; a case with no group id is grouped by image."),
        ({}, ["780 cases have no patient ids, so they are grouped by image only."], "527 groups; a case with no"),
    ],
)
def test_patient_grouping_requires_ids_for_all_cases(data, notes, expected):
    record = make_record("a", fields={"data": PUBLISHED_RECORD["data"] | data, "notes": notes})
    assert expected in get_caption(make_board(record))
    assert expected in statements.describe_run_case_counts(record)


def test_held_out_patient_ids_do_not_change_the_unit(toy):
    lines = ["path,label,patient,site"]
    for index in range(60):
        save_image(f"data/{index}.png", make_texture(index, 28))
        lines.append(f"{index}.png,{'ab'[index % 2]},{f'P{index // 2},far' if index >= 40 else ',near'}")
    Path("data/cases.csv").write_text("\n".join(lines))
    result = toy(data="table", data_root="data/cases.csv", hold_out="site=far", folds=2, settings={"data.size": 28})
    assert "40 test cases in 40 groups, by image." in uqbench.list_statements(result.record)


def test_untested_metrics_have_no_tie_marks():
    entries = [make_record("a", sensitivity=0.9, accuracy=0.9), make_record("b", sensitivity=0.5, accuracy=0.5)]
    board = make_board(*entries, metric="sensitivity")
    untested_table = formats.format_latex([board], ["sensitivity"])
    assert "textbf" not in untested_table
    assert "Bold" not in untested_table
    assert "Sensitivity are not tested" in untested_table
    assert formats.format_latex([board], ["sensitivity", "accuracy"]).count("textbf") == 1
    assert "\\*" not in formats.format_markdown([board])
    assert "textbf" not in formats.format_latex([make_board(entries[0])])


@requires_chromium
def test_page_shows_the_same_marks_and_sentences():
    board = make_board(make_record("a", sensitivity=0.9, augrc=0.1), make_record("b", sensitivity=0.5, augrc=0.3))
    Path("index.html").write_text(formats.format_html([board]))
    with open_page(Path("index.html").resolve()) as page:
        assert page.locator("td.score b").count() == 1
        assert "compares these trained models" in page.inner_text("#summary")
        assert page.locator("th", has_text="Time").count() == 1
        assert "737 s" in page.inner_text("#board")
        page.select_option("[name=metric]", "sensitivity")
        assert page.locator("td.score b").count() == 0
        assert "are not tested" in page.inner_text("#summary")
        assert "filled point" not in page.inner_text("#charts")


def test_coverage_ranks_by_distance_from_guaranteed_level():
    def make_conformal_record(uq, level, coverage):
        outcome = {"observed": {"value": coverage, "low": None, "high": None}, "verdict": "held"}
        guarantee = {"kind": "coverage", "level": level, "made": 5, "patients": 50, "test": outcome}
        guarantee |= dict.fromkeys(("confidence", "needed", "positive"))
        return make_record(uq, fields={"promise": guarantee}, coverage=coverage)

    entries = [make_conformal_record(*entry) for entry in [("all", 0.9, 1), ("near", 0.9, 0.92), ("exact", 0.8, 0.8)]]
    board = make_board(*entries, make_record("unstated", coverage=0.99), metric="coverage")
    ranks = [(row["uq"], row["rank"]) for row in board["rows"]]
    assert ranks == [("exact", 1), ("near", 2), ("all", 3), ("unstated", None)]
    assert "higher" not in formats.format_markdown([board])
    assert "arrow" not in formats.format_latex([board], ["coverage"])


def test_total_time_is_the_same_in_every_output(cli, tmp_path):
    record = make_record("softmax")
    boards.add_record(record, tmp_path)
    texts = [cli("leaderboard").stdout, cli("leaderboard", "--format", "markdown").stdout]
    texts += [*Verdict([record]).build_sections()["At what cost"], *statements.describe_run_cost(record)]
    for text in texts:
        assert re.findall(r"\d+ s\b", text) == ["737 s"]
        assert "to predict the validation and test cases, summed over 5 folds" in text
    assert uqbench.to_frame(uqbench.leaderboard())["total_seconds"].tolist() == [737]


@pytest.mark.parametrize("seed_count", [1, 3])
def test_single_seed_verdict_is_about_trained_models(seed_count):
    entries = {"softmax": 0.3, "ensemble": 0.1}
    verdict = Verdict([make_record(uq, seed, augrc=entries[uq]) for uq in entries for seed in range(seed_count)])
    text = " ".join(verdict.build_sections()["What to use"])
    assert "significantly worse than the best: softmax." in text
    assert ("In this one seed" in text) == (seed_count == 1)
    assert ("not their methods" in text) == (seed_count == 1)
    (failure_summary,) = verdict.build_sections()["Where all fail"]
    assert failure_summary.endswith("accuracy, ECE and uncertainty-AUC on the test cases. Subgroups were not checked.")


def describe_augrc_ties(**values_by_method):
    """Return the sentences about ties, given each method's AUGRC in each seed."""
    board_records = [
        make_record(uq, seed, augrc=value)
        for uq, values in values_by_method.items()
        for seed, value in enumerate(values)
    ]
    return " ".join(statements.describe_ties(make_board(*board_records)["rows"], "augrc"))


def test_ties_state_the_seeds_needed():
    text = describe_augrc_ties(a=[0.1, 0.2, 0.3], b=[0.3, 0.4, 0.2])
    assert re.search(r"too few seeds .* about 15 seeds for baresnet b", text)
    assert "too few seeds" not in describe_augrc_ties(a=[0.1, 0.2, 0.3], b=[0.8, 0.9, 0.7])


def test_explains_a_tied_row_below_a_worse_one():
    """Each entry is tested with the variance of its own difference from the best."""
    low_variance_entries = {name: [0.1 + index / 1e4, 0.101, 0.099] for index, name in enumerate("abcd")}
    low_variance_entries["e"] = [0.12, 0.121, 0.119]
    explanation = "A tied row ranks below a worse one"
    assert explanation not in describe_augrc_ties(**low_variance_entries)
    assert explanation in describe_augrc_ties(**low_variance_entries, f=[0.0, 0.3, 0.15])


def test_only_protocol_1_warns_of_narrow_intervals():
    captions = [get_caption(make_board(make_record("a", fields={"protocol": protocol}))) for protocol in (1, 2, 3)]
    assert ["too narrow" in caption for caption in captions] == [True, False, False]
    assert ["earlier protocol" in caption for caption in captions] == [True, True, False]


def get_failure_answer(table):
    page = uqbench.report(uqbench.score(table, keep=True)).read_text()
    return re.search(r"Where does it fail\?(.*)</p>", page)[1], page


def test_report_names_subgroup_gaps_and_what_was_checked(cli):
    table = make_calibrated_table(612, deviation=5)
    # The small hospital has the highest accuracy, and is too small to differ significantly from any other.
    table["Hospital"] = ["north"] * 300 + ["south"] * 300 + ["tiny"] * 12
    table["sex"] = np.resize(["F", "M"], 612)
    table["surname"] = np.resize(["Abel-Smith", "Cole-Smith"], 612)
    answer, _ = get_failure_answer(table)
    assert "No failure was found in what was checked." in answer
    assert "gaps in accuracy and AUROC by Hospital and sex" in answer
    assert "Not checked: subgroups" in get_failure_answer(table.drop(columns=["Hospital", "sex"]))[0]
    is_malignant = table["p_malignant"] > 0.5
    table.loc[600:, "label"] = np.where(is_malignant[600:], "malignant", "benign")
    table.loc[300:599:5, "label"] = np.where(is_malignant[300:600:5], "benign", "malignant")
    answer, page = get_failure_answer(table)
    assert re.search(r"Accuracy differs by Hospital: 0\.7\d+ for south, against 0\.\d+ for north", answer)
    table.to_csv("p.csv", index=False)
    assert "Accuracy differs by hospital" in cli("score", "p.csv").stdout
    assert "-Smith" not in page + "".join(path.read_text() for path in Path("runs").glob("*/*.*"))


def test_patient_with_two_labels_counts_once_for_each():
    table = make_calibrated_table(200, deviation=1).assign(patient=np.arange(200) // 4)
    table["label"] = np.where((table["patient"] % 2 == 1) | (table.index == 0), "malignant", "benign")
    record = uqbench.score(table).record
    units = table.groupby(["patient", "label"], as_index=False)["p_malignant"].mean()
    assert (record["by_group"]["n_cases"], record["by_group"]["n_groups"]) == (51, 50)
    expected = roc_auc_score(units["label"], units["p_malignant"])
    assert record["by_group"]["metrics"]["auroc"]["value"] == pytest.approx(expected)
    assert "Mixed labels occur in 1 patient" in statements.describe_group_scores(records.parse_record(record))[0]
    uniform = records.parse_record(uqbench.score(table[4:]).record)
    assert "Mixed" not in statements.describe_group_scores(uniform)[0]


def test_findings_are_scored_by_patient_and_label():
    table = make_findings_table(240, 2).assign(patient=np.arange(240) // 3)
    aurocs = []
    for finding in ("F0", "F1"):
        units = table.groupby(["patient", f"label_{finding}"], as_index=False)[f"p_{finding}"].mean()
        aurocs.append(roc_auc_score(units[f"label_{finding}"], units[f"p_{finding}"]))
    by_group = uqbench.score(table).record["by_group"]
    assert by_group["metrics"]["auroc"]["value"] == pytest.approx(np.mean(aurocs))
    assert by_group["n_mixed"] == (table.groupby("patient")[["label_F0", "label_F1"]].nunique().max(axis=1) > 1).sum()


def test_bands_are_described_only_for_several_seeds():
    assert ["band" in statements.describe_curve_bands(counts) for counts in ([1, 1], [1, 3])] == [False, True]


def score_and_report(columns):
    pd.DataFrame(columns).to_csv("table.csv", index=False)
    result = uqbench.score("table.csv", keep=True)
    return result, uqbench.report(result.run_dir).read_text()


@pytest.mark.usefixtures("few_resamples")
def test_miscalibrated_finding_raises_mean_ece_lower_bound():
    rng = np.random.default_rng(0)
    columns = {}
    for name in "ABCD":
        risks = rng.beta(1, 4, 1500)
        columns[f"label_{name}"] = (rng.random(1500) < risks).astype(int)
        columns[f"p_{name}"] = np.minimum(risks + 0.4 * (name == "A"), 0.99)
    result, text = score_and_report(columns)
    assert 0.08 < result.metrics["ece"]["low"] < 0.1
    assert "Inconclusive: there are too few cases" not in text


@pytest.mark.usefixtures("few_resamples")
def test_undefined_gap_is_reported_as_not_checked():
    is_malignant = np.arange(200) % 2 == 1
    columns = {
        "label": np.where(is_malignant, "malignant", "benign"),
        "p_malignant": np.where(is_malignant ^ (np.arange(200) % 5 == 0), 0.95, 0.05),
        "hospital": np.where(is_malignant, "oncology", "screening"),
    }
    text = score_and_report(columns)[1]
    assert "gaps in accuracy by hospital" in text
    assert re.search("Not checked: [^.]*AUROC by hospital", text)
