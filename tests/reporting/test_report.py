import json
import re
import xml.dom.minidom
from pathlib import Path

import numpy as np
import pytest
from in_browser import open_page, requires_chromium
from support import make_texture, read_csv, save_image

import uqbench
from uqbench.data import write_table
from uqbench.reporting import plotting

pytestmark = pytest.mark.slow

PHONE_WIDTH = 390


@requires_chromium
def test_report_is_complete_offline_and_escapes_names(toy):
    settings = {"data.names": "<script>alert(1)<\\script>/=1+1/$\\bad{$", "uq.hidden": 0}
    result = toy("hmc", folds=2, shift=True, settings=settings)
    page_path = uqbench.report(result.run_dir)
    with open_page(page_path) as page:
        figures = page.eval_on_selector_all("figure", "all => all.map(f => [f.id, f.firstChild.naturalWidth > 0])")
        summary = page.inner_text("#summary")
        body = page.inner_text("body")
        listed_ids = page.locator("#referred td:first-child").all_text_contents()
        assert page.locator("script").count() == 0
    assert "<script>alert(1)<\\script>" in body

    expected = "reliability roc precision-recall confusion risk-coverage right-and-wrong thresholds aleatoric-epistemic"
    expected += " shift-accuracy single-passes training-loss chains-1 feature-space most-uncertain confidently-wrong"
    assert set(expected.split()) <= {name for name, is_loaded in figures if is_loaded}
    for name, _ in figures:
        xml.dom.minidom.parse(str(page_path.with_name(f"{name}.svg")))
        assert page_path.with_name(f"{name}.png").stat().st_size > 5000

    # The stated thresholds must reproduce the listed cases.
    thresholds = [float(text) for text in re.search(r"entropy exceeds (.+) nats", summary)[1].split(", ")]
    rows = read_csv(result.run_dir / "predictions.csv")
    referred_ids = {row["id"] for row in rows if float(row["uncertainty"]) > thresholds[int(row["fold"])]}
    assert set(listed_ids) == referred_ids
    assert f"This rule refers {len(referred_ids)} of {len(rows)} cases" in summary
    assert 'id="referred"' not in uqbench.report(result, images=False).read_text()


def write_prediction_report(labels, probabilities, class_names="ab", **extra_columns):
    """Score a table of external predictions, and return the path of its report."""
    columns = {"label": [class_names[label] for label in labels]}
    columns |= {f"p_{name}": probabilities[:, index] for index, name in enumerate(class_names)}
    columns |= extra_columns
    rows = [list(map(str, row)) for row in zip(*columns.values(), strict=True)]
    write_table(Path("predictions.csv"), list(columns), rows)
    return uqbench.report(uqbench.score("predictions.csv", keep=True))


def read_answers(page_path):
    """Return the tone and text of each answer, and assert that the page fits the width of a phone."""
    with open_page(page_path, PHONE_WIDTH, "dark") as page:
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_WIDTH
        return page.eval_on_selector_all(".answer", "all => all.map(p => [p.classList[1], p.innerText])")


def sample_calibrated_predictions(rng, case_count=1500):
    """Return labels of three classes, and the probabilities from which they were drawn."""
    probabilities = rng.dirichlet([0.4] * 3, case_count)
    return (rng.random((case_count, 1)) > probabilities.cumsum(1)).sum(1), probabilities


@requires_chromium
def test_calibrated_model_gets_good_answers():
    labels, probabilities = sample_calibrated_predictions(np.random.default_rng(0))
    answers = read_answers(write_prediction_report(labels, probabilities, "abc"))
    assert [tone for tone, _ in answers] == ["good", "good", "good", "plain", "plain"]


@requires_chromium
def test_flawed_model_gets_bad_answers():
    rng = np.random.default_rng(0)
    labels, probabilities = sample_calibrated_predictions(rng)
    overconfident = (probabilities * [1, 1, 0] + [1e-3, 1e-3, 0]) ** 8
    overconfident /= overconfident.sum(1, keepdims=True)
    inverted_uncertainty = (overconfident.argmax(1) == labels) + rng.random(len(labels))
    refer = (inverted_uncertainty > 1.5).astype(int)
    page_path = write_prediction_report(labels, overconfident, "abc", uncertainty=inverted_uncertainty, refer=refer)
    phrases = ("overconfident", "more confident when it is incorrect", "input table's refer column", "never predicts c")
    for (tone, text), phrase in zip(read_answers(page_path)[1:], phrases, strict=True):
        assert tone == "bad"
        assert phrase in text


@requires_chromium
def test_higher_confidence_on_ood_images_is_a_failure(toy):
    result = toy(ood="phantom", settings={"data.patients": 60})
    record_path = result.run_dir / "record.json"
    record = json.loads(record_path.read_text())
    record["sets"]["phantom"]["metrics"]["ood_auroc"] = {"value": 0.305, "low": 0.25, "high": 0.36}
    record_path.write_text(json.dumps(record))
    tone, text = read_answers(uqbench.report(result.run_dir, images=False))[-1]
    assert tone == "bad"
    assert "is more confident on the images of phantom" in text


def test_subgroup_table_keeps_codes_spelling_and_order():
    rng = np.random.default_rng(0)
    probabilities = rng.dirichlet([1, 1], 526)
    indices = np.arange(526)
    metadata = {
        "meta_bytes": 1000 + indices,
        "meta_Site": np.where(indices < 520, indices % 13 + 1, 99),
        "meta_Patient Age": 20 + indices % 60,
    }
    html = write_prediction_report(rng.integers(2, size=526), probabilities, **metadata).read_text()
    assert re.findall(r"Site: (\d+) \(40 cases", html) == [str(site) for site in range(1, 14)]
    assert "Site: values too rare to show (6 cases)" in html
    # File properties come last.
    assert html.index("ECE if calibrated") < html.index("Patient Age: over") < html.index("bytes: up to")


def test_subgroup_titles_follow_the_input_table_header(toy):
    lines = ["path,label,patient,Patient Age,BI-RADS"]
    for index in range(60):
        save_image(f"dataset/{index}.png", make_texture(index, 32))
        lines.append(f"{index}.png,{'ab'[index % 2]},P{index},{20 + index},{'xy'[index % 4 < 2]}")
    Path("dataset/cases.csv").write_text("\n".join(lines))
    result = toy(data="table", data_root="dataset/cases.csv", folds=2, settings={"data.size": 32})
    html = uqbench.report(result, by=["bi_rads"]).read_text()
    assert "Patient Age: over" in html
    assert "BI-RADS: x (30 cases" in html
    assert "BI-RADS" not in "".join(path.read_text() for path in Path("leaderboards").rglob("*.*"))


def test_external_predictions_get_a_report_with_subgroups(cli):
    rng = np.random.default_rng(0)
    lines = [
        f"{'ab'[rng.integers(2)]},{probability:.3f},{1 - probability:.3f},{'xy'[index % 2]}"
        for index, probability in enumerate(rng.random(60))
    ]
    Path("predictions.csv").write_text("\n".join(["label,p_a,p_b,meta_scanner", *lines]))
    html = Path(cli.json("score", "predictions.csv", "--report")["report"]).read_text()
    assert "scanner: x (30 cases)" in html
    assert 'id="reliability"' in html
    assert "most-uncertain" not in html


@pytest.mark.parametrize("seed", range(20))
def test_shortened_names_are_distinct_and_short(seed):
    rng = np.random.default_rng(seed)
    names = sorted({" ".join(rng.choice(["adenocarcinoma", "of the lung", "grade", "1", "2"], 5)) for _ in range(14)})
    short_names = plotting.shorten_names(names, 18)
    assert len(set(short_names)) == len(names)
    assert max(map(len, short_names)) <= 22


def test_series_styles_are_distinct():
    styles = [plotting.get_series_style(index, 60) for index in range(60)]
    assert len({(style.colour, style.line_style) for style in styles}) == 60
